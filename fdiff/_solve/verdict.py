"""When an answer is accepted: the tolerances, the evidence that a method brings, and the verdict.

Newton's step estimates the error only where the linear model holds. So the evidence comes from
*probes*, points beside the answer. An answer is *regular* if Newton's step leads from them back to
it. One that is not (a multiple root, a flat minimum, a member of a family) needs other evidence,
that it is *enclosed*, and has no derivative.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._linalg.vector import Vector

# The share of a probe's distance by which Newton's step may miss the answer. Beside a double root
# it misses by a half, and where rounding has flattened the function, by all of it.
CONTRACTION = 0.25
# The relative change of the Jacobian, between the probes, up to which the function is linear.
VARIATION = 0.25
# A component that is below this share of its unit counts as zero, and has no relative error.
ZERO = 0.03
# Below this share of its start, an unknown is not resolved further. A solution of exactly zero
# offers no other scale; this one leaves room for units of 1e-12 from a start of one.
NEGLIGIBLE = 1e-15
# The roundings of its unit that a component is always allowed. It matters only for bfloat16.
ROUNDINGS = 8


@dataclass(frozen=True)
class Tolerance:
    """The user's `rtol` and `atol`, or `None` for a default that follows `eps`.

    A given tolerance is binding. For a default, methods stop at the `aim` and the verdict allows
    the `floor`, so that rounding or a noisy function (an integrator, a black box) is no failure.
    """

    eps: float
    given_rtol: float | None = None
    given_atol: float | None = None

    @property
    def rtol(self) -> float:
        """One more of Newton's steps squares this, and so reaches rounding."""
        return self.eps**0.5 if self.given_rtol is None else self.given_rtol

    @property
    def loose(self) -> float:
        """A relative distance that is well above noise, and over which `f` is still linear."""
        return self.eps**0.4

    @property
    def near(self) -> float:
        """The relative distance within which Newton's method is expected to need no safeguard."""
        return self.loose**0.5

    @property
    def linear(self) -> float:
        """The share of its right-hand side that an iterative solve for a derivative leaves."""
        return self.eps**0.75 if self.given_rtol is None else max(self.rtol, self.eps)

    @property
    def derivative(self) -> float:
        """The largest estimated relative error with which a derivative is returned."""
        return max(self.eps**0.3, min(self.rtol, 1e-2))

    def aim(self, x: Vector, unit: Any) -> Vector:
        return self._band(x, self.rtol, unit * (ZERO * max(self.rtol, self.eps**0.5)))

    def floor(self, x: Vector, unit: Any) -> Vector:
        rtol = self.loose if self.given_rtol is None else self.rtol
        return self._band(x, rtol, unit * (ZERO * max(rtol, self.loose) + ROUNDINGS * self.eps))

    def radius(self, x: Vector) -> Vector:
        """How far from another method's answer the solution may lie and still confirm it."""
        unit = jnp.maximum(x.norm() / x.size**0.5, 1)
        if self.given_rtol is not None or self.given_atol is not None:
            return self.floor(x, unit) * 2
        return (abs(x) + unit) * self.eps**0.25

    def _band(self, x: Vector, rtol: float, atol: Any) -> Vector:
        atol = atol if self.given_atol is None else self.given_atol
        return abs(x) * rtol + (atol + float(jnp.finfo(x.dtype).tiny))


class Evidence(NamedTuple):
    """What a method has seen at and around its answer `x`."""

    x: Vector
    # The size of each unknown in the problem's own terms, and its largest on the way to `x`.
    unit: Vector
    reach: Vector
    # The distance to the solution by the linear model, with what rounding adds to it.
    error: Vector
    # Of the equilibrated Jacobian or Hessian.
    condition: Array
    # The worst probe's miss over its distance; infinite without probes, or with no inverse.
    contraction: Array
    variation: Array
    # The relative change of the inverse within a few roundings of `x`. A derivative has it too.
    sensitivity: Array
    # The residual is no more than rounding, and changes sign between the probes.
    enclosed: Array
    singular: Array
    # False if a minimisation has met negative curvature.
    convex: Array
    # False if the start, or the last point tried, gave NaN or infinity.
    finite: Array
    out_of_steps: Array
    # The violation is least and not zero; the value falls without end. `None` if not looked for.
    infeasible: Array | None = None
    unbounded: Array | None = None


class Verdict(NamedTuple):
    status: Array
    regular: Array
    # The least `rtol` that the error would meet.
    accuracy: Array


def is_well_conditioned(condition: Array, tolerance: Tolerance) -> Array:
    """Whether noise in the answer can only be that of `f` itself, and no amplification of it."""
    return condition * tolerance.eps <= ZERO * tolerance.loose


def judge(seen: Evidence, tolerance: Tolerance) -> Verdict:
    regular = seen.contraction <= CONTRACTION
    # `exp(x) - 1` is as noisy at 0 as at 1, so the noise of `f` is held against a wider unit: at
    # least one, and the largest component for those that it cannot tell from zero.
    plain = regular & (seen.variation <= VARIATION) & is_well_conditioned(seen.condition, tolerance)
    zero = (abs(seen.x) - seen.error * ROUNDINGS).map(lambda margin: margin <= 0)
    wide = seen.reach.at_least(1).at_least(zero.where(seen.x.largest(), 0))
    # However ill-conditioned, those may go by a size that they had and that another still has.
    former = zero.where(seen.reach.map(jnp.minimum, seen.x.largest()), 0)
    unit = seen.unit.at_least(wide * plain).at_least(former * regular)
    within = ~seen.error.exceeds(tolerance.floor(seen.x, unit))
    converged = (regular | seen.enclosed) & seen.convex & within
    status = jnp.int32(Status.STALLED)
    for holds, ending in (
        (~seen.convex, Status.WRONG_CURVATURE),
        (seen.out_of_steps, Status.MAX_STEPS),
        (~seen.finite, Status.NON_FINITE),
        (seen.infeasible, Status.INFEASIBLE),
        (seen.unbounded, Status.UNBOUNDED),
        (converged, Status.CONVERGED),
    ):
        if holds is not None:
            status = lax.select(holds, lax.full_like(status, ending), status)
    accuracy = (seen.error / (abs(seen.x) + unit * ZERO)).largest()
    return Verdict(
        status, converged & regular & (seen.sensitivity <= tolerance.derivative), accuracy
    )
