"""The first time at which a function of the solution crosses zero, and its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._ode import forward, march, sensitivity
from fdiff._ode.constructs import NO_TANGENT, Integration
from fdiff._ode.failures import explained
from fdiff._ode.problem import Problem, Report
from fdiff._ode.steps import Arc, shortest
from fdiff._tracing.closures import Closure
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import push

# The event is sampled at the ends of this many parts of each step.
_PARTS = 8
# The excess of a step that may hide a crossing: it is tried again at about half the size.
_DOUBTFUL = 20


@dataclass(frozen=True)
class FirstCrossing(Integration):
    """`(t, y)` and a `Report`. After a failure: NaN, or if `lenient` the last point reached.

    The rate may switch at the event itself. So `y` is just past it, where a restart needs to be,
    and the report's `y` is just short of it, on the side that the solution came from.
    """

    direction: int
    lenient: bool

    def run(self, problem: Problem, event: Closure) -> tuple[tuple[Array, Array], Report]:
        with restated(self.settings.who):
            at, arc, bracket = self._search(problem, event)
        found = bracket[1] > 0
        before, after, residual = _bisect(lambda theta: _value(event, arc, theta), bracket)
        t = jnp.where(found, _time(arc, after), at.t)
        y, short = (jnp.where(found, arc.part_way(theta), at.y) for theta in (after, before))
        status = jnp.where(at.status == Status.CONVERGED, Status.NO_EVENT.value, at.status)
        status = jnp.where(found, Status.CONVERGED.value, status)
        report = Report(status, at.steps, t, short, jnp.abs(residual))
        spoil = lambda x: jnp.where(self.failed((), ((), report)), jnp.nan, x)
        return (spoil(t), spoil(y)), report

    def _search(self, problem: Problem, event: Closure) -> tuple[march.Cursor, Arc, Array]:
        """Step until an arc holds a crossing. The bracket is in its `θ`, and zero if none does."""
        first = march.start(problem, self.settings)

        def step(carry: tuple) -> tuple:
            at = carry[0]
            trial = march.attempt(problem, self.settings, at, problem.atol)
            arc, thetas = trial.arc, _samples(trial.arc, problem.ts[0])
            values = lax.map(lambda theta: _value(event, arc, theta), thetas)
            crossing, doubtful = _read(values, self.direction)
            # A curve that only touches zero is in doubt at every scale.
            eps = jnp.finfo(at.t.dtype).eps
            least = jnp.maximum(eps**0.5 * (at.t - first.t + first.h), 4 * shortest(at.t))
            excess = jnp.where(doubtful & (arc.t1 - arc.t0 > least), _DOUBTFUL, 0)
            excess = jnp.where(jnp.isnan(values).any(), jnp.inf, jnp.maximum(trial.excess, excess))
            trial = trial._replace(excess=excess)
            found = trial.accepted & crossing.any()
            bracket = jnp.where(found, lax.dynamic_slice_in_dim(thetas, crossing.argmax(), 2), 0)
            after = march.settle(problem, self.settings, at, trial, self.settings.max_steps)
            return after, arc, bracket

        y, terms = problem.y0, march.METHODS[self.settings.method].terms
        arc = Arc(first.t, first.t, first.piece, y, y, jnp.zeros((terms, y.size), y.dtype))
        going = lambda carry: carry[0].running & (carry[2][1] == 0)
        return lax.while_loop(going, step, (first, arc, jnp.zeros(2, y.dtype)))

    def result(self, problem: Problem, event: Closure) -> tuple:
        report = forward.blank(problem)[1]
        return (report.t, report.y), report

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        (t, y), report = outs = self(*args)
        event, found = args[1], report.status == Status.CONVERGED
        problem, (dy0, dts, *rest) = sensitivity.opened(args[0], tangents[0])
        t0, y0 = problem.ts[0], problem.y0
        if self.lenient:
            # A lane without a crossing differentiates a harmless problem, and drops the result.
            t0, y0 = (jnp.where(found, x, jnp.nan_to_num(lax.stop_gradient(x))) for x in (t0, y0))
            t, y = jnp.where(found, t, t0), jnp.where(found, y, y0)
        problem = replace(problem, y0=y0, ts=jnp.stack([t0, t]))
        dts = None if dts is None else jnp.stack([dts[0], jnp.zeros_like(t)])
        dy = self.tangent(problem, [dy0, dts, *rest], jnp.stack([y0, y]))[1]
        piece, short = problem.piece_before(t), jnp.where(found, report.y, y)
        t_short = problem.inside(t - lax.stop_gradient(shortest(t)), piece)
        slope = problem.slope(y + lax.stop_gradient(short - y), t_short, piece)
        # The event is zero at (y(t), t) whatever the inputs are, which fixes how t moves.
        with restated(self.settings.who):
            change = push(lambda g, y: g(y, t_short), (event, y), (tangents[1], dy))[1]
            speed = jax.jvp(event, (y, t_short), (slope, jnp.ones_like(t)))[1]
        if self.lenient:
            change, dy, slope = (jnp.where(found, x, 0) for x in (change, dy, slope))
            speed = jnp.where(found, speed, 1)
        dt = -change / (speed + 0 * t)
        return outs, ((dt, dy + slope * dt), NO_TANGENT)

    def failed(self, args: tuple, outs: tuple) -> Any:
        return not self.lenient and outs[1].status != Status.CONVERGED

    def error(self, args: tuple, outs: tuple) -> Exception:
        return explained(self.settings, self.site, args[0], outs[1], 0)


def _time(arc: Arc, theta: Array) -> Array:
    return jnp.where(theta < 1, arc.t0 + theta * (arc.t1 - arc.t0), arc.t1)


def _value(event: Closure, arc: Arc, theta: Array) -> Array:
    return event(arc.part_way(theta), _time(arc, theta))


def _samples(arc: Arc, t0: Array) -> Array:
    """Evenly spaced, but clear of `t0`: a restart from an event must not find it again."""
    thetas = jnp.linspace(0, 1, _PARTS + 1, dtype=t0.dtype)
    clear = 16 * jnp.finfo(t0.dtype).eps * jnp.maximum(jnp.abs(t0) / (arc.t1 - arc.t0), 100)
    return thetas.at[0].set(jnp.where(arc.t0 == t0, jnp.minimum(clear, 0.5 / _PARTS), 0))


def _read(values: Array, direction: int) -> tuple[Array, Array]:
    """Which parts cross zero, and whether one up to the first of those may hide crossings."""
    before, after = values[:-1], values[1:]
    rising, falling = (before < 0) & (after >= 0), (before > 0) & (after <= 0)
    crossing = {1: rising, -1: falling, 0: rising | falling}[direction]
    bends = jnp.abs(jnp.diff(values, 2))
    bend = jnp.maximum(jnp.pad(bends, (1, 0)), jnp.pad(bends, (0, 1)))
    near = rising | falling | (jnp.minimum(jnp.abs(before), jnp.abs(after)) < bend)
    turning = jnp.abs(after - before) < bend
    in_play = jnp.cumsum(crossing) - crossing == 0
    return crossing, (near & turning & in_play).any()


def _bisect(value: Callable, bracket: Array) -> tuple[Array, Array, Array]:
    """The last `θ` short of zero, the first one past it, and the value there."""
    side, limits = jnp.sign(value(bracket[0])), jnp.finfo(bracket.dtype)

    def ends(zero_is_short: Array) -> tuple[Array, Array]:
        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            distance = side * value(middle)
            short = (distance > 0) | zero_is_short & (distance == 0)
            return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

        return lax.fori_loop(0, limits.nmant, halve, (bracket[0], bracket[1]))

    (before, _), (at_zero, past_zero) = lax.map(ends, jnp.array([False, True]))
    # Rounding makes the event exactly zero for a moment. If it stays so, the crossing is the start.
    after = jnp.where(past_zero - at_zero < limits.eps**0.5, past_zero, at_zero)
    return before, after, value(after)
