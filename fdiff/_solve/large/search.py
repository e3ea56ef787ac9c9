"""Inexact Newton with backtracking, and with Levenberg-Marquardt damping for a minimum.

Each iteration evaluates the function at one point, so that it is compiled only once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg import scaling
from fdiff._linalg.operator import Conditioning, Goal, Operator, Scaling, Solved
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.dense.region import CAUTIOUS, GOOD, GROWTH, POOR, RETREAT, SHRINKS
from fdiff._solve.dense.searches import IDLE, IDLE_AT_FLOOR, TO_BOUNDARY
from fdiff._solve.large.equations import Equations, Model
from fdiff._solve.problem import free
from fdiff._solve.tolerance import ROUNDINGS, ZERO

# The range of the forcing term: the relative residual that an iterative solve may leave.
_LOOSEST, _TIGHTEST = 0.1, 1e-4
# After an iterative solve of more products than this, a new scaling is cheap beside the next one.
_RESCALE_AFTER = 24
# The factor by which the damping falls after a good step, and rises until the model is convex.
_DAMPING = 8
# A singular operator is shifted by eps to this power: above rounding, below the other modes.
SHIFT = 0.75
# A scaled Newton step above this, relative to the previous point and step, indicates a plateau.
_FLATTER = 10


class Manner(NamedTuple):
    """How to search. Each may be traced."""

    # Whether to go on to the rounding level, and whether to do so for the tiny unknowns too.
    persistent: Any
    thorough: Any
    # Whether to follow Newton's path to a root, or to begin a minimisation with a short step.
    cautious: Any
    # Whether to take every step: one that exchanges active constraints may well raise the merit.
    undamped: Any
    # Whether the operator is expected to be singular.
    singular: Any


class Plan(NamedTuple):
    """The best point so far, and Newton's step from it."""

    x: Vector
    r: Vector
    value: Array
    step: Vector
    known: Conditioning
    leftover: Vector | None
    # The damping after equilibration, and the curvature along the step, including that damping.
    shift: Array
    curvature: Array
    # Of the linear solve: whether it has failed, and how many products it took.
    failed: Array
    products: Array

    @property
    def unit(self) -> Vector:
        return self.known.natural.columns


class _State(NamedTuple):
    plan: Plan
    # The share of the plan's step to try.
    share: Array
    # The merit function and the step length, relative to their values at the last clear progress.
    merit: Array
    length: Array
    idle: Array
    steps: Array
    # Unknowns that may only approach a bound, since `f` is not finite on it, like `x log x` at 0.
    open: Vector | None
    finite: Array
    arrived: Array
    going: Array


class End(NamedTuple):
    x: Vector
    known: Conditioning
    leftover: Vector | None
    steps: Array
    # The last point tried, and whether the function is finite there.
    trial: Vector
    finite: Array


def search(
    eq: Equations, start: Vector, known: Conditioning, most: Array, how: Manner, report: Callable
) -> End:
    def turn(s: _State) -> _State:
        s = _turn(eq, how, s)
        report(s.steps, s.plan.r)
        return s._replace(going=s.going & (s.steps < most))

    zero, no, none = jnp.zeros((), start.dtype), jnp.zeros((), bool), jnp.int32(0)
    leftover = blank_leftover(eq)
    linear = zero, zero, no, none + _RESCALE_AFTER + 1
    plan = Plan(start, start * 0, zero, start.full(0), known, leftover, *linear)
    open = None if eq.box.absent else start.full(False, bool)
    first = _State(plan, zero + 1, zero + 1, zero + 1, none, none - 1, open, ~no, no, ~no)
    end = iterate(lambda s: s.going, turn, first)
    plan, last = end.plan, _trial(eq, end._replace(share=end.share / RETREAT))
    x = choose(end.arrived & (end.steps < most), _trial(eq, end._replace(share=zero + 1)), plan.x)
    trial = choose(end.finite | (end.steps == 0), x, last)
    return End(x, plan.known, plan.leftover, end.steps, trial, end.finite)


def blank_leftover(eq: Equations) -> Vector | None:
    is_fit = eq.minimises and eq.problem.kind == "squares"
    return eq.problem.f.result.map(lambda y: jnp.zeros(y.shape, y.dtype)) if is_fit else None


def _trial(eq: Equations, s: _State) -> Vector:
    x = eq.box.clip(s.plan.x + s.plan.step * s.share)
    if s.open is None:
        return x
    barred = s.open.map(jnp.logical_and, eq.box.on(x))
    return barred.where(x + (s.plan.x - x) * TO_BOUNDARY, x)


