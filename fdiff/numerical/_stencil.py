"""One polynomial through samples on a line: its derivative, and how far to trust it.

In the Chebyshev basis a smooth function's coefficients fall quickly, until they reach its noise.
The last few, the *tail*, therefore measure truncation and noise together.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

# Four coefficients estimate a noise level as Student's t does: off by this factor once in 750.
SAFETY = 8.0
TINY = np.finfo(float).tiny


class Fit(NamedTuple):
    """What one stencil says. Each field has one entry for each output, on its last axis."""

    value: np.ndarray
    error: np.ndarray
    bend: np.ndarray  # How much the value changes over one radius, in absolute terms.
    noise: np.ndarray  # The level of the tail in the function's units, at least one rounding.
    size: np.ndarray  # The largest sample.
    spectrum: np.ndarray  # The coefficients from degree 1, scaled so that noise is equal in all.
    rises: np.ndarray  # The samples, less the one at the point.


def tail_length(degree: int) -> int:
    return 4 if degree >= 8 else 2


@lru_cache
def chebyshev_nodes(degree: int, side: int) -> np.ndarray:
    """Offsets from the point, which is left out: in [-1, 1] for side 0, else out to `2 * side`."""
    nodes = np.sin(np.pi * np.arange(-degree, degree + 1, 2) / (2 * degree)) + side
    # Radii are powers of two. Offsets that were too would round alike, and hide the noise.
    return nodes[nodes != 0] * 0.99**np.e


def five_point_nodes(side: int) -> np.ndarray:
    nodes = np.linspace(-1, 1, 5) + side
    return nodes[nodes != 0]


@lru_cache
def _basis_derivatives(degree: int, u: int, order: int) -> np.ndarray:
    """A derivative of each Chebyshev polynomial at `u`. In floats, cancellation would spoil it."""
    lower = [0] * (degree + 1)
    for n in range(order + 1):
        row = [int(n == 0), u if n == 0 else int(n == 1)]
        for k in range(1, degree):
            row.append(2 * u * row[k] + 2 * n * lower[k] - row[k - 1])
        lower = row
    return np.array(lower, float)


@lru_cache(1024)
def _weights(nodes: tuple[float, ...], side: int, order: int) -> tuple[np.ndarray, float]:
    """Rows that map rises to the derivative, the next and the spectrum; the first row's norm."""
    degree = len(nodes)
    coefficients = np.linalg.inv(chebyshev.chebvander(np.array([0, *nodes]) - side, degree))
    rows = [_basis_derivatives(degree, -side, n) @ coefficients for n in (order, order + 1)]
    spectrum = coefficients[1:] / np.linalg.norm(coefficients[1:], axis=1, keepdims=True)
    return np.vstack([*rows, spectrum])[:, 1:], float(np.linalg.norm(rows[0]))


def fit(
    offsets: np.ndarray,
    samples: np.ndarray,
    centre: np.ndarray,
    eps: np.ndarray,
    *,
    radius: float,
    side: int,
    order: int,
) -> Fit:
    """Interpolate `centre` at offset 0 and one row of `samples` at each of `offsets`."""
    weights, gain = _weights(tuple((offsets / radius).tolist()), side, order)
    rises = samples - centre
    rows = weights @ rises
    tail = rows[-tail_length(len(offsets)) :]
    size = np.maximum(abs(samples).max(0), abs(centre))
    noise = np.maximum(np.hypot.reduce(tail) / len(tail) ** 0.5, 0.3 * eps * size + TINY)
    scaled = np.array([rows[0], SAFETY * gain * noise, abs(rows[1])])
    for _ in range(order):  # `radius**order` alone may overflow.
        scaled /= radius
    value, error, bend = scaled
    # The weights are rounded too.
    return Fit(value, error + 4e-15 * abs(value) + TINY, bend, noise, size, rows[2:], rises)
