"""What a search is given, and what it ends with."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import contains
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem, static
from fdiff._solve.solution import Solution, Tools
from fdiff._solve.tolerance import ZERO, Tolerance


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Job:
    problem: Problem
    # The user's start, and this search's start, which another method may have produced.
    origin: Vector
    start: Vector
    max_steps: Array
    # If that was the user's own method, the furthest that the solution may lie from its answer.
    radius: Vector | None
    tools: Tools
    tolerance: Tolerance = static()  # noqa: RUF009
    check: bool = static()
    # Whether the certificate's verdict is used, and whether the answer must be isolated.
    judged: bool = static()
    isolated: bool = static()
    # Whether an answer that is not isolated must still be the lowest point nearby.
    lowest: bool = static()
    # Whether the batch has so many lanes that run time matters more than compile time.
    wide: bool = static()

    @property
    def is_nest(self) -> bool:
        """Whether `f` holds a construct, so that each copy of it is slow to compile."""
        return contains(self.problem.f.program.jaxpr, {construct_p.name})

    @property
    def silent(self) -> "Job":
        return replace(self, tools=self.tools._replace(progress=None))

    def report(self, steps: Array, r: Array | Vector) -> None:
        if self.tools.progress is not None:
            self.tools.progress(steps, Vector(jax.tree.leaves(r)).largest(), False)

    def aim(self, x: Vector, start: Vector) -> Vector:
        """The stopping tolerance for a method that has no Jacobian to scale the unknowns by."""
        return self.tolerance.aim(x, ZERO * jnp.maximum(x.norm(), start.norm()) / x.size**0.5)


class Approach(NamedTuple):
    """The end of a first-order method. Newton's method goes on from there."""

    x: Vector
    steps: Array
    # Whether it stopped by its own test rather than for lack of steps.
    settled: Array


class Dependence(NamedTuple):
    """Linear dependence among the active constraints."""

    # Whether some constraints are redundant, while the unknowns are still determined.
    repeated: Array
    # Weights under which they cancel, if an inequality or a bound is among them; else zeros.
    weights: Vector


def failed(end: Solution, wrong: Array, status: Any) -> Solution:
    """`end`, turned into a failure with this `status` if it has converged but is `wrong`."""
    status = jnp.where(end.converged & wrong, status, end.status).astype(jnp.int32)
    return end._replace(converged=end.converged & ~wrong, status=status)


def status_of(
    *, converged: Array, singular: Array, convex: Array, finite: Array, out_of_steps: Array
) -> Array:
    """The status for these flags. In the list below, later causes take precedence."""
    status = lax.full_like(converged, Status.STALLED, jnp.int32)
    for holds, cause in (
        (out_of_steps, Status.MAX_STEPS),
        (singular, Status.SINGULAR),
        (~convex, Status.WRONG_CURVATURE),
        (~finite, Status.NON_FINITE),
        (converged, Status.CONVERGED),
    ):
        status = jnp.where(holds, jnp.int32(cause), status)
    return status
