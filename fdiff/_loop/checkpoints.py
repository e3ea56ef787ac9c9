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

from fdiff._tracing.closures import Closure

# The stack is filled before each sweep, however short, so it is small unless the state is tiny.
STACK_BYTES = 2**21
FEWEST_SLOTS, MOST_SLOTS = 32, 512


def slots_for(state: list[Any]) -> int:
    """How many copies of this state the stack holds."""
    size = sum(aval.size * aval.dtype.itemsize for aval in map(jax.typeof, state))
    return max(FEWEST_SLOTS, min(MOST_SLOTS, STACK_BYTES // max(size, 1)))


def sweep(steps: Any, forward: Closure, backward: Closure, x: list, a: list) -> tuple[list, list]:
    """Apply `a, term <- backward(x_k, a)` for k from `steps - 1` down to 0; also sum the terms.

    Each closure appears once in the compiled code.
    """
    slots, zero = slots_for(x), jnp.zeros_like(_longest(steps))

    def visit(carry: tuple) -> tuple:
        """Reverse the steps after the top checkpoint if their states fit, or else push another."""
        top, end, places, stack, adjoints = carry
        place = _read(places, top)
        left, free = end - place, slots - top - 1
        fits = left <= free + 1
        stride = jnp.where(fits, left - 1, _stride(left, free, slots - 1))

        def advance(i: Any, carry: tuple) -> tuple:
            x, slot, stack = carry
            x = _if_within(place + i + 1, steps, forward(x), x)
            return x, slot + fits, [_write(rows, slot, leaf) for rows, leaf in zip(stack, x)]

        def retreat(carry: tuple) -> tuple:
            slot, (a, total) = carry
            a, terms = backward([_read(rows, slot) for rows in stack], a)
            adjoints = a, list(map(jnp.add, total, terms))
            return slot - 1, _if_within(place + slot - top, steps, adjoints, carry[1])

        x = [_read(rows, top) for rows in stack]
        *_, stack = lax.fori_loop(zero, stride, advance, (x, top + 1, stack))
        last = top + jnp.where(fits, stride, -1)
        _, adjoints = lax.while_loop(lambda carry: carry[0] >= top, retreat, (last, adjoints))
        places = _write(places, top + 1, place + stride)
        return top + jnp.where(fits, -1, 1), jnp.where(fits, place, end), places, stack, adjoints

    stack = [lax.broadcast(leaf, (slots,)) for leaf in x]
    total = [jnp.zeros_like(term) for term in backward.result[1]]
    start = zero, _longest(steps), lax.broadcast(zero, (slots + 1,)), stack, (a, total)
    return lax.while_loop(lambda carry: carry[1] > 0, visit, start)[-1]


def _stride(left: Any, free: Any, most_free: int) -> Any:
    """How far to go before the next checkpoint, so that the fewest steps are run again."""
    table = _reach(most_free, np.dtype(left.dtype))
    row = _read(table, free)
    runs = jnp.sum(row < left, dtype=left.dtype)
    # Of the strides that are equally good, the longest needs the fewest checkpoints.
    return jnp.minimum(_read(row, runs - 1), left - _read(_read(table, free - 1), runs - 1))


@cache
def _reach(slots: int, dtype: np.dtype) -> np.ndarray:
    """At `[s, r]`, how many steps `s` free slots reverse in `r` runs; wide enough for any count."""
    most, width = np.iinfo(dtype).max, 1
    while math.comb(slots + width - 1, slots) < most:
        width += 1
    counts = [[min(math.comb(s + r, r), most) for r in range(width)] for s in range(slots + 1)]
    return np.array(counts, dtype)


def _read(rows: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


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


@custom_vmap
def _within(step: Any, steps: Any) -> Any:
    """Whether `step < steps`. Outside `vmap` it always is, and the compiler drops the masks."""
    return jnp.array(True)


@_within.def_vmap
def _within_lanes(size: int, batched: list[bool], step: Any, steps: Any) -> tuple[Any, bool]:
    return step < steps, True


def _if_within(step: Any, steps: Any, new: Any, old: Any) -> Any:
    within = _within(step, steps)
    return jax.tree.map(lambda new, old: lax.select(within, new, old), new, old)
