"""Detects jumps in the rate that cannot be located and move with what is being differentiated."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._ode.refinement import row_peaks
from fdiff._ode.steps import Arc
from fdiff._ode.system import Mode, System
from fdiff._switch.guard import decided, may_decide, tear
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.trees import push

# A perturbation of this many epsilons changes nearly every rounded value.
_ROUNDINGS = 4


class Watch(NamedTuple):
    """Functions of `(y, t, mode)`: a hash of the moving decisions, and what must not jump."""

    decide: Closure
    observe: Closure
    sites: list[str]


def watch_for(system: System) -> Watch | None:
    """The watch that a derivative of this system needs, if moving decisions remain in its rate."""
    problem, q, sites = system.problem, system.problem.parameters, list[str]()
    y, t, mode, _ = example = system.example(system.size)
    if system.rows == 1 and not may_decide(problem.rate.program.jaxpr):
        return None
    rate = pruned(partial(system.rate, thaws=False), *example)
    if not may_decide(rate.program.jaxpr):
        return None
    moving = [False, *problem.moving]

    def observe(y: Array, t: Array, mode: Mode) -> Array:
        if system.rows == 1:
            return rate(y, t, mode, q)
        # A jump of zero height, as at a zero parameter, may still grow in the direction now being
        # differentiated. So check that tangent too, in each row that a lower derivative can move.
        dq = [_generic(x) if moves else None for x, moves in zip(q, moving)]
        value, change = push(lambda y, q: rate(y, t, mode, q), (y, q), (_generic(y), dq))
        return jnp.concatenate([value, change[: y.size - system.width]])

    decide = lambda *point: decided(rate, (*point, q), (True, False, False, moving), sites)
    hashed = pruned(decide, y, t, mode)
    return Watch(hashed, stage(observe, y, t, mode), sites) if sites else None


def _generic(like: Array) -> Array:
    """A tangent whose elements are unlikely to cancel those of another."""
    return 2 + jnp.sin(
        like + jnp.arange(jnp.size(like)).reshape(jnp.shape(like)).astype(like.dtype)
    )


def _graininess(observe: Callable, y: Array, t: Array, roundoff: float, width: int) -> Array:
    """For each element, the most that a few rounding errors inside the rate change its row."""
    nudge = _ROUNDINGS * roundoff * y * jnp.sin(1 + jnp.arange(y.size, dtype=y.dtype))
    rate, up, down = lax.map(lambda y: observe(y, t), jnp.stack([y, y + nudge, y - nudge]))
    # A real jump close by lies on one side only.
    moved = jnp.nan_to_num(jnp.fmin(jnp.abs(up - rate), jnp.abs(down - rate)), posinf=0)
    return row_peaks(moved + roundoff * jnp.abs(rate), rate.size // width)


def is_torn(watch: Watch, system: System, arc: Arc, mode: Mode, reach: Array, go: Array) -> Array:
    """Whether the step passed over a moving jump within the first fraction `reach` of it."""
    problem, settings, size = system.problem, system.settings, watch.decide.parameters[0].size
    decide, observe = (lambda y, t, f=f: f(y, t, mode) for f in watch[:2])
    rows = watch.observe.result.size // max(problem.atol.size, 1)
    harmless = (
        jnp.tile(problem.atol if problem.usual is None else problem.usual, rows) / problem.span
    )

    def point(theta: Array) -> tuple[Array, Array]:
        return arc.part_way(reach * theta)[:size], arc.time(reach * theta)

    ends = jnp.arange(2, dtype=arc.t0.dtype)
    first, last = lax.map(lambda theta: decide(*point(theta)), ends)
    go &= first != last
    if settings.roundoff:
        # A rate that rounds is a staircase, with a small jump even at a kink.
        grain = lambda: _graininess(observe, *point(ends[0]), settings.roundoff, problem.atol.size)
        harmless += lax.cond(go, grain, lambda: 0 * harmless)
    torn, theta = tear(point, decide, observe, harmless, first, go)
    # Starting on a switch, as at rest with dry friction, is not crossing it.
    return torn & ~((arc.t0 == problem.ts[0]) & (theta < 100 * jnp.finfo(theta.dtype).eps))
