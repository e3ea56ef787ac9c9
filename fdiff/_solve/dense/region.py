"""The trust region of a dense search: its shape, its size, and the best step within it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, when
from fdiff._linalg.factors import eigh, svd
from fdiff._linalg.reductions import largest, peaks
from fdiff._linalg.vector import positive
from fdiff._solve.dense.equations import NULL, Equations, Minimum, Model
from fdiff._solve.tolerance import ROUNDINGS, ZERO

# A step counts as shrinking if it is below this fraction of the previous one.
SHRINKS = 0.9
# A first step moves the start by about this share: a long one may land on a far plateau.
CAUTIOUS = 0.1
# Ratios of actual to first-order decrease below which the radius is halved, and above which it
# grows by `GROWTH`. A Newton step on a quadratic has a ratio of one half.
POOR, GOOD, GROWTH = 0.1, 0.4, 2.5
# A rejected step is cut to this share.
RETREAT = 0.25
# An unknown with little influence must not be sent to where it has none. So the trust region widens
# along it by at most this factor in a step (Moré 1978).
_MEMORY = 1.5
# Newton steps on the secular equation. The step's length need only roughly match the radius.
_SECULAR_STEPS = 4


class Plan(NamedTuple):
    """The best point so far, and the next move from it."""

    x: Array
    move: Array
    newton: Array
    size: Array
    # The merit function and its gradient. For a root it is `|r / rows|² / 2`.
    value: Array
    gradient: Array
    rows: Array
    # The trust region is `|move * metric| <= radius`.
    metric: Array
    radius: Array

    @classmethod
    def at(cls, x: Array) -> "Plan":
        zero, one = jnp.zeros_like(x), jnp.ones((), x.dtype)
        return cls(x, zero, zero, zero, one, zero, zero, zero, one)

    def shortened(self) -> "Plan":
        return self._replace(move=self.move * RETREAT, radius=self.radius * RETREAT)


def progress(eq: Equations, old: Plan, new: Model, second: Array) -> tuple[Array, ...]:
    """A trial's ratio of actual to predicted decrease; whether it is better; whether it is clearly
    better; and whether the function is finite there."""
    move, eps = new.x - old.x, eq.tolerance.eps
    scale, broken = 1 / old.size if eq.minimises else old.metric, ~jnp.isfinite(new.r)
    sizes = [old.newton * scale, new.step * scale, broken.astype(move.dtype)]
    if eq.minimises:
        sizes += [old.gradient / old.metric, new.r / old.metric]
        before, after, broken, slope, steeper = peaks(*sizes)
    else:
        before, after, broken, turn = peaks(*sizes, (move + new.step - old.newton) * scale)
    value = new.value if eq.minimises else ((new.r / old.rows) ** 2).sum() / 2
    fall, promised = old.value - value, -(old.gradient * move).sum()
    shrinks, clear = after < SHRINKS * before, fall > ROUNDINGS * eps * abs(old.value)
    if eq.minimises:
        # If rounding hides the decrease in the values, estimate it from the slopes at both ends.
        level = abs(fall) <= ROUNDINGS * eps * abs(old.value)
        fall = jnp.where(level, (promised - (new.r * move).sum()) / 2, fall)
        clear |= steeper < slope / 2
    gain, better = fall / abs(promised), (fall > 0) | shrinks & (before < eq.tolerance.near)
    if not eq.minimises:
        # Along the Newton path all residuals shrink in proportion, however the equations are scaled
        # or mixed, and the point that the Newton step aims at moves smoothly. So the first search
        # judges a trial by how far that point has moved.
        gain = jnp.where(second, gain, 2 * GOOD * (1 - turn / before))
        better, clear = choose(second, (better, clear), (turn < before, turn < before))
    finite = jnp.isfinite(new.value) & (broken == 0)
    return gain, better, clear | shrinks, finite


def planned(eq: Equations, old: Plan, at: Model, gain: Array, second: Array, first: Array) -> Plan:
    """The next move: the Newton step if it fits in the trust region. Otherwise a root's first
    search shortens it, and all other searches take a Levenberg-Marquardt step."""
    # An unknown that is zero and has no influence offers no scale, so it gets 1.
    unit = jnp.where((at.x == 0) & (at.matrix == 0).all(0), 1, eq.unit(at))
    size, rows, value, gradient, metric = abs(at.x) + ZERO * unit, unit, at.value, at.r, 1 / unit
    if eq.minimises:
        influence = positive(jnp.maximum(eq.influence(at), old.metric / _MEMORY), metric)
        metric = jnp.where(second, 1 / jnp.where(at.x == 0, unit, size), influence)
        extent, slope = peaks(at.x * metric * CAUTIOUS, at.r / metric)
        start = positive(jnp.where(second, CAUTIOUS, jnp.maximum(extent, slope)))
    else:
        metric = jnp.maximum(metric, second * old.metric / _MEMORY)
        rows = positive(eq.terms(at, 1 / metric) + abs(at.r))
        value = ((at.r / rows) ** 2).sum() / 2
        gradient = (at.matrix.T / rows * (at.r / rows)).sum(1)
        start = jnp.where(second, CAUTIOUS, positive(largest(at.step * metric)))
    reference = jnp.where(first, start, old.radius)
    lengths = jnp.stack([at.step * metric, old.move * metric, old.move * old.metric]) / reference
    newton, moved, used = jnp.sqrt((lengths**2).sum(1))
    # After a good step that ended inside the region, keep the radius, up to a limit.
    growth = jnp.clip(1 / used, jnp.where(gain > GOOD, GROWTH, 1), GROWTH**2)
    growth = jnp.where(gain > POOR, growth, 1 / 2)
    allowed = jnp.where(first, 1, positive(moved * growth))
    fits, radius = newton <= allowed, reference * jnp.minimum(allowed, positive(newton, allowed))
    straight = fits if eq.minimises else fits | ~second
    shortened = at.step * jnp.where(fits, 1, allowed / newton)
    move = when(~straight, lambda: _bent(eq, at, rows, metric, radius), shortened)
    return Plan(at.x, move, at.step, size, value, gradient, rows, metric, radius)


def _bent(eq: Equations, at: Model, rows: Array, metric: Array, radius: Array) -> Array:
    """An approximate solution of the trust-region subproblem, by a Levenberg-Marquardt shift.

    Negative eigenvalues are replaced by their magnitudes, so that the step follows the gradient
    where the model is least reliable.
    """
    eps, scaled = float(jnp.finfo(at.x.dtype).eps), at.matrix / metric
    tame = lambda matrix: jnp.where(jnp.isfinite(matrix), matrix, 0)
    if isinstance(eq, Minimum):
        spectrum, basis = eigh(tame(scaled / metric[:, None]))
        top = positive(jnp.maximum(-spectrum[0], spectrum[-1]))
        pull, spectrum, least = (basis.T * (at.r / metric)).sum(1) / top, abs(spectrum) / top, eps
    else:
        r = at.factors[1] if eq.minimises else at.r / rows
        scaled = scaled if eq.minimises else scaled / rows[:, None]
        left, values, right = svd(tame(scaled))
        values, top = values / positive(values[0]), positive(values[0])
        pull = jnp.where(values > NULL * eps, (left.T * r).sum(1) / top * values, 0)
        spectrum, least, basis = values**2, eps**2, right.T
    pull /= radius

    def closer(_: Array, shift: Array) -> Array:
        """A Newton step for the shift, on the inverse length. It converges from below (Hebden)."""
        squares = (pull / (spectrum + shift)) ** 2
        length, slope = jnp.stack([squares, squares / (spectrum + shift)]).sum(1)
        return jnp.fmax(shift + (jnp.sqrt(length) - 1) * length / slope, shift)

    below = jnp.maximum((abs(pull) - spectrum).max(), least)
    shift = lax.fori_loop(0, _SECULAR_STEPS, closer, below)
    found = -(basis * (pull / (spectrum + shift))).sum(1) * radius / metric
    return found if at.side is None else jnp.where(at.side == 0, found, 0)
