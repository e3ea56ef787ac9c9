"""Roots, fixed points and optima, with derivatives from the optimality condition."""

from fdiff._solve import rules  # noqa: F401
from fdiff._solve.entry import (
    argmax,
    argmin,
    complementarity,
    fixed_point,
    least_squares,
    max_value,
    min_value,
    root,
    stationary,
)
from fdiff._solve.truncated import truncated

__all__ = [
    "argmax",
    "argmin",
    "complementarity",
    "fixed_point",
    "least_squares",
    "max_value",
    "min_value",
    "root",
    "stationary",
    "truncated",
]
