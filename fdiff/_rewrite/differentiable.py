"""`differentiable`: a function with the parts that JAX cannot differentiate replaced."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from fdiff._loop import while_loop
from fdiff._loop.lanes import while_by_lane
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import Frame, PyTree, is_concrete, split
from fdiff._tracing.walker import Rewriter, Value, While, equations, inner_jaxprs, is_entered


def differentiable(f: Callable, *, numerical: bool = True) -> Callable:
    """`f`, with each `lax.while_loop` in it replaced by `fdiff.while_loop`, at any depth.

    >>> power = lambda p: jax.lax.while_loop(lambda x: x < 100, lambda x: p * x, 1.0)
    >>> float(jax.grad(differentiable(power))(2.0))
    448.0

    That covers `lax.fori_loop` with traced bounds. A function with a custom derivative stays as it
    is. Arguments reach `f` unchanged, so Python may branch on those that are not being traced.
    """
    if not callable(f):
        raise TypeError(f"differentiable: f must be a function, not {type(f).__name__}")

    @wraps(f, updated=())
    def replaced(*args: Any, **kwargs: Any) -> PyTree:
        staged, frame = _traced(lambda: f(*args, **kwargs))
        return frame.fill(_Replacer().run(staged.program.jaxpr, staged.consts))

    return replaced


def _traced(thunk: Callable[[], PyTree]) -> tuple[Closure, Frame]:
    """A closure that returns the traced leaves of `thunk()`, and the frame that holds the rest."""
    frames = []

    def leaves() -> list[Any]:
        traced, frame = split(thunk(), lambda leaf: not is_concrete(leaf))
        frames.append(frame)
        return traced

    try:
        with restated("differentiable"):
            staged = stage(leaves)
    except UntraceableError:
        # Python may branch on something that JAX computes from constants alone. This is not the
        # first attempt because it also runs constant parts of branches that are never taken.
        with restated("differentiable"):
            staged = stage(jax.ensure_compile_time_eval()(leaves))
    return staged, frames[-1]


class _Replacer(Rewriter):
    def replaces(self, eqn: JaxprEqn) -> bool:
        """Whether this equation is itself one that JAX cannot differentiate."""
        return eqn.primitive.name == "while"

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        # What holds nothing to replace stays whole, and so keeps its compiled code.
        inside = (e for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr, is_entered))
        if self.replaces(eqn) or (is_entered(eqn) and any(map(self.replaces, inside))):
            return super().equation(eqn, values)
        return self.default(eqn, values)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = while_loop) -> list[Value]:
        cond = lambda carry: self.run(loop.cond, [*loop.cond_consts, *carry])[0]
        body = lambda carry: self.run(loop.body, [*loop.body_consts, *carry])
        has_lanes = compat.opened(loop.cond)[0].outvars[0].aval.shape
        return (while_by_lane if has_lanes else while_loop)(cond, body, list(loop.carry))
