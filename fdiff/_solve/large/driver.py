"""The attempts of a large solve, as iterations of one loop, so that each part compiles once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.operator import Conditioning
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.dense.driver import LONGEST_FOR_ROOT, NUDGE, POLISHES
from fdiff._solve.job import Job, status_of
from fdiff._solve.large.equations import Equations, equations_of
from fdiff._solve.large.examine import Examined, examine
from fdiff._solve.large.search import End, Manner, blank_leftover, search
from fdiff._solve.problem import free
from fdiff._solve.solution import Solution

# A quick search; one that goes on from there to the limit of rounding; a cautious one from the
# user's start; and one from beside the best point so far, which may be a saddle or too symmetric.
_QUICK, _THOROUGH, _CAUTIOUS, _NUDGED, _OVER = range(5)


class _State(NamedTuple):
    attempt: Array
    polishes: Array
    # The length of the certificate's last Newton step.
    length: Array
    # Where the next turn begins.
    start: Vector
    known: Conditioning
    leftover: Vector | None
    # The ending that best explains a failure, and its rank: the lower, the better.
    end: Solution
    rank: Array


def large(job: Job) -> Solution:
    eq = equations_of(job)
    if not job.judged:
        quick = Manner(False, False, False, False, not job.isolated)
        return unexamined(eq, search(eq, eq.start, eq.unknown(), job.max_steps, quick, job.report))
    return attempts(job, eq, retries=job.check and job.radius is None)


def on_trust(job: Job) -> Solution:
    """Take the start as the answer, without a check."""
    eq = equations_of(job)
    r, value = eq.evaluate(x := eq.start)
    side = eq.box.pressed(x, r) if eq.minimises else None
    finite = free(side, r, 0).finite() & jnp.isfinite(value)
    end = End(x, eq.unknown(), blank_leftover(eq), jnp.int32(0), x, finite)
    return unexamined(eq, end)


def unexamined(eq: Equations, end: End, evaluated: bool = True) -> Solution:
    """A failed result without a certificate. Active bounds are found only if `evaluated`."""
    x, no = end.x, jnp.zeros((), bool)
    side = x.full(0, jnp.int8) if eq.minimises and not eq.box.absent else None
    if evaluated and side is not None:
        side = eq.box.pressed(x, eq.evaluate(x)[0])
    broken = ~end.finite & (end.steps == 0)
    status = jnp.where(broken, Status.NON_FINITE, Status.STALLED).astype(jnp.int32)
    unknown, trial = jnp.full((), jnp.inf, x.dtype), eq.unknowns(end.trial)
    found = x, no, status, no, end.steps, unknown, trial, x.full(jnp.inf), unknown, side
    return Solution(*found, end.known, end.leftover, singular=no, isolated=no)


def attempts(job: Job, eq: Equations, retries: bool, undamped: Any = False) -> Solution:
    none, known, leftover = jnp.int32(0), eq.unknown(), blank_leftover(eq)
    blank = unexamined(eq, End(eq.start, known, leftover, none, eq.start, none == 0), False)
    first = _State(none, none, blank.residual, eq.start, known, leftover, blank, blank.residual)
    last = _NUDGED if retries else _THOROUGH
    return iterate(lambda s: s.attempt <= last, lambda s: _turn(job, eq, undamped, s), first).end


def _search(job: Job, eq: Equations, undamped: Any, s: _State) -> End:
    attempt, left = s.attempt, job.max_steps - s.end.steps
    limited = (attempt < _NUDGED) & (not eq.minimises)
    most = jnp.where(limited, jnp.minimum(left, LONGEST_FOR_ROOT), left)
    persistent = (attempt > _QUICK) | (not job.isolated)
    singular = not job.isolated and attempt != _THOROUGH
    how = Manner(persistent, attempt > _QUICK, attempt == _CAUTIOUS, undamped, singular)
    report = lambda steps, r: job.report(s.end.steps + steps, r)
    polished = End(s.start, s.known, s.leftover, jnp.int32(1), s.start, jnp.ones((), bool))
    return when(s.polishes == 0, lambda: search(eq, s.start, s.known, most, how, report), polished)


def _turn(job: Job, eq: Equations, undamped: Any, s: _State) -> _State:
    found = _search(job, eq, undamped, s)
    seen = examine(job, eq, found, jnp.where(s.polishes > 0, s.length, jnp.inf))
    end = _ending(job, eq, found._replace(steps=s.end.steps + found.steps), seen)
    verdict, left = seen.verdict, end.steps < job.max_steps
    polish = ~verdict.regular & verdict.unfinished & (s.polishes < POLISHES) & left
    polish &= verdict.isolated | ~end.converged & ~seen.singular
    # At the limit of rounding, no other search can do better.
    over = verdict.converged | verdict.isolated & verdict.settled | ~left
    # A point that only has a small residual may still be certified after more steps.
    over |= (end.converged | s.end.converged) & (seen.singular | (s.attempt > _QUICK))
    over |= ~found.finite & (end.steps == 0)
    attempt = once(jnp.where(polish, s.attempt, jnp.where(over, _OVER, s.attempt + 1)), end.steps)

    rank = seen.value if eq.minimises else 1 - seen.met.astype(seen.value.dtype)
    improves = end.converged | ~s.end.converged & ((s.attempt <= _THOROUGH) | (rank < s.rank))
    end, rank = choose(improves, (end, rank), (s.end._replace(steps=end.steps), s.rank))
    size = abs(end.z).at_least(abs(eq.origin) * NUDGE)
    size = size.positive_or(jnp.minimum(nonzero(size.largest()), 1))
    start = choose(attempt == _NUDGED, end.z + size * size.scattered() * NUDGE, found.x)
    start = choose(polish, verdict.x, choose(attempt == _CAUTIOUS, eq.origin, eq.box.clip(start)))
    known = choose(polish | (attempt == _THOROUGH), seen.known, eq.unknown())
    polishes = (s.polishes + 1) * polish
    return _State(attempt, polishes, seen.length, start, known, seen.leftover, end, rank)


def _ending(job: Job, eq: Equations, found: End, seen: Examined) -> Solution:
    verdict = seen.verdict
    converged = verdict.converged | seen.member
    z = choose(converged, choose(verdict.isolated, verdict.x, eq.admissible(found.x)), found.x)
    if job.radius is not None:
        converged &= ~abs(job.problem.unknowns(z) - job.start).exceeds(job.radius)
    status = status_of(
        converged=converged,
        singular=seen.met & ~verdict.isolated,
        convex=seen.convex,
        finite=found.finite | seen.met,
        out_of_steps=(found.steps >= job.max_steps) & ~seen.met,
    )
    trial = eq.unknowns(found.trial)
    reached = z, converged, status, verdict.regular, found.steps, seen.residual, trial
    known = verdict.error, verdict.accuracy, seen.side, seen.known, seen.leftover
    return Solution(*reached, *known, singular=seen.singular, isolated=verdict.isolated)
