"""Three operations that cost nothing to evaluate, and matter only to derivatives."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._tracing.construct import Construct
from fdiff.kinks._programs import frozen


def _like(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


@dataclass(frozen=True)
class Differentiated(Construct):
    """Whether the arguments are differentiated at least `times` times.

    Under `jit`, parameters and data are traced alike. Only a derivative rule can tell them apart,
    and only parameters may be moved to a nearby point: `where(data == 0, ...)` is no kink.
    """

    times: int = 1

    def run(self, *xs: Any) -> Any:
        return jnp.zeros((), bool)

    def result(self, *xs: Any) -> Any:
        return jax.ShapeDtypeStruct((), bool)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, None]:
        done = self.times == 1
        return jnp.ones((), bool) if done else Differentiated(self.times - 1)(*args), None


@dataclass(frozen=True)
class Graft(Construct):
    """The value of the first argument, with the derivatives of the second."""

    def run(self, value: Any, carrier: Any) -> Any:
        return value

    def result(self, value: Any, carrier: Any) -> Any:
        return _like(value)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        return self(*args), tangents[1]


@dataclass(frozen=True)
class Flaw(Construct):
    """A function of `x` whose derivatives from `order` on are NaN under `mask`; all else is 0."""

    order: int = 1

    def run(self, mask: Any, x: Any) -> Any:
        zeros = jnp.zeros_like(x)
        return zeros if self.order else jnp.where(mask, jnp.nan, zeros)

    def result(self, mask: Any, x: Any) -> Any:
        return _like(x)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        slope = Flaw(max(self.order - 1, 0), site=self.site)(*args)
        return self(*args), slope * tangents[1]


def graft(value: Any, carrier: Any) -> Any:
    return Graft()(frozen(value), carrier)


def flaw(order: int, mask: Any, x: Any) -> Any:
    """Zero, to be added to what has no derivative of this order in `x` under `mask`."""
    return Flaw(order)(*jnp.broadcast_arrays(mask, x))
