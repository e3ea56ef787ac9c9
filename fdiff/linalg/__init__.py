"""Linear algebra that is checked, with derivatives to any order."""

from fdiff.linalg._functions import det, funm, polar, projector
from fdiff.linalg._solve import logdet, solve

__all__ = ["det", "funm", "logdet", "polar", "projector", "solve"]
