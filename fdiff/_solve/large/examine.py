"""The certificate's evidence from as few linear solves as possible, none more exact than needed.

A solve for a random vector shows that the operator is invertible, and estimates the inverse's norm
and the *weakest* direction, which it amplifies most. That norm bounds the error of any later solve,
so on a well-conditioned problem most of them need no iteration at all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import choose, if_any, read, when
from fdiff._device.mesh import iterate, vary, varying
from fdiff._jaxpr.rounding import pools
from fdiff._linalg import scaling
from fdiff._linalg.operator import EVERY_DIRECTION, Conditioning, Goal, Inverse, Operator
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve import certificate, sampling
from fdiff._solve.certificate import FRUGAL, REACH, SLACK, THOROUGH, Certificate, Effort, Evidence
from fdiff._solve.dense.equations import NULL
from fdiff._solve.job import Job
from fdiff._solve.large.equations import Equations, Model
from fdiff._solve.large.search import End
from fdiff._solve.plateau import is_lowest
from fdiff._solve.problem import free
from fdiff._solve.tolerance import ROUNDINGS, ZERO
from fdiff._tracing.closures import stage

# The error allowed in an iterative solve, as a fraction of the tolerance that it serves.
_UNDONE = 1 / 8
# Up to this many unknowns, the solves for more draws take no time that matters.
_FEW = 500
# A polishing step this many times the last, and the noise, shows that the Jacobian is not steady.
_GROWN = 4


class Examined(NamedTuple):
    verdict: Certificate
    known: Conditioning
    leftover: Vector | None
    side: Vector | None
    value: Array
    residual: Array
    # Whether the operator has no inverse to within rounding, and whether no curvature is clearly
    # negative.
    singular: Array
    convex: Array
    # Whether the equations are met to within the tolerance, and to within their rounding.
    met: Array
    member: Array
    # The length of Newton's step, in units.
    length: Array


class _Solutions(NamedTuple):
    """The solutions for the right-hand sides at one point, which `_looks` describes."""

    first: Vector
    second: Vector
    # The sum of the solutions for the rounding samples, and the mean of their magnitudes.
    pooled: Vector
    drift: Vector
    # For each right-hand side, a bound on the scaled error of its solve.
    undone: Array


class _Place(NamedTuple):
    """The answer and what is known there."""

    at: Model
    side: Vector | None
    operator: Operator
    known: Conditioning
    # The answer as an argument of `Equations.condition`, with any least-squares residuals.
    z: Vector


def _effort(eq: Equations) -> Effort:
    return THOROUGH if eq.start.size <= _FEW else FRUGAL


def _row(rows: Vector, index: Any) -> Vector:
    return rows.map(lambda x: x[index])


def _stacked(*rows: Vector) -> Vector:
    return rows[0].map(lambda *xs: jnp.stack(xs), *rows[1:])


def examine(job: Job, eq: Equations, end: End, last_step: Array) -> Examined:
    """`last_step` is the length of the polishing Newton step that led here, or infinity."""
    at, tolerance = eq.linearized(end.x, end.leftover), eq.tolerance
    side = eq.sides(at)
    r, operator = free(side, at.r, 0), eq.operator(at, side)
    natural = scaling.natural(operator, abs(at.x) + eq.least / ZERO, eq.symmetric, abs(r))
    z = at.x if end.leftover is None else at.x.join(end.leftover)
    place = _Place(at, side, operator, end.known._replace(natural=natural), z)
    seen, draws, known, strain = _evidence(eq, place)
    # Where the Jacobian is steady, Newton's steps shrink until they are noise.
    length, noisy = ((v / seen.unit).largest() for v in (seen.step, seen.drift + seen.miss / SLACK))
    variation = seen.variation + (length > _GROWN * jnp.maximum(last_step, noisy))
    judged = seen._replace(unit=seen.unit * eq.laxity, variation=variation)
    verdict = certificate.judge_leaves(judged, tolerance, _effort(eq).margin)
    x = eq.admissible(verdict.x)
    kept = ~abs(x - verdict.x).exceeds(verdict.error.at_least(tolerance.floor(x, natural.columns)))
    converged, regular = verdict.converged & kept, verdict.regular & kept
    verdict = verdict._replace(x=x, converged=converged, regular=regular)

    noise = draws.map(lambda rows: abs(rows).max(0))
    met = ~abs(r).exceeds((noise * SLACK + natural.rows * tolerance.loose).positive_or(0))
    convex, flat = jnp.ones((), bool), r
    if eq.minimises:
        convex, flat = when(met & ~verdict.isolated, lambda: _bends(eq, place, noise), (convex, r))
    member = jnp.zeros((), bool) if job.isolated else _is_member(eq, place, draws) & convex
    if job.lowest and eq.minimises:
        member = when(member & ~verdict.isolated, lambda: is_lowest(job, at.x, flat), member)
    singular = ~verdict.isolated & ~(strain * NULL <= 1)
    leftover = eq.leftover(at, choose(verdict.isolated, seen.step, r * 0))
    found = side, at.value, r.largest(), singular, convex, met, member, length
    return Examined(verdict, known, leftover, *found)


def _evidence(eq: Equations, place: _Place) -> tuple[Evidence, Vector, Conditioning, Array]:
    """The evidence, the rounding samples, the conditioning, and the inverse's rounding error."""
    at, _, operator, ((_, columns), (_, unit), _), _ = place
    here, there, draws, condition, (tangent, span), rowwise = _looks(eq, place)
    weak, step, drift = here.first / columns, -here.second, here.drift
    undone = here.undone[1] + here.undone[2:].mean() + there.undone[1]
    miss = abs(there.second) + unit * undone
    distance = (span / unit).largest()
    scale = abs(tangent) + columns * ((tangent / columns).largest() * ZERO)
    bend = (there.first / scale).largest() + there.undone[0] / (tangent / unit).largest()
    # Noise that grows with the distance is an error of the Jacobian itself.
    blur = ((there.pooled / unit).largest() + there.undone[2]) / distance
    resolution = eq.resolution(at, operator, place.known.balanced)
    strain = jnp.where(condition < jnp.inf, weak.norm(), jnp.inf) * resolution
    variation = jnp.maximum(bend, rowwise) + blur + strain
    off = REACH * ((drift / unit).largest() + undone) / distance + variation / REACH
    sensitivity = bend * jnp.minimum(off, 1) + jnp.maximum(blur, condition * resolution / 2)
    zero = at.x.map(lambda x, d: abs(x) <= SLACK * d, drift)
    widest = abs(eq.origin).at_least(1).at_least(zero.where(at.x.largest(), 0))
    # An unknown that is only noise may lie outside the weakest direction.
    amplified = zero.where(abs(weak).at_least(1), condition) + blur / eq.tolerance.eps
    most = abs(eq.origin).at_least(1) + at.x.largest()
    unit = unit.map(certificate.capped, most, at.x, -step, drift)
    found = step, at.x + step, drift, miss, unit, widest, variation, sensitivity, amplified
    known = place.known._replace(number=condition)
    return Evidence(*found), draws, known, strain


