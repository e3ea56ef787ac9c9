"""The function that a solver is given.

With `z = warp(inner(x / unit)) - centre` and `v = weights * slope(z)`, it is

    root            rows * (outer(v) - b)
    fixed_point     x - unit * (outer(v) - b)
    the optima      rows * (level + sum(weights * bowl(z)) - b @ (x / unit))
    least_squares   rows * (outer(v) - b for each of two rotations, and bend * hypot(weights, v))

`inner` and `outer` are rotations. The last block of residuals makes the Hessian differ from
Gauss-Newton's. Derivatives are taken in `b`, which has no units.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from experiments.planted.programs import FAMILIES

# Name -> a function with no stationary point, and its slope. In one element of z it takes the
# bowl's place, and with b = 0 the problem then has no solution.
FLAWS = {
    "fading": (jnp.exp, jnp.exp),
    "slowly-fading": (jnp.arcsinh, lambda z: 1 / jnp.hypot(1, z)),
    "tilted": (lambda z: z, jnp.ones_like),
    "near-miss": (lambda z: z**3 / 3 + z / 100, lambda z: z**2 + 0.01),
}


class Data(NamedTuple):
    """All that may change without a new compilation."""

    unit: Any
    rows: Any
    inner: Any
    outer: Any
    curvature: Any
    centre: Any
    weights: Any
    b: Any  # A row for each rotation in `outer`.
    level: Any
    bend: Any
    flaws: Any  # A row for each of FLAWS: 1 in the element that has it.


def rotate(rotation, u):
    """A rotation is the Kronecker product of two, so a large one is cheap. Sparse ones are `()`."""
    if not rotation:
        return u
    left, right = rotation
    return (left @ u.reshape(len(left), len(right)) @ right.T).ravel()


def transposed(rotation):
    return tuple(factor.T for factor in rotation)


def pose(program, data):
    family, solver = FAMILIES[program.family], program.solver

    def shaped(x, order):
        """The bowl (order 0) or its slope (order 1), weighted, at `x`."""
        z = family.warp(jnp, rotate(data.inner, x / data.unit), data.curvature) - data.centre
        sound = (family.bowl, family.slope)[order](jnp, z * (1 - data.flaws.sum(0)))
        flawed = (at * flaw[order](at * z) for at, flaw in zip(data.flaws, FLAWS.values()))
        return data.weights * (sound + sum(flawed))

    def objective(x):
        value = data.level + shaped(x, 0).sum() - (data.b[0] * (x / data.unit)).sum()
        return data.rows * (-value if solver == "argmax" else value)

    def equations(x):
        v = shaped(x, 1)
        misfits = [rotate(rotation, v) - b for rotation, b in zip(data.outer, data.b)]
        if solver == "fixed_point":
            return x - data.unit * misfits[0]
        if solver == "least_squares":
            misfits.append(data.bend * jnp.hypot(data.weights, v))
        return data.rows * jnp.concatenate(misfits)

    return objective if program.has_objective else equations
