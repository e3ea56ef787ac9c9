"""`taylor`, and what `D` and `laplacian` read from a series."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._compile import Construct
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import equations, has_custom_rule
from fdiff._taylor.collapsed import laplacians_of
from fdiff._taylor.interpreter import Interpreter
from fdiff._taylor.series import as_series, head, series, terms
from fdiff._tracing.closures import Closure, pruned, stage_part
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_concrete, is_inexact, perturbed, split

MAX_ORDER = 1000


def taylor(f: Callable, order: int) -> Callable:
    """The function `(x, dx) -> [c0, ..., c_order]`: the coefficients of `t -> f(x + t dx)`.

    >>> [float(c) for c in taylor(lambda x: 1 / (1 - x), 3)(0, 2)]
    [1.0, 2.0, 4.0, 8.0]

    `x` and the output are any pytrees, and a leaf whose tangent is `None` is fixed. Coefficient `k`
    is the `k`-th derivative along `dx` over `k!`. `f` is traced, and the order is at most 1000.
    """
    if not callable(f):
        raise TypeError(f"taylor: f must be a function, not {type(f).__name__}")
    order = checked_order("taylor", order)

    def coefficients(x: PyTree, dx: PyTree) -> list[PyTree]:
        xs, dxs, frame = perturbed(*along("taylor", x, dx))
        with restated("taylor"):
            g, out = staged(lambda *xs: f(frame.fill(xs)), *xs)
            ys, higher = _evaluated(_Coefficients(order), g, xs, dxs)
        value = out.fill(ys)
        slopes = [split(value)[1].blank().fill(terms) for terms in higher]
        return [value, *slopes]

    return coefficients


def checked_order(who: str, order: Any) -> int:
    if not isinstance(order, int | np.integer) or isinstance(order, bool):
        raise TypeError(f"{who}: order must be a Python integer, not {order!r}")
    if not 0 <= order <= MAX_ORDER:
        raise ValueError(f"{who}: order must be from 0 to {MAX_ORDER}, not {order}")
    return int(order)


def staged(f: Callable, *xs: Any) -> tuple[Closure, Frame]:
    """`f` traced as a function that returns a list of arrays, and the rest of its result."""
    return stage_part(f, lambda y: isinstance(y, Array) or is_inexact(y), *xs)


def derivatives(f: Closure, x: Any, order: int) -> list[Array]:
    """The derivative of this order, in the scalar `x`, of each floating output of `f`."""
    return _evaluated(_Derivatives(order), f, [x])


def laplacians(f: Closure, xs: list[Any]) -> list[Array]:
    """The Laplacian, in all the elements of `xs`, of each floating output of `f`."""
    return _evaluated(_Laplacians(), f, xs)


@dataclass(frozen=True)
class _Laplacians(Construct):
    def run(self, f: Closure, xs: list[Any]) -> list[Array]:
        return laplacians_of(f, xs)

    def result(self, f: Closure, xs: list[Any]) -> PyTree:
        return split(f.result)[0]


@dataclass(frozen=True)
class _Coefficients(Construct):
    """`(f, xs, dxs)` -> the outputs, and for each power of `t` the floating ones' coefficients."""

    order: int

    def run(self, f: Closure, xs: list[Any], dxs: list[Any]) -> PyTree:
        ys, expansions = _expanded(f, xs, dxs, self.order)
        return ys, [[y[k] for y in expansions] for k in range(1, self.order + 1)]

    def result(self, f: Closure, *point: Any) -> PyTree:
        return f.result, [split(f.result)[0]] * self.order


@dataclass(frozen=True)
class _Derivatives(Construct):
    """`(f, [x])` -> the derivative of each floating output."""

    order: int

    def run(self, f: Closure, xs: list[Any]) -> list[Array]:
        # With a step near (n!)**(1/n), the last coefficient is as large as the derivative. With a
        # step of 1 it would underflow, in float32 from order 35. Powers of 2 round nothing.
        n = self.order
        log_step = math.log2(math.factorial(n)) / n
        step = 2 ** round(log_step) if n <= 20 else round(2**log_step)
        _, expansions = _expanded(f, xs, [jnp.full_like(xs[0], step)], n)
        return [y[-1] * (math.factorial(n) / step**n) for y in expansions]

    def result(self, f: Closure, *point: Any) -> PyTree:
        return split(f.result)[0]


@dataclass(frozen=True)
class _Compiled(Construct):
    """Runs a closure as one program."""

    def run(self, f: Closure) -> PyTree:
        return f()

    def result(self, f: Closure) -> PyTree:
        return f.result


def _expanded(f: Closure, xs: list[Any], dxs: list[Any], order: int) -> tuple[list, list[list]]:
    """The outputs, and the coefficients of each floating one."""
    lines = [series(jnp.asarray(x), [dx][:order]) for x, dx in zip(xs, dxs)]
    ys = Interpreter(order).through(f, *lines)
    return list(map(head, ys)), [terms(as_series(y, order)) for y in ys if is_inexact(head(y))]


def _evaluated(expansion: Construct, f: Closure, xs: list[Any], *rest: Any) -> PyTree:
    """`expansion.run(f, xs, *rest)`, by the compile cache: eager loops would compile each time."""
    has_rule = lambda eqn: has_custom_rule(eqn) or eqn.primitive is construct_p
    concrete = is_concrete((f, xs, rest))
    if concrete and not any(map(has_rule, equations(f.program.jaxpr))):
        return expansion(f, xs, *rest)
    # Only the expansion shows all the rules that count. Its trace also drops any false start.
    program = pruned(lambda: expansion.run(f, xs, *rest))
    if not concrete:
        return program()
    result = _Compiled()(program)
    if is_concrete(result) and any(np.isnan(y).any() for y in split(result)[0]):
        f(*xs)  # A failed solve is NaN in compiled code, and raises here.
    return result
