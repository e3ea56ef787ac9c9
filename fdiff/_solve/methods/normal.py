"""Complementarity as a root of Robinson's normal map, which Newton's method solves and surveys.

The map's unknown `u` is the point itself inside the box. Beyond a bound the point stays on it, and
`u` measures how hard it presses. So Newton's steps also exchange the active constraints, the answer
lies exactly on its bounds, and a constraint is weakly active just if `u` lies on one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._linalg.operator import Scaling
from fdiff._linalg.vector import Vector
from fdiff._solve.methods.newton import newton
from fdiff._solve.methods.scalar import scalar
from fdiff._solve.problem import Box, free
from fdiff._solve.task import Outcome, Task
from fdiff._solve.verdict import Evidence

# A kink counts as met within these roundings, and within the answer's error as long as chance would
# hardly ever come that near. In float32 it often would, and a batch would seldom have a gradient.
_BLUR, _RARE = 16, 1e-9


def root_of(task: Task, residual: Callable, start: Vector, box: Box = Box()) -> Outcome:  # noqa: B008
    evaluate = lambda u: (residual(u), jnp.zeros((), u.dtype))
    task = replace(task, evaluate=evaluate, minimise=False, box=box, residuals=None)
    return (scalar if task.form is None else newton)(replace(task, gauss_newton=False), start)


def blur(task: Task, seen: Evidence) -> Vector:
    """How near a kink the answer may lie before rounding could have put it on the wrong side."""
    return seen.unit * (_BLUR * task.tolerance.eps) + seen.error.map(jnp.fmin, seen.unit * _RARE)


def is_coarse(task: Task, seen: Evidence) -> Array:
    """Whether only the verdict's allowance for a noisy function could accept this error.

    A search that is stuck at a kink looks the same, so there it must not.
    """
    return seen.error.exceeds(task.tolerance.floor(seen.x, seen.unit))


def _clipped(u: Array, lower: Array, upper: Array) -> Array:
    return jnp.where((u < lower) | (lower == upper), lower, jnp.where(u > upper, upper, u))


def _rounded(u: Array, lower: Array, upper: Array, radius: Array) -> Array:
    """The clip with its corners rounded, which keeps to the central path inside the box."""

    def lift(depth: Array) -> Array:
        known = jnp.where(jnp.isfinite(depth), depth, 0)
        root = jnp.hypot(known, 2 * radius)
        short = 2 * radius * (radius / (root + jnp.abs(known)))
        return jnp.where(jnp.isfinite(depth), short, 0)

    inside = jnp.where(u < lower, lower, jnp.where(u > upper, upper, u))
    return jnp.clip(inside + lift(u - lower) - lift(u - upper), lower, upper)


class Blunting(NamedTuple):
    """An easier problem: the corners have a `radius`, and a spring pulls towards `centre`."""

    radius: Vector
    pull: Array
    centre: Vector


class NormalMap(NamedTuple):
    """`condition(z) + slope * (u - z)`. A positive slope asks a condition of at least zero on a
    lower bound. Newton's method works on `u / columns`."""

    condition: Callable[[Vector], Vector]
    lower: Vector
    upper: Vector
    slope: Vector
    columns: Vector

    def point(self, u: Vector, radius: Vector | None = None) -> Vector:
        z = u.map(_clipped, self.lower, self.upper)
        if radius is None:
            return z
        smooth = u.map(_rounded, self.lower, self.upper, radius.positive_or(1))
        return radius.map(lambda r: r > 0).where(smooth, z)

    def side(self, u: Vector) -> Vector:
        sign = lambda u, a, b: jnp.where(u > b, 1, jnp.where((u < a) | (a == b), -1, 0))
        return u.map(sign, self.lower, self.upper).map(lambda s: s.astype(jnp.int8))

    def solve(
        self, task: Task, start: Vector, open: Any = False, blunt: Blunting | None = None
    ) -> tuple[Outcome, Vector]:
        """The outcome for the point, and `u`. A component that is `open` only nears its bounds."""

        def residual(scaled: Vector) -> Vector:
            u = scaled * self.columns
            z = self.point(u, blunt and blunt.radius)
            rows, pressure = self.condition(z), self.slope * (u - z)
            if blunt is not None:
                rows += self.slope * (z - blunt.centre) * blunt.pull
            # An infinite slope into a bound is no obstacle.
            wall = rows.map(lambda r, p: jnp.isinf(r) & (r * p < 0), pressure)
            return wall.where(pressure - self.slope * (start - z), rows + pressure)

        limit = lambda side, far: side.map(lambda b, o: jnp.where(o, b, far), open) / self.columns
        box = (
            Box() if open is False else Box(limit(self.lower, -jnp.inf), limit(self.upper, jnp.inf))
        )
        end = root_of(task, residual, start / self.columns, box)
        seen, known = end.evidence, end.conditioning
        sizes = {k: getattr(seen, k) * self.columns for k in ("x", "unit", "reach", "error")}
        seen = seen._replace(**sizes)
        u, side = seen.x, self.side(seen.x)
        near = lambda u, a, b, blur: (a < b) & (jnp.minimum(abs(u - a), abs(u - b)) <= blur)
        touches = u.map(near, self.lower, self.upper, blur(task, seen)).any()
        # How hard a component presses matters only as far as it might not press at all.
        depth = abs(u - self.point(u))
        error = free(side, seen.error, (seen.error - depth).at_least(0))
        astride = u.map(near, self.lower, self.upper, seen.error * 2).any()
        error = choose(astride & is_coarse(task, seen), error.full(jnp.inf), error)
        plain = lambda units: Scaling(units.rows, units.columns * self.columns)
        known = known and known._replace(
            balanced=plain(known.balanced), natural=plain(known.natural)
        )
        seen, trial = (
            seen._replace(x=self.point(u), error=error),
            self.point(end.trial * self.columns),
        )
        changes: dict = {"side": side, "trial": trial, "conditioning": known, "touches": touches}
        return end._replace(evidence=seen, **changes), u
