"""The default `atol`, which follows the size of each element of the state.

It is a fraction of `rtol` times the element's peak so far, and falls as the element decays, so that
a small value keeps its digits. It is never below the element's rounding error. Two guesses save
steps, and are checked afterwards: that the other elements will drive one that starts at zero above
its *floor* (its initial `atol`), and that one which has decayed to nothing will not return.

Values that underflow cannot be followed at all. So a further run disturbs such values, and the
result is accepted only if that changes nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.rounding import Shaking, pools
from fdiff._jaxpr.walker import bind
from fdiff._linalg.vector import underflow
from fdiff._ode.steps import Arc
from fdiff._switch.decisions import has_elementary_rule, is_elementary
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.packing import pack
from fdiff._tracing.scattered import scattered

# The `atol` of an element is this fraction of `rtol` times its peak.
SHARE = 0.01
# As an element decays, its `atol` is capped at this many times `rtol` of its current size.
_DECAYED = 10
# That cap falls no lower than this fraction of the peak. There is no such limit if a switch depends
# on the state, since its threshold may lie lower, or after an element has `revived`.
DEPTH = 1e-20
# No floor is below this fraction of the guess: resolving a front from underflow would never end.
_RANGE = 1e-30
# A run that tests for underflow flushes a rising value below this many times the least normal one.
_FLUSHED = 1000
# The noise allowed for is this many times a step's rounding error, so that later steps can grow.
_ROUNDINGS = 4


def nothing(guess: Array) -> Array:
    """The lowest floor allowed, given the first `guess` of it."""
    return jnp.maximum(_RANGE * guess, underflow(guess.dtype))


def lowered(guess: Array, wanted: Array) -> Array:
    """The floor that is `wanted`, or the `guess` where that is zero, but at least `nothing`."""
    return jnp.maximum(jnp.where(wanted > 0, wanted, guess), nothing(guess))


@jax.jit
def first_floor(leaves: list[Array], rtol: Array) -> Array:
    """The initial floors. A zero is assumed to grow as large as its leaf, or else the state."""
    parts = [jnp.abs(pack([x], rtol.dtype)) for x in leaves]
    most = lambda x, otherwise: jnp.where(x.any(), x.max(initial=0), otherwise)
    whole = most(sizes := jnp.concatenate(parts), 1)
    guess = jnp.concatenate([jnp.full_like(x, most(x, whole)) for x in parts])
    return lowered(SHARE * rtol * guess, SHARE * rtol * sizes)


class Surprises(NamedTuple):
    """What the solution's own run looks out for, since it would disprove a guess.

    An element has `sunk` once its tolerance would be below the gauge's `depth` times its peak, and
    `revived` says that one has grown back. `seeded` says that one has risen from below its floor by
    its own growth. `tests` says that this run tests for underflow.
    """

    sunk: Array
    revived: Array
    seeded: Array
    tests: Array


class Gauge(NamedTuple):
    """The state of the default `atol`. A `guessed` floor may rise for an element stuck at zero.

    A derivative reuses the solution's gauge, and expects no `surprises`.
    """

    floor: Array
    noise: Array
    peak: Array
    depth: Array
    guessed: Array
    surprises: Any

    def earned(self, rtol: Array) -> Array:
        """The `atol` that the element's peak and rounding error justify."""
        return jnp.maximum(self.noise, SHARE * rtol * self.peak)

    def atol(self, y: Array, rtol: Array, brief: Array) -> Array:
        """A `brief` step ignores decay, since extinction in finite time cannot be followed."""
        share, least = _DECAYED * rtol, jnp.maximum(self.depth * self.peak, underflow(y.dtype))
        decayed = share * jnp.abs(y) + least + self.noise
        usual = jnp.maximum(self.floor, self.earned(rtol))
        return jnp.where(~brief & (self.floor < share * self.peak), usual.clip(max=decayed), usual)

    def raised(self, noise: Array, tolerance: Array) -> "Gauge":
        """Record a step's rounding error `noise` where it exceeds half the tolerance."""
        counts = (2 * noise > tolerance) & (noise < jnp.inf)
        return self._replace(noise=jnp.maximum(self.noise, jnp.where(counts, noise, 0)))

    def freed(self, error: Array, brief: Array, guess: Array) -> "Gauge":
        """Raise floors to a `brief` step's `error`, or no step could pass a kink near zero."""
        error = jnp.abs(error)
        held = self.guessed & brief & ((SHARE * self.peak <= error) | (error <= guess))
        floor = jnp.where(held & (error < jnp.inf), error, 0)
        return self._replace(floor=jnp.maximum(self.floor, floor))

    def after(self, y: Array) -> "Gauge":
        return self._replace(peak=jnp.maximum(self.peak, jnp.abs(y)))

    def watched(self, arc: Arc, accepted: Array, start: Array, rtol: Array) -> "Gauge":
        """Record the surprises of this step."""
        seen, size = self.surprises, _DECAYED * rtol * jnp.abs(arc.y1)
        bottom = jnp.maximum(self.depth * self.peak, self._least)
        sunk = seen.sunk | accepted & (size < bottom) & (arc.y1 != 0) & (self.noise < bottom)
        revived = seen.revived | accepted & (sunk & (SHARE * size > bottom)).any()
        seeded = seen.seeded | accepted & self._is_seed(arc, start, rtol).any()
        return self._replace(surprises=Surprises(sunk, revived, seeded, seen.tests))

    def _is_seed(self, arc: Arc, start: Array, rtol: Array) -> Array:
        """Whether this step lifts an element clear of its floor by exponential growth.

        At an arriving front `y'/y` falls as `1 / t` or faster, and early errors are soon
        outweighed. For a growing seed it is steady, and the errors grow with the value.
        """
        level, (first, last) = SHARE * self.floor / rtol, arc.slopes()
        emerges = (self.peak < level) & (level <= jnp.abs(arc.y1)) & (first / arc.y0 > 0)
        # XLA would turn a quotient of quotients into one of products, which underflow.
        slowing = (last / first) * (arc.y0 / arc.y1)
        return emerges & (slowing > jnp.sqrt((arc.t0 - start) / (arc.t1 - start)))

    @property
    def _least(self) -> Array:
        """The size below which an element that has decayed has underflowed."""
        return jnp.minimum(underflow(self.peak.dtype), jnp.finfo(self.peak.dtype).eps * self.peak)

    def has_underflowed(self, y: Array, rtol: Array) -> Array:
        return (self.surprises.sunk & (_DECAYED * rtol * jnp.abs(y) < self._least)).any()

    def disturbed(self, y: Array, before: Array) -> Array:
        """`y` after a step from `before`. A run that tests for underflow holds a decayed value
        short of zero, and sets a rising one to zero sooner than the hardware does."""
        sunk, _, _, tests = self.surprises
        least = jnp.where(sunk, self._least, _FLUSHED * jnp.finfo(y.dtype).tiny)
        return jnp.where(tests & (jnp.abs(y) < least), sunk * jnp.sign(before) * least, y)


class _Elementary(Shaking):
    """Follows rounding through elementary operations only: others may have no forward mode."""

    def equation(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        if has_elementary_rule(eqn):
            return super().equation(eqn, values)
        return bind(eqn, lax.stop_gradient(values))


def rounding(rate: Closure, y: Array, t: Array, *rest: Any) -> Array:
    """The rounding error to allow for in `rate(y, t, *rest)`, taking `t` as exact."""
    pool = jnp.asarray(pools(1, y.dtype)[0])
    noisy = lambda y, t, pool: _Elementary(pool).apply(stage(lambda y: rate(y, t, *rest), y), y)
    drawn = lambda y: jax.jvp(noisy, (y, t, 0 * pool), (0 * y, 0 * t, pool))
    if is_elementary(rate.program.jaxpr):
        return _ROUNDINGS * jnp.abs(drawn(y)[1])
    # The noise of the other operations shows when the state changes in its last digits.
    nudged = y + _ROUNDINGS * jnp.finfo(y.dtype).eps * y * scattered(y)
    (here, there), draws = lax.map(drawn, jnp.stack([y, nudged]))
    return _ROUNDINGS * jnp.fmax(jnp.abs(there - here), jnp.abs(draws[0]))
