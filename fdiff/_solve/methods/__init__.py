"""The methods, each `(task, start) -> Outcome`. They iterate and bring evidence; none decides.

Newton's method finishes what the others approach, since they have no evidence to bring.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.vector import Vector
from fdiff._solve.methods.complementary import complementary
from fdiff._solve.methods.constrained import constrained
from fdiff._solve.methods.descent import descend
from fdiff._solve.methods.iteration import contraction, iterate_map
from fdiff._solve.methods.model import Model
from fdiff._solve.methods.newton import blank, newton
from fdiff._solve.methods.optimizer import optimize
from fdiff._solve.methods.pinned import pinned
from fdiff._solve.methods.proximal import proximal
from fdiff._solve.methods.scalar import scalar
from fdiff._solve.problem import free
from fdiff._solve.task import Approach, Outcome, Task, unexamined
from fdiff._solve.verdict import judge

# How many Newton steps may follow another method.
_FINISHING_STEPS = 200
# An iteration that contracts by less than this in a step is slower than Newton's method.
_FAST = 0.9
# One that has all but come to rest may still be this many of `Tolerance.radius` from its limit.
_LEEWAY = 4
# The last of `_iterate_or_newton`'s attempts, and what follows it.
_PATIENT, _OVER = 2, 3


def _newton(task: Task, start: Vector) -> Outcome:
    if task.problem.eq is not None:
        return pinned(task, task.problem.eq, start)
    return (scalar if task.form is None else newton)(task, start)


def _from_start(task: Task, start: Vector) -> Outcome:
    """An objective's own values guide a search well enough; a norm of residuals may not."""
    return _newton(replace(task, retries=task.check and task.problem.kind != "minimum"), start)


def _finish(task: Task, start: Vector, near: Approach) -> Outcome:
    """Newton's method, unless a contraction speaks for itself where linear solves are costly."""
    by_newton = lambda: _newton(replace(task, finishing=True, origin=abs(start)), near.x)
    if not task.is_fixed_point or task.form is None or task.form.explicit or task.problem.eq:
        return by_newton()
    quick = contraction(task, near)._replace(steps=jnp.int32(0))
    return when(judge(quick.evidence, task.tolerance).status != Status.CONVERGED, by_newton, quick)


def _finish_and_retrace(task: Task, start: Vector, near: Approach) -> Outcome:
    """A member of a family looks like a point far out on a slope that has faded, and only the way
    there tells them apart. So Newton's method, which watches for that, goes all the way again.
    The answer stands if that ends on a family too, or out of steps with a slope still to follow.
    A regular solution takes its place, unless it was the user's own.
    """
    underflow = jnp.finfo(start.dtype).tiny ** 0.5

    def attempt(state: tuple) -> tuple:
        _, second, first = state
        radius = task.radius and choose(second, start.full(jnp.inf), task.radius)
        origin = near._replace(x=choose(second, start, near.x))
        end = _finish(replace(task, radius=radius), start, origin)
        status, regular, _ = judge(end.evidence, task.tolerance)
        converged = once(status, end.steps) == Status.CONVERGED
        under_way = (end.steps >= task.max_steps) & (end.residual > underflow)
        seen = first.evidence._replace(enclosed=converged & ~regular | under_way)
        replaces = regular & (task.radius is None)
        again = ~second & converged & ~regular & end.evidence.singular
        return again, again, choose(second & ~replaces, first._replace(evidence=seen), end)

    no = jnp.zeros((), bool)
    return iterate(lambda state: state[0], attempt, (~no, no, blank(task, start)))[2]


def _finished(approach: Callable, foreign: bool, task: Task, start: Vector) -> Outcome:
    """The user's own method is `foreign`: Newton's steps may confirm its answer, not replace it."""
    near: Approach = approach(task, start)
    if not task.judged and task.problem.eq is None:
        return _as_it_is(task, near)
    budget = jnp.where(near.settled | foreign, _FINISHING_STEPS, 0)
    budget *= task.check or task.problem.eq is not None
    radius = task.tolerance.radius(near.x) if foreign else None
    task = replace(task, max_steps=budget, radius=radius, report=None)
    retraced = task.minimise and task.form is not None and task.check and approach is not _given
    end = (_finish_and_retrace if retraced and not task.problem.eq else _finish)(task, start, near)
    kept = (judge(end.evidence, task.tolerance).status != Status.CONVERGED) & foreign
    if task.problem.eq is not None:
        return end._replace(steps=near.steps + end.steps)
    x = choose(kept | (not task.check), near.x, end.evidence.x)
    error = end.evidence.error + abs(end.evidence.x - x)
    seen = end.evidence._replace(x=x, error=error, out_of_steps=~near.settled)
    return end._replace(evidence=seen, steps=near.steps + end.steps * (not foreign))


