"""First answers, and the persistent cache

The seconds from the first call of a `jit` function until its value and gradient are ready, in
float64, each in a new process after its imports. *Cached* is a second process that finds the first
one's programs in JAX's persistent cache, and so only traces and lowers. *Level 0* is cold with
`XLA_FLAGS=--xla_backend_optimization_level=0`.

The unit is optimistix's first answer for the *small minimum*, which is that of
`small_solves`. The *constrained* problem is the
nearest point of a disc in a half-plane, and *control* has the 20 steps of
`constrained`. *5,000 unknowns* is a minimum over
a chain. *Aiyagari* and *fold* are the nests of those examples, with 200 inner unknowns. *Stiff* is
Robertson's problem to `t = 40`; diffrax runs Kvaerno5 in both of its modes, with `throw=False`.
Every value is checked.
"""

import os
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import fdiff
from examples import aiyagari, fold
from experiments import small_solves
from experiments.constrained_problems import steered
from experiments.ensembles import robertson, with_diffrax, with_fdiff
from experiments.harness import in_fresh_process, report, timed


def nearest(radius):
    ineq = lambda x: (x @ x - radius**2, x[1] - 0.6)
    return (fdiff.argmin(lambda x: ((x - 2) ** 2).sum(), jnp.zeros(2), ineq=ineq)[0],) * 2


def chain(p):
    f = lambda x: (jnp.exp(x) - c * x + (x - jnp.roll(x, 1)) ** 2).sum()
    c = p * (2 + jnp.sin(jnp.arange(5000) * (np.pi / 25)))
    return jnp.exp(fdiff.argmin(f, jnp.zeros(5000))).mean()


def small_minimum(p):
    method = optx.BFGS(1e-4, 1e-5)
    return optx.minimise(small_solves.loss, method, jnp.zeros(10), p, throw=False).value.sum()


def twice(f):
    return lambda p: (f(p),) * 2


def stiff(solve, *method):
    return lambda k: solve(robertson, 40.0, *method, jnp.array([0.04, 3e7, 1e4]) * k, 1e-7)


kvaerno = partial(stiff, partial(with_diffrax, throw=False), diffrax.Kvaerno5())
WEALTH = np.linspace(0, 30, 100)
# Name -> the mode, a function that returns its value twice, and that value at 1. Each is a closed
# form, or from IPOPT, SciPy or plain iteration in NumPy.
JOBS = {
    "small minimum, optimistix": (jax.grad, twice(small_minimum), 0.341456),
    "constrained": (jax.grad, nearest, 0.8),
    "control": (jax.grad, twice(lambda p: steered(20, p)[0]), 3.480881),
    "5,000 unknowns": (jax.grad, twice(chain), 2),
    "Aiyagari": (jax.grad, twice(lambda p: aiyagari.interest(0.94 * p, WEALTH)), 0.0476381),
    "fold": (jax.grad, twice(lambda p: fold.fold(p - 1, 200)), 3.51383),
    "stiff": (jax.grad, stiff(with_fdiff, "stiff"), 0.715827),
    "stiff, diffrax reverse": (jax.grad, kvaerno(diffrax.RecursiveCheckpointAdjoint()), 0.715827),
    "stiff, diffrax forward": (jax.jacfwd, kvaerno(diffrax.ForwardMode()), 0.715827),
}


def first_answer(name, directory):
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_enable_x64", True)
    mode, f, expected = JOBS[name]
    one = jnp.ones(())
    seconds, (slope, value) = timed(lambda: jax.jit(mode(f, has_aux=True))(one))
    np.testing.assert_allclose(value, expected, rtol=1e-4)
    assert np.isfinite(slope)
    return seconds


def row(name):
    run = partial(in_fresh_process, "experiments.first_answers", "first_answer", name)
    with TemporaryDirectory() as directory:
        found = {"job": name, "cold": run(directory), "cached": run(directory)}
    quick = patch.dict(os.environ, XLA_FLAGS="--xla_backend_optimization_level=0")
    with TemporaryDirectory() as directory, quick:
        return found | {"level 0": run(directory)}


if __name__ == "__main__":
    rows = list(map(row, JOBS))
    rows = [row | {"cold, in units": row["cold"] / rows[0]["cold"]} for row in rows]
    report("first_answers", {"Seconds": rows})
