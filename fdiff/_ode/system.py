"""A `Problem` as a hybrid system: smooth in each *mode*, with a reset at each *crossing* of modes.

Declared jumps, located switches and events are all crossings. The derivative of such a system is
another with the same crossings, whose reset adds the effect of their motion (the saltation). So
one rule, applied again and again, gives every order.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._ode.freezing import Frozen, Reading
from fdiff._ode.problem import Problem, Settings
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.lanes import read
from fdiff._tracing.trees import push


class Mode(NamedTuple):
    """How many declared jumps lie behind, and the cell of each level; the events' come first."""

    piece: Array
    cells: Array

    def thawed(self, where: Any = True) -> "Mode":
        """The mode in which the code takes its own decisions."""
        return self._replace(cells=jnp.where(where, jnp.nan, self.cells))


class Crossing(NamedTuple):
    """A change of mode, at a point just past the switch.

    The point just short of it is `short` away in the user's state, and `early` in time. A switch in
    time lies between two floats, and so is taken `late`. The level that sets the time is the
    `leader`; one past the last stands for a declared jump. Its motion counts only if it `moves`.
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

    The kinks that follow the state are located only if the derivative's `order` needs them.
    """

    def __init__(self, problem: Problem, settings: Settings, order: int) -> None:
        self.problem, self.settings, self.base = problem, settings, self
        self.width, self.size, self.rows = problem.atol.size, problem.atol.size, 1
        self.events = len(settings.directions)
        self.field = Frozen(problem.rate, settings.continuous, settings.locates, order > 1)
        self.when = problem.when and Frozen(problem.when, (), settings.locates, order > 1)
        self.levels = self.events + self.field.size + (self.when.size if self.when else 0)

    @cached_property
    def follows_state(self) -> np.ndarray:
        """For each level, whether it may depend on the state. Those of the events are taken to."""
        own = [np.full(d.shape, d.follows_state).ravel() for d in self.field.decisions]
        return np.concatenate([np.ones(self.levels - self.field.size, bool), *own])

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
        return jnp.where(halted, 0, self.field(y, t, q[1:], cells, thaws)[0])

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        then = self.problem.then
        if not self.follows_state.all():
            # In float32 that sliver would be a good part of a short pulse at a late time.
            gain = self.rate(y, t, crossing.after, q) - self.approach(y, t, crossing, q)[2]
            y = y + crossing.late * jnp.where(jnp.isfinite(gain), gain, 0)
        return y if then is None else then(y, t, q[1 : 1 + len(then.parameters[2])], crossing.fired)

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

    def level_change(self, y: Array, t: Array, mode: Mode, q: list[Any], along: tuple) -> Array:
        """How the levels, and last the time since the next jump, change `along` `(dy, dt, dq)`."""

        def levels(y: Array, t: Array, q: list[Any]) -> Array:
            found = self.base.reading(y, t, mode, q).level
            if not (jumps := q[0]).size:
                return found
            # Between jumps that coincide there is no room to see the rate, and so their shares.
            close = jnp.diff(jumps) <= 2 * self.problem.margin(jumps[1:])
            crowded = read(jnp.pad(close, (0, 1)) | jnp.pad(close, (1, 0)), mode.piece)
            return jnp.append(found, t - read(jumps, mode.piece) * jnp.where(crowded, jnp.nan, 1))

        return push(levels, (y, t, q), along)[1]

    def speeds(self, y: Array, t: Array, mode: Mode, q: list[Any], slope: Array) -> Array:
        return self.level_change(y, t, mode, q, (slope, jnp.ones_like(t), [None] * len(q)))

    def approach(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> tuple[Array, ...]:
        """The state and the time just short of a crossing, and the rate there."""
        y, t = y + jnp.pad(crossing.short, (0, self.size - self.width)), t + crossing.early
        return y, t, self.rate(y, t, crossing.before, q)

    def saltation(
        self, y: Array, t: Array, crossing: Crossing, q: list[Any], dy: Array, dq: list[Any]
    ) -> tuple[Array, Array]:
        """The state and its tangent after a crossing, which the tangent delays."""
        near, then, slope = self.approach(y, t, crossing, q)
        point = near[: self.width], then, crossing.before, q
        speed = read(self.speeds(*point, slope[: self.width]), crossing.leader)
        change = read(self.level_change(*point, (dy[: self.width], None, dq)), crossing.leader)
        delay = -jnp.where(crossing.moves, change, 0) / jnp.where(crossing.moves, speed, 1)
        return self.delayed(y, t, crossing, q, slope, (dy, delay, dq))

    def delayed(
        self, y: Array, t: Array, crossing: Crossing, q: list[Any], slope: Array, along: tuple
    ) -> tuple[Array, Array]:
        """`saltation`, given the rate on the approach, and `(dy, delay, dq)`."""
        dy, delay, dq = along
        reset = lambda y, t, q: self.reset(y, t, crossing, q)
        y, dy = push(reset, (y, t, q), (dy + delay * slope, delay, dq))
        return y, dy - delay * self.rate(y, t, crossing.after, q)

    @cached_property
    def _staged(self) -> Closure:
        return stage(self.rate, *self.example(self.size))

    def slope(self, y: Array, t: Array, mode: Mode) -> Array:
        """The rate at the problem's own parameters, traced only once."""
        return self._staged(y, t, mode, self.problem.parameters)

    def jacobian(self, y: Array, t: Array, mode: Mode) -> Array:
        """The Jacobian of the user's own equation, which every row has on the diagonal."""
        return jax.jacfwd(self.base.slope)(y[: self.width], t, mode)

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

    def reset(self, y: Array, t: Array, crossing: Crossing, q: list[Any]) -> Array:
        y, dy = jnp.split(y, 2)
        return jnp.concatenate(self.below.saltation(y, t, crossing, q, dy, self._tangents(q)))


def _shared(f: Closure) -> Closure:
    """`f` as one call, which JAX transforms and lowers once for all the places that use it."""
    call = jax.jit(lambda f, *args: f(*args))
    return stage(lambda *args: call(f, *args), *f.parameters)


def past_the_start(change: Array, at_start: Array) -> Array:
    """The rate of a derivative, which for the first instant may be infinite, as of `y ** 0.7` at 0.

    An instant adds nothing, and if the singularity cannot be integrated the steps still fail.
    """
    return jnp.where(at_start & ~jnp.isfinite(change), 0, change)


def system_of(problem: Problem, settings: Settings, order: int) -> System:
    """The system of the whole state, for derivatives of the user's up to this `order`."""
    system = System(problem, settings, order)
    for pairs in problem.lifts:
        system = Lifted(system, pairs)
    return system


def natural_slope(problem: Problem, settings: Settings, y: Array, t: Array, piece: Array) -> Array:
    """The rate with no decision frozen."""
    plain = settings._replace(locates=False, directions=())
    system = system_of(replace(problem, when=None), plain, 0)
    return system.rate(y, t, system.natural(piece), problem.parameters)
