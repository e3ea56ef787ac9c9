"""One adaptive step forward in time, in two halves, so that a caller can look before it moves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._ode.explicit import EXPLICIT
from fdiff._ode.problem import RUNNING, Problem, Report, Settings
from fdiff._ode.steps import Arc, Equation, Step, shortest
from fdiff._ode.stiff import STIFF
from fdiff._tracing.lanes import choose

METHODS = {"explicit": EXPLICIT, "stiff": STIFF}
# A step that sees no error has learnt nothing, as before a pulse, and stays below this share of
# the whole span.
_BLIND_EXCESS, _BLIND_SHARE = 1e-6, 1 / 32


class Cursor(NamedTuple):
    """All that the next step depends on. `slope` is the rate at `y`, where it can be reused."""

    t: Array
    y: Array
    slope: Array | None
    h: Array
    piece: Array
    accepted: Array
    steps: Array
    status: Array

    @property
    def running(self) -> Array:
        return self.status == RUNNING

    def report(self, residual: Array) -> Report:
        return Report(self.status, self.steps, self.t, self.y, residual)


class Trial(NamedTuple):
    """A step that has been computed, and is accepted if its `excess` is at most 1."""

    arc: Arc
    step: Step
    excess: Array

    @property
    def accepted(self) -> Array:
        return self.excess <= 1


def start(problem: Problem, settings: Settings) -> Cursor:
    t, y, piece = problem.ts[0], problem.y0, problem.piece_after(problem.ts[0])
    slope = problem.slope(y, t, piece)
    in_order = (problem.ts[1:] >= problem.ts[:-1]).all() & ~jnp.isnan(problem.jumps).any()
    status = first_of(
        (~in_order | ~jnp.isfinite(t), Status.STALLED),
        (~jnp.isfinite(y).all(), Status.NON_FINITE),
        (problem.span == 0, Status.CONVERGED),
        (~jnp.isfinite(slope).all(), Status.NON_FINITE),
    )
    reuse = METHODS[settings.method].reuses_slope and not problem.jumps.size
    h, zero = _first_size(problem, slope), jnp.int32(0)
    return Cursor(t, y, slope if reuse else None, h, piece, zero, zero, status)


def _first_size(problem: Problem, slope: Array) -> Array:
    """A hundredth of the time in which the state would change by its own size."""
    scale = jnp.tile(problem.atol, problem.rows) + problem.rtol * jnp.abs(problem.y0)
    size, speed = (jnp.abs(x / scale).max(initial=0) for x in (problem.y0, slope))
    span = jnp.where(jnp.isfinite(problem.span), problem.span, 1)
    return jnp.where(size > 1, jnp.fmin(size / speed, span) / 100, span * 1e-6)


def attempt(problem: Problem, settings: Settings, at: Cursor, atol: Array) -> Trial:
    stop = jnp.minimum(problem.end_of(at.piece), problem.ts[-1])
    h = jnp.maximum(at.h, shortest(at.t))
    t1 = jnp.where(at.t + 1.01 * h < stop, at.t + h, stop)
    equation = Equation(
        lambda y, u: problem.slope(y, jnp.minimum(at.t + u, t1), at.piece),
        lambda y: problem.jacobian(y, at.t, at.piece),
        at.y.size,
        problem.rows,
        problem.rtol,
        atol,
        settings.roundoff,
    )
    step = METHODS[settings.method].step(equation, at.y, t1 - at.t, at.slope)
    arc = Arc(at.t, t1, at.piece, at.y, step.end, step.bend)
    return Trial(arc, step, equation.excess(step.error, at.y, step.end))


def settle(
    problem: Problem, settings: Settings, at: Cursor, trial: Trial, budget: Array | int
) -> Cursor:
    """The cursor after a trial: further on, or at the same place with a smaller step."""
    arc, accepted = trial.arc, trial.accepted
    taken = arc.t1 - arc.t0
    h = taken * METHODS[settings.method].growth(trial.excess)
    blind = jnp.minimum(h, jnp.maximum(taken, _BLIND_SHARE * problem.span))
    h = jnp.where(trial.excess < _BLIND_EXCESS, blind, h)
    y, piece, arrived = arc.y1, at.piece, arc.t1 >= problem.ts[-1]
    if problem.jumps.size:
        jumped = accepted & ~arrived & (arc.t1 >= problem.end_of(at.piece))
        across = lambda: arc.y1 if problem.leap is None else problem.across(arc.y1, at.piece)
        y, piece = lax.cond(
            jumped, lambda: (across(), problem.piece_after(arc.t1)), lambda: (arc.y1, at.piece)
        )
        # A step that a jump cut short says little about the next one.
        h = jnp.where(jumped, jnp.maximum(h, at.h), h)
    stuck = ~accepted & ~(taken > 2 * shortest(at.t))
    status = first_of(
        (accepted & arrived, Status.CONVERGED),
        (stuck & jnp.isinf(trial.excess), Status.NON_FINITE),
        (stuck, Status.STALLED),
        (at.steps + 1 >= budget, Status.MAX_STEPS),
    )
    slope = None if at.slope is None else trial.step.slope
    t, y, slope = choose(accepted, (arc.t1, y, slope), (at.t, at.y, at.slope))
    return Cursor(t, y, slope, h, piece, at.accepted + accepted, at.steps + 1, status)


def first_of(*cases: tuple[Array, int]) -> Array:
    """The status of the first case that holds, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status
