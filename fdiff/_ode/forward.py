"""The solution at the output times."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._loop.buffers import repeat, write
from fdiff._ode.gauge import SHARE, Gauge, Surprises, lowered, nothing
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import Problem, Report, Settings
from fdiff._ode.refinement import Tally, first_atol, refined, sizes_of
from fdiff._ode.system import Lifted, system_of
from fdiff._tracing.packing import overlaid

# The integration is repeated if a floor allowed a local error above `_SLACK` times `rtol` of the
# element's peak. A coarse pass overestimates peaks, so there may be up to `_PASSES` passes.
_SLACK, _PASSES = 4, 5


def trajectory(problem: Problem, settings: Settings) -> tuple[Array, Report]:
    """A row for each of `problem.ts`, NaN where it was not reached."""
    system = system_of(problem, settings, problem.order)
    march = March(system, system.below if isinstance(system, Lifted) else None)
    like = blank(problem, settings)
    if not problem.order:
        if settings.gauged and not problem.gauge:
            return _until_gauged(march, like)
        return _integrate(march, march.start(), problem.atol, settings.max_steps)[:2]
    integrate = lambda atol, budget: _integrate(march, march.start(), atol, budget)
    # The first row is the user's state, for which `atol` means what it says.
    sizes = lambda peak: overlaid(sizes_of(problem, peak, peak), jnp.zeros_like(problem.atol))
    return refined(
        integrate, sizes, like, problem.rtol, first_atol(problem), budget(problem, settings)
    )


def _until_gauged(march: March, like: tuple) -> tuple[Array, Report]:
    """The integration is repeated if one of the gauge's guesses proves wrong."""
    problem, first = march.problem, march.start()

    def again(state: tuple, kept: tuple, live: Array) -> tuple[tuple, tuple]:
        count, _, gauge = state
        start = first._replace(gauge=gauge, status=jnp.where(live, first.status, Status.STALLED))
        ys, report, tally = _integrate(march, start, problem.atol, march.settings.max_steps)
        going, following = _revised(problem, gauge, report, tally)
        found = choose(gauge.surprises.tests, _confirmed(problem, kept, ys), (ys, report))
        return (count + 1, going, following), choose(live, found, kept)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    state = jnp.int32(0), jnp.bool(True), first.gauge
    return repeat(lambda state: state[1] & (state[0] < _PASSES), again, state, zeros)[1]


def _revised(problem: Problem, gauge: Gauge, report: Report, tally: Tally) -> tuple[Array, Gauge]:
    """Whether another pass must follow the one that began with `gauge`, and the gauge for it."""
    seen, lowest = report.gauge, nothing(problem.atol)
    assert seen is not None
    _, revived, seeded, tested = seen.surprises
    allowed = _SLACK * problem.rtol * seen.peak + seen.noise
    lower = lowered(problem.atol, SHARE * problem.rtol * seen.peak)
    floor = jnp.where(gauge.guessed, seen.floor, gauge.floor)
    coarse = ((tally.error > allowed) & (floor > allowed) & (floor > lower) & (allowed > 0)).any()
    seeds = seeded & (gauge.peak == 0)
    unseen = (seeds & (gauge.floor > lowest)).any()
    finer = coarse | unseen | revived & (gauge.depth > 0)
    # In float64 the lowest floor is far above underflow, so a seed has its digits there.
    underflowed = revived | seeded & (lowest.dtype != jnp.float64)
    underflowed |= seen.has_underflowed(report.y, problem.rtol)
    tests = ~finer & underflowed & (report.status == Status.CONVERGED)
    following = gauge._replace(
        floor=jnp.minimum(floor, jnp.where(seeds, lowest, lower)),
        guessed=gauge.guessed & (~coarse | unseen),
        depth=gauge.depth * ~revived,
        surprises=gauge.surprises._replace(tests=tests),
    )
    return (finer | tests) & ~tested & (report.status != Status.MAX_STEPS), following


def _confirmed(problem: Problem, found: tuple, disturbed: Array) -> tuple[Array, Report]:
    """The solution that was `found`, failed from the time at which the `disturbed` one departs."""
    ys, report = found
    assert report.gauge is not None
    # Two runs with different steps differ by their global errors, which are far above `rtol`.
    allowed = problem.rtol**0.5 * report.gauge.peak + report.gauge.noise + problem.atol
    agree = jnp.abs(disturbed - ys) <= allowed
    first = jnp.where(agree.all(1), len(ys), jnp.arange(len(ys))).min()
    lost = report.gauge._replace(surprises=report.gauge.surprises._replace(tests=np.True_))
    failure = report._replace(
        status=jnp.int32(Status.STALLED), t=read(problem.ts, first), gauge=lost
    )
    ys = jnp.where(jnp.arange(len(ys))[:, None] < first, ys, jnp.nan)
    return ys, choose(first < len(ys), failure, report)


def blank(problem: Problem, settings: Settings) -> tuple[ShapeDtypeStruct, Report]:
    """The shapes of what `trajectory` returns."""
    like: Callable = lambda shape, dtype=problem.y0.dtype: ShapeDtypeStruct(shape, dtype)
    count, scalar = like((), jnp.int32), like(())
    each = like(problem.atol.shape)
    surprises = Surprises(like(each.shape, bool), *[flag := like((), bool)] * 3)
    is_first = settings.gauged and not problem.gauge
    gauge = Gauge(each, each, each, scalar, flag, surprises) if is_first else None
    report = Report(count, count, scalar, like(problem.y0.shape), scalar, count, scalar, gauge)
    return like(problem.ts.shape + problem.y0.shape), report


def budget(problem: Problem, settings: Settings) -> int:
    """The steps allowed to a derivative: it needs more than the state, and stops at outputs."""
    return min(4 * (settings.max_steps + problem.ts.size), 2**30)


def _integrate(
    march: March, at: Cursor, atol: Array, budget: Array | int
) -> tuple[Array, Report, Tally]:
    problem, ts = march.problem, march.problem.ts

    def step(state: tuple, ys: Array, live: Array) -> tuple[tuple, Array]:
        at, filled, tally = state
        after, stride, accepted, error = march.advance(at, atol, budget)
        due = lambda i: live & accepted & (i < ts.size) & (read(ts, i) <= stride.end)
        emit = lambda i, ys, live: (i + 1, write(ys, i, stride.arc.at(read(ts, i)), live))
        filled, ys = repeat(due, emit, filled, ys)
        return (after, filled, tally.after(after.y, error, accepted)), ys

    refused = (at.status == Status.STALLED) | (at.status >= Status.INCONSISTENT)
    filled = jnp.where(refused, 0, (ts == ts[0]).sum(dtype=jnp.int32))
    ys = jnp.where(jnp.arange(ts.size + 1)[:, None] < filled, problem.y0, jnp.nan)
    state = at, filled, Tally.of(problem.y0)
    (at, _, tally), ys = repeat(lambda state: state[0].running, step, state, ys)
    if march.settings.halts:
        ys = write(ys, ts.size - 1, at.y, at.status == Status.CONVERGED)
    return ys[:-1], march.verdict(at).report(tally.error.max(initial=0)), tally
