"""What a checkpoint says about its core and its run, under the key "torch_unlearn"."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id
from torch_unlearn.core.labels import count_classes
from torch_unlearn.errors import UnlearningError
from torch_unlearn.ledger.ledger import Address

KEY = "torch_unlearn"
FORMAT = 3
# The bytes in a fingerprint, and in the digest of a content.
DIGEST_SIZE = 16
# Which weights a file has: those that the fit had when it was saved, its best, or others that no retraining can give.
LAST, BEST, OTHER = "last", "best", "other"

Arrays = dict[str, NDArray[Any]]


def _pack(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), np.uint8)


def _unpack(array: NDArray[Any]) -> Any:
    return json.loads(array.tobytes())


@dataclass(frozen=True)
class Examples:
    """Some examples, by id, subject and the digest of their content. An unknown content is all zeros."""

    ids: list[Id]
    subjects: list[Id] | None
    contents: NDArray[np.uint8]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.ids).encode() + self.contents.tobytes()).digest()

    def keeping(self, keep: NDArray[np.bool_]) -> Self:
        flags = keep.tolist()
        arrays: dict[str, Any] = {name: a[keep] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        subjects = None if self.subjects is None else list(compress(self.subjects, flags))
        return dataclasses.replace(self, ids=list(compress(self.ids, flags)), subjects=subjects, **arrays)

    def joined(self, later: "Examples") -> "Examples":
        """These examples and some later ones, which stand for any that both have."""
        if not self.ids or not later.ids:
            return self if self.ids else later
        known = set(zip(later.ids, map(bytes, later.contents), strict=True))
        rest = self.keeping(
            np.array([pair not in known for pair in zip(self.ids, map(bytes, self.contents), strict=True)])
        )
        subjects = None if rest.subjects is None or later.subjects is None else rest.subjects + later.subjects
        return Examples(rest.ids + later.ids, subjects, np.concatenate([rest.contents, later.contents]))

    def state(self) -> Arrays:
        return {"ids": _pack(self.ids), "subjects": _pack(self.subjects), "contents": self.contents.copy()}

    @classmethod
    def from_state(cls, state: Arrays) -> "Examples":
        return Examples(_unpack(state["ids"]), _unpack(state["subjects"]), state["contents"])


NO_EXAMPLES = Examples([], None, np.zeros((0, DIGEST_SIZE), np.uint8))


@dataclass(frozen=True)
class Manifest(Examples):
    """The core's examples, in the order of their ids. It is a function of the surviving core and the settings.

    Attributes:
        labels: Class numbers, with -1 where an example has no class, or a row of flags for each example.
        fingerprints: Digests of each input and label as the model gets them, which a retraining checks.
        classes: Class names by number, where labels are names.
        sampler: The sampler's frozen settings.
        numbered: Whether the dataset's labels are numbers, although the classes have names.
        columns: For a table, the names of the columns that make an input.
        kinds: The kinds of those columns, which formats 1 and 2 lack.
    """

    labels: NDArray[Any]
    fingerprints: NDArray[np.uint8]
    classes: list[str | None] | None
    sampler: dict[str, Any]
    numbered: bool = False
    columns: list[Any] | None = None
    kinds: list[str] | None = None

    def __post_init__(self) -> None:
        if self.classes is not None:
            # A class may be a person, so its name goes with its last example. Its number stays taken.
            present = set(np.flatnonzero(count_classes(self.labels)).tolist())
            names = [name if number in present else None for number, name in enumerate(self.classes)]
            object.__setattr__(self, "classes", names)

    def state(self) -> Arrays:
        optional = {"numbered": self.numbered, "columns": self.columns, "kinds": self.kinds}
        return super().state() | {
            "labels": self.labels.copy(),
            "fingerprints": self.fingerprints.copy(),
            "classes": _pack(self.classes),
            "sampler": _pack(self.sampler),
            **{name: _pack(value) for name, value in optional.items() if value},
        }

    @classmethod
    def from_state(cls, state: Arrays) -> "Manifest":
        examples = Examples.from_state(state)
        return cls(
            ids=examples.ids,
            subjects=examples.subjects,
            contents=examples.contents,
            labels=state["labels"],
            fingerprints=state["fingerprints"],
            classes=_unpack(state["classes"]),
            sampler=_unpack(state["sampler"]),
            **{name: _unpack(state[name]) for name in ("numbered", "columns", "kinds") if name in state},
        )


@dataclass(frozen=True)
class RunRecord:
    """A core, and all else that is needed to train on it again.

    Attributes:
        run: Shared by the files of one fit, its retrainings, its resumptions and its reselections.
        generation: One more with each reselection, extension or resumption.
        selected_in: The generation in which the core was selected.
        selected: The size of the core at that time.
        dataset: The dataset's name.
        is_named: Whether the user chose that name.
        positional: Whether ids are no more than positions.
        probe: Whether the model is a `LinearProbe`, whose checkpoint can be updated without code or data.
        validation: The validation examples, where they count as used.
        conditions: The versions, device and Trainer settings on which the bits of the weights depend.
        frozen: For a probe, a digest of the tensors outside its head.
        initial: For a network, its parameters and buffers before training. A file has none that is `left_out`.
        left_out: The type, shape and digest of each frozen tensor that the user's own hook leaves out of a checkpoint.
        eval_modules: The submodules that were in eval mode before training.
        reads_core: Whether the model reads the core while it is set up. `initial` is then from before that.
        weights: For a network that was saved after its fit, whether it has the last weights, the best or others.
    """

    manifest: Manifest
    run: str
    generation: int
    selected_in: int
    selected: int
    dataset: str
    is_named: bool
    positional: bool
    probe: bool
    seed: int
    num_classes: int
    validation: Examples = NO_EXAMPLES
    conditions: dict[str, Any] = field(default_factory=dict)
    resumed: bool = False
    frozen: str | None = None
    initial: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, tuple[str, list[int], str]] = field(default_factory=dict)
    eval_modules: list[str] = field(default_factory=list)
    reads_core: bool = False
    weights: str = LAST
    ledger: Address = field(default_factory=Address)

    @property
    def selection(self) -> str:
        """The id of the selection that the core comes from."""
        return f"{self.run}:{self.selected_in}"

    @property
    def kind(self) -> str:
        return "probe" if self.probe else "network"

    @property
    def core_key(self) -> str:
        """The id of the set of examples that shaped the model."""
        return hashlib.sha256(self.selection.encode() + self.manifest.digest + self.validation.digest).hexdigest()[:32]

    def keeping(self, keep: NDArray[np.bool_]) -> "RunRecord":
        """The record of fewer examples. `keep` covers the core, and then the validation examples."""
        core, validation = np.split(keep, [len(self.manifest.ids)])
        return dataclasses.replace(
            self, manifest=self.manifest.keeping(core), validation=self.validation.keeping(validation)
        )

    def state(self, to_tensor: Callable[[NDArray[Any]], Any]) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "manifest": {name: to_tensor(array) for name, array in self.manifest.state().items()},
            "validation": {name: to_tensor(array) for name, array in self.validation.state().items()},
            "ledger": dataclasses.asdict(self.ledger),
        } | {name: getattr(self, name) for name in _PLAIN_FIELDS}

    @classmethod
    def of(cls, checkpoint: Any, path: object) -> "RunRecord":
        """The record of a checkpoint of any format, whose tensors have a `numpy` method."""
        state = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
        if not isinstance(state, dict) or "state_dict" not in checkpoint:
            raise UnlearningError(
                f"{path} was not written by a run with UnlearningDataModule and SelectiveSampling, so nothing says "
                "what it was trained on. It was left as it is: use a checkpoint of such a run."
            )
        if state.get("format") not in range(1, FORMAT + 1):
            raise UnlearningError(
                f"{path} has format version {state.get('format')!r}, and this torch_unlearn reads versions up to "
                f"{FORMAT}. It was left as it is: upgrade torch_unlearn."
            )
        try:
            state = state | {part: _arrays(state[part]) for part in ("manifest", "validation") if part in state}
            state = _upgrade(state)
            return cls(
                manifest=Manifest.from_state(state["manifest"]),
                validation=Examples.from_state(state["validation"]),
                ledger=Address(**state["ledger"]),
                **{name: state[name] for name in _PLAIN_FIELDS},
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UnlearningError(f"The unlearning record in {path} is damaged ({error!r}). Use a backup.") from error


_PLAIN_FIELDS = (
    *("run", "generation", "selected_in", "selected", "dataset", "is_named", "positional", "probe", "seed"),
    *("num_classes", "conditions", "resumed", "frozen", "initial", "eval_modules", "reads_core", "weights"),
    "left_out",
)


def _arrays(tensors: dict[str, Any]) -> Arrays:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def _upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """A record of any format as one of today's."""
    state, manifest = {"is_named": False, "weights": LAST, "left_out": {}, **state}, state["manifest"]
    if state["format"] > 1:
        return state
    return state | {
        "manifest": manifest | {"contents": np.zeros_like(manifest["fingerprints"])},
        "validation": NO_EXAMPLES.state(),
        "ledger": state["ledger"] | {"request": 0, "stamp": ""},
        "num_classes": max(len(_unpack(manifest["classes"]) or ()), int(manifest["labels"].max(initial=-1)) + 1),
        "reads_core": False,
        "generation": 0,
        "selected_in": 0,
        "positional": state["layout"] is not None,
    }
