"""Switches that nobody declared, and events, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.special import wrightomega

import fdiff
from fdiff import ConvergenceError, Event, NotDifferentiableError, Status, odeint, odeint_until
from tests.ode.helpers import compiled, derivative


def both(f, mode):
    """The value and the derivative."""
    forward = lambda x, *rest: jax.jvp(lambda x: f(x, *rest), (x,), (1.0,))
    return compiled(forward if mode == "f" else jax.value_and_grad(f))


def dosed(d, **options):
    f = lambda y, t: jnp.where(t % 24 < d, 100 / d, 0) - 0.1 * y
    return odeint(f, 0.0, [0, 240], **options)[-1]


@pytest.mark.parametrize(("mode", "method"), [("r", None), ("f", "stiff")])
@pytest.mark.sweep
def test_a_daily_infusion_in_float32(float32, mode, method):
    level = both(lambda d: dosed(d, method=method), mode)
    assert_allclose(level(0.5), [10.23050866, 0.51578797], rtol=2e-3)
    # A minute is only a thousand floats long, and the derivative a thousandth of its two terms.
    days = np.exp(-2.4 * np.arange(1, 11)).sum()
    assert_allclose(
        level(1 / 60),
        days * np.array([60_000 * np.expm1(1 / 600), 5 + 1 / 180]),
        atol=1e-5 * 10 * 60,
    )


@pytest.mark.parametrize("mode", "rf")
@pytest.mark.sweep
def test_jumps_may_be_declared_too_and_need_not_be_said_to_move(mode):
    days = 24.0 * np.arange(10)

    def end(d, moves):
        ends = days + moves * d + (1 - moves) * 0.5
        return dosed(d, jumps=jnp.append(days, ends))

    for moves in (0.0, 1.0):
        assert_allclose(both(end, mode)(0.5, moves), [10.23050866, 0.51578797], rtol=1e-7)


@pytest.mark.parametrize("modes", ["fr", "ff", "rr"])
def test_a_switch_in_the_state_to_second_order(modes):
    end = lambda c: odeint(lambda y, t: jnp.where(y > c, -1, -2 * y), 2.0, [0, 3])[-1]
    found = both(derivative(end, modes[1]), modes[0])(1.5)
    assert_allclose(found, np.array([-2, 2]) * np.exp(-5), rtol=1e-6)


def _forcings(t, s):
    stairs = lax.scan(lambda total, k: (total + (t > k * s), None), 0.0, jnp.arange(3.0))[0]
    inner = lambda: jnp.where(t < 2 * s, t, 0.0)
    return jnp.stack(
        [
            lax.cond(t > s, inner, lambda: 1.0),
            jnp.floor(t / s) + jnp.ceil(t - s) * t + jnp.round(s * t),
            (t - s) % 0.7 + (t - 3) // s,
            jnp.clip(t, s, 2 * s) + jnp.abs(t - s) * jnp.sign(t - 2 * s),
            jnp.interp(t - s, jnp.arange(3.0), jnp.array([1.0, 3.0, 2.0]), left=0.0),
            jnp.array([1.0, 4.0, 2.0, 7.0])[(t / s).astype(int)] + stairs,
            jnp.argmax(jnp.stack([s, t, 2 * (t - s)])) + jnp.stack([2 * s, t, 3 * s - t]).min(),
        ]
    )


@pytest.mark.sweep
def test_each_kind_of_switch_in_time_to_second_order():
    ends = lambda s: odeint(lambda y, t: _forcings(t, s), jnp.zeros(7), [0, 2.9])[-1]
    found = compiled(lambda s: (ends(s), *jax.jvp(derivative(ends, "f"), (s,), (1.0,))))(0.83)
    forcings = jax.jit(jax.vmap(_forcings, (0, None)))

    def exactly(s):
        """Gauss's rule between the switches, where each forcing is a polynomial."""
        k = np.arange(-4, 5)
        cuts = np.concatenate([k * s, k * s / 2, s + k, (k + 0.5) / s, s + 0.7 * k, 3 + k * s])
        cuts = np.sort(np.clip(cuts, 0, 2.9))
        nodes, weights = np.polynomial.legendre.leggauss(2)
        half = np.diff(cuts)[:, None] / 2
        ts = cuts[:-1, None] + half * (nodes + 1)
        return (half * weights).ravel() @ forcings(ts.ravel(), s)

    low, mid, high = (exactly(0.83 + h) for h in (-1e-4, 0, 1e-4))
    expected = mid, (high - low) / 2e-4, (high - 2 * mid + low) / 1e-8
    assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", "rf")
