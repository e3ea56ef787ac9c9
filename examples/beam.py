"""Find the stiffest beam that uses half of the material: the MBB beam of topology optimisation.

The right half of the beam is 60 by 20 square finite elements, each with a density. A step takes the
gradient of the compliance through one sparse solve, and updates the densities by the optimality
criterion. The arithmetic is float32. Run it with `python -m examples.beam [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.experimental.sparse import BCOO
from jax.scipy.signal import convolve2d

import fdiff

WIDTH, HEIGHT, VOLUME, PENALTY, POISSON = 60, 20, 0.5, 3, 0.3
# The stiffness of void, the radius of the density filter, and the most that a step moves a density.
VOID, RADIUS, MOVE = 1e-9, 2.4, 0.2


def element_stiffness():
    """Of a bilinear square in plane stress, by Gauss's rule. Corners go anticlockwise."""
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    law = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    total = np.zeros((8, 8))
    for point in corners / 3**0.5:
        dx, dy = (corners * (1 + corners * point)[:, ::-1] / 4).T
        strain = np.stack([np.c_[dx, 0 * dx], np.c_[0 * dy, dy], np.c_[dy, dx]]).reshape(3, 8)
        total += strain.T @ law @ strain
    return total


# The element's matrix is this unit times whole numbers. Those are exact in float32, where the
# rounded matrix would resist a rigid motion, enough to change the compliance by 0.3%.
UNIT = 1 / (240 * (1 - POISSON**2))
element = np.round(element_stiffness() / UNIT).ravel()


# Nodes are numbered by height and then from left to right, and each has two displacements.
nodes = np.arange((HEIGHT + 1) * (WIDTH + 1)).reshape(HEIGHT + 1, WIDTH + 1)
corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
freedoms = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
# The left edge is the plane of symmetry, and the lower right corner rests on a roller.
free = np.setdiff1d(np.arange(2 * nodes.size), [*2 * nodes[:, 0], 2 * nodes[0, -1] + 1])
load = np.where(free == 2 * nodes[-1, 0] + 1, -1.0, 0.0)
# Entries in one place add up. A fixed displacement is numbered out of range, which drops its own.
numbers = np.full(2 * nodes.size, len(free))
numbers[free] = np.arange(len(free))
places = np.stack([numbers[freedoms].repeat(8, 1), np.tile(numbers[freedoms], 8)], -1).reshape(
    -1, 2
)


def compliance(density):
    modulus = VOID + (1 - VOID) * density.reshape(-1, 1) ** PENALTY
    stiffness = BCOO(((modulus * element).ravel(), places), shape=(len(free), len(free)))
    return jnp.sum(load * fdiff.linalg.solve(stiffness, load)) / UNIT


def filtered(design):
    """Each density is a weighted mean of the design around it, which rules out checkerboards."""
    weights = np.maximum(RADIUS - np.hypot(*np.mgrid[-2:3, -2:3]), 0)
    blurred = lambda x: convolve2d(x, weights, "same", precision="highest")
    return blurred(design) / blurred(jnp.ones_like(design))


@jax.jit
def step(design):
    value, slope = fdiff.value_and_grad(lambda x: compliance(filtered(x)))(design)
    volume = lambda x: filtered(x).sum()
    gain = jnp.sqrt(jnp.maximum(-slope, 0) / fdiff.grad(volume)(design))
    lower, upper = jnp.maximum(design - MOVE, 0), jnp.minimum(design + MOVE, 1)
    updated = lambda log_price: jnp.clip(design * gain * jnp.exp(-log_price), lower, upper)
    excess = lambda log_price: volume(updated(log_price)) / design.size - VOLUME
    return updated(fdiff.root(excess, 0.0, bounds=(-20, 20))), value


def plot(density, path):
    figure, axes = plt.subplots(figsize=(7, 1.4), layout="constrained")
    axes.imshow(np.c_[density[:, ::-1], density], cmap="gray_r", origin="lower", vmin=0, vmax=1)
    axes.set_axis_off()
    figure.savefig(path)


def main(path="beam.png"):
    design, history = jnp.full((HEIGHT, WIDTH), VOLUME), []
    for _ in range(100):
        design, value = step(design)
        history.append(float(value))
    print(f"compliance {history[0]:.0f} at first, and {history[-1]:.0f} after {len(history)} steps")
    plot(density := np.asarray(filtered(design)), path)
    return density, history


if __name__ == "__main__":
    main(*sys.argv[1:])
