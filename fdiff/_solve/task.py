"""What a method is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.operator import Operator
from fdiff._linalg.refinement import Conditioning
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Box, Problem, free
from fdiff._solve.verdict import ZERO, Evidence, Tolerance


@dataclass(frozen=True)
class Task:
    """`evaluate(x)` gives the residual or gradient and the value; `problem` may pose more."""

    problem: Problem
    evaluate: Callable[[Vector], tuple[Vector, Array]]
    minimise: bool
    box: Box
    # How to store the Jacobian or Hessian; `None` for one unknown.
    form: Operator | None
    tolerance: Tolerance
    max_steps: int | Array
    # Takes the step count and the residual's largest component, for a progress bar.
    report: Callable[[Array, Array], object] | None = None
    # The residuals, if `evaluate` is for half their sum of squares.
    residuals: Callable[[Vector], Vector] | None = None
    # Whether to leave their second derivatives out of the Hessian until the answer is near.
    gauss_newton: bool = False
    # Whether the start is another method's answer, and how far from it the solution may then lie.
    finishing: bool = False
    radius: Vector | None = None
    # The sizes that the unknowns had before that method ran.
    origin: Vector | None = None
    # Whether that method has shown that a residual of a few roundings is all that can be asked.
    rested: Array | bool = False
    # Whether to take every step: one that exchanges active constraints may well raise the merit.
    undamped: Array | bool = False
    # Whether a search that fails is followed by others, and which of them this is.
    retries: Array | bool = False
    on_path: Array | bool = False
    regularised: Array | bool = False
    # Whether it runs in so many lanes that the time of a call matters more than that to compile.
    wide: bool = False
    # Whether a method that brings no evidence is to be finished, and whether to be judged at all.
    check: bool = True
    judged: bool = True
    # False if the user has said that any member of a family will do.
    isolated: bool = True
    optimizer: Any = None
    # How to store the definite matrix of a problem whose own Jacobian is not.
    condensed: Operator | None = None

    @property
    def is_fixed_point(self) -> bool:
        return self.problem.is_fixed_point

    @property
    def is_lifted(self) -> bool:
        return self.residuals is not None and self.form is not None

    def aim(self, x: Vector, start: Vector) -> Vector:
        """For a method without a Jacobian, and so without a unit for each unknown."""
        return self.tolerance.aim(x, ZERO * jnp.maximum(x.norm(), start.norm()) / x.size**0.5)

    def progress(self, steps: Array, r: Vector) -> None:
        if self.report is not None:
            self.report(steps, r.largest())


class Point(NamedTuple):
    """An evaluated point. `r` is zero in the components that `side` says a bound holds."""

    x: Vector
    value: Array
    r: Vector
    side: Vector | None

    @property
    def held(self) -> Vector:
        """1 in those components, where the operator is empty."""
        return free(self.side, self.x * 0, 1)


class Approach(NamedTuple):
    """The end of a method that brings no evidence. Newton's method goes on from there."""

    x: Vector
    steps: Array
    # Whether it stopped by its own test rather than for lack of steps.
    settled: Array


class Dependence(NamedTuple):
    """Among the active constraints."""

    # Whether some repeat the others, while the unknowns are still determined.
    repeated: Array
    # Weights under which they cancel, if an inequality or a bound is among them; else zeros.
    weights: Vector


class Outcome(NamedTuple):
    evidence: Evidence
    # -1 or 1 where a lower or upper bound holds an unknown.
    side: Vector | None
    steps: Array
    residual: Array
    # The last point evaluated, at which a failure can be replayed.
    trial: Vector
    # For the derivative's linear solve; `None` for one unknown.
    conditioning: Conditioning | None = None
    leftover: Vector | None = None
    # Whether a constraint is weakly active, from a method that can tell better than the box.
    touches: Array | None = None
    dependence: Dependence | None = None


def unexamined(x: Vector, finite: Any, out_of_steps: Any) -> Evidence:
    """No evidence for `x` at all."""
    unknown, yes = jnp.full((), jnp.inf, x.dtype), jnp.ones((), bool)
    sizes = abs(x), abs(x), x.full(jnp.inf)
    flags = ~yes, ~yes, yes, yes & finite, yes & out_of_steps
    return Evidence(x, *sizes, unknown, unknown, unknown, unknown, *flags)
