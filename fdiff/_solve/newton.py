"""Globalised Newton's method, and the verdict on every method's answer.

One loop evaluates the function at one trial point each turn, so that compile time does not multiply
with the depth of nested solves. Newton's step estimates the error, but only where the function is
close to linear. Quadratic convergence shows that it is. Failing that, the answer is *probed*: from
a point just beside a regular solution, Newton's step leads back to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._solve.krylov import Enough
from fdiff._solve.problem import free, restricted
from fdiff._solve.scalar import scalar_newton
from fdiff._solve.search import Point, Region
from fdiff._solve.systems import Model, Scalar
from fdiff._solve.task import Outcome, Task
from fdiff._solve.vector import Vector, nonzero
from fdiff._tracing.lanes import choose
from fdiff._tracing.mesh import either, iterate

RUNNING = -1


class _State(NamedTuple):
    at: Point
    trial: Vector
    search: Region
    # The length of Newton's step here over its length at the previous point; NaN if unknown.
    contraction: Array
    # Which probe `trial` is: 1 or 2, or 0 for a step.
    probe: Array
    # Whether a probe has seen the residual rise away from the answer.
    dip: Array
    # Whether probes have refuted an answer before, which makes later ones need more evidence.
    doubted: Array
    steps: Array
    status: Array
    regular: Array


def newton(task: Task, start: Vector) -> Outcome:
    if isinstance(task.system, Scalar):
        return scalar_newton(task, start)
    zero, no = jnp.zeros((), start.dtype), jnp.zeros((), bool)
    side = None if task.box.absent or not task.minimise else start.full(0, jnp.int8)
    nowhere = Point(start, zero, start, side, task.system.blank(start, task.minimise))
    none, before, running = (jnp.int32(n) for n in (0, -1, RUNNING))
    first = _State(
        nowhere, start, Region.around(task, start), zero, none, no, no, before, running, no
    )
    end = iterate(lambda s: s.status == RUNNING, lambda s: _turn(task, start, s), first)
    at, regular = end.at, end.regular
    x = choose(end.status == Status.CONVERGED, _answer(task, at), task.box.pin(at.x, at.side))
    if at.side is not None:
        regular &= ~task.box.touches(x, at.side)
    return Outcome(x, at.side, end.status, end.steps, at.r.largest(), regular, end.trial)


def _answer(task: Task, at: Point) -> Vector:
    return task.box.pin(task.box.clip(at.x + at.model.newton), at.side)


def _turn(task: Task, start: Vector, s: _State) -> _State:
    first, probing = s.steps < 0, s.probe > 0
    new, finite, moved = _evaluate(task, s)
    ended, refuted, escapes, dip, regular = _read_probe(task, s, new, finite)
    moved |= escapes
    stepped = ~first & ~probing
    search = s.search.after(task, s.at, new, finite, moved)
    search = choose(stepped, search, choose(escapes, Region.around(task, new.x), s.search))
    at = choose(moved | first, new, s.at)
    steps = s.steps + (~probing | escapes)

    tolerance, model = task.tolerance, at.model
    step = model.newton if at.side is None else task.box.pin(at.x + model.newton, at.side) - at.x
    ratio = jnp.where(s.at.model.solved, step.largest() / s.at.model.newton.largest(), jnp.nan)
    contraction = jnp.where(moved | first, jnp.where(stepped, ratio, jnp.nan), s.contraction)
    error = (step / tolerance.aim(at.x)).largest()
    sound = model.solved & model.convex & ~probing
    # A step of exactly zero after slow progress is rounding or underflow, not convergence.
    quadratic = (contraction <= tolerance.steady) & ((error > 0) | ~(s.contraction > 0.25))
    quadratic &= moved & (error <= 1) & ~model.singular & task.system.exhaustive
    # Beside a logarithm's pole one component's steps are tiny, but they grow.
    allowed = abs(s.at.model.newton) / 10 + abs(at.x) * (4 * tolerance.eps)
    certain = sound & quadratic & ~abs(step).map(lax.gt, allowed).any()
    if not task.minimise and not task.box.absent:
        certain &= ~task.box.on(_answer(task, at)).any()
    certain |= sound & first & task.vouched & (error <= 2) & ~model.singular
    doubted = s.doubted | refuted
    small = quadratic | _worth_probing(task, at, step, contraction, moved, doubted, steps)
    candidate = sound & ~certain & small

    proposal = search.propose(task, at, steps)
    probe = jnp.where(candidate, 1, jnp.where(probing & ~(ended | refuted | escapes), 2, 0))
    trial = choose(probe > 0, _beside(task, at, probe), proposal.x)
    stuck = proposal.exhausted | refuted & (step.largest() == 0)
    if task.leash is not None:
        stuck |= ~(((trial - start) / task.leash).largest() <= 1)
    failure = jnp.where(model.convex, Status.STALLED, Status.WRONG_CURVATURE)
    endings = [
        (first & ~finite, Status.NON_FINITE),
        (certain | ended, Status.CONVERGED),
        (probe > 0, RUNNING),
        (stuck, jnp.where(finite, failure, Status.NON_FINITE)),
        (steps >= task.max_steps, Status.MAX_STEPS),
    ]
    status = jnp.int32(RUNNING)
    for holds, ending in reversed(endings):
        status = jnp.where(holds, ending, status).astype(jnp.int32)
    if task.report is not None:
        task.report(steps, at.r.largest())
    trial = choose(status == RUNNING, trial, s.trial)
    probe = probe.astype(jnp.int32)
    regular |= certain
    return _State(
        at, trial, search, contraction, probe, dip, doubted | escapes, steps, status, regular
    )


def _evaluate(task: Task, s: _State) -> tuple[Point, Array, Array]:
    """The trial point, whether all is finite there, and whether to move to it."""
    first, probing, old, x = s.steps < 0, s.probe > 0, s.at, s.trial
    gradient, matvec, value = task.linearized(x)
    finite = gradient.finite() & lax.is_finite(value)
    side = None
    if task.minimise and s.search.shy is not None:
        # Holding what is about to reach a bound keeps it from blocking the others' steps.
        reach = (abs(x) + 1).map(lambda unit: jnp.minimum(1e-3 * unit, (x - old.x).largest() / 10))
        pressed = task.box.pressed(x, gradient, s.search.shy.where(0, reach))
        side = choose(probing, old.side, pressed)
        # An infinite slope into a bound is no obstacle.
        finite = free(side, gradient, 0).finite() & lax.is_finite(value)
    r = free(side, gradient, 0)
    moved = finite & ~first & ~probing & s.search.improves(task, old, x, value, r)

    def analyse() -> Model:
        system = task.system.of(restricted(matvec, side, gradient.map(jnp.nan_to_num)), x)
        return system.model(r, task.minimise, _enough(task, s, r))

    model = either(finite & (first | probing | moved), analyse, lambda: old.model)
    return Point(x, value, r, side, model), finite, moved


def _enough(task: Task, s: _State, r: Vector) -> Enough:
    """When an iterative linear solve may stop: early while far away, late for a verdict."""
    tolerance, probing = task.tolerance, s.probe > 0
    tight = max(1e-4, 1e4 * tolerance.eps)
    progress = jnp.where(s.steps < 0, 1, r.norm() / nonzero(s.at.r.norm()))
    forcing = jnp.clip(progress**2, tight, 0.1)
    floor = tolerance.floor(s.trial, 0.1)
    back, reach = _answer(task, s.at) - s.trial, _reach(task, s.at, s.probe)
    # One direction of negative curvature has only this share of a probe.
    share = min(tolerance.steady, 0.25 / r.size**0.5 if task.minimise else 1)
    target, scale = choose(probing, (back, reach * share), (back.full(0), floor))

    def enough(step: Vector, residual: Array) -> Array:
        close = ((step - target) / scale).map(lambda d: jnp.abs(d) > 1).any() == 0
        if_probing = close | (residual <= tolerance.eps**0.75)
        return jnp.where(probing, if_probing, residual <= jnp.where(close, tight, forcing))

    return enough


def _worth_probing(
    task: Task, at: Point, step: Vector, rate: Array, moved: Array, doubted: Array, steps: Array
) -> Array:
    """Whether the error looks small enough, though quadratic convergence has not vouched for it."""
    tolerance = task.tolerance
    # Convergence may be slow only because the function's features are finer than the tolerance.
    patient = ~(rate <= 0.25) & (steps < task.max_steps // 2) & (doubted | task.system.exhaustive)
    aim = choose(patient, tolerance.finest(at.x), tolerance.aim(at.x))
    error = (step / aim).largest()
    # Steps that shrink by `rate` each time add up to 1 / (1 - rate) times the next.
    small = error <= jnp.where(rate > 0.25, (1 - rate) / 2, 1)
    speeding_up = (rate <= 0.25) & (steps < task.max_steps) & ~at.model.singular
    if task.system.exhaustive:
        small &= ~speeding_up
    unit = jnp.where(doubted, at.model.singular * at.x.largest() / 10, 0.1)
    in_noise = (step / tolerance.floor(at.x, unit)).largest() <= 1
    return (error == 0) | jnp.where(moved | (steps == 0), small, in_noise)


def _reach(task: Task, at: Point, probe: Array) -> Vector:
    """How far a probe goes: the first on the answer's scale, the second on a scale of one."""
    tolerance = task.tolerance
    least = nonzero(at.x.largest() * tolerance.steady)
    relative = abs(at.x).map(lax.max, least) * tolerance.loose
    sizes = choose(probe == 1, relative, abs(at.x) * (32 * tolerance.eps) + tolerance.loose)
    return sizes.map(lax.max, abs(at.model.newton) * 20)


