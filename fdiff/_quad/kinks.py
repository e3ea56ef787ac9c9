"""The rule of an integral for `kinks`."""

from functools import reduce

import jax

from fdiff._quad.constructs import Integral, typical
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._tape import Counts, Node, added, arrays


def _visited(visit: Visitor, integral: Integral, args: tuple, outs: tuple) -> Counts:
    """A tie at one point adds nothing to an integral, so look at a generic point of each side."""
    (task,) = args
    points = (jax.tree.map(Node, typical(arrays(task), i)) for i in range(task.sides))
    return reduce(added, (visit(task.sample, *point) for point in points))


VISITING[Integral] = _visited
