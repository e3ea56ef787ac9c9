"""The step of an explicit Runge-Kutta method, from its tableau."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Polynomial

from fdiff._device.lanes import read
from fdiff._ode.steps import Equation, Method, Step, combined
from fdiff._ode.tableaux import Tableau
from fdiff._tracing.packing import overlaid

# Hairer's weight for DOP853's low-order error estimate, which extrapolates the high-order one.
_ROUGH_SHARE = 0.1


class _Weights(NamedTuple):
    """A tableau as arrays. The first `estimated` stages give the result and its `errors`."""

    last: int
    estimated: int
    nodes: np.ndarray
    stages: np.ndarray
    errors: np.ndarray
    bend: np.ndarray


def explicit(tableau: Tableau) -> Method:
    count, last = len(tableau.nodes), tableau.last
    table = lambda rows: np.array([np.pad(row, (0, count - len(row))) for row in rows], float)
    stages, unit = table(tableau.stages), np.eye(count)
    errors = table([tableau.error, *([tableau.rough] if tableau.rough else [])])
    # The terms of the dense output beyond its chord, and the powers of θ that multiply each.
    terms = [unit[0] - stages[last], 2 * stages[last] - unit[0] - unit[last], *table(tableau.dense)]
    factor, bend = Polynomial([1]), np.zeros((len(terms), count))
    for i, term in enumerate(terms):
        bend[: i + 1] += np.outer(factor.coef.astype(float), term)
        factor *= Polynomial([1, -1] if i % 2 else [0, 1])
    estimated = max(len(tableau.error), last)
    weights = _Weights(last, estimated, np.array(tableau.nodes), stages, errors, bend)
    return Method(partial(_step, weights), tableau.order, tableau.stability)


def _step(w: _Weights, equation: Equation, z: Array, h: Array, slope: Array | None) -> Step:
    size, count = equation.size, len(w.nodes) if equation.interpolated else w.estimated
    table = jnp.asarray(w.stages[:count, : count - 1], z.dtype), jnp.asarray(w.nodes, z.dtype)

    # A loop over the stages, so that the user's function is compiled once.
    def stage(i: Array, slopes: Array) -> Array:
        weights, node = read(table, i)
        rate = equation.rate(z[:size] + h * combined(weights, slopes[:-1, :size]), node * h)
        return lax.dynamic_update_index_in_dim(slopes, rate, i, 0, allow_negative_indices=False)

    slopes = jnp.zeros((count, z.size), z.dtype)
    if slope is not None:
        slopes = overlaid(slopes, slope[None])
    slopes = lax.fori_loop(jnp.int32(slope is not None), jnp.int32(count), stage, slopes)
    end = z + h * combined(w.stages[w.last, : w.last], slopes[: w.last])
    # These weights add up to zero, and differences keep their rounding error small.
    changes = slopes[1:] - slopes[0][None]
    error, *rough = (h * combined(row[1:count], changes) for row in w.errors)
    if rough:
        fine, coarse = (equation.excess(x, z, end) for x in (error, rough[0]))
        error *= jnp.where(fine == 0, 0, fine / jnp.hypot(fine, _ROUGH_SHARE * coarse))
    if not equation.interpolated:
        return Step(end, None, error, None)
    return Step(end, slopes[w.last], error, h * combined(w.bend[:, 1:], changes))
