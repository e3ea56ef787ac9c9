"""One unknown: Newton's method, kept inside a bracket once it has one.

Nested solves run this very often, and their compile time multiplies with the copies of `f`. So
there is one small loop, whose evaluation also estimates the rounding error. The previous iterate
serves as the certificate's probe. If it is unsuitable, the loop ends by evaluating extra probes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, together, when, where_needed
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.vector import Vector, nonzero, underflow
from fdiff._solve import certificate, sampling
from fdiff._solve.certificate import HASTY, NESTED, REACH, SCALAR, Certificate, Effort, Evidence
from fdiff._solve.job import Job, failed, status_of
from fdiff._solve.plateau import is_lowest
from fdiff._solve.problem import Box
from fdiff._solve.solution import Solution
from fdiff._solve.tolerance import NEGLIGIBLE, PLAIN_STEPS, ROUNDINGS, ZERO, Tolerance
from fdiff._tracing.closures import stage

# The longest step, relative to `1 + |x|`. The second number limits a Newton step, as a fraction of
# the distance to the bracket's end or of the previous step.
_LONGEST, _INSIDE = 100, 0.9
# `_State.phase`: the search, a probe near its end, and a probe one tolerance away on each side.
_SEARCH, _NEAR, _LEFT, _RIGHT, _OVER = range(5)
# The mask of the three low bits of `_State.flags`, which hold the phase.
_PHASE = 7
# The other bits of `flags`, in order: the last trial was better; it set the wall; the residual
# changes sign between the best point and the wall; Newton steps are shrinking; the residual is
# clearly negative, or positive, on the left; the same on the right; and it is clearly smaller to
# one side, as near a pole.
_MOVED, _WALLED, _CROSSED, _SHRINKS, _LEFT_BELOW, _LEFT_ABOVE, _BELOW, _ABOVE, _PEAK = (
    8 << k for k in range(9)
)


class Point(NamedTuple):
    x: Array
    r: Array
    slope: Array
    # The typical error of `r`.
    noise: Array
    value: Any  # None for a root.


class _Rules(NamedTuple):
    """The settings that the solves of a nest share, so that their logic is traced once."""

    tolerance: Tolerance
    minimise: bool
    effort: Effort
    # Whether it may move on from a maximum or an inflection. Not if the user's method found it.
    roams: bool = True

    def grain(self, x: Array, x0: Array) -> Array:
        """The distance below which `x` is not resolved."""
        eps = self.tolerance.eps
        return 2 * eps * lax.abs(x) + _least(x0) * eps**0.5

    def clearance(self, at: Point) -> Array:
        """The least change in the residual between a point and its probe.

        An inner construct's estimate of its error is erratic. Its change must not pass for an error
        of the slope, so in a nest the probe is further away.
        """
        nested = self.effort == NESTED
        return REACH * (lax.abs(at.r) + at.noise / (self.tolerance.derivative if nested else 1))

    def usable(self, slope: Array) -> Array:
        """The slope's magnitude, or a non-positive number if the Newton step is unusable."""
        return slope if self.minimise else lax.abs(slope)

    def is_finite(self, at: Point) -> Array:
        """For a minimum, an infinite gradient is allowed, since it may point into a bound."""
        return lax.is_finite(at.value) & (at.r == at.r) if self.minimise else lax.is_finite(at.r)


def _least(x0: Array) -> Array:
    return NEGLIGIBLE * nonzero(lax.abs(x0))


def _clip(box: Box, x: Array) -> Array:
    return box.clip(Vector([x])).leaves[0]


def _side(rules: _Rules, box: Box, at: Point) -> Array | None:
    side = box.pressed(Vector([at.x]), Vector([at.r])) if rules.minimise else None
    return None if side is None else side.leaves[0]


class _State(NamedTuple):
    # The best point so far, and the other of the last two.
    at: Point
    other: Point
    # The bracket's far end, beyond which the search does not look; NaN while there is none.
    wall: Array
    flags: Array
    steps: Array

    def has(self, bits: int) -> Array:
        return self.flags & bits != 0

    @property
    def phase(self) -> Array:
        return self.flags & _PHASE


