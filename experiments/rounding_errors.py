"""Rounding errors

`numerical.rounding` on programs and on their gradients in float32, beside the difference from the
same program in float64. An element is covered if its estimate is at least that difference. The
overestimate is their ratio, over the elements that differ. Each program has the same weight. The
held-out programs played no part in choosing the size of each operation's error, but their totals
were in view when the number of draws and the margin were chosen. A cost is the time of a compiled
call over that of the program alone, on a batch of the given size.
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
    value, error = map(np.float64, jax.jit(rounding(f))(x))
    with jax.enable_x64(True):
        true = np.abs(value - np.asarray(jax.jit(f)(np.float64(x))))
    ratios = error[true > 0] / true[true > 0]
    return {
        "program": name,
        "covered (%)": 100 * float(np.mean(true <= error)),
        "median overestimate": float(np.median(ratios)) if ratios.size else 1.0,
    }


def summary(name, rows):
    covered, ratios = (np.array([row[key] for row in rows]) for key in list(rows[0])[1:])
    return {
        "set": name,
        "programs": len(rows),
        "covered (%)": float(covered.mean()),
        "programs under 95%": int((covered < 95).sum()),
        "least covered (%)": float(covered.min()),
        "median overestimate": float(np.median(ratios)),
        "programs over 10": int((ratios > 10).sum()),
        "largest median": float(ratios.max()),
    }


def cost(name, copies):
    f, x = (DEVELOPMENT | HELD_OUT)[name]
    x = jnp.concatenate([x] * copies)

    def ratio(f):
        plain, estimated = jax.jit(f), jax.jit(rounding(f))
        seconds = race({"f": lambda: plain(x), "rounding": lambda: estimated(x)}, 0.2)
        return seconds["rounding"] / seconds["f"]

    return {"program": name, "numbers": x.size, "value": ratio(f), "gradient": ratio(gradient(f))}


BATCHES = {
    "(1 - cos x) / x²": 1000,
    "quadratic formula": 1000,
    "long sum": 1,
    "sum in a loop": 1,
    "softmax": 100,
    "deep tanh network": 32,
    "wide GELU network": 32,
    "recurrent network": 8,
    "large solve": 1,
    "root": 10,
}

if __name__ == "__main__":
    sets = {
        f"{group}, {kind}": [measured(name, wrap(f), x) for name, (f, x) in programs.items()]
        for group, programs in (("Development", DEVELOPMENT), ("Held out", HELD_OUT))
        for kind, wrap in (("values", lambda f: f), ("gradients", gradient))
    }
    accuracy = [summary(name, rows) for name, rows in sets.items()]
    costs = [cost(*batch) for batch in BATCHES.items()]
    report("rounding_errors", {"Accuracy": accuracy, "Cost": costs, **sets})
