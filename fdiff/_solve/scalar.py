"""Newton's method in one unknown, kept inside a bracket once it has one.

Nests and batches run this loop very often, and XLA compiles a loop as one kernel only while it is
small. So it carries as little as it can, and the verdict is read from the state afterwards.

An answer is *regular* if Newton's step is small and the slope held steady over the last trial.
Singular roots and kinks never show that; they are found when the bracket closes on them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._solve.plain import once, plain_steps
from fdiff._solve.problem import Box
from fdiff._solve.task import Outcome, Task
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector
from fdiff._tracing.lanes import choose, in_any_lane
from fdiff._tracing.mesh import either, iterate

# The bits of `_State.seen`.
_CROSSED = 1  # The residual changes sign between `x` and `wall`.
_BROKEN = 2  # The function is not finite at `wall`.
_STEADY = 4  # The last trial had the slope of the point that it was made from.
_MOVED = 8  # The last trial was better, and is now `x`.
_FLAT = 16  # All is zero at `x`, and not by underflow: a double root, or a hinge loss's floor.
_WALLED = 32  # The last trial set the wall.
_ENDED = 64
_ONE = 0x3F800000


class _State(NamedTuple):
    """The best point so far, and a `wall` beyond which not to look; NaN while there is none."""

    x: Array
    r: Array
    slope: Array
    value: Any  # None for a root.
    wall: Any
    seen: Array
    steps: Array

    def bits(self, mask: int) -> Array:
        return self.seen & mask

    def has(self, bit: int) -> Array:
        return self.bits(bit) != 0


class _Rules(NamedTuple):
    """The settings that the solves of a nest share, so that their logic is traced once."""

    tolerance: Tolerance
    minimise: bool

    def grain(self, x: Array) -> Array:
        """The shortest step, and half the width at which a bracket is closed."""
        eps, tiny = self.tolerance.eps, float(jnp.finfo(x.dtype).tiny)
        return 4 * eps * lax.abs(x) + max(min(eps**1.25, self.tolerance.atol / 8), tiny / eps)

    def stride(self, x: Array) -> Array:
        """The first step away from a residual of exactly zero, which rounding may make wide."""
        return self.tolerance.eps**0.5 * lax.abs(x) + self.grain(x)

    def usable(self, slope: Array) -> Array:
        """The size of the slope, or not above zero where Newton's step would lead astray."""
        return slope if self.minimise else lax.abs(slope)


def _clip(box: Box, x: Array) -> Array:
    return box.clip(Vector([x])).leaves[0]


def _scouting(rules: _Rules, box: Box, s: _State) -> tuple[Array, Array] | None:
    """Whether the next trial only looks at a bound for a change of sign, and that bound."""
    if rules.minimise or box.lower is None or box.upper is None:
        return None
    end = jnp.where(s.steps == 0, box.lower.leaves[0], box.upper.leaves[0])
    return (s.steps >= 0) & (s.steps < 2) & lax.is_finite(end) & ~s.has(_CROSSED), end


@partial(jax.jit, static_argnums=0, inline=True)
def _trial(rules: _Rules, box: Box, s: _State) -> Array:
    unit, gap, grain = lax.abs(s.x) + 1, s.wall - s.x, rules.grain(s.x)
    downhill = lax.select(s.r > 0, -unit, unit)
    step = lax.select(rules.usable(s.slope) > 0, -s.r / s.slope, downhill)
    step = lax.clamp(-100 * unit, step, 100 * unit)
    lost = lax.abs(step) <= grain / 2
    least = lax.select((s.r == 0) & (s.slope != 0), rules.stride(s.x), grain)
    step = lax.select(lost | (s.r == 0) & (s.slope == 0), lax.select(step < 0, -least, least), step)
    towards = lax.sign(step) * gap
    bisect = (towards > 0) & (lax.abs(step) > 0.9 * towards) | (towards < 0) & s.has(_CROSSED)
    step = lax.select(bisect, gap / 2, step)
    trial = s.x + step
    if not box.absent:
        # A step that only looks around may as well look the other way.
        blocked = (_clip(box, trial) == s.x) & (lost | (s.r == 0))
        trial = _clip(box, lax.select(blocked, s.x - step, trial))
    if scouting := _scouting(rules, box, s):
        trial = jnp.where(*scouting, trial)
    return once(lax.select(s.steps < 0, s.x, trial), s.steps)


