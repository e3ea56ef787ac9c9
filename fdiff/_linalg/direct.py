"""Dense factorisations as pytrees, so that a loop or a solve can return them.

Each `solve` takes its right-hand sides as rows, and gives NaN or infinity if there is no inverse.
`rows` and `columns` are the scales of the equations and unknowns that equilibrate the matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import together
from fdiff._linalg.factors import cholesky, divided, exchanged, times
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import nonzero

# The loop that turns pivots into a permutation is unrolled for up to this many rows.
_UNROLLED = 16
# Up to this many rows, a permutation is inverted by comparing all pairs, which XLA fuses.
_COMPARED = 32
# The certificate shows that each refinement gains a factor of 4, so this many gain all 24 bits of a
# float32.
_REFINEMENTS = 12
# Multiplying a solution by each of these gives a new sample of the rounding in its product.
_STRETCHES = 1, 1.13, 1.37, 1.61, 1.83


class LU(NamedTuple):
    """The LU factors of `matrix / rows`, packed in `both`, with the row permutation `order`."""

    both: Array
    order: Array
    rows: Array
    columns: Array

    @classmethod
    def of(cls, matrix: Array, columns: Array) -> "LU":
        return Pivoted.solving(matrix, matrix[:, :0], columns)[0].ordered(columns)

    def solve(self, b: Array, transposed: bool = False) -> Array:
        lower = partial(divided, self.both, lower=True, unit=True, transposed=transposed)
        upper = partial(divided, self.both, transposed=transposed)
        if not transposed:
            return upper(lower(_permuted(b / self.rows, self.order).T)).T
        index = np.arange(len(self.order), dtype=np.int32)
        if len(index) > _COMPARED:
            undone = self.order.at[self.order].set(index, mode="promise_in_bounds")
        else:
            undone = jnp.where(self.order == index[:, None], index, 0).max(1)
        return _permuted(lower(upper(b.T)).T, undone) / self.rows


class Pivoted(NamedTuple):
    """Like `LU`, but with the pivots in place of the permutation, which takes a loop to find."""

    both: Array
    pivots: Array
    rows: Array

    @classmethod
    def solving(cls, matrix: Array, b: Array, columns: Array) -> tuple["Pivoted", Array]:
        """The factors, and the solution for `b`, which is eliminated as one more column."""
        rows = jnp.max(jnp.abs(matrix * columns), 1, initial=jnp.finfo(matrix.dtype).tiny)
        whole, pivots = exchanged(jnp.column_stack([matrix, b]) / rows[:, None])
        n = len(matrix)
        return cls(whole, pivots, rows), divided(whole[:, :n], whole[:, -1:])[:, 0]

    def ordered(self, columns: Array) -> LU:
        return LU(self.both[:, : len(self.rows)], _order(self.pivots), self.rows, columns)


def _order(pivots: Array) -> Array:
    """The permutation that `pivots` describes. JAX's own loop takes seven kernels on a CPU."""
    if (n := len(pivots)) > _UNROLLED:
        return lax.linalg.lu_pivots_to_permutation(pivots, n)

    def undone(order: Array, swap: tuple) -> tuple[Array, None]:
        one, other = (lax.broadcast(row, (n,)) for row in swap)
        return lax.select(order == one, other, lax.select(order == other, one, order)), None

    rows = jnp.arange(n, dtype=np.int32)
    return lax.scan(undone, rows + pivots * 0, (rows, pivots), reverse=True, unroll=True)[0]


def _permuted(b: Array, order: Array) -> Array:
    return b.at[:, order].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Cholesky(NamedTuple):
    """The Cholesky factor of a symmetric matrix; NaN unless that is positive definite."""

    lower: Array

    @classmethod
    def of(cls, matrix: Array) -> "Cholesky":
        return cls(cholesky(matrix))

    def solve(self, b: Array, transposed: bool = False) -> Array:
        half = divided(self.lower, b.T, lower=True)
        return divided(self.lower, half, lower=True, transposed=True).T

    @property
    def rows(self) -> Array:
        return jnp.abs(self.lower).max(1)

    @property
    def columns(self) -> Array:
        return 1 / self.rows


class Outer(NamedTuple):
    """An inverse, or a pseudo-inverse, that is `left @ right.T`."""

    left: Array
    right: Array
    rows: Array
    columns: Array

    def solve(self, b: Array, transposed: bool = False) -> Array:
        first, second = (self.left, self.right) if transposed else (self.right, self.left)
        return times(times(b, first), second.T)


class Augmented(NamedTuple):
    """The inverse of the augmented least-squares system `[[bend, Jᵀ], [J, -I]]`.

    `hessian` inverts `JᵀJ + bend`, where `bend` is the second-order term. Iterative refinement on
    this system, unlike that on the Hessian, does not square the condition number of `J`.
    """

    jacobian: Array
    hessian: Outer

    def solve(self, b: Array, transposed: bool = False) -> Array:
        pull, change = jnp.split(b, [self.jacobian.shape[1]], axis=1)
        x = self.hessian.solve(pull + times(change, self.jacobian))
        return jnp.concatenate([x, times(x, self.jacobian.T) - change], axis=1)

    @property
    def rows(self) -> Array:
        residuals = jnp.abs(self.jacobian * self.columns).max()
        return jnp.concatenate([self.hessian.rows, jnp.full(len(self.jacobian), residuals)])

    @property
    def columns(self) -> Array:
        """The scales of the unknowns only, without those of the residuals."""
        return self.hessian.columns


Factors = LU | Cholesky | Outer | Augmented


class Refined(NamedTuple):
    x: Array
    # The last correction relative to the solution, which estimates the relative error.
    change: Array
    # The maximum norm of a right-hand side, after the factors' row scaling.
    measure: Callable[[Array], Array]


def refined(
    factors: Factors, matvec: Callable, b: Array, transposed: bool, enough: float
) -> Refined:
    """Solve with `matvec` by refinement, from factors that approximate it or its transpose."""
    rows, columns = factors.rows, factors.columns
    rows, columns = (1 / columns, 1 / rows) if transposed else (rows, columns)
    length, measure = lambda x: largest(x[: len(columns)] / columns), lambda r: largest(r / rows)
    solve, limits = lambda r: factors.solve(r[None], transposed)[0], jnp.finfo(b.dtype)

    def advance(state: tuple) -> tuple:
        x, before, going, rounds = state
        step = jnp.where(going, solve(b - matvec(x)), 0)
        # Near underflow the residual has no digits, so such a correction is no error.
        counted = jnp.where(abs(step) < limits.tiny / limits.eps**0.5, 0, step)
        change = jnp.where(going, length(counted) / nonzero(length(x)), before)
        return x + step, change, going & (change > enough) & (change < before / 2), rounds + 1

    first = solve(b), jnp.full_like(b, jnp.inf, shape=()), jnp.ones((), bool), 0
    x, change, *_ = together(lambda s: s[2] & (s[3] < _REFINEMENTS), advance, first)
    return Refined(x, change, measure)


def leftover(
    factors: Factors, matvec: Callable, b: Array, x: Array, transposed: bool
) -> tuple[Array, Array]:
    """The part of the residual that a singular matrix's factors cannot remove, and its noise.

    That noise may be far below the whole residual's: the error of `Aᵀ(Ax)` lies mostly where
    `Aᵀ` is large.
    """
    stretches = np.array(_STRETCHES, b.dtype)[:, None]
    rows = b - lax.map(matvec, x * stretches) / stretches
    rows -= lax.map(matvec, factors.solve(rows, transposed))
    return rows.mean(0), rows.max(0) - rows.min(0)
