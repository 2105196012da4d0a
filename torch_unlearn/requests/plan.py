"""What is to become of each file that a search has found. Planning only reads."""

import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.headers import read_header
from torch_unlearn.files.project import DELETE
from torch_unlearn.files.record import FORMAT, LAST, OTHER, RunRecord
from torch_unlearn.files.search import Search
from torch_unlearn.files.tracking import update_command
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import Verdict, judge
from torch_unlearn.ledger.index import DECLARED, EXPORT, FOREIGN, NETWORK, PROBE, File
from torch_unlearn.places import is_old_version, is_remote

OLD_VERSION = "is an old version that the bucket keeps. Delete it (purge does)"
_GIVE_DATASET = (
    "Give that run its dataset, by `torch-unlearn apply` or an empty request with `build`, or delete the file."
)


class Action(Enum):
    KEEP = "keep"
    UPDATE = "update"
    DELETE = "delete"


@dataclass(frozen=True)
class Step:
    """What becomes of one file.

    Attributes:
        verdict: That on its core, or None for an export of a model that the ledger no longer knows.
        source: The checkpoint whose model takes its place. With None, that is the refitted model.
        reason: Why the file keeps a request pending, and what to do.
        needs_code: Whether the run's `build` would finish it.
    """

    file: File
    verdict: Verdict | None
    action: Action = Action.KEEP
    source: File | None = None
    reason: str | None = None
    needs_code: bool = False

    @property
    def is_stale(self) -> bool:
        return self.verdict is None or bool(self.verdict.hits)

    @property
    def state(self) -> str:
        return "stale" if self.is_stale else "in doubt" if self.verdict and self.verdict.doubts else "clean"

    def concerns(self, request: int | None) -> bool:
        """Whether the file may hold an example of a request or, with None, of any."""
        if self.verdict is None or request is None:
            return self.state != "clean"
        return request in self.verdict.requests

    def blocks(self, request: int | None) -> bool:
        """Whether the file may still hold such an example after the step."""
        if self.reason is None or request is None:
            return self.reason is not None
        if self.action is Action.UPDATE and self.verdict is not None:
            return any(doubt.request == request for doubt in self.verdict.doubts)
        return self.concerns(request)


@dataclass(frozen=True)
class Means:
    """What a plan may use.

    Attributes:
        purge: Whether to delete the stale files that cannot be updated. One that is only in doubt stays.
        named: The checkpoint that the user named, which is updated and never deleted.
        restore: For the run whose code is at hand, what gives the module of a checkpoint, from which to write a graph.
        model: The record of a model that has been fitted anew, or is about to be if the plan `is_dry`.
        until: The last request to answer for, if that is not the latest.
        busy: The runs that another process is retraining.
        stuck: For some runs, why their model could not be fitted anew, and for registered versions what they wait for.
        is_apply: Whether the runs' entries in the settings apply. A failure then ends in the receipt, not in an error.
    """

    purge: bool = False
    is_dry: bool = False
    named: Path | None = None
    restore: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    model: RunRecord | None = None
    until: int | None = None
    busy: Collection[str] = ()
    stuck: dict[str, str] = field(default_factory=dict)
    is_apply: bool = False


@dataclass(frozen=True)
class Plan:
    """A step for each file, for the requests up to `until`.

    Attributes:
        missing: The files that were found nowhere. They hold up no request.
        unfinished: The runs whose reselection or extension is not in all their files after the steps.
    """

    until: int
    steps: tuple[Step, ...]
    missing: tuple[Step, ...]
    unfinished: frozenset[str]

    def having(self, *actions: Action) -> list[Step]:
        return [step for step in self.steps if step.action in actions]


