"""Complex unknowns as their real and imaginary parts, so that `f` need not be holomorphic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._tracing.trees import PyTree, is_inexact


class _Parts(NamedTuple):
    real: Any
    imag: Any


_is_parts = lambda node: isinstance(node, _Parts)
_is_complex = lambda leaf: is_inexact(leaf) and jnp.iscomplexobj(leaf)


def has_any(tree: PyTree) -> bool:
    return any(map(_is_complex, jax.tree.leaves(tree)))


def apart(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda z: _Parts(z.real, z.imag) if _is_complex(z) else z, tree)


def joined(tree: PyTree, join: Callable = lax.complex) -> PyTree:
    return jax.tree.map(lambda z: join(*z) if _is_parts(z) else z, tree, is_leaf=_is_parts)


def on_parts(f: Callable) -> Callable:
    """`f`, with its arguments and its result split into real and imaginary parts."""
    return lambda *args: apart(f(*joined(args)))


def solver_on_parts(solve: Callable) -> Callable:
    """Wrap a user's solver `(function, x) -> x`, so that it still sees complex values."""
    whole = lambda f: lambda z: joined(f(apart(z)))
    return lambda f, x: apart(solve(whole(f), joined(x)))
