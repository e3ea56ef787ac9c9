"""Constraints as the user wrote them: their pytrees, their names, and their multipliers."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._device.lanes import constant_unless
from fdiff._linalg.vector import Vector
from fdiff._solve.posing import Layout
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Settings, Solution
from fdiff._tracing.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multipliers:
    """The prices of an optimum's constraints, differentiable as it is.

    At a minimum, `∇f + eq·∇eq + ineq·∇ineq - lower + upper = 0`; at a maximum the same holds for
    `-f`. `eq` and `ineq` are like what those functions return, or `None` without them. `lower` and
    `upper` are like `x`. All but `eq` are at least zero.
    """

    eq: PyTree
    ineq: PyTree
    lower: PyTree
    upper: PyTree


def has_vague_prices(solve: Settings, found: Solution) -> Any:
    """Whether nearly parallel constraints determine the unknowns but not their multipliers."""
    if found.dependence is None:
        return False
    allowed = (abs(found.z) + found.factors.natural.columns) * solve.tolerance.derivative
    known = found.error.map(lambda error: jnp.where(error < jnp.inf, error, 0))
    return found.converged & ~found.regular & known.exceeds(jax.lax.stop_gradient(allowed))


def multipliers_of(
    solve: Settings, layout: Layout, problem: Problem, found: Solution
) -> Multipliers:
    if solve.full_output:
        problem = constant_unless(found.converged, problem)
    z, side = found.z, found.side and problem.unknowns(found.side)
    forces = problem.unknowns(z) * 0
    if side is not None and not problem.box.absent:
        forces += problem.unknowns(problem.condition(z, found.side))
    values = Vector([*forces.leaves, *z.leaves[len(forces.leaves) :]])
    if found.dependence is not None:
        # The multipliers of redundant constraints are not unique.
        masks = has_vague_prices(solve, found), found.dependence.repeated
        values += values.map(lambda x: solve.undefined(x, *masks, raises=solve.raises))
    forces, rest = problem.unknowns(values), iter(values.leaves[len(forces.leaves) :])

    def pressing(sign: int) -> PyTree:
        held = lambda f, s: jnp.where((s == sign) | jnp.isnan(f) & ~found.converged, -sign * f, 0)
        return layout.floats(forces.map(held, 0 if side is None else side))

    def priced(key: str) -> PyTree:
        if key not in layout.constraints:
            return None
        frame, shapes = layout.constraints[key]
        leaf = lambda shape: next(rest) if np.prod(shape) else jnp.zeros(shape, z.dtype)
        return frame.fill(list(map(leaf, shapes)))

    return Multipliers(priced("eq"), priced("ineq"), pressing(-1), pressing(1))
