"""The certificate: Kantorovich's test in floating point, and the only judge of an answer.

Newton's step from a point is its error, provided that the Jacobian is about the same for a few
errors around it. There is then exactly one solution in that ball. So the certificate solves for the
residual and for draws of its rounding error, and looks at the Jacobian again at a *probe* a few
errors away. A multiple root, a member of a family and a plateau all fail that look.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._linalg.reductions import anywhere, largest, peaks
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.tolerance import ZERO, Tolerance
from fdiff._tracing.scattered import scattered

# The probe's distance over the error. Beside a double root the Jacobian then changes by all of
# itself.
REACH = 4
# The most that it may change. The theorem allows twice this at a quarter of the distance; the rest
# is for the directions that were not tried.
KANTOROVICH = 0.25
# A search ends within this many typical errors of its equations.
SLACK = 16


class Effort(NamedTuple):
    """How many random samples are taken, and how far below the truth their mean may be."""

    draws: int
    tangents: int
    margin: float


# The rounding pass overstates errors about twofold. With this margin, the mean of the draws
# understates one about once in a thousand times.
THOROUGH = Effort(8, 3, 3)
# One unknown is seldom ill-conditioned, so it can afford fewer draws and a wider margin. So can a
# first look at a wide batch, since what that refuses is looked at again. In a nest of scalars,
# each draw adds a quarter to the time to compile.
SCALAR, HASTY, NESTED = Effort(2, 1, 8), Effort(2, 1, 16), Effort(1, 1, 16)
# In a large problem, each draw may cost a linear solve.
FRUGAL = Effort(3, 1, 5)


class Evidence(NamedTuple):
    """What was seen at a point and its probe. Vectors are in the units of the unknowns."""

    # Newton's step, and the point that it leads to.
    step: Any
    x: Any
    # How far rounding typically moves the solution.
    drift: Any
    # By how much Newton's step from the probe misses `x`. It shows noise that the jaxpr does not.
    miss: Any
    # The size at which each unknown matters in the equations, and the largest that noise may claim.
    unit: Any
    widest: Any
    # The relative error of the inverse at the probe, and that of the Jacobian anywhere in the ball.
    variation: Array
    sensitivity: Array
    # How much a relative error of the unknowns is amplified, for each of them.
    condition: Any


class Certificate(NamedTuple):
    x: Any
    error: Any
    # Whether there is one solution nearby; whether `x` is also within the tolerance of it; and
    # whether its derivative is accurate too.
    isolated: Array
    converged: Array
    regular: Array
    # The least `rtol` that the error would meet.
    accuracy: Array
    # Whether Newton's step is no more than noise, and whether it is more and likely to succeed.
    settled: Array
    unfinished: Array
    # Each unknown's unit where its noise shows one far above that in the Jacobian; else 0.
    hidden: Any


def judge(seen: Evidence, tolerance: Tolerance, margin: float) -> Certificate:
    step = abs(seen.step)
    error = jnp.maximum(margin * seen.drift, abs(seen.miss)) + seen.variation * step
    # Noise shows terms that the Jacobian does not, as the 1 in `exp(x) - 1`.
    hidden = jnp.minimum(seen.drift / (tolerance.eps * seen.condition), seen.widest)
    # A unit holds only as far as the function is linear.
    unit = jnp.maximum(seen.unit, hidden) * jnp.minimum(tolerance.loose / seen.sensitivity, 1)
    worst = jnp.maximum(error, step)
    beyond, long, gainful = anywhere(
        ~(worst <= tolerance.floor(seen.x, unit)),
        ~(step <= tolerance.near * seen.unit),
        step > margin * seen.drift + tolerance.eps * seen.unit,
    )
    accuracy = largest(worst / (abs(seen.x) + ZERO * unit))
    isolated = seen.variation <= KANTOROVICH
    converged = isolated & ~beyond
    regular = converged & (seen.sensitivity <= tolerance.derivative)
    hidden = jnp.where(hidden > SLACK * seen.unit, hidden, 0)
    flags = isolated, converged, regular, accuracy, ~gainful, gainful & (isolated | ~long)
    return Certificate(seen.x, error, *flags, hidden)


def judge_leaves(seen: Evidence, tolerance: Tolerance, margin: float) -> Certificate:
    """`judge`, for evidence whose vectors are `Vector`s."""
    leaf = lambda k: Evidence(*(v.leaves[k] if isinstance(v, Vector) else v for v in seen))
    each = [judge(leaf(k), tolerance, margin) for k in range(len(seen.x.leaves))]
    x, error, isolated, converged, regular, accuracy, settled, unfinished, hidden = zip(*each)
    every = partial(reduce, jnp.logical_and)
    onward = every(map(jnp.logical_or, settled, unfinished)) & ~every(settled)
    flags = every(isolated), every(converged), every(regular), reduce(jnp.maximum, accuracy)
    return Certificate(Vector(x), Vector(error), *flags, every(settled), onward, Vector(hidden))


class Candidate(NamedTuple):
    """Where a search has ended. `z` is the unknowns, followed by any multipliers."""

    z: Array
    # From rows of residuals to rows of changes in `z`, by the search's factors.
    solve: Callable[[Array], Array]
    # `z` after a change, whose components are reversed where they would leave the bounds.
    moved: Callable[[Array], Array]
    # The size of each equation's terms if the unknowns have these sizes; or several rows of them,
    # for the tangents to take in turn.
    terms: Callable[[Array], Array]
    # A first guess of the units, above zero.
    unit: Array
    widest: Array


def evidence(
    sample: Callable, at: Candidate, k: int, looped: bool
) -> tuple[Evidence, Array, Array]:
    """From `k` tangents. Also gives the rows of `sample(z, tangents)` at the candidate, and `z`
    after Newton's step."""
    tangents, unit, condition = _tangents(at, k)
    z, n, scale = at.z, len(unit), 1 / unit

    def look(point: Array, _: None) -> tuple[Array, tuple]:
        rows = sample(point, tangents)
        solved = at.solve(rows)
        drift, error = abs(solved[1 + k :, :n]).mean(0), pooled(solved[1 + k :]) - solved[0]
        step, noise, both = peaks(*(v[:n] * scale for v in (solved[0], drift, error)))
        # Across a multiple root the slope is the same again: a step within noise is probed behind.
        reach = jnp.where(step > REACH * noise, REACH, -REACH) * (step + noise) / nonzero(both)
        probe = at.moved(error * reach * skew(z, solved[0]))
        return probe, (rows, solved[:, :n], drift, noise, (probe - z)[:n], z - solved[0])

    if looped:  # So that `f` is compiled once.
        looks = lax.scan(look, z, length=2)[1]
        first, second = (jax.tree.map(itemgetter(i), looks) for i in range(2))
    else:
        probe, first = look(z, None)
        second = look(probe, None)[1]
    (rows, here, drift, noise, span, better), there = first, second[1]
    change, weights = there - here, 1 / (_greatest(tangents[:, :n]) + ZERO * unit)
    # Noise that grows with the distance is an error of the Jacobian itself.
    growth = _greatest(change[1 + k : 1 + 2 * k]) * scale / 2
    variation, bend, blur, distance, weakest, greatest = peaks(
        (there[1 : 1 + k] - tangents[:, :n]) * weights,
        change[1 : 1 + k] * weights,
        *(jnp.broadcast_to(v, (k, n)) for v in (growth, span * scale, condition, z[:n])),
    )
    blur, eps = blur / distance, jnp.finfo(z.dtype).eps
    # Rounding may make a singular matrix regular, and then agree with itself by chance.
    variation += blur + weakest * (REACH * eps)
    # Each entry of the Jacobian is off by half a rounding at least, which no probe can show.
    entries = weakest * (eps / 2)
    # The answer is off by the noise, and by the share of the step that the variation gives.
    sensitivity = bend * jnp.minimum(REACH * noise / distance + variation / REACH, 1)
    sensitivity += jnp.maximum(blur, entries)
    unit = capped(unit, at.widest + greatest, z[:n], here[0], drift)
    widest = jnp.maximum(at.widest, greatest * (abs(z[:n]) <= SLACK * drift))
    found = -here[0], z[:n] - here[0], drift, change[0] - span, unit, widest
    seen = Evidence(*found, variation, sensitivity, condition + growth / distance / eps)
    return seen, rows, better


