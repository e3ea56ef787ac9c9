"""Small solves: the first answer and a call

The gradient of a root and of a minimum in 10 unknowns, and of a fit of 3, under `jit` in float32.
fdiff runs at its defaults, with all checks on. optimistix runs `Newton`, `BFGS` and
`LevenbergMarquardt` with `rtol=1e-4`, `atol=1e-5` and `throw=False`. The first answer is trace,
compilation and one call, the least of three new processes. *Kernels* are XLA's fused operations,
which decide the time to compile. Both gradients are checked against SciPy's solutions in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

import fdiff
from experiments.harness import in_fresh_process, race, report, timed

_rng = np.random.default_rng(0)
MATRIX, DATA = _rng.normal(size=(10, 10)) / 4 + 2 * np.eye(10), _rng.normal(size=(50, 10))
TIMES = np.linspace(0, 4, 30)


def equations(x, p):
    return MATRIX @ x + jnp.tanh(x) - p


def loss(w, p):
    return jax.nn.softplus(DATA @ w - 1).sum() + p * w @ w


def misfit(v, p):
    data = 2 * jnp.exp(-p * TIMES) + 0.5 + np.sin(9 * TIMES) / 50
    return v[0] * jnp.exp(-v[1] * TIMES) + v[2] - data


# Solver -> its function and start, and optimistix's solver and method.
JOBS = {
    "root": (equations, np.zeros(10), optx.root_find, optx.Newton),
    "argmin": (loss, np.zeros(10), optx.minimise, optx.BFGS),
    "least_squares": (misfit, np.ones(3), optx.least_squares, optx.LevenbergMarquardt),
}
LIBRARIES, P = ("fdiff", "optimistix"), np.float32(1.3)


def gradient(name, library):
    f, start, peer, method = JOBS[name]

    def total(p):
        if library == "fdiff":
            return getattr(fdiff, name)(lambda x: f(x, p), jnp.asarray(start)).sum()
        return peer(f, method(1e-4, 1e-5), jnp.asarray(start), p, throw=False).value.sum()

    return jax.jit(jax.grad(total))


def by_scipy(name):
    jax.config.update("jax_enable_x64", True)
    f, start, *_ = JOBS[name]
    cost = {"argmin": f, "least_squares": lambda x, p: (f(x, p) ** 2).sum()}
    condition = jax.jit(jax.grad(cost[name]) if name in cost else f)
    near = start
    if name in cost:
        near = scipy.optimize.minimize(cost[name], start, (P,), jac=condition).x
    total = lambda p: scipy.optimize.root(condition, near, (p,), tol=1e-14).x.sum()
    return (total(float(P) + 1e-5) - total(float(P) - 1e-5)) / 2e-5


def first_answer(name, library):
    jax.block_until_ready(jnp.zeros(()))
    fdiff.root  # noqa: B018  Imports are not timed.
    return timed(lambda: gradient(name, library)(P))[0]


def row(name):
    cold = lambda library: in_fresh_process(
        "experiments.small_solves", "first_answer", name, library
    )
    first = np.min([list(map(cold, LIBRARIES)) for _ in range(3)], 0).tolist()
    compiled = {library: gradient(name, library).lower(P).compile() for library in LIBRARIES}
    exact = in_fresh_process("experiments.small_solves", "by_scipy", name)
    p = jnp.asarray(P)
    for f in compiled.values():
        np.testing.assert_allclose(f(p), exact, rtol=3e-3)
    calls = list(race({library: lambda f=f: f(p) for library, f in compiled.items()}, 2).values())
    return {
        "solver": name,
        "first answer, s": first[0],
        "over optimistix's": first[0] / first[1],
        "call, µs": calls[0] * 1e6,
        "over its call": calls[0] / calls[1],
        "kernels": compiled["fdiff"].as_text().count(" fusion("),
        "its kernels": compiled["optimistix"].as_text().count(" fusion("),
    }


if __name__ == "__main__":
    report("small_solves", {"With the gradient": list(map(row, JOBS))})
