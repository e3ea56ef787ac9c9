"""Shape a strut of given area for the least skin friction, by optimising through a flow solver.

Control points give a spline, the spline a grid, and finite elements on that grid the potential flow
of a unit stream. The flow is symmetric about both axes, so one quadrant is enough.
Run it with `python -m examples.design [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize

import fdiff

knots = np.linspace(0, np.pi / 2, 5)
angles = np.linspace(0, np.pi / 2, 25)  # from the tip to the shoulder
distances = 0.5 * (np.geomspace(1, 100, 40) - 1)  # of the grid's rings from the body
spline = CubicSpline(knots, np.eye(knots.size), bc_type=("natural", "clamped"))(angles)
CIRCLE = np.log(np.diff(np.sin(knots)))


def outline(shape):
    """The spline through the tip and four control points, scaled to enclose an area of pi.

    `shape` is the logarithm of each point's rise above the one before: a dip could fold the grid.
    """
    x, y = np.cos(angles), spline[:, 1:] @ jnp.cumsum(jnp.exp(shape))
    scale = jnp.sqrt(np.pi / (-4 * jnp.trapezoid(y, x)))
    return scale * x, scale * y


def grid(x, y):
    return x + np.outer(distances, np.cos(angles)), y + np.outer(distances, np.sin(angles))


def kinetic_energy(potential, x, y):
    """Of a potential that is linear on each of the two triangles of every cell."""

    def half_of_the_cells(nodes):
        (dx, dy, dp), (ex, ey, ep) = (
            nodes[:, 1:, :-1] - nodes[:, :-1, :-1],
            nodes[:, :-1, 1:] - nodes[:, :-1, :-1],
        )
        return jnp.sum(((dp * ey - ep * dy) ** 2 + (ep * dx - dp * ex) ** 2) / (dx * ey - ex * dy))

    nodes = jnp.stack([x, y, potential])
    return (half_of_the_cells(nodes) + half_of_the_cells(nodes[:, ::-1, ::-1])) / 4


def flow(x, y):
    """Solve Laplace's equation. Where the potential is left free, no flow crosses the boundary."""
    whole = lambda free: x.at[:-1, :-1].set(free)  # equal to x far away and on the vertical axis
    energy = lambda free: kinetic_energy(whole(free), x, y)
    return whole(fdiff.argmin(energy, x[:-1, :-1], method="newton-sparse"))


def friction(shape):
    """The integral of the squared speed over the whole surface, and the flow behind it."""
    x, y = grid(*outline(shape))
    potential = flow(x, y)
    lengths = jnp.hypot(jnp.diff(x[0]), jnp.diff(y[0]))
    speeds = jnp.diff(potential[0]) / lengths
    return 4 * jnp.sum(speeds**2 * lengths), (x, y, potential)


evaluate = fdiff.checked(jax.jit(fdiff.value_and_grad(friction, has_aux=True)))


def cost_and_gradient(shape):
    (cost, _), gradient = evaluate(shape)
    return float(cost), np.asarray(gradient)


def plot(flows, path):
    figure, panels = plt.subplots(1, 2, figsize=(8, 2.7), sharey=True, layout="constrained")
    levels, at_knots = np.arange(0.2, 4, 0.3), np.s_[0, :: angles.size // (knots.size - 1)]
    for axes, (label, (_, (x, y, potential))) in zip(panels, flows.items()):
        for i, j in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            axes.contour(i * x, j * y, potential, levels, colors="C0", linewidths=0.6)
            axes.fill_between(i * x[0], j * y[0], color="0.8")
        axes.plot(x[at_knots], y[at_knots], "o", color="C1", markersize=4)
        axes.set(title=label, xlim=(-2.7, 2.7), ylim=(-1.6, 1.6), aspect="equal")
    figure.savefig(path)


def main(path="design.png"):
    best = minimize(cost_and_gradient, CIRCLE, jac=True, method="L-BFGS-B")
    if not best.success:
        raise RuntimeError(best.message)
    flows = {"start": evaluate(CIRCLE)[0], "optimum": evaluate(best.x)[0]}
    for label, (cost, (x, y, _)) in flows.items():
        print(f"{label}: friction {cost:.4f}, {2 * x[0, 0]:.3f} long, {2 * y[0, -1]:.3f} thick")
    plot(flows, path)
    return flows


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:])
