"""A linear function as one cached call, so that an eager derivative is not run piece by piece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._blame.blame import cause, may_hold_failure
from fdiff._jaxpr.construct import Construct
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import PyTree


@dataclass(frozen=True)
class _Linear(Construct):
    def run(self, f: Closure, x: PyTree) -> PyTree:
        return f(x)

    def result(self, f: Closure, x: PyTree) -> PyTree:
        return f.result

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        f, x = args
        return compiled(lambda ct: jax.linear_transpose(f, x)(ct)[0], self.raises)(cotangent)

    def failed(self, args: tuple, outs: PyTree) -> Any:
        return jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(outs)]))

    def error(self, args: tuple, outs: PyTree) -> Exception | None:
        return cause(*args) if may_hold_failure(args[0]) else None


def compiled(f: Callable, raises: bool) -> Callable:
    """The linear function `f` of one pytree, sharing compiled code with others of its structure."""
    return lambda x: _Linear(raises=raises)(stage(f, x), x)
