"""Zero-sum games of two players: moving at once, and one after the other."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from fdiff._derived.backend import ACCURACY, Tree, adapter, check_functions, only, without_aux
from fdiff._errors import ConvergenceError, Status


def saddle_point(
    f: Callable,
    x0: Tree = 0.0,
    y0: Tree = 0.0,
    *,
    backend: ModuleType | None = None,
    **options: Any,
) -> Tree:
    """A pair `(x, y)` where `f(x, y)` is least in one argument and greatest in the other.

    >>> [round(float(v), 9) for v in saddle_point(lambda x, y: (y - 4) ** 2 - (x - 3) ** 2)]
    [3.0, 4.0]

    `stationary` finds the point, given `options`; `bounds` are like `(x0, y0)`. If the curvatures
    there are not opposite, the solve fails with `WRONG_CURVATURE`. A flat direction counts either
    way, as for the multiplier in a Lagrangian.
    """
    check_functions("saddle_point", f=f)
    ad = adapter("saddle_point", backend)
    result = ad.stationary(lambda pair: f(*pair), (x0, y0), **options)
    if not options.get("check", True):
        return result
    answer, info = result if options.get("full_output") else (result, None)
    pair = answer[0] if options.get("has_aux") else answer
    wrong = ad.is_no_saddle(without_aux(f, options), pair, options.get("bounds"))
    if info is None:
        return ad.fail_if(wrong, answer, _no_saddle)
    info = ad.amended(info, wrong, Status.WRONG_CURVATURE)
    return ad.constant_unless(info.converged, answer), info


def _no_saddle(site: str) -> ConvergenceError:
    return ConvergenceError(
        f"saddle_point at {site}: the gradient is zero at the point found, but it is not a minimum "
        "in one argument and a maximum in the other.\n"
        "Start elsewhere, or use stationary to accept any such point.",
        Status.WRONG_CURVATURE,
    )


def minimax(
    f: Callable,
    x0: Tree = 0.0,
    y0: Tree = 0.0,
    *,
    backend: ModuleType | None = None,
    **options: Any,
) -> Tree:
    """The pair `(x, y)` that solves `min` over `x` of `max` over `y` of `f(x, y)`, locally.

    >>> [round(float(v), 9) for v in minimax(lambda x, y: (x - 3) ** 2 - (y - 4) ** 2 + x * y)]
    [0.8, 4.4]

    `options` go to the outer `argmin`, so `eq` constrains `x`. The inner `argmax` shares the
    tolerances, `max_steps`, `method` and `check`. Each side of `bounds` is like `(x0, y0)`, or one
    number for both.
    """
    check_functions("minimax", f=f)
    ad = adapter("minimax", backend)
    outer, inner = dict(options), only(options, *ACCURACY, "method", "check")
    if "has_aux" in options:
        outer["has_aux"] = False
    if options.get("bounds") is not None:
        outer["bounds"], inner["bounds"] = _bounds_by_player(options["bounds"])
    payoff = without_aux(f, options)

    def reply(x: Tree, **more: Any) -> Tree:
        return ad.argmax(lambda y: payoff(x, y), y0, **inner, **more)

    def answer(x: Tree, y: Tree) -> Tree:
        return ((x, y), f(x, y)[1]) if options.get("has_aux") else (x, y)

    result = ad.argmin(lambda x: payoff(x, reply(x)), x0, **outer)
    if not options.get("full_output"):
        return answer(result, reply(result))
    x, info = result
    y, _ = reply(x, full_output=True)
    return ad.constant_unless(info.converged, answer(x, y)), info


def _bounds_by_player(bounds: Any) -> list[tuple]:
    is_sequence = lambda side: isinstance(side, tuple | list)
    if not is_sequence(bounds) or len(bounds) != 2:
        raise TypeError(f"minimax: bounds must be a pair (lower, upper), not {bounds!r}")
    if any(is_sequence(side) and len(side) != 2 for side in bounds):
        raise ValueError("minimax: each side of bounds must be None, a number or like (x0, y0)")
    return list(zip(*(side if is_sequence(side) else (side, side) for side in bounds)))
