"""What membership inference finds before and after erasure, and the trace that selection leaves."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_unlearn import GeneralBBQ, Pool, Uniform
from torch_unlearn.audit.attack import measure_membership
from torch_unlearn.audit.experiments import measure_trace
from torch_unlearn.audit.lab import Lab, Positions, ProbeSimulation
from torch_unlearn.audit.statistics import RATES
from torch_unlearn.core.inputs import make_pool

Dataset = tuple[Tensor, Tensor, Tensor, Tensor]
PROBE_EXAMPLES, NETWORK_EXAMPLES = 60_000, 5_000
BUDGET, REFERENCES, TRIALS = 0.1, 8, 10
# A round makes members of a quarter of the core in each group. Rounds stop once there are enough.
ENOUGH_MEMBERS, MOST_ROUNDS = 1250, 3
EVERY_ROW = (
    ("core", "certain"),
    ("erased", "before"),
    ("erased", "after"),
    ("erased", "reselected"),
    ("never_used", "before"),
    ("never_used", "after"),
)


class Overfitted:
    """A small network on the features, trained without any penalty until it knows its core by heart."""

    def __init__(self, pool: Pool, classes: int) -> None:
        self.features, self.labels, self.classes = pool.features().float(), pool.labels, classes

    def train(self, core: Positions) -> None:
        self.core, features = core, self.features[core]
        self.mean, self.spread = features.mean(0), features.std()
        inputs, labels = (features - self.mean) / self.spread, self.labels[core]
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.network = nn.Sequential(nn.Linear(inputs.shape[1], 32), nn.ReLU(), nn.Linear(32, self.classes))
        optimizer = torch.optim.Adam(self.network.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.network(inputs), labels).backward()
            optimizer.step()

    def erase(self, request: Positions) -> None:
        self.train(np.setdiff1d(self.core, request))

    def scores(self, positions: Positions) -> Tensor:
        return self.network((self.features[positions] - self.mean) / self.spread).detach()

    def test(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("The attack uses no test set.")


class Skipping(Overfitted):
    """Accepts requests and keeps its weights."""

    def erase(self, request: Positions) -> None:
        pass


def run(datasets: dict[str, Dataset], seeds: int) -> None:
    """Print both tables in Markdown. A dataset is (features, labels, test features, test labels)."""
    print(f"Membership inference with {REFERENCES} reference models, pooled over rounds, with 95% intervals.")
    print("In the rows marked certain, every member is trained on. In the others, selection is run again.")
    print(f"Cores are {BUDGET:.0%} of up to {PROBE_EXAMPLES:,} examples, or of {NETWORK_EXAMPLES:,} for a network.\n")
    _print_header("features", "model", "examples", "when", "members", "AUC", "TPR in % at 1% FPR", "at 0.1% FPR")
    traces = {}
    for name, dataset in datasets.items():
        network = _lab(dataset, NETWORK_EXAMPLES, GeneralBBQ, Overfitted)
        cases = {
            "probe": (_lab(dataset, PROBE_EXAMPLES, GeneralBBQ, ProbeSimulation), EVERY_ROW),
            "probe, uniform core": (_lab(dataset, PROBE_EXAMPLES, Uniform, ProbeSimulation), EVERY_ROW[1:3]),
            "overfitted network": (network, EVERY_ROW),
            "network, retraining skipped": (_lab(dataset, NETWORK_EXAMPLES, GeneralBBQ, Skipping), EVERY_ROW[2:3]),
        }
        for model, (lab, rows) in cases.items():
            rounds = min(seeds, MOST_ROUNDS, math.ceil(ENOUGH_MEMBERS / (BUDGET * len(lab.pool) / 4)))
            found = measure_membership(lab, REFERENCES, rounds, np.random.default_rng(0))
            for group, stage in rows:
                _print_row(name, model, group.replace("_", " "), stage, *_cells(found[group][stage]))
        traces[name] = measure_trace(network, TRIALS, np.random.default_rng(0))
    print(f"\nOne of {NETWORK_EXAMPLES:,} examples is erased. An attacker with the core and the rest selects again:\n")
    _print_header("features", "erased", "the cores differ", "stored examples that the rerun drops")
    for name, trace in traces.items():
        for case, found in trace.items():
            detected = f"{found['detected']} of {found['trials']}"
            _print_row(name, case.replace("_", " "), detected, f"{found['only_stored']:,.0f}")


def _lab(dataset: Dataset, count: int, sampler: type, learner: type) -> Lab:
    # A dataset may be sorted by class, so its first examples would not do.
    part = torch.randperm(len(dataset[1]), generator=torch.Generator().manual_seed(0))[:count].sort().values
    pool, classes = make_pool(dataset[0][part], dataset[1][part], None, None, torch.device("cpu"))
    return Lab(pool, sampler(BUDGET).resolve(len(pool)), learner(pool, classes))


def _cells(result: dict[str, Any]) -> list[str]:
    def show(estimate: dict[str, float] | None, scale: int, digits: int) -> str:
        if estimate is None:
            return "too few"
        value, low, high = (f"{scale * estimate[part]:.{digits}f}" for part in ("value", "low", "high"))
        return f"{value} ({low}–{high})"

    return [f"{result['members']:,}", show(result["auc"], 1, 3), *(show(result[name], 100, 2) for name in RATES)]


def _print_header(*cells: str) -> None:
    _print_row(*cells)
    _print_row(*["---"] * len(cells))


def _print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
