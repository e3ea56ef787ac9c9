"""Operators on real scalar functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._operators import modes
from fdiff._operators.arguments import Argnums, as_number, check, describe, like, select
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_inexact, push, split

# So few take one `jvp` each. The tiny vectors of a `vmap` would stop XLA from compiling a loop over
# scalars as one kernel, which makes it several times slower on a CPU.
_FEW_SCALARS = 3


def value_and_grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """A function that returns the real scalar `f(...)` and its gradient.

    >>> value, slope = value_and_grad(lambda x: x**3)(2)
    >>> float(value), float(slope)
    (8.0, 12.0)

    With `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), gradient)`.
    """
    check("value_and_grad", f, mode, ("forward", "reverse"))

    @like(f)
    def both(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        g, x = select("value_and_grad", f, argnums, args, kwargs)
        y, aux, slopes = _gradient("value_and_grad", g, x, mode, has_aux)
        return (y, aux) if has_aux else y, slopes

    return both


def grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """The gradient of a real scalar function, with `None` for leaves that have no sensitivity.

    >>> grad(lambda p: p["w"] ** 2 if p["on"] else 0.0)({"w": 3, "on": True})
    {'on': None, 'w': Array(6., ...)}

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.
    """
    check("grad", f, mode, ("forward", "reverse"))

    @like(f)
    def gradient(*args: Any, **kwargs: Any) -> PyTree:
        _, aux, slopes = _gradient("grad", *select("grad", f, argnums, args, kwargs), mode, has_aux)
        return (slopes, aux) if has_aux else slopes

    return gradient


def hvp(f: Callable) -> Callable:
    """The function `(x, v) -> H v`, with `H` the Hessian of `f` at `x`, which is never formed.

    >>> float(hvp(lambda x: x**3)(2, 10))
    120.0
    """
    check("hvp", f)

    def product(x: PyTree, v: PyTree) -> PyTree:
        x, v = along("hvp", x, v)
        with restated("hvp"):
            return push(lambda x: _gradient("hvp", f, x, "reverse", False)[2], (x,), (v,))[1]

    return product


def _gradient(who: str, g: Callable, x: PyTree, mode: str, has_aux: bool) -> tuple[Any, Any, Any]:
    """The value, the extra output or `None`, and the gradient."""
    leaves, frame = split(x)

    def scalar(leaves: list[Any]) -> tuple[Any, tuple[Any, Frame]]:
        y, aux = _number_and_aux(who, g(frame.fill(leaves)), has_aux)
        return y, (y, split(aux, lambda _: False)[1])

    with restated(who):
        if mode == "forward" and leaves:
            slopes, (y, aux) = _forward_gradient(scalar, leaves)
        else:
            slopes, (y, aux) = jax.grad(scalar, has_aux=True)(leaves)
    return jnp.asarray(y), aux.fill([]), frame.blank().fill(slopes)


def _number_and_aux(who: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{who}: with has_aux=True, f must return a pair (value, aux)")
    y, aux = result if has_aux else (result, None)
    y = as_number(y)
    if not is_inexact(y) or jnp.ndim(y) or jnp.iscomplexobj(y):
        raise TypeError(
            f"{who}: f must return one real floating number, not {describe(y)}. "
            "Use jacobian for other outputs, or has_aux=True for extra ones."
        )
    return y, aux


def _forward_gradient(f: Callable, xs: list[Any]) -> tuple[list[Any], Any]:
    def listed(xs: list[Any]) -> tuple[list[Any], Any]:
        y, aux = f(xs)
        return [y], aux

    def partial_derivative(i: int) -> tuple[Any, Any]:
        along_one = lambda x: f([*xs[:i], x, *xs[i + 1 :]])
        return jax.jvp(along_one, (xs[i],), (jnp.ones_like(xs[i]),), has_aux=True)[1:]

    if len(xs) <= _FEW_SCALARS and not any(jnp.ndim(x) or jnp.iscomplexobj(x) for x in xs):
        slopes, (aux, *_) = map(list, zip(*map(partial_derivative, range(len(xs)))))
    else:
        (slopes,), aux = modes.forward(listed, xs)
    return [jnp.asarray(slope, jnp.result_type(x)) for slope, x in zip(slopes, xs)], aux
