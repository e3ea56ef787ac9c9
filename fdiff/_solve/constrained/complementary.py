"""Complementarity problems: Newton's method on the normal map, and where that fails, a homotopy.

The homotopy smooths the map's corners, and reduces the smoothing (Chen and Mangasarian 1996).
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
from fdiff._solve.constrained.barrier import amplitude, balanced, row_sizes
from fdiff._solve.constrained.normal import Blunting, NormalMap, concluded, unfinished
from fdiff._solve.job import Job, failed
from fdiff._solve.solution import Solution

# The smoothing radius of each round, relative to the unknowns. Only a round at 0 can succeed.
_RADII = (0, 1, 0.3, 0.1, 0.01, 1e-3, 0, 10, 3, 1, 1, 0.3, 0.3, 0.1, 0.1, 0.03, 0.01, 1e-3, 1e-5, 0)
# Later rounds add a proximal term centred on the previous answer, which makes `f` more monotone.
_SPRINGLESS = 6
# The step limit of every round but the last.
_STEPS = 40


class _Round(NamedTuple):
    u: Vector
    end: Solution
    number: Array
    ended: Array


def complementary(job: Job) -> Solution:
    start = job.start
    problem, (lower, upper) = job.problem, job.problem.box.closed(start)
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
    pressed = job.problem.box.pressed(start, rows)
    first = pressed.map(lambda s: s != 0).where(start - rows / slope, start) if pressed else start
    first = first.map(lambda u, x: jnp.where(jnp.isfinite(u), u, x), start)
    radii = jnp.array(_RADII, start.dtype)

    def advance(s: _Round) -> _Round:
        radius, used, last = radii[s.number], s.end.steps, s.number == len(_RADII) - 1
        left = job.max_steps - used
        budget = jnp.where(last, left, jnp.minimum(left, _STEPS))
        x = normal.point(s.u)
        blunt = Blunting(unit.at_least(abs(x)) * radius, radius * (s.number > _SPRINGLESS), x)
        end, u = normal.solve(replace(job, max_steps=budget), s.u, unit, blunt=blunt)
        # Reject a root of the smoothed map, and a point at which an equation has underflowed.
        there, slopes = linearized(end.z)
        faded = (there.ravel() == 0) & (row_sizes(slopes, flat) == 0) & (sizes > 0) & (s.number > 0)
        end = failed(end, (radius > 0) | faded.any(), Status.STALLED)
        end = end._replace(steps=used + end.steps)
        ended = end.converged | (end.steps >= job.max_steps) | last
        return _Round(choose((radius == 0) | ~u.finite(), first, u), end, s.number + 1, ended)

    no = jnp.zeros((), bool)
    nothing = unfinished(job, start, Status.STALLED)._replace(side=normal.side(first), touches=no)
    end = iterate(lambda s: ~s.ended, advance, _Round(first, nothing, jnp.int32(0), no)).end
    return concluded(job, end)
