"""What a run of Newton's method is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from fdiff._solve.problem import Box
from fdiff._solve.systems import System
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector


@dataclass(frozen=True)
class Task:
    """One run of Newton's method. `linearized(x)` gives the residual, its derivative, the value."""

    linearized: Callable[[Vector], tuple[Vector, Callable, Array]]
    minimise: bool
    box: Box
    system: System
    tolerance: Tolerance
    max_steps: int | Array
    # If given, the run fails rather than move further from its start.
    leash: Vector | None = None
    report: Callable | None = None
    # Whether the function is small enough to compile a second time, for a quicker first attempt.
    cheap: bool = False
    # Whether it runs in many lanes, where the safeguards are worth a branch around them.
    crowded: bool = False
    # Whether the way in which the start was reached shows that a solution there is regular.
    vouched: Array | bool = False


class Outcome(NamedTuple):
    x: Vector
    side: Vector | None
    status: Array
    steps: Array
    residual: Array
    # Whether the solution is isolated and smooth, so that it has a derivative.
    regular: Array
    # The last point evaluated, at which a failure can be replayed.
    trial: Vector
