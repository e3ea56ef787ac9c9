"""A construct becomes its `run`: as one kernel where that pays, and with an alarm if checked."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from fdiff._blame.alarms import sounded
from fdiff._blame.influence import may_hide_failure
from fdiff._compile.kernel import lower_as_kernel, lower_if_kernels
from fdiff._compile.products import has_slow_products, with_fast_products
from fdiff._context import CHECKING
from fdiff._jaxpr.construct import Call, Construct, construct_p
from fdiff._tracing.closures import closures_in


def within(call: Call, operands: Sequence[Any]) -> AbstractContextManager:
    """The context for its code. One that reports its own failure silences those inside it.

    That is unless its result may rest on a comparison with one of them.
    """
    if not CHECKING.value or not call.construct.can_fail:
        return CHECKING(CHECKING.value)
    has_witness = type(call.construct).witness is not Construct.witness
    closures = closures_in(call.in_tree.unflatten(operands))
    return CHECKING(has_witness and any(map(may_hide_failure, closures)))


def _lower(plain: Callable, ctx: Any, *operands: Any, call: Call, **_: Any) -> Sequence[Any]:
    if not CHECKING.value or not call.construct.can_fail:
        return plain(ctx, *operands, call=call)
    with within(call, ctx.avals_in):
        outs = plain(ctx, *operands, call=call)
    alarm = lambda *xs: sounded(call, list(xs[: len(operands)]), list(xs[len(operands) :]))
    both = ctx.replace(avals_in=[*ctx.avals_in, *ctx.avals_out], tokens_out=None)
    with CHECKING(False):
        return mlir.lower_fun(alarm)(both, *operands, *outs)


def _anywhere(ctx: Any, *operands: Any, call: Call) -> Sequence[Any]:
    if call.construct.double and ctx.dim_var_values:  # Symbolic sizes cannot change their type.
        fail = lambda *_: [jnp.full(out.shape, jnp.nan, out.dtype) for out in ctx.avals_out]
        return mlir.lower_fun(fail)(ctx, *operands)
    # JAX traces some operations again as it lowers them.
    with jax.enable_x64(call.construct.double or jax.enable_x64.value):
        return mlir.lower_fun(lambda *xs: call.run(*xs))(ctx, *operands)


def _on_cpu(ctx: Any, *operands: Any, call: Call) -> Sequence[Any]:
    run = lambda *xs: call.run(*xs)
    args = call.in_tree.unflatten(ctx.avals_in)
    if not call.lanes and call.construct.is_nest(*args):
        return lower_as_kernel(run, ctx, *operands)
    if has_slow_products(closures_in(args)):
        return mlir.lower_fun(with_fast_products(run))(ctx, *operands)
    some = all(isinstance(n, int) and n for n in call.widths(a.shape for a in ctx.avals_in))
    if call.construct.lanes_in_turn and some and call.construct.is_nest(*args):
        code = [closure.program.jaxpr for closure in closures_in(args)]
        in_turn = lambda *xs: call.run_in_turn(*xs)
        if (outs := lower_if_kernels(in_turn, code, ctx, *operands)) is not None:
            return outs
    return _anywhere(ctx, *operands, call=call)


mlir.register_lowering(construct_p, partial(_lower, _anywhere))
mlir.register_lowering(construct_p, partial(_lower, _on_cpu), platform="cpu")
