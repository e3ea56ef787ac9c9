"""Iterative linear solvers on `Vector`s.

JAX's own do not serve, because each must report the residual that it reached, monitor a weighted
residual too, and use only operations that keep arrays sharded.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg.lanes import Lanes
from fdiff._linalg.operator import Goal, Solved
from fdiff._linalg.vector import Vector, nonzero, underflow

_HIGHEST = lax.Precision.HIGHEST
# Exact arithmetic needs no more iterations than unknowns; rounding can take several times as many.
_PER_UNKNOWN, _MOST_ITERATIONS = 10, 20_000
# BiCGStab stops after `_PATIENCE` steps without a new smallest residual, and GMRES, whose steps
# cost far more, then gets as many. An impatient solve waits `_HASTE` plus the steps so far.
_PATIENCE, _HASTE = 2000, 40
# A GMRES cycle that leaves more than this fraction of its residual has stagnated.
_GAIN, _HASTY_GAIN = 0.99, 0.9
# The most elements in the GMRES basis, and the range of the restart length.
_BASIS, _DEPTHS = 2**22, (30, 200)


def _budget(b: Vector) -> int:
    return min(_PER_UNKNOWN * (b.size + 10), _MOST_ITERATIONS)


class _Meter(NamedTuple):
    """The stopping test, on plain and weighted residuals, for a right-hand side of norm one."""

    share: Array
    weights: Vector

    def left(self, r: Vector) -> Array:
        weighted = r * self.weights
        return jnp.sqrt(jnp.maximum(r.inner(r), weighted.inner(weighted)))

    def unmet(self, r: Vector, left: Array) -> Array:
        # The recursively updated residual keeps falling below the rounding level, which lets it
        # resolve components far smaller than the rest. That ends when its square underflows.
        return (left > self.share) & (r.inner(r) > underflow(r.dtype))


class _Conjugate(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    rho: Array
    left: Array
    steps: Array
    curved: Array


class _Stabilised(NamedTuple):
    x: Vector
    r: Vector
    direction: Vector
    rho: Array
    left: Array
    # Each lane's smallest squared residual and, in an impatient solve, the iterate that had it.
    least: Array
    best: Vector | None
    patience: Array
    steps: Array


class Krylov(NamedTuple):
    """An operator and its preconditioner. Unless `patient`, a solve stops when it stagnates."""

    matvec: Callable
    inverse: Callable | None
    lanes: Lanes
    patient: bool

    def solve(self, b: Vector, goal: Goal, definite: bool) -> Solved:
        """By conjugate gradients if `definite`; else by BiCGStab, and GMRES where that fails."""
        size = b.norm()
        unit = b / nonzero(size)
        weights = goal.weights / nonzero((unit * goal.weights).norm())
        meter = _Meter(jnp.asarray(goal.share, b.dtype), weights)
        found = (self._conjugate_gradients if definite else self._general)(unit, meter)
        return found._replace(x=found.x * size, sound=found.sound & jnp.isfinite(size))

    def _inverted(self, r: Vector) -> Vector:
        return r if self.inverse is None else self.inverse(r)

    def _conjugate_gradients(self, b: Vector, meter: _Meter) -> Solved:
        dot, times = self.lanes.dot, self.lanes.times

        def advance(s: _Conjugate) -> _Conjugate:
            z = self._inverted(s.r)
            rho = dot(s.r, z)
            live = jnp.abs(rho) > underflow(b.dtype)
            direction = z + times(s.direction, jnp.where(live & (s.steps > 0), rho / s.rho, 0))
            image = self.matvec(direction)
            curvature = dot(direction, image)
            length = jnp.where(live & (curvature > 0), rho / curvature, 0)
            x, r = s.x + times(direction, length), s.r - times(image, length)
            steps = jnp.where(live.any(), s.steps + 1, _budget(b))
            return _Conjugate(x, r, direction, rho, meter.left(r), steps, ~live | (curvature > 0))

        going = lambda s: meter.unmet(s.r, s.left) & s.curved.all() & (s.steps < _budget(b))
        zeros, one = b.full(0), dot(b, b)
        first = _Conjugate(zeros, b, zeros, one, b.inner(b), jnp.int32(0), one >= 0)
        end = iterate(going, advance, first)
        # If negative curvature was found, add a step along it that is as long as the last iterate.
        length = nonzero(end.x.norm()) / nonzero(end.direction.norm())
        x = end.x + times(end.direction, jnp.where(end.curved, 0, length))
        return Solved(x, end.left, end.curved.all(), end.steps)

    def _stabilised(self, b: Vector, meter: _Meter) -> _Stabilised:
        dot, times, limits = self.lanes.dot, self.lanes.times, jnp.finfo(b.dtype)
        matvec = lambda v: self.matvec(self._inverted(v))

        def advance(s: _Stabilised) -> _Stabilised:
            image = matvec(s.direction)
            alpha = s.rho / dot(b, image)
            half = s.r - times(image, alpha)
            second = matvec(half)
            omega = dot(second, half) / nonzero(dot(second, second))
            x, r = s.x + times(s.direction, alpha) + times(half, omega), half - times(second, omega)
            rho, squared = dot(b, r), dot(r, r)
            direction = r + times(s.direction - times(image, omega), rho / s.rho * alpha / omega)
            # After a breakdown, or growth too large to recover from, keep the previous iterate.
            sound = (squared < 1 / limits.eps) & (s.patience > 0)
            x, r = self.lanes.choose(sound, x, s.x), self.lanes.choose(sound, r, s.r)
            better = sound & (squared < s.least)
            patience = jnp.where(better, patient(s.steps), s.patience - 1) * sound
            if self.lanes.apart is not None:
                # Stop a lane that has converged, or it might go on to break down.
                weighted = dot(r * meter.weights, r * meter.weights)
                patience *= jnp.maximum(squared, weighted) * squared.size > meter.share**2
            least, left = jnp.where(better, squared, s.least), meter.left(r)
            best = s.best and self.lanes.choose(better, x, s.best)
            return _Stabilised(x, r, direction, rho, left, least, best, patience, s.steps + 1)

        def patient(steps: Array) -> Array:
            return jnp.minimum(_PATIENCE if self.patient else _HASTE + steps, 2 * b.size)

        going = lambda s: meter.unmet(s.r, s.left) & (s.patience > 0).any() & (s.steps < _budget(b))
        zeros, one, none = b.full(0), dot(b, b), jnp.int32(0)
        best = None if self.patient else zeros
        patience = jnp.full_like(one, patient(none), jnp.int32)
        first = _Stabilised(zeros, b, b, one, b.inner(b), one, best, patience, none)
        return iterate(going, advance, first)

    def _general(self, b: Vector, meter: _Meter) -> Solved:
        matvec, limits = lambda v: self.matvec(self._inverted(v)), jnp.finfo(b.dtype)
        end = self._stabilised(b, meter)
        # GMRES ignores the weights, so its target is lowered by the factor by which they have
        # raised this residual.
        plain = end.r.norm()
        share = meter.share * jnp.fmin(plain / end.left / 2, 1 / 2)
        failed = (end.left > meter.share) & (plain > limits.eps)

        def rescued() -> tuple[Vector, Array, Array]:
            if end.best is None:
                x, r, used = gmres(matvec, b, share, _PATIENCE * failed, _depth(b), _GAIN)
                return x, meter.left(r), used
            rest = b - matvec(end.best)
            x, r, used = gmres(matvec, rest, share, _budget(b) * failed, _DEPTHS[0], _HASTY_GAIN)
            return end.best + x, meter.left(r), used + 1

        x, left, used = when(failed, rescued, (end.x, end.left, jnp.int32(0)))
        x = self._inverted(x)
        return Solved(x, left, x.finite(), 2 * end.steps + used)


def _depth(b: Vector) -> int:
    return max(_DEPTHS[0], min(_DEPTHS[1], _BASIS // b.size))


def least_residual(matvec: Callable, b: Vector, products: int) -> Vector:
    """The solution of least residual that GMRES finds within this many `products`."""
    size, eps, depth = b.norm(), jnp.finfo(b.dtype).eps, _depth(b)
    if products > depth:
        return gmres(matvec, b, size * eps, products, depth, 1)[0]
    return _cycle(matvec, b / nonzero(size), min(products, b.size), jnp.asarray(eps))[0] * size


def gmres(
    matvec: Callable, b: Vector, enough: Array, products: Array | int, depth: int, gain: float
) -> tuple[Vector, Vector, Array]:
    """Restarted GMRES: the solution, its residual, and how many of the `products` it used.

    It restarts while each cycle leaves less than the fraction `gain` of its residual. If `gain` is
    below one, it also stops when the remaining cycles, at this rate, would not reach `enough`.
    """
    depth = min(depth, b.size)

    def cycle(state: tuple) -> tuple:
        x, r, before, _, left = state
        step, used = _cycle(matvec, r / before, depth, enough / before, left - 1)
        trial = x + step * before
        residual = b - matvec(trial)
        after = residual.norm()
        x, r = choose(after < before, (trial, residual), (x, r))
        left -= used + 1
        in_reach = (gain == 1) | (after * (after / before) ** (left / depth) <= enough)
        return x, r, after, (after < gain * before) & (after > enough) & in_reach, left

    first = b.full(0), b, b.norm(), b.norm() > enough, jnp.asarray(products, jnp.int32)
    x, r, _, _, left = iterate(lambda state: state[3] & (state[4] > 1), cycle, first)
    return x, r, first[4] - left


def _cycle(
    matvec: Callable, b: Vector, depth: int, share: Array, most: Array | int = _MOST_ITERATIONS
) -> tuple[Vector, Array]:
    """One GMRES cycle for the unit vector `b`: the solution, and the Krylov dimension used."""
    rows = jnp.arange(depth + 1, dtype=jnp.int32)
    project = lambda basis, v: sum(map(_overlaps, basis.leaves, v.leaves))
    mixed = lambda q, weights: jnp.tensordot(weights, q, 1, precision=_HIGHEST)
    combine = lambda basis, weights: basis.map(mixed, weights)
    stored = lambda basis, v, k: basis.map(lax.dynamic_update_index_in_dim, v, k, 0)

    def advance(state: tuple) -> tuple:
        k, basis, v, _, triangle, rotation = state
        v, heights = matvec(v), jnp.zeros(depth + 1, b.dtype)
        for _ in range(2):  # Two passes of Gram-Schmidt are orthogonal to working precision.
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
        # The basis is written only after it has been read, so that XLA updates it in place.
        v /= nonzero(length)
        return k + 1, stored(basis, v, k + 1), v, length, triangle.at[:, k].set(entries), rotation

    def going(state: tuple) -> Array:
        k, _, _, length, _, rotation = state
        unmet = (jnp.abs(rotation[k, 0]) > share) & (length > 0)
        return (k == 0) | (k < jnp.minimum(depth, most)) & unmet

    empty = b.map(lambda x: lax.broadcast(jnp.zeros_like(x), (depth + 1,)))
    identity = jnp.eye(depth + 1, dtype=b.dtype)
    first = jnp.int32(0), stored(empty, b, 0), b, identity[0, 0], identity, identity
    k, basis, _, _, triangle, rotation = iterate(going, advance, first)
    target = jnp.where(rows < k, rotation[:, 0], 0)
    return combine(basis, lax.linalg.triangular_solve(triangle, target, left_side=True)), k


def _overlaps(basis: Array, x: Array) -> Array:
    if any(jax.typeof(x).sharding.spec):  # JAX does not contract along an explicit mesh axis.
        return (basis * x).sum(range(1, basis.ndim))
    return jnp.tensordot(basis, x, x.ndim, precision=_HIGHEST)
