"""Whether a program could turn a failure's NaN into a finite number, read without running it."""

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import CALLBACKS, Flags, While, inner_jaxprs
from fdiff._tracing.closures import Closure, closures_in
from fdiff._tracing.trees import is_inexact

# With floating results that may be finite because of a NaN.
_ORDERING = {"sort", "top_k", "reduce_max", "reduce_min", "pow", *CALLBACKS}


def tests_for_nan(eqn: JaxprEqn) -> bool:
    """Whoever asks whether a value is NaN, or infinite, has thought of the failure."""
    if eqn.primitive.name not in ("eq", "ne"):
        return eqn.primitive.name == "is_finite"
    infinite = lambda x: isinstance(x, Literal) and is_inexact(x.aval) and np.isinf(x.val).all()
    return eqn.invars[0] is eqn.invars[1] or any(map(infinite, eqn.invars))


def decides(eqn: JaxprEqn) -> bool:
    discrete = not all(is_inexact(out.aval) for out in eqn.outvars)
    return eqn.primitive.name in _ORDERING or (discrete and not tests_for_nan(eqn))


class _Reached(Flags):
    """Its values say whether they may hold a failure's NaN; for a boolean, a test for that."""

    found = False

    def literal(self, literal: Literal) -> bool:
        return bool(is_inexact(literal.aval) and np.isnan(literal.val).any())

    def default(self, eqn: JaxprEqn, values: list[bool]) -> list[bool]:
        floats = any(v and is_inexact(x.aval) for v, x in zip(values, eqn.invars))
        self.found |= floats and (decides(eqn) or bool(inner_jaxprs(eqn)))
        masks = eqn.primitive.name == "select_n" and values[0] and not all(values)
        return [floats and not masks if is_inexact(x.aval) else any(values) for x in eqn.outvars]

    def custom(self, eqn: JaxprEqn, body: Any, values: list[bool]) -> list[bool]:
        return self.run(body, values)

    hidden = custom

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[bool]:
        carry = super().loop(eqn, loop)
        self.run(loop.cond, [*loop.cond_consts, *carry])
        return carry

    def construct(self, eqn: JaxprEqn, call: Call, values: list[bool]) -> list[bool]:
        reached = any(values) or call.construct.can_fail
        for f in closures_in(call.in_tree.unflatten(values)):
            reached |= any(self.throughout(f, f.consts, any(values)))
        # Its own arguments may hold what its closures return.
        for f in closures_in(call.in_tree.unflatten(values)) if not call.construct.can_fail else ():
            self.throughout(f, f.consts, reached)
        return [reached and is_inexact(out.aval) for out in eqn.outvars]


def may_hide_failure(f: Closure) -> bool:
    walker = _Reached()
    walker.throughout(f, [False] * len(f.consts), False)
    return walker.found
