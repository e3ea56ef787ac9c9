"""The barrier problem at one point: its scaling, and the primal-dual step (Wächter, Biegler 2006).

All arrays are flat. An inequality is `c(x) + s = 0` with a slack `s`. The *gaps* are the distances
to the lower bounds, those to the upper bounds, and the slacks; `z` are their multipliers.

The step comes from the condensed matrix `H + Σ + δ + JᵀDJ`. It is positive definite exactly if the
KKT matrix has the inertia of a minimum, so Cholesky or conjugate gradients both solve and test it.
A proximal term on the multipliers keeps `D` finite, even for redundant constraints.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._device.mesh import iterate
from fdiff._linalg import scaling
from fdiff._linalg.dense import Dense, columns_of
from fdiff._linalg.operator import EVERY_DIRECTION, Goal, Operator, Scaling
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.job import Job
from fdiff._solve.problem import Problem
from fdiff._tracing.scattered import scattered

# The number of random products that estimate a row's size, since its terms may cancel in one.
_SAMPLES = 4
# Unknowns whose influences are within this factor count as equilibrated. Each sweep at least halves
# the logarithm of a larger ratio.
_BAND, _SWEEPS = 10.0, 6
# A shift of this many eps keeps rounding from making a semidefinite matrix look indefinite.
_ROUNDINGS = 8
# The least proximal weight for iterative solves, which could not afford a stiffer penalty.
_SOFTEST = 1e-4
# The most corrections that undo the proximal term, and the fraction of the violation they leave.
_CORRECTIONS, _LEFT = 40, 1e-2
# The constraints count as linearly dependent along a direction in which they resist the step by
# less than this, relative to the proximal term.
_DEPENDENT = 1e-4


def row_sizes(matvec: Callable, columns: Array) -> Array:
    sample = lambda seed: matvec(columns * scattered(columns, seed))
    return jnp.abs(jax.vmap(sample)(jnp.arange(_SAMPLES, dtype=np.uint32))).max(0)


def amplitude(x: Array, rows: Array, matvec: Callable) -> Array:
    """The unknowns' scale: one, or less if `x` is zero and the residuals vanish much nearer."""
    logs = jnp.log(jnp.abs(rows) / row_sizes(matvec, jnp.ones_like(x)))
    known = jnp.isfinite(logs)
    typical = jnp.where(known, jnp.minimum(logs, 0), 0).sum() / jnp.maximum(known.sum(), 1)
    return jnp.where(largest(x) == 0, jnp.minimum(jnp.exp(typical) * _BAND, 1), 1).astype(x.dtype)


def balanced(
    unit: Array, most: Array, forward: Callable, backward: Callable, gradient: Array, bend: Callable
) -> Array:
    """`unit`, raised for each unknown that has far less influence than the others."""

    def sweep(state: tuple) -> tuple:
        unit = state[0]
        rows, curved = row_sizes(forward, unit), row_sizes(bend, unit) * unit
        size = nonzero(largest(jnp.abs(gradient) * unit + curved))
        shares = jnp.maximum(jnp.abs(gradient) * unit / size, jnp.sqrt(curved / size))
        constraining = row_sizes(backward, jnp.where(rows > 0, 1 / rows, 0)) * unit
        shares = jnp.maximum(shares, constraining / nonzero(largest(constraining)))
        raised = jnp.minimum(unit / nonzero(shares * _BAND), most)
        raised = jnp.where(raised < jnp.inf, jnp.maximum(unit, raised), unit)
        return raised, largest(raised / unit) > 2, state[2] + 1

    return iterate(lambda state: state[1] & (state[2] < _SWEEPS), sweep, (unit, True, 0))[0]


