"""Train an equilibrium classifier, as an equinox module, on scikit-learn's digits.

Training does not keep the layer a contraction, so it runs on a budget. The trained model is then
judged at checked equilibria. Run it with `python -m examples.equilibrium`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import fdiff

BUDGET = {"method": "iterate", "max_steps": 20, "check": False, "linear_solve": fdiff.truncated(5)}
BATCH, HELD_OUT = 64, 300


class Classifier(eqx.Module):
    inject: eqx.nn.Linear
    recur: eqx.nn.Linear
    read: eqx.nn.Linear

    def __init__(self, width, key):
        sizes = (64, width), (width, width), (width, 10)
        layers = [eqx.nn.Linear(*size, key=k) for size, k in zip(sizes, jax.random.split(key, 3))]
        self.inject, self.recur, self.read = layers

    def __call__(self, pixels, **options):
        drive = self.inject(pixels)
        layer = lambda z: jnp.tanh(self.recur(z) + drive)
        return self.read(fdiff.fixed_point(layer, jnp.zeros_like(drive), **options))


def main(steps=600, width=48):
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.target))
    pixels, labels = jnp.asarray(digits.data[order] / 16), digits.target[order]
    model, adam = Classifier(width, jax.random.key(0)), optax.adam(5e-3)

    @jax.jit
    def step(model, state, pixels, labels):
        logits = lambda model: jax.vmap(lambda x: model(x, **BUDGET))(pixels)
        loss = lambda m: optax.softmax_cross_entropy_with_integer_labels(logits(m), labels).mean()
        updates, state = adam.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, updates), state

    state = adam.init(model)
    for rows in rng.integers(HELD_OUT, len(labels), size=(steps, BATCH)):
        model, state = step(model, state, pixels[rows], labels[rows])
    logits = fdiff.checked(jax.jit(jax.vmap(lambda x: model(x))))(pixels[:HELD_OUT])
    accuracy = float((logits.argmax(1) == labels[:HELD_OUT]).mean())
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
