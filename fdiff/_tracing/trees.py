"""Pytrees whose leaves are not all numbers, and tangents that are not all there."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
# JAX's annotation of a tree definition does not resolve, which hides its methods from mypy.
flatten: Callable[[PyTree], tuple[list[Any], Any]] = jax.tree.flatten


def is_array(leaf: object) -> bool:
    """Whether JAX can trace this leaf."""
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    return isinstance(leaf, jax.Array | int | float | complex)


def is_inexact(leaf: Any) -> bool:
    """Whether this leaf, or abstract value, is floating or complex and so has a sensitivity."""
    if isinstance(leaf, float | complex):
        return True
    typed = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.core.ShapedArray
    return isinstance(leaf, typed) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_real(leaf: Any) -> bool:
    return is_inexact(leaf) and not jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating)


def is_concrete(tree: PyTree) -> bool:
    """Whether no leaf is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_finite(tree: PyTree) -> jax.Array:
    """Whether every element of every leaf is finite."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()


def promote(x: PyTree) -> PyTree:
    """Make floats of an integer argument, or of Python ints in plain tuples, lists and dicts."""
    if isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.asarray(x, float)

    def inside(node: Any) -> Any:
        if type(node) in (tuple, list):
            return type(node)(map(inside, node))
        if type(node) is dict:
            return {key: inside(value) for key, value in node.items()}
        return float(node) if type(node) is int else node

    return inside(x)


@jax.tree_util.register_pytree_node_class
class Frame:
    """What is left of a pytree when some leaves are taken out; see `split`."""

    def __init__(self, tree: Any, taken: tuple[bool, ...], rest: Sequence[Any]) -> None:
        self.tree, self.taken, self.rest = tree, taken, rest

    def fill(self, leaves: Sequence[Any]) -> PyTree:
        """The pytree with `leaves` in the gaps."""
        new, rest = iter(leaves), iter(self.rest)
        return self.tree.unflatten([next(new if taken else rest) for taken in self.taken])

    def blank(self) -> "Frame":
        """The frame of a derivative: `None` wherever a leaf stayed."""
        return Frame(self.tree, self.taken, [None] * len(self.rest))

    def pick(self, other: PyTree) -> list[Any]:
        """The leaves of a pytree of the same structure that lie in the gaps."""
        return [leaf for leaf, taken in zip(self.tree.flatten_up_to(other), self.taken) if taken]

    # Only arrays are children, so that a frame can be a transformed function's extra output.
    def tree_flatten(self) -> tuple[list[Any], tuple]:
        traced = [isinstance(leaf, jax.Array | np.ndarray) and is_array(leaf) for leaf in self.rest]
        static = tuple(None if t else leaf for leaf, t in zip(self.rest, traced))
        arrays = [leaf if t else None for leaf, t in zip(self.rest, traced)]
        return arrays, (self.tree, self.taken, static)

    @classmethod
    def tree_unflatten(cls, aux: tuple, arrays: Sequence[Any]) -> "Frame":
        tree, taken, static = aux
        return cls(tree, taken, [s if a is None else a for a, s in zip(arrays, static)])


def split(x: PyTree, take: Callable[[Any], bool] = is_inexact) -> tuple[list[Any], Frame]:
    """Take out the leaves that satisfy `take`; `frame.fill(leaves)` puts them back."""
    leaves, tree = flatten(x)
    taken = tuple(map(take, leaves))
    rest = [leaf for leaf, t in zip(leaves, taken) if not t]
    return [leaf for leaf, t in zip(leaves, taken) if t], Frame(tree, taken, rest)


def perturbed(x: PyTree, dx: PyTree) -> tuple[list[Any], list[Any], Frame]:
    """The leaves of `x` whose tangent in `dx` is not `None`, those tangents, and the frame."""
    leaves, tree = flatten(x)
    tangents = tree.flatten_up_to(dx)
    taken = tuple(tangent is not None for tangent in tangents)
    frame = Frame(tree, taken, [leaf for leaf, t in zip(leaves, taken) if not t])
    return frame.pick(x), frame.pick(dx), frame


def push(f: Callable, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    """`jax.jvp` where `None` stands for a zero tangent, in and (for integers) out.

    Such zeros are never made into arrays: zero times an infinite slope would be NaN.
    """
    primals, directions, frame = perturbed(args, tangents)
    on_leaves = lambda *leaves: split(f(*frame.fill(leaves)))
    ys, dys, out = jax.jvp(on_leaves, primals, directions, has_aux=True)
    return out.fill(ys), out.blank().fill(dys)
