"""The derivative operators: JAX's transforms, over any pytree, with refusals that name the fix."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fdiff._errors import NotDifferentiableError
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import Frame, PyTree, is_array, is_inexact, promote, push, split

Argnums = int | Sequence[int]


def D(f: Callable, argnums: int = 0, *, order: int = 1, mode: str = "forward") -> Callable:
    """The derivative of `f` in one scalar argument. The output may be any pytree.

    >>> float(D(lambda x: x * D(lambda y: x + y)(1))(1))
    1.0

    If `f` returns a function, so does `D(f)`, and each call of it has a perturbation of its own.
    For an array argument use `grad` or `jacobian`, or map `D(f)` over it with `jax.vmap`.
    """
    _check("D", f, mode, ("forward", "reverse"))
    if not isinstance(argnums, int):
        raise TypeError(f"D: argnums must be one integer, not {argnums!r}; use grad for several")
    if not isinstance(order, int | np.integer) or isinstance(order, bool) or order < 0:
        raise ValueError(f"D: order must be a non-negative integer, not {order!r}")

    @_like(f)
    def derivative(*args: Any, **kwargs: Any) -> PyTree:
        g, x = _select("D", f, argnums, args, kwargs)
        if not is_inexact(x) or jnp.ndim(x):
            raise TypeError(
                f"D: argument {argnums} must be one number, not {_describe(x)}. Use grad or "
                "jacobian for arrays and pytrees, or jax.vmap(D(f)) for many points."
            )
        with restated("D"):
            return _derivative(g, x, order, mode)

    return derivative


def _derivative(g: Callable, x: Any, order: int, mode: str) -> PyTree:
    if order == 0:
        return g(x)
    if order > 1:
        return _derivative(lambda x: _derivative(g, x, 1, mode), x, order - 1, mode)
    if mode == "forward":
        _, slopes, out = jax.jvp(lambda x: split(g(x)), (x,), (jnp.ones_like(x),), has_aux=True)
    else:
        jacrev = partial(jax.jacrev, has_aux=True, holomorphic=jnp.iscomplexobj(x))
        slopes, out = jacrev(lambda x: split(g(x)))(x)

    # A function in the result has closed over this perturbation, which ends here. Its derivative
    # runs `g` again under a fresh one.
    def later(index: int) -> Callable:
        def applied(*args: Any, **kwargs: Any) -> PyTree:
            called = lambda x: split(g(x))[1].rest[index](*args, **kwargs)
            with restated("D"):
                return _derivative(called, x, 1, mode)

        return applied

    rest = [later(i) if callable(leaf) else None for i, leaf in enumerate(out.rest)]
    return Frame(out.tree, out.taken, rest).fill(slopes)


def value_and_grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """A function that returns the real scalar `f(...)` and its gradient.

    >>> value, slope = value_and_grad(lambda x: x**3)(2)
    >>> float(value), float(slope)
    (8.0, 12.0)

    With `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), gradient)`.
    """
    return _value_and_grad("value_and_grad", f, argnums, mode, has_aux)


def grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """The gradient of a real scalar function, with `None` for leaves that have no sensitivity.

    >>> grad(lambda p: p["w"] ** 2 if p["on"] else 0.0)({"w": 3, "on": True})
    {'on': None, 'w': Array(6., ...)}

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.
    """
    both = _value_and_grad("grad", f, argnums, mode, has_aux)

    @_like(f)
    def gradient(*args: Any, **kwargs: Any) -> PyTree:
        value, slopes = both(*args, **kwargs)
        return (slopes, value[1]) if has_aux else slopes

    return gradient


def _value_and_grad(who: str, f: Callable, argnums: Argnums, mode: str, has_aux: bool) -> Callable:
    _check(who, f, mode, ("forward", "reverse"))

    @_like(f)
    def both(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        g, x = _select(who, f, argnums, args, kwargs)
        leaves, frame = split(x)

        def scalar(leaves: list[Any]) -> tuple[Any, tuple[Any, Frame]]:
            y = g(frame.fill(leaves))
            if has_aux and not (isinstance(y, tuple | list) and len(y) == 2):
                raise TypeError(f"{who}: with has_aux=True, f must return a pair (value, aux)")
            y, aux = y if has_aux else (y, None)
            y = float(y) if type(y) is int else y
            if not is_inexact(y) or jnp.ndim(y) or jnp.iscomplexobj(y):
                raise TypeError(
                    f"{who}: f must return one real floating number, not {_describe(y)}. "
                    "Use jacobian for other outputs, or has_aux=True for extra ones."
                )
            return y, (y, split(aux, lambda _: False)[1])

        with restated(who):
            differentiate = jax.grad if mode == "reverse" or not leaves else _forward_gradient
            slopes, (y, aux) = differentiate(scalar, has_aux=True)(leaves)
        y = jnp.asarray(y)
        return (y, aux.fill([])) if has_aux else y, frame.blank().fill(slopes)

    return both


def _forward_gradient(f: Callable, has_aux: bool) -> Callable:
    def gradient(leaves: list[Any]) -> tuple[list[Any], Any]:
        parts = [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves]
        joined = lambda parts, sign: [
            jax.lax.complex(p[0], sign * p[1]) if isinstance(p, tuple) else p for p in parts
        ]
        slopes, aux = _jacfwd(lambda parts: f(joined(parts, 1)), has_aux=has_aux)(parts)
        # JAX's gradient in x + iy is df/dx - i df/dy.
        return [s.astype(jnp.result_type(x)) for s, x in zip(joined(slopes, -1), leaves)], aux

    return gradient


def _jacfwd(f: Callable, **options: Any) -> Callable:
    """`jax.jacfwd`, without its `vmap` over a single direction when there is only one."""

    def jacobian(xs: list[Any]) -> tuple[PyTree, Any]:
        if len(xs) != 1 or isinstance(xs[0], tuple) or jnp.ndim(xs[0]):
            return jax.jacfwd(f, **options)(xs)
        _, slopes, aux = jax.jvp(f, (xs,), ([jnp.ones_like(xs[0])],), has_aux=True)
        return jax.tree.map(lambda slope: [slope], slopes), aux

    return jacobian


def jacobian(
    f: Callable, argnums: Argnums = 0, *, mode: str = "auto", flat: bool = False
) -> Callable:
    """The Jacobian: the output's pytree of the input's pytrees, or one matrix with `flat=True`.

    >>> jacobian(lambda p: (p[0] * p[1], p[1]), flat=True)((2, 3)).tolist()
    [[3.0, 2.0], [0.0, 1.0]]

    `"auto"` takes reverse mode when there are more inputs than outputs, and otherwise forward
    mode. If JAX refuses that mode for `f`, it takes the other.
    """
    _check("jacobian", f, mode, ("auto", "forward", "reverse"))

    @_like(f)
    def matrix(*args: Any, **kwargs: Any) -> PyTree:
        return _jacobian("jacobian", *_select("jacobian", f, argnums, args, kwargs), mode, flat)

    return matrix


def _jacobian(who: str, g: Callable, x: PyTree, mode: str, flat: bool) -> PyTree:
    leaves, frame = split(x)
    on_leaves = lambda leaves: split(g(frame.fill(leaves)))

    def blocks_by(mode: str) -> tuple[list[list[Any]], Frame]:
        with restated(who):
            return (_jacfwd if mode == "forward" else jax.jacrev)(on_leaves, has_aux=True)(leaves)

    if not leaves:
        ys, out = on_leaves(leaves)
        blocks: list[list[Any]] = [[] for _ in ys]
    elif mode != "auto":
        blocks, out = blocks_by(mode)
    else:
        first, second = _modes_by_cost(on_leaves, leaves)
        try:
            blocks, out = blocks_by(first)
        except NotDifferentiableError:
            blocks, out = blocks_by(second)
    if not flat:
        return out.blank().fill([frame.blank().fill(row) for row in blocks])
    if not (leaves and blocks):
        raise ValueError(f"{who}: flat=True needs a floating leaf in the input and in the output")
    rows = lambda block, x: math.prod(block.shape[: block.ndim - jnp.ndim(x)])
    return jnp.block(
        [[b.reshape(rows(b, x), jnp.size(x)) for b, x in zip(row, leaves)] for row in blocks]
    )


def _modes_by_cost(f: Callable, xs: list[Any]) -> tuple[str, str]:
    size = lambda leaves: sum(map(jnp.size, leaves))
    if any(map(jnp.iscomplexobj, xs)):
        return "reverse", "forward"
    if size(xs) > 1:
        try:
            with restated("jacobian"):
                ys = jax.eval_shape(lambda: f(xs)[0])
        except UntraceableError:
            ys = f(xs)[0]
        if sum(math.prod(np.shape(y)) for y in ys) < size(xs) and not any(map(np.iscomplexobj, ys)):
            return "reverse", "forward"
    return "forward", "reverse"


def hessian(f: Callable, argnums: Argnums = 0, *, flat: bool = False) -> Callable:
    """The Jacobian of the Jacobian, laid out as `jax.hessian`'s or as one matrix with `flat=True`.

    >>> hessian(lambda p: p["a"] ** 2 * p["b"], flat=True)({"a": 1, "b": 3}).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    _check("hessian", f)

    @_like(f)
    def matrix(*args: Any, **kwargs: Any) -> PyTree:
        g, x = _select("hessian", f, argnums, args, kwargs)
        leaves, frame = split(x)
        outs = []

        def on_leaves(leaves: list[Any]) -> list[Any]:
            ys, out = split(g(frame.fill(leaves)))
            outs.append(out.blank())
            if flat and [jnp.shape(y) for y in ys] != [()]:
                raise TypeError("hessian: flat=True needs f to return one number")
            return ys

        first = lambda leaves: _jacobian("hessian", on_leaves, leaves, "auto", False)
        blocks = _jacobian("hessian", first, leaves, "auto", flat)
        fill = frame.blank().fill
        return blocks if flat else outs[0].fill([fill(list(map(fill, rows))) for rows in blocks])

    return matrix


