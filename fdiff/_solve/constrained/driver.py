"""Minima under `eq` and `ineq`: an interior-point search, finished by Newton's method.

If Newton's method fails, the barrier parameter is lowered and it tries again. From a saddle, or
from what may be only a local minimum of the violation, the search restarts at a perturbed point.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, when, where_needed
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.dense import Dense
from fdiff._linalg.operator import Goal
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.constrained import interior
from fdiff._solve.constrained.barrier import Program, amplitude
from fdiff._solve.constrained.interior import State
from fdiff._solve.constrained.normal import NormalMap, concluded, if_accurate, unfinished
from fdiff._solve.constrained.quadratic import is_quadratic, quadratic
from fdiff._solve.dense.equations import NULL
from fdiff._solve.job import Dependence, Job, failed
from fdiff._solve.problem import free, masked
from fdiff._solve.solution import Solution
from fdiff._tracing.scattered import scattered

# Newton's method is first tried at a barrier parameter of eps to this power, or at `_COARSEST`,
# which reveals the active set, if that is less. Later attempts lower it geometrically to eps.
_FIRST_LEVEL, _COARSEST = 0.45, 3e-5
# The Newton steps in each attempt. A lower barrier corrects a wrong active set sooner than more
# steps do. The last attempts are damped, and long enough to converge linearly to a flat minimum.
_FINISHING_STEPS = (6, 12, 80, 80)
_ATTEMPTS = len(_FINISHING_STEPS)
# The most interior-point steps between two attempts.
_FURTHER_STEPS = 80
# The most restarts, and the fraction of its scale by which a restart perturbs each unknown.
_RESTARTS, _KICK = 2, 0.1
# The test for an inflection ignores curvature and violation below this fraction of their scale.
_SLIGHT = 0.1
# The shift, as a power of eps, that separates the null space from the next singular value.
_NULL = 0.7
# The steps of inverse iteration. Each reduces the error by about eps to the power `1 - _NULL`.
_FILTERS = 4
# A constraint is part of a linear dependence if its weight exceeds eps to this power. That is well
# above the null vector's error, and below the angle at which nearly parallel constraints fail.
_TAKES_PART = 0.6


class _Round(NamedTuple):
    search: State
    end: Solution
    # The unknowns at whose bound the gradient is not finite, as that of `x log x` at 0.
    open: Array
    attempts: Array
    restarts: Array
    ended: Array


def constrained(job: Job) -> Solution:
    """In the result, every vector except `trial` holds the multipliers after the unknowns."""
    hasty = job.wide and isinstance(job.tools.form, Dense) and not job.is_nest
    if not (hasty and is_quadratic(job.problem, job.start)):
        return _attempts(job)
    end = quadratic(job, Program.of(job))
    return where_needed(~end.regular, _attempts, job, end)


def _attempts(job: Job) -> Solution:
    start, program, none = job.start, Program.of(job), jnp.int32(0)
    x, y = start.ravel(), jnp.zeros(program.slack.size, start.dtype)
    condition = lambda z: (job.problem.condition(z, None), None)
    rows, matvec, _ = job.problem.linearized(condition, program.joined(x, y))
    size = amplitude(x, rows.ravel(), lambda v: matvec(program.joined(v, y)).ravel())
    warm, cold = (interior.begin(program, x, none, size, warm) for warm in (True, False))
    closed = jnp.zeros(start.size, bool)
    first = _Round(warm, _unfinished(job, program, cold), closed, none, none, none > 0)

    def advance(s: _Round) -> _Round:
        new = _attempt(job, program, s)
        end = new.end
        serves = end.converged & ~end.touches & (end.isolated | (not job.isolated))
        anew = first._replace(search=cold._replace(steps=end.steps), open=new.open)
        return choose(s.search.warm, choose(serves, new._replace(ended=serves), anew), new)

    return concluded(job, iterate(lambda s: ~s.ended, advance, first).end)


def _level(job: Job, s: _Round) -> Array:
    eps, reached = job.tolerance.eps, s.search.barrier / s.search.units.size
    first = min(eps**_FIRST_LEVEL, max(_COARSEST, eps))
    level = first * (eps / first) ** (s.attempts.astype(reached.dtype) / (_ATTEMPTS - 1))
    return jnp.where(s.attempts > 0, jnp.clip(reached / 2, eps, level), level)


def _attempt(job: Job, program: Program, s: _Round) -> _Round:
    level = _level(job, s)
    last = jnp.where(s.attempts > 0, s.search.steps + _FURTHER_STEPS, job.max_steps)
    found = interior.run(job, program, s.search, level, jnp.minimum(last, job.max_steps))
    arrived, allowed = found.phase == interior.ARRIVED, jnp.array(_FINISHING_STEPS, jnp.int32)
    budget = jnp.clip(job.max_steps - found.steps, 0, allowed[s.attempts])
    closing, undamped = replace(job.silent, max_steps=budget), allowed[s.attempts] < allowed[-1]
    finish = lambda: _finished(closing, program, found, s.open, undamped)
    end, broken = when(arrived, finish, (_unfinished(job, program, found), s.open))
    status, steps = once(end.status, s.attempts), found.steps + end.steps
    solved, spent = status == Status.CONVERGED, steps >= job.max_steps
    # Of two redundant constraints, one may carry the whole multiplier and the other seem weak.
    doubtful = solved & end.touches & (s.attempts == 0)
    earlier = s.end.converged
    lost = (status == Status.WRONG_CURVATURE) | (found.phase == interior.INFEASIBLE)
    again = lost & (s.restarts < _RESTARTS)
    attempts = jnp.where(again, 0, s.attempts + ~(broken & ~s.open).any())
    given_up = ~again & (~arrived | lost | (attempts >= _ATTEMPTS))

    # At an inflection, descent continues in the direction of the last steps.
    x = job.problem.unknowns(end.z).ravel()
    unit = jnp.maximum(found.unit, found.units.first_base)
    kick = scattered(x, s.restarts) * unit * _KICK
    kick *= jnp.where((kick / unit * ((x - found.at.x) / unit)).sum() < 0, -1, 1)
    fresh = interior.begin(program, x + kick, steps, jnp.ones_like(level))
    fresh = fresh._replace(units=fresh.units._replace(base=unit))
    resumed = found._replace(steps=steps, phase=jnp.int32(interior.DESCENDING))
    return _Round(
        choose(again, fresh, resumed),
        choose(earlier & ~solved & ~_disputes(job, end, s.end), s.end, end)._replace(steps=steps),
        s.open | broken,
        attempts,
        s.restarts + again,
        solved & ~doubtful | earlier | given_up | spent,
    )


def _disputes(job: Job, later: Solution, earlier: Solution) -> Array:
    """Whether a singular point elsewhere meets the conditions too. Nearly parallel constraints have
    then made one of them look weak in the earlier answer."""
    allowed = job.tolerance.floor(earlier.z, earlier.factors.natural.columns)
    apart = job.problem.unknowns(abs(later.z - earlier.z) - allowed).exceeds(0)
    return (later.status == Status.SINGULAR) & apart


def _normal_map(program: Program, s: State) -> tuple[NormalMap, Vector]:
    """The KKT conditions as a normal map, and the start for it that the search suggests."""
    x, unit, (_, rows, size, *_), eps = s.at.x, s.unit, s.units, jnp.finfo(s.y.dtype).eps
    at_lower, at_upper, binds = program.parts(s.active & program.present)
    on_lower, on_upper, on_slack = program.parts(s.z)
    at_lower &= ~at_upper | (on_lower > on_upper)
    held = at_lower | at_upper
    bound, force = jnp.where(at_lower, program.lower, program.upper), on_upper
    force = jnp.where(at_lower, -on_lower, force)
    # A step across a bound overshoots if `slope` is below the curvature. But `force / slope` must
    # also be large enough to survive rounding when it is added to the bound.
    slope = size / unit / unit
    slope = jnp.where(held, jnp.minimum(slope, jnp.abs(force / bound) * eps**-0.25), slope)
    slack = program.parts(s.at.gaps)[2]
    stiffness = rows * (jnp.maximum(rows, slack * program.slack) / size)
    y = jnp.where(program.slack, jnp.where(binds, on_slack, -slack / stiffness), s.y)
    endless = jnp.full_like(y, jnp.inf)
    normal = NormalMap(
        lambda z: program.problem.condition(z, None),
        program.joined(program.lower, jnp.where(program.slack, 0, -endless)),
        program.joined(program.upper, endless),
        program.joined(slope, -stiffness),
        program.joined(jnp.ones_like(x), size / rows / largest(unit)),
    )
    return normal, program.joined(jnp.where(held, bound + force / slope, x), y)


def _unfinished(job: Job, program: Program, s: State) -> Solution:
    normal, u = _normal_map(program, s)
    z = program.joined(s.at.x, normal.point(u).ravel()[s.at.x.size :])
    causes = {
        interior.NON_FINITE: Status.NON_FINITE,
        interior.INFEASIBLE: Status.INFEASIBLE,
        interior.DIVERGED: Status.UNBOUNDED,
    }
    status = jnp.select([s.phase == phase for phase in causes], [*causes.values()], Status.STALLED)
    end, no = unfinished(job, z, status), jnp.zeros((), bool)
    known = end.factors._replace(balanced=end.factors.balanced._replace(columns=normal.columns))
    found = {"side": normal.side(u), "trial": job.problem.unknowns(z), "factors": known}
    end = end._replace(residual=largest(s.at.residual), touches=no, **found)
    return end._replace(dependence=Dependence(no, z * 0))


def _finished(
    job: Job, program: Program, s: State, open: Array, undamped: Array
) -> tuple[Solution, Array]:
    """Finish by Newton's method. Returns the result, and which unknowns prove to be *open*: the
    gradient is not finite on their bound."""
    problem, (normal, u), count = job.problem, _normal_map(program, s), s.at.x.size
    opened = program.joined(open, jnp.zeros_like(s.y, bool))
    u = opened.where(program.joined(s.at.x, s.y), u)
    origin = program.joined(s.unit, jnp.full_like(s.y, largest(s.unit)))
    end, _ = normal.solve(job, u, origin, not problem.box.absent and opened, undamped=undamped)
    held, no = end.side.ravel() != 0, jnp.zeros((), bool)

    rows, matvec, _ = problem.linearized(lambda z: (normal.condition(z), None), end.z)
    assert job.tools.form is not None
    matvec = job.tools.form.around(None).of(matvec, end.z)
    broken = held[:count] & ~jnp.isfinite(rows.ravel()[:count]) & ~end.converged
    bends = lambda: _is_inflection(job, program, s, end.z, matvec, held)
    convex = _is_convex(job, program, s, matvec, held)
    convex &= ~when(end.converged & ~end.isolated, bends, no)
    # Redundant constraints leave the multipliers undetermined, but not the unknowns.
    found = when(end.singular, lambda: _dependence(job, end, matvec), Dependence(no, end.z * 0))
    alone = {"isolated": end.isolated | found.repeated, "regular": end.regular | found.repeated}
    end = end._replace(trial=problem.unknowns(end.trial), dependence=found, **alone)
    # A point with a small residual and a nonsingular matrix may prove isolated after more steps.
    end = failed(end, job.isolated & ~end.isolated & ~end.singular & convex, Status.SINGULAR)
    return if_accurate(job, failed(end, ~convex, Status.WRONG_CURVATURE)), broken


def _is_convex(job: Job, program: Program, s: State, matvec: Callable, held: Array) -> Array:
    """The second-order test: whether the Lagrangian is convex along the active constraints."""
    count, (_, rows, size, *_) = s.at.x.size, s.units
    penalty = jnp.where(held[count:], 0, size / rows / rows / program.softness)
    product = lambda x, y: jnp.split(matvec(program.joined(x, y)).ravel(), [count])

    def condensed(v: Array) -> Array:
        return product(v, penalty * product(v, jnp.zeros_like(s.y))[1])[0]

    noise = job.tolerance.eps**0.75 * size / s.unit / s.unit
    inverse = program.inverse(condensed, noise, held[:count], s.unit / size**0.5)
    return jnp.isfinite(inverse(scattered(s.unit) / s.unit)).all()


def _is_inflection(
    job: Job, program: Program, s: State, z: Vector, matvec: Callable, held: Array
) -> Array:
    """Whether a degenerate answer has negative curvature to one side, along Newton's path."""
    problem, count, distance = job.problem, s.at.x.size, job.tolerance.near
    x, y = jnp.split(z.ravel(), [count])
    way = jnp.where(held[:count], 0, x - s.at.x)
    # If the answer is zero, the scales have shrunk with it, so look further out.
    wider = jnp.maximum(distance / largest(s.unit / s.units.first_base), 1)
    way *= wider / nonzero(largest(way / s.unit))
    direction = program.joined(way, y * 0)
    noise = jnp.abs(direction.dot(matvec(direction))) / _SLIGHT
    noise += job.tolerance.eps**0.75 * s.units.size

    def falls(offset: Array) -> Array:
        there = program.joined(jnp.clip(x + way * offset, program.lower, program.upper), y)
        rows, hessian, _ = problem.linearized(lambda z: (problem.condition(z, None), None), there)
        blocked = (rows.ravel()[count:] / s.units.rows > wider * distance * _SLIGHT).any()
        return (direction.dot(hessian(direction)) < -noise) & ~blocked

    return jax.vmap(falls)(jnp.array([-distance, distance], x.dtype)).any()


