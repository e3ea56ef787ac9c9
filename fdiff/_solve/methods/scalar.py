"""Newton's method in one unknown, kept inside a bracket once it has one.

Nests and batches run this loop very often, and XLA compiles a loop as one kernel only while it is
small. So it carries as little as it can, and the evidence is read from the state afterwards.

Each trial is a probe of the point that it was made from. Singular roots and kinks never show a
steady slope; they are enclosed when the bracket closes on them.
"""

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, in_any_lane
from fdiff._device.mesh import either, iterate
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import equations
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.plain import ABRUPT, INSIDE, LONGEST, is_last, plain_steps
from fdiff._solve.problem import Box
from fdiff._solve.task import Outcome, Task
from fdiff._solve.verdict import NEGLIGIBLE, ROUNDINGS, Evidence, Tolerance

# A function of more equations than this costs more than the safeguards, so `plain` gains nothing.
_SHORT = 100
# At a kink the slope jumps by this many times what curvature explains. At a pole it does not.
_JUMP = 1e3
# A residual this many times the least float is no remnant of underflow.
_NO_UNDERFLOW = 1e6
# A residual that is zero only after this many long steps has faded away.
_FADING = 16

# Between two of Newton's steps to a multiple root, the slope changes by at least twice this share.
_COLLAPSE = 0.5

# The bits of `_State.seen`.
_CROSSED = 1  # The residual changes sign between `x` and `wall`.
_BROKEN = 2  # The function is not finite at `wall`.
_REGULAR = 4  # The slope held steady over the last trial, and Newton's step is small enough.
_MOVED = 8  # The last trial was better, and is now `x`.
_FLAT = 16  # All is zero at `x`, and not by underflow: a double root, or a hinge loss's floor.
_WALLED = 32  # The last trial set the wall.
_ENDED = 64
_SINGULAR = 128  # The slope has collapsed within a few grains, or on the verge of underflow.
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

    @property
    def is_ledge(self) -> Array:
        return (self.r == 0) & (self.slope == 0)


class _Rules(NamedTuple):
    """The settings that the solves of a nest share, so that their logic is traced once."""

    tolerance: Tolerance
    minimise: bool

    def grain(self, x: Array, least: Array) -> Array:
        """The shortest step, and half the width at which a bracket is closed."""
        eps, tiny = self.tolerance.eps, float(jnp.finfo(x.dtype).tiny)
        return 4 * eps * lax.abs(x) + jnp.maximum(least * eps**0.5, tiny / eps)

    def stride(self, x: Array, least: Array) -> Array:
        """The first step away from a residual of exactly zero, which rounding may make wide."""
        return self.tolerance.eps**0.5 * lax.abs(x) + self.grain(x, least)

    def usable(self, slope: Array) -> Array:
        """The size of the slope, or not above zero where Newton's step would lead astray."""
        return slope if self.minimise else lax.abs(slope)


def _least(start: Array) -> Array:
    return nonzero(lax.abs(start)) * NEGLIGIBLE


def _clip(box: Box, x: Array) -> Array:
    return box.clip(Vector([x])).leaves[0]


def _scouting(rules: _Rules, box: Box, s: _State) -> tuple[Array, Array] | None:
    """Whether the next trial only looks at a bound for a change of sign, and that bound."""
    if rules.minimise or box.lower is None or box.upper is None:
        return None
    end = jnp.where(s.steps == 0, box.lower.leaves[0], box.upper.leaves[0])
    return (s.steps >= 0) & (s.steps < 2) & lax.is_finite(end) & ~s.has(_CROSSED), end


