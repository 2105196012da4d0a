"""The one way of requests, dry runs, reselections and extensions: record, refit, search, plan, update.

What is left to do is never stored. It is whatever files the ledger finds stale, so `apply`, or any later request
that touches a core, finishes one that was cut short.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.errors import BusyError, LostExamplesError, UnlearningError, explain
from torch_unlearn.files import tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.search import Search, locked_search, search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.requests import results
from torch_unlearn.requests.plan import Action, Means, Plan, Planner
from torch_unlearn.requests.protocols import Learner, NewCore, Split
from torch_unlearn.requests.recording import Recorded, record_names, unfinished
from torch_unlearn.requests.request import Names
from torch_unlearn.requests.results import redact

# Each is given the ledger when a request has touched a core, so that no stale model in this process is served.
LISTENERS: list[Callable[[Ledger], None]] = []


def here(work: Callable[[], Any]) -> Any:
    return work()


@dataclass(frozen=True)
class Refit:
    """What becomes of the model that a request was sent to.

    Attributes:
        is_due: Whether it is to be fitted again.
        before: The plan from before a retraining, which answers for the requests up to then.
        old: The checkpoints whose names those of the retraining may take.
        written: The files that the retraining wrote.
        error: Why the model was not fitted. If that `is_ruled_out`, nothing has failed, and the receipt just says so.
    """

    is_due: bool = False
    before: Plan | None = None
    old: Sequence[index.File] = ()
    written: Sequence[Path] = ()
    error: Exception | None = None
    is_ruled_out: bool = False


@dataclass(frozen=True)
class Driver:
    """A model, or the whole project, as the target of requests. Under `ddp` every rank takes every step.

    Attributes:
        own_ledger: The ledger, on the first rank. For a dry run it is a scratch copy.
        record: That of the model, unless the target is the project.
        place: The checkpoint or the folder that the user named. A model in memory has its run's root folder.
        get_learner: Gives the model's learner, where that is at hand. It is called only if it must be fitted again.
        splits: The training set and then any others, where they are at hand.
        must_refit: Whether the model is not what its record says, after a refit that failed.
    """

    own_ledger: Ledger | None
    record: RunRecord | None
    place: Path
    means: Means = field(default_factory=Means)
    get_learner: Callable[[], Learner] | None = None
    splits: Sequence[Split] = ()
    must_refit: bool = False
    on_rank_zero: Callable[[Callable[[], Any]], Any] = here

    @property
    def ledger(self) -> Ledger:
        if self.own_ledger is None:
            raise UnlearningError(
                "The ledger of this model's checkpoint was not found. Nothing was changed: pass it to the DataModule "
                "as `ledger` or, if it is lost, run `torch-unlearn recover` on the checkpoint."
            )
        return self.own_ledger

    @property
    def run(self) -> str:
        return "" if self.record is None else self.record.run

    def erase(self, names: Names) -> Receipt:
        """Record a request, and do what can be done of it. An empty one answers for all that came before."""
        recorded: Recorded = self.on_rank_zero(lambda: self._record(names))
        with unfinished("The request"), ExitStack() as locks:
            if recorded.is_done and not self.must_refit:
                receipt: Receipt = self.on_rank_zero(lambda: self._finish_untouched(recorded))
                return receipt
            refit: Refit = self.on_rank_zero(lambda: self._begin(locks))
            if not refit.is_due or self.means.is_dry:
                return self._finish(recorded, refit, None)
            return self._finish(recorded, *self._refit(refit))

    def _record(self, names: Names) -> Recorded:
        if self.ledger.is_scratch and not self.means.is_dry:
            raise UnlearningError(f"This user may not write to {self.ledger.path}. Nothing was changed: allow that.")
        recorded = record_names(self.ledger, self.record, self.splits, names)
        for listener in () if recorded.is_done or self.means.is_dry else LISTENERS:
            listener(self.ledger)
        return recorded

    def _finish_untouched(self, recorded: Recorded) -> Receipt:
        receipt = recorded.receipt()
        if self.record is not None:
            receipt.capacity = Capacity(len(self.record.manifest.ids), self.record.selected)
        if index.tracked(self.ledger, [index.DOCUMENT]):
            with nullcontext() if self.means.is_dry else self.ledger.lock():
                receipt.redacted = redact(self.ledger, [], self.means.is_dry)
            self.ledger.mark_done([recorded.number or 0])
        return receipt

    def _begin(self, locks: ExitStack) -> Refit:
        """Decide whether the model is to be fitted again. A network's run is then held until its files are done."""
        ledger, record = self.ledger, self.record
        if (
            record is None
            or self.get_learner is None
            or not (self.must_refit or tracking.verdict_of(ledger, record).hits)
        ):
            return Refit()
        if record.probe or self.means.is_dry:
            return Refit(is_due=True)
        with locked_search(ledger, self.place) as found:
            if self.place.is_file() and Planner(found, self.means).source(record.run, record.generation + 1, False):
                # This is an old backup, which takes its run's present model.
                return Refit()
            try:
                locks.enter_context(ledger.lock(record.run))
            except BusyError as error:
                return Refit(error=error, is_ruled_out=True)
            return self._before_retraining(found, record.generation)

    def _before_retraining(self, found: Search, generation: int) -> Refit:
        """Note how things stand. The caller holds the lock on the files, and the run."""
        found.clear_leftovers(self.ledger.busy_runs() - {self.run})
        results.note_holders(self.ledger, plan := Planner(found, Means()).plan())
        own = [file for file in found.present if file.run == self.run and file.is_checkpoint]
        return Refit(True, plan, [file for file in own if file.generation <= generation])

    def _refit(self, refit: Refit) -> tuple[Refit, Learner | None]:
        """Fit the model to what is left of its core. If that fails, the other runs' files are still seen to."""
        assert self.get_learner is not None
        has_begun = False
        try:
            # The learner's record is whole, and that of the file as it is now.
            learner = self.get_learner()
            record = learner.record.keeping(self.on_rank_zero(lambda: self._surviving(learner.record, refit.before)))
            learner.check(record)
            has_begun = True
            return replace(refit, written=learner.refit(record, None, refit.old)), learner
        except Exception as error:
            is_refusal = isinstance(error, UnlearningError) and not isinstance(error, LostExamplesError)
            return replace(refit, is_due=False, error=error, is_ruled_out=is_refusal and not has_begun), None

    def _surviving(self, record: RunRecord, before: Plan | None) -> cores.Mask:
        """Which of a record's examples are left. They are entered as a core, so that later requests see it."""
        verdict = tracking.verdict_of(self.ledger, record)
        erased = (verdict if before is None else verdict.until(before.until)).erased
        tracking.enter_core(self.ledger, tracking.without(self.ledger, record, erased))
        return ~erased

    def renew(self, action: str, select: Callable[[], NewCore]) -> list[str]:
        """Take a new core by a "reselect" or a grown one by an "extend", and return the files that changed."""
        assert self.get_learner is not None
        learner = self.get_learner()
        learner.check(None)
        with ExitStack() as locks:
            self.on_rank_zero(lambda: self._hold(locks, learner.record, action))
            new = select()
            record, keep, refit = self.on_rank_zero(lambda: self._enter_generation(action, new))
            new.take_effect()
            noun = "The reselection" if action == "reselect" else "The extension"
            with unfinished(noun, f" and, if the core is still the old one, {action} again"):
                written = learner.refit(record, new.rows.keeping(keep), refit.old)
                receipt = self._finish(Recorded(), replace(refit, written=written), learner)
        return [*receipt.replaced, *receipt.deleted]

    def _hold(self, locks: ExitStack, record: RunRecord, action: str) -> None:
        with self.ledger.lock():
            locks.enter_context(self.ledger.lock(record.run))
        found = search(self.ledger, self.place, Walk(), is_dry=True)
        for file in (file for file in found.present if file.run == record.run and file.generation > record.generation):
            # The data of a later core may be gone.
            if (
                action == "extend"
                and file.is_checkpoint
                and cores.sizes(found.ledger)[file.core][0] != record.selection
            ):
                raise UnlearningError(f"{file} holds a later core of this run. Nothing was changed: extend that one.")

    def _enter_generation(self, action: str, new: NewCore) -> tuple[RunRecord, cores.Mask, Refit]:
        with locked_search(self.ledger, self.place) as found, self.ledger.transaction():
            record, keep = new.enter()
            number, _ = self.ledger.add_request(action, record.selection)
            self.ledger.save_counts(number, {"core": record.selected})
            return record, keep, self._before_retraining(found, record.generation)

    def _finish(self, recorded: Recorded, refit: Refit, learner: Learner | None) -> Receipt:
        checkpoint = None if learner is None else learner.checkpoint()
        receipt: Receipt = self.on_rank_zero(lambda: self._update_files(recorded, refit, learner, checkpoint))
        return receipt

    def _update_files(self, recorded: Recorded, refit: Refit, learner: Learner | None, checkpoint: Any) -> Receipt:
        ledger, means = self.ledger, self.means
        model = learner.record if learner else self.record if refit.is_due else None
        means = replace(means, model=model, until=refit.before.until if refit.before else means.until)
        if refit.error is not None:
            means = replace(means, restore={}, stuck={self.run: explain(refit.error)})
        failures = [refit.error] if refit.error and not refit.is_ruled_out else []
        with nullcontext(search(ledger, self.place)) if means.is_dry else locked_search(ledger, self.place) as found:
            if not means.is_dry:
                means = replace(means, busy=ledger.busy_runs() - {self.run if refit.before else ""})
                found.clear_leftovers(means.busy)
            plan = Planner(found, means).plan()
            receipt = results.first_receipt(ledger, recorded, self.record, [plan, *filter(None, [refit.before])])
            receipt.retrained, receipt.replaced = refit.is_due, list(map(str, refit.written))
            results.note_holders(ledger, plan)
            if not means.is_dry and (learner or plan.having(Action.UPDATE, Action.DELETE)):
                # This needs torch, which a request that changes no model does without.
                from torch_unlearn.requests.updater import Updater

                plan, of_files = Updater(found, means, learner, checkpoint).carry_out(plan)
                failures += of_files
                results.note_holders(ledger, replace(plan, missing=()))
            changed = chain(results.records_of(plan.having(Action.UPDATE)), filter(None, [model]))
            receipt.redacted = redact(ledger, changed, means.is_dry)
            receipt.failure = next(map(explain, filter(None, [refit.error, *failures])), None)
            results.add_files(receipt, plan, found)
            results.settle(found, plan, receipt)
        if failures and not means.is_apply:
            raise failures[0]
        return receipt
