"""Switches that cannot be located, and that move with what is being differentiated.

Integrating over a jump gives the right value and the wrong derivative, since the integrand's own
derivative knows nothing of the jump's motion. So a derivative's integration hashes the decisions
that depend on perturbed values, and fails if the integrand jumps where that hash changes.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from fdiff._jaxpr.construct import Call, is_construct
from fdiff._jaxpr.walker import Value, Walker, While, bind, equations
from fdiff._loop import Loop
from fdiff._solve.solve import Solve
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.trees import PyTree, is_inexact

# These jump where an operand changes sign, whether through zero or through infinity.
_OF_SIGNS = "atan", "atan2", "bitcast_convert_type"
# Primitive -> the discrete part of what it does, from its operands and its outputs.
_OUTCOMES: dict[str, Callable] = {
    **dict.fromkeys(["sign", "floor", "ceil", "round"], lambda xs, outs: outs),
    **dict.fromkeys(["sort", "top_k"], lambda xs, outs: [x for x in outs if not is_inexact(x)]),
    **dict.fromkeys(_OF_SIGNS, lambda xs, outs: [x.real < 0 for x in xs]),
    "rem": lambda xs, outs: [jnp.round((xs[0] - outs[0]) / xs[1])],
}
# On complex numbers these have a cut along the real axis.
_CUT = {"log", "log1p", "pow", "sqrt", "rsqrt"}
_ROOTS = {"pow", "rsqrt", "sqrt"}
# Caps the bisection in `tear`, with room to spare: the gap at a kink closes in about ten rounds.
_HALVINGS = 40
# Construct -> the discrete part of its outputs, which changes wherever they may have a kink.
OFFERED: dict[type, Callable] = {Solve: lambda found: found.side}
# Construct -> `(args, outs) ->` its closures' values at typical points, in place of its `witness`.
SAMPLED: dict[type, Callable] = {}
UNLOCATED = (
    "by an operation whose switch cannot be located{sites}: a sort, a branch cut, x / abs(x), "
    "copysign, a change of active constraints in a solve, a step too steep for the precision, or "
    "code in a while loop or under a custom rule. The derivative would miss its motion.\nWrite it "
    "with where, cond, sign or maximum"
)


class _Moving(NamedTuple):
    """A perturbed value. `signs` hashes the signs that it has lost to squares or to `abs`.

    It is `folded` after `abs` or the root of a square. Dividing by such a value may give a sign
    function, as in `x / abs(x)`.
    """

    array: Any
    signs: Any = None
    folded: bool | None = None


def _outcomes(eqn: JaxprEqn) -> Callable | None:
    """The rule for its outcomes, if the equation makes something discrete of a floating value."""
    name = eqn.primitive.name
    if name == "is_finite" or not any(is_inexact(x.aval) for x in eqn.invars):
        return None
    if name in _CUT and jnp.iscomplexobj(eqn.invars[0].aval):
        return lambda xs, outs: [xs[0].imag < 0]
    if is_construct(eqn, tuple(OFFERED)):
        call = eqn.params["call"]
        offered = next(rule for kind, rule in OFFERED.items() if isinstance(call.construct, kind))
        return lambda xs, outs: jax.tree.leaves(offered(call.out_tree.unflatten(outs)))
    if name not in _OUTCOMES and len(eqn.outvars) == 1 and not is_inexact(eqn.outvars[0].aval):
        return lambda xs, outs: outs
    return _OUTCOMES.get(name)


def mixed(state: Any, outcome: Array) -> Array:
    codes = jnp.real(outcome).astype(jnp.int32).astype(jnp.uint32).ravel()
    weights = 2 * jnp.arange(codes.size, dtype=jnp.uint32) * 40503 + 1
    return state * 31 + (codes * weights).sum(dtype=jnp.uint32)


class _Decisions(Walker):
    """Hashes, in `state`, the outcome of each decision that is taken on a `_Moving` value."""

    def __init__(self) -> None:
        super().__init__()
        self.state, self.sites = np.uint32(0), dict[str, None]()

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
        operands = [self.plain(value) for value in values]
        if isinstance(call.construct, Loop):
            body = stage(call.run, *operands)
            return self.run(body.program.jaxpr, [*body.consts, *values])
        outs = self.default(eqn, values)
        rule = SAMPLED.get(type(call.construct), call.construct.witness)
        seen = lambda xs, ys: jax.tree.leaves(rule(*call.unflatten(xs, ys)))
        inside = lambda xs, ys: call.per_lane(seen, xs, outs=(ys,))
        body = pruned(inside, operands, [self.plain(out) for out in outs])
        self.run(body.program.jaxpr, [*body.consts, *values, *outs])
        return outs

    def loop(
        self, eqn: JaxprEqn, loop: While, while_loop: Callable = lax.while_loop
    ) -> list[Value]:
        """The iteration count is a decision too, if a floating value ends the loop."""
        if not any(map(_outcomes, equations(loop.cond))):
            return super().loop(eqn, loop, while_loop)

        def counting(cond: Callable, body: Callable, start: tuple) -> tuple:
            return while_loop(cond, lambda carry: body((carry[0] + 1, carry[1])), start)

        self.sites[self.site] = None
        return super().loop(eqn, loop, counting)

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        operands = [self.plain(value) for value in values]
        outs, rule = bind(eqn, operands), _outcomes(eqn)
        if eqn.primitive.name == "stop_gradient":
            return outs
        signs, folded = self._lost(eqn, values)
        for outcome in rule(operands, outs) if rule else ():
            self._note(outcome)
        return [_Moving(out, signs, folded) if is_inexact(out) else _Moving(out) for out in outs]

    def _lost(self, eqn: Any, values: list[Value]) -> tuple[Any, bool | None]:
        """The `signs` of an equation's result, and whether it is `folded`."""
        name, power, x = eqn.primitive.name, eqn.params.get("y", 1), self.plain(values[0])
        losing = [v for v in values if isinstance(v, _Moving) and v.signs is not None]
        squares = name == "square" or (name == "integer_pow" and power % 2 == 0)
        squares |= name in ("mul", "dot_general") and values[0] is values[1]
        if is_inexact(x) and (name == "abs" or (squares and not losing)):
            return mixed(np.uint32(0), x.real < 0), name == "abs"
        if not losing:
            return None, None
        signs = reduce(mixed, (v.signs for v in losing))
        folded = name in _ROOTS or any(v.folded for v in losing)
        divides = (name == "div" and isinstance(values[1], _Moving)) or name in ("pow", "rsqrt")
        if folded and (divides or (name == "integer_pow" and power < 0)):
            self._note(signs)
        return signs, folded

    def _note(self, outcome: Array) -> None:
        if not jnp.iscomplexobj(outcome):
            self.state, self.sites[self.site] = mixed(self.state, outcome), None