def hvp(f: Callable) -> Callable:
    """The function `(x, v) -> H v`, with `H` the Hessian of `f` at `x`, which is never formed.

    >>> float(hvp(lambda x: x**3)(2, 10))
    120.0
    """
    gradient = _value_and_grad("hvp", f, 0, "reverse", False)

    def product(x: PyTree, v: PyTree) -> PyTree:
        x, v = along("hvp", x, v)
        with restated("hvp"):
            return push(lambda x: gradient(x)[1], (x,), (v,))[1]

    return product


def jvp_J(f: Callable) -> Callable:
    """Forward mode: the function `(x, dx) -> (y, dy)`. A leaf whose tangent is `None` is fixed.

    >>> y, dy = jvp_J(lambda y: 3 * y)(*jvp_J(lambda x: x * x)(2, 1))
    >>> float(y), float(dy)
    (12.0, 12.0)
    """
    _check("jvp_J", f)

    def forward(x: PyTree, dx: PyTree) -> tuple[PyTree, PyTree]:
        x, dx = along("jvp_J", x, dx)
        with restated("jvp_J"):
            return push(f, (x,), (dx,))

    return forward


def _identity(sensitivity: PyTree) -> PyTree:
    return sensitivity


def vjp_J(f: Callable) -> Callable:
    """Reverse mode: the function `(x, backprop=identity) -> (y, backprop)`.

    >>> y, backprop = vjp_J(lambda y: 3 * y)(*vjp_J(lambda x: x * x)(2))
    >>> float(y), float(backprop(1))
    (12.0, 12.0)

    The returned `backprop(dy)` is the sensitivity of the chain's first input. It is a pytree, so a
    compiled function can return it.
    """
    _check("vjp_J", f)

    def reverse(x: PyTree, backprop: Callable = _identity) -> tuple[PyTree, Callable]:
        if not callable(backprop):
            raise TypeError(f"vjp_J: backprop must be a function, not {_describe(backprop)}")
        leaves, frame = split(promote(x))
        with restated("vjp_J"):
            ys, pullback, out = jax.vjp(lambda xs: split(f(frame.fill(xs))), leaves, has_aux=True)
        earlier = Partial(backprop) if jax.tree_util.all_leaves([backprop]) else backprop
        return out.fill(ys), Partial(_backprop, earlier, pullback, frame.blank(), ys, out.blank())

    return reverse


