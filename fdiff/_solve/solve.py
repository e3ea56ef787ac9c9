"""The construct behind every solver: run a method, judge its answer, attach the derivative."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._errors import Status
from fdiff._solve import implicit, messages
from fdiff._solve.approach import Approach, Run
from fdiff._solve.constrained import constrained
from fdiff._solve.descent import descend
from fdiff._solve.iteration import iterate_map
from fdiff._solve.newton import newton
from fdiff._solve.optimizer import Optimizer, optimize
from fdiff._solve.problem import Problem, free
from fdiff._solve.systems import System
from fdiff._solve.task import Outcome, Task
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector
from fdiff._tracing.blame import fails
from fdiff._tracing.closures import Closure
from fdiff._tracing.construct import Construct, construct_p
from fdiff._tracing.lanes import choose
from fdiff._tracing.linear import compiled
from fdiff._tracing.trees import is_concrete, perturbed
from fdiff._tracing.walker import contains, equations

# Methods of fdiff's own that Newton's steps then finish and judge.
APPROACHES: dict[str, Callable[[Run, Vector], Approach]] = {
    "lbfgs": partial(descend, memory=10),
    "gradient-descent": partial(descend, memory=0),
    "iterate": partial(iterate_map, memory=0),
    "anderson": partial(iterate_map, memory=5),
    "iterate-while-fast": partial(iterate_map, memory=0, slowest=0.9),
}
# How many Newton steps may follow another method.
_FINISHING_STEPS = 200
# From this many lanes on, a call takes long enough to be worth a longer compilation.
_CROWD = 1000


class Tools(NamedTuple):
    """The parts of a solve's settings that hold arrays or users' functions."""

    system: System
    optimizer: Optimizer | None = None
    # The user's solves with the Jacobian and with its transpose, or nothing.
    linear_solve: tuple[Closure, ...] = ()
    progress: Closure | None = None


class Solution(NamedTuple):
    # The unknowns, followed by the multipliers of `eq`.
    z: Vector
    side: Vector | None
    # Whether the answer is returned and differentiated; with `check=False`, converged or not.
    usable: Array
    regular: Array
    status: Array
    steps: Array
    residual: Array
    trial: Vector


@dataclass(frozen=True)
class Solve(Construct):
    """`(problem, start, tools) -> Solution`.

    `method` is "newton", "levenberg-marquardt", a key of `APPROACHES`, "optax", or "given" when
    `start` is the answer of a method of the user's.
    """

    name: str
    method: str
    tolerance: Tolerance
    max_steps: int
    check: bool
    full_output: bool
    # Whether it runs in so many lanes that the time of a call matters more than that to compile.
    crowded: bool = False
    differentiates = 2

    def for_lanes(self, count: int) -> "Solve":
        # JAX cannot batch the branch of a crowded solve along an explicit mesh axis.
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        return replace(self, crowded=count >= _CROWD and not explicit)

    def is_nest(self, problem: Problem, *_: object) -> bool:  # type: ignore[override]
        return self.method == "newton" and contains(problem.f.program.jaxpr, {construct_p.name})

    def run(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        progress = tools.progress
        report = lambda steps, residual: progress and progress(steps, residual, False)
        end = self._search(problem, problem.box.clip(start), tools, report)
        if progress:
            progress(end.steps, end.residual, True)
        status, regular = end.status, end.regular | bool(tools.linear_solve) | (not self.check)
        usable = status == Status.CONVERGED if self.check else status != Status.NON_FINITE
        if self.full_output:
            inner = (status == Status.NON_FINITE) & fails(problem.f, end.trial)
            status = jnp.where(inner, Status.INNER_FAILED, status).astype(status.dtype)
            # The last step was taken after the last evaluation.
            residual = free(end.side, problem.condition(end.x, end.side), 0).largest()
            end = end._replace(residual=residual)
        z = end.x if self.full_output else choose(usable, end.x, end.x.full(jnp.nan))
        side = end.side and end.side * usable
        return Solution(z, side, usable, regular, status, end.steps, end.residual, end.trial)

    def _search(self, problem: Problem, start: Vector, tools: Tools, report: Callable) -> Outcome:
        linearized: Callable = partial(problem.linearized, problem.evaluate)
        if self.name == "fixed_point":
            linearized = partial(_with_rounding, linearized, start)
        settings = problem.box, tools.system, self.tolerance, self.max_steps
        task = Task(linearized, problem.minimises, *settings, report=tools.progress and report)
        if problem.eq is not None:
            finish = replace(task, minimise=False, report=None)
            return constrained(problem, problem.eq, task, start, finish)
        if self.method == "newton":
            plain = problem.box.absent and not tools.progress and self.max_steps >= 100
            cheap = plain and _is_small(problem.f, nesting=self.crowded)
            return newton(replace(task, cheap=cheap, crowded=self.crowded), start)
        run = Run(problem, self.tolerance, self.max_steps, report)
        near = self._approach(run, task, start, tools)
        foreign = self.method in ("optax", "given")
        if not self.check:
            return _unchecked(task, near, judged=self.full_output)
        leash = self.tolerance.leash(near.x) if foreign else None
        budget = jnp.where(near.settled | foreign, _FINISHING_STEPS, 0)
        task = replace(task, max_steps=budget, leash=leash, report=None, vouched=near.contracted)
        end = newton(task, near.x)
        unconfirmed = (end.status == Status.STALLED) & ~near.settled
        status = jnp.where(unconfirmed, Status.MAX_STEPS, end.status).astype(jnp.int32)
        x = choose(foreign & (status != Status.CONVERGED), near.x, end.x)
        return end._replace(x=x, status=status, steps=near.steps + end.steps * (not foreign))

    def _approach(self, run: Run, task: Task, start: Vector, tools: Tools) -> Approach:
        if tools.optimizer is not None:
            return optimize(run, start, tools.optimizer, stop_early=self.check)
        if self.method == "given":
            return Approach(start, jnp.int32(0), jnp.ones((), bool))
        if self.method == "levenberg-marquardt":
            end = newton(replace(task, linearized=partial(_gauss_newton, run.problem)), start)
            return Approach(end.x, end.steps, end.status != Status.MAX_STEPS)
        return APPROACHES[self.method](run, start)

    def result(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        z = start if problem.eq is None else Vector(start.leaves + problem.eq.result.leaves)
        like: Callable = lambda dtype, shape=(): jax.ShapeDtypeStruct(shape, dtype)
        held = problem.minimises and not problem.box.absent
        side = z.map(lambda x: like(jnp.int8, x.shape)) if held else None
        flag, count = like(bool), like(jnp.int32)
        return Solution(z, side, flag, flag, count, count, like(start.dtype), start)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        problem, start, tools = args
        found = self(problem, start.map(jnp.asarray), tools)
        _, directions, frame = perturbed(problem, tangents[0])
        dz = None
        if directions:
            rule = lambda ds: implicit.tangent(self, problem, tools, found, frame.blank().fill(ds))
            dz = (compiled(rule, self.raises) if is_concrete((problem, tools, found)) else rule)(
                directions
            )
        if (moves := jax.tree.leaves(tangents[1])) and not self.full_output:
            # The start changes no solution, but a failure is NaN in every derivative.
            total = jnp.where(found.usable, 0, sum(map(jnp.sum, moves)))
            dz = found.z * total if dz is None else dz + found.z * total
        nothing = jax.tree.map(lambda _: None, found)
        return found, nothing._replace(z=dz or nothing.z)

    def failed(self, args: tuple, outs: Solution) -> Any:
        return not self.full_output and ~outs.usable

    def error(self, args: tuple, outs: Solution) -> Exception:
        return messages.failure(self, args[0], outs)


def _with_rounding(
    linearized: Callable, start: Vector, x: Vector
) -> tuple[Vector, Callable, Array]:
    """`x - f(x)` is also zero where `f` moves `x` by less than a rounding, as a slow drift does.

    A sliver of a rounding in its place leaves a true fixed point unmoved, and exposes a drift.
    """
    r, matvec, value = linearized(x)
    eps = jnp.finfo(x.dtype).eps
    sliver = x * (eps / 16)
    lost = r.map(lambda r, x, x0: (r == 0) & (x != x0), x, start)
    if x.size == 1:
        # Likewise for the slope, which is a difference from one.
        slope = matvec(x.full(1)).map(lambda s: jnp.where(jnp.abs(s) < 1e2 * eps, 0, s))
        matvec = lambda v: slope * v
    return lost.where(sliver, r), matvec, value


def _is_small(f: Closure, nesting: int) -> bool:
    """Whether `f` is short and holds at most `nesting` constructs, at all depths together."""
    found = list(islice(equations(f.program.jaxpr), 101))
    return len(found) <= 100 and sum(eqn.primitive is construct_p for eqn in found) <= nesting


def _gauss_newton(problem: Problem, x: Vector) -> tuple[Vector, Callable, Array]:
    """JᵀJ in place of the Hessian. In a trust region, that is Levenberg and Marquardt's method."""
    residuals, forward, _ = problem.linearized(lambda x: (problem.f(x), None), x)
    backward = lambda y: problem.with_gradient(lambda v: forward(v).dot(y), x)[0]
    return backward(residuals), lambda v: backward(forward(v)), residuals.dot(residuals) / 2


def _unchecked(task: Task, near: Approach, judged: bool) -> Outcome:
    """The last iterate as it is. Its status costs a linear solve, so only `info` pays for it."""
    if judged:
        end = newton(replace(task, max_steps=0, report=None), near.x)
        return end._replace(x=near.x, steps=near.steps)
    r, _, value = task.linearized(near.x)
    side = task.box.pressed(near.x, r) if task.minimise else None
    finite = r.finite() & jnp.isfinite(value)
    status = jnp.where(finite, Status.MAX_STEPS, Status.NON_FINITE).astype(jnp.int32)
    return Outcome(near.x, side, status, near.steps, free(side, r, 0).largest(), finite, near.x)
