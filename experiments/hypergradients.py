"""Gradients through large solves

Two compiled gradients. *Logistic*: a validation loss in the 2,000 log-penalties of an
L2-regularised logistic regression on 5,000 rows. *Equilibrium*: a loss in the weights of the layer
`z = tanh(z W + x)`, 256 wide, at batch 128. Each library runs matrix-free, down the same ladder of
tolerances. Its time is that of the loosest one whose gradient is within 1e-8 (1e-4 in float32), in
relative norm, of one computed by NumPy; a row without a time never reached that error. *Passes*
counts the values, tangents and cotangents that go through the inner function; a Hessian's product
is two. *Compiled memory* is the compiler's figure for temporaries.

*On a budget*, the layer takes 30 iterations, and its derivative 20 products.
"""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from scipy.special import expit

import fdiff
from experiments.harness import report
from experiments.ladder import compare, compare_quickly

with warnings.catch_warnings(action="ignore"):
    import jaxopt

ITERATIONS, PRODUCTS = 30, 20


def logistic(watch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 5000, 2000)) / 2000**0.5
    truth = 3 * rng.normal(size=2000)
    y, z = (np.sign(m @ truth + rng.logistic(size=5000)) for m in (a, b))
    train, test, penalties = a * y[:, None], b * z[:, None], rng.normal(size=2000) / 2 - 2

    w = np.zeros(2000)
    for _ in range(8):
        miss = expit(-train @ w)
        hessian = (train.T * (miss * (1 - miss))) @ train + np.diag(np.exp(penalties))
        w -= np.linalg.solve(hessian, np.exp(penalties) * w - miss @ train)
    exact = np.linalg.solve(hessian, expit(-test @ w) @ test / 5000) * np.exp(penalties) * w

    inner = lambda w, args: (
        jax.nn.softplus(-(args[1] @ watch(w))).sum() + jnp.exp(args[0]) @ w**2 / 2
    )
    start = jnp.zeros(2000)

    def by_optimistix(method):
        def solve(args, tol):
            adjoint = optx.ImplicitAdjoint(lx.CG(tol, tol * 1e-3))
            tags = frozenset({lx.positive_semidefinite_tag})
            options = {"adjoint": adjoint, "tags": tags, "max_steps": 2000, "throw": False}
            return optx.minimise(inner, method(tol, tol), start, args, **options).value

        return solve

    def by_jaxopt(args, tol):
        cg = lambda matvec, b: jaxopt.linear_solve.solve_cg(matvec, b, tol=tol)
        method = jaxopt.LBFGS(lambda w, p: inner(w, (p, args[1])), tol=tol, implicit_diff_solve=cg)
        return method.run(start, args[0]).params

    solvers = {
        "fdiff": lambda args, tol: fdiff.argmin(
            lambda w: inner(w, args), start, rtol=tol, atol=tol
        ),
        "optimistix L-BFGS, CG": by_optimistix(optx.LBFGS),
        "jaxopt L-BFGS, CG": by_jaxopt,
    }
    loss = lambda solve, tol, p, train, test: jax.nn.softplus(
        -(test @ solve((p, train), tol))
    ).mean()
    return solvers, loss, (penalties, train, test), exact


def equilibrium(watch, budget=False, batch=128, width=256):
    rng = np.random.default_rng(0)
    weights = 0.9 * rng.normal(size=(width, width)) / width**0.5
    z = x = rng.normal(size=(batch, width)) / 2
    for _ in range(150):
        z = np.tanh(z @ weights + x)
    adjoint = z
    for _ in range(150):
        adjoint = 2 * z + (adjoint * (1 - z**2)) @ weights.T
    exact = z.T @ (adjoint * (1 - z**2))

    layer, start = lambda z, args: jnp.tanh(watch(z) @ args[0] + args[1]), jnp.zeros_like(x)

    def by_optimistix(linear):
        def solve(args, tol):
            method, adjoint = (
                optx.FixedPointIteration(tol, tol),
                optx.ImplicitAdjoint(linear(tol, tol)),
            )
            return optx.fixed_point(layer, method, start, args, adjoint=adjoint, throw=False).value

        return solve

    def by_jaxopt(method):
        def solve(args, tol):
            linear = lambda matvec, b: jaxopt.linear_solve.solve_bicgstab(matvec, b, tol=tol)
            solver = method(layer, tol=tol, maxiter=500, implicit_diff_solve=linear)
            return solver.run(start, args).params

        return solve

    def on_a_budget(linear):
        options = {"tol": 0, "maxiter": ITERATIONS, "implicit_diff_solve": linear}
        return lambda args, _: jaxopt.FixedPointIteration(layer, **options).run(start, args).params

    solvers = {
        "fdiff": lambda args, tol: fdiff.fixed_point(
            lambda z: layer(z, args), start, rtol=tol, atol=tol
        ),
        "optimistix iteration, GMRES": by_optimistix(lx.GMRES),
        "optimistix iteration, BiCGStab": by_optimistix(lx.BiCGStab),
        "jaxopt iteration, BiCGStab": by_jaxopt(jaxopt.FixedPointIteration),
    }
    if budget:
        fixed = {"method": "iterate", "max_steps": ITERATIONS, "check": False, "rtol": 0, "atol": 0}
        fixed["linear_solve"], linear = fdiff.truncated(PRODUCTS), jaxopt.linear_solve
        solvers = {
            "fdiff": lambda args, _: fdiff.fixed_point(lambda z: layer(z, args), start, **fixed),
            "jaxopt, BiCGStab": on_a_budget(
                partial(linear.solve_bicgstab, tol=0, maxiter=PRODUCTS // 2)
            ),
            "jaxopt, GMRES": on_a_budget(
                partial(linear.solve_gmres, tol=0, maxiter=1, restart=PRODUCTS)
            ),
        }
    loss = lambda solve, tol, weights, x: (solve((weights, x), tol) ** 2).sum()
    return solvers, loss, (weights, x), exact


if __name__ == "__main__":
    tables = {
        "Logistic": compare_quickly(logistic),
        "Equilibrium": compare_quickly(equilibrium),
        "On a budget": compare(partial(equilibrium, budget=True), slack=np.inf),
    }
    report("hypergradients", tables)
