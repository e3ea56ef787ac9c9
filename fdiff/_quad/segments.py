"""An integrand with switches, integrated from each to the next with its decisions frozen.

The switches are found as an ODE's are, by steps along `x` that integrate nothing. Each is then a
differentiable limit, so its motion enters the derivatives of every order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._loop.buffers import repeat
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import GRAZING, Problem, Settings
from fdiff._ode.search import differ
from fdiff._ode.sensitivity import opened
from fdiff._ode.system import Crossing, Mode, System
from fdiff._quad.adaptive import Outcome, wanted_error
from fdiff._quad.panels import Task
from fdiff._quad.substitution import inner_point, reach
from fdiff._switch.decisions import continuity
from fdiff._switch.freezing import Frozen, Reading
from fdiff._switch.guard import mixed
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_inexact

# On an infinite range, switches are sought up to `_HORIZON` times its scale, from a first step of
# at most `_FIRST_SHARE` of it. After `_ENDLESS_SWITCHES` of them, the rest must be negligible.
_HORIZON, _FIRST_SHARE, _ENDLESS_SWITCHES = 1e12, 1e-3, 1000
# The rest is estimated by a moving sum of the segments' magnitudes, with this forgetting factor.
_MEMORY = 0.9
# Bounds the work where switches accumulate in a finite range; the integral then fails.
MAX_SWITCHES = 100_000
_SEARCH = Settings("quad", "tsit5", MAX_SWITCHES)
# Each Newton step doubles the number of exact Taylor terms of a switch's position: to order 7.
_NEWTON_STEPS = 3
# Positions within this many epsilons of each other coincide.
_ROUNDINGS = 64
# A level crosses slowly if its mean slope over the range is this many times its slope there.
_SLOW = 10


class _Levels(System):
    """A system with a constant state, whose steps only locate the integrand's switches."""

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        return y

    def rate(self, y: Array, t: Array, mode: Mode, q: list[Any], thaws: bool = True) -> Array:
        return jnp.zeros_like(y)


class _Edge(NamedTuple):
    """The switch at `x` of level `leader`; or if that is negative, the limit or point `mark`.

    It `is_kink` if the integrand is continuous there, whatever values it closes over. It `grazes`
    if it only seems to be, and the level crosses its bound slowly.
    """

    x: Array
    cells: Array
    leader: Array
    mark: Array
    is_kink: Array
    grazes: Array


class Segment(NamedTuple):
    """The range between two `edges`, located at `ends`. The second edge's cells hold in it."""

    edges: _Edge
    ends: Array


class Search(NamedTuple):
    """The range in which to look for switches. `marks` has its start, its end and the points, and
    `jumps` says at which levels the integrand may jump."""

    problem: Problem
    marks: Array
    jumps: Array

    @classmethod
    def of(cls, code: Frozen, marks: Array, heading: Array) -> "Search":
        (start, end), y = marks[:2], jnp.zeros(1, marks.dtype)
        ts = jnp.stack([start, jnp.where(jnp.isinf(end), start + _HORIZON * reach(start), end)])
        problem = Problem(code.f, None, None, y, ts, marks[2:], [], y[0] + 1, y + 1, heading)
        found = Frozen(code.f, continuity(code.f), True, True).decisions
        jumps = np.repeat([not d.is_kink for d in found], [d.size for d in found])
        return lax.stop_gradient(cls(problem, marks, jnp.asarray(jumps)))

    def whole(self, levels: int) -> Segment:
        """The segment from the start to the end, in which no decision is frozen."""
        x, none = jnp.full(2, inner_point(*self.marks[:2])), jnp.full(2, -1, jnp.int32)
        cells = jnp.full((2, levels), jnp.nan, x.dtype)
        edges = _Edge(x, cells, none, jnp.arange(2, dtype=jnp.int32), *jnp.zeros((2, 2), bool))
        return Segment(edges, self.marks[:2])


def frozen_along(f: Closure, heading: Array | None) -> Frozen:
    """`f(heading * t)` as the rate of a state that it ignores."""
    (x,) = f.parameters
    along = lambda y, t, p: f(t if heading is None else heading * t)
    return Frozen(stage(along, jax.ShapeDtypeStruct((1,), x.dtype), x, []), (), True, True)


