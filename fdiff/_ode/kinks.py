"""The rules of an integration for `kinks`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._device.lanes import read
from fdiff._errors import Status
from fdiff._ode import forward
from fdiff._ode.constructs import Flow
from fdiff._ode.march import Cursor, March
from fdiff._ode.problem import Problem, Settings
from fdiff._ode.system import Crossing, Mode, System, natural_slope
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import push
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._nearby import Probe, difference, is_probe
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import PROBING, REACH, Resolving
from fdiff.kinks._tape import Counts, Node, added, arrays

# Two slopes of the state are tried: the initial one, and one from where that did not fit.
_ROUNDS = 2
# A choice of branches fits if the slopes it gives are off by at most this many times `rtol`.
_SLACK = 10


def _own(problem: Problem, end: Any) -> Problem:
    """The user's own state, without any derivatives, up to the time `end`."""
    ts, y0 = jnp.stack([problem.ts[0], end]), problem.y0[: problem.atol.size]
    return replace(problem, y0=y0, ts=ts, lifts=(), events=None)


def _visited(visit: Visitor, flow: Flow, args: tuple, outs: tuple) -> Counts:
    """Count the rate's ties at the start of each accepted step, unless that is on a crossing."""
    nodes, report = args[0], outs[1]
    problem = _own(arrays(nodes), report.t.value)
    march = March(System(problem, flow.settings, 0))
    given = lambda f: nodes.p[: len(f.parameters[2])]

    def at_start(at: Cursor) -> Counts:
        t = Node(problem.inside(at.t, at.mode.piece))
        return visit(nodes.rate, Node(at.y, True), t, given(problem.rate))

    start = march.start()
    count = stage(at_start, start)

    def step(state: tuple) -> tuple:
        at, total, crossed = state
        after, stride, accepted, _ = march.advance(at, problem.atol, flow.settings.max_steps)
        counts = {key: n * (accepted & ~crossed) for key, n in count(at).items()}
        crossed = (
            crossed if stride.crossed is None else jnp.where(accepted, stride.crossed, crossed)
        )
        return after, added(total, counts), crossed

    zeros = dict.fromkeys(count.result, jnp.int32(0))
    total = lax.while_loop(lambda state: state[0].running, step, (start, zeros, jnp.bool(False)))[1]
    if not flow.settings.halts:
        return total
    y, t = Node(report.y.value[: problem.atol.size], True), Node(report.t.value, True)
    return added(total, visit(nodes.when, y, t, given(problem.when)))


def _probed(walker: Resolving, flow: Flow, problem: Any) -> Any:
    """Break a lasting tie by one fixed slope of the state, if one fits the whole trajectory."""
    if not walker.has_ties(problem.rate):
        return walker.opaque(flow, problem)
    held = jax.tree.map(frozen, problem)
    if problem.charge is not None:
        # With a mass no slope is looked for, so a tie gives NaN.
        y0 = jax.tree.map(lambda x: x[: held.atol.value.size], held.y0).filled()
        return _resolved(walker, flow, problem, y0._replace(slope=jnp.nan * y0.slope))
    end, width = held.ts.value[-1], held.atol.value.size
    if flow.settings.halts:
        end = replace(flow, lenient=True)(_plain(held))[1].t
    held = replace(held, y0=jax.tree.map(lambda x: x[:width], held.y0))
    survey = _Survey(walker, flow.settings, held, end)
    first = held.y0.filled()

    def again(state: tuple) -> tuple:
        rounds, _, _, _, guess = state
        fits, bent, better = survey.checked(guess)
        return rounds + 1, fits, bent, guess, better

    going = lambda state: (state[0] < _ROUNDS) & (~state[1] | state[2])
    start = jnp.where(survey.known, 0, _ROUNDS), survey.size == 0, False, first, first
    _, fits, bent, guess, _ = lax.while_loop(going, again, start)
    walker.doubt(False, bent)
    # If no slope fits, the derivative is NaN if the state ever ties, and otherwise unaffected.
    guess = guess._replace(slope=jnp.where(fits, guess.slope, jnp.nan))
    return _resolved(walker, flow, problem, guess)


def _resolved(walker: Resolving, flow: Flow, problem: Any, guess: Probe) -> Any:
    resolve = lambda f: walker.resolved(f, [guess] if f.program is problem.rate.program else ())
    return walker.opaque(flow, problem, resolve=resolve)


def _plain(probes: Any) -> Any:
    return jax.tree.map(lambda p: p.value, probes, is_leaf=is_probe)


def _finite(x: Any) -> Any:
    return jnp.where(jnp.isfinite(x), x, 0)


def _curve(value: Any, slope: Any, bend: Any) -> Probe:
    """A `Probe`. Its far value is not integrated, so it is extrapolated, alike for all inputs."""
    return Probe(value, slope, bend, value + REACH * (slope + REACH * bend))


class _Nearby(System):
    """The state, then its slope and its bend, whose rates are `nearby(z, t)`."""

    def __init__(self, base: System, problem: Problem, nearby: Callable, jumps: Probe) -> None:
        super().__init__(problem, base.settings, 0)
        self.base, self.size, self.nearby, self.jumps = base, 3 * base.size, nearby, jumps

    def rate(self, y: Any, t: Any, mode: Mode, q: list[Any], thaws: bool = True) -> Any:
        own = self.base.rate(y[: self.width], t, mode, q)
        return jnp.concatenate([own, self.nearby(y, self.problem.inside(t, mode.piece))])

    def reset(self, y: Any, t: Any, crossing: Crossing, q: list[Any]) -> Any:
        before, after = (self.base.rate(y[: self.width], t, mode, q) for mode in crossing[:2])
        times, slopes = self.jumps[:2]
        together = jnp.where(times == read(times, crossing.before.piece), slopes, 0)
        # The separate effects of jumps that coincide are not known.
        delay = jnp.where((together != 0).sum() > 1, jnp.nan, together.sum())
        return y.at[self.width : 2 * self.width].add(delay * (before - after))


