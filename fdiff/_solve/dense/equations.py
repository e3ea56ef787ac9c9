"""The three kinds of dense problem on one flat array, each with its linear model at a point."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._linalg.direct import LU, Augmented, Cholesky, Factors, Outer, Pivoted
from fdiff._linalg.factors import cholesky, divided, times, triangle
from fdiff._linalg.vector import Vector, positive
from fdiff._solve.certificate import REACH
from fdiff._solve.job import Job
from fdiff._solve.problem import Problem
from fdiff._solve.tolerance import NEGLIGIBLE, ZERO
from fdiff._tracing.closures import Closure, stage

# Rounding in the data and the factors raises a zero singular value by less than this many eps.
NULL = 32
# An identity matrix up to this size is a constant, which saves kernels.
_CONSTANT = 32


class Model(NamedTuple):
    x: Array
    # The residual or the gradient, which is to vanish. It is 0 where a bound holds an unknown.
    r: Array
    value: Array
    # The Jacobian of `r`. For least squares (a *fit*), the `R` of the residuals' Jacobian `QR`.
    matrix: Array
    # The factors of `matrix`. For a fit, the residuals `s`, `Qᵀs`, and their Jacobian.
    factors: Any
    # The Newton or Gauss-Newton step. It is not finite if there is none, or if it leads uphill.
    step: Array
    # -1 or 1 where a lower or upper bound holds an unknown; `None` if none can.
    side: Array | None
    # The second-order term of a fit's Hessian, beyond `JᵀJ`. It is set only at a search's end.
    bend: Any = None

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.r).all() & jnp.isfinite(self.value)


def blank(x: Array, like: Any) -> Array:
    """A placeholder like `like` to start a loop with. Reusing `x`, if it fits, saves a kernel."""
    same = (x.shape, x.dtype) == (like.shape, like.dtype)
    return x if same else jnp.zeros_like(x, like.dtype, like.shape)


def _identity(x: Array) -> Array:
    return (np if len(x) <= _CONSTANT else jnp).eye(len(x), dtype=x.dtype)


def _diagonal(matrix: Array) -> Array:
    return jnp.where(_identity(matrix) > 0, matrix, 0).sum(1)


class Equations:
    """`origin` is where the user started, and `like` gives the leaves of what is solved for."""

    minimises = False
    hidden: Any = 0

    def __init__(self, job: Job) -> None:
        problem, origin = job.problem, job.origin
        self.problem, self.tolerance, self.isolated = problem, job.tolerance, job.isolated
        extra = problem.multipliers.map(lambda c: jnp.zeros_like(origin.leaves[0], shape=c.shape))
        self.like = origin.join(extra)
        self.origin = self.like.ravel()
        sides = zip(problem.box.closed(origin), (-jnp.inf, jnp.inf))
        self.box = None if problem.box.absent else [s.join(extra.full(e)).ravel() for s, e in sides]

    def knowing(self, hidden: Array) -> "Equations":
        """A copy that uses the scales which a certificate inferred from rounding noise. Without
        them, a step in such an unknown would never look small."""
        known = copy(self)
        known.linearize, known.hidden = self.linearize, hidden
        return known

    @property
    def least(self) -> Array:
        """The size below which each unknown counts as zero."""
        return NEGLIGIBLE * positive(abs(self.origin)) + ZERO * self.hidden

    def clip(self, x: Array) -> Array:
        return x if self.box is None else jnp.clip(x, *self.box)

    def admissible(self, x: Array) -> Array:
        """`x` clipped to the bounds, with the multipliers of `eq` at zero, as an answer needs."""
        is_unknown = jnp.arange(len(x)) < self.problem.unknowns(self.like).size
        return jnp.where(is_unknown, self.clip(x), 0)

    def flat(self, x: Vector) -> Array:
        return x.join(self.like.split(len(x.leaves))[1]).ravel()

    @cached_property
    def linearize(self) -> Closure:
        """`(x, size) -> Model`, traced once for all the loops. The unknowns' sizes guide pivots."""
        return stage(self._linearize, self.origin, self.origin)

    def blank(self, x: Array) -> Model:
        """A model for a loop to begin with."""
        return jax.tree.map(partial(blank, x), self.linearize.result)

    def condition(self, z: Array) -> Array:
        return self.problem.condition(self.like.unravel(z), None).ravel()

    def _linearize(self, x: Array, size: Array) -> Model:
        raise NotImplementedError

    def bent(self, at: Model) -> Model:
        """The model with all second derivatives."""
        return at

    def influence(self, at: Model) -> Array:
        """The square root of the objective's curvature in each unknown."""
        raise NotImplementedError

    def slack(self, at: Model, change: Array) -> Array:
        """A first-order bound on the change in `r` if each unknown moves by up to `change`."""
        return times(abs(at.matrix), change)

    def exact(self, at: Model, unit: Array, definite: bool = True) -> tuple[Array, Factors]:
        """The argument of `condition`, and the factors of its Jacobian."""
        raise NotImplementedError

    def terms(self, at: Model, unit: Array) -> Array:
        """The size of the terms in each row of `condition`."""
        return (abs(at.matrix) * unit).max(1)

    def unit(self, at: Model) -> Array:
        """Each unknown's scale: the size at which it would matter in some equation, or its own."""
        terms = (abs(at.matrix) * abs(at.x)).max(1) + abs(at.r)
        shares = abs(at.matrix) / positive(terms, jnp.inf)[:, None]
        return positive(1 / shares.max(0), abs(at.x)) + self.least / ZERO

    def _jacobian(self, f: Callable, x: Array) -> tuple[Any, Any]:
        """`f(x)`, and its derivatives in each unknown along a leading axis."""
        return self.problem.along(f, (x,), (_identity(x),))

    def _pressed(self, x: Array, gradient: Array) -> Array | None:
        side = self.problem.box.pressed(self.like.unravel(x), self.like.unravel(gradient))
        return None if side is None else side.ravel()


