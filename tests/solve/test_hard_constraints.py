"""Constraints that are nearly dependent, weakly active or badly posed, and warm starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from experiments import planted_constraints
from fdiff import argmin, least_squares, min_value, root

pytestmark = pytest.mark.usefixtures("float32")


def nearly_parallel(b, e):
    eq = lambda x: (x.sum() - 3, x[0] + (1 + e) * x[1] + x[2] - b)
    return argmin(lambda x: x @ x, jnp.zeros(3), eq=eq)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.sweep
def test_nearly_parallel_constraints_are_right_or_loud(mode):
    e = 2.0 ** -np.arange(2, 17)
    slopes = np.asarray(jax.jit(jax.vmap(mode(nearly_parallel)))(3 + 2 * e, e)[:, 1])
    assert np.isfinite(slopes[:4]).all()
    assert_allclose((slopes * e)[np.isfinite(slopes)], 1, rtol=8e-3)


@pytest.mark.sweep
def test_an_equation_without_a_price():
    e = 2.0 ** -np.arange(1, 8)
    x, slopes = jax.jvp(lambda b: jax.vmap(nearly_parallel)(b, e), (3 + e,), (e,))
    assert_allclose(x, np.ones((7, 3)), rtol=1e-4)
    assert_allclose(slopes[:5], np.tile([-0.5, 1, -0.5], (5, 1)), rtol=1e-3)


@pytest.mark.sweep
def test_prices_that_rounding_blurs_are_loud():
    def both(b, e):
        eq = lambda x: (x.sum() - 3, x[0] + (1 + e) * x[1] + x[2] - b)
        price = argmin(lambda x: x @ x, jnp.zeros(3), eq=eq, multipliers=True)[1].eq[0]
        return min_value(lambda x: x @ x, jnp.zeros(3), eq=eq), price

    e = 2.0 ** -np.arange(1, 10)
    slopes, prices = jax.jit(jax.vmap(jax.grad(both, has_aux=True)))(3 + e, e)
    for found, exact in ((slopes, 0), (prices, -2)):
        assert np.isfinite(found[:5]).all() and np.isnan(found[-1])
        assert_allclose(found[np.isfinite(found)], exact, atol=0.02)


@pytest.mark.sweep
def test_an_ill_conditioned_constrained_minimum_is_accurate_or_loud():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]

    def solve(weakest):
        hessian = (rotation * jnp.array([1, 1, 1, weakest])) @ rotation.T
        cost = lambda x: x @ hessian @ x / 2 - hessian.sum(0) @ x
        return argmin(cost, jnp.zeros(4), ineq=lambda x: x @ x - 100)

    found = np.asarray(jax.jit(jax.vmap(solve))(np.logspace(-1, -7, 61)))
    assert np.isfinite(found[:20]).all()
    assert_allclose(found[np.isfinite(found)], 1, rtol=2e-3)


def test_a_lasso_with_more_columns_than_rows():
    rng = np.random.default_rng(7)
    a = rng.normal(size=(20, 30))
    y = a[:, :3].sum(1) + 0.1 * rng.normal(size=20)
    shrink = lambda w, step: jnp.sign(w) * jnp.maximum(abs(w) - 0.01 * step, 0)
    found = least_squares(lambda w: a @ w - y, jnp.zeros(30), prox=shrink)
    split = np.hstack([a, -a])
    loss = lambda v: (((r := split @ v - y) @ r) / 2 + 0.01 * v.sum(), r @ split + 0.01)
    options = {"ftol": 0, "gtol": 1e-12, "maxiter": 10**5, "maxfun": 10**5}
    v = optimize.minimize(loss, np.zeros(60), jac=True, bounds=[(0, None)] * 60, options=options).x
    assert_allclose(found, v[:30] - v[30:], atol=1e-4)


@pytest.mark.sweep
def test_an_entropy_on_the_simplex_with_large_costs():
    def solve(c):
        options = {"eq": lambda x: x.sum() - 1, "bounds": (0, None)}
        return argmin(lambda x: (x * jnp.log(x) + c * x).sum(), jnp.ones(10) / 10, **options)

    costs = 20 * np.random.default_rng(0).uniform(-1, 1, size=(10, 10))
    assert_allclose(jax.vmap(solve)(costs), special.softmax(-costs, 1), atol=1e-6)


@pytest.mark.sweep
def test_a_large_root_in_mixed_units():
    s, q = np.random.default_rng(0).choice([1e-6, 1, 1e5], 1500), np.linspace(2, 4, 1500)
    assert_allclose(root(lambda x: jnp.exp(x / s) - q, s), s * np.log(q), rtol=1e-4)


def test_a_constraint_must_return_something_and_a_prox_take_a_step():
    with pytest.raises(TypeError, match="ineq returned None"):
        argmin(lambda x: x @ x, jnp.ones(2), ineq=lambda x: None)
    with pytest.raises(TypeError, match=r"prox\(x, step\)"):
        argmin(lambda x: x @ x, jnp.ones(2), prox=lambda x: x)


@pytest.mark.sweep
def test_a_start_near_the_answer_takes_a_few_steps():
    rng = np.random.default_rng(0)
    g, h, q = rng.normal(size=(15, 10)), rng.uniform(0.1, 1, 15), 3 * rng.normal(size=10)
    cost = lambda x, p: jnp.cosh(x).sum() + p * q @ x

    @jax.jit
    def solve(p, start):
        options = {"ineq": lambda x: g @ x - h * p, "bounds": (-0.4, 1), "full_output": True}
        return argmin(lambda x: cost(x, p), start, **options)

    x, cold = solve(1.0, jnp.zeros(10))
    for p in (1.0, 1.01, 0.99):
        limits = optimize.LinearConstraint(g, ub=h * p)
        expected = optimize.minimize(
            lambda x, p=p: np.cosh(x).sum() + p * q @ x,
            np.zeros(10),
            constraints=limits,
            bounds=[(-0.4, 1)] * 10,
            tol=1e-12,
        )
        found, warm = solve(p, x)
        assert_allclose(found, expected.x, atol=1e-4)
        assert warm.steps <= 4 < cold.steps / 2


@pytest.mark.parametrize("mode", ["jacfwd", "jacrev"])
@pytest.mark.sweep
def test_planted_constraints(mode):
    for kind in planted_constraints.KINDS:
        found = planted_constraints.tally(kind, mode, range(20))
        assert not found["false successes"], kind
        assert found["refused"] <= (15 if kind == "nearly parallel" else 1), kind


@pytest.mark.sweep
def test_the_value_of_a_wide_lasso_is_not_taken_far_along_a_null_direction():
    shrink = lambda w, step: jnp.sign(w) * jnp.maximum(abs(w) - 0.01 * step, 0)

    @jax.jit
    def cost(a, y):
        misfit = lambda w: ((a @ w - y) ** 2).sum() / 2
        w = argmin(misfit, jnp.zeros(30), prox=shrink, isolated=False)
        return misfit(w) + 0.01 * abs(w).sum()

    for seed in range(14, 22):
        rng = np.random.default_rng(seed)
        a = rng.normal(size=(20, 30))
        y = a[:, :3].sum(1) + 0.1 * rng.normal(size=20)
        split = np.hstack([a, -a])

        def loss(v, split=split, y=y):
            return ((r := split @ v - y) @ r) / 2 + 0.01 * v.sum(), r @ split + 0.01

        least = optimize.minimize(loss, np.zeros(60), jac=True, bounds=[(0, None)] * 60, tol=1e-14)
        assert cost(a, y) == pytest.approx(least.fun, rel=1e-3)


@pytest.mark.sweep
def test_a_nearly_parallel_constraint_is_not_taken_for_a_weak_one():
    with jax.enable_x64():
        assert not planted_constraints.tally("nearly parallel", "jacfwd", [1132])["false successes"]
