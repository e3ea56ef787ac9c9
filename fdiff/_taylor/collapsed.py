"""Laplacians by collapsed Taylor mode (Dangel and others, arXiv 2505.13644).

A Laplacian is twice the sum of the second coefficients along each axis. Every rule is linear in its
operands' second coefficients, so only their sum need be carried. A tail here holds the *slopes*,
with the directions along a first axis, and then that sum, the *bend*, unless it is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import ELEMENTWISE, Scan, While, bind, body_of, equations, has_custom_rule
from fdiff._taylor.from_rule import RuleReplacesFunction
from fdiff._taylor.interpreter import Interpreter, Unfusing
from fdiff._taylor.rules import MULTILINEAR
from fdiff._taylor.series import Series, Value, as_series, degree, head, moves, terms
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_inexact, push

# More directions are taken in turns, or the slopes of the argument would be as large as a Hessian.
_AT_ONCE = 256
# In a function that keeps the shape of its one moving operand, these keep the elements apart.
_ELEMENTWISE = ELEMENTWISE | {"broadcast_in_dim", "custom_jvp_call", "jit", "stop_gradient"}


def axes(xs: list[Any], indices: Array) -> list[Array]:
    """The unit vectors with these indices among all the elements of `xs`, leaf by leaf."""
    starts = accumulate((x.size for x in xs), initial=0)
    units = lambda x, start: jax.nn.one_hot(indices - start, x.size, dtype=x.dtype)
    return [units(x, start).reshape(len(indices), *x.shape) for x, start in zip(xs, starts)]


def laplacians_of(f: Closure, xs: list[Any]) -> list[Array]:
    xs = list(map(jnp.asarray, xs))
    size = sum(x.size for x in xs)
    turns = max(-(-size // _AT_ONCE), 1)
    count = -(-size // turns)

    def along(first: Any) -> list[Array]:
        lines = [Series(x, (dx,)) for x, dx in zip(xs, axes(xs, first + jnp.arange(count)))]
        ys = _Collapsed(count).through(f, *(lines if size else xs))
        bend = lambda y: 2 * y.tail[1] if degree(y) == 2 else jnp.zeros_like(head(y))
        return [bend(y) for y in ys if is_inexact(head(y))]

    if turns == 1:
        return along(0)
    return [parts.sum(0) for parts in lax.map(jax.checkpoint(along), count * jnp.arange(turns))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Guarded(Series):
    """Where `where` chose a constant, even `sqrt` of 0 has no slope: the `marks` are 0, not NaN."""

    marks: Array


def _marks(x: Value) -> Array | None:
    if not moves(x):
        return None
    return x.marks if isinstance(x, _Guarded) else jnp.full_like(x.head, jnp.nan)


def _guarded(eqn: JaxprEqn, values: list[Value], outs: list[Value]) -> list[Value]:
    """The results of a multilinear or elementwise operation, if a guard reaches them."""
    name = eqn.primitive.name
    guarded = all(isinstance(x, _Guarded) for x in filter(moves, values))
    if not (guarded or (name == "select_n" and not all(map(moves, values[1:])))):
        return outs
    marks = tuple(map(_marks, values))
    if name in MULTILINEAR:
        reached = push(lambda *xs: bind(eqn, xs), tuple(map(head, values)), marks)[1]
        return [_Guarded(y.head, y.tail, m) if moves(y) else y for y, m in zip(outs, reached)]
    if not moves(y := outs[0]):
        return outs
    mark = jnp.zeros_like(y.head) + sum(m.real for m in marks if m is not None)
    return [_Guarded(y.head, tuple(jnp.where(mark == 0, 0, c) for c in y.tail), mark)]


class _Collapsed(Unfusing):
    """Each rule is that of the ordinary series, applied to as little as it can be."""

    def __init__(self, directions: int) -> None:
        super().__init__(2)
        self.directions = directions

    def through(self, f: Closure, *args: Value) -> list[Value]:
        try:
            return self.inlined(f, *args)
        except RuleReplacesFunction:
            return self._each(lambda values: Interpreter(2).through(f, *values), list(args))

    def settled(self, values: Sequence[Value], moving: Sequence[bool]) -> list[Value]:
        def full(x: Value) -> Series:
            zero = jnp.zeros_like(head(x))
            zeros = lax.broadcast(zero, (self.directions,)), zero
            return Series(head(x), (*terms(x)[1:], *zeros[degree(x) :]))

        return [full(x) if m else head(x) for x, m in zip(values, moving)]

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Value]:
        def swapped(x: Value) -> Value:
            return Series(x.head, (x.tail[0].swapaxes(0, 1), *x.tail[1:])) if moves(x) else x

        outs = super().scan(eqn, loop._replace(xs=list(map(swapped, loop.xs))))
        return [*outs[: len(loop.carry)], *map(swapped, outs[len(loop.carry) :])]

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = lax.while_loop) -> list[Value]:
        if loop.cond.out_avals[0].shape:  # Its lanes are the first axis of all that it carries.
            return self.default(eqn, [*loop.cond_consts, *loop.body_consts, *loop.carry])
        return super().loop(eqn, loop)

    def call(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        # A slope of zero would not hide the NaN of a branch that `where` did not choose.
        inside = equations(compat.opened(body)[0], enter=lambda eqn: not has_custom_rule(eqn))
        if any(e.primitive.name == "select_n" for e in inside) or not _is_elementwise(eqn, values):
            return self.run(body, values)
        return _guarded(eqn, values, self._elementwise(eqn, values))

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in MULTILINEAR or (name == "div" and not moves(values[1])):
            return _guarded(eqn, values, self._multilinear(eqn, values))
        if _is_elementwise(eqn, values):
            return _guarded(eqn, values, self._elementwise(eqn, values))
        return self._each(lambda values: self._expanded(eqn, values), values)

    def _expanded(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        walker = Interpreter(2)
        walker.stack = self.stack
        return walker.equation(eqn, values)

    def _elementwise(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """One series along ones gives both derivatives, and the slopes are squared once."""
        (x,) = filter(moves, values)
        line = Series(x.head, (jnp.ones_like(x.head),))
        (y,) = self._expanded(eqn, [line if v is x else v for v in values])
        if not moves(y):
            return [y]
        (slope, *curvature), (slopes, *bend) = y.tail, (c.astype(y.head.dtype) for c in x.tail)
        parts = [slope * b for b in bend] + [c * jnp.square(slopes).sum(0) for c in curvature]
        return [_joined(y.head, slope[None] * slopes, parts)]

    def _multilinear(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """The bends go through once, apart from the slopes and their products."""

        def tails(*changes: Any) -> list[list[Any]]:
            lines = [
                head(x) if c is None else Series(x.head, (c,)) for x, c in zip(values, changes)
            ]
            return [terms(y)[1:] for y in self._expanded(eqn, lines)]

        part = lambda k: [x.tail[k] if degree(x) > k else None for x in values]
        ys, spread = bind(eqn, list(map(head, values))), jax.vmap(tails)(*part(0))
        carried = tails(*part(1)) if max(map(degree, values)) > 1 else [[]] * len(ys)
        return [
            _joined(y, each[0], [*bend[:1], *(c.sum(0) for c in each[1:])]) if each else y
            for y, each, bend in zip(ys, spread, carried)
        ]

    def _each(self, expand: Callable, values: list[Value]) -> list[Value]:
        """Any operation: a series for each direction, with an equal share of the bend."""

        def along(slopes: list[Any]) -> list[Value]:
            line = lambda x, dx: Series(x.head, (dx, *(c / self.directions for c in x.tail[1:])))
            ys = expand([x if dx is None else line(x, dx) for x, dx in zip(values, slopes)])
            return [as_series(y, 2) if moves(y) else y for y in ys]

        ys = jax.vmap(along)([x.tail[0] if moves(x) else None for x in values])
        return [Series(y.head[0], (y.tail[0], y.tail[1].sum(0))) if moves(y) else y[0] for y in ys]


def _joined(y: Any, slopes: Array, bends: list[Array]) -> Series:
    return Series(y, (slopes, sum(bends[1:], bends[0])) if bends else (slopes,))


def _is_elementwise(eqn: JaxprEqn, values: list[Value]) -> bool:
    """Whether each element of the result is a real function of the one moving element under it."""
    x, *others = filter(moves, values)
    shapes = [getattr(out.aval, "shape", None) for out in eqn.outvars]
    if others or jnp.iscomplexobj(x.head) or shapes != [jnp.shape(x.head)]:
        return False
    listed = lambda jaxpr: all(e.primitive.name in _ELEMENTWISE for e in equations(jaxpr))
    if eqn.primitive.name not in _ELEMENTWISE or (body := body_of(eqn)) is None:
        return eqn.primitive.name in _ELEMENTWISE
    if not listed(body.jaxpr):
        return False
    if not any(map(has_custom_rule, [eqn, *equations(body.jaxpr)])):
        return True
    heads, changes = tuple(map(head, values)), tuple(v.head if v is x else None for v in values)
    return listed(stage(lambda: push(lambda *xs: bind(eqn, xs), heads, changes)).program.jaxpr)
