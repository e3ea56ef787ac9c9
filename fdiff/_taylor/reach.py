"""Which values move with `t`. Loops and branches must know before they are traced.

Giving every carried value a series of zeros would cost time, and turn an infinite slope at a
constant, as in `sqrt(0)`, into NaN.
"""

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import Flags
from fdiff._tracing.trees import is_inexact

# Their derivative is zero, to every order; that of `sign` only for real numbers.
_FLAT = {"bitcast_convert_type", "ceil", "floor", "round", "sign", "stop_gradient"}


def is_flat(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in _FLAT and not (name == "sign" and jnp.iscomplexobj(eqn.outvars[0].aval))


class Reach(Flags):
    """Its values are booleans, true for every value that may move."""

    def default(self, eqn: JaxprEqn, values: list[bool]) -> list[bool]:
        moving = any(values) and not is_flat(eqn)
        return [moving and is_inexact(out.aval) for out in eqn.outvars]
