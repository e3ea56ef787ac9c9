"""Scalar solves take other code in a nest and in a large batch, and must give the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import fdiff
from fdiff import Status, argmin, root

sqrt = lambda p: root(lambda x: x * x - p, 1.0)
square = lambda p: root(lambda y: sqrt(y) - p, 1.0)
on_host = lambda x: jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), x.dtype), x)

NESTS = {
    "constant operands": (lambda p: square(3.0), 9),
    "a dropped operand": (lambda p: root(lambda y: sqrt(y) - lax.select(True, 2.0, p), 1.0), 4),
    "no dependence on the unknown": (lambda p: root(lambda y: sqrt(p), 1.0), np.nan),
    "an integer operand": (lambda p: square(p.astype(int)), 9),
    "a callback": (lambda p: root(lambda y: sqrt(y) - on_host(p - 3), 2.0), 1),
    "a sort": (lambda p: root(lambda y: jnp.sort(jnp.array([9, sqrt(y)]))[0] - p, 1.0), 9),
    "in a scan": (lambda p: lax.scan(lambda y, _: (square(y), None), p, length=2)[0], 81),
    "in a branch": (lambda p: lax.cond(p > 0, square, lambda p: p, p), 9),
    "inner failure": (lambda p: root(lambda y: sqrt(-p) - y, 1.0), np.nan),
}


@pytest.mark.parametrize(("f", "expected"), NESTS.values(), ids=NESTS)
def test_nest(f, expected):
    assert_allclose(jax.jit(f)(3.0), expected, rtol=1e-12)


def test_lanes_of_a_large_batch_fail_and_recover_on_their_own():
    p = np.r_[-1, np.nan, 1e-20, 1e20, np.linspace(0.5, 4, 2000)]
    solve = lambda p: root(lambda x: x * x - p, 1.0, full_output=True)
    x, info = jax.vmap(solve)(p)
    assert_allclose(x[2:], np.sqrt(p[2:]), rtol=1e-12)
    assert info.converged.tolist() == [False, False] + [True] * 2002
    assert info.status[1] == Status.NON_FINITE
    with pytest.raises(fdiff.ConvergenceError):
        fdiff.checked(jax.vmap(sqrt))(p)


def test_derivative_of_a_large_batch_of_nests():
    slopes = jax.jit(jax.vmap(jax.grad(square)))
    for p in (np.linspace(1, 1.5, 1000), np.geomspace(0.01, 100, 1000)):
        assert_allclose(slopes(p), 2 * p, rtol=1e-10)


def test_a_large_batch_leaves_a_maximum():
    starts = np.r_[0, np.linspace(2.5, 3.5, 1000)]
    assert_allclose(jnp.cos(jax.vmap(lambda x0: argmin(jnp.cos, x0))(starts)), -1)


@pytest.mark.parametrize("x64", [False, True])
def test_overshoots_and_warm_starts_end_as_without_the_fast_path(x64):
    def solve(p, x0, **options):
        return jax.value_and_grad(lambda p: root(lambda x: x**3 + x - p, x0, **options))(p)

    with jax.enable_x64(x64):
        x = np.r_[0, 2, np.linspace(-9, 9, 298)]
        p, rtol = x**3 + x, 1e-12 if x64 else 2e-6
        for starts in (np.ones_like(x), x, x * (1 + 1e-7)):
            for options in ({}, {"bounds": (-np.inf, np.inf)}):
                found = jax.vmap(lambda p, x0, options=options: solve(p, x0, **options))(p, starts)
                assert_allclose(found, [x, 1 / (3 * x**2 + 1)], rtol=rtol, atol=1e-15)


def test_a_warm_start_beside_a_multiple_root_has_no_derivative(float32):
    solve = lambda p, x0: root(lambda x: (x - 1) ** 3 - p, x0)
    starts = 1 + np.r_[np.geomspace(1e-7, 1e-2, 100), -np.geomspace(1e-7, 1e-2, 100)]
    x, slopes = jax.vmap(jax.value_and_grad(solve), (None, 0))(0.0, starts)
    assert_allclose(x, 1, atol=1e-3)
    assert not np.isfinite(slopes).any()


def test_a_large_product_on_a_cpu_is_left_to_xla_and_stays_accurate(float32):
    a = np.random.default_rng(0).normal(size=(300, 300)) / 60
    solve = jax.jit(lambda a, b: fdiff.fixed_point(lambda x: a @ x + b, b))
    assert_allclose(solve(a, a[0]), np.linalg.solve(np.eye(300) - a, a[0]), atol=1e-5)
    code = solve.trace(a, a[0]).lower(lowering_platforms=("cpu",)).as_text()
    products = [line for line in code.splitlines() if "dot_general" in line and "300x300" in line]
    assert products and not any("HIGHEST" in line for line in products)
