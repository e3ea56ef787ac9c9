"""Recover how diffusivity varies along a habitat, from noisy counts of a spreading population."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import least_squares

import fdiff

TIMES = np.linspace(0, 4, 9)
GROWTH, NOISE, KNOTS = 1.0, 0.005, 21
# The prior: neighbouring slopes of the logarithm differ by about this much from knot to knot.
ROUGHNESS = 0.25


def truth(x):
    return 0.04 * (1 - 0.8 * np.exp(-(((x - 0.45) / 0.12) ** 2)))


def density(diffusivity):
    """Fisher's equation with closed ends. `diffusivity` is given between the cells."""
    cells = len(diffusivity) + 1

    def spread(u, t):
        flux = jnp.pad(diffusivity * jnp.diff(u), 1) * cells**2
        return jnp.diff(flux) + GROWTH * u * (1 - u)

    x = (np.arange(cells) + 0.5) / cells
    return fdiff.odeint(spread, np.exp(-((x / 0.15) ** 2)), TIMES, method="stiff")


def between_cells(logs, cells):
    return jnp.exp(jnp.interp(np.arange(1, cells) / cells, np.linspace(0, 1, KNOTS), logs))


def fit(counts, cells):
    def residual(logs):
        seen = density(between_cells(logs, cells))[1:, :: cells // counts.shape[1]]
        return jnp.append((seen - counts) / NOISE, jnp.diff(logs, 2) / ROUGHNESS)

    start, slopes = np.full(KNOTS, np.log(0.02)), jax.jit(fdiff.jacobian(residual))
    return least_squares(jax.jit(residual), start, slopes, ftol=1e-4).x


def main(plot="habitat.png", cells=400):
    faces = np.arange(1, cells) / cells
    clean = density(truth(faces))[1:, :: cells // 40]
    counts = clean + NOISE * np.random.default_rng(0).normal(size=clean.shape)
    found = between_cells(fit(counts, cells), cells)
    error = float(np.median(np.abs(found / truth(faces) - 1)))
    print(f"median error of the diffusivity: {error:.1%}")
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    x = (np.arange(cells) + 0.5) / cells
    left.plot(x, density(found)[1:].T, linewidth=1)
    left.set_prop_cycle(None)
    left.plot(x[:: cells // 40], counts.T, ".", markersize=3)
    left.set(xlabel="position", ylabel="density", title="Counts and the fitted model")
    right.plot(faces, truth(faces), "k--", label="true")
    right.plot(faces, found, label="recovered")
    right.set(xlabel="position", title="Diffusivity", ylim=0)
    right.legend()
    figure.savefig(plot)
    return error


if __name__ == "__main__":
    main(*sys.argv[1:])
