"""Nested solves: the leader chain

Each of `k` firms picks its quantity knowing how those after it will respond, so the total at depth
`k` is an `argmax` over a function that holds two chains of depth `k - 1`. The peers find the root
of the gradient: optimistix with `Newton(rtol=1e-8, atol=1e-8)`, and `lax.custom_root` around a bare
Newton loop with no safeguard and no check. fdiff runs at its defaults, with all checks on. The
first answer is trace, compilation and one call, each in a new process. Every answer is checked to
1e-9.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import lax

import fdiff
from experiments.harness import in_fresh_process, race, report, timed

jax.config.update("jax_enable_x64", True)

# The total at each depth, on which `lax.custom_root` agrees. Up to depth 4, it is from Newton's
# method in 50-digit arithmetic.
TOTALS = {
    1: 3.078461353890448,
    2: 5.003411895703217,
    3: 6.225778671226194,
    4: 7.018961944140122,
    5: 7.546488409214783,
}


def by_optimistix(f, x0):
    solver = optx.Newton(rtol=1e-8, atol=1e-8)
    return optx.root_find(lambda x, _: jax.grad(f)(x), solver, jnp.asarray(x0)).value


def by_custom_root(f, x0):
    def newton(g, x):
        def step(state):
            value, slope = jax.jvp(g, (state[0],), (1.0,))
            return state[0] - value / slope, jnp.abs(value / slope)

        return lax.while_loop(lambda state: state[1] > 1e-8, step, (x, jnp.inf))[0]

    return lax.custom_root(jax.grad(f), jnp.asarray(x0), newton, lambda g, y: y / g(1.0))


ARGMAX = {"fdiff": fdiff.argmax, "optimistix": by_optimistix, "custom_root": by_custom_root}


def chain(library, depth):
    def total(k, supplied):
        if k == 0:
            return supplied
        profit = lambda q: q * (10 - total(k - 1, supplied + q)) - q - 0.1 * q**3
        return total(k - 1, supplied + ARGMAX[library](profit, 1.0))

    return lambda supplied: total(depth, supplied)


def first_answer(library, depth):
    zero = jnp.zeros(())
    seconds, total = timed(lambda: jax.jit(chain(library, depth))(zero))
    np.testing.assert_allclose(total, TOTALS[depth], rtol=1e-9)
    return seconds


def row(label, times, unit, target):
    ratio = times["fdiff"] / times["optimistix"]
    scaled = {library: seconds / unit for library, seconds in times.items()}
    return {**label, **scaled, "fdiff / optimistix": ratio, "target": target}


def calls(transform, depth, argument):
    compiled = {library: jax.jit(transform(chain(library, depth))) for library in ARGMAX}
    for f in compiled.values():
        np.testing.assert_allclose(f(argument), compiled["custom_root"](argument), rtol=1e-9)
    return race({library: lambda f=f: f(argument) for library, f in compiled.items()})


def main():
    cold = lambda *args: in_fresh_process("experiments.leader_chain", "first_answer", *args)
    first = {depth: {library: cold(library, depth) for library in ARGMAX} for depth in (1, 2, 3, 4)}
    rows = [row({"depth": d}, t, 1, {3: 0.4, 4: 0.25}.get(d, "")) for d, t in first.items()]
    deeper = first[4] | {"fdiff": cold("fdiff", 5)}
    rows.append(row({"depth": "5, against the peers at 4"}, deeper, 1, 0.4))
    warm = [
        row({"depth": d}, calls(lambda f: f, d, jnp.zeros(())), 1e-6, 0.8 if d > 2 else "")
        for d in (1, 2, 3, 4)
    ]
    batch = [row({"depth": 2}, calls(jax.vmap, 2, jnp.linspace(0, 3, 10_000)), 1e-3, 0.8)]
    tables = {
        "First answer, seconds": rows,
        "A compiled call, microseconds": warm,
        "10,000 problems under vmap, milliseconds": batch,
    }
    report("leader_chain", __doc__, tables)


if __name__ == "__main__":
    main()
