"""The transformations of a `Problem` that turn a derivative into an integration."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._ode.march import outset
from fdiff._ode.problem import Problem, Settings
from fdiff._ode.system import natural_slope
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import perturbed

Direction = list[Any]
_RULES = "rate", "when", "then", "charge"


def opened(problem: Problem, tangent: Problem) -> tuple[Problem, Direction]:
    """The problem with the perturbed values of its closures moved to `p`, and the direction."""
    rules, changes = ([getattr(x, name) for name in _RULES] for x in (problem, tangent))
    values, tangents, frame = perturbed(rules, changes)
    moving = [was or d is not None for was, d in zip(problem.moving, tangent.p)]
    n, p = len(problem.p), [*problem.p, *values]

    def rule(i: int) -> Closure | None:
        if not values or (f := rules[i]) is None:
            return rules[i]
        y, t, own, *rest = f.parameters
        g = lambda y, t, p, *rest: frame.fill(p[n:])[i](y, t, p[: len(own)], *rest)
        return stage(g, y, t, p, *rest)

    moving += [True] * len(values)
    new: dict[str, Any] = {name: rule(i) for i, name in enumerate(_RULES)}
    return replace(problem, **new, p=p, moving=tuple(moving)), [*tangent.inputs, *tangents]


def at_fixed_times(problem: Problem, settings: Settings, direction: Direction) -> Direction:
    """The direction with its shift of `ts[0]` turned into one of `y0`, and `ts` unperturbed."""
    dy0, dts, djumps, *dp = direction
    if dts is not None:
        delay = -dts[0] * _first_slope(problem, settings)
        dy0 = delay if dy0 is None else dy0 + delay
    return [dy0, None, djumps if problem.jumps.size else None, *dp]


def _first_slope(problem: Problem, settings: Settings) -> Array:
    """The rate at the start; on a switch in the state, that of the side to which it goes."""
    t0, y0 = problem.ts[0], problem.y0
    slope = lambda y, t: natural_slope(problem, settings, y, t, problem.piece_after(t0))
    there = lax.stop_gradient(slope(y0, t0))
    ahead = lax.stop_gradient(outset(problem, there))
    return slope(y0 + ahead * there, t0)


def drift(problem: Problem, settings: Settings, ys: Array, dts: Array) -> Array:
    """How far the outputs move along the solution when their times do.

    An output on a switch is taken before it, so its rate is the one that leads up to it.
    """

    def slope(y: Array, t: Array) -> Array:
        return natural_slope(problem, settings, y, t - problem.margin(t), problem.piece_before(t))

    starts = (problem.ts == problem.ts[0])[:, None]
    slopes = jnp.where(starts, _first_slope(problem, settings), jax.vmap(slope)(ys, problem.ts))
    # A rate that ignores the state must still pass on the NaN of a failure, at every order.
    return (slopes + 0 * ys) * dts[:, None]


def augmented(problem: Problem, dy0: Array | None, dq: list[Any]) -> Problem:
    """The problem whose state is `y` followed by its tangent in the direction `(dy0, dq)`."""
    given = {i: d for i, d in enumerate(dq) if d is not None}
    pairs = tuple((i, len(dq) + place) for place, i in enumerate(given))
    return replace(
        problem,
        y0=jnp.concatenate([problem.y0, jnp.zeros_like(problem.y0) if dy0 is None else dy0]),
        p=[*problem.p, *given.values()],
        lifts=(*problem.lifts, pairs),
        moving=problem.moving + (False,) * len(given),
    )
