"""What happens at a crossing: the next mode, the events that fire, and whether it can be passed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._loop.buffers import repeat
from fdiff._ode.search import PARTS, Found, differ
from fdiff._ode.steps import Arc, shortest
from fdiff._ode.system import Crossing, Mode, System
from fdiff._tracing.packing import overlaid
from fdiff._tracing.trees import is_inexact
from fdiff.kinks._nearby import generic_slope

# Levels that cross together are one surface if their time shifts agree to this many epsilons.
_SAME_DELAY = 64
# A crossing is transversal if its level moves at `_SPEED_SHARE` or more of the speed that the
# samples show, and would overshoot by about `_CLEARANCE` times its own error before turning back.
_SPEED_SHARE, _CLEARANCE = 0.25, 100
# XLA's elementary functions err by up to this many units in the last place.
_ULPS = 4
# Grazing is harmless if a delay of a whole step moves the state by at most this many tolerances.
# `_departure` uses the same factor to tell whether a reset has left a level where it was.
_HARMLESS = 100
# The search for a switch ends within this many minimum steps past it.
_SLIVER = 4
# The most rounds of switches setting one another off through algebraic equations; they may cycle.
# If they do, the next steps cross again at once, and end as chattering.
_CASCADE = 20


class Passage(NamedTuple):
    """`y` is the state after the `crossing`. An event's level may be `slack` outside its cell."""

    crossing: Crossing
    y: Array
    slack: Array
    chatters: Array
    grazes: Array


class Approach(NamedTuple):
    """A step that ends on a crossing, at the state `y`. `error` and `longest` are the `Course`'s.

    The crossing is a `declared` jump, or was `found` by the search. At the `outset` the run has
    only begun on a switch: no event fires, and only a switch in time has a saltation.
    """

    arc: Arc
    mode: Mode
    found: Found
    y: Array
    error: Array
    longest: Array
    atol: Array
    declared: Array
    outset: Array


def cross(system: System, linearised: System | None, watched: bool, way: Approach) -> Passage:
    """Pass the crossing. `linearised` is the system being differentiated, if there is one.

    `watched` says that it also has decisions that are not located.
    """
    problem, base, q = system.problem, system.base, system.problem.parameters
    (before, after, crossed, survey), mode, events = way.found, way.mode, system.events
    slope = base.heading(before.y, before.t, mode)
    speeds = base.speeds(before.y, before.t, mode, q, slope)[: system.levels]
    swift = _is_swift(way, speeds)
    ranks = jnp.append(jnp.where(crossed, 2 + swift, 0), 1)
    leader = ranks.argmax().astype(jnp.int32)
    leads = jnp.arange(system.levels) == leader
    group, transversal, still = crossed, way.declared, way.declared
    if linearised and system.levels:
        group, transversal, still = _motion(base, way, speeds, leads, swift)

    piece = jnp.where(way.declared, problem.piece_after(after.t), mode.piece)
    # A level that only drifts over its bound within a declared jump's margin crosses separately.
    blur = jnp.where(way.declared, 4 * problem.margin(after.t) * jnp.abs(speeds), 0)
    proposed = Mode(piece, jnp.where(group, after.cell, mode.cells))
    new, level = _settled(base, after.t, (after.y, mode), (after.y, proposed), blur, survey.slack)

    old, now = mode.cells[:events], new.cells[:events]
    counted = np.array(system.settings.directions) * old <= 0
    fired = (jnp.abs(old) == 1) & (group[:events] & (now != old) | (now == -old)) & counted
    fired &= ~way.outset
    timed = (leads & ~base.follows_state).any()
    late = jnp.where(leads, -after.room / jnp.abs(speeds), 0).sum()
    late = jnp.where(timed & (late > 0) & (late <= _SLIVER * shortest(after.t)), late, 0)
    moves, offsets = transversal & (timed | ~way.outset), (before.y - after.y, before.t - after.t)
    crossing = Crossing(mode, new, *offsets, late, leader, moves, fired)
    slack, chatters = survey.slack, jnp.bool(False)
    y, new, level = _landed(base, after.y, after.t, crossing, level, slack)
    if base.follows_state.any():
        leaving = base.speeds(y, after.t, new, q, base.heading(y, after.t, new))[: system.levels]
        motion = group, leads & swift, speeds, leaving
        new, slack, chatters = _departure(way, crossing._replace(after=new), level, *motion)

    crossing = crossing._replace(after=new)
    grazes = jnp.bool(False)
    if linearised and system.levels:
        excused = transversal | way.outset | still & (not watched)
        grazes = ~excused & ~_is_harmless(linearised, way, crossing)
    if system is not base:
        y = overlaid(system.reset(way.y, after.t, crossing, q), y)
    return Passage(crossing, y, slack, chatters, grazes)


