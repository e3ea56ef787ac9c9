"""The LU factors of a sparse matrix in double precision: by LAPACK in a band, else by SuperLU."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.linalg import get_lapack_funcs
from scipy.sparse import csc_array, csgraph, csr_array
from scipy.sparse.linalg import spilu, splu

from fdiff._linalg.host import PATTERNS, Owned, Pattern, band_of

# Band LU is the faster up to a half bandwidth of this many times the entries of an average row.
_BAND = 8
# Thresholds for pivoting. The diagonal is preferred, which keeps the factors sparse, unless it is
# below this fraction of its column's largest entry. The second applies to a matrix whose diagonal
# starts out below it; the columns are then ordered so as to allow any pivots.
_DIAGONAL_SHARE, _WEAK_SHARE = 0.01, 0.1
# As in AMD, a row is dense if it has more than this many times √n entries.
_DENSE_ROW = 10
# Equilibration ends once the columns' sums are within this factor of one, or after these sweeps.
_BALANCED, _SWEEPS = 3, 30
# SuperLU's default panel and supernode sizes suit far denser factors than those of a mesh.
_BLOCKING = {"panel_size": 4, "relax": 2}

# The order of the unknowns, a solver for columns in that order, and the bytes that it holds.
_Factors = tuple[np.ndarray, Callable[[np.ndarray, bool], np.ndarray], int]


@lru_cache(PATTERNS)
def _ordered(pattern: Pattern) -> tuple[np.ndarray, csc_array]:
    """The minimum degree ordering, and the reordered pattern with its entries numbered from one."""
    # Dense rows go last without a search, which would take quadratic time on them.
    lengths = np.diff(pattern.starts)
    dense = lengths > _DENSE_ROW * pattern.size**0.5
    order = np.flatnonzero(~dense)
    if len(order):
        # SciPy returns the ordering only with a factorisation, so ask for the cheapest one.
        dominant = np.where(pattern.rows == pattern.columns, 4.0 * lengths.max(), 1)
        rest = pattern.matrix(dominant)[order][:, order].tocsc()
        search: Any = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        order = order[np.argsort(spilu(rest, 1.0, diag_pivot_thresh=0.0, **search).perm_c)]
    order = np.append(order, np.flatnonzero(dense))
    numbers = pattern.matrix(np.arange(1, len(pattern.rows) + 1))[order][:, order].tocsc()
    numbers.indices, numbers.indptr = (x.astype(np.intc) for x in (numbers.indices, numbers.indptr))
    return order, numbers


def units(pattern: Pattern, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sinkhorn scaling: rows and columns sum to about one, so no dense row becomes a pivot."""
    sizes, columns = pattern.matrix(abs(entries)), np.ones(pattern.size)
    transposed, positive = pattern.matrix(sizes.data, True), lambda x: np.where(x > 0, x, 1)
    for _ in range(_SWEEPS):
        rows = positive(sizes @ columns)
        sums = positive(transposed @ (1 / rows) * columns)
        columns /= sums
        if sums.min() * _BALANCED > 1 and sums.max() < _BALANCED:
            break
    return rows, columns


class LU:
    """It has the interface of `direct.LU`. Its solutions are NaN if the matrix is singular."""

    def __init__(self, pattern: Pattern, entries: np.ndarray) -> None:
        (self.rows, self.columns), self.dtype = units(pattern, entries), entries.dtype
        scaled = entries / self.rows[pattern.rows] * self.columns[pattern.columns]
        factor = _in_band if _band(pattern) else _by_superlu
        found: Any = factor(pattern, scaled) or (None, None, 0)
        self.order, self._solve, self.nbytes = found
        self.exist = self._solve is not None

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        x = np.full(b.shape, np.nan, self.dtype)
        if self._solve:
            ordered = (b * self.columns if transposed else b / self.rows).take(self.order, 1)
            x.T[self.order] = self._solve(ordered.T, transposed)
        return x / self.rows if transposed else x * self.columns


@lru_cache(PATTERNS)
def _band(pattern: Pattern) -> tuple[np.ndarray, int, np.ndarray] | None:
    """If the band is narrow: the order, the half width, and where LAPACK stores each entry."""
    widest = _BAND * len(pattern.rows) / pattern.size
    if np.diff(pattern.starts).max() > 2 * widest:  # A dense row would make the search slow.
        return None
    place, width = band_of(pattern.matrix(np.ones(len(pattern.rows))))
    rows, columns = place[pattern.rows], place[pattern.columns]
    places = columns * 3 * width + 2 * width + rows
    return (np.argsort(place), width, places) if width <= widest else None


def _in_band(pattern: Pattern, entries: np.ndarray) -> _Factors | None:
    order, width, places = _band(pattern)  # type: ignore[misc]
    band = np.zeros((pattern.size, 3 * width + 1), entries.dtype)
    band.ravel()[places] = entries
    gbtrf, gbtrs = get_lapack_funcs(("gbtrf", "gbtrs"), dtype=band.dtype)
    both, pivots, singular = gbtrf(band.T, width, width, overwrite_ab=True)
    solve = lambda b, transposed: gbtrs(both, width, width, b, pivots, transposed)[0]
    return None if singular else (order, solve, both.nbytes)


def _by_superlu(pattern: Pattern, entries: np.ndarray) -> _Factors | None:
    diagonal = abs(entries[pattern.diagonal])
    if strong := bool((diagonal[pattern.columns] > _WEAK_SHARE * abs(entries)).all()):
        order, numbers = _ordered(pattern)
        layout = entries[numbers.data - 1], numbers.indices, numbers.indptr
        matrix = csc_array(layout, numbers.shape, copy=True)
    else:
        order, matrix = np.arange(pattern.size), pattern.matrix(entries).tocsc()
    matrix.eliminate_zeros()
    # SuperLU can crash the process on a matrix whose pattern alone makes it singular.
    if not np.isfinite(entries).all() or not (diagonal.all() or _matches(matrix)):
        return None
    pivoting = ("NATURAL", _DIAGONAL_SHARE) if strong else ("COLAMD", _WEAK_SHARE)
    options = {"SymmetricMode": strong, "Equil": False}
    try:
        lu = Owned(lambda: splu(matrix, *pivoting, options=options, **_BLOCKING))
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None
    solve = lambda b, transposed: lu.box[0].solve(b, "NT"[transposed])
    return order, solve, lu.box[0].nnz * (entries.itemsize + matrix.indices.itemsize)


def _matches(matrix: csc_array) -> bool:
    """Whether the matrix has full structural rank. SciPy's `structural_rank` can take minutes."""
    n, ends = matrix.shape[0], matrix.indptr
    # Find a perfect matching as a flow from a source, through columns and rows, to a sink.
    targets = np.r_[matrix.indices + n, np.full(n, 2 * n + 1), :n].astype(np.intc)
    starts = np.r_[ends, ends[-1] + np.r_[1 : n + 1, 2 * n, 2 * n]].astype(np.intc)
    network = csr_array((np.ones_like(targets), targets, starts), (2 * n + 2,) * 2)
    return csgraph.maximum_flow(network, 2 * n, 2 * n + 1).flow_value == n
