"""The multifrontal Cholesky factorisation, and the entries of the inverse on a matrix's pattern.

In a front `[[D, B], [C, E]]`, the pivots' block has the inverse `G`, and with `W = G B` and
`V = C G` the parent receives `E - C W`. Going back down the tree, the inverse `Z` on the boundary
gives that on the whole front, `[[G + W Z V, -W Z], [-Z V, Z]]` (Takahashi's recurrence).

The same identities hold among power series, which gives the inverse's derivatives of every order.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from fdiff._linalg.host import Pattern
from fdiff._linalg.tree import Batch, batches_of

# From this many pivots on, a call of LAPACK for each front is quicker than NumPy's batched inverse.
_WIDE = 12

Power = tuple[int, ...]


class _Term(NamedTuple):
    """The coefficients of one power in a batch's blocks. The constant term needs no `d` or `c`."""

    g: np.ndarray
    w: np.ndarray
    v: np.ndarray
    d: Any = None
    c: Any = None


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * b if a.shape[-1] == 1 else a @ b


def _upwards(batches: list[Batch], entries: np.ndarray) -> Iterator[tuple]:
    """Yield each batch with its fronts' four blocks, then add the updated `E` to the parents."""
    workspace = np.zeros(max(batches[-1].span.stop, 1))
    for batch in batches:
        stack, p = workspace[batch.span], batch.pivots.shape[1]
        stack = stack if stack.size else np.zeros(np.prod(batch.shape))
        stack[batch.places] += entries[batch.entries]
        x = stack.reshape(batch.shape)
        yield batch, x[:, :p, :p], x[:, :p, p:], x[:, p:, :p], x[:, p:, p:]
        np.add.at(workspace, batch.in_parents.ravel(), x[:, p:, p:].ravel())


def _inverse_factors(blocks: np.ndarray) -> np.ndarray:
    """The inverse Cholesky factor of each block; NaN from the first non-positive pivot on."""
    if blocks.shape[1] == 1:
        return np.where(blocks > 0, blocks, np.nan) ** -0.5
    if blocks.shape[1] < _WIDE:
        try:
            return np.linalg.inv(np.linalg.cholesky(blocks))
        except np.linalg.LinAlgError:
            pass  # LAPACK tells which pivot it was.
    inverses = np.empty_like(blocks)
    for block, inverse in zip(blocks, inverses):
        lower, failed = dpotrf(block, lower=True)
        inverse[:] = dtrtri(lower, lower=True)[0]
        inverse[failed - 1 if failed else len(block) :] = np.nan
    return inverses


class Cholesky:
    """The factors of a matrix's symmetric part. If that is not positive definite, `indefinite` is
    the row whose pivot failed."""

    def __init__(self, pattern: Pattern, entries: np.ndarray) -> None:
        self.batches, self.terms = batches_of(pattern), list[_Term]()
        self.rows = np.sqrt(entries[pattern.diagonal])
        self.columns, self.logdet, self.nbytes, self.indefinite = 1 / self.rows, 0.0, 0, None
        for batch, d, b, _, e in _upwards(self.batches, (entries + entries[pattern.mirror]) / 2):
            np.einsum("kii->ki", d)[:] += batch.pivots == pattern.size
            inverse = _inverse_factors(d)
            logs = np.log(inverse.diagonal(0, 1, 2))
            self.logdet -= 2 * logs.sum()
            if np.isnan(self.logdet):
                self.indefinite = int(batch.pivots[np.isnan(logs)][0])
                return
            half = _times(inverse, b)
            e -= _times(half.mT, half)
            w = _times(inverse.mT, half)
            self.terms.append(_Term(_times(inverse.mT, inverse), w, w.mT))
            self.nbytes += inverse.nbytes + w.nbytes

    @property
    def exist(self) -> bool:
        return self.indefinite is None

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        if not self.exist:
            return np.full(b.shape, np.nan)
        solutions = np.zeros((len(b), b.shape[1] + 1))
        solutions[:, :-1] = b
        for x in solutions:
            for batch, term in zip(self.batches, self.terms):
                passed = _times(term.v, x[batch.pivots][..., None])
                np.subtract.at(x, batch.boundary.ravel(), passed.ravel())
            for batch, term in zip(self.batches[::-1], self.terms[::-1]):
                own = _times(term.g, x[batch.pivots][..., None])
                x[batch.pivots] = (own - term.w @ x[batch.boundary][..., None])[..., 0]
        return solutions[:, :-1]

    def inverse(self, series: np.ndarray) -> np.ndarray:
        """The power series of the inverse's entries, given that of the matrix's entries.

        The first axis runs over the entries, and each other axis over the powers of one variable.
        """
        powers = list(np.ndindex(series.shape[1:]))
        terms = {powers[0]: self.terms}
        for power in powers[1:]:
            terms[power] = list(self._higher(terms, power, series[:, *power]))
        found = np.empty(series.shape)
        workspaces = {power: np.zeros(max(self.batches[-1].span.stop, 1)) for power in powers}
        for k, batch in reversed(list(enumerate(self.batches))):
            places, p, z, zv = batch.in_parents, batch.pivots.shape[1], {}, {}
            for power, workspace in workspaces.items():
                stack, pairs = workspace[batch.span], _pairs(power)
                x = stack.reshape(batch.shape) if stack.size else np.empty(batch.shape)
                x[:, p:, p:] = z[power] = workspace.take(places)
                zv[power] = _sum((z[i], terms[j][k].v) for i, j in pairs)
                wz = _sum((terms[i][k].w, z[j]) for i, j in pairs) if any(power) else zv[power].mT
                x[:, :p, :p] = terms[power][k].g + _sum((terms[i][k].w, zv[j]) for i, j in pairs)
                x[:, :p, p:], x[:, p:, :p] = -wz, -zv[power]
                found[batch.entries, *power] = x.take(batch.places)
        return found

    def _higher(self, terms: dict, power: Power, entries: np.ndarray) -> Iterator[_Term]:
        """The terms of `power`, from the lower ones, by `D G = I`, `D W = B` and `V D = C`."""
        for k, (_, d, b, c, e) in enumerate(_upwards(self.batches, entries)):
            first, own = self.terms[k], _Term(d, d, d, d.copy(), c.copy())
            pairs = [(terms[i][k] if any(j) else own, terms[j][k]) for i, j in _pairs(power)[1:]]
            rest = b - _sum((x.d, y.w) for x, y in pairs)
            e -= _sum([(first.v, rest), *((x.c, y.w) for x, y in pairs)])
            g = -_times(first.g, _sum((x.d, y.g) for x, y in pairs))
            v = _times(c - _sum((y.v, x.d) for x, y in pairs), first.g)
            yield own._replace(g=g, w=_times(first.g, rest), v=v)


def _pairs(power: Power) -> list[tuple[Power, Power]]:
    """All pairs of exponents that add up to `power`. The first pair is `(0, power)`."""
    lefts = np.ndindex(tuple(n + 1 for n in power))
    return [(left, tuple(n - i for n, i in zip(power, left))) for left in lefts]


def _sum(pairs: Any) -> np.ndarray:
    """The sum of the matrix products of the pairs."""
    first, *rest = (_times(a, b) for a, b in pairs)
    return sum(rest, first)
