"""Inside `shard_map` a value's type says over which axes it varies, and loops must agree on it."""

from collections.abc import Callable

import jax
from jax import lax

from fdiff._tracing.trees import PyTree


def varying(tree: PyTree) -> frozenset:
    """The manual axes over which some leaf varies; empty outside `shard_map`."""
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(t.varying for t in types))


def vary(tree: PyTree, axes: frozenset) -> PyTree:
    """`tree` with every leaf typed as varying over `axes`."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(axes - varying(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def iterate(going: Callable, advance: Callable, start: PyTree) -> PyTree:
    """`lax.while_loop` on a state all of which varies as soon as a part of `start` does."""
    axes = varying(start)
    return lax.while_loop(going, lambda state: vary(advance(state), axes), vary(start, axes))


def either(which: jax.Array, yes: Callable, no: Callable) -> PyTree:
    """`lax.cond` whose results vary as `which` does."""
    axes = varying(which)
    return lax.cond(which, lambda: vary(yes(), axes), lambda: vary(no(), axes))
