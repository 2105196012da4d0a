"""The classifier that trains on a core and forgets from it."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torch_unlearn.core import fixed, limits, ridge
from torch_unlearn.core.general_bbq import GeneralBBQ
from torch_unlearn.core.ids import Id, keys
from torch_unlearn.core.inputs import make_pool, measure
from torch_unlearn.core.linear import Linear
from torch_unlearn.core.oracles import KernelRidge, Oracle, Predictor
from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.core.samplers import Sampler, describe, query, resolve
from torch_unlearn.core.stored import STATE_KEYS, StoredCore, pack, unpack
from torch_unlearn.errors import UnlearningError

_SERVING_KEYS = ("weight", "bias", "temperature")


class CoreSetClassifier(nn.Module):
    """Selects a core from features, fits a regression head to it, and stores nothing else.

    After any deletions its state is bit-identical to a fresh fit on the surviving core.

    Args:
        head: A regression method that predicts from the core, such as `KernelRidge()`. By default the sampler's
            `oracle` where it has one, else ridge.

    Example:
        >>> clf = CoreSetClassifier(GeneralBBQ(budget=0.1), num_classes=10).fit(features, labels)
        >>> clf.unlearn([3, 17])
        >>> clf(features).argmax(1)
    """

    def __init__(
        self, sampler: Sampler | None = None, num_classes: int | None = None, *, head: Oracle | None = None
    ) -> None:
        super().__init__()
        if head is not None and (isinstance(head, type) or not hasattr(head, "fit")):
            raise UnlearningError(f"{head!r} is not a head. Pass one such as KernelRidge().")
        if num_classes is not None:
            num_classes = int(num_classes) if isinstance(num_classes, np.integer) else num_classes
            limits.check_count(num_classes, "num_classes")
            limits.check_classes(num_classes)
        self.sampler = GeneralBBQ() if sampler is None else sampler
        self.num_classes, self.head = num_classes, head
        self.settings: dict[str, Any] = {}
        self.device = torch.device("cpu")
        self._core: StoredCore | None = None
        # All that is derived from the core. A deletion empties it, and the next use fills it again.
        self._cache: dict[str, Any] = {}

    def fit(self, features: Any, labels: Any, ids: Any = None) -> Self:
        """Select and fit, from an (n, d) tensor or array, which may be memory-mapped. Ids default to 0..n-1."""
        device = features.device if isinstance(features, Tensor) and not features.is_cpu else self.device
        with fixed.full_precision(device):
            pool, num_classes = make_pool(features, labels, ids, self.num_classes, device)
            sampler = resolve(self.sampler, len(pool))
            if isinstance(self._oracle, KernelRidge):
                self._oracle.check_size(min(getattr(sampler, "budget", 0), len(pool)))
            chosen = query(sampler, pool)
            ids = [pool.ids[position] for position in chosen.tolist()]
            return self.fit_core(pool.take(chosen), pool.labels[chosen], ids, describe(sampler), num_classes)

    def fit_core(self, rows: Tensor, labels: Tensor, ids: list[Id], settings: dict[str, Any], classes: int) -> Self:
        """Take over fixed-point rows that were selected elsewhere and stand in the order of their ids."""
        with fixed.full_precision(rows.device):
            self._core = StoredCore.of(rows, labels, ids, classes)
        oracle = {} if self._oracle is None else {"oracle": describe(self._oracle)}
        self.settings, self.device, self._cache = settings | oracle, rows.device, {}
        return self

    @property
    def core(self) -> StoredCore:
        if self._core is None:
            raise UnlearningError(
                "These weights come from an export, which holds no core. Use the checkpoint that it was made from."
                if self._cache
                else "The classifier has not been fitted, so it has no core. Call fit first, or load a state."
            )
        return self._core

    @property
    def queried_ids(self) -> list[Id]:
        """The ids in the surviving core."""
        return self.core.ids

    def unlearn(self, ids: Any) -> Receipt:
        """Erase examples by id. One outside the core costs a look-up; the head is solved again at its next use."""
        core = self.core
        lone = ids[0] if type(ids) is list and len(ids) == 1 else ids
        if type(lone) is int and lone >= 0 and core.lookalikes.numeric and lone not in core.slots:
            return Receipt(False, [], [lone], [lone], [], Capacity(len(core.slots), self.settings.get("budget")))
        removed, unused = core.sort_out(ids)
        copies = self.remove(keys(removed)) if removed else []
        capacity = Capacity(len(core.slots), self.settings.get("budget"))
        # With no dataset to check against, the unused ids are the unverified ones, and one list serves as both.
        return Receipt(bool(removed), removed, unused, unused, copies, capacity)

    def remove(self, keys: list[Id]) -> list[Id]:
        """Erase keys that are known to be in the core, and return the ids of surviving copies."""
        self._cache.clear()
        return self.core.remove(keys)

    def forward(self, features: Any) -> Tensor:
        """(n, classes) scores. A class with no example in the core scores −10,000."""
        if "linear" in self._cache or self._oracle is None:
            return self._linear()(features)
        return self._oracle_scores(features)

    def predict_proba(self, features: Any) -> Tensor:
        """Probabilities, with a temperature fitted to held-out scores of the surviving core."""
        return (self(features) / self._derived("temperature", self._temperature)).softmax(-1)

    def serving_state(self) -> dict[str, Tensor]:
        """The ridge head's weights and temperature, without the core. `load_state_dict` takes it."""
        if self._oracle is not None:
            raise UnlearningError(
                f"{type(self._oracle).__name__} predicts from the core itself, so there are no weights to export. "
                "Serve the whole state_dict(), or use the ridge head."
            )
        temperature = torch.tensor(self._derived("temperature", self._temperature), dtype=torch.float64)
        return dict(zip(_SERVING_KEYS, (*self._weights(), temperature), strict=True))

    def _derived(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._cache:
            with fixed.full_precision(self.device):
                self._cache[name] = compute()
        return self._cache[name]

    def _linear(self) -> Linear:
        linear: Linear = self._derived("linear", lambda: Linear(*ridge.head_weights(self.core.statistics)))
        return linear

    def _weights(self) -> tuple[Tensor, Tensor]:
        """Copies of the ridge head's weight and bias."""
        return self._linear().weight.clone(), self._linear().bias.clone()

    @property
    def _oracle(self) -> Oracle | None:
        return getattr(self.sampler, "oracle", None) if self.head is None else self.head

    def _fit_oracle(self, rows: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
        assert self._oracle is not None
        classes = len(self.core.statistics.sums)
        if not len(rows):
            return lambda features: features.new_zeros(len(features), classes)
        present, labels = labels.unique(return_inverse=True)
        return _Widened(self._oracle.fit(fixed.dequantize(rows), labels, len(present)), present, classes)

    def _oracle_scores(self, features: Any) -> Tensor:
        features, _ = measure(features, self.core.rows.shape[1] - fixed.EXTRA, self.device)
        scores = self._derived("predictor", lambda: self._fit_oracle(*self.core.survivors()))
        blocks = features.reshape(-1, features.shape[-1]).split(4096)
        joined = torch.cat([scores(block.double()).float() for block in blocks])
        return joined.reshape(*features.shape[:-1], joined.shape[1])

    def _temperature(self) -> float:
        rows, labels = self.core.survivors()
        if len(rows) < 2:
            return 1.0
        if self._oracle is None:
            step = -(-len(rows) // 8192)
            return ridge.fit_temperature(*ridge.leave_one_out(self.core.statistics, rows[::step], labels[::step]))
        held = torch.arange(len(rows), device=self.device) % 5 == 0
        scores = self._fit_oracle(rows[~held], labels[~held])(fixed.dequantize(rows[held]))
        return ridge.fit_temperature(scores.clamp_min(-1), labels[held])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow moves between devices but not casts: `half()` would destroy the exact statistics.
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self.device = device
            self._cache.pop("predictor", None)
            # Lightning moves a model in inference mode, and a tensor made there cannot be downdated in place.
            with torch.inference_mode(False):
                if "linear" in self._cache:
                    self._cache["linear"] = Linear(*(tensor.to(device) for tensor in self._weights()))
                if self._core is not None:
                    self._core.to(device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._core is None:
            state = self.serving_state() if self._cache else {}
        else:
            state = self._core.state() | {"settings": pack(self.settings)}
            if self._oracle is None:
                state["weight"], state["bias"] = self._weights()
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
        if not state and self._core is None and not self._cache:
            return
        serving = "temperature" in state
        wanted = _SERVING_KEYS if serving else (*STATE_KEYS, "settings", *(() if self._oracle else ("weight", "bias")))
        settings = unpack(state["settings"]) if "settings" in state else {}
        if (serving or settings) and settings.get("oracle") != (self._oracle and describe(self._oracle)):
            raise UnlearningError(
                f"The state was fitted with {settings.get('oracle') or 'ridge'}, and this classifier's head differs. "
                "Build the classifier with the same `head`, or a sampler with the same oracle."
            )
        unexpected.extend(prefix + name for name in state if name not in wanted)
        if absent := [prefix + name for name in wanted if name not in state]:
            missing.extend(absent)
            return
        classes = len(state["bias" if serving else "sums"])
        if self.num_classes not in (None, classes):
            raise UnlearningError(f"The state has {classes} classes and this classifier {self.num_classes}.")
        with fixed.full_precision(self.device):
            self._core = None if serving else StoredCore.from_state(state, self.device)
            self.settings = settings
            self._cache = {"temperature": float(state["temperature"])} if serving else {}
            if "weight" in state:
                self._cache["linear"] = Linear(*(state[name].to(self.device, copy=True) for name in ("weight", "bias")))


class _Widened:
    """A predictor of the classes that are present, as scores of all classes."""

    def __init__(self, predictor: Predictor, present: Tensor, classes: int) -> None:
        self.predictor, self.present, self.classes = predictor, present, classes

    def __call__(self, features: Tensor) -> Tensor:
        scores = features.new_full((len(features), self.classes), ridge.ABSENT)
        return scores.index_copy_(1, self.present, self.predictor.scores(features).to(scores.dtype))
