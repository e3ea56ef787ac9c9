"""The attempts of a dense solve, as iterations of one loop, so that each part compiles once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, if_any, where_needed
from fdiff._device.mesh import iterate, vary, varying
from fdiff._errors import Status
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import positive
from fdiff._solve.certificate import HASTY, THOROUGH
from fdiff._solve.dense import family, searches
from fdiff._solve.dense.equations import Equations, Fit, blank, equations_of
from fdiff._solve.dense.examine import Examined, ending, examine, examine_fit
from fdiff._solve.job import Job
from fdiff._solve.solution import Solution
from fdiff._tracing.closures import stage
from fdiff._tracing.scattered import scattered

# In order: undamped Newton; a trust-region search; another from the user's start; one from near the
# best point, which may be a saddle or too symmetric; and a return to it, to explain a failure.
_PLAIN, _FIRST, _SECOND, _NUDGED, _RETURN, _OVER = range(6)
# The relative perturbation of each unknown in the nudged attempt, which breaks any symmetry.
NUDGE = 0.03
# A longer search is usually diverging, and must leave steps for the next attempt. Minima get more
# than roots, for the sake of curved valleys. The last attempt has no such limit.
LONGEST_FOR_ROOT, _LONGEST = 300, 1000
# How many of the certificate's own Newton steps may follow one search.
POLISHES = 3


class _State(NamedTuple):
    attempt: Array
    polishes: Array
    # The point that best explains a failure, and its rank: the lower, the better.
    best: Array
    rank: Array
    hidden: Array
    # The last iteration's result. The next starts at its `z`, if it only polishes or returns.
    end: Solution


def _only_confirms(job: Job) -> bool:
    return job.radius is not None and job.isolated


def _guarded(job: Job, eq: Equations, s: _State, needed: Array) -> searches.End:
    """This attempt's trust-region search. Where it is not `needed`, it takes no step."""
    size = jnp.maximum(abs(s.best), NUDGE * abs(eq.origin))
    size = positive(size, jnp.minimum(positive(largest(size)), 1))
    x = jnp.where(s.attempt == _SECOND, eq.origin, eq.flat(job.start))
    x = jnp.where(s.attempt == _NUDGED, eq.clip(s.best + NUDGE * size * scattered(x)), x)
    second = s.attempt == _SECOND if eq.minimises else s.attempt > _FIRST
    # With more unknowns than data, scaling by column norms sends the weak unknowns far away.
    second ^= isinstance(eq, Fit) and eq.problem.f.result.size < x.size
    left, longest = job.max_steps - s.end.steps, _LONGEST if eq.minimises else LONGEST_FOR_ROOT
    most = jnp.where(s.attempt == _NUDGED, left, jnp.minimum(left, longest)) * needed
    report = lambda steps, r: job.report(s.end.steps + steps, r)
    return searches.guarded(eq, jnp.where(needed, x, s.end.z), most, second, report)


def _search(job: Job, eq: Equations, s: _State) -> searches.End:
    moves = (s.polishes == 0) & (s.attempt != _RETURN)
    most = (job.max_steps - s.end.steps) * (moves & (s.attempt == _PLAIN))
    report = lambda steps, r: job.report(s.end.steps + steps, r)
    if _only_confirms(job):
        return searches.plain(eq, s.end.z, most, report)
    if job.is_nest:
        return _guarded(job, eq, s, moves)
    needed, brief = moves & (s.attempt != _PLAIN), lambda end: end._replace(at=end.at.x)
    skipped = searches.End(s.end.z, jnp.int32(0), s.end.z, jnp.ones((), bool))
    far = if_any(needed, lambda: brief(_guarded(job, eq, s, needed)), skipped)
    end = searches.plain(eq, far.at, most, report)
    trial = jnp.where(far.finite, end.trial, far.trial)
    return searches.End(end.at, far.steps + end.steps, trial, far.finite & end.finite)


def _following(job: Job, s: _State, end: Solution, seen: Examined, improves: Array) -> Array:
    """The next attempt. It is the same one again if its answer is to be polished."""
    verdict, left = seen.verdict, end.steps < job.max_steps
    news = seen.met & (verdict.hidden > 2 * s.hidden).any()
    polish = ~verdict.regular & (verdict.unfinished | news) & (s.polishes < POLISHES) & left
    polish &= (s.attempt < _RETURN) & (verdict.isolated | ~end.converged)
    following = jnp.where(left | (s.attempt >= _NUDGED), s.attempt + 1, _RETURN)
    # At the limit of rounding, no other search can do better.
    over = end.converged | verdict.isolated & verdict.settled
    over |= (following == _RETURN) & improves | _only_confirms(job)
    return once(jnp.where(polish, s.attempt, jnp.where(over, _OVER, following)), end.steps)


