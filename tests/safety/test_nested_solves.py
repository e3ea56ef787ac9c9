"""Solves under derivatives and inside each other, on both backends and in both precisions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fdiff
from fdiff import reference
from fdiff.testing import cross_check

LEADER_CHAIN = [3.078461353890448, 5.003411895703217, 6.225778671226194, 7.018961944140122]


@pytest.fixture(params=[True, False], ids=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param):
        yield


def derivatives(ad, f, x, modes):
    """`f(x)` and one more derivative for each mode, innermost first, from a single solve."""
    g = lambda x: [f(x)]
    for mode in modes:
        g = lambda x, g=g, mode=mode: _extended(ad, g, x, mode)
    return g(x)


def _extended(ad, g, x, mode):
    last = lambda x: ((values := g(x))[-1], values)
    slope, values = ad.grad(last, mode=mode, has_aux=True)(x)
    return [*values, slope]


CASES = {
    "kepler": (
        lambda ad, e: ad.root(lambda x: x - e * ad.math.sin(x) - 1, 1),
        0.5,
        ("reverse", "forward", "reverse"),
        [1.4987011335178, 1.0346672323735, -0.39919536674115, -2.8127892253187],
    ),
    "fixed point": (
        lambda ad, p: ad.fixed_point(lambda x: ad.math.cos(p * x), 0),
        1.0,
        ("forward", "reverse"),
        [0.73908513321516, -0.29747434150983, 0.15333789131434],
    ),
    "started on the root": (
        lambda ad, p: ad.root(lambda x: x**2 - p, 2),
        4.0,
        ("reverse", "reverse"),
        [2, 1 / 4, -1 / 32],
    ),
    "float exponent": (
        lambda ad, p: ad.root(lambda x: x + 0.1 * (x - p) ** 2.0, 0),
        1.0,
        ("forward", "forward"),
        [math.sqrt(15) - 4, -0.2909944487358, -0.4303314829119],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_implicit_derivatives(name, precision):
    solve, p, modes, expected = CASES[name]
    program = lambda ad, p: derivatives(ad, lambda p: solve(ad, p), p, modes)
    assert cross_check(program, p, expected=expected)


def test_second_derivative_inside_scan(precision):
    step = lambda p, _: (fdiff.root(lambda x: x**2 - p, 2), None)
    once = lambda p: jax.lax.scan(step, p, length=1)[0]
    got = derivatives(fdiff, once, 4.0, ("reverse", "forward"))
    assert got == pytest.approx([2, 1 / 4, -1 / 32], rel=1e-5)


def test_poor_starts(precision):
    def program(ad, far, near, on):
        lowest = lambda x0: ad.math.cos(ad.argmin(ad.math.cos, x0) / 2)
        return ad.root(ad.math.atan, far), lowest(near), lowest(on)

    # cos(x / 2) vanishes at the odd multiples of π.
    assert cross_check(program, 10.0, 0.1, 0.0, expected=(0, 0, 0))


@pytest.mark.parametrize(
    ("solver", "f", "x0"),
    [
        ("root", lambda x: x**2 + 1, 1.0),
        ("argmin", lambda x: x, 0.0),
        ("argmin", lambda x: -(x**2), 1.0),
    ],
)
def test_no_solution_is_loud(solver, f, x0, precision):
    for ad in (reference, fdiff):
        with pytest.raises(fdiff.ConvergenceError):
            getattr(ad, solver)(f, x0)
    assert math.isnan(jax.jit(lambda x0: getattr(fdiff, solver)(f, x0))(x0))


def total(ad, k, Q):
    if k == 0:
        return Q
    profit = lambda q: q * (10 - total(ad, k - 1, Q + q)) - q - 0.1 * q**3
    return total(ad, k - 1, Q + ad.argmax(profit, 1))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.sweep
def test_leader_chain(depth, precision):
    assert cross_check(total, depth, 0.0, expected=LEADER_CHAIN[depth - 1])


@pytest.mark.parametrize("depth", [3, 4])
@pytest.mark.sweep
def test_deep_leader_chain_on_the_reference(depth):
    assert total(reference, depth, 0) == pytest.approx(LEADER_CHAIN[depth - 1], rel=1e-13)


def _sinh(x):
    return fdiff.root(lambda z: jnp.arcsinh(z) - x, jnp.ones_like(x))


def _solved_sinh(x):
    mixing = jnp.array([[1, 0.9], [0.9, 1]], x.dtype)
    return fdiff.linalg.solve(2 * mixing, mixing @ jnp.sinh(x) * 2)


@pytest.mark.parametrize(("inner", "shape"), [(_sinh, ()), (_sinh, (2,)), (_solved_sinh, (2,))])
def test_an_inner_estimate_of_error_does_not_pass_for_a_singular_jacobian(precision, inner, shape):
    """The estimate is erratic, and the outer solve compares its noise at two close points."""

    def slope(p):
        solved = lambda p, start: fdiff.root(lambda x: inner(x) - p, start).mean()
        return jax.jvp(solved, (p, jnp.full(shape, jnp.arcsinh(p))), (1 + 0 * p, jnp.zeros(shape)))

    ps = jnp.linspace(0.1, 2, 400)
    found = jax.jit(lambda ps: jax.lax.map(slope, ps))(ps)
    assert_allclose(found, [np.arcsinh(ps), (1 + ps**2) ** -0.5], rtol=2e-5)


def test_a_function_of_a_matrix_leaves_a_solve_all_its_digits(precision):
    matrix = lambda x: jnp.array([[x, 1], [1, x]])
    trace = lambda x: jnp.trace(fdiff.linalg.funm(jnp.exp, matrix(x)))
    found = jax.jit(lambda: fdiff.root(lambda x: trace(x) - 7, 3.0))()
    assert found == pytest.approx(math.log(3.5 / math.cosh(1)), abs=16 * float(np.spacing(found)))
