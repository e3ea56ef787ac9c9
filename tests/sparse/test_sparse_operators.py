"""Values of sparse Jacobians and Hessians, the passes they take, and how they nest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.optimize import rosen_hess

import fdiff
from fdiff._sparse import colouring, plan
from tests.support import assert_lowers_for_accelerators, derivative, mode_mixes

X = np.linspace(0.5, 2.0, 8)


def as_scipy(matrix):
    return sparse.csr_array((np.asarray(matrix.data), np.asarray(matrix.indices).T), matrix.shape)


def passes(pattern):
    return {s.mode: s.size for s in colouring.sweeps(pattern, True, lambda: True)}


def arrowhead(x):
    return (x * x[0]).at[-1].set(jnp.sum(x**2))


def first_column(x):
    return sparse.csr_array((x, (np.arange(len(x)), np.zeros(len(x), int))), (len(x), len(x)))


@pytest.mark.parametrize(
    ("f", "exact", "expected"),
    [
        (
            lambda x: x * x[0],
            lambda x: x[0] * sparse.eye_array(len(x)) + first_column(x),
            {"forward": 2},
        ),
        (
            lambda x: jnp.concatenate([x**2, x.sum()[None]]),
            lambda x: sparse.vstack([sparse.diags_array(2 * x), np.ones((1, len(x)))]),
            {"reverse": 2},
        ),
        (
            jax.grad(lambda x: x[0] * jnp.sum(x**2) / 2),
            lambda x: x[0] * sparse.eye_array(len(x)) + first_column(x) + first_column(x).T,
            {"forward": 2, "reverse": 1},
        ),
    ],
)
def test_a_dense_row_or_column_takes_a_few_passes(f, exact, expected):
    x = np.linspace(1.0, 2.0, 10_000)
    matrix = jax.jit(fdiff.sparse_jacobian(f))(x)
    assert isinstance(matrix, BCOO)
    assert abs(as_scipy(matrix) - exact(x)).max() < 1e-12
    assert passes(fdiff.sparsity(f)(x)) == expected


@pytest.mark.parametrize("seed", range(30))
def test_the_sweeps_recover_any_matrix(seed):
    random = np.random.default_rng(seed)
    m, n = random.integers(1, 60, 2)
    density = random.random((m, 1)) ** 20 + random.random((1, n)) ** 20 + 0.03
    dense = random.normal(size=(m, n)) * (random.random((m, n)) < density)
    matrix = sparse.csr_array(dense)
    values = np.full(matrix.nnz, np.nan)
    for sweep in colouring.sweeps(matrix.astype(bool), True, lambda: True):
        seeds = sweep.colours == np.arange(sweep.size)[:, None]
        results = seeds @ (dense.T if sweep.mode == "forward" else dense)
        values[sweep.entries] = results[sweep.passes, sweep.elements]
    np.testing.assert_array_equal(values, matrix.data)


def test_pytrees_are_laid_out_as_by_the_flat_jacobian():
    x = {
        "a": jnp.ones((2, 2), "float32"),
        "b": 2,
        "empty": np.zeros(0),
        "n": jnp.arange(2),
        "s": "x",
    }
    f = lambda scale, p, *, shift: (p["a"][p["n"]] * p["b"] * scale, p["n"], {"c": p["b"] + shift})
    matrix = fdiff.sparse_jacobian(f, 1)(3.0, x, shift=1.0)
    assert matrix.dtype == jnp.float64
    expected = np.block([[6 * np.eye(4), np.full((4, 1), 3)], [np.zeros((1, 4)), 1]])
    np.testing.assert_array_equal(as_scipy(matrix).toarray(), expected)


@pytest.mark.parametrize(
    ("f", "x", "shape"),
    [(jnp.sin, np.zeros(0), (0, 0)), (jnp.sum, np.zeros(0), (1, 0)), (jnp.floor, X, (8, 8))],
)
def test_no_entries(f, x, shape):
    matrix = fdiff.sparse_jacobian(f)(x)
    assert (matrix.shape, matrix.nse) == (shape, 0)


def test_rosenbrock_in_single_precision(float32):
    f = lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    matrix = jax.jit(fdiff.sparse_hessian(f))(X)
    assert (matrix.dtype, matrix.nse) == (jnp.float32, 22)
    np.testing.assert_allclose(as_scipy(matrix).toarray(), rosen_hess(X), rtol=1e-5)


@pytest.mark.parametrize("modes", mode_mixes(2))
def test_derivatives_in_a_closed_over_value_that_is_zero(modes):
    total = lambda p: fdiff.sparse_jacobian(lambda x: p * p * arrowhead(x))(X).data.sum()
    expected = 2 * (7 * X[0] + X[:-1].sum() + 2 * X.sum())
    assert jax.jit(derivative(total, modes))(0.0) == pytest.approx(expected)


def test_under_vmap_and_scan():
    points, entries = np.stack([X, 2 * X]), lambda x: fdiff.sparse_jacobian(arrowhead)(x).todense()
    dense = jax.vmap(jax.jacfwd(arrowhead))
    everything = jax.jit(lambda xs: (dense(xs), jax.vmap(entries)(xs), lax.map(entries, xs)))
    expected, *results = everything(points)
    np.testing.assert_allclose(results, [expected, expected])


def test_a_changed_constant_gets_a_new_pattern():
    index = np.array([0, 1])
    jacobian = fdiff.sparse_jacobian(lambda x: x[index])
    assert jacobian(X).indices[:, 1].tolist() == [0, 1]
    index[:] = 5, 2
    assert jacobian(X).indices[:, 1].tolist() == [5, 2]


def test_functions_that_allow_one_mode_only():
    backward_only = jax.custom_vjp(arrowhead)
    backward_only.defvjp(lambda x: jax.vjp(arrowhead, x), lambda pullback, g: pullback(g))
    once = lambda c: (True, arrowhead(c[1]))
    forward_only = lambda x: lax.while_loop(lambda c: ~c[0], once, (False, x))[1]
    expected = jax.jit(jax.jacfwd(arrowhead))(X)
    for f in (backward_only, forward_only):
        np.testing.assert_allclose(
            as_scipy(jax.jit(fdiff.sparse_jacobian(f))(X)).toarray(), expected
        )


def test_many_passes_run_in_groups(monkeypatch):
    monkeypatch.setattr(plan, "_ELEMENTS_AT_ONCE", 24)
    matrix = jax.jit(fdiff.sparse_jacobian(lambda x: jnp.cumsum(x**2)))(X)
    np.testing.assert_allclose(as_scipy(matrix).toarray(), np.tri(8) * 2 * X)


def test_it_lowers_for_accelerators():
    assert_lowers_for_accelerators(lambda x: fdiff.sparse_jacobian(arrowhead)(x).data.sum(), X)


@pytest.mark.parametrize(
    ("operator", "f", "x", "error", "message"),
    [
        (fdiff.sparsity, 3, X, TypeError, "sparsity: f must be a function"),
        (fdiff.sparsity, jnp.abs, X + 0j, TypeError, "complex"),
        (fdiff.sparse_jacobian, jnp.fft.fft, X, TypeError, "complex"),
        (fdiff.sparse_jacobian, jnp.argmax, X, ValueError, "no floating leaf"),
        (fdiff.sparse_hessian, jnp.sin, X, TypeError, "one real floating number"),
        (fdiff.sparsity, lambda x: x if x[0] else -x, X, fdiff.NotDifferentiableError, "control"),
    ],
)
def test_refusals(operator, f, x, error, message):
    with pytest.raises(error, match=message):
        operator(f)(x)
