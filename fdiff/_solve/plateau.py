"""Telling a family of solutions from other points at which the Jacobian is singular.

A plateau, a flat saddle and a multiple root look like a family to every derivative at the point
itself. So these tests evaluate the function some way off.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._jaxpr.walker import Walker, bind, contains
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve import sampling
from fdiff._solve.certificate import FRUGAL, SLACK
from fdiff._solve.job import Job
from fdiff._solve.problem import Problem, free
from fdiff._solve.tolerance import ROUNDINGS
from fdiff._tracing.closures import Closure, stage

# How far to look to each side, in units of the unknowns' sizes.
_DISTANCES = 2.0 ** np.linspace(-8, 8, 33)
# The functions whose slope underflows far from zero.
_FADING = ("erf", "erfc", "exp", "exp2", "expm1", "logistic", "tanh")
# A tail that grows by less than this factor may only mean that the direction is not quite flat.
_NEARER = 1.001
# Each Newton step back to a family gains at least 1.5 digits, so this many reach rounding.
_RETURNS = 8


class _HeavyTails(Walker):
    """Where the slope of a `_FADING` function has underflowed, adds a slowly decaying tail."""

    custom = Walker.call

    def default(self, eqn: Any, values: list[Array]) -> list[Array]:
        if eqn.primitive.name not in _FADING or jnp.iscomplexobj(u := values[0]):
            return bind(eqn, values)
        f = lambda u: bind(eqn, [u])[0]
        y, slope = jax.jvp(f, (u,), (jnp.ones_like(u),))
        faded = abs(slope) < jnp.finfo(y.dtype).tiny ** 0.5
        return [y + jnp.where(faded, (f(jnp.zeros_like(u)) - y) / jnp.log(abs(u)), 0)]


def _with_heavy_tails(f: Closure) -> Closure:
    outputs = lambda x: _HeavyTails().run(f.program.jaxpr, [*f.consts, *x.leaves])
    return stage(lambda x: f.program.out_tree.unflatten(outputs(x)), *f.parameters)


def sizes(job: Job, x: Vector) -> Vector:
    return abs(x).at_least(abs(job.origin)).positive_or(1)


def is_lowest(job: Job, x: Vector, flat: Vector) -> Array:
    """Whether the objective falls neither along `flat` nor across it, and rises somewhere.

    A narrow well may lie between the sample points. If its tail has underflowed at `x`, the
    objective falls along `flat` once `_HeavyTails` has restored that tail.
    """
    problem, unit = job.problem, sizes(job, x)
    ways = flat / nonzero((flat / unit).largest()), unit * x.scattered(1)
    offsets = np.r_[_DISTANCES, -_DISTANCES]
    shares = np.r_[[[0, 0]], np.outer(offsets, [1, 0]), np.outer(offsets, [0, 1])].astype(x.dtype)
    point = lambda s: problem.box.clip(x + ways[0] * s[0] + ways[1] * s[1])
    values = lax.map(lambda s: problem.objective(point(s)), shares)
    changes = (values[1:] - values[0]).reshape(2, 2, -1)
    # The changes across `flat` give the size of the terms whose rounding could mimic a decrease.
    terms = jnp.nan_to_num(abs(changes[1]), posinf=0).max(0)
    noise = job.tolerance.linear * (abs(values[0]) + terms + terms[len(terms) // 2])
    lowest = ~(changes < -noise).any() & ~(changes <= noise).all()
    if not contains(problem.f.program.jaxpr, _FADING):
        return lowest
    restored = replace(problem, f=_with_heavy_tails(problem.f))
    tails = lax.map(lambda s: restored.objective(point(s)), shares[: 1 + len(offsets)])
    # A tail that only raises the value, as a penalty's does, hides nothing.
    falls = tails < jnp.minimum(tails[0], values[0]) - ROUNDINGS * job.tolerance.eps * abs(tails)
    pull = values[: len(tails)] - tails
    return lowest & ~(falls & (pull > pull[0] * _NEARER)).any()


def is_multiple(
    problem: Problem, z: Vector, side: Vector | None, matvec: Callable, solve: Callable, near: float
) -> Array:
    """Whether the singular solution `z` is a multiple root or a flat optimum, not one of a family.

    Newton steps from a nearby point, using the singular Jacobian's `solve`, lead back to a family.
    Near a multiple root they stall with a residual that they cannot remove.
    """
    count, scale = len(problem.unknowns(z).leaves), jnp.maximum(problem.unknowns(z).largest(), 1)
    size = abs(z).map(lambda s: jnp.where(s > near * scale, s, scale))
    way = free(side, size * z.scattered() * near, 0)
    pushed = matvec(way)
    inside = lambda z: problem.box.clip(z.split(count)[0]).join(z.split(count)[1])
    condition = stage(lambda z: free(side, problem.condition(inside(z), side), 0), z)

    def solved(_: Array, both: tuple) -> tuple[Vector, Vector]:
        return matvec(step := solve(both[0])), step

    def advance(state: tuple) -> tuple:
        point, start, _, _, turn = state
        r, noise = sampling.with_noise(problem, condition, point, FRUGAL.draws)
        # The first turn measures the residual at `z`, and steps along the null space.
        start = choose(turn == 0, abs(r), start)
        noise += abs(pushed) * jnp.finfo(z.dtype).eps
        unmet = abs(r).map(jnp.greater, (noise + start) * SLACK)
        b = choose(turn == 0, pushed, unmet.where(r, 0))
        # A shifted solve drifts along the null space. Solving again for its image undoes that.
        removed, step = lax.fori_loop(0, 2, solved, (b, b))
        rests = ~abs(removed).exceeds(abs(r) * near + noise)
        open = unmet.any() & ((point - z).largest() <= SLACK * way.largest())
        multiple, going = open & rests, (turn == 0) | open & ~rests & (turn < _RETURNS)
        return choose(turn == 0, z + way, point) - step, start, multiple, going, turn + 1

    no = jnp.zeros((), bool)
    return iterate(lambda state: state[3], advance, (z, z * 0, no, ~no, 0))[2]
