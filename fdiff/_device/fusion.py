"""Keeping XLA from copying a long expression into the kernel of every value that uses it."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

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


class Chains:
    """Cuts long chains of elementwise operations, since XLA's time to fuse them explodes.

    `store(value)` puts a barrier at the end of one that has reached the `longest` length.
    """

    def __init__(self, longest: int, store: Callable) -> None:
        self.longest, self.store = longest, store
        self.lengths: dict[int, tuple[int, weakref.ref]] = {}

    def extended(self, operands: Iterable[Any], by: int, result: Any) -> Any:
        """`result`, stored if need be. One that is already known, as a call's is, stays."""
        if self._length(result) is not None:
            return result
        length = by + max((self._length(x) or 0 for x in operands), default=0)
        if length >= self.longest:
            length, result = 0, self.store(result)
        self.lengths[id(result)] = length, weakref.ref(result)
        return result

    def _length(self, x: Any) -> int | None:
        length, seen = self.lengths.get(id(x), (None, None))
        return length if seen is not None and seen() is x else None
