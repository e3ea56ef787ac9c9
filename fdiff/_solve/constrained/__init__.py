"""Inequalities, `prox` and complementarity: a search for the active set, then Newton's steps."""

from fdiff._solve.constrained.complementary import complementary
from fdiff._solve.constrained.driver import constrained
from fdiff._solve.constrained.proximal import proximal

__all__ = ["complementary", "constrained", "proximal"]
