"""On a CPU, nested loops over scalars are compiled as one kernel.

XLA runs each fused operation of a loop as a task of its own, which costs far more than scalar
arithmetic. It makes a single kernel of a loop only below 1 KB an iteration, which a nest exceeds.
So the nest is given the attributes with which XLA marks its own kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fdiff._tracing.compat import kernel_marks

# None of these becomes a call of a library, of the host or of another device; a kernel makes none.
_PLAIN = """abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare constant
    convert cosine divide exponential exponential_minus_one floor is_finite log log_plus_one
    logistic maximum minimum multiply negate not or power reduce remainder reshape return rsqrt
    select sign sine slice sqrt subtract tan tanh while xor"""
_FIT = {"func.call", "func.return", "chlo.square", *(f"stablehlo.{op}" for op in _PLAIN.split())}
_inside = ContextVar("inside", default=False)


def lower_as_kernel(f: Callable, ctx: Any, *operands: Any) -> Sequence[Any]:
    """The lowering of `f`, as one kernel if it is all plain arithmetic on scalars of one dtype."""
    avals, marks = ctx.avals_in, kernel_marks(ctx)
    alike = all(a.shape == () and a.dtype == avals[0].dtype for a in avals)
    unplaced = all(a.sharding.mesh.empty for a in avals)
    if not (marks and alike and unplaced) or ctx.tokens_in or _inside.get():
        return mlir.lower_fun(f)(ctx, *operands)

    # XLA aborts on a kernel with an unused parameter, and a constant one becomes unused.
    packed = lambda *xs: jax.jit(lambda row: f(*row))(lax.optimization_barrier(jnp.stack(xs)))
    token = _inside.set(True)
    try:
        outs = mlir.lower_fun(packed)(ctx, *operands)
    finally:
        _inside.reset(token)
    owners = (out.owner.operation for out in outs if isinstance(out, ir.OpResult))
    call = next((op for op in owners if op.name == "func.call"), None)
    if call is not None and all(map(_is_fit, _operations(call, ctx.module_context.symbol_table))):
        attributes: dict = {key: ir.StringAttr.get(value) for key, value in marks.items()}
        call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)
    return outs


def _is_fit(op: Any) -> bool:
    return op.name in _FIT and all(out.type.shape in ([], [1]) for out in op.results)


def _operations(call: Any, functions: Any) -> Iterator[Any]:
    """Every operation that a call can reach."""
    pending, seen = [call], set()
    while pending:
        op = pending.pop()
        yield op
        if op.name == "func.call" and (name := op.attributes["callee"].value) not in seen:
            seen.add(name)
            op = functions[name].operation
        for region in op.regions:
            pending += (inner.operation for block in region for inner in block)
