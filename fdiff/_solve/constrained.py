"""Minima on `eq(x) = 0`: an augmented Lagrangian to get there, Newton's method to finish.

The penalty makes a constrained minimum an ordinary one, whose curvature the inner runs check.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._errors import Status
from fdiff._solve.newton import RUNNING, newton
from fdiff._solve.problem import Box, Problem, free
from fdiff._solve.task import Outcome, Task
from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.closures import Closure
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import iterate

_ROUNDS = 60
# A penalty that is too weak leaves the inner problem unbounded; that must not use up all steps.
_STEPS_PER_ROUND = 100


class _Round(NamedTuple):
    inner: Outcome
    multipliers: Vector
    penalty: Array
    violation: Array
    rounds: Array


def constrained(problem: Problem, eq: Closure, task: Task, start: Vector, finish: Task) -> Outcome:
    """The outcome's `x` and `side` hold the multipliers after the unknowns."""
    tolerance = task.tolerance
    gradient, hessian, _ = task.linearized(start)
    bend = hessian(start.scattered()).largest()
    # In units of this curvature, and of each constraint's slope, a penalty of one is natural.
    unit = nonzero(jnp.nan_to_num(bend + gradient.largest() / (start.largest() + 1)))

    def slopes(x: Vector) -> Vector:
        c, matvec, _ = problem.linearized(lambda x: (eq(x), None), x)
        samples = jax.tree.map(lambda *xs: jnp.stack(xs), *(x.scattered(k) for k in range(4)))
        typical = jax.vmap(matvec)(samples).map(lambda d: jnp.abs(d).max(0))
        return typical.map(lambda s, c: nonzero(jnp.maximum(s, jnp.abs(c) / (x.largest() + 1))), c)

    def advance(s: _Round) -> _Round:
        weights = slopes(s.inner.x)

        def augmented(x: Vector) -> Array:
            c = eq(x)
            scaled = c / weights
            penalty = s.penalty / 2 * scaled.dot(scaled)
            return (problem.objective(x) + s.multipliers.dot(c)) / unit + penalty

        linearized = lambda x: problem.linearized(lambda x: problem.with_gradient(augmented, x), x)
        budget = jnp.minimum(task.max_steps - s.inner.steps, _STEPS_PER_ROUND)
        inner = newton(replace(task, linearized=linearized, max_steps=budget), s.inner.x)
        distance = eq(inner.x) / weights
        violation, solved = distance.largest(), inner.status == Status.CONVERGED
        ran_away = ~solved & ~(violation <= 10 * (s.inner.x.largest() + 1))
        updated = s.multipliers + distance / weights * (s.penalty * unit)
        stiffen = ran_away | (violation > 0.1 * s.violation) & (inner.status != Status.MAX_STEPS)
        steps = s.inner.steps + inner.steps
        endings = [
            solved & (violation <= tolerance.aim(inner.x).largest()),
            inner.status == Status.NON_FINITE,
            steps >= task.max_steps,
            s.rounds == _ROUNDS,
        ]
        codes = [Status.CONVERGED, Status.NON_FINITE, Status.MAX_STEPS, Status.STALLED]
        endings[1] &= ~ran_away | (inner.steps == 0)
        status = jnp.select(endings, codes, RUNNING).astype(jnp.int32)
        inner = inner._replace(x=choose(ran_away, s.inner.x, inner.x), status=status, steps=steps)
        return _Round(
            inner._replace(residual=jnp.maximum(inner.residual * unit, eq(inner.x).largest())),
            choose(solved, updated, s.multipliers),
            jnp.minimum(jnp.where(stiffen, 10, 1) * s.penalty, tolerance.eps**-0.5),
            jnp.where(solved, violation, s.violation),
            s.rounds + 1,
        )

    number = lambda value: jnp.full((), value, start.dtype)
    side, none = task.box.pressed(start, start), eq(start).full(0)
    blank = Outcome(start, side, jnp.int32(RUNNING), jnp.int32(0), number(0), unit < 0, start)
    first = _Round(blank, none, number(10), number(jnp.inf), jnp.int32(0))
    end = iterate(lambda s: s.inner.status == RUNNING, advance, first)
    return _finished(problem, finish, end.inner, end.multipliers, unit, slopes(end.inner.x))


def _finished(
    problem: Problem, task: Task, found: Outcome, multipliers: Vector, unit: Array, weights: Vector
) -> Outcome:
    """Solve the first-order conditions from `found`, in units that make their rows alike."""
    join = lambda x, extra: x and Vector(x.leaves + extra.leaves)
    side = join(found.side, multipliers.full(0, jnp.int8))
    columns = join(found.x.full(1), weights.map(lambda w: unit / w))
    z = join(found.x, multipliers)
    start = z / columns

    def condition(u: Vector) -> tuple[Vector, Array]:
        rows = problem.condition(u * columns, side) * columns / unit
        return free(side, rows, u - start), jnp.zeros_like(unit)

    lower, upper = problem.box
    box = Box(join(lower, multipliers.full(-jnp.inf)), join(upper, multipliers.full(jnp.inf)))
    converged = found.status == Status.CONVERGED
    linearized = lambda u: problem.linearized(condition, u)
    end = newton(replace(task, linearized=linearized, box=box, max_steps=10 * converged), start)
    regular = converged & (end.status == Status.CONVERGED) & end.regular
    if found.side is not None:
        regular &= ~problem.box.touches(found.x, found.side)
    return found._replace(x=choose(regular, end.x * columns, z), side=side, regular=regular)
