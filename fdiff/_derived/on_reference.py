"""What the derived solvers need from the reference backend. `on_jax` has the same names."""

from collections.abc import Callable
from functools import partial

from fdiff._errors import Status
from fdiff.reference import argmax, argmin, hessian, root, stationary
from fdiff.reference._linear import eigenpairs, largest
from fdiff.reference._solvers import Info, call_site
from fdiff.reference._tags import plain
from fdiff.reference._trees import Tree, counterparts, map_numbers, numbers

__all__ = ["argmax", "argmin", "root", "stationary"]

_SMALL = 2.0**-26


def difference(a: Tree, b: Tree) -> Tree:
    return [p - q for p, q in zip(numbers(a), counterparts(a, b))]


def is_no_saddle(f: Callable, pair: Tree, bounds: None) -> bool:
    x, y = map_numbers(plain, pair)
    x_convex, x_concave = _curvature(lambda x: f(x, y), x)
    y_convex, y_concave = _curvature(partial(f, x), y)
    return not ((x_convex and y_concave) or (x_concave and y_convex))


def _curvature(f: Callable, x: Tree) -> tuple[bool, bool]:
    """Whether `f` is convex, and whether concave, on both sides of `x`; at 0, x⁴ looks flat."""
    sides = []
    for step in (_SMALL, -_SMALL):
        beside = map_numbers(lambda a, step=step: a + step * (1 + abs(a)), x)
        matrix = map_numbers(plain, hessian(f, flat=True)(beside))
        sides.append([0.0, *(curvature for curvature, _ in eigenpairs(matrix))])
    scale = max(map(largest, sides))

    def is_positive(a: float, b: float) -> bool:
        # Stepping aside bends a flat direction a little, but not alike on the two sides.
        return min(a, b) > abs(a - b) + 100 * _SMALL**2 * scale or max(a, b) > _SMALL * scale

    return not is_positive(*(-min(side) for side in sides)), not is_positive(*map(max, sides))


def fail_if(wrong: bool, answer: Tree, error: Callable[[str], Exception]) -> Tree:
    if wrong:
        raise error(call_site())
    return answer


def amended(info: Info, wrong: bool, status: Status) -> Info:
    return info._replace(converged=False, status=status) if wrong and info.converged else info


def constant_unless(good: bool, answer: Tree) -> Tree:
    return answer if good else map_numbers(plain, answer)
