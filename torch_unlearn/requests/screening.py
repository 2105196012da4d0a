"""A dataset at hand against the ledger: which of its examples may be used, and what it shows of the erased ones."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, compress, pairwise

import numpy as np

from torch_unlearn.core.ids import keys
from torch_unlearn.core.subjects import ERASED
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores
from torch_unlearn.ledger.cores import CONTENT, ID, NEAR, SUBJECT, Dataset, Mask, Table
from torch_unlearn.ledger.erased import NO_SUBJECTS, Ids, Verdict, compare, is_declared, judge, learn
from torch_unlearn.ledger.ledger import Digests, Ledger
from torch_unlearn.requests.protocols import Identities, Split


class Screening:
    """Some sets of one dataset, as far as they have been read. Only `enter` and `learn` add to the ledger.

    Args:
        splits: The set to be used, and then any others that share its ids.
    """

    def __init__(self, ledger: Ledger, dataset: Dataset, splits: Sequence[Split]) -> None:
        self.ledger, self.dataset, self.splits = ledger, dataset, splits
        self.until, self.size = ledger.address().request, len(splits[0].dataset_ids.ids)
        self._spans = list(pairwise([0, *accumulate(len(split.dataset_ids.ids) for split in splits)]))
        self.contents, self._old_contents = np.zeros((2, self._spans[-1][1]), np.int64)
        # What the last verdict rested on, that verdict, and its part that goes by position.
        self._last: tuple[object, Verdict, Verdict] = None, Verdict(0), Verdict(0)

    @cached_property
    def _rows(self) -> Digests:
        sets = (split.dataset_ids for split in self.splits)
        return np.concatenate([cores.digest_rows(self.ledger, one.ids, one.subjects, 0) for one in sets])

    def table(self, contents: Digests | None = None, by_position: bool = False) -> Table:
        """The digests of the examples, with other `contents` or, in the first set, with positions as their ids."""
        rows = self._rows.copy()
        rows[:, CONTENT] = self.contents if contents is None else contents
        if by_position:
            rows[: self.size, ID] = rows[: self.size, NEAR] = self.ledger.digest(range(self.size), "id")
        return Table(self.dataset._replace(positional=self.dataset.positional or by_position), rows, is_whole=True)

    def note(self, indices: Sequence[int], seen: Identities, number: int = 0) -> None:
        """Take in what has been read of a set. Older formats may have known those examples by other digests."""
        ledger, split, places = self.ledger, self.splits[number], self._spans[number][0] + np.array(indices, np.int64)
        self.contents[places] = contents = ledger.digest_contents(seen.contents)
        if cores.has_format_1(ledger):
            fingerprints = ledger.digest_contents(split.identify(indices, as_format=1).fingerprints)
            is_read = (fingerprints != 0) & (contents != 0)
            ledger.translate(-fingerprints[is_read], contents[is_read])
        if ledger.old_names and split.has_new_contents:
            self._old_contents[places] = ledger.digest_contents(split.identify(indices, as_format=2).contents)

    def _read(self, which: Mask) -> None:
        for number, (start, end) in enumerate(self._spans):
            if indices := np.flatnonzero((which & (self.contents == 0))[start:end]).tolist():
                self.note(indices, self.splits[number].identify(indices), number)

    def _verdict(self, by_position: bool = False) -> Verdict:
        """The ledger's verdict, joined with those on the examples as older formats saw them."""
        ledger = self.ledger
        verdicts = [judge(ledger, self.table(None, by_position))]
        if self._old_contents.any():
            verdicts.append(judge(ledger, self.table(self._old_contents, by_position)))
        if ledger.old_requests and (numbers := self.splits[0].dataset_ids.subject_numbers):
            table = self.table()
            table.rows[: self.size, SUBJECT] = ledger.digest_subjects(numbers)
            verdicts.append(judge(ledger, table).until(ledger.old_requests))
        hits = [hit for verdict in verdicts for hit in verdict.hits]
        return Verdict(len(self.contents), hits, [doubt for verdict in verdicts for doubt in verdict.doubts])

    def verdict(self) -> Verdict:
        """The verdict on all that has been read so far."""
        if not self.ledger.has_erasures():
            return Verdict(len(self.contents))
        if (state := (self.contents.tobytes(), self.ledger.address())) != self._last[0]:
            verdict = self._verdict()
            # A dataset that has been given ids since may still have the order in which positions were erased.
            in_order = self._verdict(by_position=True) if verdict.doubts else Verdict(verdict.size)
            names = {doubt.name for doubt in in_order.doubts}
            doubts = [doubt for doubt in verdict.doubts if doubt.name in names]
            self._last = state, Verdict(verdict.size, verdict.hits + in_order.hits, doubts), in_order
        return self._last[1]

    def _examine(self, wanted: Mask, reads_erased: bool) -> Verdict:
        """Read the `wanted` examples. An erased one is read only while the ledger needs that to know it."""
        ids = self._rows[:, ID]
        erased_ids = [example.id for _, example in self.ledger.erased_examples(id=ids)]
        is_suspect = np.isin(ids, erased_ids) | self.verdict().erased
        self._read(wanted & ~is_suspect)
        verdict = self.verdict()
        known = {hit.place: hit.content for hit in verdict.hits if hit.content > 0}
        is_spared = np.isin(np.arange(len(ids)), list(known)) if reads_erased else verdict.erased
        self._read(is_suspect & ~is_spared)
        # So that a copy of an erased example is not taken for the only one.
        unread = [place for place in known if not self.contents[place]]
        self.contents[unread] = [known[place] for place in unread]
        return self.verdict()

    def survivors(self, reads_erased: bool = True, reads_all: bool = False) -> Mask:
        """For each example of the first set, whether it may be used."""
        dataset = self.splits[0].dataset_ids
        is_redacted = np.array([str(id_).startswith(ERASED) for id_ in dataset.ids])
        if dataset.subjects is not None:
            is_redacted |= np.array([subject == ERASED for subject in dataset.subjects])
        if not self.ledger.has_erasures():
            return ~is_redacted
        verdict = self._examine(
            np.pad(~is_redacted, (0, len(self.contents) - self.size), constant_values=reads_all), reads_erased
        )
        if not self.dataset.key:
            self._refuse_doubts(verdict)
        return ~is_redacted & ~verdict.erased[: self.size]

    def erased_in(self, split: Split) -> Mask:
        """For each example of another of the sets, whether it is known to be erased."""
        start, end = self._spans[list(self.splits).index(split)]
        return self.verdict().erased[start:end]

    def refuse_lacking(self, record: RunRecord) -> None:
        """Refuse a reselection that would lose a core example. One that was only renamed, or only edited, is there."""
        core, dataset = record.manifest, self.splits[0].dataset_ids
        stored = tracking.table_of(self.ledger, record).rows[: len(core.ids), CONTENT]
        has_id = np.array([k in dataset.indices for k in keys(core.ids)], dtype=bool)
        # Any dataset has positions, so they show nothing, unless the core has format 1 and no contents to go by.
        is_there = np.isin(stored, self.contents[: self.size]) | (has_id & ((stored < 0) | (not dataset.positional)))
        is_erased = tracking.verdict_of(self.ledger, record).erased[: len(core.ids)]
        if lacking := list(compress(core.ids, ~is_there & ~is_erased)):
            raise UnlearningError(
                f"The dataset lacks {len(lacking):,} of the core's {(~is_erased).sum():,} examples ({some(lacking)}), "
                "and a reselection would throw them away. Nothing was changed. To add new data to the core, use "
                "`extend`. To go on without them, pass drop_missing=True, or --drop-missing."
            )

    def _refuse_doubts(self, verdict: Verdict) -> None:
        for doubt in verdict.doubts[:1]:
            remedy = "Pass `subjects`" if doubt.why == NO_SUBJECTS else "Pass `ids` that give each example its old one"
            raise UnlearningError(
                f"Erased examples could come back unrecognised in this dataset: {doubt.why}. Nothing was changed. "
                f"{remedy}, or give the run of request #{doubt.request} its dataset as it was, by `torch-unlearn "
                "apply` or an empty request with its `build`. If the records are gone for good, readmit them."
            )

    def learn(self, key: str, is_whole: bool = False) -> None:
        """Enter what has been read of erased examples, as those of the dataset `key`.

        If this `is_whole` of a run's data, an erased id that it lacks is gone, and so are a subject's other examples.
        """
        ledger, verdict = self.ledger, self.verdict()
        with ledger.transaction():
            for other in ledger.datasets_with_unread_ids() if is_whole else ():
                (dataset,) = cores.datasets(ledger, key=other)
                unread = [example for request, example in ledger.erased_from(other, True) if request <= self.until]
                is_shorter = dataset.positional and self.size < (dataset.size or 0)
                if is_declared(dataset, self.dataset) and not is_shorter and self._has_ids_of(other, verdict):
                    ledger.mark_read(unread)
            by_place = [[split.dataset_ids.by_place] * len(split.dataset_ids.ids) for split in self.splits]
            if (in_order := self._last[2]).hits:
                learn(ledger, self.table(by_position=True), in_order, key, True)
            if verdict.hits:
                learn(ledger, self.table(), verdict, key, np.concatenate(by_place))
            if is_whole:
                cores.mark_read(ledger, self.dataset, 0, self.until)

    def _has_ids_of(self, dataset: str, verdict: Verdict) -> bool:
        return compare(self.ledger, dataset, self.table(), self._rows[verdict.erased, ID].tolist()) is Ids.SAME

    def catch_up(self, key: str) -> None:
        """Look up the names that were erased without this dataset. Only their examples and some cores' are read."""
        witnesses = [
            cores.of_dataset(self.ledger, other).rows[:, ID] for other in self.ledger.datasets_with_unread_ids()
        ]
        self._examine(np.isin(self._rows[:, ID], np.concatenate([np.zeros(0, np.int64), *witnesses])), True)
        self.learn(key, is_whole=True)

    def enter(self, record: RunRecord, earlier: RunRecord | None = None) -> tuple[RunRecord, Mask]:
        """Enter a core that was selected from this dataset, or that has grown from an `earlier` one.

        The caller holds a transaction, so no request falls between this test and the entry. The examples of one that
        came in during the selection leave the core, and the mask says which stay.
        """
        ledger = self.ledger
        self._refuse_doubts(self.verdict())
        repeats = cores.repeated_in(self.contents[: self.size])
        if earlier is not None:
            repeats = np.union1d(repeats, tracking.table_of(ledger, earlier).repeats)
        dataset = self.dataset._replace(key=record.selection, began=self.until, read_until=self.until)
        tracking.enter_core(ledger, record, Table(dataset, tracking.digest(ledger, record), repeats))
        self.learn(dataset.key, is_whole=earlier is None)
        erased = tracking.verdict_of(ledger, record).erased
        tracking.enter_core(ledger, surviving := tracking.without(ledger, record, erased))
        return surviving, ~erased
