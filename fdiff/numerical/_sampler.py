"""A Python function of pytrees, seen as a map between flat float64 vectors near one point."""

import copy
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._errors import NotDifferentiableError
from fdiff._tracing.sites import error_site
from fdiff._tracing.trees import PyTree, is_array, is_inexact
from fdiff.numerical._lines import Line, Point
from fdiff.numerical._options import Options
from fdiff.numerical._search import Sampling, Slope

# What a function raises beyond the edge of its domain.
DOMAIN_ERRORS = (ValueError, ArithmeticError)
# How many searches put their points into one batch for an executor.
ABREAST = 64
_LEAKS = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.UnexpectedTracerError,
)


def fresh(leaf: Any) -> Any:
    """A copy that the function may modify. A floating scalar is a NumPy scalar."""
    if is_inexact(leaf):
        return np.array(leaf)[()]
    return copy.copy(leaf) if isinstance(leaf, np.ndarray) else leaf


def invoke(f: Callable, caught: tuple, call: tuple[tuple, dict[str, Any]]) -> Any:
    """`f`'s result, or the exception if it is one of `caught`. May run in another process."""
    try:
        result = f(*call[0], **call[1])
        # A function may hand back a buffer that its next call overwrites.
        return result if isinstance(result, float) else jax.tree.map(fresh, result)
    except _LEAKS as error:
        raise closure_error(f, error_site(error)) from error
    except caught as error:
        return error


def closure_error(f: Callable, site: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{getattr(f, '__name__', f)} at {site} closes over a value that JAX is tracing, which "
        "finite differences cannot reach.\nPass that value as an argument of fdiff.blackbox(f)."
    )


def _probe(f: Callable, caught: tuple, call: tuple[tuple, dict[str, Any]]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return invoke(f, caught, call)
    except Exception as error:
        error.add_note(
            f"Finite differences called the function with {reprlib.repr(call[0])}. "
            "If that is outside its domain, pass bounds=."
        )
        raise


def as_numbers(result: PyTree) -> PyTree:
    """Make floats of what stands for them: an `mpf`, a data frame, the 0 from `max(x, 0)`."""

    def convert(leaf: Any) -> Any:
        if is_array(leaf):
            return leaf
        if hasattr(leaf, "__array__"):
            return np.asarray(leaf)
        return float(leaf) if hasattr(leaf, "__float__") else leaf

    if type(result) is int or isinstance(result, float):
        return np.float64(result) if type(result) is int else result
    return jax.tree.map(convert, result)


def flat(leaves: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.asarray(leaf, float).ravel() for leaf in leaves)])


class Sampler:
    """Calls `f` with the leaves `moving` of `call = (args, kwargs)` displaced.

    `read` lists the floating leaves of a result.
    """

    def __init__(
        self,
        f: Callable,
        call: tuple[tuple, dict[str, Any]],
        moving: Sequence[int],
        read: Callable[[PyTree], list[Any]],
        options: Options,
        caught: tuple = (),
    ) -> None:
        self.f, self.moving, self.read, self.options = f, moving, read, options
        self.caught = (*DOMAIN_ERRORS, *caught)
        self.tree: Any
        self.leaves, self.tree = jax.tree.flatten(call)
        self.inputs = [np.asarray(self.leaves[i]) for i in moving]
        self.point = self._point(call[0])
        self.refusal: Exception | None = None  # The last domain error.

    def _point(self, args: tuple) -> Point:
        who, bounds = self.options.who, dict(enumerate(self.options.limits(args)))
        if any(np.iscomplexobj(x) for x in self.inputs):
            raise TypeError(f"{who}: finite differences do not support complex inputs")
        columns = []
        for i, x in zip(self.moving, self.inputs):
            info = jnp.finfo(x.dtype)
            lower, upper = self.options.fitted(x, *bounds.get(i, (None, None)))
            lower = np.fmin(_inward(lower, x.dtype, np.inf), x)
            upper = np.fmax(_inward(upper, x.dtype, -np.inf), x)
            columns.append((x, lower, upper, np.full(x.size, info.eps), np.full(x.size, info.tiny)))
        return Point(*(flat(column[k] for column in columns) for k in range(len(Point._fields))))

    def centre_on(self, result: PyTree) -> None:
        """Record the result at the point. Only its finite entries are sampled from now on."""
        outs = [np.asarray(out) for out in self.read(result)]
        if any(map(np.iscomplexobj, outs)):
            raise TypeError(
                f"{self.options.who}: finite differences do not support complex outputs"
            )
        centre = flat(outs)
        eps = flat(np.full(out.size, _eps(out.dtype)) for out in outs)
        self.finite = np.isfinite(centre)
        self.centre, self.eps = centre[self.finite], eps[self.finite]

    def run(self, searches: Iterable[tuple[Line, Sampling]]) -> Iterator[Slope]:
        """Drive the searches to their ends: in turn, or abreast if there is an executor."""
        searches = iter(searches)
        while group := list(islice(searches, ABREAST if self.options.workers else 1)):
            yield from self._abreast(group)

    def _abreast(self, group: list[tuple[Line, Sampling]]) -> list[Slope]:
        slopes: dict[int, Slope] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(group)))
        while replies:
            requests = {}
            for k, reply in replies.items():
                try:
                    requests[k] = group[k][1].send(reply)
                except StopIteration as end:
                    slopes[k] = end.value
            calls = (call for k, ts in requests.items() for call in self._calls(group[k][0], ts))
            apply = self.options.workers.map if self.options.workers else map
            rows = map(self._row, apply(partial(_probe, self.f, self.caught), calls))
            replies = {k: np.array(list(islice(rows, len(ts)))) for k, ts in requests.items()}
        return [slopes[k] for k in range(len(group))]

    def _calls(self, line: Line, offsets: np.ndarray) -> Iterator[tuple[tuple, dict[str, Any]]]:
        for moved in line.moved(offsets):
            x, start = self.point.x.copy(), 0
            x[line.direction.index] = moved
            displaced = {}
            for i, like in zip(self.moving, self.inputs):
                part = x[start : (start := start + like.size)]
                displaced[i] = part.reshape(like.shape).astype(like.dtype)[()]
            yield self.tree.unflatten(
                [displaced[i] if i in displaced else fresh(v) for i, v in enumerate(self.leaves)]
            )

    def _row(self, result: Any) -> np.ndarray:
        if isinstance(result, Exception):
            self.refusal = result
            return np.full_like(self.centre, np.nan)
        outs = self.read(result)
        if any(map(np.iscomplexobj, outs)):  # Python's answer to (-1.0) ** 0.5.
            return np.full_like(self.centre, np.nan)
        row = flat(outs)
        if row.shape != self.finite.shape:
            raise TypeError(
                f"{self.options.who}: f returned {row.size} numbers near the point and "
                f"{self.finite.size} at it; the shape of its result must not depend on values"
            )
        return row[self.finite]


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else float).eps)


def _inward(bound: np.ndarray, dtype: Any, inside: float) -> np.ndarray:
    """The bound as a number of `dtype`, rounded so that it is never overstepped."""
    rounded = bound.astype(dtype)
    overstepped = rounded < bound if inside > 0 else rounded > bound
    return np.where(overstepped, np.nextafter(rounded, np.array(inside, dtype)), rounded)
