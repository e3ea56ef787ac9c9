"""The recurrences of low orders, written out on lists of coefficients, which XLA fuses.

A list starts with the value, and ends where a polynomial does.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add, mul
from typing import Any

import jax.numpy as jnp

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
    degree = min(len(a) + len(b) - 2, order)
    return [y0, *(_convolved(a, b, k, times) for k in range(1, degree + 1))]


def quotient(order: int, y0: Any, a: Terms, b: Terms) -> Terms:
    y = [y0]
    for k in range(1, order + 1):
        known = _convolved(b[1:], y, k - 1)
        y.append((a[k] - known if k < len(a) else -known) / b[0])
    return y


def integer_power(order: int, x: Terms, exponent: int) -> Terms:
    """By repeated squaring, which unlike a recurrence does not divide by `x`."""
    if exponent < 0:
        return integer_power(order, quotient(order, 1 / x[0], [1], x), -exponent)
    if exponent < 2:
        return x if exponent else [jnp.ones_like(x[0]), jnp.zeros_like(x[0])]
    square = [_squared(x, k) for k in range(min(2 * len(x) - 1, order + 1))]
    even = integer_power(order, square, exponent // 2)
    return product(order, even[0] * x[0], even, x) if exponent % 2 else even


def _exp(order: int, y0: Any, x: Terms) -> Terms:
    y, rate = [y0], _rate(x)
    for k in range(1, order + 1):
        y.append(_integral(rate, y, k))
    return y


def _oscillator(derivative: Callable, sign: int, order: int, y0: Any, x: Terms) -> Terms:
    """A function whose second derivative is `sign` times itself."""
    y, slope, rate = [y0], [derivative(x[0])], _rate(x)
    for k in range(1, order + 1):
        y.append(_integral(rate, slope, k))
        slope.append(sign * _integral(rate, y, k))
    return y


def _riccati(a: int, b: int, c: int, order: int, y0: Any, x: Terms) -> Terms:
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


# Primitive -> its coefficients, from the order, its value and the coefficients of its operand.
UNARY: dict[str, Callable[[int, Any, Terms], Terms]] = {
    "exp": _exp,
    "exp2": lambda order, y0, x: _exp(order, y0, [term * math.log(2) for term in x]),
    "expm1": lambda order, y0, x: _exp(order, jnp.exp(x[0]), x),
    "sin": partial(_oscillator, jnp.cos, -1),
    "cos": partial(_oscillator, lambda x: -jnp.sin(x), -1),
    "sinh": partial(_oscillator, jnp.cosh, 1),
    "cosh": partial(_oscillator, jnp.sinh, 1),
    "tan": partial(_riccati, 1, 0, 1),
    "tanh": partial(_riccati, 1, 0, -1),
    "logistic": partial(_riccati, 0, 1, -1),
    "sqrt": partial(radical, 1 / 2),
    "rsqrt": partial(radical, -1 / 2),
    "cbrt": partial(radical, 1 / 3),
}
