"""The rule of an integral for `kinks`."""

from functools import reduce

import jax.numpy as jnp

from fdiff._quad.constructs import TYPICAL_PLACE, Integral
from fdiff._quad.segments import NextSwitch
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._tape import Counts, Node, added


def _visited(visit: Visitor, integral: Integral, args: tuple, outs: tuple) -> Counts:
    """A tie at one point adds nothing to an integral. One that lasts is seen on each side."""
    (task,) = args
    u = Node(jnp.full((), TYPICAL_PLACE, task.rtol.value.dtype))
    return reduce(added, (visit(task.sample, u, Node(jnp.int32(i))) for i in range(task.sides)))


VISITING[Integral] = _visited
VISITING[NextSwitch] = lambda *_: {}  # It has no derivative, and its switches are located.
