"""The determinant and the polar factor, by way of the singular value decomposition."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from fdiff._device.lanes import when
from fdiff._matrix.local import Local, Need, Point, adjoint, resolution

# Up to this size, JAX's determinant is a sum of products, whose derivatives are right everywhere.
WRITTEN_OUT = 3

_RANK = (
    "linalg.polar at {site} has no derivative: the matrix has a singular value of zero, to within "
    "rounding.\nMove it to full rank, as by adding a small multiple of the identity."
)


def det(a: Array, site: str = "") -> Array:
    """Of matrices in the last two axes."""
    if a.shape[-1] <= WRITTEN_OUT:
        return jnp.linalg.det(a) if a.shape[-1] > 1 else a.prod((-2, -1))
    return jnp.vectorize(partial(_det, site=site), signature="(n,n)->()")(a)


def _det(a: Array, site: str) -> Array:
    fixed = lax.stop_gradient(a)
    both, swaps, order = lax.linalg.lu(fixed)
    odd = (swaps != jnp.arange(len(a), dtype=swaps.dtype)).sum() % 2 == 1
    value = _product(jnp.diagonal(both))
    factors = fixed, both, order, jnp.where(odd, -value, value)
    return Local(_det_polynomial, site=site)(Point(a, [], factors))


def _product(factors: Array, exponent: Array | int = 0) -> Array:
    """Times `2 ** exponent`, with no overflow on the way."""
    powers = jnp.frexp(jnp.abs(factors))[1]
    mantissas = _scaled(factors, -powers)
    # Each mantissa is at least a half, so a float holds the product of a hundred.
    groups = (
        jnp.pad(mantissas, (0, -len(factors) % 100), constant_values=1).reshape(-1, 100).prod(1)
    )
    exponent += powers.sum()
    return _scaled(groups[0], exponent) if len(groups) == 1 else _product(groups, exponent)


def _scaled(x: Array, exponent: Array) -> Array:
    if jnp.iscomplexobj(x):
        return lax.complex(jnp.ldexp(x.real, exponent), jnp.ldexp(x.imag, exponent))
    return jnp.ldexp(x, exponent)


def _det_polynomial(need: Need, change: Array, _: list, factors: tuple) -> Array:
    a, both, order, value = factors
    if not need.degree:
        return value
    if need.degree > 1:
        return value + _det_change(a, change, need.degree)
    # The first derivative, far from a singular matrix, has no need of the slower factorisation.
    rows = jnp.eye(len(a), dtype=a.dtype)[order]
    inverse = solve_triangular(both, solve_triangular(both, rows, lower=True, unit_diagonal=True))
    condition = (jnp.abs(a) * jnp.abs(inverse.T)).sum(1).max()
    clear = (condition < jnp.finfo(a.dtype).eps ** -0.5 * len(a)) & (value != 0)
    return value + (when(~clear, lambda: _cofactors(a), value * inverse.T) * change).sum()


def _balanced(a: Array) -> tuple[Array, ...]:
    """The SVD of `a` with rows and columns scaled by powers of 2; those powers; their total."""
    rows = jnp.frexp(jnp.abs(a).max(1, keepdims=True))[1]
    columns = jnp.frexp(jnp.abs(_scaled(a, -rows)).max(0, keepdims=True))[1]
    u, s, vh = jnp.linalg.svd(_scaled(a, -rows - columns))
    phase = jnp.linalg.slogdet(u @ vh)[0]
    return u, s, vh, phase, rows + columns, rows.sum() + columns.sum()


def _cofactors(a: Array) -> Array:
    u, s, vh, phase, powers, total = _balanced(a)
    shares = jnp.where(s > s[-1], s[-1] / s, 1).astype(a.dtype)
    lead = jnp.frexp(_product(s[:-1], total - (middle := powers.max())))
    cofactors = phase * jnp.conj((u * shares[None]) @ vh) * lead[0].astype(a.dtype)
    return _scaled(cofactors, lead[1] + middle - powers)


def _det_change(a: Array, change: Array, degree: int) -> Array:
    """`det(a + change) - det(a)` to this degree, without dividing by a small singular value.

    No term leaves out more than `degree` singular values. The smallest so many move around a circle
    as large as the next, and the mean over that circle of a polynomial is its value at the centre.
    """
    u, s, vh, phase, powers, total = _balanced(a)
    n, count, wide = len(a), min(degree, len(a)), jnp.result_type(a.dtype, np.complex64)
    unit = s[max(n - count - 1, 0)]
    unit = jnp.where(unit > 0, unit, 1)
    # Where more than `degree` vanish, the product of the large ones is zero.
    large, small = s[: n - count], (s[n - count :] / unit).astype(wide)
    turns = 2 * np.exp(2j * np.pi * np.arange(count + 1) / (count + 1))
    moved = small[None] + jnp.asarray(turns[:, None], wide)
    rest = jnp.broadcast_to(jnp.where(large > 0, large, 1).astype(wide), (count + 1, n - count))
    pivots = jnp.concatenate([rest, moved * unit.astype(wide)], 1)
    change = adjoint(u) @ (change * _scaled(jnp.ones_like(a), -powers)) @ adjoint(vh)
    # Newton's identities give the terms of det(I + x) from the traces of the powers of x.
    x = change.astype(wide)[None] / pivots[:, :, None]
    traces, terms, power = [], [jnp.ones(count + 1, wide)], x
    for k in range(1, count + 1):
        traces.append(jnp.trace(power, axis1=1, axis2=2))
        products = [(-1) ** i * terms[k - 1 - i] * traces[i] for i in range(k)]
        terms.append(jnp.stack(products).mean(0))
        power = power @ x
    mean = (moved.prod(1) * sum(terms[1:])).mean() * phase.astype(wide)
    size = _product(jnp.append(large, jnp.full(count, unit)), total).astype(a.dtype)
    return size * (mean if jnp.iscomplexobj(a) else mean.real)


def unitary(a: Array, site: str) -> Array:
    """The polar factor of a matrix with at least as many rows as columns."""
    u, s, vh = jnp.linalg.svd(lax.stop_gradient(a), full_matrices=False)
    regular = ~(s <= resolution(s)).any()
    return Local(_unitary, _RANK, site=site)(Point(a, [], (u, s.astype(a.dtype), vh), regular))


def _unitary(need: Need, change: Array, _: list, factors: tuple) -> Array:
    """Newton's method with the Jacobian at the point, which gains one order in each round.

    In the right singular vectors' basis, `r` is to be orthonormal and to leave a Hermitian factor.
    """
    u, s, vh = factors
    if not need.degree:
        return u @ vh
    change, sums, tall = change @ adjoint(vh), s[:, None] + s[None], u.shape[0] > u.shape[1]
    skew = lambda m: m - adjoint(m)
    outside = lambda x: (x - u @ (adjoint(u) @ x)) / s[None] if tall else 0
    r = u + u @ (skew(adjoint(u) @ change) / sums) + outside(change)

    def improved(_: Array, r: Array) -> Array:
        a = u * s[None] + change
        p, stretch = adjoint(r) @ a, (jnp.eye(len(s), dtype=s.dtype) - adjoint(r) @ r) / 2
        turn = (skew(p) + stretch * (s[None] - s[:, None])) / sums
        return r + u @ (stretch + turn) + outside(a - r @ p)

    return (lax.fori_loop(1, need.degree, improved, r) if need.degree > 1 else r) @ vh