def _bit(holds: Array, bit: int) -> Array:
    return lax.select(holds, jnp.int32(bit), jnp.int32(0))


@partial(jax.jit, static_argnums=0)
def _trial(rules: _Rules, box: Box, x0: Array, s: _State) -> Array:
    """The next point to evaluate: a Newton step, or else a step downhill; a bisection where that
    would leave the bracket; or, after the search, a probe."""
    at = s.at
    unit, gap, crossed = lax.abs(at.x) + 1, s.wall - at.x, s.has(_CROSSED)
    downhill = lax.select(at.r > 0, -unit, unit)
    step = lax.select((rules.usable(at.slope) > 0) & (at.r != 0), -at.r / at.slope, downhill)
    step = lax.clamp(-_LONGEST * unit, step, _LONGEST * unit)
    towards = lax.sign(step) * gap
    bisect = (towards > 0) & (lax.abs(step) > _INSIDE * towards) | (towards < 0) & crossed
    step = lax.select(bisect & ~(crossed & s.has(_SHRINKS)), gap / 2, step)
    width = _width(rules, x0, at)
    step = lax.select_n(s.phase, step, _behind(rules, box, at), -width, width)
    trial = _clip(box, at.x + step)
    if scouting := _scouting(rules, box, s):
        trial = jnp.where(scouting[0], scouting[1], trial)
    return once(lax.select(s.steps < 0, at.x, trial), s.steps)


def _scouting(rules: _Rules, box: Box, s: _State) -> tuple | None:
    """Whether the next trial only looks at a bound for a change of sign, and that bound."""
    if rules.minimise or box.lower is None or box.upper is None:
        return None
    end = jnp.where(s.steps == 0, box.lower.leaves[0], box.upper.leaves[0])
    early = (s.steps >= 0) & (s.steps < 2) & (s.phase == _SEARCH)
    return early & lax.is_finite(end) & ~s.has(_CROSSED), end


def _behind(rules: _Rules, box: Box, at: Point) -> Array:
    """The offset to the probe. It points away from the root, because on the far side of a multiple
    root the slope could be the same again."""
    offset = rules.clearance(at) / lax.select(at.r < 0, -at.slope, at.slope)
    offset = lax.select(lax.is_finite(offset), offset, lax.full_like(offset, 0))
    return offset if box.absent else jnp.where(_clip(box, at.x + offset) == at.x, -offset, offset)


def _width(rules: _Rules, x0: Array, at: Point) -> Array:
    """The distance from `x` within which a sign change proves a solution. Where `f` underflows, as
    it does around a multiple root at zero, the scale is taken from the start."""
    faint = at.noise < underflow(x0.dtype)
    unit = lax.select(faint, jnp.maximum(lax.abs(x0), 1), _least(x0) * (4 * ROUNDINGS / ZERO))
    return rules.tolerance.floor(at.x, unit) / 2


@partial(jax.jit, static_argnums=0)
def _after(rules: _Rules, box: Box, x0: Array, most: Array, s: _State, new: Point) -> _State:
    """The state after a trial."""
    # A slope that has overflowed would make any residual look like rounding.
    known = lambda v: lax.select(lax.abs(v) == jnp.inf, lax.full_like(v, 0), v)
    new = new._replace(slope=known(new.slope), noise=once(known(new.noise), s.steps))
    searched, flanked = _searched(rules, box, x0, most, s, new), _flanked(rules, box, most, s, new)
    flags = once(lax.select(s.phase <= _NEAR, searched, flanked), s.steps)
    decided, other = s._replace(flags=flags), choose(s.phase <= _NEAR, new, s.other)
    at, other = choose(decided.has(_MOVED), (new, s.at), (s.at, other))
    wall = lax.select(decided.has(_WALLED), other.x, s.wall)
    other = other._replace(value=s.other.value)
    return _State(at, other, wall, flags, s.steps + ((s.phase == _SEARCH) | decided.has(_MOVED)))


