"""On a CPU, nested loops over small arrays are compiled as one kernel.

XLA runs each fused operation of a loop as a task of its own, which costs far more than scalar
arithmetic. It makes a single kernel of a loop only below 1 KB an iteration, which a nest exceeds.
So the nest is given the attributes with which XLA marks its own kernels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters import mlir

from fdiff._tracing.compat import kernel_marks

# None of these becomes a call of a library, of the host or of another device; a kernel makes none.
_PLAIN = """abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare complex
    concatenate constant convert cosine divide dynamic_slice dynamic_update_slice exponential
    exponential_minus_one floor imag iota is_finite log log_plus_one logistic maximum minimum
    multiply negate not or pad power real reduce remainder reshape return reverse round_nearest_afz
    round_nearest_even rsqrt select shift_left shift_right_logical sign sine slice sqrt subtract tan
    tanh transpose while xor"""
_FIT = {"func.call", "func.return", "chlo.square", *(f"stablehlo.{op}" for op in _PLAIN.split())}
# Arithmetic on more elements than the first may go to a library, or gain from threads. Buffers that
# are only read and written may have as many as the second.
_MOST_COMPUTED, _MOST_STORED = 1024, 2**16
_STORING = """broadcast_in_dim call case constant dynamic_slice dynamic_update_slice pad reshape
    return slice while""".split()  # noqa: SIM905
_UNFIT = "conv_", "dot_", "fft", "gather", "pure_callback", "scatter", "sort"
_inside = ContextVar("inside", default=False)


def lower_as_kernel(f: Callable, ctx: Any, *operands: Any) -> Sequence[Any]:
    """The lowering of `f`, as one kernel if it is all plain arithmetic on small arrays."""
    avals, marks = ctx.avals_in, _marks(ctx)
    dtype: Any = next((a.dtype for a in avals if a.dtype in (np.float32, np.float64)), None)
    alike = dtype is not None and all(a.dtype in (dtype, np.int32, bool) for a in avals)
    unplaced = all(a.sharding.mesh.empty for a in avals)
    fixed = all(isinstance(n, int) for a in avals for n in a.shape)
    small = fixed and sum(a.size for a in avals) <= _MOST_STORED
    if not (marks and alike and unplaced and small) or ctx.tokens_in or _inside.get():
        return mlir.lower_fun(f)(ctx, *operands)

    def cast(x: Any, to: Any) -> Any:
        exact = dtype == np.float64 or bool in (x.dtype, to)
        return x.astype(to) if exact else lax.bitcast_convert_type(x, to)

    def unpacked(row: Any) -> Any:
        parts = jnp.split(row, np.cumsum([a.size for a in avals[:-1]], dtype=int))
        return f(*(cast(x, a.dtype).reshape(a.shape) for x, a in zip(parts, avals)))

    # XLA aborts on a kernel with an unused parameter, and a constant one becomes unused.
    def packed(*xs: Any) -> Any:
        row = jnp.concatenate([cast(x, dtype).ravel() for x in xs])
        return jax.jit(unpacked)(lax.optimization_barrier(row))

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


def lower_if_kernels(f: Callable, code: list[Jaxpr], ctx: Any, *operands: Any) -> Any:
    """The lowering of `f` if that calls a kernel, which is to hold this `code`; else `None`.

    Only a lowering tells. XLA drops one that is not used, and a look at the code spares most.
    """
    fixed = all(isinstance(n, int) for a in ctx.avals_in for n in a.shape)
    if not (_marks(ctx) and fixed and all(map(_may_fit, code))) or _inside.get():
        return None
    outs = mlir.lower_fun(f)(trial := ctx.replace(), *operands)
    made = (out.owner.operation for out in outs if isinstance(out, ir.OpResult))
    reached = (op for root in made for op in _operations(root, ctx.module_context.symbol_table))
    marked = lambda op: op.name == "func.call" and "mhlo.frontend_attributes" in op.attributes
    if not any(map(marked, reached)):
        return None
    ctx.set_tokens_out(trial.tokens_out)
    return outs


def _marks(ctx: Any) -> dict[str, str]:
    """None on several devices: XLA may put collectives in the call, which a kernel cannot hold."""
    alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    return kernel_marks(ctx) if alone else {}


def _may_fit(jaxpr: Jaxpr) -> bool:
    return not jaxpr.effects and all(
        not eqn.primitive.name.startswith(_UNFIT)
        and all(getattr(var.aval, "size", 0) <= _MOST_COMPUTED for var in eqn.outvars)
        and all(map(_may_fit, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _is_fit(op: Any) -> bool:
    most = _MOST_STORED if op.name.partition(".")[2] in _STORING else _MOST_COMPUTED
    sizes = (math.prod(x.type.shape) for x in (*op.operands, *op.results))
    return op.name in _FIT and all(size <= most for size in sizes)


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
