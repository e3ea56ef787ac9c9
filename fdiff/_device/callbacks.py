"""Calls to the host that keep double precision under `with jax.enable_x64()`.

A callback's thread does not see that setting, so wide numbers travel as pairs of 32-bit words.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.mesh import vary, varying


def _is_wide(x: Any) -> bool:
    return x.dtype in (np.float64, np.complex128, np.int64, np.uint64)


def _to_words(x: Array) -> Array:
    parts = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x[..., None]
    return lax.bitcast_convert_type(parts, np.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: Array, dtype: Any) -> Array:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.bitcast_convert_type(words, dtype)
    return lax.complex(*(_from_words(half, np.float64) for half in jnp.split(words, 2, -1)))


def callback(f: Callable, results: Sequence[Any], *arrays: Any) -> list[Array]:
    """`f(*arrays)`, a list like `results`. Under `vmap`, arrays gain leading axes, maybe of 1."""
    arrays, x64 = tuple(map(jnp.asarray, arrays)), jax.enable_x64.value
    wide = [x.dtype if _is_wide(x) else None for x in arrays]

    def host(*given: Any) -> list[np.ndarray]:
        read = lambda x, dtype: x if dtype is None else np.ascontiguousarray(x).view(dtype)[..., 0]
        with jax.enable_x64(x64):
            outs = zip(f(*map(read, given, wide)), results)
        words = lambda x, dtype: np.array(x, dtype, order="C")[..., None].view(np.uint32)
        return [words(x, like.dtype) if _is_wide(like) else x for x, like in outs]

    as_words = lambda x: jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize // 4), np.uint32)
    shapes = [as_words(x) if _is_wide(x) else x for x in results]
    sent = [_to_words(x) if _is_wide(x) else x for x in arrays]
    outs = vary(jax.pure_callback(host, shapes, *sent, vmap_method="expand_dims"), varying(arrays))
    return [_from_words(x, like.dtype) if _is_wide(like) else x for x, like in zip(outs, results)]