def _looks(eq: Equations, place: _Place) -> tuple:
    """Evaluate at the answer and then at its probe, in a loop so that the code compiles once.

    The first pass solves for a random vector, the residual and samples of its rounding error. The
    second solves for three differences between the points: in the product with the weakest
    direction, in the residual beyond its linear part, and in one rounding sample.
    """
    at, side, operator, (balanced, (terms, unit), _), z = place
    count, zeros = _effort(eq).draws, unit.full(0)
    sample = partial(sampling.sampled, eq.problem, stage(eq.condition(at), z))
    noises, solve = pools(count, z.dtype, smooth=1), _solver(eq, place)
    condensed = lambda rows: free(side, eq.condensed(at, rows), 0)
    lifted, product = jax.vmap(lambda v: eq.lifted(at, v)), lambda v: free(side, at.matvec(v), 0)
    random = free(side, balanced.rows * unit.scattered(), 0)
    across = free(side, unit * unit.scattered(1), 0)

    def look(state: tuple, second: Array) -> tuple:
        here, _, (residual, draws), condition, (tangent, span), _ = state
        # The second pass repeats the first sample, and replaces the next two by its tangents.
        tangents = _stacked(zeros, tangent, across * second, *[zeros] * (count - 3))
        noise = jnp.where(second & (np.arange(count) > 0)[:, None], 0, noises)
        # The probe of a fit weights the curvature by the residuals that Newton's step leaves.
        left = eq.leftover(at, -here.second)
        base = z if left is None else choose(second, at.x.join(left), z)
        r, rows = sample(base + eq.lifted(at, span), lifted(tangents), noise)
        r, rows = condensed(r), jax.vmap(condensed)(rows)
        linear = lambda: jax.vmap(product)(_stacked(span, tangent, across))
        before = if_any(second, linear, rows.map(lambda rows: rows[:3]))
        # A stored matrix's entries are rounded separately, so test its factors as well.
        bent = _row(rows, 1) - (random if operator.explicit else _row(before, 1))
        first_two = choose(second, (bent, r - residual - _row(before, 0)), (random, r))
        old = choose(second, _row(draws, 0), zeros)
        row = lambda k: choose(k < 2, choose(k == 0, *first_two), read(rows, k - 2) - old)
        wanted = _wanted(eq, place, second, (tangent, span))
        condition, new = _solutions(solve, condition, row, wanted, jnp.where(second, 1, count))
        kept = here, (residual, draws), (tangent, span)
        here, sampled, probe = choose(second, kept, (new, (r, rows), _probe(eq, place, new)))
        rowwise = ((_row(rows, 2) - _row(before, 2)) / terms.positive_or(jnp.inf)).largest()
        return (here, new, sampled, condition, probe, rowwise), None

    zero = jnp.zeros((), unit.dtype)
    blank = _Solutions(zeros, zeros, zeros, zeros, jnp.zeros(2 + count, unit.dtype))
    first = blank, blank, (zeros, _stacked(*[zeros] * count)), zero, (zeros, zeros), zero
    end = lax.scan(look, vary(first, varying(unit)), jnp.array([False, True]))[0]
    return *end[:2], end[2][1], *end[3:]


