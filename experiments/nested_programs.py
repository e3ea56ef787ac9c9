"""Random nested programs

Seeded programs nest one to four binders: a derivative in either mode, a root, a fixed point, an
optimum or a loop. Each inner function closes over the variables of all around it. The value and the
derivative of each, in a random mode, run on JAX in float64, eagerly or under `jit`, and are
compared with the reference backend in mpmath at 40 digits. A result is right within 1e-7 of the
larger of 1 and itself, and loud if it is NaN or one of fdiff's errors.
"""

import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import jax
import mpmath
import numpy as np

import fdiff
from experiments import harness
from fdiff import reference

jax.config.update("jax_enable_x64", True)

LEAVES = {
    "sin": lambda m, a: m.sin(a),
    "tanh": lambda m, a: m.tanh(a),
    "bell": lambda m, a: 1 / (1 + a * a),
    "hypot": lambda m, a: m.sqrt(1 + a * a),
}


def _looped(ad, f, a):
    step = lambda s: (s[0] + 1, ad.math.sin(f(s[1])))
    return ad.while_loop(lambda s: s[0] < 2, step, (0, a + 0.0))[1]


# Each takes the backend, a function of a new variable, and a number. The solves have one solution
# while the function's slope and curvature are moderate.
BINDERS = {
    "forward": lambda ad, f, a: ad.D(f)(a),
    "reverse": lambda ad, f, a: ad.D(f, mode="reverse")(a),
    "jvp": lambda ad, f, a: ad.jvp_J(f)(a, a)[1],
    "vjp": lambda ad, f, a: ad.vjp_J(f)(a)[1](a),
    "root": lambda ad, f, a: ad.root(lambda x: 4 * x + ad.math.sin(f(x)) / 16 - a, 0 * a),
    "fixed_point": lambda ad, f, a: ad.fixed_point(lambda x: a / 4 + ad.math.sin(f(x)) / 64, 0 * a),
    "argmin": lambda ad, f, a: ad.argmin(
        lambda x: 64 * (x - a) ** 2 + ad.math.sin(f(x)) / 4, 0 * a
    ),
    "loop": _looped,
}
OPERATORS = ["forward", "reverse", "jvp", "vjp"]
# Operators are drawn more often: a program with a solve takes ten times as long to compile.
_WEIGHTS = [4 if name in OPERATORS else 1 for name in BINDERS]


def expression(rng, binders, variables):
    """A function `(ad, *variables)` that nests `binders`, outermost first."""
    shape = LEAVES[rng.choice(list(LEAVES))]
    i, j = rng.randrange(variables), rng.randrange(variables)
    weight = rng.uniform(0.5, 1.0)
    mixed = lambda ad, xs: shape(ad.math, weight * xs[i] * xs[-1] + xs[0])
    if not binders:
        return lambda ad, *xs: mixed(ad, xs) * ad.math.cos(xs[j] - sum(xs))
    body = expression(rng, binders[1:], variables + 1)
    at = rng.choice([lambda ad, xs: xs[j], lambda ad, xs: weight + 0 * xs[0], mixed])
    bound = lambda ad, xs: BINDERS[binders[0]](ad, partial(body, ad, *xs), at(ad, xs))
    return lambda ad, *xs: mixed(ad, xs) * bound(ad, xs) + xs[j]


def judged(seed):
    """The binders of this seed's program, and "right", "loud" or "wrong"."""
    rng = random.Random(seed)
    binders = rng.choices(list(BINDERS), _WEIGHTS, k=1 + seed % 4)
    f, x = expression(rng, binders, 1), rng.uniform(0.2, 0.9)
    mode, compiled = rng.choice(["forward", "reverse"]), rng.random() < 0.25
    with mpmath.workdps(40):
        exact = np.array(reference.value_and_grad(partial(f, reference))(mpmath.mpf(x)), float)
    run = fdiff.value_and_grad(partial(f, fdiff), mode=mode)
    try:
        found = np.array((jax.jit(run) if compiled else run)(x))
    except fdiff.FdiffError:
        return binders, "loud"
    right = (np.abs(found - exact) <= 1e-7 * np.maximum(np.abs(exact), 1)).all()
    return binders, "right" if right else "wrong" if np.isfinite(found).all() else "loud"


def _batch(seeds):
    return [(seed, *judged(seed)) for seed in seeds]


def main(count=2000):
    batches = [range(i, min(i + 100, count)) for i in range(0, count, 100)]
    # Each batch has a process of its own: thousands of executables exhaust its memory maps.
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = [result for batch in pool.map(_batch, batches) for result in batch]
    rows = []
    for depth in range(1, 5):
        own = [(binders, verdict) for _, binders, verdict in results if len(binders) == depth]
        verdicts = Counter(verdict for _, verdict in own)
        mixed = sum(not set(binders) <= set(OPERATORS) for binders, _ in own)
        counts = {verdict: verdicts[verdict] for verdict in ("right", "loud", "wrong")}
        rows.append({"depth": depth, "programs": len(own), "with a solve or loop": mixed, **counts})
    print(*(result for result in results if result[2] != "right"), sep="\n")
    harness.report("nested_programs", {"Verdicts": rows})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
