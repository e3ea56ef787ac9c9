"""A change of variables to fixed intervals, so that moving limits are ordinary parameters.

The limits and points are *edges*. The piece between two is split into two *sides*, each with `u` in
(0, 1]. In a finite piece, `x` goes from an edge to the middle as `u ** 2`, which makes `x ** 0.5`
and `x ** -0.5` smooth. In an infinite piece, it leaves the finite edge as `u ** 2` and comes in
from infinity as `u ** -2`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._quad.panels import Sample
from fdiff._quad.probes import CLEAR, Spot
from fdiff._switch.steep import Steep
from fdiff._tracing.closures import Closure, pruned

# `dx/du` is corrected for the rounding of `x` if the edge is within this many side lengths of zero.
# In a narrower piece the correction would add more noise than it removes.
_NEAR_ORIGIN = 32
# Where to split a range that has no point given: off the middle, which is often singular.
_SPLIT = 0.382


def reach(origin: Array) -> Array:
    """The scale of an infinite piece."""
    return lax.stop_gradient(jnp.maximum(jnp.abs(origin), 1))


def inner_point(lower: Array, upper: Array) -> Array:
    below, above = jnp.isinf(lower), jnp.isinf(upper)
    beside = jnp.where(below, jnp.where(above, 0, upper - reach(upper)), lower + reach(lower))
    return jnp.where(below | above, beside, lower + _SPLIT * (upper - lower))


def _ulp(x: Array) -> Array:
    return jnp.maximum(jnp.finfo(x.dtype).eps * jnp.abs(x), jnp.finfo(x.dtype).tiny)


def _segment(side: Any) -> tuple:
    return side[1:] if isinstance(side, tuple) else ()


class _Side(NamedTuple):
    """A side runs from the finite `origin` along `heading`, or in from infinity if `remote`."""

    origin: Array
    heading: Array
    scale: Array
    remote: Array

    @classmethod
    def of(cls, edges: Callable, side: Any) -> "_Side":
        number = side[0] if _segment(side) else side
        left, right = edges(lax.div(number, jnp.int32(2)), *_segment(side))
        is_right = lax.rem(number, jnp.int32(2)) == 1
        own, other = jnp.where(is_right, right, left), jnp.where(is_right, left, right)
        remote = jnp.isinf(lax.stop_gradient(own))
        endless, origin = (
            remote | jnp.isinf(lax.stop_gradient(other)),
            jnp.where(remote, other, own),
        )
        scale = jnp.where(endless, reach(origin), jnp.where(endless, 0, right - left) / 2)
        return cls(origin, jnp.where(is_right != remote, -1, 1).astype(own.dtype), scale, remote)

    @jax.jit
    def at(self, u: Array, margin: Array) -> tuple[Array, Array, Array]:
        """`x`, its offset and `|dx/du|`. `x` keeps `margin` from the origin, if there is room."""
        root = jnp.where(self.remote, 1 / u, u)
        offset, rate = self.scale * root**2, 2 * jnp.where(self.remote, root**3, u)
        short = jnp.minimum(margin, jnp.abs(self.scale)) - jnp.abs(offset)
        x = self.origin + self.heading * (offset + lax.stop_gradient(jnp.maximum(short, 0)))
        return x, offset, self.scale * rate


def sampler(f: Callable, edges: Callable, *like: Any) -> Closure:
    """`(u, side) -> Sample`, for arguments `like` these.

    `edges(i)` gives the two edges of piece `i`, at most one infinite. With switches, it and `f`
    also take the side's segment.

    The edges are computed inside the closure, so an edge that `f` also closes over is a single
    parameter. At a singularity, the two separate derivatives would diverge.

    Only at `u = 0` is `f` evaluated on the edge itself. The values then bound the area of a layer
    there that is too thin to be integrated.
    """
    limits = jnp.finfo(like[0].dtype)

    def sample(u: Array, index: Any) -> Sample:
        side = _Side.of(edges, index)
        origin, _, scale, remote = lax.stop_gradient(side)
        x, offset, rate = side.at(u, jnp.where(u > 0, ulp := _ulp(origin), 0))
        place, way = lax.stop_gradient((x, offset))
        # Take `dx/du` at the point to which `x` was rounded, or a singularity at the edge would
        # amplify that rounding into noise.
        allowed = ~remote & (jnp.abs(origin) < _NEAR_ORIGIN * scale) & (way > 0)
        moved = jnp.where(allowed, jnp.sqrt(jnp.abs(place - origin) / way), 1)
        values = f(x, *_segment(index)) * (rate * moved + jnp.where(u > 0, 0, CLEAR * ulp))
        grain = _ulp(place) / jnp.abs(lax.stop_gradient(rate))
        return Sample(values, place, jnp.maximum(grain, limits.eps * u), remote)

    return pruned(sample, *like)


def spotter(arguments: Callable, edges: Callable, *like: Any) -> Closure:
    """`(u, side) -> Spot`, for the steep `arguments(x)` of the integrand."""

    def spot(u: Array, index: Any) -> Spot:
        side, along = _Side.of(edges, index), lambda x: arguments(x, *_segment(index))
        x = side.at(u, CLEAR * _ulp(side.origin))[0]
        steep = jax.jvp(along, (x,), (jnp.where(side.remote, -side.heading, side.heading),))
        return Spot(u, x, jnp.abs(x - side.origin), Steep(*steep))

    return lax.stop_gradient(pruned(spot, *like))
