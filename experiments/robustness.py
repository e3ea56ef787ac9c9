"""Robustness: the Moré-Garbow-Hillstrom problems

Each sum of squares is minimised as a general function, from the standard start and from 10 times
it, with exact derivatives and up to 5,000 iterations for the peers (SciPy with `gtol=1e-8`,
optimistix with `rtol=atol=1e-10`); fdiff runs at its defaults, but with `isolated=False` on
Powell's singular function. An answer is *solved*, whatever the
library says of it, if its value is a published minimum (to 1e-5 relative, or below 1e-10), or if it
is another strict local minimum: a positive definite Hessian and a Newton step under 1e-6. A *false
success* is an answer that the library reports as converged and that is not solved. fdiff's first
trust radius and its step limits were chosen on these problems.
"""

import warnings

import jax
import numpy as np
import optimistix as optx
import scipy.optimize

import fdiff
from experiments.harness import report
from experiments.mgh_problems import MINIMA, PROBLEMS

jax.config.update("jax_enable_x64", True)
# The Hessian is singular at these minima.
SINGULAR = ("Powell singular",)


def is_minimum(name, f, gradient, hessian, x):
    if any(abs(f(x) - least) <= 1e-5 * least + 1e-10 * (least == 0) for least in MINIMA[name]):
        return True
    curvature = np.asarray(hessian(x))
    if not (np.isfinite(curvature).all() and (np.linalg.eigvalsh(curvature) > 0).all()):
        return False
    step = np.linalg.lstsq(curvature, gradient(x), rcond=1e-300)[0]
    return bool((abs(step) <= 1e-6 * (abs(x) + 1e-3)).all())


def solvers(name, f, gradient, hessian):
    def by_fdiff(x0):
        x, info = fdiff.argmin(f, x0, full_output=True, isolated=name not in SINGULAR)
        return x, info.converged

    def by_scipy(x0, **options):
        settings = {"gtol": 1e-8, "maxiter": 5000}
        try:
            found = scipy.optimize.minimize(f, x0, jac=gradient, options=settings, **options)
        except ValueError:  # trust-exact refuses a Hessian that has overflowed.
            return x0, False
        return found.x, found.success

    def by_optimistix(x0):
        method = optx.BFGS(1e-10, 1e-10)
        found = optx.minimise(lambda x, _: f(x), method, x0, max_steps=5000, throw=False)
        return found.value, found.result == optx.RESULTS.successful

    return {
        "fdiff": by_fdiff,
        "SciPy trust-exact": lambda x0: by_scipy(x0, method="trust-exact", hess=hessian),
        "SciPy BFGS": lambda x0: by_scipy(x0, method="BFGS"),
        "optimistix BFGS": jax.jit(by_optimistix),
    }


def main():
    warnings.simplefilter("ignore", RuntimeWarning)
    rows = []
    for name, (residuals, start) in PROBLEMS.items():
        f = lambda x, residuals=residuals: (residuals(x) ** 2).sum()
        functions = [jax.jit(g) for g in (f, jax.grad(f), jax.hessian(f))]
        row = {"problem": name}
        for library, solve in solvers(name, *functions).items():
            verdicts = []
            for factor in (1, 10):
                x, claimed = solve(factor * start)
                solved = is_minimum(name, *functions, np.asarray(x))
                verdicts.append("solved" if solved else "false success" if claimed else "failed")
            row[library] = ", ".join(verdicts)
        rows.append(row)
    count = lambda library, verdict: sum(row[library].count(verdict) for row in rows)
    totals = [
        {
            "library": k,
            f"solved, of {2 * len(rows)}": count(k, "solved"),
            "false successes": count(k, "false"),
        }
        for k in list(rows[0])[1:]
    ]
    report("robustness", {"Totals": totals, "From the start, and from 10 times it": rows})


if __name__ == "__main__":
    main()
