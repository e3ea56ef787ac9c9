"""An integral as a task, and what its samples say about one panel."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._jaxpr.walker import at_each
from fdiff._quad.kronrod import GAP, NODES, sums
from fdiff._quad.probes import CLEAR, Detail, detail, first_tear, spotted
from fdiff._tracing.closures import Closure


class Sample(NamedTuple):
    """The integrand's `values` at a node, its `x`, and its rounding error `grain` in `u`.

    `remote` says that the side reaches to infinity.
    """

    values: Array
    x: Array
    grain: Array
    remote: Array


class Ends(NamedTuple):
    """The user's `f` and `points`, the two `limits` and a generic point `inside` them.

    The task's integral is `sign` times that between the limits, as far as their motion goes.
    """

    f: Closure
    points: Array
    limits: tuple[Array, ...]
    inside: Array
    sign: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """The integral of `sample(u, side)`. Unless it is `live`, it and its derivatives are zero.

    If it is `empty`, only its value is zero. If the tolerance cannot be met, `slack` times it is
    accepted. `spot(u, side)` gives any steep arguments, and `singular` marks those of that kind. In
    a derivative, the first `guarded` elements must not jump where the hash `decide(u, side)`
    changes. With a `search` for switches, each `side` is a pair of its number and a `Segment`.
    The user's own integral has `ends` if a limit is traced.
    """

    sample: Closure
    spot: Closure | None
    rtol: Array
    atol: Array
    slack: Array
    live: Array
    empty: Array
    search: Any
    sides: int = field(metadata={"static": True})
    singular: tuple[bool, ...] = field(metadata={"static": True})
    ends: Ends | None
    decide: Closure | None = None
    guarded: int = field(default=0, metadata={"static": True})


class Panel(NamedTuple):
    """A subinterval of a side. Extrapolation towards its start is valid only if it is `plain`."""

    side: Array
    start: Array
    width: Array
    x: Array
    finite: Array
    divisible: Array
    plain: Array
    # Whether it holds a moving jump, and a peak too narrow for the precision.
    torn: Array
    blurred: Array
    # Rows for the value, its magnitude, the error, and the part of it that bisection can remove.
    sums: Array


def panels(task: Task, roundoff: float, size: Array, beyond: Array, *places: Array) -> Panel:
    """The panels with these sides, starts and widths. The integral so far has this `size`.

    `beyond` says that they are the halves of a finite panel, whose tail has been seen to decay.
    """
    sides, starts, widths = places
    nodes = starts[:, None] + widths[:, None] * NODES.astype(widths.dtype)
    at = jnp.where(nodes > 0, nodes, GAP * widths[:, None])
    thin = no = jnp.zeros(len(nodes), bool)
    if task.spot is not None:
        spots, thin = spotted(task.spot, sides, nodes, singular := np.array(task.singular))
    row = lambda x: at_each(lambda u: task.sample(u, x[1]), x[0], task.sample)
    # An edge is sampled only if it has a thin layer, whose area then counts as an error.
    sampled = jnp.where(thin[:, None], nodes, at)
    values, x, grain, remote = at_each(row, (sampled, sides), task.sample)
    near, middle = ~remote[:, 0], NODES.size // 2
    share = jnp.where(nodes > 0, nodes * (nodes < 2 * CLEAR * grain), 1)[..., None]
    layer = jnp.where((thin & near)[:, None], (share * jnp.abs(values)).max(1), 0)
    faded = jax.vmap(_faded, (0, 0, None, None, None))(values, nodes, size, beyond, task.rtol)
    values = jnp.where(nodes[..., None] > 0, jnp.where(remote[..., None], faded, values), jnp.nan)
    value, error, excess = sums(values, grain, widths, roundoff)
    torn, named = no, x[:, middle]
    found = Detail(jnp.zeros_like(value), ~no, no, no, named)
    if task.spot is not None:
        sample = lambda u, side: task.sample(u, side).values
        found = detail(task.spot, sample, sides, nodes, spots, values, singular)
        named = jnp.where(found.step, found.x, named)
    if task.decide is not None:
        observe = lambda u, side: task.sample(u, side).values[: task.guarded]
        harmless = (task.rtol * (size + jnp.abs(value).sum(0)))[: task.guarded]
        tear = lambda panel: first_tear(task.decide, observe, harmless, *panel)
        torn, place = lax.map(tear, (at, x, sides))
        named = jnp.where(torn, place, named)
    unseen = found.error + layer
    rows = jnp.stack([value, jnp.abs(value), error + unseen, excess + unseen], 1)
    finite = jnp.isfinite(rows).all((1, 2))
    # Bisection ends where the nodes would be rounded onto each other.
    divisible = widths * GAP > grain[:, middle]
    # Far out on an infinite range, every oscillation is too fine for the precision.
    lost = torn | found.step & near & bool(task.guarded), found.peak & near
    rows = jnp.where(finite[:, None, None], rows, 0)
    return Panel(sides, starts, widths, named, finite, divisible, found.plain & ~thin, *lost, rows)


def _faded(values: Array, nodes: Array, size: Array, beyond: Array, rtol: Array) -> Array:
    """Replace a tail that overflows or underflows by 0 if it has decayed by then, else by NaN.

    The samples come in from infinity, and the integral so far has this `size`. If they lie `beyond`
    where the integrand was seen to decay, none of them need be finite.
    """
    count, index = len(values), jnp.arange(len(values))[:, None]
    known = jnp.isfinite(values) & (values != 0)
    first = jnp.where(known, index, count).min(0)
    mass = jnp.where(known, jnp.abs(values) * nodes[:, None], 0)
    edge = jnp.where(index == first, mass, 0).max(0)
    faded = edge <= rtol * jnp.maximum(size, mass.max(0))
    outer = jnp.where(faded, 0, jnp.nan)
    return jnp.where((index < first) & ((first < count) | beyond), outer, values)
