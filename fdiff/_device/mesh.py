"""On a device mesh a value's type says where it lies, and the state of a loop must agree on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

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


def total(leaves: list[jax.Array], axes: frozenset) -> jax.Array:
    """The sum of all elements, also across devices unless it may vary over their `axes`."""
    summed = reduce(jnp.add, (jnp.real(jnp.sum(leaf)) for leaf in leaves))
    across = tuple(varying(summed) - axes)
    return lax.psum(summed, across) if across else summed


def vmap_axes(jaxpr: Jaxpr) -> set:
    """The names of the enclosing `vmap`s over which it has a collective."""
    effects: Any = jaxpr.effects  # JAX does not export the class of these.
    named = {e.name for e in effects if type(e).__name__ == "NamedAxisEffect"}
    return named - set(jax.sharding.get_abstract_mesh().axis_names)


@contextmanager
def mesh_of(tree: PyTree) -> Iterator[None]:
    """Trace on the mesh with explicit axes on which some leaf lies, if one does."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    current = jax.sharding.get_abstract_mesh()
    explicit = (mesh for mesh in meshes if mesh.explicit_axes and current.empty)
    with jax.sharding.use_abstract_mesh(next(explicit, current)):
        yield


def placed(tree: PyTree) -> PyTree:
    """`tree` with its unplaced leaves on the current explicit mesh, as `vmap` of a loop needs."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    place = lambda x: jax.sharding.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.empty else x
    return jax.tree.map(place, tree)


def iterate(going: Callable, advance: Callable, start: PyTree) -> PyTree:
    """`lax.while_loop` on a state all of which varies as soon as a part of `start` does."""
    axes = varying(start)
    return lax.while_loop(
        going, lambda state: vary(advance(state), axes), vary(placed(start), axes)
    )


def either(which: jax.Array, yes: Callable, no: Callable) -> PyTree:
    """`lax.cond` whose results vary as `which` does."""
    axes = varying(which)
    return lax.cond(which, lambda: vary(yes(), axes), lambda: vary(no(), axes))
