"""A user's integral as one over fixed sides, so that moving limits are ordinary parameters.

Each piece between two edges has two sides. On a finite one, `x` goes from an edge to the middle as
`u ** 2`, which makes `x ** 0.5` and `x ** -0.5` smooth. On an infinite one it goes from the finite
edge as `u ** 2` and comes in from infinity as `u ** -2`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from fdiff._quad.adaptive import Sample
from fdiff._tracing.closures import Closure, stage

# A node's rounding is allowed for in a piece that is no farther than this many widths from zero.
# In a narrower piece that would add more noise than it removes.
_NEAR_ORIGIN = 32
# Where a range is split for want of a point: not in the middle, which is often singular.
_SPLIT = 0.382


def reach(origin: Array) -> Array:
    """The scale of an infinite piece."""
    return lax.stop_gradient(jnp.maximum(jnp.abs(origin), 1))


def inner_point(lower: Array, upper: Array) -> Array:
    below, above = jnp.isinf(lower), jnp.isinf(upper)
    beside = jnp.where(below, jnp.where(above, 0, upper - reach(upper)), lower + reach(lower))
    return jnp.where(below | above, beside, lower + _SPLIT * (upper - lower))


def sampler(f: Callable[[Array], Array], edge: Callable[[Array], Array], dtype: Any) -> Closure:
    """`(u, side) -> Sample`, for an `edge(i)` that increases. No piece has two infinite ones.

    The edges are computed inside the closure. Where one is a value that `f` closes over, the two
    are then one parameter; at a singularity, their separate derivatives would diverge.
    """
    limits, fixed = jnp.finfo(dtype), lax.stop_gradient

    def sample(u: Array, side: Array) -> Sample:
        piece, is_right = lax.div(side, jnp.int32(2)), lax.rem(side, jnp.int32(2)) == 1
        left, right = edge(piece), edge(piece + 1)
        own, other = jnp.where(is_right, right, left), jnp.where(is_right, left, right)
        remote, endless = jnp.isinf(own), jnp.isinf(own) | jnp.isinf(other)
        origin = jnp.where(remote, other, own)
        heading = jnp.where(is_right != remote, -1, 1).astype(u.dtype)
        scale = jnp.where(endless, reach(origin), jnp.where(endless, 0, right - left) / 2)
        square = jnp.where(remote, 1 / u**2, u**2)
        offset, slope = scale * square, 2 * scale * square / u
        # An edge itself is never sampled, unless the piece has no room.
        ulp = fixed(jnp.maximum(limits.eps * jnp.abs(origin), limits.tiny))
        least = fixed(jnp.minimum(ulp, jnp.abs(scale)))
        x = origin + heading * (offset + fixed(jnp.maximum(least - jnp.abs(offset), 0)))
        # The slope is that at the point to which `x` was rounded, or an end's singularity would
        # turn that rounding into noise.
        moved = fixed(jnp.sqrt(jnp.abs(x - origin) / offset))
        allowed = ~remote & (jnp.abs(origin) < _NEAR_ORIGIN * scale) & (offset > 0)
        values = f(x) * (slope * jnp.where(allowed, moved, 1))
        grain = jnp.maximum(limits.eps * jnp.abs(x), limits.tiny) / jnp.abs(slope)
        return Sample(values, *fixed((x, jnp.maximum(grain, limits.eps * u))), remote)

    return stage(sample, ShapeDtypeStruct((), dtype), ShapeDtypeStruct((), jnp.int32))
