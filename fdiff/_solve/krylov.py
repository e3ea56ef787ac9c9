"""Iterative linear solvers on `Vector`s.

They are fdiff's own because each must say whether it converged, stop on a test of the caller's,
and use only operations that keep arrays sharded. Each takes `enough(x, relative_residual)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import either, iterate

Enough = Callable[[Vector, Array], Array]
_HIGHEST = lax.Precision.HIGHEST


def _budget(b: Vector) -> int:
    return min(10 * b.size + 100, 20_000)


class Conjugate(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    squared: Array
    steps: Array
    done: Array
    # False once `direction` has curvature that is not positive.
    curved: Array


def conjugate_gradients(matvec: Callable, b: Vector, enough: Enough) -> Conjugate:
    """For a symmetric operator. Stops early where it proves not to be positive definite."""
    size = b.norm()
    unit = b / nonzero(size)

    def advance(s: Conjugate) -> Conjugate:
        image = matvec(s.direction)
        curvature = s.direction.dot(image)
        curved = curvature > 0
        length = jnp.where(curved, s.squared / curvature, 0)
        x, r = s.x + s.direction * (length * size), s.r - image * length
        squared = r.dot(r)
        turned = choose(curved, r + s.direction * (squared / s.squared), s.direction)
        done = curved & ((squared == 0) | enough(x, jnp.sqrt(squared)))
        return Conjugate(x, r, turned, squared, s.steps + 1, done, curved)

    going = lambda s: ~s.done & s.curved & (s.steps < _budget(b))
    start = Conjugate(b.full(0), unit, unit, unit.dot(unit), jnp.int32(0), size == 0, size >= 0)
    return iterate(going, advance, start)


def general(matvec: Callable, b: Vector, enough: Enough) -> tuple[Vector, Array]:
    """For any operator: BiCGStab, which is cheap, and GMRES if that breaks down or stagnates."""
    size = nonzero(b.norm())
    unit = b / size
    scaled = lambda x, residual: (residual == 0) | enough(x * size, residual)
    x, done = _bicgstab(matvec, unit, scaled)
    x, done = either(done, lambda: (x, done), lambda: _gmres(matvec, unit, scaled, done))
    return x * size, done


class _Stabilised(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    rho: Array
    residual: Array
    best: Array
    patience: Array
    steps: Array
    done: Array


def _bicgstab(matvec: Callable, b: Vector, enough: Enough) -> tuple[Vector, Array]:
    def advance(s: _Stabilised) -> _Stabilised:
        image = matvec(s.direction)
        alpha = s.rho / b.dot(image)
        half = s.r - image * alpha
        # Dividing by the operator's size keeps the squares below in range.
        second = matvec(half)
        gain = jnp.abs(alpha)
        scaled = second * gain
        omega = gain * scaled.dot(half) / nonzero(scaled.dot(scaled))
        x, r = s.x + s.direction * alpha + half * omega, half - second * omega
        rho, residual = b.dot(r), jnp.sqrt(r.dot(r))
        direction = r + (s.direction - image * omega) * (rho / s.rho * alpha / omega)
        patience = jnp.where(residual < s.best, patient, s.patience - 1)
        best, done = jnp.minimum(residual, s.best), enough(x, residual)
        return _Stabilised(x, r, direction, rho, residual, best, patience, s.steps + 1, done)

    def going(s: _Stabilised) -> Array:
        healthy = (s.residual < jnp.finfo(b.dtype).eps ** -0.5) & (s.patience > 0)
        return ~s.done & healthy & (s.steps < _budget(b))

    patient, one = jnp.int32(min(2 * b.size, 2000)), b.dot(b)
    start = _Stabilised(b.full(0), b, b, one, one, one, patient, jnp.int32(0), one == 0)
    end = iterate(going, advance, start)
    return end.x, end.done & end.x.finite()


def _gmres(matvec: Callable, b: Vector, enough: Enough, skip: Array) -> tuple[Vector, Array]:
    """Restarted. `skip` spares the lanes of a `vmap` that are already solved."""
    depth = min(b.size, max(30, min(200, 2**22 // b.size)))

    def cycle(state: tuple) -> tuple:
        x, r, before, _, _, cycles = state
        x = x + _cycle(matvec, r / before, depth, lambda ratio: enough(x, ratio * before)) * before
        r = b - matvec(x)
        after = r.norm()
        return x, r, after, enough(x, after), after < 0.99 * before, cycles + 1

    going = lambda state: ~state[3] & state[4] & (state[5] * depth < _budget(b))
    x, _, _, done, _, _ = iterate(going, cycle, (b.full(0), b, b.norm(), skip, ~skip, 0))
    return x, done


def _cycle(matvec: Callable, b: Vector, depth: int, enough: Callable) -> Vector:
    """The best solution in one Krylov space of the unit vector `b`."""
    rows = jnp.arange(depth + 1)
    across = lambda x: tuple(range(1, x.ndim))
    column = lambda weights, x: lax.expand_dims(weights, across(x))
    project = lambda basis, v: sum((q * x).sum(across(q)) for q, x in zip(basis.leaves, v.leaves))
    combine = lambda basis, weights: basis.map(lambda q: (q * column(weights, q)).sum(0))

    def advance(state: tuple) -> tuple:
        k, basis, v, triangle, rotation = state
        basis = basis.map(lambda q, x: lax.dynamic_update_index_in_dim(q, x, k, 0), v)
        v, heights = matvec(v), 0
        for _ in range(2):  # Gram-Schmidt twice is orthogonal to rounding.
            overlap = project(basis, v)
            v, heights = v - combine(basis, overlap), heights + overlap
        length = v.norm()
        turned = jnp.dot(rotation, jnp.where(rows == k + 1, length, heights), precision=_HIGHEST)
        radius = jnp.hypot(turned[k], turned[k + 1])
        cos, sin = jnp.where(radius > 0, turned[k] / radius, 0), length / nonzero(radius)
        sin = jnp.where(radius > 0, sin, 1)
        upper, lower = rotation[k], rotation[k + 1]
        rotation = rotation.at[k].set(cos * upper + sin * lower)
        rotation = rotation.at[k + 1].set(cos * lower - sin * upper)
        entries = jnp.where(rows < k, turned, jnp.where(rows == k, nonzero(radius), 0))
        return k + 1, basis, v / nonzero(length), triangle.at[:, k].set(entries), rotation

    def going(state: tuple) -> Array:
        k, _, v, _, rotation = state
        return (k == 0) | (k < depth) & ~enough(jnp.abs(rotation[k, 0])) & (v.largest() > 0)

    empty = b.map(lambda x: lax.broadcast(jnp.zeros_like(x), (depth + 1,)))
    identity = jnp.eye(depth + 1, dtype=b.dtype)
    k, basis, _, triangle, rotation = iterate(going, advance, (0, empty, b, identity, identity))
    target = jnp.where(rows < k, rotation[:, 0], 0)
    return combine(basis, lax.linalg.triangular_solve(triangle, target, left_side=True))
