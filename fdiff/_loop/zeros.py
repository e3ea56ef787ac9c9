"""Lists of sensitivities in which `None` is a zero that stays zero at every step of a loop.

Such a zero must never become an array. A state often holds a leaf like `norm(new - old)`, whose
slope is infinite at convergence, and zero times that slope would be NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from fdiff._device.mesh import placed
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import PyTree, is_inexact, perturbed


def only(values: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
    """`values`, with `None` wherever `pattern` has it."""
    return [None if wanted is None else value for value, wanted in zip(values, pattern)]


def filled(values: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
    """`values`, with zeros like `pattern`'s entry wherever only `pattern` has one."""
    return [
        jnp.zeros_like(like) if value is None and like is not None else value
        for value, like in zip(values, pattern)
    ]


def flat(lists: tuple) -> tuple[list[Any], Any]:
    """The arrays of several lists as one state, and the structure that puts the `None`s back."""
    return jax.tree.flatten(lists)


def support(
    linear: Callable, point: PyTree, sources: PyTree, start: list[Any], state: list[Any]
) -> list[Any]:
    """`start`, with zeros like `state`'s entries wherever repeating `linear` makes it non-zero.

    `linear(point, sources, sensitivities)` is linear in its last two arguments together, and
    returns one entry for each of `state`.
    """
    while any(s is None and is_inexact(x) for s, x in zip(start, state)):
        reached = _reached(stage(linear, point, sources, start), len(jax.tree.leaves(point)))
        grown = filled(start, only(state, reached))
        if all(new is old for new, old in zip(grown, start)):
            break
        start = grown
    return start


def _reached(f: Closure, fixed: int) -> list[Any]:
    """`True` for each result that depends on an argument after the first `fixed`, else `None`."""
    jaxpr = f.program.jaxpr
    marked = set(jaxpr.invars[len(f.consts) + fixed :])
    is_marked = lambda atom: not isinstance(atom, Literal) and atom in marked
    for eqn in jaxpr.eqns:
        if any(map(is_marked, eqn.invars)):
            marked.update(eqn.outvars)
    return f.program.out_tree.unflatten([is_marked(var) or None for var in jaxpr.outvars])


def pull(f: Callable, args: tuple, pattern: tuple, cotangent: PyTree) -> tuple[PyTree, tuple]:
    """`f(*args)` and `jax.vjp`'s result, for the leaves where `pattern` is not `None`.

    The mirror of `trees.push`: a `None` in `cotangent` is a leaf's zero.
    """
    leaves, _, frame = perturbed(args, pattern)

    def seen(leaves: list[Any]) -> tuple[list[Any], PyTree]:
        out = f(*frame.fill(leaves))
        return perturbed(out, cotangent)[0], out

    _, backward, out = jax.vjp(seen, placed(leaves), has_aux=True)
    return out, frame.blank().fill(*backward(jax.tree.leaves(cotangent)))
