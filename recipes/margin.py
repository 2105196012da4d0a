"""The paper's synthetic experiment: BBQ on data with a margin, beside three other ways to forget.

python recipes/margin.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from benchmarks.rivals import Array, LinearSISA, RankOneDowndate, Retrain
from threadpoolctl import threadpool_limits

from torch_unlearn import BBQ, CoreSetClassifier
from torch_unlearn.core.inputs import make_pool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=200_000)
parser.add_argument("--features", type=int, default=100)
parser.add_argument("--margin", type=float, default=0.1)
parser.add_argument("--deletions", type=int, default=80_000)
parser.add_argument("--kappa", type=float, default=0.2)
parser.add_argument("--shards", type=int, default=100, help="for SISA")
parser.add_argument("--sample", type=int, default=10, help="single requests timed for retraining and SISA")
parser.add_argument("--repeats", type=int, default=5, help="each time is the median of this many runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
random = np.random.default_rng(args.seed)

# 1. Points on the unit sphere, labelled by a hyperplane that none comes closer to than the margin.
normal = random.standard_normal(args.features)
normal /= np.linalg.norm(normal)


def draw(count: int) -> tuple[Array, Array]:
    kept: list[Array] = []
    while sum(map(len, kept)) < count:
        points = random.standard_normal((20_000, args.features), dtype=np.float32)
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        kept.append(points[np.abs(points @ normal) >= args.margin])
    points = np.concatenate(kept)[:count]
    return points, (points @ normal > 0).astype(np.int64)


features, labels = draw(args.rows)
test_features, test_labels = draw(args.rows // 10)
requests = {
    "random": random.permutation(args.rows)[: args.deletions],
    "one class": random.permutation(np.flatnonzero(labels == 0))[: args.deletions],
}


Threads = tuple[int | None, ...]
ROW_THREADS: Threads = (1,) if args.features < 256 else (None, 1)
THREADS: dict[str, Threads] = {"BBQ": (None,), "rank-one downdate": ROW_THREADS}


def timed(prepare: Callable[[], Any], work: Callable[[Any], Any], counts: Threads = (None,)) -> tuple[float, Any]:
    """The median time of `work` on a newly prepared object, and the last result.

    Threads can slow small BLAS calls, so a rival is timed with one thread too, and keeps its better time. On short
    rows one thread is the faster for a row at a time, and several stall on a busy machine, so they are not tried.
    """
    medians = []
    for threads in counts:
        seconds = []
        for _ in range(args.repeats):
            subject, result = prepare(), None
            # NumPy's and torch's idle threads spin for a moment, and would slow whichever library runs next.
            time.sleep(min(0.2, args.rows * 1e-6))
            with threadpool_limits(threads, "blas") if threads else nullcontext():
                start = time.perf_counter()
                result = work(subject)
                seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds))
    return min(medians), result


# 2. Selection, beside the same rule as a loop. Each starts from rows that are ready in its own format.
def loop_over_rows(rows: Array) -> list[int]:
    inverse, threshold, queried = np.eye(args.features), args.rows**-args.kappa, []
    for position, row in enumerate(rows):
        direction = inverse.dot(row)
        width = direction.dot(row)
        if width > threshold:
            inverse -= np.outer(direction, direction / (1 + width))
            queried.append(position)
    return queried


def fit_bbq() -> CoreSetClassifier:
    return CoreSetClassifier(BBQ(kappa=args.kappa), num_classes=2).fit(features, labels)


pool, _ = make_pool(features, labels, None, 2, torch.device("cpu"))
loop_time, looped = timed(lambda: features.astype(np.float64), loop_over_rows, ROW_THREADS)
select_time, _ = timed(lambda: pool, BBQ(kappa=args.kappa).select)
fit_time, fitted = timed(lambda: None, lambda _: fit_bbq())
stored = len(fitted.queried_ids)
print(f"BBQ stores {stored:,} of {args.rows:,} rows ({stored / args.rows:.2%}); a NumPy loop picks {len(looped):,}.")
print(f"Selection: BBQ {select_time:.3f} s, the loop {loop_time:.3f} s, so {loop_time / select_time:.1f}x as fast.")
print(f"The whole fit, which also checks and rounds the rows: {fit_time:.3f} s.\n")

# 3. The deletions. Every time ends with a prediction, so that it includes the solve that BBQ puts off until then.
methods: dict[str, Callable[[], Any]] = {
    "BBQ": fit_bbq,
    "rank-one downdate": lambda: RankOneDowndate().fit(features, labels),
    "SISA": lambda: LinearSISA(shards=args.shards).fit(features, labels),
    "exact retraining": lambda: Retrain().fit(features, labels),
}


def predict(model: Any, rows: Array) -> Array:
    return model(torch.from_numpy(rows)).argmax(1).numpy() if callable(model) else model.predict(rows)


def erase(name: str, calls: list[Any]) -> tuple[float, Any]:
    def work(model: Any) -> Any:
        for ids in calls:
            model.unlearn(ids)
        predict(model, test_features[:1])
        return model

    return timed(methods[name], work, THREADS.get(name, (None, 1)))


for kind, request in requests.items():
    print(f"{len(request):,} deletions, {kind}\n")
    print("| method | rows stored | accuracy after | one call each, s | one call in all, s |\n" + "| --- " * 5 + "|")
    times = {}
    for name in methods:
        singles = request.tolist()[: args.sample if name in ("SISA", "exact retraining") else None]
        each = erase(name, singles)[0] * len(request) / len(singles)
        at_once, model = erase(name, [request])
        times[name] = each, at_once
        accuracy = (predict(model, test_features) == test_labels).mean()
        share = (stored if name == "BBQ" else len(model.rows)) / args.rows
        note = f" (scaled up from {len(singles)})" if len(singles) < len(request) else ""
        print(f"| {name} | {share:.2%} | {accuracy:.2%} | {each:.3f}{note} | {at_once:.4f} |")
    print()
    for name in list(methods)[1:]:
        each, at_once = np.divide(times[name], times["BBQ"])
        print(f"BBQ against {name}: {each:,.1f}x as fast one call each, {at_once:,.1f}x in one call.")
    print()
