"""Wide batches of quadratic programs, which take a shorter way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments.constrained_problems import quadratic_programs
from fdiff import Status, argmin, least_squares
from fdiff._solve.constrained import driver

pytestmark = pytest.mark.usefixtures("float32")
LANES = 120


@pytest.fixture
def only_the_short_way(monkeypatch):
    monkeypatch.setattr(driver, "_attempts", lambda job: pytest.fail("not recognised"))
    monkeypatch.setattr(driver, "where_needed", lambda needed, compute, job, end: end)
    yield
    jax.clear_caches()


def test_the_short_way_alone_solves_ordinary_programs(only_the_short_way):
    args, exact = quadratic_programs(LANES, 8, 12)

    def loss(q, a, g, h):
        x = argmin(lambda x: x @ a @ x / 2 + q @ x, jnp.zeros(8), ineq=lambda x: g @ x - h)
        return x @ x

    assert_allclose(jax.jit(jax.vmap(jax.grad(loss)))(*args), exact, atol=1e-3)


@pytest.mark.sweep
def test_projections_on_a_simplex_in_mixed_units(only_the_short_way):
    rng = np.random.default_rng(0)
    points, unit = rng.normal(size=(LANES, 6)), 10.0 ** rng.integers(-6, 7, 6)

    def project(v):
        posed = {"eq": lambda x: 1e3 * ((x / unit).sum() - 1), "bounds": (0, None)}
        x = least_squares(lambda x: x / unit - v, jnp.zeros(6), **posed) / unit
        return x, x

    slopes, found = jax.jit(jax.vmap(jax.jacfwd(project, has_aux=True)))(points)
    levels = (np.cumsum(-np.sort(-points), 1) - 1) / np.arange(1, 7)
    exact = np.maximum(points - levels.max(1, keepdims=True), 0)
    assert_allclose(found, exact, atol=1e-5)
    assert (found[exact == 0] == 0).all()
    free = (exact > 0)[:, None] * (exact > 0)[:, :, None]
    assert_allclose(slopes, free * (np.eye(6) - 1 / (exact > 0).sum(1)[:, None, None]), atol=1e-4)


@pytest.mark.sweep
def test_the_lanes_that_it_cannot_solve_get_the_general_method():
    def solve(p):
        bend, gap, tilt = p
        ineq = lambda x: (x[0] + x[1] - gap, x[0] - 1, -x[0] - 1, 2 * (x[0] + x[1] - gap))
        cost = lambda x: bend * x[0] ** 2 + x[1] ** 2 - tilt * x[0]
        x, info = argmin(cost, jnp.zeros(2), ineq=ineq, bounds=(-2, 2), full_output=True)
        return x, info.status

    # A free minimum; repeated constraints; a saddle; no feasible point; a flat minimum.
    kinds = np.array([[1, 3, 1], [1, -1, 0], [-1, 3, 0], [1, -9, 0], [0, 3, 0]], float)
    x, status = jax.jit(jax.vmap(solve))(np.tile(kinds, (LANES // 5, 1)))
    assert_allclose(abs(x[:3]), [[0.5, 0], [0.5, 0.5], [1, 0]], atol=1e-5)
    expected = [Status.CONVERGED] * 3 + [Status.INFEASIBLE, Status.SINGULAR]
    assert status.tolist() == expected * (LANES // 5)


@pytest.mark.sweep
def test_nearly_parallel_and_weak_constraints_are_right_or_loud():
    def solve(b, e):
        eq = lambda x: (x.sum() - 3, x[0] + (1 + e) * x[1] + x[2] - b)
        return argmin(lambda x: x @ x, jnp.zeros(3), eq=eq, bounds=(None, 2))[1]

    e = np.repeat(2.0 ** -np.arange(1, 16), 8)
    answers = np.tile(np.linspace(0.25, 2, 8), 15)
    slopes = np.asarray(jax.jit(jax.vmap(jax.grad(solve)))(3 + answers * e, e)) * e
    assert np.isfinite(slopes[answers < 2][:28]).all() and np.isnan(slopes[answers == 2]).all()
    assert_allclose(slopes[np.isfinite(slopes)], 1, rtol=8e-3)
