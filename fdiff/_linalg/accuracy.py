"""How far a direct solve can be trusted. The same code runs in NumPy on the host and in JAX.

Factors have the interface of those in `direct.py`. Right-hand sides and solutions are rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fdiff._device.lanes import when
from fdiff._device.mesh import iterate, vary, varying

# A matrix is singular to within its rounding if changing each entry's last digit moves a solution
# by the first share with random signs, or by the second with the worst signs. The worst signs are
# realistic where one element's matrix was rounded and then used throughout a mesh.
_BY_CHANCE, _AT_WORST = 0.2, 3
# A float32 number whose mantissa is a multiple of this is assumed not to have been rounded.
_SHORT = 2**8
# Equal mantissas are grouped by hashing, into a bucket for each entry but at least this many.
_KINDS = 509
# For this many rounds, each equation must hold to within its own terms. One whose terms should all
# be zero never does, so after that an equation with no right-hand side is excused some rounding.
_STRICT = 4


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


def refined(
    factors: Any, times: Callable, entries: Any, b: Any, transposed: bool, enough: float | None
) -> tuple:
    """The solutions by iterative refinement, and a column of their relative errors.

    `times(entries, x, transposed)` is the matrix's product. The error is the larger of the last
    correction and the backward error, which is the residual as a share of each equation's terms.
    Factors that have lost an equation give no correction for it, and only its residual shows that.
    Rounds go on while the error is above `enough` and halves. With `None` there is one round.
    """
    xp, unit = b.__array_namespace__(), 1 / factors.rows if transposed else factors.columns
    info, sizes = np.finfo(b.dtype), abs(entries)
    largest, least = lambda x: x.max(1, keepdims=True), info.tiny / info.eps
    unloaded = abs(b) <= info.eps * largest(abs(b))

    def corrected(state: tuple) -> tuple:
        x, error, _, count = state
        step = factors.solve(residual := b - times(entries, x, transposed), transposed)
        # A component is negligible only if it is so in both the user's units and the balanced ones.
        scale = xp.minimum(largest(size := abs(x)), largest(size / unit) * unit) + info.tiny
        terms = times(sizes, size + least, transposed) + abs(b) + least
        excused = lambda: terms + unloaded * info.eps * times(sizes, scale, transposed)
        branch: Any = when if isinstance(count, jax.Array) else lambda c, f, no: f() if c else no
        backward = abs(residual) / branch(count >= _STRICT, excused, terms)
        return x + step, largest(xp.maximum(abs(step) / scale, backward)), error, count + 1

    going = lambda s: ((s[1] > enough) & ((s[1] < s[2] / 2) | (s[3] <= _STRICT))).any()
    endless = xp.full((len(b), 1), np.inf, info.dtype)
    state = factors.solve(b, transposed), endless, endless, np.int32(0)
    if enough is None:
        return corrected(state)[:2]
    if xp is not np:
        return iterate(going, corrected, vary(state, varying((factors, b))))[:2]
    while going(state):
        state = corrected(state)
    return state[:2]
