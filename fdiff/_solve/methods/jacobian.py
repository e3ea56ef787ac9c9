"""The operator at one point. That of a sum of squares is built so as not to square its Jacobian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import either
from fdiff._linalg.dense import CLEAR, Dense, Gram, columns_of
from fdiff._linalg.operator import EVERY_DIRECTION, Goal, Operator, Scaling
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import free, masked
from fdiff._solve.task import Task

# Lengths that differ by less than this factor may do so by rounding alone.
_LONGER = 1.001


class Request(NamedTuple):
    """How much to find out at a point."""

    # The size of each unknown, above zero.
    size: Vector
    # How far each has ranged, or is about to.
    extent: Vector
    # Whether the model is to serve a verdict. If not, an iterative solve stops at `forcing`.
    thorough: Any
    forcing: Array
    # A probe takes its units and its shift from the last model. An iterative solve there is only
    # for what the step `back` to the answer misses.
    probing: Array
    back: Vector
    # Whether this probe is the first; a few roundings away; to measure the inverse by iterating.
    checking: Array
    scattering: Array
    gauging: Array
    # The move that led here, and the residual before it.
    step: Vector
    before: Vector


def linearized(task: Task, x: Vector, leftover: Any) -> tuple[Vector, Array, Callable, Callable]:
    """The residual, the value, `(side, ask, unit) ->` the operator on the free components, and
    `step ->` what it leaves of a fit's residuals. The last step left `leftover`.

    The Hessian of a sum of squares is Gauss and Newton's unless the model is to be thorough. Its
    second derivatives are then weighted by the residuals that a short step would leave: those that
    it removes would swamp the curvature along a weak direction. Where they do not exist, as on a
    kink that an integration grazes, Gauss and Newton's stands.
    """
    problem, form = task.problem, task.form
    assert form is not None
    form = form.around(x)
    if (residuals := task.residuals) is None:
        r, matvec, value = problem.linearized(task.evaluate, x)
        return r, value, lambda side, ask, unit: form.of(masked(matvec, side), x), lambda _: None

    y, forward, _ = problem.linearized(lambda x: (residuals(x), None), x)
    backward = lambda y: problem.with_gradient(lambda v: forward(v).dot(y), x)[0]

    def bend(weights: Vector) -> Callable:
        pulled = lambda x: problem.with_gradient(lambda x: residuals(x).dot(weights), x)
        matvec = problem.linearized(pulled, x)[1]
        return lambda v: matvec(v).map(lambda h: jnp.where(jnp.isnan(h), 0, h))

    def hessian(side: Vector | None, ask: Request, weights: Vector) -> tuple[Any, Callable]:
        second = bend(weights)
        curved = lambda v: either(ask.thorough, lambda: second(v), lambda: v * 0)
        return form.of(masked(lambda v: backward(forward(v)) + curved(v), side), x), curved

    def inherited(ask: Request, unit: Vector) -> Vector:
        """The weights if Gauss and Newton's step costs too much, or is long for lack of rank."""
        near = ask.probing | is_short(ask.step, unit)
        return choose(near & (leftover.norm() <= y.norm() * _LONGER), leftover, y)

    def matrix_free(side: Vector | None, ask: Request, unit: Vector) -> Operator:
        return hessian(side, ask, inherited(ask, unit))[0]

    def sparse(side: Vector | None, ask: Request, unit: Vector) -> Operator:
        def augmented(curved: Callable) -> Any:
            def matvec(z: Vector) -> Vector:
                v, s = z.split(len(x.leaves))
                v = free(side, v, 0)
                return free(side, backward(s) + curved(v), 0).join(forward(v) - s)

            return form.augmented(y).of(matvec, x.join(y))

        def left() -> Vector:
            step, rest = augmented(lambda v: v * 0).fitted(y, free(side, x * 0, 1))
            return choose(is_short(step, unit), rest, inherited(ask, unit))

        operator, curved = hessian(
            side, ask, when(ask.thorough & (ask.probing | is_short(ask.step, unit)), left, y)
        )
        return operator.gram(augmented(curved))

    def is_short(step: Vector, unit: Vector) -> Array:
        return ~abs(step).exceeds(unit * task.tolerance.near)

    def dense(side: Vector | None, ask: Request, unit: Vector) -> Operator:
        held = free(side, x * 0, 1).ravel()
        jacobian = columns_of(lambda v: forward(free(side, v, 0)), x)
        gram = Gram.of_jacobian(jacobian, None if side is None else held)
        step = x.unravel(gram.fitted(y.ravel(), held))
        short = is_short(step, unit)
        rest = choose(short, y + y.unravel((jacobian * step.ravel()).sum(1)), y)
        weights = choose(short, rest, inherited(ask, unit))
        second = when(ask.thorough, lambda: columns_of(masked(bend(weights), side), x), gram.bend)
        # A pass through `f` is rounded afresh at each probe, which factors of its Jacobian are not.
        deficient = ask.thorough & ~gram.has_full_rank(held)
        passed = rest * (short | deficient)
        pull = Vector([*free(side, -backward(passed), 0).leaves, (passed - y).ravel()])
        return gram.bent(second, pull)

    operator = dense if isinstance(form, Dense) else sparse if form.explicit else matrix_free
    return backward(y), y.dot(y) / 2, operator, lambda step: y + forward(step)


def is_determined(task: Task, x: Vector, side: Vector | None, units: Scaling) -> Array:
    """Whether the Jacobian of a fit is seen to have full rank, in the units that equilibrate it."""
    form, residuals = task.form, task.residuals
    assert form is not None and residuals is not None
    y, forward, _ = task.problem.linearized(lambda x: (residuals(x), None), x)
    backward = lambda y: task.problem.with_gradient(lambda v: forward(v).dot(y), x)[0]
    held, none = free(side, x * 0, 1), y.full(0)

    def matvec(z: Vector) -> Vector:
        v, s = z.split(len(x.leaves))
        return free(side, backward(s), 0).join(forward(free(side, v, 0)) - s)

    whole = form.around(x).augmented(y).of(matvec, x.join(y))
    if isinstance(whole, Gram):
        return whole.has_full_rank(held.ravel())
    inverse = whole.factor(Scaling(*(v.join(y.full(1)) for v in units)), held.join(none), True)
    b = x.scattered().join(none)
    found = inverse(b, Goal(EVERY_DIRECTION / x.size**0.5, b * 0))
    least = CLEAR**2 * whole.resolution(units, 0)
    met = found.sound & (found.left <= 2 * EVERY_DIRECTION / x.size**0.5)
    return met & (found.x.split(len(x.leaves))[0].largest() * least < 1)
