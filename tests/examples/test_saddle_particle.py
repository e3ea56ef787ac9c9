"""The two classic benchmarks of nested derivatives, as the examples write them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from examples.descent import MODES
from examples.particle import particle, particle_by_solvers
from examples.saddle import saddle, saddle_by_solvers
from tests.support import mode_mixes


@pytest.mark.parametrize("pair", mode_mixes(2))
def test_saddle(pair):
    found = jax.jit(lambda start: saddle(start, *map(MODES.get, pair)))((1.0, 1.0))
    assert_allclose(found, [8.246324826140356e-06] * 4, rtol=1e-10)


@pytest.mark.parametrize("pair", mode_mixes(2))
def test_particle(pair):
    found = jax.jit(lambda w: particle(w, *map(MODES.get, pair)))(0.0)
    assert_allclose(found, [0.2071918746486116], rtol=1e-10)


@pytest.mark.sweep
def test_saddle_by_solvers():
    assert_allclose(jax.jit(saddle_by_solvers)((1.0, 1.0)), np.zeros(4), atol=1e-10)


@pytest.mark.sweep
def test_particle_by_solvers_hits_the_origin():
    charges = np.array([[10, 10 - float(jax.jit(particle_by_solvers)(0.0))], [10, 0]])
    force = lambda x: sum(d / np.linalg.norm(d) ** 3 for d in x - charges)
    ground = lambda t, y: y[1]
    ground.terminal = True
    rates = lambda t, y: [*y[2:], *force(y[:2])]
    path = solve_ivp(rates, (0, 1e3), [0, 8, 0.75, 0], events=ground, rtol=1e-10, atol=1e-10)
    assert_allclose(path.y_events[0][0, :2], [0, 0], atol=1e-4)
