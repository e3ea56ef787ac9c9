"""Integration over *sides*, each the interval (0, 1], by bisecting the panel of the largest error.

A side's 0 is an end of the user's range or one of the `points`, where the integrand may be
singular. Bisection towards it then changes the sum by a geometric series, which is extrapolated.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._loop.buffers import repeat, write
from fdiff._quad.panels import Panel, Task, panels

# The status of a derivative that has met a moving jump. It never reaches a user's `info`.
TORN = -1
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


class Outcome(NamedTuple):
    """`x` is in the panel that was the worst at the end."""

    value: Array
    error: Array
    status: Array
    steps: Array
    x: Array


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
    # A failure that no further step can mend, or zero.
    doom: Array
    excess: Array
    best: Array
    x: Array
    # The next panel to bisect. XLA would copy a buffer that a step reads before it writes.
    worst: Array
    parent: Panel


class _Judge(NamedTuple):
    """For so many first steps the search is `blind`."""

    task: Task
    blind: Array

    def tolerance(self, totals: Array, steps: Array) -> Array:
        value, size, task = jnp.abs(totals[0]), totals[1], self.task
        noise = _NOISE * jnp.finfo(size.dtype).eps * size.max(initial=0)
        wanted = task.atol + task.rtol * jnp.maximum(value, _CANCELLED * size)
        return jnp.maximum(wanted, jnp.where(steps > _PATIENCE, noise, 0))

    def priority(self, new: Panel, totals: Array, steps: Array) -> Array:
        search = jnp.finfo(totals.dtype).eps * new.width * jnp.where(new.start == 0, _END_BIAS, 1)
        known = _ratio(new.sums[:, 3], self.tolerance(totals, steps))
        known = jnp.where(steps < self.blind, jnp.maximum(search, known), known)
        return jnp.where(new.finite, known, jnp.inf)

    def judged(self, state: _State, new: Panel) -> _State:
        totals = state.totals + state.rounding
        excess = _ratio(totals[3], self.tolerance(totals, state.steps))
        excess = jnp.where((state.broken > 0) | (state.steps < self.blind), jnp.inf, excess)
        # The best is dropped if later sums disagree with it.
        apart = _ratio(jnp.abs(totals[0] - state.best[0]), totals[2] + state.best[2]) > 1
        better = (excess <= state.excess) | apart & (state.broken == 0)
        excess, best = choose(better, (excess, totals), (state.excess, state.best))
        lost = new.torn | new.blurred
        doom = jnp.where(new.torn.any(), TORN, jnp.where(lost.any(), Status.STALLED, state.doom))
        excess, x = choose(lost.any(), (jnp.inf, read(new.x, lost.argmax())), (excess, state.x))
        return state._replace(excess=excess, best=best, doom=doom.astype(jnp.int32), x=x)


def _ratio(error: Array, tolerance: Array) -> Array:
    return jnp.where(error > 0, error / tolerance, 0).max(-1, initial=0)


def integrate(task: Task, max_steps: int, roundoff: float) -> Outcome:
    none, zero, no = jnp.zeros_like(task.atol), jnp.int32(0), jnp.bool(False)
    origin = jnp.zeros(1, none.dtype)
    whole = lambda side: panels(task, side, origin, origin[0] + 1, roundoff, none, no)
    first = jax.tree.map(lambda x: x[:, 0], lax.map(whole, jnp.arange(task.sides, dtype=jnp.int32)))
    unseen = ~(first.sums[:, 1::2] > 0).any()
    judge = _Judge(task, unseen * min(_BLIND_STEPS, max_steps // 2))

    def going(state: _State) -> Array:
        hopeless = (state.doom != 0) | (state.broken > 0) & (state.retries >= _RETRIES + task.sides)
        return needed & (state.excess > 1) & (state.steps < max_steps) & ~hopeless

    needed, totals = task.live & ~task.empty, first.sums.sum(0)
    broken, ranks = (~first.finite).sum(dtype=jnp.int32), judge.priority(first, totals, zero)
    worst = ranks.argmax().astype(jnp.int32)
    start = zero, origin[0] + jnp.inf, totals, first.x[worst], worst, read(first, worst)
    state = judge.judged(_State(zero, totals, 0 * totals, broken, zero, *start), first)
    room = lambda extra: lambda x: jnp.pad(x, [(0, extra + 1)] + [(0, 0)] * (x.ndim - 1))
    nothing = jnp.zeros_like(first.sums[:, 0])
    ends = jax.tree.map(room(0), _End(first.sums[:, 0], nothing, nothing, nothing + jnp.inf))
    buffers = *jax.tree.map(room(max_steps), (first, ranks)), ends
    state, _ = repeat(going, partial(_step, judge, roundoff), state, buffers)
    cause = jnp.where(state.doom != 0, state.doom, Status.MAX_STEPS.value)
    cause = jnp.where((state.broken > 0) & (cause != TORN), Status.NON_FINITE.value, cause)
    status = jnp.where(~needed | (state.excess <= task.slack), 0, cause).astype(jnp.int32)
    value, _, error, _ = jnp.where(needed, state.best, 0)
    return Outcome(value, error, status, state.steps, state.x)


def _step(
    judge: _Judge, roundoff: float, state: _State, buffers: tuple, live: Array
) -> tuple[_State, tuple]:
    (kept, priorities, ends), task, parent = buffers, judge.task, state.parent
    width = parent.width / 2
    starts = parent.start + jnp.arange(2, dtype=width.dtype) * width
    pair = panels(task, parent.side, starts, width, roundoff, state.totals[1], parent.finite)
    end, near = _extrapolated(read(ends, parent.side), pair.sums, pair.plain[0])
    at_end = (parent.start == 0) & pair.finite.all() & parent.finite
    pair = pair._replace(sums=jnp.stack([jnp.where(at_end, near, pair.sums[0]), pair.sums[1]]))
    totals, rounding = state.totals, state.rounding
    for term in (-parent.sums, *pair.sums):
        totals, rounding = _added(totals, rounding, term)
    ranks = judge.priority(pair, totals + rounding, state.steps)
    for place, i in ((state.worst, 0), (task.sides + state.steps, 1)):
        entries = jax.tree.map(lambda x, i=i: x[i], (pair, ranks))
        kept, priorities = write((kept, priorities), place, entries, live)
    ends = write(ends, parent.side, end, live & (parent.start == 0))
    broken = state.broken - ~parent.finite + (~pair.finite).sum(dtype=jnp.int32)
    stuck = ~parent.divisible & (state.steps >= judge.blind)
    counts = broken, state.retries + ~parent.finite, stuck * jnp.int32(Status.STALLED)
    worst = priorities[:-1].argmax().astype(jnp.int32)
    rest = state.excess, state.best, parent.x, worst, read(kept, worst)
    state = _State(state.steps + 1, totals, rounding, *counts, *rest)
    return judge.judged(state, pair), (kept, priorities, ends)


def _extrapolated(end: _End, pair: Array, plain: Array) -> tuple[_End, Array]:
    """After the panel at 0 is bisected: the new state, and the sums for the half that is at 0."""
    value, _, error, excess = pair[0]
    change = value + pair[1, 0] - end.value
    ratio = change / end.change
    geometric = (ratio > 0) & (ratio < _LARGEST_RATIO)
    tail = jnp.where(geometric, change * ratio / (1 - ratio), 0)
    shift = jnp.where(geometric, jnp.abs(change + tail - end.tail), jnp.inf)
    # Two shifts in a row must be small, as one may be by chance.
    doubt = _TAIL_SAFETY * jnp.maximum(shift, ratio * end.shift / _TAIL_SAFETY) / (1 - ratio)
    better = geometric & plain & (doubt < excess)
    # A strong singularity has most of its mass nearer the end than any node.
    error, excess = (jnp.where(x > 0, jnp.maximum(x, jnp.abs(tail)), x) for x in (error, excess))
    summed = jnp.stack([value, jnp.abs(value), error, excess])
    improved = jnp.stack([value + tail, jnp.abs(value + tail), doubt, doubt])
    return _End(value, change, tail, shift), jnp.where(better, improved, summed)


def _added(total: Array, rounding: Array, term: Array) -> tuple[Array, Array]:
    """Neumaier's sum: a large early error must cancel exactly when its panel is replaced."""
    new = total + term
    lost = jnp.where(jnp.abs(total) >= jnp.abs(term), (total - new) + term, (term - new) + total)
    return new, rounding + lost
