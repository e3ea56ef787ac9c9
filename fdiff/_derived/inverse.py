"""Function inversion."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from fdiff._derived.backend import Tree, adapter, check_functions


def invert(
    f: Callable, x0: Tree = 0.0, *, backend: ModuleType | None = None, **options: Any
) -> Callable:
    """The function `y -> x` with `f(x) = y`, which `root` finds from `x0`, given `options`.

    >>> round(float(invert(lambda x: x**3 + x)(10.0)), 9)
    2.0

    Where several `x` give `y`, the start and `bounds` choose among them.
    """
    check_functions("invert", f=f)
    ad = adapter("invert", backend)

    def inverse(y: Tree) -> Tree:
        def residual(x: Tree) -> Tree:
            if options.get("has_aux"):
                value, aux = f(x)
                return ad.difference(value, y), aux
            return ad.difference(f(x), y)

        return ad.root(residual, x0, **options)

    return inverse