@partial(jax.jit, static_argnums=0, inline=True)
def _after(
    rules: _Rules, box: Box, s: _State, x: Array, r: Array, slope: Array, value: Array
) -> _State:
    """The state after a trial at `x`."""
    first, finite = s.steps < 0, lax.is_finite(r)
    steady = lax.abs(slope - s.slope) < rules.tolerance.steady * rules.usable(slope)
    # Equal slopes may be chance if the trial was far, and mean nothing if it fell short of the
    # error. Then the residual must also have changed as the slope says.
    span, expected = lax.abs(x - s.x), slope * (x - s.x)
    telling = lax.select(s.r == 0, span > rules.stride(s.x) / 1.5, span < rules.tolerance.steady)
    telling &= 2 * span * lax.abs(s.slope) >= lax.abs(s.r)
    # Across a pole the slopes are equal too, but the residual moves against them.
    telling &= lax.sign(r - s.r) * lax.sign(expected) >= 0
    steady &= telling | (lax.abs(r - s.r - expected) < lax.abs(expected) / 2)
    if rules.minimise:
        finite = lax.is_finite(value) & (finite if box.absent else ~lax.ne(r, r))
        crossed = lax.sign(r) * (x - s.x) > 0
        # Near the minimum the change in value drowns in noise, and the gradient decides.
        better = (value <= s.value) | steady & (lax.abs(r) < lax.abs(s.r) / 2)
        # Where slope and curvature both vanish, only coming back tells a minimum from a ledge.
        ledge = (s.r == 0) & (s.slope == 0)
        crossed &= ~ledge
        better |= ledge
        flat = (value == 0) & (r == 0) & (slope == 0) & (s.value > jnp.finfo(x.dtype).tiny ** 0.5)
    else:
        crossed = lax.sign(r) * lax.sign(s.r) < 0
        better = (lax.abs(r) < lax.abs(s.r)) | (r == s.r) & (r != 0) & (x != s.x)
        better |= s.has(_CROSSED) & ~crossed & (s.r != 0)
        flat = (s.r == 0) & (s.slope == 0) & (lax.abs(r) > 1e6 * jnp.finfo(x.dtype).tiny)
    crossed &= finite & ~first
    moved = finite & better | first
    walled = crossed | ~moved
    if scouting := _scouting(rules, box, s):
        moved &= ~scouting[0] | (r == 0)
        walled = crossed | ~moved & ~scouting[0]
        steady &= ~scouting[0]
    bit = lambda holds, bit: lax.select(holds, jnp.int32(bit), jnp.int32(0))
    kind = bit(crossed, _CROSSED) | bit(~finite, _BROKEN)
    seen = lax.select(walled | first, kind, s.bits(_CROSSED | _BROKEN)) | bit(walled, _WALLED)
    seen |= bit(steady & (x != s.x), _STEADY) | bit(moved, _MOVED) | bit(flat, _FLAT)

    def updated(seen: Array) -> _State:
        decided = s._replace(seen=seen)
        keep = partial(lax.select, decided.has(_MOVED))
        wall = lax.select(decided.has(_WALLED), keep(s.x, x), s.wall)
        best = keep(value, s.value) if rules.minimise else None
        return _State(
            keep(x, s.x), keep(r, s.r), keep(slope, s.slope), best, wall, seen, s.steps + 1
        )

    seen |= bit(_has_ended(rules, box, updated(seen)), _ENDED)
    # The bits pass through the division as the mantissa of a float.
    as_float = lax.bitcast_convert_type(seen | _ONE, jnp.float32)
    return updated(lax.bitcast_convert_type(once(as_float, s.steps), jnp.int32))


def _is_regular(rules: _Rules, s: _State) -> Array:
    x, slope = Vector([s.x]), rules.usable(s.slope)
    aim, floor = rules.tolerance.aim(x), rules.tolerance.floor(x, 0.1)
    allowed = lax.select(s.has(_MOVED), aim.leaves[0], floor.leaves[0])
    return s.has(_STEADY) & (lax.abs(s.r) <= allowed * slope)


def _is_closed(rules: _Rules, s: _State) -> Array:
    return lax.abs(s.wall - s.x) <= 2 * rules.grain(s.x)


def _side(rules: _Rules, box: Box, s: _State) -> Vector | None:
    return box.pressed(Vector([s.x]), Vector([s.r])) if rules.minimise else None


def _broken_start(s: _State) -> Array:
    return s.has(_BROKEN) & lax.ne(s.wall, s.wall)


