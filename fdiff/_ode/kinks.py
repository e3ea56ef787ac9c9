"""The rules of an integration for `kinks`."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from fdiff._ode import march
from fdiff._ode.constructs import Flow, Integration
from fdiff._ode.events import FirstCrossing
from fdiff._ode.problem import Problem, Settings
from fdiff._tracing.closures import Closure, stage
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._nearby import Probe, scattered
from fdiff.kinks._resolving import PROBING, Resolving
from fdiff.kinks._tape import Counts, Node, added, arrays


def _along(visit: Visitor, settings: Settings, nodes: Problem, end: Any) -> Counts:
    """The rate at the start of each accepted step, up to the time `end`."""
    problem = arrays(nodes)
    problem = replace(problem, ts=jnp.stack([problem.ts[0], end]))

    def at_start(at: march.Cursor) -> Counts:
        t = Node(problem.inside(at.t, at.piece))
        return visit(nodes.rate, Node(at.y, True), t, nodes.p)

    start = march.start(problem, settings)
    count = stage(at_start, start)

    def step(state: tuple) -> tuple:
        at, total = state
        trial = march.attempt(problem, settings, at, jnp.tile(problem.atol, problem.rows))
        counts = {key: n * trial.accepted for key, n in count(at).items()}
        return march.settle(problem, settings, at, trial, settings.max_steps), added(total, counts)

    zeros = dict.fromkeys(count.result, jnp.int32(0))
    return lax.while_loop(lambda state: state[0].running, step, (start, zeros))[1]


def _visited(visit: Visitor, flow: Flow, args: tuple, outs: tuple) -> Counts:
    return _along(visit, flow.settings, args[0], outs[1].t.value)


def _visited_until(visit: Visitor, crossing: FirstCrossing, args: tuple, outs: tuple) -> Counts:
    (problem, event), ((t, y), report) = args, outs
    return added(_along(visit, crossing.settings, problem, report.t.value), visit(event, y, t))


def _probed(walker: Resolving, flow: Integration, problem: Any, watch: Closure | None) -> Any:
    """The state's slope is known only at the start. A tie that lasts is broken by that slope."""
    y0: Probe = problem.y0.filled()
    if walker.directional and (y0.value.size > 1 or any(p.moves for p in problem.rate.consts)):
        # Only one number that nothing else drives is sure to keep its side of an equilibrium.
        return walker.opaque(flow, problem, watch)
    elsewhere = jnp.nan if walker.directional else scattered(y0.value, 0)
    known = y0._replace(slope=jnp.where(y0.slope == 0, elsewhere, y0.slope))
    resolve = lambda f: walker.resolved(f, [known] if f.program is problem.rate.program else ())
    return walker.opaque(flow, problem, watch, resolve=resolve)


VISITING[Flow] = _visited
VISITING[FirstCrossing] = _visited_until
PROBING[Flow] = PROBING[FirstCrossing] = _probed
