"""A row that differs says whether rounding explains that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fdiff
from fdiff.testing import check_derivatives, cross_check

pytestmark = pytest.mark.usefixtures("float32")


def growth(math, x):
    factor = math.exp(x)
    return (factor - 1) / x


BLAME = f"from {__file__}:{growth.__code__.co_firstlineno + 1}"


def failures(program, *args, **options):
    return cross_check(program, *args, devices=["cpu"], **options).failures


def test_a_cancellation_is_named_and_still_fails():
    program = lambda ad, x: {
        "n": 1,
        "fine": x * 1e9,
        "y": [x, ad.D(lambda x: growth(ad.math, x))(x)],
    }
    rows = failures(program, 1e-3)
    assert [(row.outcome, row.passed) for row in rows] == [("rounding", False)] * 2
    assert all("rounding explains it" in row.note and BLAME in row.note for row in rows)


def test_a_bug_beside_a_cancellation_is_not_explained():
    program = lambda ad, x: (growth(ad.math, x), x + (0.01 if ad is fdiff else 0))
    rows = failures(program, 1e-5)
    assert [row.outcome for row in rows] == ["wrong"] * 2
    assert all("rounding does not explain it" in row.note for row in rows)


def test_the_rounding_of_an_argument_explains_too():
    rows = failures(lambda ad, x: (x[0] - 1) * 1e6, np.array([1.000001]))
    assert [row.outcome for row in rows] == ["rounding"] * 2


def test_a_program_that_cannot_be_traced_says_so():
    (row,) = failures(lambda ad, x: growth(ad.math, x) if x > 0 else 0.0, 1e-5, jit=False)
    assert row.outcome == "wrong" and "rounding was not estimated" in row.note


def test_check_derivatives_tells_a_wrong_rule_from_one_that_cancels():
    def ruled(slope):
        f = jax.custom_jvp(lambda x: jnp.sin(x))
        f.defjvp(lambda x, dx: (f(*x), slope(*x) * dx[0]))
        return check_derivatives(f, 1e-5, order=1).failures

    assert {row.outcome for row in ruled(lambda x: 1.01 * jnp.cos(x))} == {"wrong"}
    rows = ruled(lambda x: growth(jnp, x))
    assert {row.outcome for row in rows} == {"rounding"} and BLAME in rows[0].note
