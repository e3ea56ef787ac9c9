"""Taylor mode through solvers: the series of an implicit function.

The optimality condition holds for every `t`, so each of its coefficients vanishes. That is one
linear equation for each coefficient of the solution, always with the Jacobian at `t = 0`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import constant_unless
from fdiff._linalg.vector import Vector
from fdiff._solve import implicit
from fdiff._solve.linear import LinearSolve, System
from fdiff._solve.problem import Problem, free
from fdiff._solve.solution import Solution, Tools
from fdiff._solve.solve import Solve
from fdiff._solve.value import Attached
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, flags, heads, leaves
from fdiff._taylor.series import Series, moves
from fdiff._tracing.trees import PyTree


def _solve(walker: Expansion, solve: Solve, problem: Problem, start: Vector, tools: Tools) -> Any:
    tools = heads(tools)
    found: Solution = solve(heads(problem), heads(start), tools)
    if not any(flags(leaves(problem))):
        return found
    masked = partial(_fixed_unless, found.converged) if solve.full_output else lambda tree: tree
    problem = masked(problem)
    whole = implicit.lifted(heads(problem), tools, found)
    condition = lambda problem, z: free(whole.side, problem.condition(z, whole.side), 0)
    inverse = implicit.inverse(solve, heads(problem), tools, whole)
    z = _implicit(walker, partial(walker.apply, condition, problem), whole.z, inverse)
    return found._replace(z=masked(Vector(z.leaves[: len(found.z.leaves)])))


def _linear_solve(
    walker: Expansion, solve: LinearSolve, system: System, wanted: Array, b: Vector
) -> Vector:
    inverse = partial(solve, heads(system), wanted)
    residual = partial(walker.apply, lambda system, b, x: system(x) - b, system, b)
    return _implicit(walker, residual, inverse(heads(b)), inverse)


def _implicit(walker: Expansion, residual: Callable, x0: Vector, inverse: Callable) -> Vector:
    on_lists = lambda f: lambda x: list(f(Vector(x)).leaves)
    return Vector(walker.implicit(on_lists(residual), list(x0.leaves), on_lists(inverse)))


def _fixed_unless(usable: Array, tree: PyTree) -> PyTree:
    """Cut a failed lane off from `t` and from outer derivatives, which its NaN would reach."""

    def masked(x: Any) -> Any:
        if not moves(x):
            return constant_unless(usable, x)
        return Series(masked(x.head), jax.tree.map(lambda c: jnp.where(usable, c, 0), x.tail))

    return jax.tree.map(masked, tree, is_leaf=moves)


CONSTRUCTS.update({Solve: _solve, Attached: _solve, LinearSolve: _linear_solve})
