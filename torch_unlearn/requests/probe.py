"""The learner of a `LinearProbe`. It needs neither Lightning, the encoder nor the dataset."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.fixed import exact_device
from torch_unlearn.core.ids import keys
from torch_unlearn.core.stored import unpack
from torch_unlearn.files.checkpoints import (
    Model,
    frozen_digest,
    head_state,
    holds_a_head,
    load_head,
    named_head,
    with_head,
)
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import environment, state_digest
from torch_unlearn.ledger.index import File
from torch_unlearn.requests.protocols import CoreRows, expect_conditions

CPU = torch.device("cpu")


class ProbeLearner:
    """A probe's head, which forgets by subtracting rows from its statistics.

    Args:
        checkpoint: Gives the checkpoint around the head.
        device: Where the head is solved.
    """

    best: Path | None = None

    def __init__(
        self,
        head: CoreSetClassifier,
        record: RunRecord,
        checkpoint: Callable[[], dict[str, Any]] = dict,
        device: torch.device = CPU,
    ) -> None:
        self.head, self.record, self.checkpoint, self.device = head, record, checkpoint, exact_device(device)

    @classmethod
    def of(cls, model: Model) -> "ProbeLearner":
        """The learner of a loaded checkpoint."""
        head = load_head(model.checkpoint)
        return cls(head, model.record, lambda: with_new_head(model.checkpoint, head.state_dict()))

    def check(self, record: RunRecord | None) -> None:
        """A head can always be refitted."""

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        head, home, manifest = self.head, self.head.device, record.manifest
        if rows is not None:
            labels = torch.tensor(manifest.labels, device=home)
            schema = {"columns": manifest.columns, "kinds": manifest.kinds}
            settings = manifest.sampler | {name: value for name, value in schema.items() if value}
            head.fit_core(rows.rows.to(home), labels, manifest.ids, settings, rows.num_classes)
        elif erased := head.core.slots.keys() - keys(manifest.ids):
            head.remove(list(erased))
        if {home.type, self.device.type} != {"cpu"}:
            # Between calls Lightning keeps a model on the CPU, which rounds otherwise. Asking for the state solves it.
            head.to(self.device).state_dict()
            head.to(home)
        self.record = dataclasses.replace(record, conditions=environment(self.device))
        return []

    def verify(self, checkpoint: dict[str, Any]) -> bool:
        """Whether a checkpoint has the bits of a fresh fit on `record`."""
        state, manifest = checkpoint["state_dict"], self.record.manifest
        head = head_state(state)
        on_gpu = torch.cuda.is_available() and not self.record.conditions["device"].startswith("cpu")
        try:
            blank = CoreSetClassifier(head=named_head(state)).to("cuda" if on_gpu else "cpu")
            fresh = ProbeLearner(blank, self.record, device=blank.device)
            if unpack(head["ids"]) != manifest.ids or frozen_digest(state) != self.record.frozen:
                return False
            fresh.refit(self.record, CoreRows(head["rows"], len(head["sums"])))
            refitted = fresh.head.state_dict()
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, IndexError, RuntimeError, TypeError):
            return False
        # The integers are the same on every machine, so they can prove a file wrong anywhere.
        if _integers(refitted) != _integers(head):
            return False
        if state_digest(refitted) == state_digest(head):
            return True
        expect_conditions(self.record, fresh.record.conditions)
        return False


def _integers(tensors: Mapping[str, Tensor]) -> str:
    return state_digest({name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()})


def with_new_head(checkpoint: dict[str, Any], head: Mapping[str, Tensor]) -> dict[str, Any]:
    """A probe's checkpoint with another head, and without the old one's scores or any copy of it."""
    kept = {name: value for name, value in checkpoint.items() if name == "state_dict" or not holds_a_head(value)}
    emptied: dict[str, Any] = {"callbacks": {}} if "callbacks" in checkpoint else {}
    return kept | emptied | {"state_dict": with_head(checkpoint["state_dict"], head)}
