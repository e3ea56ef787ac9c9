"""Keys that are equal for programs that compute the same thing, however they were written down."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import bind, has_custom_rule, is_entered
from fdiff._tracing import compat
from fdiff._tracing.closures import Program, stage, struct
from fdiff._tracing.trees import is_inexact, split

# Parameters that hold a custom rule: new objects on each trace, so the rule's trace stands in.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


class _Same:
    """Equal for the same object only, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class Fingerprint:
    """Builds one key. What cannot be compared makes it unequal to every other.

    `depth` is how many times the code will be differentiated, and so how deep custom rules count;
    at infinite depth none can be compared.
    With `hoist`, float literals and constant arrays are left out of the key and gathered in
    `hoisted`, in an order that the key determines.
    """

    def __init__(self) -> None:
        self.hoisted: list[Any] = []
        self._slots: dict[int, int] = {}
        self._seen: dict[tuple, int] = {}

    def call(self, call: Call, depth: float, hoist: bool) -> Hashable:
        depth += call.construct.differentiates
        with call.construct.held():  # JAX keeps the first trace of a custom rule.
            tree = self._tree(call.in_tree, depth, hoist)
        return call.construct, tree, call.out_tree, call.shapes, call.lanes

    def _tree(self, tree: Any, depth: float, hoist: bool) -> Hashable:
        if (node := tree.node_data()) is None:
            return None
        children = tuple(self._tree(child, depth, hoist) for child in tree.children())
        return node[0], self._param(node[1], depth, hoist), children

    def _jaxpr(self, closed: Any, depth: float, hoist: bool) -> Hashable:
        name = (_Same(closed), depth, hoist)
        if name in self._seen:
            return self._seen[name]
        self._seen[name] = len(self._seen)
        jaxpr, consts = compat.opened(closed)
        numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atom: Any) -> Hashable:
            if not isinstance(atom, Literal):
                return numbers[atom]
            if hoist and is_inexact(atom.aval):
                return atom.aval, self._slot(atom)
            return atom.aval, np.asarray(atom.val).tobytes()

        parts: list[Hashable] = [tuple(var.aval for var in numbers)]
        parts += [self._slot(c) if hoist else _Same(c) for c in consts]
        for eqn in jaxpr.eqns:
            parts.append((self.equation(eqn, depth, hoist), *map(read, eqn.invars)))
            numbers.update({var: len(numbers) + i for i, var in enumerate(eqn.outvars)})
        return *parts, tuple(map(read, jaxpr.outvars))

    def equation(self, eqn: JaxprEqn, depth: float, hoist: bool) -> Hashable:
        """The key of an equation without its operands."""
        hoist = hoist and is_entered(eqn)
        custom = has_custom_rule(eqn)
        if (body := compat.hidden_body(eqn)) is not None:
            rule = self._rule(eqn, depth) if depth else None
            return self._jaxpr(body, depth, False), rule, compat.context_of(eqn)
        params = tuple(
            (name, self._param(value, depth, hoist))
            for name, value in eqn.params.items()
            if not (custom and name in _RULES)
        )
        rule = self._rule(eqn, depth) if custom and depth else None
        return eqn.primitive, params, rule, compat.context_of(eqn)

    def _rule(self, eqn: JaxprEqn, depth: float) -> Hashable:
        if depth == math.inf:
            return object()
        avals = [struct(x.aval) for x in eqn.invars]
        fixed = eqn.params.get("num_consts", 0)

        def derivative(*operands: Any) -> Any:
            xs, frame = split(operands[fixed:])
            f = lambda *xs: split(bind(eqn, [*operands[:fixed], *frame.fill(xs)]))[0]
            if not compat.is_reverse_only(eqn):
                return jax.jvp(f, xs, xs)
            ys, backward = jax.vjp(f, *xs)
            return ys, backward(ys)

        try:
            rule = stage(derivative, *avals)
        except Exception:  # The rule may never be needed; if it is, it raises again there.
            return object()
        consts = tuple(self._param(c, 0, False) for c in rule.consts)
        return self._jaxpr(rule.program.jaxpr, depth - 1, False), consts

    def _slot(self, constant: Any) -> int:
        if id(constant) not in self._slots:
            self._slots[id(constant)] = len(self.hoisted)
            self.hoisted.append(constant)
        return self._slots[id(constant)]

    def _param(self, value: Any, depth: float, hoist: bool) -> Hashable:
        if isinstance(value, Call):
            return self.call(value, depth, hoist)
        if isinstance(value, Program):
            return self._jaxpr(value.jaxpr, depth, hoist), value.in_tree, value.out_tree
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._jaxpr(value, depth, hoist)
        if isinstance(value, tuple | list):
            return tuple(self._param(item, depth, hoist) for item in value)
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, value.tobytes()
        try:
            hash(value)
        except TypeError:
            return _Same(value)
        return repr(type(value)), value