def _dependence(job: Job, end: Solution, matvec: Callable) -> Dependence:
    """Detect dependent active constraints, from a null vector found by inverse iteration."""
    assert job.tools.form is not None
    problem, side, units, z = job.problem, end.side, end.factors.balanced, end.z
    shift, tolerance = job.tolerance.eps**_NULL, job.tolerance
    operator = job.tools.form.around(None).of(masked(matvec, side), z)
    shifts = abs(z.scattered()) * shift
    inverse = operator.factor(units, free(side, shifts, 1), False)

    image = lambda w: operator(w * units.columns) / units.rows
    unmoved = lambda w: (problem.unknowns(w) * 0).join(w.split(len(problem.unknowns(w).leaves))[1])

    def filtered(state: tuple) -> tuple:
        """One step of inverse iteration. The last starts from the multipliers alone."""
        w, _, turn = state
        moves = problem.unknowns(w).largest()
        w = choose(turn < _FILTERS - 1, w, unmoved(w))
        w -= inverse(image(w), Goal(tolerance.linear, z * 0)).x
        return w / nonzero(w.largest()), moves, turn + 1

    first = free(side, z.scattered(1), 0), z.largest(), 0
    w, moves, _ = iterate(lambda state: state[2] < _FILTERS, filtered, first)
    # Constraints that are only nearly parallel do determine their multipliers.
    cancel = image(w := unmoved(w)).largest() < NULL * tolerance.eps * w.largest()
    repeated = (moves <= tolerance.loose) & cancel
    least = tolerance.eps**_TAKES_PART
    w = w.map(lambda w: jnp.where(jnp.abs(w) > least, w, 0)) * units.columns
    # An inequality or a bound takes part if its multiplier changes along `w`.
    count = len(w.leaves) - (len(problem.ineq.result.leaves) if problem.ineq else 0)
    pressed, terms = (abs(problem.unknowns(matvec(v))) for v in (w, w * z.scattered(2)))
    sided = free(problem.unknowns(side), pressed * 0, pressed - terms * least).exceeds(0)
    sided |= Vector([*(w * 0).leaves[:count], *w.leaves[count:]]).largest() > 0
    return Dependence(repeated, choose(repeated & sided, w, w * 0))
