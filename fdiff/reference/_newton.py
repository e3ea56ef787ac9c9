"""Newton's method with a line search, for roots and for minima. It finds values only."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from fdiff._errors import ConvergenceError, NotDifferentiableError, Status
from fdiff.reference import _linear
from fdiff.reference._linear import Matrix, Vector, apply, dot, largest, scaled, transposed
from fdiff.reference._plain import Number, is_finite
from fdiff.reference._tags import Forward, Perturbed, one_like, plain

# Over a Newton step towards a multiple root, the Jacobian changes by a half or more.
_LINEAR = 0.25


class SingularError(NotDifferentiableError):
    """A solve has a value and no derivative."""


class _Blind(Forward):
    """A tag that drops all older perturbations from whatever it touches.

    The function being solved may close over perturbed numbers, and the search has no use for
    their derivatives. Carrying them along would multiply its cost by 9 at each level of nesting.
    """

    def peel(self, x: Number) -> Number:
        return plain(super().peel(x)) if isinstance(x, Perturbed) else x


@dataclass(frozen=True)
class Point:
    """What is known at `x`. A smaller `merit` is better; `inverse` is that of `jacobian`."""

    x: Vector
    merit: tuple[Number, Number]
    residual: Vector
    jacobian: Matrix
    inverse: Matrix | None

    def newton_step(self, residual: Vector | None = None) -> Vector:
        assert self.inverse is not None
        return scaled(-1, apply(self.inverse, residual or self.residual))


class Outcome(NamedTuple):
    """How a search ended. `inverse` is the Jacobian's, if the solution has a derivative."""

    status: Status
    steps: int
    x: Vector
    residual: Number
    inverse: Matrix | None = None


