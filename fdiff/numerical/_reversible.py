"""The base of the passes whose result must allow reverse mode."""

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from fdiff._loop import while_loop
from fdiff._loop.lanes import while_by_lane
from fdiff._tracing import compat
from fdiff._tracing.closures import struct
from fdiff._tracing.walker import Rewriter, Value, While


class ReversibleRewriter(Rewriter):
    """Emits `fdiff.while_loop` for each `lax.while_loop` that it walks."""

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = while_loop) -> list[Value]:
        cond = lambda carry: self.run(loop.cond, [*loop.cond_consts, *carry])[0]
        body = lambda carry: self.run(loop.body, [*loop.body_consts, *carry])
        has_lanes = struct(compat.opened(loop.cond)[0].outvars[0].aval).shape
        return (while_by_lane if has_lanes else while_loop)(cond, body, list(loop.carry))
