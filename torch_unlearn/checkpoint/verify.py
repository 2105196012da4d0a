"""Checking that a checkpoint is what a fresh fit on its core gives."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_unlearn.checkpoint.opening import Build, Opened, PathLike, build_throwaway, restore_run
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.stored import unpack
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.probe_file import frozen_digest, head_state, state_digest
from torch_unlearn.store.record import environment


def verify_checkpoint(path: PathLike, build: Build | None = None, *, ledger: PathLike | None = None) -> bool:
    """Fit again on the checkpoint's core, and say whether every tensor has the same bits. No file changes.

    Raises:
        UnlearningError: If the file holds an erased example, or, saying "cannot compare", if equal bits are not
            to be expected: other versions, device, threads or Trainer settings, or a fit that was resumed.
    """
    opened = Opened.at(path, ledger)
    opened.refuse_stale()
    return compare(opened, None if opened.record.probe or build is None else build_throwaway(build))


class CannotCompare(UnlearningError):
    def __init__(self, opened: Opened, reason: str) -> None:
        super().__init__(f"Verification cannot compare {opened.path} with a fresh fit: {reason}")
        self.reason = reason


def compare(opened: Opened, built: tuple[Any, Any, Any] | None) -> bool:
    """The comparison itself. `built` comes from `build_throwaway`."""
    if opened.record.probe:
        return _verify_probe(opened)
    if opened.record.resumed:
        raise CannotCompare(opened, "its fit was resumed, which changes the bits. The next retraining ends that.")
    if opened.record.conditions["world_size"] > 1:
        raise CannotCompare(opened, "it was trained by several ranks, and a checkpoint is refitted in one process.")
    if built is None:
        raise opened.need_build("Verifying this model")
    return _verify_network(opened, built)


def _expect(opened: Opened, here: Mapping[str, Any]) -> None:
    there = opened.record.conditions
    if differing := [
        f"{name} was {there.get(name)} and is {now}" for name, now in here.items() if there.get(name) != now
    ]:
        raise CannotCompare(opened, f"{'; '.join(differing)}. Verify under the conditions of training.")


def _verify_probe(opened: Opened) -> bool:
    state, manifest = opened.checkpoint["state_dict"], opened.record.manifest
    head = head_state(state)
    try:
        agrees = unpack(head["ids"]) == manifest.ids and torch.equal(head["labels"], manifest.labels)
        if not agrees or frozen_digest(state) != opened.record.frozen:
            return False
        on_gpu = torch.cuda.is_available() and not opened.record.conditions["device"].startswith("cpu")
        device = torch.device("cuda" if on_gpu else "cpu")
        rows, labels = head["rows"].to(device), manifest.labels.to(device)
        fresh = (
            CoreSetClassifier().fit_core(rows, labels, manifest.ids, manifest.sampler, len(head["sums"])).state_dict()
        )
    except torch.OutOfMemoryError:
        raise
    except (KeyError, ValueError, IndexError, RuntimeError):
        return False

    def integers(tensors: Mapping[str, torch.Tensor]) -> str:
        return state_digest({name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()})

    # The integers are the same on every machine, so they can prove a file wrong anywhere.
    if integers(fresh) != integers(head):
        return False
    if state_digest(fresh) == state_digest(head):
        return True
    _expect(opened, environment(device))
    return False


def _verify_network(opened: Opened, built: tuple[Any, Any, Any]) -> bool:
    from torch_unlearn.lightning import repeat
    from torch_unlearn.lightning.saving import dump

    run = restore_run(opened, built, None)
    trainer, data, step = run.trainer, run.data, opened.checkpoint["global_step"]
    conditions = repeat.conditions(trainer, data)
    # Most releases leave the bits alone, so another one is worth the refit.
    _expect(opened, {name: now for name, now in conditions.items() if name != "torch_unlearn"})
    run.check_can_retrain(data.source, opened.record.manifest)
    refits: set[str] = set()

    def observe(checkpoint: dict[str, Any]) -> None:
        if checkpoint["global_step"] == step:
            refits.add(state_digest(checkpoint["state_dict"]))

    data.custody.observer = observe
    try:
        run.replay()
        observe(dump(trainer, "optimizer_states" not in opened.checkpoint))
    finally:
        data.custody.observer = None
    if state_digest(opened.checkpoint["state_dict"]) in refits:
        return True
    _expect(opened, conditions)
    if changed := repeat.changed_hyperparameters(run.model, opened.checkpoint):
        raise CannotCompare(opened, f"{'; '.join(changed)}. Build the model as the run did.")
    if not refits and step < trainer.global_step:
        raise CannotCompare(opened, f"it was saved at step {step}, where the Trainer from `build` saves nothing.")
    if trainer.strategy.root_device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        raise CannotCompare(opened, "GPU kernels vary from run to run. Train with Trainer(deterministic=True).")
    return False
