"""One unknown: far starts, brackets, singular solutions, and everything that must be loud."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff import ConvergenceError, Status, argmax, argmin, fixed_point, root
from tests.support import derivative, is_loud, mode_mixes


@pytest.mark.parametrize(
    ("f", "x0", "expected"),
    [
        (jnp.arctan, 10, 0),
        (jnp.arctan, 1e6, 0),
        (jnp.cbrt, 1, 0),
        (lambda x: x**3 - 2 * x + 2, 0, -1.7692923542386314),
        (lambda x: x * x - 4, 0, 2),
        (lambda x: jnp.log(x) + 20, 1, np.exp(-20)),
        (lambda x: jnp.log(x), 1e-30, 1),
        (lambda x: jnp.exp(x) - 1e10, 0, np.log(1e10)),
        (lambda x: jnp.tanh(50 * (x - 3)), 0, 3),
        (lambda x: 1e-12 * (x - 3), 0, 3),
        (lambda x: x - 1e-12, 1, 1e-12),
        (lambda x: x * x - 1e-30, 1, 1e-15),
        (lambda x: x - 1e12, 0, 1e12),
        (lambda x: jnp.exp(x - 1e9) - 2, 1e9, 1e9 + np.log(2)),
    ],
)
def test_roots_from_poor_starts(f, x0, expected):
    assert root(f, x0) == pytest.approx(expected, rel=1e-8, abs=0 if expected else 1e-12)


@pytest.mark.parametrize("x0", [0.1, 0.0])
def test_argmin_leaves_a_maximum(x0):
    assert np.cos(argmin(jnp.cos, x0)) == pytest.approx(-1, abs=1e-15)


@pytest.mark.parametrize(
    ("solver", "f", "x0"),
    [
        (root, lambda x: x * x + 1, 1),
        (root, lambda x: 1 / x, 1e-20),
        (root, lambda x: 1 / (x - 1) + jnp.sign(x - 1), 2),
        (root, lambda x: jnp.where(x > 1, 1.0, -1.0) + x / 10, 3),
        (root, lambda x: jnp.sqrt(x) + 1, 1),
        (root, jnp.exp, 0),
        (fixed_point, lambda x: x + jnp.exp(-x), 0),
        (fixed_point, lambda x: x + 1 / x, jnp.ones(2)),
        (argmin, lambda x: x, 0),
        (argmin, lambda x: x + 0.07 * jnp.sin(x), -0.2),
        (root, lambda x: jnp.sin(x) + 2.3, 1e9),
        (argmin, lambda x: -(x**2), 1),
        (argmin, lambda x: x**3, 1),
        (argmin, lambda x: x**3, 0),
        (argmin, lambda x: -(x**4), 0),
        (argmin, jnp.exp, 0),
        (argmin, lambda x: -1 / x**2, 1),
        (argmin, lambda x: -jnp.exp(-x * x), 40),
        (argmax, jnp.tanh, 0),
    ],
)
def test_no_solution_raises(solver, f, x0):
    with pytest.raises(ConvergenceError, match=r"test_scalar_solves\.py:\d+") as caught:
        solver(f, x0)
    assert caught.value.status != Status.CONVERGED


@pytest.mark.parametrize(
    ("solve", "p", "value"),
    [
        (lambda p: root(lambda x: x**3 - p, 0.0), 0.0, 0),
        (lambda p: root(lambda x: x**3 - p, 1.0), 0.0, 0),
        (lambda p: root(lambda x: x * x - 2 * x + 1 - p, 3.0, isolated=False), 0.0, 1),
        (lambda p: argmin(lambda x: (x - p) ** 4, 1.0), 1.0, 1),
        (lambda p: argmin(lambda x: jnp.abs(x - p) + x * x / 4, 0.0), 1.0, 1),
        (lambda p: argmin(lambda x: (x - p) ** 2, 0.5, bounds=(0, 1)), 1.0, 1),
    ],
)
def test_a_good_value_without_a_derivative(solve, p, value):
    assert solve(p) == pytest.approx(value, abs=2e-7)
    with pytest.raises(fdiff.NotDifferentiableError, match="no derivative"):
        fdiff.D(solve)(p)


@pytest.mark.parametrize("modes", ["r", "rr"])
def test_reverse_mode_is_nan_in_a_value_that_only_moves_a_kink(modes):
    solve = lambda p: argmin(lambda x: jnp.abs(x - p) + x * x / 10, p + 1)
    assert np.isnan(jax.jit(derivative(solve, modes))(1.0))


def test_a_triple_root_that_rounding_flattens_has_no_derivative():
    solve = lambda e, x0: root(lambda x: x**3 - 3 * x * x + 3 * x - 1 - e, x0)
    assert np.isnan(jax.vmap(jax.grad(solve), (None, 0))(0.0, jnp.linspace(1.5, 9, 50))).all()


@pytest.mark.parametrize(
    "f", [lambda x, h: jnp.exp((1 + h) * (x - 1)), lambda x, h: jnp.tanh(x + h)]
)
def test_a_critical_fixed_point_has_no_derivative(f):
    solve = lambda h, x0: fixed_point(lambda x: f(x, h), x0)
    assert np.isnan(jax.vmap(jax.grad(solve), (None, 0))(0.0, jnp.linspace(0.05, 1.5, 40))).all()


def test_full_output_does_not_raise_for_a_derivative():
    assert np.isnan(jax.grad(lambda p: root(lambda x: x**3 - p, 1, full_output=True)[0])(0.0))


def test_the_floor_of_a_hinge_is_a_minimum():
    assert argmin(lambda x: jax.nn.relu(x) ** 2, 1.0, isolated=False) <= 0


def kepler(e):
    return root(lambda x: x - e * jnp.sin(x) - 1, 1)


@pytest.mark.parametrize("modes", ["f", "r", "fr", "rf", "rrr", "frf"])
def test_kepler(modes):
    expected = [1.0346672323735, -0.39919536674115, -2.8127892253187][len(modes) - 1]
    assert jax.jit(derivative(kepler, modes))(0.5) == pytest.approx(expected, rel=1e-11)


def test_kepler_in_float32(float32):
    value, slope = fdiff.value_and_grad(kepler)(0.5)
    assert value.dtype == jnp.float32
    np.testing.assert_allclose([value, slope], [1.4987011335178, 1.0346672323735], rtol=1e-5)


def test_a_python_start_takes_its_dtype_from_the_function():
    assert kepler(jnp.float32(0.5)).dtype == jnp.float32


@pytest.mark.parametrize("modes", mode_mixes(2))
def test_two_steps_of_a_scan_that_starts_on_the_root(modes):
    step = lambda p, _: (root(lambda x: x * x - p, 2.0), None)
    fourth_root = lambda p: lax.scan(step, p, length=2)[0]
    assert derivative(fourth_root, modes)(4.0) == pytest.approx(-3 / 16 * 4**-1.75, rel=1e-12)


def test_a_hoisted_exponent_gets_no_tangent():
    solve = lambda p: root(lambda x: x + 0.1 * (x - p) ** 2.0, 0)
    assert fdiff.D(solve, order=2)(1.0) == pytest.approx(-0.4303314829119, rel=1e-11)


def test_a_bracket_finds_what_newton_cannot():
    solve = lambda p: root(lambda x: -jnp.tanh(50 * (x - p)), 0, bounds=(-5, 5))
    np.testing.assert_allclose(fdiff.value_and_grad(solve)(3.0), (3, 1), rtol=1e-12)


def test_lanes_fail_alone():
    sqrt = lambda p: root(lambda x: x * x - p, 1)
    p = jnp.array([4.0, -1.0, 9.0])
    np.testing.assert_allclose(jax.vmap(sqrt)(p), [2, np.nan, 3])
    np.testing.assert_allclose(jax.vmap(jax.grad(sqrt))(p), [1 / 4, np.nan, 1 / 6])


@pytest.mark.parametrize("modes", ["ff", "rr", "frf"])
def test_a_failure_is_nan_at_every_order_even_if_the_condition_is_linear(modes):
    solve = lambda p: fixed_point(lambda x: x / 2 + p, 0.0, max_steps=0)
    assert np.isnan(jax.jit(derivative(solve, modes))(1.0))


@pytest.mark.parametrize("modes", ["f", "r", "rr"])
def test_failed_lanes_can_be_masked(modes):
    def total(theta):
        solve = lambda p: root(lambda x: x - jnp.sqrt(p), 1, full_output=True)
        x, info = jax.vmap(solve)(theta * jnp.array([4.0, -1.0, 9.0]))
        return jnp.where(info.converged, x, 0).sum()

    assert derivative(total, modes)(1.0) == pytest.approx([2.5, -1.25][len(modes) - 1])


def test_the_start_has_no_sensitivity_unless_the_solve_fails():
    slope = jax.jit(jax.grad(lambda x0, p: root(lambda x: x * x - p, x0)))
    np.testing.assert_equal([slope(1.0, 4.0).item(), slope(1.0, -4.0).item()], [0, np.nan])


def test_an_eager_gradient_raises_too():
    assert is_loud(lambda: fdiff.grad(lambda p: root(lambda x: x * x + p, 1))(1.0))


def test_the_leader_chain_at_depth_three():
    def total(k, supplied):
        if k == 0:
            return supplied
        profit = lambda q: q * (10 - total(k - 1, supplied + q)) - q - 0.1 * q**3
        return total(k - 1, supplied + argmax(profit, 1))

    assert jax.jit(total, static_argnums=0)(3, 0.0) == pytest.approx(6.225778671226194, rel=1e-12)


@pytest.mark.parametrize("lanes", [20, 200])
@pytest.mark.parametrize(("at", "power"), [(0, 3), (0, 5), (1, 3), (0.3, 3), (1, 5)])
def test_a_multiple_root_in_float32_has_no_derivative(float32, at, power, lanes):
    solve = lambda p, x0: fdiff.root(lambda x: (x - at) ** power - p, x0)
    starts = at + np.linspace(-4, 3, lanes)
    x, slopes = jax.jit(jax.vmap(jax.value_and_grad(solve), (None, 0)))(0.0, starts)
    np.testing.assert_allclose(x, at, atol=1e-3)
    assert not np.isfinite(slopes).any()


@pytest.mark.parametrize("at", [0, 1.3])
@pytest.mark.parametrize("solver", [fdiff.argmin, fdiff.least_squares])
def test_a_flat_minimum_in_float32_has_no_derivative(float32, solver, at):
    solve = lambda p, x0: solver(lambda x: (x - at) ** 4 - p * x, x0)
    x, slopes = jax.vmap(jax.value_and_grad(solve), (None, 0))(0.0, np.linspace(-4, 3, 60))
    np.testing.assert_allclose(x, at, atol=1e-3)
    assert not np.isfinite(slopes).any()


def test_a_trial_whose_slope_underflows_does_not_make_the_minimum_singular(float32):
    rest = lambda size: fdiff.argmin(lambda r: (size / r) ** 12 - (size / r) ** 6, 4.5e-10)
    assert jax.grad(rest)(3.4e-10) == pytest.approx(2 ** (1 / 6), rel=1e-4)
