"""A `Problem` as a hybrid system: smooth in each *mode*, with a reset at each *crossing* of modes.

Declared jumps, located switches and events are all crossings. The derivative of such a system is
another with the same crossings, whose reset adds the saltation: the effect of the shift in the
crossing's time. So one rule, applied repeatedly, gives every order.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._ode.algebraic import Consistent, Divided
from fdiff._ode.pencil import Instant, Pencil
from fdiff._ode.problem import Problem, Settings
from fdiff._switch.decisions import Decision
from fdiff._switch.freezing import Frozen, Reading
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.trees import push

# After a crossing, an element within this many tolerances of its consistent value is left alone.
# Correcting the step's own error could carry a level back across its switch.
_CLOSE_ENOUGH = 2


class Mode(NamedTuple):
    """The number of declared jumps passed, and the cell of each level, the events' first."""

    piece: Array
    cells: Array

    def thawed(self, where: Any = True) -> "Mode":
        """This mode with its cells set to NaN, so that the code takes its own branches."""
        return self._replace(cells=jnp.where(where, jnp.nan, self.cells))


class Crossing(NamedTuple):
    """A change of mode, taken at a point just past the switch.

    `short` and `early` are the offsets in the user's state and in time to a point just before it. A
    switch in time falls between two floats, and `late` is the overshoot. `leader` indexes the level
    that sets the time, with one past the last for a declared jump. The shift of that time enters
    derivatives only if it `moves`.
    """

    before: Mode
    after: Mode
    short: Array
    early: Array
    late: Array
    leader: Array
    moves: Array
    fired: Array


