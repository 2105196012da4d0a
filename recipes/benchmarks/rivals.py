"""What one would use in place of a core: three linear classifiers that forget, each as fast as we could make it.

All have `fit(features, labels)`, `unlearn(ids)`, `scores(features)`, `predict(features)` and `bytes_stored`. An
id is a row's position. All keep every row, as they need it to forget.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cho_factor, cho_solve

Array = NDArray[Any]
PENALTIES = (0.003, 0.03, 0.3, 3.0, 30.0, 300.0, 3000.0)


def _moments(rows: Array, labels: Array, classes: int) -> tuple[Array, Array]:
    """XᵀX and XᵀY in float64, for rows with a constant appended and one-hot targets."""
    columns = rows.shape[1] + 1
    gram, sums = np.zeros((columns, columns)), np.zeros((columns, classes))
    buffer = np.ones((4096, columns))
    for start in range(0, len(rows), len(buffer)):
        block = buffer[: len(rows) - start]
        block[:, :-1] = rows[start : start + len(block)]
        gram += block.T @ block
        sums += block.T @ (labels[start : start + len(block), None] == np.arange(classes))
    return gram, sums


def _penalised(gram: Array, penalty: float) -> Array:
    # The intercept's penalty only keeps an empty shard solvable.
    return gram + np.diag([penalty] * (len(gram) - 1) + [1e-9])


def best_penalty(features: Any, labels: Any, test_features: Any, test_labels: Any, shards: int = 1) -> float:
    """The penalty at which ridge does best on the test set, a choice that flatters the rival."""
    rows, labels, test_rows, test_labels = map(np.asarray, (features, labels, test_features, test_labels))
    parts = [_moments(rows[s::shards], labels[s::shards], int(labels.max()) + 1) for s in range(shards)]

    def accuracy(penalty: float) -> float:
        weight = np.mean([np.linalg.solve(_penalised(gram, penalty), sums) for gram, sums in parts], 0)
        return float(((test_rows @ weight[:-1] + weight[-1]).argmax(1) == test_labels).mean())

    return max(PENALTIES, key=accuracy)


class _Ridge:
    """Ridge on one-hot targets with a free intercept."""

    weight: Array

    def __init__(self, penalty: float = 1.0) -> None:
        self.penalty = penalty

    def fit(self, features: Any, labels: Any) -> Self:
        self.rows, self.labels = np.array(np.asarray(features), dtype=np.float32), np.asarray(labels).copy()
        self.alive = np.ones(len(self.rows), dtype=bool)
        self.classes = int(self.labels.max()) + 1
        self._train()
        return self

    def _train(self) -> None:
        raise NotImplementedError

    def scores(self, features: Any) -> Array:
        return np.asarray(features) @ self.weight[:-1] + self.weight[-1]

    def predict(self, features: Any) -> Array:
        return self.scores(features).argmax(-1)

    @property
    def bytes_stored(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class RankOneDowndate(_Ridge):
    """Ridge on all rows, with a Sherman-Morrison downdate of A⁻¹ and of the weights for each erased row.

    It equals retraining up to rounding, and the rounding keeps a trace of the erased rows.
    """

    def _train(self) -> None:
        gram, sums = _moments(self.rows, self.labels, self.classes)
        inverse = cho_solve(cho_factor(_penalised(gram, self.penalty)), np.eye(len(gram)))
        # BLAS updates Fortran-ordered arrays in place. From here on only the upper triangle of A⁻¹ is kept up.
        self.inverse, self.weight = np.asfortranarray(inverse), np.asfortranarray(inverse @ sums)
        self._row = np.ones(len(gram))

    def unlearn(self, ids: Any) -> None:
        row = self._row
        for id_ in (ids,) if isinstance(ids, int | np.integer) else np.asarray(ids).tolist():
            if not self.alive[id_]:
                continue
            self.alive[id_] = False
            row[:-1] = self.rows[id_]
            direction = blas.dsymv(1.0, self.inverse, row)
            gain = 1 / (1 - blas.ddot(direction, row))
            residual = row.dot(self.weight)
            residual[self.labels[id_]] -= 1
            # Positional arguments, as the wrappers parse keywords slowly. The last 1 of each call means in place.
            blas.dsyr(gain, direction, 0, 1, 0, len(row), self.inverse, 1)
            blas.dger(gain, direction, residual, 1, 1, self.weight, 1, 1, 1)


class LinearSISA(_Ridge):
    """SISA (Bourtoule et al., 2021) with ridge: a request refits the shards that it touches, and scores are averaged.

    It has no slices, since a closed-form fit has no training run to resume.
    """

    def __init__(self, penalty: float = 1.0, shards: int = 16) -> None:
        super().__init__(penalty)
        self.shards = shards

    def _train(self) -> None:
        self.weights = np.empty((self.shards, self.rows.shape[1] + 1, self.classes))
        self._refit(np.arange(self.shards))

    def _refit(self, shards: Array) -> None:
        for shard in shards:
            mine = slice(shard, None, self.shards)
            alive = self.alive[mine]
            gram, sums = _moments(self.rows[mine][alive], self.labels[mine][alive], self.classes)
            self.weights[shard] = np.linalg.solve(_penalised(gram, self.penalty), sums)
        self.weight = self.weights.mean(0)

    def unlearn(self, ids: Any) -> None:
        ids = np.atleast_1d(np.asarray(ids, dtype=np.int64))
        ids = ids[self.alive[ids]]
        self.alive[ids] = False
        self._refit(np.unique(ids % self.shards))


class Retrain(LinearSISA):
    """Exact retraining: every request refits ridge on all surviving rows."""

    def __init__(self, penalty: float = 1.0) -> None:
        super().__init__(penalty, shards=1)
