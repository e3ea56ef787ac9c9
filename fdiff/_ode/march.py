"""One adaptive step forward in time, which ends early at a crossing."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, read, when
from fdiff._errors import Status
from fdiff._ode.crossing import Approach, Passage, cross
from fdiff._ode.detail import Sight, first_missed, sight
from fdiff._ode.explicit import explicit
from fdiff._ode.gauge import DEPTH, SHARE, Gauge, Surprises, lowered, nothing, rounding
from fdiff._ode.problem import GRAZING, MOVING_JUMP, RUNNING, Problem, Report
from fdiff._ode.search import Found, Point, Survey, search
from fdiff._ode.steps import Arc, Equation, Step, is_brief, shortest, stopped
from fdiff._ode.stiff import STIFF
from fdiff._ode.system import Crossing, Mode, System
from fdiff._ode.tableaux import DOP853, TSIT5
from fdiff._ode.watch import is_torn, watch_for
from fdiff._switch.decisions import FEW
from fdiff._tracing.packing import overlaid

METHODS = {"tsit5": explicit(TSIT5), "dop853": explicit(DOP853), "stiff": STIFF}
# Steps that end on a crossing do not count towards `max_steps`. Their own limit is this, or
# `max_steps` if that is larger.
MAX_CROSSINGS = 1_000_000
# An error norm below `_BLIND_EXCESS` says nothing about what lies ahead, such as a pulse, so the
# step size may then not grow beyond `_BLIND_SHARE` of the span.
_BLIND_EXCESS, _BLIND_SHARE = 1e-6, 1 / 32
# With levels or steep arguments, the first step is at most `_FIRST_SHARE` of the span, to be
# shorter than their periods. A step that may hide a crossing is cut to `_DOUBTFUL_SHARE` of itself.
_FIRST_SHARE, _DOUBTFUL_SHARE = 1.1e-5, 0.45
# The time scale of a state that is zero, as a share of the span.
_UNKNOWN_SCALE = 1e-4
# Chattering is more than `_STREAK` crossings in a row, beyond one for each level, each within
# `_INSTANT` minimum steps of the last.
_STREAK, _INSTANT = 100, 8
# In exponential decay the slope goes as the value, and on a parabola as its square root. This
# exponent lies halfway, and so tells them apart.
_FADES = 0.75
# Measuring the rate's rounding error takes extra evaluations, so it is done only once in this many
# steps, and in every brief step.
_MEASURED = 32


class Course(NamedTuple):
    """What a system with crossings remembers from step to step.

    After a step that was not finite, perhaps from a branch frozen beyond its switch, the next is
    `thawed`. `streak` counts crossings at one instant. A crossing before the time `outset` only
    means that the run began on a switch. `longest` is the longest step, and `error` the largest
    local error of the user's state, scaled down as it decays.
    """

    slack: Array
    thawed: Array
    longest: Array
    error: Array
    outset: Array
    streak: Array
    crossings: Array
    events: Array


class Cursor(NamedTuple):
    """All that the next step depends on.

    `slope` is the rate at `y`, if it can be reused. `output` indexes the next output time.
    """

    t: Array
    y: Array
    slope: Array | None
    h: Array
    mode: Mode
    output: Array | None
    accepted: Array
    steps: Array
    status: Array
    course: Course | None
    gauge: Gauge | None

    @property
    def running(self) -> Array:
        return self.status == RUNNING

    def report(self, residual: Array) -> Report:
        events = self.course.events if self.course else jnp.int32(0)
        gauge = self.gauge if self.gauge and self.gauge.surprises else None
        return Report(self.status, self.steps, self.t, self.y, residual, events, self.h, gauge)


class Stride(NamedTuple):
    """An attempted step. It is valid up to the time `end`, where it may have `crossed`."""

    arc: Arc
    mode: Mode
    end: Array
    y: Array
    crossed: Array | None
    crossing: Crossing | None


def time_scale(problem: Problem, slope: Array) -> Array:
    """The time in which the user's state would change by its own size."""
    y0, slope = problem.y0[: problem.atol.size], slope[: problem.atol.size]
    scale = problem.atol + problem.rtol * jnp.abs(y0)
    size, speed = (jnp.abs(x / scale).max(initial=0) for x in (y0, slope))
    span = jnp.where(jnp.isfinite(problem.span), problem.span, 1)
    return jnp.where(size > 1, jnp.fmin(size / speed, span), span * _UNKNOWN_SCALE)


