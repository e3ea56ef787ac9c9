"""Minima under `eq` and `ineq`: the interior-point method comes near, and Newton's method finishes.

If it cannot, the barrier falls further and it tries again. From a saddle, or from a point of least
violation that may be only that, the search begins anew a little way off.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._errors import Status
from fdiff._linalg.operator import Goal
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods import interior
from fdiff._solve.methods.barrier import Program, largest, scattered
from fdiff._solve.methods.interior import State
from fdiff._solve.methods.model import Model
from fdiff._solve.methods.normal import NormalMap
from fdiff._solve.problem import free, masked
from fdiff._solve.task import Dependence, Outcome, Task, unexamined
from fdiff._solve.verdict import CONTRACTION, judge
from fdiff._tracing.lanes import choose, when
from fdiff._tracing.mesh import iterate

# The barrier at which Newton's method is first tried is eps to this power, but no more than the
# active set needs to show. Later attempts lower it evenly, to reach rounding by the last.
_FIRST_LEVEL, _COARSEST, _ATTEMPTS = 0.45, 3e-5, 3
# Enough for the linear convergence to a flat minimum.
_FINISHING_STEPS = 80
# How often the search begins anew, and the share of its unit by which each unknown is then moved.
_RESTARTS, _KICK = 2, 0.1
# The shift, as a power of eps, that sets the null space apart from the weakest other direction.
_NULL = 0.7


class _Round(NamedTuple):
    search: State
    outcome: Outcome
    # The unknowns at whose bound the gradient is not finite, as that of `x log x` at 0.
    open: Array
    attempts: Array
    restarts: Array
    ended: Array


def constrained(task: Task, start: Vector) -> Outcome:
    """The outcome's vectors, but for `trial`, hold the multipliers after the unknowns."""
    assert task.condensed is not None
    program, eps = Program.of(task.problem, start, task.condensed), task.tolerance.eps
    first_level = min(eps**_FIRST_LEVEL, max(_COARSEST, eps))

    def advance(s: _Round) -> _Round:
        level = first_level * (eps / first_level) ** (s.attempts.astype(start.dtype) / (_ATTEMPTS - 1))
        last = jnp.where(s.attempts > 0, s.search.steps + _FINISHING_STEPS, task.max_steps)
        found = interior.run(task, program, s.search, level, jnp.minimum(last, task.max_steps))
        arrived = found.phase == interior.ARRIVED
        finish = lambda: _finished(task, program, found, level, s.open)
        end, broken = when(arrived, finish, (_unfinished(task, program, found), s.open))
        status, steps = judge(end.evidence, task.tolerance).status, found.steps + end.steps
        spent = steps >= task.max_steps
        lost = (status == Status.WRONG_CURVATURE) | (found.phase == interior.INFEASIBLE)
        again = lost & (s.restarts < _RESTARTS) & ~spent
        # At an inflection, the way down leads on in the direction of the last steps.
        x = task.problem.unknowns(end.evidence.x).ravel()
        kick = scattered(x, s.restarts) * found.unit * _KICK
        kick *= jnp.where((kick * (x - found.at.x) / found.unit**2).sum() < 0, -1, 1)
        fresh = interior.begin(program, x + kick, steps)
        fresh = fresh._replace(units=fresh.units._replace(base=found.units.base))
        resumed = found._replace(steps=steps, phase=jnp.int32(interior.DESCENDING))
        attempts = jnp.where(again, 0, s.attempts + ~(broken & ~s.open).any())
        ended = (status == Status.CONVERGED) | ~again & (~arrived | lost | (attempts >= _ATTEMPTS))
        end = end._replace(evidence=end.evidence._replace(out_of_steps=spent), steps=steps)
        search = choose(again, fresh, resumed)
        return _Round(search, end, s.open | broken, attempts, s.restarts + again, ended | spent)

    none, closed = jnp.int32(0), jnp.zeros(start.size, bool)
    search = interior.begin(program, start.ravel(), none)
    first = _Round(search, _unfinished(task, program, search), closed, none, none, none > 0)
    return iterate(lambda s: ~s.ended, advance, first).outcome


def _joined(program: Program, x: Array, y: Array) -> Vector:
    like = program.like
    return Vector(like.unravel(x).leaves + program.problem.multipliers.unravel(y).leaves)


def _normal_map(program: Program, s: State) -> tuple[NormalMap, Vector]:
    """The first-order conditions, and where the search suggests to start on them."""
    x, unit, (_, rows, size, *_), eps = s.at.x, s.unit, s.units, jnp.finfo(s.y.dtype).eps
    at_lower, at_upper, binds = program.parts(s.active & program.present)
    on_lower, on_upper, on_slack = program.parts(s.z)
    at_lower &= ~at_upper | (on_lower > on_upper)
    held = at_lower | at_upper
    bound, force = jnp.where(at_lower, program.lower, program.upper), on_upper
    force = jnp.where(at_lower, -on_lower, force)
    # A step that crosses a bound overshoots if the slope is below the curvature. The pressure must
    # also show beside the bound itself.
    slope = size / unit / unit
    slope = jnp.where(held, jnp.minimum(slope, jnp.abs(force / bound) * eps**-0.25), slope)
    slack = program.parts(s.at.gaps)[2]
    stiffness = rows * (jnp.maximum(rows, slack * program.slack) / size)
    y = jnp.where(program.slack, jnp.where(binds, on_slack, -slack / stiffness), s.y)
    endless = jnp.full_like(y, jnp.inf)
    normal = NormalMap(
        lambda z: program.problem.condition(z, None),
        _joined(program, program.lower, jnp.where(program.slack, 0, -endless)),
        _joined(program, program.upper, endless),
        _joined(program, slope, -stiffness),
        _joined(program, jnp.ones_like(x), size / rows / largest(unit)),
    )
    return normal, _joined(program, jnp.where(held, bound + force / slope, x), y)


