"""The operators of `fdiff.numerical`. They compute in NumPy, whatever JAX's precision."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial, wraps
from itertools import accumulate, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._errors import NotDifferentiableError
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import Frame, PyTree, is_concrete, is_inexact, promote, split
from fdiff.numerical._lines import axis
from fdiff.numerical._mixed import derivatives
from fdiff.numerical._options import Options
from fdiff.numerical._sampler import Sampler, as_numbers, fresh, invoke

Argnums = int | Sequence[int]
MAX_ORDER = 10


class Estimate(NamedTuple):
    """A result and, with the same structure, a bound on the absolute error of each number in it.

    The bound is itself an estimate. It is infinite where no derivative was found.
    """

    value: PyTree
    error: PyTree


def D(
    f: Callable,
    argnums: int = 0,
    *,
    order: int = 1,
    method: str = "adaptive",
    step: float | None = None,
    max_evals: int | None = None,
    workers: Executor | None = None,
    bounds: Sequence[Any] | None = None,
) -> Callable[..., Estimate]:
    """The derivative of a plain Python function in one scalar argument, to order 10.

    >>> import math
    >>> value, error = D(math.log)(1e-50)
    >>> print(f"{value:.9e}", abs(value - 1e50) <= error < 1e-9 * value)
    1.000000000e+50 True

    `method` is `"adaptive"`, or `"five-point"` for one fixed stencil. `step` is the first radius
    tried, or that stencil's spacing. `max_evals` limits the calls of `f` in all; the default is 200
    for each input. `workers` is an executor that makes them. `bounds` holds, for each positional
    argument, `None` or the `(lower, upper)` outside which `f` is not called.
    """
    options = Options("numerical.D", method, step, max_evals, workers, bounds)
    if not isinstance(argnums, int):
        raise TypeError(f"numerical.D: argnums must be one integer, not {argnums!r}")
    if not isinstance(order, int | np.integer) or isinstance(order, bool) or order < 0:
        raise ValueError(f"numerical.D: order must be a non-negative integer, not {order!r}")
    if order > MAX_ORDER:
        raise ValueError(f"numerical.D: order is at most {MAX_ORDER}, not {order}")

    def derivative(at: _Point) -> Estimate:
        if not (at.frame.tree.num_nodes == len(at.inputs) == 1 and at.inputs[0].ndim == 0):
            raise TypeError(
                f"numerical.D: argument {argnums} must be one real number. "
                "Use numerical.grad or numerical.jacobian for arrays and pytrees."
            )
        if order == 0:
            return at.pack(at.out.fill, at.outputs, [0 * y for y in at.outputs])
        return at.pack(at.out.fill, *map(at.by_output, at.tensor(order)))

    return _operator(f, argnums, options, derivative)


def grad(
    f: Callable,
    argnums: Argnums = 0,
    *,
    method: str = "adaptive",
    step: float | None = None,
    max_evals: int | None = None,
    workers: Executor | None = None,
    bounds: Sequence[Any] | None = None,
) -> Callable[..., Estimate]:
    """The gradient of a plain Python function that returns one number. Keywords as for `D`.

    >>> import math
    >>> slopes = grad(lambda p: p["a"] * math.exp(p["b"]))({"a": 2, "b": 0.0, "name": "x"}).value
    >>> print(f"{slopes['a']:.9f} {slopes['b']:.9f}", slopes["name"])
    1.000000000 2.000000000 None
    """
    options = Options("numerical.grad", method, step, max_evals, workers, bounds)

    def gradient(at: _Point) -> Estimate:
        at.require_scalar("Use numerical.jacobian for other outputs.")
        values, errors = (_cut(table[0], at.inputs) for table in at.tensor(1))
        return at.pack(at.frame.fill, values, errors, like=at.inputs)

    return _operator(f, argnums, options, gradient)


def jacobian(
    f: Callable,
    argnums: Argnums = 0,
    *,
    flat: bool = False,
    method: str = "adaptive",
    step: float | None = None,
    max_evals: int | None = None,
    workers: Executor | None = None,
    bounds: Sequence[Any] | None = None,
) -> Callable[..., Estimate]:
    """The Jacobian of a plain Python function, laid out as `fdiff.jacobian`'s. Keywords as for `D`.

    >>> jacobian(np.cumprod)(np.array([2.0, 3.0])).value.round(9).tolist()
    [[1.0, 0.0], [3.0, 2.0]]
    """
    options = Options("numerical.jacobian", method, step, max_evals, workers, bounds)
    return _operator(f, argnums, options, lambda at: at.layout(1, flat))


def hessian(
    f: Callable,
    argnums: Argnums = 0,
    *,
    flat: bool = False,
    method: str = "adaptive",
    step: float | None = None,
    max_evals: int | None = None,
    workers: Executor | None = None,
    bounds: Sequence[Any] | None = None,
) -> Callable[..., Estimate]:
    """The Hessian of a plain Python function, laid out as `fdiff.hessian`'s. Keywords as for `D`.

    >>> hessian(lambda a, b: a * a * b, (0, 1), flat=True)(1, 3).value.round(7)[0].tolist()
    [6.0, 2.0]

    For n inputs it searches n (n + 1) / 2 lines, each with the default budget of one input.
    """
    options = Options("numerical.hessian", method, step, max_evals, workers, bounds)

    def matrix(at: _Point) -> Estimate:
        if flat:
            at.require_scalar("Leave out flat=True for other outputs.")
        return at.layout(2, flat)

    return _operator(f, argnums, options, matrix)


def _operator(f: Callable, argnums: Argnums, options: Options, finish: Callable) -> Callable:
    if not callable(f):
        raise TypeError(f"{options.who}: f must be a function, not {type(f).__name__}")

    @wraps(f, assigned=("__name__", "__qualname__"), updated=())
    def operator(*args: Any, **kwargs: Any) -> Estimate:
        return finish(_Point(f, argnums, args, kwargs, options))

    return operator


class _Point:
    """One call of an operator: the chosen inputs, the outputs there, and their derivatives."""

    def __init__(
        self, f: Callable, argnums: Argnums, args: tuple, kwargs: dict[str, Any], options: Options
    ) -> None:
        self.options, who = options, options.who
        if not is_concrete((args, kwargs)):
            raise NotDifferentiableError(
                f"{who} was given a traced value at {call_site()}.\nInside JAX's transforms, "
                "differentiate fdiff.blackbox(f) with the ordinary operators."
            )
        places = _places(who, argnums, len(args))
        args = tuple(_promote(arg) if i in places else arg for i, arg in enumerate(args))
        chosen = args[places[0]] if isinstance(argnums, int) else tuple(args[i] for i in places)
        self.frame = split(chosen)[1].blank()
        starts = [0, *accumulate(len(jax.tree.leaves(arg)) for arg in args)]
        moving = [
            starts[i] + k
            for i in places
            for k, leaf in enumerate(jax.tree.leaves(args[i]))
            if is_inexact(leaf)
        ]
        self.sampler = Sampler(f, (args, kwargs), moving, self._read, options)
        self.inputs = self.sampler.inputs
        if complaint := options.outside(args):
            raise complaint
        result = as_numbers(invoke(f, (), jax.tree.map(fresh, (args, kwargs))))
        outputs, out = split(result)
        self.outputs, self.out = [np.asarray(y) for y in outputs], out.blank()
        self.sampler.centre_on(result)

    def _read(self, result: PyTree) -> list[Any]:
        try:
            return self.out.pick(as_numbers(result))
        except ValueError as error:
            who = self.options.who
            raise TypeError(
                f"{who}: f's result changes structure near the point. {error}"
            ) from None

    def require_scalar(self, advice: str) -> None:
        if self.out.tree.num_nodes != 1 or [y.shape for y in self.outputs] != [()]:
            raise TypeError(f"{self.options.who}: f must return one real number. {advice}")

    def tensor(self, order: int) -> tuple[np.ndarray, ...]:
        """Values and errors: a row for each output, then `order` axes over the inputs."""
        n, budget = self.sampler.point.x.size, self.options.max_evals
        entries = list(product([[axis(i)] for i in range(n)], repeat=order))
        values, errors = derivatives(self.sampler, entries, order, budget and budget - 1)
        if self.sampler.refusal and np.isnan(values).all():
            raise NotDifferentiableError(
                f"{self.options.who} at {call_site()}: f cannot be evaluated on either side of "
                f"the point. It raised {self.sampler.refusal!r}."
            ) from self.sampler.refusal
        errors = np.where(np.isnan(errors), np.inf, errors)
        return tuple(t.T.reshape(t.shape[1], *[n] * order) for t in (values, errors))

    def by_output(self, table: np.ndarray) -> list[np.ndarray]:
        return _cut(table.ravel(), self.outputs)

    def layout(self, order: int, flat: bool) -> Estimate:
        """A Jacobian or a Hessian, as one matrix or as pytrees within pytrees."""
        tables = self.tensor(order)
        if flat:
            value, error = (table[0] if order == 2 else table for table in tables)
            widest = np.zeros((), np.result_type(*self.outputs) if self.outputs else float)
            return self.pack(lambda one: one[0], [value], [error], like=[widest])

        def nest(table: np.ndarray, levels: list[tuple[Frame, list]], start: int) -> PyTree:
            if not levels:
                return table
            (frame, leaves), rest = levels[0], levels[1:]
            blocks = zip(_cut(table, leaves, start), leaves)
            return frame.fill([nest(block, rest, start + leaf.ndim) for block, leaf in blocks])

        levels = [(self.out, self.outputs), *[(self.frame, self.inputs)] * order]
        values, errors = (nest(table, levels, 0) for table in tables)
        fill = partial(jax.tree.unflatten, jax.tree.structure(values))
        like = [y for y in self.outputs for _ in range(len(self.inputs) ** order)]
        return self.pack(fill, jax.tree.leaves(values), jax.tree.leaves(errors), like=like)

    def pack(self, fill: Callable, values: list, errors: list, like: Any = None) -> Estimate:
        """Round each value and error to the dtype of an output, or of `like`."""
        dtypes = [leaf.dtype for leaf in (self.outputs if like is None else like)]
        with np.errstate(all="ignore"):
            rounded = [np.asarray(v).astype(dtype) for v, dtype in zip(values, dtypes)]
            errors = [e + np.fmax(abs(r - v), 0) for r, v, e in zip(rounded, values, errors)]
            errors = [np.asarray(e).astype(dtype)[()] for e, dtype in zip(errors, dtypes)]
        return Estimate(fill([r[()] for r in rounded]), fill(errors))


def _places(who: str, argnums: Argnums, count: int) -> list[int]:
    wanted = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(i, int) and -count <= i < count for i in wanted):
        raise TypeError(f"{who}: argnums={argnums}, but {count} positional arguments were given")
    places = [i % count for i in wanted]
    if len(set(places)) < len(places):
        raise ValueError(f"{who}: argnums={argnums} names an argument twice")
    return places


def _promote(x: PyTree) -> PyTree:
    """As `promote`, but to float64 even where JAX's default is float32."""
    typed = isinstance(x, jax.Array | np.ndarray | np.generic)
    return np.asarray(x, float) if typed and jnp.issubdtype(x.dtype, jnp.integer) else promote(x)


def _cut(table: np.ndarray, leaves: Sequence[np.ndarray], at: int = 0) -> list[np.ndarray]:
    """Split the flat axis `at` into one block for each leaf, with that leaf's shape."""
    blocks = np.split(table, list(accumulate(leaf.size for leaf in leaves)), at)
    before, after = table.shape[:at], table.shape[at + 1 :]
    return [block.reshape((*before, *leaf.shape, *after)) for block, leaf in zip(blocks, leaves)]
