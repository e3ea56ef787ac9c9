"""Integration over *sides*, each the interval (0, 1], by bisecting the panel of the largest error.

A side's 0 is an end of the user's range or one of the `points`, where the integrand may be
singular. Bisection towards it then changes the sum by a geometric series, which is extrapolated.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._jaxpr.walker import at_each
from fdiff._ode.buffers import repeat, write
from fdiff._quad.kronrod import GAP, NODES, Sums, sums
from fdiff._tracing.closures import Closure

# An integral that cancels is measured against this share of the sizes of its parts.
_CANCELLED = 0.01
# After this many steps, an element lost in this many roundings of the largest is taken for noise.
_PATIENCE, _NOISE = 100, 100
# If all the first samples are zero, the search for a peak goes on for this many steps. An end's
# panel counts as this much wider, so that the search also reaches other scales.
_BLIND_STEPS, _END_BIAS = 100, 2.0**10
# A panel with a sample that is not finite is bisected, in case that is one point, this often.
_RETRIES = 32
# A series is extrapolated if its ratio is below this; the error is this many times the last change.
_LARGEST_RATIO, _TAIL_SAFETY = 0.999, 4


class Sample(NamedTuple):
    """The integrand's `values` at a node, which stands for `x` and is rounded by `grain`.

    It is `remote` on a side that leads to infinity.
    """

    values: Array
    x: Array
    grain: Array
    remote: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """The integral of `sample(u, side)`. Unless it is `live`, it and its derivatives are zero.

    If it is `empty`, only its value is. Where the tolerance cannot be met, `slack` times it does.
    """

    sample: Closure
    rtol: Array
    atol: Array
    slack: Array
    live: Array
    empty: Array
    sides: int = field(metadata={"static": True})


class Outcome(NamedTuple):
    """`x` is in the panel that was the worst at the end."""

    value: Array
    error: Array
    status: Array
    steps: Array
    x: Array


class _Panel(NamedTuple):
    side: Array
    start: Array
    width: Array
    x: Array
    finite: Array
    divisible: Array
    # Rows for the value, its size, the error, and the part of that which bisection can remove.
    sums: Array


class _End(NamedTuple):
    """The extrapolation at a side's 0: its panel's own value, and the last two differences."""

    value: Array
    change: Array
    tail: Array
    shift: Array


class _State(NamedTuple):
    """`totals` of the panels' `sums` lack their `rounding`. `best` had the least `excess`."""

    steps: Array
    totals: Array
    rounding: Array
    broken: Array
    retries: Array
    stuck: Array
    excess: Array
    best: Array
    x: Array
    # The next panel to bisect. XLA would copy a buffer that a step reads before it writes.
    worst: Array
    parent: _Panel