def _solutions(
    solve: Callable, condition: Array, row: Callable, wanted: Array, draws: Array
) -> tuple[Array, _Solutions]:
    """Solve for `row(0)`, `row(1)` and `draws` more rows. Of the last, only sums are kept."""

    def advance(state: tuple) -> tuple:
        k, condition, s = state
        condition, x, undone = solve(condition, row(k), wanted[k])
        drawn = choose(k < 2, x.full(0), x)
        pair = choose(k == 0, x, s.first), choose(k == 1, x, s.second)
        sums = s.pooled + drawn, s.drift + abs(drawn) / draws.astype(x.dtype)
        return k + 1, condition, _Solutions(*pair, *sums, s.undone.at[k].set(undone))

    zeros = row(0).full(0)
    blank = _Solutions(zeros, zeros, zeros, zeros, jnp.zeros_like(wanted))
    return iterate(lambda state: state[0] < 2 + draws, advance, (0, condition, blank))[1:]


def _wanted(eq: Equations, place: _Place, second: Array, probe: tuple[Vector, Vector]) -> Array:
    """The error allowed in the solve for each row, relative to the scales of the unknowns."""
    tolerance, x, unit = eq.tolerance, place.at.x, place.known.natural.columns
    length, distance = ((v / unit).largest() for v in probe)
    floor = 1 / (unit / tolerance.floor(x, unit)).largest()
    aim = jnp.minimum(floor, ZERO * max(tolerance.rtol, tolerance.eps**0.5))
    seconds = [length * tolerance.derivative, floor, distance * tolerance.derivative]
    firsts, rest = [aim * 0, aim, floor], [floor] * (_effort(eq).draws - 1)
    return jnp.where(second, jnp.stack(seconds + rest), jnp.stack(firsts + rest)) * _UNDONE


