"""Eager calls of constructs, compiled once for each structure of program.

Float literals and constant arrays become operands, so a new lambda, or a new value in its closure,
costs a trace and no compilation.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import Literal

from fdiff._blame.alarms import sounded
from fdiff._compile.lowering import within
from fdiff._compile.products import has_slow_products
from fdiff._context import CHECKING
from fdiff._device.mesh import mesh_of, placed
from fdiff._jaxpr.construct import Call, construct_p, is_reference
from fdiff._jaxpr.fingerprint import Fingerprint
from fdiff._jaxpr.walker import Rewriter, Value
from fdiff._tracing.closures import closures_in

CAPACITY = 256


@dataclass(frozen=True)
class _Entry:
    """A call, equal to every other with its key."""

    key: Hashable
    call: Call = field(compare=False)
    hoisted: list[Any] = field(compare=False)


class _Substitution(Rewriter):
    """Replaces hoisted constants, known by identity, with operands."""

    def __init__(self, operands: dict[int, Any]) -> None:
        super().__init__()
        self.operands = operands

    def lift(self, constant: Any) -> Value:
        return self.operands.get(id(constant), constant)

    def literal(self, literal: Literal) -> Value:
        return self.operands.get(id(literal), literal.val)


def _is_scalar(constant: Any) -> bool:
    return isinstance(constant, Literal) and not np.ndim(constant.val)


def _pack(hoisted: Sequence[Any]) -> tuple[dict[str, np.ndarray], list[Any]]:
    """Scalars travel as one array for each dtype: an operand each would dominate a small call."""
    scalars: dict[str, list[Any]] = {}
    for constant in filter(_is_scalar, hoisted):
        scalars.setdefault(constant.aval.dtype.name, []).append(constant.val)
    arrays = [c.val if isinstance(c, Literal) else c for c in hoisted if not _is_scalar(c)]
    return {dtype: np.array(values, dtype) for dtype, values in scalars.items()}, arrays


@lru_cache(CAPACITY)
def _compiled(entry: _Entry) -> Callable:
    call, construct = entry.call, entry.call.construct

    def run(operands: list[Any], scalars: dict[str, Any], arrays: list[Any]) -> tuple[list, Any]:
        sources = {None: iter(arrays)} | {dtype: iter(row) for dtype, row in scalars.items()}
        source = lambda c: sources[c.aval.dtype.name if _is_scalar(c) else None]
        substitution = _Substitution({id(c): next(source(c)) for c in entry.hoisted})

        def lane(leaves: list[Any]) -> tuple[list, Any]:
            args = substitution.arguments(call, leaves)
            # Its lowering knows the number of lanes, and may make a kernel or faster products.
            bound = construct.lanes_in_turn or has_slow_products(closures_in(args))
            bound = bound and not any(map(is_reference, leaves))
            outs = construct(*args) if bound else call.for_lanes(operands).run(*args)
            return jax.tree.leaves(outs), None if call.lanes else construct.failed(args, outs)

        with mesh_of(operands):
            return call.per_lane(lane, placed(operands))

    run.__name__ = type(construct).__name__
    return jax.jit(run)


def _cached(call: Call, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """The outputs for concrete operands, and whether to raise: a failed lane is only NaN."""
    fingerprint = Fingerprint()
    key = fingerprint.call(call, depth=0, hoist=True), tuple(map(jax.typeof, operands))
    run = _compiled(_Entry(key, call, fingerprint.hoisted))
    return run(list(operands), *_pack(fingerprint.hoisted))


def _evaluate(*operands: Any, call: Call, **_: Any) -> list[Any]:
    if call.construct.compiled or call.lanes:
        # Its code makes NaN on purpose, and only compiled is it fit to run.
        with (
            within(call, operands),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            outs, failed = _cached(call, operands)
    else:
        outs = call.run(*operands)
        failed = call.construct.failed(*call.unflatten(operands, outs))
    if CHECKING.value and call.construct.can_fail and (failed is None or failed):
        sounded(call, list(operands), outs)
    if (
        call.construct.raises
        and failed
        and (error := call.construct.error(*call.unflatten(operands, outs)))
    ):
        raise error
    return outs


construct_p.def_impl(_evaluate)
# So `jax.clear_caches()` empties it.
register_backend_cache(_compiled, "fdiff")
