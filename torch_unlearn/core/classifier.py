"""The classifier that trains on a core and forgets from it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torch_unlearn.core import fixed, limits
from torch_unlearn.core.describe import describe
from torch_unlearn.core.heads import FittedHead, Head, Oracle, Ridge, Standardized, as_head, saved_head
from torch_unlearn.core.ids import Id, distinct, keys
from torch_unlearn.core.inputs import join, make_pool, pool_of, without_stored
from torch_unlearn.core.labels import MULTICLASS, MULTILABEL, check_task
from torch_unlearn.core.modes import readable
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.growth import Choice, grow
from torch_unlearn.core.samplers.sampler import Sampler
from torch_unlearn.core.stored import STATE_KEYS, StoredCore, pack, unpack
from torch_unlearn.core.tables import Columns, is_frame
from torch_unlearn.errors import UnlearningError

log = logging.getLogger("torch_unlearn")

_NOT_FITTED = "The classifier has not been fitted, so it has no core. Call fit first, or load a state."
_EXPORT = "These weights come from an export, which holds no core. Use the checkpoint that it was made from."


class CoreSetClassifier(nn.Module):
    """Selects a core from features, fits a regression head to it, and stores nothing else.

    After any deletions its state is bit-identical to a fresh fit on the surviving core.

    Args:
        sampler: Picks the core. By default `GeneralBBQ()`, which finds its size.
        num_classes: By default one more than the largest label.
        head: What predicts from the core: `Ridge()`, `RandomFeatures()`, `KernelRidge()` or your own `Oracle`.
            By default the sampler's `oracle` where it has one, else `Ridge()`, and a loaded state brings its own.
        task: "multiclass", or "multilabel" where an example may have any number of classes.

    Example:
        >>> clf = CoreSetClassifier(GeneralBBQ(budget=0.05, subjects=0.15)).fit(features, labels, subjects=owners)
        >>> clf.unlearn([3, 17])
        >>> clf.unlearn(subjects=["ann"])
        >>> clf(features).argmax(1)
    """

    def __init__(
        self,
        sampler: Sampler | None = None,
        num_classes: int | None = None,
        *,
        head: Head | Oracle | None = None,
        task: str = MULTICLASS,
    ) -> None:
        super().__init__()
        if num_classes is not None:
            num_classes = int(num_classes) if isinstance(num_classes, np.integer) else num_classes
            limits.check_count(num_classes, "num_classes")
            limits.check_classes(num_classes)
        check_task(task)
        self.sampler = GeneralBBQ() if sampler is None else sampler
        self.num_classes, self.head, self.task = num_classes, head, task
        self.settings: dict[str, Any] = {}
        self.device = torch.device("cpu")
        self._core: StoredCore | None = None
        self._fitted: FittedHead | None = None
        self._loaded_head: Head | None = None
        self._given_head()

    def _given_head(self) -> Head | None:
        head = getattr(self.sampler, "oracle", None) if self.head is None else self.head
        return None if head is None else as_head(head)

    @property
    def active_head(self) -> Head:
        """The head that a fit uses: the one that was given, else that of a loaded state, else ridge."""
        return self._given_head() or self._loaded_head or Ridge()

    def fit(self, features: Any, labels: Any, ids: Any = None, subjects: Any = None) -> Self:
        """Select a core, and fit the head to it.

        Args:
            features: An (n, d) tensor or array, which may be memory-mapped, or a DataFrame, whose columns are
                standardised by the surviving core.
            labels: n class numbers, with -1 for an unlabelled example, or n rows with a 0 or 1 for each class.
            ids: n distinct ints or strings. By default 0..n-1.
            subjects: The owner of each example, as a list in their order or a mapping from their ids.

        Returns:
            The classifier.

        Raises:
            UnlearningError: If an input is malformed or past a limit. An earlier fit is then kept.
        """
        device = features.device if isinstance(features, Tensor) and not features.is_cpu else self.device
        device = fixed.exact_device(device)
        with fixed.full_precision(device):
            features = Columns.first(features) if is_frame(features) else features
            pool, classes = make_pool(features, labels, ids, self.num_classes, device, subjects, self.task)
            return self._take(grow(self.sampler, pool, self.active_head), pool, classes, features)

    def extend(self, features: Any, labels: Any, ids: Any = None, subjects: Any = None) -> Self:
        """Query new examples against the stored core, and fit the head to the grown one. No old data is needed.

        Every surviving core example stays. A share in the sampler is one of the new examples, a count limits the
        whole core, and `GeneralBBQ()` stops when the oracle is confident. A classifier has no ledger, so leave out
        whoever was erased.

        Args:
            features: An (n, d) tensor or array, or a DataFrame, as for `fit`.
            labels: n labels. The classes may be new ones, within `num_classes` if that was given.
            ids: n distinct ints or strings. An example that is in the core already is passed over.
            subjects: The owner of each example, if the core has subjects.

        Returns:
            The classifier.

        Raises:
            UnlearningError: If an input is malformed, an id is in the core with another content, or the budget leaves
                no room. Nothing is then changed.

        Example:
            >>> clf.extend(new_features, new_labels, ids=range(60_000, 61_000))
        """
        core = self.core
        if ids is None:
            raise UnlearningError(
                "The new examples have no `ids`, and their positions would be taken for the first examples'. "
                "Nothing was changed: pass ids that no earlier example had, such as range(n, n + len(features))."
            )
        with fixed.full_precision(self.device):
            stored = pool_of(core)
            features = Columns.later(features, self.settings) if is_frame(features) else features
            new, classes = make_pool(features, labels, ids, self.num_classes, self.device, subjects, self.task)
            pool, places = join(stored, without_stored(stored, new))
            choice = grow(self.sampler, pool, self.active_head, places[: len(stored)], self.settings)
            return self._take(choice, pool, max(classes, core.num_classes), features)

    def _take(self, choice: Choice, pool: Pool, classes: int, features: Any) -> Self:
        choice.report(pool, log)
        chosen, settings = choice.positions, describe(choice.sampler)
        if isinstance(features, Columns):
            settings |= {"columns": features.names, "kinds": features.kinds}
        ids = [pool.ids[position] for position in chosen.tolist()]
        subjects = pool.subjects and [pool.subjects[position] for position in chosen.tolist()]
        return self.fit_core(pool.take(chosen), pool.labels[chosen], ids, settings, classes, subjects)

    def fit_core(
        self,
        rows: Tensor,
        labels: Tensor,
        ids: list[Id],
        settings: dict[str, Any],
        classes: int,
        subjects: list[Id] | None = None,
    ) -> Self:
        """Take over fixed-point rows that were selected elsewhere and stand in the order of their ids."""
        head = self.active_head
        if fixed.are_whole(rows) and not isinstance(head, Standardized):
            head = Standardized(head)
        with fixed.full_precision(rows.device):
            core = StoredCore.of(rows, labels, ids, subjects, classes)
            self._core, self._fitted = core, head.fit_core(core)
        self.settings, self.device = settings | head.settings(), rows.device
        self.task = MULTICLASS if labels.ndim == 1 else MULTILABEL
        if self.task == MULTILABEL:
            self.settings["task"] = self.task
        return self

    @property
    def core(self) -> StoredCore:
        """The surviving core."""
        if self._core is None:
            raise UnlearningError(_NOT_FITTED if self._fitted is None else _EXPORT)
        return self._core

    @property
    def fitted_head(self) -> FittedHead:
        """The head, as fitted to the surviving core or loaded from an export."""
        if self._fitted is None:
            raise UnlearningError(_NOT_FITTED)
        return self._fitted

    @property
    def queried_ids(self) -> list[Id]:
        """The ids in the surviving core."""
        return self.core.ids

    @property
    def queried_subjects(self) -> list[Id]:
        """The subjects who own something of the surviving core. A fit without subjects has none to give."""
        return self.core.known_subjects().names

    def unlearn(self, ids: Any = None, subjects: Any = None) -> Receipt:
        """Erase examples. A request outside the core costs a look-up, and the head is fitted again at its next use.

        Args:
            ids: An id, or a collection of them.
            subjects: A subject, or a collection of them, all of whose examples are to go.

        Returns:
            A receipt. There is no dataset to check against, so what is not in the core is listed as unverified.

        Raises:
            UnlearningError: If the request is malformed, or a name is unknown but nearly one in the core. Nothing
                is then erased.
        """
        core = self.core
        lone = ids[0] if type(ids) is list and len(ids) == 1 else ids
        if subjects is None and type(lone) is int and lone >= 0 and core.lookalikes.numeric and lone not in core.slots:
            return Receipt(False, [], [lone], [lone], [], self._capacity())
        removed, unused = ([], []) if ids is None and subjects is not None else core.split_request(ids)
        absent: Sequence[Id] = ()
        if subjects is not None:
            owned, absent = core.owned_by(subjects)
            removed = list(distinct(removed + owned).values())
        copies = self.remove(keys(removed)) if removed else []
        return Receipt(bool(removed), removed, unused, unused, copies, self._capacity(), absent)

    def _capacity(self) -> Capacity:
        # A core that was selected by subject may never have filled its budget.
        return Capacity(len(self.core.slots), None if "subjects" in self.settings else self.settings.get("budget"))

    def remove(self, keys: list[Id]) -> list[Id]:
        """Erase keys that are known to be in the core, and return the ids of surviving copies."""
        rows, labels, copies = self.core.remove(keys)
        self.fitted_head.remove(rows, labels)
        return copies

    def forward(self, features: Any) -> Tensor:
        """(n, classes) scores. A class with no example in the core scores −10,000."""
        if is_frame(features):
            features = Columns.later(features, self.settings)[:]
        return self.fitted_head.scores(features)

    def predict_proba(self, features: Any) -> Tensor:
        """(n, classes) probabilities, with a temperature fitted to held-out scores of the surviving core."""
        with fixed.full_precision(self.device):
            temperature = self.fitted_head.temperature()
        scores: Tensor = self(features) / temperature
        return scores.sigmoid() if self.task == MULTILABEL else scores.softmax(-1)

    def serving_state(self) -> dict[str, Tensor]:
        """The head's weights and temperature, without the core. `load_state_dict` takes it.

        Raises:
            UnlearningError: If the head predicts from the core's rows, as `KernelRidge` does.
        """
        with fixed.full_precision(self.device):
            state = self.fitted_head.serving_state()
        own = {name: self.settings[name] for name in ("columns", "kinds", "task") if name in self.settings}
        return (
            state | {"settings": pack((unpack(state["settings"]) if "settings" in state else {}) | own)}
            if own
            else state
        )

    def __dir__(self) -> list[str]:
        return readable(self, super().__dir__())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow moves between devices but not casts: `half()` would destroy the exact statistics.
        device = fixed.exact_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device:
            self._move(device)
        return self

    def _move(self, device: torch.device) -> None:
        self.device = device
        # Lightning moves a model in inference mode, and a tensor made there cannot be downdated in place.
        with torch.inference_mode(False):
            for part in (self._core, self._fitted):
                if part is not None:
                    part.to(device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._core is None:
            state = {} if self._fitted is None else self.serving_state()
        else:
            state = self._core.state() | {"settings": pack(self.settings)} | self.fitted_head.state()
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _: Any,
        __: bool,
        missing: list[str],
        unexpected: list[str],
        *___: Any,
    ) -> None:
        state = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if not state and self._fitted is None:
            return
        serving = "temperature" in state
        settings = unpack(state["settings"]) if "settings" in state else {}
        given = self._given_head()
        head = saved_head(state, settings, given) if serving or "settings" in state else given or Ridge()
        wanted = (*head.state_keys, "temperature") if serving else (*STATE_KEYS, "settings", *head.state_keys)
        unexpected.extend(prefix + name for name in state if name not in (*wanted, "settings", "subjects"))
        if absent := [prefix + name for name in wanted if name not in state]:
            missing.extend(absent)
            return
        classes = len(state["bias" if serving else "sums"])
        if self.num_classes not in (None, classes):
            raise UnlearningError(f"The state has {classes} classes and this classifier {self.num_classes}.")
        task = settings.get("task", MULTICLASS)
        if self.task not in (MULTICLASS, task):
            raise UnlearningError(f"The state is {task} and this classifier {self.task}. Build it with the same task.")
        with fixed.full_precision(self.device):
            core = None if serving else StoredCore.from_state(state)
            self._core, self._fitted, self.settings = core, head.load(state, core), settings
        self._loaded_head, self.task = head.head if isinstance(head, Standardized) else head, task
        self._move(self.device)
