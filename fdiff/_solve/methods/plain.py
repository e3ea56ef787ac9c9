"""The steps of `scalar` for as long as it would need no safeguard, in a far smaller loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.fusion import once
from fdiff._device.lanes import in_any_lane
from fdiff._device.mesh import iterate
from fdiff._linalg.vector import Vector
from fdiff._solve.task import Task
from fdiff._solve.verdict import ROUNDINGS, Tolerance

# The longest step, in units of `1 + |x|`; and the most of the way to a bracket's end.
LONGEST, INSIDE = 100, 0.9
# Quadratic convergence is over long before this.
_MOST_STEPS = 24


class _State(NamedTuple):
    """`x` is the next point; `step`, `slope` and `value` are from the last one.

    `room` is the distance from there to the last change of sign. `ended` is 0 while going, then the
    step that converged, or -1. Under `vmap` all lanes share `steps`.
    """

    x: Array
    step: Array
    slope: Array
    value: Array
    room: Array
    ended: Array
    steps: Array


def is_last(tolerance: Tolerance, x: Array, least: Array, step: Array, bend: Array) -> Array:
    """Whether Newton's step reaches the aim, if the slope has just changed by the share `bend`."""
    aim = tolerance.aim(Vector([x]), least).leaves[0]
    rounding = ROUNDINGS * tolerance.eps * (tolerance.given_atol is None)
    return (step <= aim + rounding) & ((bend + tolerance.eps) * step <= tolerance.near * aim)


def plain_steps(task: Task, evaluate: Callable, start: Array, least: Array) -> tuple[Array, Array]:
    """A regular solution and the number of steps to it, or anything and -1."""

    def advance(s: _State) -> _State:
        r, slope, value = evaluate(s.x)
        step, ratio = -r / slope, s.slope / slope
        size, last, bend = lax.abs(step), lax.abs(s.step), lax.abs(ratio - 1)
        steady = bend < task.tolerance.near
        room = lax.select((step < 0) == (s.step < 0), s.room - last, last)
        better = size < ratio * last
        if task.minimise:
            better &= (value <= s.value) | steady & (size < last / 2)
        sound = (s.steps == 0) | better & (size <= INSIDE * room)
        sound = sound & (slope > 0) if task.minimise else sound
        sound &= (size < LONGEST * (lax.abs(s.x) + 1)) & lax.is_finite(slope) & lax.is_finite(value)
        sound &= s.steps <= jnp.minimum(_MOST_STEPS, task.max_steps)
        done = steady & is_last(task.tolerance, s.x, least, size, bend)
        now = s.steps.astype(jnp.float32)
        ended = lax.select(sound, lax.select(done, now, zero), zero - 1)
        ended = once(lax.select(s.ended == 0, ended, s.ended), s.ended)
        # All else is written after `ended` has read the old state, so that XLA copies nothing.
        live = ended == 0
        x = lax.select(live | (ended == now), s.x + step, s.x)
        room = lax.select(s.steps == 0, s.room, room)
        kept = (lax.select(live, v, nan) for v in (step, slope, value, room))
        return _State(x, *kept, ended, s.steps + 1)  # type: ignore[call-arg]

    zero, nan = lax.full_like(start, 0, jnp.float32), lax.full_like(start, jnp.nan)
    first = _State(start, nan, nan, nan, lax.full_like(start, jnp.inf), zero, jnp.int32(0))
    end = iterate(lambda s: in_any_lane(s.ended == 0), advance, first)
    return end.x, end.ended.astype(jnp.int32)
