"""The integration and its derivatives, as four constructs that are closed under differentiation.

| construct   | runs                             | its jvp                      | transposed  |
|-------------|----------------------------------|------------------------------|-------------|
| `Flow`      | the equation                     | `Tangent`                    |             |
| `Tangent`   | `Flow` of the sensitivity system | that of its `run`            | `Adjoint`   |
| `Adjoint`   | the adjoint equation             | `Curvature`                  | `Tangent`   |
| `Curvature` | `Adjoint` of that same system    | that of its `run`            | `Curvature` |

Each picks its steps for the quantities that it returns. Steps that depend on a tangent cannot be
transposed, which is why the linear maps are constructs with rules of their own.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from fdiff._compile import Construct
from fdiff._errors import FdiffError, NotDifferentiableError, Status
from fdiff._ode import forward, sensitivity
from fdiff._ode.adjoint import pull_back
from fdiff._ode.corners import corners
from fdiff._ode.failures import explained
from fdiff._ode.problem import Problem, Report, Settings, is_small
from fdiff._ode.refinement import unit
from fdiff._ode.sensitivity import Direction
from fdiff._ode.system import system_of
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, heads, leaves
from fdiff._taylor.nested import OrderError, nested
from fdiff._tracing.closures import pruned, stage
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import is_finite, is_inexact, perturbed

# Each order doubles the state, and the number of integrations to compile.
MAX_ORDER = 6


@dataclass(frozen=True)
class Integration(Construct):
    """What the constructs of this package share."""

    settings: Settings
    # The order of the problem that it is applied to.
    order: int
    lanes_in_turn = True

    @property
    def differentiates(self) -> int:  # type: ignore[override]
        # Once for the derivative, and once more for a level's speed or the stiff Jacobian.
        return self.order + 2 + isinstance(self, Curvature)

    def is_nest(self, problem: Problem, *_: Any) -> bool:  # type: ignore[override]
        # The linear maps only apply other constructs.
        plain = self.settings.method != "stiff" or is_small(self.settings.form, problem.atol.size)
        return plain and not isinstance(self, _Linear)

    def for_lanes(self, count: int) -> "Integration":
        # A linear map leaves the counting of lanes to the constructs that it applies.
        lanes = 1 if isinstance(self, _Linear) else count
        return replace(self, settings=self.settings._replace(lanes=lanes))

    def truncation(self, args: tuple, outs: Any) -> Any:
        allowed = lambda y: args[0].rtol * jnp.abs(y) if is_inexact(y) else None
        return jax.tree.map(allowed, outs)

    def sibling(self, kind: type, higher: int = 0, **fields: Any) -> Any:
        return kind(self.settings, self.order + higher, site=self.site, **fields)

    def require(self, order: int) -> None:
        if order > MAX_ORDER:
            raise OrderError(
                f"{self.settings.who} at {self.site}: derivatives stop at order {MAX_ORDER}"
            )

    def tangent(self, problem: Problem, direction: Direction, ys: Array) -> Array:
        """The tangent of the solution `ys`."""
        self.require(problem.order + 1)
        along, dts = sensitivity.at_fixed_times(problem, self.settings, direction), direction[1]
        moves = any(d is not None for d in along)
        dys = self.sibling(Tangent)(problem, along) if moves else jnp.zeros_like(ys)
        if dts is not None:
            dys += sensitivity.drift(problem, self.settings, ys, dts)
        system = system_of(problem, self.settings, problem.order + 1)
        return dys + corners(system, ys, dts, along[2:], self.site)

    def solution_and_tangent(self, problem: Problem, along: Direction) -> tuple[Array, Array]:
        """Both from one integration, for a direction that does not perturb `ts`."""
        sizes = [jnp.abs(d).max(initial=0) for d in along if d is not None]
        scale = unit(jnp.array(sizes, problem.y0.dtype).max(), problem.atol.min(initial=1))
        dy0, _, *dq = jax.tree.map(lambda d: (d / scale).astype(d.dtype), along)
        ys, _ = self.sibling(Flow, 1)(sensitivity.augmented(problem, dy0, dq))
        ys, dys = jnp.split(ys, 2, axis=1)
        return ys, scale * dys


@dataclass(frozen=True)
class Flow(Integration):
    """The solution and a `Report`. A failure gives NaN; if `lenient`, only at unreached times."""

    lenient: bool = False

    def run(self, problem: Problem) -> tuple[Array, Report]:
        with restated(self.settings.who):
            ys, report = forward.trajectory(problem, self.settings)
        return jnp.where(self.failed((), (ys, report)), jnp.nan, ys), report

    def result(self, problem: Problem) -> tuple:
        return forward.blank(problem, self.settings)

    def truncation(self, args: tuple, outs: tuple) -> tuple:
        # An error made while a component was large remains as it passes through zero.
        peaks, report = jax.lax.cummax(jnp.abs(outs[0])), jax.tree.map(lambda _: None, outs[1])
        return super().truncation(args, peaks), report

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        ys, report = outs = self(*args)
        problem, direction = sensitivity.opened(args[0], tangents[0])
        if self.settings.directions and problem.events is None:
            ended = (report.status == Status.CONVERGED) | (report.status == Status.NO_EVENT)
            problem = replace(problem, events=jnp.where(ended, report.events, -1))
        if report.gauge:
            gauge = jax.lax.stop_gradient(report.gauge._replace(surprises=None))
            problem = replace(problem, gauge=gauge)
        if self.lenient:
            return outs, (self._tangent_where_reached(problem, direction, ys), _still(report))
        dys = self.tangent(problem, direction, ys)
        if not problem.order:
            # The derivative takes its own steps, so it may succeed where the value failed. It takes
            # its NaN from the value, so that `checked` can trace it back.
            dys *= 1 + 0 * jax.lax.stop_gradient(ys)
        return outs, (dys, _still(report))

    def _tangent_where_reached(self, problem: Problem, direction: Direction, ys: Array) -> Array:
        reached = jnp.isfinite(ys).all(1)
        last = jax.lax.stop_gradient(jnp.where(reached, problem.ts, -jnp.inf).max())
        ts = jnp.where(reached, problem.ts, jnp.where(reached[0], last, 0))
        y0 = jnp.where(reached[0], problem.y0, 0)
        shortened = replace(problem, y0=y0, ts=ts, refusal=None)
        ys = jnp.where(reached[:, None], ys, y0)
        return jnp.where(reached[:, None], self.tangent(shortened, direction, ys), 0)

    def failed(self, args: tuple, outs: tuple) -> Any:
        return not self.lenient and outs[1].status != Status.CONVERGED

    def witness(self, args: tuple, outs: tuple) -> Array:
        problem, rate = args[0], args[0].rate
        at = lambda y, t: rate(y[: problem.atol.size], t, problem.p[: len(rate.parameters[2])])
        return jax.lax.map(lambda point: at(*point), (outs[0], problem.ts))

    def error(self, args: tuple, outs: tuple) -> Exception:
        return explained(self.settings, self.site, args[0], outs[1], args[0].order)


@dataclass(frozen=True)
class _Linear(Integration):
    """A map, linear in its last argument, whose `run` applies other constructs."""

    def failed(self, args: tuple, outs: Any) -> Any:
        return is_finite(args[1:]) & ~is_finite(outs)

    def error(self, args: tuple, outs: Any) -> Exception:
        try:
            self.sibling(Flow)(args[0])  # If the solution itself fails, that is the cause.
            self.run(*args)
        except (FdiffError, ValueError) as cause:
            return cause
        who = self.settings.who
        return NotDifferentiableError(f"{who} at {self.site}: the derivative is not finite.")


@dataclass(frozen=True)
class Tangent(_Linear):
    """The solution's tangent, for a direction that does not perturb `ts`."""

    def run(self, problem: Problem, along: Direction) -> Array:
        return self.solution_and_tangent(problem, along)[1]

    def result(self, problem: Problem, along: Direction) -> ShapeDtypeStruct:
        return forward.blank(problem, self.settings)[0]

    def transpose(self, args: tuple, cotangent: Array) -> Direction:
        problem, along = args
        wanted = tuple(d is not None for d in along)
        return self.sibling(Adjoint, wanted=wanted)(problem, cotangent)[0]


