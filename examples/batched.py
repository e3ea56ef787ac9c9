"""Fit thousands of dose-response curves at once, spread over all the devices that JAX finds.

In some assays one dose separates the subjects that respond from those that do not. A steeper curve
then always fits better, so there is no optimum: those lanes fail, and are masked.
Run it with `python -m examples.batched [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fdiff

ASSAYS, SUBJECTS = 4096, 16


def simulate(assays):
    uniform = np.random.default_rng(0).uniform(size=(assays, 2, SUBJECTS))
    doses = 4 * uniform[:, 0] - 2
    return doses, uniform[:, 1] < 1 / (1 + np.exp(-0.5 - 2 * doses))


def fit(doses, responded):
    """The intercept and slope of one assay's logistic curve, and how the solve went."""
    loss = lambda c: optax.sigmoid_binary_cross_entropy(c[0] + c[1] * doses, responded).sum()
    return fdiff.argmin(loss, jnp.zeros(2), max_steps=50, full_output=True)


@jax.jit
def fit_all(doses, responded):
    curves, info = jax.vmap(fit)(doses, responded)
    return curves, info, jnp.mean(curves, axis=0, where=info.converged[:, None])


def plot(curves, info, path):
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    slopes, good = np.asarray(curves)[:, 1], np.asarray(info.converged)
    bins = np.geomspace(0.1, slopes.max(), 60)
    axes.hist(slopes[good], bins, label="converged")
    axes.hist(slopes[~good], bins, alpha=0.7, label="failed (last iterate)")
    axes.set(xscale="log", xlabel="fitted slope", ylabel="assays")
    axes.legend()
    figure.savefig(path)


def main(path="batched.png"):
    devices = jax.devices()
    by_assay = NamedSharding(Mesh(devices, ("assays",)), PartitionSpec("assays"))
    doses, responded = simulate(ASSAYS - ASSAYS % len(devices))  # an equal share for each device
    curves, info, mean = fit_all(*jax.device_put((doses, responded), by_assay))
    print(f"{len(doses)} assays on {len(curves.devices())} {devices[0].platform} device(s)")
    for status, count in zip(*np.unique(info.status, return_counts=True)):
        print(f"{fdiff.Status(status).name}: {count}")
    print("mean of the converged: intercept {:.4f}, slope {:.4f}".format(*mean.tolist()))
    plot(curves, info, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
