"""The verdict as a pure function of the evidence."""

import jax.numpy as jnp
import numpy as np
import pytest

from fdiff import Status
from fdiff._linalg.vector import Vector
from fdiff._solve.verdict import Evidence, Tolerance, judge

DEFAULT = Tolerance(float(np.finfo(np.float32).eps))
GOOD = {
    "x": [100.0, 1e-6],
    "unit": [100.0, 1e-6],
    "reach": [100.0, 1e-6],
    "error": [1e-3, 1e-11],
    "condition": 1e4,
    "contraction": 0.01,
    "variation": 0.0,
    "sensitivity": 0.0,
    "enclosed": False,
    "singular": False,
    "convex": True,
    "finite": True,
    "out_of_steps": False,
}


def verdict(tolerance=DEFAULT, **changes):
    wrap = lambda v: Vector([jnp.array(v)]) if isinstance(v, list) else jnp.array(v)
    return judge(Evidence(**{k: wrap(v) for k, v in (GOOD | changes).items()}), tolerance)


@pytest.mark.parametrize(
    ("changes", "status", "regular"),
    [
        ({}, Status.CONVERGED, True),
        ({"out_of_steps": True}, Status.CONVERGED, True),
        ({"error": [0.0, 1e-8]}, Status.STALLED, False),
        ({"error": [np.nan, 0.0]}, Status.STALLED, False),
        ({"error": [1.0, 0.0], "out_of_steps": True}, Status.MAX_STEPS, False),
        ({"contraction": 0.5}, Status.STALLED, False),
        ({"contraction": np.nan}, Status.STALLED, False),
        ({"contraction": 0.5, "enclosed": True}, Status.CONVERGED, False),
        ({"sensitivity": 0.1}, Status.CONVERGED, False),
        ({"convex": False}, Status.WRONG_CURVATURE, False),
        ({"contraction": np.inf, "finite": False}, Status.NON_FINITE, False),
    ],
)
def test_status(changes, status, regular):
    found = verdict(**changes)
    assert (found.status, found.regular) == (status, regular)


def test_noise_passes_only_if_nothing_has_amplified_it():
    noisy = {"error": [0.0, 1e-7], "condition": 10.0}
    assert verdict(**noisy).status == Status.CONVERGED
    assert verdict(**noisy, variation=0.5).status == Status.STALLED
    assert verdict(**noisy | {"condition": 1e4}).status == Status.STALLED


def test_a_given_tolerance_is_binding():
    assert verdict(Tolerance(DEFAULT.eps, 1e-6, 0.0)).status == Status.STALLED
    assert verdict(Tolerance(DEFAULT.eps, 1e-4, 0.0)).status == Status.CONVERGED


def test_accuracy_is_that_of_the_worst_component():
    assert verdict(error=[1e-3, 1e-8]).accuracy == pytest.approx(1e-2, rel=0.05)
