"""Integration over *sides*, each the interval (0, 1], by bisecting the panel of the largest error.

A side's 0 is an end of the user's range or one of the `points`, where the integrand may be
singular. Bisection towards it then changes the sum by a geometric series, which is extrapolated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._loop.buffers import buffer, repeat, write
from fdiff._quad.panels import Panel, Task, panels

# The status of a derivative that has met a moving jump. It never reaches a user's `info`.
TORN = -1
# If an integral cancels, `rtol` applies to this fraction of the sum of its panels' magnitudes.
_CANCELLED = 0.01
# After `_PATIENCE` steps, errors below `_NOISE` epsilons of the largest element count as noise.
_PATIENCE, _NOISE = 100, 100
# If all the first samples are zero, the search for a peak goes on for `_BLIND_STEPS` steps. It
# takes a panel at an end to be `_END_BIAS` times wider, so that it also reaches other scales.
_BLIND_STEPS, _END_BIAS = 100, 2.0**10
# A non-finite sample may be an isolated point, so about this many bisections try to avoid it.
_RETRIES = 32
# A series is extrapolated if its ratio is below `_LARGEST_RATIO`. The error estimate is at least
# `_TAIL_SAFETY` times the last change in the extrapolated limit, over `1 - ratio`.
_LARGEST_RATIO, _TAIL_SAFETY = 0.999, 4


class Outcome(NamedTuple):
    """`x` is in the panel that was the worst at the end. `pattern` hashes the switches found."""

    value: Array
    error: Array
    status: Array
    steps: Array
    x: Array
    pattern: Array | None = None


class _End(NamedTuple):
    """The extrapolation at a side's 0, whose panel has this `value`.

    `change` is the last term of the series, `tail` the estimated sum of the rest, and `shift` how
    far the extrapolated limit last moved.
    """

    value: Array
    change: Array
    tail: Array
    shift: Array


class _State(NamedTuple):
    """`totals + rounding` is the compensated sum of the panels; `best` had the least `excess`.

    `steps` is negative while the sides get their first panels, two at a time. The search for a peak
    lasts `blind` steps. `broken` counts the panels that are not finite.
    """

    steps: Array
    blind: Array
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
    parent: Array


def integrate(task: Task, max_steps: int, roundoff: float) -> Outcome:
    zero, none, needed = jnp.int32(0), jnp.zeros_like(task.rtol), task.live & ~task.empty
    no, totals = jnp.bool(False), jnp.zeros((4, task.atol.size), none.dtype)
    blank, unravel = _row(Panel(zero, none, none, none, no, no, no, no, no, totals))
    counts = zero - task.sides // 2, zero + min(_BLIND_STEPS, max_steps // 2)
    state = _State(
        *counts, totals, totals, zero, zero, zero, none + jnp.inf, totals, none, zero, blank
    )
    buffers = *buffer(task.sides + max_steps, (blank, none)), buffer(task.sides, totals)

    def going(state: _State) -> Array:
        hopeless = (state.doom != 0) | (state.broken > 0) & (state.retries >= _RETRIES + task.sides)
        return needed & (state.excess > 1) & (state.steps < max_steps) & ~hopeless

    state, _ = repeat(going, partial(_step, task, roundoff, unravel), state, buffers)
    cause = jnp.where(state.doom != 0, state.doom, Status.MAX_STEPS.value)
    cause = jnp.where((state.broken > 0) & (cause != TORN), Status.NON_FINITE.value, cause)
    status = jnp.where(~needed | (state.excess <= task.slack), 0, cause).astype(jnp.int32)
    return Outcome(state.best[0], state.best[2], status, jnp.maximum(state.steps, 0), state.x)


def _row(panel: Any) -> tuple[Array, Callable]:
    """What bisection needs of a panel, as one array, since each buffer costs kernels."""
    return ravel_pytree(panel._replace(plain=None, torn=None, blurred=None))


def _step(
    task: Task, roundoff: float, unravel: Callable, state: _State, buffers: tuple, live: Array
) -> tuple[_State, tuple]:
    (kept, priorities, ends), parent, opening = buffers, unravel(state.parent), state.steps < 0
    two = np.arange(2, dtype=np.int32)
    sides = jnp.where(opening, task.sides + 2 * state.steps + two, parent.side)
    widths = jnp.full(2, jnp.where(opening, 1, parent.width / 2))
    starts, split = (
        jnp.where(opening, 0, parent.start + two.astype(widths.dtype) * widths),
        ~opening,
    )
    pair = panels(task, roundoff, state.totals[1], split & parent.finite, sides, starts, widths)
    end, near = _extrapolated(_End(*read(ends, parent.side)), pair.sums, pair.plain[0])
    at_end = split & (parent.start == 0) & pair.finite.all() & parent.finite
    pair = pair._replace(sums=jnp.stack([jnp.where(at_end, near, pair.sums[0]), pair.sums[1]]))
    totals, rounding = state.totals, state.rounding
    for term in (jnp.where(split, -parent.sums, 0), *pair.sums):
        totals, rounding = _added(totals, rounding, term)
    blind = jnp.where(opening & (pair.sums[:, 1::2] > 0).any(), 0, state.blind)
    state = state._replace(blind=blind, totals=totals, rounding=rounding, x=parent.x)
    ranks = _priority(task, state, pair)
    places = jnp.where(opening, sides, jnp.stack([state.worst, task.sides + state.steps]))
    rows, value = jax.vmap(lambda panel: _row(panel)[0])(pair), pair.sums[:, 0]
    whole = jnp.stack(_End(value, 0 * value, 0 * value, value + jnp.inf), 1)
    series = jnp.where(opening, whole, jnp.stack(end))
    for i in range(2):
        kept, priorities = write((kept, priorities), places[i], (rows[i], ranks[i]), live)
        ends = write(ends, sides[i], series[i], live & (starts[i] == 0))
    mended, worst = split & ~parent.finite, priorities[:-1].argmax().astype(jnp.int32)
    stuck = split & ~parent.divisible & (state.steps >= blind)
    state = state._replace(
        steps=state.steps + 1,
        broken=state.broken - mended + (~pair.finite).sum(dtype=jnp.int32),
        retries=state.retries + mended,
        doom=stuck * jnp.int32(Status.STALLED),
        worst=worst,
        parent=read(kept, worst),
    )
    return _judged(task, state, pair), (kept, priorities, ends)


def wanted_error(task: Task, value: Array, size: Array) -> Array:
    """The tolerance for an integral of this `value`, whose parts' magnitudes sum to `size`."""
    return task.atol + task.rtol * jnp.maximum(jnp.abs(value), _CANCELLED * size)


