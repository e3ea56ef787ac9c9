"""NIST's nonlinear regressions

The 27 problems of NIST's Statistical Reference Datasets, each from both of its starts. fdiff's
`least_squares` runs at its defaults. SciPy's gets exact Jacobians, tolerances of 1e-15 and 20,000
evaluations, with and without scaling by the Jacobian. An answer that the library reports as
converged is *solved* if every parameter agrees with the certified value to 1e-6 of its size. If
not, it is *another minimum* where the Hessian is positive definite and the Newton step is within
that tolerance; the certified fit with its terms relabelled counts as one. Otherwise it is a *false
success*. An answer that is not reported as converged is *loud*. In float32 the data are rounded,
the target is SciPy's float64 fit to the rounded data, and the tolerance is fdiff's floor,
`1.1 * eps**0.4`.
"""

import itertools
import warnings

import jax
import numpy as np
import scipy.optimize

import fdiff
from experiments.harness import report
from experiments.nist_problems import PROBLEMS
from experiments.planted.judging import floor

TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 20_000}
VERDICTS = ("solved", "another minimum", "loud", "false success")


def fdiff_fitter(problem, dtype):
    solve = jax.jit(lambda b: fdiff.least_squares(problem.residual, b, full_output=True))

    def fit(start):
        with jax.enable_x64(dtype == np.float64):
            b, info = solve(start.astype(dtype))
        return np.asarray(b, float), bool(info.converged)

    return fit


def scipy_fitter(problem):
    residual, jacobian = jax.jit(problem.residual), jax.jit(jax.jacfwd(problem.residual))

    def fit(start, **options):
        try:
            found = scipy.optimize.least_squares(residual, start, jacobian, **TIGHT, **options)
        except (ValueError, np.linalg.LinAlgError):  # The Jacobian has overflowed.
            return start, False
        return found.x, found.success

    return fit


def judge(problem, target, tolerance):
    """The function from an answer, and whether it was claimed, to a verdict."""
    cost = lambda b: (problem.residual(b) ** 2).sum()
    expand = jax.jit(lambda b: (jax.grad(cost)(b), jax.hessian(cost)(b)))

    def is_minimum(b):
        gradient, hessian = map(np.asarray, expand(b))
        relative = hessian * np.outer(b, b)
        if not np.isfinite(relative).all() or np.linalg.eigvalsh(relative)[0] <= 0:
            return False
        return (abs(np.linalg.solve(relative, gradient * b)) <= tolerance).all()

    def verdict(b, claimed):
        error = abs(b / target - 1).max()
        if not claimed:
            return "loud"
        if error <= tolerance:
            return "solved"
        return "another minimum" if error > 10 * tolerance and is_minimum(b) else "false success"

    return verdict


def compare(problem):
    """Library -> its verdict from each start."""
    verdict = judge(problem, problem.certified, 1e-6)
    by_fdiff, by_scipy = fdiff_fitter(problem, np.float64), scipy_fitter(problem)
    found = {"fdiff": [verdict(*by_fdiff(start)) for start in problem.starts]}
    for method, scale in itertools.product(("lm", "trf", "dogbox"), (1.0, "jac")):
        fits = (by_scipy(start, method=method, x_scale=scale) for start in problem.starts)
        found[f"SciPy {method}, x_scale={scale}"] = [verdict(*fit) for fit in fits]

    cut = lambda a: a.astype(np.float32).astype(float)
    rounded = problem._replace(x=cut(problem.x), y=cut(problem.y))
    target, _ = scipy_fitter(rounded)(problem.certified, method="lm", x_scale="jac")
    # Each parameter is its own unit.
    verdict = judge(rounded, target, floor(1.0, 1.0, np.finfo(np.float32).eps))
    single = problem._replace(x=np.float32(problem.x), y=np.float32(problem.y))
    found["fdiff, float32"] = [
        verdict(*f) for f in map(fdiff_fitter(single, np.float32), problem.starts)
    ]
    return found


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", RuntimeWarning)
    found = {name: compare(problem) for name, problem in PROBLEMS.items()}
    count = lambda library, verdict: sum(row[library].count(verdict) for row in found.values())
    totals = [{"library": k, **{v: count(k, v) for v in VERDICTS}} for k in found["MGH10"]]
    rows = [
        {"problem": name, **{library: ", ".join(verdicts) for library, verdicts in row.items()}}
        for name, row in found.items()
        if any(verdicts != ["solved"] * 2 for verdicts in row.values())
    ]
    tables = {f"Totals, of {2 * len(found)}": totals, "Where any fell short, from each start": rows}
    report("nist", tables)


if __name__ == "__main__":
    main()
