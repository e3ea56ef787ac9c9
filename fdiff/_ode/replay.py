"""The steps of a solution from last to first, in bounded memory.

The latest steps are held in a ring. Earlier ones are computed again from a stack of checkpoints,
each of which doubles the distance from the start or halves the distance to go. Integrating the
state backwards would need neither, and is unstable.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fdiff._errors import Status
from fdiff._ode import march
from fdiff._ode.buffers import buffer, repeat, write
from fdiff._ode.problem import Problem, Report, Settings
from fdiff._ode.steps import Arc
from fdiff._ode.switches import Watch, watched
from fdiff._tracing.lanes import read

# The ring holds about this many elements of states, within these numbers of steps.
_RING_ELEMENTS, _RING_STEPS = 2**13, (32, 512)


def backwards(
    problem: Problem,
    settings: Settings,
    watch: Watch | None,
    budget: int,
    sweep: Callable[[Any, Callable[[Array], Arc], Array], tuple[Any, Array]],
    state: Any,
    needed: Array,
) -> tuple[Any, Report]:
    """Fold `sweep` over runs of steps, the last run first. The report is the forward pass's.

    `sweep(state, arc, count)` takes `arc(count - 1)` down to `arc(0)`; it returns the state, and
    whether to go on. Nothing is integrated unless it is `needed`.
    """
    y, t = problem.y0, problem.ts[0]
    length = min(max(_RING_ELEMENTS // max(y.size, 1), _RING_STEPS[0]), _RING_STEPS[1])
    bend = jnp.zeros((march.METHODS[settings.method].terms, y.size), y.dtype)
    flat, as_arc = ravel_pytree(Arc(t, t, jnp.int32(0), y, y, bend))
    atol = jnp.tile(problem.atol, problem.rows)

    def step(at: march.Cursor, ring: Array, live: Array) -> tuple[march.Cursor, Array]:
        trial = march.attempt(problem, settings, at, atol)
        after = watched(
            problem, settings, watch, trial, march.settle(problem, settings, at, trial, budget)
        )
        entry = ravel_pytree(trial.arc)[0]
        return after, write(ring, at.accepted % length, entry, live & trial.accepted)

    def leg(carry: tuple, buffers: tuple, live: Array) -> tuple[tuple, tuple]:
        """Go on from the top checkpoint, to a new one or to the first step already swept."""
        (top, end, _, state), (stack, ring) = carry, buffers
        origin = read(stack, top)
        behind, ahead = origin.accepted // length, -((origin.accepted - end) // length)
        stop = jnp.minimum(end, (behind + jnp.maximum(jnp.minimum(behind, ahead // 2), 1)) * length)
        at, ring = repeat(lambda at: live & at.running & (at.accepted < stop), step, origin, ring)
        sound = at.running | (at.status == Status.CONVERGED)
        arrived = ~at.running | (at.accepted == end)
        base = jnp.maximum(at.accepted - 1, 0) // length * length
        count = jnp.where(live & sound & arrived, at.accepted - base, 0)
        state, going = sweep(state, lambda i: as_arc(read(ring, i)), count)
        stack = write(stack, top + 1, at, live & ~arrived)
        top = jnp.where(arrived, top - (base == origin.accepted), top + 1)
        top = jnp.where(sound & going, top, -1)
        return (top, jnp.where(arrived, base, end), at, state), (stack, ring)

    first = march.start(problem, settings)
    depth = 2 * (budget // length + 1).bit_length() + 2
    stack = write(buffer(depth, first), 0, first, True)
    carry = needed.astype(jnp.int32) - 1, jnp.int32(budget + 1), first, state
    (_, _, at, state), _ = repeat(lambda c: c[0] >= 0, leg, carry, (stack, buffer(length, flat)))
    at = at._replace(status=jnp.where(at.running, Status.CONVERGED.value, at.status))
    return state, at.report(jnp.zeros((), y.dtype))
