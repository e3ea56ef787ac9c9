"""Derivatives in several directions, from derivatives along single lines.

A symmetric k-linear form is fixed by its diagonal Q(v) = T(v, ..., v):

    k! T(v1, ..., vk) = sum over the subsets S of (-1)^(k - |S|) Q(sum of the v in S).

So every order is one difference of that order, never a difference of differences.
"""

import math
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from fdiff.numerical._lines import Direction, Line, Term, total
from fdiff.numerical._options import EVALS_PER_LINE
from fdiff.numerical._sampler import Sampler
from fdiff.numerical._search import FEWEST_EVALS, Sampling, Search, Slope

# One vector for each differentiation, each as a sum of terms.
Entry = Sequence[Sequence[Term]]


def derivatives(
    sampler: Sampler, entries: Sequence[Entry], order: int, budget: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Values and errors, a row for each entry and a column for each output, in `budget` calls.

    An error is infinite where no derivative was found, and NaN where the output is not finite.
    """
    if sampler.options.method == "five-point" and order > 4:
        raise ValueError(f'{sampler.options.who}: method="five-point" stops at order 4')
    values, errors = np.full((2, len(entries), sampler.finite.size), np.nan)
    if sampler.centre.size:
        with np.errstate(all="ignore"):
            sums = [_expand(entry) for entry in entries]
            forms = _Forms(sampler, order, budget, [key for s in sums for _, key in s])
            for k, summands in enumerate(sums):
                values[k, sampler.finite], errors[k, sampler.finite] = forms.sum(summands)
    return values, errors


def _expand(entry: Entry) -> list[tuple[float, tuple[Direction, ...]]]:
    """The entry as a weighted sum of derivatives in single directions, in a canonical order."""
    return [
        (math.prod(c for c, _ in terms), tuple(sorted((d for _, d in terms), key=lambda d: d.key)))
        for terms in product(*entry)
    ]


class _Forms:
    """The derivative in each of several tuples of directions. No line is searched twice."""

    def __init__(
        self, sampler: Sampler, order: int, budget: int | None, wanted: list[tuple[Direction, ...]]
    ) -> None:
        self.sampler, self.order = sampler, order
        pure = dict.fromkeys(d for directions in wanted for d in directions)
        mixed = dict.fromkeys(
            subset for ds in dict.fromkeys(wanted) for subset in _subsets(ds) if _is_mixed(subset)
        )
        self.budget = self._share(budget, len(pure) + len(mixed))
        searches = (self._search(d, sampler.options.step) for d in pure)
        self.pure = dict(zip(pure, sampler.run(searches)))
        # Each direction is scaled by the step that suited it, so that none drowns the others.
        sums = {s: total([(self.pure[d].stride, d) for d in s]) for s in mixed}
        lines = {s: line for s, line in sums.items() if line is not None}
        searches = (self._search(d, abs(length) / len(s)) for s, (length, d) in lines.items())
        self.mixed = {s: (lines[s][0], slope) for s, slope in zip(lines, sampler.run(searches))}

    def _share(self, budget: int | None, lines: int) -> int:
        if budget is None or not lines:
            return EVALS_PER_LINE
        fewest = max(FEWEST_EVALS, self.order + self.order % 2)
        if budget < fewest * lines:
            options = self.sampler.options
            raise ValueError(
                f"{options.who}: max_evals={options.max_evals} is too few. This derivative takes "
                f"{fewest} calls on each of {lines} lines through the point, and one at the point."
            )
        return budget // lines

    def _search(self, direction: Direction, step: float | None) -> tuple[Line, Sampling]:
        sampler = self.sampler
        line = Line(sampler.point, direction)
        search = Search(line, sampler.centre, sampler.eps, self.order, self.budget)
        method = search.adaptive if sampler.options.method == "adaptive" else search.five_point
        return line, method(step)

    def sum(self, summands: list[tuple[float, tuple[Direction, ...]]]) -> tuple[np.ndarray, ...]:
        value, error = np.zeros((2, self.sampler.centre.size))
        for weight, directions in summands:
            for factor, slope in self._polarised(directions):
                value += weight * (factor * slope.value)
                error += abs(weight) * (abs(factor) * slope.error)
        return value, np.where(np.isfinite(value) & np.isfinite(error), error, np.inf)

    def _polarised(self, directions: tuple[Direction, ...]) -> list[tuple[float, Slope]]:
        if not _is_mixed(directions):
            return [(1.0, self.pure[directions[0]])]
        strides = np.array([self.pure[d].stride for d in directions])
        terms = []
        for subset in _subsets(directions):
            if not _is_mixed(subset):
                slope = self.pure[subset[0]]
                length = len(subset) * slope.stride
            elif subset in self.mixed:
                length, slope = self.mixed[subset]
            else:  # The directions cancel.
                continue
            sign = (-1) ** (self.order - len(subset))
            terms.append((sign * np.prod(length / strides) / math.factorial(self.order), slope))
        return terms


def _subsets(directions: tuple[Direction, ...]) -> list[tuple[Direction, ...]]:
    if not _is_mixed(directions):
        return [directions]
    return [s for size in range(len(directions)) for s in combinations(directions, size + 1)]


def _is_mixed(directions: tuple[Direction, ...]) -> bool:
    return directions[0] != directions[-1]
