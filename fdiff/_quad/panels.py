"""An integral as a task, and what its samples say about one panel."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._jaxpr.walker import at_each
from fdiff._quad.kronrod import GAP, NODES, sums
from fdiff._quad.probes import Detail, detail, is_torn
from fdiff._tracing.closures import Closure

# The first spot is at the least normal number to this power, whose square is a normal one too.
_NEAREST = 0.47


class Sample(NamedTuple):
    """The integrand's `values` at a node, which stands for `x` and is rounded by `grain`.

    It is `remote` on a side that leads to infinity.
    """

    values: Array
    x: Array
    grain: Array
    remote: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """The integral of `sample(u, side)`. Unless it is `live`, it and its derivatives are zero.

    If it is `empty`, only its value is. Where the tolerance cannot be met, `slack` times it does.
    `spot(u, side)` has any steep arguments, some `singular`. In a derivative, the first `guarded`
    elements must not jump where the hash `decide(u, side)` changes.
    """

    sample: Closure
    rtol: Array
    atol: Array
    slack: Array
    live: Array
    empty: Array
    spot: Closure | None
    sides: int = field(metadata={"static": True})
    singular: tuple[bool, ...] = field(metadata={"static": True})
    decide: Closure | None = None
    guarded: int = field(default=0, metadata={"static": True})


class Panel(NamedTuple):
    """Unless it is `plain`, its start is no place to extrapolate to."""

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
    # Rows for the value, its size, the error, and the part of that which bisection can remove.
    sums: Array


def panels(
    task: Task,
    side: Array,
    starts: Array,
    width: Array,
    roundoff: float,
    size: Array,
    beyond: Array,
) -> Panel:
    """The integral so far has this `size`. They lie `beyond` a finite panel, as halves of it."""
    nodes = starts[:, None] + width * NODES.astype(width.dtype)
    at = jnp.where(nodes > 0, nodes, GAP * width)
    flat = at_each(lambda u: task.sample(u, side), at.ravel(), task.sample)
    values, x, grain, remote = jax.tree.map(lambda x: x.reshape(nodes.shape + x.shape[1:]), flat)
    faded = _faded(flat.values, nodes.ravel(), size, beyond).reshape(values.shape)
    values = jnp.where(remote[..., None], faded, values)
    values = jnp.where(nodes[..., None] > 0, values, jnp.nan)
    value, error, excess = sums(values, grain, width + 0 * starts, roundoff)
    harmless = task.rtol * (size + jnp.abs(value).sum(0))
    found, torn = _probed(task, side, nodes, at, values, width, harmless)
    rows = jnp.stack([value, jnp.abs(value), error + found.error, excess + found.error], 1)
    finite, middle = jnp.isfinite(rows).all((1, 2)), NODES.size // 2
    # Bisection ends where the nodes would be rounded onto each other.
    divisible = width * GAP > grain[:, middle]
    named = jnp.where(torn.any(1), jnp.where(torn, x, 0).sum(1), x[:, middle])
    # Far out on an infinite range, every oscillation is too fine for the precision.
    torn = torn.any(1) | found.step & ~remote[:, 0] & bool(task.guarded)
    flags = finite, divisible, found.plain, torn, found.peak & ~remote[:, 0]
    place = jnp.full(len(starts), side), starts, width + 0 * starts, named
    return Panel(*place, *flags, jnp.where(finite[:, None, None], rows, 0))


def _probed(
    task: Task, side: Array, nodes: Array, at: Array, values: Array, width: Array, harmless: Array
) -> tuple[Detail, Array]:
    """For each panel: its detail, and where it is torn."""
    no, sample = jnp.zeros(len(nodes), bool), lambda u: task.sample(u, side).values
    found, torn = Detail(jnp.zeros_like(values[:, 0]), ~no, no, no), jnp.zeros(nodes.shape, bool)
    if task.spot is not None:
        spot = lambda u: task.spot(u, side)
        spots = jax.vmap(jax.vmap(spot))(nodes.clip(jnp.finfo(nodes.dtype).tiny ** _NEAREST))
        probe = lambda x: detail(spot, sample, *x, width, np.array(task.singular))
        found = lax.map(probe, (spots, values))
    if task.decide is not None:
        decide, observe = lambda u: task.decide(u, side), lambda u: sample(u)[: task.guarded]
        torn = lax.map(lambda at: is_torn(decide, observe, at, harmless[: task.guarded]), at)
    return found, torn


def _faded(values: Array, nodes: Array, size: Array, beyond: Array) -> Array:
    """Far out, an integrand overflows or underflows. If it has faded by then that is 0, else NaN.

    The samples come in from infinity. The integral so far has this `size`,
    and if the samples lie `beyond` where it was seen to fade, none of them need be finite.
    """
    count, index = len(values), jnp.arange(len(values))[:, None]
    known = jnp.isfinite(values) & (values != 0)
    first = jnp.where(known, index, count).min(0)
    mass = jnp.where(known, jnp.abs(values) * nodes[:, None], 0)
    edge = jnp.where(index == first, mass, 0).max(0)
    faded = edge <= jnp.finfo(values.dtype).eps * jnp.maximum(size, mass.max(0))
    outer = jnp.where(faded, 0, jnp.nan)
    return jnp.where((index < first) & ((first < count) | beyond), outer, values)
