"""Black boxes inside fdiff's other constructs, and their errors carried to a result."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff import blackbox, numerical
from fdiff.numerical import propagate


def rounded_exp(x):
    """Coarse enough that its derivatives' errors stand far above every other."""
    return round(math.exp(x), 7)


EXP = blackbox(rounded_exp)


def test_errors_add_at_their_worst_signs():
    xs = np.array([0.5, 1.0, 1.5])
    errors = np.array([numerical.D(rounded_exp)(x).error for x in xs])
    weights = np.array([1.0, -2.0, 3.0])

    def g(xs):
        slopes = jax.vmap(jax.grad(EXP))(xs)
        return {"sum": weights @ slopes, "each": slopes, "exact": xs, "name": "g"}

    value, error = propagate(g)(xs)
    assert error["sum"] == pytest.approx(abs(weights) @ errors)
    np.testing.assert_allclose(error["each"], errors)
    assert (error["exact"] == 0).all() and error["name"] is None and value["name"] == "g"
    assert abs(value["sum"] - weights @ np.exp(xs)) <= error["sum"]


@pytest.mark.parametrize("loop", [lax.while_loop, fdiff.while_loop])
def test_through_a_loop(loop):
    def slope(exp, mode):
        step = lambda s: (s[0] + 1, exp(-s[1]))
        return fdiff.D(lambda x: loop(lambda s: s[0] < 3, step, (0, x))[1], mode=mode)

    value, error = propagate(slope(EXP, "forward" if loop is lax.while_loop else "reverse"))(0.5)
    assert 0 < abs(value - slope(jnp.exp, "forward")(0.5)) <= error < 1e-4


def test_through_the_derivative_of_a_root():
    log = lambda p: fdiff.root(lambda x: EXP(x) - p, 0.0, rtol=1e-6)
    value, error = propagate(fdiff.grad(log))(2.0)
    assert abs(value - 0.5) <= error < 1e-4


def test_into_the_position_of_a_minimum():
    value, error = propagate(lambda p: fdiff.argmin(lambda x: EXP(x) - p * x, 0.0, rtol=1e-4))(2.0)
    # The minimum moves by the gradient's error over the curvature.
    assert error == pytest.approx(numerical.D(rounded_exp)(float(value)).error / 2, rel=1e-2)


@pytest.mark.parametrize("operator", [fdiff.D, fdiff.grad])
def test_an_integration_at_its_defaults(operator):
    final = lambda exp: lambda p: fdiff.odeint(lambda y, t: p * exp(-y), 0.0, np.arange(2.0))[-1]
    value, error = propagate(operator(final(blackbox(math.exp))))(2.0)
    assert value == pytest.approx(1 / 3, rel=1e-6) and 0 < error < 1e-9


def test_a_kink_gives_a_large_error_also_under_jit():
    assert jax.jit(propagate(fdiff.D(blackbox(abs))))(0.0).error >= 1


@pytest.mark.parametrize("method", ["adaptive", "five-point"])
def test_the_derivative_of_a_minimum_at_default_tolerances(method):
    cost = blackbox(lambda v, p: 5 + np.exp(v).sum() - p * v.sum() + v[0] * v[1], method=method)
    best = lambda p: fdiff.argmin(lambda v: cost(v, p), jnp.ones(2))
    v, slope = jax.jit(fdiff.jvp_J(best))(4.0, 1.0)
    np.testing.assert_allclose(np.exp(v) + v[::-1], [4, 4], rtol=1e-7)
    curvature = np.diag(np.exp(v)) + np.eye(2)[::-1]
    np.testing.assert_allclose(slope, np.linalg.solve(curvature, [1, 1]), rtol=1e-5)


def test_a_solver_rejects_trials_that_raise():
    log = blackbox(math.log, nan_on=ValueError)
    assert fdiff.root(log, 10.0) == pytest.approx(1)


def test_a_minimum_in_float32(float32):
    exp = blackbox(math.exp)
    best = lambda p: fdiff.argmin(lambda x: exp(x) - p * x, 0.0)
    np.testing.assert_allclose(fdiff.value_and_grad(best)(2.0), [math.log(2), 0.5], rtol=1e-3)
