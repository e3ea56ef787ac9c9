"""The algebra of an equation with a mass: consistent states, and the linear solves behind them.

A state is fixed by its charge (the mass times the state) and by the algebraic equations. Index 1
says that the Jacobian of those two, the *pinned* matrix, has an inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from fdiff._compile import Construct
from fdiff._errors import Status
from fdiff._linalg.vector import Vector
from fdiff._ode.pencil import Instant, Pencil
from fdiff._ode.problem import is_small
from fdiff._tracing.trees import is_inexact, push

# Iterative refinement ends at a relative correction of `_REFINED`, or after `_ROUNDS` rounds. If
# the last correction is still above `_CONTRACTED`, the matrix is numerically singular.
_REFINED, _ROUNDS, _CONTRACTED = 1e-3, 8, 0.01
# On an exponential, Newton's method gains one e-fold a step and float64 spans 700 of them, hence
# `_NEWTON_STEPS`. `_HALVINGS` is enough to take the damping factor below float64's epsilon.
_NEWTON_STEPS, _HALVINGS = 800, 60
# A guess with a singular Jacobian, such as 0 for `y ** 2`, is moved by about `_NUDGE * (|y| + 1)`,
# with `_NUDGES` retries.
_NUDGE, _NUDGES = 0.1, 2
# An algebraic equation holds if its residual is within this many epsilons of its terms' size.
_ROUNDINGS = 4


def _product(instant: Instant, y: Array, v: Array) -> Array:
    """The pinned matrix times `v`."""
    assert instant.charge is not None
    if instant.algebraic is None:
        return instant.charge(v)
    return instant.charge(v) - jax.jvp(instant.constraints, (y,), (v,))[1]


def _solver(pencil: Pencil, tolerance: Array) -> Callable[[Array], Array]:
    inverse = pencil.solver(np.ones(1), jnp.ones((), tolerance.dtype), tolerance)
    return lambda b: inverse(b[None, None])[0][0, 0]


def _size(x: Array, unit: Array) -> Array:
    return jnp.where(jnp.isfinite(x), jnp.abs(x) / unit, jnp.inf).max(initial=0)


@dataclass(frozen=True)
class _Local(Construct):
    differentiates = 1

    def is_nest(self, instant: Instant, y: Array, *_: Any) -> bool:  # type: ignore[override]
        return is_small(instant.form, y.size)


@dataclass(frozen=True)
class Divided(_Local):
    """`(instant, y, b) ->` the solution with the pinned matrix at `y`; NaN if that is singular."""

    transposed: bool = False

    def run(self, instant: Instant, y: Array, b: Array) -> Array:
        pencil, unit = instant.pinned(y), instant.tolerance(y)
        if self.transposed:
            pencil, unit = pencil.transposed(y), jnp.ones_like(unit)
        solve, exact = _solver(pencil, unit), instant.form.explicit

        def refine(state: tuple) -> tuple:
            rounds, x, _ = state
            change = solve(b - self._product(instant, y, x))
            size = _size(change, unit)
            return rounds + 1, x + change, jnp.where(size == 0, 0, size / _size(x + change, unit))

        # An iterative solver gains only a few digits in each round.
        enough = _REFINED if exact else jnp.finfo(y.dtype).eps ** 0.7
        going = lambda state: (state[0] < _ROUNDS) & (state[2] > enough)
        start = jnp.int32(0), jnp.zeros_like(b), jnp.ones((), b.dtype)
        _, x, left = lax.while_loop(going, refine, start)
        return jnp.where(left <= _CONTRACTED, x, jnp.nan)

    def _product(self, instant: Instant, y: Array, x: Array) -> Array:
        product = lambda v: _product(instant, y, v)
        return jax.vjp(product, y)[1](x)[0] if self.transposed else product(x)

    def result(self, instant: Instant, y: Array, b: Array) -> Array:
        return b

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Array]:
        x, change = self(*args), tangents[2]
        if jax.tree.leaves(tangents[:2]):
            moved = push(lambda instant, y: self._product(instant, y, x), args[:2], tangents[:2])[1]
            change = -moved if change is None else change - moved
        return x, self(*args[:2], change)

    def transpose(self, args: tuple, cotangent: Array) -> Array:
        return replace(self, transposed=not self.transposed)(*args[:2], cotangent)


class _Search(NamedTuple):
    y: Array
    steps: Array
    nudges: Array
    settled: Array
    going: Array


@dataclass(frozen=True)
class Consistent(_Local):
    """`(instant, guess) ->` the state with the same charge that meets the algebraic equations.

    With it comes a `Status`. If `lenient`, a failure has no derivative.
    """

    lenient: bool = False

    def run(self, instant: Instant, guess: Array) -> tuple[Array, Array]:
        no, zero = jnp.bool(False), jnp.int32(0)
        step = lambda search: _newton_step(instant, guess, search)
        found = lax.while_loop(lambda s: s.going, step, _Search(guess, zero, zero, no, ~no))
        probe = Vector([guess]).scattered().leaves[0]
        regular = jnp.isfinite(Divided(site=self.site)(instant, found.y, probe)).all()
        status = jnp.where(found.settled, Status.CONVERGED.value, Status.INCONSISTENT.value)
        status = jnp.where(regular, status, Status.HIGH_INDEX.value)
        finite = jnp.isfinite(instant.constraints(found.y)).all()
        status = jnp.where(finite, status, Status.INCONSISTENT.value).astype(jnp.int32)
        return jnp.where(status == Status.CONVERGED, found.y, guess), status

    def result(self, instant: Instant, guess: Array) -> tuple:
        return guess, ShapeDtypeStruct((), jnp.int32)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        y, status = outs = self(*args)
        if self.lenient:
            kept = lambda d: jnp.where(status == Status.CONVERGED, d, 0) if is_inexact(d) else d
            tangents = jax.tree.map(kept, tangents)
        change = push(lambda instant, guess: _miss(instant, guess, y), args, tangents)[1]
        return outs, (-Divided(site=self.site)(args[0], y, change), None)


def _miss(instant: Instant, guess: Array, y: Array) -> Array:
    assert instant.charge is not None and instant.algebraic is not None
    return jnp.where(instant.algebraic, -instant.rate(y), instant.charge(y - guess))


def _newton_step(instant: Instant, guess: Array, search: _Search) -> _Search:
    """One Newton step, damped until the simplified correction is smaller (Deuflhard's test)."""
    y, unit = search.y, instant.tolerance(search.y)
    pencil, eps = instant.pinned(y), jnp.finfo(y.dtype).eps
    solve = _solver(pencil, unit)

    def damp(state: tuple) -> tuple:
        """Round 0 computes the Newton step. Later rounds try it whole, then halve it."""
        rounds, share, step, _ = state
        share = jnp.where(rounds == 1, 1, share / 2)
        correction = solve(_miss(instant, guess, y - share * step))
        better = _size(correction, unit) <= (1 - share / 4) * _size(step, unit)
        first, step = rounds == 0, jnp.where(rounds == 0, correction, step)
        return rounds + 1, share, step, jnp.where(first, ~jnp.isfinite(step).all(), better)

    start = jnp.int32(0), jnp.zeros((), y.dtype), jnp.zeros_like(y), jnp.bool(False)
    _, share, step, better = lax.while_loop(lambda s: ~s[3] & (s[0] < _HALVINGS), damp, start)
    singular = ~jnp.isfinite(step).all()
    rounding = _ROUNDINGS * eps * pencil.sizes(y)[1]
    holds = (jnp.abs(instant.constraints(y)) <= rounding).all() & (search.nudges == 0)
    # Go on to all the digits that `rtol` asks for: a tiny variable's derivative needs them.
    done = ~singular & (holds | (jnp.abs(step) <= instant.rtol * jnp.abs(y)).all())
    nudged = y + _NUDGE * (jnp.abs(y) + 1) * jnp.abs(Vector([y]).scattered().leaves[0])
    y = jnp.where(singular, nudged, jnp.where(better, y - share * step, y))
    nudges, settled = search.nudges + singular, done | (_size(step, unit) <= 1)
    going = ~done & better & (nudges <= _NUDGES) & (search.steps < _NEWTON_STEPS)
    return _Search(y, search.steps + 1, nudges, settled, going)