class Roots(Equations):
    """Also fixed points and stationary points. `eq` adds a multiplier for each of its equations."""

    def _linearize(self, x: Array, size: Array) -> Model:
        r, columns = self._jacobian(self.condition, x)
        factors, solved = Pivoted.solving(columns.T, r, size)
        return Model(x, r, jnp.zeros_like(x[0]), columns.T, factors, -solved, None)

    def exact(self, at: Model, unit: Array, definite: bool = True) -> tuple[Array, Factors]:
        return at.x, at.factors.ordered(unit)


class Minimum(Equations):
    minimises = True

    def _linearize(self, x: Array, size: Array) -> Model:
        def slope(x: Array) -> tuple[Array, Array]:
            gradient, value = self.problem.evaluate(self.like.unravel(x))
            return gradient.ravel(), value

        (r, value), (hessian, _) = self._jacobian(slope, x)
        if (side := self._pressed(x, r)) is not None:
            r, free = jnp.where(side == 0, r, 0), (side == 0) & (side == 0)[:, None]
            hessian = jnp.where(free, hessian, jnp.diag(positive(_diagonal(hessian))))
        factors = Cholesky.of(hessian.T)
        step = -factors.solve(r[None])[0]
        return Model(x, r, value, hessian, factors, step, side)

    def influence(self, at: Model) -> Array:
        """Where the diagonal vanishes, the curvature is taken from the rest of the row."""
        diagonal = jnp.sqrt(abs(_diagonal(at.matrix)))
        return jnp.maximum(diagonal, (abs(at.matrix) / positive(diagonal, jnp.inf)).max(1))

    def exact(self, at: Model, unit: Array, definite: bool = True) -> tuple[Array, Factors]:
        return at.x, at.factors if definite else LU.of(at.matrix, unit)