def _unfinished(task: Task, program: Program, s: State) -> Outcome:
    normal, u = _normal_map(program, s)
    z = _joined(program, s.at.x, normal.point(u).ravel()[s.at.x.size :])
    seen = unexamined(z, s.phase != interior.NON_FINITE, False)
    endings = {
        "infeasible": s.phase == interior.INFEASIBLE,
        "unbounded": s.phase == interior.DIVERGED,
    }
    known, no = Model.blank(task, z).conditioning, jnp.zeros((), bool)
    known = known._replace(balanced=known.balanced._replace(columns=normal.columns))
    parts = normal.side(u), jnp.int32(0), largest(s.at.residual), task.problem.unknowns(z), known
    return Outcome(seen._replace(**endings), *parts, None, no, Dependence(no, z * 0))


def _finished(
    task: Task, program: Program, s: State, level: Array, open: Array
) -> tuple[Outcome, Array]:
    """The outcome, and the unknowns that prove to be open."""
    problem, (normal, u), count = task.problem, _normal_map(program, s), s.at.x.size
    opened = _joined(program, open, jnp.zeros_like(s.y, bool))
    u = opened.where(_joined(program, s.at.x, s.y), u)
    origin = _joined(program, s.unit, jnp.full_like(s.y, largest(s.unit)))
    budget = jnp.clip(task.max_steps - s.steps, 0, _FINISHING_STEPS)
    closing = replace(task, finishing=True, max_steps=budget, origin=origin, report=None)
    end, _ = normal.solve(closing, u, opened if not problem.box.absent else False)
    seen, side = end.evidence, end.side
    assert side is not None
    held = side.ravel() != 0

    # Newton's method nears an inflection from its convex side, and slowly. So an answer that was
    # far from the barrier's own error, and is not regular, is tested as far beyond.
    way = jnp.where(held[:count], 0, seen.x.ravel()[:count] - s.at.x)
    beyond = ~(seen.contraction <= CONTRACTION) & (largest(way / s.unit) > level**0.6)
    there = normal.point(seen.x + _joined(program, way * (beyond & seen.enclosed), s.y * 0))
    rows, matvec, _ = problem.linearized(lambda z: (normal.condition(z), None), there)
    assert task.form is not None
    matvec = task.form.around(None).of(matvec, there)
    broken = held[:count] & ~jnp.isfinite(rows.ravel()[:count]) & ~seen.finite
    convex = _is_convex(task, program, s, matvec, held)
    no = jnp.zeros((), bool)
    dependence = lambda: _dependence(task, end, matvec)
    found = when(seen.singular, dependence, Dependence(no, seen.x * 0))
    solved = judge(seen, task.tolerance).status == Status.CONVERGED
    seen = seen._replace(convex=convex | ~solved, infeasible=no, unbounded=no)
    return end._replace(evidence=seen, trial=problem.unknowns(end.trial), dependence=found), broken


def _is_convex(task: Task, program: Program, s: State, matvec: Callable, held: Array) -> Array:
    """Whether the Lagrangian curves up along the active constraints."""
    count, (_, rows, size, *_) = s.at.x.size, s.units
    penalty = jnp.where(held[count:], 0, size / rows / rows / program.softness)
    product = lambda x, y: jnp.split(matvec(_joined(program, x, y)).ravel(), [count])

    def condensed(v: Array) -> Array:
        return product(v, penalty * product(v, jnp.zeros_like(s.y))[1])[0]

    noise = task.tolerance.eps**0.75 * size / s.unit / s.unit
    inverse = program.inverse(condensed, noise, held[:count], s.unit / size**0.5)
    return jnp.isfinite(inverse(scattered(s.unit) / s.unit)).all()


def _dependence(task: Task, end: Outcome, matvec: Callable) -> Dependence:
    """From a sample of the null space, found by inverse iteration."""
    assert task.form is not None and end.conditioning is not None and end.side is not None
    problem, side, units, z = task.problem, end.side, end.conditioning.balanced, end.evidence.x
    shift, tolerance = task.tolerance.eps**_NULL, task.tolerance
    operator = task.form.around(None).of(masked(matvec, side), z)
    inverse = operator.factor(units, free(side, abs(z.scattered()) * shift, 1), False)

    def filtered(state: tuple) -> tuple:
        w = inverse(state[0], Goal(tolerance.linear, z * 0)).x * shift
        return w / nonzero(w.largest()), w.largest(), state[2] + 1

    first = free(side, z.scattered(1), 0), z.largest(), 0
    w, kept, _ = iterate(lambda state: state[2] < 3, filtered, first)
    repeated = (problem.unknowns(w).largest() <= tolerance.loose) & (kept > tolerance.near)
    w = w.map(lambda w: jnp.where(jnp.abs(w) > tolerance.loose, w, 0)) * units.columns
    # An inequality or a bound takes part if its multiplier changes along `w`.
    count = len(w.leaves) - (len(problem.ineq.result.leaves) if problem.ineq else 0)
    pressed, terms = (abs(problem.unknowns(matvec(v))) for v in (w, w * z.scattered(2)))
    sided = free(problem.unknowns(side), pressed * 0, pressed - terms * tolerance.near).exceeds(0)
    sided |= Vector([*(w * 0).leaves[:count], *w.leaves[count:]]).largest() > 0
    return Dependence(repeated, choose(repeated & sided, w, w * 0))
