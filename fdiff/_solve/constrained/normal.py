"""Complementarity as a root of Robinson's normal map, for Newton's method and the certificate.

Inside the box, the map's unknown `u` is the point itself. Beyond a bound the point stays on it, and
the excess of `u` measures the multiplier. So Newton steps also update the active set, the answer
lies exactly on its bounds, and a constraint is weakly active exactly if `u` lies on one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose
from fdiff._errors import Status
from fdiff._linalg.operator import Scaling
from fdiff._linalg.vector import Vector
from fdiff._solve.job import Job, failed
from fdiff._solve.large.driver import attempts, unexamined
from fdiff._solve.large.equations import Equations, Model
from fdiff._solve.large.search import End
from fdiff._solve.problem import Box, free
from fdiff._solve.solution import Solution
from fdiff._solve.tolerance import ZERO

# An answer is on a kink if it is within `_BLUR` eps of it, plus its own error up to `_RARE`.
# Without that cap, float32 would often come so near by chance that a batch seldom had a gradient.
_BLUR, _RARE = 16, 1e-9


def on_vectors(f: Callable, tree: Any) -> Any:
    is_vector = lambda node: isinstance(node, Vector)
    return jax.tree.map(lambda v: f(v) if is_vector(v) else v, tree, is_leaf=is_vector)


class Piecewise(Equations):
    """The root of `residual(u, anchor)`, where the `anchor` chooses the smooth piece.

    For a stored operator the unknowns are one leaf, which compiles sooner than many.
    """

    minimises = symmetric = is_fixed_point = False

    def __init__(
        self, job: Job, residual: Callable, start: Vector, origin: Vector, box: Box, laxity: Any = 1
    ):
        assert job.tools.form is not None
        self.problem, self.tolerance, self.form = job.problem, job.tolerance, job.tools.form
        self.like, self.residual, self.surplus = start, residual, False
        self.flattens = self.form.explicit and start.size > 1
        flat = on_vectors(self._flat, (start, origin, box, laxity))
        self.start, self.origin, self.box, self.laxity = flat

    def _flat(self, v: Vector) -> Vector:
        return Vector([v.ravel()]) if self.flattens else v

    def _shaped(self, v: Vector) -> Vector:
        return self.like.unravel(v.leaves[0]) if self.flattens else v

    def admissible(self, z: Vector) -> Vector:
        return self.box.clip(z)

    def unknowns(self, z: Vector) -> Vector:
        return z

    def evaluate(self, z: Vector) -> tuple[Vector, Array]:
        u = self._shaped(z)
        return self._flat(self.residual(u, lax.stop_gradient(u))), jnp.zeros((), z.dtype)

    def condition(self, at: Model) -> Callable[[Vector], Vector]:
        return lambda z: self._flat(self.residual(self._shaped(z), self._shaped(at.x)))

    def solve(self, job: Job, undamped: Any = False) -> Solution:
        """Accept any root, isolated or not. The caller knows which parts must be unique."""
        end = attempts(replace(job, isolated=False, radius=None), self, False, undamped)
        return on_vectors(self._shaped, end)


def unfinished(job: Job, z: Vector, status: Any) -> Solution:
    """A failed result at `z`, with the same structure as that of `Piecewise.solve`."""
    eq = Piecewise(job, lambda u, _: u, z, z, Box())
    start = End(eq.start, eq.unknown(), None, jnp.int32(0), eq.start, jnp.ones((), bool))
    end = unexamined(eq, start)
    return on_vectors(eq._shaped, end)._replace(status=jnp.asarray(status, jnp.int32))


def if_accurate(job: Job, end: Solution) -> Solution:
    """Fail if the unknowns are inaccurate, even where the certificate rejected the multipliers."""
    excess = end.error - job.tolerance.floor(end.z, end.factors.natural.columns)
    vague = job.problem.unknowns(excess).exceeds(0) & ~end.regular
    return failed(end, vague & end.isolated & job.isolated, Status.STALLED)


def concluded(job: Job, end: Solution) -> Solution:
    """The final status after the last attempt, given the user's `isolated` and `max_steps`."""
    end = failed(end, ~end.isolated & job.isolated, Status.SINGULAR)
    end = if_accurate(job, end)
    searching = (end.status == Status.STALLED) | (end.status == Status.MAX_STEPS)
    cause = jnp.where(end.steps >= job.max_steps, Status.MAX_STEPS, Status.STALLED)
    status = jnp.where(searching, cause, end.status).astype(jnp.int32)
    return end._replace(status=status)


def blur(job: Job, end: Solution) -> Vector:
    """How near a kink the answer may lie before rounding could have put it on the wrong side."""
    unit = end.factors.natural.columns
    return unit * (_BLUR * job.tolerance.eps) + end.error.map(jnp.fmin, unit * _RARE)


def _clipped(u: Array, anchor: Array, lower: Array, upper: Array) -> Array:
    """Clip `u`, with the derivative that the clip has at `anchor`."""
    inside = u - lax.stop_gradient(u) + jnp.clip(lax.stop_gradient(u), lower, upper)
    held = (anchor < lower) | (lower == upper)
    return jnp.where(held, lower, jnp.where(anchor > upper, upper, inside))


