"""The steps of a solution from last to first, in bounded memory.

The latest steps are held in a ring. Earlier ones are computed again from a stack of checkpoints,
each of which doubles the distance from the start or halves the distance to go. Integrating the
state backwards would need neither, and is unstable.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._ode.buffers import buffer, repeat, write
from fdiff._ode.march import MAX_CROSSINGS, Cursor, March, Stride
from fdiff._ode.problem import Report
from fdiff._ode.refinement import Tally
from fdiff._tracing.closures import stage

# The rings of all lanes together hold about this many numbers, within these numbers of steps.
_RING_ELEMENTS, _RING_STEPS = 2**24, (16, 512)


def backwards(
    march: March,
    atol: Array,
    budget: Array,
    limit: int,
    sweep: Callable[[Any, Callable[[Array], Stride], Array], tuple[Any, Array]],
    state: Any,
    needed: Array,
) -> tuple[Any, Report, Tally]:
    """Fold `sweep` over runs of steps, the last run first. The rest is about the forward pass.

    `sweep(state, stride, count)` takes `stride(count - 1)` down to `stride(0)`; it returns the
    state, and whether to go on. Nothing is integrated unless it is `needed`. The `budget` of steps
    is at most `limit`.
    """
    first, y = march.start(), march.problem.y0
    advance = stage(march.advance, first, atol, budget)
    flat, as_stride = ravel_pytree(jax.tree.map(jnp.zeros_like, advance.result[1]))
    room = _RING_ELEMENTS // (flat.size * march.settings.lanes)
    length = min(max(room, _RING_STEPS[0]), _RING_STEPS[1])
    limit += max(march.settings.max_steps, MAX_CROSSINGS) + 1 if march.system.crosses else 0

    def step(state: tuple[Cursor, Tally], ring: Array, live: Array) -> tuple[tuple, Array]:
        at, tally = state
        after, stride, accepted, error = advance(at, atol, budget)
        ring = write(ring, at.accepted % length, ravel_pytree(stride)[0], live & accepted)
        return (after, tally.after(after.y, error, accepted)), ring

    def leg(carry: tuple, buffers: tuple, live: Array) -> tuple[tuple, tuple]:
        """Go on from the top checkpoint, to a new one or to the first step already swept."""
        (top, end, _, tally, state), (stack, ring) = carry, buffers
        origin = read(stack, top)
        behind, ahead = origin.accepted // length, -((origin.accepted - end) // length)
        stop = jnp.minimum(end, (behind + jnp.maximum(jnp.minimum(behind, ahead // 2), 1)) * length)
        going = lambda state: live & state[0].running & (state[0].accepted < stop)
        (at, tally), ring = repeat(going, step, (origin, tally), ring)
        at = march.verdict(at)
        sound = at.running | (at.status == Status.CONVERGED)
        arrived = ~at.running | (at.accepted == end)
        base = jnp.maximum(at.accepted - 1, 0) // length * length
        count = jnp.where(live & sound & arrived, at.accepted - base, 0)
        state, more = sweep(state, lambda i: as_stride(read(ring, i)), count)
        stack = write(stack, top + 1, at, live & ~arrived)
        top = jnp.where(arrived, top - (base == origin.accepted), top + 1)
        top = jnp.where(sound & more, top, -1)
        return (top, jnp.where(arrived, base, end), at, tally, state), (stack, ring)

    depth = 2 * (limit // length + 1).bit_length() + 2
    stack = write(buffer(depth, first), 0, first, True)
    carry = needed.astype(jnp.int32) - 1, jnp.int32(limit + 1), first, Tally.of(y), state
    carry, _ = repeat(lambda c: c[0] >= 0, leg, carry, (stack, buffer(length, flat)))
    _, _, at, tally, state = carry
    at = at._replace(status=jnp.where(at.running, Status.CONVERGED.value, at.status))
    return state, at.report(jnp.zeros((), y.dtype)), tally
