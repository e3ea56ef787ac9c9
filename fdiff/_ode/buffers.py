"""A loop that writes to large buffers, and stays cheap under `vmap`.

Where lanes finish at different times, `lax.while_loop` selects between the old and the new value
of its whole state, which would copy each buffer at each step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from fdiff._tracing.lanes import choose, in_any_lane
from fdiff._tracing.trees import PyTree

# Outside `vmap` a body runs only while its loop is going, and a constant lets XLA drop the masks.
_in_this_lane = custom_vmap(lambda going: jnp.ones((), bool))
_in_this_lane.def_vmap(lambda size, batched, going: (going, True))


def repeat(going: Callable, body: Callable, state: PyTree, buffers: PyTree) -> tuple[Any, Any]:
    """Apply `body(state, buffers, live) -> (state, buffers)` for as long as `going(state)`.

    A finished lane keeps its state. It is up to `body` to spare that lane's buffers, and to keep
    inner loops from running for it.
    """

    def step(carry: tuple) -> tuple:
        live = _in_this_lane(going(carry[0]))
        state, buffers = body(*carry, live)
        return choose(live, state, carry[0]), buffers

    return lax.while_loop(lambda carry: in_any_lane(going(carry[0])), step, (state, buffers))


def buffer(length: int, like: PyTree) -> PyTree:
    """Room for `length` entries, and a spare one that takes the writes that must not count."""
    return jax.tree.map(lambda x: jnp.zeros((length + 1, *x.shape), x.dtype), like)


def write(entries: PyTree, index: Any, entry: PyTree, when: Any) -> PyTree:
    put = lambda xs, x: lax.dynamic_update_index_in_dim(
        xs, x, jnp.where(when, index, len(xs) - 1), 0, allow_negative_indices=False
    )
    return jax.tree.map(put, entries, entry)
