"""Hock and Schittkowski's constrained problems

The problems as the `sif2jax` package has them, from their standard starts, with defaults. Some
differ from the book's. Number 105 is left out: its 8,757 unrolled operations take fdiff many
minutes to compile. All solvers get exact first and second derivatives; SciPy's get a tolerance of
1e-10 and 3,000 steps. A problem is *solved* at a point that is feasible to 1e-6 and whose value is
within 1e-5 of the least that any solver found (both 1e-3 in float32), relative to at least one.
*Elsewhere* is a reported success at a higher value, mostly another local minimum. A success of
fdiff's is *false* if the point is infeasible, or SLSQP finds a lower value within 1% of it. fdiff's
steps include Newton's at the end. Where it finds the minimum singular, it runs again with
`isolated=False`. Of the even numbers, only 106 was run while it was developed.

*Sensitivities*: the derivative of `x` as the objective tilts and the constraints shift, in float64,
beside central differences of re-solves. Those start from the answer, since from the standard start
number 56 reaches another of its periodic minima. Their steps go down to 1e-14, which number 54
needs: its slopes are as large as 1e17.
"""

import importlib
import importlib.util
import multiprocessing
import sys
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import fdiff
from experiments.baselines.ipopt import by_ipopt
from experiments.harness import report

SOURCE = Path(importlib.util.find_spec("sif2jax").origin).parent
PEERS = ("SLSQP", "trust-constr", "IPOPT")


def modules():
    """Number -> module. Importing the whole package would take minutes."""
    found = {}
    for path in sorted(SOURCE.glob("cutest/*/hs*.py")):
        if path.stem[2:].isdigit() and int(path.stem[2:]) < 120 and path.stem != "hs105":
            found.setdefault(int(path.stem[2:]), path.relative_to(SOURCE.parent).with_suffix(""))
    return dict(sorted(found.items()))


def load(number):
    """The objective, `eq`, `ineq`, the start and the bounds."""
    path = modules()[number]
    for parent in path.parents[:-1]:
        package = sys.modules.setdefault(".".join(parent.parts), types.ModuleType(parent.name))
        package.__path__ = [str(SOURCE.parent / parent)]
    problem = getattr(importlib.import_module(".".join(path.parts)), f"HS{number}")()
    both = getattr(problem, "constraint", lambda x: (None, None))
    flat = lambda c: jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, jax.tree.leaves(c))])
    start = np.asarray(problem.y0, float)
    bounds = [
        np.broadcast_to(b, start.shape)
        for b in getattr(problem, "bounds", None) or (-np.inf, np.inf)
    ]
    f = lambda x: problem.objective(x, problem.args)
    return f, lambda x: flat(both(x)[0]), lambda x: -flat(both(x)[1]), start, bounds


def by_scipy(method, f, eq, ineq, start, bounds):
    as_numpy = lambda g: lambda *args: np.array(g(*args))
    compiled = lambda g: as_numpy(jax.jit(g))
    second = method == "trust-constr"
    constraints = [
        optimize.NonlinearConstraint(
            compiled(c),
            lower,
            0,
            compiled(jax.jacfwd(c)),
            compiled(jax.hessian(lambda x, y, c=c: c(x) @ y)) if second else None,
        )
        for c, lower in ((eq, 0), (ineq, -np.inf))
        if jax.eval_shape(c, start).size
    ]
    with warnings.catch_warnings(action="ignore"):
        try:
            found = optimize.minimize(
                compiled(f),
                start,
                method=method,
                jac=compiled(jax.grad(f)),
                hess=compiled(jax.hessian(f)) if second else None,
                bounds=optimize.Bounds(*bounds),
                constraints=constraints,
                tol=1e-10,
                # With a `gtol`, trust-constr stops while its barrier is still high.
                options={"maxiter": 3000} | ({"gtol": 0} if second else {}),
            )
        except ValueError:  # It has met NaN.
            return start, False, 0
    return found.x, bool(found.success), found.get("nit", 0)


def by_fdiff(f, eq, ineq, start, bounds, sensitivities, isolated=True):
    """The point, success and steps; and the derivative's error, or NaN if it is refused."""
    tilt = np.cos(np.arange(start.size))

    def solve(p, start):
        shifted = lambda c: lambda x: c(x) + p * jnp.sin(1.0 + jnp.arange(c(x).size))
        options = {"eq": shifted(eq), "ineq": shifted(ineq), "bounds": bounds, "full_output": True}
        return fdiff.argmin(lambda x: f(x) + p * tilt @ x, start, isolated=isolated, **options)

    both = jax.jit(lambda p, x: jax.jvp(lambda p: solve(p, x), (p,), (1.0,), has_aux=True))
    x, info = both(0.0, start)[::2] if sensitivities else jax.jit(solve)(0.0, start)
    if isolated and info.status == fdiff.Status.SINGULAR:
        return by_fdiff(f, eq, ineq, start, bounds, sensitivities, isolated=False)
    if not sensitivities:
        return np.asarray(x, float), bool(info.converged), int(info.steps), None
    slope, steps = both(0.0, start)[1], (10.0**-k for k in range(4, 16, 2))
    differences = [(both(h, x)[0] - both(-h, x)[0]) / (2 * h) for h in steps]
    error = np.min([np.abs(d - slope).max() for d in differences]) / (np.abs(slope).max() + 1e-3)
    return np.asarray(x), bool(info.converged), int(info.steps), float(error)


