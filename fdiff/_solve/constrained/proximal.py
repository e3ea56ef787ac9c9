"""Minima with a `prox`: accelerated proximal gradient steps, finished by Newton's method.

The unknown is the point `v` that `prox` maps to the answer, followed by the fixed step size `t`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.operator import EVERY_DIRECTION, Goal, Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.certificate import REACH
from fdiff._solve.constrained.normal import Piecewise, blur, concluded, on_vectors, unfinished
from fdiff._solve.job import Job, failed
from fdiff._solve.problem import Box
from fdiff._solve.solution import Solution

# A step that proves too long is cut by the first factor. Any other grows by the second.
_CUT, _GROWTH = 0.5, 1.03
# Newton's method is first tried at this relative step. Each later attempt raises its exponent by a
# half. The other two numbers are the most attempts, and the Newton steps in each.
_FIRST_LEVEL, _ATTEMPTS, _FINISHING_STEPS = 1e-4, 6, 40
# From a saddle, the search restarts at this relative distance.
_KICK = 0.1
# The relative rounding error of a step, in eps. Less says nothing of curvature or convergence.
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


def _approach(job: Job, s: _State, level: Array, size: Array) -> _State:
    """FISTA, with O'Donoghue and Candès's restarts, at one evaluation a step.

    Two gradients show the curvature between their points, and so whether the step was too long.
    """
    problem, eps = job.problem, job.tolerance.eps

    def advance(s: _State) -> _State:
        v = s.ahead - s.gradient * s.t
        x = problem.answer(Vector([*v.leaves, s.t]), None)
        momentum = jnp.where((s.ahead - x).inner(x - s.x) > 0, 1, s.momentum)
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
        job.report(new.steps, x - s.ahead)
        return choose(good, new, shorter._replace(steps=new.steps))

    # Short steps may be a slow drift to another active set, so each attempt doubles the work.
    fewest = 2 * s.steps
    unmet = lambda s: (s.change > level) | (s.steps < fewest) & (s.change > 0)
    able = lambda s: (s.steps < job.max_steps) & (s.t > 0) & (s.x.largest() < size * eps**-2)
    return iterate(lambda s: unmet(s) & able(s), advance, s)


def _begin(job: Job, start: Vector, t: Array, steps: Array) -> _State:
    x = job.problem.answer(Vector([*start.leaves, t]), None)
    gradient, value = job.problem.evaluate(x)
    change = jnp.where(gradient.finite() & jnp.isfinite(value), jnp.inf, jnp.nan).astype(t.dtype)
    return _State(start, t, x, x, gradient, jnp.ones_like(t), change, steps)


class _Round(NamedTuple):
    search: _State
    end: Solution
    attempts: Array
    ended: Array


def proximal(job: Job) -> Solution:
    start = job.start
    problem, eps, size = job.problem, job.tolerance.eps, nonzero(start.largest())
    gradient, hessian, _ = problem.linearized(problem.evaluate, start)
    bend = hessian(start.scattered()).largest()
    t = 1 / nonzero(jnp.nan_to_num(jnp.where(bend > 0, bend, gradient.largest() / size), posinf=1))
    no, none = jnp.zeros((), bool), jnp.int32(0)

    def advance(s: _Round) -> _Round:
        level = jnp.maximum(_FIRST_LEVEL ** (1 + s.attempts.astype(t.dtype) / 2), _NOISE * eps)
        found = _approach(job, s.search, level, size)
        arrived = found.change <= level
        # The step has grown since `v` was made.
        t_used = found.t / _GROWTH
        broken = jnp.isnan(found.change) | ~(found.t > 0)
        status = jnp.where(broken, Status.NON_FINITE, Status.STALLED)
        status = jnp.where(found.x.largest() >= size * eps**-2, Status.UNBOUNDED, status)
        blank = _with_step(job, unfinished(job, found.v, status), t_used, no)
        end = when(arrived, lambda: _finished(job, found, t_used, size), blank)
        steps = found.steps + end.steps
        kicked = found.x + start.scattered(s.attempts) * (_KICK * nonzero(found.x.largest()))
        saddle, resumed = end.status == Status.WRONG_CURVATURE, found._replace(steps=steps)
        search = when(saddle, lambda: _begin(job, kicked, found.t, steps), resumed)
        # A singular point may only have too many active unknowns, which more steps shed slowly.
        solved = end.converged & (end.isolated | (not job.isolated))
        ended = solved | ~arrived | (steps >= job.max_steps) | (s.attempts + 1 >= _ATTEMPTS)
        return _Round(search, end._replace(steps=steps), s.attempts + 1, ended)

    nothing = _with_step(job, unfinished(job, start, Status.STALLED), t, no)
    first = _Round(_begin(job, start, t, none), nothing, none, no)
    return concluded(job, iterate(lambda s: ~s.ended, advance, first).end)


def _with_step(job: Job, end: Solution, t: Array, touches: Array) -> Solution:
    """The result for `v`, with the step size `t` appended as a held unknown."""
    longer = lambda tree, last: on_vectors(lambda v: Vector([*v.leaves, last]), tree)
    return end._replace(
        z=longer(end.z, t),
        error=longer(end.error, t * 0),
        side=longer(end.z.full(0, jnp.int8), jnp.int8(1)),
        trial=job.problem.answer(longer(end.trial, t), None),
        factors=longer(end.factors, jnp.ones_like(t)),
        touches=touches,
    )


def _finished(job: Job, s: _State, t: Array, size: Array) -> Solution:
    problem, tolerance = job.problem, job.tolerance
    whole = lambda v: Vector([*v.leaves, t])
    residual = lambda v, _=None: problem.unknowns(problem.condition(whole(v), None))
    closing = replace(job.silent, max_steps=jnp.clip(job.max_steps - s.steps, 0, _FINISHING_STEPS))
    origin = s.v.full(jnp.maximum(size * tolerance.eps, s.v.largest()))
    end = Piecewise(job, residual, s.v, origin, Box()).solve(closing)
    mapped = lambda v: (problem.answer(whole(v), None), None)
    v, slope = end.z, lambda v: problem.linearized(mapped, v)[1]

    def jumps(offset: Vector) -> Array:
        """Whether the derivative of `prox` jumps within `offset`, as the active set changes."""
        sides = [slope(v + offset * sign)(v.scattered(2)) for sign in (-1, 1)]
        return abs(sides[0] - sides[1]).exceeds(tolerance.near)

    unit = end.factors.natural.columns
    reach = unit * (REACH * (end.error / unit).largest())
    offsets = blur(job, end).map(lambda *both: jnp.stack(both), reach)
    touches, astride = jax.vmap(lambda offset: jumps(offset * v.scattered(1) * 2))(offsets)
    # A probe beyond such a jump is no evidence against an answer whose own piece is nonsingular.
    excused = (astride | touches) & ~end.singular & (end.accuracy <= tolerance.loose)
    end = end._replace(isolated=end.isolated | excused, regular=end.regular | excused)
    # Newton's method can run far along a null direction, to where rounding hides the residual.
    strayed = ~end.isolated & ((v - s.v).largest() > tolerance.near * origin.largest())
    end = failed(end, strayed, Status.STALLED)
    inner = slope(v), problem.linearized(lambda v: (residual(v), None), v)[1]
    end = failed(end, ~_is_convex(job, v, t, *inner), Status.WRONG_CURVATURE)
    return _with_step(job, end, t, touches)


def _is_convex(job: Job, v: Vector, t: Array, slope: Any, jacobian: Any) -> Array:
    """Test the Hessian in `v`, which is the Jacobian of `prox` times that of the condition."""
    hessian, noise = lambda u: slope(jacobian(u)) * t, job.tolerance.eps**0.5
    form = job.tools.condensed
    assert form is not None
    operator = form.around(None).of(hessian, v)
    inverse = operator.factor(Scaling.symmetric(v.full(1)), v.full(noise), True)
    return inverse(slope(v.scattered()), Goal(EVERY_DIRECTION / v.size**0.5, v * 0)).sound
