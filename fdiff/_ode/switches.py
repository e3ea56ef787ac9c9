"""Discontinuities that were not declared, and that move with what is being differentiated.

Stepping over such a jump gives the right state and the wrong derivative: the rate's own derivative
knows nothing of the jump's motion. So a derivative's integration watches the discrete decisions in
the rate that depend on perturbed values, and fails if the rate jumps where one of them changes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    eps = jnp.finfo(arc.y0.dtype).eps
    harmless = jnp.tile(problem.atol, size // max(problem.atol.size, 1)) / problem.span

    def point(theta: Array) -> tuple[Array, Array]:
        return arc.part_way(theta), problem.inside(arc.t0 + theta * (arc.t1 - arc.t0), arc.piece)

    def decided(theta: Array) -> Array:
        y, t = point(theta)
        return watch(y[:size], t)

    def narrow(carry: tuple) -> tuple:
        """The first two rounds find the rate at the step's ends, and the others bisect."""
        count, _, thetas, rates, smooth = carry
        theta = jnp.where(count < 2, count.astype(thetas.dtype), thetas.mean())
        side = (decided(theta) != hashes[0]).astype(jnp.int32)
        rate = problem.rate(*point(theta), problem.p)[:size]
        thetas, rates = thetas.at[side].set(theta), rates.at[side].set(rate)
        # At a kink the gap between the two sides closes with the bracket; at a jump it does not.
        gap = jnp.abs(rates[1] - rates[0])
        smooth = jnp.where(count == 1, 2 * eps**0.2 * gap + eps**0.5 * jnp.abs(rate), smooth)
        return count + 1, (count == 0) | (gap > smooth + harmless).any(), thetas, rates, smooth

    thetas, rates = jnp.arange(2, dtype=arc.t0.dtype), jnp.zeros((2, size), arc.y0.dtype)
    hashes = lax.map(decided, thetas)
    start = jnp.int32(0), trial.accepted & (hashes[0] != hashes[1]), thetas, rates, rates[0]
    _, torn, thetas, _, _ = lax.while_loop(lambda c: c[1] & (c[0] < _HALVINGS), narrow, start)
    # Starting on a switch, as at rest with dry friction, is not crossing it.
    leaving = (arc.t0 == problem.ts[0]) & (thetas[0] < 100 * eps)
    return after._replace(status=jnp.where(torn & ~leaving, MOVING_JUMP, after.status))