def capped(unit: Array, most: Array, x: Array, step: Array, drift: Array) -> Array:
    """An unknown that is clearly not zero gets no unit beyond any size that the user has seen."""
    zero = (abs(x) <= SLACK * drift) | (abs(x - step) <= abs(step))
    return jnp.where(zero, unit, jnp.minimum(unit, most))


def pooled(draws: Array) -> Array:
    """One draw from several, since any one of them may have underflowed."""
    return reduce(jnp.add, draws) / len(draws) ** 0.5


def skew(x: Array, step: Array) -> Array:
    """Uneven factors for the unknowns that Newton's step wipes out; 1 for the others.

    A homogeneous function sends the step to zero, and has the same Jacobian all along that ray.
    """
    return jnp.where(abs(x - step) < abs(step) / SLACK, 1 + scattered(x), 1)


def _tangents(at: Candidate, k: int) -> tuple[Array, Array, Array]:
    """Directions of unit length to test the Jacobian in; each unknown's unit, and its condition.

    The inverse turns random residuals towards its weakest directions. What it makes of those once
    more is Bauer's condition number, which no choice of units changes.
    """
    n = len(at.unit)

    def solved(sizes: Array) -> Array:
        shape = k, (terms := at.terms(sizes)).shape[-1]
        terms = terms if terms.ndim == 1 else jnp.resize(terms, shape)
        return at.solve(scattered(np.empty(shape, terms.dtype)) * terms)

    reached = jnp.maximum(_greatest((found := solved(at.unit))[:, :n]), at.unit)
    again = solved(reached)
    condition = jnp.maximum(_greatest(again[:, :n]) / reached, 1)
    # An unknown near zero may be the only term of one equation, and be determined by others.
    unit = jnp.fmax(at.unit, reached / (condition * SLACK))
    return found / nonzero(abs(found[:, :n] / unit).max(1, keepdims=True)), unit, condition


def _greatest(rows: Array) -> Array:
    return reduce(jnp.maximum, abs(rows))
