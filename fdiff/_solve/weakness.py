"""What a failed solve's Jacobian says of its unknowns. It runs on the host, for a message."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem

# A larger matrix would keep the user waiting for a message.
_MOST_ENTRIES = 2000**2
# The scaling also uses the Jacobian this far away, relative to `1 + |x|`, to reveal flatness.
_AROUND = 0.01
# Singular values within this factor of the least, or of rounding, are all weak.
_WEAK = 30
# A message names the unknowns with this fraction of the largest weight, up to this many.
_SHARE, _NAMED = 0.1, 4


class Weakness(NamedTuple):
    # The condition number after equilibration; for least squares, that of the residuals' Jacobian.
    condition: float
    # The unknowns that are least determined, in words.
    unknowns: str
    # Whether `f` has next to no slope along them here, but has one nearby.
    flat: bool


def weakness(problem: Problem, x: Vector, eps: float) -> Weakness | None:
    rows = problem.f.result.size + problem.multipliers.size + x.size
    if rows * x.size > 2 * _MOST_ENTRIES or problem.prox or problem.is_complementarity:
        return None
    beside = problem.box.clip(x + (abs(x) + 1) * x.scattered() * _AROUND)
    jacobian = jax.jit(_jacobian)
    here, there = (np.asarray(jacobian(problem, x, point), float) for point in (x, beside))
    if not np.isfinite(here).all():
        return None
    free = np.ones(x.size, bool)
    if problem.minimises and not problem.box.absent:
        free = ~np.asarray(problem.box.on(x).ravel())
    if not free.any():
        return None
    here, sizes = here[:, free], np.fmax(abs(here), np.nan_to_num(abs(there), posinf=0))[:, free]
    values, vectors = _spectrum(here, sizes, problem.kind == "squares")
    weights = np.zeros(x.size)
    weights[free] = (vectors[values <= _WEAK * max(values[-1], eps)] ** 2).sum(0)
    own = _spectrum(here, abs(here), problem.kind == "squares")[0]
    nearby = _spectrum(np.nan_to_num(there, posinf=0, neginf=0)[:, free], sizes, False)[0]
    condition = own[0] / own[-1] if own[-1] else np.inf
    flat = not sizes.any(0).all() or values[-1] * _WEAK < nearby[-1] or condition * eps < eps**0.5
    return Weakness(condition, _named(problem, weights), bool(flat))


def _jacobian(problem: Problem, answer: Vector, x: Vector) -> jax.Array:
    """The Jacobian of the equations, and of the constraints that are active at `answer`."""

    def equations(flat: jax.Array) -> jax.Array:
        z = x.unravel(flat)
        own = problem.f(z) if problem.kind == "squares" else problem.evaluate(z)[0]
        return own.join(problem.constraints(z)).ravel()

    matrix = problem.along(equations, (x.ravel(),), (jnp.eye(x.size, dtype=x.dtype),))[1].T
    if problem.ineq is None:
        return matrix
    slack = problem.ineq(answer).ravel()
    last, reach = matrix[-len(slack) :], abs(answer.ravel()) * jnp.finfo(x.dtype).eps ** 0.5
    return matrix.at[-len(slack) :].multiply((slack >= -abs(last) @ reach)[:, None])


def _spectrum(matrix: np.ndarray, sizes: np.ndarray, is_fit: bool) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right vectors, in the units that equilibrate `sizes`."""
    unit = lambda v: np.where(v > 0, v, 1)
    for _ in range(1 if is_fit else 8):
        rows = 1 if is_fit else unit(sizes.max(1, keepdims=True)) ** 0.5
        columns = unit((sizes / rows).max(0)) ** (1 if is_fit else 0.5)
        matrix, sizes = matrix / rows / columns, sizes / rows / columns
    missing = max(matrix.shape[1] - len(matrix), 0)
    return np.linalg.svd(np.pad(matrix, ((0, missing), (0, 0))), full_matrices=False)[1:]


def _named(problem: Problem, weights: np.ndarray) -> str:
    names = [
        name + (str(list(index)) if index else "")
        for name, shape in problem.names
        for index in np.ndindex(shape)
    ]
    chosen = [k for k in np.argsort(-weights, kind="stable") if weights[k] >= _SHARE * max(weights)]
    shown = [names[k] for k in sorted(chosen[:_NAMED])]
    shown += [f"{len(chosen) - _NAMED} more"] * (len(chosen) > _NAMED)
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
