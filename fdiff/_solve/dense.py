"""Dense linear algebra for a solve: LU with a dogleg for roots, a trust region for minima."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg

from fdiff._solve.krylov import Enough
from fdiff._solve.systems import Model, System, accuracy
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.mesh import either, iterate


def _times(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision=lax.Precision.HIGHEST)


def _length(v: Array) -> Array:
    return Vector([v]).norm()


def _equilibrated(matrix: Array) -> tuple[Array, Array, Array]:
    """The matrix with its rows, then its columns, divided by their largest entries; and those."""
    rows = nonzero(jnp.abs(matrix).max(1))
    columns = nonzero(jnp.abs(matrix / rows[:, None]).max(0))
    return matrix / rows[:, None] / columns, rows, columns


def _has_rank(pivots: Array) -> Array:
    """Whether no pivot of a matrix with entries of size one is lost in rounding."""
    return (jnp.abs(pivots) > 16 * jnp.finfo(pivots.dtype).eps * len(pivots) ** 0.5).all()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(System):
    matrix: Any = None

    def of(self, matvec: Callable, like: Vector) -> "Dense":
        column = lambda unit: matvec(like.full(0) + like.unravel(unit)).ravel()
        return Dense(jax.vmap(column, out_axes=1)(jnp.eye(like.size, dtype=like.dtype)))

    def __call__(self, v: Vector) -> Vector:
        return v.unravel(_times(self.matrix, v.ravel()))

    def transposed(self, like: Vector) -> "Dense":
        return Dense(self.matrix.T)

    def solve(self, b: Vector, definite: bool, tolerance: Tolerance) -> tuple[Vector, Array]:
        matrix, rows, columns = _equilibrated(self.matrix)
        factors, target = linalg.lu_factor(matrix), b.ravel() / rows
        x = linalg.lu_solve(factors, target)
        # The residual may round to zero, so the error estimate adds a rounding's worth to it.
        noise = tolerance.eps * _times(jnp.abs(matrix), jnp.abs(x)) * b.scattered().ravel() / 2
        error = linalg.lu_solve(factors, target - _times(matrix, x) + noise)
        accurate = _length(error) <= accuracy(tolerance) * _length(x)
        return b.unravel(x / columns), accurate & _has_rank(jnp.diag(factors[0]))

    def model(self, r: Vector, minimise: bool, enough: Enough) -> Model:
        return self._bowl(r) if minimise else self._plane(r)

    def blank(self, like: Vector, minimise: bool) -> Model:
        zeros = jnp.zeros(like.size, like.dtype)
        extra = jnp.diag(zeros) if minimise else (zeros, zeros)
        return super().blank(like, minimise)._replace(extra=extra)

    def _plane(self, r: Vector) -> Model:
        matrix, rows, columns = _equilibrated(self.matrix)
        target, factors = -r.ravel() / rows, linalg.lu_factor(matrix)
        regular = _has_rank(jnp.diag(factors[0]))
        # With a shift, the step is short where the system is consistent and long where it is not.
        shifted = lambda: linalg.lu_factor(matrix + _shift(matrix))
        step = linalg.lu_solve(either(regular, lambda: factors, shifted), target) / columns
        # A zero row has no size of its own to measure its residual by.
        solved = jnp.isfinite(step).all() & ((matrix != 0).any(1) | (target == 0)).all()
        weighted = matrix * columns
        downhill = _times(target, weighted)
        downhill = downhill / nonzero(_length(downhill))
        image = _times(weighted, downhill)
        cauchy = downhill * _times(target, image) / nonzero(_times(image, image))
        newton = r.unravel(jnp.where(jnp.isfinite(step).all(), step, cauchy))
        return Model(newton, solved, jnp.ones((), bool), ~regular, (cauchy, rows))

    def _bowl(self, r: Vector) -> Model:
        hessian, gradient = (self.matrix + self.matrix.T) / 2, r.ravel()
        diagonal = jnp.abs(jnp.diag(hessian))
        scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, nonzero(jnp.abs(hessian).max())))
        matrix = hessian / scale / scale[:, None]
        factor = jnp.linalg.cholesky(matrix)
        regular = _has_rank(jnp.diag(factor) ** 2)
        shifted = lambda: jnp.linalg.cholesky(matrix + _shift(matrix))
        factor = either(regular, lambda: factor, shifted)
        convex = jnp.isfinite(factor).all()
        step = jnp.where(convex, -linalg.cho_solve((factor, True), gradient / scale) / scale, 0)
        solved = convex & ((diagonal > 0) | (gradient == 0)).all()
        return Model(r.unravel(step), solved, convex, ~regular, hessian)

    def shortened(self, model: Model, r: Vector, radius: Array, minimise: bool) -> Vector:
        if minimise:
            return r.unravel(_trust_region(model.extra, r.ravel(), radius))
        return r.unravel(_dogleg(model.newton.ravel() / radius, model.extra[0] / radius) * radius)

    def merit(self, model: Model, r: Vector) -> Array:
        return _length(r.ravel() / model.extra[1])


def _shift(matrix: Array) -> Array:
    return jnp.finfo(matrix.dtype).eps ** 0.5 * jnp.eye(len(matrix), dtype=matrix.dtype)


def _dogleg(newton: Array, cauchy: Array) -> Array:
    """Where the path from the origin through `cauchy` to `newton` leaves the unit ball."""
    leg = (newton - cauchy) / nonzero(_length(newton - cauchy))
    first, slant = _length(cauchy), _times(cauchy, leg)
    onward = jnp.sqrt(slant**2 + 1 - first**2) - slant
    return jnp.where(first >= 1, cauchy / first, cauchy + onward * leg)


def _trust_region(hessian: Array, gradient: Array, radius: Array) -> Array:
    """The minimum of the quadratic model within `radius`: -(H + shift)^-1 g for the right shift."""
    # In units where the radius and the model's size are one.
    size = nonzero(jnp.maximum(jnp.abs(hessian).max(), _length(gradient) / radius))
    values, vectors = jnp.linalg.eigh(hessian / size)
    pull = _times(-gradient / radius / size, vectors)
    lifted = values - jnp.minimum(values[0], 0)
    step = lambda shift: jnp.where(pull == 0, 0, pull / (lifted + shift))

    # Newton's method on 1/length - 1, which is concave in the shift and so approached from below.
    def advance(state: tuple) -> tuple:
        shift, count = state
        s = step(shift)
        length = _length(s)
        slope = jnp.where(s == 0, 0, (s / length) ** 2 / (lifted + shift)).sum()
        return shift + (length - 1) / slope, count + 1

    going = lambda state: (_length(step(state[0])) > 1.01) & (state[1] < 50)
    s = step(iterate(going, advance, ((jnp.abs(pull) - lifted).max(initial=0), 0))[0])
    # At a saddle the gradient says nothing; spend what is left on the most negative curvature.
    spare = jnp.sqrt(jnp.maximum(1 - _times(s, s), 0)) * (values[0] < 0)
    return _times(vectors, s.at[0].add(jnp.where(s[0] < 0, -spare, spare))) * radius