def _solver(eq: Equations, place: _Place) -> Callable:
    """A solver `(condition, b, wanted) -> (condition, x, undone)`, where `undone` bounds the error.

    A `condition` of zero means unknown. `b` must then be random, and its solve estimates it.
    """
    at, side, operator, (balanced, natural, _), _ = place
    inverse: Inverse = operator.factor(balanced, free(side, at.x * 0, 1), eq.minimises)
    weights = (balanced.rows / natural.rows).positive_or(0)
    everywhere = EVERY_DIRECTION / at.x.size**0.5

    def solve(condition: Array, b: Vector, wanted: Array) -> tuple:
        b, first = b / balanced.rows, condition == 0
        most = condition * (b * weights).norm()
        share = jnp.where(first, everywhere, jnp.fmax(wanted / most, eq.tolerance.eps**2))
        share = jnp.where(condition < jnp.inf, share, 1)
        x, left, sound, _ = inverse(b, Goal(share, weights * ~first))
        found = jnp.where(sound & (left <= 2 * everywhere), jnp.maximum(x.largest(), 1), jnp.inf)
        undone = jnp.where(sound, jnp.where(first | (left == 0), 0, most * left), jnp.inf)
        return jnp.where(first, found, condition), x * balanced.columns, undone

    return solve


def _probe(eq: Equations, place: _Place, here: _Solutions) -> tuple[Vector, Vector]:
    """The weakest direction, and the offset to a probe a few errors away and within the bounds."""
    x, unit = place.at.x, place.known.natural.columns
    weak, newton, draw = here.first, here.second, here.pooled * _effort(eq).draws ** -0.5
    length = lambda v: (v / unit).largest()
    hidden = here.undone[1] + here.undone[2] + eq.tolerance.eps
    step, noise = length(newton), length(here.drift) + hidden
    error = draw - newton + weak * (hidden / nonzero(length(weak)))
    # The slope can recur across a multiple root, so probe backwards if the step is mere noise.
    reach = jnp.where(step > REACH * noise, REACH, -REACH) * (step + noise)
    span = error * (reach / nonzero(length(error)))
    span *= x.map(certificate.skew, newton)
    inside = eq.box.clip(x + span).map(lambda a, b: a == b, x + span)
    span = inside.where(x + span, eq.box.clip(x - span)) - x
    return choose(span.finite() & weak.finite(), (weak, span), (x * 0, x * 0))


def _bends(eq: Equations, place: _Place, noise: Vector) -> tuple[Array, Vector]:
    """Whether no curvature is clearly negative, as in the dense test; and a flat direction."""
    x, units = place.at.x, place.known.balanced
    faint = noise * SLACK / abs(x).at_least(abs(eq.origin)).at_least(1) * units.columns / units.rows
    solve = place.operator.factor(units, free(place.side, faint + eq.tolerance.loose, 1), True)
    found = solve(x.scattered(), Goal(EVERY_DIRECTION / x.size**0.5, x * 0))
    return found.sound, found.x * units.columns


def _is_member(eq: Equations, place: _Place, draws: Vector) -> Array:
    """Whether the equations are met to within their rounding, or a tolerance that was given."""
    at, tolerance, terms = place.at, eq.tolerance, place.known.natural.rows
    r, surplus = free(place.side, at.r, 0), at.x - eq.admissible(at.x)
    leeway = eq.least + abs(at.x) * (tolerance.given_rtol or 0) + (tolerance.given_atol or 0)
    slack = place.operator.row_sums(leeway) + terms * (ROUNDINGS * tolerance.eps)
    noise = draws.map(lambda rows: abs(rows).max(0))
    left = r - at.matvec(surplus) if eq.surplus else r
    met = ~abs(left).exceeds((noise * SLACK + slack).positive_or(0))
    if not eq.minimises:
        return met
    # Far along a valley that is unbounded below, the rounding of `x` hides the slope from each
    # equation, but not from the directional derivative along the way from the start.
    way = at.x - eq.origin
    slopes = jnp.abs(jax.vmap(way.dot)(draws)).max() * SLACK
    allowed = abs(at.matvec(way)).dot(leeway + abs(at.x) * (SLACK * tolerance.eps))
    return met & (-r.dot(way) <= slopes + allowed)
