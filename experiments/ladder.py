"""Comparing gradients at equal error: every library goes down the same ladder of tolerances."""

import jax
import numpy as np

from experiments.harness import race
from experiments.products import Counter

ACCURACY = {"float32": 1e-4, "float64": 1e-8}
TOLERANCES = [10.0**-k for k in range(1, 14)]


def compare(problem, slack=1, counted=True, dtypes=tuple(ACCURACY), loosest=0.1):
    """Rows for each dtype. `problem(watch)` gives the solvers, a loss, its arguments and gradient.

    The error may be `slack` times the usual; if that is infinite, there is no ladder.
    It applies `watch` to the unknowns in the inner function, for the passes to be counted.
    """
    rows = []
    for dtype in dtypes:
        with jax.enable_x64(dtype == "float64"):
            found = _rows(problem, ACCURACY[dtype] * slack, counted, loosest)
        rows += [{"dtype": dtype} | row for row in found]
    return rows


def compare_quickly(problem, **options):
    """Without the rungs that are too loose for any library, each of which costs a compilation."""
    starts = {"float32": 1e-1, "float64": 1e-4}
    each = (
        compare(problem, dtypes=[dtype], loosest=tol, **options) for dtype, tol in starts.items()
    )
    return [row for rows in each for row in rows]


def _error(gradient, args, exact):
    try:
        return np.linalg.norm(gradient(*args) - exact) / np.linalg.norm(exact)
    except jax.errors.JaxRuntimeError:  # A peer's linear solve may raise.
        return np.nan


def _rows(problem, accuracy, counted, loosest):
    count, watching = Counter(), []
    solvers, loss, args, exact = problem(lambda x: count(x) if watching else x)
    args, chosen, rows = jax.device_put(args), {}, []
    gradient = lambda solve, tol: jax.jit(jax.grad(lambda *args: loss(solve, tol, *args)))
    for name, solve in solvers.items():
        for tol in (t for t in TOLERANCES if loosest >= t > np.finfo(args[0].dtype).eps / 2):
            compiled = gradient(solve, tol).lower(*args).compile()
            error = _error(compiled, args, exact)
            if error <= accuracy:
                chosen[name] = lambda g=compiled: g(*args)
                break
        row = {
            "library": name,
            "tolerance": tol if accuracy < np.inf else "none",
            "error": float(error),
        }
        if counted and name not in chosen:
            row["passes"] = np.nan
        elif counted:
            jax.clear_caches()
            watching.append(True)
            jax.block_until_ready(gradient(solve, tol)(*args))
            watching.clear()
            jax.clear_caches()
            row["passes"] = count.read()
        rows.append(
            row | {"compiled memory, MB": compiled.memory_analysis().temp_size_in_bytes / 1e6}
        )
    times = race(chosen, seconds=2)
    best = min((s for name, s in times.items() if "fdiff" not in name), default=np.nan)
    seconds = lambda row: times.get(row["library"], np.nan)
    return [
        row | {"call, s": seconds(row), "over the best peer": seconds(row) / best} for row in rows
    ]
