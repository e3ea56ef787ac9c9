"""The primitive, the walker and the compile cache, on a construct small enough to read."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff._compile import Construct
from fdiff._jaxpr.walker import Rewriter
from fdiff._tracing.closures import stage
from fdiff._tracing.trees import push
from tests.support import compilations, derivative, mode_mixes


@dataclass(frozen=True)
class Bisection(Construct):
    """Its body has derivative zero, so only the rule can give a right answer."""

    def run(self, f):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            below = f(middle) < 0
            return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

        return lax.fori_loop(0, 60, halve, (jnp.zeros(()), jnp.full((), 10.0, float)))[0]

    def jvp(self, args, tangents):
        x = self(*args)
        change = push(lambda f: f(x), args, tangents)[1]
        return x, -change / jax.grad(args[0])(x)


@dataclass(frozen=True)
class Slope(Construct):
    differentiates = 1

    def run(self, f, x):
        return jax.grad(f)(x)


def sqrt(a):
    return Bisection()(stage(lambda x: x * x - a, jnp.zeros(())))


@pytest.mark.parametrize("modes", mode_mixes(2))
def test_the_rule_survives_scan_at_second_order(modes):
    fourth_root = lambda a: lax.scan(lambda c, _: (sqrt(c), None), a, length=2)[0]
    assert derivative(fourth_root, modes)(4.0) == pytest.approx(-3 / 16 * 4**-1.75)


def test_lanes_inside_and_outside_a_derivative():
    a = jnp.array([[1.0, 4.0], [9.0, 16.0]])
    twice = lambda f: jax.vmap(jax.vmap(f), in_axes=1, out_axes=1)
    np.testing.assert_allclose(twice(jax.grad(sqrt))(a), 0.5 / a**0.5)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda a: twice(sqrt)(a).sum()))(a), 0.5 / a**0.5)


def tangled(x, k):
    y = lax.scan(lambda c, t: (c * k + t, c), x, jnp.arange(3.0), reverse=True)[0]
    y = lax.while_loop(lambda y: y < 40.0 * k, lambda y: y * 1.5, y)
    y = lax.cond(y > k, lambda: jax.jit(lambda z: z * k)(y), lambda: y)
    return jax.checkpoint(lambda y: jax.nn.softplus(y / 100) + k)(y) + sqrt(x + k)


def test_the_walker_changes_no_value():
    xs = jnp.array([0.5, 2.0, 30.0])
    f = stage(jax.vmap(lambda x: tangled(x, 1.25)), xs)
    np.testing.assert_allclose(Rewriter().rewritten(f)(xs), f(xs), rtol=1e-14)


def test_new_constants_at_any_depth_do_not_compile():
    def solve(k):
        smooth = lambda x: lax.scan(lambda c, _: (c * k, None), x, length=2)[0] + sqrt(x + k)
        return Slope()(stage(jax.jit(lambda x: smooth(x) + jax.nn.softplus(k * x)), 1.0), 1.0)

    solve(1.5)
    with compilations() as seen:
        slope = float(solve(3.0))
    assert not seen
    assert slope == pytest.approx(9 + 0.25 + 3 / (1 + np.exp(-3)))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_equal_values_with_different_rules_are_not_confused(kind):
    def with_slope(k):
        if kind == "jvp":
            f = jax.custom_jvp(lambda x: x)
            f.defjvp(lambda x, dx: (f(*x), k * dx[0]))
        else:
            f = jax.custom_vjp(lambda x: x)
            f.defvjp(lambda x: (x, None), lambda _, g: (k * g,))
        return Slope()(stage(f, 1.0), 1.0)

    assert [with_slope(2.0), with_slope(5.0)] == [2.0, 5.0]


def test_a_collective_over_lanes_is_refused_inside_a_construct_and_works_before_it():
    def inside(p):
        return fdiff.root(lambda x: x * x - lax.pmean(p, "i"), 1.0)

    def before(p):
        mean = lax.pmean(p, "i")
        return fdiff.root(lambda x: x * x - mean, 1.0)

    p = jnp.array([3.0, 5.0])
    with pytest.raises(fdiff.FdiffError, match=r"test_construct.py:\d+ has a collective .* 'i'"):
        jax.vmap(inside, axis_name="i")(p)
    slopes = fdiff.grad(lambda p: jax.vmap(before, axis_name="i")(p).sum())(p)
    np.testing.assert_allclose(slopes, [0.25, 0.25])
