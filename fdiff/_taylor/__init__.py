"""Taylor mode: a jaxpr evaluated on truncated power series, in time polynomial in their order."""

from fdiff._taylor.entry import taylor

__all__ = ["taylor"]