def may_decide(jaxpr: Jaxpr) -> bool:
    """A cheap test that is true for all code with a decision, and for some without."""
    return any(_outcomes(e) or e.primitive.name in {"abs", *_ROOTS} for e in equations(jaxpr))


def decided(f: Closure, args: PyTree, moving: PyTree, sites: list[str]) -> Array:
    """A hash of the decisions of `f(*args)` on the leaves that are `moving`. It adds to `sites`."""
    walker, flags = _Decisions(), jax.tree.leaves(jax.tree.broadcast(moving, args))
    boxed = [_Moving(x) if moves else x for x, moves in zip(jax.tree.leaves(args), flags)]
    walker.run(f.program.jaxpr, [*f.consts, *boxed])
    sites += walker.sites
    return jnp.asarray(walker.state)


def unlocated(sites: list[str]) -> str:
    named = " or ".join([site for site in dict.fromkeys(sites) if site][:3])
    return UNLOCATED.format(sites=f" (at {named})" * bool(named))


def tear(
    point: Callable, decide: Callable, observe: Callable, harmless: Array, first: Array, go: Array
) -> tuple[Array, Array]:
    """Whether `observe` jumps where the hash changes from `first`, and the last θ before that.

    Both functions take what `point(θ)` returns, for θ from 0 to 1.
    """
    dtype = harmless.dtype
    eps = jnp.finfo(dtype).eps

    def narrow(carry: tuple) -> tuple:
        """The first two rounds evaluate the ends, and the others bisect."""
        count, _, thetas, values, smooth, theta, at = carry
        side = jnp.where(count < 2, count, decide(*at) != first)
        value = observe(*at)
        value = jnp.where(jnp.isnan(value), values[side], value)  # As `x / abs(x)` on the switch.
        here = jnp.arange(2) == side
        thetas, values = jnp.where(here, theta, thetas), jnp.where(here[:, None], value, values)
        # At a kink the gap between the two sides closes with the bracket; at a jump it does not.
        gap = jnp.abs(values[1] - values[0])
        smooth = jnp.where(count == 1, 2 * eps**0.2 * gap + eps**0.5 * jnp.abs(value), smooth)
        torn = (count == 0) | (gap > smooth + harmless).any()
        # The point is carried, or XLA may round it one way to decide and another to observe.
        theta = jnp.where(count == 0, 1, thetas.mean())
        return count + 1, torn, thetas, values, smooth, theta, point(theta)

    thetas, values = jnp.arange(2, dtype=dtype), jnp.zeros((2, harmless.size), dtype)
    start = jnp.int32(0), go, thetas, values, values[0], thetas[0], point(thetas[0])
    _, torn, thetas, *_ = lax.while_loop(lambda c: c[1] & (c[0] < _HALVINGS), narrow, start)
    return torn, thetas[0]
