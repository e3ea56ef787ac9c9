"""A hyperparameter's gradient through a fixed budget of steps."""

import jax
import numpy as np
import pytest

from examples import weight_decay


def test_the_hypergradient_through_adam_agrees_with_retraining():
    both = jax.jit(jax.value_and_grad(weight_decay.validation_error))
    at = np.log(0.02)
    retrained = (both(at + 0.01)[0] - both(at - 0.01)[0]) / 0.02
    # The example damps its linear solve, which biases the slope by a few percent.
    assert both(at)[1] == pytest.approx(float(retrained), rel=0.1)
