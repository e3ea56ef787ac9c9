"""Kinks

The cost of `kinks.resolve` and `kinks.find`, as multiples of one compiled `jax.grad` of the
unchanged function. The network has four layers with ReLUs between them, a batch of 256 and a
squared error; parameters and data are both arguments, in float32. The scans take 10,000 steps of a
recurrence with `maximum`, `abs` and `where` in each. `find` is timed whole, from the Python call to
the list of kinks. Times are medians of warm calls that take turns. The ratio of CPU time, over 50
calls, depends less on other load. Gradients are checked against JAX's, and reports against the ties
that were planted.
"""

import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from experiments.harness import race, report, timed
from fdiff import kinks

BATCH, STEPS = 256, 10_000
FIXED = {"max": "first", "abs": 0.0, "sqrt": 0.0, "where": "selected"}


def loss(layers, x, y):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    w, b = layers[-1]
    return jnp.mean((x @ w + b - y) ** 2)


def network(width):
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    rng, sizes = np.random.default_rng(0), [width] * 4 + [10]
    layers = [(normal(m, n) * (2 / m) ** 0.5, normal(n) / 10) for m, n in pairwise(sizes)]
    return layers, normal(BATCH, width), normal(BATCH, 10)


def recurrence(level, rain):
    def step(level, rain):
        level = 0.9 * level + jnp.maximum(rain, 0) - 0.05 * jnp.abs(jnp.sin(level))
        return jnp.where(level > 4, 2 + level / 2, level), level

    return jnp.sum(jax.lax.scan(step, level, rain)[1] ** 2)


def processor_time(thunk):
    start = time.process_time()
    for _ in range(50):
        timed(thunk)
    return time.process_time() - start


def row(case, functions, args):
    thunks = {name: lambda f=f: f(*args) for name, f in zip(("plain", "fdiff"), functions)}
    plain, other = race(thunks, 1.0).values()
    return {
        "case": case,
        "jax.grad (ms)": 1e3 * plain,
        "fdiff (ms)": 1e3 * other,
        "ratio": other / plain,
        "ratio of CPU time": processor_time(thunks["fdiff"]) / processor_time(thunks["plain"]),
    }


def resolving():
    plain = jax.jit(jax.grad(loss))
    for width in (128, 512):
        args = network(width)
        for name, policies in (("fixed policies", FIXED), ('"limit"', {})):
            resolved = jax.jit(jax.grad(kinks.resolve(loss, **policies)))
            for ours, theirs in zip(*(jax.tree.leaves(g(*args)) for g in (resolved, plain))):
                np.testing.assert_allclose(ours, theirs, atol=1e-3)
            yield row(f"network of width {width}, {name}", (plain, resolved), args)


def finding():
    cases = {f"network of width {width}": (loss, network(width), 0, 0) for width in (128, 512)}
    for shape in ((), (32,)):
        rain = np.random.default_rng(0).normal(size=(STEPS, *shape)).astype(np.float32)
        rain[::100] = 0
        args = jnp.ones(shape), jnp.asarray(rain)
        cases[f"scan, state of shape {shape}"] = recurrence, args, (0, 1), rain[::100].size
    for case, (f, args, argnums, planted) in cases.items():
        plain, find = jax.jit(jax.grad(f, argnums)), kinks.find(f)
        assert sum(kink.count for kink in find(*args) if kink.operation == "max") == planted
        yield row(case, (plain, find), args)


if __name__ == "__main__":
    tables = {"Gradient under resolve": list(resolving()), "find": list(finding())}
    report("kinks", tables)
