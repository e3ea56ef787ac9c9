"""Expected values are mpmath's finite differences of its own factorisations, in 60 digits."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import fdiff
from fdiff import kinks
from fdiff.linalg import det, funm, polar, projector
from tests.support import assert_lowers_for_accelerators, derivative, is_loud

mp = mpmath.mp.clone()
mp.dps = 60
S = np.array([[1.0, 2, 0], [2, -1, 1], [0, 1, 3]])
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
WEIGHTS = np.random.default_rng(1).normal(size=(5, 5))


def weighed(m):
    return (m * WEIGHTS[: m.shape[0], : m.shape[1]]).sum().real


def series(f, a, s, order):
    """The Taylor coefficients of `weighed(f(a + t s))`, by central differences."""

    def at(t):
        m = f(mp.matrix(a.tolist()) + t * mp.matrix(s.tolist()))
        entries = np.ndindex(m.rows, m.cols)
        return mp.re(sum(m[i, j] * float(WEIGHTS[i, j]) for i, j in entries))

    with mp.workdps(60 + 20 * order):
        h = mp.mpf(10) ** -20
        sums = lambda k: sum(
            (-1) ** j * math.comb(k, j) * at((k - 2 * j) * h) for j in range(k + 1)
        )
        return [float(sums(k) / (2 * h) ** k / math.factorial(k)) for k in range(order + 1)]


def by_spectrum(g):
    def f(a):
        x, q = mp.eigh(a)
        return q * mp.diag([g(i, v) for i, v in enumerate(x)]) * q.H

    return f


def mp_polar(a):
    u, _, v = mp.svd(a, full_matrices=False)
    return u * v


def near_tie(gap, turn=TURN):
    a = turn @ np.diag([2, 2 + gap, 5]) @ turn.T
    return (a + a.T) / 2


@pytest.mark.parametrize("turn", [np.eye(3), TURN], ids=["diagonal", "rotated"])
@pytest.mark.sweep
def test_the_derivatives_at_a_tie(turn):
    at = lambda f: lambda s: turn.T @ f(turn @ (np.diag([2, 2, 5]) + s * S) @ turn.T) @ turn
    logarithm = at(lambda a: funm(jnp.log, a))
    for modes in ("ff", "fr", "rf", "rr"):
        assert derivative(lambda s: logarithm(s).trace(), modes)(0.0) == pytest.approx(-3.06)
    for modes in "fr":
        assert derivative(at(lambda a: funm(jnp.sqrt, a)), modes)(0.0)[0, 1] == pytest.approx(
            0.5**0.5
        )
        assert derivative(at(lambda a: projector(a, 2)), modes)(0.0)[1, 2] == pytest.approx(-1 / 3)
        assert is_loud(
            lambda modes=modes: jax.jit(derivative(at(lambda a: projector(a, 1)), modes))(0.0)
        )
    with pytest.raises(
        fdiff.NotDifferentiableError, match=r"test_matrix_functions.py.*no derivative"
    ):
        jax.grad(lambda s: at(lambda a: projector(a, 1))(s)[0, 1])(0.0)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-9), (np.float32, 3e-4)])
def test_funm_at_every_distance_from_a_tie(dtype, rtol):
    matrices = np.array([near_tie(gap) for gap in [0, *10.0 ** -np.arange(0, 15, 1.5)]], dtype)
    f = lambda a: fdiff.taylor(lambda a: weighed(funm(jnp.log, a)), 4)(a, S.astype(dtype))
    found = np.transpose(jax.jit(jax.vmap(f))(matrices))
    exact = [series(by_spectrum(lambda i, x: mp.log(x)), a, S, 4) for a in matrices]
    assert_allclose(found, exact, rtol=rtol, atol=rtol / 10)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_funm_in_any_units_in_float32(float32, scale):
    f = lambda s: weighed(funm(jnp.sqrt, scale * (near_tie(1e-4) + s * jnp.array(S)))) / scale**0.5
    exact = series(by_spectrum(lambda i, x: mp.sqrt(x)), near_tie(1e-4), S, 2)
    assert_allclose([derivative(f, "r")(0.0), derivative(f, "fr")(0.0) / 2], exact[1:], rtol=1e-4)


@pytest.mark.parametrize("modes", ["fr", "rf", "rr"])
def test_a_parameter_at_which_g_is_a_polynomial(modes):
    a = np.diag([0.1, 0.1, 5])
    outer, inner = (jax.jacfwd if mode == "f" else jax.jacrev for mode in modes)
    f = lambda p, s: weighed(funm(lambda x: x**p, a + s * S))
    exact = series(by_spectrum(lambda i, x: x**2 * mp.log(x)), a, S, 1)[1]
    assert outer(inner(f, 0), 1)(2.0, 0.0) == pytest.approx(exact, rel=1e-10)


@pytest.mark.sweep
def test_a_steep_rise_is_not_hidden_by_an_offset_or_a_slope(float32):
    def entry(g, low, high):
        return lambda s: funm(g, jnp.array([[low, s], [s, high]]))

    for centre in 0, 1000:
        f = entry(lambda x, c=centre: 1e4 + jnp.tanh(x - c), centre - 20, centre + 20)
        assert jax.jacrev(f)(0.0)[0, 1] == pytest.approx(2 / 40, rel=1e-3)
    f = entry(lambda x: 100 * x + jnp.tanh(x), -20, 30)
    assert jax.hessian(f)(0.0)[0, 0] == pytest.approx(2 * 2 / 50**2, rel=1e-2)


def test_a_kink_between_close_eigenvalues():
    f = lambda s: funm(lambda x: x**2 + jax.nn.relu(x), jnp.array([[-1e-9, s], [s, 3e-9]]))[0, 1]
    assert jax.grad(f)(0.0) == pytest.approx(0.75 + 2e-9, rel=1e-12)


@pytest.mark.sweep
def test_a_complex_function_of_a_hermitian_matrix():
    a, s = np.eye(3) + 0j, S + 1j * (np.triu(S, 1) - np.tril(S, -1))
    f = lambda t: weighed(funm(lambda x: jnp.exp(-2j * x), a + t * s))
    exact = series(lambda a: mp.expm(-2j * a), a, s, 2)
    assert_allclose([f(0.0), jax.grad(f)(0.0), jax.hessian(f)(0.0) / 2], exact, rtol=1e-10)


def test_projector_to_high_order():
    a, s = near_tie(1e-9) + 0j, S + 1j * (np.triu(S, 1) - np.tril(S, -1))
    f = lambda a: weighed(projector(a, 2))
    exact = series(by_spectrum(lambda i, x: int(i < 2)), a, s, 7)
    assert_allclose(fdiff.taylor(f, 7)(a, s), exact, rtol=1e-9)
    assert derivative(lambda t: f(a + t * s), "rfr")(0.0) == pytest.approx(6 * exact[3])


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (2, 4)])
@pytest.mark.parametrize("unit", [1, 1j])
def test_polar_at_repeated_singular_values(shape, unit):
    rng = np.random.default_rng(2)
    a, s = np.eye(*shape) * unit, rng.normal(size=shape) + unit * rng.normal(size=shape)
    a[0, 0] = 3
    assert_allclose(polar(a + s)[1], scipy.linalg.polar(a + s)[1], atol=1e-12)
    f, exact = lambda a: weighed(polar(a)[0]), series(mp_polar, a, s, 5)
    assert_allclose(fdiff.taylor(f, 5)(a, s), exact, rtol=1e-9, atol=1e-12)
    assert derivative(lambda t: f(a + t * s), "rr")(0.0) == pytest.approx(2 * exact[2])


def test_polar_below_full_rank_has_no_derivative():
    with pytest.raises(fdiff.NotDifferentiableError, match="singular value of zero"):
        jax.grad(lambda a: polar(a)[0].sum())(jnp.ones((3, 2)))


@pytest.mark.parametrize("unit", [1, 1j])
def test_det_at_every_rank(unit):
    rng = np.random.default_rng(3)
    normal = lambda *shape: rng.integers(-3, 4, shape) + unit * rng.integers(-3, 4, shape) + 0.0
    units = 2.0 ** np.array([-30, 0, 10, 20, 0])[:, None]
    matrices = np.array([units * (normal(5, rank) @ normal(rank, 5)) for rank in range(1, 6)])
    s, f = units * normal(5, 5), lambda a: weighed(det(a)[None, None])
    exact = np.array([series(lambda a: mp.matrix([[mp.det(a)]]), a, s, 6) for a in matrices])
    each = lambda g: jax.jit(jax.vmap(g))(matrices)
    close = lambda found, k: assert_allclose(found, exact.T[k], atol=1e-10 * abs(exact).max())
    close(each(lambda a: fdiff.taylor(f, 6)(a, s)), slice(None))
    close(each(lambda a: jax.grad(lambda t: f(a + t * s))(0.0)), 1)
    close(each(lambda a: jax.hessian(lambda t: f(a + t * s))(0.0) / 2), 2)


def test_det_of_zero():
    exact = [0, 0, 0, 0, 0, np.linalg.det(WEIGHTS), 0]
    assert_allclose(fdiff.taylor(det, 6)(np.zeros((5, 5)), WEIGHTS), exact, atol=1e-12)


def test_the_gradient_of_a_large_determinant_in_float32(float32):
    a = np.random.default_rng(4).normal(size=(200, 200)) / 200**0.5 * math.e**0.5
    exact = np.linalg.det(a) * np.linalg.inv(a).T
    assert_allclose(jax.grad(det)(jnp.asarray(a)), exact, atol=1e-2 * abs(exact).max())


def test_kinks_finds_ties_up_to_rounding_and_says_what_to_use():
    a = near_tie(0)
    for f, advice in [
        (lambda a: jnp.linalg.eigh(a)[1], "linalg.funm"),
        (lambda a: jnp.linalg.eigvals(a).real, "linalg.funm"),
        (lambda a: jnp.linalg.svd(a)[0], "linalg.polar"),
        (lambda a: jnp.linalg.det(jnp.kron(a - 2 * np.eye(3), np.eye(2))), "linalg.det"),
    ]:
        assert advice in str(kinks.find(f)(a))
        assert not kinks.find(f)(a + S)
    assert not kinks.find(lambda a: funm(jnp.abs, a) + polar(a)[0] + projector(a, 2))(a)
    assert [k.operation for k in kinks.find(lambda a: funm(jnp.abs, a))(jnp.zeros((2, 2)))] == [
        "abs"
    ]


@pytest.mark.sweep
def test_under_resolve_they_are_right_or_loud():
    f = kinks.resolve(lambda s: jnp.linalg.det(jnp.diag(jnp.array([s, 1, 2, 3]))))
    assert jax.grad(f)(0.0) == jax.jacfwd(f)(0.0) == pytest.approx(6)

    def trace(s, a):
        x, q = jnp.linalg.eigh(a + s * S)
        return ((q * jnp.log(x)) @ q.T)[0, 1]

    assert is_loud(lambda: jax.grad(kinks.resolve(trace))(0.0, near_tie(0)))
    assert is_loud(lambda: jax.jacfwd(kinks.resolve(trace))(0.0, near_tie(0)))
    exact = scipy.linalg.logm(np.block([[near_tie(1), S], [0 * S, near_tie(1)]]))[0, 4]
    assert jax.grad(kinks.resolve(trace))(0.0, near_tie(1)) == pytest.approx(exact)


def test_batches_bad_input_and_limits():
    assert_allclose(funm(jnp.exp, np.array([[S, -S]]))[0, 1], scipy.linalg.expm(-S), atol=1e-12)
    with pytest.raises(ValueError, match="not symmetric"):
        funm(jnp.exp, np.triu(S))
    assert np.isnan(jax.jit(lambda a: projector(a, 1))(np.triu(S))).all()
    with pytest.raises(fdiff.NotDifferentiableError, match="lower order"):
        fdiff.taylor(lambda a: funm(jnp.exp, a), 4)(np.eye(100), np.eye(100))
    each = lambda a: funm(jnp.exp, a) + polar(a)[1] + projector(a, 1) + det(a)
    assert_lowers_for_accelerators(lambda a: each(a).sum(), np.eye(5))


def test_a_function_whose_own_derivatives_are_noisy(float32):
    a, g = np.diag([0.01, 0.011, 0.5]), lambda x: jnp.expm1(x) / x
    exact = series(by_spectrum(lambda i, x: mp.expm1(x) / x), a, S, 2)
    found = fdiff.taylor(lambda a: weighed(funm(g, a)), 2)(jnp.array(a), jnp.array(S))
    # JAX's own second derivative of `g` has two digits here.
    assert_allclose(found, exact, rtol=0.05)


def test_checked_raises_for_an_asymmetric_matrix_under_jit():
    root = jax.jit(lambda a: fdiff.linalg.funm(jnp.sqrt, a))
    skew = jnp.array([[4.0, 1], [0, 4]])
    assert np.isnan(root(skew)).all()
    with pytest.raises(ValueError, match="not symmetric"):
        fdiff.checked(root)(skew)


def test_a_matrix_that_is_slightly_asymmetric_is_refused(float32):
    for s in (0.1, 1e-4):
        with pytest.raises(ValueError, match="not symmetric"):
            funm(jnp.sqrt, jnp.array([[4, s], [0, 9]]))
    q = np.linalg.qr(np.random.default_rng(5).normal(size=(200, 200)))[0].astype(np.float32)
    rounded = (q * np.arange(200, dtype=np.float32)) @ q.T
    assert_allclose(projector(rounded, 1), np.outer(q[:, 0], q[:, 0]), atol=1e-4)


def test_derivatives_along_a_direction_that_is_not_hermitian():
    entry = lambda s: funm(jnp.sqrt, jnp.array([[4, s], [0, 9]]))[0, 1]
    assert [derivative(entry, mode)(0.0) for mode in "fr"] == pytest.approx([0.2, 0.2])
    a, s = near_tie(1), WEIGHTS[:3, :3]

    def lowest(a):
        x, q = mp.eig(a)
        return q * mp.diag([int(mp.re(v) < 4) for v in x]) * q**-1

    for ours, theirs in (lambda a: funm(jnp.exp, a), mp.expm), (lambda a: projector(a, 2), lowest):
        found = fdiff.taylor(lambda a, f=ours: weighed(f(a)), 3)(a, s)
        assert_allclose(found, series(theirs, a, s, 3), rtol=1e-8)


def test_rounding_does_not_move_an_eigenvalue_off_a_branch_point(float32):
    factors = np.random.default_rng(6).integers(-4, 5, (50, 6, 5))
    singular, identity = np.float32(factors @ factors.mT), np.eye(6)

    def both(m, at):
        trace = lambda s: funm(lambda x: jnp.sqrt(x - at), m + (at + s) * identity).trace()
        return jax.value_and_grad(trace)(0.0)

    each = jax.jit(jax.vmap(both, (0, None)))
    for values, slopes in (each(singular, 0.0), each(singular, 1.0)):
        assert_allclose(values, np.linalg.svd(factors, compute_uv=False).sum(1), rtol=1e-4)
        assert not np.isfinite(slopes).any()
    assert funm(jnp.log, np.diag([1e-20, 1]))[0, 0] == pytest.approx(np.log(1e-20))


def test_a_nan_or_a_sparse_matrix_is_refused():
    for f in (det, polar, lambda a: funm(jnp.exp, a), lambda a: projector(a, 1)):
        with pytest.raises(ValueError, match=r"test_matrix_functions.*NaN"):
            f(np.diag([1, np.nan]))
        with pytest.raises(TypeError, match="logdet"):
            f(BCOO.fromdense(S))