def _departure(
    way: Approach,
    crossing: Crossing,
    level: Array,
    group: Array,
    leads: Array,
    speeds: Array,
    leaving: Array,
) -> tuple[Mode, Array, Array]:
    """The next mode, the next slack, and whether the switch chatters.

    `speeds` and `leaving` are the levels' rates of change before and after the crossing.
    """
    (before, after, crossed, survey), old, fired = way.found, way.mode.cells, crossing.fired
    reach = jnp.abs(after.level) + jnp.abs(after.level - before.level)
    # If an event leaves the state on its surface, the level takes the side that it now heads for,
    # or the side that it came from if it has stopped.
    heading = group & (jnp.abs(level) <= reach) & jnp.pad(fired, (0, old.size - fired.size))
    side = jnp.where((leaving * speeds <= 0) & (speeds != 0), old, -old)
    new = crossing.after._replace(cells=jnp.where(heading, side, crossing.after.cells))
    slack = jnp.where(heading, 2 * reach, jnp.where(group, -1, survey.slack))
    # A switch chatters if the rates on both of its sides lead into it.
    turned = (leaving / speeds < -(jnp.finfo(old.dtype).eps ** 0.5)) & (speeds / survey.rise > 0)
    unmoved = jnp.abs(level - after.level) <= reach * _HARMLESS
    alone = ~fired.any() & (group == crossed).all() & (crossing.leader >= fired.size)
    return new, slack, (leads & turned & unmoved).any() & alone


def _landed(
    base: System, y: Array, t: Array, crossing: Crossing, level: Array, slack: Array
) -> tuple[Array, Mode, Array]:
    """The state after the reset, with its mode and levels.

    Algebraic variables depend on the mode, and may set off further switches at once.
    """
    algebraic = base.problem.algebraic is not None

    def again(state: tuple, *unused: object) -> tuple[tuple, None]:
        rounds, _, (last, mode, level) = state
        # Later rounds go on from the last state, and only make it consistent with their mode.
        own = {"late": crossing.late * (rounds == 0), "fired": crossing.fired & (rounds == 0)}
        new = base.reset(last, t, crossing._replace(after=mode, **own), base.problem.parameters)
        settled = mode
        if base.events or algebraic:
            settled, level = _settled(base, t, (last, mode), (new, mode), 0, slack)
        going = differ(settled.cells, mode.cells)[base.events :].any() & (rounds < _CASCADE)
        return (rounds + 1, going, (new, settled, level)), None

    start = jnp.int32(0), jnp.bool(True), (y, crossing.after, level)
    return (repeat(lambda s: s[1], again, start, None) if algebraic else again(start))[0][2]


def _settled(
    base: System, t: Array, old: tuple, new: tuple, blur: Array | int, slack: Array
) -> tuple[Mode, Array]:
    """The mode and levels at the `new` `(y, mode)`, updating the cells of levels that changed.

    The others keep their cells, so one that crosses at the same time is handled next. Both points
    are evaluated by the same code, so that an unchanged level is equal to the last bit.
    """
    if not base.levels:
        return new[1], new[1].cells

    def again(state: tuple, _: None, live: Array) -> tuple[tuple, None]:
        rounds, _, (y, mode), last = state
        seen = base.reading(y, t, mode, base.problem.parameters)
        near = jnp.abs(seen.level - last) <= jnp.where(rounds == 1, blur, 0)
        moved = differ(seen.level, last) & ~near & ~(jnp.abs(seen.level) <= slack)
        cells = jnp.where(rounds == 0, new[1].cells, jnp.where(moved, seen.cell, mode.cells))
        # Each round settles at least one more level, in the order of the code.
        going = (rounds == 0) | differ(cells, mode.cells).any() & (rounds <= base.levels)
        return (rounds + 1, going, (new[0], Mode(new[1].piece, cells)), seen.level), None

    start = jnp.int32(0), jnp.bool(True), old, old[1].cells
    (_, _, (_, mode), level), _ = repeat(lambda state: state[1], again, start, None)
    return mode, level


