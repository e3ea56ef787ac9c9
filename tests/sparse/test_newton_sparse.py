"""`method="newton-sparse"`: answers from closed forms and SciPy, derivatives in every mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import fdiff
from fdiff._linalg import superlu
from tests.support import derivative

N = 6
SPARSE = {"method": "newton-sparse"}
# Not symmetric, so that a missing transpose shows.
A = 3 * np.eye(N) - np.eye(N, k=1) - 0.3 * np.eye(N, k=-2)
B = np.arange(1.0, N + 1)


def resolvent(p):
    """The first component of (A + p)^-1 B, through a nonlinear equation."""
    return fdiff.root(lambda x: jnp.sinh(A @ x + p * x - B), jnp.ones(N), **SPARSE)[0]


@pytest.mark.parametrize("modes", ["fr", "rrf"])
@pytest.mark.sweep
def test_derivatives_of_a_root_at_a_parameter_that_is_zero(modes):
    k = len(modes)
    expected = (-1) ** k * np.prod(range(1, k + 1)) * (np.linalg.matrix_power(A, -k - 1) @ B)[0]
    assert jax.jit(derivative(resolvent, modes))(0.0) == pytest.approx(expected, rel=1e-8)


def test_eager_calls_follow_changed_constants():
    for shift in (1, 2):
        index = np.roll(np.arange(N), shift)
        solve = lambda b, index=index: fdiff.root(lambda x: x[index] - b, jnp.zeros(N), **SPARSE)
        found, backward = jax.vjp(solve, B)
        np.testing.assert_allclose(found[index], B)
        np.testing.assert_allclose(backward(B)[0], B[index])


def test_lanes_fail_alone():
    sqrt = lambda p: fdiff.root(lambda x: x * x - p * B, jnp.ones(N), **SPARSE)[0]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(sqrt)))(jnp.array([4.0, -1.0, 9.0]))
    np.testing.assert_allclose([values, slopes], [[2, np.nan, 3], [1 / 4, np.nan, 1 / 6]])


def test_a_singular_jacobian_needs_the_keyword():
    f = lambda p: lambda x: x - jnp.roll(x, 1) + p * (B - B.mean())
    ring = lambda p, **options: fdiff.root(f(p), B, **SPARSE, **options)
    assert ring(1.0, full_output=True)[1].status == fdiff.Status.SINGULAR
    x = ring(1.0, isolated=False)
    np.testing.assert_allclose(np.roll(x, 1) - x, B - B.mean(), atol=1e-7)


def test_a_fixed_point_of_a_pytree_with_a_dense_row_and_column(float32):
    n = 2000
    step = lambda p: lambda s: {"v": jnp.full(n, s["m"] / 2 + p), "m": s["v"].mean() ** 2 / 8}
    mean = lambda p: fdiff.fixed_point(step(p), {"v": jnp.zeros(n), "m": 0.0}, **SPARSE)["v"][7]
    # v = v^2/16 + p
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(mean))(3.0), (4, 2), rtol=1e-3)


def test_a_minimum_is_reached_from_a_maximum():
    wells = lambda p: lambda x: jnp.sum((x * x - p) ** 2) + jnp.sum(jnp.diff(x * x) ** 2)
    depth = lambda p: jnp.abs(fdiff.argmin(wells(p), jnp.zeros(N), **SPARSE))
    x, slope = jax.jit(lambda p: jax.jvp(depth, (p,), (1.0,)))(4.0)
    np.testing.assert_allclose([x, slope], [np.full(N, 2), np.full(N, 1 / 4)])


def test_least_squares_along_rosenbrock_s_valley():
    residual = lambda x: (10 * (x[1:] - x[:-1] ** 2), 1 - x)
    x = fdiff.least_squares(residual, jnp.full(50, -0.2), **SPARSE)
    np.testing.assert_allclose(x, 1, rtol=1e-7)


def test_an_obstacle():
    # A string between two nails at height 0, lifted by a peg under its third point.
    def string(height):
        peg = jnp.full(N, -jnp.inf).at[2].set(height)
        energy = lambda x: -jnp.sum(jnp.diff(jnp.pad(x, 1)) ** 2)
        return fdiff.argmax(energy, jnp.full(N, 3.0), bounds=(peg, None), **SPARSE)

    shape = np.interp(B, [0, 3, 7], [0, 1, 0])
    found = jax.jit(lambda h: jax.jvp(string, (h,), (1.0,)))(2.0)
    np.testing.assert_allclose(found, [2 * shape, shape])


def test_a_constraint():
    nearest = lambda b: fdiff.argmin(lambda x: x @ x, B, eq=lambda x: A[:2] @ x - b, **SPARSE)
    np.testing.assert_allclose(jax.jit(jax.jacrev(nearest))(B[:2]), linalg.pinv(A[:2]), atol=1e-10)


def test_the_pattern_of_solves_is_one_block_for_each_lane():
    solves = jax.vmap(lambda b: fdiff.root(lambda x: A @ x - b, B, **SPARSE))
    pattern = fdiff.sparsity(solves)(jnp.ones((2, N)))
    np.testing.assert_array_equal(pattern.toarray(), np.kron(np.eye(2), np.ones((N, N))))


def test_double_precision_that_is_on_for_this_thread_only():
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            x = fdiff.root(lambda x: x * x - 2, jnp.ones(50_000), **SPARSE)
            np.testing.assert_allclose(x, 2**0.5, rtol=1e-13)
    finally:
        jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("mode", ["f", "r"])
def test_a_fit_in_float32_does_not_square_its_condition_number(float32, mode):
    """Two nearly parallel columns in each block: the condition number is about 6,000."""
    block = np.array([[1, 1], [1, 1 + 2**-11], [2, 2 - 2**-11]], np.float32)
    wanted = np.random.default_rng(0).uniform(1, 2, (10, 2))
    data = (wanted @ block.T).astype(np.float32)
    exact = np.linalg.lstsq(block.astype(float), data.T.astype(float))[0].T
    fit = lambda s: fdiff.least_squares(
        lambda x: x @ block.T - s * data, jnp.ones((10, 2)), **SPARSE
    )
    np.testing.assert_allclose(fit(1.0), exact, rtol=2e-3)
    assert derivative(lambda s: fit(s)[0, 0], mode)(1.0) == pytest.approx(exact[0, 0], rel=2e-3)


def test_a_linear_problem_is_factored_once_with_its_gradient(monkeypatch):
    made, units = [], superlu.units
    monkeypatch.setattr(superlu, "units", lambda *xs: made.append(1) or units(*xs))
    first = lambda b: fdiff.root(lambda x: 1.5 * A @ x - b, jnp.zeros(N), **SPARSE)[0]
    np.testing.assert_allclose(jax.jit(jax.grad(first))(B), linalg.inv(1.5 * A)[0])
    assert len(made) == 1
