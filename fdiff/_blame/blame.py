"""Tracing a result back to the construct whose failure influenced it.

This runs only after something has gone wrong, so the fast path pays nothing for it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn

from fdiff._blame.alarms import Failure
from fdiff._blame.influence import decides, tests_for_nan
from fdiff._device.lanes import choose_by_lane, spread
from fdiff._errors import FdiffError
from fdiff._jaxpr.construct import Call, construct_p
from fdiff._jaxpr.walker import Walker, While, bind, equations
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_array, is_inexact, split

_COPIES = "broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack transpose"
# Primitives that only move elements -> which of their operands they move.
_MOVES = dict.fromkeys([*_COPIES.split(), "unstack"], slice(None)) | {
    "select_n": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
# Primitive -> the parameter with the axes along which it mixes elements, and keeps its shape.
_ALONG = {"sort": "dimension"} | dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin"], "axis")
OPAQUE = (
    "checked found NaN in the result of a function that was compiled or exported beforehand, and "
    "cannot look inside it for a failure.\nPass it the jitted function itself."
)


def may_hold_failure(f: Closure) -> bool:
    found = equations(f.program.jaxpr)
    return any(e.primitive is construct_p and e.params["call"].construct.can_fail for e in found)


class _Watch(Walker):
    """Notes in `state` whether any construct failed."""

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Any]) -> list[Any]:
        outs = bind(eqn, values)
        self.state |= call.failed(values, outs).any()
        return outs


def fails(f: Closure, x: Any) -> Any:
    """Whether a construct fails while `f(x)` is evaluated; traceable."""
    if not may_hold_failure(f):
        return False
    watch = _Watch()
    watch.state = jnp.zeros((), bool)
    watch.run(f.program.jaxpr, [*f.consts, *jax.tree.leaves(x)])
    return watch.state


class _Blamed(NamedTuple):
    """An array and, for each element, the number of the failure that influenced it, or zero.

    The blame for a NaN passes only to other NaNs, unless a decision is taken on it. The blame for
    anything else passes to all that is computed from it.
    """

    array: Any
    ticket: Any

    @property
    def tickets(self) -> Array:
        none = self.ticket is None
        return jnp.zeros(jnp.shape(self.array), jnp.float32) if none else self.ticket

    @property
    def lasting(self) -> Array:
        return jnp.where(_is_nan(self.array), 0, self.tickets)


def _is_nan(x: Any) -> Any:
    return jnp.isnan(x) if is_inexact(x) else False


def _move(walker: "_Blame", eqn: JaxprEqn, *values: _Blamed) -> list[_Blamed]:
    outs = bind(eqn, [v.array for v in values])
    if all(v.ticket is None for v in values):
        return [_Blamed(out, None) for out in outs]
    moved = range(len(values))[_MOVES[eqn.primitive.name]]
    stand_ins = [v.tickets if i in moved else v.array for i, v in enumerate(values)]
    params = eqn.params | ({"fill_value": 0.0} if "fill_value" in eqn.params else {})
    steering = [v.ticket for i, v in enumerate(values) if i not in moved and v.ticket is not None]
    tickets = bind(eqn.replace(params=params), stand_ins)
    if eqn.primitive.name == "select_n":  # One NaN may be put for another, as before sorting.
        steering += [jnp.where(_is_nan(outs[0]), v.tickets - v.lasting, 0) for v in values[1:]]
    return [_Blamed(out, _joined(eqn, out, [t, *steering])) for out, t in zip(outs, tickets)]


def _logical(walker: "_Blame", eqn: JaxprEqn, a: _Blamed, b: _Blamed) -> list[_Blamed]:
    """An operand that is free of blame may settle the result alone."""
    (out,) = walker.default(eqn, [a, b])
    if out.ticket is None or not jnp.issubdtype(jnp.result_type(out.array), bool):
        return [out]
    settles = lambda v: (v.tickets == 0) & (v.array == (eqn.primitive.name == "or"))
    return [out._replace(ticket=jnp.where(settles(a) | settles(b), 0, out.ticket))]


def _exported(walker: "_Blame", eqn: JaxprEqn, *values: _Blamed) -> list[_Blamed]:
    walker.failures.append(None)
    own = lambda v: jnp.where(_is_nan(v.array) & (v.tickets == 0), len(walker.failures), v.tickets)
    return [v._replace(ticket=own(v)) for v in walker.default(eqn, list(values))]


def _joined(eqn: JaxprEqn, out: Any, tickets: Sequence[Array]) -> Array:
    """For each element of `out`, the latest of the tickets that can reach it."""
    name, params, shape = eqn.primitive.name, eqn.params, jnp.shape(out)

    def reaching(ticket: Array) -> Array:
        if name in _ALONG:
            return ticket.max(params[_ALONG[name]], keepdims=True, initial=0)
        if name.startswith(("reduce_", "arg")) and "axes" in params:
            return ticket.max(params["axes"], initial=0)
        alike = ticket.ndim == len(shape) and all(n in (1, m) for n, m in zip(ticket.shape, shape))
        return ticket if alike and name != "dot_general" else ticket.max(initial=0)

    return jnp.broadcast_to(reduce(jnp.maximum, map(reaching, tickets)), shape)


def _product(walker: "_Blame", eqn: JaxprEqn, *values: _Blamed) -> list[_Blamed]:
    (out,) = walker.default(eqn, list(values))
    if out.ticket is None:
        return [out]
    a, b = ((v.tickets > 0).astype(jnp.float32) for v in values)
    times = lambda a, b: lax.dot_general(a, b, eqn.params["dimension_numbers"])
    reached = times(a, jnp.ones_like(b)) + times(jnp.ones_like(a), b) > 0
    return [out._replace(ticket=jnp.where(reached, out.ticket, 0))]


class _Blame(Walker):
    rules = dict.fromkeys(_MOVES, _move) | {
        "and": _logical,
        "or": _logical,
        "dot_general": _product,
        "call_exported": _exported,
    }

    def __init__(self) -> None:
        super().__init__()
        # `None` stands for whatever made a NaN in exported code.
        self.failures: list[Failure | None] = []

    def lift(self, constant: Any) -> _Blamed:
        return _Blamed(constant, None)

    def plain(self, value: _Blamed) -> Any:
        return value.array

    def settle(self, value: _Blamed) -> _Blamed:
        return _Blamed(value.array, value.tickets)

    def custom(self, eqn: JaxprEqn, body: Any, values: list[_Blamed]) -> list[_Blamed]:
        return self.call(eqn, body, values)

    remat = hidden = custom

    def default(self, eqn: JaxprEqn, values: list[_Blamed]) -> list[_Blamed]:
        outs, blamed = (
            bind(eqn, [v.array for v in values]),
            [v for v in values if v.ticket is not None],
        )
        if not blamed:
            return [_Blamed(out, None) for out in outs]

        def ticket(out: Any) -> Array:
            every = _joined(eqn, out, [v.ticket for v in blamed])
            lasting = _joined(eqn, out, [v.lasting for v in blamed])
            return every if decides(eqn) else jnp.where(_is_nan(out), every, lasting)

        return [_Blamed(out, None if tests_for_nan(eqn) else ticket(out)) for out in outs]

    def cond(self, eqn: JaxprEqn, branches: Any, index: _Blamed, values: list) -> list[_Blamed]:
        return _steered(super().cond(eqn, branches, index, values), index.ticket)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[_Blamed]:
        test = lambda carry: self.settle(self.run(loop.cond, [*loop.cond_consts, *carry])[0])

        def step(state: tuple) -> tuple:
            going, carry = state
            new = [self.settle(v) for v in self.run(loop.body, [*loop.body_consts, *carry])]
            again = test(carry := choose_by_lane(going.array, new, carry))
            return again._replace(ticket=jnp.maximum(going.ticket, again.ticket)), carry

        start = [self.settle(v) for v in loop.carry]
        going, outs = lax.while_loop(lambda state: state[0].array.any(), step, (test(start), start))
        return _steered(outs, going.ticket)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[_Blamed]) -> list[_Blamed]:
        operands = [v.array for v in values]
        if not call.construct.can_fail:
            return self._inside(stage(call.run, *operands), values)
        outs = bind(eqn, operands)
        failed = call.failed(operands, outs)
        nobody = jnp.zeros(failed.shape, jnp.float32)
        record = lambda *arrays: self._record(call, *arrays)
        shape = jax.ShapeDtypeStruct(nobody.shape, nobody.dtype)
        recorded = lambda: io_callback(record, shape, failed, operands, outs)
        own = lax.cond(failed.any(), recorded, lambda: nobody)
        tickets, lasting = [v.tickets for v in values], [v.lasting for v in values]
        # A construct that was handed a failure's NaN is its victim, not its cause.
        earlier = call.per_lane(lambda ts, _: _latest(ts), tickets, outs=(nobody,))
        cause = jnp.where(earlier > 0, earlier, own)
        witness = stage(call.witness, operands, outs)
        seen = [v.lasting for v in self._inside(witness, [*values, *map(self.lift, outs)])]
        decided = call.per_lane(lambda a, b, _: _latest(a + b), lasting, outs=(seen, nobody))
        ticket = lambda x: jnp.where(_is_nan(x), spread(cause, x), spread(decided, x))
        return [_Blamed(out, ticket(out)) for out in outs]

    def _inside(self, f: Closure, values: list[_Blamed]) -> list[_Blamed]:
        return self.run(f.program.jaxpr, [*map(self.lift, f.consts), *values])

    def _record(self, call: Call, failed: Any, operands: list[Any], outs: list[Any]) -> np.ndarray:
        tickets = np.zeros(failed.shape, np.float32)
        for failure in Failure.each(call, failed, operands, outs):
            self.failures.append(failure)
            tickets[failure.lane] = len(self.failures)
        return tickets


def _latest(tickets: list[Array]) -> Array:
    return jnp.array([0, *(t.max(initial=0) for t in tickets)], jnp.float32).max()


def _steered(outs: list[_Blamed], ticket: Array | None) -> list[_Blamed]:
    """The results of control flow, whose test has this ticket in each lane."""
    if ticket is None:
        return outs
    return [v._replace(ticket=jnp.maximum(v.tickets, spread(ticket, v.array))) for v in outs]


def traced(f: Callable, *args: Any) -> Closure:
    return stage(lambda: split(f(*args), is_array)[0])


def cause(f: Callable, *args: Any) -> Exception | None:
    """The error of a failure that influenced `f(*args)`, if one did. `args` are concrete."""
    return cause_in(traced(f, *args))


def cause_in(closure: Closure) -> Exception | None:
    walker = _Blame()

    def tickets(consts: tuple) -> list[Any]:
        outs = walker.run(closure.program.jaxpr, list(map(walker.lift, consts)))
        return [jnp.where(o.tickets > 0, o.tickets, jnp.inf).min(initial=jnp.inf) for o in outs]

    first = min(map(float, jax.jit(tickets)(closure.consts)), default=np.inf)
    if first == np.inf:
        return None
    failure = walker.failures[int(first) - 1]
    return FdiffError(OPAQUE) if failure is None else failure.error()
