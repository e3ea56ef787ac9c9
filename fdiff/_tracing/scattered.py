"""A direction of no symmetry, for every probe that needs one."""

from typing import Any

import jax.numpy as jnp
import numpy as np

# Up to this many numbers are constants of the program; more would bloat it.
_MOST_CONSTANT = 4096


def scattered(like: Any, seed: Any = 0, first: int = 0) -> Any:
    """Fixed pseudo-random numbers of either sign and of magnitude 1/2 to 1, shaped like `like`.

    Each is the finaliser of MurmurHash3 on its index, counted from `first`. That compiles far
    sooner than `jax.random`.
    """
    size, dtype = jnp.size(like), jnp.result_type(like)
    if jnp.iscomplexobj(like):
        return scattered(like.real, seed, first) + 1j * scattered(like.real, seed, first + size)
    xp: Any = np if isinstance(seed, int) and size <= _MOST_CONSTANT else jnp
    offset = (xp.asarray([seed]).astype(np.uint32) + 1) * np.uint32(0x9E3779B9)
    bits = xp.arange(size, dtype=np.uint32) + (offset + np.uint32(first))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    u = bits.view(np.int32).astype(np.promote_types(dtype, np.float32)) * 2.0**-32
    return xp.where(u < 0, u - 0.5, u + 0.5).astype(dtype).reshape(jnp.shape(like))
