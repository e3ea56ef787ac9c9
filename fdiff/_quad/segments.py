"""An integrand with switches, integrated from each to the next with its decisions frozen.

The switches are found as an ODE's are, by steps along `x` that integrate nothing. Each is then a
differentiable limit, so its motion enters the derivatives of every order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._loop import while_loop
from fdiff._ode.freezing import Frozen, Reading
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import Problem, Settings
from fdiff._ode.sensitivity import opened
from fdiff._ode.system import Crossing, Mode, System
from fdiff._quad.adaptive import Outcome
from fdiff._quad.substitution import inner_point, reach
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_inexact

# On an infinite range, switches are sought up to this many times its scale, from a first step of
# this share of it. If there are more than so many, what lies beyond them must be negligible.
_HORIZON, _FIRST_SHARE, _ENDLESS_SWITCHES = 1e12, 1e-3, 1000
# That is judged by the segments before, each counting for this share of the next.
_MEMORY = 0.9
MAX_SWITCHES = 100_000
_SEARCH = Settings("quad", "tsit5", MAX_SWITCHES)
# Each doubles the order to which a switch's place is differentiated, here to 7.
_NEWTON_STEPS = 3
# Places this many epsilons apart are one.
_ROUNDINGS = 64


class _Levels(System):
    """Only follows the integrand's levels."""

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        return y

    def rate(self, y: Array, t: Array, mode: Mode, q: list[Any], thaws: bool = True) -> Array:
        return jnp.zeros_like(y)


def _march(problem: Problem) -> March:
    # Switches that coincide are one only if they move together with everything in the closure.
    everything = jax.tree.map(lambda x: x if is_inexact(x) else None, problem)
    system = _Levels(opened(problem, everything)[0], _SEARCH, 0)
    return March(system, system)


@dataclass(frozen=True)
class NextSwitch(Construct):
    """The cursor past the next crossing, and that crossing's leader; with no cursor, the first."""

    differentiates = 1

    def is_nest(self, *args: Any) -> bool:
        return True

    def run(self, problem: Problem, at: Cursor | None) -> tuple[Cursor, Array]:
        march, none = _march(problem), jnp.int32(-1)
        if at is None:
            at = march.start()
            assert at.course is not None
            h = jnp.minimum(at.h, _FIRST_SHARE * reach(at.t))
            return at._replace(h=h, course=at.course._replace(longest=h, outset=at.t)), none

        def step(state: tuple) -> tuple[Cursor, Array]:
            at, stride, _, _ = march.advance(state[0], problem.atol, _SEARCH.max_steps)
            assert stride.crossing is not None
            return at, jnp.where(stride.crossed, stride.crossing.leader, none)  # type: ignore[arg-type]

        return lax.while_loop(lambda state: state[0].running & (state[1] < 0), step, (at, none))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        outs = self(*args)
        return outs, jax.tree.map(lambda _: None, outs)


class _Edge(NamedTuple):
    """The switch at `x` of the `leader` among `cells`; or if that is negative, `marks()[mark]`."""

    x: Array
    cells: Array
    leader: Array
    mark: Array


class _Progress(NamedTuple):
    edge: _Edge
    at: Cursor
    segments: Array
    going: Array
    # The sizes of the segments, of which earlier ones count for less and less.
    recent: Array
    outcome: Outcome


def has_switches(f: Closure) -> bool:
    return bool(Frozen(_as_rate(f, 1), (), True, True).size)


def _as_rate(f: Closure, heading: Any) -> Closure:
    (x,) = f.parameters
    return stage(lambda y, t, p: f(heading * t), jax.ShapeDtypeStruct((1,), x.dtype), x, [])


