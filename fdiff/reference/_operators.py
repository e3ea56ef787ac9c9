"""The derivative operators. `_push` and `_pull` make the tags; the rest is built on those two."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fdiff.reference._plain import Number
from fdiff.reference._tags import Forward, Reverse, is_number, one_like, zero_like
from fdiff.reference._trees import Tree, counterparts, drop, fill, map_numbers, numbers

Argnums = int | Sequence[int]


def _push(f: Callable, x: Tree, dxs: Sequence[Number | None]) -> tuple[Tree, list[Number]]:
    """Forward mode: `f(x)` and the tangents of its numbers, given those of the numbers of `x`."""
    with Forward() as tag:
        xs = [x if dx is None else tag.perturb(x, dx) for x, dx in zip(numbers(x), dxs)]
        y = f(fill(x, xs))
        return map_numbers(tag.peel, y), [tag.tangent(number) for number in numbers(y)]


def _pull(f: Callable, x: Tree) -> tuple[Tree, Callable]:
    """Reverse mode: `f(x)`, and the map from its numbers' sensitivities to those of `x`."""
    with Reverse() as tag:
        xs = [tag.perturb(number) for number in numbers(x)]
        ones = [one_like(number) for number in xs]
        y = f(fill(x, xs))
        ys = numbers(y)

        def pullback(dys: Sequence[Number | None]) -> list[Number]:
            seeds = [(y, dy) for y, dy in zip(ys, dys) if dy is not None]
            return [one * dx for one, dx in zip(ones, tag.sensitivities(seeds, xs))]

        return map_numbers(tag.peel, y), pullback


def _slopes(f: Callable, x: Tree, mode: str) -> tuple[Tree, Iterator[list[Number]]]:
    """`f(x)` and its Jacobian's rows, one for each number of the result, computed on demand."""
    if mode == "forward" and numbers(x):
        passes = [_push(f, x, direction) for direction in _basis(x)]
        return passes[0][0], map(list, zip(*(column for _, column in passes)))
    y, pullback = _pull(f, x)
    return y, map(pullback, _basis(y))


def _basis(tree: Tree) -> Iterator[list[Number | None]]:
    # None and not 0 off the diagonal: 0 times an infinite slope would be NaN.
    xs = numbers(tree)
    return ([one_like(x) if i == j else None for i in range(len(xs))] for j, x in enumerate(xs))


def D(f: Callable, argnums: int = 0, *, order: int = 1, mode: str = "forward") -> Callable:
    """The derivative of `f` in one scalar argument. The result may be a tree, or a function.

    >>> from fractions import Fraction
    >>> D(lambda x: 1 / x, order=2)(Fraction(3))
    Fraction(2, 27)

    Each order adds a tag, and each tag about triples the cost of a multiplication.
    """
    _check("D", f, mode, ("forward", "reverse"))
    if not isinstance(argnums, int):
        raise TypeError(f"D: argnums must be one integer, not {argnums!r}; use grad for several")
    if type(order) is not int or order < 0:
        raise ValueError(f"D: order must be a non-negative integer, not {order!r}")
    if order != 1:
        return D(D(f, argnums, mode=mode), argnums, order=order - 1, mode=mode) if order else f

    def derivative(*args: Any, **kwargs: Any) -> Tree:
        g, x = _select("D", f, argnums, args, kwargs)
        if not is_number(x) or not numbers(x):
            raise TypeError(
                f"D: argument {argnums} must be one number, not {type(x).__name__}. "
                "Use grad or jacobian for tuples, lists and dicts."
            )
        y, rows = _slopes(g, x, mode)

        # A function in the result has closed over a tag that is now dead. Reviving that tag would
        # confuse two nested calls of the function, so each call runs `g` again under a fresh one.
        def later(index: int) -> Callable:
            return lambda *a, **k: D(lambda x: _functions(g(x))[index](*a, **k), mode=mode)(x)

        functions = map(later, range(len(_functions(y))))
        slopes = [slope for (slope,) in rows]
        return fill(y, slopes, otherwise=lambda leaf: next(functions) if callable(leaf) else None)

    return derivative


def _functions(tree: Tree) -> list[Callable]:
    leaves: list[Any] = []
    map_numbers(drop, tree, otherwise=leaves.append)
    return [leaf for leaf in leaves if callable(leaf)]