@pytest.mark.sweep
def test_switches_at_one_instant(mode):
    def total(x):
        """Three elements with thresholds of their own; the last has two tests of one surface."""

        def f(y, t):
            c = x[2]
            return jnp.where(y[0] > x[:2], 3.0, 1.0), (y[1] > c) * 5.0 + (y[1] <= c) * 1.0

        pair, last = odeint(f, (jnp.zeros(2), 0.0), [0, 2])
        return pair[-1] @ jnp.array([1.0, 10.0]) + last[-1]

    slopes = compiled((jax.jacfwd if mode == "f" else jax.grad)(total))(np.ones(3))
    assert_allclose(slopes, [-2, -20, -4], rtol=1e-7)


@pytest.mark.sweep
def test_outputs_and_starts_that_move_with_a_switch():
    def both_sides(s):
        f = lambda y, t: jnp.where(t < s, 1.0, 10.0) + jnp.where(t > s, 100.0, 0.0)
        return odeint(f, 0.0, [0, s, 2])[1] + odeint(f, 0.0, [s, 2])[1]

    assert_allclose(both(both_sides, "f")(0.5), [0.5 + 165, 1 - 110], rtol=1e-7)


def test_a_lag_of_zero_has_a_derivative():
    end = lambda lag: odeint(lambda y, t: (t > lag) - y, 0.0, [0, 2])[-1]
    assert both(end, "r")(0.0)[1] == pytest.approx(-np.exp(-2))


def test_pulses_are_not_stepped_over():
    def areas(width):
        def f(y, t):
            square, fast = (t > 500) & (t < 500 + width), jnp.sin(t) > np.cos(1e-3)
            spike = jnp.maximum(1 - jnp.abs(t - 123) / width, 0)
            return jnp.stack([square, spike, fast]) / width

        return odeint(f, jnp.zeros(3), [0, 1000])[-1]

    assert_allclose(compiled(areas)(1e-3), [1, 1, 2 * 159], rtol=1e-6)


@pytest.mark.parametrize("method", ["explicit", "stiff"])
def test_a_smooth_pulse_is_found_by_an_output_or_by_max_step(method):
    f = lambda y, t: jnp.exp(-(((t - 61.7) / 0.01) ** 2))
    end = compiled(lambda t, h: odeint(f, 0.0, [0, t, 100], max_step=h, method=method)[-1])
    assert_allclose([end(61.71, np.inf), end(1.0, 0.02)], 0.01 * np.pi**0.5, rtol=1e-6)


def test_a_piece_need_not_exist_beyond_its_switch():
    f = lambda y, t: jnp.where(y > 1, -1 - jnp.sqrt(y - 1), -1.0)
    assert odeint(f, 2.0, [0, 1])[-1] == pytest.approx(2 - 2 * np.log(2), abs=1e-6)


def _height(e, t=5.0, direction=0, **options):
    bounce = Event(lambda y, t: y[0], lambda y, t: (y[0], -e * y[1]), direction)
    return odeint(lambda y, t: (y[1], -9.81), (10.0, 0.0), [0, t], events=[bounce], **options)


def _height_exactly(e, t=5.0, bounces=2):
    speed = (2 * 9.81 * 10) ** 0.5
    flown = t - speed / 9.81 * (1 + 2 * sum(e**k for k in range(1, bounces)))
    return e**bounces * speed * flown - 9.81 * flown**2 / 2


