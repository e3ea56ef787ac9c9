"""What a method other than Newton's is given and returns. It only iterates; Newton's judges."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from fdiff._solve.problem import Problem
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector


class Run(NamedTuple):
    problem: Problem
    tolerance: Tolerance
    max_steps: int
    # Takes the step count and the residual's largest component, for a progress bar.
    report: Callable[[Array, Array], object]


class Approach(NamedTuple):
    x: Vector
    steps: Array
    # Whether the method stopped by its own test rather than for lack of steps.
    settled: Array
    # Whether it converged at a rate that a singular solution would not allow.
    contracted: Array | bool = False
