"""The gradient descent of the saddle and particle benchmarks, as a differentiable loop."""

import jax
import jax.numpy as jnp

import fdiff

MODES = {"f": "forward", "r": "reverse"}
TOLERANCE = 1e-5


def norm(v):
    return jnp.sqrt(sum(entry * entry for entry in v))


def descend(f, x, mode, ad=fdiff):
    """Minimise `f` from the tuple `x`; return the point and the value there.

    The step size doubles after ten good steps and halves after a bad one. `ad` supplies `grad`,
    which is taken in `mode`, and `while_loop`.
    """
    gradient = ad.grad(f, mode=mode)

    def going(state):
        _, _, slope, size, _ = state
        return (norm(slope) > TOLERANCE) & (size * norm(slope) > TOLERANCE)

    def step(state):
        x, value, slope, size, count = state
        trial = tuple(entry - size * g for entry, g in zip(x, slope))
        lower = f(trial)
        accept = lambda: (
            (trial, lower, gradient(trial), jnp.where(count == 9, 2 * size, size), (count + 1) % 10)
        )
        reject = lambda: (x, value, slope, size / 2, 0)
        return jax.lax.cond(lower < value, accept, reject)

    return ad.while_loop(going, step, (x, f(x), gradient(x), 1e-5, 0))[:2]
