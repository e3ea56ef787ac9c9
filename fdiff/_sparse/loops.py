"""Dependence through loops. A `scan` is followed exactly, unless that would take too much."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fdiff._jaxpr.walker import Scan, contains, equations
from fdiff._sparse.constants import can_fold, constant
from fdiff._sparse.graph import (
    FIXED,
    MAX_ENTRIES,
    Graph,
    Known,
    Labels,
    Value,
    filled,
    labels,
    types,
)
from fdiff._sparse.indexing import INDEXING
from fdiff._sparse.rounding import alternatives, drifting, one_of
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import is_inexact

Run = Callable[[Any, Sequence[Value]], list[Value]]

# Up to this length, walking every step is quicker than tracing the body again for all at once.
_SHORT = 16
# The fixed cost of walking one step, in elements.
_STEP = 10_000
# Elements visited in walking a long scan step by step: a few seconds, or, where the body indexes
# by the step and would otherwise come out dense, a few tens of seconds.
_PATIENCE, _PATIENCE_IF_INDEXED = 2e8, 1e10


def any_number_of_steps(
    graph: Graph, run: Run, body: Any, consts: list[Value], carry: list[Value], xs: list[Value]
) -> list[Value]:
    """The carry and the other results of a body that runs an unknown number of times."""
    nodes = [graph.fresh(labels(value).shape) for value in carry]
    outs = run(body, [*consts, *nodes, *xs])
    for node, start, end in zip(nodes, carry, outs):
        graph.link(node, labels(start))
        graph.link(node, labels(end))
    return [*nodes, *outs[len(carry) :]]


def scan(graph: Graph, run: Run, loop: Scan) -> list[Value]:
    """The final carry and the stacked results."""
    if loop.reverse:
        backwards = lambda values: [_take(value, slice(None, None, -1)) for value in values]
        outs = scan(graph, run, loop._replace(xs=backwards(loop.xs), reverse=False))
        return outs[: len(loop.carry)] + backwards(outs[len(loop.carry) :])
    body, _ = compat.opened(loop.body)
    if loop.length > _SHORT and not body.effects:
        together = _side_by_side(loop)
        size = _elements(together.program.jaxpr)
        if size <= min(MAX_ENTRIES, _STEP * loop.length):
            return _all_at_once(graph, run, loop, together)
        if size <= MAX_ENTRIES:
            return _step_by_step(graph, run, loop)
    indexed = contains(body, INDEXING)
    patience = _PATIENCE_IF_INDEXED if indexed else _PATIENCE
    if loop.length > _SHORT and loop.length * (_elements(body) + _STEP) > patience:
        return _as_if_unbounded(graph, run, loop)
    return _step_by_step(graph, run, loop)


def _take(value: Value, index: int | slice) -> Value:
    if isinstance(value, Known):
        return Known(value.value[index], None if value.slack is None else value.slack[index])
    if len(options := alternatives(value)) > 1:
        return one_of(_take(option, index) for option in options)  # type: ignore[misc]
    return np.asarray(value[index])


def _elements(jaxpr: Jaxpr) -> int:
    made = [var for eqn in equations(jaxpr) for var in eqn.outvars]
    return sum(math.prod(getattr(var.aval, "shape", ())) for var in [*jaxpr.invars, *made])


def _step_by_step(graph: Graph, run: Run, loop: Scan) -> list[Value]:
    n, carry = len(loop.carry), loop.carry
    results = compat.opened(loop.body)[0].outvars[n:]
    ys = [np.empty((loop.length, *aval.shape), np.int32) for aval in types(results)]
    for t in range(loop.length):
        before = graph.edge_count
        outs = run(loop.body, [*loop.consts, *carry, *(_take(x, t) for x in loop.xs)])
        carry, left = outs[:n], loop.length - t - 1
        for y, out in zip(ys, outs[n:]):
            y[t] = labels(out)
        if left > _SHORT and left * (graph.edge_count - before) > MAX_ENTRIES:
            xs = [_take(x, slice(t + 1, None)) for x in loop.xs]
            outs = _as_if_unbounded(graph, run, loop._replace(carry=carry, xs=xs, length=left))
            for y, out in zip(ys, outs[n:]):
                y[t + 1 :] = labels(out)
            return [*outs[:n], *ys]
    return [*carry, *ys]


def _as_if_unbounded(graph: Graph, run: Run, loop: Scan) -> list[Value]:
    """A pattern that may be too large: any step may see any slice, after any number of steps."""
    xs = [_take(graph.merge(labels(x), [0]), 0) for x in loop.xs]
    outs = any_number_of_steps(graph, run, loop.body, loop.consts, loop.carry, xs)
    repeated = lambda y: np.broadcast_to(y, (loop.length, *y.shape))
    return outs[: len(loop.carry)] + [repeated(labels(y)) for y in outs[len(loop.carry) :]]


def _side_by_side(loop: Scan) -> Closure:
    """The body as a closure of its constants, and of every step's carry and slices."""
    body, captured = compat.opened(loop.body)
    n = len(loop.consts)
    like = lambda var, *lead: jax.ShapeDtypeStruct((*lead, *var.aval.shape), var.aval.dtype)
    step = lambda consts, rest: jax.core.eval_jaxpr(body, captured, *consts, *rest)
    return stage(
        jax.vmap(step, in_axes=(None, 0), axis_size=loop.length),
        [like(var) for var in body.invars[:n]],
        [like(var, loop.length) for var in body.invars[n:]],
    )


