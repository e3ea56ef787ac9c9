"""A derivative rule as one cached call, which an eager derivative need not trace again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._blame.blame import cause, may_hold_failure
from fdiff._jaxpr.construct import Construct
from fdiff._tracing.closures import stage, struct
from fdiff._tracing.trees import PyTree, flatten


def like(tree: PyTree) -> tuple:
    """The structure and the types of a pytree of arrays, in a form that can be compared."""
    leaves, structure = flatten(tree)
    return structure, tuple(map(jax.typeof, leaves))


def _structs(types: tuple) -> PyTree:
    return types[0].unflatten(list(map(struct, types[1])))


@dataclass(frozen=True)
class Linear(Construct):
    """`(known, x) -> rule(settings, known, x)`, which is linear in `x`; or its transpose."""

    rule: Callable
    settings: Hashable
    # `like` the rule's `x` and its result.
    ends: tuple[tuple, tuple]
    flipped: bool = False
    differentiates = 2

    def run(self, known: PyTree, x: PyTree) -> PyTree:
        rule = partial(self.rule, self.settings, known)
        return jax.linear_transpose(rule, _structs(self.ends[0]))(x)[0] if self.flipped else rule(x)

    def result(self, known: PyTree, x: PyTree) -> PyTree:
        return _structs(self.ends[not self.flipped])

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        return replace(self, flipped=not self.flipped)(args[0], cotangent)

    def failed(self, args: tuple, outs: PyTree) -> Any:
        return jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(outs)]))

    def error(self, args: tuple, outs: PyTree) -> Exception | None:
        with self.held():
            rule = stage(partial(self.run, args[0]), args[1])
        return cause(rule, args[1]) if may_hold_failure(rule) else None
