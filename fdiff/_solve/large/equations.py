"""A problem on `Vector`s, whose leaves stay apart and sharded, with its linear model at a point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._linalg import scaling
from fdiff._linalg.operator import Conditioning, Operator, Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.job import Job
from fdiff._solve.problem import Box, free, masked
from fdiff._solve.tolerance import NEGLIGIBLE


class Model(NamedTuple):
    x: Vector
    # What is to vanish: the residual or the gradient.
    r: Vector
    value: Array
    matvec: Callable
    # For least squares: the residuals, products with their Jacobian and its transpose, and products
    # with the Hessian's second-order term.
    residuals: Any = None
    forward: Any = None
    backward: Any = None
    bend: Any = None


class Equations:
    """A root, a stationary point or a minimum. A root's `eq` adds a multiplier for each row."""

    # A factor on each component's scale, by which the certificate relaxes its tolerance.
    laxity: Any = 1

    def __init__(self, job: Job) -> None:
        assert job.tools.form is not None
        self.problem, self.tolerance, self.form = job.problem, job.tolerance, job.tools.form
        self.minimises, self.symmetric = job.problem.minimises, job.problem.is_symmetric
        self.surplus = job.problem.eq is not None
        self.is_fixed_point = job.problem.is_fixed_point and not self.surplus
        self.origin, self.start = self._longer(job.origin, 0), self._longer(job.start, 0)
        lower, upper = job.problem.box
        lower = lower and self._longer(lower, -jnp.inf)
        self.box = Box(lower, upper and self._longer(upper, jnp.inf))

    def _longer(self, x: Vector, fill: float) -> Vector:
        extra = lambda c: jnp.full(c.shape, fill, c.dtype)
        return x.join(self.problem.multipliers.map(extra))

    @property
    def least(self) -> Vector:
        """The size below which each unknown counts as zero."""
        return abs(self.origin).positive_or(1) * NEGLIGIBLE

    def admissible(self, z: Vector) -> Vector:
        """`z` clipped to the bounds, with the multipliers of `eq` at zero, as an answer needs."""
        return self._longer(self.problem.unknowns(self.box.clip(z)), 0)

    def unknowns(self, z: Vector) -> Vector:
        return self.problem.unknowns(z)

    def evaluate(self, z: Vector) -> tuple[Vector, Array]:
        if not self.surplus:
            return self.problem.evaluate(z)
        return self.problem.condition(z, None), jnp.zeros((), z.dtype)

    def linearized(self, x: Vector, weights: Vector | None = None) -> Model:
        r, matvec, value = self.problem.linearized(self.evaluate, x)
        return Model(x, r, value, matvec)

    def sides(self, at: Model, reach: Any = 0.0) -> Vector | None:
        return self.box.pressed(at.x, at.r, reach) if self.minimises else None

    def operator(self, at: Model, side: Vector | None) -> Operator:
        return self.form.around(at.x).of(masked(at.matvec, side), at.x)

    def condition(self, at: Model) -> Callable[[Vector], Vector]:
        """What the certificate samples around this point. It takes and gives `lifted` vectors."""
        return lambda z: self.problem.condition(z, None)

    def lifted(self, at: Model, change: Vector) -> Vector:
        return change

    def condensed(self, at: Model, rows: Vector) -> Vector:
        return rows

    def leftover(self, at: Model, step: Vector) -> Vector | None:
        """The linearised least-squares residuals after `step`; `None` for other problems."""
        return None

    def resolution(self, at: Model, operator: Operator, units: Scaling) -> Array:
        return operator.resolution(units, 1.0)

    def unknown(self) -> Conditioning:
        """What is known of the operator before any product."""
        ones = Scaling(self.origin.full(1), self.origin.full(1))
        return Conditioning(ones, ones, jnp.full((), jnp.inf, self.origin.dtype))

    def balanced(self, operator: Operator, known: Scaling, extent: Vector) -> Scaling:
        """The units that equilibrate the operator. `extent` is how far the unknowns have ranged."""
        if self.minimises:
            return scaling.symmetric(operator, known)
        guess = extent.positive_or(known.columns * nonzero((extent / known.columns).largest()))
        rows, columns = scaling.general(operator, known, guess)
        # `x - f(x)` has the rounding error of `x`, however much of it cancels.
        return Scaling(rows.at_least(columns) if self.is_fixed_point else rows, columns)


class Fit(Equations):
    """Least squares. A product with the Hessian applies `J` and `Jᵀ` in turn, never `JᵀJ`."""

    def linearized(self, x: Vector, weights: Vector | None = None) -> Model:
        """The model at `x`. It has a second-order term only if the residuals get `weights`."""
        problem = self.problem
        y, forward, _ = problem.linearized(lambda x: (problem.f(x), None), x)
        backward = lambda y: problem.with_gradient(lambda v: forward(v).dot(y), x)[0]
        bend: Callable = lambda v: v * 0
        if weights is not None:
            pulled = lambda x: problem.with_gradient(lambda x: problem.f(x).dot(weights), x)
            second = problem.linearized(pulled, x)[1]
            # Second derivatives that do not exist, as where an integration grazes a kink, are 0.
            bend = lambda v: second(v).map(lambda h: jnp.where(jnp.isnan(h), 0, h))
        matvec = lambda v: backward(forward(v)) + bend(v)
        return Model(x, backward(y), y.dot(y) / 2, matvec, y, forward, backward, bend)

    def operator(self, at: Model, side: Vector | None) -> Operator:
        hessian: Any = super().operator(at, side)
        if not hessian.explicit:
            return hessian

        def augmented(z: Vector) -> Vector:
            v, s = z.split(len(at.x.leaves))
            v = free(side, v, 0)
            return free(side, at.backward(s) + at.bend(v), 0).join(at.forward(v) - s)

        whole = self.form.augmented(at.residuals).of(augmented, at.x.join(at.residuals))
        return hessian.gram(whole)

    def lifted(self, at: Model, change: Vector) -> Vector:
        return change.join(at.forward(change))

    def condensed(self, at: Model, rows: Vector) -> Vector:
        pull, misfit = rows.split(len(at.x.leaves))
        return pull + at.backward(misfit)

    def leftover(self, at: Model, step: Vector) -> Vector:
        return at.residuals + at.forward(step)

    def resolution(self, at: Model, operator: Operator, units: Scaling) -> Array:
        length = jnp.sqrt(2 * at.value)
        return operator.resolution(units, length / nonzero((at.x / units.columns).norm() + length))


def equations_of(job: Job) -> Equations:
    return (Fit if job.problem.kind == "squares" else Equations)(job)
