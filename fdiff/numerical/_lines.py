"""Lines through a point, in the flat vector of the inputs that are being differentiated."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A direction is cut where its coordinates differ in size by 2**BAND, into at most BANDS parts.
BAND, BANDS = 16, 4


class Point(NamedTuple):
    """For each coordinate: its value, its bounds, and the limits of its dtype."""

    x: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    eps: np.ndarray
    tiny: np.ndarray


@dataclass(frozen=True)
class Direction:
    """A sparse vector whose largest entry is 1, so that parallel directions are equal."""

    key: bytes
    index: np.ndarray = field(compare=False)
    weight: np.ndarray = field(compare=False)


# A multiple of a direction.
Term = tuple[float, Direction]


def term(index: np.ndarray, weight: np.ndarray) -> Term:
    """The vector with entries `weight`, not all zero, at the increasing positions `index`."""
    length = weight[abs(weight).argmax()]
    weight = weight / length
    return float(length), Direction(index.tobytes() + weight.tobytes(), index, weight)


def axis(i: int) -> Term:
    return term(np.array([i]), np.ones(1))


def total(terms: list[Term]) -> Term | None:
    """The sum, or `None` if it is zero."""
    index, place = np.unique(np.concatenate([d.index for _, d in terms]), return_inverse=True)
    weight = np.bincount(place, np.concatenate([length * d.weight for length, d in terms]))
    return term(index[weight != 0], weight[weight != 0]) if weight.any() else None


def parts(point: Point, vector: np.ndarray) -> list[Term]:
    """Cut `vector` into a few terms, each of which one step size and one side can serve."""
    index = np.flatnonzero(vector)
    weight, x = vector[index], point.x[index]
    if len(index) <= 1:
        return [term(index, weight)] if len(index) else []
    size = np.log2(np.where((x == 0) | ~np.isfinite(x), 1, abs(x)))
    band = np.minimum((size.max() - size) // BAND, BANDS - 1)
    # In a corner of the domain a line has no room either way. Zero is often such an edge.
    margin = 1e-3 * np.maximum(abs(x), 1)
    at_lower, at_upper = x - point.lower[index] < margin, point.upper[index] - x < margin
    outward = np.where(at_upper, weight > 0, (at_lower | (x == 0)) & (weight < 0))
    group = 2 * band + outward
    return [term(index[group == g], weight[group == g]) for g in np.unique(group)]


class Line:
    """The points `x + t * direction`, and the scales of `t` that the numbers themselves set."""

    def __init__(self, point: Point, direction: Direction) -> None:
        self.direction = direction
        self.own = own = Point(*(column[direction.index] for column in point))
        speed = abs(direction.weight)
        self.eps = float(own.eps.max())
        self.size = float(abs(own.x) @ speed / (speed @ speed))
        tiny = float(own.tiny.max())
        self.resolution = max(
            math.ldexp(self.eps, math.frexp(1.01 * self.size or tiny)[1] - 1), tiny
        )
        self.reach = 0.25 / tiny
        up, down = (own.upper - own.x) / speed, (own.x - own.lower) / speed
        forward = direction.weight > 0
        self.room = {
            1: float(np.where(forward, up, down).min()),
            -1: float(np.where(forward, down, up).min()),
        }

    def snapped(self, offsets: np.ndarray) -> np.ndarray:
        """Along an axis, the offsets that remain once the points are rounded to their dtype."""
        if len(self.own.x) > 1:
            return offsets
        dtype = next(t for t in (np.float16, np.float32, float) if np.finfo(t).eps <= self.eps)
        return (self.own.x + offsets).astype(dtype) - self.own.x

    def moved(self, offsets: np.ndarray) -> np.ndarray:
        """The coordinates in `direction.index`, a row for each offset."""
        moved = self.own.x + offsets[:, None] * self.direction.weight
        return np.minimum(np.maximum(moved, self.own.lower), self.own.upper)
