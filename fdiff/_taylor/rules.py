"""The series of JAX's primitives. One without an entry is expanded from its derivative rule."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from fdiff._compile.flaw import Flaw
from fdiff._jaxpr.walker import bind
from fdiff._taylor import elementary, linear_solves, written
from fdiff._taylor.expansion import CONSTRUCTS, Expansion
from fdiff._taylor.from_rule import from_rule
from fdiff._taylor.series import (
    WRITTEN_OUT,
    Series,
    Value,
    as_series,
    degree,
    head,
    moves,
    paired,
    powers,
    product,
    quotient,
    series,
    stack,
    stored,
    terms,
    unstack,
)
from fdiff._tracing.trees import push

# Linear in their floating operands, at least on each piece.
_LINEAR = """
    add add_any broadcast_in_dim clamp complex concatenate conj convert_element_type copy cummax
    cummin cumsum device_put dynamic_slice dynamic_update_slice fft gather imag max min name neg
    optimization_barrier pad real reduce_max reduce_min reduce_precision reduce_sum
    reduce_window_max reduce_window_min reduce_window_sum rem reshape rev scatter scatter-add
    scatter-max scatter-min scatter-sub select_n sharding_constraint slice sort split squeeze stack
    sub tile top_k transpose unstack
"""
LINEAR = frozenset(_LINEAR.split())

# Primitive -> the name of its recurrence in `written` and in `elementary`, and its parameters.
_UNARY: dict[str, tuple] = {
    **dict.fromkeys(["exp", "exp2", "expm1"], ("exp",)),
    "sin": ("oscillator", jnp.cos, -1),
    "cos": ("oscillator", lambda x: -jnp.sin(x), -1),
    "sinh": ("oscillator", jnp.cosh, 1),
    "cosh": ("oscillator", jnp.sinh, 1),
    "tan": ("riccati", 1, 0, 1),
    "tanh": ("riccati", 1, 0, -1),
    "logistic": ("riccati", 0, 1, -1),
    "sqrt": ("radical", 1 / 2),
    "rsqrt": ("radical", -1 / 2),
    "cbrt": ("radical", 1 / 3),
}
MULTILINEAR = {*LINEAR, "conv_general_dilated", "dot_general", "mul"}
# The primitives whose rules take a tail that is shorter than the order.
POLYNOMIAL = {*MULTILINEAR, *_UNARY, "div", "integer_pow", "jit", "pow", "square"}


def _linear(walker: Expansion, eqn: JaxprEqn, *values: Value) -> list[Value]:
    """Every coefficient is mapped as a tangent is, so ties break as in JAX."""
    heads, longest = tuple(map(head, values)), max(map(degree, values))
    mapped = lambda tangents: push(lambda *xs: bind(eqn, xs), heads, tangents)[1]
    if longest > WRITTEN_OUT:
        given = tuple(as_series(x, longest).tail if moves(x) else None for x in values)
        tails = jax.vmap(mapped, in_axes=-1, out_axes=-1)(given)
    else:
        rows = map(mapped, zip_longest(*(terms(x)[1:] for x in values)))
        tails = [None if column[0] is None else column for column in zip(*rows)]
    return [y if tail is None else Series(y, tail) for y, tail in zip(bind(eqn, heads), tails)]


def _beside_value(eqn: JaxprEqn, values: tuple, rule: Callable) -> list[Value]:
    """The equation's own value, with the tail of the stack or list that `rule` makes from it."""
    (y0,) = bind(eqn, [head(x) for x in values])
    found = rule(y0)
    return [series(y0, found[1:] if isinstance(found, list) else found[..., 1:])]


def _recurred(order: int, y0: Array, x: Series, recurrence: str, *parameters: Any) -> Any:
    if order <= WRITTEN_OUT:
        return getattr(written, recurrence)(*parameters, order, y0, terms(x))
    return getattr(elementary, recurrence)(*parameters, order, y0, stack(x, degree(x)))


def _unary(walker: Expansion, eqn: JaxprEqn, x: Series) -> list[Value]:
    name = eqn.primitive.name
    line = jax.tree.map(lambda c: c * float(np.log(2)), x) if name == "exp2" else x
    start = lambda y0: jnp.exp(x.head) if name == "expm1" else y0
    rule = lambda y0: _recurred(walker.order, start(y0), line, *_UNARY[name])
    return _beside_value(eqn, (x,), rule)


def _times(order: int, a: Value, b: Value) -> Any:
    if (order := min(degree(a) + degree(b), order)) > WRITTEN_OUT:
        return product(stack(a, order), stack(b, order))
    if a is b:
        return written.square(order, terms(a))
    return written.product(order, head(a) * head(b), terms(a), terms(b))


def _over(order: int, y0: Array, a: Value, b: Value) -> Any:
    if order <= WRITTEN_OUT:
        return written.quotient(order, y0, terms(a), terms(b))
    return quotient(y0, stack(a, order), stack(b, degree(b)))


