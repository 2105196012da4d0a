"""Several labels on GoEmotions, the time that embedding text takes, and a table's raw columns."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import RepeatedStratifiedKFold

from recipes.banking77 import MINILM, Banking77
from recipes.benchmarks.shared import Split, header, percent, quiet_trainer, row
from recipes.goemotions import EMOTIONS, GoEmotions
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    SelectiveSampling,
    TextEncoder,
    Uniform,
    UnlearningDataModule,
)
from torch_unlearn.data.encoders import encode


def emotion_features(root: Path, cache: Path, model: str = MINILM) -> Split:
    path = cache / "GoEmotions MiniLM, every label.pt"
    if not path.exists():
        encoder, split = TextEncoder(model), []
        for comments in (GoEmotions(str(root)), GoEmotions(str(root), train=False)):
            flags = [[number in listed for number in range(EMOTIONS)] for listed in comments.labels]
            split += [encode(encoder, comments.texts, torch.device("cpu")), torch.tensor(flags)]
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(tuple(split), path)
    return torch.load(path, weights_only=True)


def run_multilabel(split: Split, seeds: int) -> None:
    features, flags, test_features, test_flags = split
    header("ridge head on", "rows", "mean average precision", "by seed", "pooled over labels")

    def measure(name: str, samplers: Sequence[Any]) -> None:
        fits = [CoreSetClassifier(sampler, task="multilabel").fit(features, flags) for sampler in samplers]
        macro, micro = (
            [100 * average_precision_score(test_flags, fit(test_features), average=average) for fit in fits]
            for average in ("macro", "micro")
        )
        share = statistics.mean(len(fit.queried_ids) for fit in fits) / len(flags)
        by_seed = ", ".join(f"{value:.2f}" for value in macro)
        row(name, f"{share:.0%}", statistics.mean(macro), by_seed, statistics.mean(micro))

    measure("all rows", [Uniform(1.0)])
    for budget in (0.25, 0.1):
        for kind in (GeneralBBQ, Uniform):
            measure(f"`{kind.__name__}({budget})`", [kind(budget, seed) for seed in range(seeds)])
    measure("`GeneralBBQ()`", [GeneralBBQ(seed=seed) for seed in range(seeds)])


def _cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def run_speed(root: Path, rounds: int, model: str = MINILM) -> None:
    """A whole fit against `encode` alone, in turns, as CPU time on one thread."""
    questions, encoder = Banking77(str(root)), TextEncoder(model)
    texts = [text for text, _ in questions.rows]

    def fit() -> None:
        with TemporaryDirectory() as folder:
            trainer = quiet_trainer(folder, callbacks=[SelectiveSampling(Uniform())], enable_checkpointing=False)
            trainer.fit(LinearProbe(encoder), UnlearningDataModule(questions, ledger=Path(folder, "unlearning.sqlite")))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        gap = (
            encode(encoder, texts[:256], torch.device("cpu")) - torch.tensor(encoder.model.encode(texts[:256]))
        ).abs()
        times = [(_cpu_seconds(fit), _cpu_seconds(lambda: encoder.model.encode(texts))) for _ in range(rounds)]
    finally:
        torch.set_num_threads(threads)
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    ratios = [first / second for first, second in times]
    header("texts", "a probe's fit", "`encode`", "ratio", "by round", "largest difference in a feature")
    by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    row(f"{len(texts):,}", f"{ours:.1f} s", f"{theirs:.1f} s", statistics.median(ratios), by_round, f"{gap.max():.0e}")


def run_wine(repeats: int = 10) -> None:
    """Five-fold cross-validation. The standardised columns use the mean and deviation of each training fold."""
    # Each of the small cores would say that it is small.
    logging.getLogger("torch_unlearn").setLevel(logging.ERROR)
    table, labels = load_wine(return_X_y=True, as_frame=True)
    labels, found = torch.tensor(labels.to_numpy()), {}
    for train, test in RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0).split(table, labels):
        scaled = ((table - table.iloc[train].mean()) / table.iloc[train].std()).to_numpy()
        forms = {
            "raw, as a DataFrame": table.iloc,
            "standardised, as an array": scaled,
            "raw, as an array": table.values,
        }
        for name, rows in forms.items():
            fits = [CoreSetClassifier(sampler).fit(rows[train], labels[train]) for sampler in (None, GeneralBBQ(0.3))]
            found.setdefault(name, []).append([percent(fit(rows[test]).argmax(1), labels[test]) for fit in fits])
        rival = LogisticRegression().fit(scaled[train], labels[train]).predict(scaled[test])
        found.setdefault("standardised, logistic regression on all rows", []).append([percent(rival, labels[test])])
    logging.getLogger("torch_unlearn").setLevel(logging.NOTSET)
    header("columns", "default core (all rows)", "30% core")
    for name, folds in found.items():
        row(name, *[*torch.tensor(folds).mean(0).tolist(), ""][:2])