def _turn(job: Job, eq: Equations, s: _State) -> _State:
    eq = eq.knowing(s.hidden)
    found = _search(job, eq, s)
    at, steps = eq.bent(found.at), s.end.steps + found.steps + (s.polishes > 0)
    seen = examine(job, eq, at, THOROUGH)
    end = ending(job, eq, found._replace(at=at, steps=steps), seen)
    rank = at.value if eq.minimises else 1 - seen.met.astype(at.x.dtype)
    rank = jnp.where((s.attempt == _PLAIN) & ~seen.met | (rank != rank), jnp.inf, rank)
    improves = rank <= s.rank
    attempt = _following(job, s, end, seen, improves)
    best, rank = choose(improves, (at.x, rank), (s.best, s.rank))
    z = jnp.where((attempt == s.attempt) & seen.verdict.unfinished, seen.verdict.x, end.z)
    end = end._replace(z=jnp.where(attempt == _RETURN, best, z))
    polishes = (s.polishes + 1) * (attempt == s.attempt)
    return _State(attempt, polishes, best, rank, seen.verdict.hidden, end)


def _attempts(job: Job) -> Solution:
    eq, none = equations_of(job), jnp.int32(0)
    start = eq.flat(job.start)
    attempt = none + (_FIRST if job.is_nest and not _only_confirms(job) else _PLAIN)
    unset: Any = dict.fromkeys(Solution._fields)
    brief = lambda z, steps: Solution(**unset | {"z": z, "steps": steps})
    unranked = jnp.full_like(start, jnp.inf, shape=())
    first = _State(attempt, none, start, unranked, jnp.zeros_like(start), brief(start, none))
    first = vary(first, varying(start))
    turn = stage(partial(_turn, job, eq), first)
    first = first._replace(end=jax.tree.map(partial(blank, start), turn.result.end))
    advance = lambda s: turn(s._replace(end=brief(s.end.z, s.end.steps)))
    return iterate(lambda s: s.attempt < _OVER, advance, first).end


def _hasty(job: Job) -> Solution:
    """Undamped Newton and a cheap, strict certificate. Rejected lanes get the full search."""
    eq = equations_of(job)
    found = searches.plain(eq, eq.flat(job.start), job.max_steps, lambda *_: None)
    at = eq.bent(found.at)
    if isinstance(eq, Fit) and eq.box is None:
        seen = examine_fit(eq, at, HASTY)
    else:  # A fit needs a tangent for each of its two kinds of terms.
        seen = examine(job, eq, at, HASTY._replace(tangents=1 + isinstance(eq, Fit)))
    end = ending(job, eq, found, seen, diagnosed=False)._replace(status=jnp.int32(Status.CONVERGED))
    return where_needed(~end.regular, _attempts, job, end)


def dense(job: Job) -> Solution:
    hasty = job.wide and job.check and job.isolated and not job.is_nest and job.radius is None
    return _shaped(job, (_hasty if hasty else _attempts)(job))


def as_it_is(job: Job) -> Solution:
    """Take the start as the answer without a check, and factor there for the derivative."""
    eq, no = equations_of(job), jnp.zeros((), bool)
    x = eq.flat(job.start)
    at = eq.bent(eq.linearize(x, abs(x) + eq.least))
    factors = eq.exact(at, eq.unit(at), False)[1] if job.isolated else family.inverse(eq, at, ~no)
    status = jnp.where(at.is_finite, Status.STALLED, Status.NON_FINITE).astype(jnp.int32)
    unknown = jnp.full_like(x, jnp.inf)
    end = Solution(x, no, status, no, jnp.int32(0), largest(at.r), x, unknown, unknown[0], at.side)
    return _shaped(job, end._replace(factors=factors if job.tools.form else None))


def _shaped(job: Job, end: Solution) -> Solution:
    shaped = equations_of(job).like.unravel
    return end._replace(
        z=shaped(end.z),
        side=None if end.side is None else shaped(end.side),
        trial=job.problem.unknowns(shaped(end.trial)),
        error=shaped(end.error),
        singular=end.accuracy == jnp.inf,
        leftover=None if end.leftover is None else job.problem.f.result.unravel(end.leftover),
    )
