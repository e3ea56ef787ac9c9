"""Everything that differs between the supported JAX releases (0.10.2 and later)."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jaxlib
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# The releases on which tests/solve/test_fast_paths.py has passed with the marks below.
MARKED_RELEASES = ("0.10.2", "0.12.2")


def kernel_marks(ctx: Any) -> dict[str, str]:
    """How XLA marks a call that is one CPU kernel; nothing where this lowering must not use that.

    XLA promises nothing about the marks, and a misfit aborts the process. So they are only for the
    releases that were tested, and never for an exported module, which any release may load.
    """
    tested = jax.__version__ == jaxlib.__version__ and jax.__version__ in MARKED_RELEASES
    wanted = os.environ.get("FDIFF_DISABLE_XLA_ATTRIBUTES", "0") in ("", "0")
    if tested and wanted and not ctx.module_context.lowering_parameters.for_export:
        return {"xla_cpu_small_call": "true", "inlineable": "false"}
    return {}


# Before 0.12, LAPACK splits a batch over XLA's threads and waits for them, so two factorisations
# that run at once can leave no thread to do the work.
BATCHED_LAPACK_DEADLOCKS = jax.__version_info__ < (0, 12)


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Split an open or closed jaxpr into code and constants. From 0.12 they are one class."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def rebuilt(
    like: Jaxpr, invars: Sequence[Any], eqns: Sequence[JaxprEqn], outvars: Sequence[Any]
) -> Jaxpr:
    """A jaxpr without constants. `like.replace` would keep those that 0.12 stores inside it."""
    debug_info = like.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr(
        [], list(invars), list(outvars), list(eqns), like.effects, debug_info, like.is_high
    )


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried.

    Read from the ranks, as the parameters that hold these counts change between releases.
    """
    body, _ = opened(eqn.params["jaxpr"])
    same_rank = lambda outer, inner: sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))
    carried = same_rank(eqn.outvars, body.outvars)
    return same_rank(eqn.invars, body.invars) - carried, carried


def context_of(eqn: JaxprEqn) -> Hashable:
    """The settings under which an equation was traced. From 0.12, equal ones are one object."""
    return repr(eqn.ctx) if jax.__version_info__ < (0, 12) else eqn.ctx


def hidden_body(eqn: JaxprEqn) -> Any:
    """The code of a checkpoint, or of a function with a custom rule, in JAX's newer form."""
    hidden = eqn.params.get("_prim")
    if type(hidden).__name__ == "RematTraced":
        return hidden.jaxpr  # type: ignore[union-attr]
    body = getattr(getattr(hidden, "traced", None), "jaxpr", None)
    return body if body is not None and len(body.in_avals) == len(eqn.invars) else None


def is_reverse_only(eqn: JaxprEqn) -> bool:
    """Whether this applies a `custom_vjp` function."""
    newer = type(eqn.params.get("_prim")).__name__ == "CustomVJPTraced"
    return newer or eqn.primitive.name == "custom_vjp_call"
