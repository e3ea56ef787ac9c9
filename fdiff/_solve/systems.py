"""The linear algebra of a solve, in interchangeable forms; `dense` and `sparse` hold two more.

A `System` is a square linear operator and a pytree. A solve is given an empty one, which says what
form to use; `of` fills it. Newton's method asks it for a `Model`, the derivative for `solve`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._solve import krylov
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.closures import stage
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import either, iterate


class Model(NamedTuple):
    """What the linearisation at one point says about where to go."""

    # The step to the solution of the linearised problem. Where that does not exist or is not a
    # minimum, any direction of descent.
    newton: Vector
    # Whether `newton` solves the linearised problem, and so estimates the error.
    solved: Array
    # False where a minimisation has found negative curvature; `newton` then follows it.
    convex: Array
    singular: Array
    # What `System.shortened` and `System.merit` need beside the above.
    extra: Any = None


class System:
    # Whether `Model.solved`, `convex` and `singular` rest on the whole operator. If not, they rest
    # on the directions that an iteration has met, and each answer is probed from another one.
    exhaustive: ClassVar[bool] = True

    def of(self, matvec: Callable, like: Vector) -> "System":
        """The operator `matvec`, on vectors like `like`, in this form; differentiable."""
        raise NotImplementedError

    def __call__(self, v: Vector) -> Vector:
        raise NotImplementedError

    def transposed(self, like: Vector) -> "System":
        raise NotImplementedError

    def solve(self, b: Vector, definite: bool, tolerance: Tolerance) -> tuple[Vector, Array]:
        """The solution, and whether it is accurate. `definite` promises a positive definite one."""
        raise NotImplementedError

    def model(self, r: Vector, minimise: bool, enough: krylov.Enough) -> Model:
        """The model for the residual or gradient `r`. An iteration may stop when `enough`."""
        raise NotImplementedError

    def blank(self, like: Vector, minimise: bool) -> Model:
        """Zeros with the structure of a model."""
        no = jnp.zeros((), bool)
        return Model(like.full(0), no, no, no)

    def shortened(self, model: Model, r: Vector, radius: Array, minimise: bool) -> Vector:
        """A step of length `radius`, for when Newton's is longer or not to be trusted."""
        return model.newton * (radius / nonzero(model.newton.norm()))

    def merit(self, model: Model, r: Vector) -> Array:
        """The size of a root problem's residual."""
        return r.norm()


def accuracy(tolerance: Tolerance) -> float:
    """The largest estimated relative error with which a derivative is returned."""
    return max(tolerance.eps**0.3, tolerance.loose)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scalar(System):
    """One unknown needs no linear algebra: its solves are divisions, written where they occur."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MatrixFree(System):
    matvec: Any = None
    exhaustive = False

    def of(self, matvec: Callable, like: Vector) -> "MatrixFree":
        return MatrixFree(stage(matvec, like))

    def __call__(self, v: Vector) -> Vector:
        return self.matvec(v)

    def transposed(self, like: Vector) -> "MatrixFree":
        return self.of(lambda v: jax.linear_transpose(self.matvec, like)(v)[0], like)

    def solve(self, b: Vector, definite: bool, tolerance: Tolerance) -> tuple[Vector, Array]:
        # A small residual hides a large error if the operator is ill-conditioned. Solving again
        # for the residual brings the error out, as the size of the correction.
        def refine(state: tuple) -> tuple:
            x, before, _, _, rounds = state
            aim = jnp.where(rounds == 0, min(tolerance.rtol, 1e-3) + 10 * tolerance.eps, 1e-3)
            enough = lambda _, residual: residual <= aim
            r = either(rounds > 0, lambda: b - self(x), lambda: b)
            if definite:
                end = krylov.conjugate_gradients(self, r, enough)
                step, done = end.x, end.done
            else:
                step, done = krylov.general(self, r, enough)
            size = step.largest() / nonzero((x + step).largest())
            # The next correction would be smaller again, by about as much as this one was.
            error = jnp.where(done, size * jnp.clip(10 * size / before, 1e-2, 1), jnp.inf)
            going = done & (error > tolerance.loose) & ((size < before / 2) | (rounds == 0))
            return x + step, size, error, going, rounds + 1

        one = jnp.ones((), b.dtype)
        x, _, error, _, _ = iterate(lambda state: state[3], refine, (b.full(0), one, one, True, 0))
        return x, error <= accuracy(tolerance)

    def model(self, r: Vector, minimise: bool, enough: krylov.Enough) -> Model:
        yes = jnp.ones((), bool)
        if not minimise:
            step, done = krylov.general(self, -r, enough)
            return Model(choose(step.finite() & (step.largest() > 0), step, -r), done, yes, ~done)
        end = krylov.conjugate_gradients(self, -r, enough)
        # Go on from the last iterate along the direction of negative curvature, as far again.
        onward = end.direction * (nonzero(end.x.norm()) / nonzero(end.direction.norm()))
        return Model(choose(end.curved, end.x, end.x + onward), end.done, end.curved, ~end.done)
