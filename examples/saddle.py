"""Pearlmutter and Siskind's saddle benchmark: a descent that differentiates through another.

Run it with `python -m examples.saddle`.
"""

import jax

import fdiff
from examples.descent import MODES, descend


def payoff(p, q):
    return p[0] ** 2 + p[1] ** 2 - q[0] ** 2 - q[1] ** 2


def saddle(start, outer, inner, ad=fdiff):
    """Minimise over `p` the maximum over `q`, with gradients in the modes `outer` and `inner`."""
    reply = lambda p: descend(lambda q: -payoff(p, q), start, inner, ad)[0]
    p, _ = descend(lambda p: payoff(p, reply(p)), start, outer, ad)
    return *p, *reply(p)


def saddle_by_solvers(start):
    """The same point, with derivatives from the optimality conditions."""
    p, q = fdiff.minimax(payoff, start, start)
    return *p, *q


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for pair in ("ff", "fr", "rf", "rr"):
        print(pair, *saddle((1.0, 1.0), MODES[pair[0]], MODES[pair[1]]))
    print("minimax", *saddle_by_solvers((1.0, 1.0)))
