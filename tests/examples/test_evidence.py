"""The Laplace evidence on raw data in float32, against NumPy and SciPy in float64."""

import contextlib

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from scipy.optimize import brentq
from scipy.special import expit

from examples import evidence
from experiments.rounding import rounded_products


def log_evidence(log_precision):
    x, y, precision = evidence.features, evidence.labels, np.exp(log_precision)
    w = np.zeros(x.shape[1])
    for _ in range(30):
        p = expit(x @ w)
        hessian = x.T * (p * (1 - p)) @ x + precision * np.eye(w.size)
        step = np.linalg.solve(hessian, x.T @ (p - y) + precision * w)
        w -= step
    assert abs(step).max() < 1e-9
    loss = np.sum(np.logaddexp(0, x @ w) - y * (x @ w)) + precision * w @ w / 2
    return -loss - np.linalg.slogdet(hessian / precision)[1] / 2


def slope(at, step=1e-3):
    return (log_evidence(at + step) - log_evidence(at - step)) / (2 * step)


@pytest.mark.parametrize("products", ["float32", "tf32"])
@pytest.mark.sweep
def test_the_slope_and_the_best_prior(products, tmp_path, float32):
    path = tmp_path / "plot.png"
    with rounded_products(products) if products == "tf32" else contextlib.nullcontext():
        found, best = evidence.main(path)
    assert found == pytest.approx(slope(0.0), rel=1e-3)
    assert best == pytest.approx(brentq(slope, -8, 0), abs=1e-2)
    assert imread(path)[..., :3].std() > 0


@pytest.mark.parametrize("products", ["float32", "tf32"])
def test_the_value_and_the_slope_from_a_weak_prior_to_a_strong_one(products, float32):
    logs = np.linspace(-6, 6, 13)
    with rounded_products(products) if products == "tf32" else contextlib.nullcontext():
        both = jax.jit(jax.value_and_grad(evidence.log_evidence))
        values, slopes = np.transpose([both(at) for at in logs])
    np.testing.assert_allclose(values, list(map(log_evidence, logs)), rtol=1e-4)
    np.testing.assert_allclose(slopes, list(map(slope, logs)), rtol=3e-3)
