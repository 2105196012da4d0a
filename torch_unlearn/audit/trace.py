"""The trace that selection leaves, as seen by an attacker who holds the stored core and all surviving data."""

from typing import Any

import numpy as np

from torch_unlearn.audit.lab import Lab, Positions


def compare(stored: Positions, rerun: Positions) -> dict[str, Any]:
    """Whether a stored core differs from the attacker's own selection, and in how many examples on each side."""
    extra, missing = len(np.setdiff1d(stored, rerun)), len(np.setdiff1d(rerun, stored))
    return {"differs": bool(extra or missing), "only_stored": extra, "only_rerun": missing}


def measure_trace(lab: Lab, trials: int, random: np.random.Generator) -> dict[str, Any]:
    """Erase one person at a time, and count how often selecting again on the survivors gives another core.

    There are up to `trials` people from outside the core, under `never_used`, and as many from it, under `core`.
    """
    core = lab.fresh_core
    groups = {
        "never_used": random.permutation(lab.people_outside(core))[:trials],
        "core": random.permutation(lab.people_in(core))[:trials],
    }
    found: dict[str, list[dict[str, Any]]] = {group: [] for group in groups}
    with lab.progress_bar("Trace of selection", sum(map(len, groups.values()))) as bar:
        for group, people in groups.items():
            for request in people[:, None]:
                survivors = lab.without(request)
                found[group].append(compare(np.intersect1d(core, survivors), lab.select(survivors)))
                bar.update()
    return {
        group: {
            "trials": len(results),
            "detected": sum(result["differs"] for result in results),
            "only_stored": sum(result["only_stored"] for result in results) / max(len(results), 1),
        }
        for group, results in found.items()
    }
