from itertools import product

import pytest

from torch_unlearn.audit.conclusion import conclude


def result(low, value, high, above_chance):
    auc = {"low": low, "value": value, "high": high}
    return {"members": 99, "non_members": 99, "auc": auc, "above_chance": above_chance}


CHANCE, WIDE = result(0.48, 0.5, 0.52, False), result(0.4, 0.55, 0.7, False)
SIGNAL, STRONG = result(0.53, 0.55, 0.57, True), result(0.75, 0.8, 0.85, True)
# A few are exposed: a true-positive rate beats guessing, and the AUC does not.
TAIL = result(0.48, 0.5, 0.52, True)
TOO_FEW = {"members": 3, "non_members": 3, "auc": None, "above_chance": None}
ESTIMATES = (CHANCE, WIDE, SIGNAL, STRONG, TAIL)

DONE = {"done": "2025-01-01T00:00:00+00:00", "unverified": 0}
REQUESTS = ([], [DONE], [DONE, {"done": None}], [DONE | {"unverified": 2}], [{"done": None, "unverified": 1}])
STATES = (["clean"], ["clean", "stale"], ["missing"], ["unreadable"], ["stale", "gone or changed"])
ERASED = [*product(ESTIMATES, ESTIMATES, (CHANCE, SIGNAL)), (TOO_FEW,) * 3]
NEVER_USED = ((CHANCE, CHANCE), (SIGNAL, CHANCE), (CHANCE, SIGNAL), (TOO_FEW, TOO_FEW))


def make_report(verified, requests, states, erased, never_used, trace, subjects):
    curves = {"core": [{"overall": 0.9}], "uniform": [{"overall": 0.8}]}
    return {
        "run": {"subjects": subjects, "reselect_due": False},
        "evidence": {"requests": requests, "files": [{"state": state} for state in states]},
        "verification": {"result": verified, "reason": "max_epochs differs."},
        "membership": {
            "core": {"certain": CHANCE, "before": CHANCE, "after": SIGNAL},
            "erased": dict(zip(("before", "after", "reselected"), erased, strict=True)),
            "never_used": dict(zip(("before", "after"), never_used, strict=True)),
        },
        "trace": {"checkpoint": {"differs": trace, "only_stored": 1, "only_rerun": 2}},
        "accuracy": {"random": curves, "skewed": curves, "deletions": [0], "tested_on": "test set"},
    }


@pytest.mark.parametrize("verified", [True, False, "cannot compare"])
def test_in_every_combination_the_headline_claims_no_more_than_the_findings(verified):
    for case in product(REQUESTS, STATES, ERASED, NEVER_USED, (False, True), (None, 50)):
        requests, states, (before, after, reselected), never_used, trace, subjects = case
        conclusion = conclude(make_report(verified, *case))
        headline, findings = conclusion["headline"], conclusion["findings"].values()
        pending = any(request["done"] is None for request in requests)
        signal = bool(after["above_chance"] or reselected["above_chance"])
        conclusive = before in (SIGNAL, STRONG) and after is CHANCE and not signal
        alarming = verified is False or pending or "stale" in states or after is STRONG
        facts = {
            "is exactly what training": verified is True,
            "failed verification": verified is False,
            "could not be verified": verified == "cannot compare",
            "Pending requests": pending,
            "unverified names": any(request.get("unverified") for request in requests),
            "still hold erased data": "stale" in states,
            "could not be checked": bool(set(states) - {"clean", "stale"}),
            "too few": after is TOO_FEW,
            "to judge erasure": after is not TOO_FEW and not signal and not conclusive,
            "left a": signal,
            "strong signal": after is STRONG,
            "did not recognise": conclusive and verified is True and not alarming,
            "Never-used": SIGNAL in never_used,
            "can reveal": trace,
        }
        assert {claim: claim in headline for claim in facts} == facts, headline
        assert ("examples" if subjects else "people") not in headline
        assert "can be recognised" in conclusion["findings"]["core"]["title"]
        alerts = " ".join(finding["title"] for finding in findings if finding["level"] == "alert")
        assert bool(alerts) == alarming and headline.startswith(alerts)
        for finding in findings:
            headline = headline.replace(finding["title"], "")
        assert not headline.strip()
