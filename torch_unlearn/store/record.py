"""What a checkpoint says about its core and its run, under the key "torch_unlearn"."""

import dataclasses
import platform
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_unlearn import __version__
from torch_unlearn.core.ids import Id
from torch_unlearn.core.stored import pack, unpack
from torch_unlearn.errors import UnlearningError

KEY = "torch_unlearn"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """The core's examples, in the order of their ids. It is a function of the surviving core and the settings."""

    ids: list[Id]
    subjects: list[Id] | None
    labels: Tensor
    fingerprints: Tensor
    classes: list[str | None] | None
    sampler: dict[str, Any]

    def __post_init__(self) -> None:
        if self.classes is not None:
            # A class may be a person, so its name goes with its last example. Its number stays taken.
            present = set(self.labels.tolist())
            names = [name if number in present else None for number, name in enumerate(self.classes)]
            object.__setattr__(self, "classes", names)

    def keeping(self, keep: list[bool]) -> "Manifest":
        mask = np.array(keep, dtype=bool)
        return dataclasses.replace(
            self,
            ids=list(compress(self.ids, keep)),
            subjects=None if self.subjects is None else list(compress(self.subjects, keep)),
            labels=torch.from_numpy(self.labels.numpy()[mask]),
            fingerprints=torch.from_numpy(self.fingerprints.numpy()[mask]),
        )

    def copies(self, keep: list[bool]) -> list[Id]:
        """The examples to keep that are exact copies of one that is to go."""
        prints = [row.tobytes() for row in self.fingerprints.numpy()]
        gone = {fingerprint for fingerprint, kept in zip(prints, keep, strict=True) if not kept}
        return [
            id_ for id_, fingerprint, kept in zip(self.ids, prints, keep, strict=True) if kept and fingerprint in gone
        ]

    def state(self) -> dict[str, Tensor]:
        return {name: value.clone() if isinstance(value, Tensor) else pack(value) for name, value in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "Manifest":
        tensors: dict[str, Any] = {name: state[name].cpu().clone() for name in ("labels", "fingerprints")}
        return cls(**tensors, **{name: unpack(state[name]) for name in ("ids", "subjects", "classes", "sampler")})


@dataclass(frozen=True)
class Record:
    """A core, and all else that is needed to train on it again.

    Attributes:
        run: Shared by the files of one fit and of its retrainings.
        dataset: The dataset's name in the ledger.
        probe: Whether the model is a `LinearProbe`, whose checkpoint can be mended without code or data.
        selected: The size of the core when it was chosen.
        layout: Where ids are only positions, the ledger's entry for the order of the dataset.
        conditions: The versions, device and Trainer settings on which the bits of the weights depend.
        frozen: For a probe, a digest of the tensors outside its head.
        initial: For another model, its parameters and buffers before training.
        eval_modules: The submodules that were in eval mode before training.
        ledger: Where the ledger was when the file was written.
    """

    manifest: Manifest
    run: str
    dataset: str
    probe: bool
    seed: int
    selected: int
    layout: str | None
    conditions: dict[str, Any] = field(default_factory=dict)
    resumed: bool = False
    frozen: str | None = None
    initial: dict[str, Tensor] = field(default_factory=dict)
    eval_modules: list[str] = field(default_factory=list)
    ledger: dict[str, str] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        return {"format": FORMAT} | vars(self) | {"manifest": self.manifest.state()}

    @classmethod
    def of(cls, checkpoint: Any, path: object) -> "Record":
        """The record of a loaded checkpoint."""
        state = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
        if not isinstance(state, dict) or "state_dict" not in checkpoint:
            raise UnlearningError(
                f"{path} was not written by a run with UnlearningDataModule and SelectiveSampling, so nothing says "
                "what it was trained on. It was left as it is: use a checkpoint of such a run."
            )
        if state.get("format") != FORMAT:
            raise UnlearningError(
                f"{path} has format version {state.get('format')!r}, and this torch_unlearn reads version {FORMAT}. "
                "It was left as it is: upgrade torch_unlearn."
            )
        try:
            fields = {name: value for name, value in state.items() if name != "format"}
            return cls(Manifest.from_state(fields.pop("manifest")), **fields)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UnlearningError(f"The unlearning record in {path} is damaged ({error!r}). Use a backup.") from error


def environment(device: torch.device) -> dict[str, Any]:
    """What the bits of a floating-point result depend on, apart from its inputs."""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "torch_unlearn": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {cpu}",
        "threads": torch.get_num_threads(),
    }
