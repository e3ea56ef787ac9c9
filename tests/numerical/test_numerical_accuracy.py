"""Values and error estimates of scalar derivatives, on functions that defeat a fixed step."""

import math
import random

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdiff import numerical


def single(x):
    return np.float64(np.exp(np.float32(x)))


def noisy(size):
    return lambda x: math.sin(x) + size * random.Random(float(x).hex()).uniform(-1, 1)


SMOOTH = {
    **{f"math.log {x}": (math.log, x, 1 / x) for x in (1e-3, 1e-5, 1e-50, 1e20)},
    **{f"numpy.log {x}": (np.log, x, 1 / x) for x in (1e-3, 1e-5, 1e-50)},
    "exp near zero": (math.exp, 1e-20, 1.0),
    "sin far out": (math.sin, 1e6, 0.9367521275331448),
    "fast sine": (lambda x: math.sin(1000 * x), 1, 562.379076290703),
    "period that divides the radii": (lambda x: math.sin(2048 * math.pi * x), 3.0, 2048 * math.pi),
    "narrow feature at zero": (lambda x: 1 + math.sin(1e10 * x), 0.0, 1e10),
    "wide feature": (lambda x: math.exp(x / 1e12), 1.0, math.exp(1e-12) / 1e12),
    "ripple": (lambda x: x + 1e-6 * math.sin(1e4 * x), 1.0, 1 + 1e-2 * math.cos(1e4)),
    "steep cubic": (lambda x: (1e6 * (x - 1)) ** 3 + 0.3 * x, 1.0, 0.3),
    "cancellation": (lambda x: math.exp(x) - 1, 1e-10, math.exp(1e-10)),
    "beside a raising edge": (lambda x: math.log(x - 1), 1 + 2**-30, 2**30),
    "beside a NaN edge": (lambda x: np.sqrt(1 - x), 1 - 2**-30, -(2**14)),
    "beside a complex edge": (lambda x: (float(x) - 1) ** 0.5, 1 + 2**-30, 2**14),
    "on an edge": (lambda x: math.exp(x) + 0 * math.sqrt(x - 1), 1.0, math.e),
    "beside a pole": (lambda x: 1 / (x - 1), 1 + 2**-20, -(2**40)),
    "beside a kink": (lambda x: abs(x - 1), 1 + 1e-7, 1.0),
    "beside a jump": (lambda x: x + (x >= 1), 1.0001, 1.0),
    "mpmath output": (mpmath.sin, 1.0, math.cos(1)),
}


@pytest.mark.parametrize("f, x, slope", SMOOTH.values(), ids=SMOOTH)
def test_eight_digits_and_an_estimate_that_covers_the_error(f, x, slope):
    value, error = numerical.D(f)(x)
    assert abs(value - slope) <= min(error, 1e-8 * abs(slope))
    assert error <= 1e-6 * abs(slope)


COARSE = {
    "float32 inside": (single, 1.5, math.exp(1.5), 1e-4),
    "float32 in one factor": (lambda x: x * single(x), 1.5, 2.5 * math.exp(1.5), 1e-4),
    "float32 input": (np.exp, np.float32(1.5), math.exp(1.5), 1e-4),
    "six decimals": (lambda x: round(math.sin(x), 6), 1.0, math.cos(1), 1e-4),
    "three decimals": (lambda x: round(math.sin(x), 3), 1.0, math.cos(1), 0.1),
    "flat at the first step": (lambda x: round(math.log(x), 6), 5e6, 2e-7, 1e-2),
    "slight noise": (noisy(1e-9), 1.0, math.cos(1), 1e-5),
    "heavy noise": (noisy(1e-4), 1.0, math.cos(1), 0.05),
}


@pytest.mark.parametrize("f, x, slope, rtol", COARSE.values(), ids=COARSE)
def test_steps_follow_the_precision_of_the_output(f, x, slope, rtol):
    value, error = numerical.D(f)(x)
    assert abs(value - slope) <= error <= rtol * abs(slope)


