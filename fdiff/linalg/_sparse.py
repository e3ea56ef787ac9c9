"""A sparse matrix, factored on the host in double precision, once for all that is asked of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
        """As `Dense.solved`."""
        errors = jax.ShapeDtypeStruct((len(b), 1), np.finfo(b.dtype).dtype)
        return self._called(partial(_solved, transposed, aim), [b, errors, errors], b)

    def logdet(self, aim: float) -> list[Array]:
        return self._called(_logdet, [jax.ShapeDtypeStruct((), self.values.dtype)] * 2)

    def inverse(self) -> Array:
        """The inverse's entries in the mirrored places. Further axes of the values count powers."""
        return self._called(_inverse, [self.values])[0]

    def _called(self, f: Callable, results: list[Any], *more: Array) -> list[Array]:
        size = self.size  # The host's function must not hold on to traced values.
        lane = lambda values, indices, *more: f(Sparse(values, indices, size), *more)
        return host.by_lane(lane, results, (self.values, self.indices), *more)


class Examined:
    """The factors of a matrix, and the relative error, its `doubt`, that rounding leaves in them.

    If the matrix must be symmetric, `lopsided` lists the rows in which it is not.
    """

    def __init__(self, a: Sparse, pattern: host.Pattern, definite: bool) -> None:
        self.pattern, self.doubt, self.lopsided = pattern, np.inf, pattern.rows[:0]
        self.entries = entries = pattern.sums @ a.values
        self.factors: Any = (Cholesky if definite else LU)(pattern, entries)
        self.nbytes = self.factors.nbytes + entries.nbytes
        if definite:
            skew = (entries - entries[pattern.mirror]).astype(a.values.dtype)
            ends = (entries[pattern.diagonal][k] for k in (pattern.rows, pattern.columns))
            self.lopsided = pattern.rows[lopsided(skew, *ends)]
        if self.factors.exist and not len(self.lopsided):
            left, right = accuracy.weakest(self.factors, pattern.probe)
            self.doubt = accuracy.doubt(left, right, a.values[pattern.inside], pattern.given)
            if definite:  # No refinement follows, so a residual must show errors that add up.
                residual = pattern.times(entries, right) - pattern.probe * self.factors.rows
                self.doubt += abs(left @ residual)


def examined(a: Sparse, definite: bool) -> Examined:
    pattern = host.pattern_of(a.size, a.indices)
    return host.kept(lambda: Examined(a, pattern, definite), (pattern, definite), a.values)


def _solved(transposed: bool, aim: float, a: Sparse, b: np.ndarray) -> tuple:
    found = examined(a, False)
    rows, times = b.reshape(-1, a.size).astype(found.entries.dtype), found.pattern.times
    x, errors = accuracy.refined(found.factors, times, found.entries, rows, transposed, aim)
    rounding = found.doubt * np.finfo(b.dtype).eps / np.finfo(x.dtype).eps
    return x.reshape(b.shape), np.maximum(errors, found.doubt).reshape(*b.shape[:-1], 1), rounding


def _logdet(a: Sparse) -> tuple:
    found = examined(a, True)
    return found.factors.logdet, found.doubt


def _inverse(a: Sparse) -> tuple:
    series = a.values.reshape(len(a.values), -1)
    known = examined(a._replace(series[:, 0]), True)
    if not known.doubt < np.inf:
        return (np.nan,)
    sums, mirror = known.pattern.sums, known.pattern.mirror
    found = known.factors.inverse((sums @ series).reshape(-1, *a.values.shape[1:]))
    return ((sums.T @ found[mirror].reshape(len(mirror), -1)).reshape(a.values.shape),)
