"""First answers, and the persistent cache

The seconds from the first call of a `jit` function until its value and gradient are ready, in
float64, each in a new process after its imports. *Cached* is a second process that finds the first
one's programs in JAX's persistent cache, and so only traces and lowers.

The *constrained* problem is the nearest point of a disc in a half-plane, and *control* has the 20
steps of [the benchmark above](#constrained-solves-with-their-gradients). *Stiff* is Robertson's
problem to `t = 40`; diffrax runs Kvaerno5 in both of its modes, with `throw=False`. Every value is
checked.
"""

from functools import partial
from tempfile import TemporaryDirectory

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from experiments.constrained_problems import steered
from experiments.ensembles import robertson, with_diffrax, with_fdiff
from experiments.harness import in_fresh_process, report, timed


def nearest(radius):
    ineq = lambda x: (x @ x - radius**2, x[1] - 0.6)
    return (fdiff.argmin(lambda x: ((x - 2) ** 2).sum(), jnp.zeros(2), ineq=ineq)[0],) * 2


def stiff(solve, *method):
    return lambda k: solve(robertson, 40.0, *method, jnp.array([0.04, 3e7, 1e4]) * k, 1e-7)


kvaerno = partial(stiff, partial(with_diffrax, throw=False), diffrax.Kvaerno5())
# Name -> the mode, a function that returns its value twice, and that value at 1: a closed form,
# IPOPT's, and SciPy's.
JOBS = {
    "constrained": (jax.grad, nearest, 0.8),
    "control": (jax.grad, lambda p: (steered(20, p)[0],) * 2, 3.480881),
    "stiff": (jax.grad, stiff(with_fdiff, "stiff"), 0.715827),
    "stiff, diffrax reverse": (jax.grad, kvaerno(diffrax.RecursiveCheckpointAdjoint()), 0.715827),
    "stiff, diffrax forward": (jax.jacfwd, kvaerno(diffrax.ForwardMode()), 0.715827),
}


def first_answer(name, directory):
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    mode, f, expected = JOBS[name]
    one = jnp.ones(())
    seconds, (slope, value) = timed(lambda: jax.jit(mode(f, has_aux=True))(one))
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    assert np.isfinite(slope)
    return seconds


def row(name):
    with TemporaryDirectory() as directory:
        run = partial(in_fresh_process, "experiments.first_answers", "first_answer")
        return {"job": name, "cold": run(name, directory), "cached": run(name, directory)}


if __name__ == "__main__":
    report("first_answers", __doc__, {"Seconds": list(map(row, JOBS))})