class RootSearch:
    """Finds a zero of the residual, where `condition(x)` returns `(objective, residual)`."""

    def __init__(self, condition: Callable, rtol: Number | None, atol: Number | None) -> None:
        self.condition, self.rtol, self.atol = condition, rtol, atol
        self.one: Number = 1
        self.inner_failure: Exception | None = None

    def run(self, start: Vector, max_steps: int) -> Outcome:
        here = self.visit(start)
        if here is None:
            status = Status.INNER_FAILED if self.inner_failure else Status.NON_FINITE
            return Outcome(status, 0, [self.cast(a) for a in start], math.nan)
        for steps in range(max_steps + 1):
            self.inner_failure = None
            there = self.move(here, here.newton_step()) if here.inverse is not None else None
            if there and self.has_settled(here, there) and self.is_resolved(there):
                residual = largest(there.residual)
                return Outcome(Status.CONVERGED, steps, there.x, residual, there.inverse)
            if steps == max_steps:
                break
            better = there if there and self.accepts(here, there) else self.detour(here)
            if better is None:
                return Outcome(self.verdict(here, there), steps, here.x, largest(here.residual))
            here = better
        return Outcome(Status.MAX_STEPS, max_steps, here.x, largest(here.residual))

    def has_settled(self, here: Point, there: Point) -> bool:
        """Whether the step barely moves `x`, or the Jacobian, on which the derivatives rest."""
        steady = _bend(here, there) < min(_LINEAR, self.relative_tolerance**0.5)
        return steady and self.is_small(here, here.newton_step())

    def is_resolved(self, here: Point) -> bool:
        """Whether, at some distance on both sides, the residual moves as the Jacobian predicts.

        If not, the step was small only by rounding: near a triple root the residual cancels to
        zero, and far from the origin no float lies between `x` and the next bend of `f`.
        """
        # The inverse stretches most along the weakest direction. Uneven weights cannot cancel.
        weights = [largest(row) / math.sqrt(i + 1) for i, row in enumerate(here.jacobian)]
        weakest = here.newton_step(weights)
        size = lambda v: largest([d / (self.tolerance(a) or 1) for a, d in zip(here.x, v)])

        def is_predicted(step: Vector) -> bool:
            there = self.move(here, step)
            if there is None or _bend(here, there) >= _LINEAR:
                return False
            back = here.newton_step([b - a for a, b in zip(here.residual, there.residual)])
            return size([a + b for a, b in zip(step, back)]) < _LINEAR * size(step)

        steps = (scaled(16**k / size(weakest), weakest) for k in sorted(range(-6, 9), key=abs))
        return any(is_predicted(step) and is_predicted(scaled(-1, step)) for step in steps)

    def accepts(self, here: Point, there: Point) -> bool:
        """Whether to take the full Newton step."""
        step = here.newton_step()
        # Rounding blurs an objective near its minimum, while the residual still shows progress.
        contracts = 2 * largest(here.newton_step(there.residual)) < largest(step)
        if contracts and _bend(here, there) < _LINEAR:
            return True
        if self.is_small(here, step):
            # Beside a pole the steps are small too, but there they grow.
            return there.inverse is not None and largest(there.newton_step()) > largest(step)
        return there.merit < here.merit

    def detour(self, here: Point) -> Point | None:
        """A better point, by halving a step in one direction after another."""
        for step in self.directions(here):
            while all(map(is_finite, step)) and not self.is_small(here, step):
                there = self.move(here, step)
                if there and there.merit < here.merit:
                    return there
                step = scaled(self.one / 2, step)
        return None

    def directions(self, here: Point) -> Iterator[Vector]:
        if not any(here.residual):
            return
        if here.inverse is not None:
            if self.is_small(here, here.newton_step()):
                return
            yield scaled(self.one / 2, here.newton_step())
        yield _stretched(here, scaled(-1, apply(transposed(here.jacobian), here.residual)))
        yield from _both_ways(here, _linear.identity(len(here.x)))

    def verdict(self, here: Point, there: Point | None) -> Status:
        """The status of a point that nothing improves on, and where the Jacobian is degenerate."""
        if not any(here.residual):
            # x + exp(-x) - x has a slope, and yet is zero nearby and far beyond: it rounded away.
            lost = here.inverse is not None and not any(self.around(here, self.nearby(here)))
            if lost and not all(self.around(here, math.sqrt(0.5) * _reach(here))):
                return Status.STALLED
            return Status.CONVERGED
        small = there and self.is_small(here, here.newton_step())
        # Far from the origin any step is small, so the residual must also be in a deep trough.
        if small and largest(self.around(here, self.nearby(here))) > 10 * largest(here.residual):
            return Status.CONVERGED
        return Status.INNER_FAILED if self.inner_failure else Status.STALLED

    def around(self, here: Point, distance: Number) -> Vector:
        """The size of the residual at this distance along each axis, where it is finite."""
        axes = _linear.identity(len(here.x))
        points = (self.move(here, scaled(d, axis)) for axis in axes for d in (distance, -distance))
        return [largest(point.residual) for point in points if point]

    def nearby(self, here: Point) -> Number:
        return 16 * self.tolerance(largest(here.x))

    def invert(self, jacobian: Matrix) -> Matrix | None:
        return _linear.inverse(jacobian, self.eps)

    def move(self, here: Point, step: Vector) -> Point | None:
        x = [a + b for a, b in zip(here.x, step)]
        return self.visit([self.cast(a) for a in x]) if all(map(is_finite, x)) else None

    def visit(self, x: Vector) -> Point | None:
        """Evaluate at `x`; `None` if something is not finite there, or an inner solve fails."""
        columns = []
        try:
            for i in range(len(x)):
                with _Blind() as tag:
                    objective, ys = self.condition([*x[:i], tag.perturb(x[i], 1), *x[i + 1 :]])
                    columns.append([plain(tag.tangent(y)) for y in ys])
                    objective, residual = plain(objective), [plain(y) for y in ys]
        except (ConvergenceError, SingularError) as error:
            self.inner_failure = error
            return None
        if not all(is_finite(a) for row in [[objective], residual, *columns] for a in row):
            return None
        # The arithmetic is that of the widest number type seen so far.
        self.one = one_like(self.one + sum(x) + sum(residual))
        jacobian = [scaled(self.one / 1, row) for row in transposed(columns)]
        merit = (objective, dot(residual, residual))
        return Point([self.cast(a) for a in x], merit, residual, jacobian, self.invert(jacobian))

    def cast(self, a: Number) -> Number:
        if isinstance(self.one, Fraction):
            # Exact iterates would double in length with each step.
            return Fraction(a).limit_denominator(10**40)
        return self.one / 1 * a

    @property
    def eps(self) -> Number:
        return self.one.context.eps if hasattr(self.one, "context") else sys.float_info.epsilon

    @property
    def relative_tolerance(self) -> Number:
        # A last Newton step squares the error, so half the digits are enough to stop at.
        return self.eps**0.5 if self.rtol is None else max(self.rtol, self.eps)

    def tolerance(self, a: Number) -> Number:
        atol = self.eps**0.75 if self.atol is None else self.atol
        return atol + self.relative_tolerance * abs(a)

    def is_small(self, here: Point, step: Vector) -> bool:
        return all(abs(d) <= self.tolerance(a) for a, d in zip(here.x, step))


