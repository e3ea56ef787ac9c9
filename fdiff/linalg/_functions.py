"""The determinant, functions of a Hermitian matrix, projectors and the polar decomposition."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.sparse import JAXSparse
from scipy.sparse import issparse

from fdiff._compile.flaw import Flaw
from fdiff._matrix import singular, spectral
from fdiff._matrix.local import adjoint
from fdiff._tracing.closures import stage
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import is_array
from fdiff.linalg._failures import MatrixError

# A matrix is Hermitian if the rest is within this many roundings of its largest entry. Products
# such as `q @ d @ q.T` leave a few.
_ROUNDINGS = 32

_NOT_FINITE = "a holds NaN or infinity.\nCheck how it is computed."
_NOT_HERMITIAN = (
    "a is not symmetric or Hermitian, to within rounding.\n"
    "If its Hermitian part is meant, pass (a + a.conj().T) / 2."
)


def det(a: Any) -> Array:
    """The determinant, whose derivatives hold at singular matrices too.

    >>> float(jax.grad(lambda s: det(jnp.diag(jnp.array([s, 1, 2, 3]))))(0.0))
    6.0

    Like the other functions of a matrix, it takes a batch in any leading axes.
    """
    return singular.det(_matrices("det", a), call_site())


def funm(g: Callable[[Array], Any], a: Any) -> Array:
    """The scalar function `g` of a symmetric or Hermitian matrix, also at repeated eigenvalues.

    >>> root = lambda s: funm(jnp.sqrt, jnp.array([[4.0, s], [s, 4.0]]))[0, 1]
    >>> float(jax.grad(root)(0.0))
    0.25

    `g` maps a real number to a real or complex one, and may close over differentiated values. It
    must be smooth at each eigenvalue, and may have kinks and jumps between them.
    """
    if not callable(g):
        raise TypeError(f"linalg.funm: g must be a function of one number, not {g!r}")
    a, site = _hermitian("funm", a), call_site()

    def number(x: Array) -> Array:
        if not is_array(y := g(x)) or jnp.ndim(y):
            raise TypeError(f"linalg.funm: g must return one number, not {y!r}")
        return jnp.asarray(y)

    with restated("linalg.funm"):
        staged = stage(number, ShapeDtypeStruct((), jnp.finfo(a.dtype).dtype))
    return _each(lambda a: spectral.function(staged, a, site), a)


def projector(a: Any, k: int) -> Array:
    """The projector onto the eigenvectors of the `k` lowest eigenvalues of a Hermitian matrix.

    >>> print(projector(jnp.diag(jnp.array([2.0, 5.0, 2.0])), 2).diagonal())
    [1. 0. 1.]

    Eigenvalues may repeat on either side. With no gap between the sides, the value is one of many,
    and its derivative raises `NotDifferentiableError`, or is NaN where values are traced.
    """
    a, site = _hermitian("projector", a), call_site()
    if not isinstance(k, Integral) or isinstance(k, bool):
        raise TypeError(f"linalg.projector: k must be a Python integer, not {k!r}")
    if not 0 <= k <= a.shape[-1]:
        raise ValueError(f"linalg.projector: k must be from 0 to {a.shape[-1]}, not {k}")
    return _each(lambda a: spectral.projector(a, int(k), site), a)


def polar(a: Any) -> tuple[Array, Array]:
    """`(u, p)` with `a = u @ p`: `u` has orthonormal columns or rows, and `p` is semidefinite.

    >>> angle = lambda s: polar(jnp.array([[1.0, -s], [0.0, 1.0]]))[0][1, 0]
    >>> float(jax.grad(angle)(0.0))
    0.5

    Singular values may repeat. Below full rank the derivative raises `NotDifferentiableError`, or
    is NaN where values are traced.
    """
    a, site = _matrices("polar", a, square=False), call_site()
    tall = lambda a: _each(lambda a: singular.unitary(a, site), a)
    u = tall(a) if a.shape[-2] >= a.shape[-1] else adjoint(tall(adjoint(a)))
    p = jnp.matmul(adjoint(u), a, precision=lax.Precision.HIGHEST)
    return u, (p + adjoint(p)) / 2


def _each(f: Callable[[Array], Array], a: Array) -> Array:
    for _ in a.shape[:-2]:
        f = jax.vmap(f)
    return f(a)


def unwrapped(x: Any) -> Any:
    """NumPy's integers as floats, if JAX would cut them to 32 bits."""
    is_wide = isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind in "iu"
    return x.astype(float) if is_wide and jax.dtypes.canonicalize_dtype(dtype) != dtype else x


def _matrices(name: str, a: Any, square: bool = True) -> Array:
    if isinstance(a, JAXSparse) or issparse(a):
        raise TypeError(
            f"linalg.{name}: a must be dense, so pass a.todense(). Of a sparse matrix, "
            "linalg.logdet gives the log-determinant and linalg.solve the solutions."
        )
    a = jnp.asarray(unwrapped(a))
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "a square matrix" if square else "a matrix"
        raise ValueError(
            f"linalg.{name}: a must be {kind} or a batch of them, not of shape {a.shape}"
        )
    a = a if jnp.issubdtype(a.dtype, jnp.inexact) else a.astype(float)
    return _refused(name, a, ~jnp.isfinite(a).all((-2, -1), keepdims=True), _NOT_FINITE)


def _hermitian(name: str, a: Any) -> Array:
    fixed = lax.stop_gradient(a := _matrices(name, a))
    largest = lambda a: jnp.abs(a).max((-2, -1), initial=0, keepdims=True)
    rounding = _ROUNDINGS * jnp.finfo(a.dtype).eps * largest(fixed)
    return _refused(name, a, largest(fixed - adjoint(fixed)) > rounding, _NOT_HERMITIAN)


def _refused(name: str, a: Array, where: Array, cause: str) -> Array:
    one = jnp.ones_like(where, a.dtype)
    return a * (one + Flaw(_refusal, (name, cause), site=call_site())(one, where))


def _refusal(site: str, name: str, cause: str) -> Exception:
    return MatrixError(f"linalg.{name} at {site}: {cause}")
