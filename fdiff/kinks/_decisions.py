"""Arguments that reach the result only through decisions on samples, as a coin's bias does.

Their derivative is zero for every sample, though that of the mean over samples is not.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import Flags, While
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import is_inexact
from fdiff.kinks import _programs as programs

# These ask what a value is, and not on which side of another it lies.
_NO_ROUTE = {"bitcast_convert_type", "eq", "is_finite", "ne", "stop_gradient"}


class _Route(NamedTuple):
    """From an argument's leaf, by way of the decision with this index; by none if it is `None`."""

    leaf: int
    decision: int | None = None


# The route from random numbers, or from an array that is closed over.
_SAMPLES = _Route(-1)


def sole_decisions(f: Closure, ignores: Callable) -> Iterator[tuple[int, Sequence[JaxprEqn]]]:
    """Each such leaf's index, with each of those decisions and the calls around it."""
    walker = _Routes(ignores, [bool(x.shape) for x in f.parameters])
    arguments = [frozenset({_Route(k)}) for k in range(len(f.parameters))]
    outs = walker.run(f.program.jaxpr, [*map(walker.lift, f.consts), *arguments])
    routes = frozenset().union(*outs)
    for leaf, decision in sorted(r for r in routes if _Route(r.leaf) not in routes):
        yield leaf, walker.decisions[decision]


class _Routes(Flags):
    """Its values are the sets of routes that lead to them."""

    def __init__(self, ignores: Callable, is_array: list[bool]) -> None:
        super().__init__()
        self.ignores, self.is_array = ignores, [*is_array, True]
        self.decisions: dict[int, tuple[JaxprEqn, ...]] = {}
        self.indices: dict[tuple, int] = {}

    def lift(self, constant: Any) -> frozenset:
        return frozenset({_SAMPLES} if is_inexact(constant) and np.size(constant) > 1 else ())

    def default(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        name, routes = eqn.primitive.name, frozenset().union(*values)
        floats = lambda atoms: any(is_inexact(atom.aval) for atom in atoms)
        if name.startswith(("random_", "rng_")):
            routes |= {_SAMPLES}
        if name in _NO_ROUTE and floats(eqn.invars):
            routes &= {_SAMPLES}
        elif name in programs.STEPS or (floats(eqn.invars) and not floats(eqn.outvars)):
            routes = self._decided(routes)
        return [routes] * len(eqn.outvars)

    def _decided(self, routes: frozenset) -> frozenset:
        index = self.indices.setdefault(tuple(map(id, self.stack)), len(self.indices))
        self.decisions[index] = tuple(self.stack)
        smooth = {r.leaf for r in routes if r.decision is None} - {_SAMPLES.leaf}
        arrays = {r.leaf for r in routes if self.is_array[r.leaf]}
        sampled = () if any(map(self.ignores, self.stack)) else (k for k in smooth if arrays - {k})
        return routes - set(map(_Route, smooth)) | {_Route(leaf, index) for leaf in sampled}

    def cond(self, eqn: JaxprEqn, branches: Any, index: Any, values: list[Any]) -> list[Any]:
        return [routes | index for routes in super().cond(eqn, branches, index, values)]

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[Any]:
        carry = super().loop(eqn, loop)
        (going,) = self.run(loop.cond, [*loop.cond_consts, *carry])
        return [routes | going for routes in carry]
