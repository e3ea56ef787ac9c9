"""`odeint` and `odeint_until`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._errors import Status
from fdiff._ode import intake
from fdiff._ode.constructs import Flow
from fdiff._ode.events import FirstCrossing
from fdiff._ode.problem import Report
from fdiff._tracing.closures import stage
from fdiff._tracing.info import Info
from fdiff._tracing.precision import products
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_array, is_inexact


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntegrationInfo(Info):
    """`t` is the time reached, and `steps` counts rejected steps too.

    `residual` is the largest estimated error of a step, or for `odeint_until` the event's size.
    """

    t: Array


def odeint(
    f: Callable[[Any, Array], PyTree],
    y0: PyTree,
    ts: Any,
    *,
    rtol: Any = None,
    atol: Any = None,
    method: str | None = None,
    max_steps: int | None = None,
    jumps: Any = None,
    precision: str = "highest",
    full_output: bool = False,
) -> Any:
    """Solve `y' = f(y, t)` from `y0` at `ts[0]`. Each leaf gains a leading axis over `ts`.

    Derivatives in `y0`, `ts`, `jumps` and whatever `f` closes over are integrated with error
    control of their own, so they hold even where the state does not move:

    >>> import fdiff, jax.numpy as jnp
    >>> swing = lambda y, t: (y[1], -jnp.sin(y[0]))
    >>> angle = lambda start: fdiff.odeint(swing, (start, 0.0), [0, 10])[0][-1]
    >>> round(float(fdiff.grad(angle)(0.0)), 6)  # cos(10)
    -0.839072

    `ts` is monotone either way and may repeat. Each step keeps the error of each element below
    `atol + rtol * abs(y)`; `atol` may be a pytree like `y0`. `method` is `"explicit"` or `"stiff"`.
    `jumps` lists the times at which `f` is discontinuous. A failure raises `ConvergenceError`, or
    gives NaN where values are traced. With `full_output` the result is `(ys, info)`, and only the
    rows that were not reached are NaN. Derivatives go up to order 6.

    Matrix products in `f` run at full float32, unless they name a precision or
    `jax_default_matmul_precision` is set; `precision="default"` leaves them to the device. The
    default tolerances follow the coarsest rounding that is then in `f`.
    """
    settings = intake.settings("odeint", method, max_steps, precision)
    ts = intake.times("odeint", "ts", ts, 1)
    with products(precision):
        problem, layout, settings = intake.posed(settings, f, y0, ts, jumps, rtol, atol)
        ys, report = Flow(settings, bool(full_output), site=call_site())(problem, None)
    return (layout.states(ys), _info(report, layout)) if full_output else layout.states(ys)


def odeint_until(
    f: Callable[[Any, Array], PyTree],
    y0: PyTree,
    t0: Any,
    event: Callable[[Any, Array], Any],
    *,
    t_max: Any,
    direction: int = 0,
    rtol: Any = None,
    atol: Any = None,
    method: str | None = None,
    max_steps: int | None = None,
    jumps: Any = None,
    precision: str = "highest",
    full_output: bool = False,
) -> Any:
    """The first time after `t0` at which `event(y, t)` crosses zero, and the state there.

    >>> import fdiff
    >>> fall = lambda y, t: (y[1], -9.81)
    >>> landing = lambda h: fdiff.odeint_until(fall, (h, 0.0), 0, lambda y, t: y[0], t_max=9)[0]
    >>> [round(float(x), 6) for x in fdiff.value_and_grad(landing)(10.0)]
    [1.427843, 0.071392]

    `direction=1` counts only crossings that rise as the integration goes on, and `-1` those that
    fall. A zero at `t0` is not a crossing, and reaching `t_max` without one is a failure. The other
    keywords are those of `odeint`; with `full_output` the result is `((t, y), info)`, and after a
    failure `(t, y)` is the last point reached, with zero derivative.
    """
    who = "odeint_until"
    settings = intake.settings(who, method, max_steps, precision)
    if not callable(event):
        raise TypeError(f"{who}: event must be a function of (y, t), not {event!r}")
    if not isinstance(direction, int | float | np.number) or direction not in (-1, 0, 1):
        raise ValueError(f"{who}: direction must be -1, 0 or 1, not {direction!r}")
    ends = intake.times(who, "t0", t0, 0), intake.times(who, "t_max", t_max, 0)
    ts = jnp.stack([t0, t_max]) if any(isinstance(t, Array) for t in ends) else np.stack(ends)

    def level(y: Array, t: Array) -> Array:
        value = event(layout.state(y), layout.clock(t))
        if not (is_inexact(value) and jnp.size(value) == 1) or jnp.iscomplexobj(value):
            found = jax.typeof(value).str_short() if is_array(value) else repr(value)
            raise TypeError(f"{who}: event must return one real float, not {found}")
        return jnp.asarray(value, y.dtype).reshape(())

    with products(precision):
        problem, layout, settings = intake.posed(settings, f, y0, ts, jumps, rtol, atol)
        with restated(who):
            staged = stage(level, problem.y0, layout.sign)
        search = FirstCrossing(settings, int(direction), bool(full_output), site=call_site())
        (t, y), report = search(problem, staged)
    point = layout.clock(t), layout.state(y)
    return (point, _info(report, layout)) if full_output else point


def _info(report: Report, layout: intake.Layout) -> IntegrationInfo:
    converged = report.status == Status.CONVERGED
    t = layout.clock(report.t)
    return IntegrationInfo(converged, report.status, report.steps, report.residual, t)
