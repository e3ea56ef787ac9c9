"""Independent systems along the leading axis of one array, as in a layer's batch.

Given its own inner products, each system converges at its own rate. With shared inner products, all
converge as slowly as a single system that has all their eigenvalues.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.vector import Vector

# Two products count as equal if their relative difference is within this multiple of eps.
_ROUNDINGS = 256


def _column(each: Array, like: Array) -> Array:
    return jnp.expand_dims(each, range(1, like.ndim)) if jnp.ndim(each) else each


class Lanes(NamedTuple):
    """`apart` says if the systems are independent. It is `None` without a common leading axis."""

    apart: Array | None = None

    @classmethod
    def of(cls, matvec: Callable, like: Vector) -> "Lanes":
        """Test for independence: the operator must commute with a random scaling of the lanes."""
        shapes = [x.shape for x in like.leaves]
        if len({s[:1] for s in shapes}) > 1 or max(map(len, shapes)) < 2 or shapes[0][0] == 1:
            return cls()
        lanes, v = cls(jnp.ones((), bool)), like.scattered(1)
        factors = Vector([lanes.dot(v, v)]).scattered().leaves[0]
        image = lanes.times(matvec(v), factors)
        miss = matvec(lanes.times(v, factors)) - image
        bound = (_ROUNDINGS * jnp.finfo(like.dtype).eps) ** 2 * lanes.dot(image, image)
        return cls((lanes.dot(miss, miss) <= bound).all())

    def dot(self, a: Vector, b: Vector) -> Array:
        if self.apart is None:
            return a.inner(b)
        each = sum(x.sum(range(1, x.ndim)) for x in (a * b).leaves)
        return jnp.where(self.apart, each, jnp.sum(each))

    def times(self, v: Vector, factors: Array) -> Vector:
        return v.map(lambda x: x * _column(factors, x))

    def choose(self, flags: Array, yes: Vector, no: Vector) -> Vector:
        chosen = lambda a, b: jnp.where(_column(flags, a) | jnp.zeros_like(a, bool), a, b)
        return yes.map(chosen, no)
