"""The rules of an integration for `kinks`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._errors import Status
from fdiff._ode import forward, march
from fdiff._ode.constructs import Flow, Integration
from fdiff._ode.events import FirstCrossing
from fdiff._ode.problem import Problem, Settings
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.lanes import read
from fdiff._tracing.trees import push
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._nearby import Probe, difference, is_probe
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import PROBING, REACH, Resolving
from fdiff.kinks._tape import Counts, Node, added, arrays

# The slopes of the state that are tried: its first, and one from where that did not fit.
_ROUNDS = 2
# Pieces fit if their slopes end up apart by no more than this many times `rtol`.
_SLACK = 10


def _along(visit: Visitor, settings: Settings, nodes: Problem, end: Any) -> Counts:
    """The rate at the start of each accepted step, up to the time `end`."""
    problem = arrays(nodes)
    problem = replace(problem, ts=jnp.stack([problem.ts[0], end]))

    def at_start(at: march.Cursor) -> Counts:
        t = Node(problem.inside(at.t, at.piece))
        return visit(nodes.rate, Node(at.y, True), t, nodes.p)

    start = march.start(problem, settings)
    count = stage(at_start, start)

    def step(state: tuple) -> tuple:
        at, total = state
        trial = march.attempt(problem, settings, at, jnp.tile(problem.atol, problem.rows))
        counts = {key: n * trial.accepted for key, n in count(at).items()}
        return march.settle(problem, settings, at, trial, settings.max_steps), added(total, counts)

    zeros = dict.fromkeys(count.result, jnp.int32(0))
    return lax.while_loop(lambda state: state[0].running, step, (start, zeros))[1]


def _visited(visit: Visitor, flow: Flow, args: tuple, outs: tuple) -> Counts:
    return _along(visit, flow.settings, args[0], outs[1].t.value)


def _visited_until(visit: Visitor, crossing: FirstCrossing, args: tuple, outs: tuple) -> Counts:
    (problem, event), ((t, y), report) = args, outs
    return added(_along(visit, crossing.settings, problem, report.t.value), visit(event, y, t))


def _probed(walker: Resolving, flow: Integration, problem: Any, other: Closure | None) -> Any:
    """A tie that lasts is broken by one fixed slope of the state, if one fits the whole path."""
    if not walker.has_ties(problem.rate):
        return walker.opaque(flow, problem, other)
    held = jax.tree.map(frozen, problem)
    end = held.ts.value[-1]
    if isinstance(flow, FirstCrossing):
        end = flow(*_plain((held, jax.tree.map(frozen, other))))[1].t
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
    # Without a slope, the derivative is NaN if the state ever ties, and else as good as before.
    guess = guess._replace(slope=jnp.where(fits, guess.slope, jnp.nan))
    resolve = lambda f: walker.resolved(f, [guess] if f.program is problem.rate.program else ())
    return walker.opaque(flow, problem, other, resolve=resolve)


def _plain(probes: Any) -> Any:
    return jax.tree.map(lambda p: p.value, probes, is_leaf=is_probe)


def _finite(x: Any) -> Any:
    return jnp.where(jnp.isfinite(x), x, 0)


def _curve(value: Any, slope: Any, bend: Any) -> Probe:
    """The far value is not integrated, so it is made from the slopes, for all inputs alike."""
    return Probe(value, slope, bend, value + REACH * (slope + REACH * bend))


class _Survey:
    """Integrates the state with its slope and bend, taking ties as the nearby point does.

    Pieces that give the same slopes along the irregular ray give the same derivatives. That is how
    a fixed slope of the state is checked, which unlike the true one can be put in the rate.
    """

    def __init__(self, walker: Resolving, settings: Settings, probes: Any, end: Any) -> None:
        self.walker, self.settings, self.probes = walker, settings, probes
        problem = _plain(probes)
        self.problem = replace(problem, ts=jnp.stack([problem.ts[0], end]))
        inputs = [*probes.rate.consts, *probes.p]
        self.inputs = [_curve(*p[:3]) if p.moves else p for p in inputs]
        moving = [p for p in (*inputs, probes.y0, probes.ts, probes.jumps) if p.moves]
        sizes = [jnp.max(abs(p.slope), initial=0).astype(end.dtype) for p in moving]
        self.size = jnp.max(jnp.array(sizes, end.dtype), initial=0)
        self.known = jnp.isfinite(self.size) & (problem.leap is None)

    def checked(self, guess: Probe) -> tuple[Any, Any, Probe]:
        """Whether the slopes from `guess` fit, whether its bends do not, and the next guess."""
        system, settings = self._system(), self.settings
        budget, rtol = forward.budget(system, settings), system.rtol
        own = jnp.tile(self.problem.atol, self.problem.rows)
        atol = jnp.concatenate([own, jnp.full(2 * own.size, rtol * self.size, own.dtype)])

        def step(state: tuple) -> tuple:
            at, peak, misfit, better = state
            trial = march.attempt(system, settings, at, atol)
            # A tie for one instant does no harm, and those fall on the ends of steps.
            arc, half = trial.arc, jnp.asarray(0.5, own.dtype)
            z, t = arc.part_way(half), system.inside((arc.t0 + arc.t1) / 2, arc.piece)
            gap = jnp.where(trial.accepted, self._gap(guess, z, t) * (arc.t1 - arc.t0), 0)
            peak = jnp.where(trial.accepted, jnp.maximum(peak, abs(z.reshape(3, -1)[1:])), peak)
            better = jnp.where((gap > rtol * peak).any(), z, better)
            return march.settle(system, settings, at, trial, budget), peak, misfit + gap, better

        zeros = jnp.zeros((2, own.size), own.dtype)
        start = march.start(system, settings), zeros, zeros, system.y0
        at, peak, misfit, better = lax.while_loop(lambda state: state[0].running, step, start)
        fits = (at.status == Status.CONVERGED) & (misfit[0] <= _SLACK * rtol * peak[0]).all()
        bent = (misfit[1] > _SLACK * rtol * jnp.maximum(peak[1], rtol * self.size)).any()
        return fits, fits & bent, _curve(*jnp.split(better, 3))

    def _system(self) -> Problem:
        problem, (y0, ts, jumps) = self.problem, (p.filled() for p in self.probes.inputs[:3])
        t0, size = problem.ts[0], problem.y0.size

        def rate(z: Any, t: Any, p: list) -> Any:
            slopes = self._nearby(z, t).ravel()
            return jnp.concatenate([problem.rate(z[:size], t, p), _finite(slopes)])

        def leap(z: Any, before: Any, after: Any, k: Any, p: list) -> Any:
            change = problem.rate(z[:size], before, p) - problem.rate(z[:size], after, p)
            together = jnp.where(jumps.value == read(jumps.value, k), jumps.slope, 0)
            # The shares of jumps that coincide are not known.
            delay = jnp.where((together != 0).sum() > 1, jnp.nan, together.sum())
            return z.at[size : 2 * size].add(delay * change)

        slope = y0.slope - ts.slope[0] * problem.slope(y0.value, t0, problem.piece_after(t0))
        z = jnp.concatenate([y0.value, slope, _finite(y0.bend)])
        leaps = self.probes.jumps.moves and problem.jumps.size
        return replace(
            problem,
            rate=stage(rate, z, t0, problem.p),
            leap=stage(leap, z, t0, t0, jnp.int32(0), problem.p) if leaps else None,
            y0=z,
            rows=3 * problem.rows,
        )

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
        """How far from those the pieces of `guess` are. What is NaN with them is loud anyway."""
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
VISITING[FirstCrossing] = _visited_until
PROBING[Flow] = PROBING[FirstCrossing] = _probed
