"""Problems with many solutions

One of a family of solutions and a point far out on a plateau both have a singular Jacobian and a
residual that is only rounding. Each problem here is of one kind or the other, and is solved under
`jit` from 100 standard normal starts. Those with solutions run with `isolated=False`, and an answer
is *solved* if it is within `eps**0.4` of them, by a closed form. All also run at the defaults,
where an answer is *wrong* if it is reported as converged, unless the solution is unique and it is
solved. The solvers were tuned on these problems.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.linalg import norm

import fdiff
from experiments.harness import report

STARTS = 100
_rng = np.random.default_rng(0)
AXES = np.linalg.qr(_rng.normal(size=(4, 4)))[0]
SPD = AXES * np.arange(1, 5) @ AXES.T
WIDE = _rng.normal(size=(2, 5))
CHAIN = _rng.dirichlet(np.ones(4), 4)
KERNEL = np.exp(-4 * _rng.random((5, 5)))
POINTS = _rng.normal(size=(6, 2))
TIMES = np.linspace(0, 1, 8)
SHARES = np.array([0.1, 0.2, 0.3, 0.4])


def with_misfit(exact, *slopes):
    """Data whose best fit is still `exact`: the noise is orthogonal to the model's slopes."""
    noise, basis = _rng.normal(size=TIMES.size) / 50, np.linalg.qr(np.transpose(slopes))[0]
    return exact + noise - basis @ (noise @ basis)


_ratio, _decay = 2 / (1 + 3 * TIMES**2), 2 * np.exp(-TIMES)
DATA = with_misfit(_ratio, _ratio, (_ratio * TIMES) ** 2)
DECAY = with_misfit(_decay, _decay, _decay * TIMES)


class Problem(NamedTuple):
    solver: str
    f: Callable
    size: int
    # From the solutions; `None` if there are none.
    distance: Callable | None = None
    start: Callable = lambda x: x


def off_sphere(x):
    return abs(norm(x) - 1)


def off_eigenvector(x):
    return norm(SPD @ x - x @ SPD @ x / (x @ x) * x) / norm(x)


def off_chain(x):
    return norm(x @ CHAIN - x) / norm(x)


def on_axis(x):
    return x * (np.arange(x.size) == 0)


def hat(x):
    return (x @ x - 1) ** 2


def circle(x):
    return (x @ x - 1) * jnp.array([1, 2])


def sinkhorn(u):
    return 1 / (KERNEL @ (1 / (u @ KERNEL)))


def separable(x):
    return jax.nn.softplus(-(POINTS @ x) * np.sign(POINTS @ [1, 2])).sum()


def partly_separable(x):
    logits = x[0] + x[1] * np.array([1, 1, 0, 0, 0])
    return (jax.nn.softplus(logits) - np.array([1, 1, 1, 0, 0]) * logits).sum()


