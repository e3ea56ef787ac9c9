"""Visiting a loop's states last to first, from a stack of checkpoints of fixed size.

The schedule is Griewank's binomial one: with `s` free slots, and no step run more than `r` times,
`comb(s + r, r)` steps can be reversed. So any count fits, and the work per step grows as its
logarithm at worst.
"""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from fdiff._device.lanes import read
from fdiff._device.mesh import varying
from fdiff._tracing.closures import Closure

# The stack is filled before each sweep, however short, so it is small unless the state is tiny.
STACK_BYTES, MOST_SLOTS = 2**20, 512
# A large state still gets enough slots for long loops, and a huge one as few as will do.
LARGE_BYTES, LARGE_SLOTS, FEWEST_SLOTS = 2**27, 32, 8


def slots_for(state: list[Any]) -> int:
    """How many copies of this state the stack holds."""
    size = sum(aval.size * aval.dtype.itemsize for aval in map(jax.typeof, state)) or 1
    small, large = min(MOST_SLOTS, STACK_BYTES // size), min(LARGE_SLOTS, LARGE_BYTES // size)
    return max(small, large, FEWEST_SLOTS)


def sweep(steps: Any, forward: Closure, backward: Closure, x: list, a: list) -> tuple[list, list]:
    """Apply `a, term <- backward(x_k, a)` for k from `steps - 1` down to 0; also sum the terms.

    Each closure appears once in the compiled code.
    """
    # Devices of a `shard_map` share one schedule too, since `backward` may sum over them.
    devices = tuple(varying(steps))
    longest = _longest(lax.pmax(steps, devices) if devices else steps)
    slots, zero = slots_for(x), jnp.zeros_like(longest)

    def visit(carry: tuple) -> tuple:
        """Reverse the steps after the top checkpoint if their states fit, or else push another."""
        top, end, places, stack, adjoints = carry
        place = read(places, top)
        left, free = end - place, slots - top - 1
        fits = left <= free + 1
        stride = jnp.where(fits, left - 1, _stride(left, free, slots - 1))

        def advance(i: Any, carry: tuple) -> tuple:
            x, slot, stack = carry
            x = _select(_within(place + i + 1, steps), forward(x), x)
            stack = [_write(rows, slot, leaf) for rows, leaf in zip(stack, x)]
            return x, slot + jnp.where(fits, 1, 0), stack

        def retreat(carry: tuple) -> tuple:
            slot, (a, total) = carry
            within = _within(place + slot - top, steps)
            earlier, terms = backward(read(stack, slot), _masked(within, a))
            total = list(map(jnp.add, total, _masked(within, terms)))
            return slot - 1, (_select(within, earlier, a), total)

        x = read(stack, top)
        *_, stack = lax.fori_loop(zero, stride, advance, (x, top + 1, stack))
        last = top + jnp.where(fits, stride, -1)
        _, adjoints = lax.while_loop(lambda carry: carry[0] >= top, retreat, (last, adjoints))
        places = _write(places, top + 1, place + stride)
        return top + jnp.where(fits, -1, 1), jnp.where(fits, place, end), places, stack, adjoints

    stack = [lax.broadcast(leaf, (slots,)) for leaf in x]
    total = [jnp.zeros_like(term) for term in backward.result[1]]
    start = zero, longest, lax.broadcast(zero, (slots + 1,)), stack, (a, total)
    return lax.while_loop(lambda carry: carry[1] > 0, visit, start)[-1]


def _stride(left: Any, free: Any, most_free: int) -> Any:
    """How far to go before the next checkpoint, so that the fewest steps are run again."""
    table = _reach(most_free, np.dtype(left.dtype))
    row = read(table, free)
    runs = jnp.sum(row < left, dtype=left.dtype)
    # Of the strides that are equally good, the longest needs the fewest checkpoints.
    return jnp.minimum(read(row, runs - 1), left - read(read(table, free - 1), runs - 1))


@cache
def _reach(slots: int, dtype: np.dtype) -> np.ndarray:
    """At `[s, r]`, how many steps `s` free slots reverse in `r` runs; wide enough for any count."""
    most, width = np.iinfo(dtype).max, 1
    while math.comb(slots + width - 1, slots) < most:
        width += 1
    counts = [[min(math.comb(s + r, r), most) for r in range(width)] for s in range(slots + 1)]
    return np.array(counts, dtype)


def _write(rows: Any, index: Any, row: Any) -> Any:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)


# The lanes of a `vmap` share the schedule of the longest. With a schedule each, JAX would mask the
# whole stack at every step.
@custom_vmap
def _longest(steps: Any) -> Any:
    return steps


@_longest.def_vmap
def _longest_of_lanes(size: int, batched: list[bool], steps: Any) -> tuple[Any, bool]:
    return _longest(jnp.max(steps, axis=0, initial=0)), False


def _within(step: Any, steps: Any) -> Any:
    """Whether this lane or device takes that step."""
    return step < steps if varying(steps) else _within_lane(step, steps)


@custom_vmap
def _within_lane(step: Any, steps: Any) -> Any:
    """Outside `vmap` it always does, and the compiler drops the masks."""
    return jnp.array(True)


@_within_lane.def_vmap
def _within_lanes(size: int, batched: list[bool], step: Any, steps: Any) -> tuple[Any, bool]:
    return step < steps, True


def _select(within: Any, new: list[Any], old: list[Any]) -> list[Any]:
    return [lax.select(within, x, y) for x, y in zip(new, old)]


def _masked(within: Any, values: list[Any]) -> list[Any]:
    """Zeros for a step not taken. A sum over devices stays: the others may have taken it."""
    own = lambda x: varying(within) <= varying(x)
    return [lax.select(within, x, jnp.zeros_like(x)) if own(x) else x for x in values]
