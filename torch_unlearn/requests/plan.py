"""What a request will do to the model and to each file. Planning only reads."""

import dataclasses
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.cores import Core
from torch_unlearn.store.finding import belongs_to_a_copy
from torch_unlearn.store.headers import EXPORT, read_header
from torch_unlearn.store.index import TrackedFile, update_command
from torch_unlearn.store.marks import Doubt, Entry
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.survey import Survey


class Action(Enum):
    CLEAN = "clean"
    UPDATE = "update"
    DELETE = "delete"
    BLOCKED = "blocked"
    MISSING = "missing"


@dataclass(frozen=True)
class Step:
    """What becomes of one file.

    Attributes:
        core: Its examples, or None for an export of a model that has since been replaced.
        source: The checkpoint whose model takes its place. With None, that is the refitted model.
        reason: Why the file keeps a request pending, and what to do.
    """

    file: TrackedFile
    core: Core | None
    action: Action
    source: TrackedFile | None = None
    reason: str | None = None

    def concerns(self, entry: Entry) -> bool:
        """Whether the file may hold an example that a request erases."""
        if self.core is None:
            return bool(entry)
        erased = entry.seen_from(self.core.scope, self.core.selection)
        return bool(erased.holds(self.core.table).any() or erased.doubt(self.core.table))

    def blocks(self, entry: Entry) -> bool:
        """Whether the file may still hold such an example after the step. An empty request answers for all."""
        if self.reason is None or not entry:
            return self.reason is not None
        if self.core is None or self.action is Action.BLOCKED:
            return self.concerns(entry)
        erased, table = entry.seen_from(self.core.scope, self.core.selection), self.core.table
        return erased.doubt(table[~erased.holds(table)]) is not None


@dataclass(frozen=True)
class Plan:
    """The surviving core, and a step for each file.

    Attributes:
        record: The model's record without the erased examples.
        needs_refit: Whether the model must be fitted again.
        clean: The keys of the cores that hold nothing erased.
        unfinished: The pending reselections whose model is in no file, and must be made again.
    """

    record: RunRecord
    needs_refit: bool
    steps: tuple[Step, ...]
    clean: frozenset[str]
    unfinished: frozenset[str]

    def having(self, *actions: Action) -> list[Step]:
        return [step for step in self.steps if step.action in actions]

    def completes(self, entry: Entry) -> bool:
        """Whether a pending request or reselection is done once the steps are taken."""
        return not self.blockers(entry) if entry else entry.selection not in self.unfinished

    def blockers(self, entry: Entry) -> list[str]:
        """Why a request stays pending."""
        return [step.reason for step in self.steps if step.reason and step.blocks(entry)]


def verdict(survey: Survey, file: TrackedFile, entry: Entry) -> tuple[bool, Doubt | None]:
    """Whether a file holds an example that the ledger or `entry` erases, and why it may hold another."""
    cores = survey.index.cores
    if (core := cores.get(file.core)) is None:
        return True, None
    erased = cores.erased_since_clean(core, survey.records.get(file.path)) | entry.seen_from(core.scope, core.selection)
    holds = erased.holds(core.table)
    return bool(holds.any()), erased.doubt(core.table[~holds] if holds.any() else core.table)