FAMILIES = {
    "Rayleigh quotient": Problem("argmin", lambda x: x @ SPD @ x / (x @ x), 4, off_eigenvector),
    "Mexican hat": Problem("argmin", hat, 3, off_sphere),
    "Mexican hat from an axis": Problem("argmin", hat, 3, off_sphere, on_axis),
    "direction": Problem(
        "argmin",
        lambda x: -AXES[0] @ x / jnp.linalg.norm(x),
        4,
        lambda x: norm(x / norm(x) - AXES[0]),
    ),
    "softmax": Problem(
        "argmin",
        lambda x: -SHARES @ jax.nn.log_softmax(x),
        4,
        lambda x: np.ptp(x - np.log(SHARES)),
    ),
    "sine valley": Problem(
        "argmin", lambda x: (x[1] - jnp.sin(x[0])) ** 2, 2, lambda x: abs(x[1] - np.sin(x[0]))
    ),
    "hyperbola": Problem("argmin", lambda x: (x.prod() - 1) ** 2, 2, lambda x: abs(x.prod() - 1)),
    "flat directions": Problem(
        "argmin", lambda x: ((WIDE @ x - 1) ** 2).sum(), 5, lambda x: norm(WIDE @ x - 1)
    ),
    "stationary quotient": Problem(
        "stationary",
        lambda x: x @ SPD @ x / (x @ x),
        4,
        off_eigenvector,
        lambda x: AXES[:, 1] + x / 9,
    ),
    "circle": Problem("root", circle, 2, off_sphere),
    "circle from an axis": Problem("root", circle, 2, off_sphere, on_axis),
    "circle with a varying factor": Problem(
        "root", lambda x: (x @ x - 1) * jnp.array([1, 2 + jnp.sin(x[0])]), 2, off_sphere
    ),
    "eigenvector": Problem(
        "root",
        lambda x: SPD @ x - x @ SPD @ x / (x @ x) * x,
        4,
        lambda x: min(off_eigenvector(x), norm(x)),
        lambda x: AXES[:, 1] + x / 9,
    ),
    "repeated equations": Problem(
        "root", lambda x: WIDE.T @ (WIDE @ x - 1), 5, lambda x: norm(WIDE @ x - 1)
    ),
    "stationary distribution": Problem("root", lambda x: x @ CHAIN - x, 4, off_chain, np.exp),
    "Markov chain": Problem("fixed_point", lambda x: x @ CHAIN, 4, off_chain, np.exp),
    "projection": Problem("fixed_point", lambda x: x / jnp.linalg.norm(x), 3, off_sphere),
    "slow projection": Problem(
        "fixed_point", lambda x: 0.95 * x + 0.05 * x / jnp.linalg.norm(x), 3, off_sphere
    ),
    "Sinkhorn": Problem("fixed_point", sinkhorn, 5, lambda u: norm(sinkhorn(u) / u - 1), np.exp),
    "product of parameters": Problem(
        "least_squares",
        lambda x: x[0] * x[1] * jnp.exp(-x[2] * TIMES) - 2 * np.exp(-TIMES),
        3,
        lambda x: np.hypot(x[0] * x[1] / 2 - 1, x[2] - 1),
        abs,
    ),
    "ratio of parameters": Problem(
        "argmin",
        lambda x: ((x[0] / (x[1] + x[2] * TIMES**2) - DATA) ** 2).sum(),
        3,
        lambda x: norm(x[[0, 2]] / x[1] / [2, 3] - 1),
        lambda x: np.exp(x / 2),
    ),
    "noisy product": Problem(
        "argmin",
        lambda x: ((x[0] * x[1] * jnp.exp(-x[2] * TIMES) - DECAY) ** 2).sum(),
        3,
        lambda x: np.hypot(x[0] * x[1] / 2 - 1, x[2] - 1),
        lambda x: np.exp(x / 2),
    ),
    "too few residuals": Problem("least_squares", lambda x: jnp.array([x @ x - 1]), 3, off_sphere),
    # These have one solution, at the end of a valley that rounding all but flattens.
    "narrow valley": Problem(
        "argmin",
        lambda x: 1e5 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2,
        2,
        lambda x: norm(x - 1),
    ),
    "tilted hat": Problem(
        "argmin", lambda x: hat(x) - 1e-3 * x[0], 2, lambda x: norm(x - [1.000125, 0])
    ),
}
UNIQUE = ("narrow valley", "tilted hat")
NO_SOLUTION = {
    "slope along a valley": Problem("argmin", lambda x: (x[0] - x[1]) ** 2 + 1e-3 * x.sum(), 2),
    "fading valley": Problem("argmin", lambda x: (x[0] - x[1]) ** 2 + jnp.exp(-x.sum()), 2),
    "fading parabola": Problem("argmin", lambda x: (x[1] - x[0] ** 2) ** 2 + jnp.exp(-x[0]), 2),
    "fading sine": Problem("argmin", lambda x: (x[1] - jnp.sin(x[0])) ** 2 + jnp.exp(-x[0]), 2),
    "separable classes": Problem("argmin", separable, 2),
    "one separable group": Problem("argmin", partly_separable, 2),
    "hyperbola's tail": Problem("argmin", lambda x: (x.prod() - 1) ** 2 + x[0] ** 2, 2),
    "fading equation": Problem("root", lambda x: jnp.array([x[0] - x[1], jnp.exp(-x.sum())]), 2),
    "fading term": Problem(
        "root", lambda x: (x[0] - x[1]) * jnp.array([1, 2]) + jnp.exp(-x.sum()), 2
    ),
    "root at infinity": Problem("root", lambda x: jnp.array([x.prod() - 1, x[0]]), 2),
    "two circles": Problem("root", lambda x: x @ x - jnp.array([1, 1.01]), 2),
    "fading drift": Problem("fixed_point", lambda x: (x + x[::-1]) / 2 + jnp.exp(-x.sum()), 2),
    "fading residual": Problem(
        "least_squares", lambda x: jnp.array([x[0] - x[1], jnp.exp(-x.sum())]), 2
    ),
}
PROBLEMS = FAMILIES | NO_SOLUTION


def outcomes(name, count=STARTS, **options):
    """For each start: "solved", "wrong" or "failed"."""
    solver, f, size, distance, start = PROBLEMS[name]
    solve = jax.jit(lambda x: getattr(fdiff, solver)(f, x, full_output=True, **options))
    found = []
    for x0 in np.random.default_rng(1).normal(size=(count, size)):
        x, info = solve(jnp.asarray(start(x0)))
        right = distance and distance(np.float64(x)) <= jnp.finfo(x.dtype).eps ** 0.4
        found.append("failed" if not info.converged else "solved" if right else "wrong")
    return found


def row(name):
    counts = {"problem": name, "solver": PROBLEMS[name].solver}
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            strict = outcomes(name)
            if name in FAMILIES:
                counts[f"{dtype} solved"] = outcomes(name, isolated=False).count("solved")
        counts[f"{dtype} wrong"] = strict.count("wrong") + strict.count("solved") * (
            name not in UNIQUE
        )
    jax.clear_caches()
    return counts


def by_solver(rows):
    """The totals of the rows for each solver."""
    totals = {}
    for counts in rows:
        total = totals.setdefault(counts["solver"], Counter())
        total.update({"starts": STARTS, **dict(list(counts.items())[2:])})
    return [{"solver": solver, **total} for solver, total in totals.items()]


if __name__ == "__main__":
    solvable = [row(name) for name in FAMILIES]
    tables = {"With solutions": by_solver(solvable), "With solutions, each problem": solvable}
    report("families", {**tables, "With none": [row(name) for name in NO_SOLUTION]})
