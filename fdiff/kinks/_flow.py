"""Which elements depend on which, one operation at a time.

A *mask* marks elements of an array: `None` for none of them, `True` for all, or a boolean array.
Forward, masks mark what moves with the arguments; backward, what the result reads. Both err on
the side of marking.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._compile.flaw import Flaw
from fdiff._jaxpr.construct import is_construct
from fdiff._jaxpr.walker import ELEMENTWISE, bind
from fdiff._tracing.trees import is_inexact, is_real, split
from fdiff.kinks import _programs as programs
from fdiff.kinks._markers import Graft
from fdiff.kinks._programs import frozen

Mask = Any

# No derivative passes through these.
_CONSTANT = programs.COMPARISONS | programs.STEPS | {"stop_gradient", "is_finite"}
_EXTREMES = frozenset({"reduce_max", "reduce_min"})
_REDUCTIONS = _EXTREMES | {"reduce_prod", "reduce_or", "reduce_and"}


def union(*masks: Mask) -> Mask:
    given = [mask for mask in masks if mask is not None]
    if any(mask is True for mask in given):
        return True
    return reduce(jnp.logical_or, given) if given else None


def both(a: Mask, b: Mask) -> Mask:
    if a is None or b is None:
        return None
    return a if b is True else b if a is True else a & b


def is_dynamic(mask: Mask) -> bool:
    return mask is not None and mask is not True


def spelled(mask: Mask, x: Any) -> Any:
    """The mask as an array of the shape of `x`."""
    return jnp.broadcast_to(False if mask is None else mask, jnp.shape(x))


def anywhere(masks: Sequence[Mask]) -> Mask:
    return union(*(jnp.any(mask) if is_dynamic(mask) else mask for mask in masks))


def fitted(mask: Mask, x: Any) -> Mask:
    """A mask for `x`, from one for an array that `x` was broadcast to, or from a scalar."""
    if not is_dynamic(mask) or mask.shape == jnp.shape(x):
        return mask
    if not jnp.ndim(x):
        return mask.any()
    spread = [i for i, n in enumerate(jnp.shape(x)) if n == 1 and mask.ndim]
    return spelled(mask.any(spread, keepdims=True), x)


def is_elementwise(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ELEMENTWISE or is_construct(eqn, Graft | Flaw)


def _reads(eqn: JaxprEqn, xs: Sequence[Any], y: Any) -> list[Mask]:
    """Where an elementwise operation's result comes from each operand."""
    name = eqn.primitive.name
    if name == "select_n":
        which = xs[0].astype(jnp.int32) if hasattr(xs[0], "astype") else int(xs[0])
        return [True, *(spelled(which == i, y) for i in range(len(xs) - 1))]
    if name in ("max", "min", "clamp") and is_real(y):
        return [(frozen(x) == frozen(y)) | jnp.isnan(frozen(y)) for x in xs]
    return [True] * len(xs)


def _is_constant(eqn: JaxprEqn, xs: Sequence[Any], ys: Sequence[Any]) -> bool:
    to_integers = any(map(is_inexact, xs)) and not any(map(is_inexact, ys))
    return eqn.primitive.name in _CONSTANT or to_integers


def _winners(eqn: JaxprEqn, x: Any, y: Any) -> Any:
    best = lax.expand_dims(frozen(y), eqn.params["axes"])
    return (frozen(x) == best) | jnp.isnan(best)


def _indicator(mask: Mask, x: Any) -> Any:
    return spelled(mask, x).astype(jnp.result_type(x)) if is_inexact(x) else x


def forward(eqn: JaxprEqn, xs: Sequence[Any], ys: Sequence[Any], masks: list[Mask]) -> list[Mask]:
    """What moves in the results, given what moves in the operands."""
    name = eqn.primitive.name
    if all(mask is None for mask in masks) or _is_constant(eqn, xs, ys):
        return [None] * len(ys)
    if all(mask is True for x, mask in zip(xs, masks) if is_inexact(x)):
        moved = [True] * len(ys)
    elif is_elementwise(eqn):
        moved = [union(*map(both, masks, _reads(eqn, xs, ys[0])))]
    elif name in programs.STRUCTURAL:
        moved = [y != 0 for y in bind(eqn, list(map(_indicator, masks, xs)))]
    elif name in _REDUCTIONS:
        among = both(masks[0], _winners(eqn, xs[0], ys[0]) if name in _EXTREMES else True)
        moved = [among.any(eqn.params["axes"])]
    else:
        moved = [anywhere(masks)] * len(ys)
    return [fitted(mask, y) if is_inexact(y) else None for mask, y in zip(moved, ys)]


def backward(eqn: JaxprEqn, xs: Sequence[Any], ys: Sequence[Any], masks: list[Mask]) -> list[Mask]:
    """What is read of the operands, given what is read of the results."""
    name = eqn.primitive.name
    if all(mask is None for mask in masks) or _is_constant(eqn, xs, ys):
        return [None] * len(xs)
    if is_elementwise(eqn):
        read = [both(masks[0], mask) for mask in _reads(eqn, xs, ys[0])]
    elif name in programs.STRUCTURAL and is_inexact(ys[0]):
        read = _transposed(eqn, xs, ys, masks)
    elif name in _REDUCTIONS:
        spread = lax.expand_dims(masks[0], eqn.params["axes"]) if is_dynamic(masks[0]) else True
        among = both(spread, _winners(eqn, xs[0], ys[0]) if name in _EXTREMES else True)
        read = [spelled(among, xs[0]) if is_dynamic(among) else among]
    elif name == "dot_general" and is_dynamic(masks[0]):
        read = _factors(eqn, xs, masks[0])
    elif name == "conv_general_dilated" and is_dynamic(masks[0]):
        read = _transposed(eqn, xs, ys, masks)
    else:
        read = [anywhere(masks)] * len(xs)
    return list(map(fitted, read, xs))


# These read every element of their operands.
_WHOLE = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "stack"}
    | {"reduce_sum", "cumsum"}
)


def _transposed(eqn: JaxprEqn, xs: Sequence[Any], ys: Sequence[Any], masks: list[Mask]) -> list:
    if eqn.primitive.name in _WHOLE and masks[0] is True:
        return [True] * len(xs)
    floats, frame = split(list(xs))
    ones = [jnp.ones_like(x) for x in floats]
    _, back = jax.vjp(lambda *floats: bind(eqn, frame.fill(floats)), *ones)
    totals = iter(back(list(map(_indicator, masks, ys))))
    return [next(totals) != 0 if is_inexact(x) else anywhere(masks) for x in xs]


def _factors(eqn: JaxprEqn, xs: Sequence[Any], mask: Any) -> list[Mask]:
    """The rows and columns of a matrix product that its marked elements read."""
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        [i for i in range(jnp.ndim(x)) if i not in (*c, *b)]
        for x, c, b in zip(xs, contracted, batch)
    ]
    middle = len(batch[0]) + len(free[0])
    others = range(middle, mask.ndim), range(len(batch[0]), middle)

    def factor(side: int) -> Any:
        axes = [*batch[side], *free[side]]
        kept = mask.any(tuple(others[side])).transpose(
            sorted(range(len(axes)), key=axes.__getitem__)
        )
        return lax.broadcast_in_dim(kept, jnp.shape(xs[side]), sorted(axes))

    return [factor(0), factor(1)]
