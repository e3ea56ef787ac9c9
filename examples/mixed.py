"""Fit Poisson counts with correlated random effects, by the Laplace approximation.

One model has 2,000 effects in an AR(1) series, and the other a field on a 50 by 50 grid. Each is
only a joint density: fdiff finds the sparse Hessian in the effects. The standard errors come from
the Hessian of the approximate likelihood. The arithmetic is float32.
Run it with `python -m examples.mixed [PLOT.png]`.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff


class Model(NamedTuple):
    # `(effects, parameters) ->` half the quadratic form of the effects' precision matrix.
    energy: Callable
    # The parameters that the counts were drawn with. The first is the mean's logarithm.
    truth: dict[str, float]
    effects: np.ndarray
    counts: np.ndarray


def series(rng, size=2000, scale=0.4, correlation=0.8):
    def energy(u, p):
        phi = jnp.tanh(p[2])
        shocks = jnp.append(u[0] * jnp.sqrt(1 - phi**2), u[1:] - phi * u[:-1])
        return jnp.sum(shocks**2) * jnp.exp(-2 * p[1]) / 2

    u = rng.normal(size=size) * scale
    u[0] /= np.sqrt(1 - correlation**2)
    for t in range(1, size):
        u[t] += correlation * u[t - 1]
    truth = {
        "log mean": 1,
        "log scale": np.log(scale),
        "atanh correlation": np.arctanh(correlation),
    }
    return Model(energy, truth, u, rng.poisson(np.exp(1 + u)))


def field(rng, side=50, scale=0.8, reach=3.0):
    def energy(u, p):
        roughness = jnp.sum(jnp.diff(u, axis=0) ** 2) + jnp.sum(jnp.diff(u, axis=1) ** 2)
        return (roughness + jnp.sum(u**2) * jnp.exp(-2 * p[2])) * jnp.exp(-2 * p[1]) / 2

    steps = np.diff(np.eye(side), axis=0)
    values, waves = np.linalg.eigh(steps.T @ steps)
    sizes = scale / np.sqrt(values[:, None] + values + reach**-2)
    u = waves @ (sizes * rng.normal(size=(side, side))) @ waves.T
    truth = {"log mean": 1, "log scale": np.log(scale), "log reach": np.log(reach)}
    return Model(energy, truth, u, rng.poisson(np.exp(1 + u)))


def laplace(model, p):
    """Minus the log-likelihood with the effects integrated out, and the most likely effects."""
    prior = lambda u: model.energy(u, p)
    joint = lambda u: prior(u) + jnp.sum(jnp.exp(p[0] + u) - model.counts * (p[0] + u))
    mode = fdiff.argmin(joint, jnp.zeros(model.counts.shape), method="newton-sparse")
    logdet = lambda f: fdiff.linalg.logdet(fdiff.sparse_hessian(f)(mode))
    return joint(mode) + (logdet(joint) - logdet(prior)) / 2, mode


def fit(model):
    """The estimates, their standard errors, and the effects."""
    best = fdiff.argmin(lambda p: laplace(model, p)[0], jnp.array([0.5, -0.5, 0.5]))
    information, mode = jax.jit(jax.hessian(lambda p: laplace(model, p), has_aux=True))(best)
    return np.asarray(best), np.sqrt(np.linalg.inv(information).diagonal()), np.asarray(mode)


def plot(models, fits, path):
    figure, (line, *maps) = plt.subplots(
        1, 3, figsize=(9, 2.6), width_ratios=[2, 1, 1], layout="constrained"
    )
    (log_mean, *_), _, effects = fits["series"]
    line.plot(models["series"].counts[:150], ".", color="grey", label="counts")
    line.plot(np.exp(log_mean + effects[:150]), "k", label="fitted mean")
    line.set(xlabel="time")
    line.legend(frameon=False)
    for axes, u, title in zip(
        maps, (models["field"].effects, fits["field"][2]), ("true", "fitted")
    ):
        axes.imshow(u, cmap="RdBu_r", vmin=-1.5, vmax=1.5)
        axes.set(title=f"{title} field", xticks=[], yticks=[])
    figure.savefig(path)


def main(path="mixed.png"):
    rng = np.random.default_rng(0)
    models = {"series": series(rng), "field": field(rng)}
    fits = {name: fit(model) for name, model in models.items()}
    for name, model in models.items():
        for (parameter, truth), best, error in zip(model.truth.items(), *fits[name][:2]):
            print(f"{name}, {parameter}: {best:.3f} ± {error:.3f} (drawn with {truth:.3f})")
    plot(models, fits, path)
    return models, fits


if __name__ == "__main__":
    main(*sys.argv[1:])