class Planner:
    """Makes the plan for what one search has found."""

    def __init__(self, found: Search, means: Means) -> None:
        self.found, self.means, self.ledger = found, means, found.ledger
        self.until = self.ledger.address().request if means.until is None else means.until
        self.verdict = cache(self._judge)
        # The generation that a pending reselection or extension has begun, which the run's own files are to take.
        begun = [key.partition(":") for _, action, key in self.ledger.pending() if action != "forget"]
        self.wanted = {run: int(generation) for run, _, generation in begun}
        self.sources: dict[str, list[File]] = {}
        for file in (file for file in found.present if file.is_checkpoint):
            verdict = self.verdict(file.core)
            if file.kind == PROBE or (verdict and not verdict.hits):
                self.sources.setdefault(file.run, []).append(file)
        self.source, self.entry, self.folder = cache(self._source), cache(found.entry), cache(found.folder)
        self.originals = found.originals(means.named)
        self.named_run = named.run if (named := found.at(means.named)) else None
        self.runs_here = {file.run for file in found.present} | {means.model and means.model.run}

    def _judge(self, core: str) -> Verdict | None:
        table = cores.of_core(self.ledger, core)
        return None if table is None else judge(self.ledger, table).until(self.until)

    def _source(self, run: str, generation: int, is_top_k: bool) -> File | None:
        """The checkpoint of a run that can best take a file's place. A probe's is updated first."""

        def merit(file: File) -> tuple[object, ...]:
            return file.generation, file.is_top_k == is_top_k, file.path == self.means.named, not file.is_copy

        recent = [file for file in self.sources.get(run, ()) if file.generation >= generation]
        return next((file for file in sorted(recent, key=merit)[::-1] if _weights_in(file) != OTHER), None)

    def plan(self) -> Plan:
        with self.ledger.connected():
            steps = [self._step(file) for file in self.found.present] + list(map(self._unseen, self.found.unseen))
            for run in self.means.busy:
                # Its files are yet to be written.
                for core in cores.latest_core(self.ledger, run):
                    place = index.roots(self.ledger).get(run, self.ledger.path.parent)
                    steps.append(self._step(File(place, "", run, 0, core, FOREIGN)))
            missing = [Step(file, self.verdict(file.core)) for file in self.found.missing]
            # A run that the settings call wanted is not gone just because this machine has none of its files.
            absent = [step for step in missing if step.file.run not in self.runs_here]
            steps += [self._unseen(step.file) for step in absent if self.entry(step.file.run)[1] not in (None, DELETE)]
        behind = [step.file.run for step in steps if self._is_outdated(step.file) and step.action is Action.KEEP]
        return Plan(self.until, tuple(steps), tuple(missing), frozenset([*behind, *self.means.busy]))

    def _is_outdated(self, file: File) -> bool:
        is_own = not file.is_copy or file.path == self.means.named
        return is_own and file.kind not in (FOREIGN, DECLARED) and file.generation < self.wanted.get(file.run, 0)

    def _takes_model(self, run: str, generation: int) -> bool:
        model = self.means.model
        return model is not None and model.run == run and generation <= model.generation

    def _step(self, file: File) -> Step:
        verdict = self.verdict(file.core)
        why = verdict.doubts[0].why if verdict and verdict.doubts else None
        step = Step(file, verdict, reason=why and f"{file} may hold an erased example: {why}. {_GIVE_DATASET}")
        if file.run in self.means.busy:
            return self._blocked(step, "another process is retraining its run. Then run: torch-unlearn apply")
        if version := self.found.version_with(file):
            advice = self.means.stuck.get(str(version), "`torch-unlearn apply` renews it, or says why not.")
            return self._blocked(step, f"is registered as {version}. {advice}")
        if step.is_stale and any(map(file.path.is_relative_to, self.originals)):
            return self._blocked(step, "is the original of this copy, and was left as it is. Run: torch-unlearn apply")
        renewed = self._renewed(step, self.wanted[file.run]) if self._is_outdated(file) else step
        if renewed.action is not Action.KEEP:
            return renewed
        step = self._renewed(step, file.generation) if step.is_stale else step
        is_stuck = step.reason is not None and step.action is Action.KEEP
        return Step(file, verdict, Action.DELETE) if is_stuck and self._may_delete(step) else step

    def _may_delete(self, step: Step) -> bool:
        """Whether a file that is stuck may go. A checkpoint stays where the user has shown that its run is wanted."""
        file, means, (home, entry) = step.file, self.means, self.entry(step.file.run)
        if entry == DELETE and means.is_apply:
            return not file.is_copy or file.path.is_relative_to(home) or means.purge
        is_wanted = entry not in (None, DELETE) or file.run in means.stuck or file.run == self.named_run
        return means.purge and step.is_stale and not (is_wanted and file.is_checkpoint)

    def _renewed(self, step: Step, generation: int) -> Step:
        """The step that gives a file a clean model of at least this generation."""
        file, model = step.file, self.means.model
        source = self.source(file.run, generation, file.is_top_k)
        if file.kind == FOREIGN or (file.kind == EXPORT and _is_altered(self.found, file)):
            why = "another program wrote it or keeps it. Make it again from the new model, or delete it (purge does)"
            return self._blocked(step, OLD_VERSION if is_old_version(file.path) else why)
        if (which := _weights_in(file)) == OTHER and file.path != self.means.named:
            why = "its weights were changed after the fit. Make it again from the new model, or delete it (purge does)"
            return self._blocked(step, why)
        if file.kind == PROBE and generation == file.generation:
            return replace(step, action=Action.UPDATE, source=file)
        if file.kind == EXPORT and file.run not in self.means.restore and read_header(file.path).inputs is not None:
            return self._needing_code(step, "only the model's code can write it again", source)
        if (
            file.kind == NETWORK
            and file.is_top_k
            and not file.is_copy
            and file.path != self.means.named
            and which == LAST
        ):
            # A retraining gives its best checkpoints other names.
            latest = model.generation if model and self._takes_model(file.run, generation) else generation
            successor = self.source(file.run, latest, True)
            is_due = self.means.is_dry and self._takes_model(file.run, generation)
            if is_due or (successor and successor.is_top_k and not successor.is_copy):
                return Step(file, step.verdict, Action.DELETE, successor)
        if self._takes_model(file.run, generation):
            return replace(step, action=Action.UPDATE)
        if source is not None:
            return replace(step, action=Action.UPDATE, source=source)
        return self._needing_code(step, "its model must be trained again", file if file.is_checkpoint else None)

    def _needing_code(self, step: Step, why: str, checkpoint: File | None) -> Step:
        if stuck := self.means.stuck.get(step.file.run):
            # All the run's files give one reason, so that it is named once.
            reason = f"The run in {self.folder(step.file.run)} is stale. {stuck}"
            return Step(step.file, step.verdict, reason=reason)
        commands = [] if self.means.is_apply else ["torch-unlearn apply"]
        commands += [update_command(checkpoint.path, True)] if checkpoint else []
        remedy = f"Run {', or '.join(commands)}. Or delete it (purge does)" if commands else "Delete it (purge does)"
        return replace(self._blocked(step, f"{why}. {remedy}"), needs_code=True)

    def _unseen(self, file: File) -> Step:
        untrack, why = f"torch-unlearn untrack {shlex.quote(str(file))}", "cannot be read by this user. Allow that"
        if file.kind == DECLARED:
            why = f"lies out of reach. Replace or delete it, and then run: {untrack}"
        elif is_remote(file.path) and not self.found.tracked[file] and file not in self.found.missing:
            why = "cannot be reached from here. Run torch-unlearn apply where it can"
        elif self.found.tracked[file] is not None:
            why = f"is not here. Run torch-unlearn apply where it is or, if it is deleted: {untrack}"
        return self._blocked(Step(file, self.verdict(file.core)), why)

    def _blocked(self, step: Step, why: str) -> Step:
        """The step that leaves a file as it is. One that is clean holds nothing up."""
        reason = f"{step.file} {'holds' if step.is_stale else 'may hold'} an erased example, and {why}"
        return Step(step.file, step.verdict, reason=None if step.state == "clean" else reason)


def _weights_in(file: File) -> str:
    """Whether a file was saved with the last weights of its fit, the best or others."""
    with suppress(UnlearningError):
        return LAST if file.kind == PROBE else read_header(file.path).weights
    return LAST


def _is_altered(found: Search, file: File) -> bool:
    """Whether an export differs from what the library wrote. Its signature covers only its start and its size."""
    return read_header(file.path).format == FORMAT and not index.producers(found.ledger, [disk.checksum_at(file.path)])