def _is_swift(way: Approach, speeds: Array) -> Array:
    """Whether the rate moves each level about as fast as the samples show.

    If not, the level only touches its bound, or jumps, or crosses by the step's own error.
    """
    part = (way.arc.t1 - way.arc.t0) / PARTS
    return jnp.abs(speeds) * part > _SPEED_SHARE * jnp.abs(way.found.survey.rise)


def _motion(
    base: System, way: Approach, speeds: Array, leads: Array, swift: Array
) -> tuple[Array, Array, Array]:
    """The levels that cross together with the leader, and two facts about the leader.

    They are whether it crosses transversally, and whether no perturbation shifts its time.
    """
    problem, (before, after, crossed, survey) = base.problem, way.found
    eps, q = jnp.finfo(speeds.dtype).eps, problem.parameters

    def probes(x: Array, salt: int, last: Array | int = 0) -> Array:
        size = jnp.where((x == 0) | jnp.isinf(x), 1, jnp.abs(x))
        each = (size, size, last + jnp.zeros_like(size))
        return jnp.stack([s * generic_slope(x, 3 * salt + i) for i, s in enumerate(each)]).astype(
            x.dtype
        )

    # Two generic directions, and a third with the size of the state's error.
    dy = probes(before.y, 0, way.error + eps * jnp.abs(before.y))
    moving = enumerate(zip(problem.p, problem.moving), 1)
    dq = [None, *(probes(x, i) if moves and is_inexact(x) else None for i, (x, moves) in moving)]
    change = lambda dy, dq: base.level_change(before.y, before.t, way.mode, q, (dy, None, dq))
    changes = jax.vmap(change)(dy, dq)[:, : base.levels]
    of_leader = lambda x: jnp.where(leads, x, 0).sum(-1, keepdims=True)
    delays = changes[:2] / speeds
    same = jnp.abs(delays - of_leader(delays)) <= _SAME_DELAY * eps * jnp.abs(delays)
    stride = speeds * (way.arc.t1 - way.arc.t0) / PARTS
    # Between the two sides, which are neighbours, a level changes in its last place.
    grain = _ULPS * jnp.abs(after.level - before.level)
    error = jnp.abs(changes[2]) + eps * jnp.abs(speeds * before.t) + grain
    # That rounding can hide as much of the samples' second difference, but not of the slopes'.
    bend = survey.bend + jnp.fmin(_mean_bend(base, way), grain)
    clear = ~(stride**2 < _CLEARANCE * error * bend) & (jnp.abs(speeds) > 0)
    transversal = (leads & clear & swift).any() | way.declared
    # A level that jumps across its bound is grouped with the leader.
    return (
        crossed & (leads | same.all(0) | ~swift),
        transversal,
        (of_leader(changes[:2]) == 0).all(),
    )


def _mean_bend(base: System, way: Approach) -> Array:
    """The levels' second difference between samples, from their slopes at the ends of the step."""
    arc, q = way.arc.head(base.width), base.problem.parameters
    along = lambda dy: (dy, arc.t1 - arc.t0, [None] * len(q))
    slope = lambda y, t, dy: base.level_change(y, t, way.mode, q, along(dy))[: base.levels]
    ends = map(jnp.stack, ((arc.y0, arc.y1), (arc.t0, arc.t1), arc.slopes()))
    first, last = jax.vmap(slope)(*ends)
    return jnp.abs(last - first) / PARTS**2


def _is_harmless(system: System, way: Approach, crossing: Crossing) -> Array:
    """Whether the state would be the same if the crossing came a step later.

    That is the longest step so far, since grazing itself makes the steps tiny.
    """
    y, t, q = way.y[: system.size], way.found.after.t, system.problem.parameters
    along = jnp.zeros_like(y), jnp.fmax(way.longest, way.arc.t1 - way.arc.t0), [None] * len(q)
    _, effect = system.delayed(y, t, crossing, q, system.approach(y, t, crossing, q)[2], along)
    tolerance = way.atol[: system.size] + system.problem.rtol * jnp.abs(y)
    return (jnp.abs(effect) <= _HARMLESS * tolerance).all()
