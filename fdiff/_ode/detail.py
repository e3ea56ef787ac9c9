"""What the stages of a step may miss: a pulse between them."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import read
from fdiff._ode.steps import Arc, Equation, Step, is_brief, shortest
from fdiff._ode.system import Mode, System
from fdiff._switch.decisions import FEW
from fdiff._switch.steep import KINK, SINGULAR, SPENT, Steep, between
from fdiff._tracing.closures import pruned
from fdiff._tracing.scattered import scattered

# A step over a feature is retried up to `_APPROACH` of the way there, at a fraction of its size in
# the range `_SHARES`. While an argument is `swift`, steps grow by at most `_GROWTH`, so as to skip
# no turning point.
_APPROACH, _SHARES, _GROWTH = 0.9, (0.1, 0.7), 2
# At an output time, the defect of the dense output may be this many tolerances over the step.
_DEFECT = 100
# An argument is blurred if the minimum step moves it by this many times `rtol` of its scale.
_BLUR = 100
# An element rests on a threshold while it is within this many tolerances of it.
_RESTING = 4


class Sight(NamedTuple):
    """Whether a step `hides` a feature that a shorter one would show, and its largest `growth`.

    `step` says that a feature is too narrow even for the minimum step, and `peak` that it is a
    peak. A feature is `blurred` if rounding the time changes it noticeably.
    """

    hides: Array
    growth: Array
    peak: Array
    step: Array
    blurred: Array


def sight(system: System, arc: Arc, mode: Mode, equation: Equation) -> Sight:
    """Look for a hidden feature, from the steep arguments at the step's two ends."""
    arc, h = arc.head(system.width), arc.t1 - arc.t0
    singular, kinks = system.marked(SINGULAR, KINK), system.marked(KINK)
    steep = pruned(lambda y, t: system.steep(y, t, mode), arc.y0, arc.t0)
    at = lambda y, t, dy: Steep(*jax.jvp(steep, (y, t), (dy, h)))
    first, last = map(at, (arc.y0, arc.y1), (arc.t0, arc.t1), arc.slopes())
    if (wide := system.marked(KINK, least=FEW + 1)).any():
        # In a discretised field, some elements rest on a threshold and move only by local errors.
        error = equation.atol[: system.width] + equation.rtol * jnp.abs(arc.y0)
        blur = jax.jvp(lambda y: steep(y, arc.t0), (arc.y0,), (error * scattered(error),))[1]
        rests = wide & (jnp.maximum(abs(first.value), abs(last.value)) < _RESTING * abs(blur))
        first = first._replace(value=jnp.where(rests, jnp.nan, first.value))
    gap, spent = between(first, last, jnp.ones_like(h), singular), ~(h > 2 * shortest(arc.t0))
    # Do not close in further on a zero of a denominator, or a stage would land on it.
    hides = gap.hides & ~(singular & is_brief(arc.t0, h))
    turn, zero = first.slope / (first.slope - last.slope), first.value / (first.value - last.value)
    share = _APPROACH * jnp.where((turn > 0) & (turn < 1), turn, jnp.abs(zero))
    share = jnp.fmin(jnp.fmax(share, _SHARES[0]), _SHARES[1])
    growth = jnp.where(hides, share, jnp.where(gap.swift, _GROWTH, jnp.inf)).min()
    lost = hides & spent
    blur = jnp.abs(first.slope) * (shortest(arc.t0) / h) / (_BLUR * system.problem.rtol)
    blurred = blur > jnp.where(singular, jnp.abs(first.value), 1 / (abs(first.value) < SPENT))
    doubted = hides.any() & ~spent
    if kinks.any():  # A pulse may lie between two kinks, so a step ends there.
        crossed = jnp.sign(first.value) * jnp.sign(last.value) < 0
        middle = _between_kinks(system, jnp.where(crossed, zero, jnp.nan))
        apart = (middle < 1) & ~is_brief(arc.t0, h)
        doubted, growth = doubted | apart, jnp.where(apart, jnp.minimum(growth, middle), growth)
    return Sight(doubted, growth, (lost & gap.peak).any(), lost.any(), (blurred & ~kinks).any())


def _between_kinks(system: System, places: Array) -> Array:
    """A share of the step that lies between two of the `places` where kinks are crossed, or 1.

    The kinks of large arrays are paired element by element.
    """
    columns, steep = dict[int, list[Array]](), system.arguments
    for d, part in zip(steep, jnp.split(places, np.cumsum([d.size for d in steep])[:-1])):
        if d.kind == KINK:
            width = d.size if d.size > FEW else 1
            columns.setdefault(width, []).append(part.reshape(-1, width))
    shares = []
    for x in map(jnp.concatenate, columns.values()):
        early, late = jnp.where(x >= 0, x, 1).min(0), jnp.where(x >= 0, x, 0).max(0)
        apart = late - early > jnp.finfo(x.dtype).eps ** 0.5
        shares.append(jnp.where(apart, jnp.minimum((early + late) / 2, _APPROACH), 1).min())
    return reduce(jnp.minimum, shares)


def first_missed(
    system: System, output: Array, arc: Arc, end: Array, mode: Mode, equation: Equation, step: Step
) -> tuple[Array, Array]:
    """The index of the first output before `end` whose defect shows a missed pulse, and true.

    Otherwise the next output's index, and false. This works even where `f`'s code cannot be read.
    """
    ts, h, tolerance = system.problem.ts, arc.t1 - arc.t0, equation.tolerance(arc.y0, arc.y1)
    allowed = _DEFECT * (tolerance if step.spread is None else step.spread)

    def check(state: tuple) -> tuple:
        t = read(ts, state[0])
        y, chord = jax.jvp(arc.part_way, ((t - arc.t0) / h,), (jnp.ones_like(h),))
        defect = jnp.abs(h * system.slope(y, t, mode) - equation.charge(chord))
        missed = (defect > allowed).any() & (t - arc.t0 > 2 * shortest(arc.t0))
        return state[0] + ~missed, missed

    going = lambda state: ~state[1] & (read(ts, state[0]) < end)
    return lax.while_loop(going, check, (output, jnp.bool(False)))
