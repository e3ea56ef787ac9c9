"""The adjoint equation, integrated backwards with steps and error control of its own.

With `λ` the cotangent of the state and `μ` that of the parameters, `-(λ, μ)' = λ ∂rate/∂(y, p)`.
Each output's cotangent is added to `λ` at its time. Each adjoint step stays within one forward
step, where the dense output is a single polynomial.

With a mass, `λ` multiplies the equations, and the state's cotangent is `λ` times the mass. After an
addition to that cotangent, `λ` and `μ` are made consistent with the algebraic equations again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, read, when
from fdiff._errors import Status
from fdiff._ode import forward
from fdiff._ode.gauge import SHARE
from fdiff._ode.march import METHODS, March, Stride, first_of
from fdiff._ode.pencil import Pencil
from fdiff._ode.problem import RUNNING, Problem, Report, Settings
from fdiff._ode.refinement import Tally, first_atol, refined, sizes_of, unit, within_range
from fdiff._ode.replay import backwards
from fdiff._ode.steps import Equation, shortest, stopped
from fdiff._ode.system import System, past_the_start, system_of
from fdiff._tracing.packing import overlaid, pack, unpack
from fdiff._tracing.trees import perturbed


class _Place(NamedTuple):
    """The adjoint's state at time `mark - behind`: one float may not resolve a stiff transient.

    `output` indexes the last output whose cotangent has not been added. The place is `fresh` until
    the first attempt within the current forward step. While it is `raw`, `z` begins with the
    state's cotangent in place of `λ`.
    """

    z: Array
    mark: Array
    behind: Array
    h: Array
    output: Array
    fresh: Array
    raw: Array
    steps: Array
    status: Array
    tally: Tally


def pull_back(
    problem: Problem, settings: Settings, wanted: tuple[bool, ...], cotangent: Array
) -> tuple[Array, list[Any], Report]:
    """The cotangents of `y0` and of the `wanted` parameters; NaN after a failure."""
    y0, system = problem.y0, system_of(problem, settings, problem.order + 1)
    march = March(system, system)
    chosen = [x for x, w in zip(problem.parameters, wanted) if w]
    zeros = pack([jnp.zeros_like(x) for x in (y0, *chosen)], y0.dtype)
    scale = unit(jnp.abs(cotangent).max(initial=0), problem.atol.min(initial=1))
    limit = forward.budget(problem, settings)

    # Tolerances and tallies have the adjoint's elements, and then the solution's.
    def integrate(atol: Array, budget: Array) -> tuple[Array, Report, Tally]:
        sweep = _Sweep(system, wanted, cotangent / scale, atol[: zeros.size], budget)
        place = sweep.start(zeros)
        needed = (place.status == RUNNING) & (budget > 0)
        place, report, tally = backwards(
            march, atol[zeros.size :], budget, limit, sweep, place, needed
        )
        own = report._replace(status=place.status, t=place.mark - place.behind)
        own = own._replace(steps=jnp.maximum(place.steps, report.steps))
        report = choose(place.status == RUNNING, report._replace(steps=own.steps), own)
        return sweep.for_state(place), report, jax.tree.map(jnp.append, place.tally, tally)

    atol, weights = _tolerances(problem, chosen, cotangent / scale)

    def sizes(peak: Array) -> Array:
        # Each parameter has its own scale, but a gradient below the others' rounding is noise.
        each, solution = peak[y0.size : zeros.size], peak[zeros.size :]
        noise = 100 * jnp.finfo(y0.dtype).eps * jnp.minimum((each / weights).max(initial=0), 1)
        own = peak[: y0.size] if (a := system.algebraic) is None else ~a * peak[: y0.size]
        # A small solution enters the adjoint as a factor, so it needs its digits too.
        rows = sizes_of(problem, own, solution, True), sizes_of(problem, solution, solution)
        return jnp.concatenate([rows[0], jnp.where(each > noise * weights, each, 0), rows[1]])

    like = zeros, forward.blank(problem, settings)[1]
    z, report = refined(integrate, sizes, like, problem.rtol, atol, limit)
    z = jnp.where(report.status == Status.CONVERGED, scale * z, jnp.nan)
    at_start = jnp.where((problem.ts == problem.ts[0])[:, None], cotangent, 0).sum(0)
    return z[: y0.size] + at_start, unpack(z[y0.size :], chosen), report


def _tolerances(problem: Problem, chosen: list[Any], cotangent: Array) -> tuple[Array, Array]:
    """The first `atol` of `λ`, `μ` and the solution; and the scale of each element of `μ`.

    By default, a cotangent's `atol` is inversely proportional to the size of its state or
    parameter. A parameter above 1 counts as 1.
    """
    own, dtype = first_atol(problem), cotangent.dtype
    sizes = pack([jnp.abs(x) * (1 + 1j if jnp.iscomplexobj(x) else 1) for x in chosen], dtype)
    if problem.usual is None:
        least = jnp.full(own.size + sizes.size, problem.atol.min(initial=1))
        return jnp.append(least, own), jnp.ones_like(sizes)
    error, share = (jnp.abs(cotangent) * own).max(initial=0), SHARE * problem.rtol
    each = error / jnp.where(sizes > 0, sizes, 1)
    atol = jnp.concatenate([error / own * share, jnp.maximum(each, error)])
    return jnp.append(within_range(atol), own), within_range(each) / share


@dataclass(frozen=True)
class _Sweep:
    """Carries `z = (λ, μ)` back over a run of the solution's steps."""

    system: System
    wanted: tuple[bool, ...]
    cotangent: Array
    atol: Array
    budget: Array

    def start(self, z: Array) -> _Place:
        problem, output = self.system.problem, self.system.problem.ts.size - 1
        status = first_of((~jnp.isfinite(self.cotangent).all(), Status.NON_FINITE))
        if self.system.settings.halts:  # The last output is the state after the event.
            last = jnp.where(problem.span > 0, self.cotangent[-1], 0)
            z, output = overlaid(z, last), output - 1
        times = problem.ts[-1], jnp.zeros((), z.dtype), problem.span
        yes = jnp.bool(True)
        return _Place(z, *times, jnp.int32(output), yes, yes, jnp.int32(0), status, Tally.of(z))

    def for_state(self, place: _Place) -> Array:
        """`z` with the state's cotangent in place of `λ`."""
        if self.system.problem.charge is None:
            return place.z
        return jnp.where(place.raw, place.z, self._charge(place.z))

    def _charge(self, z: Array) -> Array:
        system, own = self.system, z[: self.system.size]
        if system.problem.charge is None:
            return z
        charge = lambda y: system.charge(y, system.problem.parameters)
        return overlaid(z, jax.vjp(charge, own)[1](own)[0])

    def __call__(
        self, place: _Place, stride: Callable[[Array], Stride], count: Array, until: Array
    ) -> tuple[_Place, Array]:
        def step(carry: tuple[Array, _Place]) -> tuple[Array, _Place]:
            current = stride(carry[0])
            start = jnp.maximum(current.arc.t0, until)
            place = self._step(self._entered(carry[1], current), current, start)
            done = place.mark <= start
            return carry[0] - done, place._replace(fresh=done & (carry[0] > 0))

        going = lambda carry: (carry[0] >= 0) & (carry[1].status == RUNNING)
        _, place = lax.while_loop(going, step, (count - 1, place))
        return place, place.status == RUNNING

    def _entered(self, place: _Place, stride: Stride) -> _Place:
        """Apply the transposed saltation of any crossing here, then add an output's cotangent."""
        z, y, system = self.for_state(place), stride.y, self.system
        changed = place.raw
        if (crossing := stride.crossing) is not None and stride.crossed is not None:

            def saltation(dy: Array, dq: list[Any]) -> Array:
                dq = [d if w else None for d, w in zip(dq, self.wanted)]
                q = system.problem.parameters
                return system.saltation(y, stride.end, crossing, q, dy, dq)[1]

            undo = lambda z=z: self._pulled(saltation, y, z) + overlaid(z, jnp.zeros_like(y))
            crossed = place.fresh & stride.crossed
            z, changed = when(crossed, undo, z), changed | crossed
        mark, t = jnp.minimum(place.mark, stride.end), read(system.problem.ts, place.output)
        due = (t >= mark) & (t > stride.arc.t0)
        added = jnp.where(due, read(self.cotangent, place.output), 0)
        z = z + jnp.pad(added, (0, z.size - y.size))
        place = place._replace(mark=mark, output=place.output - due, raw=jnp.bool(False))
        if system.problem.charge is not None:
            z = when(changed | due, lambda: self._for_equations(z, place, stride), place.z)
        return place._replace(z=z)

    def _for_equations(self, z: Array, place: _Place, stride: Stride) -> Array:
        """The inverse of `for_state`, for a cotangent that may fall on algebraic variables too."""
        system, (y, t, _) = self.system, self._solution(place, stride, 0)
        divided = lambda b: system.divided(y, t, stride.mode, system.problem.parameters, b)
        transposed = lambda c: jax.vjp(divided, c)[1](c)[0]
        if (algebraic := system.algebraic) is None:
            return overlaid(z, transposed(z[: y.size]))

        # Find `λ` for the differential equations, then for the algebraic ones, so it is consistent.
        def share(cotangent: Array, _: None) -> tuple[Array, tuple]:
            weights = transposed(cotangent)
            both = jnp.stack([jnp.where(algebraic, 0, weights), jnp.where(algebraic, weights, 0)])
            pulled = lax.map(lambda x: self._rate(place, stride, x, 0), both)
            return pulled[0, : y.size], (weights, pulled[1, y.size :])

        weights, moved = lax.scan(share, z[: y.size], None, 2)[1]
        return jnp.append(jnp.where(algebraic, weights[1], weights[0]), z[y.size :] + moved[0])

    def _step(self, place: _Place, stride: Stride, start: Array) -> _Place:
        method = METHODS[self.system.settings.method]
        target = jnp.maximum(start, read(self.system.problem.ts, place.output))
        left = (place.mark - target) - place.behind
        # Equal steps to the target, so that the last is not a sliver.
        parts = jnp.ceil(left / jnp.maximum(place.h, shortest(place.behind)))
        h = left / jnp.maximum(parts, 1)
        equation = self._equation(place, stride, h)
        step = method.step(equation, place.z, h, None)
        excess = equation.excess(step.error, place.z, step.end)
        accepted, growth = excess <= 1, method.growth(excess)
        arrived = accepted & (parts <= 1)
        stuck = ~accepted & ~(h > 2 * shortest(place.behind))
        status = first_of(*stopped(excess, stuck, place.steps >= self.budget))
        return place._replace(
            z=jnp.where(accepted, step.end, place.z),
            mark=jnp.where(arrived, target, place.mark),
            behind=jnp.where(arrived, 0, place.behind + jnp.where(accepted, h, 0)),
            # A step that its target cut short is no reason to shorten the next.
            h=jnp.maximum(h * growth, jnp.where(growth >= 1, place.h, 0)),
            steps=place.steps + ~(place.fresh & accepted),
            status=status,
            tally=place.tally.after(step.end, step.error, accepted),
        )

    def _solution(self, place: _Place, stride: Stride, u: Any) -> tuple[Array, Array, Array]:
        """The forward state, the time and the velocity, at a time `u` before the place."""
        arc, length = stride.arc, stride.arc.t1 - stride.arc.t0
        since = jnp.maximum((place.mark - arc.t0) - (place.behind + u), 0)
        theta, t = jnp.where(since > 0, since / length, 0), jnp.minimum(arc.t0 + since, arc.t1)
        if self.system.problem.charge is None:
            return arc.part_way(theta), t, jnp.zeros_like(arc.y0)
        y, velocity = jax.jvp(arc.part_way, (theta,), (1 / length,))
        return y, t, velocity

    def _rate(self, place: _Place, stride: Stride, z: Array, u: Any, nudge: Any = None) -> Array:
        system, (y, t, velocity) = self.system, self._solution(place, stride, u)
        y = y if nudge is None else y + y * nudge[: y.size][::-1]

        def balance(y: Array, q: list[Any]) -> Array:
            rate = system.rate(y, t, stride.mode, q)
            return rate if system.problem.charge is None else rate - system.charge(velocity, q)

        return past_the_start(self._pulled(balance, y, z), t == system.problem.ts[0])

    def _equation(self, place: _Place, stride: Stride, h: Array) -> Equation:
        system, problem = self.system, self.system.problem

        def pencil() -> Pencil:
            y, t, _ = self._solution(place, stride, h / 2)
            return system.pencil(y, t, stride.mode).transposed(problem.atol)

        # The algebraic equations' multipliers matter only through the rest, so skip their errors.
        longer = lambda flags: jnp.pad(flags, (0, place.z.size - system.size))
        return Equation(
            partial(self._rate, place, stride),
            self._charge,
            pencil,
            place.mark,
            system.size,
            problem.rows,
            problem.rtol,
            self.atol,
            system.settings.roundoff,
            ignored=jax.tree.map(longer, system.algebraic),
            interpolated=False,
        )

    def _pulled(self, f: Callable[[Array, list[Any]], Array], y: Array, z: Array) -> Array:
        """`λ ∂f/∂(y, q)`, laid out like `z`."""
        q = self.system.problem.parameters
        chosen, _, frame = perturbed(q, [x if w else None for x, w in zip(q, self.wanted)])
        on_chosen = lambda y, *chosen: f(y, frame.fill(chosen))
        return pack(jax.vjp(on_chosen, y, *chosen)[1](z[: y.size]), z.dtype)
