"""A sparse matrix, factored on the host in double precision, once for all that is asked of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._device.callbacks import callback
from fdiff._linalg import accuracy, host
from fdiff._linalg.fronts import Cholesky
from fdiff._linalg.superlu import LU


def lopsided(skew: Any, one: Any, other: Any) -> Any:
    """Where an entry differs from its mirror image, given their two diagonal entries.

    A determinant changes by the square of that, so half of the digits may differ.
    """
    return abs(skew) > float(np.finfo(skew.dtype).eps) ** 0.5 * abs(one) ** 0.5 * abs(other) ** 0.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """As in a `BCOO` without batches."""

    values: Any
    indices: Any
    size: int = field(metadata={"static": True})

    def _replace(self, values: Any) -> "Sparse":
        return Sparse(values, self.indices, self.size)

    def times(self, x: Array, transposed: bool) -> Array:
        rows, columns = self.indices.T[:: -1 if transposed else 1]
        terms = self.values[None] * x.at[:, columns].get(mode="fill", fill_value=0)
        return jnp.zeros_like(terms, shape=x.shape).at[:, rows].add(terms, mode="drop")

    def solved(self, b: Array, transposed: bool, aim: float, judged: bool) -> list[Array]:
        errors = jax.ShapeDtypeStruct((len(b), 1), np.finfo(b.dtype).dtype)
        return self._called(partial(_solved, transposed, aim), [b, errors], b)

    def logdet(self, aim: float) -> list[Array]:
        return self._called(_logdet, [jax.ShapeDtypeStruct((), self.values.dtype)] * 2)

    def inverse(self) -> Array:
        """The inverse's entries in the mirrored places. Further axes of the values count powers."""
        return self._called(_inverse, [self.values])[0]

    def as_sparse(self) -> "Sparse":
        return self

    def _called(self, f: Callable, results: list[Any], *more: Array) -> list[Array]:
        size, results = self.size, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        lane = lambda values, indices, *more: f(Sparse(values, indices, size), *more)
        job = lambda *xs: host.by_lane(lane, results, xs[1].ndim - 2, xs[:2], *xs[2:])
        on_host = lambda *xs: host.side_by_side(job(*xs))[0]
        return callback(on_host, results, self.values, self.indices, *more)


class Examined(NamedTuple):
    factors: Any
    doubt: float
    # A row in which a matrix that is to be symmetric is not.
    lopsided: int | None

    @property
    def nbytes(self) -> int:
        return self.factors.nbytes


def examined(a: Sparse, definite: bool) -> Examined:
    pattern = host.pattern_of(a.size, a.indices)

    def make() -> Examined:
        entries, row = pattern.sums @ a.values, None
        factors = (Cholesky if definite else LU)(pattern, entries)
        if definite:
            skew = (entries - entries[pattern.mirror]).astype(a.values.dtype)
            diagonal = entries[pattern.diagonal]
            rows = pattern.rows[lopsided(skew, diagonal[pattern.rows], diagonal[pattern.columns])]
            row = int(rows[0]) if len(rows) else None
        if row is not None or not factors.exist:
            return Examined(factors, np.inf, row)
        left, right = accuracy.weakest(factors, pattern.probe)
        doubt = accuracy.doubt(left, right, a.values[pattern.inside], pattern.given)
        if definite:  # No refinement follows, to show errors that repeat over a regular mesh.
            doubt += abs(left @ (pattern.matrix(entries) @ right - pattern.probe * factors.rows))
        return Examined(factors, doubt, None)

    return host.kept(make, (pattern, "examined", definite), a.values)


def _solved(transposed: bool, aim: float, a: Sparse, b: np.ndarray) -> tuple:
    factors, doubt, _ = examined(a, False)
    rows = b.reshape(-1, a.size).astype(factors.matrix.dtype)
    product = partial(factors.product, transposed=transposed)
    x, change = accuracy.refined(factors, product, rows, transposed, aim)
    return x.reshape(b.shape), np.maximum(change, doubt).reshape(*b.shape[:-1], 1)


def _logdet(a: Sparse) -> tuple:
    factors, doubt, _ = examined(a, True)
    return factors.logdet, doubt


def _inverse(a: Sparse) -> tuple:
    series = a.values.reshape(len(a.values), -1)
    factors, doubt, _ = examined(a._replace(series[:, 0]), True)
    if not doubt < np.inf:
        return (np.nan,)
    sums, mirror = factors.pattern.sums, factors.pattern.mirror
    found = factors.inverse((sums @ series).reshape(-1, *a.values.shape[1:]))
    return ((sums.T @ found[mirror].reshape(len(mirror), -1)).reshape(a.values.shape),)