def _tolerance(task: Task, state: _State) -> Array:
    value, size = jnp.abs(state.totals + state.rounding)[:2]
    noise = _NOISE * jnp.finfo(size.dtype).eps * size.max(initial=0)
    return jnp.maximum(
        wanted_error(task, value, size), jnp.where(state.steps > _PATIENCE, noise, 0)
    )


def _ratio(error: Array, tolerance: Array) -> Array:
    return jnp.where(error > 0, error / tolerance, 0).max(-1, initial=0)


def _priority(task: Task, state: _State, new: Panel) -> Array:
    search = jnp.finfo(new.x.dtype).eps * new.width * jnp.where(new.start == 0, _END_BIAS, 1)
    known = _ratio(new.sums[:, 3], _tolerance(task, state))
    known = jnp.maximum(known, search * (jnp.maximum(state.steps, 0) < state.blind))
    return jnp.where(new.finite, known, jnp.inf)


def _judged(task: Task, state: _State, new: Panel) -> _State:
    totals = state.totals + state.rounding
    excess = _ratio(totals[3], _tolerance(task, state))
    excess = jnp.where((state.broken > 0) | (state.steps < state.blind), jnp.inf, excess)
    # The best result so far is dropped if later sums disagree with it beyond their errors.
    apart = _ratio(jnp.abs(totals[0] - state.best[0]), totals[2] + state.best[2]) > 1
    better = (excess <= state.excess) | apart & (state.broken == 0)
    excess, best = choose(better, (excess, totals), (state.excess, state.best))
    lost = new.torn | new.blurred
    doom = jnp.where(new.torn.any(), TORN, jnp.where(lost.any(), Status.STALLED, state.doom))
    excess, x = choose(lost.any(), (jnp.inf, jnp.where(lost[0], *new.x)), (excess, state.x))
    return state._replace(excess=excess, best=best, doom=doom.astype(jnp.int32), x=x)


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
