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
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import Problem, Settings
from fdiff._ode.sensitivity import opened
from fdiff._ode.system import Crossing, Mode, System
from fdiff._quad.adaptive import Outcome
from fdiff._quad.substitution import inner_point, reach
from fdiff._switch.freezing import Frozen, Reading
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
    system.field.steep = [argument for argument in system.field.steep if argument.feeds]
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


class Piece(NamedTuple):
    """An integrand with its decisions frozen in these `cells`."""

    code: Frozen
    cells: Array

    def __call__(self, x: Array) -> Array:
        return self.code(jnp.zeros(1, x.dtype), x, [], self.cells)[0]

    def arguments(self, x: Array) -> Array:
        return self.code.arguments(jnp.zeros(1, x.dtype), x, [], self.cells)

    def level(self, x: Array, index: Array) -> tuple[Reading, Reading]:
        """One level's reading, and its slope."""
        seen = lambda x: read(self.code(jnp.zeros(1, x.dtype), x, [], self.cells)[1], index)
        return jax.jvp(seen, (x,), (jnp.ones_like(x),))


def frozen_along(f: Closure, heading: Any) -> Frozen:
    """`f(heading * t)` as the rate of a state that it ignores."""
    (x,) = f.parameters
    along = lambda y, t, p: f(t if isinstance(heading, int) else heading * t)
    return Frozen(stage(along, jax.ShapeDtypeStruct((1,), x.dtype), x, []), (), True, True)


class _Path(NamedTuple):
    """The way from the first of `marks()` to the second. `fixed` is the `code`, as a constant."""

    integral: Callable[..., Outcome]
    code: Frozen
    fixed: Frozen
    marks: Callable[[], Array]
    places: Array
    problem: Problem

    def polished(self, edge: _Edge) -> Array:
        """The search ends just past a switch, where a singularity would be felt."""
        seen, speed = Piece(self.fixed, edge.cells).level(edge.x, edge.leader)
        steps = (seen.level - jnp.stack([seen.lower, seen.upper])) / speed.level
        size = jnp.abs(edge.x) + jnp.minimum(self.problem.span, reach(self.places[0]))
        near = jnp.abs(steps) <= _ROUNDINGS * jnp.finfo(size.dtype).eps * size
        return edge.x - jnp.where(near[0], steps[0], jnp.where(near[1], steps[1], 0))

    def place(self, edge: _Edge) -> Array:
        def newton(x: Array, _: None) -> tuple[Array, None]:
            level, speed = (r.level for r in Piece(self.code, edge.cells).level(x, edge.leader))
            held, pace = lax.stop_gradient((level, speed))
            usable = jnp.isfinite(held + pace) & (pace != 0)
            return x - jnp.where(usable, level - held, 0) / jnp.where(usable, speed, 1), None

        switch = lax.scan(newton, edge.x, length=_NEWTON_STEPS)[0]
        return jnp.where(edge.leader >= 0, switch, read(self.marks(), edge.mark))

    def segment(self, state: _Progress) -> _Progress:
        state = lax.stop_gradient(state)._replace(outcome=state.outcome)
        (at, leader), mode, total = (
            NextSwitch()(self.problem, state.at),
            state.at.mode,
            state.outcome,
        )
        eps, endless = jnp.finfo(at.t.dtype).eps, jnp.isinf(self.places[1])
        lost = state.segments >= jnp.where(endless, _ENDLESS_SWITCHES, MAX_SWITCHES)
        lost |= ~at.running & (at.status != Status.CONVERGED)
        last = (leader < 0) | lost
        is_switch, mark = ~last & (leader < self.code.size), jnp.where(last, 1, mode.piece + 2)
        edge = _Edge(at.t, mode.cells, jnp.where(is_switch, leader, -1), mark)
        # Where there is no switch, a level may have no derivative either.
        inner = inner_point(self.places[0], self.places[1])
        edge = edge._replace(x=jnp.where(is_switch, self.polished(edge), inner))
        edges = jax.tree.map(lambda *xs: jnp.stack(xs), state.edge, edge)
        marked = jax.vmap(read, (None, 0))(self.places, edges.mark)
        ends = jnp.where(edges.leader >= 0, edges.x, marked)
        # Between switches that coincide, only a singularity has no share.
        narrow = jnp.abs(ends[1] - ends[0]) <= _ROUNDINGS * eps * jnp.abs(ends[0])
        with_slope = lambda x: jax.jvp(Piece(self.fixed, mode.cells), (x,), (jnp.ones_like(x),))
        singular = ~jnp.isfinite(jnp.stack(lax.map(with_slope, ends))).all()
        live = ~(narrow & singular & ((state.segments > 0) | ~last)) & ~lost
        piece, place = Piece(self.code, mode.cells), lambda i: self.place(read(edges, i))
        part = self.integral(piece, place, 1, ends[0] == ends[1], live)
        size = jnp.abs(lax.stop_gradient(total.value))
        faded = endless & (state.recent <= eps * size).all() & size.any()
        recent = _MEMORY * state.recent + jnp.abs(lax.stop_gradient(part.value))
        status = jnp.where(lost & ~faded, Status.MAX_STEPS.value, part.status)
        sums = total.value + part.value, total.error + part.error
        total = Outcome(*sums, status, total.steps + part.steps, jnp.where(lost, at.t, part.x))
        return _Progress(edge, at, state.segments + 1, ~last & (status == 0), recent, total)


def by_segments(
    integral: Callable[..., Outcome], f: Closure, marks: Callable[[], Array], heading: Array
) -> Outcome:
    """The integral of `f(heading * x)`. `marks()` has its finite start, its end, and sorted points.

    `integral(piece, edge, pieces, empty, live)` is that of a smooth function.
    """
    places, code = lax.stop_gradient(marks()), frozen_along(f, heading)
    (start, end), y, zero = places[:2], jnp.zeros(1, places.dtype), jnp.int32(0)
    fixed = Frozen(lax.stop_gradient(code.f), (), True, True)
    ts = jnp.stack([start, jnp.where(jnp.isinf(end), start + _HORIZON * reach(start), end)])
    problem = Problem(fixed.f, None, None, y, ts, places[2:], [], y[0] + 1, y + 1, y[0] + 1)
    at, zeros = NextSwitch()(problem, None)[0], jnp.zeros(f.result.shape, y.dtype)
    edge = _Edge(inner_point(start, end), at.mode.cells, zero - 1, zero)
    first = _Progress(edge, at, zero, zero == 0, zeros, Outcome(zeros, zeros, zero, zero, start))
    segment = _Path(integral, code, fixed, marks, places, problem).segment
    outcome = while_loop(lambda state: state.going, segment, first).outcome
    return outcome._replace(x=heading * outcome.x)
