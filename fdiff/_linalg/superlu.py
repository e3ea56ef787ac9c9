"""The host's half of a sparse solve, by SuperLU in double precision."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array
from scipy.sparse.linalg import SuperLU, splu

# A pivot is taken from the diagonal, which keeps the factors sparse, unless it is smaller than
# this share of its column's largest entry.
_DIAGONAL_SHARE = 0.01
# Factors are kept for the first lane, and for further ones up to this many entries of matrices.
_KEPT_ENTRIES = 2**20
# SciPy frees factors only in the thread that made them, and XLA calls from any of its own.
_worker = ThreadPoolExecutor(1, "fdiff-superlu")


class HostSolver:
    """`(entries, b) -> [x]` on any number of lanes; NaN where there is no `x`.

    It keeps the factors of its last call, for further right-hand sides. The last `eliminated` rows
    and columns are those of minus the identity, and only their Schur complement is factored.
    """

    def __init__(self, pattern: csr_array, flipped: bool, definite: bool, eliminated: int) -> None:
        self.pattern, self.flipped, self.definite = pattern, flipped, definite
        self.eliminated = eliminated
        self.last: dict[int, tuple] = {}

    def __call__(self, matrix: Any, b: Any) -> list[np.ndarray]:
        return _worker.submit(self._solved, np.asarray(matrix), np.asarray(b)).result()

    def _solved(self, matrix: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        dtype = b.dtype
        entries, bs = (np.array(x, np.result_type(dtype, np.float64)) for x in (matrix, b))
        lanes = np.broadcast_shapes(entries.shape[:-1], bs.shape[:-1])
        bs = np.broadcast_to(bs, (*lanes, bs.shape[-1]))
        xs = np.full(bs.shape, np.nan, dtype)
        # Lanes that share a matrix share its factors.
        matrices = entries.reshape(-1, self.pattern.nnz)
        owners = np.arange(len(matrices)).reshape(entries.shape[:-1])
        owners = np.where(np.isfinite(bs).all(-1) & np.isfinite(entries).all(-1), owners, -1)
        with np.errstate(all="ignore"):
            for owner in np.unique(owners[owners >= 0]):
                _, matrix, factors = self._factored(int(owner), matrices[owner])
                if factors is not None:
                    b = bs[owners == owner].T
                    x = factors.solve(b)
                    # This wins back the digits that preferring the diagonal may have cost.
                    xs[owners == owner] = (x + factors.solve(b - matrix @ x)).T
        return [xs]

    def _factored(self, lane: int, entries: np.ndarray) -> tuple:
        if not np.array_equal((found := self.last.get(lane, (None,)))[0], entries):
            found = self.last[lane] = (None,)  # The old factors go before the new ones are made.
            layout = self.pattern
            matrix = csr_array((entries, layout.indices, layout.indptr), layout.shape, copy=True)
            matrix = matrix.T.tocsr() if self.flipped else matrix
            factors = (self._condensed if self.eliminated else self._factors)(matrix)
            found = entries, matrix, factors
            self.last[lane] = found if lane * entries.size < _KEPT_ENTRIES else (None,)
        return found

    def _factors(self, matrix: csr_array) -> SuperLU | None:
        return _cholesky((matrix + matrix.T) / 2) if self.definite else _lu(matrix)

    def _condensed(self, matrix: csr_array) -> "_Condensed | None":
        n = matrix.shape[0] - self.eliminated
        below = matrix[n:, :n]
        factors = self._factors(csr_array(matrix[:n, :n] + below.T @ below))
        return None if factors is None else _Condensed(factors, below)


class _Condensed(NamedTuple):
    factors: SuperLU
    below: csr_array

    def solve(self, b: np.ndarray) -> np.ndarray:
        n = self.below.shape[1]
        x = self.factors.solve(b[:n] + self.below.T @ b[n:])
        return np.concatenate([x, self.below @ x - b[n:]])


def _splu(matrix: csr_array, share: float, symmetric: bool) -> SuperLU | None:
    """`None` if a pivot is exactly zero."""
    # Minimum degree halves the fill, but takes quadratic time on a long row or column.
    longest = max(np.diff(matrix.indptr).max(), np.bincount(matrix.indices, minlength=1).max())
    symmetric &= longest <= 10 * matrix.shape[0] ** 0.5
    ordering = "MMD_AT_PLUS_A" if symmetric else "COLAMD"
    try:
        return splu(matrix.tocsc(), ordering, share, options={"SymmetricMode": bool(symmetric)})
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _lu(matrix: csr_array) -> SuperLU | None:
    matrix.eliminate_zeros()
    diagonal = np.abs(matrix.diagonal())
    # SuperLU can crash the process on a matrix whose pattern alone makes it singular.
    if not diagonal.all() and csgraph.structural_rank(matrix) < len(diagonal):
        return None
    on_diagonal = (diagonal >= abs(matrix).max(0).toarray().ravel() / 8).all()
    return _splu(matrix, _DIAGONAL_SHARE, on_diagonal)


def _cholesky(matrix: csr_array) -> SuperLU | None:
    """The factors of a symmetric matrix, if it is positive definite: if all pivots are positive."""
    factors = _splu(matrix, 0.0, True) if (matrix.diagonal() > 0).all() else None
    if factors is None or (factors.perm_r != factors.perm_c).any():
        return None
    return factors if (factors.U.diagonal() > 0).all() else None
