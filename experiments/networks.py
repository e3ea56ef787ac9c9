"""The physics-informed network on which Laplacians and Taylor mode are timed."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, DEPTH, BATCH = 128, 4, 1024


def weights(dimension):
    random, sizes = np.random.default_rng(0), [dimension, *[WIDTH] * DEPTH, 1]
    draw = lambda *shape: jnp.asarray(random.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    return [(draw(m, n), draw(n)) for m, n in pairwise(sizes)]


def points(dimension):
    return jnp.asarray(np.random.default_rng(1).normal(size=(BATCH, dimension)), jnp.float32)


def network(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ layers[-1][0] + layers[-1][1])[0]


def loss_gradient(operator):
    """The compiled gradient, in the weights, of the mean square of `operator(network)`."""
    loss = lambda layers, xs: jnp.mean(jax.vmap(operator(partial(network, layers)))(xs) ** 2)
    return jax.jit(jax.grad(loss))


def agree(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(a, b, atol=2e-3 * np.abs(b).max())
