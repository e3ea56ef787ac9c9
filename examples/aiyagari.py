"""Calibrate an Aiyagari economy: two fixed points inside a root, and a gradient through all three.

Households save against the risk of a low income. Their values, and then their distribution over
wealth and income, are fixed points. The interest rate clears the market for capital. Newton's
steps on their patience then bring that rate to its target.
Run it with `python -m examples.aiyagari [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

INCOMES, SWITCHES = np.array([0.4, 1.6]), np.array([[0.9, 0.1], [0.1, 0.9]])
CAPITAL_SHARE, DEPRECIATION, TARGET_RATE = 0.36, 0.08, 0.04
# Small random tastes make the choice among the grid's points a smooth function of prices.
TASTES = 0.05


def firm(rate):
    """The capital that it demands for a unit of labour, and its wage."""
    capital = (CAPITAL_SHARE / (rate + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))
    return capital, (1 - CAPITAL_SHARE) * capital**CAPITAL_SHARE


def households(rate, patience, wealth):
    """Their stationary distribution over income and wealth."""
    left = firm(rate)[1] * INCOMES[:, None, None] + (1 + rate) * wealth[:, None] - wealth
    utility = jnp.where(left > 0, jnp.log(jnp.where(left > 0, left, 1)), -1e3)
    worth = lambda values: (utility + patience * (SWITCHES @ values)[:, None]) / TASTES
    bellman = lambda values: TASTES * jax.nn.logsumexp(worth(values), 2)
    shape = len(INCOMES), len(wealth)
    choices = jax.nn.softmax(worth(fdiff.fixed_point(bellman, jnp.zeros(shape))), 2)

    def moved(shares):
        return SWITCHES.T @ jnp.einsum("ia,iab->ib", shares, choices)

    even = jnp.ones(shape) / np.prod(shape)
    return fdiff.fixed_point(moved, even, eq=lambda shares: shares.sum() - 1)


def interest(patience, wealth):
    excess = lambda rate: (households(rate, patience, wealth) * wealth).sum() - firm(rate)[0]
    return fdiff.root(excess, 0.04, bounds=(0.0, 0.08))


def main(plot="aiyagari.png", points=100):
    wealth, patience = np.linspace(0, 30, points), 0.94
    both = jax.jit(jax.value_and_grad(lambda patience: interest(patience, wealth)))
    for _ in range(4):
        rate, slope = both(patience)
        print(f"patience {patience:.5f}: interest {rate:.5f}, with a slope of {slope:.4f}")
        patience -= float((rate - TARGET_RATE) / slope)
    figure, axes = plt.subplots(figsize=(4, 3), layout="constrained")
    shares = households(TARGET_RATE, patience, wealth)
    axes.stackplot(wealth, shares, labels=["low income", "high income"])
    axes.set(xlabel="wealth", ylabel="share of households")
    axes.legend()
    figure.savefig(plot)
    return patience, slope


if __name__ == "__main__":
    main(*sys.argv[1:])
