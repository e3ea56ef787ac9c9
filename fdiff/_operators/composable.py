"""Forward and reverse mode as maps between functions that respect composition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from fdiff._operators.arguments import check, describe
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, promote, push, split


def jvp_J(f: Callable) -> Callable:
    """Forward mode: the function `(x, dx) -> (y, dy)`. A leaf whose tangent is `None` is fixed.

    >>> y, dy = jvp_J(lambda y: 3 * y)(*jvp_J(lambda x: x * x)(2, 1))
    >>> float(y), float(dy)
    (12.0, 12.0)
    """
    check("jvp_J", f)

    def forward(x: PyTree, dx: PyTree) -> tuple[PyTree, PyTree]:
        x, dx = along("jvp_J", x, dx)
        with restated("jvp_J"):
            return push(f, (x,), (dx,))

    return forward


def _identity(sensitivity: PyTree) -> PyTree:
    return sensitivity


def vjp_J(f: Callable) -> Callable:
    """Reverse mode: the function `(x, backprop=identity) -> (y, backprop)`.

    >>> y, backprop = vjp_J(lambda y: 3 * y)(*vjp_J(lambda x: x * x)(2))
    >>> float(y), float(backprop(1))
    (12.0, 12.0)

    The returned `backprop(dy)` is the sensitivity of the chain's first input. It is a pytree, so a
    compiled function can return it.
    """
    check("vjp_J", f)

    def reverse(x: PyTree, backprop: Callable = _identity) -> tuple[PyTree, Callable]:
        if not callable(backprop):
            raise TypeError(f"vjp_J: backprop must be a function, not {describe(backprop)}")
        # Further down a chain, an integer is one that the function before returned.
        chained = isinstance(backprop, Partial) and backprop.func is _backprop
        leaves, frame = split(x if chained else promote(x))
        with restated("vjp_J"):
            ys, pullback, out = jax.vjp(lambda xs: split(f(frame.fill(xs))), leaves, has_aux=True)
        earlier = Partial(backprop) if jax.tree_util.all_leaves([backprop]) else backprop
        return out.fill(ys), Partial(_backprop, earlier, pullback, frame.blank(), ys, out.blank())

    return reverse


def _backprop(
    earlier: Callable, pullback: Callable, frame: Frame, ys: list[Any], out: Frame, dy: PyTree
) -> PyTree:
    try:
        given = [None] * len(ys) if dy is None else out.pick(dy)
    except ValueError as error:
        raise TypeError(f"vjp_J: dy must have the structure of the output. {error}") from None
    zero_if_absent = [jnp.zeros_like(y) if d is None else d for y, d in zip(ys, given)]
    _, sensitivities = along("vjp_J", ys, zero_if_absent)
    with restated("vjp_J"):
        return earlier(frame.fill(*pullback(sensitivities)))
