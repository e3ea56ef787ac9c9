"""Constrained solves with their gradients

Compiled gradients at equal error, as in `hypergradients`. *Quadratic
programs*: 256 of 20 unknowns and 30 inequalities under `vmap`, differentiated in their linear term.
qpax differentiates a smoothed problem, so its smoothing goes down the ladder with its tolerance;
the error may be 100 times the usual. *Lasso*: a validation loss in the penalty, with 1,000 rows and
2,000 columns.

*Control*: the least cost of steering Van der Pol's oscillator in N steps of RK4, with all states as
unknowns and limits on a state and the control, and its slope in the start. Both solvers run in
float64 with their defaults. IPOPT gets CasADi's expanded expressions, and the slope from its
multipliers. A *warm* solve starts from the cold one's answer, after the first state has changed by
1%.
"""

import warnings
from functools import partial

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import qpax
from sklearn.linear_model import Lasso

import fdiff
from experiments.baselines.ipopt import QUIET
from experiments.constrained_problems import defects, quadratic_programs, steered
from experiments.harness import race, report, timed
from experiments.ladder import compare, compare_quickly

with warnings.catch_warnings(action="ignore"):
    import jaxopt


def programs(_, lanes=256, n=20, m=30):
    def by_fdiff(q, a, g, h, tol):
        options = {"ineq": lambda x: g @ x - h, "rtol": tol, "atol": tol}
        return fdiff.argmin(lambda x: x @ a @ x / 2 + q @ x, jnp.zeros(n), **options)

    by_qpax = lambda backend: (
        lambda q, a, g, h, tol: qpax.solve_qp_primal(
            a, q, g[:0], h[:0], g, h, backend=backend, solver_tol=tol, target_kappa=tol
        )
    )
    solvers = {"fdiff": by_fdiff, "qpax, explicit": by_qpax("e"), "qpax, implicit": by_qpax("i")}
    loss = lambda solve, tol, *args: (jax.vmap(lambda *lane: solve(*lane, tol))(*args) ** 2).sum()
    return solvers, loss, *quadratic_programs(lanes, n, m)


def lasso(_, rows=1000, columns=2000, penalty=0.1):
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(2, rows, columns)) / rows**0.5
    truth = rng.normal(size=columns) * (rng.uniform(size=columns) < 0.05)
    b, c = (a @ truth + rng.normal(size=rows) / 20 for a in (train, test))
    w = Lasso(penalty / rows, fit_intercept=False, tol=1e-14).fit(train, b).coef_
    kept = train[:, w != 0]
    exact = (
        -2 * (test @ w - c) @ test[:, w != 0] @ np.linalg.solve(kept.T @ kept, np.sign(w[w != 0]))
    )
    misfit, start = lambda w, a, b: ((a @ w - b) ** 2).sum() / 2, jnp.zeros(columns)

    def by_fdiff(penalty, a, b, tol):
        prox = lambda w, step: jaxopt.prox.prox_lasso(w, penalty, step)
        return fdiff.argmin(lambda w: misfit(w, a, b), start, prox=prox, rtol=tol, atol=tol)

    def by_jaxopt(penalty, a, b, tol):
        linear = lambda matvec, r: jaxopt.linear_solve.solve_bicgstab(matvec, r, tol=tol)
        options = {"tol": tol, "maxiter": 5000, "implicit_diff_solve": linear}
        method = jaxopt.ProximalGradient(
            lambda w: misfit(w, a, b), jaxopt.prox.prox_lasso, **options
        )
        return method.run(start, penalty).params

    loss = lambda solve, tol, p, a, b, test, c: 2 * misfit(solve(p, a, b, tol), test, c)
    args = np.array(penalty), train, b, test, c
    return {"fdiff": by_fdiff, "jaxopt FISTA, BiCGStab": by_jaxopt}, loss, args, exact


def control(n):
    h, by_fdiff = 10 / n, partial(steered, n)

    def for_ipopt():
        p, v = casadi.SX.sym("p"), [casadi.SX.sym(name, n) for name in "abu"]
        before = casadi.vertcat(0, v[0][:-1]), casadi.vertcat(p, v[1][:-1])
        x, g = casadi.vertcat(*v), casadi.vertcat(*defects(before, v[:2], v[2], h))
        problem = {"x": x, "p": p, "f": h * casadi.sumsqr(x), "g": g}
        solver = casadi.nlpsol("solver", "ipopt", problem, QUIET)
        box = {"lbx": np.repeat([-0.25, -np.inf, -1], n), "ubx": np.repeat([np.inf, np.inf, 1], n)}
        return solver, lambda: solver(p=1, lbg=0, ubg=0, **box)

    ours, (solver, theirs) = jax.jit(jax.value_and_grad(by_fdiff, has_aux=True)), for_ipopt()
    zeros = (jnp.zeros(n),) * 3
    first, ((value, (path, info)), slope) = timed(lambda: ours(1.0, zeros))
    (moved, (_, warm)), _ = ours(1.01, path)
    np.testing.assert_allclose(moved, ours(1.01, zeros)[0][0], rtol=1e-8)
    calls = {"cold": lambda: ours(1.0, zeros), "warm": lambda: ours(1.01, path), "IPOPT": theirs}
    found, times = theirs(), race(calls, 1.5)
    return {
        "N": n,
        "value": f"{value:.6f}",
        "IPOPT's": f"{float(found['f']):.6f}",
        "slope": f"{slope:.5f}",
        "IPOPT's slope": f"{-float(found['lam_p']):.5f}",
        "steps": int(info.steps),
        "IPOPT's steps": solver.stats()["iter_count"],
        "first answer, s": first,
        "call, s": times["cold"],
        "over IPOPT": times["cold"] / times["IPOPT"],
        "warm steps": int(warm.steps),
        "warm over cold": times["warm"] / times["cold"],
    }


if __name__ == "__main__":
    with jax.enable_x64():
        tables = {"Control": [control(n) for n in (20, 200, 2000)]}
    tables["Quadratic programs"] = compare(programs, slack=100, counted=False)
    tables["Lasso"] = compare_quickly(lasso, counted=False)
    report("constrained", tables)