def _turn(eq: Equations, how: Manner, s: _State) -> _State:
    old, first, tolerance = s.plan, s.steps < 0, eq.tolerance
    at = eq.linearized(_trial(eq, s))
    # An unknown that is about to reach its bound would cut the others' steps short (Bertsekas).
    side = eq.sides(at, 0.0 if s.open is None else s.open.where(0, abs(at.x - old.x) * POOR))
    r = free(side, at.r, 0)
    finite = r.finite() & jnp.isfinite(at.value)
    short = ~abs(at.x - old.x).exceeds(old.unit * tolerance.near)
    merit, gain = _progress(eq, s, at, short)
    on_path = how.cautious & (not eq.minimises)
    hopeful = finite & (first | (gain > 0) | short | on_path | how.undamped)
    shift = jnp.where(first, 0, _damping(s, gain)) * eq.minimises
    new = when(hopeful, lambda: _planned(eq, how, old, at, side, shift), old)

    unit = old.unit + abs(old.step) + old.x.map(lambda x: x == 0).where(new.unit, 0)
    before, after = ((plan.step / unit).largest() for plan in (old, new))
    # Along the Newton path, the target of the Newton step moves smoothly.
    turning = ((new.x + new.step - old.x - old.step) / unit).largest() / before
    gain = jnp.where(on_path, 2 * GOOD * (1 - turning), gain)
    shrinks = after < SHRINKS * before
    better = (gain > 0) & (short | (after < _FLATTER)) | short & shrinks
    taken = hopeful & (first | better | how.undamped)

    radius = s.share * before * jnp.where(gain > GOOD, GROWTH, jnp.where(gain > POOR, 1, 1 / 2))
    share = jnp.where((s.share == 1) & (gain > GOOD) | short | how.undamped, 1, radius / after)
    careful = CAUTIOUS / (new.step / new.unit).largest()
    share = jnp.fmin(jnp.where(first, jnp.where(how.cautious, careful, 1), share), 1)
    merit, length = jnp.where(taken, s.merit * merit, s.merit), s.length * after / before
    fruitful = taken & (first | (merit < SHRINKS) | (length < SHRINKS))
    s = s._replace(
        plan=choose(taken, new, old),
        share=jnp.where(taken, share, s.share * RETREAT),
        merit=jnp.where(fruitful, 1, merit),
        length=jnp.where(fruitful, 1, jnp.where(taken, length, s.length)),
        idle=jnp.where(fruitful, 0, s.idle + 1) + (hopeful & new.failed) * (IDLE // 2),
        steps=s.steps + 1,
        finite=finite,
    )
    shrinkage = jnp.where(taken & ~first & ~jnp.asarray(how.thorough), after / before, 1)
    return _ended(eq, how, _opened(eq, s, at), first & ~finite, shrinkage)


def _opened(eq: Equations, s: _State, at: Model) -> _State:
    if s.open is None:
        return s
    broken = eq.box.on(at.x).map(lambda on, r: on & ~jnp.isfinite(r) & ~s.finite, at.r)
    news = broken.map(lambda now, known: now & ~known, s.open).any()
    share = jnp.where(news, s.share / RETREAT, s.share)
    return s._replace(open=broken.map(jnp.logical_or, s.open), share=share)


def _progress(eq: Equations, s: _State, at: Model, short: Array) -> tuple[Array, Array]:
    """The ratio of the new merit to the old, and the ratio of actual to predicted decrease."""
    old, rounding = s.plan, ROUNDINGS * eq.tolerance.eps
    if not eq.minimises:
        rows = old.known.natural.rows
        merit = (at.r / rows).norm() / (old.r / rows).norm()
        return merit, (1 - merit) / s.share / 2
    move, fall = at.x - old.x, old.value - at.value
    level, promised = jnp.abs(fall) <= rounding * jnp.abs(old.value), -old.r.dot(move)
    # If noise hides the decrease in the values, estimate it from the slopes at both ends.
    estimate = (promised - free(eq.sides(at), at.r, 0).dot(move)) / 2
    agree = jnp.abs(fall - estimate) < estimate / 2
    merit = jnp.where(~level & (fall > 0) & (agree | ~short), 0, 1).astype(fall.dtype)
    return merit, jnp.where(level | short & (fall < 0), estimate, fall) / jnp.abs(promised)


def _damping(s: _State, gain: Array) -> Array:
    """The damping that would have given the last step about the length that proved good."""
    share = s.share * jnp.where(gain > POOR, 1, 1 / 2)
    shift = s.plan.shift / jnp.where(gain > GOOD, _DAMPING, 1)
    return shift + s.plan.curvature * jnp.maximum(1 / share / GROWTH - 1, 0)


def _planned(
    eq: Equations, how: Manner, old: Plan, at: Model, side: Vector | None, shift: Array
) -> Plan:
    operator, r = eq.operator(at, side), free(side, at.r, 0)
    balanced = _balanced(eq, old, at, operator)
    rows, columns = balanced
    b, held, size = -r / rows, free(side, r * 0, 1), nonzero((at.x / columns).norm())
    goal = _goal(eq, how, old, b, rows)
    found, shift = _solved(eq, how, operator, balanced, held, b, goal, shift, size)
    length = found.x.norm()
    curvature = jnp.nan_to_num(jnp.maximum(b.inner(found.x / length) / length, shift))
    step = free(side, choose(found.sound, found.x, b) * columns, eq.box.pin(at.x, side) - at.x)

    sizes = abs(at.x) + abs(step) + eq.least
    typical = (sizes / columns).norm() / r.size**0.5
    rough = Scaling(rows * typical, sizes.at_least(columns * typical))
    least = abs(r) + rough.rows * eq.tolerance.eps**2
    exact = lambda: scaling.natural(operator, sizes, eq.symmetric, least)
    natural = when(operator.explicit or how.thorough, exact, rough)
    leftover = eq.leftover(at, step * ~abs(step).exceeds(natural.columns * eq.tolerance.near))
    linear = shift, curvature, ~found.sound | (found.left > 0.5), jnp.int32(found.products)
    known = Conditioning(balanced, natural, old.known.number)
    return Plan(at.x, r, at.value, step, known, leftover, *linear)


def _balanced(eq: Equations, old: Plan, at: Model, operator: Operator) -> Scaling:
    known, extent = old.known.balanced, abs(at.x).at_least(abs(eq.origin)) + abs(old.step)
    stale = operator.explicit or old.products > _RESCALE_AFTER
    balanced = when(stale, lambda: eq.balanced(operator, known, extent), known)
    if not eq.minimises:
        return balanced
    # An unknown that has little influence must not be sent off to where it has none (Moré 1978).
    widest = known.columns * jnp.where(old.curvature > 0, GROWTH, jnp.inf)
    return Scaling.symmetric(balanced.columns.map(jnp.minimum, widest))


def _goal(eq: Equations, how: Manner, old: Plan, b: Vector, rows: Vector) -> Goal:
    """The forcing term: the model's last accuracy (Eisenstat-Walker), or what the goal needs."""
    left = b.norm() / (old.r / rows).norm()
    expected = left * (old.step / eq.tolerance.aim(old.x, old.unit)).largest()
    share = jnp.fmax(left**2, jnp.where(how.persistent, 0, _LOOSEST / expected))
    share = jnp.where(how.cautious, _TIGHTEST, jnp.clip(share, _TIGHTEST, _LOOSEST))
    weights = (rows / old.known.natural.rows).positive_or(0)
    return Goal(share, weights * (how.thorough & ~jnp.asarray(how.cautious)))


def _solved(
    eq: Equations,
    how: Manner,
    operator: Operator,
    units: Scaling,
    held: Vector,
    b: Vector,
    goal: Goal,
    shift: Array,
    size: Array,
) -> tuple[Solved, Array]:
    """The scaled step and its shift, which is increased until the linear solve succeeds."""
    eps = eq.tolerance.eps
    least, shifts = eps**SHIFT, b.full(1)
    if not eq.minimises:
        # For a fixed point, shifting by the unscaled identity preserves the iteration's invariants.
        # But it would leave a repeated equation singular, which an uneven shift rarely does.
        shifts = units.columns / units.rows if eq.is_fixed_point else b.scattered(2).map(jnp.exp2)

    def attempt(state: tuple) -> tuple:
        _, shift, tries = state
        shift = jnp.where(tries > 0, jnp.maximum(shift * _DAMPING, first), shift)
        solve = operator.factor(units, held + shifts * shift, eq.minimises)
        found = solve(b, goal)
        if operator.explicit and how.singular is not False:
            # Rounding error divided by the shift would carry the step far along the null space.
            drift = solve(found.x * shifts * shift, goal).x
            is_noise = (shift <= least) & (drift.norm() * shift <= ROUNDINGS * eps * size)
            found = found._replace(x=found.x - drift * is_noise)
        return found._replace(products=jnp.int32(found.products)), shift, tries + 1

    first = jnp.clip(b.norm() / size / _DAMPING, least, 1 / _DAMPING**2) if eq.minimises else least
    shift = jnp.maximum(shift, least * (operator.explicit & how.singular))
    blank = Solved(b, size, jnp.zeros((), bool), jnp.int32(0))
    most = IDLE if eq.minimises else 1 + operator.explicit
    going = lambda state: ~state[0].sound & (state[2] < most)
    return iterate(going, attempt, (blank, shift, jnp.int32(0)))[:2]


def _ended(eq: Equations, how: Manner, s: _State, hopeless: Array, shrinkage: Array) -> _State:
    """`shrinkage` is this step over the last. A persistent search need not take one step more to
    see that it is lost in rounding, if that follows from this ratio."""
    plan, tolerance = s.plan, eq.tolerance
    step, unit = abs(plan.step), plan.unit
    undamped = (plan.shift <= plan.curvature * POOR) | (not eq.minimises)
    finest = unit * (ROUNDINGS * tolerance.eps)
    aim = tolerance.aim(plan.x, unit)
    aim = choose(how.persistent, aim.map(jnp.fmin, finest / shrinkage).at_least(finest), aim)
    arrived = ~step.exceeds(aim) & undamped & ~plan.failed
    at_floor = ~step.exceeds(unit.at_least(abs(eq.origin) * ZERO) * tolerance.loose) & undamped
    stuck = ~(step * s.share).exceeds((abs(plan.x) + eq.least) * tolerance.eps)
    over = arrived | stuck | hopeless | ~plan.step.finite()
    over |= s.idle >= jnp.where(at_floor, IDLE_AT_FLOOR * (1 + 2 * how.thorough), IDLE)
    return s._replace(arrived=arrived, going=~over)
