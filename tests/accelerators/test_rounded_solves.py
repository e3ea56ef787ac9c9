"""Solves whose matrix products round as an accelerator's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fdiff import argmin, fixed_point, least_squares, root

_random = np.random.default_rng(0)
W, X = (
    np.float32(0.9 * _random.normal(size=(64, 64)) / 8),
    np.float32(_random.normal(size=(32, 64))),
)
LEFT, RIGHT = (np.linalg.qr(_random.normal(size=(8, 8)))[0] for _ in range(2))
with_condition = lambda condition: np.float32(LEFT * np.geomspace(1, 1 / condition, 8) @ RIGHT)


def _assert_near(got, expected, share):
    assert_allclose(got, expected, rtol=0, atol=share * np.abs(expected).max())


def _layer_by_numpy():
    """The equilibrium, and the gradient of its sum in the weights."""
    z, adjoint = np.zeros((2, *X.shape))
    for _ in range(300):
        z = np.tanh(z @ W + X)
    for _ in range(300):
        adjoint = (1 + adjoint @ W.T) * (1 - z**2)
    return z, z.T @ adjoint


def _check_layer(product, share, **options):
    def total(w):
        z = fixed_point(lambda z: jnp.tanh(product(z, w) + X), jnp.zeros_like(X), **options)
        return z.sum(), z

    slope, z = jax.jit(jax.grad(total, has_aux=True))(W)
    for got, expected in zip((z, slope), _layer_by_numpy()):
        _assert_near(got, expected, share)


def test_an_equilibrium_layer_by_default(rounded):
    _check_layer(jnp.matmul, 1e-4)


@pytest.mark.sweep
def test_an_equilibrium_layer_left_to_the_device(rounded):
    _check_layer(jnp.matmul, 10 * rounded, precision="default")


@pytest.mark.sweep
def test_an_equilibrium_layer_in_bfloat16(float32):
    half = lambda a: a.astype(jnp.bfloat16)
    _check_layer(lambda z, w: (half(z) @ half(w)).astype(z.dtype), 10 * 2.0**-7)


def test_an_ill_conditioned_system(rounded):
    matrix, b = with_condition(3e3), np.ones(8, np.float32)
    total = lambda b, **options: root(lambda x: matrix @ x - b, jnp.zeros(8), **options).sum()
    expected = np.linalg.solve(np.float64(matrix).T, np.ones(8))
    _assert_near(jax.jit(jax.grad(total))(b), expected, 1e-3)
    coarse = jax.jit(jax.grad(lambda b: total(b, precision="default")))(b)
    assert np.isnan(coarse).all() or np.allclose(coarse, expected, rtol=1e-2)


@pytest.mark.parametrize("solver", ["root", "least_squares", "argmin"])
def test_a_batch_of_solves(rounded, solver):
    matrix, bs = with_condition(10), X[:, :8]

    def total(b):
        misfit = lambda x: matrix @ x - b
        if solver == "argmin":
            return argmin(lambda x: (misfit(x) ** 2).sum(), jnp.zeros(8)).sum()
        return {"root": root, "least_squares": least_squares}[solver](misfit, jnp.zeros(8)).sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(bs)
    expected = np.linalg.solve(np.float64(matrix).T, np.ones(8))
    _assert_near(values, bs @ expected, 1e-4)
    _assert_near(slopes, np.broadcast_to(expected, bs.shape), 1e-4)