def _searched(rules: _Rules, box: Box, x0: Array, most: Array, s: _State, new: Point) -> Array:
    old, first, tolerance, finite = s.at, s.steps < 0, rules.tolerance, rules.is_finite(new)
    span, slope = new.x - old.x, rules.usable(new.slope)
    crossed = finite & (lax.sign(new.r) * lax.sign(-span if rules.minimise else old.r) < 0)
    shrinks = lax.abs(new.r) < _INSIDE * lax.abs(span) * slope
    steady = lax.abs(new.slope - old.slope) < tolerance.near * slope
    if rules.minimise:
        # Near the minimum the change in value drowns in noise, and the gradient decides.
        better = (new.value <= old.value) | steady & shrinks
    else:
        shrinks &= (new.slope > 0) == (old.slope > 0)
        better = (lax.abs(new.r) <= lax.abs(old.r)) | shrinks | s.has(_CROSSED) & ~crossed
    moved = finite & better & (s.phase == _SEARCH) | first
    walled = (crossed | ~moved) & (s.phase == _SEARCH)
    if scouting := _scouting(rules, box, s):
        moved &= ~scouting[0] | (new.r == 0)
        walled &= crossed | ~scouting[0]
    at = choose(moved, new, old)
    size, slope, grain = lax.abs(at.r), rules.usable(at.slope), rules.grain(at.x, x0)
    # A trial that fails although the slope is steady has met noise that the jaxpr does not show.
    enough = lax.select(moved, tolerance.aim(at.x, _least(x0)), tolerance.floor(at.x, 1.0))
    arrived = (size <= at.noise + grain * lax.abs(slope)) & ((slope >= 0) | (not rules.roams))
    arrived |= steady & (size <= enough * slope)
    # The other point can serve as the probe if it is far enough and the residual fits the slopes.
    telling = rules.clearance(at) <= 2 * lax.abs(span) * slope
    telling &= lax.abs(new.r - old.r - span * (new.slope + old.slope) / 2) <= enough * slope
    gap = lax.select(walled, span, s.wall - at.x)
    ended = arrived | (lax.abs(gap) <= 2 * grain) | (s.steps + 1 >= most)
    if not box.absent:  # The step may lead out of the box.
        ended |= (span == 0) & (s.steps > 1)
    over = arrived & steady & (telling | (s.phase == _NEAR)) | first & ~finite
    if (side := _side(rules, box, at)) is not None:
        over |= side != 0
    phase = lax.select(over, jnp.int32(_OVER), s.phase + (ended | (s.phase == _NEAR)))
    crossed = lax.select(walled, crossed, s.has(_CROSSED))
    flags = _bit(moved, _MOVED) | _bit(walled, _WALLED) | _bit(crossed, _CROSSED)
    return phase | flags | _bit(moved & shrinks, _SHRINKS)


def _flanked(rules: _Rules, box: Box, most: Array, s: _State, new: Point) -> Array:
    """The flags after a probe to the left or the right."""
    at, left = s.at, s.phase == _LEFT
    # At a pole or a jump, the residual is no smaller between the two sides than on them.
    bar = rules.effort.margin * new.noise + (0 if rules.minimise else 2 * lax.abs(at.r))
    if rules.minimise:  # Beside a pole, the slope falls off at least as fast as a logarithm's.
        falls = -new.slope * lax.abs(new.x - at.x) > _INSIDE * lax.abs(new.r)
        bar = jnp.where(falls & ((new.r < 0) == left), jnp.inf, bar)
    below, above = new.r < -bar, new.r > bar
    if rules.minimise and not box.absent:
        below, above = choose(new.x == at.x, (left, ~left), (below, above))
    signs = _bit(below, _LEFT_BELOW) | _bit(above, _LEFT_ABOVE)
    flags = (s.flags & ~(_MOVED | _WALLED)) + 1 | lax.select(left, signs, signs << 2)
    flags |= _bit(lax.abs(at.r) > 2 * lax.abs(new.r) + rules.effort.margin * new.noise, _PEAK)
    if not (rules.minimise and rules.roams):
        return flags
    # At an inflection, resume the search downhill.
    onward = lax.select(left, above, below) & (s.steps < most) & (new.value <= at.value)
    return lax.select(onward, jnp.int32(_MOVED | _WALLED), flags)


