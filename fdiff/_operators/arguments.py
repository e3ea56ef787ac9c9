"""What every operator does with its arguments: checks, selection and promotion."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np

from fdiff._tracing.trees import PyTree, is_array, promote

Argnums = int | Sequence[int]


def like(f: Callable) -> Callable:
    """Give a wrapper the name and signature of `f`, which `jit` uses for `static_argnames`."""
    return wraps(f, assigned=("__name__", "__qualname__"), updated=())


def check(who: str, f: object, mode: str | None = None, modes: tuple[str, ...] = ()) -> None:
    if not callable(f):
        raise TypeError(f"{who}: f must be a function, not {describe(f)}")
    if modes and mode not in modes:
        raise ValueError(f"{who}: mode must be one of {modes}, not {mode!r}")


def is_index(i: object) -> bool:
    return isinstance(i, int | np.integer) and not isinstance(i, bool)


def select(
    who: str, f: Callable, argnums: Argnums, args: tuple, kwargs: dict[str, Any]
) -> tuple[Callable, PyTree]:
    """`f` as a function of the chosen arguments alone, and their promoted values."""
    single = not isinstance(argnums, Sequence)
    wanted: list[Any] = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(map(is_index, wanted)):
        raise TypeError(f"{who}: argnums must be an integer or a tuple of them, not {argnums!r}")
    if not all(-len(args) <= i < len(args) for i in wanted):
        raise TypeError(
            f"{who}: argnums={argnums}, but {len(args)} positional arguments were given"
        )
    places = [i % len(args) for i in wanted]
    if len(set(places)) < len(places):
        raise ValueError(f"{who}: argnums={argnums} names an argument twice")

    def g(x: PyTree) -> PyTree:
        chosen = dict(zip(places, [x] if single else x))
        return as_number(f(*(chosen.get(i, arg) for i, arg in enumerate(args)), **kwargs))

    values = tuple(promote(args[i]) for i in places)
    return g, values[0] if single else values


def as_number(y: PyTree) -> PyTree:
    """A result that is one Python int, as in `x if x > 0 else 0`, stands for a real number."""
    return float(y) if type(y) is int else y


def describe(x: Any) -> str:
    is_typed = is_array(x) and hasattr(x, "dtype")
    return f"an array of type {jax.typeof(x).str_short()}" if is_typed else type(x).__name__
