"""The certificate: a Kantorovich test in floating point, which alone accepts an answer.

The Newton step from a point estimates its error, provided that the Jacobian is nearly constant in a
ball a few times that size. The ball then holds exactly one solution. So the certificate solves for
the residual and for random samples (*draws*) of its rounding error, and evaluates the Jacobian
again at a *probe* a few errors away. A multiple root, a member of a family and a plateau all fail.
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

# The probe's distance as a multiple of the error. Near a double root, the Jacobian changes by 100%
# over that distance.
REACH = 4
# The largest relative change of the Jacobian that passes. The theorem allows twice this at a
# quarter of the distance; the margin is for the directions that were not sampled.
KANTOROVICH = 0.25
# A search ends with a residual within this multiple of its typical rounding error.
SLACK = 16


class Effort(NamedTuple):
    """The numbers of rounding samples and of test directions, and the samples' safety factor."""

    draws: int
    tangents: int
    margin: float


# The rounding model overstates errors about twofold. With this margin, the mean of the draws
# underestimates the error about once in a thousand times.
THOROUGH = Effort(8, 3, 3)
# A scalar problem is seldom ill-conditioned, so it can afford fewer draws and a wider margin. So
# can the first pass over a wide batch, since the lanes that it rejects are examined again. In
# nested scalar solves, each draw adds a quarter to the compile time.
SCALAR, HASTY, NESTED = Effort(2, 1, 8), Effort(2, 1, 16), Effort(1, 1, 16)
# In a large problem, each draw may cost a linear solve.
FRUGAL = Effort(3, 1, 5)


class Evidence(NamedTuple):
    """The measurements at a point and at its probe. Vectors are in the space of the unknowns."""

    # Newton's step, and the point that it leads to.
    step: Any
    x: Any
    # How far rounding typically moves the solution.
    drift: Any
    # How far the Newton step from the probe misses `x`. This reveals noise hidden from the jaxpr.
    miss: Any
    # Each unknown's scale in the equations, and a cap on any scale that is inferred from noise.
    unit: Any
    widest: Any
    # The relative error of the inverse at the probe, and that of the Jacobian anywhere in the ball.
    variation: Array
    sensitivity: Array
    # The componentwise condition number: how much each unknown's relative error is amplified.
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
    # Whether the Newton step is mere noise, and whether it is larger and likely to succeed.
    settled: Array
    unfinished: Array
    # Each unknown's scale as inferred from noise, if far above the Jacobian's estimate; else 0.
    hidden: Any


def judge(seen: Evidence, tolerance: Tolerance, margin: float) -> Certificate:
    step = abs(seen.step)
    error = jnp.maximum(margin * seen.drift, abs(seen.miss)) + seen.variation * step
    # Rounding noise reveals terms that the Jacobian does not, such as the 1 in `exp(x) - 1`.
    hidden = jnp.minimum(seen.drift / (tolerance.eps * seen.condition), seen.widest)
    # A scale is valid only over the range in which the function is nearly linear.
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
    # Maps rows of residuals to rows of changes in `z`, using the search's factors.
    solve: Callable[[Array], Array]
    # `z` after a change, whose components are reversed where they would leave the bounds.
    moved: Callable[[Array], Array]
    # Maps the unknowns' sizes to the size of each equation's terms. It may return several rows,
    # which the tangents use in turn.
    terms: Callable[[Array], Array]
    # A first guess of the units, above zero.
    unit: Array
    widest: Array


def evidence(
    sample: Callable, at: Candidate, k: int, looped: bool
) -> tuple[Evidence, Array, Array]:
    """The evidence from `k` test directions, the rows of `sample(z, tangents)` at the candidate,
    and `z` after the Newton step."""
    tangents, unit, condition = _tangents(at, k)
    z, n, scale = at.z, len(unit), 1 / unit

    def look(point: Array, _: None) -> tuple[Array, tuple]:
        rows = sample(point, tangents)
        solved = at.solve(rows)
        drift, error = abs(solved[1 + k :, :n]).mean(0), pooled(solved[1 + k :]) - solved[0]
        step, noise, both = peaks(*(v[:n] * scale for v in (solved[0], drift, error)))
        # The slope can recur across a multiple root, so probe backwards if the step is mere noise.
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
    # Rounding can make a singular matrix look nonsingular, and by chance equally so at the probe.
    variation += blur + weakest * (REACH * eps)
    # Storing the Jacobian costs each entry a relative error of eps / 2, which no probe reveals.
    entries = weakest * (eps / 2)
    # The answer's error is the noise, plus the step times the Jacobian's relative variation.
    sensitivity = bend * jnp.minimum(REACH * noise / distance + variation / REACH, 1)
    sensitivity += jnp.maximum(blur, entries)
    unit = capped(unit, at.widest + greatest, z[:n], here[0], drift)
    widest = jnp.maximum(at.widest, greatest * (abs(z[:n]) <= SLACK * drift))
    found = -here[0], z[:n] - here[0], drift, change[0] - span, unit, widest
    seen = Evidence(*found, variation, sensitivity, condition + growth / distance / eps)
    return seen, rows, better


def capped(unit: Array, most: Array, x: Array, step: Array, drift: Array) -> Array:
    """Cap `unit` at `most`, the largest size that the user has seen, for the unknowns that are
    clearly not zero."""
    zero = (abs(x) <= SLACK * drift) | (abs(x - step) <= abs(step))
    return jnp.where(zero, unit, jnp.minimum(unit, most))


def pooled(draws: Array) -> Array:
    """Combine several draws into one of the same variance, since any one may have underflowed."""
    return reduce(jnp.add, draws) / len(draws) ** 0.5


def skew(x: Array, step: Array) -> Array:
    """Pseudo-random factors for the unknowns that the Newton step takes to zero; 1 for the rest.

    If the function is homogeneous of degree one, the step leads to zero and the Jacobian is
    constant along that whole ray. These factors move the probe off it.
    """
    return jnp.where(abs(x - step) < abs(step) / SLACK, 1 + scattered(x), 1)


def _tangents(at: Candidate, k: int) -> tuple[Array, Array, Array]:
    """Normalised directions in which to test the Jacobian, and each unknown's scale and condition.

    Solving for random residuals favours the directions in which the Jacobian is nearest to
    singular. A second solve estimates Bauer's condition number, which is invariant to scaling.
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
