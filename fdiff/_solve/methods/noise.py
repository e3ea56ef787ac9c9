"""The noise of each equation, and the units that follow from it.

An equation is rounded as its largest term is. The Jacobian shows the terms that hold an unknown,
but not the 1 in `exp(x) - 1`, nor the error of an integrator. So an unknown whose answer is zero
would have no unit. They show where a residual misses what its slope promised, although that slope
has not changed.

The Jacobian has noise too, its *blur*: it changes within the few roundings to which the point is
known. Beside a curved family of solutions that is all there is to its least singular value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._linalg import scaling
from fdiff._linalg.operator import Operator, Scaling
from fdiff._linalg.refinement import Conditioning
from fdiff._linalg.vector import Vector
from fdiff._solve.methods.jacobian import Request
from fdiff._solve.problem import free
from fdiff._solve.task import Point, Task
from fdiff._solve.verdict import ROUNDINGS

# The farthest that the first probe goes, as a share of the unit, however loose the tolerance.
_FARTHEST = 1e-2
# A miss matters from this share of the promise on, unless it is only these few roundings.
_SPOILS, _ROUNDINGS = 1 / 16, 64
# It is noise if it is this many times what the change of slope explains.
_UNEXPLAINED = 4
# Rounding may leave the best iterate up to this many roundings from a solution.
_NEARBY = 16


def first_span(task: Task, x: Vector, unit: Vector) -> Vector:
    """How far the first probe may go in each component."""
    aim = task.tolerance.aim(x, unit).map(jnp.minimum, unit * _FARTHEST)
    return aim.at_least(unit * task.tolerance.eps**0.5)


def first_offset(task: Task, at: Point, unit: Vector) -> Vector:
    return free(at.side, at.x.scattered(2) * first_span(task, at.x, unit), 0)


def _least(task: Task, promise: Vector, terms: Vector) -> Vector:
    return (abs(promise) * _SPOILS).at_least(terms * (_ROUNDINGS * task.tolerance.eps))


def _beyond(miss: Vector, least: Vector) -> Vector:
    return miss.map(jnp.greater, least).where(miss, 0)


class Noise(NamedTuple):
    # The most that has been seen of each equation's.
    seen: Vector
    # The first probe's offset from this point, and the operator times that.
    offset: Vector
    image: Vector
    # The operator times a random vector in balanced units.
    sample: Vector
    # The blur of each row, as a diagonal matrix.
    blur: Vector

    def blur_after(
        self, task: Task, operator: Operator, ask: Request, known: Conditioning
    ) -> Vector:
        """The blur by the last move, if that was short enough to tell."""
        direction = known.balanced.columns * self.sample.scattered()
        change = abs((operator(direction) - self.sample) / direction).positive_or(0)
        length = (ask.step / known.natural.columns).largest()
        blur = change * jnp.minimum(_NEARBY * task.tolerance.eps / length, 1)
        return choose(length > 0, blur * (length <= task.tolerance.near), self.blur)

    def at_least(self, seen: Vector) -> "Noise":
        return self._replace(seen=self.seen.at_least(seen.positive_or(0)))

    def at_first_probe(
        self, task: Task, miss: Vector, image: Vector, step: Vector, units: Scaling
    ) -> Vector:
        """The part of a `miss` there, past Newton's `step`, that is noise. `image` is as above."""
        moved = 1 + (step / abs(self.offset).positive_or(jnp.inf)).largest()
        bent = abs(image - self.image) * (_UNEXPLAINED * moved)
        return _beyond(abs(miss), _least(task, image, units.rows).at_least(bent))

    def swallowed(
        self, task: Task, operator: Operator, r: Vector, ask: Request, units: Scaling
    ) -> Vector:
        """What a residual that has not moved at all should have. Any step can show that."""
        promised, eps = abs(operator(ask.step)), task.tolerance.eps
        unmoved = abs(r - ask.before).map(jnp.less_equal, abs(r) * (ROUNDINGS * eps))
        bent = abs(operator(self.offset) - self.image) * _UNEXPLAINED
        steady = unmoved.map(jnp.logical_and, bent.map(jnp.less, abs(self.image)))
        return _beyond(steady.where(promised, 0), _least(task, r, units.rows))

    def units(
        self, task: Task, operator: Operator, ask: Request, last: Vector, singular: Array
    ) -> Scaling:
        """The natural units at a point, with the terms that the noise implies.

        Those make no unknown's unit larger than one, its extent or the largest unknown: noise
        beyond that is no rounding of a zero, but a failure. Nor does a faint slope, if the model is
        `singular`: no probe will show that it stays so faint.
        """
        size, hidden = ask.size, self.seen / task.tolerance.eps
        rows, columns = scaling.natural(operator, size, task.minimise, hidden)
        most = ask.extent.at_least(last).at_least(jnp.maximum(size.largest(), 1)).at_least(size)
        most = choose(singular, size.at_least(jnp.maximum(size.largest(), 1)), most)
        columns = choose(singular | (hidden.largest() > 0), columns.map(jnp.minimum, most), columns)
        return Scaling(rows.at_least(size) if task.is_fixed_point else rows, columns)