def _beside(task: Task, at: Point, probe: Array) -> Vector:
    """A probe: the first goes back against Newton's step, the second on beyond the answer."""
    onward = at.model.newton.map(
        lambda s, u: jnp.where(s == 0, u, lax.sign(s) * jnp.abs(u)), at.x.scattered()
    )
    offset = free(at.side, onward * _reach(task, at, probe) * jnp.where(probe == 1, -1, 1), 0)
    ahead = task.box.clip(at.x + offset)
    if task.box.absent:
        return ahead
    return task.box.on(ahead).where(task.box.clip(at.x - offset), ahead)


def _read_probe(task: Task, s: _State, new: Point, finite: Array) -> tuple[Array, ...]:
    """What a probe shows: converged, refuted, to go on from the probe, a dip seen, regular."""
    probing, last, at = s.probe > 0, s.probe == 2, s.at
    missed = abs(new.x + new.model.newton - _answer(task, at)) - abs(at.model.newton) * 3
    missed = missed.map(jnp.maximum, 0) / _reach(task, at, s.probe)
    usable = probing & finite & new.model.convex & new.model.solved
    regular = usable & (free(at.side, missed, 0).largest() <= 4 * task.tolerance.steady)
    regular &= ~at.model.singular & ~new.model.singular
    # Beside an inflection the curvature is negative. Beside some flat minima it is too, so going
    # on from there is tried once.
    escapes = probing & finite & ~new.model.convex & ~s.doubted
    dip = probing & (s.dip & last | finite & (at.r.largest() < 0.1 * new.r.largest()))
    # Underflow also leaves zeros all around, so these count only where they were given or earned.
    flat = (at.r.largest() == 0) & (at.value == 0)
    flat &= (s.steps > 0) & ~(s.contraction >= 0) if task.minimise else s.steps == 0
    unit = at.model.singular * at.x.largest() / 10
    close = (at.model.newton / task.tolerance.floor(at.x, unit)).largest() <= 1
    close &= s.doubted | task.system.exhaustive | (at.model.newton.largest() == 0)
    ended = regular | last & ~escapes & close & (dip | flat)
    return ended, last & ~ended & ~escapes, escapes, dip, regular
