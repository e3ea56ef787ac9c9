"""Roots, fixed points and optima, with derivatives from the optimality condition."""

from fdiff._solve import rules  # noqa: F401
from fdiff._solve.entry import (  # noqa: F401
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
from fdiff._solve.truncated import truncated  # noqa: F401
