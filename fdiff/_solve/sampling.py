"""A function's value, directional derivatives and samples of its rounding error, in one pass."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._jaxpr.rounding import pools, shaken
from fdiff._jaxpr.simplify import simplified
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem
from fdiff._tracing.closures import Closure


def sampler(problem: Problem, f: Closure, draws: int) -> Callable[[Array, Array], Array]:
    """`(z, tangents) ->` rows: `f(z)`, its Jacobian times each tangent, and draws of its error.

    The first draws, one for each tangent, are smooth in `z`.
    """

    def sample(z: Array, tangents: Array) -> Array:
        smooth = min(len(tangents), draws - 1)
        noises = np.pad(pools(draws, z.dtype, smooth), ((len(tangents), 0), (0, 0)))
        r, rows = sampled(problem, f, z, jnp.pad(tangents, ((0, draws), (0, 0))), noises)
        return jnp.concatenate([r[None], rows])

    return sample


def sampled(problem: Problem, f: Closure, z: Any, tangents: Any, noises: Any) -> tuple:
    """`f(z)`, and rows: its Jacobian times each tangent, plus the error for that row of noises."""
    pool = jnp.zeros(noises.shape[1:], z.dtype)
    return problem.along(lambda z, pool: shaken(f, pool, z), (z, pool), (tangents, noises))


def with_noise(problem: Problem, f: Closure, x: Vector, draws: int) -> tuple[Vector, Vector]:
    """`f(x)`, and the size of its rounding error."""
    still = x.map(lambda x: jnp.stack([x * 0] * draws))
    r, rows = sampled(problem, f, x, still, pools(draws, x.dtype))
    return r, rows.map(lambda rows: abs(rows).max(0))


def scalar_sampler(problem: Problem, f: Closure, draws: int) -> Callable[[Array], tuple]:
    """For `f(x) -> (r, value)`: `x -> (r, its slope, its typical error, value)`.

    Each draw is a pass of its own with literal numbers, so that the code stays scalar.
    """

    def sample(x: Array) -> tuple:
        def along(g: Callable, *rows: Any) -> tuple:
            return problem.along(g, (x, *rows[1:]), rows, batched=False)

        (r, value), (slope, _) = along(f, x.dtype.type(1))
        noisy = lambda x, pool: shaken(f, pool, x)[0]
        noise = [lax.abs(along(noisy, x.dtype.type(0), p)[1]) for p in pools(draws, x.dtype)]
        return r, slope, sum(noise) * (1 / draws), value

    return lambda x: simplified(sample, x)
