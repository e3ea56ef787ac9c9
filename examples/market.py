"""Three regions trade over lines of limited capacity: the prices, and what more capacity is worth.

Run it with `python -m examples.market [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

# At the price p, a region consumes BUDGET / p and produces SUPPLY * p.
BUDGET, SUPPLY = np.array([4.0, 9.0, 25.0]), np.array([4.0, 2.0, 1.0])
# What each of two lines brings to each region.
LINES = np.array([[-1.0, 0.0], [1.0, -1.0], [0.0, 1.0]])


def equilibrium(capacity):
    """Markets clear, and a line is full if the price differs across it."""

    def gaps(v):
        prices, flows = v
        return SUPPLY * prices + LINES @ flows - BUDGET / prices, -prices @ LINES

    box = (1e-3, -capacity), (None, capacity)
    return fdiff.complementarity(gaps, (jnp.ones(3), jnp.zeros(2)), bounds=box)[0]


def welfare(capacity, **options):
    """The same market as a planner would run it."""
    surplus = lambda v: (BUDGET * jnp.log(v["used"]) - v["made"] ** 2 / (2 * SUPPLY)).sum()
    limits = lambda v: {
        "goods": v["used"] - v["made"] - LINES @ v["flows"],
        "lines": jnp.stack([v["flows"], -v["flows"]]) - capacity,
    }
    start = {"used": jnp.ones(3), "made": jnp.ones(3), "flows": jnp.zeros(2)}
    return fdiff.max_value(surplus, start, ineq=limits, **options)


def main(plot="market.png"):
    capacities = jnp.linspace(0, 12, 49)[1:] - 0.24
    prices = jax.vmap(equilibrium)(capacities)
    shadow = jax.vmap(lambda c: welfare(c, multipliers=True)[1].ineq)(capacities)
    worth = jax.vmap(jax.grad(welfare))(capacities)
    print(f"prices with next to no trade {prices[0]}, and with free trade {prices[-1]}")
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(capacities, prices, label=["region 1", "region 2", "region 3"])
    left.plot(capacities[::3], shadow["goods"][::3], "k.", label=["shadow prices", None, None])
    right.stackplot(capacities, shadow["lines"].sum(1).T, labels=["rent, line 1", "rent, line 2"])
    right.plot(capacities, worth, "k--", label="slope of welfare")
    for axis, name in ((left, "price"), (right, "worth of more capacity")):
        axis.set(xlabel="capacity", ylabel=name)
        axis.legend()
    figure.savefig(plot)
    return prices, shadow, worth


if __name__ == "__main__":
    main(*sys.argv[1:])
