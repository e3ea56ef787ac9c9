"""Taylor mode at low orders

The derivative of each order along one direction, by `taylor` and by `jax.experimental.jet`,
compiled and in float32. For the network, it is the gradient in the weights of that derivative's
mean square: four tanh layers of width 128, on a batch of 1,024 points in three dimensions. The
scalar function is `exp(sin(x)) / (1 + x*x)`, under `vmap` over 100,000 points. The two answers are
checked against each other.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental.jet import jet

from experiments.harness import race, report, timed
from experiments.networks import agree, loss_gradient, points, weights
from fdiff import taylor


def by_taylor(f, order):
    return lambda x: taylor(f, order)(x, jnp.ones_like(x))[-1] * float(math.factorial(order))


def by_jet(f, order):
    terms = lambda x: [jnp.ones_like(x)] + [jnp.zeros_like(x)] * (order - 1)
    return lambda x: jet(f, (x,), (terms(x),))[1][-1]


def network(method, order):
    return loss_gradient(lambda f: method(f, order)), (weights(3), points(3))


def scalars(method, order):
    f = lambda x: jnp.exp(jnp.sin(x)) / (1 + x * x)
    return jax.jit(jax.vmap(method(f, order))), (jnp.linspace(0, 1, 100_000),)


def row(job, order):
    jobs = {"fdiff": job(by_taylor, order), "jet": job(by_jet, order)}
    calls = {name: lambda g=g, given=given: g(*given) for name, (g, given) in jobs.items()}
    (ours, answer), (theirs, expected) = map(timed, calls.values())
    agree(answer, expected)
    seconds = race(calls, 1)
    return {
        "job": job.__name__,
        "order": order,
        "fdiff (ms)": 1e3 * seconds["fdiff"],
        "ratio": seconds["fdiff"] / seconds["jet"],
        "first answer (s)": ours,
        "jet's (s)": theirs,
    }


if __name__ == "__main__":
    rows = [row(job, order) for job in (network, scalars) for order in (2, 3, 4, 6, 8, 12)]
    report("low_orders", {"A call": rows})
