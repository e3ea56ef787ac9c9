"""Complementarity problems: Newton's method on the normal map, and where that fails, a homotopy.

The homotopy rounds the map's corners, and sharpens them step by step (Chen and Mangasarian 1996).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.barrier import amplitude, balanced, row_sizes
from fdiff._solve.methods.model import Model
from fdiff._solve.methods.normal import Blunting, NormalMap
from fdiff._solve.task import Outcome, Task, unexamined
from fdiff._solve.verdict import judge

# The corners' radius in each round, in units of the unknowns. A round without one may end it all.
_RADII = (0, 1, 0.3, 0.1, 0.01, 1e-3, 0, 10, 3, 1, 1, 0.3, 0.3, 0.1, 0.1, 0.03, 0.01, 1e-3, 1e-5, 0)
# After this round, each is also drawn towards the last one's answer, which makes `f` more monotone.
_SPRINGLESS = 6
# The steps of a round that is not the last.
_STEPS = 40


class _Round(NamedTuple):
    u: Vector
    outcome: Outcome
    number: Array
    ended: Array


def complementary(task: Task, start: Vector) -> Outcome:
    problem, (lower, upper) = task.problem, task.box.closed(start)
    x0, width = start.ravel(), (upper - lower).ravel()

    def linearized(x: Vector) -> tuple[Vector, Callable]:
        rows, matvec, _ = problem.linearized(lambda x: (problem.f(x), None), x)
        return rows, lambda v: matvec(x.unravel(v)).ravel()

    rows, forward = linearized(start)
    size = nonzero(start.largest()) * amplitude(x0, rows.ravel(), forward)
    flat = jnp.where(x0 != 0, jnp.abs(x0), jnp.minimum(nonzero(width), size))
    if problem.modes != "forward":
        backward = lambda y: jax.linear_transpose(forward, x0)(y)[0]
        flat = balanced(flat, width, forward, backward, flat * 0, jnp.zeros_like)
    unit, sizes = start.unravel(flat), row_sizes(forward, flat)
    slope = start.unravel(sizes).positive_or(abs(rows).positive_or(1)) / unit
    normal = NormalMap(problem.f, lower, upper, slope, start.full(1))
    pressed = task.box.pressed(start, rows)
    first = pressed.map(lambda s: s != 0).where(start - rows / slope, start) if pressed else start
    first = first.map(lambda u, x: jnp.where(jnp.isfinite(u), u, x), start)
    radii = jnp.array(_RADII, start.dtype)

    def advance(s: _Round) -> _Round:
        radius, used, last = radii[s.number], s.outcome.steps, s.number == len(_RADII) - 1
        left = task.max_steps - used
        budget = jnp.where(last, left, jnp.minimum(left, _STEPS))
        x = normal.point(s.u)
        blunt = Blunting(unit.at_least(abs(x)) * radius, radius * (s.number > _SPRINGLESS), x)
        end, u = normal.solve(replace(task, max_steps=budget, origin=unit), s.u, blunt=blunt)
        spent, sharp = used + end.steps >= task.max_steps, radius == 0
        seen = end.evidence._replace(out_of_steps=spent)
        # The root of a rounded map is no answer. Nor is a place where an equation has underflowed.
        there, slopes = linearized(seen.x)
        faded = (there.ravel() == 0) & (row_sizes(slopes, flat) == 0) & (sizes > 0) & (s.number > 0)
        seen = seen._replace(error=choose(sharp & ~faded.any(), seen.error, u.full(jnp.inf)))
        solved = judge(seen, task.tolerance).status == Status.CONVERGED
        end = end._replace(evidence=seen, steps=used + end.steps)
        return _Round(
            choose(sharp | ~u.finite(), first, u), end, s.number + 1, solved | spent | last
        )

    no, none = jnp.zeros((), bool), jnp.int32(0)
    known = None if task.form is None else Model.blank(task, start).conditioning
    parts = normal.side(first), none, start.largest(), start, known, None, no
    nothing = Outcome(unexamined(start, ~no, no), *parts)
    return iterate(lambda s: ~s.ended, advance, _Round(first, nothing, none, no)).outcome
