"""Problems made from problems: the steps by which a derivative becomes an integration."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._ode.problem import Problem
from fdiff._tracing.closures import stage
from fdiff._tracing.lanes import read
from fdiff._tracing.trees import perturbed, push

Direction = list[Any]


def opened(problem: Problem, tangent: Problem) -> tuple[Problem, Direction]:
    """The problem with the perturbed values of its closures moved to `p`, and the direction."""
    rules = problem.rate, problem.leap
    values, tangents, frame = perturbed(rules, (tangent.rate, tangent.leap))
    direction = [*tangent.inputs, *tangents]
    moving = [was or d is not None for was, d in zip(problem.moving, tangent.p)]
    problem = replace(problem, moving=tuple(moving))
    if not values:
        return problem, direction
    n = len(problem.p)
    rule = lambda i: lambda *args: frame.fill(args[-1][n:])[i](*args[:-1], args[-1][:n])
    leap = None if problem.leap is None else rule(1)
    return _extended(problem, values, True, rule(0), leap), direction


def at_fixed_times(problem: Problem, direction: Direction) -> tuple[Problem, Direction]:
    """A problem and a direction in `y0` and `p` alone, with the same effect at fixed `ts[1:]`."""
    dy0, dts, djumps, *dp = direction
    if dts is not None:
        t0 = problem.ts[0]
        delay = -dts[0] * problem.slope(problem.y0, t0, problem.piece_after(t0))
        dy0 = delay if dy0 is None else dy0 + delay
    if djumps is not None and djumps.size:
        problem, dp = _with_delays(problem), [*dp, djumps]
    return problem, [dy0, None, None, *dp]


def drift(problem: Problem, ys: Array, dts: Array) -> Array:
    """How far the outputs move along the solution when their times do."""
    slopes = jax.vmap(lambda y, t: problem.slope(y, t, problem.piece_before(t)))(ys, problem.ts)
    # A rate that ignores the state must still pass on the NaN of a failure, at every order.
    return (slopes + 0 * ys) * dts[:, None]


def augmented(problem: Problem, dy0: Array | None, dp: list[Any]) -> Problem:
    """The problem whose state is `y` followed by its tangent in the direction `(dy0, dp)`."""
    _, given, frame = perturbed(problem.p, dp)
    n, size = len(problem.p), problem.y0.size

    def rule(f: Callable) -> Callable:
        def both(y: Array, *args: Any) -> Array:
            *fixed, p = args
            tangents = y[size:], frame.blank().fill(p[n:])
            return jnp.concatenate(push(lambda y, p: f(y, *fixed, p), (y[:size], p[:n]), tangents))

        return both

    y0 = jnp.concatenate([problem.y0, jnp.zeros_like(problem.y0) if dy0 is None else dy0])
    doubled = replace(problem, y0=y0, rows=2 * problem.rows)
    leap = None if problem.leap is None else rule(problem.leap)
    return _extended(doubled, given, False, rule(problem.rate), leap)


def _with_delays(problem: Problem) -> Problem:
    """Add to `p` a delay for each jump. They are zero, so their first order is all that counts."""
    cross = problem.leap or (lambda y, *_: y)
    jumps = lax.stop_gradient(problem.jumps)
    # Between jumps that coincide there is no room to see the rate, so their shares are unknown.
    close = jnp.diff(jumps) <= 2 * problem.margin(jumps[1:])
    shares = jnp.where(jnp.pad(close, (0, 1)) | jnp.pad(close, (1, 0)), jnp.nan, 1)

    def leap(y: Array, before: Array, after: Array, k: Array, p: list[Any]) -> Array:
        *p, delays = p
        delay = read(delays, k)
        y = cross(y + delay * problem.rate(y, before, p), before + delay, after + delay, k, p)
        rate = problem.rate(y, after, p)
        return y - delay * rate * read(shares, k).astype(y.dtype)

    rate = lambda y, t, p: problem.rate(y, t, p[:-1])
    return _extended(problem, [jnp.zeros_like(jumps)], False, rate, leap)


def _extended(
    problem: Problem, more: list[Any], moving: bool, rate: Callable, leap: Callable | None
) -> Problem:
    """The problem with `more` at the end of `p`, and with rules that take the longer list."""
    y, p = problem.y0, [*problem.p, *more]
    t, k = jax.ShapeDtypeStruct((), y.dtype), jax.ShapeDtypeStruct((), jnp.int32)
    return replace(
        problem,
        rate=stage(rate, y, t, p),
        leap=None if leap is None else stage(leap, y, t, t, k, p),
        p=p,
        moving=problem.moving + (moving,) * len(more),
    )
