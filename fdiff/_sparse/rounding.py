"""Constants that rounding decides, such as `floor(arange(n) / 10)`.

XLA fuses and reorders arithmetic, so a float that `f` computes from constants may differ in its
last bits from the one folded here. A mask or an index made from it then has alternatives.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._sparse.arrays import MOVES
from fdiff._sparse.constants import fold
from fdiff._sparse.graph import Known, Labels, Value

_MOST_ALTERNATIVES, _MOST_CASES = 16, 64
_COMPARISONS = {"eq", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne"}
_JUMPS = {"ceil", "floor", "rem", "round", "sign"}
_PICKS = {"clamp", "dynamic_slice", "dynamic_update_slice", "gather", "max", "min", "select_n"}
_EXACT = {*MOVES, *_JUMPS, *_PICKS, "abs", "iota", "neg"}
_EXACT_IF_WHOLE = {"add", "convert_element_type", "integer_pow", "mul", "square", "sub"}
# Each element of the result reads one element, or one index, of each operand. So what it can be is
# found by trying each operand's alternatives as whole arrays.
_BY_ELEMENT = {*_EXACT, *_EXACT_IF_WHOLE, *_COMPARISONS, "and", "div", "not", "or"}


class _OneOf(np.ndarray):
    """The labels of a constant of which each element is that of one of the `alternatives`.

    An array derived from this one has none, and so counts as unknown.
    """

    alternatives: Sequence[Known] = ()


def alternatives(value: Value) -> Sequence[Value]:
    return getattr(value, "alternatives", ()) or [value]


def one_of(values: Iterable[Known]) -> Value:
    distinct: list[Known] = []
    for value in values:
        same = lambda other, value=value: np.array_equal(value.value, other.value)
        if (twin := next(filter(same, distinct), None)) is None:
            distinct.append(Known(value.value, value.slack))
        elif value.slack is not None:
            twin.slack = value.slack if twin.slack is None else np.maximum(twin.slack, value.slack)
    if len(distinct) == 1:
        return distinct[0]
    either: Labels = np.asarray(np.max([value.labels for value in distinct], 0)).view(_OneOf)
    if len(distinct) <= _MOST_ALTERNATIVES:
        either.alternatives = distinct  # type: ignore[attr-defined]
    return either


def cases(eqn: JaxprEqn, values: Sequence[Value]) -> list[tuple[Value, ...]]:
    """The operands with which to try an equation in turn; none if they must stay as they are."""
    options = [alternatives(value) for value in values]
    if not 1 < math.prod(map(len, options)) <= _MOST_CASES:
        return []
    # The labels of a sum follow from those of its terms, though its value does not.
    is_sum = eqn.primitive.name == "scatter-add" and not isinstance(options[-1][0], Known)
    return list(itertools.product(*options)) if is_sum or eqn.primitive.name in _BY_ELEMENT else []


def folded(eqn: JaxprEqn, operands: Sequence[Known]) -> list[Value]:
    """The results of an equation on constants, with all that other rounding could make of them."""
    trials = [fold(eqn, operands)]
    if eqn.primitive.name in _COMPARISONS:
        return [_compared(operands[0], operands[1], trials[0][0])]
    if any(x.slack is not None for x in operands):
        is_smooth = eqn.primitive.name not in _JUMPS and all(_is_real(y.value) for y in trials[0])
        trials += [fold(eqn, moved) for moved in _moved(operands, [1] if is_smooth else [1, -1])]
    return [_result(eqn, operands, outs) for outs in zip(*trials)]


def drifting(history: np.ndarray) -> Known:
    """The values of a loop's counter. Unless whole, it may round differently at each step."""
    if not _is_real(history) or (history == np.round(history)).all():
        return Known(history)
    return Known(history, _slack(history).cumsum(0))


def _slack(value: np.ndarray) -> np.ndarray:
    """How far one operation's rounding may move its result."""
    return 2 * float(jnp.finfo(value.dtype).eps) * _finite(np.abs(value.astype(float)))


def _compared(a: Known, b: Known, result: Known) -> Value:
    slacks = [x.slack for x in (a, b) if x.slack is not None]
    if not slacks or a is b:
        return result
    with np.errstate(all="ignore"):
        close = np.abs(a.value.astype(float) - b.value) < sum(slacks)
    return one_of([Known(result.value & ~close), Known(result.value | close)])


def _result(eqn: JaxprEqn, operands: Sequence[Known], trials: Sequence[Known]) -> Value:
    value, *others = (trial.value for trial in trials)
    if np.iscomplexobj(value):
        return trials[0]
    if eqn.primitive.name in _JUMPS or not _is_real(value):
        return _between(value, others) if others else trials[0]
    with np.errstate(all="ignore"):
        parts = [_finite(np.abs(other.astype(float) - value)) for other in others]
    if _rounds(eqn, operands, value):
        parts.append(_slack(value))
    return Known(value, sum(parts) if parts else None)


def _between(value: np.ndarray, others: list[np.ndarray]) -> Value:
    """The extremes of a step function; and where they are far apart, the steps near `value`."""
    low, high = np.min([value, *others], 0), np.max([value, *others], 0)
    is_wide = value.dtype != bool and (high > low + 1).any()
    near = [np.clip(x, low, high) for x in (value - 1, value, value + 1)] if is_wide else []
    return one_of(Known(np.asarray(x, value.dtype)) for x in (low, high, *near))


def _moved(operands: Sequence[Known], signs: Sequence[int]) -> Iterable[list[Known]]:
    """The operands, with each in turn moved by its slack."""
    for i, x in enumerate(operands):
        for sign in signs if x.slack is not None else ():
            with np.errstate(all="ignore"):
                moved = Known((x.value + sign * x.slack).astype(x.value.dtype))
            yield [*operands[:i], moved, *operands[i + 1 :]]


def _rounds(eqn: JaxprEqn, operands: Sequence[Known], result: np.ndarray) -> bool:
    name, arrays = eqn.primitive.name, [x.value for x in operands]
    if name in _EXACT or (name == "convert_element_type" and (arrays[0] == result).all()):
        return False
    scales = {"mul": arrays, "div": arrays[1:]}.get(name, [])
    if any(x.size == 1 and abs(math.frexp(float(x.ravel()[0]))[0]) == 0.5 for x in scales):
        return False
    limit = 1 / float(jnp.finfo(result.dtype).eps)
    is_whole = lambda x: not np.iscomplexobj(x) and ((x == np.round(x)) & (abs(x) < limit)).all()
    return not (name in _EXACT_IF_WHOLE and all(map(is_whole, [*arrays, result])))


def _is_real(value: np.ndarray) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _finite(slack: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(slack), slack, 0)
