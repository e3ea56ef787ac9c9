"""`sparsity`, `sparse_jacobian` and `sparse_hessian`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from scipy.sparse import csr_array

from fdiff._operators.arguments import Argnums, check, describe, like, select
from fdiff._sparse.plan import Leaves, pattern_for, plan_for
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_array, is_inexact, split


def sparsity(f: Callable, argnums: Argnums = 0) -> Callable[..., csr_array]:
    """Where the Jacobian of `f` can be nonzero, for any argument of this shape.

    >>> sparsity(lambda x: x[:-1] * x[1:])(jnp.zeros(3)).toarray().astype(int).tolist()
    [[1, 1, 0], [0, 1, 1]]

    Rows and columns are ordered as by `jacobian(f, flat=True)`. The pattern may be too large,
    never too small. It holds for all values of what is traced, and for the present values of
    other constants. The argument's leaves may be `jax.ShapeDtypeStruct`s.
    """
    check("sparsity", f)

    @like(f)
    def pattern(*args: Any, **kwargs: Any) -> csr_array:
        g, x = select("sparsity", f, argnums, args, kwargs)
        return pattern_for("sparsity", _traced("sparsity", g, x)[0])

    return pattern


def sparse_jacobian(f: Callable, argnums: Argnums = 0) -> Callable[..., BCOO]:
    """The Jacobian on the pattern of `sparsity`, by one pass for each group of columns or rows.

    >>> J = jax.jit(sparse_jacobian(lambda x: x[:-1] * x[1:]))(jnp.array([1.0, 2.0, 3.0]))
    >>> J.nse, J.todense().tolist()
    (4, [[2.0, 1.0, 0.0], [0.0, 3.0, 2.0]])

    The entries are in row-major order, without repeats. Values must be real.
    """
    check("sparse_jacobian", f)

    @like(f)
    def matrix(*args: Any, **kwargs: Any) -> BCOO:
        g, x = select("sparse_jacobian", f, argnums, args, kwargs)
        return _matrix("sparse_jacobian", g, x)

    return matrix


def sparse_hessian(f: Callable, argnums: Argnums = 0) -> Callable[..., BCOO]:
    """The Hessian of a real scalar function, as the sparse Jacobian of its gradient.

    >>> H = sparse_hessian(lambda x: jnp.sum(x[:-1] * x[1:]))(jnp.zeros(3))
    >>> H.nse, H.todense().tolist()
    (4, [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0], [0.0, 1.0, 0.0]])

    Both triangles are stored. `f` must allow reverse mode.
    """
    check("sparse_hessian", f)

    @like(f)
    def matrix(*args: Any, **kwargs: Any) -> BCOO:
        g, x = select("sparse_hessian", f, argnums, args, kwargs)

        def gradient(x: PyTree) -> Leaves:
            leaves, frame = split(x)
            return jax.grad(lambda leaves: _one_number(g(frame.fill(leaves))))(leaves)

        return _matrix("sparse_hessian", gradient, x)

    return matrix


def _one_number(y: Any) -> Any:
    y = float(y) if type(y) is int else y
    if not is_inexact(y) or jnp.ndim(y) or jnp.iscomplexobj(y):
        raise TypeError(
            f"sparse_hessian: f must return one real floating number, not {describe(y)}"
        )
    return y


def _matrix(who: str, g: Callable, x: PyTree) -> BCOO:
    f, xs, data = _traced(who, g, x)
    plan = plan_for(who, f)
    dtype = jnp.result_type(*(leaf.dtype for leaf in [*f.parameters[0], *f.result]))
    with restated(who):
        values = plan.values(lambda xs: f(xs, data), list(map(jnp.asarray, xs)), dtype)
    entries = values, jnp.asarray(plan.indices)
    return BCOO(entries, shape=plan.pattern.shape, indices_sorted=True, unique_indices=True)


def _is_data(leaf: Any) -> bool:
    """Whether the pattern must hold for other values of this leaf. Python scalars are settings."""
    is_typed = isinstance(leaf, jax.Array | np.ndarray) and is_array(leaf)
    return is_typed or isinstance(leaf, jax.ShapeDtypeStruct)


def _traced(who: str, g: Callable, x: PyTree) -> tuple[Closure, Leaves, Leaves]:
    """`g` on lists of leaves, and its arguments: the floating leaves of `x`, its other arrays."""
    xs, frame = split(x)
    data, settings = split(frame.rest, _is_data)
    _check_real(who, "argument", xs)

    def f(xs: Leaves, data: Leaves) -> Leaves:
        ys, _ = split(g(Frame(frame.tree, frame.taken, settings.fill(data)).fill(xs)))
        _check_real(who, "result", ys)
        return list(map(jnp.asarray, ys))

    with restated(who):
        return stage(f, xs, data), xs, data


def _check_real(who: str, what: str, leaves: Leaves) -> None:
    if not leaves:
        raise ValueError(f"{who}: the {what} of f has no floating leaf")
    if any(jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating) for leaf in leaves):
        raise TypeError(
            f"{who}: complex values are not supported, and the {what} of f has some. "
            "Use a pair of real and imaginary parts."
        )
