"""The interface of a stepping method, its dense output, and the step-size controller."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._linalg.vector import underflow
from fdiff._ode.pencil import Pencil

# A step is *brief* if it is at most this many times the `shortest`: the time barely resolves it.
_BRIEF = 100


class Equation(NamedTuple):
    """`charge(z') = rate(z, u)`, where `u` is the time since the start of the step, at `t`.

    The first `size` elements of `z` form `rows` blocks, which share the mass and Jacobian in
    `pencil()`. Any further elements are quadratures, which `rate` need not be given. `roundoff` is
    the epsilon of any rounding inside `rate` that is coarser than `z`. An optional third argument
    of `rate`, shaped like `z`, is a relative perturbation of any other state that it reads.

    `algebraic` marks the constraints, and `ignored` the elements left out of the error norm. Dense
    output is needed only if the step is `interpolated`. If it is `gauged`, `atol` may lie below the
    rounding error. If the first block is nonlinear, `own(y, u)` is its rate.
    """

    rate: Callable[..., Array]
    charge: Callable[[Array], Array]
    pencil: Callable[[], Pencil]
    t: Array
    size: int
    rows: int
    rtol: Array
    atol: Array
    roundoff: float
    algebraic: Array | None = None
    ignored: Array | None = None
    interpolated: bool = True
    gauged: bool = False
    own: Callable[[Array, Array], Array] | None = None

    def tolerance(self, start: Array, end: Array) -> Array:
        return self.atol + self.rtol * jnp.maximum(abs(start), abs(end))

    def excess(self, error: Array, start: Array, end: Array) -> Array:
        """The error norm: the largest ratio of error to tolerance, or inf if any is not finite."""
        ratios = jnp.abs(error) / self.tolerance(start, end)
        return jnp.where(jnp.isfinite(ratios + end), ratios, jnp.inf).max(initial=0)


class Step(NamedTuple):
    """`slope` is the rate at `end`, if the method has it for free. `Arc` explains `bend`.

    Only the stiff method gives `spread`, the defect that errors within the tolerance can cause over
    the step, and `noise`, an estimate of the rounding error in `end`.
    """

    end: Array
    slope: Array | None
    error: Array
    bend: Any
    spread: Array | None = None
    noise: Array | None = None


class Method(NamedTuple):
    """`step(equation, z, h, slope)` takes one step; `slope` is the rate at `z`, or `None`.

    The error estimate shrinks as `h ** order`. `stability` is the length of the stability interval
    on the negative real axis, which is finite for an explicit method.
    """

    step: Callable[[Equation, Array, Array, Array | None], Step]
    order: int
    stability: float

    def growth(self, excess: Array) -> Array:
        """The step-size controller: the factor on `h` after a step with this error norm."""
        factor = 0.9 * excess ** (-1 / self.order)
        return jnp.clip(factor, 0.2, jnp.where(excess <= 1, 10, 0.8).astype(factor.dtype))


class Arc(NamedTuple):
    """A step's dense output: its chord, plus `θ(1 - θ)` times the polynomial `bend` in `θ`."""

    t0: Array
    t1: Array
    y0: Array
    y1: Array
    bend: Array

    def at(self, t: Array) -> Array:
        return self.part_way(jnp.where(t > self.t0, (t - self.t0) / (self.t1 - self.t0), 0))

    def head(self, size: int) -> "Arc":
        """The dense output of the first `size` elements."""
        return self._replace(y0=self.y0[:size], y1=self.y1[:size], bend=self.bend[:, :size])

    def slopes(self) -> tuple[Array, Array]:
        """The derivatives with respect to `θ` at the two ends."""
        chord = self.y1 - self.y0
        return chord + self.bend[0], chord - self.bend.sum(0)

    def time(self, theta: Array) -> Array:
        return jnp.where(theta < 1, self.t0 + theta * (self.t1 - self.t0), self.t1)

    def part_way(self, theta: Array) -> Array:
        curve = self.bend[-1]
        for j in reversed(range(len(self.bend) - 1)):
            curve = self.bend[j] + theta * curve
        # Measured from the nearer end, so that both ends are met exactly.
        chord = self.y1 - self.y0
        line = jnp.where(theta < 0.5, self.y0 + theta * chord, self.y1 - (1 - theta) * chord)
        return line + theta * (1 - theta) * curve


def combined(weights: Any, rows: Array) -> Array:
    """`weights @ rows` for a handful of rows, at full precision on every device.

    It is written out: under `vmap`, XLA takes five times as long over a sum along a short axis.
    """
    weights = jnp.asarray(weights, rows.dtype)
    shape = *weights.shape[:-1], rows.shape[1]
    over = lambda x, axes: lax.broadcast_in_dim(x, shape, axes)
    pairs = zip(jnp.unstack(weights, axis=-1), jnp.unstack(rows))
    terms = (over(w, range(w.ndim)) * over(row, [w.ndim]) for w, row in pairs)
    return reduce(lax.add, terms)


def shortest(t: Array) -> Array:
    """The smallest step from `t` that is not lost to rounding."""
    return lax.max(2 * jnp.finfo(t.dtype).eps * jnp.abs(t), t.dtype.type(underflow(t.dtype)))


def is_brief(t: Array, h: Array) -> Array:
    return h <= _BRIEF * shortest(t)


def stopped(excess: Array, stuck: Array, spent: Array) -> list[tuple[Array, Status]]:
    """The failures when a step is `stuck` at the minimum size, or the step budget is `spent`."""
    return [
        (stuck & jnp.isinf(excess), Status.NON_FINITE),
        (stuck, Status.STALLED),
        (spent, Status.MAX_STEPS),
    ]