def outset(problem: Problem, slope: Array) -> Array:
    """For how long rounding may keep a start, or a restart from an event, on a switch."""
    t0 = problem.ts[0]
    return 16 * jnp.finfo(t0.dtype).eps * jnp.maximum(jnp.abs(t0), time_scale(problem, slope))


class March:
    """Steps through a system. `linearised` is the one whose derivative is being taken, if any."""

    def __init__(self, system: System, linearised: System | None = None) -> None:
        self.system, self.linearised, self.problem = system, linearised, system.problem
        self.settings, self.method = system.settings, METHODS[system.settings.method]
        self.is_guarded = linearised is not None and self.settings.locates
        self.watch = watch_for(linearised) if linearised and self.is_guarded else None

    def start(self) -> Cursor:
        system, problem, ts = self.system, self.problem, self.problem.ts
        t, y, zero = ts[0], problem.y0, jnp.int32(0)
        mode = system.natural(problem.piece_after(t))
        slope = system.slope(y, t, mode)
        if system.algebraic is not None and system is not system.base:
            # A tangent that stands for rounding errors need not meet the algebraic equations.
            misses = overlaid(jnp.where(system.algebraic, slope, 0), 0 * problem.atol)
            y += system.divided(y, t, mode, problem.parameters, misses)
        in_order = (ts[1:] >= ts[:-1]).all() & ~jnp.isnan(problem.jumps).any()
        refusal = zero if problem.refusal is None else problem.refusal
        status = first_of(
            (~in_order | ~jnp.isfinite(t), Status.STALLED),
            (~jnp.isfinite(y).all(), Status.NON_FINITE),
            (refusal != Status.CONVERGED, refusal),
            (problem.span == 0, Status.CONVERGED),
            (~jnp.isfinite(slope).all(), Status.NON_FINITE),
        )
        h, course = time_scale(problem, slope) * problem.rtol**0.2, None  # Of order 5.
        if system.crosses:
            slack = jnp.full_like(mode.cells, -1)
            error, clear = jnp.zeros_like(problem.atol), t + outset(problem, slope)
            course = Course(slack, jnp.bool(False), h, error, clear, zero, zero, zero)
        span = jnp.where(jnp.isfinite(problem.span), problem.span, 100 * h)
        if system.levels:
            seen = system.base.reading(y[: system.width], t, mode, problem.parameters)
            mode = mode._replace(cells=seen.cell)
        if system.levels or system.marked().size:
            h = jnp.minimum(h, _FIRST_SHARE * span)
        reused = slope if self.method is not STIFF and not system.crosses else None
        output = (ts == t).sum(dtype=jnp.int32) if ts.size > 2 and system.is_forced else None
        gauge = self._first_gauge(slope * span) if self.settings.gauged else None
        return Cursor(t, y, reused, h, mode, output, zero, zero, status, course, gauge)

    def _first_gauge(self, reach: Array) -> Gauge:
        """An element that starts at zero gets the lowest floor, since it may grow exponentially.

        In a large state that would resolve the leading edge of every front, so there it is assumed
        to grow to its `reach`, the initial slope times the span.
        """
        problem, floor, width = self.problem, self.problem.atol, self.system.width
        peak, yes = jnp.abs(problem.y0[:width]), jnp.bool(True)
        if problem.gauge:
            return problem.gauge._replace(peak=peak)
        wanted = SHARE * problem.rtol * jnp.abs(reach[:width]) * (problem.charge is None)
        wanted = lowered(floor, wanted) if width > FEW else nothing(floor)
        floor = jnp.where(peak == 0, jnp.minimum(floor, wanted), floor)
        depth = jnp.asarray(0 if self.system.base.follows_state.any() else DEPTH, floor.dtype)
        return Gauge(floor, 0 * floor, peak, depth, yes, Surprises(peak < 0, ~yes, ~yes, ~yes))

    def advance(
        self, at: Cursor, atol: Array, budget: Array | int
    ) -> tuple[Cursor, Stride, Array, Array]:
        """The next cursor, the step that was tried, whether it was accepted, and its error."""
        problem, course, system = self.problem, at.course, self.system
        if at.gauge:
            own = at.gauge.atol(at.y[: system.width], problem.rtol, is_brief(at.t, at.h))
            atol = overlaid(atol, own)
        mode = at.mode.thawed(course.thawed) if course else at.mode
        arc, equation, step = self._attempt(at, mode, atol)
        excess = equation.excess(step.error, at.y, step.end)
        stride, found = Stride(arc, at.mode, arc.t1, arc.y1, None, None), None
        if course:
            stride, found, excess = self._cut(at, stride, equation, step, excess)
        seen = sight(system, arc, mode, equation) if system.marked().size else None
        accepted, h, failures = self._judged(at, arc, excess, seen, found)
        output = at.output
        if output is not None:
            end = jnp.where(accepted, stride.end, -jnp.inf)
            output, missed = first_missed(system, output, arc, end, mode, equation, step)
            again = jnp.minimum(read(problem.ts, output) - at.t, 0.9 * (arc.t1 - arc.t0))
            h, accepted = jnp.where(missed, again, h), accepted & ~missed
            output = choose(accepted, output, at.output)

        slope = None if at.slope is None else step.slope
        t, y, slope = choose(accepted, (stride.end, stride.y, slope), (at.t, at.y, at.slope))
        stuck = ~(excess <= 1) & ~(arc.t1 - arc.t0 > 2 * shortest(at.t))
        spent = at.steps + 1 - (course.crossings if course else 0) >= budget
        arrived = accepted & (stride.end >= problem.ts[-1]), Status.CONVERGED
        status = first_of(*failures, arrived, *stopped(excess, stuck, spent))
        gauge = at.gauge and self._gauged(at, mode, arc.t1 - arc.t0, equation, step, seen)
        if gauge and gauge.surprises:
            made = arc._replace(y1=y).head(system.width)
            gauge = gauge.watched(made, accepted, problem.ts[0], problem.rtol)
            y = overlaid(y, gauge.disturbed(made.y1, made.y0))
        gauge = gauge and gauge.after(y[: system.width])
        counts = at.accepted + accepted, at.steps + 1
        after = Cursor(t, y, slope, h, at.mode, output, *counts, status, course, gauge)
        if course and found:
            after = after._replace(course=self._updated(after, arc, step, found, excess, accepted))
            after, stride = self._crossed(at, after, stride, found, atol, accepted)
        if self.watch:
            reach = found.before.theta if found else jnp.ones_like(h)
            torn = is_torn(self.watch, system, arc, at.mode, reach, accepted)
            after = after._replace(status=jnp.where(torn, MOVING_JUMP, after.status))
        return after, stride, accepted, step.error

    def _updated(
        self, after: Cursor, arc: Arc, step: Step, found: Found, excess: Array, accepted: Array
    ) -> Course:
        course, algebraic = after.course, self.problem.algebraic
        assert course is not None
        error, fading = jnp.abs(step.error[: course.error.size]), _fading(arc, course.error.size)
        if algebraic is not None:  # An algebraic variable keeps no earlier error.
            fading = jnp.where(algebraic, 0, fading)
        return course._replace(
            slack=jnp.where(accepted, found.survey.slack, course.slack),
            thawed=~accepted & (course.thawed | jnp.isinf(excess)),
            longest=jnp.maximum(course.longest, after.t - arc.t0),
            error=jnp.where(accepted, jnp.maximum(course.error * fading, error), course.error),
        )

    def _cut(
        self, at: Cursor, stride: Stride, equation: Equation, step: Step, excess: Array
    ) -> tuple[Stride, Found, Array]:
        """The step cut back to its first crossing, what the search found, and the error norm."""
        arc, found = stride.arc, self._found(at, stride.arc, excess <= 1)
        past = found.after
        # For a switch in time, evaluate the dense output at the rounded time.
        timed = ~(found.crossed & self.system.base.follows_state).any()
        y = jnp.where(timed, arc.at(past.t), overlaid(arc.part_way(past.theta), past.y))
        found = found._replace(after=past._replace(y=y[: past.y.size]))
        # What the frozen rate does beyond the switch must not loosen the tolerance.
        kept = jnp.maximum(excess, equation.excess(step.error, at.y, y))
        excess = jnp.where(found.survey.undefined, jnp.inf, jnp.where(excess <= 1, kept, excess))
        return stride._replace(end=past.t, y=y), found, excess

    def _judged(
        self, at: Cursor, arc: Arc, excess: Array, seen: Sight | None, found: Found | None
    ) -> tuple[Array, Array, list[tuple[Array, int]]]:
        """Whether the step is accepted, the next one's size, and what may end the run."""
        accepted, taken, failures = excess <= 1, arc.t1 - arc.t0, list[tuple[Array, int]]()
        h = taken * self.method.growth(excess)
        blind = jnp.minimum(h, jnp.maximum(taken, _BLIND_SHARE * self.problem.span))
        h = jnp.where(excess < _BLIND_EXCESS, blind, h)
        if seen:
            h, accepted = jnp.minimum(h, taken * seen.growth), accepted & ~seen.hides
            failures += [(seen.peak, Status.STALLED)]
            failures += [(accepted & seen.step, MOVING_JUMP)] * self.is_guarded
        if at.course and found:
            # A level that touches its bound is doubtful at any step size, so retries have a floor.
            survey, least = found.survey, jnp.finfo(h.dtype).eps ** 0.5 * at.course.longest
            doubted = survey.doubtful & (taken > jnp.maximum(least, 4 * shortest(at.t)))
            failures += [(lost := accepted & ~doubted & survey.lost, Status.CHATTERING)]
            h = jnp.minimum(h, taken * jnp.where(doubted, _DOUBTFUL_SHARE, survey.growth))
            accepted &= ~doubted & ~lost
        return accepted, h, failures

    def _gauged(
        self, at: Cursor, mode: Mode, h: Array, equation: Equation, step: Step, seen: Sight | None
    ) -> Gauge:
        """The gauge after this step. A derivative reuses the noise measured for the solution."""
        gauge, width = at.gauge, self.system.width
        assert gauge is not None
        brief, own = is_brief(at.t, h), at.y[:width]
        gauge = gauge.freed(step.error[:width], brief, self.problem.atol)
        if self.problem.gauge:
            return gauge
        # Allowing for rounding in a pulse that the time cannot resolve would give a wrong area.
        sharp = ~seen.blurred if seen else True
        due = sharp & (brief | (at.steps % _MEASURED == _MEASURED - 1))
        point = own, at.t, mode, self.problem.parameters
        noise = h * when(due, lambda: rounding(self.system.base.staged, *point), 0 * own)
        tolerance = equation.tolerance(at.y, at.y)[:width]
        if step.spread is not None and step.noise is not None:
            damped = noise * (tolerance / step.spread[:width])
            sound = sharp & (equation.excess(step.error, at.y, step.end) <= 1)
            noise = jnp.maximum(damped, jnp.where(sound, step.noise[:width], 0))
        if self.settings.roundoff:  # Coarse arithmetic is no excuse for missing a given `rtol`.
            noise *= jnp.minimum(self.problem.rtol / self.settings.noise, 1)
        return gauge.raised(noise, tolerance)

    def _attempt(self, at: Cursor, mode: Mode, atol: Array) -> tuple[Arc, Equation, Step]:
        system, problem = self.system, self.problem
        stop = jnp.minimum(problem.end_of(mode.piece), problem.ts[-1])
        h = at.h if problem.max_step is None else jnp.minimum(at.h, problem.max_step / 1.01)
        h = jnp.maximum(h, shortest(at.t))
        t1 = jnp.where(at.t + 1.01 * h < stop, at.t + h, stop)
        equation = Equation(
            lambda y, u, *_: system.slope(y, jnp.minimum(at.t + u, t1), mode),
            lambda y: system.charge(y, problem.parameters),
            lambda: system.pencil(at.y, at.t, mode),
            at.t,
            at.y.size,
            problem.rows,
            problem.rtol,
            atol,
            self.settings.roundoff,
            system.algebraic,
            gauged=self.settings.gauged,
            own=lambda y, u: system.base.slope(y, jnp.minimum(at.t + u, t1), mode),
        )
        step = self.method.step(equation, at.y, t1 - at.t, at.slope)
        return Arc(at.t, t1, at.y, step.end, step.bend), equation, step

    def _found(self, at: Cursor, arc: Arc, wanted: Array) -> Found:
        assert at.course is not None
        if self.system.levels:
            return search(self.system, arc, at.mode, at.course.slack, wanted)
        none, no, one = at.mode.cells, jnp.bool(False), jnp.ones_like(at.t)
        end = Point(one, arc.t1, arc.y1[: self.system.width], none, none, none)
        return Found(end, end, none > 0, Survey(no, no, no, jnp.inf * one, none, none, none))

    def _crossed(
        self,
        at: Cursor,
        after: Cursor,
        stride: Stride,
        found: Found,
        atol: Array,
        accepted: Array,
    ) -> tuple[Cursor, Stride]:
        """The cursor on the far side of the crossing at the end of the step, if there is one."""
        system, problem, course, arc = self.system, self.problem, after.course, stride.arc
        assert course is not None
        located = found.crossed.any()
        declared = ~located & (stride.end >= problem.end_of(at.mode.piece))
        arrived = stride.end >= problem.ts[-1]
        due = accepted & (located | declared) & (~arrived | self.settings.halts)
        outset = located & (stride.end <= course.outset)
        scales = course.error, course.longest, atol
        way = Approach(arc, at.mode, found, stride.y, *scales, declared, outset)
        no, none = jnp.bool(False), jnp.zeros(system.events, bool)
        still = Crossing(
            at.mode, at.mode, 0 * found.after.y, 0 * at.h, 0 * at.h, jnp.int32(0), no, none
        )
        stay = Passage(still, after.y, course.slack, no, no)
        passage = when(due, lambda: cross(system, self.linearised, bool(self.watch), way), stay)
        halted = passage.crossing.fired.any() & self.settings.halts
        crossed = due & (~arrived | halted)
        passage = choose(crossed, passage, stay) if self.settings.halts else passage

        at_once = stride.end - arc.t0 <= _INSTANT * shortest(at.t)
        streak = jnp.where(accepted & ~at_once, 0, course.streak + crossed)
        events = course.events + passage.crossing.fired.sum(dtype=jnp.int32)
        course = course._replace(
            slack=passage.slack, streak=streak, crossings=course.crossings + crossed, events=events
        )
        status = first_of(
            (passage.grazes, GRAZING),
            (~jnp.isfinite(passage.y).all(), Status.NON_FINITE),
            (halted, Status.CONVERGED),
            (passage.chatters | (streak > _STREAK + system.levels), Status.CHATTERING),
            (course.crossings > max(self.settings.max_steps, MAX_CROSSINGS), Status.MAX_STEPS),
        )
        # A step cut short by a declared jump is no reason to shrink the next, and one cut in its
        # first half by a located crossing is no reason to grow it.
        h = jnp.where(declared, jnp.maximum(after.h, at.h), after.h)
        h = jnp.where(located & ~outset & (found.after.theta < 0.5), jnp.minimum(h, at.h), h)
        after = after._replace(
            y=passage.y,
            h=jnp.where(crossed, h, after.h),
            mode=passage.crossing.after,
            status=jnp.where(crossed & (status != RUNNING), status, after.status),
            course=course,
        )
        return after, stride._replace(crossed=crossed, crossing=passage.crossing)

    def verdict(self, at: Cursor) -> Cursor:
        """The cursor at the end of a run, failed if it has not met the events that it should."""
        expected = self.problem.events
        if at.course is None or not self.system.events:
            return at
        if expected is None:
            wrong, code = (at.course.events == 0) & self.settings.halts, Status.NO_EVENT.value
        else:
            wrong, code = (expected >= 0) & (at.course.events != expected), GRAZING
        return at._replace(
            status=jnp.where((at.status == Status.CONVERGED) & wrong, code, at.status)
        )


def _fading(arc: Arc, size: int) -> Array:
    """The factor by which each element, and so its error, has decayed exponentially; else 1."""
    arc = arc.head(size)
    first, last = arc.slopes()
    ratio, slowing = arc.y1 / arc.y0, last / first
    return jnp.where((ratio < 1) & (slowing > 0) & (slowing < ratio**_FADES), ratio, 1)


def first_of(*cases: tuple[Array, Array | int]) -> Array:
    """The status of the first case that holds, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status
