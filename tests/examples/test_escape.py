"""The physics-informed example, beside the radial equation's solution by SciPy."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import gamma, gammainc

from examples import escape


def exact(radius):
    n, k = escape.DIMENSION, escape.STIFFNESS
    inside = lambda s: (2 / k) ** (n / 2) * gamma(n / 2) * gammainc(n / 2, k * s * s / 2) / 2
    return quad(lambda s: np.exp(k * s * s / 2) * s ** (1 - n) * inside(s), radius, 1)[0]


@pytest.mark.sweep
def test_the_network_learns_the_mean_time(float32):
    radii, times = escape.main(path=None)
    np.testing.assert_allclose(times, list(map(exact, radii)), atol=0.02 * exact(0))
