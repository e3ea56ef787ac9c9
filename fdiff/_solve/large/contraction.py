"""A certificate for an attracting fixed point, which needs no linear solve.

If the linearised map damps a random perturbation, the number of steps that this takes bounds the
inverse Jacobian (Banach). The sum of the perturbation's iterates gives each component's scale.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg import scaling
from fdiff._linalg.operator import EVERY_DIRECTION, Conditioning, Scaling
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve import certificate, sampling
from fdiff._solve.certificate import Evidence
from fdiff._solve.job import Job
from fdiff._solve.solution import Solution
from fdiff._solve.tolerance import NEGLIGIBLE

# A perturbation may take twice the iteration's steps to die away, and at least this many.
_DECAY = 100
# A mode that shrinks by e⁴ in k steps has a geometric sum of about k / 4 at most.
_FOLDS = 4


def contraction(job: Job, steps: Array) -> Solution:
    """Certify `job.start`, which the iteration reached in this many `steps`."""
    problem, x, tolerance = job.problem, job.start, job.tolerance
    r, matvec, _ = problem.linearized(problem.evaluate, x)
    mapped = lambda v: v - matvec(v)
    size = abs(x) + nonzero(x.largest()) * NEGLIGIBLE
    unit = size.at_least(abs(mapped(size * x.scattered(1))))
    close = ~abs(r).exceeds(tolerance.floor(x, unit.at_least(x.norm() / x.size**0.5)))
    budget = jnp.where(close, jnp.maximum(2 * steps, _DECAY), 0)
    total, died, turns = _series(mapped, unit * x.scattered(), abs, unit, budget)
    unit, condition = total.at_least(unit), jnp.maximum(turns.astype(x.dtype) / _FOLDS, 1)
    noise = unit * (sampling.with_noise(problem, problem.f, x, 1)[1] / unit).largest()
    zeros, length = x * 0, (r / unit).largest()
    variation = jnp.where(died, 0, jnp.inf).astype(x.dtype)

    def summed() -> Vector:
        step, ended, _ = _series(mapped, r / length, lambda v: v, unit, budget)
        return abs(step) * jnp.where(ended, length, jnp.inf)

    # The bound assumes that the residual lies along the slowest mode. If it is mostly the noise of
    # a low precision, it does not, and its own series shows that.
    bound = unit * (condition * length)
    error = noise + when(died & (bound + noise).exceeds(tolerance.floor(x, unit)), summed, bound)
    seen = Evidence(zeros, x, zeros, error, unit, unit, variation, variation, condition)
    verdict = certificate.judge_leaves(seen, tolerance, 1)
    no = jnp.zeros((), bool)
    status = jnp.where(verdict.converged, Status.CONVERGED, Status.STALLED).astype(jnp.int32)
    balanced = scaling.correction(unit)[0]  # The units, without the scatter of their estimates.
    known = Conditioning(Scaling(balanced, balanced), Scaling(unit, unit), condition)
    found = status, verdict.regular, jnp.int32(0), r.largest(), x, error, verdict.accuracy
    return Solution(
        x, verdict.converged, *found, None, known, singular=no, isolated=verdict.isolated
    )


def _series(mapped: Callable, v: Vector, term: Callable, unit: Vector, most: Array) -> tuple:
    """The sum of `term` over the iterates of `v`, whether they died away, and how many it took."""

    def advance(state: tuple) -> tuple:
        v, total, _, steps = state
        image = mapped(v)
        return image, total + term(v), (image / unit).inner(image / unit), steps + 1

    going = lambda state: (state[2] > EVERY_DIRECTION**2) & (state[3] < most)
    _, total, left, steps = iterate(going, advance, (v, v * 0, jnp.full((), jnp.inf, v.dtype), 0))
    return total, left <= EVERY_DIRECTION**2, steps