class _Survey:
    """Integrates the state with its slope and bend, breaking ties as the nearby point does.

    Branches that give the same slopes along a generic ray give the same derivatives. That is the
    test of a fixed slope of the state, which unlike the true one can be built into the rate.
    """

    def __init__(self, walker: Resolving, settings: Settings, probes: Any, end: Any) -> None:
        self.walker, self.probes = walker, probes
        self.settings = settings._replace(locates=False, directions=(), halts=False)
        self.problem = replace(_own(_plain(probes), end), when=None, then=None)
        inputs = [*probes.rate.consts, *probes.p[: len(self.problem.rate.parameters[2])]]
        self.inputs = [_curve(*p[:3]) if p.moves else p for p in inputs]
        moving = [p for p in (*inputs, probes.y0, probes.ts, probes.jumps) if p.moves]
        sizes = [jnp.max(abs(p.slope), initial=0).astype(end.dtype) for p in moving]
        self.size = jnp.max(jnp.array(sizes, end.dtype), initial=0)
        self.known = jnp.isfinite(self.size) & (settings.halts or not settings.directions)

    def checked(self, guess: Probe) -> tuple[Any, Any, Probe]:
        """Whether the slopes from `guess` fit, whether its bends do not, and the next guess."""
        march = March(self._system())
        system, own = march.problem, self.problem.atol
        budget, rtol = forward.budget(system, self.settings), system.rtol
        atol = jnp.concatenate([own, jnp.full(2 * own.size, rtol * self.size, own.dtype)])

        def step(state: tuple) -> tuple:
            at, peak, misfit, better = state
            after, stride, accepted, _ = march.advance(at, atol, budget)
            # A tie for one instant does no harm, and those fall on the ends of steps.
            arc, half = stride.arc, jnp.asarray(0.5, own.dtype)
            z, t = arc.part_way(half), system.inside(arc.time(half), at.mode.piece)
            gap = jnp.where(accepted, self._gap(guess, z, t) * (arc.t1 - arc.t0), 0)
            peak = jnp.where(accepted, jnp.maximum(peak, abs(z.reshape(3, -1)[1:])), peak)
            better = jnp.where((gap > rtol * peak).any(), z, better)
            return after, peak, misfit + gap, better

        zeros = jnp.zeros((2, own.size), own.dtype)
        start = march.start(), zeros, zeros, system.y0
        at, peak, misfit, better = lax.while_loop(lambda state: state[0].running, step, start)
        fits = (at.status == Status.CONVERGED) & (misfit[0] <= _SLACK * rtol * peak[0]).all()
        bent = (misfit[1] > _SLACK * rtol * jnp.maximum(peak[1], rtol * self.size)).any()
        return fits, fits & bent, _curve(*jnp.split(better, 3))

    def _system(self) -> System:
        problem, (y0, ts, jumps) = self.problem, (p.filled() for p in self.probes.inputs[:3])
        t0, base = problem.ts[0], System(problem, self.settings, 0)
        slope = natural_slope(problem, self.settings, y0.value, t0, problem.piece_after(t0))
        z = jnp.concatenate([y0.value, y0.slope - ts.slope[0] * slope, _finite(y0.bend)])
        nearby = lambda z, t: _finite(self._nearby(z, t).ravel())
        return _Nearby(base, replace(problem, y0=z), nearby, jumps)

    def _operands(self, z: Any, t: Any) -> list[Probe]:
        n = len(self.probes.rate.consts)
        return [*self.inputs[:n], _curve(*jnp.split(z, 3)), Probe(t), *self.inputs[n:]]

    def _nearby(self, z: Any, t: Any) -> Any:
        """The slope and the bend of the rate."""
        walker = Resolving(self.walker.policy, twice=True)
        walker.stack = self.walker.stack[-1:]  # The results of inner code all get slopes.
        (out,) = walker.run(self.problem.rate.program.jaxpr, self._operands(z, t))
        return jnp.stack(out.filled()[1:3])

    def _gap(self, guess: Probe, z: Any, t: Any) -> Any:
        """How far the rate's slope and bend on the branches of `guess` are from `_nearby`'s.

        Where those branches are not finite the gap is 0, since that failure is loud anyway.
        """
        rate, operands = self.probes.rate, self._operands(z, t)
        n = len(rate.consts)

        def fixed(*xs: Any) -> Any:
            consts = [p._replace(value=x) for p, x in zip(rate.consts, xs)]
            f = self.walker.resolved(Closure(rate.program, consts), [guess])
            return f(xs[n], xs[n + 1], list(xs[n + 2 :]))

        point, slopes, bends, _ = zip(*operands)
        along = partial(lambda f, *pair: push(f, *pair)[1], stage(fixed, *point))
        used = jnp.stack([along(point, slopes), push(along, (point, slopes), (slopes, bends))[1]])
        gap = abs(difference(used, self._nearby(z, t)))
        return jnp.where(jnp.isfinite(used), jnp.where(jnp.isnan(gap), jnp.inf, gap), 0)


VISITING[Flow] = _visited
PROBING[Flow] = _probed
