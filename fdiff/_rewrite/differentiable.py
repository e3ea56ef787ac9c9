"""`differentiable`: a function with the parts that JAX cannot differentiate replaced."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._errors import FdiffError
from fdiff._jaxpr.walker import Value, equations, inner_jaxprs, is_entered
from fdiff._loop.reversible import ReversibleRewriter
from fdiff._rewrite.fallback import Fallback, is_callback
from fdiff._rewrite.special import UNRULED
from fdiff._tracing.closures import Closure, stage_part
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import Frame, PyTree, is_concrete, split


def differentiable(f: Callable, *, numerical: bool = True) -> Callable:
    """`f`, with what JAX cannot differentiate replaced, at any depth.

    >>> power = lambda p: jax.lax.while_loop(lambda x: x < 100, lambda x: p * x, 1.0)
    >>> float(jax.grad(differentiable(power))(2.0))
    448.0

    Each `lax.while_loop`, and so each `lax.fori_loop` with traced bounds, becomes
    `fdiff.while_loop`. Each host callback becomes a `blackbox`. So does a special function whose
    derivative JAX lacks, such as `betainc` in a shape, and all of `f` if it cannot be traced. Those
    warn once with `NumericalFallbackWarning`, or with `numerical=False` raise
    `NotDifferentiableError`. A function with a custom derivative stays as it is. Python may branch
    on the arguments that are not being traced.
    """
    if not callable(f):
        raise TypeError(f"differentiable: f must be a function, not {type(f).__name__}")
    fallback = Fallback(f, numerical)

    @wraps(f, updated=())
    def replaced(*args: Any, **kwargs: Any) -> PyTree:
        tracers, rest = split((args, kwargs), _is_traced)
        try:
            staged, frame = _traced(f, tracers, rest)
        except Exception as refusal:
            # Other libraries reject a traced value with whatever exception they like.
            foreign = tracers and not isinstance(refusal, FdiffError)
            if not (foreign or isinstance(refusal, UntraceableError)):
                raise
            return fallback.whole(refusal, args, kwargs)
        outs = _Replacer(fallback).run(staged.program.jaxpr, [*staged.consts, *tracers])
        return frame.fill(outs)

    return replaced


def _is_traced(leaf: Any) -> bool:
    return not is_concrete(leaf)


def _traced(f: Callable, tracers: list[Any], rest: Frame) -> tuple[Closure, Frame]:
    """A closure from `tracers` to the traced leaves of the result, and the frame of the others.

    Even where a tracer has a concrete value it is traced afresh: `item()` would take that value
    and silently drop its derivative.
    """

    def call(*tracers: Any) -> PyTree:
        # A failed attempt must not leave the arguments modified for the next.
        spare = lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        args, kwargs = jax.tree.map(spare, rest.fill(tracers))
        return f(*args, **kwargs)

    try:
        with restated("differentiable"):
            return stage_part(call, _is_traced, *tracers)
    except UntraceableError:
        # Python may branch on something that JAX computes from constants alone. This is not the
        # first attempt because it also runs constant parts of branches that are never taken.
        with restated("differentiable"):
            return stage_part(jax.ensure_compile_time_eval()(call), _is_traced, *tracers)


class _Replacer(ReversibleRewriter):
    def __init__(self, fallback: Fallback) -> None:
        super().__init__()
        self.fallback = fallback

    def replaces(self, eqn: JaxprEqn) -> bool:
        """Whether this equation is itself one that JAX cannot differentiate."""
        return eqn.primitive.name in ("while", *UNRULED) or is_callback(eqn)

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        if is_callback(eqn):
            return self.fallback.callback(eqn, self.site, values)
        if eqn.primitive.name in UNRULED:
            return self.fallback.special(eqn, self.site, values)
        return super().default(eqn, values)

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        # What holds nothing to replace stays whole, and so keeps its compiled code.
        inside = (e for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr, is_entered))
        if self.replaces(eqn) or (is_entered(eqn) and any(map(self.replaces, inside))):
            return super().equation(eqn, values)
        return self.default(eqn, values)
