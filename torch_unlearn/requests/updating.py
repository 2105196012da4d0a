"""Carrying out a plan's steps on the files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_unlearn.requests.plan import Action, Plan, Step
from torch_unlearn.requests.probe import ProbeLearner, with_new_head
from torch_unlearn.store import checkpoints, files
from torch_unlearn.store.checkpoints import Model
from torch_unlearn.store.exports import Graph, write_export
from torch_unlearn.store.graphs import Inputs
from torch_unlearn.store.headers import EXPORT, read_header
from torch_unlearn.store.heads import head_state
from torch_unlearn.store.survey import Survey

_TRAINING_STATE = ("callbacks", "optimizer_states", "lr_schedulers")


class Updater:
    """Replaces and deletes files. The caller holds the lock.

    Args:
        model: The refitted model, if there is one.
        best: The checkpoint that the refit ranked first, which takes the place of other top-k files.
        restore: Gives the module of a checkpoint. A plan updates an export with a graph only where there is one.
    """

    def __init__(
        self, survey: Survey, model: Model | None, best: Path | None, restore: Callable[[dict[str, Any]], Any] | None
    ) -> None:
        self.survey, self.index, self.model, self.best, self.restore = survey, survey.index, model, best, restore
        # The latest probe that was solved. Its head serves every other file of the same core.
        self._solved = model

    def apply(self, plan: Plan) -> None:
        # Exports come last, as they are made from the checkpoints.
        for step in sorted(plan.having(Action.UPDATE), key=lambda step: step.file.kind == EXPORT):
            self._update(step)
        for step in plan.having(Action.DELETE):
            self._delete(step)

    def _update(self, step: Step) -> None:
        file = step.file
        model = self._new_model(step)
        flags = {"is_top_k": file.is_top_k, "is_copy": file.is_copy}
        if file.kind == EXPORT:
            write_export(self.index, file.path, model, self._graph(file.path), **flags)
            return
        if file.weights_only:
            weights = {name: value for name, value in model.checkpoint.items() if name not in _TRAINING_STATE}
            model = Model(weights, model.record)
        checkpoints.save(self.index, file.path, model, None, **flags)

    def _graph(self, path: Path) -> Graph | None:
        header = read_header(path)
        if header.inputs is None:
            return None
        assert self.restore is not None
        return Graph(header.suffix, Inputs(**header.inputs), self.restore)

    def _new_model(self, step: Step) -> Model:
        if step.source == step.file:
            return self._without_erased(checkpoints.open_checkpoint(step.file.path))
        if step.source is not None:
            return checkpoints.open_checkpoint(step.source.path)
        if step.file.is_top_k and self.best is not None:
            return checkpoints.open_checkpoint(self.best)
        assert self.model is not None
        return self.model

    def _without_erased(self, probe: Model) -> Model:
        cores = self.index.cores
        record = cores.shrink(probe.record, ~cores.erased_in(probe.record))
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
            files.inherit_permissions(path, successor)
        for link in (link for link, target in self.survey.links.items() if target == path):
            if successor:
                files.link(link, successor)
            else:
                files.remove(link)
        self.index.delete(path)
