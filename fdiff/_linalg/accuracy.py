"""How far a direct solve can be trusted. The same code runs in NumPy on the host and in JAX.

Factors have the interface of those in `direct.py`. Right-hand sides and solutions are rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fdiff._device.lanes import when
from fdiff._device.mesh import iterate, vary, varying
from fdiff._linalg.vector import underflow

# A matrix is numerically singular if a change in each entry's last digit moves a solution by the
# first fraction with random signs, or by the second with worst-case signs. The worst case is
# realistic where one finite element's matrix was rounded and then used throughout a mesh.
_BY_CHANCE, _AT_WORST = 0.2, 3
# A float32 number whose mantissa is a multiple of this is assumed not to have been rounded.
_SHORT = 2**8
# Equal mantissas are grouped by hashing, into a bucket for each entry but at least this many.
_KINDS = 509
# For this many rounds, each residual must be small beside its own equation's terms. That never
# holds if they should all vanish, so later an equation with a zero right-hand side gets a margin.
_STRICT = 4
# It gets none if its terms come mostly from unknowns above eps to this power of the largest.
_SURE = 0.25


def doubt(left: Any, right: Any, values: Any, places: Any) -> Any:
    """The relative error that rounding leaves in a solution along the `weakest` direction.

    Unlike a condition number it is invariant to scaling. It is infinite if `values`, the entries at
    `places`, are less precise than the factors and singular to within their own rounding.
    """
    xp, terms = values.__array_namespace__(), left[places[0]] * values * right[places[1]]
    error = xp.sqrt((abs(terms) ** 2).sum()) * float(np.finfo(terms.dtype).eps)
    if values.dtype == terms.dtype:
        return error
    # Equal mantissas share one rounding error, so a multiple of an exact matrix stays nonsingular.
    mantissas = abs(values).ravel().view(np.int32) % 2**23
    terms = xp.where(mantissas % _SHORT == 0, 0, terms.real.ravel())
    kinds = mantissas % (count := max(values.size | 1, _KINDS))
    sums: Any = np.bincount(kinds, terms) if xp is np else jax.ops.segment_sum(terms, kinds, count)
    moves = abs(sums) * float(np.finfo(values.dtype).eps)
    return xp.where(((moves**2).sum() < _BY_CHANCE**2) & (moves.sum() < _AT_WORST), error, np.inf)


def weakest(factors: Any, probe: Any) -> tuple[Any, Any]:
    """Vectors such that `left @ dA @ right` is the relative change that a perturbation `dA` causes
    in the solution for the random right-hand side `probe`."""
    right = factors.solve(probe[None] * factors.rows)
    balanced = right / factors.columns
    weights = balanced.conj() / (abs(balanced) ** 2).sum() / factors.columns
    return factors.solve(weights, True)[0], right[0]


def refined(
    factors: Any, times: Callable, entries: Any, b: Any, transposed: bool, enough: float | None
) -> tuple:
    """The solutions by iterative refinement, and a column of their relative errors.

    `times(entries, x, transposed)` multiplies by the matrix. The error is the larger of the last
    correction and the componentwise backward error: factors that have lost an equation give no
    correction for it, and only its residual shows that. Refinement continues while the error is
    above `enough` and keeps halving. If `enough` is `None`, there is one round.
    """
    xp, unit = b.__array_namespace__(), 1 / factors.rows if transposed else factors.columns
    info, sizes = np.finfo(b.dtype), abs(entries)
    largest, least = lambda x: x.max(1, keepdims=True), underflow(b.dtype)
    unloaded = abs(b) <= info.eps * largest(abs(b))

    def corrected(state: tuple) -> tuple:
        x, error, _, count = state
        step = factors.solve(residual := b - times(entries, x, transposed), transposed)
        # A component is negligible only if it is so both before and after equilibration.
        scale = xp.minimum(largest(size := abs(x)), largest(size / unit) * unit) + info.tiny
        terms = times(sizes, size + least, transposed) + abs(b) + least

        def excused() -> Any:
            sure = times(sizes, size * (size > scale * info.eps**_SURE), transposed)
            return terms + (unloaded & (sure < terms / 2)) * info.eps * times(
                sizes, scale, transposed
            )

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
