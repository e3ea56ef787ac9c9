"""An optimal value. Its first derivative is the Lagrangian's at a fixed solution."""

from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._device.lanes import constant_unless
from fdiff._device.mesh import total, varying
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.constraints import has_vague_prices
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Settings, Solution, Tools
from fdiff._solve.solve import Solve
from fdiff._tracing.trees import perturbed

# Over this many times the distance, a smooth slope changes at least this many times more, while a
# slope that jumps changes about the same. The square root is the threshold between them.
_FURTHER = 16


@dataclass(frozen=True)
class Attached(Solve):
    """`(problem, solution, tools) -> solution`: attaches derivatives to a known solution."""

    def is_nest(self, *_: object) -> bool:  # type: ignore[override]
        return False

    def run(self, problem: Problem, found: Solution, tools: Tools) -> Solution:  # type: ignore[override]
        return found

    result = run  # type: ignore[assignment]

    def failed(self, args: tuple, outs: Solution) -> bool:
        return False


@dataclass(frozen=True)
class Optimum(Construct):
    """`(problem, solution, tools) -> value`, where the solution comes without sensitivity."""

    solve: Attached
    differentiates = 2

    def run(self, problem: Problem, found: Solution, tools: Tools) -> Array:
        value = problem.objective(problem.answer(found.z, found.side))
        return value + found.z.largest() * 0

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Any]:
        (problem, found, tools), solve = args, self.solve
        value, (leaves, directions, frame) = self(*args), perturbed(args[0], tangents[0])
        if not directions:
            return value, None
        z = solve(problem, found, tools).z
        if solve.full_output:
            problem = frame.fill(constant_unless(found.converged, leaves))
            directions = [jnp.where(found.converged, d, 0) for d in directions]
        lagrangian = lambda problem: Vector([problem.lagrangian(z, found.side)])
        change = problem.pushed(lagrangian, frame.blank().fill(directions)).leaves[0]
        kink = _is_kink(solve, *lax.stop_gradient((problem, found)))
        kink |= has_vague_prices(solve, found)
        poison = (z * 0).sum() + solve.undefined(np.zeros((), z.dtype), kink, raises=solve.raises)
        change += poison * total(directions, varying(z)).astype(z.dtype)
        return value, jnp.where(found.converged, change, 0) if solve.full_output else change

    def through_solution(self, problem: Problem, found: Solution, tools: Tools) -> Array:
        """The same value, for a pass that needs to know how the solution moves."""
        return problem.lagrangian(self.solve(problem, found, tools).z, found.side)


def _is_kink(solve: Settings, problem: Problem, found: Solution) -> Array:
    """Whether the slope jumps at an interior minimum. Only a scalar solve converges to one."""
    x = found.z
    if x.size > 1:
        return jnp.zeros((), bool)
    near = solve.tolerance.floor(x, jnp.maximum(x.largest(), 1)) * 2
    slope = lambda times: problem.evaluate(problem.box.clip(x + near * times))[0].sum()
    left, right, far_left, far_right = jax.vmap(slope)(
        jnp.array([-1, 1, -_FURTHER, _FURTHER], x.dtype)
    )
    jumps = (right - left) / nonzero(far_right - far_left) > _FURTHER**-0.5
    return jumps & (left * right < 0) & found.converged & ~found.regular


def attached(solve: Solve) -> Attached:
    return Attached(**{field.name: getattr(solve, field.name) for field in fields(solve)})