def by_segments(
    integral: Callable[..., Outcome], f: Closure, marks: Callable[[], Array], heading: Array
) -> Outcome:
    """The integral of `f(heading * x)`. `marks()` has its finite start, its end, and sorted points.

    `integral(f, edge, pieces, empty, live)` is that of a smooth function.
    """
    fixed_marks, rate = lax.stop_gradient(marks()), _as_rate(f, heading)
    (start, end), points, dtype = fixed_marks[:2], fixed_marks[2:], fixed_marks.dtype
    frozen, fixed = (Frozen(g, (), True, True) for g in (rate, lax.stop_gradient(rate)))
    y, eps, endless = jnp.zeros(1, dtype), jnp.finfo(dtype).eps, jnp.isinf(end)
    ts = jnp.stack([start, jnp.where(endless, start + _HORIZON * reach(start), end)])
    problem = Problem(fixed.f, None, None, y, ts, points, [], y[0] + 1, y + 1, y[0] + 1)
    most = jnp.where(endless, _ENDLESS_SWITCHES, MAX_SWITCHES)

    def with_speed(code: Frozen, edge: _Edge, x: Array) -> tuple[Reading, Reading]:
        seen = lambda x: read(code(y, x, [], edge.cells)[1], edge.leader)
        return jax.jvp(seen, (x,), (jnp.ones_like(x),))

    def polished(edge: _Edge) -> Array:
        """The search ends just past a switch, where a singularity would be felt."""
        seen, speed = with_speed(fixed, edge, edge.x)
        steps = (seen.level - jnp.stack([seen.lower, seen.upper])) / speed.level
        near = _ROUNDINGS * eps * (jnp.abs(edge.x) + jnp.minimum(problem.span, reach(start)))
        first = jnp.abs(steps[0]) <= near
        return edge.x - jnp.where(
            first, steps[0], jnp.where(jnp.abs(steps[1]) <= near, steps[1], 0)
        )

    def place(edge: _Edge) -> Array:
        def newton(x: Array, _: None) -> tuple[Array, None]:
            level, speed = (reading.level for reading in with_speed(frozen, edge, x))
            usable = jnp.isfinite(level + speed) & (speed != 0)
            change = jnp.where(usable, level - lax.stop_gradient(level), 0)
            return x - change / jnp.where(usable, speed, 1), None

        switch = lax.scan(newton, edge.x, length=_NEWTON_STEPS)[0]
        return jnp.where(edge.leader >= 0, switch, read(marks(), edge.mark))

    def segment(state: _Progress) -> _Progress:
        state = lax.stop_gradient(state)._replace(outcome=state.outcome)
        at, leader = NextSwitch()(problem, state.at)
        mode, total = state.at.mode, state.outcome
        lost = (state.segments >= most) | ~at.running & (at.status != Status.CONVERGED)
        last = (leader < 0) | lost
        is_switch = ~last & (leader < frozen.size)
        edge = _Edge(
            at.t, mode.cells, jnp.where(is_switch, leader, -1), jnp.where(last, 1, mode.piece + 2)
        )
        # Where there is no switch, a level may have no derivative either.
        edge = edge._replace(x=jnp.where(is_switch, polished(edge), inner))
        edges = jax.tree.map(lambda *xs: jnp.stack(xs), state.edge, edge)
        ends = jnp.where(
            edges.leader >= 0, edges.x, jax.vmap(read, (None, 0))(fixed_marks, edges.mark)
        )
        # Between switches that coincide, only a singularity has no share.
        narrow = jnp.abs(ends[1] - ends[0]) <= _ROUNDINGS * eps * jnp.abs(ends[0])
        with_slope = lambda x: jax.jvp(lambda x: fixed(y, x, [], mode.cells)[0], (x,), (y[0] + 1,))
        singular = ~jnp.isfinite(jnp.stack(lax.map(with_slope, ends))).all()
        live = ~(narrow & singular & ((state.segments > 0) | ~last)) & ~lost
        piece = lambda x: frozen(y, x, [], mode.cells)[0]
        part = integral(piece, lambda i: place(read(edges, i)), 1, ends[0] == ends[1], live)
        size = jnp.abs(lax.stop_gradient(total.value))
        faded = endless & (state.recent <= eps * size).all() & size.any()
        recent = _MEMORY * state.recent + jnp.abs(lax.stop_gradient(part.value))
        status = jnp.where(lost & ~faded, Status.MAX_STEPS.value, part.status)
        value, error = total.value + part.value, total.error + part.error
        x = heading * jnp.where(lost, at.t, part.x)
        total = Outcome(value, error, status, total.steps + part.steps, x)
        return _Progress(edge, at, state.segments + 1, ~last & (status == 0), recent, total)

    zeros, zero = jnp.zeros(f.result.shape, dtype), jnp.int32(0)
    at, inner = NextSwitch()(problem, None)[0], inner_point(start, end)
    nothing = Outcome(zeros, zeros, zero, zero, start)
    first = _Progress(
        _Edge(inner, at.mode.cells, zero - 1, zero), at, zero, zero == 0, zeros, nothing
    )
    return while_loop(lambda state: state.going, segment, first).outcome
