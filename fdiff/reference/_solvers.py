"""The solvers: a search finds the value, and the optimality condition gives the derivatives."""

import math
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from fdiff._errors import ConvergenceError, Status
from fdiff.reference._linear import Matrix, Vector, apply
from fdiff.reference._newton import MinimumSearch, Outcome, RootSearch, SingularError
from fdiff.reference._operators import value_and_grad
from fdiff.reference._plain import Number
from fdiff.reference._tags import Perturbed, Tag, is_number, plain, primitive
from fdiff.reference._trees import Tree, counterparts, fill, numbers

_DEFAULTS = {"rtol": None, "atol": None, "max_steps": None, "full_output": False}
_MAX_STEPS = 200
_ADVICE = {
    Status.MAX_STEPS: "Raise max_steps or start nearer; there may be no solution.",
    Status.STALLED: "No step improves on this point. Start elsewhere, or loosen rtol and atol.",
    Status.NON_FINITE: "f or a derivative is not finite here. Start where they are.",
    Status.WRONG_CURVATURE: "The point is level, but not the optimum asked for. Start elsewhere.",
    Status.INNER_FAILED: "A solve inside f failed:",
}


class Info(NamedTuple):
    """How a solve ended. `residual` is the largest component of the optimality condition."""

    converged: bool
    status: Status
    steps: int
    residual: Number


def root(f: Callable, x0: Tree, **options: Any) -> Tree:
    """An `x` like `x0` with `f(x) = 0`, by Newton's method.

    >>> from fdiff.reference import D
    >>> D(lambda p: root(lambda x: x * x - p, 1.0))(4.0)
    0.25

    Every solver takes the keywords `rtol`, `atol`, `max_steps` and `full_output`, and no others.
    A failure raises `ConvergenceError`, unless `full_output=True` asks for `(x, info)`.
    """
    return _solve("root", RootSearch, f, x0, lambda x: (0, numbers(f(x))), options)


def fixed_point(f: Callable, x0: Tree, **options: Any) -> Tree:
    """An `x` with `f(x) = x`, attracting or not. See `root` for the keywords.

    >>> fixed_point(lambda x: 3 * x - 4, 0.0)
    2.0
    """

    def condition(x: Tree) -> tuple[Number, Vector]:
        return 0, [image - a for a, image in zip(numbers(x), counterparts(x, f(x)))]

    return _solve("fixed_point", RootSearch, f, x0, condition, options)


def stationary(f: Callable, x0: Tree, **options: Any) -> Tree:
    """An `x` where the gradient of `f` is zero. See `root` for the keywords.

    >>> stationary(lambda p: (p[0] - 1) * (p[1] - 2), (0.0, 0.0))
    (1.0, 2.0)
    """
    return _solve("stationary", RootSearch, f, x0, lambda x: (0, _level(f, x, 1)[1]), options)


def argmin(f: Callable, x0: Tree, **options: Any) -> Tree:
    """A local minimum of `f`. See `root` for the keywords.

    >>> argmin(lambda x: (x - 3) ** 2, 0.0)
    3.0
    """
    return _solve("argmin", MinimumSearch, f, x0, lambda x: _level(f, x, 1), options)


def argmax(f: Callable, x0: Tree, **options: Any) -> Tree:
    """A local maximum of `f`. See `root` for the keywords.

    >>> argmax(lambda x: x * (4 - x), 0.0)
    2.0
    """
    return _solve("argmax", MinimumSearch, f, x0, lambda x: _level(f, x, -1), options)


def _level(f: Callable, x: Tree, sign: int) -> tuple[Number, Vector]:
    value, gradient = value_and_grad(f)(x)
    return sign * value, [sign * slope for slope in numbers(gradient)]


