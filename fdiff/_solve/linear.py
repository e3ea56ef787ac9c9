"""The linear solve inside a derivative, and the marker for a derivative that does not exist."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._errors import ConvergenceError, NotDifferentiableError, Status
from fdiff._solve.systems import MatrixFree, System
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector
from fdiff._tracing.closures import Closure
from fdiff._tracing.construct import Construct
from fdiff._tracing.lanes import choose
from fdiff._tracing.trees import push


@dataclass(frozen=True)
class Undefined(Construct):
    """NaN if its argument is true, else zero. In a derivative, it says whose NaN that is."""

    name: str
    dtype: Any

    def run(self, undefined: Array) -> Array:
        return jnp.where(undefined, jnp.nan, 0).astype(self.dtype)

    def result(self, undefined: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), self.dtype)

    def failed(self, args: tuple, outs: Array) -> Array:
        return args[0]

    def error(self, args: tuple, outs: Array) -> Exception:
        return NotDifferentiableError(
            f"{self.name} at {self.site}: the solution has no derivative. The Jacobian or Hessian "
            "is singular there, or it lies at a kink, or just touches a bound, or its constraints "
            "and bounds repeat each other.\nMake the solution isolated and smooth (add a small "
            "regulariser, drop a redundant constraint), or pass a damped linear_solve. In a nest, "
            "start the outer solve elsewhere. If f rounds to a lower precision than its unknowns "
            "have, use one dtype for both."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UserSolved(MatrixFree):
    """An operator with the user's `linear_solve` for it and its transpose, both taken on trust."""

    at: Any = None
    inverses: tuple[Closure, ...] = ()

    def transposed(self, like: Vector) -> "UserSolved":
        return UserSolved(super().transposed(like).matvec, self.at, self.inverses[::-1])

    def solve(self, b: Vector, definite: bool, tolerance: Tolerance) -> tuple[Vector, Array]:
        x = self.inverses[0](*self.at, b)
        return x, x.finite()


@dataclass(frozen=True)
class LinearSolve(Construct):
    """`(system, wanted, b) -> x`: NaN unless accurate, and zero where `wanted` is false."""

    name: str
    symmetric: bool
    definite: bool
    tolerance: Tolerance

    def run(self, system: System, wanted: Array, b: Vector) -> Vector:
        x, accurate = system.solve(choose(wanted, b, b.full(0)), self.definite, self.tolerance)
        return choose(wanted, choose(accurate, x, x.full(jnp.nan)), x.full(0))

    def result(self, system: System, wanted: Array, b: Vector) -> Vector:
        return b

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        (system, wanted, b), (dsystem, _, db) = args, tangents
        x = self(*args)
        # A x = b, so A dx = db - dA x.
        _, change = push(lambda system, b: b - system(x), (system, b), (dsystem, db))
        return x, self(system, wanted, change)

    def transpose(self, args: tuple, cotangent: Vector) -> Vector:
        system, wanted, b = args
        return self(system if self.symmetric else system.transposed(b), wanted, cotangent)

    def failed(self, args: tuple, outs: Vector) -> Array:
        return args[2].finite() & ~outs.finite()

    def error(self, args: tuple, outs: Vector) -> Exception:
        return ConvergenceError(
            f"{self.name} at {self.site}: the linear solve for the derivative found no accurate "
            "answer; the Jacobian or Hessian is singular or too ill-conditioned.\nRescale the "
            'unknowns, drop any redundant constraint, use float64 or method="newton", or pass a '
            "preconditioned linear_solve.",
            Status.STALLED,
        )