@partial(jax.jit, static_argnums=0)
def _trial(rules: _Rules, box: Box, least: Array, s: _State) -> Array:
    unit, gap, grain = lax.abs(s.x) + 1, s.wall - s.x, rules.grain(s.x, least)
    downhill = lax.select(s.r > 0, -unit, unit)
    step = lax.select(rules.usable(s.slope) > 0, -s.r / s.slope, downhill)
    step = lax.clamp(-LONGEST * unit, step, LONGEST * unit)
    lost = lax.abs(step) <= grain / 2
    # A start beside a multiple root could find an equal slope a grain away, on its other side.
    wary = (s.r == 0) | (s.steps == 0) | ~s.has(_MOVED)
    short = lax.select(wary & (s.slope != 0), rules.stride(s.x, least), grain)
    ledge = s.is_ledge
    if rules.minimise:  # The step back from a ledge must cross it, not land on it again.
        short = lax.select(ledge, grain / 2, short)
    step = lax.select(lost | ledge, lax.select(step < 0, -short, short), step)
    towards = lax.sign(step) * gap
    bisect = (towards > 0) & (lax.abs(step) > INSIDE * towards) | (towards < 0) & s.has(_CROSSED)
    step = lax.select(bisect, gap / 2, step)
    trial = s.x + step
    if not box.absent:
        # A step that only looks around may as well look the other way.
        blocked = (_clip(box, trial) == s.x) & (lost | (s.r == 0))
        trial = _clip(box, lax.select(blocked, s.x - step, trial))
    if scouting := _scouting(rules, box, s):
        trial = jnp.where(*scouting, trial)
    return once(lax.select(s.steps < 0, s.x, trial), s.steps)


@partial(jax.jit, static_argnums=0)
def _after(
    rules: _Rules, box: Box, least: Array, s: _State, x: Array, r: Array, slope: Array, value: Array
) -> _State:
    """The state after a trial at `x`."""
    first, finite, tolerance = s.steps < 0, lax.is_finite(r), rules.tolerance
    bend = lax.abs(s.slope / slope - 1)
    steady = (bend < tolerance.near) & (rules.usable(slope) > 0)
    # Equal slopes may be chance if the trial was far, and mean nothing if it fell short of the
    # error. Then the residual must also have changed as the slope says.
    span, expected = lax.abs(x - s.x), slope * (x - s.x)
    linear = (span < tolerance.near) & (bend <= span / tolerance.near + ROUNDINGS * tolerance.eps)
    short = (span < tolerance.near * lax.abs(x)) | linear
    telling = lax.select(s.r == 0, span > rules.stride(s.x, least) / 1.5, short)
    steady &= 2 * lax.abs(expected) >= lax.min(lax.abs(r), lax.abs(s.r))
    # Across a pole the slopes are equal too, but the residual moves against them.
    telling &= lax.sign(r - s.r) * lax.sign(expected) >= 0
    # Far out, a wavy function's slopes agree by chance, over a span that it has not followed.
    telling &= (lax.abs(expected) <= 4 * (lax.abs(r) + lax.abs(s.r))) | (r == s.r) | (s.r == 0)
    steady &= telling | (lax.abs(r - s.r - expected) < lax.abs(expected) / 2)
    # A multiple root ends by looking regular: its slopes match on both sides, or it underflows.
    limits = jnp.finfo(x.dtype)
    underflows = lax.max(lax.abs(r), lax.abs(s.r)) < limits.tiny / limits.eps
    finest = (span <= ROUNDINGS * rules.grain(s.x, least)) | underflows
    singular = (bend > _COLLAPSE) & finest & (r != 0) | s.has(_SINGULAR)
    if rules.minimise:
        finite = lax.is_finite(value) & (finite if box.absent else ~lax.ne(r, r))
        crossed = lax.sign(r) * (x - s.x) > 0
        # Near the minimum the change in value drowns in noise, and the gradient decides.
        better = (value <= s.value) | steady & (lax.abs(r) < lax.abs(s.r) / 2)
        # Where slope and curvature both vanish, only coming back tells a minimum from a ledge.
        ledge = s.is_ledge
        crossed &= ~ledge
        better |= ledge
        flat = (value == 0) & (r == 0) & (slope == 0) & (s.value > jnp.finfo(x.dtype).tiny ** 0.5)
    else:
        crossed = lax.sign(r) * lax.sign(s.r) < 0
        better = (lax.abs(r) < lax.abs(s.r)) | (r == s.r) & (r != 0) & (x != s.x)
        # A step that was cut too short to show in the residual is taken on the slope's word.
        rounding = ROUNDINGS * tolerance.eps * lax.abs(r)
        better |= (lax.abs(r - s.r) + lax.abs(expected) < rounding) & (span > lax.abs(s.x))
        better |= s.has(_CROSSED) & ~crossed & (s.r != 0)
        flat = s.is_ledge & (lax.abs(r) > _NO_UNDERFLOW * jnp.finfo(x.dtype).tiny)
    # Newton's steps gain a factor of e on an exponential, and never shrink, until it underflows.
    long = lax.is_finite(s.r / s.slope) & (lax.abs(s.r / s.slope) > tolerance.loose * lax.abs(x))
    faint = (s.steps > _FADING) | (lax.abs(s.r) < jnp.finfo(x.dtype).tiny ** 0.75)
    nears_zero = (lax.abs(x) < lax.abs(s.x)) & (lax.abs(x) < least * (tolerance.near / NEGLIGIBLE))
    foreseen = (bend < tolerance.near) & (2 * lax.abs(expected) >= lax.abs(s.r))
    finite &= ~((r == 0) & long & faint & ~foreseen & ~nears_zero)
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
    seen |= bit(singular, _SINGULAR)
    # A trial that fails although the slope is steady has met the noise of `f`.
    noisy = lax.abs(s.r / s.slope) <= tolerance.floor(Vector([s.x]), 1.0).leaves[0]
    small = lax.select(moved, is_last(tolerance, x, least, lax.abs(r / slope), bend), noisy)
    seen |= (
        bit(steady & small & finite & (x != s.x), _REGULAR) | bit(moved, _MOVED) | bit(flat, _FLAT)
    )

    def updated(seen: Array) -> _State:
        decided = s._replace(seen=seen)
        keep = partial(lax.select, decided.has(_MOVED))
        wall = lax.select(decided.has(_WALLED), keep(s.x, x), s.wall)
        best = keep(value, s.value) if rules.minimise else None
        return _State(
            keep(x, s.x), keep(r, s.r), keep(slope, s.slope), best, wall, seen, s.steps + 1
        )

    seen |= bit(_has_ended(rules, box, least, updated(seen)), _ENDED)
    # The bits pass through the division as the mantissa of a float.
    as_float = lax.bitcast_convert_type(seen | _ONE, jnp.float32)
    return updated(lax.bitcast_convert_type(once(as_float, s.steps), jnp.int32))


