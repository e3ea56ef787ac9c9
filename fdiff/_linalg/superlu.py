"""The LU factors of a sparse matrix, by SuperLU in double precision."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csgraph, csr_array
from scipy.sparse.linalg import spilu, splu

from fdiff._linalg.host import PATTERNS, Pattern

# A pivot is taken from the diagonal, which keeps the factors sparse, unless it is smaller than
# this share of its column's largest entry. The second is for a matrix whose diagonal starts out
# below it, whose columns are ordered so as to allow any pivots.
_DIAGONAL_SHARE, _WEAK_SHARE = 0.01, 0.1
# A row is dense if it has this many times the square root of the size in entries, as in AMD.
_DENSE_ROW = 10
# Equilibration ends once the columns' sums are within this factor of one, or after these sweeps.
_BALANCED, _SWEEPS = 3, 30
# SuperLU's own panels and supernodes are for far denser factors than those of a mesh.
_BLOCKING = {"panel_size": 4, "relax": 2}


@lru_cache(PATTERNS)
def _ordered(pattern: Pattern) -> tuple[np.ndarray, csc_array]:
    """The order of minimum degree, and the pattern in it, holding each entry's number from one."""
    # Dense rows go last without a search, which would take quadratic time on them.
    lengths = np.diff(pattern.starts)
    dense = lengths > _DENSE_ROW * pattern.size**0.5
    order = np.flatnonzero(~dense)
    if len(order):
        # SciPy gives the order only with factors, so these are the cheapest that it can make.
        dominant = np.where(pattern.rows == pattern.columns, 4.0 * lengths.max(), 1)
        rest = pattern.matrix(dominant)[order][:, order].tocsc()
        search: Any = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        order = order[np.argsort(spilu(rest, 1.0, diag_pivot_thresh=0.0, **search).perm_c)]
    order = np.append(order, np.flatnonzero(dense))
    numbers = pattern.matrix(np.arange(1, len(pattern.rows) + 1))[order][:, order].tocsc()
    numbers.indices, numbers.indptr = (x.astype(np.intc) for x in (numbers.indices, numbers.indptr))
    return order, numbers


def units(pattern: Pattern, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sinkhorn's, in which rows and columns sum to one. That keeps dense rows from being pivots."""
    sizes, columns = pattern.matrix(abs(entries)), np.ones(pattern.size)
    transposed, positive = sizes.T, lambda x: np.where(x > 0, x, 1)
    for _ in range(_SWEEPS):
        rows = positive(sizes @ columns)
        sums = positive(transposed @ (1 / rows) * columns)
        columns /= sums
        if sums.min() * _BALANCED > 1 and sums.max() < _BALANCED:
            break
    return rows, columns


class LU:
    """Like `direct.LU`. Its solutions are NaN if the matrix is singular, or is to be `definite`
    and is not."""

    def __init__(self, pattern: Pattern, entries: np.ndarray, definite: bool = False) -> None:
        entries = (entries + entries[pattern.mirror]) / 2 if definite else entries
        scales: Any = np.ones((2, pattern.size)) if definite else units(pattern, entries)
        (self.rows, self.columns), self.matrix = scales, pattern.matrix(entries)
        scaled = entries / self.rows[pattern.rows] * self.columns[pattern.columns]
        self.order, self.factors = (_definite if definite else _general)(pattern, scaled)
        self.exist = self.factors is not None
        # A number and its index for each entry, and the pattern's own entries beside them.
        self.nbytes = (getattr(self.factors, "nnz", 0) + len(entries)) * (entries.itemsize + 4)

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        before, after = 1 / self.rows, self.columns
        before, after = (after, before) if transposed else (before, after)
        x = np.full(b.shape, np.nan, self.matrix.dtype)
        if self.exist:
            ordered = (b * before).take(self.order, 1).T
            x[:, self.order] = self.factors.solve(ordered, "NT"[transposed]).T
        return x * after

    def product(self, x: np.ndarray, transposed: bool = False) -> np.ndarray:
        return ((self.matrix.T if transposed else self.matrix) @ x.T).T


def _splu(matrix: csc_array, share: float, ordered: bool) -> Any:
    """`None` if a pivot is exactly zero."""
    options = {"SymmetricMode": ordered, "Equil": False}
    try:
        return splu(matrix, "NATURAL" if ordered else "COLAMD", share, options=options, **_BLOCKING)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _on_diagonal(pattern: Pattern, entries: np.ndarray, share: float) -> tuple[Any, Any]:
    """The order of the unknowns, and the factors in it."""
    order, numbers = _ordered(pattern)
    layout = entries[numbers.data - 1], numbers.indices, numbers.indptr
    matrix = csc_array(layout, numbers.shape, copy=True)
    matrix.eliminate_zeros()
    return order, _splu(matrix, share, True)


def _general(pattern: Pattern, entries: np.ndarray) -> tuple[Any, Any]:
    diagonal = abs(entries[pattern.diagonal])
    if (diagonal[pattern.columns] > _WEAK_SHARE * abs(entries)).all():
        return _on_diagonal(pattern, entries, _DIAGONAL_SHARE)
    matrix = pattern.matrix(entries).tocsc()
    matrix.eliminate_zeros()
    # SuperLU can crash the process on a matrix whose pattern alone makes it singular.
    if not np.isfinite(entries).all() or not (diagonal.all() or _matches(matrix)):
        return None, None
    return np.arange(pattern.size), _splu(matrix, _WEAK_SHARE, False)


def _matches(matrix: csc_array) -> bool:
    """Whether each column can have a row of its own. `structural_rank` may take minutes on this."""
    n, ends = matrix.shape[0], matrix.indptr
    # A flow from a source, through the columns and then the rows, to a sink.
    targets = np.r_[matrix.indices + n, np.full(n, 2 * n + 1), :n].astype(np.intc)
    starts = np.r_[ends, ends[-1] + np.r_[1 : n + 1, 2 * n, 2 * n]].astype(np.intc)
    network = csr_array((np.ones_like(targets), targets, starts), (2 * n + 2,) * 2)
    return csgraph.maximum_flow(network, 2 * n, 2 * n + 1).flow_value == n


def _definite(pattern: Pattern, entries: np.ndarray) -> tuple[Any, Any]:
    """A symmetric matrix is so if all its pivots are on the diagonal and positive."""
    if not (np.isfinite(entries).all() and (entries[pattern.diagonal] > 0).all()):
        return None, None
    order, lu = _on_diagonal(pattern, entries, 0.0)
    sound = lu is not None and (lu.perm_r == lu.perm_c).all() and (lu.U.diagonal() > 0).all()
    return order, lu if sound else None
