"""The filter line search of the interior-point method, with Wächter and Biegler's constants."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg.reductions import largest
from fdiff._solve.constrained.barrier import Program

# The fraction-to-the-boundary rule: how much of a gap a step may close, until the barrier is low.
MOST_CLOSED = 0.99
# The entries of the filter; the oldest is dropped.
_ENTRIES = 16
# The filter's margin, as a fraction of the violation, and the constant of Armijo's rule.
_MARGIN, _ARMIJO = 1e-5, 1e-6
# Below this violation, a step that promises enough is held to Armijo's rule alone.
_NEARLY_FEASIBLE = 1e-4
# The exponents of the switching condition, which decides whether a step promises enough.
_SLOPE_POWER, _VIOLATION_POWER = 2.3, 1.1
# No step multiplies a violation of at least one by more than this.
_CEILING = 10.0
# Two values count as different only if they differ by this multiple of eps, relatively.
_NOISE = 10
# A first trial moves an unknown by at most this many of its units.
_LONGEST = 100.0
# The trials that halve the step, and the most trials in all. Later ones cut it tenfold.
_HALVINGS, _TRIALS = 6, 14


class Filter(NamedTuple):
    """Pairs of violation and objective. A trial must improve on each pair in one of the two."""

    violations: Array
    values: Array
    ceiling: Array

    @classmethod
    def empty(cls, violation: Array) -> "Filter":
        none = jnp.full(_ENTRIES, jnp.inf, violation.dtype)
        return cls(none, none, _CEILING * jnp.maximum(violation, 1))

    def admits(self, violation: Array, value: Array) -> Array:
        better = (violation < self.violations) | (value < self.values)
        return better.all() & (violation <= self.ceiling)

    def including(self, violation: Array, value: Array) -> "Filter":
        push = lambda entries, new: jnp.concatenate([new[None], entries[:-1]])
        return Filter(push(self.violations, violation), push(self.values, value), self.ceiling)


class Point(NamedTuple):
    x: Array
    gaps: Array
    objective: Array
    # The constraints plus their slacks.
    residual: Array


class Direction(NamedTuple):
    x: Array
    gaps: Array
    y: Array


def to_boundary(values: Array, changes: Array, share: Array | float) -> Array:
    """The longest step, up to one, that uses up no more than `share` of any value."""
    return jnp.where(changes < 0, -share * values / changes, 1).min(initial=1)


class Found(NamedTuple):
    point: Point
    direction: Direction
    length: Array
    accepted: Array
    # Whether Armijo's rule decided, so that the filter need not grow.
    descended: Array
    trials: Array


class Search(NamedTuple):
    """One barrier problem, with the scales of its unknowns, constraints and objective.

    While `restoring`, the objective is half the squared violation, and only Armijo's rule applies.
    """

    program: Program
    unit: Array
    rows: Array
    size: Array
    # A gap's barrier term is `-(log(gap) - damping * gap)`.
    damping: Array
    barrier: Array
    restoring: Array
    # The most of a gap that a step may close.
    share: Array
    eps: float

    def violation(self, at: Point) -> Array:
        return jnp.abs(at.residual / self.rows).sum()

    def value(self, at: Point) -> Array:
        squared = self.size / 2 * ((at.residual / self.rows) ** 2).sum()
        objective = jnp.where(self.restoring, squared, at.objective)
        return objective - self.barrier * (jnp.log(at.gaps) - self.damping * at.gaps).sum()

    def longest(self, at: Point, direction: Direction) -> Array:
        inside = to_boundary(at.gaps, direction.gaps, self.share)
        return jnp.minimum(inside, _LONGEST / largest(direction.x / self.unit))

    def moved(self, at: Point, direction: Direction, length: Array) -> Point:
        program = self.program
        x = jnp.clip(at.x + length * direction.x, program.lower, program.upper)
        c, gaps = program.constraints(x), at.gaps + length * direction.gaps
        # A gap too small for `x` to resolve keeps its updated value. A slack may grow to `-c`.
        grain, (below, above, slack) = _NOISE * self.eps * jnp.abs(x), program.parts(gaps)
        seen = lambda gap, kept: jnp.where(gap > grain, gap, jnp.minimum(kept, grain + (x == 0)))
        parts = seen(x - program.lower, below), seen(program.upper - x, above), jnp.fmax(slack, -c)
        gaps = jnp.where(program.present, jnp.concatenate(parts), 1)
        return Point(x, gaps, program.objective(x), c + parts[2] * program.slack)

    def along(
        self, at: Point, first: Direction, slope: Array, known: Filter, corrected: Callable
    ) -> Found:
        """Backtrack, with one second-order correction. `corrected` maps a residual to a step."""
        violation, value = self.violation(at), self.value(at)
        scale = jnp.where(self.restoring, 0, jnp.abs(at.objective))
        noise = _NOISE * self.eps * (jnp.abs(value) + scale)
        feasible = _NOISE * self.eps * self.rows.size**0.5
        full = self.longest(at, first)

        def judged(new: Point, length: Array) -> tuple[Array, Array]:
            worse, after = self.violation(new), self.value(new)
            promise = length * jnp.maximum(-slope / self.size, 0) ** _SLOPE_POWER
            descends = (violation <= _NEARLY_FEASIBLE) & (promise > violation**_VIOLATION_POWER)
            armijo = after <= value + _ARMIJO * length * jnp.minimum(slope, 0) + noise
            either = worse < (1 - _MARGIN) * violation
            either |= after <= value - _MARGIN * violation * self.size + noise
            admitted = known.admits(worse - feasible, after - noise)
            good = jnp.where(descends, armijo, either) & admitted
            finite = jnp.isfinite(worse) & jnp.isfinite(after) & jnp.isfinite(new.objective)
            return jnp.where(self.restoring, armijo, good) & finite, descends | self.restoring

        def advance(s: Found) -> Found:
            curved = (s.trials == 1) & ~self.restoring & (self.violation(s.point) >= violation)
            halvings = s.trials - (s.trials > 1)
            cut = 0.5 ** jnp.minimum(halvings, _HALVINGS).astype(full.dtype)
            cut *= 0.1 ** jnp.maximum(halvings - _HALVINGS, 0).astype(full.dtype)
            wanted: Any = at.residual + s.point.residual / full - (1 / full - 1) * at.residual
            direction = when(curved, lambda: corrected(wanted), first)
            length = jnp.where(curved, jnp.minimum(self.longest(at, direction), full), full * cut)
            new = self.moved(at, direction, length)
            trials = s.trials + 1 + ((s.trials == 1) & ~curved)
            return Found(new, direction, length, *judged(new, length), trials)

        no = jnp.zeros((), bool)
        going = lambda s: ~s.accepted & (s.trials < _TRIALS)
        end = iterate(going, advance, Found(at, first, full, no, no, jnp.int32(0)))
        return end._replace(point=choose(end.accepted, end.point, at))

    def narrowed(self, known: Filter, at: Point, found: Found) -> Filter:
        violation = self.violation(at)
        pair = (1 - _MARGIN) * violation, self.value(at) - _MARGIN * violation * self.size
        return choose(found.accepted & ~found.descended, known.including(*pair), known)