def at_place(method: Callable, x: Array, segment: Segment | None = None) -> Any:
    """Call a method of a `frozen_along` function at `x`, with the segment's decisions."""
    cells = jnp.zeros(0, x.dtype) if segment is None else segment.edges.cells[1]
    return method(jnp.zeros(1, x.dtype), x, [], cells)


def _level(code: Frozen, edge: _Edge, x: Array) -> tuple[Reading, Reading]:
    """The leader's reading, and its slope."""
    seen = lambda x: read(code(jnp.zeros(1, x.dtype), x, [], edge.cells)[1], edge.leader)
    return jax.jvp(seen, (x,), (jnp.ones_like(x),))


def moving_ends(code: Frozen, marks: Array, segment: Segment) -> Array:
    """The segment's ends, as functions of the `marks` and of what the `code` closes over."""

    def place(edge: _Edge) -> Array:
        def newton(x: Array, _: None) -> tuple[Array, None]:
            level, speed = (reading.level for reading in _level(code, edge, x))
            held, pace = lax.stop_gradient((level, speed))
            usable = jnp.isfinite(held + pace) & (pace != 0)
            return x - jnp.where(usable, level - held, 0) / jnp.where(usable, speed, 1), None

        switch = lax.scan(newton, edge.x, length=_NEWTON_STEPS)[0]
        return jnp.where(edge.leader >= 0, switch, read(marks, edge.mark))

    ends = lax.map(place, segment.edges)
    return jnp.where(segment.edges.is_kink, _still_at_first_order(ends), ends)


@jax.custom_jvp
def _still_at_first_order(x: Array) -> Array:
    """The identity, whose first derivative is zero. Later derivatives see the plain `x`.

    A kink's motion adds equal and opposite terms to the first derivative on its two sides. Where
    the level is crossed slowly they are huge, and their rounding would swamp the rest.
    """
    return x


_still_at_first_order.defjvp(lambda xs, _: (xs[0], jnp.zeros_like(xs[0])))


class _Progress(NamedTuple):
    segment: Segment
    at: Cursor
    number: Array
    going: Array
    # The sum of the segments' magnitudes, and their moving sum; see `_MEMORY`.
    size: Array
    recent: Array
    # The sum of the magnitudes of the segments that end at a grazing switch.
    swollen: Array
    # The last switch whose place is in doubt, or NaN.
    doubtful: Array
    outcome: Outcome


class _Next(NamedTuple):
    """The next `segment`, which is the `last` if the search has ended or is `lost`.

    The integrand may be `singular` at one of its ends. At the second, the level may be `tied` with
    its bound, and rounding may leave the place `in_doubt`.
    """

    at: Cursor
    segment: Segment
    last: Array
    lost: Array
    singular: Array
    tied: Array
    in_doubt: Array


def by_segments(task: Task, integrate: Callable[[Task], Outcome]) -> Outcome:
    """`integrate` gives the integral of a smooth function.

    A level that is crossed slowly rounds to its bound over a whole stretch, and two switches may be
    only a few floats apart. Then the integral is taken again with the switch moved by its
    uncertainty, and the two results must agree.
    """
    search, zero, zeros = task.search, jnp.int32(0), jnp.zeros_like(task.atol)
    # Coinciding switches count as one only if they move together under every closed-over value.
    everything = jax.tree.map(lambda x: x if is_inexact(x) else None, search.problem)
    system = _Levels(opened(search.problem, everything)[0], _SEARCH, 0)
    system.field.steep = [argument for argument in system.field.steep if argument.feeds]
    at = (march := March(system, system)).start()
    assert at.course is not None
    h = jnp.minimum(at.h, _FIRST_SHARE * reach(at.t))
    at = at._replace(h=h, course=at.course._replace(longest=h, outset=at.t))
    before = jax.tree.map(lambda x: x[::-1], search.whole(system.levels))
    nothing = Outcome(zeros, zeros, zero, zero, search.marks[0], zero)
    first = _Progress(before, at, zero, task.live, zeros, zeros, zeros, jnp.nan * h, nothing)

    def sweep(state: tuple, _: None, live: Array) -> tuple[tuple, None]:
        _, shifts, earlier, size = state
        step = partial(_added, task, integrate, partial(_next, search, march, task.rtol, shifts))
        end = repeat(lambda state: state.going, step, first._replace(going=live), None)[0]
        total = choose(shifts, _compared(task, earlier, size, end), _concluded(task, end))
        again = ~shifts & ~jnp.isnan(end.doubtful) & (total.status == 0)
        return (again, again, total, end.size), None

    start = task.live, jnp.bool(False), nothing, zeros
    return repeat(lambda state: state[0], sweep, start, None)[0][2]


