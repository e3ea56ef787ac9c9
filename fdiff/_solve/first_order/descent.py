"""Projected gradient descent and L-BFGS: one backtracking loop, with and without a memory."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose
from fdiff._device.mesh import either, iterate
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.job import Approach, Job
from fdiff._solve.problem import free


class _Memory(NamedTuple):
    """The latest steps and changes of gradient, newest first, and the inverse curvature."""

    steps: list[Vector]
    changes: list[Vector]
    inverses: list[Array]
    scale: Array

    def learn(self, step: Vector, change: Vector) -> "_Memory":
        length = change.norm()
        curvature = step.dot(change)
        keep = lambda new, old: [new, *old][: len(old)]
        learnt = _Memory(
            keep(step, self.steps),
            keep(change, self.changes),
            keep(1 / curvature, self.inverses),
            step.dot(change / length) / length,  # XLA would square the length, which underflows.
        )
        # Negative curvature gives no usable update, but it means that longer steps are safe.
        usable = curvature > jnp.finfo(step.dtype).eps * step.norm() * length
        return choose(usable, learnt, self._replace(scale=2 * self.scale))

    def direction(self, gradient: Vector) -> Vector:
        """The two-loop recursion."""
        pairs, weights, v = list(zip(self.steps, self.changes, self.inverses)), [], -gradient
        for step, change, inverse in pairs:
            weights.append(inverse * step.dot(v))
            v = v - change * weights[-1]
        v = v * self.scale
        for (step, change, inverse), weight in reversed(list(zip(pairs, weights))):
            v = v + step * (weight - inverse * change.dot(v))
        return v


class _State(NamedTuple):
    x: Vector
    value: Array
    gradient: Vector
    memory: _Memory
    direction: Vector
    steps: Array
    settled: Array


def descend(job: Job, start: Vector, memory: int) -> Approach:
    problem, box = job.problem, job.problem.box

    def advance(s: _State) -> _State:
        first, x = s.steps < 0, box.clip(s.x + s.direction)
        gradient, value = problem.evaluate(x)
        step, finite = x - s.x, gradient.finite() & lax.is_finite(value)
        slope = s.gradient.dot(step)
        # Once values differ by rounding alone, the slopes at both ends estimate the decrease.
        level = jnp.abs(value - s.value) <= 8 * job.tolerance.eps * jnp.abs(s.value)
        fall = jnp.where(level, (slope + gradient.dot(step)) / 2, value - s.value)
        moved = finite & (first | (fall < 1e-4 * jnp.minimum(slope, 0)))

        def accept() -> _State:
            side = box.pressed(x, gradient)
            guess = s.memory._replace(scale=(x.norm() + 1) / 10 / nonzero(gradient.norm()))
            change = free(side, gradient - s.gradient, 0)
            learnt = choose(first, guess, s.memory.learn(step, change))
            direction = free(side, learnt.direction(free(side, gradient, 0)), 0)
            return _State(x, value, gradient, learnt, direction, s.steps, s.settled)

        s = either(moved, accept, lambda: s._replace(direction=s.direction * 0.3))
        job.report(s.steps + 1, s.gradient)
        error = (s.direction / job.aim(s.x, start)).largest()
        return s._replace(steps=s.steps + 1, settled=~(error > 1) | first & ~finite)

    zero, zeros = jnp.zeros((), start.dtype), start.full(0)
    empty = _Memory([zeros] * memory, [zeros] * memory, [zero] * memory, zero)
    first = _State(start, zero, zeros, empty, zeros, jnp.int32(-1), jnp.zeros((), bool))
    end = iterate(lambda s: ~s.settled & (s.steps < job.max_steps), advance, first)
    return Approach(end.x, end.steps, end.settled)
