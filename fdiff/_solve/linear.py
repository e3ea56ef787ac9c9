"""The linear solve inside a derivative."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._compile import Construct
from fdiff._device.lanes import choose, when
from fdiff._errors import ConvergenceError, Status
from fdiff._linalg import direct
from fdiff._linalg.dense import Dense
from fdiff._linalg.matrix_free import transposed
from fdiff._linalg.operator import Conditioning, Goal, Operator
from fdiff._linalg.refinement import of_singular, refined
from fdiff._linalg.vector import Vector
from fdiff._solve.plateau import is_multiple
from fdiff._solve.problem import free, static
from fdiff._solve.tolerance import Tolerance
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import push

# A singular value within this many eps of zero belongs to the null space of a solution family.
_NULL = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class System:
    """A Jacobian or its transpose, on the components that `side` leaves free."""

    matvec: Closure
    side: Vector | None
    form: Any
    known: Any
    # The solution, and the user's solves with the Jacobian and its transpose there; or nothing.
    given: tuple
    # Whether it is singular, and any solution will do; `None` unless the user allows that.
    singular: Array | None
    # With `isolated=False`, the problem and its solution, for the test that they form a family. The
    # transpose needs no test: it has a solution only for a result that ignores the null space.
    origin: tuple
    modes: str = static()
    # How many trailing leaves only make the system square. They must vanish in a solution.
    surplus: int = static(default=0)
    flipped: bool = static(default=False)

    def __call__(self, v: Vector) -> Vector:
        if not self.flipped:
            return self.matvec(v)
        if self.modes == "forward" and (self.form is None or self.form.explicit):
            return Dense().of(self.matvec, v).transposed(v)(v)
        return transposed(self.matvec, v)(v)


def _is_within(known: Conditioning, r: Vector, bound: Array, tolerance: Tolerance) -> Array:
    """Whether the residual's norm is within `bound`, or within the rounding of an equation.

    A cotangent that should be zero, such as that of a dual value, consists only of such rounding.
    """
    rows = known.balanced.rows
    rounding = (known.natural.rows / rows).positive_or(0).largest() * tolerance.eps**0.75
    return ((r / rows).norm() <= bound) | ((r / rows).largest() <= rounding)


@dataclass(frozen=True)
class LinearSolve(Construct):
    """`(system, wanted, b) -> x`: zero unless `wanted`, and with `check`, NaN unless accurate."""

    name: str
    symmetric: bool
    definite: bool
    tolerance: Tolerance
    check: bool

    def run(self, system: System, wanted: Array, b: Vector) -> Vector:
        x, accurate = self._solved(system, choose(wanted, free(system.side, b, 0), b.full(0)))
        if system.origin and system.singular is not None:
            (problem, z), solve = system.origin, lambda r: self._solved(system, r)[0]
            test = partial(is_multiple, problem, z, system.side, system, solve, self.tolerance.near)
            accurate &= ~when(system.singular & wanted, test, accurate & False)
        x = choose(accurate, free(system.side, x, 0), x.full(jnp.nan))
        return choose(wanted, x, x.full(0))

    def _solved(self, system: System, b: Vector) -> tuple[Vector, Array]:
        if system.given:
            x = system.given[1 + system.flipped](system.given[0], system.side, b)
            return x, x.finite()
        if system.form is None:
            return self._by_factors(system, b)
        operator, known = system.form.of(system.matvec, b), system.known
        if system.flipped:
            operator = operator.transposed(b) or system.form.of(system, b)
            known = known.transposed
        operator = operator if self.check else operator.impatient()
        regular = partial(self._regular, system, operator, known, b)
        if system.singular is None:
            return regular()
        singular = partial(self._singular, system, operator, known, b)
        return when(system.singular, singular, when(~system.singular, regular, (b, b.finite())))

    def _by_factors(self, system: System, b: Vector) -> tuple[Vector, Array]:
        """Solve by refinement, since the search's factors are for the point one step earlier."""
        tolerance, matvec = self.tolerance, lambda v: system(b.unravel(v)).ravel()
        enough = max(tolerance.loose, min(tolerance.rtol, tolerance.derivative))
        found = direct.refined(system.known, matvec, b.ravel(), system.flipped, enough)
        x, accurate = b.unravel(found.x), found.change <= tolerance.derivative
        if not self.check:
            return x, x.finite()
        size, rounding = found.measure(b.ravel()), tolerance.eps**0.75
        if system.singular is not None:
            # The residual must be small beside `b`, or the system is inconsistent. The part that no
            # correction removes must be noise, or a small singular value was taken for zero.
            left, noise = direct.leftover(system.known, matvec, b.ravel(), found.x, system.flipped)
            consistent = found.measure(left) <= jnp.minimum(
                size * enough, _NULL * found.measure(noise) + size * rounding
            )
            # A cotangent that should be zero, such as a dual value's, is only rounding. A root's
            # cotangent also holds its residual, so only the part that is left over counts.
            doubt = found.measure(left) if system.flipped else size
            consistent |= doubt <= _NULL * tolerance.eps
            accurate = jnp.where(system.singular, consistent, accurate)
        if system.surplus and not system.flipped:
            # The surplus must vanish by cancellation, so compare with other signs in `b`.
            unknowns, surplus = x.split(-system.surplus)
            others = jnp.stack([abs(b).ravel(), (b * b.scattered()).ravel()])
            uncancelled = abs(system.known.solve(others)[:, unknowns.size :]).max(0)
            cancels = (abs(surplus.ravel()) <= tolerance.derivative * uncancelled).all()
            needed = found.measure(system((unknowns * 0).join(surplus)).ravel())
            accurate &= cancels | (needed <= rounding)
        return x, accurate

    def _regular(
        self, system: System, operator: Operator, known: Conditioning, b: Vector
    ) -> tuple[Vector, Array]:
        tolerance, (rows, columns) = self.tolerance, known.balanced
        inverse = operator.factor(known.balanced, free(system.side, b * 0, 1), self.definite)
        if not self.check:
            x = inverse(b / rows, Goal(tolerance.linear, b * 0)).x * columns
            return x, x.finite() & b.finite()
        x, error = refined(system, inverse, known, b, tolerance.linear, tolerance.rtol)
        if tolerance.eps > jnp.finfo(b.dtype).eps:
            # Low precision rounds the operator alike in every product, unseen by refinement.
            error = jnp.maximum(error, known.number * tolerance.eps)
        accurate = error <= tolerance.derivative
        if system.surplus and not system.flipped:
            only = Vector([*(x * 0).leaves[: -system.surplus], *x.leaves[-system.surplus :]])
            accurate &= _is_within(
                known, system(only), (b / rows).norm() * tolerance.derivative, tolerance
            )
        return x, accurate

    def _singular(
        self, system: System, operator: Operator, known: Conditioning, b: Vector
    ) -> tuple[Vector, Array]:
        tolerance, (rows, columns) = self.tolerance, known.balanced
        # Estimate the norm: even after a checked solve's equilibration, entries may add up.
        gain = jnp.maximum((system(columns * b.scattered()) / rows).largest(), float(self.check))
        # An inexact solution leaves the operator about that far from singular.
        null = max(_NULL * tolerance.eps, tolerance.linear ** (2 if self.check else 1))
        inverse = operator.regularised(known.balanced, free(system.side, b * 0, 1), gain * null)
        aim = tolerance.eps if operator.explicit else max(tolerance.eps**0.75, null)
        x, r = of_singular(system, inverse, known.balanced, b, aim)
        if not self.check:
            return x, r.finite()
        # The residual must be small beside `b`, or the system is inconsistent. It must also be
        # within the rounding of a product with `x`, or a small singular value was taken for zero.
        consistent = (b / rows).norm() * max(tolerance.loose, tolerance.rtol)
        rounding = gain * (x / columns).norm() * 2 * max(aim, null)
        return x, _is_within(known, r, jnp.minimum(consistent, rounding), tolerance)

    def result(self, system: System, wanted: Array, b: Vector) -> Vector:
        return b

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        (system, wanted, b), (dsystem, _, db) = args, tangents
        x = self(*args)
        # A x = b, so A dx = db - dA x.
        _, change = push(lambda system, b: b - system(x), (system, b), (dsystem, db))
        return x, self(replace(system, origin=()), wanted, change)

    def transpose(self, args: tuple, cotangent: Vector) -> Vector:
        system, wanted, _ = args
        flipped = replace(system, origin=(), flipped=system.flipped == self.symmetric)
        return self(flipped, wanted, cotangent)

    def failed(self, args: tuple, outs: Vector) -> Array:
        return args[2].finite() & ~outs.finite()

    def error(self, args: tuple, outs: Vector) -> Exception:
        cause = (
            "the Jacobian or Hessian is singular or too ill-conditioned.\nUse float64 or "
            'method="newton", pass precondition, or isolated=False if the solutions form a family. '
            "To take the best answer on trust, pass check=False or linear_solve=truncated(steps)."
        )
        if args[0].singular is not None or args[0].surplus:
            cause = (
                "the singular system has no solution, or is too ill-conditioned.\nThe family of "
                "solutions must persist when the parameters change, and with isolated=False your "
                "result must be the same for each member; if it is not, pick one with eq. A "
                "multiple root or a flat optimum is no family, and has no derivative."
            )
        return ConvergenceError(
            f"{self.name} at {self.site}: the linear solve for the derivative found no accurate "
            f"answer; {cause}",
            Status.STALLED,
        )
