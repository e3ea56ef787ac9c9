"""JAX's primitives in NumPy, for labels and constants alike: no compilation for each shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Params = Mapping[str, Any]


def pad(x: np.ndarray, value: Any, config: Sequence[Sequence[int]]) -> np.ndarray:
    """As `lax.pad`: each axis has a low, a high and an interior amount. Negative ones crop."""
    shape, inside, crop = [], [], []
    for size, (low, high, interior) in zip(x.shape, config):
        start, extent = max(low, 0), size + max(size - 1, 0) * interior
        shape.append(start + extent + max(high, 0))
        inside.append(slice(start, start + extent, interior + 1))
        crop.append(slice(max(-low, 0), max(shape[-1] + min(high, 0), 0)))
    out = np.full(shape, value, x.dtype)
    out[tuple(inside)] = x
    return out[tuple(crop)]


def windows(
    x: np.ndarray,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> np.ndarray:
    """The sliding windows of `x` padded with zeros: first their positions, then their contents."""
    padded = pad(x, 0, [(*ends, d - 1) for ends, d in zip(padding, base_dilation)])
    spans = [(size - 1) * d + 1 for size, d in zip(sizes, window_dilation)]
    steps = tuple(slice(None, None, step) for step in (*strides, *window_dilation))
    return sliding_window_view(padded, spans)[steps]


def _broadcast(p: Params, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(p["broadcast_dimensions"], x.shape))
    ordered = x.transpose(np.argsort(p["broadcast_dimensions"]))
    kept = ordered.reshape([sizes.get(axis, 1) for axis in range(len(p["shape"]))])
    return np.broadcast_to(kept, p["shape"])


def _slice(p: Params, x: np.ndarray) -> np.ndarray:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


def _reshape(p: Params, x: np.ndarray) -> np.ndarray:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def _iota(p: Params) -> np.ndarray:
    line = np.arange(p["shape"][p["dimension"]]).astype(p["dtype"])
    return _broadcast({"shape": p["shape"], "broadcast_dimensions": [p["dimension"]]}, line)


def _select(p: Params, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which <= k for k in range(len(cases))], cases, cases[-1])


# Primitives that only move elements. Those with several results return a list.
MOVES: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "device_put": lambda p, *xs: list(xs),
    "optimization_barrier": lambda p, *xs: list(xs),
    "pad": lambda p, x, value: pad(x, value, p["padding_config"]),
    "reshape": _reshape,
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "slice": _slice,
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
MOVES |= dict.fromkeys(
    ["copy", "name", "pvary", "reshard", "sharding_constraint", "stage", "stop_gradient"],
    lambda p, x: x,
)

_UFUNCS = {
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
}

# The arithmetic of indices and masks, on which NumPy and XLA agree to the bit.
EXACT: dict[str, Any] = {
    **MOVES,
    **{name: lambda p, *xs, ufunc=ufunc: ufunc(*xs) for name, ufunc in _UFUNCS.items()},
    "iota": _iota,
    "select_n": _select,
}
