"""Calls to the host that keep double precision under `with jax.enable_x64()`.

A callback's thread does not see that setting, so wide numbers travel as pairs of 32-bit words:
their bits, or on a device that cannot give those, a float32 and what is left over.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.mesh import vary, varying

# The platform whose float64 is a sum of two float32, and has no bits of its own.
SUMMING = "tpu"


def _is_wide(x: Any) -> bool:
    return x.dtype in (np.float64, np.complex128, np.int64, np.uint64)


def _by_platform(summed: Callable, bits: Callable, x: Any) -> Array:
    return lax.platform_dependent(x, default=bits, **{SUMMING: summed})


def _split(x: Any, xp: Any) -> Any:
    high = x.astype(np.float32)
    low = (x - xp.where(xp.isfinite(high), high, 0)).astype(np.float32)
    return xp.stack([high, xp.where(xp.isfinite(high), low, 0)], -1).view(np.uint32)


def _joined(words: Any) -> Any:
    return words.view(np.float32).astype(np.float64).sum(-1)


def _to_words(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.concatenate([_to_words(x.real), _to_words(x.imag)], -1)
    bits = lambda x: lax.bitcast_convert_type(x, np.uint32)
    return _by_platform(lambda x: _split(x, jnp), bits, x) if x.dtype.kind == "f" else bits(x)


def _from_words(words: Array, dtype: Any) -> Array:
    if dtype.kind == "c":
        return lax.complex(
            *(_from_words(half, np.dtype(float)) for half in jnp.split(words, 2, -1))
        )
    bits = lambda words: lax.bitcast_convert_type(words, dtype)
    return _by_platform(_joined, bits, words) if dtype.kind == "f" else bits(words)


def _read(words: Any, dtype: Any, summed: bool) -> np.ndarray:
    words = np.ascontiguousarray(words)
    if summed and dtype.kind in "fc":
        words = _joined(words.reshape(*words.shape[:-1], dtype.itemsize // 8, 2))
    return words.view(dtype)[..., 0]


def _written(x: Any, dtype: Any, summed: bool) -> np.ndarray:
    x = np.array(x, dtype, order="C")[..., None]
    if summed and dtype.kind in "fc":
        return _split(x.view(np.float64), np).reshape(*x.shape[:-1], dtype.itemsize // 4)
    return x.view(np.uint32)


def callback(f: Callable, results: Sequence[Any], *arrays: Any) -> list[Array]:
    """`f(*arrays)`, a list like `results`. Under `vmap`, arrays gain leading axes, maybe of 1."""
    arrays, x64 = tuple(map(jnp.asarray, arrays)), jax.enable_x64.value
    wide = [x.dtype if _is_wide(x) else None for x in arrays]

    def host(flag: Any, *given: Any) -> list[np.ndarray]:
        summed = bool(np.asarray(flag).any())
        read = lambda x, dtype: x if dtype is None else _read(x, dtype, summed)
        with jax.enable_x64(x64):
            outs = zip(f(*map(read, given, wide)), results)
        return [_written(x, like.dtype, summed) if _is_wide(like) else x for x, like in outs]

    as_words = lambda x: jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize // 4), np.uint32)
    shapes = [as_words(x) if _is_wide(x) else x for x in results]
    sent = [_to_words(x) if _is_wide(x) else x for x in arrays]
    flag = _by_platform(jnp.logical_not, jnp.asarray, False) if x64 else False
    outs = jax.pure_callback(host, shapes, flag, *sent, vmap_method="expand_dims")
    outs = vary(outs, varying(arrays))
    return [_from_words(x, like.dtype) if _is_wide(like) else x for x, like in zip(outs, results)]
