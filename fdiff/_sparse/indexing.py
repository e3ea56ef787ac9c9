"""Rules for gather, scatter and dynamic slices.

Constant indices are followed exactly. Others can point anywhere, but only along the axes that
they index.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from fdiff._sparse.graph import FIXED, ZERO, Graph, Known, Labels, Value, labels


class _Layout(NamedTuple):
    """The dimension numbers that a gather and its transpose, a scatter, have in common."""

    window_axes: Sequence[int]  # of the gathered array
    collapsed: Sequence[int]
    indexed: Sequence[int]
    batched: Sequence[int]
    batched_in_indices: Sequence[int]

    def spanned(self, rank: int) -> list[int]:
        """The operand's axes along which a window extends."""
        return [axis for axis in range(rank) if axis not in (*self.collapsed, *self.batched)]


class _Vectors(np.ndarray):
    """The labels of index vectors that were joined from parts, as in `x[arange(n), argmax(x)]`.

    An array derived from this one has no `parts`, and so counts as unknown throughout.
    """

    parts: Sequence[Value] = ()


def joined(vectors: Labels, parts: Sequence[Value]) -> Labels:
    """`vectors`, remembering the `parts` along their last axis, of which some may be constant."""
    remembering = vectors.view(_Vectors)
    remembering.parts = parts
    return remembering


def _starts(indices: Value, layout: _Layout) -> tuple[np.ndarray, list[int]]:
    """The index vectors, with 0 for what is not known; and the axes where it is not."""
    parts = getattr(indices, "parts", ()) or [indices]
    starts = [p.value if isinstance(p, Known) else np.zeros(p.shape, int) for p in parts]
    known = [isinstance(p, Known) for p, s in zip(parts, starts) for _ in range(s.shape[-1])]
    return np.concatenate(starts, -1), [axis for axis, k in zip(layout.indexed, known) if not k]


def _places(
    shape: Sequence[int], sizes: Sequence[int], starts: np.ndarray, layout: _Layout
) -> tuple[np.ndarray, np.ndarray]:
    """For each gathered element: its flat place in the operand, and whether it was in bounds."""
    stride = lambda axis: math.prod(shape[axis + 1 :])
    batch = starts.shape[:-1]
    places, inside = np.zeros(batch, np.int64), np.ones(batch, bool)
    for start, axis in zip(np.moveaxis(starts, -1, 0).astype(np.int64), layout.indexed):
        clipped = np.clip(start, 0, shape[axis] - sizes[axis])
        places, inside = places + clipped * stride(axis), inside & (clipped == start)
    for axis, source in zip(layout.batched, layout.batched_in_indices):
        places = places + np.indices(batch, sparse=True)[source] * stride(axis)
    for axis in layout.spanned(len(shape)):
        places = places[..., None] + np.arange(sizes[axis]) * stride(axis)
        inside = inside[..., None]
    arrange = lambda a: np.moveaxis(a, range(len(batch), a.ndim), layout.window_axes)
    return arrange(np.asarray(places)), arrange(np.asarray(inside))


def _anywhere(graph: Graph, x: Labels, axes: Sequence[int]) -> Labels:
    return np.broadcast_to(graph.merge(x, axes), x.shape) if axes else x


def _gather(graph: Graph, eqn: JaxprEqn, operand: Value, indices: Value) -> Labels:
    layout, x = _Layout(*eqn.params["dimension_numbers"]), labels(operand)
    starts, loose = _starts(indices, layout)
    places, inside = _places(x.shape, eqn.params["slice_sizes"], starts, layout)
    fill = ZERO if eqn.params["fill_value"] == 0 else FIXED
    if loose:
        return np.maximum(_anywhere(graph, x, loose).ravel()[places], fill)
    if eqn.params["mode"] in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS):
        return x.ravel()[places]
    return np.where(inside, x.ravel()[places], fill)


def _scatter(graph: Graph, eqn: JaxprEqn, operand: Value, indices: Value, updates: Value) -> Labels:
    layout, x, new = _Layout(*eqn.params["dimension_numbers"]), labels(operand), labels(updates)
    sizes = [1] * x.ndim
    for axis, window_axis in zip(layout.spanned(x.ndim), layout.window_axes):
        sizes[axis] = new.shape[window_axis]
    starts, loose = _starts(indices, layout)
    places, inside = _places(x.shape, sizes, starts, layout)
    if eqn.params["mode"] != GatherScatterMode.CLIP:
        inside = np.broadcast_to(inside, places.shape)
        places, new = places[inside], new[inside]
    added = _anywhere(graph, graph.collect(x.shape, places, new), loose)
    if eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return np.maximum(graph.join(x, added), FIXED)  # `.at[].apply` need not keep a zero.
    if eqn.primitive.name == "scatter" and not loose:
        x = x.copy()
        np.put(x, places, ZERO)
    return graph.join(x, added)


def _window(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Value]
) -> tuple[tuple[slice, ...], list[int]]:
    """A dynamic slice, put at 0 along the axes where it can be anywhere; and those axes."""
    window, loose = [], []
    for axis, (length, size, start) in enumerate(zip(shape, sizes, starts)):
        first = min(max(int(start.value), 0), length - size) if isinstance(start, Known) else 0
        window.append(slice(first, first + size))
        if size < length and not isinstance(start, Known):
            loose.append(axis)
    return tuple(window), loose


def _dynamic_slice(graph: Graph, eqn: JaxprEqn, operand: Value, *starts: Value) -> Labels:
    x = labels(operand)
    window, loose = _window(x.shape, eqn.params["slice_sizes"], starts)
    return _anywhere(graph, x, loose)[window]


def _dynamic_update(
    graph: Graph, eqn: JaxprEqn, operand: Value, update: Value, *starts: Value
) -> Labels:
    x, new = labels(operand), labels(update)
    window, loose = _window(x.shape, new.shape, starts)
    out = np.zeros_like(x) if loose else x.copy()
    out[window] = new
    return graph.join(x, graph.merge(out, loose)) if loose else out


INDEXING: dict[str, Callable[..., Labels]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter,
    **{f"scatter-{kind}": _scatter for kind in ("add", "sub", "mul", "min", "max")},
}
