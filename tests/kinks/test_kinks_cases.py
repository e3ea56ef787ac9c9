"""Functions that have a derivative where their pieces meet, and some that do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu

from fdiff import kinks
from tests.support import derivative, is_loud, mode_mixes

DATA = np.array([1.0, np.nan, 4.0])
ORIGIN, ONES = np.zeros(2), np.ones(2)


def softplus(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def sinc(x):
    s = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.sin(s) / s)


def scaled_norm(v):
    a, b = jnp.abs(v[0]), jnp.abs(v[1])
    w = jnp.maximum(a, b)
    return jnp.where(w == 0, 0, w * jnp.sqrt((a / w) ** 2 + (b / w) ** 2))


def every_mix(f, order):
    """One function that returns the derivatives of `f`, resolved, in every mix of modes."""
    resolved = kinks.resolve(f)
    return lambda x: [derivative(resolved, modes)(x) for modes in mode_mixes(order)]


FIRST = {
    "identity": (lambda x: relu(x) - relu(-x), 0.0, 1),
    "softplus": (softplus, 0.0, 0.5),
    "masked root": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), -1.0, 0),
    "missing data": (lambda w: jnp.where(jnp.isnan(DATA), 0, (w - DATA) ** 2).sum(), 2.0, -2),
    "special case": (lambda x: jnp.where(x == 0, 0, 2 * x), 0.0, 2),
    "squared special case": (lambda x: jnp.where(x * x == 0, 0, 2 * x), 0.0, 2),
    "quartic": (lambda v: jnp.sqrt(v[0] ** 4 + v[1] ** 4), ORIGIN, [0, 0]),
    "squared norm": (lambda v: jnp.linalg.norm(v) ** 2, ORIGIN, [0, 0]),
    "sorted sum": (lambda v: jnp.sort(v).sum(), ONES, [1, 1]),
    "extremes": (lambda v: v.max() + v.min(), ONES, [1, 1]),
    "scaled norm, tied": (scaled_norm, ONES, ONES / np.sqrt(2)),
    "scaled norm, on an axis": (scaled_norm, np.array([2.0, 0.0]), [1, 0]),
    "masks as factors": (lambda x: (x > 0) * x + (x < 0) * x, 0.0, 1),
    "sign": (lambda x: jnp.sign(x) * jnp.abs(x), 0.0, 1),
    "whole and fraction": (lambda x: jnp.floor(-x) + (-x) % 1, 2.0, -1),
    "clipped pole": (lambda x: jnp.maximum(jnp.log(x), -5) + x, 0.0, 1),
    "dead unit": (lambda x: jnp.where(relu(x - 1) > 0, 7, 3 * x), 0.0, 3),
    "argmax": (lambda v: v[v.argmax()] + v[v.argmin()], ONES, [1, 1]),
    "argsort": (lambda v: v[v.argsort()][1] + v.min(), ONES, [1, 1]),
    "half power": (lambda v: ((v**2).sum() ** 0.5) ** 2, ORIGIN, [0, 0]),
    "rounded joint": (lambda x: jnp.where(x <= 0.1, 5 * x * x, x - 0.05) - 0.05, 0.1, 1),
    "copysign": (lambda x: jnp.copysign(jnp.abs(x), 0 - x), 0.0, -1),
    "hypot": (lambda v: jnp.hypot(v[0], v[1]) ** 2, ORIGIN, [0, 0]),
    "JAX's sinc": (lambda x: jnp.sinc(x) + x, 0.0, 1),
}
SECOND = {
    "softplus": (softplus, 0.0, 0.25),
    "masked root": (lambda x: jnp.where(x > 0, jnp.sqrt(x), x**3), -1.0, -6),
    "zero cotangent": (lambda x: jnp.where(x < 1, jnp.expm1(x) ** 2, jnp.log(x)), 0.0, 2),
    "tangent pieces": (lambda x: jnp.maximum(0, x * x) + jnp.abs(-x * x), 0.0, 4),
}
# These have a derivative of this order, which the pieces on each side of the tie do not show.
BEYOND_REACH = {
    "sinc, first": (sinc, 0.0, 1),
    "sinc, second": (sinc, 0.0, 2),
    "squared norm": (lambda v: jnp.linalg.norm(v) ** 2, ORIGIN, 2),
    "cosine of norm": (lambda v: jnp.cos(jnp.linalg.norm(v)), ORIGIN, 2),
    "flat tie": (lambda x: jnp.where(x**3 > 0, 2 * x, 0) + jnp.where(x > 0, 0, 2 * x), 0.0, 1),
    "cubic tie": (lambda x: relu(x**3) - relu(-(x**3)), 0.0, 3),
    "squared root": (lambda x: jnp.sqrt(x) ** 2, 0.0, 1),
}
LOUD = {
    "root": jnp.sqrt,
    "selected root": lambda x: jnp.where(x >= 0, jnp.sqrt(x), jnp.sqrt(-x)),
    "spike": lambda x: jnp.where(x == 0, 1, x),
    "sign": jnp.sign,
}


@pytest.mark.parametrize(("f", "x", "expected"), FIRST.values(), ids=FIRST)
def test_first_derivative(f, x, expected):
    both = lambda x: (kinks.resolve(f)(x), f(x), every_mix(f, 1)(x))
    value, plain, slopes = jax.jit(both)(x)
    assert value == plain
    for slope in slopes:
        np.testing.assert_allclose(slope, expected, atol=1e-14)


@pytest.mark.parametrize("name", ["identity", "masked root", "special case", "extremes"])
def test_first_derivative_without_jit(name):
    f, x, expected = FIRST[name]
    for slope in every_mix(f, 1)(x):
        np.testing.assert_allclose(slope, expected)


@pytest.mark.parametrize(("f", "x", "expected"), SECOND.values(), ids=SECOND)
def test_second_derivative(f, x, expected):
    np.testing.assert_allclose(jax.jit(every_mix(f, 2))(x), expected)


@pytest.mark.parametrize(("f", "x", "order"), BEYOND_REACH.values(), ids=BEYOND_REACH)
def test_a_derivative_beyond_reach_is_nan(f, x, order):
    resolved = kinks.resolve(f)
    mixes = ["f" * order, "r" * order]
    for result in jax.jit(lambda x: [derivative(resolved, modes)(x) for modes in mixes])(x):
        assert np.isnan(result).all()


@pytest.mark.parametrize("f", LOUD.values(), ids=LOUD)
def test_loud(f):
    value, slopes = jax.jit(lambda x: (kinks.resolve(f)(x), every_mix(f, 1)(x)))(0.0)
    assert value == f(0.0)
    assert all(is_loud(lambda slope=slope: slope) for slope in slopes)
