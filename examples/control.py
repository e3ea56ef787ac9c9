"""Learn the cost weights of a model-predictive controller from an expert's actions.

Run it with `python -m examples.control [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

STEP, HORIZON, TOP_SPEED = 0.25, 10, 1.0
EXPERT = np.array([0.3, 0.1])


def advance(state, force):
    """A cart with quadratic drag."""
    place, speed = state
    speed += STEP * (force - 0.2 * speed * jnp.sqrt(speed**2 + 0.01))
    return (jnp.array([place + STEP * speed, speed]),) * 2


def path(state, forces):
    return jax.lax.scan(advance, state, forces)[1].T


def cost(weights, state, forces):
    places, speeds = path(state, forces)
    return (places**2 + weights[0] * speeds**2 + weights[1] * forces**2).sum()


def speeding(state, forces):
    return path(state, forces)[1] ** 2 - TOP_SPEED**2


def plan(weights, state):
    limits = {"bounds": (-2, 2), "ineq": lambda forces: speeding(state, forces)}
    return fdiff.argmin(lambda forces: cost(weights, state, forces), jnp.zeros(HORIZON), **limits)


@jax.jit
def drive(weights):
    """The states and actions of the closed loop, which plans anew at each step."""

    def act(state, _):
        force = plan(weights, state)[0]
        return advance(state, force)[0], (state, force)

    return jax.lax.scan(act, jnp.array([-2.5, 0.0]), length=20)[1]


def main(plot="control.png"):
    states, actions = drive(jnp.asarray(EXPERT))
    acts = lambda logs: jax.vmap(lambda state: plan(jnp.exp(logs), state)[0])(states)
    learnt = jnp.exp(fdiff.least_squares(lambda logs: acts(logs) - actions, jnp.zeros(2)))
    print(f"weights of speed and force: {learnt}, the expert's {EXPERT}")
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    runs = {"first guess": (np.ones(2), "C1:"), "expert": (EXPERT, "k."), "learnt": (learnt, "C0")}
    for label, (weights, style) in runs.items():
        visited, forces = drive(jnp.asarray(weights))
        for axis, name, values in zip(axes, ("speed", "force"), (visited[:, 1], forces)):
            axis.plot(STEP * np.arange(len(values)), values, style, label=label)
            axis.set(xlabel="time", ylabel=name)
    axes[1].legend()
    figure.savefig(plot)
    return learnt, states, actions


if __name__ == "__main__":
    main(*sys.argv[1:])
