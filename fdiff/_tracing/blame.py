"""Tracing a NaN back to the construct whose failure made it.

This runs only after something has gone wrong, so the fast path pays nothing for it.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn

from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.construct import Call, Construct, construct_p
from fdiff._tracing.lanes import spread
from fdiff._tracing.trees import is_inexact, split
from fdiff._tracing.walker import Walker, bind, equations

# Primitives that only move elements, and so move blame the same way.
_MOVES = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape
    rev select_n slice split squeeze stack transpose unstack"""


def _can_fail(call: Call) -> bool:
    return type(call.construct).failed is not Construct.failed


def may_hold_failure(f: Closure) -> bool:
    found = equations(f.program.jaxpr)
    return any(eqn.primitive is construct_p and _can_fail(eqn.params["call"]) for eqn in found)


def _failed_lanes(call: Call, operands: list[Any], outs: list[Any]) -> Array:
    def test(args: list[Any], results: list[Any]) -> Array:
        return jnp.asarray(call.construct.failed(*call.unflatten(args, results)))

    return call.per_lane(test, operands, outs=(outs,))


class _Watch(Walker):
    """Notes in `state` whether any construct failed."""

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Any]) -> list[Any]:
        outs = bind(eqn, values)
        self.state |= _failed_lanes(call, values, outs).any()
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
    """An array and, for each element, the number of the failure that made it NaN, or zero."""

    array: Any
    ticket: Any


class _Failure(NamedTuple):
    call: Call
    operands: list[Any]
    outs: list[Any]
    lanes: list[tuple[int, ...]]
    lane: tuple[int, ...]

    def error(self) -> Exception | None:
        operands, outs = self.operands, self.outs
        for index, batched in zip(self.lane, reversed(self.call.lanes)):
            operands = [x[index] if b else x for x, b in zip(operands, batched)]
            outs = [out[index] for out in outs]
        error: Any = self.call.construct.error(*self.call.unflatten(operands, outs))
        if error is not None and self.lane:
            error.lanes = tuple(lane if len(lane) > 1 else lane[0] for lane in self.lanes)
            shown = ", ".join(map(str, error.lanes[:20])) + ", ..." * (len(self.lanes) > 20)
            error.args = (f"{error.args[0]}\nFailed lanes: [{shown}].",)
        return error


def _move(walker: "_Blame", eqn: JaxprEqn, *values: _Blamed) -> list[_Blamed]:
    if not is_inexact(eqn.outvars[0].aval) or all(v.ticket is None for v in values):
        return walker.default(eqn, list(values))
    stand_ins = [walker.settle(v).ticket if is_inexact(v.array) else v.array for v in values]
    # A gather fills what is out of bounds with NaN, which is nobody's failure.
    tickets = map(jnp.nan_to_num, bind(eqn, stand_ins))
    return list(map(_Blamed, bind(eqn, [v.array for v in values]), tickets))


class _Blame(Walker):
    rules = dict.fromkeys(_MOVES.split(), _move)

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[_Failure] = []

    def lift(self, constant: Any) -> _Blamed:
        return _Blamed(constant, None)

    def plain(self, value: _Blamed) -> Any:
        return value.array

    def settle(self, value: _Blamed) -> _Blamed:
        if value.ticket is not None or not is_inexact(value.array):
            return value
        return _Blamed(value.array, jnp.zeros(jnp.shape(value.array), jnp.float32))

    def custom(self, eqn: JaxprEqn, body: Any, values: list[_Blamed]) -> list[_Blamed]:
        return self.call(eqn, body, values)

    def remat(self, eqn: JaxprEqn, body: Any, values: list[_Blamed]) -> list[_Blamed]:
        return self.call(eqn, body, values)

    def default(self, eqn: JaxprEqn, values: list[_Blamed]) -> list[_Blamed]:
        tickets = [v.ticket for v in values if v.ticket is not None]
        return [_inherit(out, tickets) for out in bind(eqn, [v.array for v in values])]

    def construct(self, eqn: JaxprEqn, call: Call, values: list[_Blamed]) -> list[_Blamed]:
        operands = [v.array for v in values]
        if not _can_fail(call):
            body = stage(call.run, *operands)
            if not may_hold_failure(body):
                return self.default(eqn, values)
            return self.run(body.program.jaxpr, [*map(self.lift, body.consts), *values])
        inherited = self.default(eqn, values)
        outs = [v.array for v in inherited]
        failed = _failed_lanes(call, operands, outs)
        nobody = jnp.zeros(failed.shape, jnp.float32)
        record = lambda *arrays: self._record(call, *arrays)
        shape = jax.ShapeDtypeStruct(nobody.shape, nobody.dtype)
        recorded = lambda: io_callback(record, shape, failed, operands, outs)
        own = lax.cond(failed.any(), recorded, lambda: nobody)

        def blamed(value: _Blamed) -> _Blamed:
            if not is_inexact(value.array):
                return value
            ticket = spread(own, value.array)
            # A construct that was handed a failure's NaN is its victim, not its cause.
            earlier = self.settle(value).ticket
            return _inherit(value.array, [jnp.where(earlier > 0, earlier, ticket)])

        return list(map(blamed, inherited))

    def _record(self, call: Call, failed: Any, operands: list[Any], outs: list[Any]) -> np.ndarray:
        lanes = [tuple(map(int, lane)) for lane in np.argwhere(failed)]
        # They arrive on one device, which need not be that of the caller's mesh.
        operands, outs = jax.device_get((operands, outs))
        tickets = np.zeros(failed.shape, np.float32)
        for lane in lanes:
            self.failures.append(_Failure(call, operands, outs, lanes, lane))
            tickets[lane] = len(self.failures)
        return tickets


def _inherit(out: Any, tickets: list[Array]) -> _Blamed:
    if not tickets or not is_inexact(out):
        return _Blamed(out, None)
    alike = [t if t.shape == jnp.shape(out) else t.max(initial=0) for t in tickets]
    return _Blamed(out, jnp.where(jnp.isnan(out), reduce(jnp.maximum, alike), 0))


def cause(f: Callable, *args: Any) -> Exception | None:
    """The error of the failure behind a NaN in `f(*args)`, if one is. `args` are concrete."""
    closure, walker = stage(lambda: split(f(*args))[0]), _Blame()

    def tickets(consts: tuple) -> list[Any]:
        outs = walker.run(closure.program.jaxpr, list(map(walker.lift, consts)))
        return [
            jnp.where(o.ticket > 0, o.ticket, jnp.inf).min(initial=jnp.inf)
            for o in outs
            if o.ticket is not None
        ]

    first = min(map(float, jax.jit(tickets)(closure.consts)), default=np.inf)
    return None if first == np.inf else walker.failures[int(first) - 1].error()
