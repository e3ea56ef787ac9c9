"""Divided differences of a function at sorted points, accurate however close those are.

A quotient loses digits where its points are close, and a Taylor series where they are far apart.
Both come with an estimate of their error, and each entry takes the better.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._taylor import taylor

# A series has this many terms beyond the order, and this many more for each order. The worst
# error, where both ways are equally good, is then about eps ** (3/4).
_TERMS, _TERMS_PER_ORDER = 4, 3
# Two points are on one piece if a series leads from one to the other to this power of eps.
_SAME_PIECE = 0.4


class _Sets(NamedTuple):
    """The sorted tuples of indices of one length: their ends, and their places without each end.

    `places` has the place of each tuple in any order, and `pair` that of its ends.
    """

    first: np.ndarray
    last: np.ndarray
    without_first: np.ndarray
    without_last: np.ndarray
    pair: np.ndarray
    places: np.ndarray


@lru_cache(16)
def _sets(n: int, order: int) -> _Sets:
    index = np.arange(n, dtype=np.int32)
    if not order:
        return _Sets(*[index] * 6)
    shorter = _sets(n, order - 1)
    grid = np.sort(np.indices((n,) * (order + 1), np.int16).reshape(order + 1, -1), 0)
    flat = np.ravel_multi_index(tuple(grid), (n,) * (order + 1))
    is_sorted = flat == np.arange(flat.size)
    places = (np.cumsum(is_sorted, dtype=np.int32) - 1)[flat].reshape((n,) * (order + 1))
    rows = grid[:, is_sorted].astype(np.int32)
    pair = (places if order == 1 else _sets(n, 1).places)[rows[0], rows[-1]]
    ends = shorter.places[tuple(rows[1:])], shorter.places[tuple(rows[:-1])]
    return _Sets(rows[0], rows[-1], *ends, pair, places)


def _take(x: Array, places: np.ndarray) -> Array:
    return x.at[..., places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tables(g: Callable, twin: Callable | None, x: Array, order: int) -> Iterator[Array]:
    """For each order from 1 on, the array of `g[x_i, x_j, ...]`. `g` maps arrays elementwise.

    The choice of ways also suits the `twin`: `g` with its differentiated parameters moved a little.
    Where `g` itself is a polynomial, its derivatives in those need not be.
    """
    degree, eps = order + _TERMS + _TERMS_PER_ORDER * order, jnp.finfo(x.dtype).eps
    series = lambda f, step: jnp.stack(taylor(f, degree)(x, step))
    # The longer step keeps small coefficients from underflow, unless large ones overflow.
    long, short = jnp.maximum(abs(x), 1), jnp.where(x == 0, 1, jnp.minimum(abs(x), 1))
    fits = (abs(lax.stop_gradient(series(g, long))) < jnp.finfo(x.dtype).max * eps).all(0)
    step = jnp.where(fits, long, short)
    own = series(g, step)
    both = lax.stop_gradient(jnp.stack([own, series(twin, step)]) if twin else own[None])
    worst = lambda a: jnp.fmax(a[0], a[-1])
    same = _same_piece(both[0], x, step, order)
    values, fixed = own[0], both[0, 0]
    error, smooth = eps * worst(abs(both[:, 0])), jnp.ones(len(x), bool)
    # The complete symmetric polynomials of the distances from the first point, in its steps.
    sums = jnp.broadcast_to(jnp.eye(degree + 1, 1, dtype=x.dtype), own.shape)
    for k in range(1, order + 1):
        sets = _sets(len(x), k)
        spread, unit = _take(x, sets.last) - _take(x, sets.first), _take(step, sets.first)
        sums = _extended(_take(sums[:-1], sets.without_last), spread / unit)
        apart = jnp.where(spread > 0, spread, 1)
        quotient = lambda v, s=sets, d=apart: _difference(v, s) / d.astype(v.dtype)
        bound = (_take(error, sets.without_first) + _take(error, sets.without_last)) / apart
        last = _take(worst(abs(both[:, -2:])), sets.first)
        tail = _per(jnp.where(last == 0, 0, last * sums[-2:]).sum(0), unit, k)
        by_series = lambda c, h, s=sets, u=unit, k=k: _per(_dot(_take(c[k:], s.first), h), u, k)
        summed = by_series(both[0], sums)
        smooth = _take(smooth, sets.without_last) & _take(same, sets.pair)
        near = smooth & (tail <= jnp.maximum(bound, eps * abs(summed))) & jnp.isfinite(summed)
        near |= spread == 0
        values = jnp.where(near, by_series(own, jnp.where(near[None], sums, 0)), quotient(values))
        fixed = jnp.where(near, summed, quotient(fixed))
        error = jnp.where(near, tail, bound) + eps * abs(fixed)
        yield _take(values, sets.places)


def _difference(values: Array, sets: _Sets) -> Array:
    return _take(values, sets.without_first) - _take(values, sets.without_last)


def _dot(coefficients: Array, powers: Array) -> Array:
    """A coefficient that is not finite does no harm beside a power of zero."""
    return jnp.where(powers == 0, 0, coefficients * powers.astype(coefficients.dtype)).sum(0)


def _per(value: Array, unit: Array, power: int) -> Array:
    """`value / unit ** power`, where that power alone might overflow."""
    for _ in range(power):
        value /= unit.astype(value.dtype)
    return value


def _extended(sums: Array, distance: Array) -> Array:
    """With one more variable."""
    step: Any = lambda lower, own: (own + distance * lower,) * 2
    return jnp.concatenate([sums[:1], lax.scan(step, sums[0], sums[1:], unroll=8)[1]])


def _same_piece(series: Array, x: Array, step: Array, order: int) -> Array:
    """For each pair, whether the series at the first gives the derivatives at the second."""
    sets, degree = _sets(len(x), 1), len(series) - 1
    here, there = _take(series, sets.first), _take(series, sets.last)
    unit = _take(step, sets.first)
    distance, ratio = (
        (_take(x, sets.last) - _take(x, sets.first)) / unit,
        unit / _take(step, sets.last),
    )
    powers = _extended(
        jnp.broadcast_to(jnp.eye(degree + 1, 1, dtype=x.dtype), here.shape), distance
    )
    same = jnp.ones(distance.shape, bool)
    for m in range(order + 1):
        counts = np.array([[math.comb(j, m)] for j in range(m, degree + 1)], x.dtype)
        weights = counts * powers[: degree + 1 - m]
        miss = _dot(here[m:], weights) - there[m] * (ratio**m).astype(series.dtype)
        size = _dot(abs(here[m:]), weights) + abs(here[m + 1])
        same &= abs(miss) <= jnp.finfo(x.dtype).eps ** _SAME_PIECE * size
    return same
