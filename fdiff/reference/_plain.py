"""Arithmetic on numbers without perturbations, giving NaN and infinity where JAX does.

Python raises for `1 / 0` and `sqrt(-1)`. A program that computes both sides of a `where`, or a
solver that tries a point too far, must be able to carry on.
"""

import math
from collections.abc import Callable
from typing import Any

Number = Any  # int, float, Fraction, mpmath.mpf, or one of them under perturbations

_POLES = {"log": 0, "log1p": -1}


def elementary(name: str) -> Callable:
    """`math.<name>`, or mpmath's function of that name if an argument is an mpmath number."""

    def evaluate(*xs: Number) -> Number:
        # An mpf knows its context, which has the functions; mpmath need not be installed.
        library = next((x.context for x in xs if hasattr(x, "context")), math)
        try:
            return _real(getattr(library, name)(*xs))
        except OverflowError:
            return -math.inf if name == "sinh" and xs[0] < 0 else math.inf
        except ValueError:
            return -math.inf if xs[0] == _POLES.get(name) else math.nan

    return evaluate


def divide(a: Number, b: Number) -> Number:
    return a / b if b != 0 else a * math.copysign(math.inf, b)


def power(a: Number, b: Number) -> Number:
    try:
        return _real(a**b)
    except (OverflowError, ZeroDivisionError):
        if a < 0 and b % 1 != 0:
            return math.nan
        return -math.inf if a < 0 and b % 2 == 1 else math.inf


def floor_divide(a: Number, b: Number) -> Number:
    return a // b if b != 0 else math.nan


def is_finite(x: Number) -> bool:
    return abs(x) < math.inf


def _real(y: Number) -> Number:
    return y if y.imag == 0 else y.real * math.nan
