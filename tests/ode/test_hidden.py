"""What samples alone would miss: narrow features, switches that cannot be located, and units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import fdiff
from experiments import hidden_problems as problems
from fdiff import NotDifferentiableError, odeint, odeint_until, quad
from tests.ode.helpers import compiled, derivative


@pytest.mark.parametrize("name", problems.KINDS)
def test_seeded_problems_are_right_or_loud(float32, name):
    drawn = problems.cases(0, 36, np.float32)
    right, wrong = problems.tally(name, drawn, problems.found(problems.Fdiff, name, drawn))
    assert not wrong.any()
    if "switches" in name:  # A first derivative needs no kink's place, and a third are kinks.
        assert right.sum(0).tolist() == [36, 12, 0]
    else:
        assert right.mean() > 0.95


@pytest.mark.parametrize(
    ("f", "end", "expected"),
    [
        (lambda x: x * norm.pdf(x, 5000, 2), np.inf, 5000),
        (lambda x: (x + 1e-20) ** -0.9, 1, 9.9),
        (lambda x: 1 + x * jnp.exp(-x / 1e-12) / 1e-24, 1, 2),
        (lambda x: jnp.exp(-x) / (1 + 0 * jnp.exp(9 * jnp.sin(x))), np.inf, 1),
    ],
)
def test_detail_at_any_scale_of_an_integral(float32, f, end, expected):
    assert quad(f, 0, end) == pytest.approx(expected, rel=1e-4)


def test_a_pulse_that_the_precision_cannot_show_is_loud(float32):
    area = lambda width: quad(lambda x: norm.pdf(x, 0, width), -1, 1)
    reached = lambda width: odeint(lambda y, t: norm.pdf(t, 20, width), 0.0, [0, 100])[-1]
    found = compiled(jax.vmap(lambda width: (area(width), reached(width))))(jnp.array([0.1, 1e-12]))
    assert_allclose(found, [[1, np.nan]] * 2, rtol=1e-4)


@pytest.mark.sweep
def test_a_refusal_names_the_line_of_the_switch():
    def nearest(x, p):
        return fdiff.argmin(lambda u: (u - x) ** 2, 0.0, bounds=(None, p))

    line = nearest.__code__.co_firstlineno + 1
    end = lambda p: odeint(lambda y, t: nearest(y, p), 0.5, [0, 2])[-1]
    with pytest.raises(NotDifferentiableError, match=rf"t = 0.693.*test_hidden.py:{line}\)"):
        derivative(end, "ff")(1.0)
    first = lambda p: quad(lambda x: jnp.argsort(jnp.array([x, p]))[0], 0, 1)
    with pytest.raises(NotDifferentiableError, match=r"near x = 0.[23].*a sort"):
        jax.grad(first)(0.3)


@pytest.mark.sweep
def test_the_corner_of_an_inner_integral_is_guarded():
    area = lambda p: quad(lambda x: quad(lambda y: 1.0 * (x + y < p), 0, 1), 0, 1)
    slope, bend = compiled(lambda p: jax.jvp(derivative(area, "f"), (p,), (1.0,)))(0.3)
    assert slope == pytest.approx(0.3, rel=1e-6)
    assert np.isnan(bend)


def test_a_limit_that_is_nan_is_refused_at_once():
    with pytest.raises(ValueError, match="the limit b is NaN"):
        quad(jnp.sin, 0, np.nan)
    info = compiled(lambda b: quad(jnp.sin, 0, b, full_output=True)[1])(np.nan)
    assert (info.status, info.steps) == (fdiff.Status.NON_FINITE, 0)


def test_thresholds_are_resolved_however_small_or_brief(float32):
    low = odeint_until(lambda y, t: -y, 1.0, 0, lambda y, t: y - 1e-25, t_max=100)[0]
    near = lambda y, t: jnp.hypot(y - 111, 0.05) - 0.1
    brief = odeint_until(lambda y, t: 1.0, 0.0, 0, near, t_max=1000)[0]
    assert_allclose([low, brief], [25 * np.log(10), 111 - 0.0075**0.5], rtol=1e-4)


@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_no_small_state_stalls_the_integration(method):
    def rate(y, t):
        noise = 1e12 * (jnp.sin(t) ** 2 + jnp.cos(t) ** 2 - 1)
        tank = -jnp.sqrt(jnp.maximum(y[4], 0))
        return jnp.stack([y[1], 1.3 - 1.1 * y[0] - y[1], noise, -y[3], tank, t**7])

    run = lambda y0: odeint(rate, y0, [0, 30, 1000], method=method, full_output=True)
    ys, info = compiled(run)(jnp.array([0.0, 0, 0, 1, 1, 0]))
    assert info.converged
    assert info.steps < 3000
    assert_allclose(ys[2, [0, 1, 3, 4, 5]], [1.3 / 1.1, 0, 0, 0, 1e24 / 8], rtol=1e-7, atol=1e-9)
    assert ys[1, 3] == pytest.approx(np.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("mode", "fr")
@pytest.mark.sweep
def test_units_change_no_derivative(float32, mode):
    def end(speed, units):
        rate = lambda y: jnp.stack([-y[0], speed * y[2], -speed * y[1], speed * y[1]])
        scaled = lambda z, t: units * rate(z / units)
        return (odeint(scaled, units * jnp.array([1, 0, 1, 0]), [0, 10])[-1] / units)[1:].sum()

    units = 10.0 ** jnp.array([[0, 0, 0, 0], [12, -12, -12, -12], [0, 12, -12, 0], [-12, 0, 0, 12]])
    found = compiled(jax.vmap(lambda units: derivative(lambda w: end(w, units), mode)(3.0)))(units)
    assert_allclose(found, np.full(4, 10 * np.cos(30)), rtol=2e-3)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_only_an_output_on_a_moving_switch_has_no_derivative(jacobian):
    rate = lambda p: lambda y, t: jnp.array([1.0 * (t < p[0]), p[1]])
    found = compiled(jacobian(lambda p: odeint(rate(p), jnp.zeros(2), [0, 1, 2])))(jnp.ones(2))
    expected = [[[0, 0], [0, 0]], [[np.nan, 0], [0, 1]], [[1, 0], [0, 2]]]
    assert_allclose(found, expected, atol=1e-9)


def test_an_output_may_move_with_a_switch_but_not_past_it():
    end = lambda p: odeint(lambda y, t: 1.0 * (3 * t < p[0]), 0.0, jnp.stack([0, p[1]]))[-1]
    slope = jax.vmap(lambda along: jax.jvp(end, (jnp.array([3.0, 1]),), (along,))[1])
    assert_allclose(compiled(slope)(jnp.array([[3.0, 1], [1, 0]])), [1, np.nan])


@pytest.mark.sweep
def test_a_gradient_needs_no_two_evaluations_to_agree(float32):
    """Each call adds its terms in another order. So many steps are replayed from checkpoints."""
    rng = np.random.default_rng(0)
    terms = np.float32([30, -30.5, 0.25, 0.25, 1.1, -0.1])
    shuffled = lambda t: np.float32(sum(rng.permutation(terms * np.float32(1 + t / 1e3))))
    shape = jax.ShapeDtypeStruct((), np.float32)
    one = lambda t: jax.pure_callback(shuffled, shape, t) / (1 + t / 1e3)

    def end(speed):
        rate = lambda y, t: speed * one(jax.lax.stop_gradient(t)) * jnp.stack([y[1], -y[0]])
        start = jnp.zeros((2, 4000)).at[1].set(1)
        return odeint(rate, start, [0, 30], rtol=1e-6, atol=1e-6)[-1, 0].mean()

    gradient = compiled(jax.grad(end))
    assert_allclose([gradient(1.0) for _ in range(3)], 30 * np.cos(30), atol=2e-3)


def test_a_late_seed_and_a_deep_trough_keep_their_digits(float32):
    seeded = lambda y, t: y * (1 - y) + 1e-15 * ((t > 30) & (t < 31)) / (1 - np.exp(-1))
    assert odeint(seeded, 0.0, [0, 30 + 15 * np.log(10)])[-1] == pytest.approx(0.5, rel=1e-3)
    assert odeint(lambda y, t: 100 * (t - 1) * y, 1.0, [0, 2])[-1] == pytest.approx(1, rel=1e-2)


def test_a_seed_among_many_elements_keeps_its_digits(float32):
    seeded = lambda y, t: y * (1 - y) + jnp.where(t > 5, 1e-15, 0)
    found = odeint(seeded, jnp.zeros(100), [0, 5 + 15 * np.log(10)])[-1]
    assert_allclose(found, 0.5, rtol=1e-3)


@pytest.mark.parametrize("stiff", [{"mass": (1, 0)}, {"method": "stiff"}])
@pytest.mark.sweep
def test_a_titration_stays_on_its_branch(float32, stiff):
    """At the end point, the two roots for the acid's concentration are only 2e-7 apart."""

    def acid(water):
        rate = lambda y, t: (-0.01, -1e9 * (y[1] ** 2 - y[0] * y[1] - 1e-14 * water))
        return odeint(rate, (0.1, 0.1), [0, 17], **stiff)[1][-1]

    assert_allclose(compiled(jax.value_and_grad(acid))(1.0), 1e-14 / 0.07, rtol=1e-3)


