"""The derivative along one line, by either method.

A search is a generator. It yields offsets and is sent the samples there, a row for each offset,
so that many searches can share one batch of parallel evaluations.
"""

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from fdiff.numerical import _stencil
from fdiff.numerical._evidence import Evidence, Terrain, is_accurate
from fdiff.numerical._lines import Line
from fdiff.numerical._stencil import Fit

FEWEST_EVALS = 4


class Slope(NamedTuple):
    """A derivative along a line, for each output."""

    value: np.ndarray
    error: np.ndarray
    stride: float  # A radius that suits every output, negative if there is more room backwards.


Sampling = Generator[np.ndarray, np.ndarray, Slope]


class Search:
    """`centre` and `eps` are the outputs at the point, all finite, and their precisions."""

    def __init__(
        self, line: Line, centre: np.ndarray, eps: np.ndarray, order: int, budget: int
    ) -> None:
        self.line, self.centre, self.eps, self.order, self.budget = line, centre, eps, order, budget
        self.precision = np.maximum(eps, line.eps)
        self.room = dict(line.room)

    def adaptive(self, step: float | None) -> Sampling:
        """Lay Chebyshev stencils at the radii that the evidence asks for."""
        degree = self._degree()
        first_in_tail = degree - _stencil.tail_length(degree) + 1
        shrink = min(math.floor(math.log2(self.precision.max()) / first_in_tail + 1), -2)
        home = _level(max(self.line.size, 1)) + shrink
        blur = self.line.eps * self.line.size
        terrain = Terrain(self.order, self.precision, abs(self.centre), blur, home, low=shrink - 14)
        lowest = self._lowest(degree)
        fits: dict[int, Fit] = {}
        wishes = [_level(step) if step else _level(min(self.line.size, 1) or 1) + shrink]
        while self.budget >= degree:
            levels = (min(max(wish, lowest), self._highest()) for wish in wishes)
            level = next((k for k in levels if k >= lowest and k not in fits), None)
            if level is None:
                break
            side = self._side(2.0**level)
            fit = yield from self._lay(_stencil.chebyshev_nodes(degree, side), 2.0**level, side)
            if fit is None:
                continue
            fits[level] = fit
            at_once = len(fits) == 1 and level >= terrain.low
            if at_once and is_accurate(fit.value, fit.error, terrain).all():
                return self._slope(fit.value, fit.error, fit.bend, 2.0**level)
            evidence = Evidence(fits, terrain)
            wishes = self._ranked(evidence.wishes(lowest), min(fits), lowest, shrink)
        if not fits:
            return self._failure()
        value, error, chosen, bend = evidence.estimate
        return self._slope(value, error, bend, 2.0**chosen)

    def five_point(self, step: float | None) -> Sampling:
        """One stencil of spacing `step`, and another only if that one leaves the domain."""
        lowest, scale = 2.0 ** self._lowest(4), max(self.line.size, 1)
        radius = 2 * (step or 2.0 ** _level(scale * self.precision.max() ** (1 / (4 + self.order))))
        radius = max(radius, lowest)
        while self.budget >= 4 and (radius := min(radius, 2.0 ** self._highest())) >= lowest:
            # An edge may be a singularity, so keep well away from it while rounding allows.
            near = min(self.room.values())
            if radius > near > 1e-6 * radius:
                radius = max(2.0 ** _level(near / 256), lowest)
            side = self._side(radius)
            fit = yield from self._lay(_stencil.five_point_nodes(side), radius, side)
            if fit is not None:
                error = np.where(self._oversteps(fit, side), np.inf, fit.error)
                return self._slope(fit.value, error, fit.bend, radius)
        return self._failure()

    def _oversteps(self, fit: Fit, side: int) -> np.ndarray:
        """Whether five even samples show a jump, a pole or a wave that is finer than they are.

        A function that they resolve, even one with a kink, changes fastest at an end away from the
        point, or about as fast everywhere, and does not turn at every sample.
        """
        place = 2 - 2 * side
        steps = np.diff(np.insert(fit.rises, place, 0, axis=0), axis=0)
        beside = np.isin(np.arange(4), (place - 1, place))
        peaked = abs(steps[beside]).max(0) > 2 * abs(steps[~beside]).max(0)
        zigzag = (np.sign(steps[1:]) * np.sign(steps[:-1]) < 0).all(0)
        # What is left when terms of size 1 cancel is scattered too, but its slope is zero.
        return (peaked | zigzag) & (fit.noise > np.maximum(1e-3 * fit.size, 1e3 * self.precision))

    def _degree(self) -> int:
        """Two more points for each order; fewer if the budget would not cover two stencils."""
        wanted = 10 + 2 * self.order
        fewest = max(self.order + self.order % 2, min(self.budget // 2 * 2, 8))
        return max(min(wanted, self.budget // 4 * 2), fewest)

    def _lowest(self, degree: int) -> int:
        """The level below which the nodes would not be distinct numbers."""
        return _level(self.line.resolution * degree**2 / 4.7) + 1

    def _highest(self) -> int:
        widest = max(min(self.room.values()), max(self.room.values()) / 2)
        return _level(min(widest, self.line.reach)) if widest else -9999

    def _side(self, radius: float) -> int:
        if radius <= min(self.room.values()):
            return 0
        return 1 if self.room[1] >= self.room[-1] else -1

    def _ranked(self, wishes: np.ndarray, finest: int, lowest: int, shrink: int) -> list[int]:
        """The levels that outputs wish for, the most wanted first."""
        levels, votes = np.unique(wishes[np.isfinite(wishes)], return_counts=True)
        ranked = [int(level) for level in levels[np.argsort(-votes, kind="stable")]]
        near = min(self.room.values())
        if near and self._side(2.0**finest) and _level(near) >= lowest:
            # What is rough beside an edge most likely varies on the scale of the way to it.
            return [_level(near) + shrink if level < finest else level for level in ranked]
        return ranked

    def _lay(
        self, nodes: np.ndarray, radius: float, side: int
    ) -> Generator[np.ndarray, np.ndarray, Fit | None]:
        """Fit one stencil. If it leaves the domain, learn how much room there is instead."""
        offsets = self.line.snapped(nodes * radius)
        self.budget -= len(offsets)
        samples = yield offsets
        outside = offsets[~np.isfinite(samples).all(1)]
        if not outside.size:
            return _stencil.fit(
                offsets, samples, self.centre, self.eps, radius=radius, side=side, order=self.order
            )
        for sign in (-1, 1):
            if (beyond := outside[sign * outside > 0]).size:
                self.room[sign] = yield from self._edge(sign, abs(beyond).min(), len(nodes))
        return None

    def _edge(
        self, sign: int, beyond: float, reserve: int
    ) -> Generator[np.ndarray, np.ndarray, float]:
        """The distance to the edge of the domain, to a factor of 2, by bisecting its level."""
        floor = _level(self.line.resolution)
        inside, outside = floor - 1, math.ceil(math.log2(beyond))
        level = floor  # The point itself is often the edge.
        while outside - inside > 1 and self.budget > reserve:
            self.budget -= 1
            if np.isfinite((yield np.array([sign * 2.0**level]))).all():
                inside = level
            else:
                outside = level
            level = (inside + outside) // 2
        return min(2.0**inside, beyond / 2) if inside >= floor else 0.0

    def _slope(self, value: np.ndarray, error: np.ndarray, bend: np.ndarray, radii: Any) -> Slope:
        # The sum in sin(x + 0.1) rounds alike at every node: no noise, but a neighbour's slope.
        error = error + self.line.resolution / radii * bend
        radius = float(np.min(radii))
        return Slope(value, error, -radius if self.room[-1] > self.room[1] else radius)

    def _failure(self) -> Slope:
        return Slope(np.full_like(self.centre, np.nan), np.full_like(self.centre, np.inf), 1.0)


def _level(radius: float) -> int:
    return math.frexp(radius)[1] - 1
