"""Keeping XLA from copying a long expression into the kernel of every value that uses it."""

import jax.numpy as jnp
from jax import Array, lax


def once(x: Array, count: Array) -> Array:
    """`x`, divided by a one that XLA cannot see through, made from a `count` of at least -1.

    XLA copies cheap arithmetic, but never a division. A verdict that chooses among a hundred
    arrays would be compiled a hundred times.
    """
    if x.dtype == bool:
        return once(x.astype(jnp.int32), count) > 0
    return lax.div(x, (count > -2).astype(x.dtype))
