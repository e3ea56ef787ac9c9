"""Minima with a `prox`: accelerated proximal gradient steps come near, Newton's method finishes.

The unknown is the point `v` that `prox` maps to the answer. The step `t` follows it, and is held.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.operator import Goal, Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.model import EVERY_DIRECTION, Model
from fdiff._solve.methods.normal import blur, is_coarse, root_of
from fdiff._solve.task import Outcome, Task, unexamined
from fdiff._solve.verdict import judge

# A step that proves too long is cut by the first factor. Any other grows by the second.
_CUT, _GROWTH = 0.5, 1.03
# Newton's method is first tried when a step is this share of the point. The share is squared and
# so on for the later attempts, and each has this many steps.
_FIRST_LEVEL, _ATTEMPTS, _FINISHING_STEPS = 1e-4, 4, 40
# From a saddle the search goes on this share of the point's size away.
_KICK = 0.1
_NOISE = 8


class _State(NamedTuple):
    """`x` is `prox(v, t)`. The next step starts from `ahead`, whose gradient is known."""

    v: Vector
    t: Array
    x: Vector
    ahead: Vector
    gradient: Vector
    momentum: Array
    change: Array
    steps: Array


def _approach(task: Task, s: _State, level: Array, size: Array) -> _State:
    """FISTA, with O'Donoghue and Candès's restarts, at one evaluation a step.

    Two gradients show the curvature between their points, and so whether the step was too long.
    """
    problem, eps = task.problem, task.tolerance.eps

    def advance(s: _State) -> _State:
        v = s.ahead - s.gradient * s.t
        x = problem.answer(Vector([*v.leaves, s.t]), None)
        momentum = jnp.where((s.ahead - x).dot(x - s.x) > 0, 1, s.momentum)
        following = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
        ahead = x + (x - s.x) * ((momentum - 1) / following)
        gradient, value = problem.evaluate(ahead)
        moved, noise = (ahead - s.ahead).norm(), _NOISE * eps * v.norm()
        finite = gradient.finite() & jnp.isfinite(value)
        good = finite & ((gradient - s.gradient).norm() * s.t <= moved + noise)
        change = (x - s.ahead).norm() / jnp.maximum(x.norm(), size * eps)
        new = _State(v, s.t * _GROWTH, x, ahead, gradient, following, change, s.steps + 1)
        # Momentum may have led out of the domain.
        shorter = s._replace(t=s.t * _CUT, momentum=jnp.where(finite, s.momentum, 1))
        task.progress(new.steps, x - s.ahead)
        return choose(good, new, shorter._replace(steps=new.steps))

    going = lambda s: (s.change > level) & (s.steps < task.max_steps) & (s.t > 0)
    return iterate(lambda s: going(s) & (s.x.largest() < size * eps**-2), advance, s)


def _begin(task: Task, start: Vector, t: Array, steps: Array) -> _State:
    x = task.problem.answer(Vector([*start.leaves, t]), None)
    gradient, value = task.problem.evaluate(x)
    change = jnp.where(gradient.finite() & jnp.isfinite(value), jnp.inf, jnp.nan).astype(t.dtype)
    return _State(start, t, x, x, gradient, jnp.ones_like(t), change, steps)


class _Round(NamedTuple):
    search: _State
    outcome: Outcome
    attempts: Array
    ended: Array


def proximal(task: Task, start: Vector) -> Outcome:
    problem, eps, size = task.problem, task.tolerance.eps, nonzero(start.largest())
    gradient, hessian, _ = problem.linearized(problem.evaluate, start)
    bend = hessian(start.scattered()).largest()
    t = 1 / nonzero(jnp.nan_to_num(jnp.where(bend > 0, bend, gradient.largest() / size), posinf=1))
    no, none = jnp.zeros((), bool), jnp.int32(0)

    def advance(s: _Round) -> _Round:
        level = jnp.maximum(_FIRST_LEVEL ** (1 + s.attempts.astype(t.dtype) / 2), _NOISE * eps)
        found = _approach(task, s.search, level, size)
        arrived = found.change <= level
        # The step has grown since `v` was made.
        t_used = found.t / _GROWTH
        blank = _unfinished(
            task, found.v, t_used, found.change, found.x.largest() >= size * eps**-2
        )
        end = when(arrived, lambda: _finished(task, found, t_used, size), blank)
        status, steps = judge(end.evidence, task.tolerance).status, found.steps + end.steps
        kicked = found.x + start.scattered(s.attempts) * (_KICK * nonzero(found.x.largest()))
        saddle, resumed = status == Status.WRONG_CURVATURE, found._replace(steps=steps)
        search = when(saddle, lambda: _begin(task, kicked, found.t, steps), resumed)
        spent = steps >= task.max_steps
        end = end._replace(evidence=end.evidence._replace(out_of_steps=spent), steps=steps)
        ended = (status == Status.CONVERGED) | ~arrived | spent | (s.attempts + 1 >= _ATTEMPTS)
        return _Round(search, end, s.attempts + 1, ended)

    first = _Round(_begin(task, start, t, none), _unfinished(task, start, t, t, no), none, no)
    return iterate(lambda s: ~s.ended, advance, first).outcome


def _with_step(task: Task, end: Outcome, t: Array, touches: Array) -> Outcome:
    """The outcome for `v`, with `t` as one more unknown."""
    is_vector = lambda node: isinstance(node, Vector)
    longer = lambda tree, last: jax.tree.map(
        lambda v: Vector([*v.leaves, last]) if is_vector(v) else v, tree, is_leaf=is_vector
    )
    seen = longer(end.evidence, t)._replace(error=longer(end.evidence.error, t * 0))
    side = longer(end.trial.full(0, jnp.int8), jnp.int8(1))
    trial = task.problem.answer(longer(end.trial, t), None)
    known = longer(end.conditioning, jnp.ones_like(t))
    return Outcome(seen, side, end.steps, end.residual, trial, known, None, touches)


def _unfinished(task: Task, v: Vector, t: Array, change: Array, unbounded: Array) -> Outcome:
    seen = unexamined(v, ~jnp.isnan(change) & (t > 0), False)._replace(unbounded=unbounded)
    known = None if task.form is None else Model.blank(task, v).conditioning
    end = Outcome(seen, None, jnp.int32(0), change, v, known)
    return _with_step(task, end, t, jnp.zeros((), bool))


def _finished(task: Task, s: _State, t: Array, size: Array) -> Outcome:
    problem, tolerance = task.problem, task.tolerance
    whole = lambda v: Vector([*v.leaves, t])
    residual = lambda v: problem.unknowns(problem.condition(whole(v), None))
    budget = jnp.clip(task.max_steps - s.steps, 0, _FINISHING_STEPS)
    origin = s.v.full(jnp.maximum(size * tolerance.eps, s.v.largest()))
    closing = replace(task, finishing=True, max_steps=budget, origin=origin, report=None)
    end = root_of(closing, residual, s.v)
    mapped = lambda v: (problem.answer(whole(v), None), None)
    seen, slope = end.evidence, lambda v: problem.linearized(mapped, v)[1]

    # The slope of `prox` jumps where a component is about to enter or leave its active set.
    coarse = is_coarse(task, seen)
    offset, probe = (
        choose(coarse, seen.error, blur(task, seen)) * 2 * seen.x.scattered(1),
        seen.x.scattered(2),
    )
    jump = slope(seen.x + offset)(probe) - slope(seen.x - offset)(probe)
    touches = jump.exceeds(tolerance.near)
    seen = seen._replace(error=choose(coarse & touches, seen.error.full(jnp.inf), seen.error))
    solved = judge(seen, tolerance).status == Status.CONVERGED
    inner = slope(seen.x), problem.linearized(lambda v: (residual(v), None), seen.x)[1]
    convex = _is_convex(task, seen.x, t, *inner) | ~solved
    seen = seen._replace(convex=convex, unbounded=jnp.zeros((), bool))
    return _with_step(task, end._replace(evidence=seen), t, touches)


def _is_convex(task: Task, v: Vector, t: Array, slope: Any, jacobian: Any) -> Array:
    """The slope of `prox` times the condition's Jacobian is the Hessian in `v`."""
    hessian, noise = lambda u: slope(jacobian(u)) * t, task.tolerance.eps**0.5
    if task.form is None:
        return hessian(v.full(1)).sum() >= -noise
    form = task.condensed or task.form
    inverse = (
        form.around(None).of(hessian, v).factor(Scaling.symmetric(v.full(1)), v.full(noise), True)
    )
    return inverse(slope(v.scattered()), Goal(EVERY_DIRECTION / v.size**0.5, v * 0)).sound