@dataclass(frozen=True)
class Adjoint(Integration):
    """The cotangents of the `wanted` inputs, none of them `ts`, and a `Report`."""

    wanted: tuple[bool, ...]

    def run(self, problem: Problem, cotangent: Array) -> tuple[Direction, Report]:
        with restated(self.settings.who):
            y0, p, report = pull_back(problem, self.settings, self.wanted[2:], cotangent)
        found = iter([y0, *p] if self.wanted[0] else p)
        return [next(found) if wanted else None for wanted in self.wanted], report

    def result(self, problem: Problem, cotangent: Array) -> tuple[Direction, Report]:
        return _shapes(problem.inputs, self.wanted), forward.blank(problem, self.settings)[1]

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        problem, direction = sensitivity.opened(args[0], tangents[0])
        wanted = self.wanted + (False,) * (len(direction) + 1 - len(self.wanted))
        change = self.sibling(Curvature, wanted=wanted)(problem, args[1], [*direction, tangents[1]])
        return (outs := self(*args)), (change[: len(self.wanted)], _still(outs[1]))

    def transpose(self, args: tuple, cotangent: tuple) -> Array:
        return self.sibling(Tangent)(args[0], cotangent[0])

    def failed(self, args: tuple, outs: tuple) -> Any:
        return is_finite(args[1]) & (outs[1].status != Status.CONVERGED)

    def error(self, args: tuple, outs: tuple) -> Exception:
        return explained(self.settings, self.site, args[0], outs[1], args[0].order + 1)


