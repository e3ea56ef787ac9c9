"""The one derivative rule of all solvers.

`condition(z(p), p) = 0` for every `p`, so `(d condition / dz) dz = -(d condition / dp) dp`, however
`z` was found. The rule is built from differentiable parts and from the solve itself, so it holds to
any order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fdiff._compile.linear import Linear, like
from fdiff._device.lanes import choose, constant_unless
from fdiff._device.mesh import total, varying
from fdiff._jaxpr.simplify import simplified
from fdiff._linalg.operator import Conditioning, Operator, Scaling
from fdiff._linalg.vector import Vector
from fdiff._solve.linear import LinearSolve, System
from fdiff._solve.problem import Problem, free, masked
from fdiff._solve.solution import Settings, Solution, Tools
from fdiff._tracing.closures import code_of, stage, values_of, with_code
from fdiff._tracing.trees import is_concrete, perturbed

# What a solution holds only for the user and for messages.
_REPORTED: Any = dict.fromkeys(["status", "steps", "residual", "trial", "error", "accuracy"])


def is_lifted(problem: Problem, form: Operator | None) -> bool:
    return form is not None and problem.kind == "squares" and problem.is_plain


def lifted(problem: Problem, tools: Tools, found: Solution) -> Solution:
    """Append a fit's residuals to the solution as multipliers, to avoid the normal equations."""
    if tools.linear_solve or not is_lifted(problem, tools.form):
        return found
    s = problem.f(problem.box.pin(found.z, found.side))
    if found.leftover is not None:
        s += lax.stop_gradient(found.leftover - s)
    join = lambda v, last: v and v.join(last)
    longer = lambda units, unit: Scaling(*(join(v, s.full(unit)) for v in units))
    if isinstance(known := found.factors, Conditioning):
        units = longer(known.balanced, 1), longer(known.natural, jnp.inf)
        known = Conditioning(*units, known.number)
    side = join(found.side, s.full(0, jnp.int8))
    return found._replace(z=join(found.z, s), side=side, factors=known)


def _poison(solve: Settings, found: Solution) -> Vector:
    """Zeros, or NaN if there is no derivative. As a multiple of `z`, it is NaN at every order."""
    zero = np.zeros((), found.z.dtype)
    return found.z * solve.undefined(zero, found.converged & ~found.regular, raises=solve.raises)


def inverse(solve: Settings, problem: Problem, tools: Tools, found: Solution) -> Callable:
    """The inverse of the condition's Jacobian: NaN to every order if the solve is unusable."""
    z, side, poison = found.z, found.side, _poison(solve, found)
    matvec = masked(problem.linearized(lambda z: (problem.condition(z, side), None), z)[1], side)
    wanted = found.converged | (not solve.full_output)
    if tools.form is None and not tools.linear_solve:
        slope = free(side, matvec(z.full(1)), 1) + poison
        return lambda b: b / (choose(wanted, slope, z.full(1)) if solve.full_output else slope)
    form: Any = tools.form if isinstance(found.factors, Conditioning) else None
    form = form.augmented(problem.f.result) if is_lifted(problem, form) else form
    form = form and form.around(z)
    given = (z, *tools.linear_solve) if tools.linear_solve else ()
    symmetric = problem.is_symmetric
    surplus = 0 if symmetric or problem.eq is None else len(problem.eq.result.leaves)
    repeated = found.dependence and found.dependence.repeated
    singular = repeated if solve.isolated else found.singular | (not solve.check)
    tested = solve.check and not solve.isolated and not given
    origin = lax.stop_gradient((problem, z)) if tested else ()
    parts = side, form, found.factors, given, singular, origin, problem.modes, surplus
    system = System(stage(matvec, z), *parts)
    definite = problem.minimises and problem.is_plain and solve.check
    traits = solve.name, symmetric, definite, solve.tolerance, solve.check
    linear = LinearSolve(*traits, site=solve.site, raises=solve.raises)
    return lambda b: linear(system, wanted, b) * (poison + 1)


