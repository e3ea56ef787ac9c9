"""Locating the first zero crossing in a step, on its dense output."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._jaxpr.walker import at_each
from fdiff._loop.buffers import repeat
from fdiff._ode.steps import Arc
from fdiff._ode.system import Mode, System
from fdiff._switch.freezing import Reading

# The levels are sampled at the ends of this many parts of a step. `_closer` gives as many points.
PARTS = 8
# A step may grow by `_LEAST_GROWTH`, or by more while each level's second difference would stay
# below `_BEND_SHARE` of its distance from its bound. A longer step could alias an oscillation.
_LEAST_GROWTH, _BEND_SHARE = 1.3, 0.25


class Point(NamedTuple):
    """A place on a step. `room` is how far each level is inside the cell that the mode gives it."""

    theta: Array
    t: Array
    y: Array
    level: Array
    cell: Array
    room: Array


class Survey(NamedTuple):
    """What the first samples of a step say.

    `doubtful`: they may hide a crossing. `lost`: a level fell back before it got clear of the event
    that has just fired. `undefined`: an event is NaN. `growth` limits the next step. `slack` is
    kept for levels not yet inside their cells. `rise` and `bend` are first and second differences
    of the levels at the crossing.
    """

    doubtful: Array
    lost: Array
    undefined: Array
    growth: Array
    slack: Array
    rise: Array
    bend: Array


class Found(NamedTuple):
    """The two points around the first crossing, and which levels `crossed` between them.

    Without a crossing, both are the step's end.
    """

    before: Point
    after: Point
    crossed: Array
    survey: Survey


def differ(a: Array, b: Array) -> Array:
    return (a != b) & ~(jnp.isnan(a) & jnp.isnan(b))


def search(system: System, arc: Arc, mode: Mode, slack: Array, wanted: Array) -> Found:
    """Sample the step and, if `wanted`, narrow the bracket of its first crossing to rounding.

    A level may start outside its cell by its `slack`, until it has been seen inside.
    """
    width, dtype, reading = system.width, arc.y0.dtype, system.base.reading
    arc, eps = arc.head(width), jnp.finfo(dtype).eps

    def look(theta: Array) -> tuple[Point, Reading]:
        t, y = arc.time(theta), arc.part_way(theta)
        seen = reading(y, t, mode, system.problem.parameters)
        room = jnp.minimum(seen.level - seen.lower, seen.upper - seen.level)
        return Point(theta, t, y, seen.level, seen.cell, room), seen

    # One loop samples and refines, so that the levels are compiled once and always round alike.
    def narrow(state: tuple, _: None, live: Array) -> tuple[tuple, None]:
        rounds, _, thetas, found = state
        points, seen = at_each(look, thetas, reading)
        outside = differ(points.cell, mode.cells)
        settling = _all_so_far(outside & (jnp.abs(points.level) <= slack))
        outside &= ~settling
        beyond = outside.any(1)
        last = jnp.where(beyond.any(), beyond.argmax(), PARTS)
        first = jnp.where(beyond.any(), jnp.maximum(last - 1, 0), PARTS)
        before, after = (jax.tree.map(lambda x, i=i: x[i], points) for i in (first, last))
        survey = _surveyed(system, points, settling, outside, last, slack)
        found = Found(before, after, outside[last], choose(rounds == 0, survey, found.survey))
        gap = after.theta - before.theta
        resolution = eps * jnp.fmax(4 * after.theta + eps, abs(after.t) / (arc.t1 - arc.t0) / 2)
        going = wanted & ~found.survey.undefined & (gap > resolution)
        return (rounds + 1, going, _closer(found, seen, resolution), found), None

    zeros, scalar, no = jnp.zeros(system.levels, dtype), jnp.zeros((), dtype), jnp.bool(False)
    point = Point(scalar, scalar, arc.y0, zeros, zeros, zeros)
    blank = Found(point, point, zeros > 0, Survey(no, no, no, scalar, zeros, zeros, zeros))
    start = jnp.int32(0), ~no, jnp.linspace(0, 1, PARTS + 1, dtype=dtype), blank
    return repeat(lambda state: state[1], narrow, start, None)[0][3]


def _all_so_far(flags: Array) -> Array:
    """A running `all` down the samples."""
    index = jnp.arange(len(flags))[:, None]
    return index < jnp.where(flags, len(flags), index).min(0)


def _surveyed(
    system: System, points: Point, settling: Array, outside: Array, last: Array, slack: Array
) -> Survey:
    """`last` is the first sample with a level outside, or else the last one."""
    level, room = points.level, points.room
    rise, bends = jnp.diff(level, axis=0), jnp.abs(jnp.diff(level, 2, axis=0))
    bend = jnp.maximum(jnp.pad(bends, ((1, 0), (0, 0))), jnp.pad(bends, ((0, 1), (0, 0))))
    near, turning = jnp.minimum(room[:-1], room[1:]) < bend, jnp.abs(rise) < bend
    in_play = jnp.arange(PARTS)[:, None] < last
    part = jnp.maximum(last - 1, 0)
    lost = (outside[last] & settling[part]).any()
    growth = jnp.sqrt(_BEND_SHARE * jnp.abs(room).max(0) / bends.max(0))
    return Survey(
        doubtful=(near & turning & in_play).any() | lost,
        lost=lost,
        undefined=(jnp.isnan(level[1:, : system.events]) & in_play).any(),
        growth=jnp.maximum(jnp.where(growth >= 0, growth, jnp.inf).min(), _LEAST_GROWTH),
        slack=jnp.where(settling[last], slack, -1),
        rise=rise[part],
        bend=bend[part],
    )


def _closer(found: Found, seen: Reading, resolution: Array) -> Array:
    """The next samples, on both sides of the secant estimate, whose error is of order gap²."""
    before, after = found.before, found.after
    rise, gap = after.level - before.level, after.theta - before.theta
    shares = (jnp.where(rise > 0, seen.upper[0], seen.lower[0]) - before.level) / rise
    share = jnp.where(found.crossed, jnp.where(jnp.isfinite(shares), shares, 0.5), 1).min()
    estimate = before.theta + gap * jnp.clip(share, 0, 1)
    offsets = jnp.maximum(gap**2 * jnp.array([1, 1 / 32, 0], gap.dtype), resolution / 2.5)
    ends = jnp.stack([before.theta, before.theta + gap / 2, after.theta])
    around = jnp.concatenate([estimate - offsets, estimate + offsets[::-1]])
    around = jnp.clip(around, before.theta, after.theta)
    # The midpoint, merged in, halves the gap where the secant is of no use.
    low, high = jnp.append(ends[0], around), jnp.append(around, ends[2])
    return jnp.concatenate([ends[:1], jnp.clip(ends[1], low, high), ends[2:]])