def _solve(
    who: str, kind: type[RootSearch], f: Callable, x0: Tree, condition: Callable, options: dict
) -> Tree:
    rtol, atol, max_steps, full_output = _validated(who, f, x0, options)

    def on_vector(xs: Vector) -> tuple[Number, Vector]:
        objective, residual = condition(fill(x0, xs))
        if len(residual) != len(xs):
            raise ValueError(f"{who}: f returns {len(residual)} numbers for {len(xs)} unknowns")
        return objective, residual

    search = kind(on_vector, rtol, atol)
    outcome = search.run([plain(a) for a in numbers(x0)], max_steps)
    converged = outcome.status == Status.CONVERGED
    if not (converged or full_output):
        raise _failure(who, outcome, search.inner_failure)
    xs = outcome.x
    if outcome.inverse is not None:
        xs = _perturbed(lambda xs: on_vector(xs)[1], xs, outcome.inverse)
    elif converged:
        # A kink can move with a parameter on which only the objective depends, not its gradient.
        objective, residual = on_vector(xs)
        xs = [x + _undefined(objective + sum(residual)) for x in xs]
        if _tags_on(xs) and not full_output:
            raise _singular(who)
    info = Info(converged, outcome.status, outcome.steps, outcome.residual)
    return (fill(x0, xs), info) if full_output else fill(x0, xs)


def _perturbed(residual: Callable, xs: Vector, inverse: Matrix) -> Vector:
    """The solution `xs`, under the perturbations that `residual` has closed over.

    The perturbed solution is the one at which the residual has no perturbation left. A Newton
    step from `xs` cancels the first order, and each further step one more. Products of more `ε`
    than there are tags are zero, so that many steps make every derivative exact.
    """
    rs = residual(xs)
    for step in range(len(_tags_on(rs))):
        rs = residual(xs) if step else rs
        corrections = apply(inverse, [r - plain(r) for r in rs])
        xs = [x - correction for x, correction in zip(xs, corrections)]
    return xs


# Zero, with NaN for its derivatives of every order.
_undefined = primitive(lambda x: 0, lambda x, y: math.nan * y)


def _tags_on(xs: Vector) -> set[Tag]:
    tags = set()
    for x in xs:
        while isinstance(x, Perturbed):
            tags.add(x.tag)
            x = x.primal
    return tags


def _validated(who: str, f: object, x0: Tree, options: dict[str, Any]) -> tuple:
    """The values of `rtol`, `atol`, `max_steps` and `full_output`."""
    if not callable(f):
        raise TypeError(f"{who}: f must be a function, not {type(f).__name__}")
    if not numbers(x0):
        raise ValueError(f"{who}: x0 holds no number to solve for: {x0!r}")
    for name in options:
        if name not in _DEFAULTS:
            known = ", ".join(_DEFAULTS)
            raise TypeError(f"{who}: the reference backend has no keyword {name!r}, only {known}")
    rtol, atol, max_steps, full_output = (_DEFAULTS | options).values()
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (is_number(value) and value >= 0):
            raise ValueError(f"{who}: {name} must be a non-negative number, not {value!r}")
    if max_steps is not None and not (type(max_steps) is int and max_steps >= 0):
        raise ValueError(f"{who}: max_steps must be a non-negative integer, not {max_steps!r}")
    return rtol, atol, _MAX_STEPS if max_steps is None else max_steps, full_output


def _failure(who: str, outcome: Outcome, inner: Exception | None) -> ConvergenceError:
    message = (
        f"{who} at {call_site()}: {outcome.status.name} after {outcome.steps} steps "
        f"(residual {float(outcome.residual):.1e}).\n{_ADVICE[outcome.status]}"
    )
    if outcome.status == Status.INNER_FAILED:
        message += f"\n{inner}"
    return ConvergenceError(message, outcome.status)


def _singular(who: str) -> SingularError:
    return SingularError(
        f"{who} at {call_site()}: the solution has no derivative that can be computed, as the "
        "Jacobian is singular there or f has a kink.\nSmooth or regularise the problem."
    )


def call_site() -> str:
    """`file:line` of the innermost running frame outside fdiff."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(package):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"
