"""Seeded random programs whose operators nest over each other's variables."""

import random
from functools import partial
from types import SimpleNamespace

import mpmath
import pytest

from fdiff import reference
from fdiff.reference import untagged
from fdiff.testing import cross_check

LEAVES = {
    "sin": lambda m, a: m.sin(a),
    "tanh": lambda m, a: m.tanh(a),
    "bell": lambda m, a: 1 / (1 + a * a),
    "hypot": lambda m, a: m.sqrt(1 + a * a),
}
# Each takes the backend, a function of a new variable, and a number.
BINDERS = {
    "forward": lambda ad, f, a: ad.D(f)(a),
    "reverse": lambda ad, f, a: ad.D(f, mode="reverse")(a),
    "jvp": lambda ad, f, a: ad.jvp_J(f)(a, a)[1],
    "vjp": lambda ad, f, a: ad.vjp_J(f)(a)[1](a),
    "root": lambda ad, f, a: ad.root(lambda x: 4 * x + ad.math.sin(f(x)) / 4 - a, 0.0),
    "argmin": lambda ad, f, a: ad.argmin(lambda x: 4 * (x - a) ** 2 + ad.math.sin(f(x)) / 4, 0.0),
}
OPERATORS = ["forward", "reverse", "jvp", "vjp"]


def expression(rng, binders, variables):
    """A function `(ad, *variables)` that nests `binders`, outermost first."""
    shape = LEAVES[rng.choice(list(LEAVES))]
    i, j = rng.randrange(variables), rng.randrange(variables)
    weight = rng.uniform(0.5, 1.0)
    mixed = lambda ad, xs: shape(ad.math, weight * xs[i] * xs[-1] + xs[0])
    if not binders:
        return lambda ad, *xs: mixed(ad, xs) * ad.math.cos(xs[j] - sum(xs))
    body = expression(rng, binders[1:], variables + 1)
    at = rng.choice([lambda ad, xs: xs[j], lambda ad, xs: weight, mixed])
    bound = lambda ad, xs: BINDERS[binders[0]](ad, partial(body, ad, *xs), at(ad, xs))
    return lambda ad, *xs: mixed(ad, xs) * bound(ad, xs) + xs[j]


def program(seed, choices, depth):
    rng = random.Random(seed)
    return expression(rng, rng.choices(choices, k=depth), 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_backends_agree_on_nested_operators(seed):
    assert cross_check(program(seed, OPERATORS, 3), 0.7)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_backends_agree_on_solves_among_operators(seed):
    rng = random.Random(seed)
    binders = [rng.choice(OPERATORS), ["root", "argmin"][seed % 2], rng.choice(OPERATORS)]
    assert cross_check(expression(rng, binders, 1), 0.7)


@pytest.mark.parametrize("seed", range(20))
def test_the_reference_agrees_with_numerical_differentiation(seed):
    f = program(seed, ["forward", "reverse"], 3)
    numerical = SimpleNamespace(math=mpmath, D=lambda f, **_: partial(mpmath.diff, f))
    assert f(reference, 0.7) == pytest.approx(float(f(numerical, mpmath.mpf(0.7))), rel=1e-11)


@pytest.mark.parametrize("seed", range(20))
def test_the_programs_expose_the_untagged_operator(seed):
    f = program(seed, ["forward"], 3)
    faulty = SimpleNamespace(math=reference.math, D=untagged.D)
    assert f(faulty, 0.7) != pytest.approx(f(reference, 0.7))
