"""Constrained problems that the benchmarks and the tests share."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import nnls

import fdiff


def quadratic_programs(lanes, n, m):
    """The data of the least `x a x / 2 + q x` with `g x <= h`, and the gradient of `x x` in `q`."""
    rng = np.random.default_rng(0)
    roots, q = rng.normal(size=(lanes, n, n)), rng.normal(size=(lanes, n))
    a = roots @ roots.mT / n + np.eye(n) / 10
    g, h = rng.normal(size=(lanes, m, n)), rng.uniform(0.1, 1, size=(lanes, m))

    def exact(q, a, g, h):
        """The distance to the free minimum, by Lawson and Hanson's least-distance programming."""
        free, lower = -np.linalg.solve(a, q), np.linalg.cholesky(a)
        active = (
            nnls(np.vstack([-np.linalg.solve(lower, g.T), g @ free - h]), np.eye(n + 1)[n])[0] > 0
        )
        rows = g[active]
        inverse = np.linalg.inv(np.block([[a, rows.T], [rows, np.zeros((len(rows),) * 2)]]))[:n]
        return -2 * inverse[:, :n] @ inverse @ np.r_[-q, h[active]]

    return (q, a, g, h), np.array(list(map(exact, q, a, g, h)))


def defects(before, after, u, h):
    """Of one step, for either library. Each state is a pair."""
    field = lambda a, b: ((1 - b**2) * a - b + u, a)
    k = [field(*before)]
    for share in (0.5, 0.5, 1):
        k.append(field(*(x + share * h * slope for x, slope in zip(before, k[-1]))))
    change = (h / 6 * (a + 2 * b + 2 * c + d) for a, b, c, d in zip(*k))
    return [new - old - dx for new, old, dx in zip(after, before, change)]


def steered(n, p, start=None):
    """The least cost, the trajectory that has it, and the solve's report."""
    earlier, h = lambda x, first: jnp.append(first, x[:-1]), 10 / n
    eq = lambda v: defects((earlier(v[0], 0.0), earlier(v[1], p)), v[:2], v[2], h)
    box = (-0.25, None, -1), (None, None, 1)
    cost, start = lambda v: (h * sum(x @ x for x in v), v), start or (jnp.zeros(n),) * 3
    (value, path), info = fdiff.min_value(
        cost, start, eq=eq, bounds=box, has_aux=True, full_output=True
    )
    return value, (path, info)
