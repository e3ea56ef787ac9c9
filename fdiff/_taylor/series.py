"""Truncated power series in one real variable `t`, and their arithmetic.

A value is a `Series`, or a plain array if it does not move with `t`. A *stack* is an array of the
coefficients of `t**0` to `t**order`, along its last axis so that stacks broadcast as their values
do. Coefficient `k` of a result never reads a higher one, which may be infinite.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Value = Any

# A tail of up to this many coefficients is a tuple, on which recurrences are written out. That runs
# many times faster than loops over a stack, but the code grows with the square of the order.
WRITTEN_OUT = 12
# Up to this order a product of stacks fuses into one kernel; beyond it, it is a loop.
_UNROLLED_ORDER = 24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Series:
    """`head + tail[0] t + tail[1] t**2 + ...`; the head is the program's own value.

    A long tail is one array, with the coefficients along its last axis. A polynomial's tail may be
    shorter than the order, which spares the work on its zeros.
    """

    head: Any
    tail: Any


def moves(x: Value) -> bool:
    return isinstance(x, Series)


def head(x: Value) -> Any:
    return x.head if moves(x) else x


def degree(x: Value) -> int:
    if not moves(x):
        return 0
    return len(x.tail) if type(x.tail) is tuple else x.tail.shape[-1]


def terms(x: Value) -> list[Any]:
    """The coefficients as a list."""
    if not moves(x):
        return [x]
    return [x.head, *(x.tail if type(x.tail) is tuple else jnp.unstack(x.tail, axis=-1))]


def series(y: Any, tail: list[Any] | Array) -> Value:
    """From a tail in either form, whose coefficients may yet need the type of `y`."""
    if not (length := len(tail) if isinstance(tail, list) else tail.shape[-1]):
        return y
    shape, dtype = jnp.shape(y), jnp.result_type(y)
    if length > WRITTEN_OUT:
        long = jnp.stack(tail, -1) if isinstance(tail, list) else tail
        return Series(y, jnp.broadcast_to(long.astype(dtype), (*shape, length)))
    short = tail if isinstance(tail, list) else jnp.unstack(tail, axis=-1)
    return Series(y, tuple(jnp.broadcast_to(jnp.asarray(term, dtype), shape) for term in short))


def as_series(x: Value, order: int) -> Value:
    """With a tail of this length."""
    if degree(x) == order:
        return x
    if order > WRITTEN_OUT:
        return Series(head(x), _long_tail(x, order))
    return series(head(x), terms(x)[1:] + [jnp.zeros_like(head(x))] * (order - degree(x)))


def stored(x: Series) -> Series:
    """`x`, whose coefficients XLA computes once, and does not fuse into each of their uses."""
    return replace(x, tail=jax.tree.map(lax.optimization_barrier, x.tail))


def _long_tail(x: Value, order: int) -> Array:
    if not moves(x):
        return jnp.zeros_like(x, shape=(*jnp.shape(x), order))
    tail = jnp.stack(x.tail, -1) if type(x.tail) is tuple else x.tail
    return tail if degree(x) == order else shifted(tail, 0, order - degree(x))


def stack(x: Value, order: int) -> Array:
    tail = _long_tail(x, order)
    return jnp.concatenate([jnp.asarray(head(x), tail.dtype)[..., None], tail], axis=-1)


def unstack(x: Array | list[Any]) -> Value:
    return series(x[0], x[1:]) if isinstance(x, list) else series(x[..., 0], x[..., 1:])


def powers(x: Array) -> Array:
    """The power of `t` for each entry of a stack."""
    return jnp.arange(x.shape[-1], dtype=jnp.int32)


def truncated(x: Value) -> Value:
    """`x` to one order less."""
    return series(head(x), x.tail[..., :-1] if degree(x) > WRITTEN_OUT else terms(x)[1:-1])


def differentiated(x: Series) -> Value:
    """`dx/dt`, which is known to one order less."""
    if degree(x) > WRITTEN_OUT:
        return unstack(x.tail * (powers(x.tail) + 1).astype(x.tail.dtype))
    return series(x.tail[0], [k * term for k, term in enumerate(x.tail[1:], 2)])


def integrated(rate: Value, order: int) -> Any:
    """The tail of a series of this order, from its derivative."""
    if order <= WRITTEN_OUT:
        return tuple(jnp.divide(term, k) for k, term in enumerate(terms(rate), 1))
    rates = stack(rate, order - 1)
    return rates / (powers(rates) + 1).astype(rates.dtype)


def coefficient(x: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(x, k, -1, keepdims=False, allow_negative_indices=False)


def with_coefficient(x: Array, k: Array, value: Array) -> Array:
    return jnp.where(powers(x) == k, value[..., None].astype(x.dtype), x)


def paired(a: Array, b: Array, k: Array) -> tuple[Array, Array]:
    """Stacks that hold `a[j]` and `b[k - j]` for `j <= k`, and zeros after that."""
    size = b.shape[-1]
    mirrored = jnp.concatenate([b[..., ::-1], jnp.zeros_like(b)], axis=-1)
    window = lax.dynamic_slice_in_dim(
        mirrored, size - 1 - k, size, b.ndim - 1, allow_negative_indices=False
    )
    return jnp.where(powers(a) <= k, a, 0), window


def convolved(a: Array, b: Array, k: Array) -> Array:
    """Coefficient `k` of the product of two stacks."""
    return jnp.multiply(*paired(a, b, k)).sum(-1)


@jax.jit
def product(a: Array, b: Array) -> Array:
    size = a.shape[-1]
    if size - 1 > _UNROLLED_ORDER:
        return jnp.moveaxis(lax.map(lambda k: convolved(a, b, k), powers(a)), 0, -1)
    part = lambda x, start, stop: lax.slice_in_dim(x, start, stop, axis=-1)
    rows = (shifted(part(a, j, j + 1) * part(b, 0, size - j), j, 0) for j in range(size))
    return reduce(lax.add, rows)


def shifted(x: Array, before: int, after: int) -> Array:
    """`x` with zeros around its last axis. A negative count drops entries."""
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(before, after, 0)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def recurrence(step: Callable, heads: Sequence[Any], order: int) -> list[Array]:
    """Stacks built from their heads upwards: `step(stacks, k)` returns coefficient `k` of each.

    It sees the coefficients below `k`, and zeros from there on. Being one loop, the program's size
    does not depend on the order.
    """

    def extend(stacks: list[Array], k: Array) -> tuple[list[Array], None]:
        return [with_coefficient(x, k, new) for x, new in zip(stacks, step(stacks, k))], None

    start = [stack(x, order) for x in heads]
    return lax.scan(extend, start, jnp.arange(1, order + 1, dtype=jnp.int32))[0]


def fed_back(y0: Array, weight: Array, kernel: Array, emit: Callable, given: Array) -> Array:
    """The stack of a recurrence that is linear in the earlier coefficients.

    Each coefficient has a weight, that of `y0` given, with which `kernel` is added to the sums for
    the next ones. `emit(its sum, its entry of given)` returns a coefficient and its weight. With no
    reduction in the loop, it is several times faster than `recurrence`.
    """

    def step(sums: Array, term: Array) -> tuple[Array, Array]:
        y, weight = emit(sums[..., 0], term)
        return shifted(sums, -1, 1) + weight[..., None] * kernel, y

    # Two steps a turn spare the copy that a shift in place would need.
    _, tail = lax.scan(step, weight[..., None] * kernel, jnp.moveaxis(given, -1, 0), unroll=2)
    return jnp.concatenate([y0[..., None], jnp.moveaxis(tail, 0, -1)], axis=-1)


@jax.jit
def quotient(y0: Array, a: Array, b: Array) -> Array:
    """The stack of `y = a / b`, from `b y = a`. That of `b` may be shorter."""
    emit = lambda total, term: ((total + term) / b[..., 0],) * 2
    return fed_back(y0, y0, -b[..., 1:], emit, a[..., 1:])
