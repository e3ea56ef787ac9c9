"""`checkify` does not look inside a construct, so what it should see is run again beside it."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax import lax

from fdiff._tracing.closures import Closure, closures_in, is_closure
from fdiff._tracing.trees import PyTree, is_concrete
from fdiff._tracing.walker import Rewriter, contains

_INDEXING = {"dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"}


class _Unchecked(Rewriter):
    rules: ClassVar[dict[str, Callable]] = {"check": lambda *_: []}


def _has_check(f: Any) -> bool:
    return is_closure(f) and bool(f.program.jaxpr.effects) and contains(f.program.jaxpr, {"check"})


def unchecked(tree: PyTree) -> PyTree:
    """With no `checkify.check` in its closures."""
    strip = lambda f: _Unchecked().rewritten(f) if _has_check(f) else f
    return jax.tree.map(strip, tree, is_leaf=is_closure)


def show(run: Callable, *args: PyTree) -> None:
    """`run(*args)` for nothing but its checks and indices. Without `checkify`, XLA drops it."""
    closures: list[Closure] = closures_in(args)
    pure = not any(f.program.jaxpr.effects for f in closures)
    indexes = pure and any(contains(f.program.jaxpr, _INDEXING) for f in closures)
    # Where a constant is concrete, nothing is being staged.
    if any(map(_has_check, closures)) or (indexes and not is_concrete(lax.neg(1))):
        run(*lax.stop_gradient(args))
