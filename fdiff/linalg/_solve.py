"""A linear system as a root, which gives it the same checks, failures and derivatives."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.sparse import JAXSparse

from fdiff._linalg.factors import inverse_of
from fdiff._solve.entry import Options, solved
from fdiff._tracing.trees import PyTree, is_inexact, promote

# Up to this many unknowns, factoring at each of Newton's steps and probes costs next to nothing.
_SMALL = 100


def solve(a: Any, b: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]) -> PyTree:
    """An `x` like `b` with `a x = b`. It fails as `root` does, and takes its keywords.

    >>> print(solve(jnp.array([[2.0, 1.0], [0.0, 4.0]]), jnp.array([4.0, 8.0])))
    [1. 2.]
    >>> print(solve(lambda x: 3 * x - jnp.roll(x, 1), jnp.ones(3)).round(8))
    [0.5 0.5 0.5]

    Args:
        a: A square matrix, dense or `BCOO`, or a linear function from pytrees like `b` to such.
        b: For a matrix, a vector or a matrix of right-hand sides.
        eq: Further equations, which pick one solution of a singular system.
        **options: As for `root`, but for `has_aux`.
    """
    if "has_aux" in options:
        raise TypeError("linalg.solve: unknown keyword 'has_aux'")
    if not callable(a):
        a, b = _matrix(a, b)
        plain = eq is None and all(options.get(key) is None for key in ("method", "precondition"))
        dense = not isinstance(a, JAXSparse) and options.get("isolated", True)
        if plain and dense and b.size > _SMALL:
            inverse = inverse_of(lax.stop_gradient(a), False)(jnp.eye(len(b), dtype=b.dtype))
            options["precondition"] = lambda x, r: inverse @ r
    apply: Callable = a if callable(a) else lambda x: a @ x
    b = promote(b)
    images = jax.eval_shape(lambda: [jax.tree.leaves(apply(b))])[0]
    if [y.shape for y in images] != [jnp.shape(y) for y in jax.tree.leaves(b)]:
        raise ValueError("linalg.solve: a must map a pytree like b to one of the same shapes")
    structure: Any = jax.tree.structure(b)
    leaves = jax.tree.leaves(b)
    zero = lambda y, image: jnp.zeros_like(y, jnp.result_type(y, image)) if is_inexact(y) else y
    start = structure.unflatten(map(zero, leaves, images))
    residual = lambda x: [y - c for y, c in zip(jax.tree.leaves(apply(x)), leaves) if is_inexact(c)]
    return solved("linalg.solve", residual, start, eq, options)


def _matrix(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = a if isinstance(a, JAXSparse) else jnp.asarray(a), jnp.asarray(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape != (len(b),) * 2:
        raise ValueError(
            f"linalg.solve: a must be square, with as many rows as the vector or matrix b, but "
            f"their shapes are {a.shape} and {b.shape}. Use vmap for a batch."
        )
    dtype = jnp.result_type(a.dtype, b, float)
    return a.astype(dtype), b.astype(dtype)
