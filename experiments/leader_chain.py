"""Nested solves: the leader chain

Each of `k` firms picks its quantity knowing how those after it will respond, so the total at depth
`k` is an `argmax` over a function that holds two chains of depth `k - 1`. The peers find the root
of the gradient: optimistix with `Newton(rtol=1e-8, atol=1e-8)` and `throw=False`, and
`lax.custom_root` around a bare Newton loop with no safeguard and no check. fdiff runs at its
defaults, with all checks on. The first answer is trace, compilation and one call, the least of
three new processes up to depth 3, and one beyond. Every answer is checked to 1e-9.
"""

from functools import partial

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
NEWTON = optx.Newton(rtol=1e-8, atol=1e-8)


def by_optimistix(f, x0):
    return optx.root_find(lambda x, _: jax.grad(f)(x), NEWTON, jnp.asarray(x0), throw=False).value


def bare_root(f, x0):
    def newton(g, x):
        def step(state):
            value, slope = jax.jvp(g, (state[0],), (1.0,))
            return state[0] - value / slope, jnp.abs(value / slope)

        return lax.while_loop(lambda state: state[1] > 1e-8, step, (x, jnp.inf))[0]

    return lax.custom_root(f, jnp.asarray(x0), newton, lambda g, y: y / g(1.0))


by_custom_root = lambda f, x0: bare_root(jax.grad(f), x0)
ROOT = {
    "fdiff": fdiff.root,
    "optimistix": lambda f, x0: (
        optx.root_find(lambda x, _: f(x), NEWTON, jnp.asarray(x0), throw=False).value
    ),
    "custom_root": bare_root,
}
# An equation in x and p, the start for p, and the range of p.
EQUATIONS = {
    "x² = p": (lambda x, p: x * x - p, lambda p: 1.0, (0.5, 4)),
    "x³ + x = p": (lambda x, p: x**3 + x - p, lambda p: 1.0, (0.5, 10)),
    "Kepler's, e = 0.5": (lambda x, p: x - 0.5 * jnp.sin(x) - p, lambda p: p, (0.1, 6)),
    "x exp(x) = p": (lambda x, p: x * jnp.exp(x) - p, lambda p: 1.0, (0.5, 5)),
}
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


def row(label, times, unit):
    ratios = {f"fdiff / {peer}": times["fdiff"] / times[peer] for peer in list(times)[1:]}
    scaled = {library: seconds / unit for library, seconds in times.items()}
    return {**label, **scaled, **ratios}


def calls(transform, depth, argument):
    compiled = {library: jax.jit(transform(chain(library, depth))) for library in ARGMAX}
    for f in compiled.values():
        np.testing.assert_allclose(f(argument), compiled["custom_root"](argument), rtol=1e-9)
    return race({library: lambda f=f: f(argument) for library, f in compiled.items()})


def roots(equation, start, limits):
    def compiled(root):
        solve = lambda p: root(lambda x: equation(x, p), start(p))
        return jax.jit(jax.vmap(jax.value_and_grad(solve)))

    p, solves = jnp.linspace(*limits, 10_000), {name: compiled(r) for name, r in ROOT.items()}
    for solve in solves.values():
        np.testing.assert_allclose(solve(p), solves["custom_root"](p), rtol=1e-9)
    return race({library: lambda f=f: f(p) for library, f in solves.items()})


def main():
    once = partial(in_fresh_process, "experiments.leader_chain", "first_answer")
    cold = lambda library, depth: min(once(library, depth) for _ in range(3 if depth < 4 else 1))
    first = {depth: {library: cold(library, depth) for library in ARGMAX} for depth in (1, 2, 3, 4)}
    rows = [row({"depth": d}, t, 1) for d, t in first.items()]
    deeper = first[4] | {"fdiff": cold("fdiff", 5)}
    rows.append(row({"depth": "5, against the peers at 4"}, deeper, 1))
    warm = [row({"depth": d}, calls(lambda f: f, d, jnp.zeros(())), 1e-6) for d in (1, 2, 3, 4)]
    batch = [row({"depth": 2}, calls(jax.vmap, 2, jnp.linspace(0, 3, 10_000)), 1e-3)]
    tables = {
        "First answer, seconds": rows,
        "A compiled call, microseconds": warm,
        "10,000 problems under vmap, milliseconds": batch,
        "A scalar root and its gradient in 10,000 lanes, milliseconds": [
            row({"equation": name}, roots(*problem), 1e-3) for name, problem in EQUATIONS.items()
        ],
    }
    report("leader_chain", tables)


if __name__ == "__main__":
    main()
