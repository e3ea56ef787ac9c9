"""The adjoint equation, integrated backwards with steps and error control of its own.

With `λ` the cotangent of the state and `μ` that of the parameters, `-(λ, μ)' = λ ∂rate/∂(y, p)`.
Each output's cotangent is added to `λ` at its time. A step stays within one step of the solution,
where that is a polynomial.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._errors import Status
from fdiff._ode import forward
from fdiff._ode.march import METHODS, first_of
from fdiff._ode.packing import pack, unpack
from fdiff._ode.problem import RUNNING, Problem, Report, Settings
from fdiff._ode.refinement import Tally, refined, row_peaks, unit
from fdiff._ode.replay import backwards
from fdiff._ode.steps import Arc, Equation, shortest
from fdiff._ode.switches import watch_for
from fdiff._tracing.lanes import choose, read
from fdiff._tracing.trees import perturbed


class _Place(NamedTuple):
    """The time is `mark - behind`: a stiff transient after a mark may be too brief for one float.

    `output` is the last one whose cotangent has not been added.
    """

    z: Array
    mark: Array
    behind: Array
    h: Array
    output: Array
    piece: Array
    steps: Array
    status: Array
    tally: Tally


def pull_back(
    problem: Problem, settings: Settings, wanted: tuple[bool, ...], cotangent: Array
) -> tuple[Array, list[Any], Report]:
    """The cotangents of `y0` and of the `wanted` members of `p`; NaN after a failure."""
    y0, watch = problem.y0, watch_for(problem)
    chosen = [x for x, w in zip(problem.p, wanted) if w]
    zeros = pack([jnp.zeros_like(x) for x in (y0, *chosen)], y0.dtype)
    atol = problem.atol.min(initial=1)
    scale = unit(jnp.abs(cotangent).max(initial=0), atol)
    limit = forward.budget(problem, settings)

    def integrate(atol: Array, budget: Array) -> tuple[Array, Report, Tally]:
        sweep = _Sweep(problem, settings, wanted, cotangent / scale, atol, budget)
        place = sweep.start(zeros)
        needed = (place.status == RUNNING) & (budget > 0)
        place, report = backwards(problem, settings, watch, limit, sweep, place, needed)
        own = report._replace(status=place.status, t=place.mark - place.behind)
        report = choose(place.status == RUNNING, report, own)._replace(steps=place.steps)
        return place.z, report, place.tally

    def sizes(peak: Array) -> Array:
        # Each parameter has units of its own, but one lost in the rounding of the rest is noise.
        each = peak[y0.size :]
        noise = 100 * jnp.finfo(y0.dtype).eps * jnp.minimum(each.max(initial=0), 1)
        rows = row_peaks(peak[: y0.size], problem.rows)
        return jnp.concatenate([rows, jnp.where(each > noise, each, 0)])

    like = zeros, forward.blank(problem)[1]
    z, report = refined(integrate, sizes, like, problem.rtol, zeros + atol, limit)
    z = jnp.where(report.status == Status.CONVERGED, scale * z, jnp.nan)
    at_start = jnp.where((problem.ts == problem.ts[0])[:, None], cotangent, 0).sum(0)
    return z[: y0.size] + at_start, unpack(z[y0.size :], chosen), report


@dataclass(frozen=True)
class _Sweep:
    """Carries `z = (λ, μ)` back over a run of the solution's steps."""

    problem: Problem
    settings: Settings
    wanted: tuple[bool, ...]
    cotangent: Array
    atol: Array
    budget: Array

    def start(self, z: Array) -> _Place:
        ts = self.problem.ts
        status = first_of((~jnp.isfinite(self.cotangent).all(), Status.NON_FINITE))
        output, piece = jnp.int32(ts.size - 1), self.problem.piece_before(ts[-1])
        zero, h = jnp.zeros((), z.dtype), self.problem.span
        return _Place(z, ts[-1], zero, h, output, piece, jnp.int32(0), status, Tally.of(z))

    def __call__(
        self, place: _Place, arc: Callable[[Array], Arc], count: Array
    ) -> tuple[_Place, Array]:
        def step(carry: tuple[Array, _Place]) -> tuple[Array, _Place]:
            current = arc(carry[0])
            place = self._step(self._entered(carry[1], current), current)
            return carry[0] - (place.mark <= current.t0), place

        going = lambda carry: (carry[0] >= 0) & (carry[1].status == RUNNING)
        _, place = lax.while_loop(going, step, (count - 1, place))
        return place, place.status == RUNNING

    def _entered(self, place: _Place, arc: Arc) -> _Place:
        """Undo the jump at this time, if there is one, then take in one output's cotangent."""
        z, size = place.z, arc.y1.size
        if self.problem.leap is not None:

            def undo() -> Array:
                pulled = self._pulled(lambda problem, y: problem.across(y, arc.piece), arc.y1, z)
                return pulled + z.at[:size].set(0)

            z = lax.cond(arc.piece < place.piece, undo, lambda: place.z)
        due = read(self.problem.ts, place.output) >= place.mark
        added = jnp.where(due, read(self.cotangent, place.output), 0)
        z = z + jnp.pad(added, (0, z.size - size))
        return place._replace(z=z, output=place.output - due, piece=arc.piece)

    def _step(self, place: _Place, arc: Arc) -> _Place:
        method = METHODS[self.settings.method]
        target = jnp.maximum(arc.t0, read(self.problem.ts, place.output))
        left = (place.mark - target) - place.behind
        # Equal steps to the target, so that the last is not a sliver.
        parts = jnp.ceil(left / jnp.maximum(place.h, shortest(place.behind)))
        h = left / jnp.maximum(parts, 1)
        equation = self._equation(place, arc)
        step = method.step(equation, place.z, h, None)
        excess = equation.excess(step.error, place.z, step.end)
        accepted, growth = excess <= 1, method.growth(excess)
        arrived = accepted & (parts <= 1)
        stuck = ~accepted & ~(h > 2 * shortest(place.behind))
        status = first_of(
            (stuck & jnp.isinf(excess), Status.NON_FINITE),
            (stuck, Status.STALLED),
            (place.steps >= self.budget, Status.MAX_STEPS),
        )
        return place._replace(
            z=jnp.where(accepted, step.end, place.z),
            mark=jnp.where(arrived, target, place.mark),
            behind=jnp.where(arrived, 0, place.behind + jnp.where(accepted, h, 0)),
            # A step that its target cut short is no reason to shorten the next.
            h=jnp.maximum(h * growth, jnp.where(growth >= 1, place.h, 0)),
            steps=place.steps + 1,
            status=status,
            tally=place.tally.after(step.end, step.error, accepted),
        )

    def _equation(self, place: _Place, arc: Arc) -> Equation:
        def solution(u: Any) -> tuple[Array, Array]:
            since = jnp.maximum((place.mark - arc.t0) - (place.behind + u), 0)
            return arc.part_way(since / (arc.t1 - arc.t0)), jnp.minimum(arc.t0 + since, arc.t1)

        def rate(z: Array, u: Array) -> Array:
            y, t = solution(u)
            return self._pulled(lambda problem, y: problem.slope(y, t, arc.piece), y, z)

        jacobian = lambda z: self.problem.jacobian(*solution(0), arc.piece).T
        rows, rtol = self.problem.rows, self.problem.rtol
        return Equation(rate, jacobian, arc.y1.size, rows, rtol, self.atol, self.settings.roundoff)

    def _pulled(self, f: Callable[[Problem, Array], Array], y: Array, z: Array) -> Array:
        """`λ ∂f/∂(y, p)`, laid out like `z`."""
        p = self.problem.p
        chosen, _, frame = perturbed(p, [x if w else None for x, w in zip(p, self.wanted)])
        on_chosen = lambda y, *chosen: f(replace(self.problem, p=frame.fill(chosen)), y)
        return pack(jax.vjp(on_chosen, y, *chosen)[1](z[: y.size]), z.dtype)
