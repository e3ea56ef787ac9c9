"""`propagate`: the errors of black boxes' derivatives, carried to a final result."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from fdiff._errors import NotDifferentiableError
from fdiff._jaxpr.construct import Call, is_construct
from fdiff._jaxpr.walker import equations, inner_jaxprs
from fdiff._loop.reversible import ReversibleRewriter
from fdiff._tracing.closures import stage_part
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import is_array, split
from fdiff.numerical import _rules
from fdiff.numerical._operators import Estimate

_BOXES = _rules.Value | _rules.Derivative


def propagate(g: Callable) -> Callable[..., Estimate]:
    """`g`'s result, and how far the errors of the finite differences in it can move that.

    >>> import math, fdiff
    >>> value, error = propagate(fdiff.D(lambda x: 1e6 * fdiff.blackbox(math.sin)(x)))(1.0)
    >>> bool(abs(value - 1e6 * math.cos(1)) <= error < 1e-5)
    True

    The bound is of first order, with every error at its worst sign. It leaves out the rounding of
    `g`'s own arithmetic and the tolerances of its solvers. `g` is traced, and differentiated in
    reverse mode for each number in its result.
    """
    if not callable(g):
        raise TypeError(f"numerical.propagate: g must be a function, not {type(g).__name__}")

    @wraps(g, assigned=("__name__", "__qualname__"), updated=())
    def estimate(*args: Any, **kwargs: Any) -> Estimate:
        def doubted(doubt: Any) -> tuple[list[Any], Any]:
            outs = _Doubter(doubt).run(staged.program.jaxpr, staged.consts)
            floats, frame = split(rest.fill(list(map(jnp.asarray, outs))))
            if any(map(jnp.iscomplexobj, floats)):
                raise TypeError("numerical.propagate: g must not return complex numbers")
            return floats, (floats, frame)

        with restated("numerical.propagate"):
            staged, rest = stage_part(lambda: g(*args, **kwargs), is_array)
            errors, (values, frame) = jax.jacrev(doubted, has_aux=True)(jnp.zeros(2))
        errors = [e[..., 0] / jnp.finfo(e.dtype).eps for e in errors]
        errors = [
            jnp.where(jnp.isnan(e) | jnp.isnan(y), jnp.inf, abs(e)).astype(y.dtype)
            for y, e in zip(values, errors)
        ]
        return Estimate(frame.fill(values), frame.blank().fill(errors))

    return estimate


def _holds_box(eqn: JaxprEqn, kinds: Any) -> bool:
    return any(is_construct(e, kinds) for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr))


class _Doubter(ReversibleRewriter):
    """Hands every black box `doubt`: zeros whose tangent moves each derivative by its error."""

    def __init__(self, doubt: Any) -> None:
        super().__init__()
        self.doubt = doubt

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Any]) -> list[Any]:
        if _holds_box(eqn, _BOXES):
            return super().construct(eqn, call, values)
        if not is_construct(eqn, _BOXES):
            return self.default(eqn, values)
        apply = lambda leaves: call.construct(self.doubt, *call.in_tree.unflatten(leaves)[1:])
        return jax.tree.leaves(call.per_lane(apply, values))

    def default(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        if _holds_box(eqn, _rules.Derivative):
            raise NotDifferentiableError(
                f"numerical.propagate cannot follow a black box's derivative inside "
                f"{eqn.primitive.name} at {self.site}.\nTake that derivative outside it."
            )
        return super().default(eqn, values)
