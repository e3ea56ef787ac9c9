"""Lists of real and complex arrays as one real vector."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def pack(leaves: Sequence[Any], dtype: Any) -> Array:
    parts = [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    flat = [jnp.asarray(part, dtype).ravel() for part in parts]
    return jnp.concatenate(flat) if flat else jnp.zeros(0, dtype)


def overlaid(vector: Array, head: Array) -> Array:
    """`vector` with `head` in its first places. A scatter cannot be part of a CPU kernel."""
    return jnp.concatenate([head, vector[len(head) :]])


def unpack(vector: Array, like: Sequence[Any]) -> list[Array]:
    """The inverse of `pack`, along the last axis of `vector`."""
    start = 0

    def take(x: Any) -> Array:
        nonlocal start
        start += (size := math.prod(jnp.shape(x)))
        part = vector[..., start - size : start].reshape(vector.shape[:-1] + jnp.shape(x))
        return part.astype(jnp.finfo(jnp.result_type(x)).dtype)

    return [lax.complex(take(x), take(x)) if jnp.iscomplexobj(x) else take(x) for x in like]
