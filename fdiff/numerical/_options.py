"""The keywords that `blackbox` and the numerical operators share."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from fdiff._tracing.trees import is_inexact

METHODS = ("adaptive", "five-point")
# Without `max_evals`, the most calls that one line through the point may take.
EVALS_PER_LINE = 200


@dataclass(frozen=True, eq=False)
class Options:
    who: str
    method: str = "adaptive"
    step: float | None = None
    max_evals: int | None = None
    workers: Executor | None = None
    bounds: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        step, evals = self.step, self.max_evals
        if self.method not in METHODS:
            raise ValueError(f"{self.who}: method must be one of {METHODS}, not {self.method!r}")
        if step is not None and not (_is_number(step) and 0 < step < math.inf):
            raise ValueError(f"{self.who}: step must be a positive number, not {step!r}")
        if evals is not None and not (isinstance(evals, Integral) and int(evals) > 1):
            raise ValueError(f"{self.who}: max_evals must be an integer above 1, not {evals!r}")
        if self.workers is not None and not callable(getattr(self.workers, "map", None)):
            raise TypeError(
                f"{self.who}: workers must be an executor, such as "
                f"concurrent.futures.ThreadPoolExecutor(), not {self.workers!r}"
            )
        if self.bounds is not None and not isinstance(self.bounds, tuple | list):
            raise self._malformed()

    def limits(self, args: tuple) -> list[tuple[Any, Any]]:
        """`(lower, upper)` for each leaf of `args`, with `None` where there is no bound."""
        bounds = [None] * len(args) if self.bounds is None else self.bounds
        if len(args) == 1 and len(bounds) == 2:
            bounds = [bounds]
        if len(bounds) != len(args) or not all(map(_is_pair_or_none, bounds)):
            raise self._malformed()
        limits: list[tuple[Any, Any]] = []
        for pair, arg in zip(bounds, args):
            limits += zip(*(self._spread(side, arg) for side in pair or (None, None)))
        return limits

    def fitted(self, leaf: Any, lower: Any, upper: Any) -> tuple[np.ndarray, np.ndarray]:
        """A leaf's bounds as arrays of its shape."""
        sides = (-np.inf if lower is None else lower, np.inf if upper is None else upper)
        shape = np.shape(leaf)
        try:
            lower, upper = (np.broadcast_to(np.asarray(side, float), shape) for side in sides)
        except (TypeError, ValueError):
            raise ValueError(f"{self.who}: bounds {sides} do not fit the shape {shape}") from None
        if not (lower <= upper).all():
            raise ValueError(f"{self.who}: bounds need lower <= upper, not {sides}")
        return lower, upper

    def outside(self, args: tuple) -> ValueError | None:
        """The complaint, if a floating leaf of `args` is not within its bounds."""
        if self.bounds is None:
            return None
        for leaf, sides in zip(jax.tree.leaves(args), self.limits(args)):
            if is_inexact(leaf) and any(side is not None for side in sides):
                # A float32 leaf that was set to a bound is on it, whichever way it was rounded.
                x = np.asarray(leaf)
                lower, upper = (side.astype(x.dtype) for side in self.fitted(x, *sides))
                if not ((lower <= x) & (x <= upper)).all():
                    return ValueError(f"{self.who}: the argument {x} is outside its bounds {sides}")
        return None

    def _spread(self, side: Any, arg: Any) -> list[Any]:
        """One side of a bound for each leaf of `arg`, of whose structure it is a prefix."""
        if isinstance(side, list | tuple) and jax.tree_util.all_leaves([arg]):
            side = np.array(side, float)
        spread: list[Any] = []
        extend = lambda bound, part: spread.extend([bound] * len(jax.tree.leaves(part)))
        try:
            jax.tree.map(extend, side, arg, is_leaf=lambda bound: bound is None)
        except ValueError as error:
            raise ValueError(f"{self.who}: bounds do not match their argument. {error}") from None
        return spread

    def _malformed(self) -> Exception:
        return ValueError(
            f"{self.who}: bounds must hold None or (lower, upper) for each positional argument, "
            f"as in [(0, None), None], not {self.bounds!r}"
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()


def _is_pair_or_none(pair: Any) -> bool:
    return pair is None or (isinstance(pair, tuple | list) and len(pair) == 2)
