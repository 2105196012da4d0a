"""The audit's figures in plain words: a list of findings, and a headline that is made of them."""

from dataclasses import dataclass
from typing import Any

from torch_unlearn.audit.statistics import FEWEST

Report = dict[str, Any]

CLEAR, NOTE, ALERT, UNKNOWN = "clear", "note", "alert", "unknown"
# An attack on erased people that is surely past this AUC is an alert. One that may be past it clears nothing.
STRONG = 0.6


@dataclass(frozen=True)
class Finding:
    """One result of the audit.

    Attributes:
        level: `clear`, `note`, `alert` or `unknown`.
        title: The result in one sentence.
        text: The figures behind it, and what to do.
    """

    level: str
    title: str
    text: str


_NOT_ATTACKED = Finding(
    UNKNOWN,
    "No attack was simulated.",
    "The attack and the curves of accuracy need one class for each example, and this run has other targets.",
)


def conclude(report: Report) -> dict[str, Any]:
    """The findings of a report by name, and its headline."""
    evidence, membership, who = report["evidence"], report["membership"], unit(report)
    candidates = {
        "verification": _verification(report["verification"]),
        "pending": _pending(evidence["requests"]),
        "unverified": _unverified(evidence["requests"]),
        "stale": _stale(evidence["files"]),
        "unchecked": _unchecked(evidence["files"]),
        "erased": _erased(membership["erased"], who) if membership else _NOT_ATTACKED,
        "never_used": membership and _never_used(membership["never_used"], who),
        "core": membership and _core(membership["core"], who),
        "trace": _trace(report["trace"]["checkpoint"]),
        "accuracy": report["accuracy"] and _accuracy(report["accuracy"], report["run"], who),
    }
    findings = {name: finding for name, finding in candidates.items() if finding}
    return {"headline": _headline(findings), "findings": {name: vars(finding) for name, finding in findings.items()}}


def unit(report: Report) -> str:
    """What the simulated requests name, in the plural."""
    return "examples" if report["run"]["subjects"] is None else "people"


def _headline(findings: dict[str, Finding]) -> str:
    """The titles of the findings that bear on erasure, alerts first. It has no words of its own.

    Verification always stands in it. The attack's good news does only beside a verified model and no alert, as it
    concerns a simulation. Everything else stands in it if it is bad news.
    """
    shown = {"verification"} | {name for name, finding in findings.items() if finding.level != CLEAR}
    # These two are about the model in use, and not about erasure.
    shown -= {"core", "accuracy"}
    # Where nearly everyone is in the core, having too few outside it to attack is no news.
    if "never_used" in findings and findings["never_used"].level == UNKNOWN:
        shown.remove("never_used")
    if findings["verification"].level == CLEAR and all(finding.level != ALERT for finding in findings.values()):
        shown.add("erased")
    chosen = [finding for name, finding in findings.items() if name in shown]
    return " ".join(finding.title for finding in sorted(chosen, key=lambda finding: finding.level != ALERT))


def _auc(result: Report) -> str:
    """An attack's AUC and its interval, in words."""
    return "AUC {value:.3f} ({low:.3f} to {high:.3f})".format(**result["auc"])


def _too_few(who: str, result: Report) -> Finding:
    """The finding of an attack that gave no estimate."""
    counts = f"{result['members']:,} members and {result['non_members']:,} non-members"
    text = f"There were {counts} over all rounds, and an estimate needs {FEWEST} of each."
    return Finding(UNKNOWN, f"There are too few {who} to test by an attack.", text)


def _verification(verification: Report) -> Finding:
    """Whether a fresh fit gives the checkpoint's weights."""
    if verification["result"] is True:
        text = "The ledger lists none of its core as erased, and a fresh fit on that core gives the same bits."
        return Finding(CLEAR, "This model is exactly what training on its surviving core gives.", text)
    if verification["result"] is False:
        text = (
            "Do not rely on its erasures. A fresh fit on the surviving core gives other weights, so this model may "
            "have learned from other data. The simulations describe the training procedure, and not these weights."
        )
        return Finding(ALERT, "This model failed verification.", text)
    return Finding(UNKNOWN, "This model could not be verified here.", f"The reason: {verification['reason']}")


def _pending(requests: list[Report]) -> Finding | None:
    """The requests that are not done, if any."""
    count = sum(request["done"] is None for request in requests)
    text = "A file may still hold what they erased. “torch-unlearn status” names it."
    return Finding(ALERT, f"Pending requests: {count:,}.", text) if count else None


def _unverified(requests: list[Report]) -> Finding | None:
    """The requests whose names may have been mistyped, if any."""
    count = sum(request.get("unverified", 0) > 0 for request in requests)
    text = "They named someone who was in no core, with no dataset to check against. A mistyped name looks the same."
    return Finding(UNKNOWN, f"Requests with unverified names: {count:,}.", text) if count else None


