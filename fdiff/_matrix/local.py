"""A function that is known at one point, by its Taylor polynomial of any degree.

Factors such as eigenvectors may have no derivative where the function has. So they are held fixed,
and each derivative differentiates a polynomial in the change of the matrix, of just the degree
that it needs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._errors import NotDifferentiableError
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, heads, leaves
from fdiff._taylor.interpreter import Interpreter
from fdiff._taylor.series import Series, as_series, moves, series, terms
from fdiff._tracing.trees import PyTree, flatten, push

# Eigenvalues or singular values are the same if they are within this many roundings of the largest.
_ROUNDINGS = 16


class Point(NamedTuple):
    """Only the `matrix` and the `parameters` have sensitivity.

    The derivatives in the matrix exist if the point is `regular`.
    """

    matrix: Array
    parameters: list[Any]
    factors: PyTree
    regular: Any = True


class Need(NamedTuple):
    """The degree in the matrix, and the places of the parameters that are differentiated."""

    degree: int = 0
    moving: tuple[int, ...] = ()

    def more(self, matrix: int, parameters: list[bool]) -> "Need":
        places = {*self.moving, *(i for i, moves in enumerate(parameters) if moves)}
        return Need(self.degree + matrix, tuple(sorted(places)))


@dataclass(frozen=True)
class Local(Construct):
    """`polynomial(need, change, parameters, factors)` at a `Point`, after some `steps`.

    Each step adds an argument: `"jvp"` the list of the other arguments' tangents, `"transpose"`
    a cotangent, and the order of a series their tails. `irregular` says why there may be no
    derivative.
    """

    polynomial: Callable
    irregular: str = ""
    need: Need = Need()  # noqa: RUF009
    steps: tuple[str | int, ...] = ()

    @property
    def differentiates(self) -> int:  # type: ignore[override]
        return sum(step if isinstance(step, int) else 1 for step in self.steps) + 2

    def run(self, *args: Any) -> PyTree:
        f: Callable = self._at
        for step in self.steps:
            if isinstance(step, int):
                f = partial(_expanded, step, f)
            else:
                f = partial(_pushed if step == "jvp" else _transposed, f)
        return f(*args)

    def _at(self, point: Point) -> Array:
        change = point.matrix - lax.stop_gradient(point.matrix)
        if self.irregular:
            change *= jnp.where(point.regular, 1, jnp.nan).astype(change.dtype)
        with jax.default_matmul_precision("highest"):
            return self.polynomial(self.need, change, point.parameters, point.factors)

    def result(self, *args: Any) -> PyTree:
        if not self.steps:
            return super().result(*args)
        if (step := self.steps[-1]) == "transpose":
            return args[-2]
        before = replace(self, need=Need(), steps=self.steps[:-1]).result(*args[:-1])
        return [[y] * step for y in jax.tree.leaves(before)] if isinstance(step, int) else before

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        matrix, parameters, *_ = tangents[0]
        need = self.need.more(matrix is not None, [d is not None for d in parameters])
        along = flatten(_varied(args))[1].flatten_up_to(_varied(tangents))
        return self(*args), replace(self, need=need, steps=(*self.steps, "jvp"))(*args, along)

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        return replace(self, steps=(*self.steps, "transpose"))(*args, cotangent)

    def failed(self, args: tuple, outs: PyTree) -> Any:
        return bool(self.irregular and self.need.degree) and ~args[0].regular

    def error(self, args: tuple, outs: PyTree) -> Exception:
        return NotDifferentiableError(self.irregular.format(site=self.site))


def _varied(args: tuple) -> tuple:
    """All but the factors, among which a pass may replace a closure."""
    return args[0].matrix, args[0].parameters, *args[1:]


def _pushed(f: Callable, point: Point, *rest: Any) -> PyTree:
    *rest, along = rest  # type: ignore[assignment]
    varied = _varied((point, *rest))
    at = lambda matrix, p, *rest: f(point._replace(matrix=matrix, parameters=p), *rest)
    return push(at, varied, flatten(varied)[1].unflatten(along))[1]


def _transposed(f: Callable, *args: Any) -> PyTree:
    *fixed, linear, cotangent = args
    return jax.vjp(partial(f, *fixed), linear)[1](cotangent)[0]


def _expanded(order: int, f: Callable, *args: Any) -> list[list[Array]]:
    *args, tails = args  # type: ignore[assignment]
    xs, tree = flatten(tuple(args))
    lines = tree.unflatten([x if tail is None else Series(x, tail) for x, tail in zip(xs, tails)])
    return [terms(as_series(y, order))[1:] for y in leaves(Interpreter(order).apply(f, *lines))]


def _series(walker: Expansion, local: Local, point: Point, *rest: Any) -> PyTree:
    """It stays a `Local`, since a derivative of the coefficients needs one more degree."""
    need = local.need.more(walker.order * moves(point.matrix), list(map(moves, point.parameters)))
    args = heads((point, *rest))
    given = [x.tail if moves(x) else None for x in leaves((point, *rest))]
    tails = replace(local, need=need, steps=(*local.steps, walker.order))(*args, given)
    ys, tree = flatten(local(*args))
    return tree.unflatten(map(series, ys, tails))


def resolution(values: Array) -> Array:
    """How far apart two of a matrix's eigenvalues or singular values must be to be told apart."""
    sizes = jnp.abs(values)
    return _ROUNDINGS * jnp.finfo(sizes.dtype).eps * sizes.max(-1, keepdims=True, initial=0)


def adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


CONSTRUCTS[Local] = _series