def _rule(solve: Settings, *args: Any) -> Vector:
    return simplified(partial(_tangent, solve), *args)


# Nested derivatives need the same rule at each order, so its trace is cached, with `site` as a key.
@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _traced_once(solve: Settings, site: str, *args: Any) -> Vector:
    return _rule(solve, *args)


def _eager_rule(solve: Settings, known: tuple, dvalues: Problem) -> Vector:
    code, values, tools, found = known
    dproblem = with_code(jax.tree.map(lambda _: None, code), dvalues)
    return _rule(solve, with_code(code, values), tools, found, dproblem)


def tangent(
    solve: Settings, problem: Problem, tools: Tools, found: Solution, dproblem: Problem
) -> Vector:
    """The change of the solution for a change `dproblem` of the closed-over values and bounds."""
    if not is_concrete((problem, tools, found)):
        return _traced_once(solve, solve.site, problem, tools, found, dproblem)
    found = found._replace(**_REPORTED)  # Each operand adds to the cost of the call.
    known, dvalues = (code_of(problem), values_of(problem), tools, found), values_of(dproblem)
    ends = like(dvalues), like(found.z)
    return Linear(_eager_rule, solve, ends, site=solve.site, raises=solve.raises)(known, dvalues)


def _ties_broken(solve: Settings, problem: Problem, found: Solution, dproblem: Problem) -> Any:
    """NaN for the tangents that would separate coinciding inequalities, which is a kink.

    The linear system then has no solution, but its transpose cannot reveal that.
    """
    without_f: Any = partial(replace, f=None)
    posed, dposed = without_f(lax.stop_gradient(problem)), without_f(dproblem)
    leaves, directions, frame = perturbed(posed, dposed)
    if not leaves or problem.modes == "forward" or (problem.ineq is None and problem.box.absent):
        return 0
    z, count = lax.stop_gradient(found.z), len(problem.unknowns(found.z).leaves)
    at = lambda p: p.constraints(replace(p, f=problem.f).answer(z, found.side))
    backward = jax.vjp(lambda leaves: at(frame.fill(leaves)), leaves)[1]
    weights = Vector(found.dependence.weights.leaves[count:])
    (moves,), (terms,) = backward(weights), backward(weights * weights.scattered())
    parting = [
        jnp.abs(m) > solve.tolerance.near * jnp.abs(t) for m, t in zip(moves, terms, strict=True)
    ]
    parted = reduce(jnp.logical_or, map(jnp.any, parting))
    nan = solve.undefined(np.zeros((), z.dtype), parted) + (found.z * 0).sum()
    parts = [d * jnp.where(p, nan, 0).astype(d.dtype) for p, d in zip(parting, directions)]
    return total(parts, varying(z)).astype(z.dtype)


def _tangent(
    solve: Settings, problem: Problem, tools: Tools, found: Solution, dproblem: Problem
) -> Vector:
    if solve.full_output:
        # A failed lane may sit where the derivatives are NaN. Masking both the inputs and the
        # output keeps that NaN out of forward and reverse mode.
        leaves, directions, frame = perturbed(problem, dproblem)
        problem = frame.fill(constant_unless(found.converged, leaves))
        dproblem = frame.blank().fill([jnp.where(found.converged, d, 0) for d in directions])
    count, found = len(found.z.leaves), lifted(problem, tools, found)
    change = problem.pushed(lambda p: -p.condition(found.z, found.side), dproblem)
    # A value may move the solution without appearing in `change`, by moving a kink. Reverse mode
    # would give it a gradient of zero unless the NaN is made to depend on it.
    moves = total(jax.tree.leaves(dproblem), varying(found.z)).astype(found.z.dtype)
    change = free(found.side, change, 0) + _poison(solve, found) * moves
    if found.dependence is not None and solve.isolated and solve.check and not tools.linear_solve:
        change += _ties_broken(solve, problem, found, dproblem)
    dz = Vector(inverse(solve, problem, tools, found)(change).leaves[:count])
    return jax.tree.map(lambda d: jnp.where(found.converged, d, 0), dz) if solve.full_output else dz