def _stale(files: list[Report]) -> Finding | None:
    """The files that hold an erased example, if any."""
    count = sum(file["state"] == "stale" for file in files)
    text = "Update each with “torch-unlearn forget”, or delete it."
    return Finding(ALERT, f"Files that still hold erased data: {count:,}.", text) if count else None


def _unchecked(files: list[Report]) -> Finding | None:
    """The files that are neither clean nor stale, if any."""
    count = sum(file["state"] not in ("clean", "stale") for file in files)
    text = "A file that was moved or cannot be read may still hold erased data. Find out what became of each."
    return Finding(UNKNOWN, f"Files that could not be checked: {count:,}.", text) if count else None


def _erased(stages: Report, who: str) -> Finding:
    """What the attack found after erasure. It clears only if it could have seen a skipped retraining."""
    before, after, reselected = stages["before"], stages["after"], stages["reselected"]
    if after["auc"] is None:
        return _too_few(f"erased {who}", after)
    figures = (
        f"The attack reaches {_auc(before)} before erasure, {_auc(after)} after it, and {_auc(reselected)} once a "
        "new core is selected."
    )
    if found := [stage for stage in (after, reselected) if stage["above_chance"]]:
        strong = any(stage["auc"]["low"] > STRONG for stage in found)
        title = f"In simulation, erased {who} left a {'strong ' if strong else ''}signal."
        cause = "The usual cause is that they helped decide which others were selected, which reselecting ends."
        doubt = "No signal should outlast reselecting. It can be chance: repeat the audit with another seed."
        return Finding(ALERT if strong else NOTE, title, f"{figures} {doubt if reselected['above_chance'] else cause}")
    if not before["above_chance"]:
        text = f"{figures} It found nothing before erasure either, so it would have missed a skipped retraining."
        return Finding(UNKNOWN, "The attack is too weak to judge erasure.", text)
    if after["auc"]["high"] >= min(STRONG, before["auc"]["value"]):
        text = f"{figures} It did not beat guessing after erasure, but a signal could hide in that. Run more rounds."
        return Finding(UNKNOWN, "The attack's interval is too wide to judge erasure.", text)
    return Finding(CLEAR, f"In simulation, the attack did not recognise erased {who} of the core.", figures)


def _never_used(stages: Report, who: str) -> Finding:
    """What the attack found of those outside the core, where it should be guessing."""
    before, after = stages["before"], stages["after"]
    if before["auc"] is None:
        return _too_few(f"never-used {who}", before)
    figures = f"The attack reaches {_auc(before)} before their erasure, and {_auc(after)} after it."
    if not before["above_chance"] and not after["above_chance"]:
        return Finding(CLEAR, f"Never-used {who} were not recognised.", figures)
    text = f"{figures} That can be chance: repeat with another seed, and test a custom sampler with check_sampler."
    return Finding(NOTE, f"Never-used {who} showed a signal.", text)


def _core(stages: Report, who: str) -> Finding:
    """What the attack found of those who are still trained on, at the stage where it found most."""
    results = [stages[stage] for stage in ("certain", "before", "after")]
    if results[0]["auc"] is None:
        return _too_few(f"{who} in the core", results[0])
    result = max(results, key=lambda result: (result["above_chance"], result["auc"]["value"]))
    text = f"The attack reaches up to {_auc(result)}. Until they are erased, {who} in the core have no protection."
    outcome = "can be recognised" if result["above_chance"] else "were not recognised"
    return Finding(NOTE, f"{who.capitalize()} still in the core {outcome}.", text)


def _trace(found: Report) -> Finding:
    """Whether selecting again gives the checkpoint's core."""
    if not found["differs"]:
        text = "Selecting again on the surviving data gives the very core that is stored."
        return Finding(CLEAR, "The stored core shows no trace of an erasure.", text)
    text = (
        f"Selecting again gives another core: it drops {found['only_stored']:,} stored example(s) and adds "
        f"{found['only_rerun']:,}. So someone who holds the checkpoint and all surviving data can tell that core "
        "examples were erased, or that the data has changed. “torch-unlearn reselect” removes this trace."
    )
    return Finding(NOTE, "The stored core can reveal that something was erased.", text)


def _accuracy(accuracy: Report, run: Report, who: str) -> Finding:
    """The model's accuracy, and what more deletions would cost."""
    random, skewed = accuracy["random"]["core"], accuracy["skewed"]["core"]
    text = (
        f"A uniform sample of the same size gets {accuracy['random']['uniform'][0]['overall']:.1%}. With "
        f"{accuracy['deletions'][-1]:,} more {who} deleted, the core gets {random[-1]['overall']:.1%} if they are "
        f"random, and {skewed[-1]['overall']:.1%} if they all come from half of the classes."
    )
    if run["reselect_due"]:
        text += f" Only {run['core']:,} of {run['selected']:,} core examples are left, so reselecting is due."
    return Finding(NOTE, f"Accuracy is {random[0]['overall']:.1%} on the {accuracy['tested_on']}.", text)
