"""Dense matrices: LU and Cholesky, and QR for the Hessian of a sum of squares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._linalg.blocks import inverted
from fdiff._linalg.factors import divided, inverse_of, qr
from fdiff._linalg.operator import Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.vector import Vector

# The rounding of the data and of the factors lifts a singular value of zero by fewer roundings.
CLEAR = 64
# Brings the shift of a fit to about eps**1.5, where its null space costs no more than four digits.
_FINER = 1 / 8
# Shifted matrices up to this size are inverted without a library, whose calls would cost more.
WRITTEN_OUT = 12

_times = partial(jnp.dot, precision=lax.Precision.HIGHEST)


def columns_of(matvec: Callable, like: Vector) -> Array:
    column = lambda unit: matvec(like.full(0) + like.unravel(unit)).ravel()
    return jax.vmap(column, out_axes=1)(jnp.eye(like.size, dtype=like.dtype))


def _scaled(matrix: Array, scaling: Scaling) -> Array:
    n = len(matrix)
    return matrix / scaling.rows.ravel()[:n, None] * scaling.columns.ravel()[:n]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Operator):
    matrix: Any = None

    def of(self, matvec: Callable, like: Vector) -> "Dense":
        return Dense(columns_of(matvec, like))

    def augmented(self, residuals: Vector) -> Operator:
        return Augmented(len(residuals.leaves))

    def __call__(self, v: Vector) -> Vector:
        return v.unravel(_times(self.matrix, v.ravel()))

    def transposed(self, like: Vector) -> "Dense":
        return Dense(self.matrix.T)

    def row_sizes(self, columns: Vector) -> Vector:
        return columns.unravel((jnp.abs(self.matrix) * columns.ravel()).max(1))

    def row_sums(self, columns: Vector) -> Vector:
        return columns.unravel((jnp.abs(self.matrix) * columns.ravel()[None]).sum(1))

    def diagonal(self, like: Vector) -> Vector:
        return like.unravel(jnp.where(jnp.eye(like.size, dtype=bool), self.matrix, 0).sum(1))

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        solve = inverse_of(_scaled(self.matrix, scaling) + jnp.diag(shift.ravel()), definite)
        return lambda b, goal: Solved.directly(b.unravel(solve(b.ravel())))

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        n, dtype = len(self.matrix), shifts.dtype
        mass = shifts.mass.matrix if isinstance(shifts.mass, Dense) else jnp.eye(n, dtype=dtype)
        matrices = jnp.asarray(shifts.values[:, None, None], dtype) * mass.astype(dtype)[None]
        matrices -= (shifts.step * self.matrix).astype(dtype)[None]
        if n <= WRITTEN_OUT:
            inverses = jnp.moveaxis(inverted(jnp.moveaxis(matrices, 0, 2)), 2, 0)
            return lambda b: ((inverses[:, None] * b[:, :, None]).sum(-1), None)
        sizes = jnp.abs(matrices).max(2, keepdims=True).astype(dtype)
        solvers = [inverse_of(matrix, False) for matrix in matrices / sizes]
        return lambda b: (jnp.stack([solve(c).T for solve, c in zip(solvers, b.mT / sizes)]), None)

    def regularised(self, scaling: Scaling, held: Vector, shift: Array) -> Inverse:
        """Tikhonov's, which does not depend on the order of the equations."""
        below = jnp.diag(held.ravel() + shift)
        q, r = qr(jnp.concatenate([_scaled(self.matrix, scaling), below]))
        solve = lambda b: divided(r, _times(b, q[: len(b)]))
        return lambda b, goal: Solved.directly(b.unravel(solve(b.ravel())))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gram(Dense):
    """`JᵀJ + bend`, solved through `J = QR` so as not to square the condition number of `J`.

    Given a right-hand side with a row for each residual too, it solves the augmented system
    `[[bend, Jᵀ], [J, -I]]`. Its `matrix` serves only for products and sizes.
    """

    q: Any = None
    r: Any = None
    bend: Any = None
    # The augmented right-hand side of Newton's step.
    pull: Any = None

    @classmethod
    def of_jacobian(cls, jacobian: Array, held: Array | None = None) -> "Gram":
        """Gauss and Newton's. `held` is 1 for the columns that are empty."""
        m, n = jacobian.shape
        below = jnp.zeros((max(n - m, 0), n), jacobian.dtype) if held is None else jnp.diag(held)
        q, r = qr(jnp.concatenate([jacobian, below]))
        r = r if held is None else r * (1 - held)
        return cls(_times(r.T, r), q[:m], r, jnp.zeros_like(r))

    def fitted(self, residuals: Array, held: Array) -> Array:
        """The step that leaves the least of `residuals`, by the Jacobian alone."""
        return -divided(self.r + jnp.diag(held), _times(residuals, self.q))

    def has_full_rank(self, held: Array) -> Array:
        """Whether its singular values, with columns of one size, are all far above rounding."""
        r = self.r + jnp.diag(held)
        inverse = divided(r / jnp.abs(r).max(0), jnp.eye(len(r), dtype=r.dtype))
        return Vector([inverse]).largest() * (CLEAR * jnp.finfo(r.dtype).eps) < 1

    def bent(self, bend: Array, pull: Vector | None = None) -> "Gram":
        return replace(self, matrix=self.matrix + bend, bend=bend, pull=pull)

    def regularised(self, scaling: Scaling, held: Vector, shift: Array) -> Inverse:
        """The singular values of `J` are the square roots of this operator's."""
        return self.factor(
            scaling, held + shift * jnp.finfo(shift.dtype).eps ** 0.5 * _FINER, False
        )

    def resolution(self, scaling: Scaling, misfit: Array | float) -> Array:
        return super().resolution(scaling, misfit + jnp.abs(_scaled(self.bend, scaling)).max())

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        n = len(self.r)
        stacked = [self.r * scaling.columns.ravel()[:n], jnp.diag(shift.ravel()[:n] ** 0.5)]
        q, r = qr(jnp.concatenate(stacked))
        back = partial(divided, r.T, lower=True)
        # The whole is Rᵀ(I + R⁻ᵀ bend R⁻¹)R, and the middle is near I for a good fit.
        middle = jnp.eye(n, dtype=r.dtype) + back(back(_scaled(self.bend, scaling)).T)
        through = inverse_of(middle, definite)

        def solve(b: Array) -> Array:
            if len(b) == n:
                return divided(r, through(back(b)))
            y = through(back(b[:n]) + _times(_times(b[n:], self.q), q[:n]))
            return jnp.append(divided(r, y), _times(self.q, _times(q[:n], y)) - b[n:])

        return lambda b, goal: Solved.directly(b.unravel(solve(b.ravel())))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Augmented(Operator):
    """The form that makes a `Gram` of an augmented system, whose last leaves are the residuals."""

    leaves: int = field(metadata={"static": True})

    def of(self, matvec: Callable, like: Vector) -> Gram:
        x, residuals = like.split(-self.leaves)
        columns = columns_of(lambda v: matvec(v.join(residuals.full(0))), x)
        return Gram.of_jacobian(columns[x.size :]).bent(columns[: x.size])
