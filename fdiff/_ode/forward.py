"""The solution at the output times."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from fdiff._errors import Status
from fdiff._ode import march
from fdiff._ode.buffers import repeat, write
from fdiff._ode.problem import Problem, Report, Settings
from fdiff._ode.refinement import Tally, refined, row_peaks
from fdiff._ode.switches import Watch, watched
from fdiff._tracing.lanes import read


def trajectory(problem: Problem, settings: Settings, watch: Watch | None) -> tuple[Array, Report]:
    """A row for each of `problem.ts`, NaN where it was not reached."""
    atol = jnp.tile(problem.atol, problem.rows)
    integrate = lambda atol, budget: _integrate(problem, settings, watch, atol, budget)
    if problem.rows == 1:
        return integrate(atol, settings.max_steps)[:2]
    # The first row is the user's state, for which `atol` means what it says.
    sizes = lambda peak: row_peaks(peak, problem.rows).at[: problem.atol.size].set(0)
    return refined(integrate, sizes, blank(problem), problem.rtol, atol, budget(problem, settings))


def blank(problem: Problem) -> tuple[ShapeDtypeStruct, Report]:
    """The shapes of what `trajectory` returns."""
    like: Callable = lambda shape, dtype=problem.y0.dtype: ShapeDtypeStruct(shape, dtype)
    count, scalar = like((), jnp.int32), like(())
    report = Report(count, count, scalar, like(problem.y0.shape), scalar)
    return like(problem.ts.shape + problem.y0.shape), report


def budget(problem: Problem, settings: Settings) -> int:
    """The steps allowed to a derivative: it needs more than the state, and stops at outputs."""
    return min(4 * (settings.max_steps + problem.ts.size), 2**30)


def _integrate(
    problem: Problem, settings: Settings, watch: Watch | None, atol: Array, budget: Array | int
) -> tuple[Array, Report, Tally]:
    ts = problem.ts

    def step(state: tuple, ys: Array, live: Array) -> tuple[tuple, Array]:
        at, filled, tally = state
        trial = march.attempt(problem, settings, at, atol)
        after = march.settle(problem, settings, at, trial, budget)
        after = watched(problem, settings, watch, trial, after)
        arc, wanted = trial.arc, live & trial.accepted
        due = lambda i: wanted & (i < ts.size) & (read(ts, i) <= arc.t1)
        emit = lambda i, ys, live: (i + 1, write(ys, i, arc.at(read(ts, i)), live))
        filled, ys = repeat(due, emit, filled, ys)
        return (after, filled, tally.after(arc.y1, trial.step.error, trial.accepted)), ys

    at = march.start(problem, settings)
    filled = jnp.where(at.status == Status.STALLED, 0, (ts == ts[0]).sum(dtype=jnp.int32))
    ys = jnp.where(jnp.arange(ts.size + 1)[:, None] < filled, problem.y0, jnp.nan)
    state = at, filled, Tally.of(problem.y0)
    (at, _, tally), ys = repeat(lambda state: state[0].running, step, state, ys)
    return ys[:-1], at.report(tally.error.max(initial=0)), tally
