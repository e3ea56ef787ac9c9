"""An operator that is known only by its products."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.mesh import iterate
from fdiff._jaxpr.walker import Walker, bind
from fdiff._linalg import krylov
from fdiff._linalg.lanes import Lanes
from fdiff._linalg.operator import Goal, Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.vector import Vector
from fdiff._tracing.closures import Closure, stage

# The random products that estimate a row's size. Its terms may cancel in one, but rarely in all.
_SAMPLES = 4
# Shifted solves are the inner part of an iteration, which a shorter time step also helps. So they
# take one GMRES cycle of `_DEPTH`, to a scaled residual of `_NEGLIGIBLE`, with the relative
# residual kept within the range `_FORCING`.
_NEGLIGIBLE, _FORCING, _DEPTH = 1e-3, (1e-6, 1e-3), 40


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MatrixFree(Operator):
    matvec: Any = None
    transposable: bool = field(default=True, metadata={"static": True})
    # The user's preconditioner `(x, r) -> J(x)⁻¹ r` and its transpose, and the point `x`.
    precondition: Any = None
    point: Any = None
    flipped: bool = field(default=False, metadata={"static": True})
    patient: bool = field(default=True, metadata={"static": True})
    # How many trailing leaves are least-squares residuals, which a solve eliminates.
    eliminated: int = field(default=0, metadata={"static": True})
    explicit = False

    def around(self, x: Vector | None) -> "MatrixFree":
        if x is None or self.precondition is None:
            return replace(self, precondition=None)
        return replace(self, point=lax.stop_gradient(x))

    def augmented(self, residuals: Vector) -> "MatrixFree":
        return replace(self, eliminated=len(residuals.leaves))

    def impatient(self) -> "MatrixFree":
        return replace(self, patient=False)

    def of(self, matvec: Callable, like: Vector) -> "MatrixFree":
        return replace(self, matvec=stage(matvec, like))

    def __call__(self, v: Vector) -> Vector:
        return self.matvec(v)

    def transposed(self, like: Vector) -> "MatrixFree | None":
        if not self.transposable:
            return None
        flipped = replace(self, flipped=not self.flipped)
        return replace(flipped, matvec=transposed(self.matvec, like))

    def row_sizes(self, columns: Vector) -> Vector:
        def sample(state: tuple) -> tuple:
            sizes, seed = state
            return sizes.at_least(abs(self(columns * columns.scattered(seed)))), seed + 1

        return iterate(lambda state: state[1] <= _SAMPLES, sample, (columns * 0, 1))[0]

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        if self.eliminated:
            return self._by_elimination(scaling, shift, definite)
        shrink = scaling.rows**-1
        scaled = lambda v: self(v * scaling.columns) * shrink + v * shift
        inverse = self.precondition and self._roughly_inverted(scaling, shift)
        lanes = Lanes.of((lambda v: scaled(inverse(v))) if inverse else scaled, shift)
        return partial(krylov.Krylov(scaled, inverse, lanes, self.patient).solve, definite=definite)

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        """GMRES on the real and imaginary parts, preconditioned with the real shift `|s|`."""
        units = shifts.units
        plain = lambda operator, x: operator(Vector([x])).leaves[0]
        mass = (lambda x: x) if shifts.mass is None else partial(plain, shifts.mass)

        def one(shift: Array, b: Array) -> tuple[Array, Array]:
            def solution(r: Vector) -> Array:
                return jax.vmap(lambda r: shifts.precondition(abs(shift), r * units))(r.leaves[0])

            def matvec(r: Vector) -> Vector:
                x = solution(r)
                charged = _parts(shift * _whole(jax.vmap(mass)(x)))
                changed = jax.vmap(lambda x: shifts.step * plain(self, x))(x)
                return Vector([(charged - changed) / units[None]])

            right = Vector([_parts(b) / units[None]])
            goal = jnp.clip(_NEGLIGIBLE, *(share * right.norm() for share in _FORCING))
            x, left, _ = krylov.gmres(matvec, right, goal, _DEPTH + 1, _DEPTH, 0)
            return _whole(solution(x)), left.largest()

        def solve(b: Array) -> tuple[Array, Array]:
            each = jnp.asarray(shifts.values.repeat(b.shape[1]), b.dtype)
            x, left = lax.map(lambda pair: one(*pair), (each, b.reshape(len(each), -1)))
            return x.reshape(b.shape), Vector([left]).largest()

        return solve

    def _by_elimination(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        """With refinement, these are the corrected seminormal equations, as accurate as QR."""
        parts = lambda v: v.split(-self.eliminated)
        (like, residuals), units = parts(shift * 0), Scaling(*(parts(v)[0] for v in scaling))
        forward = lambda v: parts(self(v.join(residuals)))[1]
        gathered = lambda v, s: parts(self(v.join(s)))[0]
        hessian = replace(self, eliminated=0).of(lambda v: gathered(v, forward(v)), like)
        inverse = hessian.factor(units, parts(shift)[0], definite)

        def solve(b: Vector, goal: Goal) -> Solved:
            top, below = parts(b)
            top += gathered(like, below) / units.rows
            found = inverse(top, goal._replace(weights=parts(goal.weights)[0]))
            return found._replace(x=found.x.join(forward(found.x * units.columns) - below))

        return solve

    def _roughly_inverted(self, scaling: Scaling, shift: Vector) -> Callable:
        """The scaled preconditioner. It is the identity on held components and multipliers."""
        closure = self.precondition[self.flipped]
        count, held = len(closure.result.leaves), shift.map(lambda s: s >= 1)
        first = lambda v: Vector(v.leaves[:count])

        def apply(r: Vector) -> Vector:
            image = closure(first(self.point), first(held.where(0, r) * scaling.rows))
            return held.where(r, Vector((image / scaling.columns).leaves + r.leaves[count:]))

        return apply


def transposed(matvec: Callable, like: Vector) -> Closure:
    f = stage(lambda v: jax.linear_transpose(matvec, like)(v)[0], like)
    return stage(
        lambda v: Vector(_MatrixFirst().run(f.program.jaxpr, [*f.consts, *v.leaves])), like
    )


class _MatrixFirst(Walker):
    """Rewrites `v @ A.T` as `A @ v`. On a CPU, XLA copies the matrix for each product of the first
    kind, which is what JAX makes when it transposes `v @ A`."""

    def default(self, eqn: Any, values: list[Array]) -> list[Array]:
        axes = eqn.params.get("dimension_numbers") if eqn.primitive is lax.dot_general_p else None
        if axes != (((0,), (1,)), ((), ())) or jnp.ndim(values[0]) > 1:
            return bind(eqn, values)
        swapped = eqn.params | {"dimension_numbers": (((1,), (0,)), ((), ()))}
        return bind(eqn.replace(params=swapped), values[::-1])


def _parts(x: Array) -> Array:
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x[None]


def _whole(parts: Array) -> Array:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]