class Program(NamedTuple):
    """A problem on flat arrays. `like` has the shapes of its unknowns."""

    problem: Problem
    like: Vector
    lower: Array
    upper: Array
    # Which constraints are inequalities.
    slack: np.ndarray
    # How to store the condensed matrix.
    form: Operator

    @classmethod
    def of(cls, job: Job) -> "Program":
        problem, like, form = job.problem, job.start, job.tools.condensed
        assert form is not None
        box = problem.box.closed(like)
        counts = [0 if f is None else f.result.size for f in (problem.eq, problem.ineq)]
        slack = np.repeat([False, True], counts)
        return cls(problem, like, box[0].ravel(), box[1].ravel(), slack, form)

    @property
    def fixed(self) -> Array:
        return self.lower == self.upper

    @property
    def present(self) -> Array:
        """Which gaps exist: finite bounds on unknowns that are not fixed, and inequalities."""
        sides = [jnp.isfinite(side) & ~self.fixed for side in (self.lower, self.upper)]
        return jnp.concatenate([*sides, self.slack])

    @property
    def softness(self) -> float:
        """The proximal term's weight, chosen so that rounding leaves `H` half of its digits."""
        least = float(jnp.finfo(self.like.dtype).eps) ** 0.5
        return least if self.form.explicit else max(least, _SOFTEST)

    @property
    def one_sided(self) -> Array:
        """Which gaps have no opposite bound to keep them from growing."""
        below, above, slack = self.parts(self.present)
        return jnp.concatenate([below & ~above, above & ~below, slack])

    def parts(self, gaps: Array) -> list[Array]:
        return jnp.split(gaps, [self.like.size, 2 * self.like.size])

    def joined(self, x: Array, y: Array) -> Vector:
        return self.like.unravel(x).join(self.problem.multipliers.unravel(y))

    def objective(self, x: Array) -> Array:
        return self.problem.objective(self.like.unravel(x))

    def constraints(self, x: Array) -> Array:
        return self.problem.constraints(self.like.unravel(x)).ravel()

    def _linearized(self, f: Callable, x: Array) -> tuple[Array, Callable, Any]:
        y, matvec, aux = self.problem.linearized(f, self.like.unravel(x))
        if isinstance(self.form, Dense):
            # The user's code is then compiled once, however many products follow.
            matrix = columns_of(matvec, self.like)
            return y.ravel(), partial(jnp.dot, matrix, precision="highest"), aux
        return y.ravel(), lambda v: matvec(self.like.unravel(v)).ravel(), aux

    def jacobian(self, x: Array) -> tuple[Array, Callable, Callable]:
        """The constraints, and products with their Jacobian and its transpose."""
        c, forward, _ = self._linearized(lambda x: (self.problem.constraints(x), None), x)

        def backward(y: Array) -> Array:
            if isinstance(self.form, Dense) or self.problem.modes != "forward":
                return jax.linear_transpose(forward, x)(y)[0]
            return jax.jacfwd(lambda v: (forward(v) * y).sum())(x)

        return c, forward, backward

    def hessian(self, x: Array, weight: Array, y: Array) -> tuple[Array, Callable, Array]:
        """The Lagrangian's gradient, products with its Hessian, and its value."""
        problem = self.problem
        value = lambda x: weight * problem.objective(x) + (problem.constraints(x).ravel() * y).sum()
        return self._linearized(lambda x: problem.with_gradient(value, x), x)

    def inverse(self, matvec: Callable, diagonal: Array, held: Array, unit: Array) -> Callable:
        """A solver for `matvec + diagonal` where not `held`. NaN unless positive definite."""
        like, eps = Vector([unit]), jnp.finfo(unit.dtype).eps

        def whole(v: Vector) -> Vector:
            u = jnp.where(held, 0, v.leaves[0])
            return Vector([jnp.where(held, 0, matvec(u) + diagonal * u)])

        operator = self.form.of(whole, like)
        units = scaling.symmetric(operator, Scaling.symmetric(like))
        shift = Vector([held + jnp.full_like(unit, _ROUNDINGS * eps)])
        inverse = operator.factor(units, shift, True)
        goal = Goal(min(self.softness * _LEFT, EVERY_DIRECTION / unit.size**0.5), like * 0)

        def solve(b: Array) -> Array:
            found = inverse(Vector([jnp.where(held, 0, b)]) * units.columns, goal)
            return jnp.where(found.sound, (found.x * units.columns).leaves[0], jnp.nan)

        return solve


class Step(NamedTuple):
    x: Array
    y: Array


class System(NamedTuple):
    """The KKT matrix `[[H + Σ + δ, Jᵀ], [J, -give]]`. `give` sums the slack and proximal terms."""

    inverse: Callable
    forward: Callable
    backward: Callable
    proximal: Array
    give: Array

    def relaxed(self, dual: Array, primal: Array) -> Step:
        """The step with the proximal term left in."""
        dx = self.inverse(-dual - self.backward(primal / self.give))
        return Step(dx, (self.forward(dx) + primal) / self.give)

    def step(self, dual: Array, primal: Array, rows: Array, enough: Array) -> Step:
        """The step that removes both residuals, the primal one to `enough` when scaled by `rows`.

        The proximal term leaves a primal residual of `proximal * dy`. Conjugate gradients on that
        term's centre remove it, as far as the constraints are independent.
        """
        dot = lambda a, b: (a * self.proximal * b).sum()

        def advance(state: tuple) -> tuple:
            step, r, direction, count = state
            change = self.relaxed(dual * 0, self.proximal * direction)
            image = direction - change.y
            curvature = dot(direction, image)
            sound = curvature > _DEPENDENT * dot(direction, direction)
            length = jnp.where(sound, dot(r, r) / curvature, 0)
            step, left = jax.tree.map(lambda a, b: a + length * b, step, change), r - length * image
            direction = left + direction * (dot(left, left) / nonzero(dot(r, r)))
            return step, left, direction, jnp.where(sound, count + 1, _CORRECTIONS)

        violation = lambda r: jnp.abs(r / rows).sum()
        enough = jnp.maximum(enough, _LEFT * violation(primal * (self.give == self.proximal)))
        going = lambda s: (violation(s[1] * self.proximal) > enough) & (s[3] < _CORRECTIONS)
        first = self.relaxed(dual, primal)
        return iterate(going, advance, (first, first.y, first.y, 0))[0]
