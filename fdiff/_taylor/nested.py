"""The last resort: one equation differentiated again and again, at a cost that multiplies."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from fdiff._errors import NotDifferentiableError
from fdiff._jaxpr.walker import bind
from fdiff._taylor.expansion import Expansion
from fdiff._taylor.series import Value, head, moves, series, terms
from fdiff._tracing.trees import split

# Each order at least doubles the work, so nothing finishes far beyond this one.
MAX_NESTED_ORDER = 20


class OrderError(NotDifferentiableError):
    """The order is past a limit that holds in every mode."""


def nested(walker: Expansion, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
    if walker.order > MAX_NESTED_ORDER:
        raise NotDifferentiableError(
            f"taylor has no series for {eqn.params.get('call', eqn.primitive)} at {walker.site}, "
            f"and nested derivatives stop at order {MAX_NESTED_ORDER}.\nAsk for a lower order."
        )

    def value(terms: list[list[Any]]) -> list[list[Any]]:
        moving = (x[0] for x in terms)
        ys = bind(eqn, [next(moving) if moves(x) else x for x in values])
        return [split(ys)[0]]

    expand: Callable = value
    for k in range(1, walker.order + 1):
        expand = _one_more(expand, k)
    floating, frame = split(bind(eqn, [head(x) for x in values]))
    tails = zip(*expand([terms(x) for x in values if moves(x)])[1:])
    return frame.fill([series(y, list(tail)) for y, tail in zip(floating, tails)])


def _one_more(lower: Callable, k: int) -> Callable:
    """From the map between coefficients below `k`, the one that includes `k`.

    Moving the origin along `t` changes coefficient `j` at `j + 1` times coefficient `j + 1`.
    """

    def expand(terms: list[list[Any]]) -> list[list[Any]]:
        rates = [[j * x[j] for j in range(1, k + 1)] for x in terms]
        known, changes = jax.jvp(lower, ([x[:k] for x in terms],), (rates,))
        return [*known, [change / k for change in changes[-1]]]

    return expand
