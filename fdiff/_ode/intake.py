"""A user's equation, times and options, checked and turned into a `Problem`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from fdiff._device.mesh import varying
from fdiff._jaxpr.precision import check, roundoff
from fdiff._ode.failures import bad_times
from fdiff._ode.gauge import first_floor
from fdiff._ode.layout import Layout
from fdiff._ode.march import METHODS
from fdiff._ode.problem import Problem, Settings
from fdiff._switch.decisions import continuity
from fdiff._switch.freezing import Frozen
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.options import check_tolerances, listed, times
from fdiff._tracing.packing import pack, unpack
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_array, is_concrete, is_inexact, promote, split

# The default of `max_steps`. Memory grows at most with its logarithm, so it can be generous.
_MAX_STEPS = 100_000
# Times are refused if rounding to their dtype moves them by more than this fraction of their span.
_ROUNDED_SHARE = 1e-3
# Bits of the state's least precise leaf -> the default rtol.
_RTOL = {64: 1e-8, 32: 1e-5, 16: 1e-2}
# DOP853 was measured to pay from `_HIGH_ORDER_RTOL` down, but not with more outputs than
# `_HIGH_ORDER_OUTPUTS`, each of which ends a step of the adjoint, nor if `f` has kinks or switches.
_HIGH_ORDER_RTOL, _HIGH_ORDER_OUTPUTS = 1e-10, 100


def settings(
    who: str,
    method: str | None,
    max_steps: int | None,
    switches: str,
    precision: str,
    **for_stiff: Any,
) -> Settings:
    """The checked options. Giving any of those in `for_stiff` implies the stiff method."""
    check(who, precision)
    if not isinstance(switches, str) or switches not in ("locate", "ignore"):
        raise ValueError(f'{who}: switches must be "locate" or "ignore", not {switches!r}')
    given = [name for name, value in for_stiff.items() if value is not None]
    method = ("stiff" if given else "explicit") if method is None else method
    if not isinstance(method, str) or method not in ("explicit", *METHODS):
        raise ValueError(
            f'{who}: method must be "explicit" or "stiff", or else "tsit5" or "dop853", '
            f"not {method!r}"
        )
    if given and method != "stiff":
        raise ValueError(f'{who}: {given[0]} needs method="stiff", not {method!r}')
    max_steps = _MAX_STEPS if max_steps is None else max_steps
    if not isinstance(max_steps, Integral) or isinstance(max_steps, bool):
        raise TypeError(f"{who}: max_steps must be a Python integer, not {max_steps!r}")
    if max_steps < 1:
        raise ValueError(f"{who}: max_steps must be at least 1, not {max_steps}")
    return Settings(who, method, min(int(max_steps), 2**29), switches == "locate")


def posed(
    settings: Settings,
    f: Callable,
    y0: PyTree,
    ts: Any,
    jumps: Any,
    rtol: Any,
    atol: Any,
    max_step: Any,
) -> tuple[Problem, Layout, Settings]:
    """The problem, its layout, and the settings with what was found in `f`."""
    who = settings.who
    if not callable(f):
        raise TypeError(f"{who}: f must be a function of (y, t), not {f!r}")
    jumps = times(who, "jumps", listed(jumps), 1)
    if not ts.size:
        raise ValueError(f"{who}: ts must hold at least the initial time")
    if is_concrete((ts, jumps)) and (complaint := bad_times(np.asarray(ts), np.asarray(jumps))):
        raise ValueError(f"{who}: {complaint}")
    if who == "odeint" and is_concrete(ts) and np.isinf(ts).any():
        raise ValueError(f"{who}: ts must be finite")
    leaves, frame = split(promote(y0))
    if not leaves:
        raise TypeError(f"{who}: y0 has no floating-point leaf to integrate")
    rates, like, time = _traced(who, f, frame, leaves, ts)
    if varying((leaves, rates.result, ts, jumps)):
        raise ValueError(
            f"{who} does not support values that vary over a shard_map. Pass check_vma=False to "
            "shard_map, or use jax.vmap on arrays placed with jax.sharding instead."
        )
    dtype = np.result_type(np.float32, time, *(jnp.finfo(x.dtype).dtype for x in like))
    _check_resolved(who, ts, time)
    ts, jumps = jnp.asarray(ts, dtype), jnp.asarray(jumps, dtype)
    layout = Layout(frame, like, time, jnp.where(ts[-1] < ts[0], -1, 1).astype(dtype))
    y0 = pack([jnp.asarray(x, to.dtype) for x, to in zip(leaves, like)], dtype)

    def rate(y: Array, t: Array, p: list) -> Array:
        found = zip(rates(unpack(y, like), layout.clock(t)), like)
        widened = [jnp.broadcast_to(r, x.shape).astype(jnp.result_type(r, x)) for r, x in found]
        return layout.sign * pack(widened, dtype)

    settings = settings._replace(roundoff=roundoff([rates]), gauged=atol is None)
    staged = stage(rate, y0, ShapeDtypeStruct((), dtype), [])
    tolerances = _tolerances(settings, rtol, atol, layout, y0)
    if settings.method == "explicit":
        settings = settings._replace(method=_explicit_method(staged, rtol, dtype, ts.size))
    ts, jumps = layout.sign * ts, jnp.sort(layout.sign * jumps) if jumps.size else jumps
    longest = None if max_step is None else _longest(who, max_step, dtype)
    problem = Problem(staged, None, None, y0, ts, jumps, [], *tolerances, layout.sign, longest)
    return problem, layout, settings._replace(continuous=continuity(staged))


def _explicit_method(rate: Closure, rtol: Any, dtype: Any, outputs: int) -> str:
    known = rtol is not None and is_concrete(rtol)
    tight = known and dtype == np.float64 and float(rtol) <= _HIGH_ORDER_RTOL
    pays = tight and outputs <= _HIGH_ORDER_OUTPUTS and not Frozen(rate, (), True, True).size
    return "dop853" if pays else "tsit5"


def _longest(who: str, max_step: Any, dtype: Any) -> Array:
    value = times(who, "max_step", max_step, 0)
    if is_concrete(value) and not np.asarray(value) > 0:
        raise ValueError(f"{who}: max_step must be positive, not {max_step}")
    return lax.stop_gradient(jnp.asarray(value, dtype))


def _check_resolved(who: str, ts: Any, dtype: Any) -> None:
    """Refuse times, such as timestamps, whose span is lost when they take the state's dtype."""
    if not is_concrete(ts) or not np.isfinite(given := np.asarray(ts, float)).all():
        return
    if np.abs(given.astype(dtype) - given).max() > _ROUNDED_SHARE * np.ptp(given) > 0:
        raise ValueError(
            f"{who}: times from {given[0]} to {given[-1]} are too close for their size in "
            f"{np.dtype(dtype)}. Measure them from the first one, or use float64."
        )


