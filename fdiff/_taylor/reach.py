"""Which values move with `t`. Loops and branches must know before they are traced.

Giving every carried value a series of zeros would cost time, and turn an infinite slope at a
constant, as in `sqrt(0)`, into NaN.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from fdiff._taylor.rules import is_flat
from fdiff._tracing.trees import is_inexact
from fdiff._tracing.walker import Scan, Walker, While


class Reach(Walker):
    """Its values are booleans, true for every value that may move."""

    def lift(self, constant: Any) -> bool:
        return False

    def default(self, eqn: JaxprEqn, values: list[bool]) -> list[bool]:
        moving = any(values) and not is_flat(eqn)
        return [moving and is_inexact(out.aval) for out in eqn.outvars]

    def remat(self, eqn: JaxprEqn, body: Any, values: list[bool]) -> list[bool]:
        return self.run(body, values)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[bool]:
        return self.repeated(loop.body, loop.consts, loop.carry, loop.xs)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[bool]:
        return self.repeated(loop.body, loop.body_consts, loop.carry)

    def cond(
        self, eqn: JaxprEqn, branches: Sequence[Any], index: bool, values: list[bool]
    ) -> list[bool]:
        return [any(outs) for outs in zip(*(self.run(branch, values) for branch in branches))]

    def repeated(
        self, body: Any, consts: Sequence[bool], carry: list[bool], xs: Sequence[bool] = ()
    ) -> list[bool]:
        """The outputs of a loop's body, with each carried value that moves at any step."""
        while True:
            outs = self.run(body, [*consts, *carry, *xs])
            reached = [old or new for old, new in zip(carry, outs)]
            if reached == carry:
                return carry + outs[len(carry) :]
            carry = reached
