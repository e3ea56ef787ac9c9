"""The one derivative rule of all solvers.

`condition(z(p), p) = 0` for every `p`, so `(d condition / dz) dz = -(d condition / dp) dp`, however
`z` was found. The rule is built from differentiable parts and from the solve itself, so it holds to
any order.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from fdiff._solve.linear import LinearSolve, Undefined, UserSolved
from fdiff._solve.problem import Problem, free, restricted
from fdiff._solve.systems import Scalar
from fdiff._solve.vector import Vector
from fdiff._tracing.closures import stage
from fdiff._tracing.lanes import choose, constant_unless
from fdiff._tracing.mesh import total, varying
from fdiff._tracing.simplify import simplified
from fdiff._tracing.trees import perturbed

if TYPE_CHECKING:
    from fdiff._solve.solve import Solution, Solve, Tools


def jacobian(problem: Problem, z: Vector, side: Vector | None) -> Callable:
    """The condition's derivative in the unknowns, as a linear function."""
    r, matvec, _ = problem.linearized(lambda z: (problem.condition(z, side), None), z)
    return restricted(matvec, side, r)


def _poison(solve: "Solve", found: "Solution") -> Vector:
    """Zeros, or NaN if there is no derivative; a multiple of `z`, so NaN at every order."""
    undefined = Undefined(solve.name, found.z.dtype, site=solve.site, raises=solve.raises)
    return found.z * undefined(found.usable & ~found.regular)


def inverse(solve: "Solve", problem: Problem, tools: "Tools", found: "Solution") -> Callable:
    """The linear function that undoes `jacobian`: NaN to every order if the solve is unusable."""
    z, matvec, poison = found.z, jacobian(problem, found.z, found.side), _poison(solve, found)
    wanted = found.usable | (not solve.full_output)
    if tools.linear_solve:
        system: Any = UserSolved(stage(matvec, z), (z, found.side), tools.linear_solve)
    elif isinstance(tools.system, Scalar):
        slope = matvec(z.full(1)) + poison
        return lambda b: b / (choose(wanted, slope, z.full(1)) if solve.full_output else slope)
    else:
        system = tools.system.of(matvec, z)
    symmetric = problem.kind != "root"
    definite = problem.minimises and problem.eq is None and solve.check
    linear = LinearSolve(
        solve.name, symmetric, definite, solve.tolerance, site=solve.site, raises=solve.raises
    )
    return lambda b: linear(system, wanted, b) * (poison + 1)


# A nest asks for the same rule again at each order, so its trace is kept. `site` is part of that.
@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _traced_once(solve: "Solve", site: str, *args: Any) -> Vector:
    return simplified(partial(_tangent, solve), *args)


def tangent(
    solve: "Solve", problem: Problem, tools: "Tools", found: "Solution", dproblem: Problem
) -> Vector:
    """The change of the solution for a change `dproblem` of the closed-over values and bounds."""
    return _traced_once(solve, solve.site, problem, tools, found, dproblem)


def _tangent(
    solve: "Solve", problem: Problem, tools: "Tools", found: "Solution", dproblem: Problem
) -> Vector:
    if solve.full_output:
        # A failed lane may sit where the derivatives are NaN. Selecting on the way in and on the
        # way out keeps that from both modes.
        leaves, directions, frame = perturbed(problem, dproblem)
        problem = frame.fill(constant_unless(found.usable, leaves))
        dproblem = frame.blank().fill([jnp.where(found.usable, d, 0) for d in directions])
    change = problem.pushed(lambda p: -p.condition(found.z, found.side), dproblem)
    # A value may move the solution without appearing in `change`, by moving a kink. Reverse mode
    # would give it a gradient of zero unless the NaN is made to depend on it.
    moves = total(jax.tree.leaves(dproblem), varying(found.z)).astype(found.z.dtype)
    change = free(found.side, change, 0) + _poison(solve, found) * moves
    dz = inverse(solve, problem, tools, found)(change)
    return jax.tree.map(lambda d: jnp.where(found.usable, d, 0), dz) if solve.full_output else dz
