"""What a family of problems consists of. Its functions take `xp`: NumPy or `jax.numpy`."""

from collections.abc import Callable
from typing import NamedTuple


class Family(NamedTuple):
    """A change of variables and a convex function, which leave a problem at most one solution."""

    # (xp, w, curvature) -> a smooth bijection of w, linear if the curvature is 0. Where the
    # curvature is small, its Jacobian has a dominant, positive diagonal.
    warp: Callable
    bowl: Callable  # (xp, z) -> a strictly convex function of each element, least at 0
    slope: Callable  # (xp, z) -> the bowl's derivative; like `warp`, it takes complex numbers
    extent: float  # No start has a larger z: beyond it, the slope is flat or huge.
    reach: int = 1  # How many neighbours on each side an element of the warp depends on.


def neighbour(xp, w, offset):
    """`w[i + offset]` for each `i`, and 0 beyond the ends."""
    padding = xp.zeros(abs(offset), w.dtype)
    start = abs(offset) + offset
    return xp.concatenate([padding, w, padding])[start : start + w.size]


def every(xp, w, period, phase):
    """Like `w`: 1 where the index is `phase` modulo `period`, else 0."""
    return (xp.arange(w.size) % period == phase).astype(w.dtype)
