"""A vector kept as separate leaves, so that scalars stay scalar and arrays stay sharded."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._linalg.reductions import greatest, maximum, rough_sum
from fdiff._tracing.scattered import scattered


@jax.tree_util.register_pytree_node_class
class Vector:
    """A tuple of arrays with elementwise arithmetic. The other operand may be a scalar."""

    __array_ufunc__ = None
    __array_priority__ = 1000

    def __init__(self, leaves: Iterable[Any]) -> None:
        self.leaves = tuple(leaves)

    def map(self, f: Callable, *others: Any) -> "Vector":
        columns = [o.leaves if isinstance(o, Vector) else [o] * len(self.leaves) for o in others]
        return Vector(map(f, self.leaves, *columns))

    def __add__(self, other: Any) -> "Vector":
        return self.map(operator.add, other)

    def __sub__(self, other: Any) -> "Vector":
        return self.map(operator.sub, other)

    def __mul__(self, other: Any) -> "Vector":
        return self.map(operator.mul, other)

    def __truediv__(self, other: Any) -> "Vector":
        return self.map(operator.truediv, other)

    def __pow__(self, exponent: Any) -> "Vector":
        return self.map(operator.pow, exponent)

    def __neg__(self) -> "Vector":
        return self.map(lax.neg)

    def __abs__(self) -> "Vector":
        return self.map(lax.abs)

    def where(self, yes: Any, no: Any) -> "Vector":
        """For a vector of booleans: `yes` where it holds, `no` elsewhere."""
        return self.map(jnp.where, yes, no)

    def _reduce(self, within: Callable, across: Callable) -> Array:
        return reduce(across, [within(x) if jnp.ndim(x) else x for x in self.leaves])

    def any(self) -> Array:
        return self._reduce(maximum, operator.or_)

    def finite(self) -> Array:
        return ~self.map(lambda x: ~lax.is_finite(x)).any()

    def dot(self, other: "Vector") -> Array:
        return (self * other).sum()

    def inner(self, other: "Vector") -> Array:
        """A faster `dot` that may lose a few digits, for what is not differentiated."""
        return (self * other)._reduce(rough_sum, operator.add)

    def largest(self) -> Array:
        """The largest magnitude; NaN if any component is."""
        return abs(self)._reduce(greatest, lax.max)

    def norm(self) -> Array:
        """The Euclidean length, without overflow or underflow."""
        largest = self.largest()
        if self.size == 1:
            return largest
        unit = self / jnp.where(largest > 0, largest, 1)
        return largest * jnp.sqrt(unit.inner(unit))

    @property
    def size(self) -> int:
        return sum(x.size for x in self.leaves)

    @property
    def dtype(self) -> Any:
        return self.leaves[0].dtype

    def full(self, value: Any, dtype: Any = None) -> "Vector":
        return self.map(lambda x: jnp.full_like(x, value, dtype or x.dtype))

    def scattered(self, seed: Any = 0) -> "Vector":
        """Fixed pseudo-random components of magnitude 1/2 to 1, for use as a generic direction."""
        if self.size == 1:
            return self.full(1)
        firsts = accumulate((x.size for x in self.leaves), initial=0)
        return self.map(lambda x: jnp.zeros_like(x) + scattered(x, seed, next(firsts)))

    def at_least(self, other: Any) -> "Vector":
        return self.map(jnp.maximum, other)

    def positive_or(self, other: Any) -> "Vector":
        """The components that are positive and finite, and `other` in place of the rest."""
        return self.map(positive, other)

    def exceeds(self, bound: Any) -> Array:
        """Whether a component is above its bound, or NaN."""
        return self.map(lambda x, b: ~(x <= b), bound).any()

    def sum(self) -> Array:
        return self._reduce(jnp.sum, operator.add)

    def join(self, other: "Vector") -> "Vector":
        return Vector(self.leaves + other.leaves)

    def split(self, index: int) -> tuple["Vector", "Vector"]:
        """The leaves before this one, and the rest."""
        return Vector(self.leaves[:index]), Vector(self.leaves[index:])

    def ravel(self) -> Array:
        return jnp.concatenate([jnp.ravel(x) for x in self.leaves])

    def unravel(self, flat: Array) -> "Vector":
        """`flat`, cut into this vector's shapes."""
        parts = jnp.split(flat, np.cumsum([x.size for x in self.leaves[:-1]], dtype=int))
        return Vector(part.reshape(x.shape) for part, x in zip(parts, self.leaves))

    def tree_flatten(self) -> tuple[tuple, None]:
        return self.leaves, None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> "Vector":
        return cls(leaves)


def positive(x: Array, otherwise: Any = 1.0) -> Array:
    return jnp.where((x > 0) & (x < jnp.inf), x, otherwise)


def nonzero(scale: Array) -> Array:
    """A scale that is safe to divide by."""
    return jnp.where(scale > 0, scale, 1)


def underflow(dtype: Any) -> float:
    """The size below which a value's last digits are flushed to zero."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)