@pytest.mark.parametrize("x", [1e-20, 1e-14])
def test_a_term_that_small_steps_round_away_is_found(x):
    assert numerical.D(lambda x: math.exp(x) - 1 + x)(x).value == pytest.approx(2, rel=1e-10)


@pytest.mark.parametrize(
    "f, x",
    [(np.floor, 2.001), (lambda x: max(x - 1, 0), 0.99), (lambda x: 3, 2.0), (lambda x: x**3, 0)],
)
def test_a_zero_slope_is_zero(f, x):
    value, error = numerical.D(f)(x)
    assert abs(value) <= error < 1e-8


@pytest.mark.parametrize("method", ["adaptive", "five-point"])
@pytest.mark.parametrize("at, size", [(0, 1), (1, 1), (-37.5, 1e-3)])
def test_the_error_at_a_kink_reaches_both_slopes(method, at, size):
    value, error = numerical.D(lambda x: at + x + size * abs(x - at), method=method)(at)
    assert error >= abs(value - 1) + size


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("at", [0, 0.3, -37.5])
def test_the_error_at_the_knot_of_a_spline_reaches_both_sides(order, at):
    spline = lambda x: x + np.sign(x - at) * (x - at) ** order / math.factorial(order)
    value, error = numerical.D(spline, order=order)(at)
    assert abs(value) + 1 <= error < 10


@pytest.mark.parametrize(
    "f, x", [(np.floor, 2), (math.sqrt, 0), (math.tan, 1.5707), (math.sin, 1e6)]
)
def test_five_points_do_not_answer_for_what_is_finer_than_they_are(f, x):
    assert numerical.D(f, method="five-point")(x).error == math.inf


@pytest.mark.parametrize(
    "f", [lambda x: x**3, lambda x: x**4, lambda x: math.sin(x + 1) ** 2 + math.cos(x + 1) ** 2 - 1]
)
def test_five_points_answer_where_the_function_is_flat(f):
    value, error = numerical.D(f, method="five-point")(0)
    assert abs(value) <= error < 1e-4


@pytest.mark.parametrize(
    "f, x, order",
    [
        (np.sign, 0.0, 1),
        (np.floor, 2.0, 1),
        (lambda x: x + 1e-3 * (x >= 1), 1.0, 1),
        (math.sqrt, 0.0, 1),
        (np.cbrt, 0.0, 1),
        (abs, 0.0, 2),
        (math.sin, 1e20, 1),
    ],
)
def test_without_a_derivative_to_find_the_error_is_infinite(f, x, order):
    assert numerical.D(f, order=order)(x).error == math.inf


@pytest.mark.parametrize("order, rtol", [(2, 1e-9), (3, 1e-8), (4, 1e-7), (6, 1e-5), (10, 1e-3)])
def test_steps_follow_the_order(order, rtol):
    for f, x in [(mpmath.exp, 1e-5), (mpmath.log, 1e9), (mpmath.sin, 1e3)]:
        with mpmath.workdps(200):
            exact = float(mpmath.diff(f, x, order))
        value, error = numerical.D(getattr(math, f.__name__), order=order)(x)
        assert abs(value - exact) <= min(error, rtol * abs(exact))


@given(st.floats(0.1, 1.4), st.floats(-20, 20), st.floats(-20, 20))
def test_rescaling_the_input_or_the_output_loses_nothing(u, input_digits, output_digits):
    s, a = 10**input_digits, 10**output_digits
    value, error = numerical.D(lambda x: a * math.tan(x / s))(u * s)
    slope = a / s / math.cos(u) ** 2
    assert abs(value - slope) <= error <= 1e-8 * slope


def test_an_output_of_low_degree_does_not_lead_far_from_the_point():
    seen = []
    value, _ = numerical.D(lambda x: seen.append(x) or (2 * x, math.sin(x)), order=3)(1.0)
    assert value == pytest.approx((0, -math.cos(1)), abs=1e-9)
    assert max(map(abs, seen)) < 10
