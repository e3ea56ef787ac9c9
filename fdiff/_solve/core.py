"""Dispatch on a method's name. Other methods approach the answer, and Newton's finishes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from fdiff._device.lanes import choose, when
from fdiff._errors import Status
from fdiff._linalg.dense import Dense
from fdiff._linalg.vector import Vector
from fdiff._solve.constrained.complementary import complementary
from fdiff._solve.constrained.driver import constrained
from fdiff._solve.constrained.proximal import proximal
from fdiff._solve.dense.driver import as_it_is, dense
from fdiff._solve.first_order.descent import descend
from fdiff._solve.first_order.iteration import iterate_map
from fdiff._solve.first_order.optimizer import optimize
from fdiff._solve.job import Approach, Job
from fdiff._solve.large.contraction import contraction
from fdiff._solve.large.driver import large, on_trust
from fdiff._solve.scalar import scalar
from fdiff._solve.solution import Solution, Tools

# How many Newton steps may follow another method.
_FINISHING_STEPS = 200
# An iteration whose contraction factor is above this is slower than Newton's method.
_SLOW = 0.9
# The most iterations spent on choosing among non-isolated fixed points. More would not settle.
_LONGEST_LEAD = 10_000

_APPROACHES: dict[str, Callable[[Job, Vector], Approach]] = {
    "lbfgs": partial(descend, memory=10),
    "gradient-descent": partial(descend, memory=0),
    "iterate": iterate_map,
    "anderson": partial(iterate_map, memory=5),
    "optax": optimize,
    # The start is the answer of the user's callable.
    "given": lambda job, start: Approach(start, jnp.int32(0), jnp.ones((), bool)),
}
# The user's own methods. Newton's steps may confirm their answer, and not replace it.
_FOREIGN = ("optax", "given")
_CONSTRAINED = {"interior-point": constrained, "proximal": proximal, "normal-map": complementary}


def keeps_factors(method: str, tools: Tools) -> bool:
    """Whether the solve ends with the factors of a dense matrix, for the derivative to use."""
    return isinstance(tools.form, Dense) and method not in _CONSTRAINED


def solve(method: str, job: Job) -> Solution:
    if method in _CONSTRAINED:
        return _CONSTRAINED[method](job)
    if method in _APPROACHES:
        return _after_approach(method, job)
    return _after_iterating(job) if method == "iterate-or-newton" else _newton(job)


def _newton(job: Job) -> Solution:
    form = job.tools.form
    return (scalar if form is None else dense if isinstance(form, Dense) else large)(job)


def _finish(job: Job, near: Approach) -> Solution:
    """Newton's method, unless the solve is matrix-free and a contraction test certifies it."""
    form, problem = job.tools.form, job.problem
    if not problem.is_fixed_point or problem.eq or form is None or form.explicit:
        return _newton(job)
    quick = contraction(job, near.steps)
    return when(~quick.converged, lambda: _newton(job), quick)


def _after_approach(method: str, job: Job) -> Solution:
    near, foreign, form = _APPROACHES[method](job, job.start), method in _FOREIGN, job.tools.form
    trusted = not job.check and job.problem.eq is None
    budget = jnp.where((near.settled | foreign) & (not trusted), _FINISHING_STEPS, 0)
    radius = job.tolerance.radius(near.x) if foreign else None
    job = replace(job.silent, start=near.x, max_steps=budget.astype(jnp.int32), radius=radius)
    if job.judged or not trusted:
        end = _finish(job, near)
    else:
        end = as_it_is(job) if form is None or isinstance(form, Dense) else on_trust(job)
    failed, x = ~end.converged, job.problem.unknowns(end.z)
    x = choose(failed & foreign | trusted, near.x, x).join(end.z.split(len(x.leaves))[1])
    status = jnp.where(end.status == Status.MAX_STEPS, Status.STALLED, end.status)
    short = (status == Status.STALLED) & ~near.settled
    return end._replace(
        z=x,
        status=jnp.where(short, Status.MAX_STEPS, status).astype(jnp.int32),
        steps=near.steps + end.steps * (not foreign),
        error=end.error + abs(end.z - x),
    )


def _after_iterating(job: Job) -> Solution:
    """Iterate while that converges fast, to favour an attracting fixed point; then use Newton.

    With `isolated=False` it iterates to the end, since Newton's method would find another solution.
    """
    # For one unknown a Newton step is as cheap as an iteration, which then only starts it off.
    alone, patient = job.tools.form is None, not job.isolated and job.problem.eq is None
    most = 1 if alone else _LONGEST_LEAD if patient else _FINISHING_STEPS
    lead = replace(job, max_steps=jnp.minimum(most, job.max_steps))
    near = iterate_map(lead, job.start, slowest=jnp.inf if patient and not alone else _SLOW)
    used = near.steps * (not alone)
    end = _finish(replace(job, start=near.x, max_steps=job.max_steps - used), near)
    return end._replace(steps=end.steps + used)