def test_many_small_bodies_do_not_pass_through_each_other(float32):
    def rate(y, t):
        apart = y[0][:, None] - y[0][None]
        distance = jnp.sqrt((apart**2).sum(-1) + jnp.eye(8))[..., None]
        return y[1], (1e4 * jnp.maximum(0, 0.1 - distance) * apart / distance).sum(1)

    speeds = jnp.tile(jnp.array([[1.0, 0], [-1, 0]]), (4, 1))
    places = -20 * speeds + jnp.repeat(jnp.arange(4.0), 2)[:, None] * jnp.array([0, 5])
    assert_allclose(odeint(rate, (places, speeds), [0, 50])[1][-1], -speeds, atol=1e-3)


def test_each_of_many_elements_meets_its_own_window(float32):
    ramp = lambda x: 100 * jnp.clip(x, 0, 0.1)
    rate = lambda y, t: (jnp.ones(50), ramp(y[0] - 50) - ramp(y[0] - 50.1))
    found = odeint(rate, (jnp.linspace(0, 40, 50), jnp.zeros(50)), [0, 100])[1][-1]
    assert_allclose(found, 1, rtol=5e-3)


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (lambda z: jnp.maximum(0, 1 - jnp.abs(z)), 1),
        (lambda z: jax.nn.relu(1 - z * z), 4 / 3),
        (lambda z: jnp.clip(z + 1, 0, 1) - jnp.clip(z, 0, 1), 1),
    ],
)
def test_a_pulse_of_kinks_in_the_state_is_found(float32, shape, area):
    rate = lambda place: lambda y, t: (1.0, 10 * shape((y[0] - place) * 10))
    found = compiled(jax.vmap(lambda x: odeint(rate(x), (0.0, 0.0), [0, 100])[1][-1]))
    assert_allclose(found(jnp.linspace(5, 95, 50)), area, rtol=5e-3)  # Of float32, over kinks.


