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
    return Spectrum(*jnp.linalg.eigh(lax.stop_gradient(a), symmetrize_input=False))


def function(g: Closure, a: Array, site: str) -> Array:
    """`g` maps one real number."""
    found, dtype = _spectrum(a), jnp.result_type(a.dtype, g.result.dtype)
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
    """The subspace is the graph of a matrix `slope`, and each round gives that one more order."""
    low, high, q = factors
    k, kept = len(low), q[:, : len(low)]
    if not need.degree:
        return kept @ adjoint(kept)
    gaps, change = (low[None] - high[:, None]).astype(q.dtype), adjoint(q) @ change @ q
    slope = change[k:, :k] / gaps
    repeat = lambda f, x, count: lax.fori_loop(0, count, lambda _, x: f(x), x) if count else x
    bent = lambda s: change[k:, :k] + change[k:, k:] @ s - s @ (change[:k, :k] + change[:k, k:] @ s)
    slope = repeat(lambda s: bent(s) / gaps, slope, need.degree - 1)
    basis = kept + q[:, k:] @ slope
    # The inverse of the basis's Gram matrix, by Neumann's series.
    shrunk = partial(lambda overlap, x: basis - x @ overlap, adjoint(slope) @ slope)
    return repeat(shrunk, basis, need.degree // 2) @ adjoint(basis)
