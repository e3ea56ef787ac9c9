"""Selecting and indexing inside loops, whose lanes under `vmap` may finish at different times."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from fdiff._device.mesh import either
from fdiff._tracing.trees import PyTree, is_inexact

# Under `vmap`, `lax.cond` on this runs one branch, and `lax.while_loop` selects none of its state.
in_any_lane = custom_vmap(lambda holds: holds)
in_any_lane.def_vmap(lambda size, batched, holds: (in_any_lane(holds.any()), False))


def choose(which: Any, yes: PyTree, no: PyTree) -> PyTree:
    """One of two pytrees of equal structure."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(which, a, b), yes, no)


def when(which: Any, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`compute()` where `which` holds. Under `vmap` it is skipped if no lane needs it."""
    if which is True:
        return compute()
    # JAX cannot batch a branch on `in_any_lane` along an explicit mesh axis.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return either(which, compute, lambda: otherwise)
    return choose(which, either(in_any_lane(which), compute, lambda: otherwise), otherwise)


def spread(flags: Any, x: Any) -> Any:
    """One flag for each lane, over the whole of an array whose leading axes are those lanes."""
    return lax.broadcast_in_dim(flags, jnp.shape(x), range(flags.ndim))


def choose_by_lane(flags: Any, yes: PyTree, no: PyTree) -> PyTree:
    """`choose` in a loop that `vmap` has already batched."""
    return jax.tree.map(lambda a, b: lax.select(spread(flags, a), a, b), yes, no)


def constant_unless(good: Any, tree: PyTree) -> PyTree:
    """`tree`, without sensitivity where not `good`: a failed lane's NaN then reaches no input."""
    held = lambda x: jnp.where(good, x, lax.stop_gradient(x)) if is_inexact(x) else x
    return jax.tree.map(held, tree)


def read(entries: PyTree, index: Any) -> PyTree:
    """The entry at `index`, or at the nearer end if that is out of range."""
    get = lambda xs: lax.dynamic_index_in_dim(xs, index, 0, False, allow_negative_indices=False)
    return jax.tree.map(get, entries)
