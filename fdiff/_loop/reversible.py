"""The base of the passes whose result must allow reverse mode."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._device.lanes import choose_by_lane
from fdiff._jaxpr.walker import Rewriter, Value, While
from fdiff._loop.loop import while_loop
from fdiff._tracing import compat
from fdiff._tracing.closures import struct


class ReversibleRewriter(Rewriter):
    """Emits `fdiff.while_loop` for each `lax.while_loop` that it walks."""

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = while_loop) -> list[Value]:
        cond = lambda carry: self.run(loop.cond, [*loop.cond_consts, *carry])[0]
        body = lambda carry: self.run(loop.body, [*loop.body_consts, *carry])
        has_lanes = struct(compat.opened(loop.cond)[0].outvars[0].aval).shape
        return (_while_by_lane if has_lanes else while_loop)(cond, body, list(loop.carry))


def _while_by_lane(cond: Callable, body: Callable, carry: list[Any]) -> list[Any]:
    """A loop that `vmap` has already batched. The arrays' leading axes are the predicate's.

    The body also runs on finished lanes. Discarding its result there is not enough: a lane may
    have left the body's domain, and in reverse mode zero times NaN would reach shared inputs. So a
    finished lane repeats its last step, and one that takes none repeats another lane's first.
    """

    def step(state: tuple) -> tuple:
        going, carry, harmless = state
        entering = choose_by_lane(going, carry, harmless)
        carry = choose_by_lane(going, body(entering), carry)
        return cond(carry), carry, lax.stop_gradient(entering)

    going = cond(carry)
    if not going.size:
        return carry
    runner = jnp.unravel_index(jnp.argmax(going), going.shape)
    borrowed = [lax.broadcast(x[runner], going.shape) for x in lax.stop_gradient(carry)]
    return while_loop(lambda state: state[0].any(), step, (going, carry, borrowed))[1]
