"""The methods, each `(task, start) -> Outcome`. They iterate and bring evidence; none decides.

Newton's method finishes what the others approach, since they have no evidence to bring.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fdiff._errors import Status
from fdiff._linalg.vector import Vector
from fdiff._solve.methods.constrained import constrained
from fdiff._solve.methods.descent import descend
from fdiff._solve.methods.iteration import contraction, iterate_map
from fdiff._solve.methods.model import Model
from fdiff._solve.methods.newton import newton
from fdiff._solve.methods.optimizer import optimize
from fdiff._solve.methods.pinned import pinned
from fdiff._solve.methods.scalar import scalar
from fdiff._solve.problem import free
from fdiff._solve.task import Approach, Outcome, Task, unexamined
from fdiff._solve.verdict import judge
from fdiff._tracing.lanes import choose, when
from fdiff._tracing.mesh import iterate

# How many Newton steps may follow another method.
_FINISHING_STEPS = 200
# An iteration that contracts by less than this in a step is slower than Newton's method.
_FAST = 0.9


def _newton(task: Task, start: Vector) -> Outcome:
    if task.problem.eq is not None:
        return (constrained if task.minimise else pinned)(task, task.problem.eq, start)
    return (scalar if task.form is None else newton)(task, start)


def _finish(task: Task, near: Approach) -> Outcome:
    """Newton's method, unless a contraction speaks for itself where linear solves are costly."""
    by_newton = lambda: _newton(replace(task, finishing=True), near.x)
    if not task.is_fixed_point or task.form is None or task.form.explicit or task.problem.eq:
        return by_newton()
    quick = contraction(task, near)._replace(steps=jnp.int32(0))
    return when(judge(quick.evidence, task.tolerance).status != Status.CONVERGED, by_newton, quick)


def _finished(approach: Callable, foreign: bool, task: Task, start: Vector) -> Outcome:
    """The user's own method is `foreign`: Newton's steps may confirm its answer, not replace it."""
    near: Approach = approach(task, start)
    if not task.judged and task.problem.eq is None:
        return _as_it_is(task, near)
    budget = jnp.where(near.settled | foreign, _FINISHING_STEPS, 0)
    budget *= task.check or task.problem.eq is not None
    radius = task.tolerance.radius(near.x) if foreign else None
    end = _finish(replace(task, max_steps=budget, radius=radius, report=None), near)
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
    """Newton's method takes over from a slow iteration, unless the fixed points form a family.

    It would then end at another member than the iteration does, so the iteration goes on after all.
    """
    if task.form is None or task.problem.eq is not None:
        lead = replace(task, max_steps=1 if task.form is None else _FINISHING_STEPS, report=None)
        return _finish(task, iterate_map(lead, start, slowest=_FAST))

    def attempt(x: Vector, patient: jax.Array, steps: jax.Array) -> tuple:
        slowest = jnp.where(patient, jnp.inf, _FAST).astype(x.dtype)
        near = iterate_map(replace(task, max_steps=task.max_steps - steps), x, slowest=slowest)
        radius = task.tolerance.radius(near.x)
        budget = jnp.where(patient, _FINISHING_STEPS * near.settled, task.max_steps - near.steps)
        end = _finish(replace(task, max_steps=budget), near)
        status, regular, _ = judge(end.evidence, task.tolerance)
        steps += near.steps + end.steps
        strayed = abs(end.evidence.x - near.x).exceeds(radius) & task.isolated
        strayed |= status != Status.CONVERGED
        seen = end.evidence._replace(out_of_steps=steps >= task.max_steps)
        again = ~patient & ~regular & strayed & ~seen.out_of_steps
        return near.x, again, end._replace(evidence=seen, steps=steps)

    def advance(state: tuple) -> tuple:
        x, _, last, attempts = state
        x, again, end = attempt(x, attempts > 0, last.steps)
        # If the iteration runs away, Newton's failure says more than its overflow.
        useless = (attempts > 0) & ~end.evidence.finite
        blank = last._replace(evidence=last.evidence._replace(enclosed=~useless))
        return x, again, choose(useless, blank, end), attempts + 1

    no, none = jnp.zeros((), bool), jnp.int32(0)
    known = Model.blank(task, start).conditioning
    nothing = Outcome(unexamined(start, ~no, no), None, none, start.largest(), start, known)
    return iterate(lambda state: state[1], advance, (start, ~no, nothing, none))[2]


def _given(task: Task, start: Vector) -> Approach:
    return Approach(start, jnp.int32(0), jnp.ones((), bool))


METHODS: dict[str, Callable[[Task, Vector], Outcome]] = {
    "newton": _newton,
    "levenberg-marquardt": lambda task, start: _newton(replace(task, gauss_newton=True), start),
    "iterate-or-newton": _iterate_or_newton,
    "lbfgs": partial(_finished, partial(descend, memory=10), False),
    "gradient-descent": partial(_finished, partial(descend, memory=0), False),
    "iterate": partial(_finished, iterate_map, False),
    "anderson": partial(_finished, partial(iterate_map, memory=5), False),
    "optax": partial(_finished, optimize, True),
    # The start is the answer of the user's callable.
    "given": partial(_finished, _given, True),
}
