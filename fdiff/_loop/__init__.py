"""Loops of unknown length that differentiate in both modes, to any order, in bounded memory."""

from fdiff._loop import kinks, series  # noqa: F401  (they register rules for those passes)
from fdiff._loop.loop import Loop, while_loop

__all__ = ["Loop", "while_loop"]
