"""What the passes know about jaxprs: families of primitives, and JAX's own functions."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import has_custom_rule
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage, struct
from fdiff._tracing.trees import is_inexact

FOR_VALUE = "fdiff.value"


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


COMPARISONS = _names("eq ne lt le gt ge eq_to lt_to le_to")
STEPS = _names("sign floor ceil round")
# The slope, or the value, is not finite somewhere.
STEEP = _names(
    "sqrt rsqrt cbrt pow integer_pow div log log1p exp exp2 expm1 asin acos acosh atanh atan2 "
    "erf_inv lgamma digamma sinh cosh"
)
# Linear in their floating operands, with coefficients that cannot cancel.
STRUCTURAL = _names(
    "broadcast_in_dim reshape squeeze transpose rev slice dynamic_slice dynamic_update_slice "
    "concatenate stack unstack split tile pad gather scatter scatter-add reduce_sum cumsum "
    "reduce_window_sum"
)
ADDITIVE = _names("add add_any sub neg copy")
# Each element of the result is a copy of one element of the operands, chosen by size.
POOLS = _names("cummax cummin reduce_window_max reduce_window_min scatter-max scatter-min")

_SETTLED = "fdiff.kinks.settled"
_JAX = os.path.dirname(jax.__file__) + os.sep
# JAX gives these a custom rule, but they are plain maxima and minima.
_RECTIFIERS = _names("relu relu6")
# These run a function of the user's.
_HIGHER_ORDER = _names("_custom_root _odeint")
# Smooth functions whose code branches, and gets the derivatives right where it does.
_SMOOTH = _names("sinc i0 i1 log_ndtr ndtr erfcx expm")


def library_name(eqn: JaxprEqn) -> str:
    """The name of the function of JAX's own that this equation calls; else empty."""
    if eqn.primitive.name != "jit" and not has_custom_rule(eqn):
        return ""
    body, _ = compat.opened(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])
    name, _, place = (body.debug_info.func_src_info or "").partition(" at ")
    return name if place.startswith(_JAX) else ""


def is_rectifier(eqn: JaxprEqn) -> bool:
    return library_name(eqn) in _RECTIFIERS


def is_smooth_call(eqn: JaxprEqn) -> bool:
    """Whether JAX has already dealt with the ties inside this call, as in `softplus`."""
    name = library_name(eqn)
    ruled = bool(name) and has_custom_rule(eqn)
    return name in _SMOOTH or (ruled and name not in _RECTIFIERS | _HIGHER_ORDER)


def is_atomic(eqn: JaxprEqn) -> bool:
    """Whether the ties inside this call say nothing about the function that it computes."""
    return is_smooth_call(eqn) or library_name(eqn) in ("hypot", "det")


def is_for_value(eqn: JaxprEqn) -> bool:
    """Whether it freezes an input of the second evaluation, which gives `resolve` its value."""
    return eqn.primitive.name == "stop_gradient" and FOR_VALUE in str(eqn.source_info.name_stack)


def frozen(x: Any) -> Any:
    """`x` without sensitivity. An enclosing pass sees no kink in what is computed from it."""
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) and is_inexact(x) else x


def settled(decide: Callable, *xs: Any) -> Any:
    """`decide(*xs)`, which has no sensitivity, and in which an enclosing pass sees no kink.

    The operands are not frozen: an integrator must see that the decision moves with them, or it
    would step over a moving jump without a word.
    """
    with jax.named_scope(_SETTLED):
        return jax.tree.map(frozen, decide(*xs))


def is_settled(eqn: JaxprEqn) -> bool:
    return _SETTLED in str(eqn.source_info.name_stack)


def hidden_search(eqn: JaxprEqn) -> Closure | None:
    """The comparisons of a `searchsorted` that JAX traced as one operation; else `None`."""
    hidden = eqn.params.get("_prim")
    if type(hidden).__name__ != "SearchSorted":
        return None
    return stage(eqn.params["_prim"].expand, *(struct(x.aval) for x in eqn.invars))
