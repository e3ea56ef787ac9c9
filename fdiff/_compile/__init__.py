"""How a construct runs: compiled and cached for an eager call, and lowered under `jit`.

Importing this registers both, so a construct takes its base class from here.
"""

from fdiff._compile import cache  # noqa: F401
from fdiff._jaxpr.construct import Construct

__all__ = ["Construct"]
