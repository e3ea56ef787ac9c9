"""How far a direct solve can be trusted, by NumPy on the host and by JAX on a device alike.

Factors have the interface of those in `direct.py`. Right-hand sides and solutions are rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fdiff._device.mesh import iterate, vary, varying

# Entries are singular to within their own rounding if a unit in the last place of each moves a
# solution by the first share with random signs, or by the second with the worst. The worst are near
# the truth where an element's matrix was rounded once and then used throughout a mesh.
_BY_CHANCE, _AT_WORST = 0.2, 3
# A float32 number is taken for exact if its mantissa is a multiple of this.
_SHORT = 2**8
# Mantissas are told apart by their remainders after division by their number, or at least this.
_KINDS = 509


def doubt(left: Any, right: Any, values: Any, places: Any) -> Any:
    """The relative error that rounding leaves in a solution along the `weakest` direction.

    Unlike a condition number it does not depend on the units. It is infinite if `values`, the
    entries at these `places`, are less precise than the factors and their rounding decides.
    """
    xp, terms = values.__array_namespace__(), left[places[0]] * values * right[places[1]]
    error = xp.sqrt((abs(terms) ** 2).sum()) * float(np.finfo(terms.dtype).eps)
    if values.dtype == terms.dtype:
        return error
    # Equal mantissas were rounded alike, so any multiple of an exact matrix stays regular.
    mantissas = abs(values).ravel().view(np.int32) % 2**23
    terms = xp.where(mantissas % _SHORT == 0, 0, terms.real.ravel())
    kinds = mantissas % (count := max(values.size | 1, _KINDS))
    sums: Any = np.bincount(kinds, terms) if xp is np else jax.ops.segment_sum(terms, kinds, count)
    moves = abs(sums) * float(np.finfo(values.dtype).eps)
    return xp.where(((moves**2).sum() < _BY_CHANCE**2) & (moves.sum() < _AT_WORST), error, np.inf)


def weakest(factors: Any, probe: Any) -> tuple[Any, Any]:
    """A change `dA` moves the solution for a random `probe` by the share `left @ dA @ right`."""
    right = factors.solve(probe[None] * factors.rows)
    balanced = right / factors.columns
    weights = balanced.conj() / (abs(balanced) ** 2).sum() / factors.columns
    return factors.solve(weights, True)[0], right[0]


def refined(factors: Any, product: Callable, b: Any, transposed: bool, enough: float) -> tuple:
    """The solutions, and a column of their last relative corrections.

    Corrections go on for as long as they halve, until they are small `enough`, both in the
    balanced units and in the user's.
    """
    xp, unit = b.__array_namespace__(), 1 / factors.rows if transposed else factors.columns
    length, tiny = lambda x: abs(x).max(1, keepdims=True), np.finfo(b.dtype).tiny

    def corrected(state: tuple) -> tuple:
        x, change, _ = state
        step = factors.solve(b - product(x), transposed)
        shares = (length(step / u) / (length((x + step) / u) + tiny) for u in (unit, 1))
        return x + step, xp.maximum(*shares), change

    going = lambda state: ((state[1] > enough) & (state[1] < state[2] / 2)).any()
    # The first step is the whole solution, a relative change of one.
    start = xp.full_like(b[:, :1].real, 4)
    state = xp.zeros_like(b), start, start * 4
    if xp is not np:
        return iterate(going, corrected, vary(state, varying(factors)))[:2]
    while going(state):
        state = corrected(state)
    return state[:2]
