"""The audit's figures in plain words. A finding has a `level`, a `title` and a `text`."""

from typing import Any

Report = dict[str, Any]
Finding = dict[str, str]

CLEAR, NOTE, ALERT, UNKNOWN = "clear", "note", "alert", "unknown"
# An attack on erased examples that is surely past this AUC is reported as an alert and not as a note.
STRONG = 0.6


def conclude(report: Report) -> dict[str, Any]:
    membership = report["membership"]
    findings = {
        "verification": _verification(report["verification"]),
        "pending": _pending(report["run"]["pending"]),
        "erased": _erased(membership["erased"]),
        "never_used": _never_used(membership["never_used"]["before"]),
        "core": _core(membership["core"]["certain"]),
        "trace": _trace(report["trace"]["checkpoint"]),
        "accuracy": _accuracy(report["accuracy"], report["run"]),
    }
    return {"headline": _headline(report), "findings": {name: found for name, found in findings.items() if found}}


def _headline(report: Report) -> str:
    verified, after = report["verification"]["result"], report["membership"]["erased"]["after"]
    if verified is False:
        return "This model failed verification. Do not rely on its erasures."
    first = (
        "This model is exactly what training on its surviving core gives."
        if verified is True
        else "This model could not be verified here."
    )
    if report["run"]["pending"]:
        first += " Some requests are not finished."
    if after["above_chance"] is None:
        return f"{first} There are too few examples to test simulated erasures by an attack."
    if not after["above_chance"]:
        return f"{first} The attack did no better than guessing on examples erased in simulation."
    strength = "clearly" if after["auc"]["low"] > STRONG else "somewhat"
    return f"{first} The attack still did {strength} better than guessing on core examples erased in simulation."


def _finding(level: str, title: str, text: str) -> Finding:
    return {"level": level, "title": title, "text": text}


def _auc(result: Report) -> str:
    return "AUC {value:.3f} ({low:.3f} to {high:.3f})".format(**result["auc"])


def _too_few(who: str, result: Report) -> Finding:
    counts = f"{result['members']:,} members and {result['non_members']:,} non-members"
    return _finding(UNKNOWN, f"Too few {who} examples to attack.", f"With {counts}, no rate can be estimated.")


def _verification(verification: Report) -> Finding:
    if verification["result"] is True:
        text = "The ledger lists none of its core as erased, and a fresh fit on that core gives the same bits."
        return _finding(CLEAR, "Verification passed.", text)
    if verification["result"] is False:
        text = (
            "A fresh fit on the surviving core gives other weights, so this model may have learned from other data. "
            "The simulations below describe the training procedure, and not these weights."
        )
        return _finding(ALERT, "Verification failed.", text)
    return _finding(UNKNOWN, "Verification cannot compare.", f"The reason: {verification['reason']}")


def _pending(count: int) -> Finding | None:
    text = "Another file of this dataset may still hold an erased example. “torch-unlearn status” names it."
    return _finding(ALERT, f"{count:,} request(s) are pending.", text) if count else None


def _erased(stages: Report) -> Finding:
    before, after, reselected = stages["before"], stages["after"], stages["reselected"]
    if after["auc"] is None:
        return _too_few("erased", after)
    figures = f"The attack reaches {_auc(after)} after erasure, and {_auc(before)} before it."
    if not after["above_chance"]:
        if before["above_chance"]:
            return _finding(CLEAR, "Erased examples were not recognised.", figures)
        text = f"{figures} As it found nothing before erasure either, this is weak evidence."
        return _finding(UNKNOWN, "Erased examples were not recognised.", text)
    outcome = "still beats guessing" if reselected["above_chance"] else "does no better than guessing"
    text = (
        f"{figures} The usual cause is that an erased example helped decide which others were selected. "
        f"Once a new core is selected, the attack {outcome}: {_auc(reselected)}."
    )
    return _finding(ALERT if after["auc"]["low"] > STRONG else NOTE, "Erased core examples left a signal.", text)


def _never_used(result: Report) -> Finding:
    if result["auc"] is None:
        return _too_few("never-used", result)
    if not result["above_chance"]:
        return _finding(CLEAR, "Never-used examples were not recognised.", f"The attack reaches {_auc(result)}.")
    text = (
        f"The attack reaches {_auc(result)}, where it should be guessing. That can be chance: repeat the audit with "
        "another seed, and test a custom sampler with check_sampler."
    )
    return _finding(NOTE, "Never-used examples showed a signal.", text)


def _core(result: Report) -> Finding:
    if result["auc"] is None:
        return _too_few("core", result)
    text = f"The attack reaches {_auc(result)}. Until they are erased, core examples have no protection."
    title = "can be recognised" if result["above_chance"] else "were not recognised"
    return _finding(NOTE, f"Examples still in the core {title}.", text)


def _trace(found: Report) -> Finding:
    if not found["differs"]:
        text = "Selecting again on the surviving data gives the very core that is stored."
        return _finding(CLEAR, "This checkpoint's core shows no trace of an erasure.", text)
    text = (
        f"Selecting again gives another core: it drops {found['only_stored']:,} stored example(s) and adds "
        f"{found['only_rerun']:,}. So someone who holds the checkpoint and all surviving data can tell that core "
        "examples were erased, or that the data has changed. “torch-unlearn reselect” removes this trace."
    )
    return _finding(NOTE, "This checkpoint's core differs from a fresh selection.", text)


def _accuracy(accuracy: Report, run: Report) -> Finding:
    random, skewed = accuracy["random"]["core"], accuracy["skewed"]["core"]
    text = (
        f"A uniform sample of the same size gets {accuracy['random']['uniform'][0]['overall']:.1%}. After "
        f"{accuracy['deletions'][-1]:,} more deletions the core gets {random[-1]['overall']:.1%} if they are random, "
        f"and {skewed[-1]['overall']:.1%} if they all come from half of the classes."
    )
    if run["reselect_due"]:
        text += f" Only {run['core']:,} of {run['selected']:,} core examples are left, so reselecting is due."
    return _finding(NOTE, f"Accuracy is {random[0]['overall']:.1%} on the {accuracy['tested_on']}.", text)
