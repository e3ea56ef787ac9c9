"""Dense matrices as operators, for stiff steps and constrained solves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._linalg.blocks import inverted
from fdiff._linalg.factors import divided, inverse_of, triangle
from fdiff._linalg.operator import Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.vector import Vector

# Shifted matrices up to this size are inverted without a library, whose calls would cost more.
WRITTEN_OUT = 12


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

    def __call__(self, v: Vector) -> Vector:
        return v.unravel(jnp.dot(self.matrix, v.ravel(), precision=lax.Precision.HIGHEST))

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
        """Tikhonov regularisation, which does not depend on the order of the equations."""
        whole = jnp.concatenate([_scaled(self.matrix, scaling), jnp.diag(held.ravel() + shift)])
        solve = lambda b: divided(*triangle(whole, jnp.pad(b, (0, len(b)))))
        return lambda b, goal: Solved.directly(b.unravel(solve(b.ravel())))
