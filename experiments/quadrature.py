"""Integrals and their derivatives

Twenty integrands with a parameter: smooth, peaked, singular, oscillating and on infinite ranges.
The value and the derivative are computed under `jit`, in reverse and in forward mode, and compared
with closed forms. In float64, each library runs at tolerances from 1e-4 to 1e-13, and is timed at
the loosest at which both are right to 1e-8. quadax's time is the least of `quadgk` and `quadts`, in
either mode, with room for 50 intervals; it is told where `abs` switches. NaN means that it never
reached that error. *float32* is the larger error of fdiff's two at the default tolerance.
"""

from functools import partial

import jax
import numpy as np
import quadax

import fdiff
from experiments.harness import race, report
from experiments.integrands import INTEGRANDS, exact

ACCURACY, TOLERANCES = 1e-8, 10.0 ** -np.arange(4, 14)


def by_quadax(rule, f, edges, p, tol):
    return rule(f, jax.numpy.array(edges(p), float), (p,), epsabs=tol, epsrel=tol)[0]


def row(name):
    f, a, b, p, _ = INTEGRANDS[name]
    edges = lambda p: [a, p, b] if "abs" in name else [a, b]
    ours = lambda p, tol: fdiff.quad(lambda x: f(x, p), a, b, rtol=tol)
    error = lambda found: float(np.abs(np.array(found, float) / exact(name) - 1).max())
    rules = {"fdiff": ours}
    rules |= {r.__name__: partial(by_quadax, r, f, edges) for r in (quadax.quadgk, quadax.quadts)}
    calls = {}
    with jax.enable_x64():
        for library, rule in rules.items():
            forward = lambda p, tol, rule=rule: jax.jvp(lambda p: rule(p, tol), (p,), (1.0,))
            for mode, way in enumerate(map(jax.jit, (jax.value_and_grad(rule), forward))):
                if tol := next((t for t in TOLERANCES if error(way(p, t)) <= ACCURACY), 0):
                    calls[library, mode] = partial(way, p, tol)
        times = race(calls, seconds=0.1)
    least = lambda ours: min(
        (s for (library, _), s in times.items() if (library == "fdiff") == ours), default=np.nan
    )
    return {
        "integrand": name,
        "fdiff, µs": 1e6 * least(True),
        "quadax, µs": 1e6 * least(False),
        "ratio": least(True) / least(False),
        "float32": error(jax.jit(jax.value_and_grad(lambda p: ours(p, None)))(p)),
    }


if __name__ == "__main__":
    rows = list(map(row, INTEGRANDS))
    ratios = np.array([r["ratio"] for r in rows])
    summary = dict(zip(("least", "median", "most"), np.nanpercentile(ratios, [0, 50, 100])))
    report("quadrature", {"Each integrand": rows, "The ratio": [summary]})
