"""Series through loops and solvers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import binom

import fdiff
from fdiff import D, taylor


def assert_close(actual, expected):
    np.testing.assert_allclose(np.array(actual), expected, rtol=1e-8, atol=1e-10)


def power_series(x, exponent, order):
    k = np.arange(order + 1)
    return binom(exponent, k) * float(x) ** (exponent - k)


def seventh_power(p):
    return fdiff.while_loop(lambda x: x < 100, lambda x: p * x, 1.0)


def test_while_loop_inside_and_outside_reverse_mode():
    assert_close(taylor(seventh_power, 12)(2, 1), power_series(2, 7, 12))
    assert_close(taylor(fdiff.grad(seventh_power), 12)(2, 1), 7 * power_series(2, 6, 12))
    assert_close(jax.jit(jax.grad(D(seventh_power, order=5)))(2.0), 2 * math.factorial(7))


def test_series_reversion():
    lambert = fdiff.invert(lambda w: w * jnp.exp(w))
    expected = [0] + [(-n) ** (n - 1) / math.factorial(n) for n in range(1, 25)]
    assert_close(taylor(lambert, 24)(0, 1), expected)


def test_nested_solves():
    def cube_root(p):
        return fdiff.root(lambda v: (v[0] ** 3 - p, v[1] - v[0]), (1.0, 1.0))[1]

    f = lambda p: fdiff.argmin(lambda x: (cube_root(x * x * x * p) - 1) ** 2, 0.7)
    assert_close(taylor(f, 8)(2, 1), power_series(2, -1 / 3, 8))


def test_a_bound_that_holds_one_component():
    def f(p):
        cost = lambda v: (v[0] - 9) ** 2 + (v[1] - 1 / v[0]) ** 2
        return fdiff.argmin(cost, jnp.ones(2), bounds=(0.1, p * p))

    expected = np.stack([power_series(2, 2, 6), 2.0**-2 * (-0.5) ** np.arange(7) * range(1, 8)], 1)
    assert_close(taylor(f, 6)(2, 1), expected)


@pytest.mark.sweep
def test_an_equality_constraint():
    f = lambda p: fdiff.argmin(lambda v: v @ v, jnp.zeros(2), eq=lambda v: v[0] + p * v[1] - 1)
    # The solution is (1, p) / (1 + p²): the parts of 1 / (1 - ip).
    terms = 1j ** np.arange(7) / (1 - 2j) ** np.arange(1, 8)
    assert_close(taylor(f, 6)(2, 1), np.stack([terms.real, terms.imag], 1))


def square_root(p, **options):
    return fdiff.root(lambda x: x * x - p, 1.0, **options)


def test_a_failed_solve_raises_or_is_nan():
    with pytest.raises(fdiff.ConvergenceError):
        D(square_root, order=6)(-1)
    good, bad = np.array(taylor(jax.vmap(square_root), 6)(np.array([4.0, -1.0]), np.ones(2))).T
    assert_close(good, power_series(4, 0.5, 6))
    assert np.isnan(bad).all()


def test_a_failed_lane_can_be_masked_under_an_outer_gradient():
    def total(theta):
        x, _ = jax.vmap(lambda p: square_root(p, full_output=True))(theta * jnp.array([4.0, -1.0]))
        return x.sum()

    expected = 2 * power_series(1, 0.5, 6)[6] * math.factorial(6)
    assert_close(jax.jit(jax.grad(D(total, order=5)))(1.0), expected)


def test_a_construct_without_a_series_is_differentiated_repeatedly():
    box = fdiff.blackbox(np.exp)
    ours = taylor(lambda x: box(x * x), 2)(1, 1)
    np.testing.assert_allclose(ours, math.e * np.array([1, 2, 3]), rtol=1e-5)
    with pytest.raises(fdiff.NotDifferentiableError, match="order"):
        taylor(box, 21)(1, 1)


def test_a_rule_that_computes_its_own_value_acts_across_the_steps_of_a_loop():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda x, dx: (x[0] * x[0], 3 * x[0] * dx[0]))
    f = lambda x: fdiff.while_loop(lambda y: y < 10, square, x) ** 2
    assert_close(2 * taylor(f, 2)(2, 1)[2], D(D(f))(2))


TURN = np.array([[0, -1], [1, 0]])
OF_A_MATRIX = {
    "polar": (
        lambda s: fdiff.linalg.polar(np.eye(2) + s * TURN)[0][1, 0],
        lambda s: s / jnp.sqrt(1 + s * s),
    ),
    "funm": (
        lambda s: fdiff.linalg.funm(lambda x: jnp.log(s + x), s * np.eye(2))[0, 0],
        lambda s: jnp.log(2 * s),
    ),
    "det": (lambda s: fdiff.linalg.det(s * np.eye(4)), lambda s: s**4),
}


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_the_series_of_a_matrix_function_has_derivatives(name):
    f, closed = OF_A_MATRIX[name]
    third = jax.grad(jax.grad(jax.grad(closed)))
    last = lambda s: 2 * fdiff.taylor(f, 2)(s, 1.0)[2]
    found = jax.jit(jax.grad(last))(0.7), jax.jit(jax.jacfwd(fdiff.laplacian(f)))(0.7)
    np.testing.assert_allclose(found, third(0.7), rtol=1e-9)
    if name == "det":  # The others take long to compile.
        np.testing.assert_allclose(fdiff.laplacian(fdiff.laplacian(f))(0.7), 24, rtol=1e-9)
