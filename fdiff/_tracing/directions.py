"""A point and a direction as users give them, checked and made ready for `push`."""

from typing import Any

import jax
import jax.numpy as jnp

from fdiff._tracing.trees import PyTree, flatten, is_array, is_inexact, promote


def along(who: str, x: PyTree, dx: PyTree) -> tuple[PyTree, PyTree]:
    """`x` promoted where it has a tangent, and `dx` with one entry for each leaf of `x`.

    An entry is `None`, or has its leaf's shape and dtype. A `None` in `dx` may cover a subtree.
    """
    leaves, tree = flatten(x)
    try:
        spread = lambda d, part: jax.tree.map(lambda _: None, part) if d is None else _leaf(d, part)
        tangents = tree.flatten_up_to(jax.tree.map(spread, dx, x, is_leaf=lambda d: d is None))
    except ValueError as error:
        raise TypeError(
            f"{who}: the tangent must have the structure of its point. {error}"
        ) from None
    pairs = [
        (leaf, None) if d is None or not is_inexact(lifted) else _matched(who, lifted, d)
        for leaf, lifted, d in zip(leaves, jax.tree.leaves(promote(x)), tangents)
    ]
    return tree.unflatten([p[0] for p in pairs]), tree.unflatten([p[1] for p in pairs])


def _leaf(tangent: Any, part: PyTree) -> Any:
    if not jax.tree_util.all_leaves([part]):
        raise ValueError(f"It has one leaf where the point has {jax.tree.structure(part)}.")
    return tangent


def _matched(who: str, x: Any, dx: Any) -> tuple[Any, Any]:
    if not is_array(dx) or jnp.shape(dx) != jnp.shape(x):
        found = f"shape {jnp.shape(dx)}" if is_array(dx) else repr(dx)
        raise TypeError(f"{who}: a leaf of shape {jnp.shape(x)} was given a tangent of {found}")
    if jnp.iscomplexobj(dx) and not jnp.iscomplexobj(x):
        raise TypeError(f"{who}: a real leaf was given a complex tangent")
    dtype = jnp.result_type(x)
    return x, dx if is_inexact(dx) and jnp.result_type(dx) == dtype else jnp.asarray(dx, dtype)
