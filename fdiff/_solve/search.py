"""How Newton's method gets near from far away: by steps within a region of trust."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._solve.problem import free
from fdiff._solve.systems import Model
from fdiff._solve.task import Task
from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import either


class Point(NamedTuple):
    """An evaluated point. `r` is zero in the components that `side` says a bound holds."""

    x: Vector
    value: Array
    r: Vector
    side: Vector | None
    model: Model


class Proposal(NamedTuple):
    x: Vector
    # There is nowhere left to look.
    exhausted: Array


def _descends(task: Task, old: Point, x: Vector, value: Array, smaller: Array) -> Array:
    """Whether a minimisation made progress; `smaller` is the new gradient's size over the old's.

    Near the minimum the change in value drowns in noise, and the gradient decides.
    """
    noise = 8 * task.tolerance.eps * jnp.abs(old.value)
    near = ((x - old.x) / (abs(old.x) + 1)).largest() <= task.tolerance.steady
    by_gradient = (smaller < 1) & (value <= old.value + noise) | (smaller < 0.25) & near
    return (value < old.value - noise) | old.model.convex & by_gradient


class Region(NamedTuple):
    """Newton's steps within a radius that grows while the model predicts well."""

    radius: Array
    # Components at whose bound the function is not finite, as `x log x` at 0. They only near it.
    shy: Vector | None

    @classmethod
    def around(cls, task: Task, start: Vector) -> "Region":
        # A long first step may land a minimisation on a far plateau. A root's residual would show
        # that, and an iterative linear solve is too costly to cut short.
        shy = None if task.box.absent else start.full(False, bool)
        if task.minimise and task.system.exhaustive:
            return cls(0.01 * start.norm() + 0.2, shy)
        return cls(100 * (start.norm() + start.size**0.5), shy)

    def improves(self, task: Task, old: Point, x: Vector, value: Array, r: Vector) -> Array:
        if task.minimise:
            return _descends(task, old, x, value, r.norm() / old.r.norm())
        return task.system.merit(old.model, r) < task.system.merit(old.model, old.r)

    def after(self, task: Task, old: Point, new: Point, finite: Array, moved: Array) -> "Region":
        step = new.x - old.x
        length = step.norm()
        # The gain, over what the first-order model promised.
        if task.minimise:
            gain = (old.value - new.value) / jnp.abs(old.r.dot(step))
            gain = jnp.where((new.r.norm() < old.r.norm() / 4) | (old.value == new.value), 1, gain)
        else:
            merit = lambda r: task.system.merit(old.model, r)
            share = jnp.minimum(length / nonzero(old.model.newton.norm()), 1)
            gain = (1 - merit(new.r) / merit(old.r)) / share
        radius = jnp.where(gain > 0.4, jnp.maximum(self.radius, 2.5 * length), self.radius)
        radius = jnp.where(gain < 0.1, length / 2, radius)
        # A bound may have cut the step to nothing; a shorter one turns towards the gradient.
        tried = jnp.where(length > 0, length, jnp.minimum(self.radius, old.model.newton.norm()))
        retreat = jnp.minimum(0.3 * tried, 10 * (old.x.norm() + old.x.size**0.5))
        radius = jnp.where(moved, radius, retreat)
        if self.shy is None:
            return Region(radius, None)
        broken = new.r.map(lambda r, on: on & ~lax.is_finite(r), task.box.on(new.x))
        learnt = broken.map(lambda now, known: now & ~known, self.shy).any()
        return Region(jnp.where(learnt, self.radius, radius), broken.map(jnp.logical_or, self.shy))

    def propose(self, task: Task, at: Point, steps: Array) -> Proposal:
        model, unit = at.model, at.x.norm() + 1
        sound = model.convex & (model.solved | (model.newton.largest() > 0))
        radius = jnp.where(sound, self.radius, jnp.minimum(self.radius, unit))
        shortened = lambda: task.system.shortened(model, at.r, radius, task.minimise)
        step = either(sound & (model.newton.norm() <= radius), lambda: model.newton, shortened)
        trial = task.box.clip(at.x + step)
        if task.minimise and not task.box.absent:
            # Negative curvature leads down both ways, and a bound may close one of them.
            closed = ~model.convex & ((trial - at.x).norm() < 0.1 * radius)
            trial = choose(closed & (steps % 2 == 0), task.box.clip(at.x - step), trial)
            held = task.box.pin(at.x, at.side) - at.x
            short = jnp.minimum(radius / nonzero(held.norm()), 1)
            onto = choose(short < 1, at.x + held * short, task.box.pin(at.x, at.side))
            trial = free(at.side, trial, onto)
        if self.shy is not None:
            wary = self.shy.map(jnp.logical_and, task.box.on(trial))
            trial = wary.where(trial + (at.x - trial) / 100, trial)
        grain = (abs(at.x) + task.tolerance.atol) * task.tolerance.eps
        exhausted = ~(grain.map(lax.lt, self.radius)).any() | ~trial.finite()
        return Proposal(trial, exhausted)
