"""What decides the time to a first answer: the equations traced, and the kernels compiled.

Each cap is a tenth above the larger count of the two JAX releases.
"""

import re

import jax
import jax.numpy as jnp
import pytest

import fdiff
from experiments import batches, leader_chain, small_solves


def small(name):
    return small_solves.gradient(name, "fdiff"), (small_solves.P,)


def batch(problem):
    solvers, loss, args, _ = problem(None, lanes=200)
    return jax.jit(jax.grad(lambda *args: loss(solvers["fdiff"], 1e-3, *args))), args


def scalar_roots():
    solve = lambda p: fdiff.root(lambda x: x**3 + x - p, 1.0)
    return jax.jit(jax.vmap(jax.grad(solve))), (jnp.ones(10_000),)


def sensitivity(solve, size):
    return jax.jit(jax.grad(lambda p: solve(p, jnp.zeros(size)).sum())), (jnp.ones(size),)


def large_minimum(p, start):
    return fdiff.argmin(lambda x: (jnp.cosh(x) - p * x).sum() + (jnp.diff(x) ** 2).sum(), start)


def large_root(p, start):
    return fdiff.root(lambda x: jnp.sinh(x) + jnp.roll(x, 1) / 2 - p, start)


def in_a_ball(p, start):
    return fdiff.argmin(lambda x: ((x - p) ** 2).sum(), start, ineq=lambda x: x @ x - 1)


def lasso(p, start):
    shrink = lambda x, step: jnp.sign(x) * jnp.maximum(abs(x) - step / 2, 0)
    return fdiff.argmin(lambda x: (jnp.cosh(x) - p * x).sum(), start, prox=shrink)


# Name -> the function with its arguments, and the most equations and kernels.
PROGRAMS = {
    "root": (lambda: small("root"), 1742, 183),
    "minimum": (lambda: small("argmin"), 2258, 199),
    "fit": (lambda: small("least_squares"), 3357, 261),
    "batch of roots": (lambda: batch(batches.roots), 3500, 536),
    "batch of fits": (lambda: batch(batches.fits), 7863, 697),
    "scalar roots": (scalar_roots, 1339, 89),
    "leader chain": (lambda: (jax.jit(leader_chain.chain("fdiff", 3)), (0.0,)), 3975, 232),
    "large minimum": (lambda: sensitivity(large_minimum, 5000), 3432, 490),
    "large root": (lambda: sensitivity(large_root, 5000), 3675, 768),
    "constrained minimum": (lambda: sensitivity(in_a_ball, 3), 7014, 888),
    "lasso": (lambda: sensitivity(lasso, 20), 3511, 470),
}


def counts(f, args):
    """The equations are counted after lowering, since a solve is a single one before."""
    lowered = f.lower(*args)
    equations = len(re.findall(r"= \"?(?:stablehlo|chlo)\.(?!constant)", lowered.as_text()))
    return equations, lowered.compile().as_text().count(" fusion(")


@pytest.mark.every_case
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_not_grow(float32, name):
    program, most_equations, most_kernels = PROGRAMS[name]
    equations, kernels = counts(*program())
    assert equations <= most_equations
    assert kernels <= most_kernels
