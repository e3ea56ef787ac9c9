"""Fixed-point iteration, plain and with Anderson's acceleration. The residual is `x - f(x)`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.task import Approach, Task
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import iterate

# The slowest contraction that the estimate of the remaining distance allows for.
_SLOWEST = 0.99


class _State(NamedTuple):
    x: Vector
    trial: Vector
    r: Vector
    # The residual's length, and that at the start.
    size: Array
    first: Array
    # Differences of successive images and residuals, newest first.
    images: list[Vector]
    residuals: list[Vector]
    steps: Array
    settled: Array


def iterate_map(task: Task, start: Vector, memory: int = 0, slowest: Any = jnp.inf) -> Approach:
    """Gives up, for Newton's method to take over, when a step contracts by less than `slowest`."""

    def advance(s: _State) -> _State:
        x, first = s.trial, s.steps < 0
        r = task.problem.f(x)
        size, image = r.norm(), x - r
        rate = jnp.where(first, 0, size / s.size)
        if memory:
            scale = jnp.where(first, 0, 1 / nonzero((r - s.r).norm()))
            images = [(image - (s.x - s.r)) * scale, *s.images[:-1]]
            s = s._replace(images=images, residuals=[(r - s.r) * scale, *s.residuals[:-1]])
            image = _mixed(image, r, s.images, s.residuals)
        task.progress(s.steps + 1, r)
        # What is left to go is the sum of a geometric series of steps.
        close = ~abs(r).exceeds(task.aim(x, start) * (1 - jnp.minimum(rate, _SLOWEST)))
        close |= (rate >= 1) & ~abs(r).exceeds(task.aim(x, start))
        worse = ~jnp.isfinite(size) | (rate > jnp.maximum(slowest, 1))
        x, trial = choose(worse, s.x, x), task.box.clip(image)
        s = s._replace(
            first=jnp.where(first, size, s.first), settled=close | worse | (rate > slowest)
        )
        return s._replace(x=x, trial=trial, r=r, size=size, steps=s.steps + 1)

    zeros, zero, no = start.full(0), jnp.zeros((), start.dtype), jnp.zeros((), bool)
    empty = [zeros] * memory
    first = _State(start, start, zeros, zero, zero, empty, empty, jnp.int32(-1), no)
    end = iterate(lambda s: ~s.settled & (s.steps < task.max_steps), advance, first)
    return Approach(end.x, end.steps, end.settled & (end.size <= end.first))


def _mixed(image: Vector, r: Vector, images: list[Vector], residuals: list[Vector]) -> Vector:
    """The combination of recent images whose combined residual is least."""
    gram = jnp.array([[a.dot(b) for b in residuals] for a in residuals])
    ridge = jnp.finfo(gram.dtype).eps ** 0.7 * jnp.eye(len(gram), dtype=gram.dtype)
    weights = jnp.linalg.solve(gram + ridge, jnp.array([a.dot(r) for a in residuals]))
    for weight, difference in zip(weights, images):
        image = image - difference * weight
    return image
