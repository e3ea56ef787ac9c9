"""Recurrences for the elementary functions whose derivative is written with their own value.

Each takes the order, the function's value `y0` and the stack of its argument, however short, and
returns the result's stack. They are loops; `written` has their forms for low orders.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._taylor.series import (
    coefficient,
    convolved,
    fed_back,
    powers,
    product,
    recurrence,
    shifted,
    stack,
    with_coefficient,
)


def _rate(x: Array) -> Array:
    """The stack of `dx/dt`."""
    return x[..., 1:] * powers(x)[1:].astype(x.dtype)


def _linear_flow(y0: Array, x: Array, slope: Callable, order: int) -> Array:
    """Solve `dy/dt = slope(y) dx/dt` for a linear `slope`. The stack of `x` may be shorter."""
    emit = lambda total, k: (total / k, slope(total / k))
    return fed_back(y0, slope(y0), _rate(x), emit, jnp.arange(1, order + 1).astype(x.dtype))


@partial(jax.jit, static_argnums=0)
def exp(order: int, y0: Array, x: Array) -> Array:
    return _linear_flow(y0, x, lambda y: y, order)


@partial(jax.jit, static_argnums=(0, 1, 2))
def oscillator(derivative: Callable, sign: int, order: int, y0: Array, x: Array) -> Array:
    """A function whose second derivative is `sign` times itself."""
    slope = lambda pair: jnp.stack([pair[1], sign * pair[0]])
    return _linear_flow(jnp.stack([y0, derivative(x[..., 0])]), x, slope, order)[0]


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def riccati(a: int, b: int, c: int, order: int, y0: Array, x: Array) -> Array:
    """A function with `dy/dx = w = a + b y + c y**2`."""
    rate = _rate(shifted(x, 0, order + 1 - x.shape[-1]))

    def step(stacks: list[Array], k: Array) -> list[Array]:
        # The second stack is `t w`, so that both gain coefficient k in the same step.
        y, tw = stacks
        constant = a * (k == 1).astype(y.dtype)
        newest = constant + b * coefficient(y, k - 1) + c * convolved(y, y, k - 1)
        w = with_coefficient(tw, k, newest)[..., 1:]
        return [convolved(rate, w, k - 1) / k.astype(x.dtype), newest]

    return recurrence(step, [y0, jnp.zeros_like(y0)], order)[0]


@partial(jax.jit, static_argnums=(0, 1))
def radical(exponent: float, order: int, y0: Array, x: Array) -> Array:
    """A fractional power, from `x dy = exponent y dx`."""
    x = shifted(x, 0, order + 1 - x.shape[-1])

    def step(ys: list[Array], k: Array) -> list[Array]:
        n = k.astype(x.dtype)
        weights = (exponent + 1) * powers(x).astype(x.dtype) - n
        return [convolved(weights * x, ys[0], k) / (n * x[..., 0])]

    return recurrence(step, [y0], order)[0]


@jax.jit
def power(x: Array, exponent: Array) -> Array:
    """`x**exponent` for a fixed exponent, by the binomial series in `x - x0`.

    The recurrence of `radical` is cheaper, but for a whole exponent it gives NaN at 0 and loses
    every digit near it.
    """
    order = x.shape[-1] - 1
    x0, exponent = x[..., :1], jnp.asarray(exponent, x.dtype)[..., None]
    j = powers(x).astype(x.dtype)
    binomials = jnp.cumprod(jnp.where(j == 0, 1, (exponent - j + 1) / jnp.where(j == 0, 1, j)), -1)
    # Term j holds x0**(exponent - j) * unit**j, for x - x0 in that unit. It is written so that its
    # factors do not overflow and underflow against each other.
    unit = jnp.exp2(jnp.round(jnp.log2(jnp.abs(x[..., :2]).max(-1, keepdims=True))))
    unit = lax.stop_gradient(jnp.where(exponent.real < 0, jnp.abs(x0), unit))
    unit = jnp.where(unit > 0, unit, 1).astype(x.dtype)
    positive = (exponent - j).real >= 0
    base = jnp.where(positive, x0, x0 / unit)
    ended = (binomials == 0) & ~jnp.isfinite(base ** (exponent - j))
    ended |= (base == 0) & (exponent == j)  # JAX's derivative of 0**0 is NaN.
    terms = binomials * jnp.where(ended, 1, base) ** (exponent - j)
    terms, x = terms * unit ** jnp.where(positive, j, exponent), x / unit

    def horner(y: Array, term: Array) -> tuple[Array, None]:
        return jnp.concatenate([term[..., None], product(x[..., 1:], y[..., :-1])], -1), None

    start = stack(terms[..., -1], order)
    y, _ = lax.scan(horner, start, jnp.moveaxis(terms[..., :-1], -1, 0), reverse=True)
    return y
