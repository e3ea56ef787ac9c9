"""An initial value problem in the one form that the integrators take, and how a run of it ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import read
from fdiff._linalg.dense import WRITTEN_OUT, Dense
from fdiff._linalg.operator import Operator
from fdiff._ode.gauge import Gauge, lowered
from fdiff._tracing.closures import Closure

# Internal statuses, in addition to those of `Status`. They never reach a user's `info`.
RUNNING, MOVING_JUMP, GRAZING = -1, -2, -3


class Settings(NamedTuple):
    """The options that shape the compiled code, and what was found in `f`.

    `roundoff` is the epsilon of any rounding inside `f`, and `continuous` says which comparisons in
    it are only kinks. `directions` has an entry for each event. If the problem `halts`, its one
    event ends it and sets the last two elements of the state to the time and 1. `form` is the
    structure of the stiff method's matrices, and `lanes` the batch size. If the problem is
    `gauged`, its `atol` is only the floor of a `Gauge`.
    """

    who: str
    method: str
    max_steps: int
    locates: bool = True
    directions: tuple[int, ...] = ()
    halts: bool = False
    roundoff: float = 0.0
    continuous: tuple[bool, ...] = ()
    form: Operator = Dense()
    lanes: int = 1
    gauged: bool = False

    @property
    def noise(self) -> float:
        """The `rtol` below which more steps buy no accuracy: about the mean error of a rounding."""
        return self.roundoff / 4


def is_small(form: Operator, size: int) -> bool:
    """Whether a system of this size has its linear algebra written out, with no library call."""
    return isinstance(form, Dense) and size <= WRITTEN_OUT


class Report(NamedTuple):
    """How a run ended: the time `t` reached, the state `y` there, and the next step size `h`.

    `residual` is the largest local error, and `gauge` the final `Gauge`, if there is one.
    """

    status: Array
    steps: Array
    t: Array
    y: Array
    residual: Array
    events: Array
    h: Array
    gauge: Gauge | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`y' = rate(y, t, p)` for a real vector `y`, along increasing times.

    With a mass, the left side is `charge(y', t, p)`, which is zero in the `algebraic` equations.
    `y0` is then consistent, unless `refusal` has the status that says why not. `precondition(y, t,
    gamma, r)` approximates `(mass - gamma * Jacobian)⁻¹ r`.

    At a zero crossing of an element of `when(y, t, p)`, the state becomes `then(y, t, p, fired)`.
    `p` lists the closed-over values that differentiation has turned into arguments, and `moving`
    says which of them are perturbed.

    Differentiating a problem doubles the `rows` of `y0`, of which the first is the user's state,
    and adds an entry to `lifts`: the indices in `parameters` of each perturbed value and its
    tangent. The new problem must meet as many `events` as the solution did, if that is known, and
    takes the scale of the state from the solution's final `gauge`.
    """

    rate: Closure
    when: Closure | None
    then: Closure | None
    y0: Array
    ts: Array
    jumps: Array
    p: list[Any]
    rtol: Array
    atol: Array  # one for each element of a row
    sign: Array  # the user's time is this times ours
    max_step: Array | None = None
    events: Array | None = None
    gauge: Gauge | None = None
    charge: Closure | None = None
    algebraic: Array | None = None
    refusal: Array | None = None
    precondition: Closure | None = None
    lifts: tuple[tuple[tuple[int, int], ...], ...] = field(default=(), metadata={"static": True})
    moving: tuple[bool, ...] = field(default=(), metadata={"static": True})

    @property
    def parameters(self) -> list[Any]:
        return [self.jumps, *self.p]

    @property
    def inputs(self) -> list[Any]:
        """What can be differentiated. A *direction* is a list like it, with `None` for zero."""
        return [self.y0, self.ts, *self.parameters]

    def given(self, inputs: Sequence[Any]) -> "Problem":
        y0, ts, jumps, *p = inputs
        return replace(self, y0=y0, ts=ts, jumps=jumps, p=p)

    @property
    def order(self) -> int:
        """The order of the highest derivative in `y`."""
        return len(self.lifts)

    @property
    def rows(self) -> int:
        return self.y0.size // self.atol.size if self.atol.size else 2**self.order

    @property
    def usual(self) -> Array | None:
        """The default `atol`, from each element's peak in the solution; `None` without a gauge."""
        return self.gauge and lowered(self.atol, self.gauge.earned(self.rtol))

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
        """How far from a jump `rate` is surely on one side, however it rounds the time."""
        size = jnp.where(jump == 0, jnp.minimum(self.span, 1), jnp.abs(jump))
        size = jnp.where(jnp.isinf(size), 0, size)
        return lax.stop_gradient(4 * jnp.finfo(jump.dtype).eps * size)

    def inside(self, t: Array, piece: Array) -> Array:
        """`t`, clipped to lie a `margin` inside its piece. Its derivative stays 1."""
        if not self.jumps.size:
            return t
        fixed, jumps = lax.stop_gradient((t, self.jumps))
        lower, upper = read(jumps, piece - 1), read(jumps, piece)
        lower = jnp.where(piece > 0, lower + self.margin(lower), -jnp.inf)
        upper = jnp.where(piece < jumps.size, upper - self.margin(upper), jnp.inf)
        return jnp.clip(fixed, lower, upper) + (t - fixed)
