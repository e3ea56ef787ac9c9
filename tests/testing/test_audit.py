"""Each deliberately faulty operator must fail the probe that is meant for it."""

import itertools
import threading

import jax
import pytest

from fdiff.reference import untagged
from fdiff.testing import audit


class Dual:
    """A tagged dual number without any of the reference backend's safeguards."""

    def __init__(self, tag, primal, tangent):
        self.tag, self.primal, self.tangent = tag, primal, tangent

    def __add__(self, other):
        tag, (a, da), (b, db) = aligned(self, other)
        return Dual(tag, a + b, da + db)

    def __mul__(self, other):
        tag, (a, da), (b, db) = aligned(self, other)
        return Dual(tag, a * b, da * b + a * db)

    __radd__, __rmul__ = __add__, __mul__


def aligned(a, b):
    tag = max(getattr(a, "tag", -1), getattr(b, "tag", -1))
    parts = lambda x: (x.primal, x.tangent) if getattr(x, "tag", -1) == tag else (x, 0.0)
    return tag, parts(a), parts(b)


def tangent(tag, y):
    if callable(y):
        return lambda x: tangent(tag, y(x))
    if not isinstance(y, Dual):
        return 0.0
    if y.tag == tag:
        return y.tangent
    return Dual(y.tag, tangent(tag, y.primal), tangent(tag, y.tangent)) if y.tag > tag else 0.0


def under(tag, f, x):
    return tangent(tag, f(Dual(tag, x, 1.0)))


tags = itertools.count()


def tag_per_function(f):
    tag = next(tags)
    return lambda x: under(tag, f, x)


def tag_not_renewed(f):
    return lambda x: under(next(tags), f, x)


def tag_by_depth(state):
    def derivative(f, x):
        state.depth = getattr(state, "depth", 0) + 1
        try:
            return under(state.depth, f, x)
        finally:
            state.depth -= 1

    return lambda f: lambda x: derivative(f, x)


def wrong(D):
    report = audit(D)
    assert not report
    return {row.name for row in report.failures if row.outcome == "wrong"}


NOT_RENEWED = {"function-valued result, nested"}
ESCAPED = {"escaped perturbation", "escaped perturbation, alone"}


def test_no_tags():
    assert wrong(untagged.D) >= {"closure under addition", "same point", "depth five"}


def test_a_tag_not_renewed_for_a_function_valued_result():
    assert wrong(tag_not_renewed) == NOT_RENEWED


def test_one_tag_for_each_function():
    assert wrong(tag_per_function) - NOT_RENEWED == {"re-entered function"}


def test_a_tag_that_is_the_depth():
    shared = type("State", (), {})()
    assert wrong(tag_by_depth(shared)) - NOT_RENEWED == {*ESCAPED, "interleaved threads"}


def test_a_tag_that_is_the_depth_in_its_thread():
    found = wrong(tag_by_depth(threading.local())) - NOT_RENEWED
    assert found == {*ESCAPED, "inner derivative in a thread"}


def test_a_refusal_is_not_a_wrong_answer():
    report = audit(jax.grad)
    assert report
    assert {row.name: row.outcome for row in report}["function-valued result"] == "refused"
    assert "refused" in str(report).splitlines()[0]


@pytest.mark.parametrize("D", [lambda f: 1 / 0, lambda f: lambda x: float("nan")])
def test_refusing_everything_does_not_pass(D):
    report = audit(D)
    assert not report and {row.outcome for row in report} == {"refused"}
