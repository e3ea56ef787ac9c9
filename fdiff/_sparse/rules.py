"""The table of rules: from the values of an equation's operands to the labels of its result."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._sparse.arrays import MOVES
from fdiff._sparse.graph import FIXED, ZERO, Graph, Known, Labels, Value, labels, types
from fdiff._sparse.indexing import INDEXING
from fdiff._sparse.products import PRODUCTS


def _move(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Labels | list[Labels]:
    return MOVES[eqn.primitive.name](eqn.params, *map(labels, operands))


def _sum(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Labels:
    return graph.join(*map(labels, operands))


def _elementwise(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Labels:
    return np.maximum(_sum(graph, eqn, *operands), FIXED)


def _product(graph: Graph, eqn: JaxprEqn, left: Value, right: Value) -> Labels:
    x, y = labels(left), labels(right)
    return graph.join(x * (y != ZERO), y * (x != ZERO))


def _quotient(graph: Graph, eqn: JaxprEqn, left: Value, right: Value) -> Labels:
    x, y = labels(left), labels(right)
    # 0/0 is no zero, in integers or in floats.
    return graph.join(x, y * (x != ZERO), (y == ZERO).astype(np.int32))


def _select(graph: Graph, eqn: JaxprEqn, which: Value, *cases: Value) -> Labels:
    if isinstance(which, Known):
        chosen = np.clip(which.value.astype(int), 0, len(cases) - 1)
        return graph.join(*(labels(case) * (chosen == k) for k, case in enumerate(cases)))
    return graph.join(labels(cases[0]), *(labels(case) * (which != ZERO) for case in cases[1:]))


def _total(graph: Graph, eqn: JaxprEqn, operand: Value) -> Labels:
    return graph.merge(labels(operand), eqn.params["axes"]).reshape(types(eqn.outvars)[0].shape)


def _reduction(graph: Graph, eqn: JaxprEqn, operand: Value) -> Labels:
    return np.maximum(_total(graph, eqn, operand), FIXED)


def _cumulative(graph: Graph, eqn: JaxprEqn, operand: Value) -> Labels:
    order = slice(None, None, -1 if eqn.params["reverse"] else 1)
    x = np.moveaxis(labels(operand), eqn.params["axis"], 0)[order]
    sums = graph.chain(len(x), x.shape[1:])
    graph.link(sums, x)
    graph.link(sums[1:], sums[:-1])
    return np.moveaxis(sums[order], 0, eqn.params["axis"])


def _fft(graph: Graph, eqn: JaxprEqn, operand: Value) -> Labels:
    return graph.merge(labels(operand), range(-len(eqn.params["fft_lengths"]), 0))


def _triangular_solve(graph: Graph, eqn: JaxprEqn, matrix: Value, right: Value) -> Labels:
    solved = graph.merge(labels(right), [-2 if eqn.params["left_side"] else -1])
    return graph.join(graph.merge(labels(matrix), [-2, -1]), solved)


_NAMES: dict[Callable[..., Any], str] = {
    _sum: """abs add add_any complex conj convert_element_type imag max min neg or real
        reduce_precision sin sqrt square sub tanh""",
    _elementwise: """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
        cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor igamma igammac integer_pow lgamma
        log log1p log2 logistic nextafter one_minus_square polygamma pow rem round rsqrt sign
        sinh tan""",
    _product: "and mul",
    _quotient: "div",
    _select: "select_n",
    _total: "reduce_sum",
    _reduction: "reduce_max reduce_min reduce_prod",
    _cumulative: "cumlogsumexp cummax cummin cumprod cumsum",
    _fft: "fft",
    _triangular_solve: "triangular_solve",
}

# A rule's labels need only broadcast to the result's shape. It may decline with NotImplemented.
RULES: dict[str, Callable[..., Any]] = {
    **{name: rule for rule, names in _NAMES.items() for name in names.split()},
    **dict.fromkeys(MOVES, _move),
    **INDEXING,
    **PRODUCTS,
}
