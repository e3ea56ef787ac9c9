"""What the stages of a step may miss: a pulse between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import read
from fdiff._ode.steps import Arc, Equation, Step, is_brief, shortest
from fdiff._ode.system import Mode, System
from fdiff._switch.steep import KINK, SINGULAR, SPENT, Steep, between
from fdiff._tracing.closures import pruned

# A step over a feature is tried again up to this share of the way there, within these shares of
# itself. While an argument is swift, steps grow by no more than the last, so as to skip no turn.
_APPROACH, _SHARES, _GROWTH = 0.9, (0.1, 0.7), 2
# At an output, the rate may differ from the step's slope by this many tolerances over the step.
_DEFECT = 100
# An argument is blurred if it moves by this many times `rtol` of its unit in the shortest step.
_BLUR = 100


class Sight(NamedTuple):
    """Whether a step `hides` a feature that a shorter one would show, and the most it may `grow`.

    A `peak` or a `step` is one that is too narrow for any. A feature is `blurred` if the rounding
    of the time is a visible part of it.
    """

    hides: Array
    growth: Array
    peak: Array
    step: Array
    blurred: Array


def sight(system: System, arc: Arc, mode: Mode) -> Sight:
    """From the steep arguments at the step's two ends."""
    arc, h = arc.head(system.width), arc.t1 - arc.t0
    singular, kinks = system.marked(SINGULAR, KINK), system.marked(KINK)
    steep = pruned(lambda y, t: system.steep(y, t, mode), arc.y0, arc.t0)
    chord = arc.y1 - arc.y0
    at = lambda y, t, dy: Steep(*jax.jvp(steep, (y, t), (dy, h)))
    first = at(arc.y0, arc.t0, chord + arc.bend[0])
    last = at(arc.y1, arc.t1, chord - arc.bend.sum(0))
    gap, spent = between(first, last, jnp.ones_like(h), singular), ~(h > 2 * shortest(arc.t0))
    # Closer to a zero of a denominator, a stage would land on it.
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
        crossed = kinks & (jnp.sign(first.value) * jnp.sign(last.value) < 0)
        early, late = jnp.where(crossed, zero, 1).min(), jnp.where(crossed, zero, 0).max()
        apart = (late - early > jnp.finfo(h.dtype).eps ** 0.5) & ~is_brief(arc.t0, h)
        middle = jnp.minimum((early + late) / 2, _APPROACH)
        doubted, growth = doubted | apart, jnp.where(apart, jnp.minimum(growth, middle), growth)
    return Sight(doubted, growth, (lost & gap.peak).any(), lost.any(), (blurred & ~kinks).any())


def first_missed(
    system: System, output: Array, arc: Arc, end: Array, mode: Mode, equation: Equation, step: Step
) -> tuple[Array, Array]:
    """The first output before `end` at which the rate shows a pulse that the stages missed.

    If there is none, the first output after that, and false. This serves for code that is opaque.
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