def _is_closed(rules: _Rules, least: Array, s: _State) -> Array:
    return lax.abs(s.wall - s.x) <= 2 * rules.grain(s.x, least)


def _side(rules: _Rules, box: Box, s: _State) -> Vector | None:
    return box.pressed(Vector([s.x]), Vector([s.r])) if rules.minimise else None


def _broken_start(s: _State) -> Array:
    return s.has(_BROKEN) & lax.ne(s.wall, s.wall)


def _has_ended(rules: _Rules, box: Box, least: Array, s: _State) -> Array:
    ended = s.has(_REGULAR | _FLAT) | _is_closed(rules, least, s) | _broken_start(s)
    if (side := _side(rules, box, s)) is not None:
        ended |= side.leaves[0] != 0
    return ended


@partial(jax.jit, static_argnums=0)
def _outcome(rules: _Rules, box: Box, x0: Array, max_steps: Array, s: _State) -> Outcome:
    least = _least(x0)
    tolerance, gap, size, step = rules.tolerance, s.wall - s.x, lax.abs(s.r), s.r / s.slope
    regular, closed, side = s.has(_REGULAR), _is_closed(rules, least, s), _side(rules, box, s)
    reach = jnp.minimum(tolerance.floor(Vector([s.x]), lax.abs(x0)).leaves[0], tolerance.near)
    near = (size <= reach * rules.usable(s.slope)) & lax.is_finite(s.slope) & ~s.has(_BROKEN)
    if rules.minimise:
        kink = size > _JUMP * lax.abs(s.slope * gap)
        enclosed = s.has(_CROSSED) & (near | kink | (s.r == 0))
    else:
        # Newton's step leads away from a pole, and into a root.
        inward = lax.sign(s.r) * lax.sign(s.slope) * gap < 0
        unfaded = (s.slope != 0) | (s.steps <= ABRUPT) | s.has(_CROSSED)
        enclosed = near & inward | (s.r == 0) & unfaded
    enclosed = (closed & enclosed | s.has(_FLAT)) & ~_broken_start(s)
    x = box.clip(Vector([lax.select(regular, s.x - step, s.x)]))
    error = lax.abs(step) * jnp.where(regular & s.has(_MOVED), tolerance.near, 1)
    error = lax.select(enclosed & ~regular, jnp.fmin(lax.abs(gap), rules.grain(s.x, least)), error)
    if not rules.minimise:
        error = jnp.where(closed & ~inward & ~enclosed & ~regular, jnp.inf, error)
    singular = s.has(_SINGULAR)
    if side is not None:
        held = (side.leaves[0] != 0) & ~_broken_start(s)
        x, regular, singular = box.pin(x, side), regular | held, singular & ~held
        size, error = jnp.where(held, 0, size), jnp.where(held, 0, error)
    bend = jnp.where(regular, 0, jnp.inf).astype(s.x.dtype)
    sensitivity = jnp.where(singular, jnp.inf, bend)
    seen = Evidence(
        x,
        abs(x) + least / tolerance.eps**0.5,
        abs(x),
        Vector([error]).at_least(abs(x) * (tolerance.eps / 2)),
        lax.full_like(bend, 1),
        bend,
        bend,
        sensitivity,
        enclosed,
        jnp.zeros_like(enclosed),
        regular | enclosed | ~(rules.usable(s.slope) < 0),
        ~(s.has(_BROKEN) & (closed | _broken_start(s))),
        ~closed & (s.steps >= max_steps),
    )
    return Outcome(seen, side, s.steps, size, Vector([lax.select(closed, s.wall, s.x)]))


