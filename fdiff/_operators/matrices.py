"""Dense Jacobians and Hessians, and the trace of a Hessian."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._errors import NotDifferentiableError
from fdiff._operators.arguments import Argnums, check, like, select
from fdiff._operators.modes import JACOBIANS, Blocks
from fdiff._taylor.collapsed import axes
from fdiff._taylor.entry import laplacians, staged
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import Frame, PyTree, split

_FORWARD_FIRST = ("forward", "reverse")


def jacobian(
    f: Callable, argnums: Argnums = 0, *, mode: str = "auto", flat: bool = False
) -> Callable:
    """The Jacobian: the output's pytree of the input's pytrees, or one matrix with `flat=True`.

    >>> jacobian(lambda p: (p[0] * p[1], p[1]), flat=True)((2, 3)).tolist()
    [[3.0, 2.0], [0.0, 1.0]]

    `"auto"` takes reverse mode when there are more inputs than outputs, and otherwise forward
    mode. If JAX refuses that mode for `f`, it takes the other. The input or the output may be
    complex, but not both.
    """
    check("jacobian", f, mode, ("auto", "forward", "reverse"))

    @like(f)
    def matrix(*args: Any, **kwargs: Any) -> PyTree:
        g, x = select("jacobian", f, argnums, args, kwargs)
        xs, frame = split(x)
        on_leaves = lambda xs: split(g(frame.fill(xs)))
        modes = _by_cost(on_leaves, xs) if mode == "auto" else [mode]
        blocks, out = _blocks("jacobian", on_leaves, xs, modes)
        if flat:
            return _flattened("jacobian", blocks, xs)
        return out.blank().fill(list(map(frame.blank().fill, blocks)))

    return matrix


def hessian(f: Callable, argnums: Argnums = 0, *, flat: bool = False) -> Callable:
    """The Jacobian of the Jacobian, laid out as `jax.hessian`'s or as one matrix with `flat=True`.

    >>> hessian(lambda p: p["a"] ** 2 * p["b"], flat=True)({"a": 1, "b": 3}).tolist()
    [[6.0, 2.0], [2.0, 0.0]]

    It is forward mode over the mode that `jacobian` picks. The input must be real.
    """
    check("hessian", f)

    @like(f)
    def matrix(*args: Any, **kwargs: Any) -> PyTree:
        g, x = select("hessian", f, argnums, args, kwargs)
        xs, frame = split(x)

        def on_leaves(xs: list[Any]) -> tuple[list[Any], Frame]:
            ys, out = split(g(frame.fill(xs)))
            if flat and [jnp.shape(y) for y in ys] != [()]:
                raise TypeError("hessian: flat=True needs f to return one number")
            return ys, out

        modes = _by_cost(on_leaves, xs)

        def slopes(xs: list[Any]) -> tuple[list[Any], tuple[Frame, Frame]]:
            blocks, out = _blocks("hessian", on_leaves, xs, modes)
            leaves, rows = split(blocks)
            return leaves, (rows, out)

        blocks, (rows, out) = _blocks("hessian", slopes, xs, _FORWARD_FIRST)
        if flat:
            return _flattened("hessian", blocks, xs)
        fill = frame.blank().fill
        return out.blank().fill(list(map(fill, rows.fill(list(map(fill, blocks))))))

    return matrix


def laplacian(f: Callable, argnums: Argnums = 0) -> Callable:
    """The sum of the second derivatives in each element of an argument. The output is any pytree.

    >>> float(laplacian(lambda p: p[0] ** 2 * p[1] ** 3)((1, 2)))
    28.0

    One pass carries each value's slopes and a single sum of second derivatives, so no Hessian is
    formed. The input must be real. For many points, map it with `jax.vmap`.
    """
    check("laplacian", f)

    @like(f)
    def total(*args: Any, **kwargs: Any) -> PyTree:
        g, x = select("laplacian", f, argnums, args, kwargs)
        xs, frame = split(x)
        if any(map(jnp.iscomplexobj, xs)):
            raise TypeError("laplacian: the input is complex. Pass its real and imaginary parts.")
        on_leaves = lambda *xs: g(frame.fill(xs))
        with restated("laplacian"):
            try:
                closure, out = staged(on_leaves, *xs)
            except Exception:  # Whatever needs a value; a real fault is raised again by nesting.
                return _nested_laplacian(on_leaves, list(map(jnp.asarray, xs)))
            return split(out.fill(closure.result))[1].blank().fill(laplacians(closure, xs))

    return total


def _nested_laplacian(f: Callable, xs: list[Any]) -> PyTree:
    """For a function that branches on its values."""

    def second(dxs: list[Any]) -> tuple[list[Any], Frame]:
        slopes = lambda *xs: jax.jvp(lambda *xs: split(f(*xs)), xs, tuple(dxs), has_aux=True)[1:]
        _, bends, out = jax.jvp(slopes, xs, dxs, has_aux=True)
        return bends, out.blank()

    bends, out = jax.vmap(second)(axes(xs, jnp.arange(_real_size(xs))))
    return out.fill([bend.sum(0) for bend in bends])


def _blocks(who: str, f: Callable, xs: list[Any], modes: Sequence[str]) -> tuple[Blocks, Any]:
    """The Jacobian of `f: leaves -> (leaves, aux)`, in the first of `modes` that JAX accepts."""

    def one_side_complex(xs: list[Any]) -> tuple[list[Any], Any]:
        ys, aux = f(xs)
        if any(map(jnp.iscomplexobj, xs)) and any(map(jnp.iscomplexobj, ys)):
            raise TypeError(
                f"{who}: a complex function of complex values has no single matrix unless it is "
                "holomorphic. Use D or jvp_J, or pass the real and imaginary parts separately."
            )
        return ys, aux

    if not xs:
        ys, aux = f(xs)
        return [[] for _ in ys], aux
    try:
        with restated(who):
            return JACOBIANS[modes[0]](one_side_complex, xs)
    except NotDifferentiableError as refusal:
        if len(modes) == 1 or isinstance(refusal, UntraceableError):
            raise
    return _blocks(who, f, xs, modes[1:])


def _by_cost(f: Callable, xs: list[Any]) -> Sequence[str]:
    """Both modes, the one with fewer passes first."""
    if _real_size(xs) <= 1:
        return _FORWARD_FIRST
    try:
        ys = jax.eval_shape(lambda: f(xs)[0])
    except Exception:  # Whatever needs a value; a real fault is raised again by the derivative.
        with restated("jacobian"):
            ys = f(xs)[0]
    return _FORWARD_FIRST[::-1] if _real_size(ys) < _real_size(xs) else _FORWARD_FIRST


def _real_size(leaves: list[Any]) -> int:
    shape = lambda x: getattr(x, "shape", ())
    return sum(math.prod(shape(x)) * (2 if jnp.iscomplexobj(x) else 1) for x in leaves)


def _flattened(who: str, blocks: Blocks, xs: list[Any]) -> jax.Array:
    if not (xs and blocks):
        raise ValueError(f"{who}: flat=True needs a floating leaf in the input and in the output")
    height = lambda block, x: math.prod(block.shape[: block.ndim - jnp.ndim(x)])
    return jnp.block(
        [[b.reshape(height(b, x), jnp.size(x)) for b, x in zip(row, xs)] for row in blocks]
    )
