"""Divided differences of a function at sorted points, accurate however close those are.

A quotient loses digits where its points are close, and a Taylor series where they are far apart.
Both come with an estimate of their error, and each entry takes the better.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._taylor import taylor

# Bits of a float -> the terms that a series has beyond the order, and how many more for each order.
# The worst error, where both ways are equally good, then loses a quarter to a third of the digits.
_TERMS = {32: (2, 2), 64: (4, 3)}
# A series that misses another point may only show the function's noise, if the miss is within this
# power of eps of its slope and curvature. Its value does not count: an offset must hide no jump.
_SAME_PIECE = 0.4
# Up to this many roundings, the miss says nothing about noise in the derivatives.
_ROUNDINGS = 16

# Lists, not stacks: XLA then makes one loop over the entries.
Terms = list[Any]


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


def _take(x: Any, places: np.ndarray) -> Array:
    return x.at[..., places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tables(g: Callable, twin: Callable | None, x: Array, order: int) -> Iterator[Array]:
    """For each order from 1 on, the array of `g[x_i, x_j, ...]`. `g` maps arrays elementwise.

    The choice of ways also suits the `twin`: `g` with its differentiated parameters moved a little.
    Where `g` itself is a polynomial, its derivatives in those need not be.
    """
    (least, more), eps = _TERMS[jnp.finfo(x.dtype).bits], jnp.finfo(x.dtype).eps
    degree = order + least + more * order
    series = lambda f, step: taylor(f, degree)(x, step)
    # The longer step keeps small coefficients from underflow, unless large ones overflow.
    long, short = jnp.maximum(abs(x), 1), jnp.where(x == 0, 1, jnp.minimum(abs(x), 1))
    largest = reduce(jnp.add, map(abs, lax.stop_gradient(series(g, long))))
    step = jnp.where(largest < jnp.finfo(x.dtype).max * eps, long, short)
    own = series(g, step)
    fixed: Terms = lax.stop_gradient(own)
    sizes = list(map(abs, fixed))
    if twin:
        sizes = [jnp.fmax(a, abs(b)) for a, b in zip(sizes, series(twin, step))]
    noise, jumps = _misses(fixed, x, step, order)
    values, known, error, torn = own[0], fixed[0], eps * sizes[0], jnp.zeros_like(x)
    # The complete symmetric polynomials of the distances from the first point, in its steps.
    sums: Terms = []
    for k in range(1, order + 1):
        sets = _sets(len(x), k)
        first = lambda terms, s=sets: [_take(c, s.first) for c in terms]
        spread, unit = _take(x, sets.last) - _take(x, sets.first), _take(step, sets.first)
        earlier: Terms = [_take(h, sets.without_last) for h in sums[1:-1]] or [0] * (degree - 1)
        sums = _extended(earlier, spread / unit)
        apart = jnp.where(spread > 0, spread, 1)
        bound = (_take(error, sets.without_first) + _take(error, sets.without_last)) / apart
        tail = _per(_dot(sums[-2:], first(sizes[-2:])), unit, k)
        summed = _per(_dot(first(fixed[k:]), sums), unit, k)
        torn = _take(torn, sets.without_last) / apart
        torn += sum(_per(_take(jumps[m], sets.pair), apart, k - m) for m in range(k))
        doubt = tail + torn + _take(noise[k], sets.pair)
        near = (doubt <= jnp.maximum(bound, eps * abs(summed))) & jnp.isfinite(summed)
        near |= spread == 0
        known = jnp.where(near, summed, _quotient(known, sets, apart))
        if twin:
            summed = _per(_dot(first(own[k:]), [jnp.where(near, h, 0) for h in sums]), unit, k)
        values = jnp.where(near, summed, _quotient(values, sets, apart)) if twin else known
        error = jnp.where(near, doubt, bound) + eps * abs(known)
        yield _take(values, sets.places)


def _quotient(values: Array, sets: _Sets, spread: Array) -> Array:
    rise = _take(values, sets.without_first) - _take(values, sets.without_last)
    return rise / spread.astype(rise.dtype)


def _dot(terms: Terms, weights: Terms) -> Array:
    """A term that is not finite does no harm beside a weight of zero."""
    products = (jnp.where(w == 0, 0, x * w.astype(x.dtype)) for x, w in zip(terms, weights))
    return reduce(lax.add, products)


def _per(value: Array, unit: Array, power: int) -> Array:
    """`value / unit ** power`, where that power alone might overflow."""
    for _ in range(power):
        value /= unit.astype(value.dtype)
    return value


def _extended(sums: Terms, distance: Array) -> Terms:
    """From those of degree 1 and up, all with one more variable."""
    step = lambda lower, own: own + distance * lower
    return list(accumulate(sums, step, initial=jnp.ones_like(distance)))


def _misses(series: Terms, x: Array, step: Array, order: int) -> tuple[Terms, Terms]:
    """For each pair and order, how far the series at the first misses the derivative at the second.

    What is more than rounding shows the noise of `g`, and what is far more a jump between them.
    """
    sets, eps, noise, jumps = _sets(len(x), 1), jnp.finfo(x.dtype).eps, Terms(), Terms()
    here, unit = [_take(c, sets.first) for c in series], _take(step, sets.first)
    distance = (_take(x, sets.last) - _take(x, sets.first)) / unit
    ratio = unit / _take(step, sets.last)
    # Over a whole step a quotient does not magnify noise, so any miss may be taken for a jump.
    excused = jnp.where(distance < 1, eps**_SAME_PIECE, 0)
    for m in range(order + 1):
        terms = [float(math.comb(j, m)) * here[j] for j in reversed(range(m, len(series)))]
        horner = lambda terms: reduce(lambda a, c: c + a * distance.astype(c.dtype), terms)
        there = _take(series[m], sets.last) * (ratio**m).astype(here[0].dtype)
        miss, size = abs(horner(terms) - there), horner(map(abs, terms))
        rounding = _ROUNDINGS * eps * size
        rough = rounding + excused * (abs(here[m + 1]) + abs(here[m + 2]))
        for found, slack in (noise, rounding), (jumps, rough):
            found.append(_per(jnp.where(miss <= slack, 0, miss), unit, m))
    return noise, jumps
