"""`quad` against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fdiff
from experiments.integrands import INTEGRANDS, exact
from fdiff import ConvergenceError, Status, quad
from tests.ode.helpers import compiled, derivative


@pytest.mark.parametrize("name", list(INTEGRANDS)[4:19:2])
def test_standard_integrands_in_float32(float32, name):
    f, a, b, p, _ = INTEGRANDS[name]
    found = compiled(jax.value_and_grad(lambda p: quad(lambda x: f(x, p), a, b)))(p)
    assert_allclose(found, exact(name), rtol=1e-4)


@pytest.mark.parametrize("modes", ["fr", "rf", "rrr"])
@pytest.mark.sweep
def test_a_singular_end_that_moves(modes):
    area = lambda p: quad(lambda t: jnp.sqrt(p - t) + 1 / jnp.sqrt(p - t), 0, p)
    expected = derivative(lambda p: 2 * p**1.5 / 3 + 2 * p**0.5, modes)(2.0)
    assert compiled(derivative(area, modes))(2.0) == pytest.approx(float(expected), rel=1e-7)


@pytest.mark.parametrize("mode", "rf")
def test_a_derivative_has_its_own_panels_and_its_own_scale(mode):
    area = lambda p: 1e20 * quad(lambda x: jnp.sin(1e-20 * p * x) * jnp.cos(40 * x), 0, 3)
    expected = 3 * np.sin(120) / 40 + (np.cos(120) - 1) / 1600
    assert compiled(derivative(area, mode))(0.0) == pytest.approx(expected, rel=1e-8)


def test_limits_in_lanes():
    normal = lambda x: jnp.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    a = np.array([-np.inf, -np.inf, 1, np.inf, 2, 0.5, np.inf])
    b = np.array([np.inf, 0.3, np.inf, -1, -1, 0.5, np.inf])
    area = jax.value_and_grad(lambda a, b: quad(normal, a, b), (0, 1))
    value, slopes = compiled(jax.vmap(area))(a, b)
    assert_allclose(value, stats.norm.cdf(b) - stats.norm.cdf(a), rtol=1e-8)
    assert_allclose(slopes, [-stats.norm.pdf(a), stats.norm.pdf(b)], rtol=1e-8)


def test_each_leaf_meets_the_tolerance_in_its_own_units():
    f = lambda x: {"big": jnp.full(2, 1e12), "wave": 1e-12 * jnp.exp(50j * x), "odd": x - 0.5}
    found, info = quad(f, 0, 1, full_output=True)
    assert_allclose(found["wave"], 1e-12 * np.expm1(50j) / 50j, rtol=1e-8)
    assert_allclose([*found["big"], found["odd"]], [1e12, 1e12, 0], rtol=1e-12, atol=1e-15)
    assert info.converged
    assert info.error["wave"] < 1e-21


@pytest.mark.sweep
def test_points_strong_singularities_and_tails_that_overflow():
    inner = lambda c: quad(lambda x: ((x - c) ** 2) ** -0.35, 0, 1, points=[c, 0, 7])
    expected = (0.3**0.3 + 0.7**0.3) / 0.3, 0.3**-0.7 - 0.7**-0.7
    assert_allclose(compiled(jax.value_and_grad(inner))(0.3), expected, rtol=1e-6)
    planck = lambda heat: quad(lambda x: x**3 / (jnp.exp(x / heat) - 1), 0, np.inf)
    assert_allclose(compiled(jax.value_and_grad(planck))(1.0), np.pi**4 / 15 * np.array([1, 4]))


def test_a_peak_that_no_first_node_sees(float32):
    mass = lambda at, width: quad(lambda x: jnp.exp(-(((x - at) / width) ** 2)), -np.inf, np.inf)
    widths = np.array([1, 1e-8, 1e8], np.float32)
    found = compiled(jax.vmap(mass))(np.array([100, 0, 0], np.float32), widths)
    assert_allclose(found, widths * np.pi**0.5, rtol=1e-4)


@pytest.mark.sweep
def test_switches_move_to_second_order():
    def areas(k):
        normal = lambda x: jnp.exp(-x * x / 2) / np.sqrt(2 * np.pi)
        f = lambda x: jnp.stack([jnp.maximum(x - k, 0), x > k, (x > -k) & (x < 1e-6 - k)])
        return quad(lambda x: f(x) * normal(x), -np.inf, np.inf)

    found = compiled(lambda k: (areas(k), *jax.jvp(derivative(areas, "f"), (k,), (1.0,))))(0.5)
    tail, density = stats.norm.sf(0.5), stats.norm.pdf(0.5)
    expected = [[density - tail / 2, tail], [-tail, -density], [density, density / 2]]
    assert_allclose(np.array(found)[:, :2], expected, rtol=1e-7)
    assert found[0][2] == pytest.approx(1e-6 * density, rel=1e-5)


@pytest.mark.sweep
def test_a_singular_switch():
    cusp = lambda c: quad(lambda x: jnp.abs(x - c) ** -0.5, 0, 1)
    expected = 2 * (0.3**0.5 + 0.7**0.5), 0.3**-0.5 - 0.7**-0.5
    assert_allclose(compiled(jax.value_and_grad(cusp))(0.3), expected, rtol=1e-7)


@pytest.mark.sweep
def test_switches_without_end(float32):
    stairs = quad(lambda x: jnp.floor(x) * jnp.exp(-x / 10) / 10, 0, np.inf)
    assert stairs == pytest.approx(1 / np.expm1(0.1), rel=1e-5)


@pytest.mark.sweep
def test_a_tail_that_underflows_before_it_fades_is_right_or_loud(float32):
    mean = compiled(jax.vmap(lambda b: quad(lambda x: x * b * x ** (-b - 1), 1, np.inf)))
    assert_allclose(mean(np.array([3, 1.1, 1, 0.9])), [1.5, 11, np.nan, np.nan], rtol=1e-3)


@pytest.mark.sweep
def test_in_itself_and_in_a_solve():
    def disc(r):
        chord = lambda x: jnp.sqrt(r * r - x * x)
        return quad(lambda x: quad(lambda y: x * x + y * y, -chord(x), chord(x)), -r, r)

    assert_allclose(compiled(jax.value_and_grad(disc))(2.0), [8 * np.pi, 16 * np.pi], rtol=1e-7)
    quantile = lambda q: fdiff.root(lambda b: quad(lambda x: jnp.exp(-x * x), 0, b) - q, 0.1)
    b = special.erfinv(1 / np.pi**0.5)
    assert_allclose(compiled(jax.value_and_grad(quantile))(0.5), [b, np.exp(b * b)], rtol=1e-7)


@pytest.mark.sweep
def test_failures_are_loud_or_can_be_masked():
    power = lambda p, **options: quad(lambda x: (1 - x) ** p, 0, 1, **options)
    with pytest.raises(ConvergenceError, match=r"(?s)test_quad.py.*near x = 1.*diverge"):
        power(-1.0)
    with pytest.raises(ConvergenceError, match="the integral failed"):
        fdiff.checked(jax.jit(jax.grad(power)))(-1.5)
    assert np.isnan(compiled(derivative(power, "fr"))(-1.0))
    lanes = jax.vmap(jax.grad(lambda p: power(p, full_output=True), has_aux=True))
    slopes, info = compiled(lanes)(np.array([1.0, -1.0, np.nan]))
    assert_allclose(slopes, [-0.25, 0, 0])
    assert_array_equal(info.converged, [True, False, False])
    assert info.status[2] == Status.NON_FINITE


def test_a_tie_that_lasts_is_a_kink():
    find = fdiff.kinks.find(lambda p: quad(lambda x: jnp.abs(p) * x, p, 1))
    assert [kink.operation for kink in find(0.0)] == ["abs"]
    assert not find(0.5)


@pytest.mark.sweep
def test_a_derivative_that_diverges_is_loud():
    with pytest.raises(ConvergenceError, match="derivative's integral"):
        jax.grad(lambda p: quad(lambda x: 1 / jnp.sqrt(x + p), 0, 1))(0.0)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"f": 1.0}, TypeError, "f must be"),
        ({"f": lambda x: "a"}, TypeError, "f must return"),
        ({"a": np.zeros(2)}, ValueError, "a must be a scalar"),
        ({"points": "a"}, TypeError, "points"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": (1, 2)}, TypeError, "atol"),
        ({"max_steps": 0}, ValueError, "max_steps"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=words):
        quad(**{"f": jnp.sin, "a": 0, "b": 1, **change})


@pytest.mark.parametrize(
    ("f", "end", "exact"),
    [
        (lambda x, p: jnp.minimum(jnp.tanh(x), p), 12, lambda p: 12 - np.arctanh(p)),
        (lambda x, p: 1 - jnp.exp(-x) < p, 30, lambda p: 1 / (1 - p)),
        (lambda x, p: jnp.maximum(jnp.sin(x) - p, 0), 3, lambda p: -2 * np.arccos(p)),
    ],
)
@pytest.mark.sweep
def test_a_switch_that_rounding_moves_is_right_or_loud(float32, f, end, exact):
    slope = compiled(jax.vmap(jax.grad(lambda p: quad(lambda x: f(x, p), 0, end))))
    ps = 1 - np.float32([0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
    found = np.asarray(slope(ps))
    assert np.isfinite(found[:3]).all()
    assert_allclose(found[given := np.isfinite(found)], exact(ps.astype(float))[given], rtol=1e-3)


@pytest.mark.sweep
def test_an_infinite_slope_at_a_switch_is_loud(float32):
    slope = compiled(jax.vmap(jax.grad(lambda p: quad(lambda x: x**3 > p, -1, 1))))
    assert_allclose(slope(np.float32([1e-3, 1e-9, 0])), [-1e2 / 3, -1e6 / 3, np.nan], rtol=1e-3)


def test_the_derivative_of_an_integral_of_optimal_values():
    least = lambda x, p: fdiff.min_value(lambda z: jnp.cosh(z - x) * p**2 + x, 0.0)
    slope = compiled(jax.grad(lambda p: quad(lambda x: least(x, p), 0, 1)))(3.0)
    assert slope == pytest.approx(6, rel=1e-7)


@pytest.mark.parametrize("end", [1.0, -1e-3])
def test_a_thin_layer_at_a_limit_that_is_not_zero(end):
    area = lambda w: quad(lambda x: 1 + jnp.exp((end - x) / w) / w, end, end + 1)
    found = compiled(jax.vmap(area))(abs(end) * np.array([1e-3, 1e-7, 1e-9, 1e-14]))
    assert_allclose(found, [2, 2, 2, np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    "area",
    [
        lambda w: quad(lambda x: 0.5 + jnp.exp((1 - x) / w) / w / 2, 1, 2),
        lambda w: quad(lambda x: jax.scipy.stats.norm.pdf(x, 1.3, w), 0, 2, points=[1.3]),
        lambda w: quad(lambda x: jnp.exp(-abs(x - 1.3) / w) / w / 2, 0, 2),
        lambda w: quad(lambda x: x ** (1 / w) * (1 / w + 1), 0, 1),
        lambda w: jax.grad(lambda p: quad(lambda x: -2 * jax.nn.sigmoid((x - p) / w), 1, 2))(1.0),
    ],
    ids=["limit", "point", "kink", "power", "derivative"],
)
def test_a_layer_thinner_than_the_spacing_of_floats_is_refused(float32, area):
    found = compiled(jax.vmap(area))(np.float32([1e-2, 1e-7, 1e-8, 1e-12]))
    assert_allclose(found, [1, np.nan, np.nan, np.nan], rtol=1e-4)


@pytest.mark.parametrize("modes", ["f", "r", "fr", "rr"])
@pytest.mark.parametrize("kinked", [False, True])
def test_the_derivative_in_a_limit_is_the_integrand_however_small(float32, modes, kinked):
    area = lambda b: quad(lambda x: jnp.exp(-abs(x) if kinked else -x * x / 2), b, jnp.inf)
    b = np.array([-9.0, -6, 0.5, 9])
    height, decay = (np.exp(-abs(b)), np.sign(b)) if kinked else (np.exp(-b * b / 2), b)
    found = compiled(jax.vmap(derivative(area, modes)))(np.float32(b))
    assert_allclose(found, -height * (-decay) ** (len(modes) - 1), rtol=1e-5)


def test_the_derivative_in_a_limit_where_the_integrand_is_not_defined(float32):
    area = lambda ends: quad(lambda x: jnp.sin(x) / x, *ends)
    found = compiled(jax.vmap(jax.grad(area)))(np.float32([[0, 1], [2, 1], [1, 1]]))
    expected = [[-1, np.sin(1)], [-np.sin(2) / 2, np.sin(1)], [-np.sin(1), np.sin(1)]]
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "area, exact",
    [
        (lambda s: quad(lambda x: 1 / (1 + (x / s) ** 2), -jnp.inf, jnp.inf) / s, np.pi),
        (lambda s: quad(lambda x: 1 + 3 / s / (1 + x / s) ** 4, 0, 1) + (s / (1 + s)) ** 3, 2),
    ],
    ids=["whole line", "on a background"],
)
def test_a_power_law_of_any_scale_at_an_end(float32, area, exact):
    scales = np.float32(10.0 ** np.arange(-15, 16, 3))
    assert_allclose(compiled(jax.vmap(area))(scales), exact, rtol=1e-5)


@pytest.mark.parametrize(
    "pulse", [lambda z: jnp.maximum(1 - abs(z), 0), lambda z: (abs(z) < 1) / 2], ids=["hat", "box"]
)
def test_switches_a_few_floats_apart_are_refused(float32, pulse):
    area = lambda w: quad(lambda x: 1 + pulse((x - 0.375) / w) / w, 0, 1)
    found = compiled(jax.vmap(area))(np.float32([1e-2, 1e-7, 1e-8]))
    assert_allclose(found, [2, np.nan, np.nan], rtol=1e-5)


def test_a_thin_layer_without_area_is_accepted(float32):
    rise = lambda w: quad(lambda x: jax.nn.sigmoid((x - 1.25) / w), 0, 2, points=[1.25])
    assert_allclose(compiled(jax.vmap(rise))(np.float32([1e-7, 1e-12])), 0.75, rtol=1e-5)


def test_a_kink_on_an_infinite_range_at_a_tiny_scale(float32):
    mean = lambda p, s: quad(lambda x: jnp.minimum(x, p) * jnp.exp(-x / s) / s, 0, jnp.inf)
    scales = np.float32([1, 1e-6, 1e-12])
    assert_allclose(compiled(jax.vmap(jax.grad(mean)))(scales, scales), np.exp(-1), rtol=1e-5)


@pytest.mark.parametrize("step", [lambda x: jnp.arctan(1 / x), lambda x: jnp.tanh(1e10 * x)])
def test_a_refused_jump_is_named_by_its_place(float32, step):
    with pytest.raises(fdiff.NotDifferentiableError, match=r"near x = 0\.(3|299|301),"):
        fdiff.D(lambda p: quad(lambda x: step(x - p), 0, 1))(0.3)
