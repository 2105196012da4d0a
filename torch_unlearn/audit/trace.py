"""The trace that selection leaves, as seen by an attacker who holds the stored core and all surviving data."""

from typing import Any

import numpy as np

from torch_unlearn.audit.lab import Lab, Positions


def compare(stored: Positions, rerun: Positions) -> dict[str, Any]:
    """Whether a stored core differs from the attacker's own selection, and in how many examples on each side."""
    extra, missing = len(np.setdiff1d(stored, rerun)), len(np.setdiff1d(rerun, stored))
    return {"differs": bool(extra or missing), "only_stored": extra, "only_rerun": missing}


def measure_trace(lab: Lab, trials: int, random: np.random.Generator) -> dict[str, Any]:
    """Erase one example at a time, and count how often selecting again on the survivors gives another core."""
    core = lab.fresh_core
    found: dict[str, list[dict[str, Any]]] = {"never_used": [], "core": [], "core_reselected": []}
    for request in random.permutation(lab.without(core))[:trials, None]:
        found["never_used"].append(compare(core, lab.select(lab.without(request))))
    for request in random.permutation(core)[:trials, None]:
        survivors = lab.without(request)
        rerun = lab.select(survivors)
        found["core"].append(compare(np.setdiff1d(core, request), rerun))
        found["core_reselected"].append(compare(lab.select(survivors), rerun))
    return {
        case: {
            "trials": len(results),
            "detected": sum(result["differs"] for result in results),
            "only_stored": sum(result["only_stored"] for result in results) / max(len(results), 1),
        }
        for case, results in found.items()
    }
