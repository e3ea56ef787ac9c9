"""`prox` and `complementarity`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from optax import projections
from sklearn.linear_model import Lasso

import fdiff
from fdiff import argmin, complementarity, min_value
from tests.support import derivative

shrink = lambda penalty: lambda x, t: jnp.sign(x) * jnp.maximum(abs(x) - penalty * t, 0)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-4), (True, 1e-7)])
def test_lasso(x64, tolerance):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(40, 60))
    b = a[:, :5].sum(1) + 0.3 * rng.normal(size=40)
    exact = lambda c: Lasso(c, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(a, b).coef_
    fit = lambda c: fdiff.least_squares(lambda x: a @ x - b, np.zeros(60), prox=shrink(40 * c))
    both = jax.jit(lambda c: (fit(c), jax.grad(lambda c: fit(c).sum())(c)))
    for c in (5.0, 1.0, 0.1, 0.003):
        with jax.enable_x64(x64):
            x, slope = map(np.asarray, both(c))
        assert_allclose(x, exact(c), atol=tolerance)
        assert ((x == 0) == (exact(c) == 0)).all()
        difference = (exact(c * 1.0001) - exact(c * 0.9999)).sum() / (2e-4 * c)
        assert_allclose(slope, difference, rtol=10 * tolerance)


def test_a_threshold_that_is_just_reached_has_no_derivative():
    solve = lambda c: argmin(lambda x: (x - 2) ** 2 / 2, 0.0, prox=shrink(c))
    found = jax.vmap(jax.value_and_grad(solve))(jnp.array([0.5, 2, 3]))
    assert_allclose(found, [(1.5, 0, 0), (-1, np.nan, 0)], atol=1e-14)


@pytest.mark.sweep
def test_the_value_on_a_ball_from_a_saddle():
    def least(radius):
        onto = lambda x, _: projections.projection_box(x, -radius, radius)
        return min_value(lambda x: x[0] ** 2 - x[1] ** 2, jnp.zeros(2), prox=onto)

    assert_allclose(jax.jit(jax.value_and_grad(least))(2.0), (-4, -4))
    assert jax.jit(derivative(least, "fr"))(2.0) == pytest.approx(-2)


def test_what_prox_cannot_do_is_refused():
    with pytest.raises(ValueError, match="prox uses its step"):
        min_value(jnp.square, 1.0, prox=shrink(1.0))
    with pytest.raises(ValueError, match="prox takes no bounds"):
        argmin(jnp.square, 1.0, prox=shrink(1.0), bounds=(0, 1))
    with pytest.raises(TypeError, match="prox must return"):
        argmin(jnp.square, 1.0, prox=lambda x, t: jnp.ones(2))


@pytest.mark.sweep
def test_kojima_and_shindo_from_many_starts():
    def solve(x0, p):
        def f(x):
            a, b, c, d = x
            first = 3 * a * a + 2 * a * b + 2 * b * b + c + 3 * d - 6 * p
            third = 3 * a * a + a * b + 2 * b * b + 2 * c + 9 * d - 9
            second = 2 * a * a + a + b * b + 10 * c + 2 * d - 2
            return jnp.array([first, second, third, a * a + 3 * b * b + 2 * c + 3 * d - 3])

        return complementarity(f, x0)

    starts = np.random.default_rng(1).uniform(0, 10, (20, 4)) * (np.arange(20) > 0)[:, None]
    with jax.enable_x64(False):
        both = jax.vmap(lambda x0: jax.jvp(lambda p: solve(x0, p), (1.0,), (1.0,)))
        found = map(np.asarray, jax.jit(both)(starts))
    for x, slope in zip(*found):
        # The second solution is degenerate.
        regular = x[2] > 1
        assert_allclose(x, (1, 0, 3, 0) if regular else (1.5**0.5, 0, 0, 0.5), atol=1e-5)
        assert_allclose(slope[0], 2 if regular else np.nan, rtol=1e-4)


def test_one_unknown_between_two_bounds():
    solve = lambda p, top: complementarity(lambda x: x**3 + x - p, 0.5, bounds=(0, top))
    found = jax.vmap(jax.value_and_grad(solve, (0, 1)), (0, None))(jnp.array([-1.0, 2, 11]), 2.0)
    assert_allclose(jax.tree.leaves(found), [(0, 1, 2), (0, 0.25, 0), (0, 0, 1)])


@pytest.mark.sweep
def test_an_obstacle_under_a_long_string():
    t = jnp.linspace(-1, 1, 401)[1:-1]
    sag = lambda u: -jnp.diff(jnp.pad(u, 1), 2) * 200**2 + 8
    u = complementarity(sag, 0 * t, bounds=(-1, None))
    assert_allclose(u, 4 * np.maximum(abs(t) - 0.5, 0) ** 2 - 1, atol=1e-9)


@pytest.mark.sweep
def test_small_unknowns_from_zero_and_from_one():
    rng = np.random.default_rng(0)
    b, u = rng.normal(size=(30, 12, 12)), rng.normal(size=(30, 12))
    m = b @ b.mT / 12 + np.eye(12) / 10 + b - b.mT
    x = np.maximum(u, 0)
    q = x - u - (m @ x[..., None])[..., 0]
    solve = lambda m, q, x0: complementarity(lambda x: 1e8 * m @ x + q, jnp.full(12, x0))
    with jax.enable_x64(False):
        found = [jax.vmap(solve, (0, 0, None))(m, q, x0) for x0 in (0.0, 1.0)]
    assert_allclose(found[0], x / 1e8, atol=1e-12)
    assert not (np.abs(np.asarray(found[1]) - x / 1e8) > 1e-12).any()


def test_an_equation_that_only_underflows_has_no_solution():
    with jax.enable_x64(False), pytest.raises(fdiff.ConvergenceError):
        complementarity(lambda x: -jnp.exp(-x), 1.0)


@pytest.mark.sweep
def test_a_failed_proximal_solve_has_a_zero_derivative():
    def total(penalty):
        shrink = lambda w, step: jnp.sign(w) * jnp.maximum(abs(w) - penalty * step, 0)
        f = lambda w: (jnp.array([1.0, 30]) * (w - 3) ** 2).sum()
        w, info = fdiff.argmin(f, jnp.ones(2), prox=shrink, max_steps=2, full_output=True)
        return w.sum(), info.converged

    slope, converged = jax.jit(jax.grad(total, has_aux=True))(0.1)
    assert not converged and slope == 0
