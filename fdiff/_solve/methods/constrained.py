"""Minima on `eq(x) = 0`: an augmented Lagrangian to get there, Newton's method to finish.

The penalty makes a constrained minimum an ordinary one, whose curvature the inner runs check.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._errors import Status
from fdiff._linalg.operator import Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.newton import newton
from fdiff._solve.problem import Box, free
from fdiff._solve.task import Outcome, Task, unexamined
from fdiff._solve.verdict import judge
from fdiff._tracing.closures import Closure
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import iterate

_ROUNDS = 60
# A penalty that is too weak leaves the inner problem unbounded; that must not use up all steps.
_STEPS_PER_ROUND = 100
# A round should cut the violation by this factor. If it does not, the penalty grows by it.
_STIFFEN = 10


class _Round(NamedTuple):
    x: Vector
    side: Vector | None
    trial: Vector
    multipliers: Vector
    penalty: Array
    violation: Array
    steps: Array
    rounds: Array
    solved: Array
    finite: Array


def constrained(task: Task, eq: Closure, start: Vector) -> Outcome:
    """The outcome's vectors, but for `trial`, hold the multipliers after the unknowns."""
    problem, tolerance = task.problem, task.tolerance
    task = replace(task, form=task.form and task.form.around(None))
    gradient, hessian, _ = problem.linearized(task.evaluate, start)
    bend = hessian(start.scattered()).largest()
    # In units of this curvature, and of each constraint's slope, a penalty of one is natural.
    unit = nonzero(jnp.nan_to_num(bend + gradient.largest() / (start.largest() + 1)))

    def slopes(x: Vector) -> Vector:
        c, matvec, _ = problem.linearized(lambda x: (eq(x), None), x)
        samples = jax.tree.map(lambda *xs: jnp.stack(xs), *(x.scattered(k) for k in range(4)))
        typical = jax.vmap(matvec)(samples).map(lambda d: jnp.abs(d).max(0))
        return typical.map(lambda s, c: nonzero(jnp.maximum(s, jnp.abs(c) / (x.largest() + 1))), c)

    def advance(s: _Round) -> _Round:
        weights = slopes(s.x)

        def augmented(x: Vector) -> Array:
            c = eq(x)
            penalty = s.penalty / 2 * (c / weights).dot(c / weights)
            return (problem.objective(x) + s.multipliers.dot(c)) / unit + penalty

        budget = jnp.minimum(task.max_steps - s.steps, _STEPS_PER_ROUND)
        evaluate = lambda x: problem.with_gradient(augmented, x)
        inner = newton(replace(task, evaluate=evaluate, max_steps=budget), s.x)
        x, status = inner.evidence.x, judge(inner.evidence, tolerance).status
        distance = eq(x) / weights
        violation, solved = distance.largest(), status == Status.CONVERGED
        ran_away = ~solved & ~(violation <= _STIFFEN * (s.x.largest() + 1))
        stiffen = ran_away | (violation > s.violation / _STIFFEN) & (status != Status.MAX_STEPS)
        updated = s.multipliers + distance / weights * (s.penalty * unit)
        return _Round(
            choose(ran_away, s.x, x),
            inner.side,
            inner.trial,
            choose(solved, updated, s.multipliers),
            jnp.minimum(jnp.where(stiffen, _STIFFEN, 1) * s.penalty, tolerance.eps**-0.5),
            jnp.where(solved, violation, s.violation),
            s.steps + inner.steps,
            s.rounds + 1,
            solved & (violation <= tolerance.aim(x, start.largest()).largest()),
            (status != Status.NON_FINITE) | ran_away & (inner.steps > 0),
        )

    going = lambda s: ~s.solved & s.finite & (s.steps < task.max_steps) & (s.rounds < _ROUNDS)
    side, none, no = task.box.pressed(start, start), jnp.int32(0), unit < 0
    penalty, endless = jnp.full_like(unit, _STIFFEN), jnp.full_like(unit, jnp.inf)
    first = _Round(start, side, start, eq(start).full(0), penalty, endless, none, none, no, ~no)
    end = iterate(going, advance, first)
    return _finished(task, end, unit, slopes(end.x))


def _finished(task: Task, found: _Round, unit: Array, weights: Vector) -> Outcome:
    """Solve the first-order conditions, with multipliers in units that make them like `x`."""
    join = lambda x, extra: x and Vector(x.leaves + extra.leaves)
    side = join(found.side, weights.full(0, jnp.int8))
    columns = join(found.x.full(1), weights.map(lambda w: unit / w))
    z = join(found.x, found.multipliers)

    def condition(u: Vector) -> tuple[Vector, Array]:
        rows = task.problem.condition(u * columns, side) * columns / unit
        return free(side, rows, u - z / columns), jnp.zeros_like(unit)

    box = Box(*(join(b, weights.full(far)) for b, far in zip(task.box, (-jnp.inf, jnp.inf))))
    changes: dict = {"evaluate": condition, "minimise": False, "box": box, "report": None}
    budget = _STEPS_PER_ROUND * found.solved
    end = newton(replace(task, **changes, finishing=True, max_steps=budget), z / columns)
    seen, known = end.evidence, end.conditioning
    assert known is not None
    sizes = {k: getattr(seen, k) * columns for k in ("x", "unit", "reach", "error")}
    failure = unexamined(z, found.finite, found.steps >= task.max_steps)
    seen = choose(found.solved, seen._replace(**sizes), failure)
    plain = lambda units: Scaling(units.rows * unit / columns, units.columns * columns)
    known = known._replace(balanced=plain(known.balanced), natural=plain(known.natural))
    return Outcome(seen, side, found.steps, end.residual * unit, found.trial, known)
