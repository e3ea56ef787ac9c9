"""The steps of `scalar` for as long as they only halve an overshoot, in a far smaller loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, in_any_lane
from fdiff._device.mesh import iterate
from fdiff._jaxpr.walker import contains
from fdiff._linalg.vector import Vector
from fdiff._solve.task import Task
from fdiff._solve.verdict import ROUNDINGS, Tolerance

# The longest step, in units of `1 + |x|`; and the most of the way to a bracket's end.
LONGEST, INSIDE = 100, 0.9
# A residual that is zero within so few steps has not merely faded away.
ABRUPT = 3
# The shortest step, as a share of the default aim. The slope at a multiple root changes over it.
_SHORTEST = 0.25
# Quadratic convergence is over long before this.
_MOST_STEPS = 24
# `_State.ended` when the next point lies halfway back from one that overshot.
_RETREATING = 0.5


class _State(NamedTuple):
    """`x` is the next point, a `step` from the best so far, which has this `value`.

    The residual there is `-step * slope`. `room` is the distance from there to the last change of
    sign. `ended` is the step that converged, -1 after a failure, and in between while going. Under
    `vmap` all lanes share `steps`.
    """

    x: Array
    step: Array
    slope: Array
    value: Array
    room: Array
    ended: Array
    steps: Array


def is_last(
    tolerance: Tolerance, x: Array, least: Array, step: Array, change: Array, slope: Any = 1
) -> Array:
    """Whether Newton's step reaches the aim, if the `slope`'s size has just had this `change`."""
    aim = tolerance.aim(Vector([x]), least).leaves[0]
    rounding = ROUNDINGS * tolerance.eps * (tolerance.given_atol is None)
    left = (change + tolerance.eps * slope) * step
    return (step <= aim + rounding) & (left <= tolerance.near * aim * slope)


def _is_going(ended: Array) -> Array:
    return lax.abs(ended) < 1


def plain_steps(task: Task, evaluate: Callable, start: Array, least: Array) -> tuple[Array, Array]:
    """A regular solution and the number of steps to it, or anything and -1."""
    tolerance = task.tolerance
    # XLA copies these into every kernel that needs them, as if they were cheap.
    waves = contains(task.problem.f.program.jaxpr, {"sin", "cos"})

    def advance(s: _State) -> _State:
        r, slope, value = evaluate(s.x)
        slope = once(slope, s.ended) if waves else slope
        step, first = -r / slope, s.steps == 0
        size, last, change = lax.abs(step), lax.abs(s.step), lax.abs(slope - s.slope)
        # After a retreat the stored slope is no derivative, and so no evidence.
        steady = (change < tolerance.near * lax.abs(slope)) & (s.ended == 0)
        crossed = (step < 0) != (s.step < 0)
        better = size * lax.abs(slope) < last * lax.abs(s.slope)
        if task.minimise:
            better = (value <= s.value) | steady & (size < last / 2)
        # A start that is already the answer has taken the shortest step, which shows the slope.
        shortest = lax.abs(s.x) * (tolerance.eps**0.5 * _SHORTEST)
        better |= steady & (2 * last > shortest) & (lax.max(size, last) < 2 * shortest)
        room = lax.select(first, s.room, lax.select(crossed, last, s.room - last))
        sound = (slope > 0) if task.minimise else first | ((slope > 0) == (s.slope > 0))
        onward = first | better & (size <= INSIDE * room + 2 * shortest)
        onward &= size < LONGEST * (lax.abs(s.x) + 1)
        sound &= (onward | ~better & crossed & ~first) & lax.is_finite(slope) & lax.is_finite(value)
        sound &= s.steps <= jnp.minimum(_MOST_STEPS, task.max_steps)
        done = steady & is_last(tolerance, s.x, least, size, change, lax.abs(slope))
        now = s.steps.astype(jnp.float32)
        ended = lax.select(onward, lax.select(done, now, zero), zero + _RETREATING)
        ended = lax.select(_is_going(s.ended), lax.select(sound, ended, zero - 1), s.ended)
        ended = once(ended, s.ended)
        # All else is written after `ended` has read the old state, so that XLA copies nothing.
        live, back = ended == 0, ended == _RETREATING
        early = live & (s.steps <= ABRUPT) & (size < shortest)
        # That step leads away: across a multiple root, the slope could be the same.
        step = lax.select(early, lax.select(step < 0, shortest, -shortest), step)
        x = lax.select(live | (ended == now), s.x + step, lax.select(back, s.x - s.step / 2, s.x))
        kept = choose(live, (step, slope, value, room), (s.step / 2, s.slope * 2, s.value, last))
        return _State(x, *kept, ended, s.steps + 1)  # type: ignore[call-arg]

    zero, nan = lax.full_like(start, 0, jnp.float32), lax.full_like(start, jnp.nan)
    first = _State(start, nan, nan, nan, lax.full_like(start, jnp.inf), zero, jnp.int32(0))
    end = iterate(lambda s: in_any_lane(_is_going(s.ended)), advance, first)
    return end.x, end.ended.astype(jnp.int32)