def _as_it_is(task: Task, near: Approach) -> Outcome:
    r, value = task.evaluate(near.x)
    side = task.box.pressed(near.x, r) if task.minimise else None
    seen = unexamined(near.x, r.finite() & jnp.isfinite(value), True)
    known = None if task.form is None else Model.blank(task, near.x).conditioning
    return Outcome(seen, side, near.steps, free(side, r, 0).largest(), near.x, known)


def _iterate_or_newton(task: Task, start: Vector) -> Outcome:
    """Up to three attempts, in one loop so that `f` is compiled once.

    0. Newton's method takes over from the iteration when that is slow.
    1. If it fails, the iteration may have led it astray, so it begins again at the start.
    2. Among a family of fixed points it ends at another than the iteration does. If it has found
       one, or none, the iteration goes on to its end after all.
    """
    if task.problem.eq is not None:
        lead = replace(task, max_steps=_FINISHING_STEPS, report=None)
        return _finish(task, start, iterate_map(lead, start, slowest=_FAST))
    alone, no, none = task.form is None, jnp.zeros((), bool), jnp.int32(0)

    def advance(state: tuple) -> tuple:
        attempt, x, last = state
        patient, left = attempt == _PATIENT, task.max_steps - last.steps
        slowest = jnp.where(patient, jnp.inf, _FAST).astype(x.dtype)
        # Newton's steps are as cheap as the iteration's for one unknown, which takes only its lead.
        allowed = jnp.where(attempt == 1, 0, 1 if alone else left)
        near = iterate_map(
            replace(task, max_steps=allowed), choose(attempt == 1, start, x), slowest=slowest
        )
        radius, used = task.tolerance.radius(near.x), near.steps * (not alone)
        budget = jnp.where(patient, _FINISHING_STEPS * near.settled, left - used)
        leeway = None if alone else choose(patient, radius * _LEEWAY, x.full(jnp.inf))
        role = {"radius": leeway, "rested": patient, "retries": task.check and attempt == 1}
        end = _finish(replace(task, max_steps=budget, **role), start, near)
        status, regular, _ = judge(end.evidence, task.tolerance)
        failed, steps = once(status, attempt) != Status.CONVERGED, last.steps + used + end.steps
        seen = end.evidence._replace(out_of_steps=steps >= task.max_steps)
        strayed = ~regular & abs(seen.x - near.x).exceeds(radius) & (task.isolated and not alone)
        following = jnp.where(failed, attempt + 1, jnp.where(strayed & ~patient, _PATIENT, _OVER))
        end = end._replace(evidence=seen, steps=steps)
        # If the iteration runs away, Newton's failure says more than its overflow.
        refused = last._replace(evidence=last.evidence._replace(enclosed=no))
        end = choose(patient & ~(seen.finite & near.settled | seen.out_of_steps), refused, end)
        return jnp.where(seen.out_of_steps, _OVER, following), choose(attempt == 0, near.x, x), end

    known = None if alone else Model.blank(task, start).conditioning
    nothing = Outcome(unexamined(start, ~no, no), None, none, start.largest(), start, known)
    going = lambda state: state[0] < (_PATIENT if alone else _OVER)
    return iterate(going, advance, (none, start, nothing))[2]


def _given(task: Task, start: Vector) -> Approach:
    return Approach(start, jnp.int32(0), jnp.ones((), bool))


METHODS: dict[str, Callable[[Task, Vector], Outcome]] = {
    "newton": _from_start,
    "levenberg-marquardt": lambda task, start: _from_start(replace(task, gauss_newton=True), start),
    "iterate-or-newton": _iterate_or_newton,
    "interior-point": constrained,
    "proximal": proximal,
    "normal-map": complementary,
    "lbfgs": partial(_finished, partial(descend, memory=10), False),
    "gradient-descent": partial(_finished, partial(descend, memory=0), False),
    "iterate": partial(_finished, iterate_map, False),
    "anderson": partial(_finished, partial(iterate_map, memory=5), False),
    "optax": partial(_finished, optimize, True),
    # The start is the answer of the user's callable.
    "given": partial(_finished, _given, True),
}
