"""Solvers in a notebook, and on many unknowns

*Notebook*: an eager solve called 20 times, each time with a new lambda over a new Python float,
after one call to warm up; the median call. *Size*: the compiled value and gradient of a minimum
over a chain of coupled unknowns, by the default method, each size in a new process; the memory is
that process's peak, JAX included.
"""

import resource
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import fdiff
from experiments.harness import in_fresh_process, report, timed

jax.config.update("jax_enable_x64", True)

ROOT = {
    "fdiff": lambda f: fdiff.root(f, 1.0),
    "optimistix": lambda f: optx.root_find(lambda x, _: f(x), optx.Newton(1e-8, 1e-8), 1.0).value,
}


def repeat(library, differentiate):
    times = []
    for k in np.linspace(1, 2, 21).tolist():
        solve = lambda p, k=k: ROOT[library](lambda x: k * x * x - p)
        seconds, found = timed(
            lambda solve=solve: (jax.grad(solve) if differentiate else solve)(4.0)
        )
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
        repeats.append(
            {"": label, **times, "ratio (target 0.1)": times["fdiff"] / times["optimistix"]}
        )
    report("solver_scaling", __doc__, {"Notebook, milliseconds": repeats, "Size": sizes})