def _added(
    task: Task, integrate: Callable, following: Callable, state: _Progress, _: None, live: Array
) -> tuple[_Progress, None]:
    """The progress after one more segment."""
    at, segment, last, lost, singular, tied, in_doubt = following(state, live)
    ends, total, eps = segment.ends, state.outcome, jnp.finfo(task.atol.dtype).eps
    # A segment between coinciding switches is skipped only if the integrand is singular there.
    narrow = jnp.abs(ends[1] - ends[0]) <= _ROUNDINGS * eps * jnp.abs(ends[0])
    live &= ~(narrow & singular & ((state.number > 0) | ~last)) & ~lost
    within = lambda f: f and stage(lambda u, side: f(u, (side, segment)), ends[0], state.number)
    parts: Any = {name: within(getattr(task, name)) for name in ("sample", "spot", "decide")}
    # Where a level only rounds to its bound, the integrand is noise, and meets no tolerance.
    sliver = tied & (jnp.abs(ends[1] - ends[0]) <= eps**0.5 * jnp.abs(ends[0]))
    parts["atol"] = jnp.where(sliver & ~singular, jnp.inf, task.atol)
    part = integrate(replace(task, **parts, live=live, empty=task.empty & (ends[0] == ends[1])))
    faded = (state.recent <= eps * abs(total.value)).all() & total.value.any()
    faded &= jnp.isinf(task.search.marks[1])
    status = jnp.where(lost & ~faded, Status.MAX_STEPS.value, part.status)
    size, sign = jnp.abs(part.value), task.search.problem.sign
    assert total.pattern is not None
    pattern = mixed(total.pattern.astype(jnp.uint32), segment.edges.cells[1]).astype(jnp.int32)
    sums = total.value + part.value, total.error + part.error
    x = sign * jnp.where(lost, at.t, part.x)
    return _Progress(
        segment,
        at,
        state.number + 1,
        ~last & (status == 0),
        state.size + size,
        _MEMORY * state.recent + size,
        state.swollen + jnp.where(segment.edges.grazes.any(), size, 0),
        jnp.where(in_doubt, sign * at.t, state.doubtful),
        Outcome(*sums, status, total.steps + part.steps, x, pattern),
    ), None


def _concluded(task: Task, end: _Progress) -> Outcome:
    """A grazing switch moves so fast that the derivatives of the segments beside it are huge. If
    they cancel, their rounding may exceed the tolerance."""
    total = end.outcome
    if not task.guarded:
        return total
    noise = jnp.finfo(total.value.dtype).eps * end.swollen
    swamped = (noise > task.slack * task.rtol * jnp.abs(total.value))[task.guarded :].any()
    return total._replace(status=jnp.where(swamped & (total.status == 0), GRAZING, total.status))


def _compared(task: Task, total: Outcome, size: Array, shifted: _Progress) -> Outcome:
    """The `total`, of parts of this `size`, given the integral with its doubtful switches moved.

    That shows nothing if it is not finite, since a branch may be undefined beyond its switch.
    """
    other, status = shifted.outcome.value, shifted.outcome.status
    change = jnp.where(status == Status.NON_FINITE, 0, abs(other - total.value))
    fails = (change > task.slack * wanted_error(task, total.value, size) + total.error).any()
    status = jnp.where(fails, Status.STALLED.value, total.status)
    return total._replace(error=total.error + change, status=status, x=shifted.doubtful)


def _searched(search: Search, march: March, state: _Progress, live: Array) -> tuple:
    """The cursor just past the next switch, the time back to just before it, and its level."""

    def step(carry: tuple) -> tuple[Cursor, Array, Array]:
        at, stride, _, _ = march.advance(carry[0], search.problem.atol, _SEARCH.max_steps)
        assert stride.crossing is not None and stride.crossed is not None
        return at, stride.crossing.early, jnp.where(stride.crossed, stride.crossing.leader, -1)

    going = lambda carry: live & carry[0].running & (carry[2] < 0)
    return lax.while_loop(going, step, (state.at, 0 * state.at.t, jnp.int32(-1)))


