"""The steps of a solution from last to first, in bounded memory.

The latest steps are held in a ring buffer. Earlier ones are recomputed from a stack of checkpoints,
each of which doubles the distance from the start or halves the distance to go. Integrating the
state backwards would need neither, but is unstable.

Recomputed steps may differ from the original ones: on some devices `f` is not repeatable to the
last bit. So runs of steps are joined by time, in the middle of a step, where no crossing is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fdiff._device.lanes import choose, read
from fdiff._errors import Status
from fdiff._loop.buffers import buffer, repeat, write
from fdiff._ode.march import MAX_CROSSINGS, Cursor, March, Stride
from fdiff._ode.problem import Report, Settings
from fdiff._ode.refinement import Tally
from fdiff._tracing.closures import stage

# The rings of all lanes together hold about `_RING_ELEMENTS` numbers, each with a length in the
# range `_RING_STEPS`. A larger ring takes longer to clear than explicit steps take to recompute;
# stiff steps cost far more.
_RING_ELEMENTS, _RING_STEPS = {"explicit": 2**19, "stiff": 2**24}, (16, 512)
# The ring holds this many extra steps: runs overlap, and a recomputed one may differ by a step.
_SPARE = 3
# The largest int32. No step count reaches it, so it stands for "no further checkpoint".
_NEVER = 2**31 - 1


def backwards(
    march: March,
    atol: Array,
    budget: Array,
    limit: int,
    sweep: Callable[[Any, Callable[[Array], Stride], Array, Array], tuple[Any, Array]],
    state: Any,
    needed: Array,
) -> tuple[Any, Report, Tally]:
    """Fold `sweep` over runs of steps, last run first. Also the forward `Report` and `Tally`.

    `sweep(state, stride, count, until)` goes back from `stride(count - 1)` to the time `until`,
    which lies in `stride(0)`. It returns the state, and whether to go on. Nothing is integrated
    unless it is `needed`. `limit` is a static bound on the step `budget`.
    """
    first, y = march.start(), march.problem.y0
    advance = stage(march.advance, first, atol, budget)
    flat, as_stride = ravel_pytree(jax.tree.map(jnp.zeros_like, advance.result[1]))
    run = (length := _ring_length(march.settings, flat.size)) - _SPARE
    limit += max(march.settings.max_steps, MAX_CROSSINGS) + 1 if march.system.crosses else 0

    def step(state: tuple[Cursor, Tally], ring: Array, live: Array) -> tuple[tuple, Array]:
        at, tally = state
        after, stride, accepted, error = advance(at, atol, budget)
        ring = write(ring, at.accepted % length, ravel_pytree(stride)[0], live & accepted)
        return (after, tally.after(after.y, error, accepted)), ring

    def leg(carry: tuple, buffers: tuple, live: Array) -> tuple[tuple, tuple]:
        """Integrate from the top checkpoint to a new one, or to the time `mark` and then sweep.

        The backward sweep has so far come down to `mark`, about `end` steps from the start.
        """
        (top, (end, mark), _, tally, state), (stack, ring) = carry, buffers
        origin = as_cursor(read(stack, top))
        stop = jnp.where(top < depth - 1, _next_checkpoint(origin.accepted, end, run), _NEVER)
        # Simultaneous crossings give steps of zero length, which only their count tells apart.
        short = lambda at: at.running & ((at.t < mark) | (at.t == mark) & (at.accepted < end))
        going = lambda state: live & short(state[0]) & (state[0].accepted < stop)
        (at, tally), ring = repeat(going, step, (origin, tally), ring)
        at = march.verdict(at)
        sound = at.running | (at.status == Status.CONVERGED)
        arrived = ~short(at)
        base = jnp.maximum(at.accepted - length, origin.accepted)
        stride = lambda i: as_stride(read(ring, (base + i) % length))
        oldest = stride(0)
        until = jnp.where(
            base > 0, jnp.minimum((oldest.arc.t0 + oldest.end) / 2, mark), oldest.arc.t0
        )
        count = jnp.where(live & sound & arrived, at.accepted - base, 0)
        state, more = sweep(state, stride, count, until)
        stack = write(stack, top + 1, _rows(at)[0], live & ~arrived)
        top = jnp.where(arrived, top - (base == origin.accepted), top + 1)
        top = jnp.where(sound & more, top, -1)
        swept = choose(arrived, (base + 1, until), (end, mark))
        return (top, swept, at, tally, state), (stack, ring)

    depth = 2 * (limit // run + 1).bit_length()
    rows, as_cursor = _rows(first)
    # If this did not depend on `needed`, XLA would keep a second stack for the caller's next pass.
    stack = write(buffer(depth, rows), 0, rows, needed)
    unknown = jnp.int32(limit + 1), jnp.full((), jnp.inf, y.dtype)
    carry = needed.astype(jnp.int32) - 1, unknown, first, Tally.of(y), state
    *_, at, tally, state = repeat(lambda c: c[0] >= 0, leg, carry, (stack, buffer(length, flat)))[0]
    at = at._replace(status=jnp.where(at.running, Status.CONVERGED.value, at.status))
    return state, at.report(jnp.zeros((), y.dtype)), tally


def _rows(at: Cursor) -> tuple[list[Array], Callable[[list[Array]], Cursor]]:
    """The cursor as a row for each dtype, and the inverse. Fewer buffers take fewer kernels."""
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, at))
    kinds = dict.fromkeys(x.dtype for x in leaves)
    rows, inverses = zip(*(ravel_pytree([x for x in leaves if x.dtype == kind]) for kind in kinds))

    def restored(rows: list[Array]) -> Cursor:
        parts = {kind: iter(inverse(row)) for kind, inverse, row in zip(kinds, inverses, rows)}
        return jax.tree.unflatten(tree, [next(parts[x.dtype]) for x in leaves])

    return list(rows), restored


def _ring_length(settings: Settings, size: int) -> int:
    elements = _RING_ELEMENTS["stiff" if settings.method == "stiff" else "explicit"]
    return min(max(elements // (size * settings.lanes), _RING_STEPS[0]), _RING_STEPS[1])


def _next_checkpoint(start: Array, end: Array, run: int) -> Array:
    """The next checkpoint, a whole number of runs on; none if the ring reaches the `end`."""
    behind, ahead = start // run, (end - start - _SPARE) // run + 1
    stop = start + jnp.maximum(jnp.minimum(behind, ahead // 2), 1) * run
    return jnp.where(ahead > 1, stop, _NEVER)
