"""A second pass for derivatives that turn out small.

`atol` is in the units of the state, and a derivative has other units. One that stays far below
`atol` meets the tolerance with no digit right, and may later be multiplied by a large number. Its
size is not known in advance, so it is measured, and the integration repeated to suit it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._errors import Status
from fdiff._linalg.vector import underflow
from fdiff._loop.buffers import repeat
from fdiff._ode.gauge import SHARE
from fdiff._ode.problem import Problem, Report

# One pass measures the sizes. It may be too coarse to get them right, so two more are allowed.
_PASSES = 3
# A step's error may be this many times `rtol` of a derivative's size before a pass is repeated.
_SLACK = 100
# It may never exceed this fraction of that size, or a coarse `rtol` would leave no correct digit.
_WORST_SHARE = 0.01
# Rounding noise never meets a relative tolerance, so a repeat is abandoned after four times the
# previous pass's steps plus this many. The previous result stands: it met the stated tolerance.
_SPARE_STEPS = 4096


class Tally(NamedTuple):
    """For each element, its largest size so far and the largest error that one step gave it."""

    peak: Array
    error: Array

    @classmethod
    def of(cls, z: Array) -> "Tally":
        return cls(jnp.abs(z), jnp.zeros_like(z))

    def after(self, z: Array, error: Array, accepted: Array) -> "Tally":
        new = Tally(jnp.maximum(self.peak, jnp.abs(z)), jnp.maximum(self.error, jnp.abs(error)))
        return choose(accepted, new, self)


def refined(
    integrate: Callable[[Array, Array], tuple[Any, Report, Tally]],
    sizes: Callable[[Array], Array],
    like: tuple[Any, Report],
    rtol: Array,
    atol: Array,
    budget: int,
) -> tuple[Any, Report]:
    """The result and report of `integrate(atol, budget)`, which have the shapes of `like`.

    `sizes(peak)` gives the scale for each element's relative error, or zero to keep its `atol`.
    """

    slack = jnp.clip(_WORST_SHARE / rtol, 1, _SLACK)

    def again(state: tuple, kept: tuple, live: Array) -> tuple[tuple, tuple]:
        count, _, atol, steps = state
        result, report, tally = integrate(atol, jnp.where(live, steps, 0))
        converged = report.status == Status.CONVERGED
        size = sizes(tally.peak)
        tighter = jnp.where(rtol * size > 0, jnp.minimum(atol, rtol * size), atol)
        coarse = (tally.error > slack * rtol * size) & (tighter * slack < atol)
        steps = jnp.minimum(4 * jnp.minimum(report.steps, budget // 4) + _SPARE_STEPS, budget)
        kept = choose(live & (converged | (count == 0)), (result, report), kept)
        return (count + 1, converged & coarse.any(), tighter, steps), kept

    start = jnp.int32(0), jnp.bool(True), atol, jnp.int32(budget)
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    return repeat(lambda state: state[1] & (state[0] < _PASSES), again, start, blank)[1]


def first_atol(problem: Problem) -> Array:
    """The first `atol` of all rows. By default a tangent's is the state's, scaled to its size."""
    if (atol := problem.usual) is None:
        return jnp.tile(problem.atol, problem.rows)
    q = problem.parameters
    for pairs in problem.lifts:
        start = problem.y0[atol.size : 2 * atol.size]
        sizes = [(SHARE * problem.rtol * jnp.abs(start) / atol).max(initial=1)]
        for x, dx in ((jnp.abs(q[i]), jnp.abs(q[k])) for i, k in pairs):
            overlap = (x * dx).sum()
            sizes.append(jnp.where(overlap > 0, (dx * dx).sum() / overlap, 1).astype(atol.dtype))
        atol = jnp.append(atol, within_range(atol * jnp.stack(sizes).max()))
    return atol


def within_range(atol: Array) -> Array:
    limits = jnp.finfo(atol.dtype)
    return jnp.clip(atol, underflow(atol.dtype), limits.max * limits.eps)


def sizes_of(problem: Problem, peak: Array, solution: Array, dual: bool = False) -> Array:
    """The scale for the relative error of each element of a derivative: its row's `peak`.

    By default, rows are measured in the units of the state, or if `dual` in their inverses. An
    element that stays zero in the `solution` has no known unit, and uses its own peak.
    """
    if problem.usual is None:
        return row_peaks(peak, problem.rows)
    units = jnp.tile(problem.usual / problem.usual.max(initial=0), problem.rows) ** (1 - 2 * dual)
    rests = jnp.tile(solution[: problem.atol.size] == 0, problem.rows)
    return jnp.where(
        rests, peak, units * row_peaks(jnp.where(rests, 0, peak / units), problem.rows)
    )


def row_peaks(peak: Array, rows: int) -> Array:
    """For each element, the largest peak in its row."""
    blocks = peak.reshape(rows, peak.size // rows)
    return jnp.broadcast_to(blocks.max(1, keepdims=True, initial=0), blocks.shape).ravel()


def unit(largest: Array, atol: Array) -> Array:
    """What to divide a tangent or cotangent by, given its largest element, before integrating it.

    A small one is raised to size 1, so that it is not lost under `atol`. A large one is lowered
    only as far as keeps `atol` above its rounding error.
    """
    room = jnp.maximum(1, atol / (10 * jnp.finfo(largest.dtype).eps))
    divisor = jnp.maximum(jnp.minimum(largest, 1), largest / room)
    return jax.lax.stop_gradient(jnp.where(divisor > 0, divisor, 1))