def _is_short(task: Task) -> bool:
    """A second loop doubles the compile time of each level, so only one inner solve is afforded."""
    found = list(islice(equations(task.problem.f.program.jaxpr), _SHORT + 1))
    return len(found) <= _SHORT and sum(e.primitive is construct_p for e in found) <= 1


def scalar(task: Task, start: Vector) -> Outcome:
    rules, box, (x0,) = _Rules(task.tolerance, task.minimise), task.box, start.leaves
    least = _least(x0)

    def evaluate(x: Array) -> tuple[Array, Array, Array]:
        residual, matvec, value = task.problem.linearized(task.evaluate, Vector([x]))
        r, slope = residual.leaves[0], matvec(residual.full(1)).leaves[0]
        if task.problem.is_fixed_point:
            # `x - f(x)` is also zero where `f` moves `x` by less than a rounding, as a slow drift
            # does. A sliver of a rounding leaves a true fixed point unmoved, and exposes a drift.
            eps = jnp.finfo(x.dtype).eps
            r = jnp.where((r == 0) & (x != x0), x * (eps / 16), r)
            slope = jnp.where(lax.abs(slope) < ROUNDINGS**2 * eps, 0, slope)
        return r, slope, value

    def advance(s: _State) -> _State:
        x = _trial(rules, box, least, s)
        s = _after(rules, box, least, s, x, *evaluate(x))
        task.progress(s.steps, Vector([s.r]))
        return s

    def going(s: _State) -> Array:
        going = ~s.has(_ENDED) & (s.steps < task.max_steps)
        if task.radius is None:
            return going
        return going & (lax.abs(_trial(rules, box, least, s) - x0) <= task.radius.leaves[0])

    nan = lax.full_like(x0, jnp.nan)
    first = _State(x0, nan, nan, nan if task.minimise else None, nan, jnp.int32(0), jnp.int32(-1))
    outcome = partial(_outcome, rules, box, x0, task.max_steps)
    if not task.wide or task.finishing or task.report or not box.absent or not _is_short(task):
        return outcome(iterate(going, advance, first))
    x, steps = plain_steps(task, evaluate, x0, least)
    zero, seen = lax.full_like(x0, 0), jnp.int32(_REGULAR | _MOVED | _ENDED)
    solved = first._replace(x=x, r=zero, slope=zero + 1, seen=seen, steps=steps)
    rest = lambda: iterate(going, advance, choose(steps < 0, first, solved))
    return outcome(either(in_any_lane(steps < 0), rest, lambda: solved))