def _backprop(
    earlier: Callable, pullback: Callable, frame: Frame, ys: list[Any], out: Frame, dy: PyTree
) -> PyTree:
    try:
        given = [None] * len(ys) if dy is None else out.pick(dy)
    except ValueError as error:
        raise TypeError(f"vjp_J: dy must have the structure of the output. {error}") from None
    zero_if_absent = [jnp.zeros_like(y) if d is None else d for y, d in zip(ys, given)]
    _, sensitivities = along("vjp_J", ys, zero_if_absent)
    with restated("vjp_J"):
        return earlier(frame.fill(*pullback(sensitivities)))


def _like(f: Callable) -> Callable:
    """Give a wrapper the name and signature of `f`, which `jit` uses for `static_argnames`."""
    return wraps(f, assigned=("__name__", "__qualname__"), updated=())


def _check(who: str, f: object, mode: str | None = None, modes: tuple[str, ...] = ()) -> None:
    if not callable(f):
        raise TypeError(f"{who}: f must be a function, not {_describe(f)}")
    if modes and mode not in modes:
        raise ValueError(f"{who}: mode must be one of {modes}, not {mode!r}")


def _select(
    who: str, f: Callable, argnums: Argnums, args: tuple, kwargs: dict[str, Any]
) -> tuple[Callable, PyTree]:
    """`f` as a function of the chosen arguments alone, and their promoted values."""
    single = isinstance(argnums, int)
    wanted = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(i, int) and -len(args) <= i < len(args) for i in wanted):
        raise TypeError(
            f"{who}: argnums={argnums}, but {len(args)} positional arguments were given"
        )
    places = [i % len(args) for i in wanted]
    if len(set(places)) < len(places):
        raise ValueError(f"{who}: argnums={argnums} names an argument twice")

    def g(x: PyTree) -> PyTree:
        chosen = dict(zip(places, [x] if single else x))
        return f(*(chosen.get(i, arg) for i, arg in enumerate(args)), **kwargs)

    values = tuple(promote(args[i]) for i in places)
    return g, values[0] if single else values


def _describe(x: Any) -> str:
    return f"an array of type {jax.typeof(x).str_short()}" if is_array(x) else type(x).__name__
