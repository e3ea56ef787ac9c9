"""`odeint` and `odeint_until`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._errors import Status
from fdiff._jaxpr.precision import products
from fdiff._ode import intake
from fdiff._ode.constructs import Flow
from fdiff._ode.events import Event, halting, with_events
from fdiff._ode.layout import Layout
from fdiff._ode.problem import Report
from fdiff._ode.structure import prepared
from fdiff._tracing.info import Info
from fdiff._tracing.options import times
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntegrationInfo(Info):
    """`t` is the time reached, and `steps` counts rejected steps too.

    `residual` is the largest estimated error of a step, or for `odeint_until` the event's size.
    `events` counts those that fired.
    """

    t: Array
    events: Array


def odeint(
    f: Callable[[Any, Array], PyTree],
    y0: PyTree,
    ts: Any,
    *,
    rtol: Any = None,
    atol: Any = None,
    method: str | None = None,
    max_steps: int | None = None,
    max_step: Any = None,
    jumps: Any = None,
    switches: str = "locate",
    events: Sequence[Event] = (),
    mass: Any = None,
    structure: str | None = None,
    precondition: Callable | None = None,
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
    `atol + rtol * abs(y)`. By default `atol` follows the size of each element, so units do not
    matter; one that is given is absolute, and may be a pytree like `y0`. `method` is `"explicit"`
    or `"stiff"`. No step is longer than `max_step`. A failure raises `ConvergenceError`, or gives
    NaN where values are traced. With `full_output` the result is `(ys, info)`, and only the rows
    that were not reached are NaN. Derivatives go up to order 6.

    With `mass`, the equation is `mass · y' = f(y, t)`: a pytree like `y0` for a diagonal, or a
    matrix over the ravelled state. A singular one makes a DAE of index 1, whose algebraic part of
    `y0` is only a guess. `"stiff"` finds the `structure` of its matrices: `"dense"`, `"banded"`,
    `"sparse"` or `"matrix-free"`. For the last, `precondition(y, t, gamma, r)` may give roughly
    `(mass - gamma · ∂f/∂y)⁻¹ r`. Each of these three implies `"stiff"`.

    Where `f` switches, by a comparison, a rounding or a remainder, the crossing is located and its
    motion enters the derivatives; `switches="ignore"` differentiates each piece as JAX does.
    `jumps` lists the times of switches that cannot be seen, and `events` reset the state.

    Matrix products in `f` run at full float32, unless they name a precision or
    `jax_default_matmul_precision` is set; `precision="default"` leaves them to the device. The
    default tolerances follow the coarsest rounding that is then in `f`.
    """
    stiff: dict[str, Any] = {"mass": mass, "structure": structure, "precondition": precondition}
    settings = intake.settings("odeint", method, max_steps, switches, precision, **stiff)
    ts = times("odeint", "ts", ts, 1)
    with products(precision):
        problem, layout, settings = intake.posed(settings, f, y0, ts, jumps, rtol, atol, max_step)
        problem, settings = with_events(problem, layout, settings, events)
        how: dict[str, Any] = {"lenient": bool(full_output), "site": call_site()}
        problem, settings = prepared(problem, layout, settings, **stiff, **how)
        ys, report = Flow(settings, 0, **how)(problem)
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
    max_step: Any = None,
    jumps: Any = None,
    switches: str = "locate",
    mass: Any = None,
    structure: str | None = None,
    precondition: Callable | None = None,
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
    keywords are those of `odeint`. With `full_output` the result is `((t, y), info)`. If the event
    did not fire, `(t_max, y)` then has its true derivative; after any other failure `(t, y)` is
    the last point reached, with none.
    """
    who = "odeint_until"
    stiff: dict[str, Any] = {"mass": mass, "structure": structure, "precondition": precondition}
    settings = intake.settings(who, method, max_steps, switches, precision, **stiff)
    ends = times(who, "t0", t0, 0), times(who, "t_max", t_max, 0)
    ts = jnp.stack([t0, t_max]) if any(isinstance(t, Array) for t in ends) else np.stack(ends)
    with products(precision):
        problem, layout, settings = intake.posed(settings, f, y0, ts, jumps, rtol, atol, max_step)
        problem, settings = halting(problem, layout, settings, event, direction)
        how: dict[str, Any] = {"lenient": bool(full_output), "site": call_site()}
        problem, settings = prepared(problem, layout, settings, **stiff, **how)
        ys, report = Flow(settings, 0, **how)(problem)
        # A failure's NaN is kept, with its derivative, unless the last point is to be returned.
        end = ys[-1]
        t = jnp.where(end[-1] == 0, problem.ts[-1], end[-2])
        if not full_output:
            return layout.clock(t), layout.state(end)
        ended = jnp.isfinite(end[-1])
        t, end = jnp.where(ended, t, report.t), jnp.where(ended, end, report.y)
        assert problem.when is not None
        size = jnp.abs(problem.when(*lax.stop_gradient((end, t)), [])[0])
    report = report._replace(residual=lax.stop_gradient(size))
    return (layout.clock(t), layout.state(end)), _info(report, layout)


def _info(report: Report, layout: Layout) -> IntegrationInfo:
    converged = report.status == Status.CONVERGED
    t = layout.clock(report.t)
    return IntegrationInfo(
        converged, report.status, report.steps, report.residual, t, report.events
    )
