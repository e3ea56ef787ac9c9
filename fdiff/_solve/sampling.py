"""A function with its slopes and draws of its rounding error, all by one pass through it."""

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
    """`(z, tangents) ->` rows: `f(z)`, its Jacobian times each tangent, and draws of its error."""

    def sample(z: Array, tangents: Array) -> Array:
        noises = np.pad(pools(draws, z.dtype), ((len(tangents), 0), (0, 0)))
        moves = jnp.pad(tangents, ((0, draws), (0, 0)))
        pool = jnp.zeros_like(z, shape=noises.shape[1:])
        r, pushed = problem.along(lambda z, pool: shaken(f, pool, z), (z, pool), (moves, noises))
        return jnp.concatenate([r[None], pushed])

    return sample


def vector_sampler(problem: Problem, f: Closure) -> Callable[[Vector, Vector, Any], tuple]:
    """`(z, tangents, noises) -> (f(z), rows)`, for `Vector`s.

    Each row is the Jacobian times a tangent, plus the draw of error for that row of `noises`.
    """

    def sample(z: Vector, tangents: Vector, noises: Any) -> tuple[Vector, Vector]:
        pool = jnp.zeros(noises.shape[1:], z.dtype)
        return problem.along(lambda z, pool: shaken(f, pool, z), (z, pool), (tangents, noises))

    return sample


def with_noise(problem: Problem, f: Closure, x: Vector, draws: int) -> tuple[Vector, Vector]:
    """`f(x)`, and the size of its rounding error."""
    still = x.map(lambda x: jnp.stack([x * 0] * draws))
    r, rows = vector_sampler(problem, f)(x, still, pools(draws, x.dtype))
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
