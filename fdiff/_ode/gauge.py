"""The default `atol`, which follows the size of each element of the state.

It is a share of `rtol` times the element's peak so far, and falls as the element decays, so that a
small value keeps its digits. No tolerance is below an element's own rounding. Two guesses save
steps, and are checked afterwards: that an element which starts at zero will be driven above its
*floor* by the others, and that one which has decayed to nothing will not come back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._jaxpr.rounding import pools, shaken
from fdiff._switch.decisions import is_elementary
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.packing import pack
from fdiff._tracing.scattered import scattered

# The share of `rtol` times its size that an element near zero is allowed.
SHARE = 0.01
# An element that has decayed is followed to this many times `rtol` of what is left of it.
_DECAYED = 10
# At first, unless a threshold may lie there, down to an error of this share of its peak.
DEPTH = 1e-20
# No floor is below this share of the guess. Following a front from underflow would never end.
_RANGE = 1e-30
# The noise is this many times the rounding of one step, which lets the next steps be longer.
_ROUNDINGS = 4


def nothing(guess: Array) -> Array:
    """The lowest floor."""
    limits = jnp.finfo(guess.dtype)
    return jnp.maximum(_RANGE * guess, limits.tiny / limits.eps)


def lowered(guess: Array, wanted: Array) -> Array:
    """The floor nearest to what is `wanted`, where that is not zero."""
    return jnp.maximum(jnp.where(wanted > 0, wanted, guess), nothing(guess))


@jax.jit
def first_floor(leaves: list[Array], rtol: Array) -> Array:
    """For the packed state. A zero is guessed to grow as large as its leaf, or else the state."""
    parts = [jnp.abs(pack([x], rtol.dtype)) for x in leaves]
    most = lambda x, otherwise: jnp.where(x.any(), x.max(initial=0), otherwise)
    whole = most(sizes := jnp.concatenate(parts), 1)
    guess = jnp.concatenate([jnp.full_like(x, most(x, whole)) for x in parts])
    return lowered(SHARE * rtol * guess, SHARE * rtol * sizes)


class Gauge(NamedTuple):
    """While the floor is only `guessed`, it may rise for an element that cannot leave zero.

    An element has `sunk` once it is below the `depth`, and has `revived` if it comes up again. The
    state is `seeded` once an element has come up from below its floor by growth of its own.
    """

    floor: Array
    noise: Array
    peak: Array
    sunk: Array
    depth: Array
    revived: Array
    guessed: Array
    seeded: Array

    def earned(self, rtol: Array) -> Array:
        """The `atol` of the element's own size and rounding."""
        return jnp.maximum(self.noise, SHARE * rtol * self.peak)

    def atol(self, y: Array, rtol: Array, brief: Array) -> Array:
        """A `brief` step is spared the decay: one that ends in finite time cannot be followed."""
        share, limits = _DECAYED * rtol, jnp.finfo(y.dtype)
        least = jnp.maximum(self.depth * self.peak, limits.tiny / limits.eps)
        decayed = share * jnp.abs(y) + least + self.noise
        usual = jnp.maximum(self.floor, self.earned(rtol))
        return jnp.where(~brief & (self.floor < share * self.peak), usual.clip(max=decayed), usual)

    def raised(self, noise: Array, tolerance: Array) -> "Gauge":
        """After a step whose rounding was `noise`, which counts where it nears the tolerance."""
        counts = (2 * noise > tolerance) & (noise < jnp.inf)
        return self._replace(noise=jnp.maximum(self.noise, jnp.where(counts, noise, 0)))

    def freed(self, error: Array, brief: Array, guess: Array) -> "Gauge":
        """After a step with this `error`. At a kink, none is small beside an element near zero."""
        error = jnp.abs(error)
        held = self.guessed & brief & ((SHARE * self.peak <= error) | (error <= guess))
        floor = jnp.where(held & (error < jnp.inf), error, 0)
        return self._replace(floor=jnp.maximum(self.floor, floor))

    def emerging(self, arc: Any, accepted: Array, start: Array, rtol: Array) -> "Gauge":
        """After a step along `arc`, which may lift an element to where it has digits.

        A front arrives at a relative rate that falls as `1 / t` or faster, and soon outweighs its
        early errors. A seed grows at a steady one, and its errors grow with it.
        """
        level, (first, last) = SHARE * self.floor / rtol, arc.slopes()
        emerges = accepted & (self.peak < level) & (level <= jnp.abs(arc.y1)) & (first / arc.y0 > 0)
        slowing = (last / arc.y1) / (first / arc.y0)
        steady = slowing > jnp.sqrt((arc.t0 - start) / (arc.t1 - start))
        return self._replace(seeded=self.seeded | (emerges & steady).any())

    def after(self, y: Array, rtol: Array) -> "Gauge":
        size, bottom = _DECAYED * rtol * jnp.abs(y), self.depth * self.peak
        sunk = self.sunk | (size < bottom) & (y != 0) & (self.noise < bottom)
        revived = self.revived | (sunk & (SHARE * size > bottom)).any()
        return self._replace(peak=jnp.maximum(self.peak, jnp.abs(y)), sunk=sunk, revived=revived)


def rounding(rate: Closure, y: Array, t: Array, *rest: Any) -> Array:
    """The rounding of `rate(y, t, *rest)` to allow for. `t` counts as exact."""
    if not is_elementary(rate.program.jaxpr):  # It may have no forward mode.
        nudged = y + _ROUNDINGS * jnp.finfo(y.dtype).eps * y * scattered(y)
        here, there = lax.map(lambda y: rate(y, t, *rest), jnp.stack([y, nudged]))
        return _ROUNDINGS * jnp.abs(there - here)
    pool = jnp.asarray(pools(1, y.dtype)[0])
    noisy = lambda y, t, pool: shaken(stage(lambda y: rate(y, t, *rest), y), pool, y)
    return _ROUNDINGS * jnp.abs(jax.jvp(noisy, (y, t, 0 * pool), (0 * y, 0 * t, pool))[1])
