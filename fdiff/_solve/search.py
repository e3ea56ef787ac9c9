"""How Newton's method gets near from far away: a bracket for one unknown, a region for several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._solve.problem import Box
from fdiff._solve.systems import Model, System
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector, choose, nonzero
from fdiff._tracing.mesh import either


@dataclass(frozen=True)
class Task:
    """One run of Newton's method. `linearized(x)` gives the residual, its derivative, the value."""

    linearized: Callable[[Vector], tuple[Vector, Callable, Array]]
    minimise: bool
    box: Box
    system: System
    tolerance: Tolerance
    max_steps: int | Array
    # If given, the run fails rather than move further from its start.
    leash: Vector | None = None
    report: Callable | None = None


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
    # The minimum is trapped at a point where the slope jumps.
    at_kink: Array


def _descends(task: Task, old: Point, x: Vector, value: Array, smaller: Array) -> Array:
    """Whether a minimisation made progress; `smaller` is the new gradient's size over the old's.

    Near the minimum the change in value drowns in noise, and the gradient decides.
    """
    noise = 8 * task.tolerance.eps * jnp.abs(old.value)
    near = ((x - old.x) / (abs(old.x) + 1)).largest() <= task.tolerance.loose**0.5
    by_gradient = (smaller < 1) & (value <= old.value + noise) | (smaller < 0.25) & near
    return (value < old.value - noise) | old.model.convex & by_gradient


class Bracket(NamedTuple):
    """Newton's steps within a radius, inside a bracket once one is known, for one unknown."""

    radius: Array
    # The far end of the bracket; NaN while there is none.
    wall: Array
    # Where Newton's steps lead nowhere, the signed distance of a widening search; else zero.
    hunt: Array
    # Whether the last step halved the residual. If not, a bracket is bisected.
    quick: Array

    @classmethod
    def around(cls, start: Vector) -> "Bracket":
        (x,) = start.leaves
        return cls(100 * (jnp.abs(x) + 1), x * jnp.nan, x * 0, jnp.ones((), bool))

    def _crossed(self, task: Task, old: Point, x: Array, r: Array) -> Array:
        if task.minimise:
            return lax.sign(r) * (x - old.x.leaves[0]) > 0
        return lax.sign(r) * lax.sign(old.r.leaves[0]) < 0

    def improves(self, task: Task, old: Point, x: Vector, value: Array, r: Vector) -> Array:
        smaller = r.largest() / old.r.largest()
        closer = ~jnp.isnan(self.wall) & ~self._crossed(task, old, x.leaves[0], r.leaves[0])
        if task.minimise:
            return _descends(task, old, x, value, smaller) | closer & (value <= old.value)
        return (smaller < 1) | closer | (smaller == 1) & old.model.solved & (self.hunt == 0)

    def after(self, task: Task, old: Point, new: Point, finite: Array, moved: Array) -> "Bracket":
        (x,), (trial,), (r,) = old.x.leaves, new.x.leaves, new.r.leaves
        length = jnp.abs(trial - x)
        crossed = finite & self._crossed(task, old, trial, r)
        wall = jnp.where(crossed, jnp.where(moved, x, trial), self.wall)
        retreat = jnp.minimum(0.3 * length, 10 * (jnp.abs(x) + 1))
        radius = jnp.where(moved, jnp.maximum(self.radius, 3 * length), retreat)
        quick = moved & (jnp.abs(r) <= old.r.largest() / 2)
        if task.minimise:
            return Bracket(radius, wall, self.hunt, quick)
        # Damping has not helped: `x` is at a bound, on a plateau or at a minimum of the residual.
        futile = ~old.model.solved | (1e4 * length < old.model.newton.largest())
        begin = jnp.where(finite & futile, 1e-3 * (jnp.abs(x) + 1), 0)
        hunt = jnp.where(self.hunt == 0, begin, -2 * self.hunt)
        hunt = jnp.where(moved | ~jnp.isnan(wall), 0, hunt)
        return Bracket(jnp.where(self.hunt == 0, radius, self.radius), wall, hunt, quick)

    def propose(self, task: Task, at: Point, steps: Array) -> Proposal:
        (x,), (r,), (newton,) = at.x.leaves, at.r.leaves, at.model.newton.leaves
        unit, width = jnp.abs(x) + 1, jnp.abs(self.wall - x)
        blind = jnp.where(r > 0, -unit, unit)
        if task.minimise and task.box.upper is not None:
            blind = jnp.where(x >= task.box.upper.leaves[0], -unit, blind)
        wanted = jnp.where(at.model.singular, blind, newton)
        trial = x + jnp.clip(wanted, -self.radius, self.radius)
        inside = lax.sign(trial - x) * (self.wall - trial) > 0
        bisect = (width > 0) & ~(inside & self.quick & ~at.model.singular)
        trial = jnp.where(bisect, x + (self.wall - x) / 2, trial)
        grain = task.tolerance.eps * (jnp.abs(x) + task.tolerance.atol)
        exhausted = (jnp.where(width > 0, width, self.radius) <= grain) & (self.hunt == 0)
        at_kink = jnp.zeros((), bool)
        if task.minimise:
            # At a pole, unlike at a kink, the slope changes by its own size within the bracket.
            narrow = width <= 1e-3 * task.tolerance.aim(at.x).leaves[0] + 2 * grain
            at_kink = narrow & (jnp.abs(r) > 1e3 * jnp.abs(at.model.extra) * width)
        else:
            trial = jnp.where(self.hunt == 0, trial, x + self.hunt)
            exhausted |= jnp.abs(self.hunt) > 1e9 * unit
            if task.box.lower is not None and task.box.upper is not None:
                end = jnp.where(steps == 0, task.box.lower.leaves[0], task.box.upper.leaves[0])
                trial = jnp.where((steps < 2) & lax.is_finite(end) & ~(width > 0), end, trial)
        return Proposal(task.box.clip(Vector([trial])), exhausted, at_kink)

    def learns_from(self, task: Task, steps: Array) -> Array:
        """False for the visits to the two bounds, which only look for a change of sign."""
        both = not task.minimise and None not in task.box
        return steps >= (2 if both else 0)


class Region(NamedTuple):
    """Newton's steps within a radius that grows while the model predicts well."""

    radius: Array

    @classmethod
    def around(cls, start: Vector) -> "Region":
        return cls(100 * (start.norm() + start.size**0.5))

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
            gain = jnp.where(new.r.norm() < old.r.norm() / 4, 1, gain)
        else:
            merit = lambda r: task.system.merit(old.model, r)
            share = jnp.minimum(length / nonzero(old.model.newton.norm()), 1)
            gain = (1 - merit(new.r) / merit(old.r)) / share
        radius = jnp.where(gain > 0.4, jnp.maximum(self.radius, 2.5 * length), self.radius)
        radius = jnp.where(gain < 0.1, length / 2, radius)
        # A bound may have cut the step to nothing; a shorter one turns towards the gradient.
        tried = jnp.where(length > 0, length, jnp.minimum(self.radius, old.model.newton.norm()))
        retreat = jnp.minimum(0.3 * tried, 10 * (old.x.norm() + old.x.size**0.5))
        return Region(jnp.where(moved, radius, retreat))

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
            trial = at.side.map(lambda s, a, b: jnp.where(s == 0, a, b), trial, onto)
        grain = (abs(at.x) + task.tolerance.atol) * task.tolerance.eps
        exhausted = ~(grain.map(lax.lt, self.radius)).any() | ~trial.finite()
        return Proposal(trial, exhausted, jnp.zeros((), bool))

    def learns_from(self, task: Task, steps: Array) -> Array:
        return steps >= 0
