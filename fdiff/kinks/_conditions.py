"""Where each operation has no derivative.

A test takes a step, and returns a mask whose marked elements are counted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from fdiff._tracing.trees import is_inexact, is_real
from fdiff.kinks import _matrices as matrices
from fdiff.kinks import _programs as programs
from fdiff.kinks._extrema import winners
from fdiff.kinks._flow import Mask, anywhere, both, spelled, union
from fdiff.kinks._steps import on_step
from fdiff.kinks._tape import Node, Step, values

# A constant up to this size stands for zero, in any dtype: it is a few roundings of 1 in float32.
_TINY_GUARD = 1e-6
# Any other guards a limit, as 1 - 1e-7 does, if it is within so many roundings of the value.
_GUARD_ULPS = 4
# Primitive -> the test that a value has given way to the constant.
_GUARDS: dict[str, Callable] = {
    "max": jnp.less,
    "min": jnp.greater,
    **dict.fromkeys(["ge", "gt", "le", "lt"], lambda x, bound: jnp.abs(x) < jnp.abs(bound)),
}


def _equal(a: Node, b: Node) -> Mask:
    return both(union(a.moves, b.moves), jnp.equal(a.value, b.value) & jnp.isfinite(a.value))


def _tie(step: Step) -> Mask:
    return None if step.ins[0] is step.ins[1] else both(step.read[0], _equal(*step.ins))


def _clamp(step: Step) -> Mask:
    lower, x, upper = step.ins
    return both(step.read[0], union(_equal(x, lower), _equal(x, upper)))


def guarded(step: Step) -> Mask:
    """Where a constant has taken the place of a value that is within rounding of it."""
    name, nodes = step.eqn.primitive.name, step.ins
    if name == "clamp":
        lower, x, upper = nodes
        return union(_held(step, x, lower, jnp.less), _held(step, x, upper, jnp.greater))
    # A loop's test that compares with a tiny number is a tolerance.
    looping = any(eqn.primitive.name in ("while", "fdiff") for eqn in step.stack)
    if name not in _GUARDS or (looping and name in programs.COMPARISONS):
        return None
    return union(*(_held(step, x, bound, _GUARDS[name]) for x, bound in (nodes, nodes[::-1])))


def _held(step: Step, x: Node, bound: Node, loses: Callable) -> Mask:
    if x.moves is None or bound.moves is not None or not is_real(x.value):
        return None
    gap, size = jnp.abs(x.value - bound.value), jnp.abs(bound.value)
    reach = jnp.where(
        size <= _TINY_GUARD, _TINY_GUARD, _GUARD_ULPS * jnp.finfo(gap.dtype).eps * size
    )
    near = (gap > 0) & (gap <= reach) & (size > 0) & jnp.isfinite(size)
    return both(both(step.read[0], x.moves), near & loses(x.value, bound.value))


def _at(test: Callable, step: Step) -> Mask:
    """A corner or a step, which matters only if the result reads it."""
    moves = union(*(node.moves for node in step.ins))
    return both(both(step.read[0], moves), test(*values(step.ins)))


def _pole(test: Callable, step: Step) -> Mask:
    """A slope that is not finite. In reverse mode it matters even in a discarded branch."""
    # Whether an element moves does not matter either: zero times such a slope is NaN.
    return both(anywhere([node.moves for node in step.ins]), test(*values(step.ins)))


def _staircase(step: Step) -> Mask:
    if step.eqn.primitive.name == "convert_element_type" and is_inexact(step.outs[0].value):
        return None
    return _at(partial(on_step, step.eqn), step)


def _sign_bit(step: Step) -> Mask:
    return _ZERO(step) if jnp.shape(step.ins[0].value) == jnp.shape(step.outs[0].value) else None


def _power(step: Step) -> Mask:
    (base, exponent), (x, y) = step.ins, values(step.ins)
    fractional = y != jnp.floor(y)
    in_base = (x == 0) & (y < 1) & (y != 0) | (x < 0) & fractional
    in_exponent = (x < 0) | (x == 0) & (y <= 0)
    return union(
        both(anywhere([base.moves]), in_base), both(anywhere([exponent.moves]), in_exponent)
    )


def _quotient(step: Step) -> Mask:
    shape = jnp.shape(step.outs[0].value)
    return _pole(lambda x, y: jnp.broadcast_to(y == 0, shape), step)


def _reciprocal_power(step: Step) -> Mask:
    return _pole(lambda x: x == 0, step) if step.eqn.params["y"] < 0 else None


def _reduction(extreme: Callable, step: Step) -> Mask:
    (x,), axes = step.ins, step.eqn.params["axes"]
    if not jnp.size(x.value):
        return None
    tied = (x.value == extreme(x.value, axes, keepdims=True)) & jnp.isfinite(x.value)
    return both(step.read[0], (tied.sum(axes) > 1) & both(x.moves, tied).any(axes))


def _neighbours(x: Any, moves: Any, read: Any, axis: int) -> Any:
    """Which neighbours along a sorted axis tie."""
    x, moves, read = (jnp.moveaxis(a, axis, 0) for a in (x, moves, read))
    either = lambda a: a[:-1] | a[1:]
    return (x[:-1] == x[1:]) & jnp.isfinite(x[1:]) & either(moves) & either(read)


def _sort(step: Step) -> Mask:
    axis, x = step.eqn.params["dimension"], step.ins[0]
    ordered, moves = lax.sort([x.value, spelled(x.moves, x.value)], axis)
    return _neighbours(ordered, moves, spelled(union(*step.read), ordered), axis)


def _top(step: Step) -> Mask:
    (x,), axis, k = step.ins, step.eqn.params["axis"], step.eqn.params["k"]
    ordered, moves = lax.sort([-x.value, spelled(x.moves, x.value)], axis)
    return _neighbours(ordered, moves, lax.broadcasted_iota(int, ordered.shape, axis) < k, axis)


def _pool(step: Step) -> Mask:
    """There is a tie if the winner depends on how ties are broken."""
    floats = [node for node in step.ins if is_inexact(node.value)]
    flat = lambda arrays: jnp.concatenate([jnp.ravel(x) for x in arrays])
    pool, moves = flat(values(floats)), flat([spelled(v.moves, v.value) for v in floats])
    if not pool.size:
        return None
    low, high = winners(step.eqn, values(step.ins), pool)
    return both(step.read[0], (low != high) & (moves[low] | moves[high]) & jnp.isfinite(pool[low]))


def _remainder(step: Step) -> Mask:
    return _at(lambda x, y: (step.outs[0].value == 0) & (x != 0), step)


def _angle(step: Step) -> Mask:
    (y, x), moves = values(step.ins), step.ins[0].moves
    cut = both(both(step.read[0], moves), (y == 0) & (x < 0))
    return union(_pole(lambda y, x: (x == 0) & (y == 0), step), cut)


def _repeated(step: Step) -> Mask:
    return both(anywhere(step.read), matrices.ties(step.eqn, values(step.outs)))


def _singular(step: Step) -> Mask:
    if not matrices.is_det(step.eqn):
        return None
    return both(step.read[0], matrices.is_singular(step.ins[0].value))


_ZERO = partial(_at, lambda x: x == 0)
_EDGE = partial(_pole, lambda x: abs(x) >= 1)
_NOT_POSITIVE = partial(_pole, lambda x: x <= 0)

# Primitive -> the name in reports, and the test.
CONDITIONS: dict[str, tuple[str, Callable[[Step], Mask]]] = {
    "max": ("max", _tie),
    "min": ("min", _tie),
    "clamp": ("clip", _clamp),
    "reduce_max": ("max", partial(_reduction, jnp.max)),
    "reduce_min": ("min", partial(_reduction, jnp.min)),
    "argmax": ("argmax", partial(_reduction, jnp.max)),
    "argmin": ("argmin", partial(_reduction, jnp.min)),
    "sort": ("sort", _sort),
    "top_k": ("top_k", _top),
    "abs": ("abs", _ZERO),
    "hypot": ("hypot", partial(_at, lambda x, y: (x == 0) & (y == 0))),
    "rem": ("mod", _remainder),
    "convert_element_type": ("astype", _staircase),
    "bitcast_convert_type": ("sign", _sign_bit),
    "sqrt": ("sqrt", _NOT_POSITIVE),
    "rsqrt": ("rsqrt", _NOT_POSITIVE),
    "cbrt": ("cbrt", partial(_pole, lambda x: x == 0)),
    "log": ("log", partial(_pole, lambda x: x == 0)),
    "log1p": ("log1p", partial(_pole, lambda x: x == -1)),
    "pow": ("pow", _power),
    "integer_pow": ("pow", _reciprocal_power),
    "div": ("divide", _quotient),
    "asin": ("asin", _EDGE),
    "acos": ("acos", _EDGE),
    "erf_inv": ("erf_inv", _EDGE),
    "atanh": ("atanh", partial(_pole, lambda x: abs(x) == 1)),
    "acosh": ("acosh", partial(_pole, lambda x: x <= 1)),
    "atan2": ("atan2", _angle),
    "det": ("det", _singular),
    **{name: (name, _repeated) for name in matrices.FACTORISATIONS},
    **{name: (name, _staircase) for name in programs.STEPS},
    **{name: ("comparison", _tie) for name in programs.COMPARISONS},
    **{name: (name[-3:], _pool) for name in programs.POOLS},
}
