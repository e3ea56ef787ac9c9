"""Seeded random programs whose operators nest over each other's variables."""

import random
from functools import partial
from types import SimpleNamespace

import mpmath
import pytest

from experiments.nested_programs import OPERATORS, expression, judged
from fdiff import reference
from fdiff.reference import untagged
from fdiff.testing import cross_check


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


@pytest.mark.sweep
def test_a_few_programs_of_the_experiment():
    assert [judged(seed)[1] for seed in range(8)] == ["right"] * 8
