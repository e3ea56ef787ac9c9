"""A certificate for an attracting fixed point, which needs no linear solve.

If the linearised map damps a random perturbation, the number of steps that this takes bounds the
inverse Jacobian (Banach). The sum of the perturbation's iterates gives each component's scale.
"""

import jax.numpy as jnp
from jax import Array

from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg import scaling
from fdiff._linalg.operator import EVERY_DIRECTION, Conditioning, Scaling
from fdiff._linalg.vector import nonzero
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

    def advance(state: tuple) -> tuple:
        v, total, _, steps = state
        image = mapped(v)
        return image, total + abs(v), (image / unit).inner(image / unit), steps + 1

    going = lambda state: (state[2] > EVERY_DIRECTION**2) & (state[3] < budget)
    far, no = jnp.full((), jnp.inf, x.dtype), jnp.zeros((), bool)
    _, total, left, turns = iterate(going, advance, (unit * x.scattered(), x * 0, far, 0))
    unit, condition = total.at_least(unit), jnp.maximum(turns.astype(x.dtype) / _FOLDS, 1)
    noise = sampling.with_noise(problem, problem.f, x, 1)[1]
    error = unit * (condition * (r / unit).largest() + (noise / unit).largest())
    variation = jnp.where(left <= EVERY_DIRECTION**2, 0, far)
    zeros = x * 0
    seen = Evidence(zeros, x, zeros, error, unit, unit, variation, variation, condition)
    verdict = certificate.judge_leaves(seen, tolerance, 1)
    status = jnp.where(verdict.converged, Status.CONVERGED, Status.STALLED).astype(jnp.int32)
    balanced = scaling.correction(unit)[0]  # The units, without the scatter of their estimates.
    known = Conditioning(Scaling(balanced, balanced), Scaling(unit, unit), condition)
    found = status, verdict.regular, jnp.int32(0), r.largest(), x, error, verdict.accuracy
    return Solution(
        x, verdict.converged, *found, None, known, singular=no, isolated=verdict.isolated
    )
