"""Control flow on series, and what rules may ask of their walker. `interpreter` adds the rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import Construct
from fdiff._jaxpr.walker import Scan, Walker, While, bind, by_platform
from fdiff._taylor.reach import Reach, is_flat
from fdiff._taylor.series import (
    Series,
    Value,
    as_series,
    coefficient,
    head,
    moves,
    recurrence,
    series,
    stack,
)
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import PyTree, is_inexact

# Filled by the packages that define constructs. `rule(walker, construct, *args)` is one lane of
# `construct(*args)`, where any leaf, a closure's too, may be a `Series`.
CONSTRUCTS: dict[type[Construct], Callable[..., PyTree]] = {}


class _Settled(NamedTuple):
    """A jaxpr, and which of its outputs must be series even if they turn out constant."""

    jaxpr: Any
    moving: list[bool]


def heads(tree: PyTree) -> PyTree:
    """The pytree at `t = 0`."""
    return jax.tree.map(head, tree, is_leaf=moves)


def leaves(tree: PyTree) -> list[Value]:
    return jax.tree.leaves(tree, is_leaf=moves)


def flags(values: Sequence[Value]) -> list[bool]:
    return [moves(x) for x in values]


class Expansion(Walker):
    """Its values are series of one order, and plain arrays for what does not move."""

    def __init__(self, order: int, loops: int = 0) -> None:
        super().__init__()
        self.order, self.loops = order, loops

    def lowered(self, in_loop: bool = False, by: int = 1) -> "Expansion":
        """The walker for a derivative, which is needed to a lower order."""
        walker = type(self)(self.order - by, self.loops + in_loop)
        walker.stack = list(self.stack)
        return walker

    def through(self, f: Closure, *args: PyTree) -> PyTree:
        """`f(*args)`, where any leaf of `f` and `args` may be a series."""
        raise NotImplementedError

    def inlined(self, f: Closure, *args: PyTree) -> PyTree:
        """The same for a part of a program, on whose results a rule in `f` goes on acting."""
        outs = self.run(f.program.jaxpr, [*f.consts, *leaves(args)])
        return f.program.out_tree.unflatten(outs)

    def apply(self, f: Callable, *args: PyTree) -> PyTree:
        """`f(*args)` for a Python function."""
        return self.through(stage(f, *heads(args)), *args)

    def implicit(self, residual: Callable, x0: list[Any], solve: Callable) -> list[Series]:
        """The series through `x0` on which `residual(x)`, a list of series, stays constant.

        `solve` applies the inverse of the residual's Jacobian at `t = 0`. Coefficient `k` of the
        residual is that Jacobian times coefficient `k` of `x`, plus terms in the lower ones.
        """

        so_far = lambda stacks: [series(x, s[..., 1:]) for x, s in zip(x0, stacks)]

        def step(stacks: list[Array], k: Array) -> list[Array]:
            rest = residual(so_far(stacks))
            return solve([-coefficient(stack(r, self.order), k) for r in rest])

        return so_far(recurrence(step, x0, self.order))

    def settled(self, values: Sequence[Value], moving: Sequence[bool]) -> list[Value]:
        return [as_series(x, self.order) if m else head(x) for x, m in zip(values, moving)]

    def plain(self, value: Value) -> Any:
        return head(value)

    def run(self, jaxpr: Any, values: Sequence[Value]) -> list[Value]:
        if isinstance(jaxpr, _Settled):
            return self.settled(super().run(jaxpr.jaxpr, values), jaxpr.moving)
        return super().run(jaxpr, values)

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        floating = any(is_inexact(out.aval) for out in eqn.outvars)
        if is_flat(eqn) or not (floating and any(flags(values))):
            return bind(eqn, [head(x) for x in values])
        return super().equation(eqn, values)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Value]:
        moving = Reach().repeated(loop.body, *map(flags, (loop.consts, loop.carry, loop.xs)))
        body, carry = _Settled(loop.body, moving), self.settled(loop.carry, moving)
        return super().scan(eqn, loop._replace(body=body, carry=carry))

    def loop(
        self, eqn: JaxprEqn, loop: While, while_loop: Callable = lax.while_loop
    ) -> list[Value]:
        moving = Reach().repeated(loop.body, flags(loop.body_consts), flags(loop.carry))
        body, carry = _Settled(loop.body, moving), self.settled(loop.carry, moving)
        return super().loop(eqn, loop._replace(body=body, carry=carry), while_loop)

    def cond(
        self, eqn: JaxprEqn, branches: Sequence[Any], index: Value, values: list[Value]
    ) -> list[Value]:
        return super().cond(eqn, self._alike(eqn, values), index, values)

    def _alike(self, eqn: JaxprEqn, values: list[Value]) -> list[_Settled]:
        moving = Reach().cond(eqn, eqn.params["branches"], False, flags(values))
        return [_Settled(branch, moving) for branch in eqn.params["branches"]]

    def by_platform(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        return by_platform(eqn, self._alike(eqn, values), lambda branch: self.run(branch, values))
