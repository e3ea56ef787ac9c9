"""Solvers in a notebook, and on many unknowns

*Notebook*: an eager root of `k·x² - p`, called again and again with a new `k` each time after one
call to warm up; the median call. fdiff gets a new lambda, and traces it. optimistix gets one
function and its numbers in `args`, as its manual says, and traces nothing; given a new lambda, it
compiles each time. *Size*: the compiled value and gradient of a minimum over a chain of coupled
unknowns, by the default method, each size in a new process; the memory is that process's peak, JAX
included.
"""

import resource
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import fdiff
from experiments.harness import in_fresh_process, report, timed

jax.config.update("jax_enable_x64", True)

NEWTON = optx.Newton(1e-8, 1e-8)


def by_optimistix(f, args=None):
    return optx.root_find(f, NEWTON, np.ones(()), args).value


def equation(x, args):
    return args[0] * x * x - args[1]


ROOT = {
    "fdiff": lambda k, p: fdiff.root(lambda x: k * x * x - p, 1.0),
    "optimistix, args": lambda k, p: by_optimistix(equation, (np.asarray(k), p)),
    "optimistix, a lambda": lambda k, p: by_optimistix(lambda x, _: k * x * x - p),
}


def repeat(library, differentiate):
    times, p = [], jnp.asarray(4.0)
    for k in np.linspace(1, 2, 11 if "lambda" in library else 101).tolist():
        solve = partial(ROOT[library], k)
        seconds, found = timed(partial(jax.grad(solve) if differentiate else solve, p))
        np.testing.assert_allclose(found, (0.25 if differentiate else 2) / k**0.5, rtol=1e-9)
        times.append(seconds)
    return 1e3 * statistics.median(times[1:])


def large(n):
    def total(c):
        f = lambda x: (jnp.exp(x) - c * x + (x - jnp.roll(x, 1)) ** 2).sum()
        return jnp.exp(fdiff.argmin(f, jnp.zeros(n))).sum()

    c, both = 2 + jnp.sin(jnp.arange(n)), jax.jit(jax.value_and_grad(total))
    both(c)[1].block_until_ready()
    seconds, (value, slopes) = timed(lambda: both(c))
    # The coupling cancels in the sum of the optimality conditions.
    np.testing.assert_allclose(value, c.sum(), rtol=1e-10)
    np.testing.assert_allclose(slopes, 1, rtol=1e-7)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"unknowns": n, "call, s": seconds, "peak memory, MB": peak}


if __name__ == "__main__":
    sizes = [
        in_fresh_process("experiments.solver_scaling", "large", n)
        for n in (10**5, 3 * 10**5, 10**6)
    ]
    repeats = []
    for label, differentiate in (("value", False), ("gradient", True)):
        times = {library: repeat(library, differentiate) for library in ROOT}
        ratio = times["fdiff"] / times["optimistix, args"]
        repeats.append({"": label, **times, "fdiff over args": ratio})
    report("solver_scaling", {"Notebook, milliseconds": repeats, "Size": sizes})