def test_the_time_of_a_deep_decay_has_a_gradient(float32):
    time = lambda k: odeint_until(lambda y, t: -k * y, 1.0, 0, lambda y, t: y - 1e-9, t_max=99)[0]
    assert compiled(jax.grad(time))(1.0) == pytest.approx(-9 * np.log(10), rel=1e-3)


@pytest.mark.parametrize("step", [lambda x: jnp.copysign(1.0, x), lambda x: jnp.arctan2(0.0, x)])
def test_a_switch_by_a_sign_bit_is_refused(step):
    assert np.isnan(compiled(jax.grad(lambda s: quad(lambda x: step(x - s), 0, 3)))(1.1))


def test_a_window_that_cancels_to_zero_on_a_half_line():
    window = lambda x: jnp.tanh((x - 4.9) / 0.1) - jnp.tanh((x - 5.1) / 0.1)
    assert quad(window, 0, np.inf) == pytest.approx(0.4, rel=1e-7)


@pytest.mark.parametrize(
    "excess", [lambda x, p: jnp.maximum(x**3 - p, 0), lambda x, p: jnp.where(x**3 > p, x**3 - p, 0)]
)
@pytest.mark.sweep
def test_a_kink_that_is_crossed_slowly_keeps_its_derivatives(float32, excess):
    area = lambda p: quad(lambda x: 1 + excess(x, p), -1, 2)
    p = np.float32([1e-12, 1e-9, 1e-3])
    slopes, bends = compiled(jax.vmap(jax.value_and_grad(derivative(area, "f"))))(p)
    assert_allclose(slopes, np.cbrt(p) - 2, rtol=1e-5)
    assert_allclose(bends, 1 / (3 * np.cbrt(p) ** 2), rtol=1e-4)


