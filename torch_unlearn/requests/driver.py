"""The one driver of requests, dry runs, reselections and extensions: lock, plan, check, record, refit, apply.

What is left to do is never stored. It is whatever files the ledger's marks still touch, so any later request
finishes one that was cut short.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_unlearn.core.ids import Id, as_ids, keys
from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.errors import LostExamplesError, PendingError, UnlearningError
from torch_unlearn.requests import holders, redaction, reporting
from torch_unlearn.requests.datasets import Split
from torch_unlearn.requests.joining import refuse_superseded
from torch_unlearn.requests.learner import CoreRows, Learner, NewCore
from torch_unlearn.requests.parse import Reference, Request, parse_request, refuse_near_misses
from torch_unlearn.requests.plan import Action, Plan, Planner, copied_folders
from torch_unlearn.requests.readmission import readmit
from torch_unlearn.requests.screening import refuse_other_length
from torch_unlearn.requests.targets import Targets
from torch_unlearn.store import documents
from torch_unlearn.store.headers import EXPORT, Header, read_header
from torch_unlearn.store.index import FileIndex, TrackedFile
from torch_unlearn.store.marks import Entry
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Scope
from torch_unlearn.store.survey import Survey

# Each is told the ledger's path and id when a request is recorded, so that no stale model in this process is served.
LISTENERS: list[Callable[[Path, str], None]] = []


def here(work: Callable[[], Any]) -> Any:
    return work()


def _no_learner() -> Learner:
    raise UnlearningError("This request needs the model, which is not at hand.")


@dataclass
class Driver:
    """One request or reselection. Under `ddp` every rank takes every step, and only the first has an index.

    Attributes:
        record: The record of the model that the request is sent to.
        get_learner: Gives that model's learner. It is called only if the model must be fitted again.
        splits: The training set and then any others, where they are at hand.
        target: The checkpoint that the user named, with its header.
        must_refit: Whether the model is not what its record says, after a refit that failed.
        restore: Gives the module of a checkpoint of this run, where the model's code is at hand.
    """

    own_index: FileIndex | None
    record: RunRecord
    get_learner: Callable[[], Learner] = _no_learner
    splits: Sequence[Split] = ()
    target: tuple[Path, Header] | None = None
    purge: bool = False
    must_refit: bool = False
    on_rank_zero: Callable[[Callable[[], Any]], Any] = here
    restore: Callable[[dict[str, Any]], Any] | None = None

    @property
    def index(self) -> FileIndex:
        if self.own_index is None:
            raise UnlearningError(
                "The ledger of this model's checkpoint was not found. Nothing was changed: pass it to the DataModule "
                "as `ledger` or, if it is lost, run `torch-unlearn recover` on the checkpoint."
            )
        return self.own_index

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.own_index is None else self.own_index.ledger.lock()

    def erase(self, indices: Any, ids: Any, subjects: Any, reference: Reference, dry_run: bool = False) -> Receipt:
        with self._lock():
            record = self.on_rank_zero(lambda: self._plan_request(self._parse(indices, ids, subjects, reference)))
            if dry_run:
                self._report(self.index.ledger.pending())
                return self._receipt
            learner = None if record is None else self.get_learner()
            try:
                if learner is not None:
                    learner.check(record)
            except LostExamplesError as error:
                # The person has asked, whatever became of other people's examples.
                self.on_rank_zero(self._record_request)
                raise PendingError(
                    f"The request is recorded but not finished, and the model may not be used until it is. {error}\n"
                    "After restoring them, send any request, even an empty one, to finish it."
                ) from error
            self.on_rank_zero(self._record_request)
            with _unfinished("The request", "send any request, even an empty one"):
                return self._refit_and_apply(learner, record)

    def reselect(self, select: Callable[[], NewCore]) -> list[str]:
        """Take a new core, and return the files that changed."""
        return self._next_generation("reselect", select, _unfinished("The reselection", "reselect again"))

    def extend(self, select: Callable[[], NewCore]) -> list[str]:
        """Take a grown core, and return the files that changed."""

        def grow() -> NewCore:
            self.on_rank_zero(lambda: refuse_superseded(self._survey, self.record))
            return select()

        remedy = "send an empty request and, if the core has not grown by then, extend again"
        return self._next_generation("extend", grow, _unfinished("The extension", remedy))

    def _next_generation(
        self, action: str, select: Callable[[], NewCore], unfinished: contextlib.AbstractContextManager[None]
    ) -> list[str]:
        with self._lock():
            learner = self.get_learner()
            learner.check(None)
            self.on_rank_zero(self._look)
            selection = select()
            record = self.on_rank_zero(lambda: self._record_generation(action, selection.enter))
            selection.take_effect()
            with unfinished:
                receipt = self._refit_and_apply(learner, record, selection.rows)
        return [*receipt.replaced, *receipt.deleted]

    def readmit(self, indices: Any, ids: Any, subjects: Any) -> int:
        """Undo a mistaken erasure, and return the number of the ledger's entry."""
        scope = Scope.of(self.record)
        number: int = self.on_rank_zero(lambda: readmit(self.index.ledger, scope, self._parse(indices, ids, subjects)))
        return number

    def _parse(self, indices: Any, ids: Any, subjects: Any, reference: Reference = None) -> Request:
        """The request in its checked form."""
        record, dataset = self.record, self.splits[0].dataset_ids if self.splits else None
        size = refuse_other_length(self.index.ledger, record, dataset)
        indices, ids = as_ids(indices, "indices"), as_ids(ids)
        if record.positional:
            texts: list[Id] = [
                k for k in keys(ids + indices) if isinstance(k, str) and not k.startswith(("val/", "test/"))
            ]
            refuse_near_misses(texts, "Id", record.manifest.ids, "the core")
        return parse_request(indices, ids, subjects, dataset, record.positional, size, reference)

    def _look(self) -> None:
        survey = Survey(self.index, self.target)
        path = self.target[0] if self.target else None
        original, copy = (path and copied_folders(survey, path)) or (None, None)
        if copy is not None and not copy.is_relative_to(self.index.folder):
            survey = Survey(self.index, self.target, [copy])
        self._survey, self._planner = survey, Planner(survey, path, self.purge, original, bool(self.restore))

    def _plan_request(self, request: Request) -> RunRecord | None:
        """Plan, and return the surviving record if the model must be fitted to it."""
        self._look()
        self._targets = Targets(self.index, self.record, self.splits, request)
        self._entry = self._targets.entry
        cores = reporting.stored_cores(self._survey, self.index.cores.of(self.record))
        self._targets.add_what_is_known_of(cores)
        self._plan = self._planner.plan(self.record, self._entry, self.must_refit)
        self._receipt = reporting.first_receipt(self._targets, cores, self._plan)
        return self._plan.record if self._plan.needs_refit else None

    def _record_request(self) -> None:
        """Enter the request. From here on it cannot be lost."""
        ledger, plan, receipt, entry = self.index.ledger, self._plan, self._receipt, self._entry
        has_work = plan.needs_refit or plan.having(Action.UPDATE, Action.DELETE) or redaction.has_documents(self.index)
        with ledger.transaction():
            self._survey.save()
            self.index.cores.save(plan.record)
            if entry:
                # A request that touches nothing is done as soon as it is recorded, which saves a second commit.
                is_done = not has_work and not plan.blockers(entry)
                receipt.request, receipt.time = ledger.log(
                    "forget", self.record.scope, entry, receipt.counts(), is_done, self._targets.references()
                )
                self.index.cores.mark_clean(plan.clean, receipt.request)
            holders.note_holders(self.index, plan, entry, receipt.request or 0)
        for listener in LISTENERS:
            listener(ledger.path, ledger.id)

    def _record_generation(self, action: str, enter: Callable[[], RunRecord]) -> RunRecord:
        with self.index.ledger.transaction():
            self._survey.save()
            record = enter()
            self._entry = Entry(record.selection)
            self.index.ledger.log(action, record.scope, self._entry, {"core": record.selected}, done=False)
        self._plan = self._planner.plan(record, self._entry, must_refit=True)
        self._receipt = Receipt(True, [], [], [], [], Capacity(record.selected, record.selected))
        return record

    def _refit_and_apply(
        self, learner: Learner | None, record: RunRecord | None, rows: CoreRows | None = None
    ) -> Receipt:
        checkpoint, written = None, []
        if learner is not None and record is not None:
            written = learner.refit(record, rows, self._replaceable() if self.own_index else ())
            checkpoint = learner.checkpoint()
        receipt: Receipt = self.on_rank_zero(lambda: self._apply(learner, checkpoint, written))
        return receipt

    def _replaceable(self) -> list[TrackedFile]:
        """The checkpoints whose names the files of a retraining may take."""
        record = self._plan.record
        own = [step.file for step in self._plan.having(Action.CLEAN, Action.UPDATE, Action.DELETE)]
        return [f for f in own if f.run == record.run and f.generation <= record.generation and f.kind != EXPORT]

    def _apply(self, learner: Learner | None, checkpoint: dict[str, Any] | None, written: list[Path]) -> Receipt:
        if learner is not None and not learner.record.probe:
            # The retraining has written files of its own.
            self.target = self.target and (self.target[0], read_header(self.target[0]))
            self._look()
            self._plan = self._planner.plan(learner.record, Entry(), is_refitted=True)
        plan = self._plan
        changing = plan.having(Action.UPDATE, Action.DELETE)
        if changing:
            # These need torch, which a request that changes no model does without.
            from torch_unlearn.requests.updating import Updater
            from torch_unlearn.store.checkpoints import Model

            model = Model(checkpoint, learner.record) if learner and checkpoint else None
            Updater(self._survey, model, learner.best if learner else None, self.restore).apply(plan)
        self._receipt.replaced = sorted(map(str, written))
        pending = self.index.ledger.pending()
        for path, text in self._report(pending).items():
            documents.write_text(path, text)
        self._finish(plan, [step.file for step in changing], pending)
        return self._receipt

    def _report(self, pending: dict[int, Entry]) -> dict[Path, str]:
        """Complete the receipt, and return the new text of each document that must lose a name."""
        entries = [self._entry, *pending.values()]
        reporting.add_files(self._receipt, self._plan, self._survey, entries)
        texts = redaction.redacted_texts(self.index, entries, self.record, self._plan.record)
        self._receipt.redacted = list(map(str, texts))
        return texts

    def _finish(self, plan: Plan, changed: list[TrackedFile], pending: dict[int, Entry]) -> None:
        """Enter what has been done."""
        index = self.index
        done = [number for number, entry in pending.items() if plan.completes(entry)]
        if not (done or changed or plan.needs_refit or self._receipt.skipped):
            return
        with index.ledger.transaction():
            self._survey.save()
            for file in changed:
                index.untrack(file)
            holders.settle_holders(index, plan)
            index.ledger.complete(done)
            index.cores.drop_superseded(plan.record)


@contextlib.contextmanager
def _unfinished(what: str, remedy: str) -> Iterator[None]:
    """Report a failure after the first change as what it is: not a refusal."""
    try:
        yield
    except Exception as error:
        raise PendingError(
            f"{what} is recorded but not finished, because of {type(error).__name__}: {error}\n"
            f"Remove the cause, then {remedy}, to finish it."
        ) from error
    except BaseException:
        logging.getLogger(__name__).warning(f"Interrupted. {what} is pending: {remedy}, to finish it.")
        raise
