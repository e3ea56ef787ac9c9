"""How Newton's method gets near from far away: a trust region, and backtracking within it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, when
from fdiff._linalg import region, scaling
from fdiff._linalg.operator import Operator, Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.model import Model
from fdiff._solve.problem import free
from fdiff._solve.task import Point, Task

# The roundings by which two values or residuals must differ for that to mean anything.
_NOISE = 8
# A first step of a dense minimisation moves the start by this share: a long one may land on a far
# plateau. A root's residual would show that, and an iterative solve is too costly to cut short.
_CAUTIOUS, _BOLD = 0.1, 100.0
# Shares of the first-order decrease below which the radius is halved, and above which it grows.
# Newton's step on a quadratic gains a half.
_POOR, _GOOD, _GROWTH = 0.1, 0.4, 2.5
# A rejected step is cut to this share, and then to its square and cube.
_RETREAT, _RETREATS = 0.3, 3
# An unknown that has little influence must not be sent off to where it has none. In a fit, its unit
# in the region grows by at most a factor in a step (Moré 1978). An indefinite Hessian's diagonal
# may pass through zero and says less, so there it moves by about a share of its own size at most.
_MEMORY, _RELATIVE = 1.5, 0.3
# The most by which Newton's step may grow from one point to the next, once it is long.
_FLATTER = 10.0
# From this strain on, rounding disturbs a step about as much as a fading slope guides it.
_STRAINED = 0.02
# A step that leaves only this share of the merit is taken wherever it lands.
_DECISIVE = 0.01
# A root's search that can take only this share of Newton's step is nearing a singular Jacobian.
_SLIVER = 1e-4
# A regularised step aims to leave the first share of the residual. If the shortest step leaves more
# than the second, the rest lies along a null direction, and only Newton's shifted step goes there.
_ENOUGH, _CONSISTENT = 0.4, 0.5
# The share of its distance that a step leaves to a bound on which the function is not finite.
_TO_BOUNDARY = 0.01
# Within this share of its last step, an unknown that presses on a bound is held there. It would
# otherwise cut the others' steps short (Bertsekas 1982).
_ALMOST_ON = 0.1


class Progress(NamedTuple):
    """A trial beside the point that it was made from."""

    # The merit fell by more than rounding; it changed by no more; it seems to have fallen.
    clear: Array
    level: Array
    likely: Array
    # It fell to next to nothing.
    decisive: Array
    # The fall over what the first-order model promised.
    gain: Array


def progress(task: Task, old: Point, model: Model, region: "Region", new: Point) -> Progress:
    step, (rows, columns) = new.x - old.x, region.units
    rounding = _NOISE * task.tolerance.eps
    if task.minimise:
        fall, noise = old.value - new.value, rounding * jnp.abs(old.value)
        promised, before = jnp.abs(old.r.dot(step)), jnp.abs(old.value)
        # The slopes at both ends estimate a fall that the values are too coarse to show.
        estimate = -(old.r + new.r).dot(step) / 2
    else:
        before = (old.r / rows).norm()
        estimate = fall = before - (new.r / rows).norm()
        noise = rounding * (old.x / columns).norm()
        share = (step / columns).norm() / nonzero(((model.step + model.drift) / columns).norm())
        promised = before * jnp.minimum(share, 1)
    clear, level = fall > noise, jnp.abs(fall) <= noise
    decisive = jnp.abs(before - fall) <= before * _DECISIVE
    gain = jnp.where(clear, fall, estimate) / promised
    return Progress(clear, level, estimate > 0, decisive, gain)


def flattens(old: Point, model: Model, there: Model) -> Array:
    """Whether a step has landed on a plateau, which the progress in other directions can hide."""
    unit = (
        model.unit
        + abs(model.step + model.drift)
        + old.x.map(lambda x: x == 0).where(there.unit, 0)
    )
    grows = abs(there.step + there.drift).exceeds(unit * _FLATTER)
    return model.convex & there.convex & (grows | there.singular & (model.strain < _STRAINED))


class Region(NamedTuple):
    """The next step, and the radius in the `units` of the unknowns; NaN if to be chosen anew."""

    step: Vector
    radius: Array
    units: Scaling
    rejections: Array
    # Components at whose bound the function is not finite, as `x log x` at 0. They only near it.
    open: Vector | None

    @classmethod
    def around(cls, task: Task, start: Vector) -> "Region":
        open = None if task.box.absent else start.full(False, bool)
        unset = jnp.full((), jnp.nan, start.dtype)
        return cls(start.full(0), unset, Scaling.symmetric(start.full(jnp.inf)), jnp.int32(0), open)

    @property
    def metric(self) -> Vector:
        return self.units.columns

    @property
    def wants_new_direction(self) -> Array:
        return (self.rejections > 0) & (self.rejections % _RETREATS == 0)

    def sides(self, task: Task, x: Vector, gradient: Vector) -> Vector | None:
        if self.open is None or not task.minimise:
            return None
        return task.box.pressed(x, gradient, self.open.where(0, abs(self.step) * _ALMOST_ON))

    def followed(self, closely: Array) -> "Region":
        """After a step along Newton's path."""
        return self.accepted(jnp.where(closely, 2 * _GOOD, 2 * _POOR))

    def accepted(self, gain: Array) -> "Region":
        length = (self.step / self.metric).norm()
        radius = jnp.where(gain > _GOOD, jnp.maximum(self.radius, _GROWTH * length), self.radius)
        return self._replace(radius=jnp.where(gain < _POOR, length / 2, radius))

    def rejected(self, task: Task, trial: Point) -> "Region":
        cut = _RETREAT ** jnp.minimum(self.rejections + 1, _RETREATS).astype(self.radius.dtype)
        open = self.open
        if open is not None:
            broken = trial.r.map(lambda r, on: on & ~lax.is_finite(r), task.box.on(trial.x))
            cut = jnp.where(broken.map(lambda now, known: now & ~known, open).any(), 1, cut)
            open = broken.map(jnp.logical_or, open)
        step = self.step * cut
        return Region(step, (step / self.metric).norm(), self.units, self.rejections + 1, open)

    def planned(
        self, task: Task, operator: Operator, at: Point, model: Model, newton: Vector
    ) -> "Region":
        """The step from a new point, where Newton's would be `newton`."""
        rows, metric = model.conditioning.balanced
        cautious = task.minimise and operator.explicit
        is_root = operator.explicit and not task.minimise and not task.is_fixed_point
        if cautious and task.gauss_newton:
            most = self.metric * jnp.where(task.regularised, 1, _MEMORY)
            rows, metric = Scaling.symmetric(metric.map(jnp.minimum, most))
        elif cautious:
            metric = scaling.jacobi(operator, metric)
            most = (model.unit * (_RELATIVE / (at.r * metric).norm())).positive_or(jnp.inf)
            metric = at.x.map(
                lambda x, a, b: jnp.where((x == 0) | model.convex, a, lax.min(a, b)), metric, most
            )
            rows, metric = scaling.bounded(operator, metric)
        elif operator.explicit:
            # Equilibration leaves much open where unknowns are decoupled. Sizes, if any, do not.
            guess = at.x.map(lambda x: x == 0).where(metric * (newton / metric).largest(), 0)
            ahead = choose(model.singular | task.regularised, guess, abs(newton))
            metric = model.unit + ahead.at_least(guess)
            rows = operator.row_sizes(metric).positive_or(rows)
        r, newton = at.r / rows, newton / metric
        extent = jnp.maximum((at.x / metric).norm() * _CAUTIOUS, r.norm())
        # At a saddle, the step must be long enough to show in the value.
        visible = jnp.sqrt(task.tolerance.loose * jnp.abs(at.value))
        extent = jnp.where(model.convex, extent, nonzero(jnp.maximum(extent, visible)))
        if not operator.explicit:
            # A start of zero says nothing of how far to go.
            blank = (at.x.largest() == 0) & model.convex
            extent = jnp.where(blank, jnp.maximum(extent, newton.norm()), extent)
        radius = self.radius * (self.step / metric).norm() / (self.step / self.metric).norm()
        radius = jnp.where(radius > 0, radius, extent * (1 if cautious else _BOLD / _CAUTIOUS))

        if is_root or task.regularised is not False:
            wanted = model.singular & is_root | task.regularised & model.convex
            enough = _ENOUGH * task.regularised
            fitted = lambda: region.shortest(operator, Scaling(rows, metric), r, enough)
            shortest, left = when(wanted, fitted, (newton, jnp.ones_like(radius)))
            newton = choose(left < _CONSISTENT, shortest, newton)

        def shortened() -> Vector:
            if not operator.explicit:
                length = jnp.where(model.convex, radius, jnp.minimum(radius, extent / _CAUTIOUS))
                return newton * (length / nonzero(newton.norm()))
            straight = newton * (radius / newton.norm())
            if task.minimise:
                units = Scaling(rows, metric)
                bent = region.least(operator, units, at.held, r, radius, model.resolution)
                return choose(task.on_path & model.convex, straight, bent)
            # Newton's direction lowers every residual, the faintest too. Only where it fails does
            # the step turn towards the steepest descent of their norm.
            bent = region.dogleg(operator, Scaling(rows, metric), r, newton, radius)
            failed = model.singular | (self.rejections > 0) | (radius < _SLIVER * newton.norm())
            return choose(failed & ~jnp.asarray(task.on_path), bent, straight)

        step = when(~model.convex | (newton.norm() > radius), shortened, newton)
        if at.side is not None:
            onto = (task.box.pin(at.x, at.side) - at.x) / metric
            # Negative curvature leads down both ways, and a bound may close one of them.
            room = lambda step: ((task.box.clip(at.x + step * metric) - at.x) / metric).norm()
            closed = ~model.convex & (room(step) < _POOR * room(-step)) & (self.rejections == 0)
            step = free(at.side, choose(closed, -step, step), onto)
        return self._replace(step=step * metric, radius=radius, units=Scaling(rows, metric))

    def trial(self, task: Task, at: Point) -> Vector:
        x = task.box.clip(at.x + self.step)
        if self.open is None:
            return x
        x = choose(self.rejections == 0, task.box.pin(x, at.side), x)
        barred = self.open.map(jnp.logical_and, task.box.on(x))
        return barred.where(x + (at.x - x) * _TO_BOUNDARY, x)
