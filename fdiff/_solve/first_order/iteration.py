"""Fixed-point iteration, plain and with Anderson's acceleration. The residual is `x - f(x)`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.job import Approach, Job

# The slowest contraction that the estimate of the remaining distance allows for.
_SLOWEST = 0.99
# The iteration aims at this fraction of the tolerance, since `contraction` overestimates errors.
_MARGIN = 0.03
# A slow iteration that keeps its direction gets this many steps that are not counted. It may be
# leaving a repelling fixed point, to which Newton's method would return.
_LEAD = 50
# Within tolerance, it has stagnated at this multiple of the step that had the smallest residual.
_STAGNANT = 1.1
# An Anderson step that increases the residual by this factor is undone.
_WILD = 10


class _State(NamedTuple):
    x: Vector
    trial: Vector
    r: Vector
    size: Array
    # The point with the shortest residual, that length, and the step that found it.
    best: Vector
    least: Array
    record: Array
    # Differences of successive images and residuals, newest first.
    images: list[Vector]
    residuals: list[Vector]
    steps: Array
    lead: Array
    growing: Array
    near: Array
    settled: Array


def iterate_map(job: Job, start: Vector, memory: int = 0, slowest: Any = None) -> Approach:
    """Iterate, and hand over to Newton's method if the contraction factor exceeds `slowest`.

    If the iteration is diverging, it hands over its best point and not its last.
    """
    hands_over, slowest = slowest is not None, jnp.inf if slowest is None else slowest
    tolerance = job.tolerance
    finer = min(tolerance.linear / max(tolerance.rtol, tolerance.eps), _MARGIN)

    def advance(s: _State) -> _State:
        x, first = s.trial, s.steps < 0
        r = job.problem.f(x)
        size, image = r.norm(), x - r
        rate, broken = jnp.where(first, 0, size / s.size), ~jnp.isfinite(size)
        if memory:
            s, image, undone = _accelerated(s, r, size)
            x, r, size = choose(undone, (s.x, s.r, s.size), (x, r, size))
            broken &= ~undone
        job.report(s.steps + 1, r)
        # The remaining distance is the sum of a geometric series of steps.
        left = (r / job.aim(x, start)).largest()
        close = left <= finer * (1 - jnp.minimum(rate, _SLOWEST))
        close |= (left <= 1) & (size >= s.least) & (s.steps.astype(x.dtype) >= s.record * _STAGNANT)
        leads = (rate > slowest) & (s.lead > 0) & (r.inner(s.r) > 0)
        record = s.steps.astype(x.dtype)
        best, least, record = choose(size < s.least, (x, size, record), (s.best, s.least, s.record))
        x = choose(broken, s.x, x)
        s = s._replace(x=x, trial=job.problem.box.clip(image), r=r, size=size, best=best)
        return s._replace(
            least=least,
            record=record,
            steps=s.steps + ~leads,
            lead=s.lead - leads,
            growing=broken | (rate >= 1) & (left > 1),
            near=left <= 1,
            settled=close | broken | (rate > slowest) & ~leads,
        )

    zeros, far, no = start.full(0), jnp.full((), jnp.inf, start.dtype), jnp.zeros((), bool)
    empty, counts = [zeros] * memory, (jnp.int32(-1), jnp.int32(_LEAD))
    first = _State(start, start, zeros, far, start, far, far, empty, empty, *counts, no, no, no)
    end = iterate(lambda s: ~s.settled & (s.steps < job.max_steps), advance, first)
    lost = end.growing & end.settled
    settled = (end.settled | end.near & hands_over) & ~lost
    return Approach(choose(lost & hands_over, end.best, end.x), end.steps, settled)


def _accelerated(s: _State, r: Vector, size: Array) -> tuple[_State, Vector, Array]:
    """Anderson's update. Returns the state with the trial's residual `r` stored, the next trial,
    and whether to undo this one."""
    first, image, plain = s.steps < 0, s.trial - r, s.x - s.r
    scale = jnp.where(first, 0, 1 / nonzero((r - s.r).norm()))
    images = [(image - plain) * scale, *s.images[:-1]]
    residuals = [(r - s.r) * scale, *s.residuals[:-1]]
    # If the mixed step diverges or leaves the domain of `f`, restart from the plain step.
    undone = ~(size <= s.size * _WILD) & ~first & (s.residuals[0].largest() > 0)
    mixed, empty = _mixed(image, r, images, residuals), [r.full(0)] * len(images)
    image, images, residuals = choose(undone, (plain, empty, empty), (mixed, images, residuals))
    return s._replace(images=images, residuals=residuals), image, undone


def _mixed(image: Vector, r: Vector, images: list[Vector], residuals: list[Vector]) -> Vector:
    """The combination of recent images whose combined residual is least."""
    gram = jnp.array([[a.dot(b) for b in residuals] for a in residuals])
    ridge = jnp.finfo(gram.dtype).eps ** 0.7 * jnp.eye(len(gram), dtype=gram.dtype)
    weights = jnp.linalg.solve(gram + ridge, jnp.array([a.dot(r) for a in residuals]))
    for weight, difference in zip(weights, images):
        image = image - difference * weight
    return image
