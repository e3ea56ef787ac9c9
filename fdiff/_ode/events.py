"""Users' events, checked and added to a `Problem`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from fdiff._ode.layout import Layout
from fdiff._ode.problem import Problem, Settings
from fdiff._tracing.closures import stage
from fdiff._tracing.packing import pack
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import PyTree, is_array, is_inexact


class Event(NamedTuple):
    """For `odeint`: each time that `when(y, t)` crosses zero, the state becomes `then(y, t)`.

    >>> import fdiff
    >>> fall = lambda y, t: (y[1], -9.81)
    >>> def height(e):
    ...     bounce = fdiff.Event(lambda y, t: y[0], lambda y, t: (y[0], -e * y[1]), direction=-1)
    ...     return fdiff.odeint(fall, (10.0, 0.0), [0, 5], events=[bounce])[0][-1]
    >>> [round(float(x), 5) for x in fdiff.value_and_grad(height)(0.8)]
    [3.41068, 39.32854]

    `direction=1` counts only crossings that rise as the integration goes on, and `-1` those that
    fall. A zero at the start is no crossing, and an output at the time of an event comes before it.
    """

    when: Callable[[Any, Array], Any]
    then: Callable[[Any, Array], PyTree]
    direction: int = 0


def with_events(
    problem: Problem, layout: Layout, settings: Settings, events: Sequence[Event]
) -> tuple[Problem, Settings]:
    who = settings.who
    events = [events] if isinstance(events, Event) else events
    if not isinstance(events, Sequence) or not all(isinstance(e, Event) for e in events):
        raise TypeError(f"{who}: events must be a sequence of fdiff.Event, not {events!r}")
    if not events:
        return problem, settings
    for event in events:
        _check(who, "an event's when", event.when, event.direction)
        _check(who, "an event's then", event.then, event.direction)

    def when(y: Array, t: Array, p: list) -> Array:
        return jnp.stack([_level(who, "an event's when", e.when, layout, y, t) for e in events])

    def then(y: Array, t: Array, p: list, fired: Array) -> Array:
        for i, event in enumerate(events):
            y = lax.cond(fired[i], lambda y, e=event: _reset(who, e, layout, y, t), lambda y: y, y)
        return y

    directions = tuple(int(event.direction) for event in events)
    return _staged(problem, settings._replace(directions=directions), when, then)


def halting(
    problem: Problem, layout: Layout, settings: Settings, event: Callable, direction: int
) -> tuple[Problem, Settings]:
    """The problem that stops at the event, with two more elements: its time, and that it fired."""
    who, rate, longer = settings.who, problem.rate, lambda x: jnp.pad(x, (0, 2))
    _check(who, "event", event, direction)
    y0 = longer(problem.y0)
    problem = replace(
        problem,
        rate=stage(lambda y, t, p: longer(rate(y[:-2], t, p)), y0, layout.sign, []),
        y0=y0,
        atol=jnp.pad(problem.atol, (0, 2), constant_values=problem.atol.min(initial=1)),
    )
    when = lambda y, t, p: _level(who, "event", event, layout, y, t)[None]
    then = lambda y, t, p, fired: jnp.where(fired[0], jnp.append(y[:-2], jnp.stack([t, 1])), y)
    return _staged(problem, settings._replace(directions=(int(direction),), halts=True), when, then)


def _staged(
    problem: Problem, settings: Settings, when: Callable, then: Callable
) -> tuple[Problem, Settings]:
    point = problem.y0, problem.sign, list[Any]()
    fired = ShapeDtypeStruct((len(settings.directions),), bool)
    with restated(settings.who):
        return replace(problem, when=stage(when, *point), then=stage(then, *point, fired)), settings


def _check(who: str, name: str, f: Any, direction: Any) -> None:
    if not callable(f):
        raise TypeError(f"{who}: {name} must be a function of (y, t), not {f!r}")
    if not isinstance(direction, int | float | np.number) or direction not in (-1, 0, 1):
        raise ValueError(f"{who}: direction must be -1, 0 or 1, not {direction!r}")


def _level(who: str, name: str, when: Callable, layout: Layout, y: Array, t: Array) -> Array:
    value = when(layout.state(y), layout.clock(t))
    if not (is_inexact(value) and jnp.size(value) == 1) or jnp.iscomplexobj(value):
        found = jax.typeof(value).str_short() if is_array(value) else repr(value)
        raise TypeError(f"{who}: {name} must return one real float, not {found}")
    return jnp.asarray(value, y.dtype).reshape(())


def _reset(who: str, event: Event, layout: Layout, y: Array, t: Array) -> Array:
    state = event.then(layout.state(y), layout.clock(t))
    try:
        leaves = zip(map(jnp.asarray, layout.frame.pick(state)), layout.leaves)
        parts = [jnp.broadcast_to(x, to.shape).astype(jnp.result_type(x, to)) for x, to in leaves]
        return pack(parts, y.dtype).reshape(y.shape)
    except (TypeError, ValueError):
        found = jax.tree.map(lambda x: jax.typeof(x).str_short() if is_array(x) else x, state)
        raise TypeError(
            f"{who}: an event's then must return a state like y0, not {found}"
        ) from None
