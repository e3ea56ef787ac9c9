"""The examples of training, at a small size, in float32 and with products rounded to TF32."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import lambertw

from examples import cleaning, equilibrium, posterior, sinkhorn
from experiments.rounding import rounded_products


@pytest.fixture(params=["float32", "tf32"], autouse=True)
def products(request, float32):
    with rounded_products("tf32") if request.param == "tf32" else contextlib.nullcontext():
        yield


@pytest.mark.sweep
def test_the_equilibrium_classifier_learns_the_digits():
    assert equilibrium.main(steps=250, width=32) >= 0.9


def test_cleaning_finds_the_wrong_labels():
    accuracies, caught = cleaning.main(rows=200, rounds=15)
    assert caught > 0.9
    assert accuracies[-1] > accuracies[0] + 0.1


def _transport_cost(x, y):
    cost = ((x[:, None] - y) ** 2).sum(-1)
    kernel, u = np.exp(-cost / sinkhorn.EPSILON), np.ones(len(x))
    for _ in range(20_000):
        u = 1 / (kernel @ (v := 1 / (u @ kernel)))
    return (u[:, None] * kernel * v * cost).sum() / len(x)


@pytest.mark.sweep
def test_the_sinkhorn_loss_has_the_slope_of_its_finite_difference():
    x, y = map(np.float64, clouds := sinkhorn.clouds(40))
    value, slope = jax.jit(jax.value_and_grad(sinkhorn.transport_cost))(*clouds)
    step = 1e-5 * np.random.default_rng(1).normal(size=x.shape)
    change = (_transport_cost(x + step, y) - _transport_cost(x - step, y)) / 2
    assert_allclose([value, (slope * step).sum()], [_transport_cost(x, y), change], rtol=1e-3)
    history = sinkhorn.main(n=40, steps=8)
    assert history[-1] < history[0] / 2


def test_the_posterior_matches_its_quadrature():
    heats, grid = posterior.main(draws=1000), np.linspace(0, 1 / np.e, 2000, endpoint=False)
    misfit = (-lambertw(-grid).real[:, None] - posterior.READINGS) / posterior.NOISE
    density = np.exp(-(misfit**2).sum(1) / 2)
    mean = np.average(grid, weights=density)
    spread = np.average((grid - mean) ** 2, weights=density) ** 0.5
    assert heats.max() < 1 / np.e
    assert_allclose([heats.mean(), heats.std()], [mean, spread], atol=spread / 4)
