"""Roots, fixed points and optima, with derivatives from the optimality condition."""

from fdiff._solve import series  # noqa: F401  (registers the rules of Taylor mode)
from fdiff._solve.entry import argmax, argmin, fixed_point, least_squares, root, stationary

__all__ = ["argmax", "argmin", "fixed_point", "least_squares", "root", "stationary"]