def _rounded(u: Array, lower: Array, upper: Array, radius: Array) -> Array:
    """A smoothed clip, which stays inside the box and follows the central path."""

    def lift(depth: Array) -> Array:
        known = jnp.where(jnp.isfinite(depth), depth, 0)
        root = jnp.hypot(known, 2 * radius)
        short = 2 * radius * (radius / (root + jnp.abs(known)))
        return jnp.where(jnp.isfinite(depth), short, 0)

    inside = jnp.where(u < lower, lower, jnp.where(u > upper, upper, u))
    return jnp.clip(inside + lift(u - lower) - lift(u - upper), lower, upper)


class Blunting(NamedTuple):
    """An easier problem: corners smoothed by `radius`, and a proximal `pull` towards `centre`."""

    radius: Vector
    pull: Array
    centre: Vector


class NormalMap(NamedTuple):
    """The map `condition(z) + slope * (u - z)`, where `z` is `u` clipped to the box. A positive
    slope requires `condition >= 0` on a lower bound. Newton's method works on `u / columns`."""

    condition: Callable[[Vector], Vector]
    lower: Vector
    upper: Vector
    slope: Vector
    columns: Vector

    def point(
        self, u: Vector, anchor: Vector | None = None, radius: Vector | None = None
    ) -> Vector:
        z = u.map(_clipped, anchor or u, self.lower, self.upper)
        if radius is None:
            return z
        smooth = u.map(_rounded, self.lower, self.upper, radius.positive_or(1))
        return radius.map(lambda r: r > 0).where(smooth, z)

    def side(self, u: Vector) -> Vector:
        sign = lambda u, a, b: jnp.where(u > b, 1, jnp.where((u < a) | (a == b), -1, 0))
        return u.map(sign, self.lower, self.upper).map(lambda s: s.astype(jnp.int8))

    def solve(
        self,
        job: Job,
        start: Vector,
        origin: Vector,
        open: Any = False,
        blunt: Blunting | None = None,
        undamped: Any = False,
    ) -> tuple[Solution, Vector]:
        """The solution, and its `u`. A component marked `open` may only approach its bounds."""

        def residual(scaled: Vector, anchor: Vector) -> Vector:
            u = scaled * self.columns
            anchor *= self.columns
            z = self.point(u, anchor, blunt and blunt.radius)
            rows, pressure = self.condition(z), self.slope * (u - z)
            # Inside the box `pressure` is exactly zero, so no rounding error is to be charged.
            exact = free(self.side(anchor), u * 0, pressure)
            if blunt is None:
                pressure = exact
            else:
                pressure = choose(blunt.radius.largest() > 0, pressure, exact)
                rows += self.slope * (z - blunt.centre) * blunt.pull
            # An infinite gradient that points into a bound is not a failure.
            wall = rows.map(lambda r, p: jnp.isinf(r) & (r * p < 0), pressure)
            return wall.where(pressure - self.slope * (start - z), rows + pressure)

        limit = lambda side, far: side.map(lambda b, o: jnp.where(o, b, far), open) / self.columns
        ends = (self.lower, -jnp.inf), (self.upper, jnp.inf)
        box = Box() if open is False else Box(*(limit(*end) for end in ends))
        # An equality's multiplier is a derivative of the optimal value, so has that tolerance.
        ratio = job.tolerance.derivative / (job.tolerance.loose * ZERO)
        eased = lambda slope, lower: jnp.where((slope < 0) & (lower < 0), ratio, 1)
        laxity = self.slope.map(lambda s, a: eased(s, a).astype(s.dtype), self.lower)
        eq = Piecewise(job, residual, start / self.columns, origin, box, laxity)
        end = eq.solve(job, undamped)
        plain = lambda units: Scaling(units.rows, units.columns * self.columns)
        known = end.factors
        known = known._replace(balanced=plain(known.balanced), natural=plain(known.natural))
        u, last = end.z * self.columns, end.trial * self.columns
        end = end._replace(error=end.error * self.columns, factors=known)
        near = lambda u, a, b, blur: (a < b) & (jnp.minimum(abs(u - a), abs(u - b)) <= blur)
        touching = u.map(near, self.lower, self.upper, blur(job, end).at_least(0))
        # The certificate holds for one smooth piece, which its last step may have left.
        left = self.side(u).map(jnp.not_equal, self.side(last))
        allowed = job.tolerance.floor(u, known.natural.columns) * job.tolerance.near
        astray = left.where(abs(u - last) - end.error - allowed, 0).exceeds(0)
        # A held component has an error only in so far as it might not be held at all.
        side, z = self.side(u), self.point(u)
        error = free(side, end.error, (end.error - abs(u - z)).at_least(0))
        found = {"side": side, "trial": self.point(last), "touches": touching.any() | left.any()}
        return failed(end._replace(z=z, error=error, **found), astray, Status.STALLED), u
