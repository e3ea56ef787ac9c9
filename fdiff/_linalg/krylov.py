"""Iterative linear solvers on `Vector`s.

They are fdiff's own because each must say how far it got, watch a weighted residual too, and use
only operations that keep arrays sharded.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._linalg.operator import Goal, Solved
from fdiff._linalg.vector import Vector, nonzero
from fdiff._tracing.lanes import choose, when
from fdiff._tracing.mesh import iterate

_HIGHEST = lax.Precision.HIGHEST
# Exact arithmetic needs no more iterations than unknowns; rounding can take several times as many.
_PER_UNKNOWN, _MOST_ITERATIONS = 10, 20_000
# The most steps of BiCGStab without a new least residual.
_PATIENCE = 2000
# The most numbers in the basis of GMRES, and the range of its depth.
_BASIS, _DEPTHS = 2**22, (30, 200)


def _budget(b: Vector) -> int:
    return min(_PER_UNKNOWN * (b.size + 10), _MOST_ITERATIONS)


class _Meter(NamedTuple):
    """Measures residuals for a right-hand side of length one, weighted and not."""

    share: Array
    weights: Vector

    def left(self, r: Vector) -> Array:
        weighted = r * self.weights
        return jnp.sqrt(jnp.maximum(r.dot(r), weighted.dot(weighted)))

    def unmet(self, r: Vector, left: Array) -> Array:
        # A recurrence's residual goes on falling below rounding, which lets it reach components
        # that others dwarf. That ends where its square underflows.
        limits = jnp.finfo(r.dtype)
        return (left > self.share) & (r.dot(r) > limits.tiny / limits.eps)


def solve(matvec: Callable, b: Vector, goal: Goal, definite: bool) -> Solved:
    """By conjugate gradients if `definite`; else by BiCGStab, and GMRES where that fails."""
    size = b.norm()
    unit = b / nonzero(size)
    weights = goal.weights / nonzero((unit * goal.weights).norm())
    meter = _Meter(jnp.asarray(goal.share, b.dtype), weights)
    found = (_conjugate_gradients if definite else _general)(matvec, unit, meter)
    return found._replace(x=found.x * size, sound=found.sound & jnp.isfinite(size))


class _Conjugate(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    squared: Array
    left: Array
    steps: Array
    curved: Array


def _conjugate_gradients(matvec: Callable, b: Vector, meter: _Meter) -> Solved:
    def advance(s: _Conjugate) -> _Conjugate:
        image = matvec(s.direction)
        curvature = s.direction.dot(image)
        curved = curvature > 0
        length = jnp.where(curved, s.squared / curvature, 0)
        x, r = s.x + s.direction * length, s.r - image * length
        squared = r.dot(r)
        turned = choose(curved, r + s.direction * (squared / s.squared), s.direction)
        return _Conjugate(x, r, turned, squared, meter.left(r), s.steps + 1, curved)

    going = lambda s: meter.unmet(s.r, s.left) & s.curved & (s.steps < _budget(b))
    one = b.dot(b)
    end = iterate(going, advance, _Conjugate(b.full(0), b, b, one, one, jnp.int32(0), one >= 0))
    # Go on from the last iterate along the direction of negative curvature, as far again.
    onward = end.direction * (nonzero(end.x.norm()) / nonzero(end.direction.norm()))
    return Solved(choose(end.curved, end.x, end.x + onward), end.left, end.curved, end.steps)


class _Stabilised(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    rho: Array
    left: Array
    best: Array
    patience: Array
    steps: Array


def _general(matvec: Callable, b: Vector, meter: _Meter) -> Solved:
    def advance(s: _Stabilised) -> _Stabilised:
        image = matvec(s.direction)
        alpha = s.rho / b.dot(image)
        half = s.r - image * alpha
        second = matvec(half)
        omega = second.dot(half) / nonzero(second.dot(second))
        x, r = s.x + s.direction * alpha + half * omega, half - second * omega
        rho, squared = b.dot(r), r.dot(r)
        direction = r + (s.direction - image * omega) * (rho / s.rho * alpha / omega)
        patience = jnp.where(squared < s.best, patient, s.patience - 1)
        # After a breakdown, or growth that rounding will not undo, the last iterate stands.
        sound = squared < 1 / jnp.finfo(b.dtype).eps
        x, r = choose(sound, (x, r), (s.x, s.r))
        best = jnp.fmin(squared, s.best)
        return _Stabilised(x, r, direction, rho, meter.left(r), best, patience * sound, s.steps + 1)

    going = lambda s: meter.unmet(s.r, s.left) & (s.patience > 0) & (s.steps < _budget(b))
    patient, one = jnp.int32(min(2 * b.size, _PATIENCE)), b.dot(b)
    end = iterate(
        going, advance, _Stabilised(b.full(0), b, b, one, one, one, patient, jnp.int32(0))
    )
    failed = end.r.dot(end.r) > meter.share**2
    x, left = when(failed, lambda: _gmres(matvec, b, meter, failed), (end.x, end.left))
    return Solved(x, left, x.finite(), 2 * end.steps + failed * _budget(b))


def _gmres(matvec: Callable, b: Vector, meter: _Meter, needed: Array) -> tuple[Vector, Array]:
    """Restarted, for as long as a cycle gains anything."""
    depth = min(b.size, max(_DEPTHS[0], min(_DEPTHS[1], _BASIS // b.size)))

    def cycle(state: tuple) -> tuple:
        x, r, before, _, cycles = state
        trial = x + _cycle(matvec, r / before, depth, meter.share / before) * before
        residual = b - matvec(trial)
        after = residual.norm()
        x, r = choose(after < before, (trial, residual), (x, r))
        return x, r, after, (after < 0.99 * before) & (after > meter.share), cycles + 1

    going = lambda state: state[3] & (state[4] * depth < _budget(b))
    x, r, *_ = iterate(going, cycle, (b.full(0), b, b.norm(), needed, 0))
    return x, meter.left(r)


def _cycle(matvec: Callable, b: Vector, depth: int, share: Array) -> Vector:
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
        return (k == 0) | (k < depth) & (jnp.abs(rotation[k, 0]) > share) & (v.largest() > 0)

    empty = b.map(lambda x: lax.broadcast(jnp.zeros_like(x), (depth + 1,)))
    identity = jnp.eye(depth + 1, dtype=b.dtype)
    k, basis, _, triangle, rotation = iterate(going, advance, (0, empty, b, identity, identity))
    target = jnp.where(rows < k, rotation[:, 0], 0)
    return combine(basis, lax.linalg.triangular_solve(triangle, target, left_side=True))
