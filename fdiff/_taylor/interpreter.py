"""The walker that evaluates a jaxpr on series, and which rule it takes for each equation."""

from jax.extend.core import JaxprEqn

from fdiff._device.fusion import Chains
from fdiff._jaxpr.construct import Call
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, leaves
from fdiff._taylor.from_rule import RuleReplacesFunction, from_derivative, from_rule
from fdiff._taylor.rules import LINEAR, POLYNOMIAL, PRIMITIVES
from fdiff._taylor.series import WRITTEN_OUT, Value, as_series, moves, stored
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import PyTree

# A written-out recurrence is as long as the order, so XLA fuses three of them at the highest.
_LONGEST_CHAIN = 3 * WRITTEN_OUT


class Unfusing(Expansion):
    """Stores a series now and then, where recurrences are written out."""

    def __init__(self, order: int, loops: int = 0) -> None:
        super().__init__(order, loops)
        self.chains = Chains(_LONGEST_CHAIN, stored)

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        outs, name = super().equation(eqn, values), eqn.primitive.name
        if self.order > WRITTEN_OUT:
            return outs
        linear = name in LINEAR or (name == "mul" and not all(map(moves, values)))
        length = 0 if linear else self.order
        return [self.chains.extended(values, length, y) if moves(y) else y for y in outs]


class Interpreter(Unfusing):
    rules = PRIMITIVES

    def through(self, f: Closure, *args: PyTree) -> PyTree:
        try:
            return self.inlined(f, *args)
        except RuleReplacesFunction:
            outs = from_derivative(self, f, self._in_full([*f.consts, *leaves(args)]))
        return f.program.out_tree.unflatten(outs)

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        short = eqn.primitive.name in POLYNOMIAL
        return super().equation(eqn, values if short else self._in_full(values))

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        if eqn.primitive.name == "cond":
            return self.by_platform(eqn, values[1:])
        return from_rule(self, eqn, values)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        rule = CONSTRUCTS.get(type(call.construct))
        if rule is None:
            return from_rule(self, eqn, values)
        lane = lambda values: leaves(rule(self, call.construct, *call.in_tree.unflatten(values)))
        return call.per_lane(lane, values)

    def _in_full(self, values: list[Value]) -> list[Value]:
        return [as_series(x, self.order) if moves(x) else x for x in values]
