"""The recurrences of low orders, written out on lists of coefficients, which XLA fuses.

A list starts with the value, and ends where a polynomial does.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, mul
from typing import Any

Terms = list[Any]


def _convolved(a: Terms, b: Terms, k: int, times: Callable = mul) -> Any:
    """Coefficient `k` of a product."""
    return reduce(add, (times(a[j], b[k - j]) for j in range(len(a)) if 0 <= k - j < len(b)))


def _squared(a: Terms, k: int) -> Any:
    """Coefficient `k` of a square, whose terms come in equal pairs."""
    pairs = [a[j] * a[k - j] for j in range((k + 1) // 2) if k - j < len(a)]
    middle = [] if k % 2 else [a[k // 2] * a[k // 2]]
    return reduce(add, [2 * reduce(add, pairs), *middle] if pairs else middle)


def _rate(x: Terms) -> Terms:
    return [x[1], *(k * x[k] for k in range(2, len(x)))]


def _integral(rate: Terms, slope: Terms, k: int) -> Any:
    """Coefficient `k` of the integral of a product."""
    total = _convolved(rate, slope, k - 1)
    return total if k == 1 else total * (1 / k)


def product(order: int, y0: Any, a: Terms, b: Terms, times: Callable = mul) -> Terms:
    return [y0, *(_convolved(a, b, k, times) for k in range(1, order + 1))]


def square(order: int, x: Terms) -> Terms:
    return [_squared(x, k) for k in range(order + 1)]


def quotient(order: int, y0: Any, a: Terms, b: Terms) -> Terms:
    y = [y0]
    for k in range(1, order + 1):
        known = _convolved(b[1:], y, k - 1)
        y.append((a[k] - known if k < len(a) else -known) / b[0])
    return y


def exp(order: int, y0: Any, x: Terms) -> Terms:
    y, rate = [y0], _rate(x)
    for k in range(1, order + 1):
        y.append(_integral(rate, y, k))
    return y


def oscillator(derivative: Callable, sign: int, order: int, y0: Any, x: Terms) -> Terms:
    """A function whose second derivative is `sign` times itself."""
    y, slope, rate = [y0], [derivative(x[0])], _rate(x)
    for k in range(1, order + 1):
        y.append(_integral(rate, slope, k))
        slope.append(sign * _integral(rate, y, k))
    return y


def riccati(a: int, b: int, c: int, order: int, y0: Any, x: Terms) -> Terms:
    """A function with `dy/dx = a + b y + c y**2`."""
    y, slope, rate = [y0], [], _rate(x)
    for k in range(order):
        term = c * _squared(y, k) + b * y[k] if b else c * _squared(y, k)
        slope.append(term if k else a + term)
        y.append(_integral(rate, slope, k + 1))
    return y


def radical(exponent: float, order: int, y0: Any, x: Terms) -> Terms:
    """A fractional power, from `x dy = exponent y dx`."""
    y = [y0]
    for k in range(1, order + 1):
        weighted = [((exponent + 1) * j / k - 1) * x[j] for j in range(1, min(k + 1, len(x)))]
        y.append(_convolved(weighted, y, k - 1) / x[0])
    return y
