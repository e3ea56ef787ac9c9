"""Converged means right: in float32, badly scaled, with no solution, and with many."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import fdiff
from experiments.nist_problems import PROBLEMS
from fdiff import ConvergenceError, Status, argmin, fixed_point, least_squares, root
from tests.support import is_loud

FLOOR = float(np.finfo(np.float32).eps) ** 0.4


@pytest.mark.parametrize("options", [{}, {"method": "lbfgs"}, {"rtol": 1e-4, "atol": 1e-6}])
def test_a_curved_valley_in_float32_is_right_or_loud(float32, options):
    valley = lambda a, b: lambda v: (a - v[0]) ** 2 + b * (v[1] - v[0] ** 2) ** 2
    solve = jax.jit(lambda a, b: argmin(valley(a, b), jnp.zeros(2), **options)[0])
    rtol = options.get("rtol", FLOOR)
    for a, b in [(100.0, 100.0), (1000.0, 100.0), (10.0, 1e4), (50.0, 100.0), (300.0, 1.0)]:
        found = solve(a, b)
        assert np.isnan(found) or abs(found - a) <= rtol * a, (a, b, found)
    assert_allclose(solve(2.0, 100.0), 2, rtol=rtol)


@pytest.mark.parametrize(
    ("solver", "f", "start"),
    [
        (argmin, lambda v: 100 * (v[1] - v[0] ** 2) ** 2 - v[0], [0.0, 0.0]),
        (argmin, lambda v: (v[0] * v[1] - 1) ** 2 + v[0] ** 2, [1.0, 2.0]),
        (argmin, lambda v: (v[0] - v[1]) ** 2 + jnp.exp(v[0] + v[1]), [1.0, 2.0]),
        (argmin, lambda x: 1e-8 * jnp.exp(1e6 * x), 0.0),
        (root, lambda v: (v[0] * v[1] - 1, v[0]), [1.0, 2.0]),
    ],
)
@pytest.mark.parametrize("x64", [False, True])
def test_no_solution_is_loud(solver, f, start, x64):
    with jax.enable_x64(x64), pytest.raises(ConvergenceError):
        solver(f, jnp.array(start))


@pytest.mark.parametrize("n", [500, 501])
def test_one_stiff_unknown_does_not_hide_the_others(float32, n):
    q, s = jnp.linspace(2, 4, n), jnp.ones(n).at[0].set(1e-6)
    x = argmin(lambda x: (jnp.exp(x / s) - q * x / s).sum(), 0.1 * s)
    assert_allclose(x / s, np.log(q), rtol=1e-4)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_matrix_free_derivative_in_units_far_apart(float32, mode):
    units = jnp.array([1e11, 1])

    def total(p):
        def f(x):
            u = x / units
            a, b = jnp.exp(u[0]) - p, u[1] ** 2 - p
            return jnp.array([a + 0.3 * b, b - 0.2 * a])

        return (root(f, units, method="newton-krylov") / units).sum()

    assert_allclose(mode(total)(2.0), 0.5 + 8**-0.5, rtol=1e-4)


def test_sinkhorn_ends_where_its_iteration_does():
    def entry(c, **options):
        kernel = jnp.exp(-jnp.array([[c, 0], [0, 0]]))
        scaled = lambda u: 0.5 / (kernel @ (0.5 / (kernel.T @ u)))
        u = fixed_point(scaled, jnp.ones(2), **options)
        return u[0] * kernel[0, 0] * (0.5 / (kernel.T @ u))[0]

    assert_allclose(entry(1.0, isolated=False), 0.5 / (1 + np.exp(0.5)), rtol=1e-8)
    assert is_loud(lambda: fdiff.grad(entry)(1.0))


def test_a_conserved_total_stays():
    step = lambda y: y + 0.1 * jnp.array([1, -1]) * (y[1] - 3 * y[0])
    y = fixed_point(step, jnp.array([1.0, 0.0]), isolated=False)
    assert_allclose(y, [0.25, 0.75], rtol=1e-6)


def test_sinkhorn_in_the_log_domain_in_float32(float32):
    a, b = np.random.default_rng(0).normal(size=(2, 20, 2))
    cost, eps = ((a[:, None] - b) ** 2).sum(-1), 0.03

    kernel, u = np.exp(-cost / eps), np.ones(20)
    for _ in range(200_000):
        u = 1 / (kernel @ (v := 1 / (u @ kernel)))
    expected, cost = (u[:, None] * kernel * v * cost).sum() / 20, jnp.float32(cost)
    other = lambda f, cost: -eps * (jax.nn.logsumexp((f[:, None] - cost) / eps, 0) + np.log(20))
    centred = lambda f: f - f.mean()
    f = fixed_point(lambda f: centred(other(other(f, cost), cost.T)), jnp.zeros(20), isolated=False)
    plan = jnp.exp((f[:, None] + other(f, cost) - cost) / eps)
    assert_allclose((plan * cost).sum(), expected, rtol=1e-4)


def test_the_answer_depends_on_neither_lanes_nor_idle_limits():
    solve = lambda x0, **options: root(lambda x: jnp.sin(x) - 0.3, x0, **options)
    starts = np.r_[-1.93, np.linspace(-6, 6, 999)]
    # With bounds there is no fast path.
    general = jax.vmap(lambda x0: solve(x0, bounds=(-np.inf, np.inf)))(starts)
    assert_allclose(np.sin(general), 0.3, rtol=1e-12)
    assert_allclose(jax.vmap(solve)(starts), general, rtol=1e-12)
    assert_allclose(jax.vmap(solve)(starts[:-1]), general[:-1], rtol=1e-12)
    assert_allclose([solve(-1.93), solve(-1.93, max_steps=99)], general[0], rtol=1e-12)


def test_the_fast_path_finds_the_same_minima():
    solve = lambda x0, **options: argmin(lambda x: jnp.cos(3 * x) + x**2 / 9, x0, **options)
    starts = np.linspace(-6, 6, 1000)
    general = jax.vmap(lambda x0: solve(x0, bounds=(-np.inf, np.inf)))(starts)
    assert np.isfinite(general).all()
    assert_allclose(jax.vmap(solve)(starts), general, rtol=1e-12)


def test_a_near_miss_names_the_rtol_that_accepts_it():
    stiffness = np.random.default_rng(0).uniform(0.8, 1.2, 301)
    stiffness[[100, 200]] = 1e-12
    load = np.eye(300)[2]
    forces = lambda x: jnp.diff(stiffness * jnp.diff(x, prepend=0.0, append=0.0)) + load
    # The load divides between the springs on its two sides, which are in series.
    compliance = np.cumsum(1 / stiffness)
    left, whole = compliance[2], compliance[-1]
    right = np.cumsum(1 / stiffness[::-1])[::-1][1:]
    exact = np.where(np.arange(300) <= 2, compliance[:-1] * right[2], left * right) / whole
    try:
        rtol, x = 1e-6, root(forces, np.zeros(300))
    except ConvergenceError as error:
        rtol = float(re.search(r"rtol=(\S+) accepts", str(error))[1])
        x = root(forces, np.zeros(300), rtol=rtol)
    assert_allclose(x, exact, rtol=rtol, atol=rtol * 0.03)


def test_a_tolerance_beyond_the_arithmetic_blames_precision(float32):
    matrix = np.float32(1 / (np.arange(4)[:, None] + np.arange(4) + 1))
    solve = lambda rtol: root(lambda x: matrix @ x - 0.7, jnp.ones(4), rtol=rtol)
    with pytest.raises(ConvergenceError, match="precision") as failure:
        solve(1e-7)
    rtol = float(re.search(r"rtol=(\S+) accepts", str(failure.value))[1])
    assert_allclose(solve(rtol), np.linalg.solve(np.float64(matrix), [0.7] * 4), rtol=rtol)


def test_the_error_is_like_x_and_covers_the_true_one(float32):
    f = lambda v: (v["a"] ** 2 - 2e-12, v["b"] ** 3 - jnp.array([3e9, 5e9]))
    x, info = root(f, {"a": 1e-5, "b": jnp.full(2, 1e3), "fixed": "text"}, full_output=True)
    assert info.error["fixed"] is None
    for key, exact in [("a", 2e-12**0.5), ("b", np.cbrt([3e9, 5e9]))]:
        assert np.all(abs(np.float64(x[key]) - exact) <= info.error[key])
        assert np.all(info.error[key] <= FLOOR * exact)


@pytest.mark.parametrize("name", ["MGH10", "Bennett5", "Lanczos1"])
def test_hard_regressions_from_the_far_start(name):
    problem = PROBLEMS[name]
    assert_allclose(least_squares(problem.residual, problem.starts[0]), problem.certified, 1e-6)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_fit_in_float32_does_not_square_the_condition_number(float32, mode):
    powers = np.float32(np.vander(np.linspace(0, 1, 40), 6))  # Its condition number is 3,500.
    data = np.float32(powers @ np.arange(1, 7))
    fit = lambda data: least_squares(lambda c: powers @ c - data, jnp.zeros(6))
    inverse = np.linalg.pinv(np.float64(powers))
    assert_allclose(fit(data), inverse @ data, rtol=FLOOR)
    assert_allclose(mode(fit)(data), inverse, atol=1e-3 * abs(inverse).max())


@pytest.mark.sweep
def test_a_structurally_singular_sparse_matrix_is_a_status():
    line = 2 * np.eye(10) - np.eye(10, k=1) - np.eye(10, k=-1)
    laplacian = np.kron(line, np.eye(10)) + np.kron(np.eye(10), line)

    def solve(mask):
        f = lambda x: mask * (laplacian @ x - 1)
        x, info = root(f, jnp.zeros(100), method="newton-sparse", full_output=True, max_steps=50)
        return info.status, abs(f(x)).max()

    for mask in np.random.default_rng(0).integers(2, size=(3, 100)):
        status, residual = solve(mask.astype(float))
        assert Status(int(status)) != Status.CONVERGED or residual < 1e-8


BATCHED_PROGRAMS = """
import jax, jax.numpy as jnp, numpy as np, fdiff
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
half, rows, qs = rng.normal(size=(12, 12)), rng.normal(size=(20, 12)), rng.normal(size=(128, 12))
matrix = half @ half.T + np.eye(12)

