"""What a panel's nodes miss: features between them, and switches that were not located."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import choose, read
from fdiff._quad.kronrod import interpolated
from fdiff._switch.guard import tear
from fdiff._switch.steep import Steep, between

# A bracket is halved at most this many times more than the precision has bits, which allows for
# halving the exponent first where its ends differ by more than the second factor.
_SPARE_ROUNDS, _LOPSIDED = 16, 4
# A feature's mass may be this many times its height at a probe times the bracket.
_SAFETY = 4
# The power of the distance from an end that an argument follows may change by this much.
_SAME_POWER = 0.3


class Spot(NamedTuple):
    """The steep arguments at `u`, with slopes in the direction of rising `u`.

    It stands for `x`, at the `offset` from its side's finite edge.
    """

    u: Array
    x: Array
    offset: Array
    steep: Steep


class Detail(NamedTuple):
    """The `error` that features between the nodes add, and if one is too narrow to be seen.

    It is `plain` unless the integrand changes its ways between the first two nodes. A `step` or a
    `peak` is one that the precision cannot resolve.
    """

    error: Array
    plain: Array
    step: Array
    peak: Array


class _Probe(NamedTuple):
    """The bracket around the feature of one `argument`, and the largest `error` seen in it."""

    pending: Array
    argument: Array
    low: Spot
    high: Spot
    rounds: Array
    error: Array
    found: Detail


def _gap(low: Spot, high: Spot, singular: Any) -> Any:
    return between(low.steep, high.steep, jnp.abs(high.x - low.x)[..., None], singular)


def detail(
    spot: Callable, sample: Callable, spots: Spot, values: Array, width: Array, singular: np.ndarray
) -> Detail:
    """Each feature between the `spots` is closed in on, and compared with the interpolant.

    `values` are the integrand's at the panel's nodes, and `sample(u)` gives it anywhere.
    """
    limits, count = jnp.finfo(width.dtype), singular.size
    lows, highs = (jax.tree.map(lambda x, s=s: x[s], spots) for s in (np.s_[:-1], np.s_[1:]))
    hides = _gap(lows, highs, singular).hides

    def narrow(s: _Probe) -> _Probe:
        fresh, index = s.rounds == 0, s.pending.argmax().astype(jnp.int32)
        argument = jnp.where(fresh, index % count, s.argument)
        low, high = choose(fresh, read((lows, highs), index // count), (s.low, s.high))
        u = jnp.where(high.u > _LOPSIDED * low.u, low.u**0.5 * high.u**0.5, (low.u + high.u) / 2)
        middle = spot(u)
        miss = sample(u) - interpolated(values, (u - spots.u[-1]) / width + 1)
        miss = _SAFETY * jnp.abs(miss) * jnp.minimum(high.u - low.u, _LOPSIDED * u)
        error = jnp.fmax(jnp.where(fresh, 0, s.error), jnp.where(miss < jnp.inf, miss, 0))
        left, right = read((_gap(low, middle, singular), _gap(middle, high, singular)), argument)
        hidden, is_singular = left.hides | right.hides, read(jnp.asarray(singular), argument)
        spent = (middle.x == low.x) | (middle.x == high.x)
        spent |= s.rounds >= limits.nmant + _SPARE_ROUNDS
        over, lost = ~hidden | spent, hidden & spent & ~is_singular
        # A denominator that reaches zero marks a pole, which the nodes see, or else only noise.
        counts = over & ~(is_singular & (hidden | (read(middle.steep.value, argument) == 0)))
        found = s.found._replace(
            error=s.found.error + jnp.where(counts, error, 0),
            step=s.found.step | lost,
            peak=s.found.peak | lost & (left.peak | right.peak),
        )
        bracket = choose(left.hides, (low, middle), (middle, high))
        pending = s.pending & ~(fresh & (jnp.arange(s.pending.size) == index))
        return _Probe(pending, argument, *bracket, jnp.where(over, 0, s.rounds + 1), error, found)

    zeros, zero, no = jnp.zeros_like(values[0]), jnp.int32(0), jnp.bool(False)
    found = Detail(zeros, ~hides[0].any() & _keeps_its_power(spots, singular), no, no)
    start = _Probe(hides.ravel(), zero, read(lows, 0), read(highs, 0), zero, zeros, found)
    return lax.while_loop(lambda s: s.pending.any() | (s.rounds > 0), narrow, start).found


def _keeps_its_power(spots: Spot, singular: np.ndarray) -> Array:
    """Whether each denominator is the same power of the distance at the first two spots."""
    powers = jnp.abs(spots.steep.slope[:2] * spots.offset[:2, None] / spots.steep.value[:2])
    change = jnp.abs(powers[0] - powers[1])
    return ~(singular & (change > _SAME_POWER) & (change < jnp.inf)).any()


def is_torn(decide: Callable, observe: Callable, nodes: Array, harmless: Array) -> Array:
    """The node, if any, after which the hash `decide(u)` first changes and `observe(u)` jumps."""
    hashes = lax.map(decide, nodes)
    changes = hashes[1:] != hashes[:-1]
    (low, first), high = read((nodes, hashes), i := changes.argmax()), read(nodes, i + 1)
    point = lambda theta: (jnp.where(theta < 1, low + theta * (high - low), high),)
    torn = tear(point, decide, observe, harmless, first, changes.any())[0]
    return torn & (jnp.arange(len(nodes)) == i)
