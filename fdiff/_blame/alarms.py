"""Under `checked`, a construct that fails tells the host, whatever becomes of its NaN."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fdiff._context import CHECKING
from fdiff._errors import FdiffError
from fdiff._tracing.trees import is_concrete

# A callback's thread does not know who is waiting for it, so all who listen hear.
_listeners: dict[int, list["Failure"]] = {}


class Failure(NamedTuple):
    """One `lane` of a `Call`, among the `lanes` that failed."""

    call: Any
    operands: list[Any]
    outs: list[Any]
    lanes: list[tuple[int, ...]]
    lane: tuple[int, ...]

    @classmethod
    def each(cls, call: Any, failed: Any, operands: list, outs: list) -> list["Failure"]:
        lanes = [tuple(map(int, lane)) for lane in np.argwhere(failed)]
        # They arrive on one device, which need not be that of the caller's mesh.
        operands, outs = jax.device_get((operands, outs))
        return [cls(call, operands, outs, lanes, lane) for lane in lanes]

    def error(self) -> Exception | None:
        operands, outs = self.operands, self.outs
        for index, batched in zip(self.lane, reversed(self.call.lanes)):
            operands = [x[index] if b else x for x, b in zip(operands, batched)]
            outs = [out[index] for out in outs]
        error: Any = self.call.construct.error(*self.call.unflatten(operands, outs))
        if error is not None and self.lane:
            error.lanes = tuple(lane if len(lane) > 1 else lane[0] for lane in self.lanes)
            shown = ", ".join(map(str, error.lanes[:20])) + ", ..." * (len(self.lanes) > 20)
            if isinstance(error, FdiffError):
                error.args = (f"{error.args[0]}\nFailed lanes: [{shown}].",)
            else:
                error.add_note(f"Failed lanes: [{shown}].")
        return error


@contextmanager
def listening() -> Iterator[list[Failure]]:
    """The first failure of each construct that runs to its end inside the block."""
    heard: list[Failure] = []
    _listeners[id(heard)] = heard
    try:
        with CHECKING(True):
            yield heard
    finally:
        del _listeners[id(heard)]


def _tell(call: Any, failed: Any, operands: list, outs: list) -> np.bool_:
    for heard in list(_listeners.values()):
        if all(failure.call is not call for failure in heard):
            heard += Failure.each(call, failed, operands, outs)[:1]
    return np.False_


def sounded(call: Any, operands: list[Any], outs: list[Any]) -> list[Any]:
    """`outs`, after the host has been told of any failure among them."""
    failed = call.failed(operands, outs)
    if is_concrete(failed):
        if failed.any():
            _tell(call, failed, operands, outs)
        return outs
    # A callback without effects keeps calls on JAX's fast path. The results depend on its answer.
    like = jax.ShapeDtypeStruct((), bool)
    tell = lambda: jax.pure_callback(partial(_tell, call), like, failed, operands, outs)
    never = lax.cond(failed.any(), tell, lambda: np.False_)
    return [jnp.where(never, jnp.zeros_like(out), out) for out in outs]
