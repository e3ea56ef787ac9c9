"""`solve` and `logdet`. A matrix is factored, and any other linear system is posed as a root."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.sparse import BCOO, BCSR, JAXSparse
from scipy.sparse import issparse

from fdiff._errors import Status
from fdiff._solve.entry import Options, check_options, solved
from fdiff._solve.solution import SolveInfo
from fdiff._solve.tolerance import Tolerance
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_finite, is_inexact, promote
from fdiff.linalg._dense import Dense
from fdiff.linalg._direct import LogDet, Matrix, Solve
from fdiff.linalg._failures import SINGULAR
from fdiff.linalg._functions import unwrapped
from fdiff.linalg._sparse import Sparse

# Keywords that mean something only to a search.
_SEARCHING = "bounds", "linear_solve", "precondition"
# A determinant may be off by this share in any dtype: it is nothing to a log-likelihood.
_DETERMINANT = 1e-4


def solve(a: Any, b: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]) -> PyTree:
    """An `x` like `b` with `a x = b`. It fails as `root` does.

    >>> print(solve(jnp.array([[2.0, 1.0], [0.0, 4.0]]), jnp.array([4.0, 8.0])))
    [1. 2.]
    >>> print(solve(lambda x: 3 * x - jnp.roll(x, 1), jnp.ones(3)).round(8))
    [0.5 0.5 0.5]

    A matrix is factored once, for the value and all its derivatives.

    Args:
        a: A square matrix, dense or sparse, or a linear function from pytrees like `b` to such.
        b: For a matrix, a vector or a matrix of right-hand sides.
        eq: Further equations, which pick one solution of a singular system.
        **options: As for `root`, but for `has_aux`.
    """
    if unknown := [k for k in options if k == "has_aux" or k not in Options.__annotations__]:
        raise TypeError(f"linalg.solve: unknown keyword {unknown[0]!r}")
    if callable(a):
        return _searched(a, b, eq, options)
    a, b = _array(a), jnp.asarray(unwrapped(b))
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape != (len(b),) * 2:
        raise ValueError(
            f"linalg.solve: a must be square, with as many rows as the vector or matrix b, but "
            f"their shapes are {a.shape} and {b.shape}. Use vmap for a batch."
        )
    b = b.astype(dtype := jnp.result_type(a.dtype, b, float))
    if not b.size:
        return b
    direct = options.get("method") in (None, "newton", "newton-sparse")
    direct = direct and eq is None and all(options.get(key) is None for key in _SEARCHING)
    if not (direct and options.get("isolated", True) and options.get("check", True)):
        return _searched(lambda x: a.astype(dtype) @ x, b, eq, options)
    check_options("linalg.solve", dict(options))
    dense = options.get("method") == "newton" and isinstance(a, BCOO)
    matrix = _matrix(a.todense() if dense else a, dtype, definite=False)
    tolerances, masked = _tolerances(matrix, options.get("rtol")), bool(options.get("full_output"))
    solver = Solve("linalg.solve", *tolerances, masked=masked, site=call_site())
    rows = b.reshape(len(b), -1).T.astype(matrix.values.dtype)
    like_b = lambda x: x.T.reshape(b.shape).astype(x.real.dtype if x.dtype != rows.dtype else dtype)
    x, *outcome = solver(matrix, np.float32(1), rows)
    if not solver.masked:
        return like_b(x)
    info = _info(solver.limit, *lax.stop_gradient((matrix, rows, x)), *outcome)
    return like_b(x), replace(info, error=like_b(info.error))


def logdet(a: Any, *, rtol: float | None = None) -> Array:
    """The log-determinant of a symmetric positive definite matrix, dense or sparse.

    >>> from jax.experimental.sparse import BCOO
    >>> places = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> f = lambda s: logdet(BCOO((jnp.array([s, 1, 1, s]), places), shape=(2, 2)))
    >>> round(float(jax.grad(f)(3.0)), 8)  # of log(s² - 1)
    0.75

    Any other matrix is an error, or NaN where values are traced. `rtol` is the relative error of
    the determinant that is accepted. A dense `a` may be a batch, in any leading axes.
    """
    a, site = _array(a), call_site()
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or (isinstance(a, BCOO) and a.ndim > 2):
        raise ValueError(f"linalg.logdet: a must be a square matrix, not of shape {a.shape}")
    if jnp.issubdtype(dtype := jnp.result_type(a.dtype, float), jnp.complexfloating):
        raise TypeError("linalg.logdet: complex matrices are not supported; use linalg.det")
    check_options("linalg.logdet", {"rtol": rtol})
    if not a.shape[-1]:
        return jnp.zeros(a.shape[:-2], dtype)
    if a.ndim > 2:
        return jax.vmap(lambda a: logdet(a, rtol=rtol))(a)
    matrix = _matrix(a, dtype, definite=True)
    tolerances = _tolerances(matrix, rtol, _DETERMINANT)
    return LogDet("linalg.logdet", *tolerances, site=site)(matrix)[0].astype(dtype)


def _array(a: Any) -> Any:
    """An array, or a `BCOO`."""
    if issparse(a := unwrapped(a)):
        return BCOO.from_scipy_sparse(a)
    if isinstance(a, JAXSparse) and not isinstance(a, BCOO | BCSR):
        raise TypeError(f"linalg: a sparse matrix must be a BCOO or a BCSR, not {a!r}")
    return a.to_bcoo() if isinstance(a, BCSR) else a if isinstance(a, BCOO) else jnp.asarray(a)


def _matrix(a: Any, dtype: Any, definite: bool) -> Matrix:
    dtype = np.promote_types(dtype, np.float32)
    if not isinstance(a, BCOO):
        return Dense.of(a.astype(dtype), definite)
    a = a.update_layout(n_batch=0, n_dense=0) if a.n_batch or a.n_dense else a
    return Sparse(a.data.astype(dtype), a.indices.astype(np.int32), a.shape[0])


def _tolerances(a: Matrix, rtol: Any, least: float = 0) -> tuple[float, float]:
    """The aim and the limit of the error. By default they are those of the solvers."""
    default = Tolerance(float(np.finfo(a.values.dtype).eps))
    return (default.rtol, max(default.loose, least)) if rtol is None else (float(rtol),) * 2


def _info(limit: float, a: Matrix, b: Array, x: Array, errors: Any, converged: Any) -> SolveInfo:
    causes = [converged, ~is_finite((a.values, b)) | (errors <= limit).all()]
    causes.append((errors < SINGULAR).all())
    statuses = [Status.CONVERGED, Status.NON_FINITE, Status.STALLED]
    status = jnp.select(causes, statuses, Status.SINGULAR).astype(np.int32)
    residual = abs(a.times(x, False) - b).max()
    # The relative error is that of the largest component, and the rest are rounded too.
    error = errors * abs(x).max(1, keepdims=True) + abs(x) * np.finfo(x.dtype).eps
    return SolveInfo(
        converged, status, jnp.int32(1), residual, jnp.where(converged, error, jnp.inf)
    )


def _searched(apply: Callable, b: PyTree, eq: Callable | None, options: Options) -> PyTree:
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
