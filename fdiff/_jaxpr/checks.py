"""`checkify` does not look inside a construct, so what it should see is run again beside it."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import Rewriter, contains, equations
from fdiff._tracing.closures import Closure, closures_in, is_closure
from fdiff._tracing.trees import PyTree, is_concrete, is_inexact

_INDEXING = {"dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"}
_SHOWN = "fdiff.shown"


class _Unchecked(Rewriter):
    rules: ClassVar[dict[str, Callable]] = {"check": lambda *_: []}


def _has_check(f: Any) -> bool:
    return is_closure(f) and bool(f.program.jaxpr.effects) and contains(f.program.jaxpr, {"check"})


def unchecked(tree: PyTree) -> PyTree:
    """With no `checkify.check` in its closures."""
    strip = lambda f: _Unchecked().rewritten(f) if _has_check(f) else f
    return jax.tree.map(strip, tree, is_leaf=is_closure)


def _may_miss(eqn: JaxprEqn) -> bool:
    """Whether it indexes by something other than a literal."""
    indices = (x for x in eqn.invars[1:] if not is_inexact(x.aval))
    return eqn.primitive.name in _INDEXING and not all(isinstance(x, Literal) for x in indices)


def show(run: Callable, *args: PyTree) -> None:
    """`run(*args)` for nothing but its checks and indices. Without `checkify`, XLA drops it."""
    closures: list[Closure] = closures_in(args)
    code = [eqn for f in closures for eqn in equations(f.program.jaxpr)]
    # An effect must not happen twice, and a nest would be lowered twice at each level.
    plain = not any(eqn.effects or eqn.primitive is construct_p for eqn in code)
    # Where a constant is concrete, nothing is being staged.
    indexes = plain and any(map(_may_miss, code)) and not is_concrete(lax.neg(1))
    if indexes or any(map(_has_check, closures)):
        with jax.named_scope(_SHOWN):
            run(*lax.stop_gradient(args))


def is_shown(eqn: JaxprEqn) -> bool:
    return _SHOWN in str(eqn.source_info.name_stack)
