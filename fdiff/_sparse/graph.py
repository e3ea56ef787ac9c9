"""The dependence graph of a linear program, with at most one node for each element of an array.

An array is described by *labels*, integers of its shape: `ZERO`, `FIXED`, or the number of a node.
Moving data only moves labels. A node is made where two different labels meet, so a sum that is
broadcast again costs edges in proportion to its size, not to the square of it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fdiff._errors import FdiffError

Labels = np.ndarray

ZERO = 0  # The element is zero, whatever the input.
FIXED = 1  # It may be anything, but does not depend on the tangent.
FIRST = 2  # The first node.

MAX_ENTRIES = 50_000_000


class TooDenseError(FdiffError, ValueError):
    """The pattern has more entries than a sparse method can use."""


class Known:
    """An array whose value is the same for every input, up to a `slack` for rounding."""

    def __init__(self, value: Any, slack: Any = None) -> None:
        self.value, self.slack = np.asarray(value), slack

    @cached_property
    def labels(self) -> Labels:
        return np.asarray((self.value != 0) | (self.slack is not None and self.slack > 0), np.int32)


Value = Known | Labels


def labels(value: Value) -> Labels:
    return value.labels if isinstance(value, Known) else value


def filled(label: int, shape: Sequence[int]) -> Labels:
    return np.broadcast_to(np.int32(label), shape)


def types(variables: Sequence[Any]) -> list[Any]:
    """The abstract values of a jaxpr's variables."""
    return [var.aval for var in variables]


def has_nodes(value: Value) -> bool:
    return not isinstance(value, Known) and value.max(initial=ZERO) >= FIRST


class Graph:
    """Nodes, and edges from each to what it depends on. The first nodes are the inputs.

    Nodes that are made together form a *layer*, which tells the elimination what to take together.
    """

    def __init__(self, inputs: int) -> None:
        self.size, self.edge_count, self.inputs = FIRST, 0, inputs
        self.edges: list[tuple[np.ndarray, np.ndarray]] = []
        self.layers: list[np.ndarray] = [filled(0, (FIRST,))]
        self.is_link: list[bool] = [False]
        self.fresh((inputs,))

    def fresh(self, shape: Sequence[int]) -> Labels:
        """New nodes that depend on nothing yet."""
        return self._nodes([False], shape)

    def chain(self, length: int, shape: Sequence[int]) -> Labels:
        """New nodes for the links of a recurrence: one layer of `shape` for each step."""
        return self._nodes([True] * length, shape).reshape(length, *shape)

    def _nodes(self, layers: list[bool], shape: Sequence[int]) -> Labels:
        first, start, width = len(self.is_link), self.size, math.prod(shape)
        self.size += len(layers) * width
        self._check()
        self.is_link += layers
        self.layers.append(np.arange(first, len(self.is_link), dtype=np.int32).repeat(width))
        nodes = np.arange(start, self.size, dtype=np.int32)
        return nodes.reshape(shape) if len(layers) == 1 else nodes

    def link(self, nodes: Labels, sources: Labels) -> None:
        """Make each of `nodes` depend on the source in its place."""
        nodes, sources = np.broadcast_arrays(nodes, sources)
        real = (sources >= FIRST) & (nodes >= FIRST)
        self.edges.append((nodes[real], sources[real]))
        self.edge_count += len(self.edges[-1][0])
        self._check()

    def _check(self) -> None:
        if max(self.size, self.edge_count) > 2 * MAX_ENTRIES:
            raise TooDenseError

    def join(self, *parts: Labels) -> Labels:
        """The labels of an elementwise sum."""
        out = np.array(np.maximum(parts[0], parts[-1]))
        for part in parts[1:-1]:
            out = np.array(np.maximum(out, part))
        mixed = np.zeros(out.shape, bool)
        for part in parts:
            mixed |= (part >= FIRST) & (part != out)
        if count := int(np.count_nonzero(mixed)):
            out[mixed] = nodes = self.fresh((count,))
            for part in parts:
                self.link(nodes, np.broadcast_to(part, out.shape)[mixed])
        return out

    def collect(self, shape: Sequence[int], places: np.ndarray, sources: Labels) -> Labels:
        """The labels of an array of zeros, after adding each source at its flat place."""
        places, sources = (a.ravel() for a in np.broadcast_arrays(places, sources))
        out = np.zeros(math.prod(shape), np.int32)
        np.maximum.at(out, places, sources)
        mixed = np.zeros(out.shape, bool)
        mixed[places[(sources >= FIRST) & (sources != out[places])]] = True
        if count := int(np.count_nonzero(mixed)):
            out[mixed] = self.fresh((count,))
            meets = mixed[places]
            self.link(out[places[meets]], sources[meets])
        return out.reshape(shape)

    def merge(self, sources: Labels, axes: Sequence[int] | None = None) -> Labels:
        """The labels of a sum over `axes` (by default all), which stay with length 1."""
        axes = tuple(range(sources.ndim) if axes is None else axes)
        out = np.array(sources.max(axes, keepdims=True, initial=ZERO))
        mixed = np.any((sources >= FIRST) & (sources != out), axes, keepdims=True)
        if count := int(np.count_nonzero(mixed)):
            out[mixed] = self.fresh((count,))
            self.link(np.where(mixed, out, ZERO), sources)
        return out
