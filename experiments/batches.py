"""Batches of small solves

Two compiled gradients under `vmap`, at equal error as in `hypergradients`.
*Roots*: 4,096 systems `A x + tanh(x) = b` of 32 unknowns, each with a matrix of its own. *Fits*:
100,000 curves `a·exp(-k t) + c + d t` through 20 noisy points, at ten times that error. A row
without a time never reached the error.
"""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx

import fdiff
from experiments.harness import report
from experiments.ladder import compare


def roots(_, lanes=4096, n=32):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(lanes, n, n)) / n**0.5 + 2 * np.eye(n), rng.normal(size=(lanes, n))
    x = np.zeros_like(b)
    for _ in range(12):
        slope = a + np.eye(n) / np.cosh(x)[:, None] ** 2
        x -= np.linalg.solve(slope, a @ x[..., None] + (np.tanh(x) - b)[..., None])[..., 0]
    exact = np.linalg.solve(slope.mT, 2 * x[..., None])[..., 0]

    f, start = lambda x, args: args[1] @ x + jnp.tanh(x) - args[0], jnp.zeros(n)
    by_optimistix = lambda method: (
        lambda args, tol: (
            optx.root_find(
                f, method(tol, tol), start, args, throw=False, adjoint=optx.ImplicitAdjoint(lx.LU())
            ).value
        )
    )
    solvers = {
        "fdiff": lambda args, tol: fdiff.root(lambda x: f(x, args), start, rtol=tol, atol=tol),
        "optimistix Newton": by_optimistix(lambda *tols: optx.Newton(*tols, linear_solver=lx.LU())),
    }
    loss = lambda solve, tol, *args: (jax.vmap(lambda args: solve(args, tol))(args) ** 2).sum()
    return solvers, loss, (b, a), exact


def fits(_, lanes=100_000):
    rng, t = np.random.default_rng(0), np.linspace(0, 6, 20)
    curve = lambda xp, p: p[..., :1] * xp.exp(-p[..., 1:2] * t) + p[..., 2:3] + p[..., 3:] * t
    p = rng.uniform(0.8, 1.2, size=(lanes, 4)) * [2, 1.5, 1, 0.3]
    data = curve(np, p) + rng.normal(size=(lanes, 20)) / 100
    for _ in range(8):
        decay, r = np.exp(-p[:, 1:2] * t), curve(np, p) - data
        jacobian = np.stack([decay, -p[:, :1] * t * decay, 1 + 0 * r, t + 0 * r], axis=2)
        hessian = jacobian.mT @ jacobian
        hessian[:, [0, 1], [1, 0]] -= (r * t * decay).sum(1, keepdims=True)
        hessian[:, 1, 1] += p[:, 0] * (r * t**2 * decay).sum(1)
        p = p - np.linalg.solve(hessian, jacobian.mT @ r[..., None])[..., 0]
    exact = (jacobian @ np.linalg.solve(hessian, 2 * p[..., None]))[..., 0]

    f, start = lambda p, data: curve(jnp, p) - data, jnp.array([2, 1.5, 1, 0.3])
    by_optimistix = lambda method: (
        lambda data, tol: (
            optx.least_squares(f, method(tol, tol), start, data, throw=False, max_steps=50).value
        )
    )
    solvers = {
        "fdiff": lambda data, tol: fdiff.least_squares(
            lambda p: f(p, data), start, rtol=tol, atol=tol, max_steps=50
        ),
        "optimistix Gauss-Newton": by_optimistix(optx.GaussNewton),
    }
    loss = lambda solve, tol, data: (jax.vmap(lambda data: solve(data, tol))(data) ** 2).sum()
    return solvers, loss, (data,), exact


if __name__ == "__main__":
    tables = {
        "Roots": compare(roots, counted=False),
        "Fits": compare(fits, slack=10, counted=False),
    }
    report("batches", tables)
