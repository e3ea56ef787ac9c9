"""Whole problems: published hard ones, and a tuned network."""

import jax
import numpy as np
import pytest

import fdiff
from examples import weight_decay
from experiments.mgh_problems import MINIMA, PROBLEMS


@pytest.mark.parametrize(
    "name", ["Powell badly scaled", "Brown badly scaled", "Meyer", "Powell singular", "Wood"]
)
def test_published_minima(name):
    residuals, start = PROBLEMS[name]
    f = lambda x: (residuals(x) ** 2).sum()
    assert f(fdiff.argmin(f, start)) == pytest.approx(MINIMA[name][0], rel=1e-5, abs=1e-18)


def test_the_hypergradient_through_adam_agrees_with_retraining():
    both = jax.jit(jax.value_and_grad(weight_decay.validation_error))
    at = np.log(0.02)
    retrained = (both(at + 0.01)[0] - both(at - 0.01)[0]) / 0.02
    # The example damps its linear solve, which biases the slope by a few percent.
    assert both(at)[1] == pytest.approx(float(retrained), rel=0.1)