def _has_ended(rules: _Rules, box: Box, s: _State) -> Array:
    ended = _is_regular(rules, s) | _is_closed(rules, s) | s.has(_FLAT) | _broken_start(s)
    if (side := _side(rules, box, s)) is not None:
        ended |= side.leaves[0] != 0
    return ended


@partial(jax.jit, static_argnums=0, inline=True)
def _verdict(rules: _Rules, box: Box, max_steps: Array, s: _State) -> Outcome:
    x, gap, size = Vector([s.x]), s.wall - s.x, lax.abs(s.r)
    regular, closed, side = _is_regular(rules, s), _is_closed(rules, s), _side(rules, box, s)
    reach = jnp.minimum(10 * rules.tolerance.aim(x).leaves[0], rules.tolerance.steady)
    near = size <= reach * rules.usable(s.slope)
    near &= lax.is_finite(s.slope) & ~s.has(_BROKEN)
    # Newton's step leads away from a pole, and into a root.
    inward = lax.sign(s.r) * lax.sign(s.slope) * gap < 0
    if rules.minimise:
        # At a pole, unlike at a kink, the slope changes by its own size within the bracket.
        kink = size > 1e3 * lax.abs(s.slope * gap)
        found = closed & s.has(_CROSSED) & (near | kink | (s.r == 0)) | s.has(_FLAT)
    else:
        # Zeros are also what underflow leaves, unless the residual rises beside them.
        exact = (s.r == 0) & ((s.slope != 0) | (s.steps <= 3))
        found = closed & (near & inward | exact) | s.has(_FLAT)
    answer = box.clip(Vector([lax.select(regular, s.x - s.r / s.slope, s.x)]))
    if side is not None:
        held = side.leaves[0] != 0
        answer, size = box.pin(answer, side), jnp.where(held, 0, size)
        found, regular = found | regular, held | regular & ~box.touches(answer, side)
    code = lambda status: jnp.int32(status)
    status = lax.select(
        rules.usable(s.slope) < 0, code(Status.WRONG_CURVATURE), code(Status.STALLED)
    )
    status = lax.select(~closed & (s.steps >= max_steps), code(Status.MAX_STEPS), status)
    status = lax.select((found | regular) & ~_broken_start(s), code(Status.CONVERGED), status)
    broken = (status != Status.CONVERGED) & s.has(_BROKEN) & (closed | _broken_start(s))
    status = lax.select(broken, code(Status.NON_FINITE), status)
    trial = Vector([lax.select(closed, s.wall, s.x)])
    return Outcome(answer, side, status, s.steps, size, regular, trial)


def scalar_newton(task: Task, start: Vector) -> Outcome:
    rules, box, (x0,) = _Rules(task.tolerance, task.minimise), task.box, start.leaves

    def evaluate(x: Array) -> tuple[Array, Array, Array]:
        r, matvec, value = task.linearized(Vector([x]))
        return r.leaves[0], matvec(r.full(1)).leaves[0], value

    def advance(s: _State) -> _State:
        x = _trial(rules, box, s)
        s = _after(rules, box, s, x, *evaluate(x))
        if task.report is not None:
            task.report(s.steps, lax.abs(s.r))
        return s

    def going(s: _State) -> Array:
        going = ~s.has(_ENDED) & (s.steps < task.max_steps)
        if task.leash is None:
            return going
        return going & (lax.abs(_trial(rules, box, s) - x0) <= task.leash.leaves[0])

    nan = lax.full_like(x0, jnp.nan)
    first = _State(x0, nan, nan, nan if task.minimise else None, nan, jnp.int32(0), jnp.int32(-1))
    finish = lambda s: _verdict(rules, box, task.max_steps, iterate(going, advance, s))
    if not task.cheap:
        return finish(first)
    x, steps = plain_steps(task.tolerance, rules.usable, evaluate, x0)
    zero = lax.full_like(x0, 0)

    def resume() -> Outcome:
        """The verdict on what the plain steps solved, and a new start for the rest."""
        seen = jnp.int32(_STEADY | _MOVED | _ENDED)
        solved = first._replace(x=x, r=zero, slope=zero + 1, seen=seen, steps=steps)
        return finish(choose(steps < 0, first, solved))

    if not task.crowded:
        return resume()
    converged, regular = jnp.int32(Status.CONVERGED), jnp.ones((), bool)
    success = Outcome(Vector([x]), None, converged, steps, zero, regular, Vector([x]))
    return either(in_any_lane(steps < 0), resume, lambda: success)