def _all_at_once(graph: Graph, run: Run, loop: Scan, together: Closure) -> list[Value]:
    """Walk the steps side by side, then tie the carry that leaves each to the next one's."""
    n, counters = len(loop.carry), _counters(loop)
    variables = compat.opened(loop.body)[0].outvars[:n]

    def entering(aval: Any) -> Labels:
        if is_inexact(aval):
            return graph.chain(loop.length, aval.shape)
        return filled(FIXED, (loop.length, *aval.shape))

    carries = [counters.get(i) or entering(var.aval) for i, var in enumerate(variables)]
    captured = map(constant, together.consts)
    outs = run(together.program.jaxpr, [*captured, *loop.consts, *carries, *loop.xs])
    for nodes, start, ends in zip(carries, loop.carry, outs):
        if not isinstance(nodes, Known):
            graph.link(nodes[0], labels(start))
            graph.link(nodes[1:], labels(ends)[:-1])
    return [_take(out, -1) for out in outs[:n]] + outs[n:]


def _counters(loop: Scan) -> dict[int, Known]:
    """By position, the carries that are computed from constants alone, as each step gets them."""
    body, _ = compat.opened(loop.body)
    first, values = len(loop.consts), [*loop.consts, *loop.carry, *loop.xs]
    given = {var: v.value for var, v in zip(body.invars, values) if isinstance(v, Known)}
    carried = list(zip(body.invars[first:], body.outvars[: len(loop.carry)]))
    while True:
        known, eqns = set(given), []
        is_known = lambda atom, known=known: isinstance(atom, Literal) or atom in known
        for eqn in body.eqns:
            if all(map(is_known, eqn.invars)) and can_fold(eqn) and not _reads_floats(eqn):
                known.update(eqn.outvars)
                eqns.append(eqn)
        lost = [var for var, out in carried if var in given and not is_known(out)]
        if not lost:
            break
        given = {var: value for var, value in given.items() if var not in lost}
    kept = {i: pair for i, pair in enumerate(carried) if pair[0] in given}
    if not kept:
        return {}
    consts = [var for var in body.invars[:first] if var in given]
    xs = [var for var in body.invars[first + len(carried) :] if var in given]
    starts, ends = zip(*kept.values())
    part = compat.rebuilt(body, [*consts, *starts, *xs], eqns, ends)
    read = lambda variables: [given[var] for var in variables]
    step = lambda carry, x: (jax.core.eval_jaxpr(part, (), *read(consts), *carry, *x), carry)
    _, history = lax.scan(step, read(starts), read(xs), loop.length)
    return {i: drifting(np.asarray(values)) for i, values in zip(kept, history)}


def _reads_floats(eqn: JaxprEqn) -> bool:
    """Whether this makes an index or a mask from floats, which rounding might decide."""
    has_floats = lambda variables: any(map(is_inexact, types(variables)))
    return has_floats(eqn.invars) and not has_floats(eqn.outvars)
