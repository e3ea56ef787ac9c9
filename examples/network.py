"""Train a neural network with optax, on a few measurements of a spring and on its equation.

The loss holds the network's derivatives in time, so its gradient is a nested derivative.
Run it with `python -m examples.network [PLOT.png]`.
"""

import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import fdiff

DAMPING, STIFFNESS = 0.4, 4.0
STEPS = 5000
measured_at = np.array([0.0, 0.4, 0.8, 1.2, 1.6])
measured = np.array([1.0, 0.712, 0.064, -0.521, -0.728])
times = np.linspace(0, 6, 60)


def random_layers(sizes):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(m, n)) / m**0.5, rng.normal(size=n)) for m, n in pairwise(sizes)]


def network(layers, t):
    h = jnp.atleast_1d(t - times.mean())
    for weights, bias in layers[:-1]:
        h = jnp.tanh(h @ weights + bias)
    weights, bias = layers[-1]
    return (h @ weights + bias)[0]


predict = jax.vmap(network, (None, 0))


def loss(layers, trust_in_equation):
    x = lambda t: network(layers, t)
    imbalance = lambda t: fdiff.D(x, order=2)(t) + DAMPING * fdiff.D(x)(t) + STIFFNESS * x(t)
    misfit = jnp.mean((predict(layers, measured_at) - measured) ** 2)
    return misfit + trust_in_equation * jnp.mean(jax.vmap(imbalance)(times) ** 2)


@jax.jit
def train(layers, trust_in_equation):
    """The trained network's positions at `times`, and the loss at each step."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))

    def step(carry, _):
        layers, state = carry
        value, slopes = fdiff.value_and_grad(loss)(layers, trust_in_equation)
        updates, state = optimizer.update(slopes, state)
        return (optax.apply_updates(layers, updates), state), value

    (layers, _), history = jax.lax.scan(step, (layers, optimizer.init(layers)), length=STEPS)
    return predict(layers, times), history


def plot(runs, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    for label, (positions, history) in runs.items():
        left.plot(times, positions)
        right.semilogy(history, label=label)
    left.plot(measured_at, measured, "ko")
    left.set(xlabel="time", ylabel="position")
    right.set(xlabel="step", ylabel="loss")
    right.legend()
    figure.savefig(path)


def main(path="network.png"):
    start = random_layers([1, 16, 16, 1])
    runs = jax.device_get({"data alone": train(start, 0.0), "data and equation": train(start, 0.1)})
    for label, (positions, history) in runs.items():
        print(f"{label}: loss {history[-1]:.1e}, position at t = 6: {positions[-1]:.3f}")
    plot(runs, path)
    return runs


if __name__ == "__main__":
    main(*sys.argv[1:])