def _certify(rules: _Rules, x0: Array, at: Point, probe: Point) -> Certificate:
    span, inverse = probe.x - at.x, 1 / at.slope
    step, drift, nearness = -at.r * inverse, at.noise * lax.abs(inverse), 1 / lax.abs(span)
    # Noise that grows with the distance is an error of the slope itself.
    blur = lax.abs((probe.noise - at.noise) * inverse) * nearness
    bend, share = probe.slope * inverse - 1, (lax.abs(step) + drift) * nearness
    change = lax.abs(bend)
    sound = (share <= 2 / REACH) & (rules.usable(at.slope) > 0)
    seen = Evidence(
        step=step,
        x=at.x + step,
        drift=drift,
        miss=(probe.r - at.r) * inverse - span * (1 + bend / 2),
        unit=lax.abs(at.x) + _least(x0) * (1 / ZERO),
        widest=jnp.maximum(lax.abs(x0), 1),
        variation=jnp.where(sound, change + blur, jnp.inf),
        sensitivity=change * share * 2 + blur,
        condition=1 + blur * (1 / rules.tolerance.eps),
    )
    return certificate.judge(seen, rules.tolerance, rules.effort.margin)


@partial(jax.jit, static_argnums=(0, 1))
def _ending(rules: _Rules, isolated: bool, box: Box, x0: Array, most: Array, s: _State) -> Solution:
    at, other = s.at, s.other
    verdict, size, grain = _certify(rules, x0, at, other), lax.abs(at.r), rules.grain(at.x, x0)
    grade = once(verdict.converged.astype(jnp.int32) + verdict.regular, s.steps)
    verdict = verdict._replace(converged=grade > 0, regular=grade > 1)
    enclosed = s.has(_LEFT_BELOW) & s.has(_ABOVE)
    enclosed |= s.has(_LEFT_ABOVE) & s.has(_BELOW) & (not rules.minimise)
    convex = ~s.has(_LEFT_ABOVE | _BELOW) & ~(at.slope < 0) | (not rules.minimise)
    met = (size <= ROUNDINGS * (at.noise + grain * lax.abs(at.slope))) & ~s.has(_PEAK)
    converged = verdict.converged | enclosed | met & convex & (not isolated)
    x = _clip(box, lax.select(verdict.converged, verdict.x, at.x))
    error = jnp.where(verdict.isolated, verdict.error, jnp.inf)
    error = lax.select(enclosed & ~verdict.converged, _width(rules, x0, at), error)
    regular, touches, finite = verdict.regular, None, rules.is_finite(at)
    if (side := _side(rules, box, at)) is not None:
        held, touches = side != 0, (side != 0) & (size <= at.noise) & (size < jnp.inf)
        converged, regular = converged | held, regular | held
        x, error, size = choose(held, (at.x, x * 0, x * 0), (x, error, size))
    broken = ~s.has(_CROSSED) & (lax.abs(s.wall - at.x) <= 2 * grain) & ~lax.is_finite(other.r)
    status = status_of(
        converged=converged & finite,
        singular=met & ~verdict.isolated,
        convex=convex | ~met,
        finite=finite & ~broken,
        out_of_steps=(s.steps >= most) & ~met,
    )
    accuracy = jnp.where(verdict.isolated, verdict.accuracy, jnp.inf)
    parts = regular, s.steps, size, lax.select(broken, other.x, at.x), error, accuracy, side
    return Solution(x, converged & finite, status, *parts, touches=touches)


def _evaluator(job: Job, draws: int) -> Callable[[Array], Point]:
    problem = job.problem

    def condition(x: Array) -> tuple[Array, Any]:
        r, value = problem.evaluate(Vector([x]))
        return r.leaves[0], value if problem.minimises else None

    sample = sampling.scalar_sampler(problem, stage(condition, job.start.leaves[0]), draws)
    return lambda x: Point(x, *sample(x))


