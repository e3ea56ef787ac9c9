"""How long does a particle take to diffuse out of a trap, in ten dimensions?

The mean time `u(x)` from a start `x` in the unit ball obeys `Δu - STIFFNESS x·∇u = -1`, and is zero
on the sphere. No grid is possible, so a network is trained on the equation at random points. It is
not told that the answer depends on the radius alone, which gives a check by quadrature.
Run it with `python -m examples.escape [PLOT.png]`.
"""

import sys
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import fdiff

DIMENSION, STIFFNESS, BATCH, STEPS = 10, 6.0, 128, 1500


def mean_time(layers, x):
    h = x
    for weights, bias in layers[:-1]:
        h = jnp.tanh(h @ weights + bias)
    weights, bias = layers[-1]
    return (1 - x @ x) * (h @ weights + bias)[0] / DIMENSION


def imbalance(layers, x):
    u = partial(mean_time, layers)
    return fdiff.laplacian(u)(x) - STIFFNESS * fdiff.jvp_J(u)(x, x)[1] + 1


def points(key, count):
    """Evenly spread over the radius. Nearly all of the ball's volume is close to the sphere."""
    first, second = jax.random.split(key)
    x = jax.random.normal(first, (count, DIMENSION))
    return x / jnp.linalg.norm(x, axis=1, keepdims=True) * jax.random.uniform(second, (count, 1))


@jax.jit
def train(layers):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
    loss = lambda layers, xs: jnp.mean(jax.vmap(partial(imbalance, layers))(xs) ** 2)

    def step(carry, key):
        layers, state = carry
        value, slopes = fdiff.value_and_grad(loss)(layers, points(key, BATCH))
        updates, state = optimizer.update(slopes, state)
        return (optax.apply_updates(layers, updates), state), value

    keys = jax.random.split(jax.random.key(0), STEPS)
    (layers, _), history = jax.lax.scan(step, (layers, optimizer.init(layers)), keys)
    return layers, history


def by_quadrature(radius):
    density = lambda s, t: t ** (DIMENSION - 1) * jnp.exp(STIFFNESS * s * s * (1 - t * t) / 2)
    return fdiff.quad(lambda s: s * fdiff.quad(partial(density, s), 0, 1), radius, 1)


def plot(radii, times, history, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(radii, times, ".", label="network, at random points")
    left.plot(grid := np.linspace(0, 1, 30), jax.vmap(by_quadrature)(grid), label="quadrature")
    left.set(xlabel="starting radius", ylabel="mean time to escape")
    left.legend()
    right.semilogy(history)
    right.set(xlabel="step", ylabel="mean squared imbalance")
    figure.savefig(path)


def main(path="escape.png"):
    rng, sizes = np.random.default_rng(0), pairwise([DIMENSION, 32, 32, 1])
    start = [(rng.normal(size=(m, n)) / m**0.5, rng.normal(size=n) / 2) for m, n in sizes]
    layers, history = train(start)
    xs = points(jax.random.key(1), 200)
    radii, times = np.linalg.norm(xs, axis=1), jax.vmap(partial(mean_time, layers))(xs)
    print(f"mean time from the centre: {mean_time(layers, jnp.zeros(DIMENSION)):.4f}")
    if path:
        plot(radii, times, history, path)
    return radii, times


if __name__ == "__main__":
    main(*sys.argv[1:])
