import math
from fractions import Fraction

import jax
import numpy as np
import pytest

from fdiff import reference
from fdiff.testing import cross_check


def outcomes(report):
    return [row.outcome for row in report]


def cube_slope(ad, x):
    return ad.D(lambda x: x**3)(x)


def test_rows_name_backend_device_and_dtype():
    report = cross_check(cube_slope, np.float32(1.1), expected=3.63, devices=["cpu"])
    assert report and report.failures == []
    assert [(row.backend, row.device, row.dtype) for row in report] == [
        ("reference", "cpu", "float64"),
        ("jax eager", "cpu", "float32"),
        ("jax jit", "cpu", "float32"),
    ]


def test_a_difference_between_backends_is_located():
    program = lambda ad, x: {"a": x, "b": [x, x if ad is reference else x * (1 + 1e-6)]}
    report = cross_check(program, 2.0, devices=["cpu"])
    assert outcomes(report) == ["ok", "wrong", "wrong"]
    assert "result['b'][1] is 2.000002" in str(report)
    assert cross_check(program, 2.0, rtol=1e-5)


@pytest.mark.parametrize("expected", [12.1, (12, 12), math.inf, math.nan, "12"])
def test_a_wrong_expectation_fails_every_row(expected):
    assert set(outcomes(cross_check(cube_slope, 2.0, expected=expected, jit=False))) == {"wrong"}


def test_nan_agrees_only_with_an_expected_nan():
    program = lambda ad, x: ad.math.sqrt(x)
    assert not cross_check(program, -1.0)
    assert cross_check(program, -1.0, expected=math.nan)


def test_arguments_are_really_traced():
    program = lambda ad, x: x if x > 0 else -x
    assert outcomes(cross_check(program, 1.0, devices=["cpu"])) == ["ok", "ok", "error"]
    assert cross_check(program, 1.0, jit=False)


def test_without_a_reference_result_nothing_passes():
    report = cross_check(lambda ad, x: ad.hvp(lambda x: x * x)(x, x), 1.0, devices=["cpu"])
    assert outcomes(report) == ["error", "unchecked", "unchecked"]


def test_arrays_fractions_and_static_arguments():
    def program(ad, v, scale, n, label):
        return ad.hessian(lambda v: scale * sum(v[i] ** 3 for i in range(n)))(v), label

    expected = (np.diag([2.0, 4.0]), "name")
    assert cross_check(
        program, jax.numpy.array([1.0, 2.0]), Fraction(1, 3), 2, "name", expected=expected
    )


def test_html_escapes_the_users_text():
    def program(ad):
        raise ValueError("<script>alert(1)</script>")

    program.__name__ = "<b>"
    html = cross_check(program)._repr_html_()
    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;" in html


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rtol": -1.0}, ValueError),
        ({"devices": ["abacus"]}, ValueError),
        ({"devices": []}, TypeError),
    ],
)
def test_bad_keywords_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        cross_check(cube_slope, 1.0, **options)
