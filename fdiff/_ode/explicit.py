"""Tsitouras's Runge-Kutta pair of orders 5 and 4, with its interpolant of order 4."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._ode.packing import overlaid
from fdiff._ode.steps import Equation, Method, Step, combined
from fdiff._tracing.lanes import read

# fmt: off
_NODES = np.array([0, 0.161, 0.327, 0.9, 0.9800255409045097, 1, 1])
_STAGES = np.array([np.pad(row, (0, 6 - len(row))) for row in (
    [0.0],
    [0.161],
    [-0.008480655492356989, 0.335480655492357],
    [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
    [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
    [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
     -0.028269050394068383],
    [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
     2.324710524099774],
)])
_ERROR = np.array([
    -0.001780011052225777, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
    0.5823571654525552, -0.45808210592918697, 1 / 66,
])
_QUARTIC = np.array([
    -1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
    -34.87065786149661, 2.5,
])
# fmt: on

# The interpolant is Hermite's cubic plus θ²(1 - θ)² times the quartic combination.
_FIRST, _LAST, _CHORD = np.eye(7)[0], np.eye(7)[6], np.append(_STAGES[6], 0)
_BEND = np.array([_FIRST - _CHORD, 2 * _CHORD - _FIRST - _LAST + _QUARTIC, -_QUARTIC])


def _step(equation: Equation, z: Array, h: Array, slope: Array | None) -> Step:
    size = equation.size

    # A loop over the stages, so that the user's function is compiled once.
    def stage(i: Array, slopes: Array) -> Array:
        weights, node = read((jnp.asarray(_STAGES, z.dtype), jnp.asarray(_NODES, z.dtype)), i)
        rate = equation.rate(z[:size] + h * combined(weights, slopes[:6, :size]), node * h)
        return lax.dynamic_update_index_in_dim(slopes, rate, i, 0, allow_negative_indices=False)

    slopes = jnp.zeros((7, z.size), z.dtype)
    if slope is not None:
        slopes = overlaid(slopes, slope[None])
    slopes = lax.fori_loop(int(slope is not None), 7, stage, slopes)
    # These weights add up to zero, and differences keep their rounding error small.
    changes = slopes[1:] - slopes[0]
    error, bend = h * combined(_ERROR[1:], changes), h * combined(_BEND[:, 1:], changes)
    return Step(z + h * combined(_STAGES[6], slopes[:6]), slopes[6], error, bend)


EXPLICIT = Method(_step, order=5, terms=3, reuses_slope=True)
