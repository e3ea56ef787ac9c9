"""Derivatives of integrations against closed forms, where the state's error says nothing."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fdiff import ConvergenceError, NotDifferentiableError, checked, odeint, while_loop
from tests.ode.helpers import TIGHT, compiled, derivative
from tests.support import assert_lowers_for_accelerators


@pytest.mark.parametrize("mode", "fr")
def test_first_derivatives_where_nothing_moves(mode):
    def end(x, weights):
        """Independent equations; a weight of zero switches one off, so none helps another."""

        def f(y, t):
            pendulum, decay, _, logistic = y
            forced = weights[2] * x["big"] + weights[3] * x["p"] * jnp.cos(20 * t)
            swing = pendulum[1], -jnp.sin(pendulum[0])
            return swing, -decay, forced, weights[4] * logistic * (1 - logistic)

        y0 = (weights[0] * x["p"], 0.0), weights[1] * x["p"], 0.0, 0.1 + weights[4] * x["p"]
        (angle, _), decay, forced, logistic = odeint(f, y0, [0, 10, 40], **TIGHT)
        return angle[1] + decay[1] + forced[1] + logistic[2]

    x, dx = {"big": 0.0, "p": 0.0}, {"big": 0.0, "p": 1.0}
    forward = lambda weights: jax.jvp(lambda x: end(x, weights), (x,), (dx,))[1]
    along_p = compiled(forward if mode == "f" else lambda weights: jax.grad(end)(x, weights)["p"])
    slope = lambda *weights: along_p(np.array(weights, float))
    assert slope(1, 0, 0, 0, 0) == pytest.approx(np.cos(10), rel=1e-6)
    assert slope(0, 1, 0, 0, 0) == pytest.approx(np.exp(-10), abs=1e-8)
    assert slope(0, 0, 0, 0, 1) == pytest.approx(0, abs=1e-8)
    for big, small in [(0, 1), (1e6, 1), (1e6, 1e-6), (0, 1e-30), (0, 1e12)]:
        assert slope(0, 0, big, small, 0) / small == pytest.approx(np.sin(200) / 20, rel=1e-5)


def _switched(x):
    y0, p, t0, s, t1 = x
    f = lambda y, t: jnp.where(t < s, p * y * t, -y)
    return odeint(f, y0, jnp.stack([t0, t1, t1]), jumps=[5.0, s, -1.0])[-1] ** 2


def _switched_exactly(x):
    y0, p, t0, s, t1 = x
    return (y0 * jnp.exp(p * (s**2 - t0**2) / 2 - (t1 - s))) ** 2


@pytest.mark.parametrize("modes", ["fr", "rf", "rr"])  # The events' tests have "ff".
@pytest.mark.sweep
def test_curvature_in_state_parameter_times_and_jump(modes):
    def curvature(f, x, u, v):
        inner = lambda a: derivative(lambda b: f(x + a * u + b * v), modes[1])(0.0)
        return derivative(inner, modes[0])(0.0)

    found, exact = (compiled(partial(curvature, f)) for f in (_switched, _switched_exactly))
    for x in np.array([[1.5, 0.7, 0.2, 1.0, 2.0], [0.0, 0.0, 0.0, 1.0, 2.0]]):
        for u, v in product(np.eye(5), repeat=2):
            assert_allclose(found(x, u, v), exact(x, u, v), rtol=1e-6, atol=1e-8)


@pytest.mark.sweep
def test_third_derivative_at_a_zero_parameter_in_a_scan():
    def twice(p):
        f = lambda y, t: p * y * jnp.cos(20 * t)
        return jax.lax.scan(lambda y, _: (odeint(f, y, [0, 1])[-1], None), 1.0, length=2)[0]

    third = compiled(derivative(twice, "rff"))(0.0)
    assert third == pytest.approx((np.sin(20) / 10) ** 3, rel=1e-5)


@pytest.mark.parametrize("mode", "fr")
@pytest.mark.sweep
def test_a_jump_is_right_whatever_is_declared(mode):
    def end(s, declared, level):
        def f(y, t):
            kink, fixed = jnp.where(y[1] > 1.5, y[1], 1.5), jnp.where(t < 0.5, s, 0)
            return jnp.where(t < s, 1.0, 0.0) + fixed + jnp.where(y[1] > level, 1.0, 0.0), kink

        return sum(odeint(f, (0.0, s), [0, 2], jumps=[s + declared]))[-1]

    slope = compiled(lambda *rest: derivative(lambda s: end(s, *rest), mode)(1.0))
    assert slope(0.0, 99.0) == pytest.approx(1 + 0.5 + np.exp(5 / 3), rel=1e-5)
    assert slope(0.25, 99.0) == pytest.approx(1 + 0.5 + np.exp(5 / 3), rel=1e-5)
    assert slope(0.0, 2.0) == pytest.approx(1 + 0.5 + np.exp(5 / 3) + 1 / 1.5, rel=1e-5)


def _beyond(t, s):
    """`t > s`, by a decision that cannot be located."""
    return jnp.argsort(jnp.stack([t, s]))[0] * 1.0


def test_a_moving_jump_of_no_height_is_right_or_loud_at_second_order():
    def mixed(beyond):
        end = lambda s, p: odeint(lambda y, t: p * beyond(t, s), 0.0, [0, 2])[-1]
        return compiled(derivative(lambda p: derivative(lambda s: end(s, p), "f")(1.0), "f"))(0.0)

    assert mixed(jnp.greater) == pytest.approx(-1)
    assert np.isnan(mixed(_beyond))


def test_a_jump_that_cannot_be_located_names_the_fix():
    end = lambda s: odeint(lambda y, t: _beyond(t, s), 0.0, [0, 2])[-1]
    with pytest.raises(NotDifferentiableError, match=r"(?s)test_ode_deriv.*t = 1,.*in jumps"):
        jax.jvp(end, (1.0,), (1.0,))


def test_lanes_that_are_empty_backwards_or_longer_than_the_ring():
    def end(w, t):
        return odeint(lambda y, t: 1j * w * y, 1.0, [0, t / 3, t], rtol=1e-10).imag.sum()

    w, t = np.array([1.0, 1.0, 2.0, 3.0]), np.array([0.0, 1.0, -30.0, 100.0])
    slopes = compiled(jax.vmap(jax.grad(end, (0, 1))))(w, t)
    shared = np.cos(w * t) + np.cos(w * t / 3) / 3
    assert_allclose(slopes, [t * shared, w * shared], rtol=1e-6)


@pytest.mark.parametrize("mode", "fr")
def test_robertson(mode):
    def end(k):
        def f(y, t):
            slow, back, fast = k * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
            return jnp.array([back - slow, slow - back - fast, fast])

        ys = odeint(f, jnp.array([1, 0, 0]), [0, 1e5], rtol=1e-8, atol=1e-12, method="stiff")
        return ys[-1, 0]

    forward = lambda k: jax.jvp(end, (k,), (1.0,))
    value, slope = compiled(forward if mode == "f" else jax.value_and_grad(end))(0.04)
    assert value == pytest.approx(0.01786592114, rel=1e-8)
    assert slope == pytest.approx(-0.793047, rel=1e-6)


def test_float32_gradient_in_many_parameters(float32):
    k = jnp.linspace(0, 2e-4, 10_000)
    slopes = compiled(jax.grad(lambda k: odeint(lambda y, t: -k.sum() * y, 1.0, [0, 2])[-1]))(k)
    assert slopes.dtype == jnp.float32
    assert_allclose(slopes, -2 * np.exp(-2), rtol=1e-4)


def test_lowers_for_accelerators(float32):
    end = lambda p: odeint(lambda y, t: -p * y, 1.0, [0, 1], method="stiff")[-1]
    assert_lowers_for_accelerators(end, 1.0)


def test_orders_past_the_limit_are_refused():
    end = lambda p: odeint(lambda y, t: p, 0.0, [0, 1])[-1]
    for _ in range(7):
        end = lambda p, f=end: jax.jvp(f, (p,), (1.0,))[1]
    with pytest.raises(NotDifferentiableError, match="order 6"):
        jax.eval_shape(end, 1.0)


def test_jumps_that_no_comparison_in_f_shows_are_refused():
    def f(y, t, s):
        """Each term jumps at its own element of `s`."""
        return (
            (s[0] - t) / jnp.abs(s[0] - t)
            + jnp.arctan2(s[1] - t, -1.0)
            + jnp.log(-1 + 1j * (s[2] - t)).imag
            + jnp.argsort(jnp.array([t, s[3]]))[0]
            + while_loop(lambda x: x < t - s[4], lambda x: x + 9, 0.0)
        )

    end = lambda s: odeint(partial(f, s=s), 0.0, [0, 1], **TIGHT)[-1]
    slope = compiled(lambda s: jax.jvp(end, (s,), (jnp.eye(5)[1],))[1])
    assert all(np.isnan(slope(s)) for s in 2 - 1.4 * np.eye(5))
    assert slope(np.full(5, 2.0)) == pytest.approx(np.pi / 4 - np.arctan(2), rel=1e-6)


def test_checked_blames_a_gradient_on_the_solution_that_failed():
    end = lambda y0: odeint(lambda y, t: y * y, y0, [0, 2])[-1]
    with pytest.raises(ConvergenceError, match="the integration stopped at t = 1 "):
        checked(jax.jit(jax.grad(end)))(1.0)
