"""Discontinuities that were not declared, and that move with what is being differentiated.

Stepping over such a jump gives the right state and the wrong derivative: the rate's own derivative
knows nothing of the jump's motion. So a derivative's integration watches the discrete decisions in
the rate that depend on perturbed values, and fails if the rate jumps where one of them changes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._ode.march import Cursor, Trial
from fdiff._ode.problem import MOVING_JUMP, Problem
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_inexact
from fdiff._tracing.walker import Value, Walker, bind, equations

_ROUNDINGS = {"sign", "floor", "ceil", "round", "rem"}
_NOT_DECISIONS = {"is_finite", "bitcast_convert_type", "lu", "sort", "top_k"}
_HALVINGS = 40


class _Moving(NamedTuple):
    array: Any


def _decides(eqn: JaxprEqn) -> bool:
    """Whether the equation makes something discrete of a floating value."""
    name = eqn.primitive.name
    if name in _NOT_DECISIONS or not any(is_inexact(x.aval) for x in eqn.invars):
        return False
    return name in _ROUNDINGS or (len(eqn.outvars) == 1 and not is_inexact(eqn.outvars[0].aval))


class _Decisions(Walker):
    """Hashes, in `state`, the outcome of each decision that is taken on a `_Moving` value."""

    def __init__(self) -> None:
        super().__init__()
        self.state, self.found = jnp.uint32(0), False

    def plain(self, value: Value) -> Any:
        return value.array if isinstance(value, _Moving) else value

    def settle(self, value: Value) -> Value:
        return _Moving(self.plain(value))

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        if any(isinstance(value, _Moving) for value in values):
            return super().equation(eqn, values)
        return bind(eqn, values)

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        return self.call(eqn, body, values)

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        operands = [self.plain(value) for value in values]
        outs = bind(eqn, operands)
        if _decides(eqn):
            self._note(operands[0] - outs[0] if eqn.primitive.name == "rem" else outs[0], operands)
        return outs if eqn.primitive.name == "stop_gradient" else [_Moving(out) for out in outs]

    def _note(self, outcome: Array, operands: Sequence[Any]) -> None:
        if jnp.issubdtype(outcome.dtype, jnp.floating) and len(operands) == 2:
            outcome = jnp.round(outcome / operands[1])  # The quotient that goes with a remainder.
        if not jnp.iscomplexobj(outcome):
            codes = outcome.astype(jnp.int32).astype(jnp.uint32).ravel()
            weights = 2 * jnp.arange(codes.size, dtype=jnp.uint32) * 40503 + 1
            self.state = self.state * 31 + (codes * weights).sum(dtype=jnp.uint32)
            self.found = True


def decisions(problem: Problem) -> Closure | None:
    """`(y, t) -> hash` of the rate's decisions on the state and on moving values, if it has any."""
    jaxpr, walker = problem.rate.program.jaxpr, None
    if not any(map(_decides, equations(jaxpr))):
        return None

    def hashed(y: Array, t: Array) -> Array:
        nonlocal walker
        walker = _Decisions()
        p = [_Moving(x) if moving else x for x, moving in zip(problem.p, problem.moving)]
        walker.run(jaxpr, [*problem.rate.consts, _Moving(y), t, *p])
        return walker.state

    watch = stage(hashed, problem.y0, problem.ts[0])
    return watch if walker and walker.found else None


def watched(problem: Problem, watch: Closure | None, trial: Trial, after: Cursor) -> Cursor:
    """`after`, failed if the trial stepped over a moving jump in the rows that `watch` covers."""
    if watch is None:
        return after
    arc, size = trial.arc, watch.parameters[0].size

    def look(theta: Array) -> tuple[Array, Array, Array]:
        t = problem.inside(arc.t0 + theta * (arc.t1 - arc.t0), arc.piece)
        y = arc.part_way(theta)
        return theta, watch(y[:size], t), problem.rate(y, t, problem.p)[:size]

    ends = jax.lax.map(look, jnp.arange(2, dtype=arc.t0.dtype))
    first, last = (jax.tree.map(lambda x, i=i: x[i], ends) for i in range(2))
    # At a kink the gap between the two sides closes with the bracket, and at a jump it does not.
    eps = jnp.finfo(arc.y0.dtype).eps
    smooth = 2 * eps**0.2 * jnp.abs(last[2] - first[2]) + eps**0.5 * jnp.abs(first[2])
    harmless = jnp.tile(problem.atol, size // max(problem.atol.size, 1)) / problem.span
    torn = lambda a, b: (a[1] != b[1]) & (jnp.abs(b[2] - a[2]) > smooth + harmless).any()

    def halve(carry: tuple) -> tuple:
        count, a, b = carry
        middle = look((a[0] + b[0]) / 2)
        pick = lambda x, y: jax.tree.map(lambda u, v: jnp.where(middle[1] == a[1], u, v), x, y)
        return count + 1, pick(middle, a), pick(b, middle)

    going = lambda carry: trial.accepted & (carry[0] < _HALVINGS) & torn(*carry[1:])
    count, a, b = lax.while_loop(going, halve, (0, first, last))
    # Starting on a switch, as at rest with dry friction, is not crossing it.
    leaving = (arc.t0 == problem.ts[0]) & (a[0] < 100 * eps)
    crossed = (count == _HALVINGS) & torn(a, b) & ~leaving
    return after._replace(status=jnp.where(crossed, MOVING_JUMP, after.status))