def value_and_grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """A function that returns the number `f(...)` and its gradient.

    >>> value_and_grad(lambda p: p[0] * p[1])((2.0, 3.0))
    (6.0, (3.0, 2.0))

    With `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), gradient)`.
    """
    _check("grad", f, mode, ("forward", "reverse"))

    def both(*args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        g, x = _select("grad", f, argnums, args, kwargs)
        y, rows = _slopes(g, x, mode)
        if has_aux and not (isinstance(y, tuple | list) and len(y) == 2):
            raise TypeError("grad: with has_aux=True, f must return a pair (value, aux)")
        value = y[0] if has_aux else y
        if not is_number(value) or not numbers(value):
            raise TypeError(
                f"grad: f must return one number, not {type(value).__name__}. "
                "Use jacobian for other outputs, or has_aux=True for extra ones."
            )
        return y, fill(x, next(rows), otherwise=drop)

    return both


def grad(
    f: Callable, argnums: Argnums = 0, *, mode: str = "reverse", has_aux: bool = False
) -> Callable:
    """The gradient of `f`, with `None` for leaves that are not numbers.

    >>> grad(lambda p: p["w"] ** 2 if p["on"] else 0.0)({"w": 3.0, "on": True})
    {'w': 6.0, 'on': None}

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, mode=mode, has_aux=has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Tree:
        y, slopes = both(*args, **kwargs)
        return (slopes, y[1]) if has_aux else slopes

    return gradient


def jacobian(
    f: Callable, argnums: Argnums = 0, *, mode: str = "auto", flat: bool = False
) -> Callable:
    """The Jacobian: the result's tree of the argument's trees, or a list of rows with `flat=True`.

    >>> jacobian(lambda p: (p[0] * p[1], p[1]), flat=True)((2.0, 3.0))
    [[3.0, 2.0], [0.0, 1.0]]

    `"auto"` takes forward mode for one input, and otherwise reverse mode, which calls `f` once.
    """
    _check("jacobian", f, mode, ("auto", "forward", "reverse"))

    def matrix(*args: Any, **kwargs: Any) -> Tree:
        g, x = _select("jacobian", f, argnums, args, kwargs)
        y, rows = _slopes(g, x, "forward" if mode == "auto" and len(numbers(x)) == 1 else mode)
        if flat:
            return list(rows)
        return fill(y, [fill(x, row, otherwise=drop) for row in rows], otherwise=drop)

    return matrix


def hessian(f: Callable, argnums: Argnums = 0, *, flat: bool = False) -> Callable:
    """The Jacobian of the Jacobian.

    >>> hessian(lambda p: p[0] ** 2 * p[1], flat=True)((1.0, 3.0))
    [[6.0, 2.0], [2.0, 0.0]]
    """
    _check("hessian", f)
    return jacobian((grad if flat else jacobian)(f, argnums), argnums, flat=flat)


def laplacian(f: Callable, argnums: Argnums = 0) -> Callable:
    """The sum of the second derivatives in each number of an argument.

    >>> laplacian(lambda p: p[0] ** 2 * p[1] ** 3)((1.0, 2.0))
    28.0
    """
    _check("laplacian", f)

    def total(*args: Any, **kwargs: Any) -> Tree:
        g, x = _select("laplacian", f, argnums, args, kwargs)
        xs, y = numbers(x), g(x)
        sums = list(map(zero_like, numbers(y)))
        for i, number in enumerate(xs):
            along = lambda t, i=i: g(fill(x, [*xs[:i], t, *xs[i + 1 :]]))
            sums = [a + b for a, b in zip(sums, numbers(D(along, order=2)(number)))]
        return fill(y, sums, otherwise=drop)

    return total


def jvp_J(f: Callable) -> Callable:
    """Forward mode: the function `(x, dx) -> (y, dy)`. A number whose tangent is `None` is fixed.

    >>> jvp_J(lambda y: 3 * y)(*jvp_J(lambda x: x * x)(2.0, 1.0))
    (12.0, 12.0)
    """
    _check("jvp_J", f)

    def forward(x: Tree, dx: Tree) -> tuple[Tree, Tree]:
        y, dys = _push(f, x, counterparts(x, dx))
        dys = [zero_like(number) + dy for number, dy in zip(numbers(y), dys)]
        return y, fill(y, dys, otherwise=drop)

    return forward


def vjp_J(f: Callable) -> Callable:
    """Reverse mode: the function `(x, backprop=identity) -> (y, backprop)`.

    >>> y, backprop = vjp_J(lambda y: 3 * y)(*vjp_J(lambda x: x * x)(2.0))
    >>> y, backprop(1.0)
    (12.0, 12.0)
    """
    _check("vjp_J", f)

    def reverse(x: Tree, backprop: Callable = lambda dx: dx) -> tuple[Tree, Callable]:
        if not callable(backprop):
            raise TypeError(f"vjp_J: backprop must be a function, not {type(backprop).__name__}")
        y, pullback = _pull(f, x)
        return y, lambda dy: backprop(fill(x, pullback(counterparts(y, dy)), otherwise=drop))

    return reverse


def while_loop(cond: Callable, body: Callable, init: Tree) -> Tree:
    """Apply `body` while `cond` holds. Perturbations pass through Python's own loop.

    >>> D(lambda p: while_loop(lambda x: x < 100, lambda x: p * x, 1.0))(2.0)
    448.0
    """
    state = init
    while cond(state):
        state = body(state)
    return state


def _check(who: str, f: object, mode: str | None = None, modes: tuple[str, ...] = ()) -> None:
    if not callable(f):
        raise TypeError(f"{who}: f must be a function, not {type(f).__name__}")
    if modes and mode not in modes:
        raise ValueError(f"{who}: mode must be one of {modes}, not {mode!r}")


def _select(
    who: str, f: Callable, argnums: Argnums, args: tuple, kwargs: dict[str, Any]
) -> tuple[Callable, Tree]:
    """`f` as a function of the chosen arguments alone, and their values."""
    if isinstance(argnums, int):
        of_tuple, (x,) = _select(who, f, (argnums,), args, kwargs)
        return lambda x: of_tuple((x,)), x
    if not all(isinstance(i, int) and -len(args) <= i < len(args) for i in argnums):
        raise TypeError(f"{who}: argnums={argnums}, but there are {len(args)} positional arguments")
    places = [i % len(args) for i in argnums]
    if len(set(places)) < len(places):
        raise ValueError(f"{who}: argnums={argnums} names an argument twice")

    def g(values: tuple) -> Tree:
        chosen = dict(zip(places, values))
        return f(*(chosen.get(i, arg) for i, arg in enumerate(args)), **kwargs)

    return g, tuple(args[i] for i in places)
