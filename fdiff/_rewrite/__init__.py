"""Transforms of a whole function: `differentiable` and `checked`."""

from fdiff._rewrite.checked import checked
from fdiff._rewrite.differentiable import differentiable

__all__ = ["checked", "differentiable"]
