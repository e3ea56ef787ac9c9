"""From the end of a dense search to the certificate's verdict on it."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._jaxpr.simplify import simplified
from fdiff._linalg.direct import LU, Augmented, Factors
from fdiff._linalg.factors import times
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import positive
from fdiff._solve import certificate, sampling
from fdiff._solve.certificate import Candidate, Certificate, Effort
from fdiff._solve.dense import family
from fdiff._solve.dense.equations import Equations, Fit, Model
from fdiff._solve.dense.searches import End
from fdiff._solve.job import Job, status_of
from fdiff._solve.solution import Solution
from fdiff._solve.tolerance import ROUNDINGS, ZERO
from fdiff._tracing.closures import stage


class Examined(NamedTuple):
    verdict: Certificate
    factors: Factors
    # The residuals of a fit that its solution leaves.
    leftover: Array | None
    # Whether the equations are met, to rounding or the tolerance, whatever the certificate says.
    met: Array
    # Whether a bound is weakly active: its multiplier is within rounding of zero.
    touches: Array | None
    # The rounding error of each equation.
    noise: Any = None


def examine(job: Job, eq: Equations, at: Model, effort: Effort) -> Examined:
    unit, n, tolerance = eq.unit(at), len(at.x), eq.tolerance
    z, factors = eq.exact(at, unit, definite=job.check)
    held = None if at.side is None else jnp.pad(at.side != 0, (0, len(z) - n))
    solve = lambda rows: factors.solve(rows if held is None else jnp.where(held, 0, rows))

    def moved(change: Array) -> Array:
        if eq.box is None:
            return z + change
        x, rest = jnp.split(z + change, [n])
        return jnp.concatenate([jnp.where(eq.clip(x) == x, x, eq.clip(at.x - change[:n])), rest])

    condition = stage(partial(simplified, eq.condition), z)
    sample = sampling.sampler(eq.problem, condition, effort.draws)
    widest = jnp.maximum(abs(eq.origin), 1)
    candidate = Candidate(z, solve, moved, partial(eq.terms, at), unit, widest)
    seen, rows, better = certificate.evidence(sample, candidate, effort.tangents, job.is_nest)
    # Remove the scales inferred earlier: the tolerance follows only the noise at this point.
    seen = seen._replace(unit=jnp.maximum(seen.unit - eq.hidden, abs(at.x)))
    # The rounding of a root's multipliers reaches every unknown, however small its own terms are.
    reached = unit if eq.problem.eq is None else jnp.fmax(unit, seen.unit)
    factors = factors._replace(columns=reached) if isinstance(factors, LU) else factors
    verdict = _within_bounds(eq, reached, certificate.judge(seen, tolerance, effort.margin))
    noise = abs(rows[-1, :n]) + abs(rows[-2, :n])
    touches = None if held is None else (held[:n] & (abs(rows[0, :n]) <= noise)).any()
    slack = eq.slack(at, tolerance.loose * (abs(at.x) + ZERO * unit))
    met = (abs(at.r) <= positive(ROUNDINGS * noise + slack, 0)).all()
    if not job.isolated:
        verdict = choose(verdict.isolated, verdict, family.towards(eq, at, unit, verdict))
    leftover = jnp.where(verdict.isolated, better, z)[n:] if len(z) > n else None
    return Examined(verdict, factors, leftover, met, touches, noise)


def examine_fit(eq: Fit, at: Model, effort: Effort) -> Examined:
    """A test on the residuals alone, which costs a third as much in a wide batch.

    It misses half of the Hessian's change, and bounds that by the condition number. So it accepts
    only a fit that is well conditioned and has small residuals.
    """
    unit, n, (s, _, jacobian) = eq.unit(at), len(at.x), at.factors
    _, factors = eq.exact(at, unit)
    assert isinstance(factors, Augmented)
    inverse = factors.hessian.solve(jacobian)
    terms = lambda sizes: times(abs(jacobian), sizes) / n
    solve, widest = lambda rows: times(rows, inverse), jnp.maximum(abs(eq.origin), 1)
    candidate = Candidate(at.x, solve, at.x.__add__, terms, unit, widest)
    sample = sampling.sampler(eq.problem, stage(eq.residuals, at.x), effort.draws)
    seen = certificate.evidence(sample, candidate, effort.tangents, looped=False)[0]
    condition = seen.condition.max()
    misfit = jnp.sqrt(2 * at.value) / (eq.sizes(at) * unit).max()
    drift, sensitivity = seen.drift * (1 + condition * misfit), seen.sensitivity * condition
    seen = seen._replace(drift=drift, sensitivity=sensitivity)
    verdict = certificate.judge(seen, eq.tolerance, effort.margin)
    return Examined(verdict, factors, s, verdict.converged, None)


def _within_bounds(eq: Equations, unit: Array, verdict: Certificate) -> Certificate:
    """Reject the answer if clipping it, or zeroing the multipliers of `eq`, moves it too far."""
    if eq.box is None and eq.problem.eq is None:
        return verdict
    x = eq.admissible(verdict.x)
    kept = (abs(x - verdict.x) <= jnp.maximum(verdict.error, eq.tolerance.floor(x, unit))).all()
    verdict = verdict._replace(x=x, accuracy=jnp.where(kept, verdict.accuracy, jnp.inf))
    return verdict._replace(converged=verdict.converged & kept, regular=verdict.regular & kept)


def ending(job: Job, eq: Equations, end: End, seen: Examined, diagnosed: bool = True) -> Solution:
    """The search's result. If `diagnosed` is false, the status of a failure is arbitrary."""
    at, verdict, convex = end.at, seen.verdict, jnp.ones((), bool)
    converged, factors = verdict.converged, seen.factors
    x = jnp.where(converged, verdict.x, at.x)
    if eq.minimises and diagnosed:
        convex = when(~verdict.isolated, lambda: family.is_convex(eq, at, seen.noise), convex)
    if not job.isolated:
        factors = family.inverse(eq, at, ~verdict.isolated)
        member = ~converged & convex & family.is_member(eq, at, factors)
        if job.lowest:
            member = when(member, lambda: family.is_lowest(job, eq, at, factors), member)
        converged, x = converged | member, jnp.where(member, eq.admissible(x), x)
    if job.radius is not None:
        converged &= ~abs(job.problem.unknowns(eq.like.unravel(x)) - job.start).exceeds(job.radius)
    status = status_of(
        converged=converged,
        singular=seen.met & ~verdict.isolated,
        convex=convex | ~seen.met,
        finite=end.finite | seen.met,
        out_of_steps=(end.steps >= job.max_steps) & ~seen.met,
    )
    return Solution(
        z=x,
        converged=converged,
        status=status,
        regular=verdict.regular,
        steps=end.steps,
        residual=largest(at.r),
        trial=end.trial,
        error=jnp.where(verdict.isolated, verdict.error, jnp.inf),
        accuracy=jnp.where(verdict.isolated, verdict.accuracy, jnp.inf),
        side=at.side,
        factors=factors,
        leftover=seen.leftover,
        touches=seen.touches,
    )
