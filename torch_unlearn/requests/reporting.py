"""The receipt of a request, from its targets and its plan."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from torch_unlearn.core.ids import Id
from torch_unlearn.core.receipt import Capacity, Outcome, Receipt
from torch_unlearn.requests.plan import Action, Plan
from torch_unlearn.requests.targets import Targets
from torch_unlearn.store.cores import Core
from torch_unlearn.store.marks import CONTENT, EVERYWHERE, ID, Entry, ErasedSet, is_in
from torch_unlearn.store.survey import Survey


def stored_cores(survey: Survey, own: Core) -> list[Core]:
    """The core of the model at hand, and those of all files, each once."""
    keys = {own.key, *(file.core for file in (*survey.present.values(), *survey.unreadable))}
    return [core for key in keys if (core := survey.index.cores.get(key)) is not None]


def first_receipt(targets: Targets, cores: Sequence[Core], plan: Plan) -> Receipt:
    """What is known of a request before any file has changed."""
    ids, subjects, entry, request = targets.ids, targets.subjects, targets.entry, targets.request
    is_used = np.zeros(len(ids.names), bool)
    used_causes = []
    for core in cores:
        matching = entry.seen_from(core.scope, core.selection).matching(core.table)
        used_causes.append(matching["cause"])
        is_used |= is_in(ids.digests, matching["digest"]) | is_in(targets.contents, matching["digest"]).any(1)
    # A named id may have matched under another dataset's name, which only its cause shows.
    causes = np.concatenate(used_causes)
    is_used[: len(request.ids)] |= is_in(ids.causes[: len(request.ids)], causes)

    outcomes: dict[Id, Outcome] = {}
    for place, (name, is_held) in enumerate(zip(subjects.names, is_in(subjects.causes, causes), strict=True)):
        unknown = Outcome.NOT_IN_DATASET if subjects.is_read[place] else Outcome.UNVERIFIED
        outcomes[name] = Outcome.REMOVED if is_held else unknown if subjects.is_unchecked[place] else Outcome.UNUSED

    table = targets.table[: len(targets.record.manifest.ids)]
    is_copy = is_in(table[:, CONTENT], ErasedSet(entry.marks.get(EVERYWHERE, [])).marks["digest"])
    copies = [targets.record.manifest.ids[row] for row in np.flatnonzero(is_copy & ~is_in(table[:, ID], ids.digests))]
    unused = list(compress(ids.names, (~is_used).tolist()))
    return Receipt(
        retrained=plan.needs_refit,
        removed=list(compress(ids.names, is_used.tolist())),
        unused=unused,
        unverified=[] if targets.splits else list(unused),
        copies=copies + _copies_by_fingerprint(targets),
        capacity=Capacity(len(plan.record.manifest.ids), plan.record.selected),
        unverified_subjects=[name for name, outcome in outcomes.items() if outcome is Outcome.UNVERIFIED],
        reference=request.reference,
        ids=list(request.ids.values()),
        subjects=outcomes,
    )


def _copies_by_fingerprint(targets: Targets) -> list[Id]:
    """The copies in a core of format 1, which has no contents."""
    manifest = targets.record.manifest
    if manifest.contents[:1].any():
        return []
    is_erased = is_in(targets.table[: len(manifest.ids), ID], targets.ids.digests)
    fingerprints = np.ascontiguousarray(manifest.fingerprints).view("<u8")[:, 0]
    return list(compress(manifest.ids, is_in(fingerprints, fingerprints[is_erased]) & ~is_erased))


def add_files(receipt: Receipt, plan: Plan, survey: Survey, entries: Sequence[Entry]) -> None:
    """Say in a receipt what a plan does to the files. `entries` are its request's, and then the pending ones."""
    replaced = [step.file.path for step in plan.having(Action.UPDATE)]
    deleted = [step.file.path for step in plan.having(Action.DELETE)]
    for step in plan.having(Action.DELETE):
        links = [link for link, target in survey.links.items() if target == step.file.path]
        (replaced if step.source or plan.needs_refit else deleted).extend(links)
    receipt.replaced = [*receipt.replaced, *map(str, replaced)]
    receipt.deleted = list(map(str, deleted))
    receipt.skipped = [str(step.file.path) for step in plan.having(Action.MISSING) if any(map(step.concerns, entries))]
    receipt.pending = plan.blockers(entries[0])
    receipt.retrained |= bool(receipt.replaced)
