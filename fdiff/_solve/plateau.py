"""An optimal value needs no isolated answer, but a plateau or a flat saddle does not give it.

No derivative tells those from a family of minima, so the values are compared some way off.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.job import Job

# How far to look to each side, in units of the unknowns' sizes.
_DISTANCES = 2.0 ** np.linspace(-8, 8, 33)


def sizes(job: Job, x: Vector) -> Vector:
    return abs(x).at_least(abs(job.origin)).positive_or(1)


def is_lowest(job: Job, x: Vector, flat: Vector) -> Array:
    """Whether the value falls neither along the direction `flat` nor across it, and ever rises."""
    problem, unit = job.problem, sizes(job, x)
    ways = flat / nonzero((flat / unit).largest()), unit * x.scattered(1)
    offsets = np.r_[_DISTANCES, -_DISTANCES]
    shares = np.r_[[[0, 0]], np.outer(offsets, [1, 0]), np.outer(offsets, [0, 1])]
    value = lambda s: problem.objective(problem.box.clip(x + ways[0] * s[0] + ways[1] * s[1]))
    values = lax.map(value, shares.astype(x.dtype))
    changes = (values[1:] - values[0]).reshape(2, 2, -1)
    # The changes across it show the size of the terms whose rounding might pass for a fall.
    terms = jnp.nan_to_num(abs(changes[1]), posinf=0).max(0)
    noise = job.tolerance.linear * (abs(values[0]) + terms + terms[len(terms) // 2])
    return ~(changes < -noise).any() & ~(changes <= noise).all()