@dataclass
class Planner:
    """Makes plans for one model.

    Attributes:
        target: The checkpoint that the user named, which is updated and never deleted.
        purge: Whether to delete stale files that cannot be updated.
        original: If the target lies in a copy of a run's folder, the folder that was copied.
        has_code: Whether the code of that model is at hand, which an export with a graph is written from.
    """

    survey: Survey
    target: Path | None = None
    purge: bool = False
    original: Path | None = None
    has_code: bool = False

    def plan(self, record: RunRecord, entry: Entry, must_refit: bool = False, is_refitted: bool = False) -> Plan:
        """The plan for `entry`, which is not yet in the ledger, and for all that is."""
        self._entry, self._cores = entry, self.survey.index.cores
        self._verdicts: dict[str, tuple[bool, Doubt | None]] = {}
        own = self._cores.of(record)
        erased = self._cores.erased_since_clean(own, record) | entry.seen_from(own.scope, own.selection)
        holds = erased.holds(own.table)
        surviving = self._cores.shrink(record, ~holds) if holds.any() else record

        present = list(self.survey.present.values())
        self._stale = {file for file in present if self._verdict(file)[0]}
        self._record, self._has_model, self._expects_top_k = surviving, False, False
        needs_refit = must_refit or (bool(holds.any()) and not self._has_newer_model(record))
        self._has_model = needs_refit or is_refitted
        self._expects_top_k = needs_refit and bool(surviving.manifest.ids)
        self._outdated, unfinished = self._find_outdated(present)

        steps = [self._step(file) for file in present]
        steps += [Step(file, self._cores.get(file.core), Action.MISSING) for file in self.survey.missing]
        steps += [self._unreadable(file) for file in self.survey.unreadable]
        clean = {key for key, found in self._verdicts.items() if found == (False, None)}
        clean |= set() if erased.doubt(own.table[~holds]) else {surviving.core_key}
        return Plan(surviving, needs_refit, tuple(steps), frozenset(clean), frozenset(unfinished))

    def _verdict(self, file: TrackedFile) -> tuple[bool, Doubt | None]:
        if file.core not in self._verdicts:
            self._verdicts[file.core] = verdict(self.survey, file, self._entry)
        return self._verdicts[file.core]

    def _has_newer_model(self, record: RunRecord) -> bool:
        """Whether the target is an old backup of a network, which can take its run's present model."""
        if self.target is None or record.probe:
            return False
        return self._source(self.survey.present[self.target], record.generation + 1) is not None

    def _find_outdated(self, present: list[TrackedFile]) -> tuple[dict[TrackedFile, int], set[str]]:
        """The files that a pending reselection can replace, with its generation, and the reselections that cannot."""
        outdated, unfinished = {}, set()
        own = [file for file in present if not file.is_copy or file.path == self.target]
        for selection, run, generation in self.survey.index.ledger.pending_reselections():
            for file in (file for file in own if file.run == run and file.generation < generation):
                has_model = self._takes_model(file, generation) or self._source(file, generation)
                if has_model and not self._lacks_code(file):
                    outdated[file] = generation
                else:
                    unfinished.add(selection)
        return outdated, unfinished

    def _takes_model(self, file: TrackedFile, generation: int) -> bool:
        return self._has_model and file.run == self._record.run and generation <= self._record.generation

    def _source(self, file: TrackedFile, generation: int) -> TrackedFile | None:
        """The checkpoint of a file's run that can best take its place. A probe's is updated first."""
        siblings = [
            other
            for other in self.survey.present.values()
            if other.run == file.run and other.generation >= generation and other.kind != EXPORT
            if other not in self._stale or (other.kind == "probe" and not self._is_original(other))
        ]

        def merit(other: TrackedFile) -> tuple[object, ...]:
            return other.generation, other.is_top_k == file.is_top_k, other.path == self.target, not other.is_copy

        return max(reversed(siblings), key=merit, default=None)

    def _is_original(self, file: TrackedFile) -> bool:
        return self.original is not None and file.path.is_relative_to(self.original)

    def _step(self, file: TrackedFile) -> Step:
        doubt = self._verdict(file)[1]
        reason = (
            None
            if doubt is None
            else f"{file.path} may hold an erased example: {doubt.value}. Or remove it: {_remove(file)}"
        )
        step = Step(file, self._cores.get(file.core), Action.BLOCKED if doubt else Action.CLEAN, reason=reason)
        if file not in self._stale and (file not in self._outdated or self._is_original(file)):
            return step
        if self._is_another_projects(file):
            return Step(file, step.core, Action.MISSING)
        if self._is_original(file):
            return _blocked(
                step, "is the original of this copy, and was left as it is", update_command(file.path, True)
            )

        generation = self._outdated.get(file, file.generation)
        if self._is_superseded(file, generation):
            return Step(file, step.core, Action.DELETE, self._source(file, generation))
        if self._lacks_code(file):
            why = "only the model's code can write it again. Delete it (purge does), or update it"
            source = self._source(file, generation)
            remedy = update_command(source.path, False) if source else "that run's checkpoint comes first"
            return Step(file, step.core, Action.DELETE) if self.purge else _blocked(step, why, remedy)
        is_updated_alone = file.kind == "probe" and file not in self._outdated
        if is_updated_alone and file.path != self.target:
            return dataclasses.replace(step, action=Action.UPDATE, source=file)
        if self._takes_model(file, generation):
            return dataclasses.replace(step, action=Action.UPDATE)
        if (source := self._source(file, generation)) is not None:
            return dataclasses.replace(step, action=Action.UPDATE, source=source)
        if self.purge:
            return Step(file, step.core, Action.DELETE)
        remedy = "update a checkpoint of that run" if file.kind == EXPORT else update_command(file.path, False)
        return _blocked(step, "is from another run or generation. Delete it (purge does), or update it", remedy)

    def _lacks_code(self, file: TrackedFile) -> bool:
        if file.kind != EXPORT or (self.has_code and file.run == self._record.run):
            return False
        return read_header(file.path).inputs is not None

    def _is_superseded(self, file: TrackedFile, generation: int) -> bool:
        """Whether a file is one of a network's old top k, whose successors have other names."""
        is_own = file.run == self._record.run and generation <= self._record.generation
        if not (is_own and file.kind == "network" and file.is_top_k) or file.is_copy or file.path == self.target:
            return False
        successor = self._source(file, max(generation, self._record.generation))
        return self._expects_top_k or (successor is not None and successor.is_top_k and not successor.is_copy)

    def _is_another_projects(self, file: TrackedFile) -> bool:
        """Whether the ledger is a copy, and the file lies outside it and still answers to the original."""
        index = self.survey.index
        if file.path == self.target or file.path.is_relative_to(index.folder):
            return False
        try:
            address = read_header(file.path).ledger
        except UnlearningError:
            return False
        return address is not None and belongs_to_a_copy(address, file.path, index.ledger)

    def _unreadable(self, file: TrackedFile) -> Step:
        step = Step(file, self._cores.get(file.core), Action.CLEAN)
        is_stale, doubt = self._verdict(file)
        return _blocked(step, "cannot be read by this user", "allow that") if is_stale or doubt else step


def _blocked(step: Step, why: str, remedy: str) -> Step:
    return Step(
        step.file, step.core, Action.BLOCKED, reason=f"{step.file.path} holds an erased example, and {why}: {remedy}"
    )


def _remove(file: TrackedFile) -> str:
    return f"rm {shlex.quote(str(file.path))}"


def copied_folders(survey: Survey, target: Path) -> tuple[Path, Path] | None:
    """If the target lies in a copy of its run's whole folder, that folder and the copy."""
    own = survey.present[target]
    root = survey.index.roots().get(own.run)
    siblings: Collection[Path] = [file.path for file in survey.present.values() if file.run == own.run]
    for twin in (path for path in siblings if path != target and path.name == target.name):
        original, copy = files.differing_folders(twin, target)
        if root is None or not root.is_relative_to(original) or copy.is_relative_to(original):
            continue
        inside = [path for path in siblings if path.is_relative_to(original) and not survey.present[path].is_copy]
        is_mirrored = all((copy / path.relative_to(original)).parent.is_dir() for path in inside)
        if is_mirrored and len(inside) > (copy == target.parent):
            return original, copy
    return None
