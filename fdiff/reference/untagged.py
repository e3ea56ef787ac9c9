"""The faulty operator from Siskind and Pearlmutter's paper, kept as a negative control.

Every call of this `D` uses the same perturbation, so an inner call collects the outer one's too.
The derivative of `x * 1` comes out as 2:

>>> D(lambda x: x * D(lambda y: x + y)(1))(1)
2

The cure without tags is to `lift` a variable once for each `D` between its binding and its use:

>>> D(lambda x: x * D(lambda y: lift(x) + y)(1))(1)
1
"""

from collections.abc import Callable as _Callable

from fdiff.reference import _plain, _tags

__all__ = ["D", "lift"]

_EPSILON = _tags.Forward()


def D(f: _Callable) -> _Callable:
    """The derivative of a function from numbers to numbers. Wrong when nested over a closure."""
    return lambda x: _EPSILON.tangent(f(_EPSILON.perturb(x, 1)))


def lift(x: _plain.Number) -> _plain.Number:
    """`x` as a constant for one enclosing `D`."""
    return _EPSILON.perturb(x, 0)
