"""A first attempt in one unknown, by Newton's steps alone. It gives up at the first doubt."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector
from fdiff._tracing.lanes import in_any_lane
from fdiff._tracing.mesh import iterate

_MOST_STEPS = 12


class _State(NamedTuple):
    """`x` is the next point, and `r`, `slope` and `value` are those at the last one.

    `ended` is 0 while going, then the step that converged, or -1.
    Under `vmap`, a lane that has ended keeps only `x` and `ended`, and all lanes share `steps`.
    """

    x: Array
    r: Array
    slope: Array
    value: Array
    ended: Array
    steps: Array


def once(x: Array, count: Array) -> Array:
    """`x`, divided by a one that XLA cannot see through, made from a `count` of at least -1.

    XLA copies cheap arithmetic into the kernel of each value that uses it, but never a division.
    """
    return x / (count > -2).astype(x.dtype)


def plain_steps(
    tolerance: Tolerance, usable: Callable, evaluate: Callable, start: Array
) -> tuple[Array, Array]:
    """A regular solution and the number of steps to it, or anything and -1."""

    def advance(s: _State) -> _State:
        r, slope, value = evaluate(s.x)
        steep, size = usable(slope), lax.abs(r)
        better = (size < lax.abs(s.r) / 2) & (~(value > s.value) | (size < lax.abs(s.r) / 100))
        sound = (better | (s.steps == 0)) & (size < 100 * (lax.abs(s.x) + 1) * steep)
        sound &= lax.is_finite(value) & (s.steps <= _MOST_STEPS)
        steady = lax.abs(slope - s.slope) < tolerance.steady * steep
        done = steady & (size <= tolerance.aim(Vector([s.x])).leaves[0] * steep)
        now = s.steps.astype(jnp.float32)
        ended = lax.select(sound, lax.select(done, now, zero), zero - 1)
        ended = once(lax.select(s.ended == 0, ended, s.ended), s.ended)
        # All else is written after `ended` has read the old state, so that XLA copies nothing.
        live = ended == 0
        x = lax.select(live | (ended == now), s.x - r / slope, s.x)
        r, slope, value = (lax.select(live, v, nan) for v in (r, slope, value))
        return _State(x, r, slope, value, ended, s.steps + 1)

    zero, nan = lax.full_like(start, 0, jnp.float32), lax.full_like(start, jnp.nan)
    first = _State(start, nan, nan, nan, zero, jnp.int32(0))
    end = iterate(lambda s: in_any_lane(s.ended == 0), advance, first)
    return end.x, end.ended.astype(jnp.int32)
