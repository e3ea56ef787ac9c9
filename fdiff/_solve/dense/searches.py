"""The two dense searches. They only propose an answer, which the certificate then judges."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, together
from fdiff._device.mesh import either, iterate
from fdiff._linalg.reductions import anywhere, sums
from fdiff._solve.dense import region
from fdiff._solve.dense.equations import Equations, Model
from fdiff._solve.dense.region import SHRINKS, Plan
from fdiff._solve.tolerance import PLAIN_STEPS, ZERO

# The search goes on to this relative step whatever the tolerance, or the probe would go too far.
_COARSEST = 5e-3
# A search gives up after this many iterations without progress, or after the second number if the
# Newton step is already within the tolerance.
IDLE, IDLE_AT_FLOOR = 30, 2
# The share of its distance that a step leaves to a bound on which the function is not finite.
TO_BOUNDARY = 0.01

Report = Callable[[Array, Array], None]


class End(NamedTuple):
    at: Model
    steps: Array
    # The last point tried, if the function is not finite there; else that of the model.
    trial: Array
    finite: Array


def plain(eq: Equations, start: Array, most: Array, report: Report) -> End:
    """Undamped Newton steps, for as long as they shrink and any objective decreases."""

    def turn(state: tuple) -> tuple:
        x, last, old, steps, going = state
        size = abs(x) + abs(last) + eq.least
        at = eq.linearize(x, size)
        step = eq.clip(x + at.step) - x
        # The scale includes the steps, so that an unknown passing through zero cannot dominate.
        shares = [(v / (size + abs(step))) ** 2 for v in (step, last)]
        far = ~(abs(step) <= eq.tolerance.aim(x, eq.least / ZERO))
        length, before, left = sums(*shares, far.astype(x.dtype))
        going &= (left > 0) | (length > len(x) * _COARSEST**2)
        going &= steps < jnp.minimum(most, PLAIN_STEPS)
        going &= jnp.where(steps == 0, length < jnp.inf, length < SHRINKS**2 * before)
        if eq.minimises:
            going &= (at.value <= old.value) | (steps == 0) | (length < eq.tolerance.near**2)
        report(steps, at.r)
        x, last = choose(going, (eq.clip(x + at.step), step), (x, last))
        return x, last, at, steps + going, going

    first = start, jnp.zeros_like(start), eq.blank(start), jnp.int32(0), jnp.ones((), bool)
    _, _, at, steps, _ = together(lambda state: state[4], turn, first)
    return End(at, steps, at.x, at.is_finite)


class _State(NamedTuple):
    plan: Plan
    # The model at the last trial point.
    model: Model
    steps: Array
    idle: Array
    # The last trial at which the function was not finite, if no step has been taken since.
    blocked: Array
    over: Array
    going: Array


def guarded(eq: Equations, start: Array, most: Array, second: Array, report: Report) -> End:
    """A trust-region search. The `second` one uses a different scaling or merit function."""

    def turn(s: _State) -> _State:
        old, first = s.plan, s.steps < 0
        trial = eq.clip(old.x + jnp.where(s.over, 0, old.move))
        if eq.box is not None:
            trial = jnp.where(trial == s.blocked, trial + (old.x - trial) * TO_BOUNDARY, trial)
        new = eq.linearize(trial, jnp.where(first, abs(trial) + eq.least, old.size))
        gain, better, fruitful, finite = region.progress(eq, old, new, second)
        taken = (better & finite | first) & ~s.over
        planned = lambda: region.planned(eq, old, new, gain, second, first)
        plan = either(taken, planned, old.shortened)
        aim = eq.tolerance.aim(plan.x, plan.size)
        left, beyond, moves, lost = anywhere(
            ~(abs(plan.newton) <= jnp.minimum(aim, _COARSEST * plan.size)),
            ~(abs(plan.newton) <= eq.tolerance.floor(plan.x, plan.size)),
            abs(plan.move) > eq.tolerance.eps * plan.size,
            ~jnp.isfinite(plan.move),
        )
        idle, steps = jnp.where(taken & (fruitful | first), 0, s.idle + 1), s.steps + ~s.over
        over = (idle >= jnp.where(beyond, IDLE, IDLE_AT_FLOOR)) | (steps >= most) | s.over
        # With `isolated=False` there may be no certificate, so go on to the rounding level.
        over |= ~left & ~second & eq.isolated | ~moves | lost
        report(steps, new.r)
        blocked = jnp.where(s.over, s.blocked, jnp.where(finite, jnp.nan, trial))
        # After a rejected trial, one more turn gives the model of the best point.
        going = ~(over & taken | s.over | first & ~finite)
        return _State(plan, new, steps, idle, blocked, over, going)

    no, nowhere = jnp.zeros((), bool), jnp.full_like(start, jnp.nan)
    begin = _State(Plan.at(start), eq.blank(start), jnp.int32(-1), jnp.int32(0), nowhere, no, ~no)
    end = iterate(lambda s: s.going, turn, begin)
    free = jnp.isnan(end.blocked[0])
    return End(end.model, end.steps, jnp.where(free, end.model.x, end.blocked), free)
