"""Complex unknowns, and `linalg.solve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import fdiff
from fdiff import ConvergenceError, fixed_point, root, truncated
from fdiff.linalg import solve


@pytest.mark.parametrize("x64", [False, True])
def test_a_complex_root_to_third_order(x64):
    f = lambda p: root(lambda z: z**2 + p, 1 + 1j)
    with jax.enable_x64(x64):
        found = [f(4.0), fdiff.D(f)(4.0), 1j * jax.grad(lambda p: f(p).imag)(4.0)]
        found.append(fdiff.D(f, order=3)(4.0))
        assert found[0].dtype == (np.complex128 if x64 else np.complex64)
    assert_allclose(found, [2j, 0.25j, 0.25j, 3j / 256], rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "anderson"}, {"precondition": lambda z, r: r}, {"linear_solve": truncated(9)}],
)
def test_a_map_that_is_not_holomorphic_with_a_real_unknown_beside_it(options):
    def total(c):
        f = lambda v: {"z": v["z"].conj() * 0.3j + c, "size": (abs(v["z"]) ** 2).sum()}
        return fixed_point(f, {"z": jnp.ones(2, complex), "size": 0.0}, **options)["size"]

    exact = lambda c: (abs((c + 0.3j * c.conj()) / 0.91) ** 2).sum()
    c = jnp.array([1 + 2j, -0.5j])
    assert_allclose(total(c), exact(c), rtol=1e-9)
    assert_allclose(jax.grad(total)(c), jax.grad(exact)(c), rtol=1e-7)


def test_the_other_keywords_with_complex_unknowns():
    (z, aux), info = root(lambda z: (z**3 + 8, z * 2), 1 + 1j, has_aux=True, full_output=True)
    assert_allclose([z, aux / 2], 1 + 3**0.5 * 1j)
    assert info.converged and 0 <= info.error < 1e-7
    phase = root(lambda z: z * (abs(z) ** 2 - 4), 2 + 0.5j, eq=lambda z: z.imag)
    assert_allclose(phase, 2, atol=1e-12)
    with pytest.raises(TypeError, match="bounds"):
        root(lambda z: z - 1j, 0j, bounds=(0, 1))
    with pytest.raises(TypeError, match="complex x0"):
        root(lambda z: z - 1j, 0.0)


def _system(n, dtype=float):
    a, other, b = np.random.default_rng(n).normal(size=(3, n, n))
    return (a + (1j * other if dtype is complex else 0)) / n**0.5 + 3 * np.eye(n), b


@pytest.mark.parametrize("form", [jnp.asarray, BCOO.fromdense, lambda a: lambda x: a @ x])
@pytest.mark.parametrize(("n", "columns"), [(1, 0), (5, 0), (5, slice(3)), (150, slice(2))])
def test_a_linear_system_and_its_derivatives(form, n, columns):
    a, b = _system(n)
    b = b[:, columns]
    ours = lambda p: (solve(form(a * p + np.eye(n)), b * p) ** 2).sum()
    plain = lambda p: (jnp.linalg.solve(a * p + np.eye(n), b * p) ** 2).sum()
    for d in (fdiff.grad, lambda f: fdiff.D(fdiff.D(f))):
        assert_allclose(d(ours)(1.5), d(plain)(1.5), rtol=1e-7)


@pytest.mark.parametrize("n", [4, 200])
def test_complex_and_badly_scaled_systems_in_float32(float32, n):
    a, b = _system(n, complex)
    assert_allclose(solve(a, b[0]), np.linalg.solve(a, b[0]), atol=1e-5)
    rows, columns = 10 ** np.random.default_rng(0).uniform(-6, 6, size=(2, n))
    x = solve(a.real * rows[:, None] / columns, b[0] * rows)
    assert_allclose(x / columns, np.linalg.solve(a.real, b[0]), atol=1e-4)


def test_a_function_of_pytrees_and_integers():
    x = solve(
        lambda v: {"a": 2 * v["a"] + v["b"].sum(), "b": 4 * v["b"]}, {"a": 4, "b": np.ones(2) * 4}
    )
    assert_allclose([x["a"], *x["b"]], 1)
    assert_allclose(solve([[2, 0], [0, 4]], [1, 1]), [0.5, 0.25])


@pytest.mark.parametrize("n", [3, 120])
def test_a_singular_system_is_loud(n):
    a, b = np.ones((n, n)), np.arange(n) + 1.0
    with pytest.raises(ConvergenceError, match=r"linalg\.solve at .*test_complex"):
        solve(a, b)
    assert np.isnan(jax.jit(solve)(a, b)).all()
    with pytest.raises(ValueError, match="square"):
        solve(a[1:], b)
