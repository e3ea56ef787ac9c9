"""`solve` and `logdet` of matrices, against dense NumPy, closed forms and JAX's own rules."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import fdiff
from experiments.factorisations import chain, grid
from fdiff import ConvergenceError, NotDifferentiableError, Status
from fdiff._linalg import superlu
from fdiff.linalg import logdet, solve
from tests.support import assert_lowers_for_accelerators, derivative


def stored(a, mask=None):
    """A `BCOO` whose entries come in two parts, with one of padding. Its indices are traced."""
    places = np.argwhere(np.asarray(a) != 0 if mask is None else mask)
    values = jnp.asarray(a)[tuple(places.T)]
    places = np.concatenate([places, places[::-1], [[len(a), len(a)]]])
    return BCOO((jnp.r_[values / 2, values[::-1] / 2, 7], places), shape=a.shape)


def dense(a, mask=None):
    return jnp.asarray(a)


each_form = pytest.mark.parametrize("form", [dense, stored])
RNG = np.random.default_rng(0)
A = grid(4).toarray()
MASK = A != 0
# Directions that are not symmetric, so that a missing transpose shows.
E, F = RNG.normal(size=(2, 16, 16)) * MASK
B = RNG.normal(size=(16, 2))


@each_form
def test_a_solve_has_the_derivatives_of_the_neumann_series(form):
    a = A + E / 4
    f = lambda s: (solve(form(a + s * F, MASK), (1 + s) * B) * B).sum()
    step, x = -np.linalg.solve(a, F), np.linalg.solve(a, B)
    terms = [(np.linalg.matrix_power(step, k) @ x * B).sum() for k in range(7)]
    exact = np.convolve(terms, [1, 1])[:7]
    mixes = "r", "fr", "rf", "rrr"
    found = jax.jit(lambda s: [derivative(f, modes)(s) for modes in mixes])(0.0)
    assert_allclose(found, [exact[len(m)] * math.factorial(len(m)) for m in mixes], rtol=1e-9)
    assert_allclose(jax.jit(fdiff.taylor(f, 6))(0.0, 1.0), exact, rtol=1e-9)


@each_form
def test_logdet_has_the_derivatives_of_the_traces(form):
    f = lambda s: logdet(form(A + s * E, MASK))
    power = lambda k: np.trace(np.linalg.matrix_power(-np.linalg.solve(A, E), k))
    exact = np.array([np.linalg.slogdet(A)[1], *(-power(k) / k for k in range(1, 8))])
    mixes = "r", "fr", "rf", "rrr", "frfr"
    found = jax.jit(lambda s: [derivative(f, modes)(s) for modes in mixes])(0.0)
    assert_allclose(found, [exact[len(m)] * math.factorial(len(m)) for m in mixes], rtol=1e-9)
    series = lambda f, order, s: jnp.stack(fdiff.taylor(f, order)(s, 1.0))
    three = lambda s: (series(f, 7, s), series(jax.grad(f), 4, s), jax.jacrev(series, 2)(f, 4, s))
    own, *slopes = jax.jit(three)(0.0)
    assert_allclose(own, exact, rtol=1e-9)
    assert_allclose(slopes, [exact[1:6] * np.arange(1, 6)] * 2, rtol=1e-9)


def test_the_hessian_of_logdet_in_all_entries():
    i, j = np.nonzero(MASK)
    f, z = lambda v: logdet(BCOO((v, np.c_[i, j]), shape=A.shape)), np.linalg.inv(A)
    assert_allclose(jax.hessian(f)(A[i, j]), -z[j[:, None], i] * z[i[:, None], j], atol=1e-12)


def crossed(n):
    links = sparse.random_array((n, n // 4), density=12 / n, rng=1)
    return sparse.block_array([[None, links], [links.T, None]]) + 12 * sparse.eye_array(n + n // 4)


def bordered(core, width=3):
    n = core.shape[0]
    border = sparse.csr_array(np.random.default_rng(2).normal(size=(n, width)))
    blocks = [[3 * n * sparse.eye_array(width), border.T], [border, core + sparse.eye_array(n)]]
    return sparse.block_array(blocks)


def test_the_gradient_of_logdet_on_patterns_of_every_kind():
    cube, full = sparse.kronsum(grid(6), chain(6)), np.eye(30) + 0.1
    pieces = sparse.block_diag([grid(7), chain(1), chain(40), full])
    for a in [chain(1), grid(25), cube, pieces, crossed(400), bordered(chain(300))]:
        matrix, z = BCOO.from_scipy_sparse(a), np.linalg.inv(a.toarray())
        value, slope = jax.value_and_grad(logdet, allow_int=True)(matrix)
        assert value == pytest.approx(np.linalg.slogdet(a.toarray())[1], rel=1e-12)
        assert_allclose(slope.data, z[tuple(matrix.indices.T)], atol=1e-12)


def test_logdet_of_a_large_grid_in_float32(float32):
    values = 2 - 2 * np.cos(np.pi * np.arange(1, 101) / 101)
    values, a = values[:, None] + values, BCOO.from_scipy_sparse(grid(100))
    f = lambda s: logdet(a + s * BCOO.from_scipy_sparse(sparse.eye_array(10_000)))
    exact = [np.log(values).sum(), (1 / values).sum(), -(values**-2).sum() / 2]
    assert_allclose(jax.jit(fdiff.taylor(f, 2))(0.0, 1.0), exact, rtol=1e-5)


@pytest.mark.sweep
def test_dense_rows_cost_no_more_memory_than_their_entries():
    n, width = 20_000, 12
    a = bordered(sparse.eye_array(n), width)
    matrix, border = BCOO.from_scipy_sparse(a), a.tocsr()[width:, :width].toarray()
    exact = n * np.log(2) + np.linalg.slogdet(3 * n * np.eye(width) - border.T @ border / 2)[1]
    assert logdet(matrix) == pytest.approx(exact, rel=1e-12)
    assert_allclose(a @ np.asarray(solve(matrix, np.ones(n + width))), 1)
    tracemalloc.start()
    slope = jax.grad(lambda s: logdet(matrix * s))(2.0).block_until_ready()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert slope == pytest.approx((n + width) / 2) and peak < 100 * a.nnz


@pytest.mark.parametrize("method", [None, "newton-sparse"])
@pytest.mark.parametrize("n", [3000, 100_000])
def test_a_long_chain_in_float32(float32, method, n):
    a, b = BCOO.from_scipy_sparse(chain(n)), np.arange(1, n + 1) == n // 2
    middle = lambda s: solve(a * s, b, method=method)[n // 2 - 1]
    exact = n / 2 * (n / 2 + 1) / (n + 1)
    assert [middle(1.0), jax.jit(middle)(1.3) * 1.3] == pytest.approx([exact] * 2, rel=1e-6)
    if n == 3000:
        assert fdiff.D(middle)(1.0) == pytest.approx(-exact, rel=1e-3)


def test_a_float32_derivative_whose_terms_cancel_is_refused(float32):
    """The slopes in `b` and in single entries are right, but the sum of the latter is not."""
    n = 100_000
    a, k = BCOO.from_scipy_sparse(chain(n)), np.arange(1, n + 1)
    b, x = np.float32(k == n // 2), np.minimum(k * (n / 2 + 1), n / 2 * (n + 1 - k)) / (n + 1)
    middle = lambda s, b=b: solve(a * s, b)[n // 2 - 1]
    for slope in jax.grad(middle), jax.jacfwd(middle), lambda s: fdiff.taylor(middle, 2)(s, s)[1]:
        assert np.isnan(jax.jit(slope)(1.0))
    for slope in jax.grad(middle), fdiff.D(middle), fdiff.checked(jax.jit(jax.grad(middle))):
        with pytest.raises(NotDifferentiableError, match=r"(?s)test_direct.*cancel.*float64"):
            slope(1.0)
    assert_allclose(jax.grad(middle, 1)(1.0, b), x, rtol=1e-6)
    each = jax.grad(lambda a: solve(a, b, rtol=1.0)[n // 2 - 1], allow_int=True)(a).data
    assert_allclose(each, -x[np.asarray(a.indices)].prod(1), rtol=1e-6)


@each_form
def test_float32_is_solved_in_double_precision_where_it_must_be(float32, form):
    """Lanes that need it and lanes that do not, of a size that is written out under `vmap`."""
    matrices = np.array([linalg.hilbert(6) * 27720, chain(6).toarray()], np.float32).round()
    b = np.ones(6, np.float32)
    both = lambda a: (jax.value_and_grad(lambda b: solve(a, b)[0])(b), logdet(a))
    (x, slope), value = jax.vmap(lambda a: both(form(a, np.ones((6, 6), bool))))(matrices)
    inverses = np.linalg.inv(matrices.astype(float))
    assert_allclose(x, inverses[:, 0].sum(1), rtol=1e-6)
    assert_allclose(slope, inverses[:, 0], rtol=1e-6)
    assert_allclose(value, -np.linalg.slogdet(inverses)[1], rtol=1e-6)


@each_form
@pytest.mark.parametrize("x64", [False, True])
def test_units_change_nothing(form, x64):
    rows, columns = 2.0 ** np.random.default_rng(3).integers(-20, 20, (2, 100))
    a, b = grid(10).toarray(), np.arange(100.0)
    with jax.enable_x64(x64):
        x = solve(form(a * rows[:, None] / columns), b * rows) / columns
        value = logdet(form(a * rows[:, None] * rows))
    assert_allclose(x, np.linalg.solve(a, b), rtol=1e-9 if x64 else 3e-4)
    assert value == pytest.approx(np.linalg.slogdet(a)[1] + 2 * np.log(rows).sum(), rel=1e-5)


@each_form
def test_a_complex_saddle_point_needs_pivots(form):
    a = np.block([[A + 1j * E, B], [B.T, np.zeros((2, 2))]])
    f = lambda solve, form: lambda s: abs(solve(form(a * (1 + s * np.eye(18)), a != 0), b)).sum()
    b = np.arange(18) + 1j
    found, exact = (
        jax.value_and_grad(g)(0.5j) for g in (f(solve, form), f(jnp.linalg.solve, dense))
    )
    assert_allclose(found, exact, rtol=1e-9)


@pytest.mark.sweep
def test_equations_in_any_order():
    a, x = grid(100).tocsr()[np.random.default_rng(4).permutation(10_000)], np.arange(10_000.0)
    assert_allclose(solve(a, a @ x), x, atol=1e-7)
    with pytest.raises(ConvergenceError, match="singular"):
        solve(sparse.block_diag([a, [[0, 1, 2], [3, 0, 0], [4, 0, 0]]]), np.ones(10_003))


def springs(n, seed=0):
    """A chain with no support. Its diagonal is rounded, so that no pivot is exactly zero."""
    k = np.random.default_rng(seed).uniform(0.5, 2, n - 1)
    return np.diag(np.r_[k, 0] + np.r_[0, k]) - np.diag(k, 1) - np.diag(k, -1)


@each_form
@pytest.mark.parametrize("x64", [False, True])
def test_a_matrix_that_is_singular_to_within_rounding_is_loud(form, x64):
    matrices, mask = np.array([springs(50, seed) for seed in range(20)]), springs(50) != 0

    def results(a):
        f = lambda b: solve(form(a, mask), b).sum()
        balanced = jax.value_and_grad(f)(jnp.arange(50) - 24.5)
        return (
            balanced,
            f(jnp.zeros(50)),
            jax.value_and_grad(lambda s: logdet(form(a * s, mask)))(1.0),
        )

    with jax.enable_x64(x64):
        assert all(np.isnan(x).all() for x in jax.tree.leaves(jax.jit(jax.vmap(results))(matrices)))


@each_form
def test_a_refusal_names_its_cause_and_its_row(float32, form):
    def changed(index, value):
        a = A.copy()
        a[index] = value
        return form(a, np.ones_like(MASK))

    with pytest.raises(ConvergenceError, match=r"(?s)test_direct.*singular.*Row (3|9) ") as caught:
        solve(changed(9, A[3] * 0.3), B)
    assert caught.value.status == Status.SINGULAR
    with pytest.raises(ConvergenceError, match="Row 5 "):
        solve(changed(5, 0), B)
    with pytest.raises(ConvergenceError, match="row 2 of a holds NaN"):
        solve(changed((2, 3), np.nan), B)
    with pytest.raises(ConvergenceError, match="overflows"):
        solve(changed(..., A * 1e-30), B * 1e30)
    with pytest.raises(ConvergenceError, match=r"not positive definite.*row 7 "):
        fdiff.checked(jax.jit(logdet))(changed((7, 7), -1))
    with pytest.raises(ValueError, match="not symmetric: row 0 "):
        logdet(changed(..., np.tril(A)))


def test_an_ill_conditioned_system_says_what_would_accept_it():
    a = linalg.hilbert(10)
    with pytest.raises(ConvergenceError, match=r"(?s)ill-conditioned.*rtol="):
        solve(a, np.ones(10))
    assert_allclose(solve(a, np.ones(10), rtol=1e-2), linalg.invhilbert(10).sum(1), rtol=1e-2)


@each_form
def test_a_failed_lane_can_be_masked_or_named(form):
    lanes, identity = jnp.array([1.0, 0.0, 2.0]), np.eye(3)
    f = lambda s, **options: solve(form(s * identity, identity), jnp.ones(3), **options)

    def masked(s):
        x, info = f(s, full_output=True)
        return x[0], info

    (x, info), slopes = jax.vmap(jax.value_and_grad(masked, has_aux=True))(lanes)
    assert_allclose([x, slopes], [[1, 0, 0.5], [-1, 0, -0.25]])
    assert info.status.tolist() == [0, Status.SINGULAR, 0] and (info.error[::2] < 1e-14).all()
    with pytest.raises(ConvergenceError, match="singular") as caught:
        fdiff.checked(jax.jit(jax.vmap(jax.grad(lambda s: f(s)[0]))))(lanes)
    assert caught.value.lanes == (1,)
    of_b = lambda b: solve(form(np.ones((3, 3))), b)[0]
    for g, x in (of_b, lanes), (lambda s: logdet(form(s * identity, identity)), -1.0):
        with pytest.raises(ConvergenceError):
            fdiff.checked(jax.jit(jax.grad(g)))(x)


@pytest.mark.parametrize("matrix", [chain(17), grid(50)], ids=["band", "wide"])
def test_one_factorisation_serves_a_lane_s_value_and_derivatives(monkeypatch, matrix):
    made, units = [], superlu.units
    monkeypatch.setattr(superlu, "units", lambda *xs: made.append(1) or units(*xs))
    a, scales = BCOO.from_scipy_sparse(matrix), np.array([1.1, 1.2, 1.3])
    first = lambda s: solve(a * s, matrix.sum(1), full_output=True)[0][0]
    assert_allclose(jax.jit(jax.vmap(jax.hessian(first)))(scales), 2 / scales**3)
    assert len(made) == 3


@each_form
def test_their_patterns_keep_lanes_apart(form):
    f = lambda s: solve(a := form(A * s[0], MASK), B[:, 0] * s[1])[:2] + logdet(a)
    blocks = np.kron(np.eye(3), np.ones((2, 2)))
    assert_allclose(fdiff.sparsity(jax.vmap(f))(jnp.ones((3, 2))).toarray(), blocks)


def test_other_forms_of_input():
    a, x = chain(4), np.array([2.0, 3, 3, 2])
    for given in (a, BCSR.from_scipy_sparse(a.tocsr()), BCOO.fromdense(a.toarray(), n_batch=1)):
        assert_allclose([*solve(given, np.ones(4)), logdet(given)], [*x, np.log(5)])
    patterns = jnp.array([[[0, 0], [1, 1]], [[0, 1], [1, 0]]])
    each = jax.vmap(lambda places: solve(BCOO((x[:2], places), shape=(2, 2)), jnp.array([2, 6])))
    assert_allclose(each(patterns), [[1, 2], [2, 1]])
    assert_allclose(logdet(np.array([A, 2 * A])), np.linalg.slogdet([A, 2 * A])[1])
    with pytest.raises(TypeError, match="complex"):
        logdet(A + 0j)
    with pytest.raises(TypeError, match="'rtoll'"):
        solve(A, B, rtoll=1)


def test_dense_matrices_stay_on_the_device(float32):
    assert_lowers_for_accelerators(lambda a: solve(a, B).sum() + logdet(a), A)
    lanes = jax.ShapeDtypeStruct(jax.export.symbolic_shape("lanes"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(lambda s: solve(s * A, B))))(lanes)
    assert_allclose(exported.call(jnp.ones(2))[1], np.linalg.solve(A, B), atol=1e-5)


def test_wide_integers_do_not_wrap(float32):
    a = np.array([[3_000_000_000, 1], [1, 2]])
    assert_allclose(fdiff.linalg.solve(a, a[0]), [1, 0], atol=1e-6)


@each_form
def test_entries_of_wildly_different_sizes_are_solved_or_refused(form):
    rng, mp = np.random.default_rng(1), mpmath.mp.clone()
    mp.dps, sizes = 900, 10 ** rng.uniform(-90, 90, (300, 5, 5))
    matrices = rng.normal(size=sizes.shape) * sizes
    matrices *= (rng.random(sizes.shape) < 0.7) | np.eye(5, dtype=bool)
    inverses = np.array([(mp.matrix(a.tolist()) ** -1).tolist() for a in matrices], float)

    def both(a):
        x, pull = jax.vjp(lambda b: solve(form(a, np.ones((5, 5))), b), jnp.ones(5))
        return x, *pull(jnp.eye(5)[0])

    for found, exact in zip(jax.jit(jax.vmap(both))(matrices), (inverses.sum(2), inverses[:, 0])):
        errors = abs(found - exact).max(1) / abs(exact).max(1)
        assert np.nanmax(errors) < 1e-6 and np.isnan(errors).mean() < 0.1


@each_form
@pytest.mark.parametrize("x64", [False, True])
def test_unknowns_that_are_zero_or_far_below_rounding_are_no_failure(form, x64):
    """A queue's stationary distribution, and a grid with supports written as equations."""
    queue = np.diag(np.full(99, 0.125), -1) + np.diag(np.ones(99), 1)
    queue -= np.diag(queue.sum(0))
    queue[-1], held = 1, np.arange(100) % 3 == 0
    supported = np.where(held[:, None], np.eye(100) / 1024, grid(10).toarray())
    for a, b in (queue, np.eye(100)[-1]), (supported, 1.0 * ~held):
        with jax.enable_x64(x64):
            assert_allclose(solve(form(a), b), np.linalg.solve(a, b), atol=1e-12 if x64 else 1e-5)


def test_the_route_to_the_host_that_accelerators_take(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, default, **_: default(*xs))
    a, scales = BCOO.from_scipy_sparse(chain(11)), np.array([1.0, 2.0])
    f = lambda s: solve(a * s, jnp.ones(11))[0] + logdet(a * s)
    assert_allclose(jax.jit(jax.vmap(jax.grad(f)))(scales), 11 / scales - 5.5 / scales**2)
