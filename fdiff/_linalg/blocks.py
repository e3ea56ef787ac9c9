"""Batches of small matrices, in elementwise arithmetic. The two matrix axes come first."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import read

# A block tridiagonal system of up to this many blocks is eliminated sequentially.
_SHORT = 24
# A longer one is partitioned, into parts of this multiple of the square root of its length. It is
# below one because a step along the parts does more work than a step along the separators.
_PART_SHARE = 0.5


def _size(x: Array) -> Array:
    return jnp.abs(x.real) + jnp.abs(x.imag) if jnp.iscomplexobj(x) else jnp.abs(x)


def inverted(matrices: Array) -> Array:
    """The inverses, by Gauss-Jordan with scaled partial pivoting. Not finite if singular."""
    n = len(matrices)
    index = lambda axis: lax.broadcasted_iota(jnp.int32, matrices.shape, axis)
    rows, identity = index(0)[:, :1], (index(0) == index(1)).astype(matrices.dtype)

    def eliminate(k: Array, both: Array) -> Array:
        column = lax.dynamic_index_in_dim(both, k, 1, allow_negative_indices=False)
        sizes = jnp.where(rows >= k, _size(column), -1)
        chosen = rows == jnp.where(sizes == sizes.max(0), rows, n).min(0)
        pivot = jnp.where(chosen, both, 0).sum(0)
        pivot *= 1 / read(pivot, k)[None]
        column = jnp.where(chosen, read(column, k)[None], column)
        rest = jnp.where(chosen, read(both, k)[None], both) - column * pivot[None]
        return jnp.where(rows == k, pivot[None], rest)

    scale = (1 / _size(matrices).max(1, keepdims=True)).astype(matrices.dtype)
    both = jnp.concatenate([matrices, identity], 1) * scale
    return lax.fori_loop(jnp.int32(0), jnp.int32(n), eliminate, both)[:, n:]


def times(a: Array, b: Array) -> Array:
    """The products of matrices."""
    return reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(len(b))))


def part_length(blocks: int) -> int:
    """The number of blocks in each part. The caller pads the total to a multiple of it."""
    return 1 if blocks <= _SHORT else max(round(_PART_SHARE * blocks**0.5), 2)


def chain_solver(lower: Array, diagonal: Array, upper: Array, length: int) -> Callable:
    """A solver for block tridiagonal systems, whose blocks lie along the last axis.

    The system is cut into parts of `length` blocks, and the last block of each is a separator. All
    parts are eliminated in parallel, and then the separators, so the number of sequential steps is
    about the square root of the number of blocks. Pivots are sought within a block only.
    """
    if length == 1:
        solve = _by_elimination(*(jnp.moveaxis(x, -1, 0) for x in (lower, diagonal, upper)))
        return lambda b: jnp.moveaxis(solve(jnp.moveaxis(b, -1, 0)), 0, -1)
    parts = lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], -1, length), -1, 0)
    lower, diagonal, upper = map(parts, (lower, diagonal, upper))
    inside = _by_elimination(lower[:-1], diagonal[:-1], upper[:-1])
    at = lambda block, i: jnp.pad(block[None], [(i, length - 2 - i)] + [(0, 0)] * block.ndim)
    # The spikes: each part's response to the separators before and after it.
    ends = jnp.concatenate([at(lower[0], 0), at(upper[-2], length - 2)], 2)
    before, after = jnp.split(inside(ends), 2, 2)
    to_next = lambda x: times(upper[-1], _moved(x[0], -1))
    own = diagonal[-1] - times(lower[-1], after[-1]) - to_next(before)
    separators = chain_solver(-times(lower[-1], before[-1]), own, -to_next(after), 1)
    along = lambda spikes, x: jnp.moveaxis(times(jnp.moveaxis(spikes, 0, 2), x[:, :, None]), 2, 0)

    def solve_parts(b: Array) -> Array:
        alone = inside((b := parts(b))[:-1])
        x = separators(b[-1] - times(lower[-1], alone[-1]) - to_next(alone))
        rest = alone - along(before, _moved(x, 1)) - along(after, x)
        return jnp.moveaxis(jnp.concatenate([rest, x[None]]), 0, -1).reshape(*x.shape[:-1], -1)

    return solve_parts


def _moved(x: Array, by: int) -> Array:
    """`x` shifted by `by` places along the last axis, and filled with zeros."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


def _by_elimination(lower: Array, diagonal: Array, upper: Array) -> Callable[[Array], Array]:
    """Thomas's algorithm, for blocks along the first axis."""

    def eliminate(beside: Array, row: tuple) -> tuple:
        inverse = inverted(row[1] - times(row[0], beside))
        beside = times(inverse, row[2])
        return beside, (inverse, beside)

    factors: tuple = lax.scan(eliminate, diagonal[0] * 0, (lower, diagonal, upper))[1]
    inverses, besides = factors

    def solve(b: Array) -> Array:
        down = lambda y, row: (times(row[0], row[2] - times(row[1], y)),) * 2
        up = lambda x, row: (row[1] - times(row[0], x),) * 2
        y = lax.scan(down, jnp.zeros_like(b[0]), (inverses, lower, b))[1]
        return lax.scan(up, jnp.zeros_like(b[0]), (besides, y), reverse=True)[1]

    return solve
