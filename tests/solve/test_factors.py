"""The factorisations that are written out for a batch give what LAPACK does."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fdiff._linalg.factors import inverse_of, triangle


@pytest.mark.parametrize("n", [1, 3, 6, 7])
@pytest.mark.parametrize("definite", [False, True])
def test_a_batch_of_solves(n, definite):
    a, b = np.random.default_rng(n).normal(size=(2, 20, n, n))
    a = a @ a.mT + np.eye(n) if definite else a * (1 - np.eye(n) * (n > 1))
    solve = jax.jit(jax.vmap(lambda a, b: inverse_of(a, definite)(b)))
    assert_allclose(solve(a, b), np.linalg.solve(a, b), rtol=1e-8)
    assert not np.isfinite(solve(-a if definite else 0 * a, b)).any()


def test_a_batch_of_ill_conditioned_least_squares():
    a = np.stack([np.vander(np.linspace(1, 1.1, 9), 5) * unit for unit in (1e-100, 1, 1e100)])
    r, along = jax.jit(jax.vmap(triangle))(a, a @ np.arange(1, 6))
    assert_allclose(r, np.triu(r))
    assert_allclose(np.linalg.solve(r, along[..., None])[..., 0], [np.arange(1, 6)] * 3, rtol=1e-6)