def _traced(
    who: str, f: Callable, frame: Frame, leaves: list[Any], ts: Array
) -> tuple[Closure, list[ShapeDtypeStruct], Any]:
    """`f` on the floating leaves, and the types of those leaves and of time.

    A Python scalar in `y0` takes its dtype from its rate, and times from the state unless they are
    a JAX array of floats.
    """

    def rates(leaves: list[Any], t: Array) -> list[Any]:
        return _rates(who, frame, leaves, f(frame.fill(leaves), t))

    avals = [jax.typeof(x) for x in leaves]
    stated = isinstance(ts, jax.Array) and is_inexact(ts) and not ts.weak_type
    with restated(who):
        closure = stage(rates, leaves, ShapeDtypeStruct((), ts.dtype) if stated else 0.0)
        like = []
        for x, rate in zip(avals, closure.result):
            typed = x.weak_type and is_inexact(rate)
            dtype = jnp.result_type(x.dtype.type(0).item(), rate) if typed else x.dtype
            if jnp.iscomplexobj(rate) and not jnp.issubdtype(dtype, jnp.complexfloating):
                raise TypeError(f"{who}: f returns a complex rate for a real leaf; make y0 complex")
            like.append(ShapeDtypeStruct(x.shape, dtype))
        real = np.result_type(np.float32, *(jnp.finfo(x.dtype).dtype for x in like))
        time = ts.dtype if stated else real
        dtypes = lambda tree: [x.dtype for x in jax.tree.leaves(tree)]
        if dtypes(closure.parameters) != [*dtypes(like), time]:
            closure = stage(rates, like, ShapeDtypeStruct((), time))
    return closure, like, time


def _rates(who: str, frame: Frame, leaves: list[Any], returned: PyTree) -> list[Array]:
    """The rate of each floating leaf, from what `f` returned."""
    try:
        entries = frame.tree.flatten_up_to(returned)
    except ValueError:
        raise TypeError(
            f"{who}: f must return the structure of y0, {frame.tree}, "
            f"but returned {jax.tree.structure(returned)}"
        ) from None
    if any(is_inexact(entry) for entry, taken in zip(entries, frame.taken) if not taken):
        raise TypeError(
            f"{who}: f returns a floating rate for a leaf of y0 that is not floating and so is "
            "held fixed. Make that leaf a float, or return None for it"
        )
    rates = frame.pick(returned)
    for rate, leaf in zip(rates, leaves):
        if not is_array(rate) and not (isinstance(rate, list | tuple) and jnp.ndim(leaf)):
            raise TypeError(f"{who}: f must return an array for each floating leaf, not {rate!r}")
        if (shape := jnp.asarray(rate).shape) not in ((), jnp.shape(leaf)):
            raise ValueError(
                f"{who}: f returns shape {shape} for a leaf of y0 of shape {jnp.shape(leaf)}"
            )
    return [jnp.asarray(rate) for rate in rates]


def _tolerances(
    settings: Settings, rtol: Any, atol: Any, layout: Layout, y0: Array
) -> tuple[Array, Array]:
    """`rtol`, no finer than rounding allows, and `atol` for each element of the packed state."""
    limits = min((jnp.finfo(x.dtype) for x in layout.leaves), key=lambda limits: limits.bits)
    who, dtype = settings.who, y0.dtype
    rtol = max(_RTOL[limits.bits], settings.noise) if rtol is None else rtol
    check_tolerances(who, rtol, atol)
    rtol = lax.stop_gradient(jnp.maximum(jnp.asarray(rtol, dtype), 4 * float(limits.eps)))
    if atol is None:
        return rtol, first_floor(unpack(lax.stop_gradient(y0), layout.leaves), rtol)
    try:
        each = [atol] * len(layout.leaves) if is_array(atol) else layout.frame.pick(atol)
        spread = [jnp.broadcast_to(jnp.asarray(a), x.shape) for a, x in zip(each, layout.leaves)]
    except (TypeError, ValueError):
        raise TypeError(f"{who}: atol must be a scalar or a pytree like y0, not {atol!r}") from None
    parts = [a * (1 + 1j) if jnp.iscomplexobj(x) else a for a, x in zip(spread, layout.leaves)]
    return rtol, lax.stop_gradient(jnp.maximum(pack(parts, dtype), jnp.finfo(dtype).tiny))
