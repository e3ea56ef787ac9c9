"""Outputs that lie on a switch in time: as the switch moves, they have a corner."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._compile import Construct
from fdiff._errors import NotDifferentiableError
from fdiff._jaxpr.walker import at_each
from fdiff._ode.search import differ
from fdiff._ode.system import Mode, System


@dataclass(frozen=True)
class Undefined(Construct):
    """Zero, but NaN where a level that is `on` its bound has a `change`. It counts as linear."""

    def run(self, on: Array, change: Array) -> Array:
        return jnp.where(on & (change != 0), jnp.nan, jnp.zeros_like(change))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Array]:
        return self(*args), self(args[0], tangents[1])

    def transpose(self, args: tuple, cotangent: Array) -> Array:
        return self(args[0], cotangent)

    def failed(self, args: tuple, outs: Array) -> Any:
        return jnp.isnan(outs).any()

    def error(self, args: tuple, outs: Array) -> Exception:
        return NotDifferentiableError(
            f"odeint at {self.site}: an output lies exactly on a switch that moves with a value "
            "being differentiated, so its two one-sided derivatives differ.\nMove the output off "
            "the switch, or compute its time from that same value."
        )


def corners(system: System, ys: Array, dq: list[Any], site: str) -> Array | int:
    """Zeros to add to the tangent of `ys`, but NaN at a corner."""
    problem, base = system.problem, system.base
    timed = ~base.follows_state
    moves = dq[0] is not None or (timed.any() and any(d is not None for d in dq))
    if not moves or system.settings.halts:
        return 0
    q = jax.lax.stop_gradient(problem.parameters)

    def at(point: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        y, t = point
        own, margin = y[: system.width], problem.margin(t)
        cells = lambda t, mode: Mode(mode.piece, base.reading(own, t, mode, q).cell)
        side = lambda t: cells(t, base.natural(problem.piece_after(t)))
        modes = jax.vmap(side)(times := t + margin * jnp.array([-1, 1], t.dtype))
        before = jax.tree.map(lambda x: x[0], modes)
        on = timed & differ(cells(times[1], before).cells, before.cells)
        on = jnp.append(on, modes.piece[0] != modes.piece[1]) if problem.jumps.size else on
        rates = lambda mode: jax.vmap(lambda t: system.rate(y, t, mode, q))(t + 4 * (times - t))
        (left, right), eps = jax.vmap(rates)(modes), jnp.finfo(t.dtype).eps
        # At a kink, the gain changes its sign with the side on which it is taken.
        early, late = right - left
        jumps = abs(late) > 2 * abs(late - early) + eps**0.5 * (abs(left[1]) + abs(right[1]))
        return on & (t > problem.ts[0]), jnp.where(jumps, late, 0), before

    points = jax.lax.stop_gradient((ys, problem.ts))
    on, gain, modes = jax.lax.stop_gradient(at_each(at, points, problem.rate))
    change = lambda x: base.level_change(x[0][: system.width], x[1], x[2], q, (None, None, dq))
    changes = jnp.where(on, at_each(change, (*points, modes), problem.rate), 0)
    undefined = Undefined(site=site, raises=False)(on, changes).sum(1, keepdims=True)
    return jnp.where(gain != 0, gain * undefined, 0)
