"""Linear classifiers that forget a person at a time. They have the methods of those in rivals.py."""

from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from recipes.benchmarks.rivals import Array, LinearSISA, RankOneDowndate, _moments, _penalised

_BLOCK = 160


class Woodbury(RankOneDowndate):
    """Ridge on all rows, with one Woodbury downdate of A⁻¹ and of the weights for each block of erased rows.

    It equals retraining up to rounding in `dtype`, and the rounding keeps a trace of the erased rows.
    """

    def __init__(self, penalty: float = 1.0, dtype: Any = np.float64) -> None:
        super().__init__(penalty)
        self.dtype = dtype

    def _train(self) -> None:
        super()._train()
        self.inverse, self.weight = self.inverse.astype(self.dtype), self.weight.astype(self.dtype)

    def unlearn(self, ids: Any) -> None:
        ids = ids[self.alive[ids]]
        self.alive[ids] = False
        for start in range(0, len(ids), _BLOCK):
            self._downdate(ids[start : start + _BLOCK])

    def _downdate(self, ids: Array) -> None:
        # Every product goes to SciPy's BLAS, in place and on one triangle. NumPy's has threads of its own.
        gemm, symm, syrk, trmm = get_blas_funcs(("gemm", "symm", "syrk", "trmm"), dtype=self.dtype)
        potrf, trtri = get_lapack_funcs(("potrf", "trtri"), dtype=self.dtype)
        columns = np.ones((len(self.inverse), len(ids)), dtype=self.dtype, order="F")
        columns[:-1] = self.rows[ids].T
        directions = symm(1.0, self.inverse, columns)
        kept = gemm(-1.0, columns, directions, 1.0, np.eye(len(ids), dtype=self.dtype), trans_a=True)
        whitener = trtri(potrf(kept)[0])[0]
        directions = trmm(1.0, whitener, directions, side=1, overwrite_b=True)
        residuals = gemm(1.0, columns, self.weight, trans_a=True)
        residuals[np.arange(len(ids)), self.labels[ids]] -= 1
        residuals = trmm(1.0, whitener, residuals, trans_a=True, overwrite_b=True)
        syrk(1.0, directions, 1.0, self.inverse, overwrite_c=True)
        gemm(1.0, directions, residuals, 1.0, self.weight, overwrite_c=True)


class SISAByPerson(LinearSISA):
    """SISA with ridge, in which all of a person's rows are in one shard. With one shard, it refits on all rows."""

    def __init__(self, owners: Array, penalty: float = 1.0, shards: int = 16) -> None:
        super().__init__(penalty, shards)
        self.shard_of = owners % shards

    def _refit(self, shards: Array) -> None:
        for shard in shards:
            mine = np.flatnonzero(self.alive & (self.shard_of == shard))
            gram, sums = _moments(self.rows[mine], self.labels[mine], self.classes)
            self.weights[shard] = np.linalg.solve(_penalised(gram, self.penalty), sums)
        self.weight = self.weights.mean(0)

    def unlearn(self, ids: Any) -> None:
        self.alive[ids] = False
        self._refit(np.unique(self.shard_of[ids]))
