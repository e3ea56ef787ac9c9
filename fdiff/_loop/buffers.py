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

from fdiff._device.lanes import choose, in_any_lane
from fdiff._jaxpr.construct import is_reference
from fdiff._tracing.closures import stage
from fdiff._tracing.trees import PyTree

# Outside `vmap` a body runs only while its loop is going, and a constant lets XLA drop the masks.
_in_this_lane = custom_vmap(lambda going: jnp.ones((), bool))
_in_this_lane.def_vmap(lambda size, batched, going: (going, True))

# `vmap` traces a loop again each time that it finds more of its state to differ between lanes, and
# so a nest of loops exponentially often. This tells it at once that all of the state does.
_in_every_lane = custom_vmap(lambda state, inputs: state)


@_in_every_lane.def_vmap
def _spread(size: int, batched: list, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    spread = lambda x, has_lanes: x if has_lanes else jnp.broadcast_to(x, (size, *jnp.shape(x)))
    state = _in_every_lane(jax.tree.map(spread, state, batched[0]), inputs)
    return state, jax.tree.map(lambda _: True, state)


def repeat(going: Callable, body: Callable, state: PyTree, buffers: PyTree) -> tuple[Any, Any]:
    """Apply `body(state, buffers, live) -> (state, buffers)` for as long as `going(state)`.

    A finished lane keeps its state. It is up to `body` to spare that lane's buffers, and to keep
    inner loops from running for it.
    """

    def step(carry: tuple) -> tuple:
        live = _in_this_lane(going(carry[0]))
        state, buffers = body(*carry, live)
        return choose(live, state, carry[0]), buffers

    staged = stage(step, (state, buffers))
    start = _in_every_lane((state, buffers), [c for c in staged.consts if not is_reference(c)])
    return lax.while_loop(lambda carry: in_any_lane(going(carry[0])), staged, start)


def buffer(length: int, like: PyTree) -> PyTree:
    """Room for `length` entries, and a spare one that takes the writes that must not count."""
    return jax.tree.map(lambda x: jnp.zeros((length + 1, *x.shape), x.dtype), like)


def write(entries: PyTree, index: Any, entry: PyTree, when: Any) -> PyTree:
    put = lambda xs, x: lax.dynamic_update_index_in_dim(
        xs, x, jnp.where(when, index, len(xs) - 1), 0, allow_negative_indices=False
    )
    return jax.tree.map(put, entries, entry)
