"""What stencils of several radii say together: the best estimate, and the radius to try next.

Arrays here have a row for each stencil, finest first, and a column for each output. A radius is
known by its *level*, its logarithm to base 2.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fdiff.numerical._stencil import Fit, tail_length

# Two noise levels within this factor are taken to have one cause.
ALIKE = 16.0


class Terrain(NamedTuple):
    """What is known of a line before any stencil is laid on it."""

    order: int
    eps: np.ndarray  # The precision of each output, or of the input if that is coarser.
    height: np.ndarray  # The size of each output at the point.
    blur: float  # How far rounding the input moves the point.
    home: int  # The level that suits a function which varies on the scale max(|x|, 1).
    low: int  # Below this level a stencil sees too little of a term like exp(x) near 0.


def _goal(terrain: Terrain) -> np.ndarray:
    """A relative error worth no further stencil: 1e-11 for a first derivative in float64."""
    return terrain.eps ** (0.8 * 0.87**terrain.order)


def is_accurate(value: np.ndarray, error: np.ndarray, terrain: Terrain) -> np.ndarray:
    return error <= _goal(terrain) * abs(value)


class Evidence:
    def __init__(self, fits: dict[int, Fit], terrain: Terrain) -> None:
        levels = sorted(fits)
        self.terrain, self.level = terrain, np.array(levels, float)[:, None]
        self.fit = fit = Fit(*map(np.array, zip(*(fits[level] for level in levels))))
        self.degree = fit.spectrum.shape[1]
        self.head = self.degree - tail_length(self.degree)
        self.signal = abs(fit.spectrum).max(1)
        self.clarity = self.signal / fit.noise
        self.flat = self.signal == 0
        self.rounding = terrain.eps * fit.size + terrain.blur / 2**self.level * self.signal / 2
        # A clean tail is no more than rounding; a rough one is noise or unresolved structure.
        self.clean = self.flat | (fit.noise <= 4 * self.rounding)
        self.rough = ~self.clean
        self.finer = np.tri(len(levels), k=-1, dtype=bool)[..., None]  # [i, j]: j is finer than i

    @cached_property
    def similar(self) -> np.ndarray:
        """[i, j]: two rough tails of one shape. A kink, jump or pole looks alike at any scale."""
        tail = self.fit.spectrum[:, self.head :] / self.fit.noise[:, None]
        cosine = np.einsum("ikm,jkm->ijm", tail, tail) / tail.shape[1]
        return self._rough_pairs & (cosine > 0.995)

    @cached_property
    def _rough_pairs(self) -> np.ndarray:
        return self.finer & self.rough[:, None] & self.rough

    @cached_property
    def quantum(self) -> np.ndarray:
        """For a rounded output, the spacing of the grid that holds its three or more values."""
        gaps = np.diff(np.sort(self.fit.rises, 1), axis=1)
        spacing = np.where(gaps > 0, gaps, np.inf).min(1)
        counts = gaps / spacing[:, None]
        on_grid = (abs(counts - counts.round()) < 1e-3).all(1) & (counts.max(1) < 1e3)
        return np.where(self.rough & on_grid & ((gaps > 0).sum(1) > 1), spacing, 0)

    @property
    def stairs(self) -> np.ndarray:
        return self.quantum > 0

    @cached_property
    def plateau(self) -> np.ndarray:
        """Whether a stencil's tail is noise: as high at a far smaller radius, in another shape."""
        noise, apart = self.fit.noise, (self.level - self.level.T >= 3)[..., None]
        level = (noise[:, None] < ALIKE * noise) & (noise < ALIKE * noise[:, None])
        repeated = (self._rough_pairs & apart & level & ~self.similar).any(1)
        resolved_below = (self.finer & self.clean & ~self.flat).any(1)
        at_a_singularity = self.similar.any((0, 1)) & (self.clarity < 1e3)
        return (repeated & ~at_a_singularity | self.stairs) & ~resolved_below

    @cached_property
    def estimate(self) -> tuple[np.ndarray, ...]:
        """The value, error, level and bend of the best stencil that no other contradicts."""
        value = self.fit.value
        error = self.fit.error * np.maximum(0.3 * self.quantum / self.fit.noise, 1)
        distance = abs(value[:, None] - value)
        clash = self.finer & ~self.flat & (distance > error[:, None] + error)
        # A rough stencil may have stepped over what a finer one sees. A clean one has not: there
        # the finer one lost a term to rounding, as that of exp(x) - 1 + x does at 1e-20.
        trusted = self.clean & ~self.flat
        wins = trusted[:, None] | (self.clarity > 1e5)[:, None] & self._suspect
        overruled = (clash & ~wins).any(1) | (clash & wins).any(0)
        blind = self.flat & (self.finer & (trusted | self.plateau)[:, None]).any(0)
        blind |= (self.finer & self._sharp).any(1) & self.rough & (self.clarity < 1e3)
        best = np.where(overruled | blind, np.inf, np.minimum(error, 1e308)).argmin(0)
        widened = np.maximum(error, np.where(clash, distance, 0).max(1))
        # A jump in a higher derivative leaves a fainter tail than one in the first. A stencil that
        # does little better than those which show the jump has only lost it in rounding.
        at_kink = np.where(self.similar.any(1), error, np.inf).min(0)
        widened = widened * np.where(widened > at_kink / 4, 2 * self.terrain.order - 1, 1)
        error = np.where(self._diverges | self._unresolved, np.inf, _at(widened, best))
        return _at(value, best), error, self.level[best, 0], _at(self.fit.bend, best)

    @cached_property
    def _sharp(self) -> np.ndarray:
        """Whether a stencil shows the function to be smooth, whatever wider ones run into."""
        return self.clean & (self.clarity > 1e6)

    @property
    def _diverges(self) -> np.ndarray:
        """Whether the error only grows towards the point: a jump, or an infinite slope."""
        error = self.fit.error
        growing = self.similar & (error > 2 * error[:, None])
        finest_rough = np.where(self.rough.any(0), _at(error, self.rough.argmax(0)), 0)
        below = ~(self.finer & self.rough).any(1)
        resolved = (below & (self._sharp | self.clean & (error < finest_rough))).any(0)
        return growing.any((0, 1)) & ~resolved & ~self.plateau.any(0)

    @property
    def _unresolved(self) -> np.ndarray:
        """Whether the samples are scattered at every radius, as those of sin are at 1e20."""
        scattered = (self.fit.noise > 1e-3 * self.fit.size) & (self.clarity < 30) & ~self.stairs
        kink = self.similar.any((0, 1)) & (self.clarity > 10).all(0)
        return scattered.all(0) & ~self.flat.any(0) & ~kink & (self.degree >= 8)

    def wishes(self, lowest: int) -> np.ndarray:
        """For each output, the level to try next, or NaN."""
        noisy = (self.plateau & ((self.clarity > 1e3) | self.stairs)).any(0)
        # The slope of x**1.5 at 0 could be narrowed for ever.
        deep = self.similar[:, 0] & (self.level - self.level[0] > 60)
        vanished = (deep & (self.fit.error[0] < 1e-8 * self.fit.error)).any(0)
        truncated = self.rough[0] | (self._shrunk[0] < self.level[0] - 1)
        descending = truncated & ~noisy & ~vanished & (self.level[0] > lowest)
        wish = np.where(descending, self._descent, self._ascent)
        wish = np.where(np.isnan(wish), self._unswollen, wish)
        value, error, *_ = self.estimate
        wish = np.where(is_accurate(value, error, self.terrain), np.nan, wish)
        return np.where(np.isnan(wish) & self._suspect[-1], self.terrain.home, wish)

    @cached_property
    def _suspect(self) -> np.ndarray:
        """Far below the scale 1, what looks like a polynomial may have lost a term to rounding."""
        return (self.level < self.terrain.low) & (self._terms <= 4)

    @cached_property
    def _terms(self) -> np.ndarray:
        """The degree of the last coefficient that stands out from the tail."""
        standing = abs(self.fit.spectrum) > ALIKE * self.fit.noise[:, None]
        return (standing * np.arange(1, self.degree + 1)[:, None]).max(1)

    @cached_property
    def _shrunk(self) -> np.ndarray:
        """Where the spectrum is still falling: the level at which its tail would be rounding."""
        excess = np.log2(self.fit.noise / (self.terrain.eps * self.fit.size))
        falling = self._terms >= max(self.head - 2, 2)
        return np.where(falling, self.level - np.ceil(excess / (self.head + 1) + 0.5), np.nan)

    @property
    def _unswollen(self) -> np.ndarray:
        """A lower level, where the rounding of large samples at the ends drowns a small slope."""
        value, level = abs(self.fit.value[0]), self.level[0]
        value = np.where(value > self.fit.error[0], value, 0)
        near = np.maximum(np.log2(value) + self.terrain.order * level, np.log2(self.terrain.height))
        excess = np.log2(self.fit.size[0]) - near
        swollen = self.clean[0] & (excess > 12) & np.isfinite(excess)
        return np.where(swollen, level - np.ceil(excess / np.clip(self._terms[0], 2, 3)), np.nan)

    @property
    def _descent(self) -> np.ndarray:
        # To tell noise from fine structure, look where the signal is just above the tail. Stop
        # short of the steps of a float32 inside the function, between which it is smooth.
        probe = np.clip(np.floor(np.log2(self.clarity[0] / 100) / 4) * 4, 4, 12)
        last = self.level[1] - self.level[0] if len(self.level) > 1 else 0
        leap = self.level[0] - np.maximum(probe, 2 * last)
        crawling = self.similar[:, 0].any(0) & (len(self.level) > 2)
        return np.where(np.isnan(self._shrunk[0]) | crawling, leap, self._shrunk[0])

    @property
    def _ascent(self) -> np.ndarray:
        """Widen the widest stencil that is limited by noise, short of any that is not."""
        fit, home = self.fit, self.terrain.home
        noise = np.where(self.plateau, fit.noise, 0).max(0)
        smooth = self.clean | (fit.noise <= ALIKE * noise)
        # One step in an otherwise flat function may be the first of a staircase.
        smooth |= self.flat[0] & ((fit.rises == 0) | (fit.rises == _extreme(fit.rises))).all(1)
        count = np.logical_and.accumulate(smooth).sum(0)
        top, above = np.maximum(count - 1, 0), np.minimum(count, len(smooth) - 1)
        level, terms = self.level[top, 0], _at(self._terms, top)

        wish = level + _at(self._headroom, top)
        wish = np.where(terms == 0, home + 3, wish)
        wish = np.where((terms <= 2) & (level < home - 3), np.maximum(wish, home), wish)
        wish = np.where((terms == 0) & (level < home - 3), home, wish)
        wish = np.where(noise > 1e-5 * fit.size.max(0), np.minimum(wish, home + 5), wish)

        ceiling = np.where(count < len(smooth), self.level[above, 0], np.inf)
        between = np.fmax(_at(self._shrunk, above), np.floor((level + ceiling) / 2))
        wish = np.where((wish < ceiling - 1) & ((terms > 0) | np.isinf(ceiling)), wish, between)
        worthwhile = (wish - level) * self.terrain.order >= np.where(terms == 0, 1, 3)
        # Below a kink nothing is gained: its error is the same at every radius.
        kink = self.similar.any((0, 1)) & (_at(fit.error, top) > _at(fit.error, above))
        kink &= np.isnan(_at(self._shrunk, above)) & (ceiling - level <= 8)
        return np.where((count > 0) & worthwhile & (wish < ceiling) & ~kink, wish, np.nan)

    @property
    def _headroom(self) -> np.ndarray:
        """How many levels a radius can grow before truncation shows, or the samples swell."""
        order = self.terrain.order
        # The spectrum falls to the noise within `terms` degrees, and could take `head`.
        spare = self.head / np.maximum(self._terms, 1) - 1
        truncation = spare * np.log2(self.clarity) / (self.head + 1)
        degrees = np.arange(1, self.degree + 1)[:, None]
        standing = np.where(degrees <= self._terms[:, None], abs(self.fit.spectrum), 0)
        until = lambda size: np.where(standing > 0, np.log2(4 * size / standing) / degrees, np.inf)
        swelling = until(self.fit.size[:, None])
        # Terms below the order swell more slowly than the error falls, but lead far from the point.
        nearby = self.terrain.home + 5 - self.level
        lower = np.maximum(
            until(self.terrain.height)[:, : order - 1].min(1, initial=np.inf), nearby
        )
        needed = np.log2(self.fit.error / (_goal(self.terrain) * abs(self.fit.value))) / order + 2
        limits = [truncation, swelling[:, order - 1 :].min(1), lower, np.fmax(needed, nearby)]
        return np.floor(np.min(limits, 0))


def _at(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One row's entry from each column."""
    return table[rows, np.arange(table.shape[1])]


def _extreme(rises: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rises, abs(rises).argmax(1)[:, None], 1)
