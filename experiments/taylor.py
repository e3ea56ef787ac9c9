"""Derivatives of high order

The derivative of `exp(sin(x)) / (1 + x*x)` at 0.5 in float64, by `fdiff.D(f, order=n)`, by nested
`jax.jvp` and by `jax.experimental.jet`. A first answer is timed in a new process, after the imports
and JAX's start-up, both eagerly and under `jit`. A call is the median of warm calls. Every answer
is checked against its value from mpmath. A first answer that takes more than 15 s is given up, and
counted as 15 s: the true ratio is then below the one shown.
"""

import os
import signal

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax.experimental.jet import jet

from experiments.harness import in_fresh_process, race, report, timed
from fdiff import D

jax.config.update("jax_enable_x64", True)
PATIENCE = 15


def f(x):
    return jnp.exp(jnp.sin(x)) / (1 + x * x)


def nested(order):
    g = f
    for _ in range(order):
        g = lambda x, g=g: jax.jvp(g, (x,), (jnp.ones_like(x),))[1]
    return g


def by_jet(order):
    terms = lambda x: [jnp.ones_like(x)] + [jnp.zeros_like(x)] * (order - 1)
    return lambda x: jet(f, (x,), (terms(x),))[1][-1]


METHODS = {"fdiff": lambda order: D(f, order=order), "nested jvp": nested, "jet": by_jet}


def check(value, order):
    with mpmath.workdps(60):
        exact = mpmath.diff(lambda x: mpmath.exp(mpmath.sin(x)) / (1 + x * x), 0.5, order)
    np.testing.assert_allclose(value, float(exact), rtol=1e-10)


def give_up(*_):
    print(PATIENCE, flush=True)
    os._exit(0)


def first_answer(method, order, compiled):
    x = jnp.asarray(0.5).block_until_ready()
    g = METHODS[method](order)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE)
    seconds, value = timed(lambda: (jax.jit(g) if compiled else g)(x))
    signal.alarm(0)
    check(value, order)
    return seconds


def first_answers():
    rows = []
    for order, peer, compiled in [
        (10, "nested jvp", False),
        (10, "nested jvp", True),
        (20, "jet", False),
        (20, "jet", True),
    ]:
        ours, theirs = (
            in_fresh_process("experiments.taylor", "first_answer", method, order, compiled)
            for method in ("fdiff", peer)
        )
        rows.append(
            {
                "order": order,
                "run": "jit" if compiled else "eager",
                "peer": peer,
                "fdiff (s)": ours,
                "peer (s)": f"over {PATIENCE}" if theirs == PATIENCE else theirs,
                "ratio": ours / theirs,
            }
        )
    return rows


def calls():
    rows = []
    for name, wrap, x in [
        ("eager", lambda g: g, jnp.asarray(0.5)),
        ("jit", jax.jit, jnp.asarray(0.5)),
        ("jit, vmap over 10,000 points", lambda g: jax.jit(jax.vmap(g)), jnp.full(10_000, 0.5)),
    ]:
        functions = {method: wrap(METHODS[method](20)) for method in ("fdiff", "jet")}
        for g in functions.values():
            check(g(x), 20)
        seconds = race({method: lambda g=g, x=x: g(x) for method, g in functions.items()})
        rows.append(
            {
                "run": name,
                "fdiff (ms)": 1e3 * seconds["fdiff"],
                "jet (ms)": 1e3 * seconds["jet"],
                "ratio": seconds["fdiff"] / seconds["jet"],
            }
        )
    return rows


if __name__ == "__main__":
    report("taylor", {"First answer": first_answers(), "A call at order 20": calls()})
