"""Random piecewise programs, evaluated on their ties, against exact rational arithmetic."""

import itertools
import operator
import random
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fdiff import kinks
from fdiff.kinks._nearby import generic_slope

# So small that the quotients below equal their limits to all the digits of a float.
NEAR, STEP = Fraction(1, 2**100), Fraction(1, 2**900)
POINTS = np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=3)))
AXES = np.eye(3, dtype=int)

# Name -> the operation on fractions, and on arrays.
SMOOTH = {
    "add": (lambda a, b, c: a + b,) * 2,
    "subtract": (lambda a, b, c: a - b,) * 2,
    "multiply": (lambda a, b, c: a * b,) * 2,
}
PIECEWISE = {
    "max": (lambda a, b, c: max(a, b), lambda a, b, c: jnp.maximum(a, b)),
    "min": (lambda a, b, c: min(a, b), lambda a, b, c: jnp.minimum(a, b)),
    "abs": (lambda a, b, c: abs(a),) * 2,
    "relu": (lambda a, b, c: max(a, 0), lambda a, b, c: jax.nn.relu(a)),
    "clip": (lambda a, b, c: min(max(a, 0), 1), lambda a, b, c: jnp.clip(a, 0, 1)),
    "reduce": (lambda *xs: max(xs), lambda *xs: jnp.stack(xs).max()),
    "median": (lambda *xs: sorted(xs)[1], lambda *xs: jnp.sort(jnp.stack(xs))[1]),
    "hinge": (lambda a, b, c: a if a >= b else b, lambda a, b, c: jnp.where(a >= b, a, b)),
    "jump": (lambda a, b, c: c if a < b else a, lambda a, b, c: jnp.where(a < b, c, a)),
}


def program(seed):
    """A function of three numbers: on fractions, and on an array."""
    rng = random.Random(seed)
    tables = [rng.choice([SMOOTH, PIECEWISE, PIECEWISE]) for _ in range(7)]
    steps = [
        (rng.choice(list(t.values())), rng.sample(range(3 + i), 3)) for i, t in enumerate(tables)
    ]

    def evaluate(side, x):
        values = list(x)
        for operation, operands in steps:
            values.append(operation[side](*operator.itemgetter(*operands)(values)))
        return sum((i + 1) * value for i, value in enumerate(values[3:]))

    return (lambda x: evaluate(0, x)), (lambda x: evaluate(1, x))


def exact(x):
    return np.array([Fraction(float(v)) for v in x])


def gradient(f, x):
    return np.array([(f(x + STEP * axis) - f(x)) / STEP for axis in AXES])


def assert_right_or_nan(found, expected, jumps, least):
    """NaN at every jump; elsewhere right, but for a few undecided ties."""
    found, expected, jumps = np.asarray(found), np.array(expected, float), np.array(jumps)
    loud = np.isnan(found).reshape(len(found), -1).any(1)
    assert loud[jumps].all()
    np.testing.assert_allclose(found[~loud], expected[~loud], atol=1e-9)
    assert (~loud[~jumps]).mean() >= least


@pytest.mark.parametrize("seed", range(4))
def test_limit_is_the_derivative_at_one_nearby_point(seed):
    f, on_arrays = program(seed)
    resolved = kinks.resolve(on_arrays)
    nearby = [exact(x) + NEAR * exact(generic_slope(x, 0)) for x in POINTS]
    jumps = [abs(f(z) - f(exact(x))) > 1e-9 for x, z in zip(POINTS, nearby)]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(resolved)))(POINTS)
    np.testing.assert_array_equal(values, [float(f(exact(x))) for x in POINTS])
    assert_right_or_nan(slopes, [gradient(f, z) for z in nearby], jumps, 0.9)
    if seed == 0:
        curvature = lambda z: [(gradient(f, z + STEP * a) - gradient(f, z)) / STEP for a in AXES]
        hessians = jax.jit(jax.vmap(jax.hessian(resolved)))(POINTS)
        assert_right_or_nan(hessians, list(map(curvature, nearby)), jumps, 0.9)


@pytest.mark.parametrize("seed", range(6, 10))
def test_one_sided_is_the_limit_of_the_quotient(seed):
    f, on_arrays = program(seed)
    # Directions on the same grid run along many of the ties.
    xs, dxs = map(np.array, zip(*itertools.product(POINTS, POINTS)))
    quotients = [(f(exact(x) + NEAR * exact(dx)) - f(exact(x))) / NEAR for x, dx in zip(xs, dxs)]
    _, slopes = jax.jit(jax.vmap(kinks.one_sided(on_arrays)))(xs, dxs)
    assert_right_or_nan(slopes, quotients, [abs(q) > 1e9 for q in quotients], 0.9)
