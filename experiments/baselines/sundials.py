"""CVODES and IDAS, through CasADi."""

from types import SimpleNamespace

import casadi
import numpy as np

_MATH = SimpleNamespace(exp=casadi.exp, sin=casadi.sin, sqrt=casadi.sqrt, where=casadi.if_else)


def functions(problem, weights, tolerance, **options):
    """`p -> weights · y(end)` and its gradient in each mode, as CasADi functions."""
    n = len(problem.y0)
    # IDAS takes a semi-explicit form, which the mass's singular vectors give.
    rows, sizes, columns = np.linalg.svd(np.eye(n) if problem.mass is None else problem.mass)
    rank = int((sizes > 1e-12 * sizes[0]).sum())
    u, t, p = casadi.SX.sym("u", n), casadi.SX.sym("t"), casadi.SX.sym("p", len(problem.p))
    sparse = lambda matrix: casadi.sparsify(casadi.DM(matrix), 1e-14)
    f = sparse(rows.T) @ casadi.vertcat(*problem.rate(sparse(columns.T) @ u, t, p, _MATH))
    dae = {"x": u[:rank], "t": t, "p": p, "ode": f[:rank] / sizes[:rank]}
    start = columns @ np.array(problem.y0, float)
    given = {"x0": start[:rank]}
    if rank < n:
        dae, given = dae | {"z": u[rank:], "alg": f[rank:]}, given | {"z0": start[rank:]}
    # IDAS needs a few thousand steps on these, and where it fails would go on for minutes.
    steps = 10**5 if rank < n else 10**8
    options |= {"reltol": tolerance, "abstol": tolerance * problem.atol, "max_num_steps": steps}
    options["show_eval_warnings"] = False
    solve = casadi.integrator(
        "solve", "idas" if rank < n else "cvodes", dae, 0, problem.end, options
    )
    # In the logarithms of the parameters, so that all sensitivities have one scale.
    logs = casadi.MX.sym("logs", len(problem.p))
    end = solve(**given, p=casadi.exp(logs) * np.array(problem.p, float))
    value = casadi.dot(casadi.DM(columns @ weights), casadi.vertcat(end["xf"], end["zf"]))
    forward = casadi.jtimes(value, logs, casadi.MX.eye(len(problem.p))).T
    along = casadi.jtimes(value, logs, casadi.DM(direction(problem)))
    outputs = {
        "value": value,
        "along": along,
        "forward": forward,
        "reverse": casadi.gradient(value, logs),
    }
    return {name: casadi.Function(name, [logs], [out]) for name, out in outputs.items()}


def direction(problem):
    return np.random.default_rng(0).uniform(0.5, 1, len(problem.p))