@pytest.mark.parametrize("modes", ["fr", "rff"])
def test_a_bouncing_ball(modes):
    found = both(derivative(lambda e: _height(e)[0][-1], modes[1:]), modes[0])(0.8)
    assert_allclose(found, both(derivative(_height_exactly, modes[1:]), "f")(0.8), rtol=1e-6)


def test_balls_in_lanes_in_float32_until_their_bounces_pile_up(float32):
    def height(e):
        (heights, _), info = _height(e, direction=-1, full_output=True)
        return heights[-1], info

    lanes = compiled(jax.vmap(jax.value_and_grad(height, has_aux=True)))
    (heights, info), slopes = lanes(np.array([0.8, 0.5, 0.0]))
    assert_allclose([heights, slopes], [[3.41068478, np.nan, np.nan], [39.32853865, 0, 0]], 1e-4)
    assert_array_equal(info.status, [Status.CONVERGED, Status.CHATTERING, Status.CHATTERING])
    assert info.events[0] == 2
    assert info.t[1] == pytest.approx(3 * (20 / 9.81) ** 0.5, rel=1e-2)
    assert (info.steps < 500).all()


def test_a_ball_by_a_loop_that_runs_out_of_time():
    def height(e):
        def flight(state, _):
            fall, floor = lambda y, t: (y[1], -9.81), lambda y, t: y[0]
            (t, y), info = odeint_until(fall, *state, floor, t_max=5, full_output=True)
            return ((y[0], jnp.where(info.converged, -e * y[1], y[1])), t), None

        return lax.scan(flight, ((10.0, 0.0), 0.0), length=4)[0][0][0]

    assert_allclose(both(height, "r")(0.8), [3.41068478, 39.32853865], rtol=1e-7)


def test_events_in_time_that_coincide_or_come_from_a_comparison():
    def end(s):
        dose = Event(lambda y, t: (t + 1 - s) % 2 - 1, lambda y, t: y + 1, direction=1)
        double = Event(lambda y, t: jnp.where(t < s, -1.0, 1.0), lambda y, t: 2 * y)
        ys, info = odeint(lambda y, t: -y, 0.0, [0, 4], events=[dose, double], full_output=True)
        return ys[-1], info.events

    (value, count), slope = compiled(jax.value_and_grad(end, has_aux=True))(0.5)
    assert count == 3
    assert_allclose([value, slope], 2 * np.exp(-3.5) + np.exp(-1.5), rtol=1e-7)


def test_chattering_ends_at_once_and_says_so():
    friction = lambda v, t: 0.3 - jnp.sign(v)
    with pytest.raises(
        ConvergenceError, match=r"(?s)t = 1.42857 after .. steps.*chatters"
    ) as caught:
        odeint(friction, 1.0, [0, 5])
    assert caught.value.status == Status.CHATTERING


@pytest.mark.sweep
def test_a_grazing_crossing_is_right_or_loud():
    def above(line):
        f = lambda y, t: (y[1], -y[0], jnp.where(y[0] > line, 1.0, 0.0))
        return odeint(f, (0.0, 1.0, 0.0), [0, 3])[2][-1]

    slope = lambda line: jax.jvp(above, (line,), (1.0,))[1]
    assert slope(0.999) == pytest.approx(-2 / (1 - 0.999**2) ** 0.5, rel=1e-4)
    with pytest.raises(NotDifferentiableError, match="grazes"):
        slope(1 - 1e-8)


@pytest.mark.parametrize(
    "level, exact",
    [(lambda t: 1 - jnp.exp(-t), lambda p: 1 / (1 - p)), (jnp.tanh, lambda p: 1 / (1 - p * p))],
    ids=["exp", "tanh"],
)
def test_a_threshold_reached_within_rounding_is_right_or_loud(float32, level, exact):
    time_below = lambda p: odeint(lambda y, t: 1.0 * (level(t) < p), 0.0, [0, 30])[-1]
    p = np.float32(1 - 2.0**-24 * np.append(np.arange(1, 100), np.geomspace(100, 1e6, 100)))
    error = np.asarray(compiled(jax.vmap(jax.grad(time_below)))(p)) / exact(p.astype(float)) - 1
    assert np.nanmax(abs(error)) < 0.01
    assert_allclose(error[p < 0.999], 0, atol=3e-4)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.elu])
