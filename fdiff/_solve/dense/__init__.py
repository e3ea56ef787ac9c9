"""Solves that form their matrix: search, certify, and search again if need be."""

from fdiff._solve.dense.driver import as_it_is, dense

__all__ = ["as_it_is", "dense"]
