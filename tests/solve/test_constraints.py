"""Bounds and equality constraints, and derivatives on them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special

import fdiff
from fdiff import argmax, argmin, least_squares, root
from tests.support import derivative, is_loud


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_scalar_bound_is_differentiable(mode):
    solve = lambda p, u: argmin(lambda x: (x - p) ** 2, 0.5, bounds=(0, u))
    both = jax.jit(fdiff.value_and_grad(solve, (0, 1), mode=mode))
    np.testing.assert_allclose(jax.tree.leaves(both(2.0, 1.0)), (1, 0, 1))
    np.testing.assert_allclose(jax.tree.leaves(both(0.3, 1.0)), (0.3, 1, 0))


def capped(p, u, method=None):
    f = lambda v: (v[0] - p) ** 2 + (v[1] - v[0] ** 2 * p) ** 2
    return argmin(f, jnp.zeros(2), bounds=(None, jnp.array([u, jnp.inf])), method=method)


@pytest.mark.parametrize("method", [None, "newton-krylov", "lbfgs", optax.sgd(0.02)])
@pytest.mark.sweep
def test_one_of_two_unknowns_on_its_bound(method):
    np.testing.assert_allclose(capped(2.0, 1.0, method), (1, 2), rtol=1e-9)
    slopes = jax.jit(jax.jacrev(lambda p, u: capped(p, u, method), (0, 1)))(2.0, 1.0)
    np.testing.assert_allclose(slopes, [(0, 1), (1, 4)], atol=1e-9)


@pytest.mark.parametrize("modes", ["fr", "rf"])
def test_second_derivative_in_the_bound(modes):
    assert jax.jit(derivative(lambda u: capped(2.0, u)[1], modes))(1.0) == pytest.approx(4)


def test_the_function_is_not_evaluated_outside():
    seen = []

    def entropy(x):
        jax.debug.callback(lambda x: seen.append(np.min(x)), x)
        return jnp.sum(x * jnp.log(x))

    for x0 in (5, jnp.array([5.0, -1.0])):
        np.testing.assert_allclose(argmin(entropy, x0, bounds=(1e-9, None)), 1 / np.e, rtol=1e-12)
    assert seen
    assert min(seen) >= 1e-9


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_nonnegative_least_squares(method):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        a, b = rng.normal(size=(30, 20)), rng.normal(size=30)
        x = least_squares(
            lambda x, a=a, b=b: a @ x - b, np.ones(20), bounds=(0, None), method=method
        )
        np.testing.assert_allclose(x, scipy.optimize.nnls(a, b)[0], atol=1e-9)


def test_a_root_outside_its_bounds_is_not_found():
    assert is_loud(lambda: root(lambda x: x - 3, 0.0, bounds=(-1, 1)))
    assert is_loud(lambda: root(lambda x: x - 3, jnp.zeros(2), bounds=(-1, 1)))


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_a_line(method):
    nearest = lambda p: argmin(
        lambda v: v @ v, jnp.zeros(2), eq=lambda v: v[0] + p * v[1] - 1, method=method
    )
    found = jax.jit(fdiff.jvp_J(nearest))(2.0, 1.0)
    np.testing.assert_allclose(found, [(0.2, 0.4), (-0.16, -0.12)], rtol=1e-10)


@pytest.mark.sweep
def test_a_circle_from_its_centre_and_from_the_wrong_end_at_any_scale():
    for scale in (1e-12, 1.0, 1e12):
        for x0 in ([0.0, 0.0], [-0.6, -0.8]):
            f = lambda v, k=scale: k * (3 * v[0] + 4 * v[1])
            top = argmax(f, np.array(x0), eq=lambda v: v @ v - 1)
            np.testing.assert_allclose(top, (0.6, 0.8), rtol=1e-10)


@pytest.mark.sweep
def test_bounds_and_a_constraint_together():
    def onto_simplex(p):
        f = lambda x: jnp.sum((x - jnp.array([p * p, 0.5, -1])) ** 2)
        return argmin(f, jnp.ones(3), bounds=(0, None), eq=lambda x: x.sum() - 1)

    np.testing.assert_allclose(onto_simplex(1.0), (0.75, 0.25, 0), atol=1e-12)
    np.testing.assert_allclose(jax.jit(derivative(onto_simplex, "fr"))(1.0), (1, -1, 0), atol=1e-10)


@pytest.mark.sweep
def test_entropy_is_not_finite_on_its_bound():
    v = jnp.array([0.0, 5.0, -20.0])
    f = lambda x: jnp.sum(x * jnp.log(x) - v * x)
    x = argmin(f, jnp.ones(3) / 3, bounds=(0, None), eq=lambda x: x.sum() - 1)
    np.testing.assert_allclose(x, scipy.special.softmax(v), rtol=1e-8)


def test_an_infeasible_constraint_is_loud():
    assert is_loud(lambda: argmin(lambda v: v @ v, jnp.ones(2), eq=lambda v: v @ v + 1))
