"""`rounding` and `cancellations`: how far rounding has moved a result, and from which lines."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._errors import FdiffError
from fdiff._tracing.closures import pruned
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import Frame, is_concrete, is_inexact, split
from fdiff.numerical._draws import draws
from fdiff.numerical._jumps import MARGIN
from fdiff.numerical._operators import Estimate

# Each draw costs about one derivative. A single one is too often small by chance.
_DRAWS = 2
# Lines are compared with each other, which takes a steadier mean.
_DRAWS_OF_A_LINE = 12
# A line with a smaller share is not listed.
_LEAST_SHARE = 0.01


def rounding(f: Callable) -> Callable[..., Estimate]:
    """`f`'s result, and an estimate of how far rounding has moved each element of it.

    >>> value, error = rounding(lambda x: jnp.exp(x) - 1)(jnp.float32(1e-5))
    >>> print(f"{value:.3e}", bool(abs(value - np.expm1(1e-5)) < error < 1e-6))
    1.001e-05 True

    Each operation counts at the precision that it really has. Arrays that already have their dtype
    are taken as exact. The error is infinite where the result is not finite, and has no derivative.
    As with `jax.jit`, the returned function traces `f` once for each shape of arguments.
    """
    compiled = _compiled("numerical.rounding", f, _DRAWS)

    @wraps(f, assigned=("__name__", "__qualname__"), updated=())
    def estimate(*args: Any, **kwargs: Any) -> Estimate:
        with restated("numerical.rounding"):
            value, (errors, _) = _result(f, args, kwargs), compiled(args, kwargs, None)
        ys, frame = split(value)
        unknown = lambda y, error: jnp.where(jnp.isfinite(y) & ~jnp.isnan(error), error, jnp.inf)
        return Estimate(value, frame.blank().fill(list(map(unknown, ys, errors))))

    return estimate


class Cancellation(NamedTuple):
    """A line of the source, and its share of the result's rounding error, from 0 to 1."""

    file: str
    line: int
    share: float

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.share:.0%}"


class _Cancellations(list[Cancellation]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no rounding errors"


def cancellations(f: Callable) -> Callable[..., Sequence[Cancellation]]:
    """A function that lists the lines whose rounding moves the result of `f` most, worst first.

    >>> def growth(x):
    ...     factor = jnp.exp(x)
    ...     return (factor - 1) / x
    >>> [(found.line, round(found.share, 2)) for found in cancellations(growth)(1e-5)]
    [(2, 1.0)]

    The line listed is the one that rounds; a later one may be what magnifies its error. A share is
    of the squared relative errors of all the result's elements. The arguments must be concrete.
    """
    examine = examiner("numerical.cancellations", f)
    return lambda *args, **kwargs: examine(*args, **kwargs)[1]


def examiner(who: str, f: Callable) -> Callable[..., tuple[np.ndarray, _Cancellations]]:
    """A function that gives the errors of all of the result's elements, and the lines to blame."""
    compiled = _compiled(who, f, _DRAWS_OF_A_LINE)

    def examine(*args: Any, **kwargs: Any) -> tuple[np.ndarray, _Cancellations]:
        by_line, site = partial(compiled, args, kwargs), call_site()
        with restated(who):
            ys, (errors, lines) = split(_result(f, args, kwargs))[0], by_line(-1)
        if not is_concrete((ys, errors)):
            raise TypeError(
                f"{who} at {site} needs concrete values. Call it outermost, as in "
                "cancellations(jax.jit(f)) or cancellations(jax.vmap(f))."
            )
        # A result that is zero has an error of underflow, and yet has lost no digits.
        floors = [np.full(e.shape, float(jnp.finfo(e.dtype).tiny) ** 0.75) for e in errors]
        scale = _flat(ys) + _flat(errors) + _flat(floors)
        known = np.isfinite(scale)
        if known.size and not known.any():
            raise FdiffError(
                f"{who} at {site}: the result or its error is not finite.\n"
                "Look for the first overflow or NaN with jax.debug_infs or jax.debug_nans."
            )
        squares = lambda k: np.square(_flat(by_line(k)[0])[known] / scale[known]).sum()
        shares = Counter({line: squares(k) for k, line in enumerate(lines.rest)})
        shares[site] += shares.pop("", 0)  # The arguments' own rounding has no line in `f`.
        return _flat(errors), _ranked(shares)

    return examine


def _result(f: Callable, args: tuple, kwargs: dict) -> Any:
    """As JAX computes it. On their own numbers, Python and NumPy would round in other ways."""
    args, kwargs = jax.tree.map(lambda x: jnp.asarray(x) if is_inexact(x) else x, (args, kwargs))
    return f(*args, **kwargs)


def _flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(np.abs(x).astype(float).ravel() for x in arrays)])


def _ranked(squares: Counter) -> _Cancellations:
    total, found = sum(squares.values()), _Cancellations()
    for site, square in squares.most_common():
        file, _, line = site.rpartition(":")
        if square > _LEAST_SHARE * total:
            found.append(Cancellation(file, int(line) if file else 0, float(square / total)))
    return found


def _compiled(who: str, f: Callable, count: int) -> Callable:
    """`(args, kwargs, line) ->` the errors of the floating results, and a frame of the lines."""
    if not callable(f):
        raise TypeError(f"{who}: f must be a function, not {type(f).__name__}")

    @partial(jax.jit, static_argnums=2)
    def errors(floats: list, frame: Frame, narrowed: tuple, line: Any) -> tuple[list[Array], Frame]:
        results = lambda *floats: split(_result(f, *frame.fill(floats)))[0]
        rows, lines = draws(pruned(results, *floats), floats, narrowed, count, line)
        # Fused into their mean, the draws would take XLA's slow path for several indices.
        rows = list(map(lax.optimization_barrier, rows))
        return [reduce(jnp.add, abs(row)) * (MARGIN / count) for row in rows], split(lines)[1]

    def compiled(args: tuple, kwargs: dict, line: Any) -> tuple[list[Array], Frame]:
        floats, frame = split((args, kwargs))
        is_narrowed = lambda x: getattr(x, "dtype", float) != jax.typeof(x).dtype
        return errors(floats, frame, tuple(map(is_narrowed, floats)), line)

    return compiled