class Fit(Equations):
    """Least squares, with the residuals as multipliers so that solves avoid squaring `J`."""

    minimises = True

    def residuals(self, x: Array) -> Array:
        return self.problem.f(self.like.unravel(x)).ravel()

    def condition(self, z: Array) -> Array:
        x, s = jnp.split(z, [len(self.origin)])
        whole = self.like.unravel(x).join(self.problem.f.result.unravel(s))
        return self.problem.condition(whole, None).ravel()

    def _linearize(self, x: Array, size: Array) -> Model:
        s, columns = self._jacobian(self.residuals, x)
        r, below = times(columns, s), jnp.zeros_like(x, shape=(max(x.size - s.size, 0), x.size))
        if (side := self._pressed(x, r)) is not None:
            r, columns = jnp.where(side == 0, r, 0), jnp.where(side[:, None] == 0, columns, 0)
            below = jnp.diag(side != 0).astype(x.dtype)
        upper, along = triangle(jnp.concatenate([columns.T, below]), jnp.pad(s, (0, len(below))))
        # A linearly dependent column would give a huge step that only fits its rounding error.
        repeats = abs(_diagonal(upper)) <= NULL * jnp.finfo(x.dtype).eps * abs(upper).max(0)
        step = jnp.where(repeats, jnp.nan, -divided(upper, along[:, None])[:, 0])
        return Model(x, r, (s * s).sum() / 2, upper, (s, along, columns.T), step, side)

    def unit(self, at: Model) -> Array:
        """As in the base class, but averaged over the residuals that each unknown affects."""
        s, _, jacobian = at.factors
        terms, sizes = (abs(jacobian) * abs(at.x)).max(1) + abs(s), self.sizes(at)
        unit = times(abs(jacobian.T) / sizes[:, None], terms) / sizes
        return jnp.maximum(positive(unit, 0), abs(at.x)) + self.least / ZERO

    def influence(self, at: Model) -> Array:
        return jnp.sqrt((at.matrix**2).sum(0))

    def sizes(self, at: Model) -> Array:
        """`influence`, including the second-order term once that is known. Always positive."""
        bend = 0 if at.bend is None else abs(_diagonal(at.bend))
        return positive(jnp.sqrt((at.matrix**2).sum(0) + bend))

    def bent(self, at: Model) -> Model:
        """Add the residuals' second derivatives, weighted by the residuals left after a short step.
        The part that the step removes would swamp the curvature in a nearly singular direction."""
        s, along, jacobian = at.factors
        short = (abs(at.step) <= self.tolerance.near * self.unit(at)).all()
        s = jnp.where(short, s + times(jacobian, at.step), s)
        if not self.isolated:  # A singular fit has no such step, so drop residuals that are noise.
            s *= (abs(s) > NULL * self.tolerance.eps * times(abs(jacobian), abs(at.x))).any()
        weighted = lambda x: (self.problem.f(x).ravel() * s).sum()
        pulled = lambda x: self.problem.with_gradient(weighted, self.like.unravel(x))[0].ravel()
        bend = self._jacobian(pulled, at.x)[1]
        # Use Gauss-Newton where they do not exist, as when an integration grazes a kink.
        free = True if at.side is None else (at.side == 0) & (at.side == 0)[:, None]
        bend = jnp.where(free & (bend == bend), bend, 0)
        return at._replace(factors=(s, along, jacobian), bend=bend)

    def slack(self, at: Model, change: Array) -> Array:
        moved = times(abs(at.matrix), change)
        return (abs(at.matrix.T) * moved + abs(at.bend) * change).sum(1)

    def whitened(self, at: Model, ridge: float) -> tuple[Array, Array]:
        """`B` and `BᵀHB` for the Hessian `H`, where `B` is about the inverse of the factor `R`.

        If `R` is singular, the second-order term may still make this a minimum. So a diagonal of
        that term's size, plus a relative `ridge`, is moved from it into `R`.
        """
        sizes, one = self.sizes(at), _identity(at.x)
        moved = ((abs(at.bend) / sizes).max(1) + ridge * sizes) * sizes
        upper, _ = triangle(jnp.concatenate([at.matrix, one * jnp.sqrt(moved)]), jnp.tile(at.x, 2))
        basis = divided(upper, one)
        return basis, one + times(basis.T, times(at.bend - one * moved, basis))

    def exact(self, at: Model, unit: Array, definite: bool = True) -> tuple[Array, Factors]:
        basis, middle = self.whitened(at, 0.0)
        if definite:
            left = right = divided(cholesky(middle), basis.T, lower=True).T
        else:
            left, right = LU.of(middle, jnp.ones_like(at.x)).solve(basis), basis
        (s, _, jacobian), sizes = at.factors, self.sizes(at)
        return jnp.concatenate([at.x, s]), Augmented(jacobian, Outer(left, right, sizes, 1 / sizes))

    def terms(self, at: Model, unit: Array) -> Array:
        """Separate rows for the residuals and the gradient, or the first would swamp the second."""
        s, _, jacobian = at.factors
        rows = (abs(jacobian) * unit).max(1)
        pulls = times(abs(jacobian.T), abs(s) + REACH * self.tolerance.eps * rows)
        return jnp.stack([jnp.pad(rows, (len(unit), 0)), jnp.pad(pulls, (0, len(rows)))])


def equations_of(job: Job) -> Equations:
    kind = {"minimum": Minimum, "squares": Fit}.get(job.problem.kind, Roots)
    return kind(job)


def factors_like(problem: Problem, z: Vector, check: bool, isolated: bool) -> Factors:
    """The shapes of the factors that a solve of these unknowns ends with."""
    like: Any = lambda *shape, dtype=z.dtype: jax.ShapeDtypeStruct(shape, dtype)
    square, vector = like(z.size, z.size), like(z.size)
    if problem.kind == "squares":
        return Augmented(like(problem.f.result.size, z.size), Outer(square, square, vector, vector))
    if not isolated:
        return Outer(square, square, vector, vector)
    if problem.kind == "minimum" and check:
        return Cholesky(square)
    return LU(square, like(z.size, dtype=jnp.int32), vector, vector)