class MinimumSearch(RootSearch):
    """Finds a local minimum of the objective, whose gradient is the residual."""

    def invert(self, jacobian: Matrix) -> Matrix | None:
        # Without positive curvature, Newton's step may lead to a maximum or a saddle.
        convex = all(curvature > 0 for curvature, _ in _linear.eigenpairs(jacobian))
        return super().invert(jacobian) if convex else None

    def directions(self, here: Point) -> Iterator[Vector]:
        if here.inverse is not None:
            yield scaled(self.one / 2, here.newton_step())
        curvatures, axes = zip(*_linear.eigenpairs(here.jacobian))
        flat = 1e-12 * largest(list(curvatures))

        def distance(curvature: float, slope: Number) -> Number:
            if curvature > flat:
                return -slope / curvature
            if curvature >= -flat and abs(slope) <= 1e-12 * largest(here.residual):
                return 0
            return -_reach(here) if slope > 0 else _reach(here)

        slopes = apply(list(axes), here.residual)
        yield apply(transposed(list(axes)), list(map(distance, curvatures, slopes)))
        yield _stretched(here, scaled(-1, here.residual))
        yield from _both_ways(here, list(axes))

    def verdict(self, here: Point, there: Point | None) -> Status:
        """It is a minimum if the objective rises on all sides, as it does for x⁴ and for |x|."""
        radius = 4 * self.tolerance(largest(here.x))
        curvatures, axes = zip(*_linear.eigenpairs(here.jacobian))
        sides = [scaled(sign * radius, axis) for axis in axes for sign in (1, -1)]
        points = [self.move(here, side) for side in sides]
        rises = [dot(point.residual, side) for point, side in zip(points, sides) if point]
        if len(rises) < len(sides):
            return Status.INNER_FAILED if self.inner_failure else Status.NON_FINITE
        if radius * largest(here.residual) > 2 * largest(rises):
            return Status.STALLED  # Steeper here than on either side: a pole, as in log|x|.
        level = largest(here.residual) <= radius * largest(list(curvatures))
        # With several unknowns, a crease can rise along every axis and still fall in between.
        if (level or len(here.x) == 1) and min(rises) > -1e-6 * max(rises):
            return Status.CONVERGED
        return Status.WRONG_CURVATURE if level else Status.STALLED


def _bend(here: Point, there: Point) -> Number:
    """The relative change in the Jacobian between the points."""
    if here.inverse is None or there.inverse is None:
        return math.inf
    change = [apply(here.inverse, column) for column in transposed(there.jacobian)]
    n = len(change)
    for i in range(n):
        change[i][i] -= 1
    # Products of mirrored entries do not depend on the units of the unknowns.
    return sum(abs(change[i][j] * change[j][i]) for i in range(n) for j in range(n)) ** 0.5


def _reach(here: Point) -> Number:
    """How far to look where the derivatives suggest no distance."""
    return max(1, largest(here.x))


def _stretched(here: Point, direction: Vector) -> Vector:
    return [_reach(here) * a / (largest(direction) or 1) for a in direction]


def _both_ways(here: Point, axes: Matrix) -> Iterator[Vector]:
    return (scaled(sign * _reach(here), axis) for axis in axes for sign in (1, -1))
