"""An initial value problem in the one form that the integrators take, and how a run of it ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._tracing.closures import Closure
from fdiff._tracing.lanes import read

# Statuses beside those of `Status`. They never reach a user's `info`.
RUNNING, MOVING_JUMP = -1, -2


class Settings(NamedTuple):
    """The options that shape the compiled code, and the epsilon of any rounding inside `f`."""

    who: str
    method: str
    max_steps: int
    roundoff: float = 0.0

    @property
    def noise(self) -> float:
        """The `rtol` below which more steps buy no accuracy: about the mean error of a rounding."""
        return self.roundoff / 4


class Report(NamedTuple):
    """`t` is the time reached, `y` the state there, `residual` the largest error of a step."""

    status: Array
    steps: Array
    t: Array
    y: Array
    residual: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`y' = rate(y, t, p)` for a real vector `y`, along increasing times.

    A derivative of a problem is a problem of the same form: `y` then holds `rows` vectors of one
    length, the user's state first and its sensitivities after it. Those are discontinuous at the
    `jumps`, where `leap(y, before, after, k, p)` takes them from just before jump `k` to just
    after it. `p` lists the values that some derivative has taken out of the closures, and
    `moving` says which of those it perturbs.
    """

    rate: Closure
    leap: Closure | None
    y0: Array
    ts: Array
    jumps: Array
    p: list[Any]
    rtol: Array
    atol: Array  # one for each element of a row
    sign: Array  # the user's time is this times ours
    rows: int = field(default=1, metadata={"static": True})
    moving: tuple[bool, ...] = field(default=(), metadata={"static": True})

    @property
    def inputs(self) -> list[Any]:
        """What can be differentiated. A *direction* is a list like it, with `None` for zero."""
        return [self.y0, self.ts, self.jumps, *self.p]

    def given(self, inputs: Sequence[Any]) -> "Problem":
        y0, ts, jumps, *p = inputs
        return replace(self, y0=y0, ts=ts, jumps=jumps, p=p)

    @property
    def order(self) -> int:
        """The order of the highest derivative in `y`."""
        return self.rows.bit_length() - 1

    @property
    def span(self) -> Array:
        return self.ts[-1] - self.ts[0]

    def piece_after(self, t: Array) -> Array:
        """The number of the smooth piece that goes on from `t`: how many jumps lie behind."""
        return jnp.searchsorted(self.jumps, t, "right") if self.jumps.size else jnp.int32(0)

    def piece_before(self, t: Array) -> Array:
        """The piece that leads up to `t`. The start belongs to the first one integrated."""
        if not self.jumps.size:
            return jnp.int32(0)
        return jnp.maximum(jnp.searchsorted(self.jumps, t), self.piece_after(self.ts[0]))

    def end_of(self, piece: Array) -> Array:
        """The time of the jump that ends a piece."""
        if not self.jumps.size:
            return jnp.full((), jnp.inf, self.ts.dtype)
        return jnp.where(piece < self.jumps.size, read(self.jumps, piece), jnp.inf)

    def margin(self, jump: Array) -> Array:
        """How far from a jump `rate` is surely on one side, given its own rounding of the time."""
        size = jnp.where(jump == 0, jnp.minimum(self.span, 1), jnp.abs(jump))
        size = jnp.where(jnp.isinf(size), 0, size)
        return lax.stop_gradient(4 * jnp.finfo(jump.dtype).eps * size)

    def inside(self, t: Array, piece: Array) -> Array:
        """`t`, moved off the ends of its piece by a constant."""
        if not self.jumps.size:
            return t
        fixed, jumps = lax.stop_gradient((t, self.jumps))
        lower, upper = read(jumps, piece - 1), read(jumps, piece)
        lower = jnp.where(piece > 0, lower + self.margin(lower), -jnp.inf)
        upper = jnp.where(piece < jumps.size, upper - self.margin(upper), jnp.inf)
        return jnp.clip(fixed, lower, upper) + (t - fixed)

    def slope(self, y: Array, t: Array, piece: Array) -> Array:
        return self.rate(y, self.inside(t, piece), self.p)

    def across(self, y: Array, piece: Array) -> Array:
        """The state just after the jump that ends `piece`."""
        assert self.leap is not None
        jump = read(self.jumps, piece)
        return self.leap(y, jump - self.margin(jump), jump + self.margin(jump), piece, self.p)

    def jacobian(self, y: Array, t: Array, piece: Array) -> Array:
        """The Jacobian of the user's own equation, which every row has on the diagonal."""
        n = self.atol.size
        first_row = lambda row: self.slope(jnp.concatenate([row, y[n:]]), t, piece)[:n]
        return jax.jacfwd(first_row)(y[:n])