def _guarded(job: Job) -> Solution:
    effort, box = NESTED if job.is_nest else SCALAR, job.problem.box
    rules = _Rules(job.tolerance, job.problem.minimises, effort, job.radius is None)
    (x0,), (start,), evaluate = job.origin.leaves, job.start.leaves, _evaluator(job, effort.draws)

    def advance(s: _State) -> _State:
        x, most = _trial(rules, box, x0, s), job.max_steps
        if job.radius is not None:
            reach = job.radius.leaves[0]
            x, most = jnp.clip(x, start - reach, start + reach), jnp.minimum(most, PLAIN_STEPS)
        s = _after(rules, box, x0, most, s, evaluate(x))
        job.report(s.steps, s.at.r)
        return s

    nan = lax.full_like(start, jnp.nan)
    at = Point(start, nan, nan, nan, nan if rules.minimise else None)
    first = _State(at, at, nan, jnp.int32(_SEARCH), jnp.int32(-1))
    end = iterate(lambda s: s.phase < _OVER, advance, first)
    found = _ending(rules, job.isolated, box, x0, job.max_steps, end)
    if not job.lowest:
        return found
    x, proved = Vector([found.z]), found.error < jnp.inf
    lowest = when(found.converged & ~proved, lambda: is_lowest(job, x, x.full(1)), proved)
    return failed(found, ~lowest, Status.SINGULAR)


def _plain(job: Job) -> tuple[Array, Array]:
    """Undamped Newton steps for as long as they converge, in a loop with minimal state."""
    problem, tolerance, (start,) = job.problem, job.tolerance, job.start.leaves

    def evaluate(x: Array) -> tuple[Array, Array, Array]:
        r, matvec, value = problem.linearized(problem.evaluate, Vector([x]))
        return r.leaves[0], matvec(r.full(1)).leaves[0], value

    def advance(state: tuple) -> tuple:
        x, last, before, steps, turns = state
        r, slope, value = evaluate(x)
        longest = lax.min(_INSIDE * last, _LONGEST * (lax.abs(x) + 1))
        sound = lax.abs(r) < longest * slope * sign
        if problem.minimises:
            sound &= (value <= before) | (lax.abs(r) < tolerance.near * last * slope)
        # The new state all derives from this one division, so XLA can update it in place.
        step = jnp.where(sound, -r, 0) / jnp.where(sound, slope, 1)
        x, size = x + step, lax.abs(step)
        # Leave the last step to the certificate. It is about this one times its ratio squared.
        aim = jnp.minimum(tolerance.aim(x, 0.0), tolerance.near**2 * lax.abs(x))
        going = (REACH * size * (size / last) ** 2 > aim) | (turns == 0)
        return x, size * going, value, steps + sound, turns + 1

    sign = 1 if problem.minimises else lax.sign(evaluate(start)[1])
    endless, none = lax.full_like(start, jnp.inf), jnp.int32(0)
    going = lambda state: (state[1] > 0) & (state[4] < jnp.minimum(PLAIN_STEPS, job.max_steps))
    x, _, _, steps, _ = together(going, advance, (start, endless, endless, none, none))
    return x, steps


def _hasty(job: Job) -> Solution:
    """Undamped Newton and the certificate. The lanes that it rejects get the full search."""
    rules, (x0,) = _Rules(job.tolerance, job.problem.minimises, HASTY), job.origin.leaves
    x, steps = _plain(job)
    evaluate = _evaluator(job, HASTY.draws)
    at = evaluate(x)
    verdict = _certify(rules, x0, at, evaluate(x + _behind(rules, Box(), at)))
    # A longer last step is within the tolerance, but short of the whole search's accuracy.
    yes = verdict.regular & (lax.abs(verdict.x - x) <= job.tolerance.aim(x, lax.abs(x0)))
    status = jnp.int32(Status.CONVERGED)
    parts = yes, steps, lax.abs(at.r), x, verdict.error, verdict.accuracy
    return where_needed(~yes, _guarded, job, Solution(verdict.x, yes, status, *parts))


def scalar(job: Job) -> Solution:
    hasty = job.wide and job.problem.box.absent and job.radius is None and not job.is_nest
    end = (_hasty if hasty else _guarded)(job)
    one = lambda x: None if x is None else Vector([x])
    vectors: dict = {key: one(getattr(end, key)) for key in ("z", "side", "trial", "error")}
    return end._replace(singular=jnp.zeros_like(end.regular), **vectors)
