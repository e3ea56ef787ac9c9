"""The certificate's evidence by as few linear solves as will do, each only as exact as needed.

A solve for a random vector shows that the operator has an inverse, how large that is, and where it
is weakest. That size bounds what any later solve has left undone, so on a well-conditioned problem
most of them take no iteration at all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import vary, varying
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

# What an iterative solve may leave undone, as a share of the tolerance that it serves.
_UNDONE = 1 / 8
# Up to this many unknowns, the solves for more draws take no time that matters.
_FEW = 500
# A step has grown if it is this many times the last.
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


class _Look(NamedTuple):
    """The rows at a point; their solutions; and a bound on what each solve left, in units."""

    rows: Vector
    solved: Vector
    undone: Array


class _Place(NamedTuple):
    """The answer and what is known there."""

    at: Model
    side: Vector | None
    operator: Operator
    known: Conditioning
    # Its argument of `Equations.condition`.
    z: Vector


def _effort(eq: Equations) -> Effort:
    return THOROUGH if eq.start.size <= _FEW else FRUGAL


def _row(rows: Vector, index: Any) -> Vector:
    return rows.map(lambda x: x[index])


def _stacked(*rows: Vector) -> Vector:
    return rows[0].map(lambda *xs: jnp.stack(xs), *rows[1:])


def examine(job: Job, eq: Equations, end: End, last_step: Array) -> Examined:
    """`last_step` is the length of the Newton step that led here from another look, or infinity."""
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
    verdict = verdict._replace(
        x=x, converged=verdict.converged & kept, regular=verdict.regular & kept
    )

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
    """With draws of the equations' rounding, and the share of the inverse that rounding decides."""
    at, _, operator, ((_, columns), (_, unit), _), _ = place
    (here, there), condition, (tangent, span), rowwise = _looks(eq, place)
    weak, step = _row(here.solved, 0) / columns, -_row(here.solved, 1)
    drift = here.solved.map(lambda rows: abs(rows[2:]).mean(0))
    undone = here.undone[1] + here.undone[2:].mean() + there.undone[1]
    miss = abs(_row(there.solved, 1)) + unit * undone
    distance = (span / unit).largest()
    scale = abs(tangent) + columns * ((tangent / columns).largest() * ZERO)
    bend = (_row(there.solved, 0) / scale).largest() + there.undone[0] / (tangent / unit).largest()
    # Noise that grows with the distance is an error of the Jacobian itself.
    blur = ((_row(there.solved, 2) / unit).largest() + there.undone[2]) / distance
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
    return Evidence(*found), here.rows.map(lambda rows: rows[2:]), known, strain


def _looks(eq: Equations, place: _Place) -> tuple:
    """A look at the answer and one at its probe, as turns of a loop, so as to be compiled once.

    The rows of the first are a random vector, the residual and draws of its error. Those of the
    second are the changes of a product with the weakest direction, of the residual beyond its
    linear part, and of a draw.
    """
    at, side, operator, (balanced, (terms, unit), _), z = place
    sample = sampling.vector_sampler(eq.problem, stage(eq.condition(at), z), _effort(eq).draws)
    solve = _solver(eq, place)
    across = free(side, unit * unit.scattered(1), 0)
    condensed = lambda rows: free(side, eq.condensed(at, rows), 0)
    lifted, product = jax.vmap(lambda v: eq.lifted(at, v)), lambda v: free(side, at.matvec(v), 0)

    def look(state: tuple, second: Array) -> tuple:
        here, _, condition, (tangent, span), _ = state
        tangents = _stacked(tangent, across)
        # The probe of a fit weights the curvature by the residuals that Newton's step leaves.
        left = eq.leftover(at, -_row(here.solved, 1))
        base = z if left is None else choose(second, at.x.join(left), z)
        r, products, draws = sample(base + eq.lifted(at, span), lifted(tangents))
        r, products, draws = condensed(r), *map(jax.vmap(condensed), (products, draws))
        linear = lambda: jax.vmap(product)(_stacked(tangent, across, span))
        before = when(second, linear, _stacked(*[r * 0] * 3))
        changes = [_row(products, k) - _row(before, k) for k in range(2)]
        if operator.explicit:  # Its entries are rounded apart, so their inverse is in doubt too.
            changes[0] = _row(products, 0) - _row(here.rows, 0)
        firsts = _stacked(free(side, balanced.rows * r.scattered(), 0), r)
        seconds = _stacked(changes[0], r - _row(here.rows, 1) - _row(before, 2))
        draws = draws.map(lambda new, old: jnp.where(second, new - old[2:], new), here.rows)
        rows = choose(second, seconds, firsts).map(lambda a, b: jnp.concatenate([a, b]), draws)
        wanted = _wanted(eq, place, second, (tangent, span))
        condition, (solved, undone) = lax.scan(solve, condition, (rows, wanted))
        new = _Look(rows, solved, undone)
        probe = choose(second, (tangent, span), _probe(eq, place, new))
        rowwise = (abs(changes[1]) / terms.positive_or(jnp.inf)).largest()
        return (choose(second, here, new), new, condition, probe, rowwise), None

    zeros, zero = unit.full(0), jnp.zeros((), unit.dtype)
    rows = _stacked(*[zeros] * (2 + _effort(eq).draws))
    blank = _Look(rows, rows, jnp.zeros(2 + _effort(eq).draws, unit.dtype))
    first = vary((blank, blank, zero, (zeros, zeros), zero), varying(unit))
    here, there, *rest = lax.scan(look, first, jnp.array([False, True]))[0]
    return (here, there), *rest


