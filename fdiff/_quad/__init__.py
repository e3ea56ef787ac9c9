"""Adaptive quadrature, whose derivatives control their own error."""

from fdiff._quad import kinks  # noqa: F401  (registers the rule for kinks)
from fdiff._quad.entry import quad

__all__ = ["quad"]
