"""Nested derivatives over closures: the cases that perturbation confusion gets wrong."""

import math
from functools import partial

import jax
import pytest

import fdiff
from fdiff import reference
from fdiff.reference import untagged
from fdiff.testing import audit, cross_check
from tests.support import mode_mixes

MODES = {"f": "forward", "r": "reverse"}

# Each takes the outer operator, the inner one and the point.
NESTED = {
    "sum": (lambda D, E, x: D(lambda x: x * E(lambda y: x + y)(1))(x), 1, 1),
    "product": (lambda D, E, x: D(lambda x: x * E(lambda y: x * y)(2))(x), 1, 2),
    "same point": (lambda D, E, x: D(lambda x: E(lambda y: x * y**2)(x))(x), 3, 12),
    "constant": (lambda D, E, x: D(lambda x: E(lambda y: x)(1))(x), 1, 0),
    "scaled constant": (lambda D, E, x: D(lambda x: x * E(lambda y: x)(1))(x), 1, 0),
}


@pytest.fixture(params=[True, False], ids=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param):
        yield


@pytest.mark.parametrize("name", NESTED)
def test_closures_in_every_mix_of_modes(name, precision):
    nested, x, expected = NESTED[name]

    def program(ad, x):
        operators = lambda mix: [partial(ad.D, mode=MODES[letter]) for letter in mix]
        return [nested(*operators(mix), x) for mix in mode_mixes(2)]

    assert cross_check(program, float(x), expected=[expected] * 4)
    assert cross_check(program, x, expected=[expected] * 4, jit=False)


@pytest.mark.parametrize("name", ["sum", "product", "scaled constant"])
def test_the_untagged_operator_gets_them_wrong(name):
    nested, x, expected = NESTED[name]
    assert nested(untagged.D, untagged.D, x) == expected + 1


def test_lift_mends_the_untagged_operator():
    D, lift = untagged.D, untagged.lift
    assert D(lambda x: x * D(lambda y: lift(x) + y)(1))(1) == 1


@pytest.mark.parametrize("mode", MODES.values())
def test_each_call_of_a_function_valued_derivative_has_its_own_perturbation(mode, precision):
    def program(ad, x):
        E = ad.D(lambda u: lambda f: lambda x: f(x + u), mode=mode)(0)
        return E(ad.math.sin)(x), E(E(ad.math.sin))(x)

    assert cross_check(program, 1.0, expected=(math.cos(1), -math.sin(1)))


@pytest.mark.parametrize("mode", MODES.values())
def test_leaves_without_sensitivity(mode, precision):
    program = lambda ad, p: ad.grad(lambda p: p["w"] ** 2 if p["on"] else 0.0, mode=mode)(p)
    expected = {"w": 6.0, "on": None, "name": None}
    assert cross_check(program, {"w": 3, "on": True, "name": "a"}, expected=expected)


@pytest.mark.parametrize("mode", MODES.values())
def test_python_recursion_and_branches(mode, precision):
    def sqrt(p, x=1.0):
        return x if abs(x * x - p) < 1e-6 else sqrt(p, (x + p / x) / 2)

    program = lambda ad, p: ad.D(sqrt, mode=mode)(p)
    assert cross_check(program, 2.0, expected=1 / (2 * math.sqrt(2)), jit=False)


@pytest.mark.parametrize("mode", MODES.values())
@pytest.mark.parametrize("ad", [fdiff, reference])
def test_both_backends_pass_the_audit(ad, mode):
    report = audit(partial(ad.D, mode=mode))
    assert report
    assert all(row.outcome == "ok" for row in report if row.name.startswith("function-valued"))
