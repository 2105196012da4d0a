"""Carrying out requests and reselections on a live run."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch_unlearn.core.receipt import Receipt
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.blocking import block, unblock
from torch_unlearn.lightning.run import PENDING, Run
from torch_unlearn.lightning.saving import Staging, dump, model_checkpoints
from torch_unlearn.store import stale
from torch_unlearn.store.catalogue import Entry
from torch_unlearn.store.erasure import Erasure, unfinished
from torch_unlearn.store.ledger import Erased
from torch_unlearn.store.probe_file import shrink_head
from torch_unlearn.store.stale import Changes, Loaded


class Forgetting:
    """One request or reselection. Under `ddp` every rank takes every step, and the first does the work on files.

    Args:
        target: The checkpoint that the user named, which is replaced and never deleted.
    """

    def __init__(self, run: Run, target: Path | None = None) -> None:
        self.run, self.target, self.changes = run, target, Changes()

    def _exclusive(self) -> AbstractContextManager[None]:
        if self.run.fitting:
            raise UnlearningError("The Trainer is in the middle of a fit. Send the request when it has returned.")
        return self.run.catalogue.ledger.lock() if self.run.catalogue else nullcontext()

    def _check(self, *request: Any) -> Erasure:
        run = self.run
        return Erasure(run.own_catalogue, run.current, run.data.source.dataset_ids, run.own_catalogue.sweep(), *request)

    def _finish(self, erasure: Erasure, purge: bool) -> Receipt:
        return erasure.finish(self._successor, self.changes, purge, {}, self.run.trainer.strategy.root_device)

    def unlearn(self, indices: Any, ids: Any, subjects: Any, purge: bool) -> Receipt:
        checked: list[Erasure] = []

        def check() -> list[bool] | None:
            checked.append(erasure := self._check(indices, ids, subjects))
            return erasure.keep if erasure.stale or self.run.broken else None

        with self._exclusive():
            keep = self.run.group.on_rank_zero(check)
            return self.carry_out(checked, keep, purge)

    def carry_out(self, checked: list[Erasure], keep: list[bool] | None, purge: bool) -> Receipt:
        """Accept a checked request and see it through. `keep` is None if the model is untouched.

        `checked` holds the request on the first rank, and nothing on the others.
        """
        run, before = self.run, self.run.current.manifest
        if keep is not None and run.probe is None:
            run.check_can_retrain(run.data.source, before.keeping(keep))
        run.group.on_rank_zero(lambda: checked[0].accept())
        with unfinished():
            if keep is not None:
                manifest = run.catalogue.ledger.shrink(before, keep) if run.catalogue else before.keeping(keep)
            if keep is not None and run.probe is not None:
                self.changes.copies = shrink_head(run.probe.head, manifest.ids)
                run.update(manifest=manifest)
                run.solve_probe()
                run.trainer._logger_connector.reset_metrics()
                unblock(run.model)
            elif keep is not None:
                self.changes.copies = before.copies(keep)
                self._retrain(manifest=manifest)
            receipt = run.group.on_rank_zero(lambda: self._finish(checked[0], purge))
        if keep is None:
            # A readmission may have cleared a model that an earlier request stopped.
            unblock(run.model)
        receipt.retrained |= keep is not None
        return receipt

    def reselect(self, source: Source) -> list[str]:
        """Take a new core from `source`, which becomes the DataModule's, and return the files that changed."""
        run, record = self.run, self.run.current
        if source.dataset_ids.positional and record.layout is None:
            raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
        if source.dataset_ids.subjects is None and record.manifest.subjects is not None:
            raise UnlearningError("The run has subjects and this dataset has none. Pass it `subjects` too.")
        if run.probe is None:
            run.check_can_retrain(source, None)
        with self._exclusive():
            run.group.on_rank_zero(lambda: len(run.own_catalogue.sweep()))
            selection = run.select(source, record.manifest.classes)
            run.data.source, manifest = source, selection.manifest
            fields = {"manifest": manifest, "selected": len(manifest.ids), "layout": selection.layout}
            if run.probe is None:
                self._retrain(**fields)
            else:
                run.update(**fields)
                run.fit_probe(selection)
                unblock(run.model)
                run.group.on_rank_zero(lambda: self._supersede(self._own_files(), set()))
            run.group.on_rank_zero(self._log_reselection)
        return self.changes.replaced + self.changes.deleted

    def _log_reselection(self) -> None:
        ledger = self.run.own_catalogue.ledger
        with ledger.transaction() as db:
            ledger.log(db, "reselect", Erased(), {"core": self.run.current.selected}, None, done=True)
        # The new model may have been all that a pending request was waiting for.
        self._finish(self._check(), False)

    def _retrain(self, **fields: Any) -> None:
        run, before = self.run, self.run.current
        staging = run.staging = Staging(before.run, run.catalogue)
        had = [(saver.best_model_path, saver.last_model_path) for saver in model_checkpoints(run.trainer)]

        def keep_places() -> None:
            savers = model_checkpoints(run.trainer)
            # A Trainer from `build` would start a new version folder, away from the run's checkpoints.
            taken = {Path(saver.dirpath) for saver in savers if saver.dirpath}
            folders = [e.path.parent for e in staging.old if self.target and e.ranked and e.path.parent not in taken]
            for saver, paths in zip(savers, had, strict=False):
                saver.dirpath = saver.dirpath or next(map(str, folders), None)
                if not run.current.manifest.ids:
                    # Nothing will be trained or saved, so the old files are replaced where they are.
                    saver.best_model_path, saver.last_model_path = paths

        run.broken = True
        unblock(run.model)
        try:
            run.update(**fields, resumed=False)
            run.replay(keep_places)
            new = staging.commit(run.trainer, run.group.on_rank_zero)
            run.staging = None
            self.changes.replaced += sorted(map(str, new))
            run.group.on_rank_zero(
                lambda: self._supersede([entry for entry in staging.old if entry.path not in new], new)
            )
        except BaseException:
            staging.discard()
            run.record, run.staging = before, None
            block(run.model, PENDING)
            raise
        run.broken = False

    def _own_files(self) -> list[Entry]:
        return [entry for entry in self.run.own_catalogue.entries() if entry.run == self.run.current.run]

    def _supersede(self, old: list[Entry], new: set[Path]) -> None:
        ranked_anew = any(entry.ranked and entry.path in new for entry in self._own_files())

        def spare(entry: Entry) -> bool:
            return entry.ranked and ranked_anew and entry.path != self.target

        stale.supersede(self.run.own_catalogue, old, self._successor, spare, self.changes)

    def _successor(self, entry: Entry) -> Loaded:
        run = self.run
        best = next((s.best_model_path for s in model_checkpoints(run.trainer) if s.monitor and s.best_model_path), "")
        if entry.ranked and best and run.probe is None and Path(best) != entry.path:
            return stale.open_checkpoint(Path(best))
        return run.data.without_own_state(dump(run.trainer, entry.weights_only)), run.current
