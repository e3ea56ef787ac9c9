"""Several reductions as one kernel, since kernels decide the time to compile."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _together(combine: Callable, arrays: Sequence[Array]) -> tuple[Array, ...]:
    zeros = [np.zeros((), x.dtype) for x in arrays]
    pairwise = lambda xs, ys: list(map(combine, xs, ys))
    return tuple(lax.reduce(list(arrays), zeros, pairwise, range(arrays[0].ndim)))


def sums(*arrays: Array) -> tuple[Array, ...]:
    """Of each of some arrays of one shape."""
    return _together(lax.add, arrays)


def peaks(*arrays: Array) -> tuple[Array, ...]:
    """The `largest` of each."""
    return _together(lax.max, list(map(_magnitude, arrays)))


def largest(x: Array) -> Array:
    """The largest magnitude, or infinity if there is a NaN, which XLA's maximum may skip."""
    return _magnitude(x).max()


def _magnitude(x: Array) -> Array:
    return jnp.where(x == x, abs(x), jnp.inf)


def anywhere(*masks: Array) -> tuple[Array, ...]:
    """Whether each holds in any element."""
    if not jnp.ndim(masks[0]):
        return masks
    return tuple(jnp.stack(masks).any(tuple(range(1, masks[0].ndim + 1))))
