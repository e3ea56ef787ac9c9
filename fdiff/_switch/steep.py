"""Narrow features between samples, found through the arguments of steep operations.

A narrow feature of a function is nearly always a wide one of some value inside it: the argument of
`exp` in a Gaussian, or the denominator of a Lorentzian, is a parabola. So two samples of such an
argument and of its slope show whether a feature lies between them.

A *saturating* operation, such as `tanh`, makes its transition within a few units of zero. A
*singular* one, such as division, has no scale of its own, and is steep where its argument is
nearest to zero. The level of a kink that is not located counts as singular too, since kinks can
form a pulse.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A `pow` is the `exp` of its result's logarithm. That is watched as `SATURATING` if the exponent
# varies, and as `POWER` if the base varies and the exponent is high.
SATURATING, POWER, SINGULAR, KINK = KINDS = "saturating", "power", "singular", "kink"
_SATURATES = {"atan", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "sinh", "tanh"}
# Primitive -> the operand that it divides by, or takes a root or a logarithm of.
_SINGULAR = {"cbrt": 0, "div": 1, "log": 0, "log1p": 0, "log2": 0, "rsqrt": 0, "sqrt": 0}
# From this exponent on, a power is as steep as the exponential of its logarithm.
_HIGH_POWER = 8
# Samples resolve an argument that moves by no more than this many units between them.
_RESOLVED = 1.5
# A saturating operation makes its transition within `_ACTIVE` of zero. Beyond `SPENT` nothing is
# left of it: exp(-80) is 2e-35.
_ACTIVE, SPENT = 4, 80


def steep_operands(eqn: Any) -> list[tuple[str, int]]:
    """The kind and the operand of each argument to be watched in this equation."""
    name = eqn.primitive.name
    if not eqn.outvars or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return []
    if name in _SATURATES:
        return [(SATURATING, 0)]
    if name == "integer_pow":
        power = eqn.params["y"]
        return [(POWER, 0)] * (abs(power) >= _HIGH_POWER) + [(SINGULAR, 0)] * (power < 0)
    if name == "pow":
        high = bool(abs(getattr(eqn.invars[1], "val", _HIGH_POWER)) >= _HIGH_POWER)
        return [(SATURATING, 1), (SINGULAR, 0)] + [(POWER, 0)] * high
    return [(SINGULAR, _SINGULAR[name])] if name in _SINGULAR else []


def argument(kind: str, eqn: Any, values: list[Any]) -> Array:
    """The steep argument of this `kind` in the equation, as a real number."""
    name = eqn.primitive.name
    if kind == KINK:
        return values[0] - sum(values[1:])
    if kind == SINGULAR:
        x = values[_SINGULAR.get(name, 0)] + (name == "log1p")
        return jnp.abs(x) if jnp.iscomplexobj(x) else x
    if name in _SATURATES:
        return jnp.real(values[0])
    power = jnp.real(eqn.params["y"] if name == "integer_pow" else values[1])
    logarithm = power * jnp.log(jnp.abs(values[0]))
    return logarithm if kind == SATURATING else jnp.where(abs(power) >= _HIGH_POWER, logarithm, 0)


class Steep(NamedTuple):
    """The steep arguments at a point, and their derivatives in the direction of travel."""

    value: Array
    slope: Array


class Gap(NamedTuple):
    """What lies between two samples, for each argument.

    It `hides` a feature: a `peak`, where the argument turns back, or else a step. The argument is
    `swift` if the samples are too far apart to resolve one.
    """

    hides: Array
    peak: Array
    swift: Array


def between(first: Steep, last: Steep, distance: Array, singular: Any) -> Gap:
    """The `Gap` between two samples, whose slopes are in the direction from `first` to `last`."""
    side, other, sets_out, arrives = map(jnp.sign, (first.value, last.value, first[1], last[1]))
    least, rise = jnp.minimum(abs(first.value), abs(last.value)), last.value - first.value
    swing = jnp.maximum(abs(first.slope), abs(last.slope)) * distance
    swift = swing > _RESOLVED * jnp.where(singular, least, 1)
    dips = (side * sets_out < 0) & (other * arrives > 0)
    turns_twice = (sets_out == arrives) & (sets_out * jnp.sign(rise) < 0)
    # A pole or a root that changes sign has wide flanks, which error control sees.
    matters = jnp.where(singular, side == other, least <= swing + SPENT)
    layer = jnp.logical_not(singular) & (least < _ACTIVE) & (abs(rise) > _RESOLVED)
    hides = (dips | turns_twice) & swift & matters | layer
    return Gap(hides, hides & dips & (side == other), swift)


@jax.jit
def lies_behind(sample: Steep, distance: Array, singular: Any) -> Array:
    """Whether a saturating argument may have made its transition within this `distance` before."""
    # The factor allows for the rounding of the distance.
    size, rise = abs(sample.value), jnp.sign(sample.value) * sample.slope * (2 * distance)
    return jnp.logical_not(singular) & (size >= _ACTIVE) & (size <= rise)
