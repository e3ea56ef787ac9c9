"""Sparse Jacobians and the sparse Newton method

The functions are a tridiagonal system and a five-point stencil on a square grid, each with a
nonlinear term, in double precision.

*Pattern and colouring* is the time from the Python function to a coloured pattern, the least of
three runs on slightly different sizes, so that no cache helps. Peak memory is that of a new
process that does nothing else, imports included.

*The compiled Jacobian* is a warm call that returns a `BCOO` matrix, beside one compiled `jax.jvp`
for each colour. The entries are checked against the exact matrix.

*Bratu* solves `Δu + λ exp(u) = 0` on a 200 by 200 grid at λ = 6 from zero, with
`method="newton-sparse"`. The gradient is that of the mean of `u` in a field of λ, and includes the
solve; it is checked against an adjoint computed by SciPy. The peer is Newton's method written out
with the exact Jacobian and `scipy.sparse.linalg.spsolve`.
"""

import math
import resource

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import fdiff
from experiments.harness import in_fresh_process, race, report, timed
from fdiff._sparse.colouring import sweeps

jax.config.update("jax_enable_x64", True)


def second_difference(n):
    return sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))


def laplacian_matrix(side):
    return sparse.kronsum(second_difference(side), second_difference(side))


def laplacian(u):
    p = jnp.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def tridiagonal(x):
    p = jnp.pad(x, 1)
    return p[:-2] - 2 * x + p[2:] + jnp.exp(x)


def stencil(x):
    return laplacian(x.reshape(math.isqrt(x.size), -1)).ravel() + jnp.exp(x)


# Name -> the function, and its linear part for n unknowns.
PROBLEMS = {
    "tridiagonal": (tridiagonal, second_difference),
    "five-point": (stencil, lambda n: laplacian_matrix(math.isqrt(n))),
}
SMALL, LARGE = 100, 317


def point(side):
    return jnp.asarray(np.random.default_rng(0).uniform(-1, 1, side * side))


def colours(f, x):
    return sum(sweep.size for sweep in sweeps(fdiff.sparsity(f)(x), True, lambda: True))


def peak_megabytes(name):
    colours(PROBLEMS[name][0], point(LARGE))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def colouring_seconds(f, side):
    points = [point(side + k) for k in range(3)]
    return min(timed(lambda x=x: colours(f, x))[0] for x in points)


def colouring_row(name, megabytes):
    f, _ = PROBLEMS[name]
    small, large = (colouring_seconds(f, side) for side in (SMALL, LARGE))
    return {
        "100,489 unknowns": name,
        "fdiff (s)": large,
        "growth from 10,000 (linear: 10)": large / small,
        "peak MB": megabytes,
    }


def jacobian_row(name):
    (f, linear_part), x = PROBLEMS[name], point(LARGE)
    ours, jvp = jax.jit(fdiff.sparse_jacobian(f)), jax.jit(lambda x, v: jax.jvp(f, (x,), (v,)))
    first, matrix = timed(lambda: ours(x))
    found = sparse.csr_array((np.asarray(matrix.data), np.asarray(matrix.indices).T))
    assert abs(found - linear_part(x.size) - sparse.diags_array(np.exp(x))).max() < 1e-13
    v, count = x + 1, colours(f, x)
    seconds = race({"fdiff": lambda: ours(x), "jvp": lambda: jvp(x, v)})
    return {
        "100,489 unknowns": name,
        "colours": count,
        "first answer (s)": first,
        **{f"{who} (µs)": 1e6 * t for who, t in seconds.items()},
        "fdiff / (colours * jvp)": seconds["fdiff"] / (count * seconds["jvp"]),
    }


def bratu_by_scipy(load):
    """The mean of the solution, and its gradient in the load."""
    operator, u = laplacian_matrix(len(load)), np.zeros(load.size)
    load = np.ravel(load)
    jacobian = lambda u: (operator + sparse.diags_array(load * np.exp(u))).tocsc()
    while True:
        step = spsolve(jacobian(u), -(operator @ u + load * np.exp(u)))
        u = u + step
        if abs(step).max() < 1e-8:
            return u.mean(), -spsolve(jacobian(u), np.full(u.size, 1 / u.size)) * np.exp(u)


def bratu_row(side=200):
    def mean(load):
        residual = lambda u: laplacian(u) + load * jnp.exp(u)
        return fdiff.root(residual, jnp.zeros((side, side)), method="newton-sparse").mean()

    load = jnp.full((side, side), 6.0 / (side + 1) ** 2)
    solve, both = jax.jit(mean), jax.jit(jax.value_and_grad(mean))
    first, (value, gradient) = timed(lambda: both(load))
    peer, (exact_value, exact_gradient) = timed(lambda: bratu_by_scipy(np.asarray(load)))
    np.testing.assert_allclose(value, exact_value, rtol=1e-8)
    np.testing.assert_allclose(gradient.ravel(), exact_gradient, rtol=1e-6)
    seconds = race({"solve": lambda: solve(load), "gradient": lambda: both(load)})
    return {
        "first gradient (s)": first,
        "solve (s)": seconds["solve"],
        "gradient (s)": seconds["gradient"],
        "gradient / solve": seconds["gradient"] / seconds["solve"],
        "gradient by SciPy (s)": peer,
    }


def main():
    # First, as a child process starts from its parent's peak.
    memory = {n: in_fresh_process("experiments.sparse", "peak_megabytes", n) for n in PROBLEMS}
    tables = {
        "Pattern and colouring": [colouring_row(name, memory[name]) for name in PROBLEMS],
        "The compiled Jacobian": [jacobian_row(name) for name in PROBLEMS],
        "Bratu, 40,000 unknowns": [bratu_row()],
    }
    report("sparse", tables)


if __name__ == "__main__":
    main()
