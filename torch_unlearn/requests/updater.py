"""Carrying out a plan's steps on the files."""

import dataclasses
from pathlib import Path
from typing import Any

from torch_unlearn.errors import StorageError, UnlearningError, explain
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.checkpoints import Model, head_state
from torch_unlearn.files.exports import Graph, Inputs, write_export
from torch_unlearn.files.headers import read_header
from torch_unlearn.files.record import BEST, LAST
from torch_unlearn.files.search import Search, foreign_signature
from torch_unlearn.ledger import index
from torch_unlearn.ledger.index import EXPORT, FOREIGN
from torch_unlearn.places import Remote
from torch_unlearn.requests.plan import OLD_VERSION, Action, Means, Plan, Step
from torch_unlearn.requests.probe import ProbeLearner, with_new_head
from torch_unlearn.requests.protocols import Learner

_TRAINING_STATE = ("callbacks", "optimizer_states", "lr_schedulers")


def _version_of(path: Any) -> Any:
    return path.version() if isinstance(path, Remote) and path.exists() else None


class Updater:
    """Replaces and deletes files. The caller holds the lock.

    Args:
        learner: That of a model which has been fitted anew, and whose `checkpoint` this is.
    """

    def __init__(self, found: Search, means: Means, learner: Learner | None, checkpoint: Any) -> None:
        self.found, self.ledger, self.means = found, found.ledger, means
        self.best = None if learner is None else learner.best
        # The latest probe that was solved serves every other file of the same core.
        self.model = self._solved = None if learner is None else Model(checkpoint, learner.record)
        if self.model is not None:
            checkpoints.note_head(self.ledger, self.model)

    def carry_out(self, plan: Plan) -> tuple[Plan, list[Exception]]:
        """Take the steps, and return the plan as it went, with the failures. One file holds up no other."""
        steps, failures = [], {}
        # Exports are made from checkpoints, and nothing is deleted before its successor stands.
        for step in sorted(plan.steps, key=lambda step: (step.action is Action.DELETE, not step.file.is_checkpoint)):
            kept = step.action is not Action.KEEP and _version_of(step.file.path)
            try:
                self._take(step)
            except Exception as error:
                why = f"{step.file} could not be brought up to date. {explain(error)}"
                step = Step(step.file, step.verdict, reason=why)
                if step.file.kind == EXPORT and type(error) is UnlearningError and self.means.purge:
                    self._take(step := Step(step.file, step.verdict, Action.DELETE))
                else:
                    failures[step.file.run] = UnlearningError(why)
            steps.append(step)
            if kept and step.state != "clean" and kept != _version_of(step.file.path) and kept.exists():
                steps.append(self._of_old_version(step, kept))
        went = dataclasses.replace(plan, steps=tuple(steps), unfinished=plan.unfinished.union(failures))
        return went, list(failures.values())

    def _of_old_version(self, step: Step, path: Path) -> Step:
        """The step for what a bucket has kept of a file that has just been replaced or deleted."""
        old = dataclasses.replace(step.file, path=path, signature=foreign_signature(path), kind=FOREIGN, is_copy=True)
        index.track(self.ledger, old)
        reason = f"{old} holds an erased example, and {OLD_VERSION}"
        if self.means.purge and step.is_stale:
            try:
                self._take(deletion := Step(old, step.verdict, Action.DELETE))
                return deletion
            except StorageError as error:
                reason = f"{reason}. {error}"
        return Step(old, step.verdict, reason=reason)

    def _take(self, step: Step) -> None:
        if step.action is not Action.KEEP:
            (self._update if step.action is Action.UPDATE else self._delete)(step)
            index.untrack(self.ledger, [step.file] if disk.signature_at(step.file.path) != step.file.signature else [])

    def _update(self, step: Step) -> None:
        file, model = step.file, self._new_model(step)
        # A file that was saved with the best weights stays one.
        which = BEST if file.is_top_k and read_header(file.path).weights == BEST else LAST
        model = model._replace(record=dataclasses.replace(model.record, weights=which))
        flags = {"is_top_k": file.is_top_k, "is_copy": file.is_copy}
        if file.kind == EXPORT:
            header = read_header(file.path)
            restore = self.means.restore.get(file.run)
            graph = Graph(header.suffix, Inputs(**header.inputs), restore) if header.inputs and restore else None
            write_export(self.ledger, file.path, model, graph, **flags)
            return
        if file.weights_only:
            weights = {name: value for name, value in model.checkpoint.items() if name not in _TRAINING_STATE}
            model = Model(weights, model.record)
        checkpoints.save(self.ledger, file.path, model, None, **flags)

    def _new_model(self, step: Step) -> Model:
        if step.source is not None:
            model = checkpoints.open_checkpoint(step.source.path)
            return self._without_erased(model) if model.record.probe else model
        if step.file.is_top_k and self.best is not None:
            return checkpoints.open_checkpoint(self.best)
        assert self.model is not None
        return self.model

    def _without_erased(self, probe: Model) -> Model:
        record = tracking.without(self.ledger, probe.record, tracking.verdict_of(self.ledger, probe.record).erased)
        if record is probe.record:
            return probe
        if self._solved is not None and self._solved.record.core_key == record.core_key:
            checkpoint = with_new_head(probe.checkpoint, head_state(self._solved.checkpoint["state_dict"]))
            return Model(checkpoint, dataclasses.replace(record, conditions=self._solved.record.conditions))
        learner = ProbeLearner.of(probe)
        learner.refit(record)
        self._solved = Model(learner.checkpoint(), learner.record)
        return self._solved

    def _delete(self, step: Step) -> None:
        path = step.file.path
        successor = step.source and (self.best or step.source.path)
        if successor and successor.parent == path.parent:
            disk.inherit_permissions(path, successor)
        for link in (link for link, target in self.found.walk.links.items() if target == path):
            if successor:
                disk.link(link, successor)
            else:
                disk.remove(link)
        disk.remove(path)
