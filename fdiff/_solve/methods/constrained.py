"""Minima under `eq` and `ineq`: the interior-point method comes near, and Newton's method finishes.

If it cannot, the barrier falls further and it tries again. From a saddle, or from a point of least
violation that may be only that, the search begins anew a little way off.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.operator import Goal
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods import interior
from fdiff._solve.methods.barrier import Program, amplitude, largest
from fdiff._solve.methods.interior import State
from fdiff._solve.methods.model import Model
from fdiff._solve.methods.normal import NormalMap
from fdiff._solve.problem import free, masked
from fdiff._solve.task import Dependence, Outcome, Task, unexamined
from fdiff._solve.verdict import judge
from fdiff._tracing.scattered import scattered

# The barrier at which Newton's method is first tried is eps to this power, but no more than the
# active set needs to show. Later attempts lower it evenly, to reach rounding by the last.
_FIRST_LEVEL, _COARSEST = 0.45, 3e-5
# Newton's steps in each attempt. If the active set is wrong, a lower barrier mends it sooner than
# they do. The last attempts are damped, and have enough to converge linearly to a flat minimum.
_FINISHING_STEPS = (6, 12, 80, 80)
_ATTEMPTS = len(_FINISHING_STEPS)
# The search's steps between two attempts.
_FURTHER_STEPS = 80
# How often the search begins anew, and the share of its unit by which each unknown is then moved.
_RESTARTS, _KICK = 2, 0.1
# Beyond an inflection, this share of a change is as good as none.
_SLIGHT = 0.1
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
    program, none = Program.of(task.problem, start, task.condensed), jnp.int32(0)
    x, y = start.ravel(), jnp.zeros(program.slack.size, start.dtype)
    condition = lambda z: (task.problem.condition(z, None), None)
    rows, matvec, _ = task.problem.linearized(condition, _joined(program, x, y))
    size = amplitude(x, rows.ravel(), lambda v: matvec(_joined(program, v, y)).ravel())
    search, closed = interior.begin(program, x, none, size), jnp.zeros(start.size, bool)
    first = _Round(search, _unfinished(task, program, search), closed, none, none, none > 0)
    return iterate(lambda s: ~s.ended, lambda s: _attempt(task, program, s), first).outcome


def _level(task: Task, s: _Round) -> Array:
    eps, reached = task.tolerance.eps, s.search.barrier / s.search.units.size
    first = min(eps**_FIRST_LEVEL, max(_COARSEST, eps))
    level = first * (eps / first) ** (s.attempts.astype(reached.dtype) / (_ATTEMPTS - 1))
    return jnp.where(s.attempts > 0, jnp.clip(reached / 2, eps, level), level)


def _attempt(task: Task, program: Program, s: _Round) -> _Round:
    level = _level(task, s)
    verdict = lambda end: once(judge(end.evidence, task.tolerance).status, s.attempts)
    last = jnp.where(s.attempts > 0, s.search.steps + _FURTHER_STEPS, task.max_steps)
    found = interior.run(task, program, s.search, level, jnp.minimum(last, task.max_steps))
    arrived, allowed = found.phase == interior.ARRIVED, jnp.array(_FINISHING_STEPS, jnp.int32)
    budget = jnp.clip(task.max_steps - found.steps, 0, allowed[s.attempts])
    closing = replace(task, max_steps=budget, undamped=allowed[s.attempts] < allowed[-1])
    finish = lambda: _finished(closing, program, found, s.open)
    end, broken = when(arrived, finish, (_unfinished(task, program, found), s.open))
    status, steps = verdict(end), found.steps + end.steps
    solved, spent = status == Status.CONVERGED, steps >= task.max_steps
    end = end._replace(evidence=end.evidence._replace(out_of_steps=spent))
    # One of two repeated constraints may have been left all the weight, and the other seem weak.
    doubtful = solved & end.touches & (s.attempts == 0)
    earlier = verdict(s.outcome) == Status.CONVERGED
    lost = (status == Status.WRONG_CURVATURE) | (found.phase == interior.INFEASIBLE)
    again = lost & (s.restarts < _RESTARTS)
    attempts = jnp.where(again, 0, s.attempts + ~(broken & ~s.open).any())
    given_up = ~again & (~arrived | lost | (attempts >= _ATTEMPTS))

    # At an inflection, the way down leads on in the direction of the last steps.
    x = task.problem.unknowns(end.evidence.x).ravel()
    unit = jnp.maximum(found.unit, found.units.first_base)
    kick = scattered(x, s.restarts) * unit * _KICK
    kick *= jnp.where((kick / unit * ((x - found.at.x) / unit)).sum() < 0, -1, 1)
    fresh = interior.begin(program, x + kick, steps, jnp.ones_like(level))
    fresh = fresh._replace(units=fresh.units._replace(base=unit))
    resumed = found._replace(steps=steps, phase=jnp.int32(interior.DESCENDING))
    return _Round(
        choose(again, fresh, resumed),
        choose(earlier & ~solved, s.outcome, end)._replace(steps=steps),
        s.open | broken,
        attempts,
        s.restarts + again,
        solved & ~doubtful | earlier | given_up | spent,
    )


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
    endings: dict = {
        "infeasible": s.phase == interior.INFEASIBLE,
        "unbounded": s.phase == interior.DIVERGED,
    }
    known, no = Model.blank(task, z).conditioning, jnp.zeros((), bool)
    known = known._replace(balanced=known.balanced._replace(columns=normal.columns))
    parts = normal.side(u), jnp.int32(0), largest(s.at.residual), task.problem.unknowns(z), known
    return Outcome(seen._replace(**endings), *parts, None, no, Dependence(no, z * 0))


def _finished(task: Task, program: Program, s: State, open: Array) -> tuple[Outcome, Array]:
    """The outcome, and the unknowns that prove to be open."""
    problem, (normal, u), count = task.problem, _normal_map(program, s), s.at.x.size
    opened = _joined(program, open, jnp.zeros_like(s.y, bool))
    u = opened.where(_joined(program, s.at.x, s.y), u)
    origin = _joined(program, s.unit, jnp.full_like(s.y, largest(s.unit)))
    # A quadratic program's conditions are linear: if they hold to rounding, no valley leads on.
    closing = replace(task, finishing=True, origin=origin, rested=s.quadratic, report=None)
    end, _ = normal.solve(closing, u, opened if not problem.box.absent else False)
    seen, side = end.evidence, end.side
    assert side is not None
    held = side.ravel() != 0
    # Undamped steps that are cut off may be anywhere, and their sizes widen the tolerance.
    cut_off = (end.steps >= task.max_steps) & task.undamped
    seen = seen._replace(error=choose(cut_off, seen.error.full(jnp.inf), seen.error))

    rows, matvec, _ = problem.linearized(lambda z: (normal.condition(z), None), seen.x)
    assert task.form is not None
    matvec = task.form.around(None).of(matvec, seen.x)
    broken = held[:count] & ~jnp.isfinite(rows.ravel()[:count]) & ~seen.finite
    convex = _is_convex(task, program, s, matvec, held)
    no = jnp.zeros((), bool)
    convex &= ~when(
        seen.enclosed, lambda: _is_inflection(task, program, s, seen.x, matvec, held), no
    )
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


def _is_inflection(
    task: Task, program: Program, s: State, z: Vector, matvec: Callable, held: Array
) -> Array:
    """Whether a flat answer curves down on one side, along the way that Newton's steps took."""
    problem, count, distance = task.problem, s.at.x.size, task.tolerance.near
    x, y = jnp.split(z.ravel(), [count])
    way = jnp.where(held[:count], 0, x - s.at.x)
    # The units have shrunk with an answer of zero.
    wider = jnp.maximum(distance / largest(s.unit / s.units.first_base), 1)
    way *= wider / nonzero(largest(way / s.unit))
    direction = _joined(program, way, y * 0)
    noise = jnp.abs(direction.dot(matvec(direction))) / _SLIGHT
    noise += task.tolerance.eps**0.75 * s.units.size

    def falls(offset: Array) -> Array:
        there = _joined(program, jnp.clip(x + way * offset, program.lower, program.upper), y)
        rows, hessian, _ = problem.linearized(lambda z: (problem.condition(z, None), None), there)
        blocked = (rows.ravel()[count:] / s.units.rows > wider * distance * _SLIGHT).any()
        return (direction.dot(hessian(direction)) < -noise) & ~blocked

    return jax.vmap(falls)(jnp.array([-distance, distance], x.dtype)).any()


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
