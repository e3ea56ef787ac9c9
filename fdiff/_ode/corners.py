"""Outputs that lie exactly on a moving switch in time, where their one-sided derivatives differ."""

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

# An output moves with a switch if their motions agree to this many epsilons.
_ROUNDINGS = 64


@dataclass(frozen=True)
class Undefined(Construct):
    """Zero, but NaN where a level that is `on` its bound is perturbed. It counts as linear.

    The perturbation is the sum of the `parts`. Reverse mode sees each part alone and cannot tell
    whether they cancel, so if there are several it assumes that they do.
    """

    def run(self, on: Array, parts: Array) -> Array:
        rounding = _ROUNDINGS * jnp.finfo(parts.dtype).eps * jnp.abs(parts).sum(0)
        return jnp.where(on & ~(jnp.abs(parts.sum(0)) <= rounding), jnp.nan, jnp.zeros_like(parts))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Array]:
        return self(*args), self(args[0], tangents[1])

    def transpose(self, args: tuple, cotangent: Array) -> Array:
        return self(args[0], cotangent) if len(cotangent) == 1 else jnp.zeros_like(cotangent)

    def failed(self, args: tuple, outs: Array) -> Any:
        return jnp.isnan(outs).any()

    def error(self, args: tuple, outs: Array) -> Exception:
        return NotDifferentiableError(
            f"odeint at {self.site}: an output lies exactly on a switch that moves with a value "
            "being differentiated, so its two one-sided derivatives differ.\nMove the output off "
            "the switch, or compute its time from that same value."
        )


def corners(system: System, ys: Array, dts: Array | None, dq: list[Any], site: str) -> Array | int:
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
        # At a mere kink, the difference of the two branches changes sign across the switch.
        early, late = right - left
        jumps = abs(late) > 2 * abs(late - early) + eps**0.5 * (abs(left[1]) + abs(right[1]))
        return on & (t > problem.ts[0]), jnp.where(jumps, late, 0), before

    points = jax.lax.stop_gradient((ys, problem.ts))
    on, gain, modes = jax.lax.stop_gradient(at_each(at, points, problem.rate))

    def change(x: tuple) -> Array:
        y, t, mode, dt = x
        ways = [(None, None, dq)] + [(None, dt, [None] * len(dq))] * (dt is not None)
        return jnp.stack([base.level_change(y[: system.width], t, mode, q, way) for way in ways])

    parts = jnp.where(on, at_each(change, (*points, modes, dts), problem.rate).swapaxes(0, 1), 0)
    undefined = Undefined(site=site, raises=False)(on, parts)[0].sum(1, keepdims=True)
    return jnp.where(gain != 0, gain * undefined, 0)
