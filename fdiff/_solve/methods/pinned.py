"""Roots and fixed points on `eq(x) = 0`, which picks one member of a family.

There are more equations than unknowns. One more unknown for each of `eq`'s makes the system square
(see `Problem.condition`), and an answer is one that has no need of them.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.vector import Vector
from fdiff._solve.methods.newton import newton
from fdiff._solve.problem import Box
from fdiff._solve.task import Outcome, Task
from fdiff._solve.verdict import ZERO
from fdiff._tracing.closures import Closure


def pinned(task: Task, eq: Closure, start: Vector) -> Outcome:
    problem, surplus, count = task.problem, eq(start).full(0), len(start.leaves)
    join = lambda x, last: x and Vector(x.leaves + surplus.full(last).leaves)

    def condition(z: Vector) -> tuple[Vector, Array]:
        return problem.condition(z, None), jnp.zeros((), z.dtype)

    box = Box(join(task.box.lower, -jnp.inf), join(task.box.upper, jnp.inf))
    square = replace(problem, is_fixed_point=False)
    changes: dict = {"evaluate": condition, "box": box, "origin": join(task.origin, 0)}
    end = newton(replace(task, problem=square, **changes), join(start, 0))
    seen, known = end.evidence, end.conditioning
    assert known is not None
    sizes = (abs(seen.x).at_least(seen.reach * task.tolerance.near) / known.balanced.columns).leaves
    used = Vector((seen.x / known.balanced.columns).leaves[count:]).largest()
    share = max(task.tolerance.loose * ZERO, min(task.tolerance.rtol, task.tolerance.near))
    needless = used <= Vector(sizes[:count]).largest() * share
    x = problem.unknowns(seen.x)
    unmet = problem.border(eq, x, Vector(seen.x.leaves[count:])).largest()
    seen = seen._replace(
        x=join(x, 0),
        contraction=jnp.where(needless, seen.contraction, jnp.inf),
        enclosed=seen.enclosed & needless,
        error=seen.error.map(lambda e: jnp.where(needless, e, jnp.inf)),
    )
    return end._replace(
        evidence=seen, residual=end.residual + unmet, trial=problem.unknowns(end.trial)
    )
