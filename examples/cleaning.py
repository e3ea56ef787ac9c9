"""Data hyper-cleaning: learn a weight for each training row, so that wrong labels cease to count.

A network is trained on the weighted rows, and a clean validation loss is differentiated through
that training. Run it with `python -m examples.cleaning`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import fdiff


def logits(w, pixels):
    return jnp.tanh(pixels @ w["in"] + w["bias"]) @ w["out"]


def losses(w, pixels, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(w, pixels), labels)


def main(rows=500, rounds=30):
    rng, digits = np.random.default_rng(0), load_digits()
    parts = np.split(rng.permutation(len(digits.target)), [rows, 2 * rows])
    train, valid, test = ((jnp.asarray(digits.data[i] / 16), digits.target[i]) for i in parts)
    wrong = rng.uniform(size=rows) < 0.4
    train = train[0], (train[1] + wrong * rng.integers(1, 10, rows)) % 10
    shapes = {"in": (64, 16), "bias": (16,), "out": (16, 10)}
    w = {name: jnp.asarray(rng.normal(size=shape) / 8) for name, shape in shapes.items()}

    def validation(scores, start):
        weighted = lambda w: (jax.nn.sigmoid(scores) * losses(w, *train)).mean()
        loss = lambda w: weighted(w) + 1e-3 * optax.tree.norm(w, squared=True)
        budget = {"method": optax.adam(0.02), "max_steps": 100, "check": False}
        w = fdiff.argmin(loss, start, linear_solve=fdiff.truncated(20, damping=1e-2), **budget)
        return losses(w, *valid).mean(), w

    scores, adam, accuracies = jnp.zeros(rows), optax.adam(0.3), []
    gradient, state = jax.jit(jax.grad(validation, has_aux=True)), adam.init(scores)
    for _ in range(rounds):
        slope, w = gradient(scores, w)
        updates, state = adam.update(slope, state)
        scores = scores + updates
        accuracies.append(float((logits(w, test[0]).argmax(1) == test[1]).mean()))
    caught = float((scores[wrong] < 0).mean())
    print(f"test accuracy from {accuracies[0]:.1%} to {accuracies[-1]:.1%}")
    print(f"{caught:.0%} of the wrong labels lost weight")
    return accuracies, caught


if __name__ == "__main__":
    main()
