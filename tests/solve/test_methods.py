"""Several unknowns, by every method."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
import scipy.optimize
from jax import lax

import fdiff
from fdiff import ConvergenceError, Status, argmax, argmin, fixed_point, least_squares, root
from tests.support import assert_lowers_for_accelerators, derivative, is_loud


def valley(p):
    """Its minimum is (p, p²)."""
    return lambda v: (p - v["x"]) ** 2 + 10 * (v["y"] - v["x"] ** 2) ** 2


def by_optimistix(f, x0):
    return optx.minimise(lambda x, _: f(x), optx.BFGS(1e-10, 1e-10), x0).value


MINIMISERS = {
    "default": None,
    "newton-krylov": "newton-krylov",
    "lbfgs": "lbfgs",
    "gradient-descent": "gradient-descent",
    "optax.sgd": optax.sgd(5e-3, momentum=0.9),
    "optax.lbfgs": optax.lbfgs(),
    "optimistix": by_optimistix,
}


@pytest.mark.parametrize("method", MINIMISERS.values(), ids=MINIMISERS)
def test_minimum_and_gradient(method):
    y = lambda p: argmin(valley(p), {"x": -1.2, "y": 1, "label": "v"}, method=method)["y"]
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(y))(1.5), (2.25, 3), rtol=1e-9)


@pytest.mark.parametrize("method", ["newton", "newton-krylov"])
@pytest.mark.parametrize("modes", ["fr", "rf"])
def test_second_derivative_of_an_unsymmetric_root(method, modes):
    solve = lambda p: root(lambda v: (v[0] - v[1] ** 2, v[1] ** 3 - p), (1, 1), method=method)[0]
    assert jax.jit(derivative(solve, modes))(8.0) == pytest.approx(-2 / 9 * 8 ** (-4 / 3), rel=1e-9)


@pytest.mark.parametrize("method", ["newton-krylov", "iterate", "anderson"])
def test_a_fixed_point_whose_jacobian_is_not_symmetric(method):
    u = lambda p: fixed_point(lambda s: (2 * s[1], p), (0, 0), method=method)[0]
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(u))(3.0), (6, 2), rtol=1e-12)


def test_a_wide_fixed_point_goes_matrix_free():
    w = np.random.default_rng(0).normal(size=(300, 300)) / 30
    x = fixed_point(lambda x: w @ x + 1, jnp.zeros(300))
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(300) - w, np.ones(300)), atol=1e-9)


def test_a_rotation_needs_the_fallback_to_gmres():
    x = root(lambda v: jnp.roll(v, 1) - jnp.eye(7)[0], jnp.zeros(7), method="newton-krylov")
    np.testing.assert_allclose(x, np.eye(7)[6], atol=1e-12)


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_least_squares_differentiates_with_the_full_hessian(method):
    t, y = np.linspace(0, 1, 8), np.array([2.0, 1.0, 2.5, 0.3, 1.5, 0.1, 0.9, 0.2])

    def residual(v, p, xp=jnp):
        return v[0] * xp.exp(-v[1] * t) - y**p

    def oracle(p):
        gradient = lambda v: (np.exp(-v[1] * t) * [t**0, -v[0] * t]) @ residual(v, p, np)
        return scipy.optimize.root(gradient, [2.0, 1.0], tol=1e-15).x[1]

    rate = lambda p: least_squares(lambda v: residual(v, p), jnp.ones(2), method=method)[1]
    expected = oracle(1.0), (oracle(1 + 1e-5) - oracle(1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(rate))(1.0), expected, rtol=1e-8)


@pytest.mark.parametrize("method", ["newton", "newton-krylov", "lbfgs"])
def test_a_saddle_is_left_and_scale_changes_nothing(method):
    for scale in (1e-12, 1.0, 1e12):
        f = lambda v, k=scale: k * (v[0] ** 2 + (v[1] ** 2 - 1) ** 2)
        np.testing.assert_allclose(abs(argmin(f, jnp.zeros(2), method=method)), (0, 1), atol=1e-9)
        np.testing.assert_allclose(
            abs(argmin(f, jnp.array([3.0, 0]), method=method)), (0, 1), atol=1e-9
        )


@pytest.mark.parametrize("method", ["newton", "newton-krylov"])
def test_what_has_no_solution_is_loud(method):
    start = jnp.ones(2)
    assert is_loud(lambda: argmin(lambda v: v[0] ** 3 + v[1] ** 2, start, method=method))
    assert is_loud(lambda: argmin(lambda v: v[0] + v[1] ** 2, start, method=method))
    assert is_loud(lambda: root(lambda v: v * v + 1, start, method=method))
    assert is_loud(lambda: root(jnp.exp, start, method=method))


@pytest.mark.parametrize("method", ["newton", "newton-krylov"])
@pytest.mark.sweep
def test_singular_solutions_converge_only_if_any_will_do(method):
    cubic = lambda **kw: root(lambda v: (v[0] ** 3, v[1] - 1), (1, 0), method=method, **kw)
    trough = lambda **kw: argmin(lambda v: (v[0] + v[1] - 3) ** 2, (1, 0), method=method, **kw)
    for solve, total in [(cubic, 1), (trough, 3)]:
        assert solve(full_output=True)[1].status == Status.SINGULAR
        assert sum(solve(isolated=False)) == pytest.approx(total, abs=1e-10)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_ill_conditioned_hypergradient_is_right_or_loud(mode):
    total = lambda p, c: argmin(lambda x: (c * (x - p) ** 2).sum(), jnp.zeros(2000)).sum()
    slope = jax.jit(fdiff.grad(total, mode=mode))
    slopes = np.array([slope(1.0, np.logspace(least, 0, 2000)) for least in (-2, -4, -6, -8)])
    assert np.isfinite(slopes[:3]).all()
    np.testing.assert_allclose(slopes[np.isfinite(slopes)], 2000, rtol=1e-5)


@pytest.mark.parametrize("method", ["newton", "newton-krylov"])
def test_tiny_steps_beside_a_pole_are_not_convergence(method):
    x = argmin(lambda x: jnp.sum(2 * x - jnp.log(x)), jnp.array([1e-15, 1.0]), method=method)
    np.testing.assert_allclose(x, 0.5, rtol=1e-9)


def test_scipy_as_a_method_runs_on_the_host_under_jit():
    by_scipy = lambda f, x0: scipy.optimize.minimize(f, x0).x
    solve = lambda p: argmin(
        lambda v: valley(p)({"x": v[0], "y": v[1]}), np.zeros(2), method=by_scipy
    )
    np.testing.assert_allclose(jax.jit(jax.jacobian(solve))(1.5), (1, 3), rtol=1e-9)


@pytest.mark.parametrize("x0", [0.0, jnp.zeros(2)])
def test_a_callable_is_checked_and_not_repaired(x0):
    lazy = lambda f, x0: x0
    status = lambda f: argmin(f, x0, method=lazy, full_output=True)[1].status
    assert status(lambda x: jnp.sum((x - 1) ** 2)) == Status.STALLED
    assert status(lambda x: jnp.sum(jnp.cos(x))) == Status.WRONG_CURVATURE


def test_a_fixed_budget_of_adam_is_differentiated_where_it_stops():
    f = lambda p: lambda x: jnp.sum(jnp.cosh(x) - p * x)
    adam, x = optax.adam(0.1), jnp.zeros(2)
    state = adam.init(x)
    for _ in range(5):
        updates, state = adam.update(jnp.sinh(x) - 2, state)
        x = x + updates
    solve = lambda p, **kw: argmin(f(p), jnp.zeros(2), method=adam, max_steps=5, **kw)
    value, slope = fdiff.jvp_J(lambda p: solve(p, check=False))(2.0, 1.0)
    np.testing.assert_allclose([value, slope], [x, 1 / np.cosh(x)], rtol=1e-12)
    with pytest.raises(ConvergenceError) as caught:
        solve(2.0)
    assert caught.value.status == Status.MAX_STEPS


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_users_linear_solve_gets_the_operator_or_its_transpose(mode):
    a = jnp.array([[2.0, 1.0], [0.0, 3.0]])

    def solve(p):
        damped = lambda matvec, b: jnp.linalg.solve(jax.jacobian(matvec)(b) + p * jnp.eye(2), b)
        return root(lambda x: a @ x - p, jnp.zeros(2), linear_solve=damped)[0]

    assert jax.jit(fdiff.grad(solve, mode=mode))(1.0) == pytest.approx(1 / 4)


def test_functions_that_allow_one_mode_only():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * x * g,))
    twice = lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, 2 * s[1]), (0, x))[1]
    by_vjp = lambda p: root(lambda x: square(x) - p, jnp.ones(2))[0]
    by_loop = lambda p: argmax(lambda x: -jnp.sum((twice(x) - p) ** 2), jnp.ones(2))[0]
    assert jax.jit(jax.grad(by_vjp))(4.0) == pytest.approx(0.25)
    assert jax.jit(fdiff.D(by_loop))(4.0) == pytest.approx(0.5)


@pytest.mark.parametrize("method", ["newton", "newton-krylov", "lbfgs"])
def test_float32(float32, method):
    y = lambda p: argmin(valley(p), {"x": -1.2, "y": 1}, method=method)["y"]
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(y))(1.5), (2.25, 3), rtol=1e-4)


@pytest.mark.parametrize(
    "solve",
    [
        lambda p: root(lambda x: x * x - p, 1.0, bounds=(0, 9)),
        lambda p: root(lambda x: x * x - p, jnp.ones(2))[0],
        lambda p: fixed_point(lambda x: jnp.cos(p * x), jnp.ones(200), method="anderson")[0],
        lambda p: argmin(valley(p), {"x": 0, "y": 0}, method="lbfgs", bounds=(0, 1))["x"],
        lambda p: argmin(valley(p), {"x": 0, "y": 0}, eq=lambda v: v["y"] - 1)["x"],
        lambda p: least_squares(lambda x: x * x - p, jnp.ones(600))[0],
    ],
)
def test_lowering_for_accelerators(float32, solve):
    assert_lowers_for_accelerators(solve, 2.0)


@pytest.mark.parametrize("method", ["newton", "newton-krylov", "newton-sparse"])
def test_a_cotangent_near_underflow_is_no_failure(float32, method):
    a = np.float32([[4, 1, 0], [-1, 3, 1], [0, 2, 5]]) / 7
    solve = lambda b: root(lambda x: a @ x - b, jnp.zeros(3), method=method)
    pull = jax.jit(jax.vmap(lambda size: jax.vjp(solve, jnp.ones(3))[1](size * jnp.ones(3))[0]))
    sizes = np.float32([3e-38, 1e-36, 1e-33, 1e-20])
    expected = np.outer(sizes, np.linalg.solve(np.float64(a.T), np.ones(3)))
    np.testing.assert_allclose(pull(sizes), expected, rtol=1e-3, atol=1e-37)
