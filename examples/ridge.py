"""Fit a curve by ridge regression, and tune the penalty on held-out data: an argmin of an argmin.

Run it with `python -m examples.ridge [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, size=80)
y = np.sinc(x) + 0.15 * rng.normal(size=80)
train, held_out = slice(0, 30), slice(30, None)
centres = np.linspace(-3, 3, 25)


def model(weights, x):
    return jnp.exp(-4 * (x[:, None] - centres) ** 2) @ weights


def error(weights, part):
    return jnp.mean((model(weights, x[part]) - y[part]) ** 2)


def fit(log_penalty):
    loss = lambda weights: error(weights, train) + jnp.exp(log_penalty) * jnp.sum(weights**2)
    return fdiff.argmin(loss, jnp.zeros(centres.size))


def validation_error(log_penalty):
    return error(fit(log_penalty), held_out)


def plot(best, path):
    logs, grid = np.r_[best, np.linspace(-11, 0, 45)], np.linspace(-3, 3, 200)
    judge = lambda weights: (error(weights, held_out), model(weights, grid))
    errors, curves = jax.device_get(jax.jit(jax.vmap(lambda log: judge(fit(log))))(logs))
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.loglog(np.exp(logs[1:]), errors[1:], "k")
    for label, i in {"too little": 1, "tuned": 0, "too much": -1}.items():
        left.plot(np.exp(logs[i]), errors[i], "o")
        right.plot(grid, curves[i], label=label)
    right.plot(x[train], y[train], "k.")
    left.set(xlabel="penalty", ylabel="validation error")
    right.set(xlabel="x", ylabel="y")
    right.legend()
    figure.savefig(path)


def main(path="ridge.png"):
    best = float(fdiff.argmin(validation_error, -2.0))
    print(f"best penalty {np.exp(best):.5f}")
    plot(best, path)
    return best


if __name__ == "__main__":
    main(*sys.argv[1:])
