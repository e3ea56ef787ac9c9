"""A function with the outcomes of its decisions held fixed, and so smooth across its switches.

Each decision puts a real *level* into one of some numbered *cells*: `a < b` puts `a - b` into cell
1 if it is negative and into 0 if not, and `floor(x)` puts `x` into the cell `floor(x)`. The frozen
function is given the cells, and reports where the levels really are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import Scan, bind
from fdiff._switch.decisions import COMPARISONS, Decision, Path, Tracking, decisions
from fdiff._switch.steep import KINDS, KINK, argument
from fdiff._tracing.closures import Closure
from fdiff.kinks._programs import is_for_value


class Reading(NamedTuple):
    """Levels, the cells that they are in, and the bounds of the cells that were given.

    The level and its cell are NaN in a branch that is not taken.
    """

    level: Array
    cell: Array
    lower: Array
    upper: Array

    @classmethod
    def of_sign(cls, level: Array, given: Array) -> "Reading":
        """For the three cells -1, 0 and 1."""
        lower, upper = jnp.where(given < 0, -jnp.inf, 0), jnp.where(given > 0, jnp.inf, 0)
        cell = jnp.sign(lax.stop_gradient(level))
        return cls(level, cell, lower.astype(level.dtype), upper.astype(level.dtype))

    @classmethod
    def joined(cls, parts: Sequence["Reading"], dtype: Any) -> "Reading":
        columns = zip([jnp.zeros(0, dtype)] * len(cls._fields), *parts)
        return cls(*(jnp.concatenate([x.ravel() for x in column]) for column in columns))


class Frozen:
    """`f(y, t, p)` with its decisions frozen; most state-dependent kinks only if `kinks`.

    `steep` lists the steep arguments to watch. `is_level` says that `f` is an event's function.
    """

    def __init__(
        self, f: Closure, continuous: tuple, locate: bool, kinks: bool, is_level: bool = False
    ) -> None:
        self.f, self.searches = f, dict[int, Closure | None]()
        found, steep = decisions(f, continuous, self.searches, is_level)
        self.decisions = [d for d in found if locate and (kinks or not d.is_needless)]
        self.size, located = sum(d.size for d in self.decisions), {d.path for d in self.decisions}
        self.steep = [d for d in steep if d.kind != KINK or (locate and d.path not in located)]

    def __call__(
        self, y: Array, t: Array, p: list[Any], cells: Array, thaws: bool = True
    ) -> tuple[Array, Reading]:
        """`f` in these cells, and its levels. If it `thaws`, a NaN cell is left unfrozen."""
        if not self.decisions:
            return self.f(y, t, p[: len(self.f.parameters[2])]), Reading.joined([], y.dtype)
        out, read = self._run(y, t, p, cells, thaws, [])
        return out, Reading.joined(read, y.dtype)

    def marked(self, *kinds: str) -> np.ndarray:
        """Which of the steep arguments are of these kinds."""
        return np.repeat([d.kind in kinds for d in self.steep], [d.size for d in self.steep]) > 0

    def arguments(self, y: Array, t: Array, p: list[Any], cells: Array) -> Array:
        """The values of the steep arguments. They are NaN in a branch that is not taken."""
        read = self._run(y, t, p, cells, True, self.steep)[1] if self.steep else []
        return Reading.joined(read[len(self.decisions) :], y.dtype).level

    def _run(
        self, y: Array, t: Array, p: list[Any], cells: Array, thaws: bool, steep: list[Decision]
    ) -> tuple[Array, list[Reading]]:
        parts = jnp.split(cells, np.cumsum([d.size for d in self.decisions], dtype=int)[:-1])
        given = [part.reshape(d.shape) for part, d in zip(parts, self.decisions)]
        given += [jnp.zeros(d.shape, y.dtype) for d in steep]
        walker = _Freezer(self.decisions + steep, dict(enumerate(given)), thaws, self.searches)
        own = p[: len(self.f.parameters[2])]
        (out,) = walker.run(self.f.program.jaxpr, [*self.f.consts, y, t, *own])
        return out, [walker.read[i] for i in range(len(given))]


class _Freezer(Tracking):
    """`given` has the cells of each decision, by number, and `read` gathers their `Reading`s."""

    def __init__(
        self, found: list[Decision], given: dict[int, Array], thaws: bool, searches: dict
    ) -> None:
        super().__init__(searches)
        self.found, self.given, self.thaws = found, given, thaws
        self.read: dict[int, Reading] = {}
        self.below: dict[Path, list[int]] = {}
        for i, decision in enumerate(found):
            for depth in range(len(decision.path)):
                self.below.setdefault(decision.path[: depth + 1], []).append(i)

    def equation(self, eqn: Any, values: list[Any]) -> list[Any]:
        if not (numbers := self.below.get(self.path)):
            return values if is_for_value(eqn) else bind(eqn, values)
        if self.found[numbers[0]].path != self.path:
            return super().equation(eqn, values)
        if self.found[numbers[0]].kind not in KINDS:
            return [self._decided(numbers[0], eqn, values).astype(eqn.outvars[0].aval.dtype)]
        for i in numbers:
            x = argument(self.found[i].kind, eqn, values).astype(self.given[i].dtype)
            self.read[i] = Reading(*[jnp.broadcast_to(x, self.given[i].shape)] * 4)
        return bind(eqn, values)

    def _decided(self, number: int, eqn: JaxprEqn, values: list[Any]) -> Array:
        kind, cell = self.found[number].kind, self.given[number]
        xs = [jnp.broadcast_to(x, cell.shape) for x in values]
        (out,) = bind(eqn, lax.stop_gradient(values))
        a, b = xs[0], xs[-1] if len(xs) > 1 else jnp.zeros_like(xs[0])
        level = a / b if kind == "rem" else a - b
        if kind in COMPARISONS:
            below = (cell > 0) == kind.startswith("l")
            reading = Reading.of_sign(level, jnp.where(below, -1, 1))._replace(cell=out)
        elif kind in ("floor", "ceil", "round"):
            lower = cell + {"floor": 0, "ceil": -1, "round": -0.5}[kind]
            reading = Reading(level, out, lower, lower + 1)
        elif kind in ("trunc", "rem"):
            whole = jnp.round(lax.stop_gradient((a - out) / b)) if kind == "rem" else out
            reading = Reading(level, whole, cell - (cell <= 0), cell + (cell >= 0))
        else:
            reading = Reading.of_sign(level, cell)
        reading = Reading(*(x.astype(cell.dtype) for x in reading))
        natural = lax.stop_gradient(reading.cell)
        self.read[number] = reading._replace(cell=jnp.where(jnp.isnan(level), jnp.nan, natural))
        if self.thaws:
            cell = jnp.where(jnp.isnan(cell), natural, cell)
        return _piece(kind, cell, a, b)

    def remat(self, eqn: JaxprEqn, body: Any, values: list[Any]) -> list[Any]:
        return self.call(eqn, body, values)

    custom = remat

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Any]:
        def step(carry: list[Any], slices: tuple) -> tuple:
            outs, read = self._inside(loop.body, [*loop.consts, *carry, *slices[0]], slices[1])
            return outs[: len(carry)], (outs[len(carry) :], read)

        slices = loop.xs, {i: self.given[i] for i in self.below[self.path]}
        scanned: Any = lax.scan(step, loop.carry, slices, loop.length, reverse=loop.reverse)
        carry, (ys, read) = scanned
        self.read |= read
        return carry + ys

    def cond(self, eqn: JaxprEqn, branches: Any, index: Any, values: list[Any]) -> list[Any]:
        given = {i: self.given[i] for i in self.below[self.path]}
        unread = jax.tree.map(lambda x: Reading(*[jnp.full_like(x, jnp.nan)] * 4), given)

        def arm(branch: Any) -> tuple[list[Any], dict[int, Reading]]:
            outs, read = self._inside(branch, values, given)
            return outs, unread | read

        outs, read = lax.switch(index, [lambda b=b: arm(b) for b in branches])
        self.read |= read
        return outs

    def _inside(self, body: Any, values: list[Any], given: dict[int, Array]) -> tuple[list, dict]:
        outer, self.given, self.read = (self.given, self.read), given, {}
        outs, read = self.run(body, values), self.read
        self.given, self.read = outer
        return outs, read


def _piece(kind: str, cell: Array, a: Array, b: Array) -> Array:
    """The smooth piece of an operation that holds in `cell`. On a tie it has JAX's derivative."""
    if kind in COMPARISONS:
        return cell > 0
    if kind == "rem":
        return a - jnp.where(cell == 0, 0, cell.astype(a.dtype) * b)
    if kind == "abs":
        return jnp.where(cell < 0, -a, a)
    if kind == "relu":
        return jnp.where(cell <= 0, 0, a)
    if kind in ("max", "min"):
        high, low = (a, b) if kind == "max" else (b, a)
        return jnp.where(cell > 0, high, jnp.where(cell < 0, low, a / 2 + b / 2))
    return cell
