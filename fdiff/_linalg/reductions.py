"""Reductions in as few kernels as possible, since the kernel count sets the compile time."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# On a CPU, XLA turns the reduction of more elements than this into a tree of kernels.
_SHORT = 32
# Longer sums are left to XLA, whose own way is then the faster and the more accurate.
_LONG = 4096


def _together(combine: Callable, arrays: Sequence[Array]) -> tuple[Array, ...]:
    zeros = [np.zeros((), x.dtype) for x in arrays]
    pairwise = lambda xs, ys: list(map(combine, xs, ys))
    return tuple(lax.reduce(list(arrays), zeros, pairwise, range(arrays[0].ndim)))


def _is_paired(x: Array, most: float = np.inf) -> bool:
    """Whether to reduce two copies of `x`, for which XLA builds no tree.

    That takes one kernel, which includes the arithmetic that leads to `x`, and is several times
    faster. On a mesh it would gather the devices' results.
    """
    return isinstance(x.size, int) and _SHORT < x.size <= most and jax.typeof(x).sharding.mesh.empty


@partial(jax.jit, static_argnums=0)
def _paired(combine: Callable, x: Array) -> Array:
    return combine(*_together(combine, (x, x)))


def rough_sum(x: Array) -> Array:
    """A sum that may accumulate sequentially, and so lose digits. Do not differentiate it."""
    return _paired(lax.add, x) / 2 if _is_paired(x, _LONG) else jnp.sum(x)


def sums(*arrays: Array) -> tuple[Array, ...]:
    """The sum of each array, in one reduction. All must have the same shape."""
    return _together(lax.add, arrays)


def peaks(*arrays: Array) -> tuple[Array, ...]:
    """The `largest` of each array, in one reduction."""
    return _together(lax.max, list(map(_magnitude, arrays)))


def maximum(x: Array) -> Array:
    """The maximum of booleans, or of non-negative numbers."""
    if _is_paired(x):
        return _paired(lax.max, x)
    return jnp.any(x) if x.dtype == bool else jnp.max(x, initial=0)


def greatest(sizes: Array) -> Array:
    """The largest of these absolute values, or NaN if there is one.

    XLA's maximum of floats may skip a NaN, so this compares their bits, which have the same order.
    """

    def by_bits(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(maximum(bits), x.dtype)

    if sizes.dtype != np.float64:
        return by_bits(sizes)
    # A TPU cannot give the bits of a float64.
    plain = partial(jnp.max, initial=0)
    return lax.platform_dependent(lax.stop_gradient(sizes), tpu=plain, default=by_bits)


def largest(x: Array) -> Array:
    """The largest magnitude, or infinity if there is a NaN, which XLA's maximum may skip."""
    return maximum(_magnitude(x))


def _magnitude(x: Array) -> Array:
    return jnp.where(x == x, abs(x), jnp.inf)


def anywhere(*masks: Array) -> tuple[Array, ...]:
    """For each mask, whether any of its elements is true."""
    if not jnp.ndim(masks[0]):
        return masks
    return tuple(jnp.stack(masks).any(tuple(range(1, masks[0].ndim + 1))))
