"""Direct solves and log-determinants

The sparse matrices are the second difference on a chain or a square grid plus a random diagonal, in
float64. Each call gets new values, so that none finds factors from the last; the pattern and its
ordering stay. `splu` runs in symmetric mode with minimum degree, and is followed by a solve and a
transposed one. fdiff's gradients are those in all entries, and include the value. Unlike its peers,
fdiff also measures the conditioning and the error.

The dense matrices are random, in float32, and the peer is `jnp.linalg.solve` under the same `jit`
and gradient. First answers are each taken in a new process, after one unrelated compilation.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.sparse.linalg import splu

from experiments.harness import in_fresh_process, race, report, timed
from fdiff.linalg import logdet, solve

SOLVERS = {"fdiff": solve, "JAX": jnp.linalg.solve}


def chain(n):
    return sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))


def grid(side):
    return sparse.kronsum(chain(side), chain(side))


def sparse_row(name, matrix):
    rng, n, scales = np.random.default_rng(0), matrix.shape[0], itertools.count(1, 1e-6)
    matrix = (matrix + sparse.diags_array(rng.uniform(0, 1e-3, n))).tocsc()
    a, b = BCOO.from_scipy_sparse(matrix), rng.normal(size=n)
    factor = lambda: splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    with_solves = lambda lu: lu.solve(2 * lu.solve(b), "T")
    of = lambda values: BCOO((values, a.indices), shape=a.shape)
    jobs = {
        "solve": jax.value_and_grad(lambda values: (solve(of(values), b) ** 2).sum()),
        "logdet": lambda values: logdet(of(values)),
        "gradient": jax.value_and_grad(lambda values: logdet(of(values))),
    }
    compiled = {key: jax.jit(lambda s, x, f=f: f(s * x)) for key, f in jobs.items()}
    first, (value, _) = timed(lambda: compiled["solve"](1.0, a.data))
    np.testing.assert_allclose(value, (factor().solve(b) ** 2).sum(), rtol=1e-8)
    np.testing.assert_allclose(compiled["logdet"](1.0, a.data), np.log(factor().U.diagonal()).sum())
    ours = {key: lambda f=f: f(1e-7 + next(scales), a.data) for key, f in compiled.items()}
    seconds = race(ours | {"splu": factor, "both": lambda: with_solves(factor())})
    return {
        "pattern": name,
        "splu (ms)": 1e3 * seconds["splu"],
        "solve with gradient / splu with two solves": seconds["solve"] / seconds["both"],
        "logdet / splu": seconds["logdet"] / seconds["splu"],
        "its gradient / logdet": seconds["gradient"] / seconds["logdet"],
        "first solve with gradient (s)": first,
    }


def dense_job(who, n):
    a, b = np.random.default_rng(0).normal(size=(2, n, n)).astype(np.float32)
    a, b = jnp.asarray(a / n**0.5 + 2 * np.eye(n, dtype=np.float32)), jnp.asarray(b[0])
    f = jax.jit(jax.value_and_grad(lambda a, b: (SOLVERS[who](a, b) ** 2).sum(), (0, 1)))
    return lambda: f(a, b)


def first_answer(who, n):
    jax.block_until_ready(jax.jit(jnp.linalg.cholesky)(jnp.eye(2)))
    return timed(dense_job(who, n))[0]


def dense_row(n):
    calls = race({who: dense_job(who, n) for who in SOLVERS})
    firsts = [in_fresh_process("experiments.factorisations", "first_answer", w, n) for w in SOLVERS]
    return {
        "size": n,
        "JAX (ms)": 1e3 * calls["JAX"],
        "a call / JAX": calls["fdiff"] / calls["JAX"],
        "first answer (s)": firsts[0],
        "first answer / JAX": firsts[0] / firsts[1],
    }


def main():
    dense = [dense_row(n) for n in (10, 100, 1000)]
    jax.config.update("jax_enable_x64", True)
    patterns = {f"chain of {n:,}": chain(n) for n in (1000, 10_000, 100_000)}
    patterns |= {f"grid of {side}²": grid(side) for side in (32, 64, 128, 256)}
    rows = [sparse_row(*pair) for pair in patterns.items()]
    report("factorisations", {"Sparse": rows, "Dense, with the gradient": dense})


if __name__ == "__main__":
    main()