def _next(
    search: Search, march: March, rtol: Array, shifts: Array, state: _Progress, live: Array
) -> _Next:
    """The next segment. If it `shifts`, an end that is in doubt is moved by its uncertainty."""
    (at, early, leader), mode = _searched(search, march, state, live), state.at.mode
    code = Frozen(search.problem.rate, (), True, True)
    lost = state.number >= jnp.where(jnp.isinf(search.marks[1]), _ENDLESS_SWITCHES, MAX_SWITCHES)
    lost |= ~at.running & (at.status != Status.CONVERGED)
    last = (leader < 0) | lost
    is_switch, mark = ~last & (leader < code.size), jnp.where(last, 1, mode.piece + 2)
    edge = _Edge(at.t, mode.cells, jnp.where(is_switch, leader, -1), mark, is_switch, is_switch)
    # The search stops just past a switch. Step back onto it, since `f` may be singular there.
    around = lax.map(partial(_level, code, edge), jnp.stack([at.t, at.t + early]))
    (seen, speed), rise = jax.tree.map(lambda x: x[0], around), jnp.diff(around[0].level)[0]
    steps = (seen.level - jnp.stack([seen.lower, seen.upper])) / speed.level
    size = jnp.abs(edge.x) + jnp.minimum(search.problem.span, reach(search.marks[0]))
    blur = _ROUNDINGS * jnp.finfo(size.dtype).eps * size
    near = jnp.abs(steps) <= blur
    x = edge.x - jnp.where(near[0], steps[0], jnp.where(near[1], steps[1], 0))
    # The level jumps by its own rounding between two neighbouring places.
    doubt = jnp.where(speed.level != 0, jnp.abs(rise / speed.level), -early)
    end = jnp.where(is_switch, x, read(search.marks, mark))
    start, inner = state.segment.ends[1], inner_point(*search.marks[:2])
    places = jnp.stack([start, end, end, inner, at.t + doubt])
    cells = jnp.stack([mode.cells, mode.cells, at.mode.cells, mode.cells, mode.cells])
    branches, levels = lax.map(lambda place: _with_slope(code, *place), (places, cells))
    (far, _), (_, later) = read(jnp.moveaxis(levels[3:], -1, 0), leader)
    meets = is_switch & _meet(branches[1], branches[2], jnp.fmax(jnp.abs(steps).min(), blur))
    may_jump = (search.jumps & differ(mode.cells, at.mode.cells)).any()
    slow = abs(far - seen.level) > _SLOW * abs(speed.level * (inner - end))
    edge = edge._replace(is_kink=meets & ~may_jump, grazes=meets & may_jump & slow)
    crowded = (state.segment.edges.leader[1] >= 0) & (end - start <= blur)
    bends = abs(later - speed.level) > rtol * abs(speed.level)
    in_doubt = is_switch & ((doubt > blur) | bends | crowded)
    end += jnp.where(shifts & in_doubt, doubt, 0)
    # Where there is no switch, a level may have no derivative either.
    new = Segment(edge._replace(x=jnp.where(is_switch, end, inner)), end)
    segment = jax.tree.map(lambda old, x: jnp.stack([old[1], x]), state.segment, new)
    tied = is_switch & (seen.lower == seen.upper) & (speed.level != 0)
    return _Next(at, segment, last, lost, ~jnp.isfinite(branches[:2]).all(), tied, in_doubt)


def _with_slope(code: Frozen, x: Array, cells: Array) -> tuple[Array, Array]:
    """The integrand's branch in these `cells`, and the levels, each with its slope."""
    at = lambda x: code(jnp.zeros(1, x.dtype), x, [], cells)
    (value, seen), (slope, speed) = jax.jvp(at, (x,), (jnp.ones_like(x),))
    return jnp.stack([value, slope]), jnp.stack([seen.level, speed.level])


def _meet(left: Array, right: Array, distance: Array) -> Array:
    """Whether two branches, each a value and a slope, are finite and meet within about `distance`.

    They need not at a kink that is divided by, as in `relu(x) / x` or `abs(x) ** -0.5`.
    """
    gap, bend = jnp.abs(right - left)
    rounding = _ROUNDINGS * jnp.finfo(gap.dtype).eps * jnp.abs(left[0])
    return ((gap <= 2 * bend * distance + rounding) & (bend < jnp.inf)).all()
