"""Equilibration: scales, or *units*, that give every row and column a size near one.

A condition number or the norm of a residual is meaningful only after such scaling.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._linalg.operator import Operator, Scaling
from fdiff._linalg.vector import Vector

# Sizes within this factor of the typical one are left alone. Estimated sizes scatter about as
# much, and following that scatter would worsen an operator that is already well scaled.
_BAND = 4.0
# A symmetric sweep halves an imbalance's exponent, so this many cover the floating-point range.
_SWEEPS = 10


def _beyond_band(log: Array) -> Array:
    return log - jnp.clip(log, -jnp.log(_BAND), jnp.log(_BAND))


def correction(sizes: Vector, exact: bool = False) -> tuple[Vector, Array]:
    """The divisors that bring `sizes` near one, and whether the sizes were already similar."""
    known = sizes.map(lambda s: (s > 0) & (s < jnp.inf))
    logs = sizes.positive_or(1).map(jnp.log)
    typical = logs.sum() / jnp.maximum(known.sum(), 1).astype(sizes.dtype)
    outlying = known.where((logs - typical).map(_beyond_band), 0)
    factors = sizes.positive_or(1) if exact else (outlying + typical).map(jnp.exp)
    return factors, outlying.largest() <= jnp.log(2)


def natural(operator: Operator, x: Vector, symmetric: bool, least: Any = 0) -> Scaling:
    """The scaling that the positive point `x` implies, which follows any change of units.

    A row's scale is its largest term, and at least `least`. An unknown's scale is the smallest size
    at which it would be the largest term of some row.
    """
    rows = operator.row_sizes(x).at_least(least)
    if (transposed := operator if symmetric else operator.transposed(x)) is None:
        return Scaling(rows, x)
    columns = transposed.row_sizes((rows**-1).positive_or(0)) ** -1
    return Scaling(rows, columns.positive_or(x).at_least(x))


def symmetric(operator: Operator, known: Scaling) -> Scaling:
    """Ruiz's symmetric equilibration, starting from `known`, which an empty row keeps."""
    if operator.explicit:
        # Jacobi's scaling is the limit for a definite matrix. For any other, one sweep from there
        # leaves no entry above one.
        columns = abs(operator.diagonal(known.columns)).map(lax.rsqrt).positive_or(known.columns)
        sizes = (operator.row_sizes(columns) * columns).at_least(1).positive_or(1)
        return Scaling.symmetric(columns * sizes.map(lax.rsqrt))

    def sweep(state: tuple) -> tuple:
        columns, _, sweeps = state
        factors, alike = correction(operator.row_sizes(columns) * columns)
        return columns * factors.map(lax.rsqrt), alike, sweeps + 1

    going = lambda state: ~state[1] & (state[2] < _SWEEPS)
    return Scaling.symmetric(iterate(going, sweep, (known.columns, False, 0))[0])


def general(operator: Operator, known: Scaling, x: Vector) -> Scaling:
    """Equilibrate rows and then columns, from the best of three starting guesses.

    One pass cannot tell a large column from the rows that it crosses, and many passes converge
    slowly. So if the `known` scaling fails, or trials are cheap, it also tries scaling columns
    first, and starting from the positive point `x`. The largest scaled determinant wins. That
    barely constrains a banded matrix's scaling, so a tie, within the estimates' noise, goes to `x`.
    """
    transposed, exact = operator.transposed(x), operator.explicit

    def attempt(state: tuple) -> tuple:
        best, _, guess = state
        columns = choose(guess == 2, x, known.columns)
        by_rows, rows_alike = correction(operator.row_sizes(columns) / known.rows, exact)
        rows = choose(guess == 1, known.rows, known.rows * by_rows)
        alike: Any = guess > 0
        if transposed is not None:
            by_columns, alike = correction(transposed.row_sizes(rows**-1) * columns, exact)
            columns /= by_columns
        gain = (columns / best.columns).map(lax.log) - (rows / best.rows).map(lax.log)
        margin = jnp.where(guess == 2, -1 if exact else -(x.size**0.5), 1) * jnp.log(2)
        better = (guess == 0) | ((gain if exact else gain.map(_beyond_band)).sum() > margin)
        done = (guess == 0) & rows_alike & alike & (not exact)
        return choose(better, Scaling(rows, columns), best), done, guess + 1

    best = iterate(lambda state: ~state[1] & (state[2] < 3), attempt, (known, False, 0))[0]
    # A factor common to rows and columns is arbitrary. Remove it, or it drifts between calls.
    common = jnp.exp(best.columns.map(lax.log).sum() / x.size)
    return Scaling(best.rows / common, best.columns / common)
