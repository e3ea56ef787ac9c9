"""Move a cloud of points onto a ring by the gradient of a Sinkhorn loss, at ε = 0.01.

Adding a constant to the potential changes no plan, so the fixed points form a family.
Run it with `python -m examples.sinkhorn`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import fdiff

EPSILON = 0.01


def transport_cost(x, y):
    """The mean squared distance under the entropic plan between two clouds of equal weights."""
    cost = ((x[:, None] - y) ** 2).sum(-1)

    def other(f, cost):
        return -EPSILON * jax.nn.logsumexp((f[:, None] - cost) / EPSILON, 0, b=1 / len(f))

    f = fdiff.fixed_point(lambda f: other(other(f, cost), cost.T), 0 * x[:, 0], isolated=False)
    return (jnp.exp((f[:, None] + other(f, cost) - cost) / EPSILON) * cost).mean()


def clouds(n):
    angles = 2 * np.pi * np.arange(n) / n
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return jnp.asarray(np.random.default_rng(0).uniform(size=(n, 2))), jnp.asarray(0.5 + 0.4 * ring)


def main(n=200, steps=20):
    (x, ring), history = clouds(n), []
    both = fdiff.checked(jax.jit(jax.value_and_grad(transport_cost)))
    for _ in range(steps):
        value, slope = both(x, ring)
        x = x - 0.1 * n * slope
        history.append(float(value))
    print(f"transport cost from {history[0]:.4f} to {history[-1]:.4f}")
    return history


if __name__ == "__main__":
    main()
