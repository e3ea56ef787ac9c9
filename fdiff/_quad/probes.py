"""What a panel's nodes miss: features between them, and switches that were not located."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import read
from fdiff._quad.kronrod import interpolated
from fdiff._switch.guard import tear
from fdiff._switch.steep import Gap, Steep, between, lies_behind

# Steep arguments are read this many ulps or more from an edge, so that `x - edge` has digits.
CLEAR = 16
# The least `u` probed is the smallest normal number to this power, so that `u ** 2` is normal.
_NEAREST = 0.47
# A bracket is bisected once for each bit of precision, plus `_SPARE_ROUNDS` times to allow for
# bisecting geometrically while the ratio of its ends is above `_LOPSIDED`.
_SPARE_ROUNDS, _LOPSIDED = 16, 4
# A feature's area is estimated as this many times its height at a probe times the bracket's width.
_SAFETY = 4
# Near an end, a denominator follows one power law if its exponent changes by at most this much.
_SAME_POWER = 0.3


class Spot(NamedTuple):
    """The steep arguments at `u`, with slopes in the direction of rising `u`.

    `x` is the corresponding point, and `offset` its distance from the side's finite edge.
    """

    u: Array
    x: Array
    offset: Array
    steep: Steep


class Detail(NamedTuple):
    """The `error` that features between the nodes add, and if one is too narrow to be seen.

    A panel is `plain` unless a feature lies between its first two nodes.
    `step` says that the precision cannot resolve a feature at `x`, and `peak` that it is a peak.
    """

    error: Array
    plain: Array
    step: Array
    peak: Array
    x: Array


class _Probe(NamedTuple):
    """The `bracket` around the first feature that is `pending`, and the largest `error` in it."""

    pending: Array
    bracket: Array
    rounds: Array
    error: Array
    found: Detail


@jax.jit
def _gaps(spots: Spot, singular: Any) -> Gap:
    """The `Gap` between each two neighbouring spots, along the last axis of `spots.x`.

    A gap beside an end spans many scales. It also hides a layer if a denominator is not the same
    power of the distance at both spots, or is constant at one and out of range at the other.
    """
    low, high = (jax.tree.map(lambda x, s=s: x[..., s, :], spots.steep) for s in np.s_[:-1, 1:])
    gaps = between(low, high, jnp.abs(jnp.diff(spots.x))[..., None], singular)
    power = jnp.abs(spots.steep.slope * spots.offset[..., None] / spots.steep.value)
    first, last = power[..., :-1, :], power[..., 1:, :]
    change, flat = jnp.abs(last - first), (first < _SAME_POWER) | (last < _SAME_POWER)
    lopsided = spots.u[..., 1:] > _LOPSIDED * spots.u[..., :-1]
    bends = singular & lopsided[..., None] & jnp.where(change < jnp.inf, change > _SAME_POWER, flat)
    return gaps._replace(hides=gaps.hides | bends)


def spotted(spot: Callable, sides: Array, nodes: Array, singular: Any) -> tuple[Spot, Array]:
    """The spots at the `nodes`, and whether each panel has a layer between its edge and them."""
    nearest = jnp.finfo(nodes.dtype).tiny ** _NEAREST
    spots = jax.vmap(jax.vmap(spot, (0, None)))(nodes.clip(nearest), sides)
    first = Steep(*(x[:, 0] for x in spots.steep))
    return spots, (nodes[:, 0] == 0) & lies_behind(first, spots.offset[:, :1], singular).any(1)


def detail(
    spot: Callable,
    sample: Callable,
    sides: Array,
    nodes: Array,
    spots: Spot,
    values: Array,
    singular: Any,
) -> Detail:
    """Bisect towards each feature between the `nodes`, comparing `f` with the interpolant.

    `values` are the integrand's at those nodes, and `sample(u, side)` gives it anywhere.
    """
    limits, along = jnp.finfo(nodes.dtype), jax.vmap(spot, (0, None))
    hides = _gaps(spots, singular).hides

    def narrow(s: _Probe) -> _Probe:
        index = s.pending.argmax().astype(jnp.int32)
        pair, argument = lax.div(index, jnp.int32(singular.size)), index % singular.size
        panel, gap = lax.div(pair, jnp.int32(hides.shape[1])), pair % hides.shape[1]
        side, own, samples, places = read((sides, nodes, values, spots.u), panel)
        low, high = jnp.where(s.rounds == 0, lax.dynamic_slice(places, (gap,), (2,)), s.bracket)
        lopsided = high > _LOPSIDED * low
        u = jnp.where(lopsided, low**0.5 * high**0.5, (low + high) / 2)
        seen = along(three := jnp.stack([low, u, high]), side)
        seen = seen._replace(steep=jax.vmap(read, (0, None))(seen.steep, argument))
        is_singular, steep = read(jnp.asarray(singular), argument), seen.steep
        halves = _gaps(seen._replace(steep=Steep(*(x[:, None] for x in steep))), is_singular)
        miss = sample(u, side) - interpolated(samples, (u - own[0]) / (own[-1] - own[0]))
        miss = _SAFETY * jnp.abs(miss) * jnp.minimum(high - low, _LOPSIDED * u)
        error = jnp.fmax(s.error, jnp.where(miss < jnp.inf, miss, 0))
        # Beside an edge that is not zero, all small `u` round to one `x`, however wide the bracket.
        spent = (jnp.diff(seen.x) == 0).any() & ~lopsided
        spent |= s.rounds >= limits.nmant + _SPARE_ROUNDS
        hidden, here = halves.hides.any(), jnp.arange(len(nodes)) == panel
        over, lost = ~hidden | spent, here & hidden & spent & ~is_singular
        # A denominator that reaches zero marks a pole, which the nodes see, or else only noise.
        counts = here & over & ~(is_singular & (hidden | (steep.value[1] == 0)))
        found = s.found._replace(
            error=s.found.error + jnp.where(counts[:, None], error, 0),
            step=s.found.step | lost,
            peak=s.found.peak | lost & halves.peak.any(),
            x=jnp.where(lost, seen.x[1], s.found.x),
        )
        pending = s.pending & ~(over & (jnp.arange(s.pending.size) == index))
        bracket = jnp.where(halves.hides[0, 0], three[:2], three[1:])
        return _Probe(pending, bracket, (s.rounds + 1) * ~over, error * ~over, found)

    zeros, no = jnp.zeros_like(values[:, 0]), jnp.zeros(len(nodes), bool)
    found = Detail(zeros, ~hides[:, 0].any(1), no, no, spots.x[:, 0])
    start = _Probe(hides.ravel(), nodes[0, :2], jnp.int32(0), zeros[0], found)
    return lax.while_loop(lambda s: s.pending.any(), narrow, start).found


def first_tear(
    decide: Any, observe: Callable, harmless: Array, nodes: Array, x: Array, side: Array
) -> tuple[Array, Array]:
    """Whether `observe` jumps where the hash `decide` first changes, and at about which `x`."""
    hashes = lax.map(lambda u: decide(u, side), nodes)
    changes = hashes[1:] != hashes[:-1]
    low, left, first = read((nodes, x, hashes), i := changes.argmax())
    high, right = read((nodes, x), i + 1)
    point = lambda theta: (jnp.where(theta < 1, low + theta * (high - low), high), side)
    torn, theta = tear(point, decide, observe, harmless, first, changes.any())
    return torn, left + theta * (right - left)
