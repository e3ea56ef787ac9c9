"""The solution at the output times."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._ode.buffers import repeat, write
from fdiff._ode.march import March
from fdiff._ode.packing import overlaid
from fdiff._ode.problem import Problem, Report, Settings
from fdiff._ode.refinement import Tally, refined, row_peaks
from fdiff._ode.system import Lifted, system_of


def trajectory(problem: Problem, settings: Settings) -> tuple[Array, Report]:
    """A row for each of `problem.ts`, NaN where it was not reached."""
    system = system_of(problem, settings, problem.order)
    march = March(system, system.below if isinstance(system, Lifted) else None)
    atol = jnp.tile(problem.atol, problem.rows)
    integrate = lambda atol, budget: _integrate(march, atol, budget)
    if not problem.order:
        return integrate(atol, settings.max_steps)[:2]
    # The first row is the user's state, for which `atol` means what it says.
    sizes = lambda peak: overlaid(row_peaks(peak, problem.rows), jnp.zeros_like(problem.atol))
    return refined(integrate, sizes, blank(problem), problem.rtol, atol, budget(problem, settings))


def blank(problem: Problem) -> tuple[ShapeDtypeStruct, Report]:
    """The shapes of what `trajectory` returns."""
    like: Callable = lambda shape, dtype=problem.y0.dtype: ShapeDtypeStruct(shape, dtype)
    count, scalar = like((), jnp.int32), like(())
    report = Report(count, count, scalar, like(problem.y0.shape), scalar, count, scalar)
    return like(problem.ts.shape + problem.y0.shape), report


def budget(problem: Problem, settings: Settings) -> int:
    """The steps allowed to a derivative: it needs more than the state, and stops at outputs."""
    return min(4 * (settings.max_steps + problem.ts.size), 2**30)


def _integrate(march: March, atol: Array, budget: Array | int) -> tuple[Array, Report, Tally]:
    problem, ts = march.problem, march.problem.ts

    def step(state: tuple, ys: Array, live: Array) -> tuple[tuple, Array]:
        at, filled, tally = state
        after, stride, accepted, error = march.advance(at, atol, budget)
        due = lambda i: live & accepted & (i < ts.size) & (read(ts, i) <= stride.end)
        emit = lambda i, ys, live: (i + 1, write(ys, i, stride.arc.at(read(ts, i)), live))
        filled, ys = repeat(due, emit, filled, ys)
        return (after, filled, tally.after(after.y, error, accepted)), ys

    at = march.start()
    refused = (at.status == Status.STALLED) | (at.status >= Status.INCONSISTENT)
    filled = jnp.where(refused, 0, (ts == ts[0]).sum(dtype=jnp.int32))
    ys = jnp.where(jnp.arange(ts.size + 1)[:, None] < filled, problem.y0, jnp.nan)
    state = at, filled, Tally.of(problem.y0)
    (at, _, tally), ys = repeat(lambda state: state[0].running, step, state, ys)
    if march.settings.halts:
        ys = write(ys, ts.size - 1, at.y, at.status == Status.CONVERGED)
    return ys[:-1], march.verdict(at).report(tally.error.max(initial=0)), tally
