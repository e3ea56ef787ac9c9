"""Selecting and indexing inside loops, whose lanes under `vmap` may finish at different times."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from fdiff._device.mesh import either, iterate, vary, varying
from fdiff._tracing.trees import PyTree, is_inexact

# One slow lane holds up only those gathered with it, and if all are slow the rounds are still few.
_LEAST_GATHERED, _MOST_ROUNDS = 32, 32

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
    return choose(which, if_any(which, compute, otherwise), otherwise)


def if_any(which: Any, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`when`, for a `compute` whose result will do in the other lanes too."""
    # JAX cannot batch a branch on `in_any_lane` along an explicit mesh axis.
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    which = vary(which if explicit else in_any_lane(which), varying(otherwise))
    return either(which, compute, lambda: otherwise)


def together(going: Callable, advance: Callable, start: PyTree) -> PyTree:
    """A loop that all lanes leave at once, so that it need not select their state.

    `advance` must leave alone a lane that is no longer going.
    """
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return iterate(going, advance, start)
    return iterate(lambda state: in_any_lane(going(state)), advance, start)


def where_needed(needed: Any, compute: Callable, args: PyTree, otherwise: PyTree) -> PyTree:
    """`compute(args)` where `needed`. Under `vmap` those lanes are gathered, a share at a time.

    `compute` must close over nothing that is traced.
    """
    alone = custom_vmap(lambda needed, args, old: when(needed, lambda: compute(args), old))

    @alone.def_vmap
    def _(size: int, batched: list, needed: Any, args: PyTree, old: PyTree) -> tuple:
        known = size if isinstance(size, int) else _LEAST_GATHERED  # It may be symbolic.
        count = min(known, max(_LEAST_GATHERED, known // _MOST_ROUNDS))
        axes = jax.tree.map(lambda b: 0 if b else None, batched[1])

        def some(state: tuple) -> tuple:
            left, found = state
            (lanes,) = jnp.nonzero(left, size=count, fill_value=left.argmax())
            taken = jax.tree.map(lambda x, b: x[lanes] if b else x, args, batched[1])
            new = jax.vmap(compute, (axes,), axis_size=count)(taken)
            return jax.tree.map(lambda x, y: x.at[lanes].set(y), (left, found), (False, new))

        whole = lambda x, b: x if b else jnp.broadcast_to(x, (size, *jnp.shape(x)))
        start = jax.tree.map(whole, (needed, old), (batched[0], batched[2]))
        found = iterate(lambda state: state[0].any(), some, start)[1]
        return found, jax.tree.map(lambda _: True, found)

    return alone(needed, args, otherwise)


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
