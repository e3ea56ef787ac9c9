"""Discontinuities that cannot be located, and that move with what is being differentiated.

Stepping over such a jump gives the right state and the wrong derivative: the rate's own derivative
knows nothing of the jump's motion. So a derivative's integration watches the decisions that remain
in the frozen rate and depend on perturbed values, and fails if it jumps where one of them changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import Value, Walker, While, bind, equations
from fdiff._loop import Loop
from fdiff._ode.refinement import row_peaks
from fdiff._ode.steps import Arc
from fdiff._ode.system import Mode, System
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.trees import is_inexact, push

# Primitive -> the discrete part of what it does, from its operands and its outputs.
_OUTCOMES: dict[str, Callable] = {
    **dict.fromkeys(["sign", "floor", "ceil", "round"], lambda xs, outs: outs),
    **dict.fromkeys(["sort", "top_k"], lambda xs, outs: [x for x in outs if not is_inexact(x)]),
    "rem": lambda xs, outs: [jnp.round((xs[0] - outs[0]) / xs[1])],
    "atan2": lambda xs, outs: [xs[0] < 0],
}
# On complex numbers these have a cut along the real axis.
_CUT = {"log", "log1p", "pow", "sqrt", "rsqrt"}
_NOT_DECISIONS = {"is_finite", "bitcast_convert_type"}
_HALVINGS = 40
# A nudge of this many epsilons moves nearly every rounded value to another.
_ROUNDINGS = 4


class _Moving(NamedTuple):
    array: Any


class _Folded(_Moving):
    """Computed from an absolute value, so that a quotient with it may be a sign."""


def _outcomes(eqn: JaxprEqn) -> Callable | None:
    """The rule for its outcomes, if the equation makes something discrete of a floating value."""
    name = eqn.primitive.name
    if name in _NOT_DECISIONS or not any(is_inexact(x.aval) for x in eqn.invars):
        return None
    if name in _CUT and jnp.iscomplexobj(eqn.invars[0].aval):
        return lambda xs, outs: [xs[0].imag < 0]
    if len(eqn.outvars) == 1 and not is_inexact(eqn.outvars[0].aval):
        return lambda xs, outs: outs
    return _OUTCOMES.get(name)


class _Decisions(Walker):
    """Hashes, in `state`, the outcome of each decision that is taken on a `_Moving` value."""

    def __init__(self) -> None:
        super().__init__()
        self.state, self.found = np.uint32(0), False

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

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        if not isinstance(call.construct, Loop):
            return self.default(eqn, values)
        body = stage(call.run, *map(self.plain, values))
        return self.run(body.program.jaxpr, [*body.consts, *values])

    def loop(
        self, eqn: JaxprEqn, loop: While, while_loop: Callable = lax.while_loop
    ) -> list[Value]:
        """The number of steps is a decision too, if a floating value ends the loop."""
        if not any(map(_outcomes, equations(loop.cond))):
            return super().loop(eqn, loop, while_loop)

        def counting(cond: Callable, body: Callable, start: tuple) -> tuple:
            return while_loop(cond, lambda carry: body((carry[0] + 1, carry[1])), start)

        self.found = True
        return super().loop(eqn, loop, counting)

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        operands = [self.plain(value) for value in values]
        outs = bind(eqn, operands)
        name, rule = eqn.primitive.name, _outcomes(eqn)
        folded = name == "abs" or any(isinstance(value, _Folded) for value in values)
        if folded and name == "div" and isinstance(values[1], _Moving):
            rule = lambda xs, outs: map(jnp.sign, xs)
        for outcome in rule(operands, outs) if rule else ():
            self._note(outcome)
        return outs if name == "stop_gradient" else list(map(_Folded if folded else _Moving, outs))

    def _note(self, outcome: Array) -> None:
        if not jnp.iscomplexobj(outcome):
            codes = outcome.astype(jnp.int32).astype(jnp.uint32).ravel()
            weights = 2 * jnp.arange(codes.size, dtype=jnp.uint32) * 40503 + 1
            self.state = self.state * 31 + (codes * weights).sum(dtype=jnp.uint32)
            self.found = True


class Watch(NamedTuple):
    """Functions of `(y, t, mode)`: a hash of the moving decisions, and what must not jump."""

    decide: Closure
    observe: Closure


def watch_for(system: System) -> Watch | None:
    """The watch that a derivative of this system needs, if moving decisions remain in its rate."""
    problem, walker, q = system.problem, _Decisions(), system.problem.parameters
    y, t, mode, _ = example = system.example(system.size)
    decides = lambda jaxpr: any(_outcomes(e) or e.primitive.name == "abs" for e in equations(jaxpr))
    if system.rows == 1 and not decides(problem.rate.program.jaxpr):
        return None
    rate = pruned(partial(system.rate, thaws=False), *example)
    if not decides(rate.program.jaxpr):
        return None
    moving = False, *problem.moving

    def decide(y: Array, t: Array, mode: Mode) -> Array:
        boxed = [_Moving(x) if moves else x for x, moves in zip(q, moving)]
        walker.run(rate.program.jaxpr, [*rate.consts, _Moving(y), t, *mode, *boxed])
        return walker.state

    def observe(y: Array, t: Array, mode: Mode) -> Array:
        if system.rows == 1:
            return rate(y, t, mode, q)
        # A jump may have no height, as at a zero parameter, and yet grow in the direction that is
        # being differentiated now. That counts in each row that an earlier level can move.
        dq = [_generic(x) if moves else None for x, moves in zip(q, moving)]
        value, change = push(lambda y, q: rate(y, t, mode, q), (y, q), (_generic(y), dq))
        return jnp.concatenate([value, change[: y.size - system.width]])

    hashed = stage(decide, y, t, mode)
    return Watch(hashed, stage(observe, y, t, mode)) if walker.found else None


def _generic(like: Array) -> Array:
    """A tangent whose elements are unlikely to cancel those of another."""
    return 2 + jnp.sin(
        like + jnp.arange(jnp.size(like)).reshape(jnp.shape(like)).astype(like.dtype)
    )


def _graininess(observe: Callable, y: Array, t: Array, roundoff: float, width: int) -> Array:
    """For each element, how far its row can move by a few roundings inside the rate."""
    nudge = _ROUNDINGS * roundoff * y * jnp.sin(1 + jnp.arange(y.size, dtype=y.dtype))
    rate, up, down = lax.map(lambda y: observe(y, t), jnp.stack([y, y + nudge, y - nudge]))
    # A real jump close by lies on one side only.
    moved = jnp.nan_to_num(jnp.fmin(jnp.abs(up - rate), jnp.abs(down - rate)), posinf=0)
    return row_peaks(moved + roundoff * jnp.abs(rate), rate.size // width)


def _in_mode(f: Closure, mode: Mode, y: Array, t: Array) -> Array:
    return f(y, t, mode)


def is_torn(watch: Watch, system: System, arc: Arc, mode: Mode, reach: Array, go: Array) -> Array:
    """Whether the step passed over a moving jump before its share `reach`."""
    problem, settings = system.problem, system.settings
    size, observed = watch.decide.parameters[0].size, watch.observe.result.size
    decide, observe = (partial(_in_mode, f, mode) for f in watch)
    eps = jnp.finfo(arc.y0.dtype).eps
    harmless = jnp.tile(problem.atol, observed // max(problem.atol.size, 1)) / problem.span

    def point(theta: Array) -> tuple[Array, Array]:
        return arc.part_way(reach * theta)[:size], arc.time(reach * theta)

    decided = lambda theta: decide(*point(theta))

    def narrow(carry: tuple) -> tuple:
        """The first two rounds find the rate at the step's ends, and the others bisect."""
        count, _, thetas, rates, smooth, theta, at = carry
        side = (decide(*at) != hashes[0]).astype(jnp.int32)
        rate = observe(*at)
        rate = jnp.where(jnp.isnan(rate), rates[side], rate)  # As `x / abs(x)` on the switch.
        here = jnp.arange(2) == side
        thetas, rates = jnp.where(here, theta, thetas), jnp.where(here[:, None], rate, rates)
        # At a kink the gap between the two sides closes with the bracket; at a jump it does not.
        gap = jnp.abs(rates[1] - rates[0])
        smooth = jnp.where(count == 1, 2 * eps**0.2 * gap + eps**0.5 * jnp.abs(rate), smooth)
        torn = (count == 0) | (gap > smooth + harmless).any()
        # The point is carried, or XLA may round it one way to decide and another to observe.
        theta = jnp.where(count == 0, 1, thetas.mean())
        return count + 1, torn, thetas, rates, smooth, theta, point(theta)

    thetas, rates = jnp.arange(2, dtype=arc.t0.dtype), jnp.zeros((2, observed), arc.y0.dtype)
    hashes = lax.map(decided, thetas)
    start = jnp.int32(0), go & (hashes[0] != hashes[1]), thetas, rates, rates[0]
    if settings.roundoff:
        # A rate that rounds is a staircase, with a small jump even at a kink.
        y, t = point(thetas[0])
        grain = lambda: _graininess(observe, y, t, settings.roundoff, problem.atol.size)
        harmless += lax.cond(start[1], grain, lambda: rates[0])
    going = lambda carry: carry[1] & (carry[0] < _HALVINGS)
    _, torn, thetas, *_ = lax.while_loop(going, narrow, (*start, thetas[0], point(thetas[0])))
    # Starting on a switch, as at rest with dry friction, is not crossing it.
    leaving = (arc.t0 == problem.ts[0]) & (thetas[0] < 100 * eps)
    return torn & ~leaving