def _wanted(eq: Equations, place: _Place, second: Array, probe: tuple[Vector, Vector]) -> Array:
    """How much each row's solve may leave undone, in the units of the unknowns."""
    tolerance, x, unit = eq.tolerance, place.at.x, place.known.natural.columns
    length, distance = ((v / unit).largest() for v in probe)
    floor = 1 / (unit / tolerance.floor(x, unit)).largest()
    aim = jnp.minimum(floor, ZERO * max(tolerance.rtol, tolerance.eps**0.5))
    firsts = [aim * 0, aim, *[floor] * _effort(eq).draws]
    seconds = [length * tolerance.derivative, floor, distance * tolerance.derivative]
    seconds += [floor * jnp.inf] * (_effort(eq).draws - 1)
    return jnp.where(second, jnp.stack(seconds), jnp.stack(firsts)) * _UNDONE


def _solver(eq: Equations, place: _Place) -> Callable:
    """`(condition, (b, wanted)) -> (condition, (x, undone))`. A `condition` of zero is not yet
    known, and `b` must then be random."""
    at, side, operator, (balanced, natural, _), _ = place
    inverse: Inverse = operator.factor(balanced, free(side, at.x * 0, 1), eq.minimises)
    weights = (balanced.rows / natural.rows).positive_or(0)
    everywhere = EVERY_DIRECTION / at.x.size**0.5

    def solve(condition: Array, row: tuple) -> tuple:
        b, first = row[0] / balanced.rows, condition == 0
        most = condition * (b * weights).norm()
        share = jnp.where(first, everywhere, jnp.fmax(row[1] / most, eq.tolerance.eps**2))
        share = jnp.where(condition < jnp.inf, share, 1)
        x, left, sound, _ = inverse(b, Goal(share, weights * ~first))
        found = jnp.where(sound & (left <= 2 * everywhere), jnp.maximum(x.largest(), 1), jnp.inf)
        undone = jnp.where(sound, jnp.where(first | (left == 0), 0, most * left), jnp.inf)
        return jnp.where(first, found, condition), (x * balanced.columns, undone)

    return solve


def _probe(eq: Equations, place: _Place, here: _Look) -> tuple[Vector, Vector]:
    """The weakest direction, and the way to a point a few errors off that is within the bounds."""
    x, unit = place.at.x, place.known.natural.columns
    weak, newton = (_row(here.solved, k) for k in range(2))
    draw = here.solved.map(lambda rows: certificate.pooled(rows[2:]))
    length = lambda v: (v / unit).largest()
    hidden = here.undone[1] + here.undone[2] + eq.tolerance.eps
    step, noise = length(newton), length(here.solved.map(lambda v: abs(v[2:]).mean(0))) + hidden
    error = draw - newton + weak * (hidden / nonzero(length(weak)))
    # Across a multiple root the slope is the same again: a step within noise is probed behind.
    span = error * (
        jnp.where(step > REACH * noise, REACH, -REACH) * (step + noise) / nonzero(length(error))
    )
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
    # Far along a valley that falls without end, the rounding of `x` hides its slope from each
    # equation, but not from their sum along the way there.
    way = at.x - eq.origin
    slopes = jnp.abs(jax.vmap(way.dot)(draws)).max() * SLACK
    allowed = abs(at.matvec(way)).dot(leeway + abs(at.x) * (SLACK * tolerance.eps))
    return met & (-r.dot(way) <= slopes + allowed)
