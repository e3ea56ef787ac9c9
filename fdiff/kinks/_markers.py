"""Operations that cost nothing to evaluate, and matter only to derivatives."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._compile import Construct
from fdiff._compile.flaw import Flaw
from fdiff._errors import NotDifferentiableError
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, heads
from fdiff._taylor.series import Series, Value, head, moves
from fdiff._tracing.sites import call_site
from fdiff.kinks._programs import frozen


def _like(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


@dataclass(frozen=True)
class Differentiated(Construct):
    """1.0 if the arguments are differentiated at least `times` times, and otherwise 0.0.

    Under `jit`, parameters and data are traced alike. Only a derivative rule can tell them apart,
    and only parameters may be moved to a nearby point: `where(data == 0, ...)` is no kink.
    """

    times: int = 1

    def run(self, *xs: Any) -> Any:
        return jnp.zeros((), jnp.float32)

    def result(self, *xs: Any) -> Any:
        return jax.ShapeDtypeStruct((), jnp.float32)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, None]:
        return self.after(1, *args), None

    def after(self, times: int, *xs: Any) -> Any:
        left = self.times - times
        return Differentiated(left)(*xs) if left > 0 else jnp.ones((), jnp.float32)


@dataclass(frozen=True)
class Heading(Construct):
    """The slope, bend and far value that are given for `x`. An enclosing pass puts in its own."""

    def run(self, x: Any, *channels: Any) -> Any:
        return channels

    def result(self, x: Any, *channels: Any) -> Any:
        return tuple(map(_like, channels))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        return args[1:], (None,) * len(args[1:])


@dataclass(frozen=True)
class Graft(Construct):
    """The value of the first argument, with the derivatives of the second."""

    def run(self, value: Any, carrier: Any) -> Any:
        return value

    def result(self, value: Any, carrier: Any) -> Any:
        return _like(value)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        return self(*args), tangents[1]


def _no_derivative(site: str) -> Exception:
    return NotDifferentiableError(
        f"kinks, called at {site}, found no derivative: the function jumps there, or sits on "
        "repeated eigenvalues, or on a tie or a square root's zero that two derivatives cannot "
        "decide.\nkinks.find lists the points. Choose a slope for them with max=, abs=, sqrt= or "
        'where="selected" in kinks.resolve.'
    )


def differentiated(times: int, *xs: Any) -> Any:
    return frozen(Differentiated(times)(*xs)) > 0


def graft(value: Any, carrier: Any) -> Any:
    return Graft()(frozen(value), carrier)


def flaw(x: Any, *masks: Any) -> Any:
    """Zero, with derivatives in `x` that are NaN from order `k` on under the `k`th mask."""
    return Flaw(_no_derivative, site=call_site(), raises=False)(x, False, *masks)


def spoiled(x: Any, mask: Any) -> Any:
    """`x`, but NaN under the mask."""
    return x * (1 + Flaw(_no_derivative, site=call_site(), raises=False)(frozen(x), mask))


def _differentiated_series(walker: Expansion, marker: Differentiated, *xs: Value) -> Any:
    return marker.after(walker.order, *heads(xs))


def _heading_series(walker: Expansion, marker: Heading, x: Value, *channels: Value) -> Any:
    return tuple(heads(channels))


def _graft_series(walker: Expansion, marker: Graft, value: Value, carrier: Value) -> Value:
    first = marker(head(value), head(carrier))
    return Series(first, carrier.tail) if moves(carrier) else first


CONSTRUCTS[Differentiated] = _differentiated_series
CONSTRUCTS[Heading] = _heading_series
CONSTRUCTS[Graft] = _graft_series