def total(q):
    cost = lambda v: v[0] @ matrix @ v[0] / 2 + q @ v[0]
    slack = lambda v: rows @ v[0] + v[1] - 1
    start = jnp.zeros(12), jnp.ones(20)
    return fdiff.argmin(cost, start, eq=slack, bounds=((None, 0.0), None))[0].sum()

for q, slope in zip(qs[:8], jax.jit(jax.vmap(jax.grad(total)))(qs)):
    assert np.isfinite(slope).all()
    np.testing.assert_allclose(slope, fdiff.grad(total)(q), atol=1e-8)
"""


@pytest.mark.sweep
def test_a_batch_of_factorisations_does_not_hang():
    done = subprocess.run([sys.executable, "-c", BATCHED_PROGRAMS], timeout=300, check=False)
    assert_array_equal(done.returncode, 0)


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_a_parameter_that_is_zero_by_symmetry_has_a_gradient(float32, method):
    t = jnp.linspace(-5, 5, 101)
    fit = lambda s: least_squares(lambda p: p[0] * t + p[1] - 2 * s * t, jnp.ones(2), method=method)
    assert_allclose(jax.jacrev(fit)(1.0), [2, 0], atol=1e-5)


@pytest.mark.parametrize("shape", [(), (2,), (200,)])
def test_a_fixed_point_is_the_one_that_attracts_if_there_is_one(float32, shape):
    def f(x, c):
        return c[0] * jnp.tanh(2 * x) + c[1] * x**0.3 + c[2] * x + c[3]

    solve = jax.jit(lambda c, start: fixed_point(lambda x: f(x, c), jnp.full(shape, start)))
    magnetised = scipy.optimize.brentq(lambda m: np.tanh(2 * m) - m, 0.5, 1)
    assert_allclose(solve(np.array([1, 0, 0, 0.0]), 0.1), magnetised, rtol=1e-4)
    assert_allclose(solve(np.array([0, 0.2, 0.95, 0]), 1.0), 4 ** (1 / 0.7), rtol=1e-4)
    assert_allclose(solve(np.array([0, 0, 3, -2.0]), 1.5), 1, rtol=1e-4)


def test_anderson_comes_back_from_outside_the_domain():
    capital = fixed_point(lambda k: 0.2 * k**0.3 + 0.95 * k, 1.0, method="anderson")
    assert_allclose(capital, 4 ** (1 / 0.7), rtol=1e-8)


def test_a_slow_mode_does_not_hide_behind_a_fast_contraction(float32):
    rates = np.r_[np.full(499, 0.5), 0.999].astype(np.float32)
    x = fixed_point(lambda x: 2 + rates * (x - 2), jnp.full(500, 1.98))
    assert_allclose(x, 2, rtol=FLOOR)


def test_a_loss_that_underflows_has_no_minimum(float32):
    doses = jnp.array([-1.5, -0.83, -0.76, 0.4, 1.2])
    loss = lambda c: jax.nn.softplus(-jnp.sign(doses + 0.8) * (c[0] + c[1] * doses)).sum()
    with pytest.raises(ConvergenceError):
        argmin(loss, jnp.zeros(2))


@pytest.mark.parametrize("solver", [root, least_squares])
def test_an_unknown_whose_answer_is_a_rounding_from_zero(float32, solver):
    """Its equation shows no term but its own, and is all noise. The others are ill-conditioned."""
    rng = np.random.default_rng(0)
    q = np.linalg.qr(rng.normal(size=(40, 3, 3)))[0]
    a, exact = q * np.array([1, 0.1, 0.01]) @ q.mT, rng.uniform(0.5, 2, (40, 3))

    def solve(c, a, b):
        noisy = lambda x: jnp.exp(x + c) - jnp.exp(c) * 1.0000001
        return solver(lambda x: (noisy(x[0]), a @ (x[1:] + x[1:] ** 3 / 3) - b), jnp.zeros(4))

    found = jax.vmap(solve)(rng.normal(size=40), a, np.matvec(a, exact + exact**3 / 3))
    assert_allclose(found, np.pad(exact, ((0, 0), (1, 0))), rtol=FLOOR, atol=1e-6)


def test_gradient_descent_on_tiny_values(float32):
    residual = lambda x: 1e-12 * (jnp.array([1, 2, 1.5]) * x - 3)
    found = least_squares(residual, jnp.zeros(3), method="gradient-descent")
    assert_allclose(found, [3, 1.5, 2], rtol=FLOOR)


@pytest.mark.parametrize("method", ["newton", "newton-krylov"])
@pytest.mark.parametrize("solver", [root, least_squares])
def test_the_noise_of_a_zero_gives_it_its_unit(float32, solver, method):
    def solve(c, unit):
        f = lambda x: (jnp.exp(x[0] / unit + c) - jnp.exp(c) * 1.0000001, x[1] ** 3 + x[1] - 2)
        return solver(f, jnp.array([0.0, 0.5]), method=method) / jnp.array([unit, 1])

    c, unit = np.random.default_rng(0).normal(size=30), np.geomspace(1e-10, 1, 30)
    assert_allclose(jax.vmap(solve)(c, unit), np.tile([0, 1], (30, 1)), atol=1e-5)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_matrix_free_fit_does_not_square_its_condition_number(float32, mode):
    t = np.linspace(0, 1, 40)
    a = np.float32(np.vander(t, 6))
    assert np.linalg.cond(a) > 3e3

    def fit(p):
        b = p * a.sum(1)
        f = lambda w: {"early": a[:15] @ w - b[:15], "late": (a[15:] @ w - b[15:]).reshape(5, 5)}
        return (least_squares(f, jnp.zeros(6), method="newton-krylov"),) * 2

    slopes, w = mode(fit, has_aux=True)(2.0)
    exact = np.linalg.lstsq(np.float64(a), np.float64(a.sum(1)))[0]
    assert_allclose(w, 2 * exact, rtol=FLOOR)
    assert_allclose(slopes, exact, rtol=8e-3)


def test_a_derivative_in_a_steep_valley_is_right_or_refused(float32):
    valley = lambda a, k: lambda v: (a - v[0]) ** 2 + k * (v[1] - v[0] ** 2) ** 2
    slope = jax.jacfwd(lambda a, k: argmin(valley(a, k), jnp.array([-1.2, 1]))[0])
    a, k = np.random.default_rng(0).uniform(0.5, 3, 400), np.geomspace(10, 1e5, 400)
    slopes = jax.vmap(slope)(a, k)
    assert np.isfinite(slopes[k < 300]).all()
    assert np.nanmax(abs(slopes - 1)) < 8e-3
