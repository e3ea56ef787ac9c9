"""Errors that no slope shows: rounding may have flipped a comparison, or moved an index.

An operation that decides, or that reads a decision, runs again on operands that their errors have
moved. The change in its result is added to that result's error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.rounding import shake_p
from fdiff._jaxpr.walker import CALLBACKS, ELEMENTWISE, bind, holds
from fdiff._tracing.scattered import scattered
from fdiff._tracing.trees import is_inexact

# The estimate is so many times the mean size of the draws. It balances how often the true error is
# covered against how far it is overstated, as measured by `python -m experiments rounding_errors`.
MARGIN = 2.25
_STEPS = {"ceil", "floor", "round", "sign"}
# The integers that others return, such as pivots, make no difference to what they compute.
_DECIDING = ELEMENTWISE | {"argmax", "argmin", "bitcast_convert_type", "sort", "top_k"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Decided:
    """Booleans or integers, which have no tangent. Their error is the tangent of `zeros`."""

    value: Any
    zeros: Array


def plain(x: Any) -> Any:
    return x.value if isinstance(x, Decided) else x


def carrier(x: Any) -> Any:
    """The array whose tangent is the error of `x`."""
    return x.zeros if isinstance(x, Decided) else x


def boxed(x: Any) -> Any:
    discrete = not isinstance(x, Decided) and getattr(jax.typeof(x).dtype, "kind", "O") in "biu"
    return Decided(x, jnp.zeros_like(x, np.float32)) if discrete else x


def given(tangents: tuple) -> list[Any]:
    return [None if type(dx) is ad.Zero else dx for dx in tangents]


def ruled(pool: Array, rule: Callable, y: Any, *xs: Any) -> Any:
    """`y` with the error `rule(y, dy, xs, dxs)`, if any of `xs` has one. `None` is a zero."""
    y, n = boxed(y), len(xs)
    if not is_inexact(carrier(y)):  # A random key, say.
        return y

    def on_lists(primals: tuple, tangents: tuple) -> Any:
        dxs = given(tangents[3 + n :])
        if all(dx is None for dx in dxs):
            return tangents[0]
        value, *xs = map(jnp.asarray, primals[2 : 3 + n])
        return rule(value, ad.instantiate_zeros(tangents[0]), xs, dxs)

    out = shake_p.bind(carrier(y), pool, *map(plain, (y, *xs)), *map(carrier, xs), rule=on_lists)
    return Decided(y.value, out) if isinstance(y, Decided) else out


def is_repeatable(eqn: JaxprEqn) -> bool:
    """Whether it is harmless on other operands. A callback might fail, and a loop never end."""
    risky = CALLBACKS | {construct_p.name, "while"}
    return not (eqn.effects or eqn.primitive.name in CALLBACKS or holds(eqn, risky))


def jumped(pool: Array, eqn: JaxprEqn, values: list[Any], outs: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if not is_repeatable(eqn):
        return unknown(pool, values, outs)

    def rule(k: int, decides: bool, y: Array, dy: Array, xs: list, dxs: list) -> Array:
        dxs = [None if is_inexact(x) and not decides else dx for x, dx in zip(xs, dxs)]
        if all(dx is None for dx in dxs):
            return dy
        again = lambda side: bind(eqn, list(map(partial(_moved, side), xs, dxs, count())))[k]
        other = again(1)
        return dy + jump(y, jnp.where(other == y, again(-1), other) if decides else other)

    def one(k: int, y: Any) -> Any:
        decides = name in _STEPS or (name in _DECIDING and not is_inexact(y))
        reads = any(isinstance(x, Decided) for x in values)
        return ruled(pool, partial(rule, k, decides), y, *values) if decides or reads else y

    return [one(k, y) for k, y in enumerate(outs)]


def unknown(pool: Array, values: list[Any], outs: list[Any]) -> list[Any]:
    """The results of code that cannot run again: their error is NaN if a decision is in doubt."""
    decisions = [x for x in values if isinstance(x, Decided)]
    doubted = lambda dxs: jnp.array([dx.any() for dx in dxs if dx is not None]).any()
    rule = lambda y, dy, _, dxs: jnp.where(doubted(dxs), jnp.nan, dy)
    return [ruled(pool, rule, y, *decisions) if decisions else y for y in outs]


def jump(y: Array, other: Array) -> Array:
    if not is_inexact(y):
        return (other.astype(int) - y.astype(int)).astype(np.float32)
    return jnp.where(other == y, 0, jnp.where(jnp.isfinite(other - y), other - y, jnp.nan))


def _moved(side: int, x: Array, dx: Array | None, position: int) -> Array:
    if dx is None:
        return x
    if x.dtype == bool:
        return x ^ (dx != 0)
    if not is_inexact(x):
        return x + jnp.nan_to_num(dx, nan=1).astype(int).astype(x.dtype)
    limits = jnp.finfo(x.dtype)
    # Every zero that was computed has an error of underflow, which puts no guard in doubt.
    dx = jnp.where((x == 0) & (abs(dx) < float(limits.tiny) ** 0.75), 0, dx)
    # Numbers with an unknown error, as after an overflow, may be in either order.
    share = side * scattered(x, position)
    moved = jnp.where(jnp.isnan(dx), share * float(limits.max), x + side * MARGIN * dx)
    # The tangent of an overflow is the least size that it may have.
    return jnp.where(jnp.isinf(x) & (abs(dx) > 0), jnp.sign(x) * abs(dx) * ((3 + share) / 4), moved)
