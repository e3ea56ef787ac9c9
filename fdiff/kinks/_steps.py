"""Zeros of `abs` and `sqrt`, and the operations whose values jump."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from fdiff._jaxpr.walker import bind
from fdiff._tracing.trees import is_real
from fdiff.kinks import _programs as programs
from fdiff.kinks._extrema import differ, keys, larger
from fdiff.kinks._markers import flaw, graft
from fdiff.kinks._nearby import Nearby, Probe, difference
from fdiff.kinks._programs import frozen, settled

# Tells the masking pass that a selection is the user's.
WHERE = "fdiff.kinks.where"


def _slope(policy: Any, x: Any) -> Any:
    return jnp.asarray(policy(frozen(x)) if callable(policy) else policy, jnp.result_type(x))


def _abs(walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    if not is_real(p.value):
        return [norm(walker, jnp.abs, p)]
    x = frozen(p.value)
    if walker.policy.abs == "limit":
        out = larger(walker, 1, p, Probe(*(-c for c in p)), "limit")
    else:
        slope = jnp.where(x == 0, _slope(walker.policy.abs, x), settled(jnp.sign, p.value))
        (out,) = walker.linear(lambda x: [slope * x], p)
    return [out._replace(value=graft(jnp.abs(x), out.value))]


def norm(walker: Nearby, f: Callable, *parts: Probe) -> Probe:
    """`f`, which is the root of the sum of the squared moduli of its arguments."""
    origin = reduce(jnp.logical_and, (frozen(p.value) == 0 for p in parts))
    parts = tuple(p.filled() for p in parts)
    squares = lambda xs: sum(jnp.real(x * jnp.conj(x)) for x in xs)
    value, slope, _, far = ([jnp.where(origin, x, 0) for x in xs] for xs in zip(*parts))
    square = Probe(squares(value), jnp.zeros_like(squares(far)), 2 * squares(slope), squares(far))
    (away,) = walker.smooth(lambda *xs: [f(*(jnp.where(origin, 1, x) for x in xs))], *parts)
    return walker.linear(lambda a, b: [jnp.where(origin, a, b)], _root(walker, square), away)[0]


def _root(walker: Nearby, p: Probe, root: Callable = jnp.sqrt) -> Probe:
    x, policy = keys(p), walker.policy.sqrt
    if policy == "limit":
        # An infinite slope remains where the argument leaves zero at a finite rate.
        special = (x.value == 0) & (x.slope == 0)
        leaves = special & ((x.far != 0) | (x.bend != 0))
        at_zero = Probe(
            flaw(jnp.where(special, p.value, 0), False, leaves),
            jnp.sqrt(jnp.where(special, walker.hold(p.bend), 0) / 2),
            jnp.where(leaves, jnp.nan, jnp.zeros_like(x.value)),
            jnp.sqrt(x.far),
        )
    else:
        special, slope = x.value == 0, _slope(policy, x.value)
        (at_zero,) = walker.linear(lambda x: [slope * jnp.where(special, x, 0)], p)
    (away,) = walker.smooth(lambda x: [root(jnp.where(special, 1, x))], p)
    (out,) = walker.linear(lambda a, b: [jnp.where(special, a, b)], at_zero, away)
    return out._replace(value=graft(root(x.value), out.value))


def _sqrt(walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    return [_root(walker, p)] if is_real(p.value) else walker.default(eqn, [p])


def _pow(walker: Nearby, eqn: JaxprEqn, base: Probe, exponent: Probe) -> list[Probe]:
    power = eqn.invars[1]
    is_half = isinstance(power, Literal) and not np.ndim(power.val) and power.val == 0.5
    if is_half and is_real(base.value):
        return [_root(walker, base, lambda x: bind(eqn, [x, exponent.value])[0])]
    if not (base.moves and exponent.moves):
        return walker.default(eqn, [base, exponent])
    # An exponent that is only data must not bring in the logarithm of a negative base.
    (both,), (one,) = (walker.default(eqn, [base, y]) for y in (exponent, Probe(exponent.value)))
    if not both.moves:
        return [both]
    fixed = frozen(exponent.far) == frozen(exponent.value)
    return [Probe(both.value, *(jnp.where(fixed, a, b) for a, b in zip(one[1:], both[1:])))]


def _side(walker: Nearby, tied: Any, a: Probe, b: Probe, signed: bool = True) -> Any:
    """The sign of `a - b` nearby, where they tie; without `signed`, any sign will do."""
    x, y = keys(a), keys(b)
    slope, bend = difference(x.slope, y.slope), difference(x.bend, y.bend)
    leading = jnp.where(slope != 0, slope, bend)
    decided, apart = abs(leading) > 0, differ(x.far, y.far)
    unknown = jnp.isnan(slope) | (apart if signed else jnp.isnan(x.far - y.far) & apart)
    walker.doubt(tied & ~decided & unknown)
    walker.jump(tied & (decided | apart))
    return jnp.where(decided, jnp.sign(leading), apart.astype(leading.dtype))


def _is_decided_here(walker: Nearby, p: Probe) -> bool:
    return walker.policy.where == "limit" and is_real(p.value)


def _compare(walker: Nearby, eqn: JaxprEqn, a: Probe, b: Probe) -> list[Probe]:
    x, y = frozen(a.value), frozen(b.value)
    (exact,) = settled(bind, eqn, [a.value, b.value])
    if not _is_decided_here(walker, a) or eqn.invars[0] is eqn.invars[1]:
        return [Probe(exact)]
    tied = (x == y) & jnp.isfinite(x)
    side = _side(walker, tied, a, b, signed=eqn.primitive.name not in ("eq", "ne", "eq_to"))
    return [Probe(jnp.where(tied, bind(eqn, [side, jnp.zeros_like(side)])[0], exact))]


def _step(walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    """`sign`, rounding, and conversion to an integer: step off the edge, then apply it."""
    if not is_real(p.value):
        return walker.default(eqn, [p])
    x, (exact,) = frozen(p.value), settled(bind, eqn, [p.value])
    if not _is_decided_here(walker, p):
        return [Probe(exact)]
    edge = on_step(eqn, x)
    (beside,) = bind(eqn, [x + _side(walker, edge, p, Probe(x)) / 4])
    return [Probe(jnp.where(edge, beside, exact))]


def on_step(eqn: JaxprEqn, x: Any) -> Any:
    """Where the staircase that `eqn` applies has a step."""
    name = eqn.primitive.name
    if name == "sign" or eqn.params.get("new_dtype") == jnp.bool_:
        return x == 0
    # Beyond this size every float is an integer, and rounding is the identity.
    small = abs(x) < 0.25 / jnp.finfo(jnp.result_type(x)).eps
    on_grid = small & (x - jnp.floor(x) == (0.5 if name == "round" else 0))
    return on_grid & (x != 0) if name == "convert_element_type" else on_grid


def _convert(walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    if jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact):
        return walker.linear(lambda x: bind(eqn, [x]), p)
    return _step(walker, eqn, p)


def _bits(walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    """`signbit` and `copysign` read the sign of a zero, which is that of its side."""
    if not _is_decided_here(walker, p):
        return walker.default(eqn, [p])
    x = frozen(p.value)
    side = _side(walker, x == 0, p, Probe(x))
    signed = jnp.where((x == 0) & (side != 0), side, x)
    return [Probe(out) for out in bind(eqn, [jnp.copysign(x, signed)])]


def _angle(walker: Nearby, eqn: JaxprEqn, y: Probe, x: Probe) -> list[Probe]:
    """`atan2` jumps across the negative axis."""
    (out,) = walker.default(eqn, [y, x])
    if not (_is_decided_here(walker, y) and y.moves):
        return [out]
    height, angle = frozen(y.value), frozen(out.value)
    cut = (height == 0) & (frozen(x.value) < 0)
    side = _side(walker, cut, y, Probe(height))
    angle = jnp.where(cut & (side * angle < 0), -angle, angle)
    return [out._replace(value=graft(angle, out.value))]


def _remainder(walker: Nearby, eqn: JaxprEqn, a: Probe, b: Probe) -> list[Probe]:
    if not _is_decided_here(walker, a):
        return walker.default(eqn, [a, b])
    x, y = frozen(a.value), frozen(b.value)
    (exact,) = settled(bind, eqn, [a.value, b.value])
    turns = jnp.round((x - exact) / y)
    edge = (exact == 0) & (x != 0)
    (multiple,) = walker.linear(lambda y: [turns * y], b)
    short = edge & (_side(walker, edge, a, multiple) * x < 0)
    turns = jnp.where(short, turns - jnp.sign(turns), turns)
    (out,) = walker.linear(lambda x, y: [x - turns * y], a, b)
    value = jnp.where(short, jnp.sign(x) * abs(y), exact)
    return [out._replace(value=graft(value, out.value))]


def _select(walker: Nearby, eqn: JaxprEqn, which: Probe, *cases: Probe) -> list[Probe]:
    with jax.named_scope(WHERE):
        if not any(case.moves for case in cases):
            return [Probe(out) for out in bind(eqn, [p.value for p in (which, *cases)])]
        return walker.linear(lambda *xs: [lax.select_n(which.value, *xs)], *cases)


def _subtract(walker: Nearby, eqn: JaxprEqn, a: Probe, b: Probe) -> list[Probe]:
    """Slopes that cancel must give zero, or their rounding would decide a later tie."""
    (out,) = walker.default(eqn, [a, b])
    if not (out.moves and a.moves and b.moves):
        return [out]
    sign = 1 if eqn.primitive.name == "sub" else -1
    cancels = lambda x, y: difference(frozen(x), sign * frozen(y)) == 0
    channels = (jnp.where(cancels(x, y), 0, z) for x, y, z in zip(a[1:], b[1:], out[1:]))
    return [Probe(out.value, *channels)]


RULES: dict[str, Callable[..., list[Probe]]] = {
    "abs": _abs,
    "sqrt": _sqrt,
    "pow": _pow,
    "rem": _remainder,
    "atan2": _angle,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bits,
    "select_n": _select,
    "add": _subtract,
    "sub": _subtract,
    **dict.fromkeys(programs.COMPARISONS, _compare),
    **dict.fromkeys(programs.STEPS, _step),
}
# The other rules only pass slopes on.
DECIDING = frozenset(RULES) - {"select_n", "add", "sub"}
