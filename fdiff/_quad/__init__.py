"""Adaptive quadrature, whose derivatives control their own error."""

from fdiff._quad.entry import quad

__all__ = ["quad"]
