"""A user's mass matrix, checked and normalised: rows of unit size, and algebraic rows of zeros."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._jaxpr.rounding import structural_zero
from fdiff._linalg.vector import nonzero
from fdiff._ode.layout import Layout
from fdiff._tracing.packing import pack, unpack
from fdiff._tracing.trees import is_array, is_concrete

# Linearly dependent rows are looked for only up to this many states, as that takes cubic time.
ELIMINATED = 500
# An entry is zero if it is within this many roundings of the terms that made it.
_ROUNDINGS = 16

_times = partial(jnp.dot, precision=lax.Precision.HIGHEST)


class Mass(NamedTuple):
    """`mixed` combines the equations so that their mass is `charge`, and `unmixed` undoes that.

    `algebraic` marks the rows that are then zero, and is `None` if there are known to be none.
    """

    charge: Callable[[Array], Array]
    mixed: Callable[[Array], Array]
    unmixed: Callable[[Array], Array]
    algebraic: Array | None


def mass_of(who: str, mass: Any, layout: Layout, dtype: Any) -> Mass:
    # A concrete mass stays concrete under `jit`, so that its zeros count in the sparsity pattern.
    with jax.core.eval_context() if is_concrete(mass) else nullcontext():
        found = _checked(who, mass, layout, dtype)
        assert found.algebraic is not None
        regular = is_concrete(found.algebraic) and not np.any(found.algebraic)
    return found._replace(algebraic=None) if regular else found


def _checked(who: str, mass: Any, layout: Layout, dtype: Any) -> Mass:
    like, count = layout.leaves, sum(x.size for x in layout.leaves)
    if hasattr(mass, "todense") and not is_array(mass):
        if mass.shape == (count, count) and not any(map(jnp.iscomplexobj, like)):
            return _sparse(mass, dtype)
        mass = np.asarray(mass.todense()) if is_concrete(mass) else mass.todense()
    try:
        each = (
            [mass] * len(like) if is_array(mass) and not jnp.ndim(mass) else layout.frame.pick(mass)
        )
        parts = [jnp.broadcast_to(jnp.asarray(m), x.shape) for m, x in zip(each, like)]
    except (TypeError, ValueError):
        parts = [_array(who, mass, count)]
    if any(map(jnp.iscomplexobj, parts)) and not all(map(jnp.iscomplexobj, like)):
        raise TypeError(f"{who}: mass is complex, so every leaf of y0 must be complex too")
    flat = lambda leaves: jnp.concatenate([jnp.ravel(x) for x in leaves])
    cuts = np.cumsum([x.size for x in like[:-1]], dtype=int)

    def packed(vector: Array) -> Array:
        leaves = zip(jnp.split(vector, cuts), like)
        return pack([v + 0j if jnp.iscomplexobj(x) else v.real for v, x in leaves], dtype)

    if (entries := flat(parts)).size == count:
        sizes = jnp.abs(lax.stop_gradient(entries))
        both = packed(sizes * (1 + 1j)) if any(map(jnp.iscomplexobj, like)) else packed(sizes)
        return _by_rows(lambda y: packed(entries * flat(unpack(y, like))), both)
    if not any(map(jnp.iscomplexobj, like)):
        return _matrix(parts[0].astype(dtype))
    product = lambda y: packed(_times(parts[0], flat(unpack(y, like))))
    return _matrix(jax.jacfwd(product)(packed(jnp.zeros(count, dtype))))


def _array(who: str, mass: Any, count: int) -> Array:
    numbers = all(map(is_array, jax.tree.leaves(mass))) and not isinstance(mass, dict)
    shape = jnp.asarray(mass).shape if numbers else None
    if shape not in ((count,), (count, count)):
        found = f"of shape {shape}" if shape else mass
        raise TypeError(
            f"{who}: mass must be a pytree like y0, for a diagonal, or a matrix of shape "
            f"{(count, count)} over the ravelled state, not {found}"
        )
    return jnp.asarray(mass)


def _by_rows(product: Callable[[Array], Array], sizes: Array) -> Mass:
    unit = nonzero(sizes)
    return Mass(lambda y: product(y) / unit, lambda f: f / unit, lambda f: f * unit, sizes == 0)


def _sparse(mass: Any, dtype: Any) -> Mass:
    """The `Mass` for a BCOO, or for one of SciPy's sparse matrices."""
    if hasattr(mass, "tocoo"):
        entries, (rows, columns) = mass.tocoo().data, mass.tocoo().coords
    else:
        places = np.asarray(mass.indices) if is_concrete(mass.indices) else mass.indices
        entries, (rows, columns) = mass.data, places.T
    entries, n = jnp.asarray(entries, dtype), mass.shape[0]
    if n <= ELIMINATED:
        return _matrix(jnp.zeros((n, n), dtype).at[rows, columns].add(entries))
    sizes = jax.ops.segment_sum(jnp.abs(lax.stop_gradient(entries)), rows, n)
    return _by_rows(lambda y: jax.ops.segment_sum(entries * y[columns], rows, n), sizes)