def test_a_networks_kinks_are_located_only_for_second_derivatives(activation):
    def solve(a, **options):
        f = lambda y, t: activation(y) + 1
        return odeint(f, a - jnp.linspace(0.2, 0.8, 50), [0, 1], full_output=True, **options)

    steps = lambda **options: compiled(lambda: solve(0.0, **options)[1].steps)()
    assert steps() == steps(switches="ignore")
    if activation is jax.nn.relu:
        curvature = compiled(derivative(lambda a: solve(a)[0][-1].sum(), "fr"))(0.0)
        assert curvature == pytest.approx(np.exp(1 - np.linspace(0.2, 0.8, 50)).sum(), rel=1e-6)


def test_ignored_switches_are_differentiated_piece_by_piece():
    end = lambda s: odeint(lambda y, t: s * (t < s), 0.0, [0, 2], switches="ignore")[-1]
    assert_allclose(both(end, "r")(0.7), [0.49, 0.7], rtol=1e-5)


@pytest.mark.sweep
def test_a_fit_through_a_maximum():
    def solution(k):
        f = lambda y, t: -k * jnp.maximum(y, 0) / (0.05 + jnp.maximum(y, 0))
        return odeint(f, 1.0, np.linspace(0, 10, 21))

    data = 0.05 * wrightomega(np.log(20) + 20 - 14 * np.linspace(0, 10, 21))
    assert fdiff.least_squares(lambda k: solution(k) - data, 0.5) == pytest.approx(0.7, rel=1e-6)
    best = fdiff.argmin(lambda k: ((solution(k) - data) ** 2).sum(), 0.5)
    assert best == pytest.approx(0.7, rel=1e-6)


@pytest.mark.sweep
def test_a_fit_of_a_lag_through_interp():
    knots, inflow = np.arange(6.0), np.array([0, 1, 3, 2, 0.5, 0])
    weighted = lambda u, t: np.interp(u - 0.3, knots, inflow) * np.exp(0.7 * (u - t))
    data = np.array([quad(weighted, 0, t, (t,), points=knots + 0.3)[0] for t in knots])

    def residual(x):
        f = lambda y, t: jnp.interp(t - x[1], knots, inflow) - x[0] * y
        return odeint(f, 0.0, knots) - data

    assert_allclose(fdiff.least_squares(residual, jnp.array([1, 0.1])), [0.7, 0.3], rtol=1e-6)


@pytest.mark.parametrize("mode", "rf")
@pytest.mark.sweep
def test_a_slope_that_is_infinite_at_the_start(mode):
    hill = lambda n: lambda y, t: (1 - y[0], y[0] ** n / (1 + y[0] ** n))
    end = lambda n: odeint(hill(n), (0.0, 0.0), [0, 2])[1][-1]
    assert both(end, mode)(0.7)[1] == pytest.approx(-0.2786845, rel=1e-6)


def test_reverse_mode_gives_a_small_solution_its_digits(float32):
    end = lambda w: odeint(lambda y, t: (y[1], -w * w * y[0]), (1e-6, 0.0), [0, 3])[0][-1] / 1e-6
    assert compiled(jax.grad(end))(2.0) == pytest.approx(-3 * np.sin(6), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"switches": True}, ValueError, "switches"),
        ({"max_step": 0}, ValueError, "max_step"),
        ({"events": [lambda y, t: y]}, TypeError, "fdiff.Event"),
        ({"events": [Event(lambda y, t: y > 0, lambda y, t: y)]}, TypeError, "when"),
        ({"events": [Event(lambda y, t: y, lambda y, t: (y, y))]}, TypeError, "then"),
        ({"events": [Event(lambda y, t: y, lambda y, t: y, 2)]}, ValueError, "direction"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        odeint(lambda y, t: -y, 1.0, [0, 1], **options)
