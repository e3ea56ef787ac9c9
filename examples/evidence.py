"""Tune a logistic regression's prior by the Laplace evidence, with no held-out data.

The features are raw, with sizes from 0.001 to 4,000, and the arithmetic is float32.
Run it with `python -m examples.evidence [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer

import fdiff

features, labels = load_breast_cancer(return_X_y=True)
signed = features * (2 * labels - 1)[:, None]
size = features.shape[1]


def margins(weights):
    # A solver asks for full precision by itself, but the evidence also uses this outside one.
    return jnp.matmul(signed, weights, precision="highest")


def loss(weights, log_precision):
    penalty = jnp.exp(log_precision) * jnp.sum(weights**2) / 2
    return jnp.sum(jax.nn.softplus(-margins(weights))) + penalty


def half_log_determinant(weights, log_precision):
    """Of the loss's Hessian, `root.T @ root`. Forming that would square the condition number."""
    margin = margins(weights)
    # The square root of p (1 - p), with no overflow where the model is sure.
    doubt = jnp.exp(-margin / 2 - jax.nn.softplus(-margin))
    root = jnp.vstack([doubt[:, None] * signed, jnp.exp(log_precision / 2) * jnp.eye(size)])
    return jnp.sum(jnp.log(jnp.abs(jnp.diag(jnp.linalg.qr(root, mode="r")))))


def log_evidence(log_precision):
    weights = fdiff.argmin(lambda weights: loss(weights, log_precision), jnp.zeros(size))
    volume = size * log_precision / 2 - half_log_determinant(weights, log_precision)
    return volume - loss(weights, log_precision)


def plot(best, path):
    logs = np.r_[best, np.linspace(-6, 4, 31)]
    values = jax.jit(jax.vmap(log_evidence))(logs)
    figure, axes = plt.subplots(figsize=(4, 3), layout="constrained")
    axes.semilogx(np.exp(logs[1:]), values[1:], "k")
    axes.plot(np.exp(best), values[0], "o")
    axes.set(xlabel="precision of the prior", ylabel="log evidence")
    figure.savefig(path)


def main(path="evidence.png"):
    slope = float(fdiff.grad(log_evidence)(0.0))
    best = float(fdiff.argmax(log_evidence, 0.0))
    print(f"slope of the log evidence at precision 1: {slope:.4f}")
    print(f"best precision {np.exp(best):.4f}")
    plot(best, path)
    return slope, best


if __name__ == "__main__":
    main(*sys.argv[1:])
