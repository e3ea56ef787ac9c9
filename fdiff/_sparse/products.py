"""Rules for matrix products, convolutions and pooling. A factor's zeros cut dependence."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._sparse.arrays import windows
from fdiff._sparse.graph import (
    FIXED,
    MAX_ENTRIES,
    ZERO,
    Graph,
    Known,
    Labels,
    Value,
    has_nodes,
    labels,
    types,
)


def _contract(graph: Graph, left: Labels, right: Labels) -> Labels:
    """The labels of `einsum("bik,bjk->bij", left, right)`."""
    present = lambda x: (x != ZERO).astype(np.float32)
    nonzero = present(left) @ present(right).swapaxes(1, 2) > 0
    parts = [nonzero.astype(np.int32)]
    if has_nodes(left):
        parts.append(_through(graph, left, right != ZERO))
    if has_nodes(right):
        parts.append(_through(graph, right, left != ZERO).swapaxes(1, 2))
    return graph.join(*parts) * nonzero


def _through(graph: Graph, x: Labels, factor: np.ndarray) -> Labels:
    """What a contraction inherits from `x`, given where the other factor may be nonzero."""
    batch, rows, _ = x.shape
    if factor.all() or np.count_nonzero(factor) * rows > MAX_ENTRIES:
        return graph.merge(x, [2])
    b, j, k = np.nonzero(factor)
    columns = factor.shape[1]
    places = (b[:, None] * rows + np.arange(rows)) * columns + j[:, None]
    return graph.collect((batch, rows, columns), places, x[b, :, k])


def _grouped(x: Labels, *groups: Sequence[int]) -> Labels:
    """`x` with one axis for each group of its axes."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


def _dot(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Labels:
    sides = []
    for x, summed, batch in zip(map(labels, operands), *eqn.params["dimension_numbers"]):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sides.append(_grouped(x, batch, free, summed))
    return _contract(graph, *sides).reshape(types(eqn.outvars)[0].shape)


def _stored(
    graph: Graph, eqn: JaxprEqn, entries: Labels, indices: np.ndarray, operand: Value
) -> Labels:
    """The product of a sparse matrix, given by its entries and their coordinates, and an array."""
    shape, (summed, batch) = eqn.params["lhs_spinfo"].shape, eqn.params["dimension_numbers"]
    if len(shape) != 2 or indices.shape != (entries.size, 2) or batch[0] or len(summed[0]) != 1:
        return NotImplemented
    (axis,), (operand_axis,) = summed
    # Padding is stored as entries out of bounds.
    real = ((indices >= -np.array(shape)) & (indices < shape)).all(axis=1)
    rows, columns = (indices[real] % shape).T[[1 - axis, axis]]
    x = np.moveaxis(labels(operand), operand_axis, 0).reshape(shape[axis], -1)
    left, right = entries.ravel()[real, None], x[columns]
    terms = graph.join(left * (right != ZERO), right * (left != ZERO))
    places = rows[:, None] * x.shape[1] + np.arange(x.shape[1])
    return graph.collect(types(eqn.outvars)[0].shape, places, terms)


def _bcoo(graph: Graph, eqn: JaxprEqn, entries: Value, indices: Value, operand: Value) -> Labels:
    if not isinstance(indices, Known):
        return NotImplemented
    return _stored(graph, eqn, labels(entries), indices.value, operand)


def _bcsr(
    graph: Graph, eqn: JaxprEqn, entries: Value, columns: Value, starts: Value, operand: Value
) -> Labels:
    if not (isinstance(columns, Known) and isinstance(starts, Known) and starts.value.ndim == 1):
        return NotImplemented
    rows = np.searchsorted(starts.value, np.arange(len(columns.value)), side="right") - 1
    return _stored(graph, eqn, labels(entries), np.stack([rows, columns.value], axis=1), operand)


def _convolution(graph: Graph, eqn: JaxprEqn, image: Value, kernel: Value) -> Labels:
    p = eqn.params
    image_axes, kernel_axes, out_axes = p["dimension_numbers"]
    x, w = labels(image).transpose(image_axes), labels(kernel).transpose(kernel_axes)
    groups = p["feature_group_count"] * p["batch_group_count"]
    # Either way of grouping becomes a leading axis: (group, batch, feature, *space).
    x = np.stack(np.split(x, groups, axis=0 if p["batch_group_count"] > 1 else 1))
    lead = (1, 1, 1)
    patches = windows(
        x,
        (*lead, *w.shape[2:]),
        (*lead, *p["window_strides"]),
        ((0, 0),) * 3 + tuple(p["padding"]),
        (*lead, *p["lhs_dilation"]),
        (*lead, *p["rhs_dilation"]),
    )
    rows = _grouped(patches, [0], [1, *range(3, x.ndim)], [2, *range(x.ndim, patches.ndim)])
    out = _contract(graph, rows, w.reshape(groups, len(w) // groups, -1))
    out = out.reshape(groups, x.shape[1], -1, len(w) // groups).transpose(1, 0, 3, 2)
    return out.reshape(x.shape[1], len(w), *patches.shape[3 : x.ndim]).transpose(
        np.argsort(out_axes)
    )


def _pools(eqn: JaxprEqn, x: np.ndarray) -> np.ndarray:
    p, ones = eqn.params, (1,) * x.ndim
    dilations = p.get("base_dilation", ones), p.get("window_dilation", ones)
    return windows(x, p["window_dimensions"], p["window_strides"], p["padding"], *dilations)


def _pool(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Labels:
    x = graph.join(*map(labels, operands))
    out = graph.merge(_pools(eqn, x), range(x.ndim, 2 * x.ndim))
    return np.maximum(out.reshape(out.shape[: x.ndim]), FIXED)


def _unpool(graph: Graph, eqn: JaxprEqn, source: Value, operand: Value) -> Labels:
    """The transpose of a max pool: a window's cotangent may go to any of its elements."""
    shape, y = labels(operand).shape, labels(source)
    # Places count from 1, which leaves 0 to the padding.
    places = _pools(eqn, np.arange(1, math.prod(shape) + 1).reshape(shape))
    out = graph.collect([math.prod(shape) + 1], places, y.reshape(y.shape + (1,) * y.ndim))
    return out[1:].reshape(shape)


PRODUCTS: dict[str, Callable[..., Labels]] = {
    "bcoo_dot_general": _bcoo,
    "bcsr_dot_general": _bcsr,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "reduce_window_max": _pool,
    "reduce_window_min": _pool,
    "reduce_window_sum": _pool,
    "select_and_gather_add": _pool,
    "select_and_scatter_add": _unpool,
}