def _matrix(matrix: Array) -> Mass:
    n = len(matrix)
    unit = nonzero(sizes := jnp.abs(lax.stop_gradient(matrix)).max(1))
    if n > ELIMINATED:
        return _by_rows(_product(matrix), sizes)
    scaled = matrix / unit[:, None]
    dependent, pivots = _dependent_rows(lax.stop_gradient(scaled))
    if is_concrete(dependent) and not (dependent & (sizes > 0)).any():
        return _by_rows(_product(matrix), sizes)
    # Unit rows for the columns without a pivot complete the others to a basis.
    ranks = lambda flags: jnp.where(flags, jnp.cumsum(flags), -1)
    spare = (ranks(dependent)[:, None] == ranks(~pivots)[None]).astype(matrix.dtype)
    rows = dependent[:, None]
    shares = jnp.linalg.solve(jnp.where(rows, spare, scaled).T, scaled.T).T
    shares = jnp.where(rows & ~dependent[None], shares, 0)
    left = scaled - _times(shares, scaled)
    # The algebraic rows are zero in value, but keep any tangent that would raise the rank.
    charge = _product(jnp.where(rows, structural_zero(left), scaled))
    mix = _product(shares)
    mixed = lambda f: f / unit - mix(f / unit)
    return Mass(charge, mixed, lambda f: (f + mix(f)) * unit, dependent)


def _product(matrix: Array) -> Callable[[Array], Array]:
    """`matrix @ y` as a sum that fits in a CPU kernel; over the nonzeros, if known and sparse."""
    if is_concrete(matrix) and len(matrix) > 32 and 4 * np.count_nonzero(matrix) < matrix.size:
        rows, columns = (i.astype(np.int32) for i in np.nonzero(matrix))
        entries = np.asarray(matrix)[rows, columns]
        return lambda y: jax.ops.segment_sum(entries * y[columns], rows, len(matrix))
    return lambda y: (matrix * y[None]).sum(1)


@jax.jit
def _dependent_rows(matrix: Array) -> tuple[Array, Array]:
    """Masks of the rows that depend linearly on earlier ones, and of the pivot columns."""
    index, noise = jnp.arange(len(matrix)), _ROUNDINGS * jnp.finfo(matrix.dtype).eps

    def eliminate(state: tuple, i: Array) -> tuple[tuple, Array]:
        rest, terms, pivots = state
        row = jnp.where(~pivots & (jnp.abs(rest[i]) > noise * terms[i]), rest[i], 0)
        column, dependent = jnp.abs(row).argmax(), ~row.any()
        shares = jnp.where((index > i) & ~dependent, rest[:, column] / row[column], 0)
        terms += jnp.outer(jnp.abs(shares), jnp.abs(row))
        pivots |= (index == column) & ~dependent
        return (rest - jnp.outer(shares, row), terms, pivots), dependent

    (_, _, pivots), dependent = lax.scan(eliminate, (matrix, jnp.abs(matrix), index < 0), index)
    return dependent, pivots
