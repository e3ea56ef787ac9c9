"""Rounding errors

`numerical.rounding` on programs and on their gradients in float32, beside the difference from the
same program in float64. An element is covered if its estimate is at least that difference. The
overestimate is their ratio, over the elements that differ. Each program has the same weight, and
the held-out programs played no part in choosing the sizes of errors or the margin. A cost is the
time of a compiled call over that of the program alone.
"""

import jax
import jax.numpy as jnp
import numpy as np

from experiments.harness import race, report
from experiments.rounding_programs import DEVELOPMENT, HELD_OUT
from fdiff.numerical import rounding


def gradient(f):
    """Of a sum of the results with fixed weights."""
    weights = lambda y: np.float32(np.cos(np.arange(y.size)).reshape(y.shape))
    return jax.grad(lambda x: jnp.sum((y := f(x)) * weights(y)))


def measured(name, f, x):
    plain, estimated, given = jax.jit(f), jax.jit(rounding(f)), jnp.asarray(x)
    value, error = estimated(given)
    with jax.enable_x64(True):
        true = np.abs(np.float64(value) - np.asarray(jax.jit(f)(np.float64(x))))
    seconds = race({"f": lambda: plain(given), "rounding": lambda: estimated(given)}, 0.05)
    ratios = np.float64(error)[true > 0] / true[true > 0]
    return {
        "program": name,
        "covered (%)": 100 * float(np.mean(true <= np.float64(error))),
        "median overestimate": float(np.median(ratios)) if ratios.size else 1.0,
        "cost": seconds["rounding"] / seconds["f"],
    }


def summary(name, rows):
    covered, ratios, costs = (np.array([row[key] for row in rows]) for key in list(rows[0])[1:])
    return {
        "set": name,
        "programs": len(rows),
        "covered (%)": float(covered.mean()),
        "least covered (%)": float(covered.min()),
        "median overestimate": float(np.median(ratios)),
        "largest median": float(ratios.max()),
        "median cost": float(np.median(costs)),
        "cost over 8": int((costs > 8).sum()),
        "largest cost": float(costs.max()),
    }


if __name__ == "__main__":
    sets = {
        f"{group}, {kind}": [measured(name, wrap(f), x) for name, (f, x) in programs.items()]
        for group, programs in (("development", DEVELOPMENT), ("held out", HELD_OUT))
        for kind, wrap in (("values", lambda f: f), ("gradients", gradient))
    }
    tables = {"Summary": [summary(name, rows) for name, rows in sets.items()]}
    report("rounding_errors", __doc__, tables | {k.capitalize(): v for k, v in sets.items()})