def integrate(task: Task, max_steps: int, roundoff: float) -> Outcome:
    dtype, sides = task.rtol.dtype, jnp.arange(task.sides, dtype=jnp.int32)
    whole = lambda side: _panels(
        task, side, jnp.zeros(1, dtype), jnp.ones((), dtype), roundoff, None
    )
    first = jax.tree.map(lambda x: x[:, 0], lax.map(whole, sides))
    eps, nothing = jnp.finfo(dtype).eps, jnp.zeros_like(first.sums[:, 0])

    def tolerance(totals: Array, steps: Array) -> Array:
        value, size = jnp.abs(totals[0]), totals[1]
        floor = jnp.where(steps > _PATIENCE, _NOISE * eps * size.max(initial=0), 0)
        return jnp.maximum(task.atol + task.rtol * jnp.maximum(value, _CANCELLED * size), floor)

    def ratio(error: Array, tolerance: Array) -> Array:
        return jnp.where(error > 0, error / tolerance, 0).max(-1, initial=0)

    def is_blind(steps: Array) -> Array:
        return ~(first.sums[:, 1] > 0).any() & (steps < min(_BLIND_STEPS, max_steps // 2))

    def priority(panels: _Panel, totals: Array, steps: Array) -> Array:
        search = eps * panels.width * jnp.where(panels.start == 0, _END_BIAS, 1)
        known = ratio(panels.sums[:, 3], tolerance(totals, steps))
        return jnp.where(
            panels.finite, jnp.where(is_blind(steps), jnp.maximum(search, known), known), jnp.inf
        )

    def judged(state: _State) -> _State:
        totals = state.totals + state.rounding
        excess = ratio(totals[3], tolerance(totals, state.steps))
        excess = jnp.where((state.broken > 0) | is_blind(state.steps), jnp.inf, excess)
        # The best is dropped if later sums disagree with it.
        apart = ratio(jnp.abs(totals[0] - state.best[0]), totals[2] + state.best[2]) > 1
        better = (excess <= state.excess) | apart & (state.broken == 0)
        excess, best = choose(better, (excess, totals), (state.excess, state.best))
        return state._replace(excess=excess, best=best)

    def step(state: _State, buffers: tuple, live: Array) -> tuple[_State, tuple]:
        panels, priorities, ends = buffers
        worst, parent, spare = state.worst, state.parent, task.sides + state.steps
        halves = jnp.arange(2, dtype=dtype)
        width = parent.width / 2
        pair = _panels(
            task,
            parent.side,
            parent.start + halves * width,
            width,
            roundoff,
            (state.totals[1], parent.finite),
        )
        end, near = _extrapolated(read(ends, parent.side), pair.sums)
        at_end = (parent.start == 0) & pair.finite.all() & parent.finite
        pair = pair._replace(sums=jnp.stack([jnp.where(at_end, near, pair.sums[0]), pair.sums[1]]))
        totals, rounding = state.totals, state.rounding
        for term in (-parent.sums, *pair.sums):
            totals, rounding = _added(totals, rounding, term)
        ranks = priority(pair, totals + rounding, state.steps)
        for place, i in ((worst, 0), (spare, 1)):
            entries = jax.tree.map(lambda x, i=i: x[i], (pair, ranks))
            panels, priorities = write((panels, priorities), place, entries, live)
        ends = write(ends, parent.side, end, live & (parent.start == 0))
        broken = state.broken - ~parent.finite + (~pair.finite).sum(dtype=jnp.int32)
        retries = state.retries + ~parent.finite
        stuck = ~parent.divisible & ~is_blind(state.steps)
        state = state._replace(steps=state.steps + 1, totals=totals, rounding=rounding, x=parent.x)
        state = state._replace(broken=broken, retries=retries, stuck=stuck)
        worst = priorities[:-1].argmax().astype(jnp.int32)
        return judged(state._replace(worst=worst, parent=read(panels, worst))), (
            panels,
            priorities,
            ends,
        )

    def going(state: _State) -> Array:
        hopeless = state.stuck | (state.broken > 0) & (state.retries >= _RETRIES + task.sides)
        return needed & (state.excess > 1) & (state.steps < max_steps) & ~hopeless

    needed, zero, totals = task.live & ~task.empty, jnp.int32(0), first.sums.sum(0)
    broken, inf = (~first.finite).sum(dtype=jnp.int32), jnp.full((), jnp.inf, dtype)
    ranks = priority(first, totals, zero)
    worst = ranks.argmax().astype(jnp.int32)
    start = jnp.bool(False), inf, totals, first.x[worst], worst, read(first, worst)
    state = _State(zero, totals, 0 * totals, broken, zero, *start)
    room = lambda extra: lambda x: jnp.pad(x, [(0, extra + 1)] + [(0, 0)] * (x.ndim - 1))
    panels, priorities = jax.tree.map(room(max_steps), (first, ranks))
    ends = jax.tree.map(room(0), _End(first.sums[:, 0], nothing, nothing, nothing + jnp.inf))
    state, _ = repeat(going, step, judged(state), (panels, priorities, ends))
    cause = jnp.where(state.stuck, Status.STALLED.value, Status.MAX_STEPS.value)
    cause = jnp.where(state.broken > 0, Status.NON_FINITE.value, cause)
    status = jnp.where(~needed | (state.excess <= task.slack), 0, cause).astype(jnp.int32)
    value, _, error, _ = jnp.where(needed, state.best, 0)
    return Outcome(value, error, status, state.steps, state.x)


def _panels(
    task: Task, side: Array, starts: Array, width: Array, roundoff: float, within: tuple | None
) -> _Panel:
    """Two halves are `within` a panel: the integral's size so far, and whether that was finite."""
    nodes = starts[:, None] + width * NODES.astype(width.dtype)
    at = jnp.where(nodes > 0, nodes, GAP * width).ravel()
    flat = at_each(lambda u: task.sample(u, side), at, task.sample)
    values, x, grain, remote = jax.tree.map(lambda x: x.reshape(nodes.shape + x.shape[1:]), flat)
    faded = _faded(flat.values, nodes.ravel(), *(within or (0, False))).reshape(values.shape)
    values = jnp.where(remote[..., None], faded, values)
    values = jnp.where(nodes[..., None] > 0, values, jnp.nan)
    found: Sums = sums(values, grain, width + 0 * starts, roundoff)
    rows = jnp.stack([found.value, jnp.abs(found.value), found.error, found.excess], 1)
    finite, middle = jnp.isfinite(rows).all((1, 2)), NODES.size // 2
    # Bisection ends where the nodes would be rounded onto each other.
    divisible = width * GAP > grain[:, middle]
    rows = jnp.where(finite[:, None, None], rows, 0)
    return _Panel(
        jnp.full(len(starts), side),
        starts,
        width + 0 * starts,
        x[:, middle],
        finite,
        divisible,
        rows,
    )


def _faded(values: Array, nodes: Array, size: Array | int, beyond: Array | bool) -> Array:
    """Far out, an integrand overflows or underflows. If it has faded by then that is 0, else NaN.

    The samples come in from infinity. The integral so far has this `size`,
    and if the samples lie `beyond` where it was seen to fade, none of them need be finite.
    """
    count, index = len(values), jnp.arange(len(values))[:, None]
    known = jnp.isfinite(values) & (values != 0)
    first = jnp.where(known, index, count).min(0)
    mass = jnp.where(known, jnp.abs(values) * nodes[:, None], 0)
    edge = jnp.where(index == first, mass, 0).max(0)
    faded = edge <= jnp.finfo(values.dtype).eps * jnp.maximum(size, mass.max(0))
    outer = jnp.where(faded, 0, jnp.nan)
    return jnp.where((index < first) & ((first < count) | beyond), outer, values)


def _extrapolated(end: _End, pair: Array) -> tuple[_End, Array]:
    """After the panel at 0 is bisected: the new state, and the sums for the half that is at 0."""
    value, _, error, excess = pair[0]
    change = value + pair[1, 0] - end.value
    ratio = change / end.change
    geometric = (ratio > 0) & (ratio < _LARGEST_RATIO)
    tail = jnp.where(geometric, change * ratio / (1 - ratio), 0)
    shift = jnp.where(geometric, jnp.abs(change + tail - end.tail), jnp.inf)
    # Two shifts in a row must be small, as one may be by chance.
    doubt = _TAIL_SAFETY * jnp.maximum(shift, ratio * end.shift / _TAIL_SAFETY) / (1 - ratio)
    better = geometric & (doubt < excess)
    # A strong singularity has most of its mass nearer the end than any node.
    error, excess = (jnp.where(x > 0, jnp.maximum(x, jnp.abs(tail)), x) for x in (error, excess))
    plain = jnp.stack([value, jnp.abs(value), error, excess])
    improved = jnp.stack([value + tail, jnp.abs(value + tail), doubt, doubt])
    return _End(value, change, tail, shift), jnp.where(better, improved, plain)


def _added(total: Array, rounding: Array, term: Array) -> tuple[Array, Array]:
    """Neumaier's sum: a large early error must cancel exactly when its panel is replaced."""
    new = total + term
    lost = jnp.where(jnp.abs(total) >= jnp.abs(term), (total - new) + term, (term - new) + total)
    return new, rounding + lost
