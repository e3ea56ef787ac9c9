"""The elementary functions that both backends offer, here as a table of slopes.

Outside its domain a function gives NaN, and at a tie the slope is JAX's. Of a `Fraction`, the
transcendental functions return a float.

>>> from fdiff.reference import D
>>> D(sin)(0.0), D(abs)(0.0), D(maximum)(1.0, 1.0)
(1.0, 1.0, 0.5)
"""

from collections.abc import Callable as _Callable

from fdiff.reference import _plain, _tags
from fdiff.reference._tags import absolute as abs
from fdiff.reference._tags import divide as _divide
from fdiff.reference._tags import log


def _function(name: str, *slopes: _Callable) -> _Callable:
    return _tags.primitive(_plain.elementary(name), *slopes)


# Each slope takes the arguments, then the result y.
sqrt = _function("sqrt", lambda x, y: _divide(1, 2 * y))
exp = _function("exp", lambda x, y: y)
expm1 = _function("expm1", lambda x, y: exp(x))
log1p = _function("log1p", lambda x, y: _divide(1, 1 + x))
sin: _Callable = _function("sin", lambda x, y: cos(x))
cos: _Callable = _function("cos", lambda x, y: -sin(x))
tan = _function("tan", lambda x, y: 1 + y * y)
asin = _function("asin", lambda x, y: _divide(1, sqrt((1 - x) * (1 + x))))
acos = _function("acos", lambda x, y: _divide(-1, sqrt((1 - x) * (1 + x))))
atan = _function("atan", lambda x, y: _divide(1, 1 + x * x))
atan2 = _function(
    "atan2",
    lambda a, b, y: _divide(b, a * a + b * b),
    lambda a, b, y: _divide(-a, a * a + b * b),
)
sinh: _Callable = _function("sinh", lambda x, y: cosh(x))
cosh: _Callable = _function("cosh", lambda x, y: sinh(x))
tanh = _function("tanh", lambda x, y: (1 - y) * (1 + y))


def _choice(choose: _Callable) -> _Callable:
    """The winner has slope 1, a tie splits it evenly, and NaN beats every number."""
    share = lambda mine, other, y: _tags.one_like(y) / 2 if mine == other else int(mine == y)
    return _tags.primitive(
        lambda a, b: (b if b != b else choose(a, b)) * _tags.one_like(a + b),
        lambda a, b, y: share(a, b, y),
        lambda a, b, y: share(b, a, y),
    )


maximum = _choice(max)
minimum = _choice(min)


def where(condition: object, x: _plain.Number, y: _plain.Number) -> _plain.Number:
    """`x` if `condition` holds, else `y`. The other contributes nothing to any derivative."""
    return x if condition else y


__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "atan2",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "where",
]
