"""A linear solve that measures its own error, by iterative refinement."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._linalg.operator import Conditioning, Goal, Inverse, Scaling
from fdiff._linalg.vector import Vector, nonzero

# Corrections that have stopped shrinking sample the rounding error. One may be small by chance.
_SAMPLES = 3
# A cap for corrections that keep shrinking, but too slowly to reach the tolerance.
_MOST_ROUNDS = 12
# The relative residual to which a correction is solved: only its leading digits matter.
_CORRECTION = 1e-2
# A correction that leaves more than this fraction of the residual has hit the null space or noise.
_SLOW = 0.7
# Equations below this fraction of the largest would keep too few digits in an iterative solve.
_GAP = 1e-3


class _State(NamedTuple):
    x: Vector
    r: Vector
    error: Array
    # The last relative correction, the largest since they stopped halving, and the sample count.
    change: Array
    seen: Array
    samples: Array
    rounds: Array


def _excess(b: Vector) -> Vector:
    """The factor by which each equation exceeds the rest, if their sizes have a gap; else ones.

    An unknown at zero has a tiny natural scale, so its equation would otherwise get all the weight.
    """
    sizes = abs(b)
    gap = sizes.largest() * _GAP
    rest = sizes.map(lambda s: jnp.where(s < gap / _GAP**0.5, s, 0)).largest()
    return choose((rest > 0) & (rest < gap), (sizes / rest).at_least(1), b.full(1))


def refined(
    matvec: Callable, inverse: Inverse, known: Conditioning, b: Vector, aim: float, enough: float
) -> tuple[Vector, Array]:
    """The solution and its relative error. `inverse` roughly inverts the equilibrated operator.

    The first solve aims at the relative residual `aim`. Refinement ends at the error `enough`.
    """
    rows, columns = known.balanced
    weights, eps = (rows / known.natural.rows).positive_or(0), jnp.finfo(b.dtype).eps
    # A right-hand side near underflow would have no residual to measure.
    faint = float(jnp.finfo(b.dtype).tiny) ** 0.5
    lift = jnp.where((b / rows).largest() < faint, 1 / faint, 1).astype(b.dtype)
    excess = _excess((b := b * lift) / rows * weights)

    def advance(s: _State) -> _State:
        first = s.rounds == 0
        share = jnp.where(first, aim, jnp.minimum(_CORRECTION, 1 / known.number) + aim)
        step, left, sound, _ = inverse(s.r, Goal(share, weights / excess))
        x = s.x + step
        # A different multiple of the solution in each round gives a new sample of the rounding.
        stretch = (1 + s.rounds / 7).astype(b.dtype)
        r = (b - matvec(x * columns * stretch) / stretch) / rows
        size = nonzero(x.largest())
        change = step.largest() / size
        shrinks = change < s.change / 2
        seen = jnp.where(shrinks, change, jnp.maximum(change, jnp.where(s.samples, s.seen, 0)))
        bound = known.number * (r.norm() / size + eps)
        # The error in a component far smaller than the rest shows only in its own equation.
        natural = ((b / rows * weights).largest(), (x * columns / known.natural.columns).largest())
        dwarfed = (r * weights).largest() / nonzero(jnp.maximum(*natural))
        samples = s.samples + (~shrinks | (change <= enough))
        measured = jnp.where((samples >= _SAMPLES) | ~shrinks | (left > 0), seen, jnp.inf)
        measured = jnp.where(first | (left > 0.5), jnp.inf, measured)
        error = jnp.where(sound, jnp.fmin(bound, measured), jnp.nan)
        rest = (r * weights / excess).largest() / (b / rows * weights / excess).largest()
        done = (jnp.maximum(error, dwarfed) <= enough) & (shrinks | (bound <= enough))
        done = done & ((excess.largest() == 1) | (rest <= enough)) | (samples >= _SAMPLES)
        done |= ~sound | (left > 0.5)
        # If the solve met its target, any residual that reappears is only rounding in the product.
        error = jnp.maximum(error, jnp.where(left > share, dwarfed, 0))
        rounds = jnp.where(done, _MOST_ROUNDS, s.rounds + 1)
        return _State(x, r, error, change, seen, samples, rounds)

    endless = jnp.full((), jnp.inf, b.dtype)
    start = _State(b.full(0), b / rows, endless, endless, endless, jnp.int32(0), jnp.int32(0))
    end = iterate(lambda s: s.rounds < _MOST_ROUNDS, advance, start)
    nothing = b.largest() == 0
    return choose(nothing, b, end.x * columns / lift), jnp.where(nothing, 0, end.error)


def of_singular(
    matvec: Callable, inverse: Inverse, units: Scaling, b: Vector, aim: float
) -> tuple[Vector, Vector]:
    """A solution of a singular system, and its residual. `inverse` includes a small shift.

    Refinement undoes the shift outside the null space, until the relative residual is `aim`.
    """
    rows, columns = units
    enough = (b / rows).norm() * aim

    def advance(state: tuple) -> tuple:
        x, r, before, _, rounds = state
        step = inverse(r / rows, Goal(enough / before / 2, b * 0)).x * columns
        residual = b - matvec(x + step)
        after = (residual / rows).norm()
        x, r = choose(after < before, (x + step, residual), (x, r))
        return x, r, after, (after > enough) & (after < before * _SLOW), rounds + 1

    first = b.full(0), b, (b / rows).norm(), enough > 0, 0
    return iterate(lambda state: state[3] & (state[4] < _MOST_ROUNDS), advance, first)[:2]
