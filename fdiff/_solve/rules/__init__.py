"""What the passes for kinks and for Taylor mode need to know of a solve."""

from fdiff._solve.rules import kinks, series  # noqa: F401  (they register themselves)
