"""Sparse matrices that are banded after reordering, factored on the device in linear time.

Cut into blocks as wide as the band, such a matrix is block tridiagonal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._linalg.blocks import chain_solver, part_length
from fdiff._linalg.factors import cholesky, divided, lu
from fdiff._linalg.host import band_of
from fdiff._linalg.operator import Inverse, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.sparse import Sparse
from fdiff._linalg.vector import Vector
from fdiff._sparse.plan import Plan

# The minimum block width. Below it, the loop's overhead costs more than its arithmetic.
_NARROWEST = 16

_times = partial(jnp.dot, precision=lax.Precision.HIGHEST)


class _Layout(NamedTuple):
    """Index tables: `place` and its inverse `order`, and the `sources` of each block row's entries.

    An index one past the last unknown is padding, and the two indices past the last entry stand for
    zero and one. `length` is the number of blocks in each partition.
    """

    place: np.ndarray
    order: np.ndarray
    sources: np.ndarray
    length: int


@lru_cache(maxsize=8)
def _layout(plan: Plan, flipped: bool, in_parts: bool) -> _Layout:
    place, width = band_of(plan.pattern)
    width, count = max(width, 1 if in_parts else _NARROWEST), len(plan.indices)
    length = part_length(-(-len(place) // width)) if in_parts else 1
    rows, columns = place[plan.indices.T[:: -1 if flipped else 1]]
    size = -(-len(place) // (width * length)) * width * length
    sources = np.full((size, 3 * width), count, np.int32)
    sources[rows, columns - (rows // width - 1) * width] = np.arange(count)
    padding = np.arange(len(place), size)
    sources[padding, width + padding % width] = count + 1
    order = np.append(np.argsort(place), np.full(len(padding), len(place))).astype(np.int32)
    blocks = order.reshape(-1, width), sources.reshape(-1, width, 3 * width)
    return _Layout(place.astype(np.int32), *blocks, length)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Banded(Sparse):
    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        place, order, sources, _ = _layout(self.plans[0], self.flipped, False)
        entries = jnp.append(self.scaled(scaling, shift), np.array([0, 1], shift.dtype))
        solve = (_by_cholesky if definite else _by_lu)(entries[sources])
        found = lambda b: solve(jnp.pad(b.ravel(), (0, 1))[order]).ravel()[place]
        return lambda b, goal: Solved.directly(b.unravel(found(b)))

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        """The shift makes pivoting within blocks safe, so partitions are factored in parallel."""
        place, order, sources, length = _layout(self.plans[0], self.flipped, True)
        constants = np.tile(np.array([0, 1], shifts.dtype), (len(shifts.values), 1))
        entries = jnp.concatenate([self.shifted_entries(shifts), constants], 1)
        blocks = jnp.moveaxis(entries[:, np.moveaxis(sources, 0, 2)], 0, 2)
        lower, diagonal, upper = jnp.split(blocks, 3, 1)
        solve = chain_solver(lower, diagonal, upper, length)

        def inverse(b: Array) -> tuple[Array, None]:
            padded = jnp.pad(b, ((0, 0), (0, 0), (0, 1)))
            x = solve(padded[..., order.T].transpose(2, 1, 0, 3))
            return x.transpose(2, 1, 3, 0).reshape(*b.shape[:2], -1)[..., place], None

        return inverse


def _by_cholesky(rows: Array) -> Callable[[Array], Array]:
    _, diagonal, above = jnp.split(rows, 3, axis=2)

    def eliminate(beside: Array, blocks: tuple) -> tuple:
        lower = cholesky(blocks[0] - _times(beside.T, beside))
        beside = divided(lower, blocks[1], lower=True)
        return beside, (lower, beside)

    factors: tuple = lax.scan(eliminate, diagonal[0] * 0, (diagonal, above))[1]

    def down(carried: Array, row: tuple) -> tuple:
        (lower, beside), b = row
        y = divided(lower, b - carried, lower=True)
        return _times(y, beside), y

    def up(x: Array, row: tuple) -> tuple:
        (lower, beside), y = row
        return (divided(lower.T, y - _times(beside, x)),) * 2

    def solve(b: Array) -> Array:
        y: Array = lax.scan(down, b[0] * 0 + factors[0][0, 0] * 0, (factors, b))[1]
        return lax.scan(up, y[0] * 0, (factors, y), reverse=True)[1]

    return solve


def _by_lu(rows: Array) -> Callable[[Array], Array]:
    """Block LU with partial pivoting, which searches the next block row and fills in one block."""
    width = rows.shape[1]
    shifted = lambda block: jnp.pad(block, ((0, 0), (0, width)))
    following = lambda blocks: jnp.concatenate([blocks[1:], blocks[:1] * 0])

    def eliminate(top: Array, bottom: Array) -> tuple:
        both = jnp.concatenate([top, bottom])
        panel, order = lu(both[:, :width])
        rest = both[order, width:]
        beside = divided(panel[:width], rest[:width], lower=True, unit=True)
        return shifted(rest[width:] - _times(panel[width:], beside)), (panel, order, beside)

    factors: tuple = lax.scan(eliminate, shifted(rows[0, :, width:]), following(rows))[1]

    def down(top: Array, row: tuple) -> tuple:
        (panel, order, _), bottom = row
        both = jnp.concatenate([top, bottom])[order]
        y = divided(panel[:width], both[:width], lower=True, unit=True)
        return both[width:] - _times(panel[width:], y), y

    def up(later: Array, row: tuple) -> tuple:
        (panel, _, beside), y = row
        x = divided(panel[:width], y - _times(beside, later))
        return jnp.concatenate([x, later[:width]]), x

    def solve(b: Array) -> Array:
        y: Array = lax.scan(down, b[0] + rows[0, 0, :width] * 0, (factors, following(b)))[1]
        return lax.scan(up, jnp.tile(y[0] * 0, 2), (factors, y), reverse=True)[1]

    return solve