def run(number, peers=PEERS, dtypes=("float64", "float32"), sensitivities=True):
    """Solver -> what it found."""
    jax.config.update("jax_enable_x64", True)
    problem = f, eq, ineq, _, (lower, upper) = load(number)
    values = jax.jit(lambda x: (f(x), jnp.concatenate([abs(eq(x)), ineq(x), lower - x, x - upper])))
    terms = jax.jit(lambda x: abs(jax.jacfwd(lambda x: values(x)[1])(x)) @ abs(x))

    def record(x, success, steps, error=None):
        value, excess = values(x)
        violation = float((excess / jnp.fmax(terms(x), 1)).max())
        found = {"value": float(value), "violation": violation, "success": success}
        return found | {"steps": steps, "error": error}

    results = {
        peer: record(*(by_ipopt(*problem) if peer == "IPOPT" else by_scipy(peer, *problem)))
        for peer in peers
    }
    points = {}
    for dtype in dtypes:
        with jax.enable_x64(dtype == "float64"):
            points[dtype] = by_fdiff(*load(number), sensitivities and dtype == "float64")
    for dtype, (x, *rest) in points.items():
        reach = 0.01 * np.maximum(abs(x), 0.01)
        near = np.maximum(lower, x - reach), np.minimum(upper, x + reach)
        polished = record(*by_scipy("SLSQP", f, eq, ineq, x, near)) if rest[0] else None
        results[f"fdiff, {dtype}"] = record(x, *rest) | {"polished": polished}
    jax.clear_caches()
    return results


def outcome(name, results):
    feasible, close = (1e-3, 1e-3) if "float32" in name else (1e-6, 1e-5)
    found, polished = results[name], results[name].get("polished")
    is_below = lambda value: value < found["value"] - close * max(abs(found["value"]), 1)
    improved = polished and polished["violation"] <= 1e-8 and is_below(polished["value"])
    if polished and (improved or not found["violation"] <= feasible):
        return "false"
    if not found["success"] and name not in PEERS:
        return "failed"
    beaten = any(r["violation"] <= 1e-8 and is_below(r["value"]) for r in results.values())
    if found["violation"] <= feasible and np.isfinite(found["value"]) and not beaten:
        return "solved"
    return "elsewhere" if found["success"] else "failed"


def summary(everything):
    rows = []
    for name in next(iter(everything.values())):
        outcomes = [outcome(name, results) for results in everything.values()]
        ratios = [
            r[name]["steps"] / max(r["IPOPT"]["steps"], 1)
            for r in everything.values()
            if outcome(name, r) == outcome("IPOPT", r) == "solved"
        ]
        counts = {key: outcomes.count(key) for key in ("solved", "elsewhere", "failed", "false")}
        counts["false"] = "not tested" if name in PEERS else counts["false"]
        rows.append({"solver": name, **counts, "steps over IPOPT's, median": np.median(ratios)})
    return rows


def sensitivities(everything):
    found = {n: r["fdiff, float64"] for n, r in everything.items()}
    errors = {n: r["error"] for n, r in found.items() if r["success"]}
    listed = lambda test: ", ".join(str(n) for n, e in errors.items() if test(e)) or "none"
    return [
        {
            "converged": len(errors),
            "agree to 1e-4": sum(e <= 1e-4 for e in errors.values()),
            "refused": listed(np.isnan),
            "differ": listed(lambda e: e > 1e-4),
        }
    ]


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=10) as pool:
        everything = dict(zip(modules(), pool.map(run, modules(), 1)))
    half = lambda odd: {n: r for n, r in everything.items() if n % 2 == odd}
    tables = {
        f"The {len(half(0))} even numbers": summary(half(0)),
        f"The {len(half(1))} odd numbers": summary(half(1)),
        "Sensitivities": sensitivities(everything),
    }
    report("hock_schittkowski", tables)
    for number, results in everything.items():
        if unsolved := {k: o for k in results if (o := outcome(k, results)) != "solved"}:
            print(number, unsolved)