class System:
    """The user's own equation. Methods take `q`, a list like the problem's `parameters`.

    State-dependent kinks are located only if the derivative's `order` needs them, or if there are
    algebraic equations, which need the Jacobian of the correct side however short the step is.
    """

    def __init__(self, problem: Problem, settings: Settings, order: int) -> None:
        self.problem, self.settings, self.base = problem, settings, self
        self.width, self.size, self.rows = problem.atol.size, problem.atol.size, 1
        self.events = len(settings.directions)
        kinks = order > 1 or problem.algebraic is not None
        self.field = Frozen(problem.rate, settings.continuous, settings.locates, kinks)
        self.when = problem.when and Frozen(problem.when, (), settings.locates, order > 1, True)
        self.levels = self.events + self.field.size + (self.when.size if self.when else 0)

    @cached_property
    def follows_state(self) -> np.ndarray:
        """For each level, whether it may depend on the state. Those of events are assumed to."""
        own = [np.full(d.shape, d.follows_state).ravel() for d in self.field.decisions]
        return np.concatenate([np.ones(self.levels - self.field.size, bool), *own])

    @property
    def algebraic(self) -> Array | None:
        """Which equations of the whole system, tangents included, are algebraic."""
        own = self.problem.algebraic
        return None if own is None else jnp.concatenate([own] * self.rows)

    @property
    def crosses(self) -> bool:
        return bool(self.levels or self.problem.jumps.size)

    def natural(self, piece: Array) -> Mode:
        return Mode(piece, jnp.full(self.levels, jnp.nan, self.problem.y0.dtype))

    def rate(self, y: Array, t: Array, mode: Mode, q: list[Any], thaws: bool = True) -> Array:
        cells = mode.cells[self.levels - self.field.size :]
        if not self.settings.halts:
            return self.field(y, self.problem.inside(t, mode.piece), q[1:], cells, thaws)[0]
        halted = lax.stop_gradient(y[-1]) > 0
        t = self.problem.inside(jnp.where(halted, y[-2], t), mode.piece)
        if (algebraic := self.problem.algebraic) is not None:
            halted &= ~algebraic
        return jnp.where(halted, 0, self.field(y, t, q[1:], cells, thaws)[0])

    def charge(self, y: Array, q: list[Any]) -> Array:
        """The mass times `y`."""
        f = self.problem.charge
        return y if f is None else f(y, self.problem.sign, q[1 : 1 + len(f.parameters[2])])

    def instant(self, t: Array, mode: Mode, q: list[Any]) -> Instant:
        """The user's own equation at a fixed time and mode, as a function of the state."""
        problem, base, y = self.problem, self.base, self.problem.atol
        rough = problem.precondition
        span = jnp.where(jnp.isfinite(problem.span), problem.span, 1)
        return Instant(
            stage(lambda y: base.rate(y, t, mode, q), y),
            problem.charge and stage(lambda y: base.charge(y, q), y),
            rough and stage(lambda y, *rest: rough(y, lax.stop_gradient(t), *rest), y, t, y),
            problem.algebraic,
            problem.rtol,
            problem.atol,
            lax.stop_gradient(span) * jnp.finfo(y.dtype).eps ** 0.5,
            self.settings.form,
        )

    def pencil(self, y: Array, t: Array, mode: Mode) -> Pencil:
        """The user's mass and Jacobian, which are the diagonal blocks of the whole system's."""
        return self.instant(t, mode, self.problem.parameters).pencil(y[: self.width])

    def divided(self, y: Array, t: Array, mode: Mode, q: list[Any], b: Array) -> Array:
        """Solve with the mass matrix, its zero rows replaced by the linearised constraints."""
        return Divided()(self.instant(t, mode, q), y, b)

    def velocity(self, y: Array, t: Array, mode: Mode, q: list[Any]) -> Array:
        """`y'`. Algebraic equations determine their part of it once differentiated in time."""
        if self.problem.charge is None:
            return self.rate(y, t, mode, q)
        rate, change = jax.jvp(lambda t: self.rate(y, t, mode, q), (t,), (jnp.ones_like(t),))
        if self.algebraic is not None:
            rate = jnp.where(self.algebraic, change, rate)
        return self.divided(y, t, mode, q, rate)

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        then, algebraic = self.problem.then, self.problem.algebraic is not None
        if not self.follows_state.all():
            # Make up for the overshoot: in float32 it can be much of a short pulse at a late time.
            gain = self._gain(y, t, crossing, q)
            y = y + crossing.late * jnp.where(jnp.isfinite(gain), gain, 0)
        if then is not None:
            y = then(y, t, q[1 : 1 + len(then.parameters[2])], crossing.fired)
        if not algebraic:
            return y
        instant = self.instant(t, crossing.after, q)
        new, status = Consistent()(instant, y)
        old, fixed = lax.stop_gradient((y, new))
        close = jnp.abs(fixed - old) <= _CLOSE_ENOUGH * instant.tolerance(old)
        new = jnp.where(close, old + (new - fixed), new)
        return new * jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(y.dtype)

    def _gain(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        """The jump in `y'` at the crossing, leaving out the jump in the algebraic equations."""
        gain = self.rate(y, t, crossing.after, q)
        gain -= self.rate(*self._short(y, t, crossing), crossing.before, q)
        if (algebraic := self.problem.algebraic) is not None:
            gain = jnp.where(algebraic, 0, gain)
        return gain if self.problem.charge is None else self.divided(y, t, crossing.after, q, gain)

    @cached_property
    def reading(self) -> Closure:
        """`(y, t, mode, q) -> Reading` of every level, for the user's state `y`."""

        def reading(y: Array, t: Array, mode: Mode, q: list[Any]) -> Reading:
            t, own = self.problem.inside(t, mode.piece), self.levels - self.field.size
            parts = [self.field(y, t, q[1:], mode.cells[own:])[1]]
            if self.when:
                values, inside = self.when(y, t, q[1:], mode.cells[self.events : own])
                parts = [Reading.of_sign(values, mode.cells[: self.events]), inside, *parts]
            return Reading.joined(parts, y.dtype)

        return _shared(pruned(reading, *self.example(self.width)))

    @property
    def arguments(self) -> list[Decision]:
        """The steep arguments to watch. The events' come first."""
        return [d for f in (self.base.when, self.base.field) if f for d in f.steep]

    def marked(self, *kinds: str, least: int = 0) -> np.ndarray:
        """A mask of the steep arguments of these kinds, in arrays of at `least` that size."""
        chosen = [d.kind in kinds and d.size >= least for d in self.arguments]
        return np.repeat(chosen, [d.size for d in self.arguments]) > 0

    def steep(self, y: Array, t: Array, mode: Mode) -> Array:
        """The values of the steep arguments, for the user's state `y`."""
        base, p, t = self.base, self.problem.p, self.problem.inside(t, mode.piece)
        own = self.levels - base.field.size
        events = [base.when.arguments(y, t, p, mode.cells[self.events : own])] if base.when else []
        return jnp.concatenate([*events, base.field.arguments(y, t, p, mode.cells[own:])])

    def level_change(self, y: Array, t: Array, mode: Mode, q: list[Any], along: tuple) -> Array:
        """The tangent `along` `(dy, dt, dq)` of the levels, then of `t` minus the next jump."""

        def levels(y: Array, t: Array, q: list[Any]) -> Array:
            found = self.base.reading(y, t, mode, q).level
            if not (jumps := q[0]).size:
                return found
            # The rate cannot be sampled between coinciding jumps, so their effects are unknown.
            close = jnp.diff(jumps) <= 2 * self.problem.margin(jumps[1:])
            crowded = read(jnp.pad(close, (0, 1)) | jnp.pad(close, (1, 0)), mode.piece)
            return jnp.append(found, t - read(jumps, mode.piece) * jnp.where(crowded, jnp.nan, 1))

        return push(levels, (y, t, q), along)[1]

    def speeds(self, y: Array, t: Array, mode: Mode, q: list[Any], slope: Array) -> Array:
        return self.level_change(y, t, mode, q, (slope, jnp.ones_like(t), [None] * len(q)))

    def _short(self, y: Array, t: Array, crossing: Crossing) -> tuple[Array, Array]:
        return y + jnp.pad(crossing.short, (0, self.size - self.width)), t + crossing.early

    def approach(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> tuple[Array, ...]:
        """The state and the time just short of a crossing, and the velocity there."""
        y, t = self._short(y, t, crossing)
        return y, t, self.velocity(y, t, crossing.before, q)

    def saltation(
        self, y: Array, t: Array, crossing: Crossing, q: list[Any], dy: Array, dq: list[Any]
    ) -> tuple[Array, Array]:
        """The state and its tangent after a crossing, including the shift in its time."""
        near, then, slope = self.approach(y, t, crossing, q)
        point = near[: self.width], then, crossing.before, q
        speed = read(self.speeds(*point, slope[: self.width]), crossing.leader)
        change = read(self.level_change(*point, (dy[: self.width], None, dq)), crossing.leader)
        delay = -jnp.where(crossing.moves, change, 0) / jnp.where(crossing.moves, speed, 1)
        return self.delayed(y, t, crossing, q, slope, (dy, delay, dq))

    def delayed(
        self, y: Array, t: Array, crossing: Crossing, q: list[Any], slope: Array, along: tuple
    ) -> tuple[Array, Array]:
        """`saltation`, given the incoming velocity `slope` and `along = (dy, delay, dq)`."""
        dy, delay, dq = along
        reset = lambda y, t, q: self.reset(y, t, crossing, q)
        y, dy = push(reset, (y, t, q), (dy + delay * slope, delay, dq))
        return y, dy - delay * self.velocity(y, t, crossing.after, q)

    @cached_property
    def staged(self) -> Closure:
        return stage(self.rate, *self.example(self.size))

    def slope(self, y: Array, t: Array, mode: Mode) -> Array:
        """The rate at the problem's own parameters, traced only once."""
        return self.staged(y, t, mode, self.problem.parameters)

    def heading(self, y: Array, t: Array, mode: Mode) -> Array:
        """`y'` at the problem's own parameters."""
        if self.problem.charge is None:
            return self.slope(y, t, mode)
        return self.velocity(y, t, mode, self.problem.parameters)

    @cached_property
    def is_forced(self) -> bool:
        """Whether the rate depends on time within a mode."""
        _, t, mode, q = example = self.example(self.width)
        f = stage(lambda t: self.base.rate(example[0], t, mode, q, thaws=False), t)
        return dce_jaxpr(f.program.jaxpr, True)[1][-1]

    def example(self, size: int) -> tuple[Array, Array, Mode, list[Any]]:
        problem = self.problem
        return problem.y0[:size], problem.ts[0], self.natural(jnp.int32(0)), problem.parameters


class Lifted(System):
    """The state of the system `below`, followed by its tangent."""

    def __init__(self, below: System, pairs: tuple[tuple[int, int], ...]) -> None:
        self.below, self.pairs, self.base = below, dict(pairs), below.base
        self.problem, self.settings = below.problem, below.settings
        self.width, self.size, self.rows = below.width, 2 * below.size, 2 * below.rows
        self.events, self.levels = below.events, below.levels

    def _tangents(self, q: list[Any]) -> list[Any]:
        return [q[self.pairs[i]] if i in self.pairs else None for i in range(len(q))]

    def rate(self, y: Array, t: Array, mode: Mode, q: list[Any], thaws: bool = True) -> Array:
        (y, dy), below = jnp.split(y, 2), lambda y, q: self.below.rate(y, t, mode, q, thaws)
        rate, change = push(below, (y, q), (dy, self._tangents(q)))
        return jnp.concatenate([rate, past_the_start(change, t == self.problem.ts[0])])

    def charge(self, y: Array, q: list[Any]) -> Array:
        if self.problem.charge is None:
            return y
        y, dy = jnp.split(y, 2)
        return jnp.concatenate(push(self.below.charge, (y, q), (dy, self._tangents(q))))

    def divided(self, y: Array, t: Array, mode: Mode, q: list[Any], b: Array) -> Array:
        (y, dy), (b, db) = jnp.split(y, 2), jnp.split(b, 2)
        below = lambda y, q, b: self.below.divided(y, t, mode, q, b)
        return jnp.concatenate(push(below, (y, q, b), (dy, self._tangents(q), db)))

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        y, dy = jnp.split(y, 2)
        return jnp.concatenate(self.below.saltation(y, t, crossing, q, dy, self._tangents(q)))


def _shared(f: Closure) -> Closure:
    """`f` as one call, which JAX transforms and lowers once for all the places that use it."""
    call = jax.jit(lambda f, *args: f(*args))
    return stage(lambda *args: call(f, *args), *f.parameters)


def past_the_start(change: Array, at_start: Array) -> Array:
    """A tangent's rate, set to zero if it is not finite at the start, as for `y ** 0.7` at 0.

    One instant adds nothing to the integral, and a non-integrable singularity still fails.
    """
    return jnp.where(at_start & ~jnp.isfinite(change), 0, change)


def system_of(problem: Problem, settings: Settings, order: int) -> System:
    """The system of the whole state, for derivatives of the user's up to this `order`."""
    system = System(problem, settings, order)
    for pairs in problem.lifts:
        system = Lifted(system, pairs)
    return system


def natural_system(problem: Problem, settings: Settings) -> System:
    """The system with no decision frozen."""
    plain = settings._replace(locates=False, directions=())
    return system_of(replace(problem, when=None), plain, 0)


def natural_slope(problem: Problem, settings: Settings, y: Array, t: Array, piece: Array) -> Array:
    """`y'` with no decision frozen."""
    system = natural_system(problem, settings)
    return system.velocity(y, t, system.natural(piece), problem.parameters)
