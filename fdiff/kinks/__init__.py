"""Points without a derivative: find them, and choose the derivative there."""

from fdiff.kinks._find import Kink, find, ignore
from fdiff.kinks._resolve import one_sided, resolve

__all__ = ["Kink", "find", "ignore", "one_sided", "resolve"]