@pytest.mark.sweep
def test_a_slow_switch_that_only_seems_continuous_is_refused(float32):
    area = lambda p: quad(lambda x: 1 + jnp.where(x**3 > p, x * x * x - p, 0), -1, 2)
    assert fdiff.D(area)(1e-3) == pytest.approx(-1.9, rel=1e-4)
    with pytest.raises(NotDifferentiableError, match="barely reaches its threshold"):
        fdiff.D(area)(1e-9)


@pytest.mark.sweep
def test_a_kink_that_is_divided_by_is_a_jump(float32):
    length = lambda p: quad(lambda x: jax.nn.relu(x - p) / (x - p), -1, 2)
    assert compiled(fdiff.D(length))(0.3) == pytest.approx(-1, rel=1e-5)


@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_a_value_that_returns_from_underflow_is_refused(float32, method):
    def end(middle):
        rate = lambda y, t: jnp.stack([(t - middle) * y[0], 10 * y[2], -10 * y[1]])
        return odeint(rate, jnp.array([1.0, 1, 0]), [0, 2 * middle], method=method)[-1, 0]

    assert end(10.0) == pytest.approx(1, rel=1e-3)
    for middle in (14.0, 20.0):
        with pytest.raises(fdiff.ConvergenceError, match="underflowed"):
            end(middle)


def test_a_front_that_is_led_by_underflow_is_refused(float32):
    def infected(contact, days):
        def rate(y, t):
            near = jnp.pad(y[1], 1)
            new = 3 * y[0] * (y[1] + contact * (near[2:] + near[:-2]))
            return -new, new - y[1]

        return odeint(rate, (jnp.ones(50), jnp.zeros(50).at[0].set(1e-6)), [0, days])[1][-1].sum()

    assert infected(1e-3, 60.0) == pytest.approx(0.4382014, rel=1e-4)  # By SciPy, in float64.
    with pytest.raises(fdiff.ConvergenceError, match="underflowed"):
        infected(1e-6, 200.0)


def test_a_value_that_is_driven_out_of_underflow_is_kept(float32):
    rate = lambda y, t: (-y[0] + (t % 200 < 1), jax.nn.sigmoid(10 * (t - 20)))
    found = [y[-1] for y in odeint(rate, (0.0, 0.0), [0, 402])]
    assert_allclose(found, [(1 - np.exp(-1)) * np.exp(-1), 382], rtol=1e-4)


def test_a_value_that_matters_while_it_has_underflowed_is_refused(float32):
    def above(least):
        return odeint(lambda y, t: (-y[0], 1.0 * (y[0] > least)), (1.0, 0.0), [0, 120])[1][-1]

    found = compiled(jax.vmap(above))(np.float32([1e-20, 1e-28, 1e-33]))
    assert_allclose(found, [20 * np.log(10), 28 * np.log(10), np.nan], rtol=1e-3)


@pytest.mark.sweep
def test_a_hinge_whose_level_rounds_to_zero_has_derivatives(float32):
    area = lambda p: quad(lambda x: jnp.maximum(jnp.sin(x) - p, 0), 0, 3)
    p = np.linspace(0.5, 0.999, 100).astype(np.float32)
    slopes = compiled(lambda p: jax.lax.map(derivative(area, "f"), p))(p)
    assert_allclose(slopes, 2 * np.arcsin(np.float64(p)) - np.pi, rtol=1e-4)
