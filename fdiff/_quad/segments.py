"""An integrand with switches, integrated from each to the next with its decisions frozen.

The switches are found as an ODE's are, by steps along `x` that integrate nothing. Each is then a
differentiable limit, so its motion enters the derivatives of every order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._loop.buffers import repeat
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import GRAZING, Problem, Settings
from fdiff._ode.search import differ
from fdiff._ode.sensitivity import opened
from fdiff._ode.system import Crossing, Mode, System
from fdiff._quad.adaptive import Outcome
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
    # The moving sum of the segments' magnitudes; see `_MEMORY`.
    recent: Array
    # The sum of the magnitudes of the segments that end at a grazing switch.
    swollen: Array
    outcome: Outcome


def by_segments(task: Task, integrate: Callable[[Task], Outcome]) -> Outcome:
    """`integrate` gives the integral of a smooth function."""
    search, zero, zeros = task.search, jnp.int32(0), jnp.zeros_like(task.atol)
    # Coinciding switches count as one only if they move together under every closed-over value.
    everything = jax.tree.map(lambda x: x if is_inexact(x) else None, search.problem)
    system = _Levels(opened(search.problem, everything)[0], _SEARCH, 0)
    system.field.steep = [argument for argument in system.field.steep if argument.feeds]
    march, code = March(system, system), Frozen(search.problem.rate, (), True, True)
    at, eps, endless = march.start(), jnp.finfo(zeros.dtype).eps, jnp.isinf(search.marks[1])
    assert at.course is not None
    h = jnp.minimum(at.h, _FIRST_SHARE * reach(at.t))
    at = at._replace(h=h, course=at.course._replace(longest=h, outset=at.t))

    def step(state: _Progress, _: None, live: Array) -> tuple[_Progress, None]:
        at, segment, last, lost, singular, tied = _next(search, march, code, state, live)
        ends, total = segment.ends, state.outcome
        # A segment between coinciding switches is skipped only if the integrand is singular there.
        narrow = jnp.abs(ends[1] - ends[0]) <= _ROUNDINGS * eps * jnp.abs(ends[0])
        live &= ~(narrow & singular & ((state.number > 0) | ~last)) & ~lost
        within = lambda f: f and stage(lambda u, side: f(u, (side, segment)), ends[0], zero)
        parts: Any = {name: within(getattr(task, name)) for name in ("sample", "spot", "decide")}
        # Where a level only rounds to its bound, the integrand is noise, and meets no tolerance.
        sliver = tied & (jnp.abs(ends[1] - ends[0]) <= eps**0.5 * jnp.abs(ends[0]))
        parts["atol"] = jnp.where(sliver & ~singular, jnp.inf, task.atol)
        part = integrate(replace(task, **parts, live=live, empty=task.empty & (ends[0] == ends[1])))
        faded = endless & (state.recent <= eps * abs(total.value)).all() & total.value.any()
        status = jnp.where(lost & ~faded, Status.MAX_STEPS.value, part.status)
        swollen = state.swollen + jnp.where(segment.edges.grazes.any(), jnp.abs(part.value), 0)
        x = search.problem.sign * jnp.where(lost, at.t, part.x)
        assert total.pattern is not None
        pattern = mixed(total.pattern.astype(jnp.uint32), segment.edges.cells[1]).astype(jnp.int32)
        sums = total.value + part.value, total.error + part.error
        total = Outcome(*sums, status, total.steps + part.steps, x, pattern)
        recent = _MEMORY * state.recent + jnp.abs(part.value)
        going = ~last & (status == 0)
        return _Progress(segment, at, state.number + 1, going, recent, swollen, total), None

    before = jax.tree.map(lambda x: x[::-1], search.whole(code.size))
    nothing = Outcome(zeros, zeros, zero, zero, search.marks[0], zero)
    first = _Progress(before, at, zero, task.live, zeros, zeros, nothing)
    return _concluded(task, repeat(lambda state: state.going, step, first, None)[0])


def _concluded(task: Task, end: _Progress) -> Outcome:
    """A grazing switch moves so fast that the derivatives of the segments beside it are huge. If
    they cancel, their rounding may exceed the tolerance."""
    total = end.outcome
    if not task.guarded:
        return total
    noise = jnp.finfo(total.value.dtype).eps * end.swollen
    swamped = (noise > task.slack * task.rtol * jnp.abs(total.value))[task.guarded :].any()
    return total._replace(status=jnp.where(swamped & (total.status == 0), GRAZING, total.status))


def _next(
    search: Search, march: March, code: Frozen, state: _Progress, live: Array
) -> tuple[Cursor, Segment, Array, Array, Array, Array]:
    """The new cursor, the next segment, and four facts: whether that is the last, whether the
    search failed, whether the integrand is singular at an end, and whether a level is tied."""

    def step(carry: tuple) -> tuple[Cursor, Array]:
        at, stride, _, _ = march.advance(carry[0], search.problem.atol, _SEARCH.max_steps)
        assert stride.crossing is not None and stride.crossed is not None
        return at, jnp.where(stride.crossed, stride.crossing.leader, -1)

    going = lambda carry: live & carry[0].running & (carry[1] < 0)
    (at, leader), mode = lax.while_loop(going, step, (state.at, jnp.int32(-1))), state.at.mode
    lost = state.number >= jnp.where(jnp.isinf(search.marks[1]), _ENDLESS_SWITCHES, MAX_SWITCHES)
    lost |= ~at.running & (at.status != Status.CONVERGED)
    last = (leader < 0) | lost
    is_switch, mark = ~last & (leader < code.size), jnp.where(last, 1, mode.piece + 2)
    edge = _Edge(at.t, mode.cells, jnp.where(is_switch, leader, -1), mark, is_switch, is_switch)
    # The search stops just past a switch. Step back onto it, since `f` may be singular there.
    seen, speed = _level(code, edge, edge.x)
    steps = (seen.level - jnp.stack([seen.lower, seen.upper])) / speed.level
    size = jnp.abs(edge.x) + jnp.minimum(search.problem.span, reach(search.marks[0]))
    blur = _ROUNDINGS * jnp.finfo(size.dtype).eps * size
    near = jnp.abs(steps) <= blur
    x = edge.x - jnp.where(near[0], steps[0], jnp.where(near[1], steps[1], 0))
    end = jnp.where(is_switch, x, read(search.marks, mark))
    start, inner = state.segment.ends[1], inner_point(*search.marks[:2])
    places = jnp.stack([start, end, end, inner])
    cells = jnp.stack([mode.cells, mode.cells, at.mode.cells, mode.cells])
    branches, levels = lax.map(lambda place: _with_slope(code, *place), (places, cells))
    meets = is_switch & _meet(branches[1], branches[2], jnp.fmax(jnp.abs(steps).min(), blur))
    may_jump = (search.jumps & differ(mode.cells, at.mode.cells)).any()
    slow = abs(read(levels[3], leader) - seen.level) > _SLOW * abs(speed.level * (inner - end))
    edge = edge._replace(is_kink=meets & ~may_jump, grazes=meets & may_jump & slow)
    # Where there is no switch, a level may have no derivative either.
    new = Segment(edge._replace(x=jnp.where(is_switch, x, inner)), end)
    segment = jax.tree.map(lambda old, x: jnp.stack([old[1], x]), state.segment, new)
    tied = is_switch & (seen.lower == seen.upper) & (speed.level != 0)
    return at, segment, last, lost, ~jnp.isfinite(branches[:2]).all(), tied


def _with_slope(code: Frozen, x: Array, cells: Array) -> tuple[Array, Array]:
    """The integrand's branch in these `cells` with its slope, and the levels."""
    (value, seen), (slope, _) = jax.jvp(
        lambda x: code(jnp.zeros(1, x.dtype), x, [], cells), (x,), (jnp.ones_like(x),)
    )
    return jnp.stack([value, slope]), seen.level


def _meet(left: Array, right: Array, distance: Array) -> Array:
    """Whether two branches, each a value and a slope, are finite and meet within about `distance`.

    They need not at a kink that is divided by, as in `relu(x) / x` or `abs(x) ** -0.5`.
    """
    gap, bend = jnp.abs(right - left)
    rounding = _ROUNDINGS * jnp.finfo(gap.dtype).eps * jnp.abs(left[0])
    return ((gap <= 2 * bend * distance + rounding) & (bend < jnp.inf)).all()