@dataclass(frozen=True)
class Curvature(_Linear):
    """The `wanted` part of a Hessian-vector product of `sum(weights * solution)`.

    The variables are the problem's inputs followed by the weights. A Hessian is symmetric, so the
    transposed map is this one with the wanted variables and the perturbed ones exchanged.
    """

    wanted: tuple[bool, ...]

    def run(self, problem: Problem, weights: Array, direction: Direction) -> Direction:
        variables = [*problem.inputs, weights]
        chosen, _, frame = perturbed(variables, _shapes(variables, self.wanted))
        *along, dweights = direction

        def slope(chosen: list[Any]) -> Array:
            *inputs, weights = frame.fill(chosen)
            ys, dys = self._pair(problem.given(inputs), along)
            return (weights * dys).sum() + (0 if dweights is None else (dweights * ys).sum())

        # The gradient drops the results of some integrations, and each is slow to lower.
        return frame.blank().fill(pruned(jax.grad(slope), chosen)(chosen))

    def _pair(self, problem: Problem, direction: Direction) -> tuple[Array, Any]:
        moving = (was or d is not None for was, d in zip(problem.moving, direction[3:]))
        problem = replace(problem, moving=tuple(moving))
        along, dts = sensitivity.at_fixed_times(problem, self.settings, direction), direction[1]
        if all(d is None for d in along):
            return self.sibling(Flow)(problem)[0], 0
        ys, dys = self.solution_and_tangent(problem, along)
        return ys, dys if dts is None else dys + sensitivity.drift(problem, self.settings, ys, dts)

    def result(self, problem: Problem, weights: Array, direction: Direction) -> Direction:
        return _shapes([*problem.inputs, weights], self.wanted)

    def transpose(self, args: tuple, cotangent: Direction) -> Direction:
        problem, weights, direction = args
        wanted = tuple(d is not None for d in direction)
        return self.sibling(Curvature, wanted=wanted)(problem, weights, cotangent)


def _still(report: Report) -> Report:
    return jax.tree.map(lambda _: None, report)


def _shapes(values: list[Any], wanted: tuple[bool, ...]) -> Direction:
    like = lambda x: ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
    return [like(x) if w else None for x, w in zip(values, wanted)]


def _series(walker: Expansion, flow: Flow, problem: Problem) -> Any:
    """Taylor mode by nested derivatives, as by default, but refusing too high an order first."""
    flow.require(problem.order + walker.order)
    staged = stage(flow, heads(problem))
    (eqn,), given = staged.program.jaxpr.eqns, leaves(problem)
    return staged.program.out_tree.unflatten(nested(walker, eqn, given))


CONSTRUCTS[Flow] = _series
