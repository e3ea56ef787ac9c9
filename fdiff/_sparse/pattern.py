"""The pattern of a derivative, read from the jaxpr of its tangent or cotangent map.

Reading the derivative's program, and not the function's, keeps `stop_gradient` and custom rules
in force, and leaves few primitives that matter.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from scipy import sparse

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import CALLBACKS, Scan, Walker, While, contains
from fdiff._sparse import loops, rounding
from fdiff._sparse.constants import can_fold, constant, is_numeric, is_opaque, unknown
from fdiff._sparse.elimination import reachable
from fdiff._sparse.graph import (
    FIRST,
    FIXED,
    MAX_ENTRIES,
    ZERO,
    Graph,
    Known,
    TooDenseError,
    Value,
    filled,
    has_nodes,
    labels,
    types,
)
from fdiff._sparse.indexing import INDEXING, joined
from fdiff._sparse.rules import RULES
from fdiff._tracing.closures import Closure, stage, struct
from fdiff._tracing.trees import is_inexact

# Filled by the packages that define constructs: those in which all of a lane's elements meet.
BLOCKS: set[type] = set()


def _any_platform(walker: "Dependence", eqn: JaxprEqn, index: Value, *values: Value) -> list[Value]:
    return walker.cond(eqn, eqn.params["branches"], index, list(values))


def _inlined(walker: "Dependence", eqn: JaxprEqn, *values: Value) -> list[Value]:
    return walker.run(eqn.params["call_jaxpr"], values)


def _linear_solve(walker: "Dependence", eqn: JaxprEqn, *values: Value) -> list[Value]:
    """Follow the code that solves, which keeps the systems of a batch apart."""
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    operands = [*values[first : first + counts.solve], *values[sum(counts) :]]
    return walker.run(eqn.params["jaxprs"].solve, operands)


class Dependence(Walker):
    """Builds the graph of which elements depend on which. It runs only what is constant."""

    rules: ClassVar = {
        "cond": _any_platform,
        "custom_linear_solve": _linear_solve,
        "eval_jaxpr": _inlined,
    }

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        # The largest operation that had to be taken as dense, to blame if the pattern is too big.
        self.densest = 0, ""

    def lift(self, array: Any) -> Value:
        aval = jax.typeof(array)
        if is_opaque(aval):
            return filled(int(self.graph.fresh(())), getattr(aval, "shape", ()))
        return constant(array)

    def literal(self, literal: Literal) -> Value:
        (aval,) = types([literal])
        return Known(np.asarray(literal.val, aval.dtype)) if is_numeric(aval) else unknown(aval)

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        name, avals = eqn.primitive.name, types(eqn.outvars)
        if cases := rounding.cases(eqn, values):
            return [self._either(outs) for outs in zip(*(self.default(eqn, [*c]) for c in cases))]
        if all(isinstance(value, Known) for value in values) and can_fold(eqn):
            return rounding.folded(eqn, values)  # type: ignore[arg-type]
        if name not in RULES or not all(is_numeric(x.aval) for x in [*eqn.invars, *eqn.outvars]):
            return self._dense(eqn, values)
        if not any(aval.size for aval in avals):
            return [filled(ZERO, aval.shape) for aval in avals]
        indices = [v for v, x in zip(values, eqn.invars) if not is_inexact(x.aval)]
        if name in INDEXING and not all(isinstance(index, Known) for index in indices):
            self._blame(eqn, values, f"the {name} with an index that is traced")
        outs = RULES[name](self.graph, eqn, *values)
        if outs is NotImplemented:
            return self._dense(eqn, values)
        if name == "concatenate" and eqn.params["dimension"] == outs.ndim - 1:
            return [joined(labels(_typed(outs, avals[0])), values)]
        outs = outs if eqn.primitive.multiple_results else [outs]
        return [_typed(out, aval) for out, aval in zip(outs, avals)]

    def _dense(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """Without a rule, every floating result may depend on every element of every operand."""
        if any(is_opaque(x.aval) for x in [*eqn.invars, *eqn.outvars]):
            return self._entangled(eqn, values)
        sources = [filled(FIXED, ())]
        if any(is_inexact(var.aval) for var in eqn.outvars):
            self._blame(eqn, values, f"the {eqn.primitive.name}")
            sources += [self.graph.merge(labels(v)).reshape(()) for v in values if has_nodes(v)]
        everything = self.graph.join(*sources)
        return [_typed(everything, var.aval) for var in eqn.outvars]

    def _entangled(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """A reference among the operands may be written to, so it too depends on them all."""
        everything = self.graph.fresh(())
        for value, x in zip(values, eqn.invars):
            self.graph.link(everything, labels(value))
            if is_opaque(x.aval):
                self.graph.link(labels(value), everything)
        return [_typed(everything, var.aval) for var in eqn.outvars]

    def _blame(self, eqn: JaxprEqn, values: list[Value], what: str) -> None:
        size = sum(labels(v).size for v in values if has_nodes(v))
        size *= sum(aval.size for aval in types(eqn.outvars) if is_inexact(aval))
        if size > self.densest[0]:
            self.densest = size, f"{what} at {self.site or 'an unknown line'}"

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        # The rule has been applied already; what is left of the call is only evaluated.
        return self.run(body, values)

    def remat(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        return self.run(body, values)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        if not any(map(has_nodes, values)):
            return [unknown(var.aval) for var in eqn.outvars]
        if type(call.construct) in BLOCKS:
            return self._dense_by_lane(eqn, call, values)
        code = stage(call.run, *(struct(x.aval) for x in eqn.invars))
        if contains(code.program.jaxpr, CALLBACKS):
            return self._dense_by_lane(eqn, call, values)
        return self.run(code.program.jaxpr, [*map(self.lift, code.consts), *values])

    def _dense_by_lane(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        """For a call to the host too, of which nothing is known but that lanes stay apart."""
        depth = len(call.lanes)
        parts = [filled(FIXED, (1,) * depth)]
        for i, x in enumerate(map(labels, values)):
            batched = [level[i] for level in reversed(call.lanes)]
            merged = self.graph.merge(x, range(sum(batched), x.ndim))
            sizes = iter(x.shape)
            parts.append(merged.reshape([next(sizes) if b else 1 for b in batched]))
        lanes = self.graph.join(*parts)
        spread = lambda aval: lanes.reshape(lanes.shape + (1,) * (aval.ndim - depth))
        return [_typed(spread(aval), aval) for aval in types(eqn.outvars)]

    def cond(
        self, eqn: JaxprEqn, branches: Sequence[Any], index: Value, values: list[Value]
    ) -> list[Value]:
        if isinstance(index, Known):
            return self.run(branches[np.clip(int(index.value), 0, len(branches) - 1)], values)
        return [self._either(outs) for outs in zip(*(self.run(b, values) for b in branches))]

    def _either(self, values: Sequence[Value]) -> Value:
        options = [option for value in values for option in rounding.alternatives(value)]
        if all(isinstance(option, Known) for option in options):
            return rounding.one_of(options)  # type: ignore[arg-type]
        return self.graph.join(*map(labels, values))

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[Value]:
        body, consts = loop.body, loop.body_consts
        return loops.any_number_of_steps(self.graph, self.run, body, consts, loop.carry, [])

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Value]:
        values = [*loop.consts, *loop.carry, *loop.xs]
        if all(isinstance(value, Known) for value in values) and can_fold(eqn):
            return self.default(eqn, values)
        return loops.scan(self.graph, self.run, loop)


def _typed(out: np.ndarray, aval: Any) -> Value:
    """Labels of this type. Integers carry no tangent."""
    carries = is_inexact(aval) or is_opaque(aval)
    out = np.asarray(out if carries else np.minimum(out, FIXED), np.int32)
    return np.broadcast_to(out, getattr(aval, "shape", ()))


def pattern_of(who: str, linear: Closure) -> sparse.csr_array:
    """The pattern of `linear(point, vector)` in its flattened `vector`, valid for every `point`."""
    point, vector = map(jax.tree.leaves, linear.parameters)
    sizes = [math.prod(leaf.shape) for leaf in vector]
    walker = Dependence(Graph(sum(sizes)))
    inputs = np.split(np.arange(FIRST, FIRST + sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    operands = [*map(walker.lift, linear.consts), *map(unknown, point)]
    operands += [nodes.reshape(leaf.shape) for nodes, leaf in zip(inputs, vector)]
    try:
        # Constants are folded now, even if the caller is being traced.
        with jax.core.eval_context():
            outs = walker.run(linear.program.jaxpr, operands)
        return reachable(walker.graph, np.concatenate([labels(out).ravel() for out in outs]))
    except TooDenseError:
        raise TooDenseError(_too_dense(who, *walker.densest)) from None


def _too_dense(who: str, size: int, culprit: str) -> str:
    cause = "Look for a sum, a dense product or a loop through which all elements meet"
    if size > MAX_ENTRIES:
        cause = (
            f"A likely cause is {culprit}, which counts as dense. Indices and matrices are "
            "followed only where they are constants, not arguments of a jit"
        )
    return (
        f"{who}: the pattern needs more than {MAX_ENTRIES:,} entries.\n{cause}. If the matrix "
        'really is dense, use products with it instead: jvp_J, hvp or method="newton-krylov".'
    )
