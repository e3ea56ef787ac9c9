"""When does a reacting slab ignite? The fold of Bratu's problem, as a maximum over a root.

The temperature obeys `u'' + rate * exp(u / (1 + saturation * u)) = 0`, and is zero at both ends.
Above some rate there is no steady state. Each mean temperature has one rate, which a root finds,
and the fold is the greatest of these. Run it with `python -m examples.fold [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff


def rate_at(mean, saturation, points):
    # The inverse of the second difference is known. With it, float32 is enough on any grid.
    x = np.arange(1, points + 1) / (points + 1)
    green = np.minimum.outer(x, x) * (1 - np.maximum.outer(x, x)) / (points + 1)

    def balance(unknowns):
        u, rate = unknowns
        return u - rate * green @ jnp.exp(u / (1 + saturation * u)), u.mean() - mean

    return fdiff.root(balance, (6 * x * (1 - x) * mean, 3.0))[1]


def fold(saturation, points):
    return fdiff.max_value(lambda mean: rate_at(mean, saturation, points), 0.5)


def main(plot="fold.png", points=200):
    rate, slope = jax.value_and_grad(fold)(0.0, points)
    print(f"the fold is at {rate:.4f}, and moves by {slope:.4f} for each unit of saturation")
    means, (figure, axes) = np.linspace(0.02, 3, 60), plt.subplots(figsize=(4, 3), layout="tight")
    for saturation in (0.0, 0.05, 0.1):
        rates = jax.vmap(rate_at, (0, None, None))(means, saturation, points)
        (line,) = axes.plot(rates, means, label=f"saturation {saturation}")
        axes.axvline(rate + slope * saturation, color=line.get_color(), linestyle=":")
    axes.set(xlabel="rate, and the fold to first order", ylabel="mean temperature")
    axes.legend()
    figure.savefig(plot)
    return rate, slope


if __name__ == "__main__":
    main(*sys.argv[1:])
