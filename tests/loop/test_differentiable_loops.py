"""`differentiable` on other people's loops."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose

import fdiff
from fdiff import differentiable
from tests.support import derivative


def power(p):
    """p**7 near 2."""
    return lax.while_loop(lambda x: x < 100, lambda x: p * x, 1.0)


WRAPPED = {
    "alone": power,
    "fori_loop": lambda p: lax.fori_loop(0, jnp.int32(p) + 5, lambda _, x: p * x, 1.0),
    "jit": jax.jit(power),
    "checkpoint": jax.checkpoint(power),
    "cond": lambda p: lax.cond(p > 0, power, jnp.sin, p),
    "scan": lambda p: lax.scan(lambda c, _: (c + power(p) / 2, None), 0.0, length=2)[0],
    "while": lambda p: lax.while_loop(lambda x: x < 100, lambda x: x + power(p) / 2, 0.0),
    "construct": lambda p: fdiff.while_loop(lambda x: x < 100, lambda x: x + power(p) / 2, 0.0),
}


@pytest.mark.parametrize("place", WRAPPED)
def test_loop_at_any_depth(place):
    assert jax.jit(jax.value_and_grad(differentiable(WRAPPED[place])))(2.0) == (128, 448)


def test_second_order_eagerly():
    assert derivative(differentiable(power), "rr")(2.0) == 1344


def test_finished_lanes_inside_the_function_leak_nothing():
    # The lanes take no step, one step and three, and each ends outside the domain of sqrt.
    lane = lambda p, x: lax.while_loop(lambda x: x > 0, lambda x: p * jnp.sqrt(x) - 1, x)
    total = lambda p, xs: jax.vmap(lane, (None, 0))(p, xs).sum()
    args = 1.0, jnp.array([-1.0, 0.25, 16.0])
    dp, dxs = jax.jit(jax.grad(differentiable(total), (0, 1)))(*args)
    assert_allclose(dxs, [1, 1, 0.021087193454664], rtol=1e-12)
    assert_allclose(dp, jax.jacfwd(total)(*args), rtol=1e-12)


def test_custom_rule_is_kept():
    steep = jax.custom_jvp(power)
    steep.defjvp(lambda p, dp: (steep(*p), 5 * dp[0]))
    assert jax.grad(differentiable(lambda p: steep(p) + power(p)))(2.0) == 453


def test_python_sees_what_is_not_differentiated():
    def f(p, mode, weights, *, repeats):
        if mode == "power" and jnp.all(weights > 0):
            return sum(power(p) for _ in range(repeats)), "done"
        return p, "skipped"

    g = fdiff.grad(differentiable(f, numerical=False), has_aux=True)
    assert g(2.0, "power", jnp.ones(2), repeats=2) == (896, "done")


def test_function_that_cannot_be_traced_is_named():
    f = differentiable(lambda p: power(p) if p > 0 else p, numerical=False)
    assert f(2.0) == 128
    with pytest.raises(fdiff.NotDifferentiableError, match=r"test_differentiable_loops.py:\d+"):
        jax.grad(f)(2.0)


@pytest.mark.parametrize("grad", [jax.grad, fdiff.grad])
def test_wrapping_a_derivative_is_too_late(grad):
    with pytest.raises(fdiff.NotDifferentiableError, match="inside every derivative"):
        differentiable(grad(power))(2.0)


def test_f_must_be_a_function():
    with pytest.raises(TypeError, match="f must be a function"):
        differentiable(3)
