"""`quad`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral as Whole
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from fdiff._device.lanes import constant_unless, read
from fdiff._errors import Status
from fdiff._jaxpr.precision import check, products, roundoff
from fdiff._quad.adaptive import Outcome
from fdiff._quad.constructs import Accepted, Integral, Settings
from fdiff._quad.panels import Ends, Task
from fdiff._quad.segments import Search, at_place, frozen_along, moving_ends
from fdiff._quad.substitution import inner_point, sampler, spotter
from fdiff._switch.freezing import Frozen
from fdiff._switch.steep import SINGULAR
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.info import Info
from fdiff._tracing.options import check_tolerances, listed, times
from fdiff._tracing.packing import pack, unpack
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_array, is_concrete, is_inexact

# The default of `max_steps`. Storage for that many panels is allocated in advance.
_MAX_STEPS = 1000
# Bits -> the default rtol. Where it cannot be met, `_RELAXED` times it is accepted.
_RTOL, _RELAXED = {64: 1e-8, 32: 1e-5}, 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuadratureInfo(Info):
    """`error` is the estimated error, like the integral, and `residual` its largest element."""

    error: PyTree


def quad(
    f: Callable[[Array], PyTree],
    a: Any,
    b: Any,
    *,
    rtol: Any = None,
    atol: Any = None,
    points: Any = None,
    max_steps: int | None = None,
    precision: str = "highest",
    full_output: bool = False,
) -> Any:
    """The integral of `f(x)`, any pytree, over the scalar `x` from `a` to `b`.

    The limits may be infinite, and `f` singular at them or at the inner `points`. Derivatives in
    the limits, the points and whatever `f` closes over have error control of their own:

    >>> import fdiff, jax.numpy as jnp
    >>> bessel = lambda p: fdiff.quad(lambda x: jnp.exp(p * x) / jnp.sqrt(1 - x * x), -1, 1)
    >>> [round(float(x), 8) for x in fdiff.value_and_grad(bessel)(1.0)]
    [3.97746326, 1.77549969]

    Each element's estimated error is at most `atol + rtol * abs(value)`, unless rounding or
    cancellation sets a floor. Switches in `f` are located as by `odeint`. A failure raises
    `ConvergenceError`, or gives NaN where values are traced. With `full_output` the result is
    `(value, info)`, and a failed value is the best that was found, with zero derivative.
    """
    check("quad", precision)
    if not callable(f):
        raise TypeError(f"quad: f must be a function of x, not {f!r}")
    max_steps = _MAX_STEPS if max_steps is None else max_steps
    if not isinstance(max_steps, Whole) or isinstance(max_steps, bool) or max_steps < 1:
        raise ValueError(f"quad: max_steps must be a positive Python integer, not {max_steps!r}")
    given = a, b, listed(points)
    limits = [times("quad", *named) for named in zip(("a", "b", "points"), given, (0, 0, 1))]
    for name, limit in zip("ab", limits):
        if is_concrete(limit) and np.isnan(limit):
            raise ValueError(f"quad at {call_site()}: the limit {name} is NaN")
    with products(precision):
        integrand, like = _traced(f, limits)
        dtype = integrand.result.dtype
        settings, site = Settings(int(max_steps), roundoff([integrand])), call_site()
        tolerances = _tolerances(rtol, atol, like, dtype, settings.roundoff)

        integral = lambda *parts: Integral(settings, site=site)(_task(tolerances, *parts))

        marks = lambda: jnp.concatenate([jnp.asarray(x, dtype).ravel() for x in given])
        with restated("quad"):
            outcome = _between(integral, integrand, marks, *limits)
        leaves, tree = jax.tree.flatten(like)
        shaped = lambda vector: jax.tree.unflatten(tree, unpack(vector, leaves))
        if not full_output:
            return shaped(Accepted(settings, site=site)(outcome))
    converged, error = outcome.status == Status.CONVERGED, lax.stop_gradient(outcome.error)
    errors = jax.tree.map(jnp.abs, shaped(error))
    info = QuadratureInfo(converged, outcome.status, outcome.steps, error.max(initial=0), errors)
    return shaped(constant_unless(converged, outcome.value)), info


def _between(
    integral: Callable, f: Closure, marks: Callable[[], Array], a: Array, b: Array, given: Array
) -> Outcome:
    """The integral from `a` to `b`. `marks()` gives the limits and then the `given` points.

    It is a function so that the edges are computed inside the integrand's closure; see `sampler`.
    """
    endless = [not is_concrete(x) or bool(np.isinf(x)) for x in (a, b)]
    rising = not endless[0] and is_concrete(b) and bool(np.asarray(a) <= np.asarray(b))
    fixed = lax.stop_gradient(marks())
    unknown, backwards = jnp.isnan(fixed[:2]).any(), fixed[1] < fixed[0]
    void = unknown | jnp.isinf(fixed[0]) & (fixed[0] == fixed[1])
    lower, upper = jnp.where(void, 0, fixed[:2].min()), jnp.where(void, 0, fixed[:2].max())
    # Marks are chosen by index. The extra last index stands for a generic point in the range.
    spare, other = inner_point(lower, upper), len(fixed)
    chosen = lambda index: read(jnp.append(marks(), spare), index)
    low, high = (jnp.where(void, other, jnp.where(b, 1, 0)) for b in (backwards, ~backwards))
    inside = (fixed[2:] > lower) & (fixed[2:] < upper)
    points = jnp.where(inside, jnp.arange(2, other), other)
    if other > 3:
        points = points[jnp.where(inside, fixed[2:], spare).argsort()]

    def ends(counts: Any) -> Ends | None:
        if is_concrete((a, b)):
            return None
        sign = jnp.where(counts & ~void, jnp.where(backwards, -1, 1), 0).astype(fixed.dtype)
        return Ends(f, given, tuple(jnp.asarray(x, fixed.dtype) for x in (a, b)), spare, sign)

    def outwards(way: tuple[Any, Array]) -> Outcome:
        """The integral from a finite start, upwards or downwards; `way` is (heading, end)."""
        heading, end = jnp.asarray(way[0], fixed.dtype), way[1]
        start = jnp.where(jnp.isinf(lower), jnp.where(jnp.isinf(upper), other, high), low)
        order = jnp.append(jnp.stack([start, end]), jnp.where(heading > 0, points, points[::-1]))
        along, places = frozen_along(f, heading), lambda: heading * jax.vmap(chosen)(order)
        edges = lambda _, segment: moving_ends(along, places(), segment)
        search = Search.of(along, places(), heading)
        return integral(along, edges, search, ends(heading > 0), 1, True)

    if not (code := frozen_along(f, None)).size:
        points = jnp.array([other]) if all(endless) and other == 2 else points
        order = jnp.concatenate([low[None], points, high[None]], dtype=jnp.int32)
        edges = lambda i: (chosen(read(order, i)), chosen(read(order, i + 1)))
        outcome = integral(code, edges, None, ends(True), len(order) - 1, lower == upper)
    elif rising or not any(endless):
        outcome = outwards((1, high))
    else:
        outcome = _joined(lax.map(outwards, (np.array([1, -1]), jnp.stack([high, low]))))
    status = jnp.where(unknown, jnp.int32(Status.NON_FINITE), outcome.status)
    x = jnp.where(unknown, jnp.nan, outcome.x)
    return outcome._replace(value=jnp.where(backwards, -1, 1) * outcome.value, status=status, x=x)


def _task(
    tolerances: tuple,
    code: Frozen,
    edges: Callable,
    search: Search | None,
    ends: Ends | None,
    pieces: int,
    empty: Any,
) -> Task:
    singular, side = tuple(code.marked(SINGULAR).tolist()), ShapeDtypeStruct((), jnp.int32)
    like = code.f.parameters[1], side if search is None else (side, search.whole(code.size))
    sample = sampler(lambda *at: at_place(code, *at)[0], edges, *like)
    fixed = edges if search is None else lambda _, segment: segment.ends
    spot = spotter(partial(at_place, code.arguments), fixed, *like) if singular else None
    (rtol, atol, slack), flags = tolerances, (jnp.bool(True), jnp.asarray(empty))
    return Task(sample, spot, rtol, atol, slack, *flags, search, 2 * pieces, singular, ends)


def _joined(parts: Outcome) -> Outcome:
    worst = read(parts, parts.status.argmax())
    total = jax.tree.map(lambda x: x.sum(0, x.dtype), parts)
    return total._replace(status=worst.status, x=worst.x)


def _traced(f: Callable, limits: list[Array]) -> tuple[Closure, PyTree]:
    """`f` to one real vector, and the types of the integral.

    `x` has the dtype of any limit that is a JAX array of floats, or else that of `f`'s result.
    """

    def floating(x: Array) -> PyTree:
        value = f(x)
        if not all(map(is_array, jax.tree.leaves(value))):
            raise TypeError(f"quad: f must return numbers or arrays, not {value!r}")
        inexact = lambda v: jnp.asarray(v, None if is_inexact(v) else jnp.result_type(x))
        return jax.tree.map(inexact, value)

    stated = [
        x.dtype for x in limits if isinstance(x, jax.Array) and is_inexact(x) and not x.weak_type
    ]
    with restated("quad"):
        closure = stage(floating, ShapeDtypeStruct((), jnp.result_type(*stated)) if stated else 0.0)
        typed = [
            jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(closure.result) if not x.weak_type
        ]
        dtype = np.result_type(np.float32, *(stated + typed or [jnp.result_type(float)]))
        x = ShapeDtypeStruct((), dtype)
        if closure.parameters[0].dtype != dtype:
            closure = stage(floating, x)
        return stage(lambda x: pack(jax.tree.leaves(closure(x)), dtype), x), closure.result


def _tolerances(
    rtol: Any, atol: Any, like: PyTree, dtype: Any, roundoff: float
) -> tuple[Array, Array, Array]:
    """`rtol`, `atol` for each element, and the factor by which they may relax."""
    slack = _RELAXED if rtol is None and not roundoff else 1
    rtol = max(_RTOL[jnp.finfo(dtype).bits], roundoff) if rtol is None else rtol
    atol = 0 if atol is None else atol
    check_tolerances("quad", rtol, atol)
    spread = lambda a, x: jnp.broadcast_to(a * (1 + 1j) if jnp.iscomplexobj(x) else a, x.shape)
    try:
        each = jax.tree.map(
            spread, jax.tree.map(lambda _: atol, like) if is_array(atol) else atol, like
        )
    except (TypeError, ValueError):
        raise TypeError(f"quad: atol must be a scalar or like f's result, not {atol!r}") from None
    rtol = jnp.maximum(jnp.asarray(rtol, dtype), 4 * jnp.finfo(dtype).eps)
    return lax.stop_gradient((rtol, pack(jax.tree.leaves(each), dtype), jnp.asarray(slack, dtype)))