def _mul(walker: Expansion, eqn: JaxprEqn, a: Value, b: Value) -> list[Value]:
    if min(degree(a) + degree(b), walker.order) <= WRITTEN_OUT or not (moves(a) and moves(b)):
        return _bilinear(walker, eqn, a, b)
    return _beside_value(eqn, (a, b), lambda _: _times(walker.order, a, b))


def _bilinear(walker: Expansion, eqn: JaxprEqn, a: Value, b: Value) -> list[Value]:
    if not (moves(a) and moves(b)):
        return _linear(walker, eqn, a, b)
    order, times = min(degree(a) + degree(b), walker.order), lambda *pair: bind(eqn, pair)[0]

    def rule(y0: Array) -> Any:
        if order <= WRITTEN_OUT:
            return written.product(order, y0, terms(a), terms(b), times)
        stacks = stack(a, order), stack(b, order)
        term = lambda k: jax.vmap(times, in_axes=-1)(*paired(*stacks, k)).sum(0)
        return jnp.moveaxis(lax.map(term, powers(stacks[0])), 0, -1)

    return _beside_value(eqn, (a, b), rule)


def _dot(walker: Expansion, eqn: JaxprEqn, a: Value, b: Value) -> list[Value]:
    # Reverse mode transposes each coefficient's cotangent. Unless that is stored first, XLA
    # computes it again inside the transposition, reading every operand across its rows.
    return list(map(stored, _bilinear(walker, eqn, a, b)))


def _div(walker: Expansion, eqn: JaxprEqn, a: Value, b: Value) -> list[Value]:
    rule = lambda y0: _over(walker.order, y0, a, b)
    return _beside_value(eqn, (a, b), rule) if moves(b) else _linear(walker, eqn, a, b)


def _whole_power(x: Value, exponent: int, order: int) -> Any:
    """By repeated squaring, which unlike a recurrence does not divide by `x`."""
    one = jnp.ones_like(head(x))
    if exponent < 0:
        return _whole_power(unstack(_over(order, one / head(x), one, x)), -exponent, order)
    if exponent == 0:
        return [one, jnp.zeros_like(one)]
    if exponent == 1:
        return terms(x) if degree(x) <= WRITTEN_OUT else stack(x, degree(x))
    even = _whole_power(unstack(_times(order, x, x)), exponent // 2, order)
    return _times(order, unstack(even), x) if exponent % 2 else even


def _integer_pow(walker: Expansion, eqn: JaxprEqn, x: Series) -> list[Value]:
    return _beside_value(eqn, (x,), lambda _: _whole_power(x, eqn.params.get("y", 2), walker.order))


def _pow(walker: Expansion, eqn: JaxprEqn, x: Value, exponent: Value) -> list[Value]:
    def rule(y0: Array) -> Any:
        if moves(exponent):
            # As in JAX, a fixed base of 0 gives a constant.
            base = x if moves(x) else jnp.where(x == 0, 1, x)
            logarithm = walker.apply(lambda b, e: e * jnp.log(b), base, exponent)
            return _recurred(walker.order, y0, logarithm, "exp")
        number = _real_literal(eqn.invars[1])
        if number is not None and number.is_integer():
            return _whole_power(x, int(number), walker.order)
        # Below 1 no derivative exists at 0, where the recurrence divides by zero.
        if number is not None and number < 1 and walker.order <= WRITTEN_OUT:
            return written.radical(number, walker.order, y0, terms(x))
        return elementary.power(stack(x, walker.order), exponent)

    return _beside_value(eqn, (x, exponent), rule)


def _real_literal(atom: Any) -> float | None:
    if not isinstance(atom, Literal) or np.ndim(atom.val) or np.iscomplexobj(atom.val):
        return None
    return float(atom.val)


def _abs(walker: Expansion, eqn: JaxprEqn, x: Series) -> list[Value]:
    return from_rule(walker, eqn, [x]) if jnp.iscomplexobj(x.head) else _linear(walker, eqn, x)


def _flaw(walker: Expansion, flaw: Flaw, x: Value, *masks: Any) -> Value:
    first, *rest = (flaw.after(k, head(x), *masks) for k in range(walker.order + 1))
    return series(first, rest)


CONSTRUCTS[Flaw] = _flaw
PRIMITIVES: dict[str, Callable[..., list[Value]]] = {
    **dict.fromkeys(LINEAR, _linear),
    **dict.fromkeys(_UNARY, _unary),
    "abs": _abs,
    "conv_general_dilated": _bilinear,
    "custom_linear_solve": linear_solves.custom,
    "div": _div,
    "dot_general": _dot,
    "integer_pow": _integer_pow,
    "mul": _mul,
    "pow": _pow,
    "square": _integer_pow,
    "triangular_solve": linear_solves.triangular,
}
