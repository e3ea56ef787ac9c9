"""Functions of a Hermitian matrix, and its spectral projectors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._matrix.differences import tables
from fdiff._matrix.local import Local, Need, Point, adjoint, resolution
from fdiff._taylor.nested import OrderError
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.scattered import scattered

# A derivative of order k from the second on holds n ** (k + 1) numbers, and may hold this many.
MAX_ENTRIES = 2**25
# The share of their size by which parameters move, to see how smooth the function is near them.
_NUDGE = 0.1
# An eigenvalue is in doubt by this many roundings of its terms. Within that, it is taken for zero,
# or for a number of this many binary digits.
_ROUNDINGS, _DIGITS = 4, 8

_NO_GAP = (
    "linalg.projector at {site} has no derivative: the last eigenvalue that it keeps equals the "
    "next, to within rounding.\nChoose a k with a gap after it, or use funm with a smooth step."
)


class Spectrum(NamedTuple):
    """With a function `(x, parameters)` of all eigenvalues, if there is one."""

    values: Array
    vectors: Array
    g: Closure | None = None


def _spectrum(a: Array) -> Spectrum:
    return Spectrum(*jnp.linalg.eigh(lax.stop_gradient(a)))


def _snapped(a: Array, found: Spectrum) -> Spectrum:
    """Rounding must not move an eigenvalue off a pole or a branch point, such as 0 or 1.

    The doubt is each eigenvalue's own, so that the small ones of a graded matrix are left alone.
    """
    x, q, _ = found
    times = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    size = abs(a).max(initial=jnp.finfo(x.dtype).tiny)
    terms = (abs(q) ** 2 * times((abs(a) / size) ** 2, abs(q) ** 2)).sum(0) ** 0.5 * size
    miss = abs((q.conj() * times(a, q)).sum(0).real - x)
    doubt = 2 * miss + _ROUNDINGS * jnp.finfo(x.dtype).eps * terms
    # Not `reduce_precision`, which would tell a solver that the function has only so many digits.
    fraction, power = jnp.frexp(x)
    short = jnp.ldexp(jnp.round(fraction * 2**_DIGITS), power - _DIGITS)
    x = jnp.where(abs(x) <= doubt, 0, jnp.where(abs(x - short) <= doubt, short, x))
    # Neighbours may have changed places.
    return Spectrum(x[order := jnp.argsort(x)], q[:, order])


def function(g: Closure, a: Array, site: str) -> Array:
    """`g` maps one real number."""
    found = _snapped(lax.stop_gradient(a), _spectrum(a))
    dtype = jnp.result_type(a.dtype, g.result.dtype)
    each = lambda x, p: jax.vmap(Closure(g.program, p))(x).astype(dtype)
    g_of = stage(each, found.values, list(g.consts))
    factors = Spectrum(found.values, found.vectors.astype(dtype), g_of)
    return Local(_function, site=site)(Point(a.astype(dtype), list(g.consts), factors))


def _function(need: Need, change: Array, parameters: list[Any], spectrum: Spectrum) -> Array:
    """Daleckii and Krein's: term `k` sums divided differences over paths of `k` changes."""
    x, q, g = spectrum
    assert g is not None
    own: Callable = lambda x: g(x, parameters)
    value = (q * own(x)[None]) @ adjoint(q)
    if not need.degree or not len(x):
        return value
    if need.degree > 1 and len(x) ** (need.degree + 1) > MAX_ENTRIES:
        raise OrderError(
            f"linalg.funm: a derivative of order {need.degree} of a matrix of size {len(x)} needs "
            f"{len(x)} ** {need.degree + 1} numbers, more than {MAX_ENTRIES:,}.\n"
            "Ask for a lower order."
        )
    moved = [_nudged(p) if i in need.moving else p for i, p in enumerate(parameters)]
    twin = (lambda x: g(x, lax.stop_gradient(moved))) if need.moving else None
    change, total = adjoint(q) @ change @ q, jnp.zeros_like(change)
    for table in tables(own, twin, x, need.degree):
        paths = table * jnp.expand_dims(change, range(2, table.ndim))
        while paths.ndim > 2:
            paths = (paths * jnp.expand_dims(change, (0, *range(3, paths.ndim)))).sum(1)
        total += paths
    return value + q @ total @ adjoint(q)


def _nudged(p: Array) -> Array:
    shares = _NUDGE * abs(scattered(p))
    return p + jnp.where(p == 0, 1, p) * jnp.asarray(shares, jnp.result_type(p))


def projector(a: Array, k: int, site: str) -> Array:
    found = _spectrum(a)
    x = found.values
    regular = ~(x[k] - x[k - 1] <= resolution(x)[0]) if 0 < k < len(x) else jnp.bool(True)
    factors = x[:k], x[k:], found.vectors
    return Local(_projector, _NO_GAP, site=site)(Point(a, [], factors, regular))


def _projector(need: Need, change: Array, _: list, factors: tuple) -> Array:
    """The subspace is the graph of a matrix, and each round gives that one more order.

    So is the adjoint's, which differs if the change is not Hermitian.
    """
    low, high, q = factors
    k, kept = len(low), q[:, : len(low)]
    if not need.degree:
        return kept @ adjoint(kept)
    gaps, change = (low[None] - high[:, None]).astype(q.dtype), adjoint(q) @ change @ q
    repeat = lambda f, x, count: lax.fori_loop(0, count, lambda _, x: f(x), x) if count else x

    def slope(c: Array) -> Array:
        bent = lambda s: c[k:, :k] + c[k:, k:] @ s - s @ (c[:k, :k] + c[:k, k:] @ s)
        return repeat(lambda s: bent(s) / gaps, c[k:, :k] / gaps, need.degree - 1)

    right, left = jax.vmap(slope)(jnp.stack([change, adjoint(change)]))
    basis = kept + q[:, k:] @ right
    # The inverse of the two bases' Gram matrix, by Neumann's series.
    shrunk = partial(lambda overlap, x: basis - x @ overlap, adjoint(left) @ right)
    return repeat(shrunk, basis, need.degree // 2) @ adjoint(kept + q[:, k:] @ left)
