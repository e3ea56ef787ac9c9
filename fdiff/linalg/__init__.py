"""Linear algebra that is checked, with derivatives to any order."""

from fdiff.linalg._solve import solve

__all__ = ["solve"]
