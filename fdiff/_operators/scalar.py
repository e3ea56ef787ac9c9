"""`D`: derivatives of any order in one scalar."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._errors import NotDifferentiableError
from fdiff._operators import modes
from fdiff._operators.arguments import as_number, check, describe, is_index, like, select
from fdiff._taylor.entry import checked_order, derivatives, staged
from fdiff._taylor.nested import MAX_NESTED_ORDER, OrderError
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_inexact, split

# Below this order nested derivatives are the smaller program, and need no trace of `f`.
SERIES_FROM = 5


def D(f: Callable, argnums: int = 0, *, order: int = 1, mode: str = "forward") -> Callable:
    """The derivative of `f` in one scalar argument. The output may be any pytree.

    >>> float(D(lambda x: x * D(lambda y: x + y)(1))(1))
    1.0
    >>> float(D(lambda x: x**10, order=10)(2))
    3628800.0

    If `f` returns a function, so does `D(f)`, and each call of it has a perturbation of its own.
    For an array argument use `grad` or `jacobian`, or map `D(f)` over it with `jax.vmap`.
    The order is at most 1000, or 20 if `f` cannot be traced: each order then multiplies the time.
    """
    check("D", f, mode, ("forward", "reverse"))
    if not is_index(argnums):
        raise TypeError(f"D: argnums must be one integer, not {argnums!r}; use grad for several")
    order = checked_order("D", order)

    @like(f)
    def derivative(*args: Any, **kwargs: Any) -> PyTree:
        g, x = select("D", f, argnums, args, kwargs)
        if not is_inexact(x) or jnp.ndim(x):
            raise TypeError(
                f"D: argument {argnums} must be one number, not {describe(x)}. Use grad or "
                "jacobian for arrays and pytrees, or jax.vmap(D(f)) for many points."
            )
        return _derivative(g, x, order, mode)

    return derivative


def _derivative(g: Callable, x: Any, order: int, mode: str) -> PyTree:
    if order == 0:
        return g(x)
    with restated("D"):
        by_series = _by_series(g, x, order) if order >= SERIES_FROM else None
        slopes, out = by_series or _by_nesting(lambda x: split(g(x)), x, order, mode)

    # A function in the result has closed over this perturbation, which ends here. Its derivative
    # runs `g` again under a fresh one.
    def later(index: int) -> Callable:
        def applied(*args: Any, **kwargs: Any) -> PyTree:
            called = lambda x: as_number(jax.tree.leaves(g(x))[index](*args, **kwargs))
            return _derivative(called, x, order, mode)

        return applied

    places = [i for i, taken in enumerate(out.taken) if not taken]
    rest = [later(i) if callable(leaf) else None for i, leaf in zip(places, out.rest)]
    return Frame(out.tree, out.taken, rest).fill(slopes)


def _by_nesting(f: Callable, x: Any, order: int, mode: str) -> tuple[list[Any], Frame]:
    if order > 1:
        return _by_nesting(lambda x: _by_nesting(f, x, order - 1, mode), x, 1, mode)
    if mode == "forward":
        return jax.jvp(f, (x,), (jnp.ones_like(x),), has_aux=True)[1:]
    # Like the tangent 1 above, this moves a complex argument along the real axis.
    place = (lambda re: jax.lax.complex(re, jnp.imag(x))) if jnp.iscomplexobj(x) else lambda x: x
    rows, out = modes.reverse(lambda xs: f(place(*xs)), [jnp.real(x)])
    return [slope for (slope,) in rows], out


def _by_series(g: Callable, x: Any, order: int) -> tuple[list[Any], Frame] | None:
    """The derivatives by Taylor mode, or `None` if only nesting can find them."""
    try:
        with restated("D"):
            closure, out = staged(g, x)
    except Exception as error:  # Whatever needs a value; a real fault is raised again by nesting.
        _raise_unless_nestable(order, error)
        return None
    try:
        slopes = derivatives(closure, x, order)
    except (NotDifferentiableError, jax.errors.UnexpectedTracerError) as error:
        # A backward rule that is not linear, or a custom rule that closes over a traced value.
        _raise_unless_nestable(order, error)
        return None
    return slopes, split(out.fill(closure.result))[1]


def _raise_unless_nestable(order: int, cause: Exception) -> None:
    if isinstance(cause, OrderError):
        raise cause
    if order > MAX_NESTED_ORDER:
        cause.add_note(f"D needs Taylor mode for orders above {MAX_NESTED_ORDER}.")
        raise cause
