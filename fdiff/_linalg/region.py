"""Steps within a trust region, all in the units of a scaling."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg.operator import Goal, Operator, Scaling
from fdiff._linalg.vector import Vector, nonzero

# How near the radius a step's length must come. The model is no more accurate than that.
_SLACK = 0.1
# Bisection of the shift's exponent and then of its digits takes fewer rounds than this.
_ROUNDS = 30
# The most conjugate directions in one step. The next step goes on where it ends.
_DIRECTIONS = 30
# A step along the gradient that is below this share of the radius may be nearing a saddle.
_SADDLE = 1e-3


def dogleg(
    operator: Operator, scaling: Scaling, r: Vector, newton: Vector, radius: Array
) -> Vector:
    """Where the path through Cauchy's point to `newton` leaves the region, for the residual `r`."""
    transposed = operator.transposed(r)
    assert transposed is not None
    unit = r / nonzero(r.norm())
    downhill = -transposed(unit / scaling.rows) * scaling.columns
    image = operator(downhill * scaling.columns) / scaling.rows
    cauchy = downhill * (-unit.dot(image) / nonzero(image.dot(image)) * r.norm() / radius)
    leg = newton / radius - cauchy
    leg /= nonzero(leg.norm())
    first, slant = cauchy.norm(), cauchy.dot(leg)
    onward = jnp.sqrt(slant**2 + 1 - first**2) - slant
    return choose(first >= 1, cauchy / first, cauchy + leg * onward) * radius


def shortest(
    operator: Operator, scaling: Scaling, r: Vector, enough: Array | float
) -> tuple[Vector, Array]:
    """Nearly the shortest step that leaves only the share `enough` of the residual `r`, or else the
    least of it; and the share that it leaves.

    Conjugate gradients on the normal equations come to the weak directions last.
    """
    transposed, faint = operator.transposed(r), jnp.finfo(r.dtype).eps ** 0.5
    assert transposed is not None

    def advance(state: tuple) -> tuple:
        step, left, direction, before, _, rounds = state
        downhill = transposed(left / scaling.rows) * scaling.columns
        slope = downhill.dot(downhill)
        direction = downhill + direction * (slope / before)
        image = operator(direction * scaling.columns) / scaling.rows
        going = (slope > faint**2 * (left.dot(left) + faint)) & (left.norm() > enough)
        length = jnp.where(going, slope / image.dot(image), 0)
        return step + direction * length, left - image * length, direction, slope, going, rounds + 1

    size = nonzero(r.norm())
    first = r * 0, -r / size, r * 0, size, True, 0
    step, left, *_ = iterate(lambda state: state[4] & (state[5] < _DIRECTIONS), advance, first)
    return step * size, left.norm()


class _Shift(NamedTuple):
    value: Array
    low: Array
    high: Array
    step: Vector
    # Inverse iteration's estimate of the direction of least curvature.
    lowest: Vector
    rounds: Array | int


def least(
    operator: Operator,
    scaling: Scaling,
    held: Vector,
    gradient: Vector,
    radius: Array,
    smallest: Array,
) -> Vector:
    """Nearly the minimum of the quadratic model, by Moré and Sorensen's search for a shift.

    The operator is explicit and symmetric, with no entry above one. `held` is 1 on its empty rows.
    A shift below `smallest` is lost in rounding.
    """
    pull, exactly = -gradient / radius, Goal(0.0, held)

    def advance(s: _Shift) -> _Shift:
        solve = operator.factor(scaling, held + s.value, definite=True)
        step, _, definite, _ = solve(pull, exactly)
        length = step.norm()
        unit = step / nonzero(length)
        guess = s.value + (length - 1) / unit.dot(solve(unit, exactly).x)
        lowest = solve(s.lowest, exactly).x
        inside = definite & (length < 1)
        low, high = jnp.where(inside, s.low, s.value), jnp.where(inside, s.value, s.high)
        guess = jnp.where((low < guess) & (guess < high), guess, jnp.sqrt(low) * jnp.sqrt(high))
        done = definite & (jnp.abs(length - 1) < _SLACK) | (high < (1 + _SLACK / 10) * low)
        kept = inside | definite & done
        step, lowest = choose(kept, (step, lowest / lowest.norm()), (s.step, s.lowest))
        return _Shift(guess, low, high, step, lowest, jnp.where(done, _ROUNDS, s.rounds + 1))

    high = pull.norm() + gradient.size
    first = jnp.maximum(pull.norm() / 2, smallest**0.5)
    start = _Shift(first, high * 0 + smallest, high, pull / high, pull.scattered() * (-held + 1), 0)
    end = iterate(lambda s: s.rounds < _ROUNDS, advance, start)
    lowest = end.lowest * scaling.columns
    curvature = lowest.dot(operator(lowest))
    # The model's minimum lies far along negative curvature, where the model holds least. With that
    # curvature reflected, the step follows the gradient instead.
    solve = lambda: operator.factor(scaling, held - 2 * curvature, definite=True)(pull, exactly).x
    reflected = when(curvature < 0, solve, pull * 0)
    follows = (reflected.norm() > _SADDLE) & (reflected.norm() < 1)
    # At a saddle the gradient says nothing; what is left of the radius goes to negative curvature.
    slant, spare = end.step.dot(end.lowest), jnp.maximum(1 - end.step.dot(end.step), 0)
    onward = jnp.where(slant < 0, -1, 1) * jnp.sqrt(slant**2 + spare) - slant
    return choose(follows, reflected, end.step + end.lowest * (onward * (curvature < 0))) * radius
