"""The construct behind every solver: run a method, judge its answer, attach the derivative."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._blame.blame import fails
from fdiff._device.fusion import once
from fdiff._device.lanes import choose
from fdiff._errors import Status
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import contains
from fdiff._linalg.operator import Scaling
from fdiff._linalg.refinement import Conditioning
from fdiff._linalg.vector import Vector
from fdiff._solve import implicit, messages
from fdiff._solve.methods import METHODS
from fdiff._solve.problem import Problem, free
from fdiff._solve.solution import Settings, Solution, Tools
from fdiff._solve.task import Dependence, Task
from fdiff._solve.verdict import judge

# From this many lanes on, a call takes long enough to be worth a longer compilation.
_WIDE = 100


@dataclass(frozen=True)
class Solve(Settings):
    """`(problem, start, tools) -> Solution`."""

    wide: bool = False
    differentiates = 2

    def for_lanes(self, count: int) -> "Solve":
        # JAX cannot batch the branch of a wide solve along an explicit mesh axis.
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        return replace(self, wide=count >= _WIDE and not explicit)

    def is_nest(self, problem: Problem, *rest: object) -> bool:  # type: ignore[override]
        scalar = all(x.shape == () for x in jax.tree.leaves((problem, rest)))
        return (
            scalar
            and self.method == "newton"
            and contains(problem.f.program.jaxpr, {construct_p.name})
        )

    def run(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        progress, box = tools.progress, problem.box
        task = Task(
            problem,
            problem.evaluate,
            problem.minimises,
            box,
            tools.form,
            self.tolerance,
            self.max_steps,
            report=progress and (lambda steps, residual: progress(steps, residual, False)),
            residuals=problem.f if problem.kind == "squares" and problem.is_plain else None,
            wide=self.wide,
            check=self.check,
            judged=self.check or self.full_output,
            isolated=self.isolated,
            optimizer=tools.optimizer,
            condensed=tools.condensed,
        )
        end = METHODS[self.method](task, box.clip(start))
        seen, side, steps, residual, trial, *known, touches, dependence = end
        if problem.minimises and seen.unbounded is None:
            far = trial.largest() * self.tolerance.eps**2 > jnp.maximum(start.largest(), 1)
            seen = seen._replace(unbounded=far & (seen.x.largest() > start.largest()))
        status, regular, accuracy = judge(seen, self.tolerance)
        status = status if tools.form is None else once(status, steps)
        if progress:
            progress(steps, residual, True)
        if not self.isolated:
            regular |= seen.singular
        elif dependence is not None:
            regular |= dependence.repeated
        if side is not None:
            touches = box.touches(seen.x, side) if touches is None else touches
            regular &= ~touches
        regular |= bool(tools.linear_solve) | (not self.check)
        usable = status == Status.CONVERGED if self.check else status != Status.NON_FINITE
        z, error = choose(usable, seen.x, seen.x.full(jnp.nan)), None
        if self.full_output:
            posed = [f for f in (problem.f, problem.eq, problem.ineq) if f is not None]
            inner = (status == Status.NON_FINITE) & reduce(or_, (fails(f, trial) for f in posed))
            status = jnp.where(inner, Status.INNER_FAILED, status).astype(status.dtype)
            # The last step was taken after the last evaluation.
            residual = free(side, problem.condition(seen.x, side), 0).largest()
            blind = seen.singular & (status != Status.CONVERGED)
            z, error = seen.x, seen.error.map(lambda e: jnp.where((e >= 0) & ~blind, e, jnp.inf))
        known[1] = known[1] if self.check else None
        # A failure must not be pinned to a bound. The step of `prox` is held in any case.
        side = side if problem.prox else side and side * usable
        flags = usable, regular, seen.singular
        extras: tuple = error, accuracy, *known, touches, dependence
        return Solution(z, side, *flags, status, steps, residual, trial, *extras)

    def result(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        z = Vector(start.leaves + problem.multipliers.leaves)
        like: Any = lambda dtype, shape=(): jax.ShapeDtypeStruct(shape, dtype)
        held = problem.has_sides
        side = z.map(lambda x: like(jnp.int8, x.shape)) if held else None
        flag, count, number = like(bool), like(jnp.int32), like(start.dtype)
        known = tools.form and Conditioning(Scaling(z, z), Scaling(z, z), number)
        error = z if self.full_output else None
        lifts = self.check and implicit.is_lifted(problem, tools.form)
        extras = (
            error,
            number,
            known,
            problem.f.result if lifts else None,
            flag if held else None,
            Dependence(flag, z) if problem.minimises and problem.is_constrained else None,
        )
        return Solution(z, side, flag, flag, flag, count, count, number, start, *extras)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        problem, start, tools = args
        found = self(problem, jax.tree.map(jnp.asarray, start), tools)
        moved = jax.tree.leaves(tangents[0])
        dz = implicit.tangent(self, problem, tools, found, tangents[0]) if moved else None
        if (moves := jax.tree.leaves(tangents[1])) and not self.full_output:
            # The start changes no solution, but a failure is NaN in every derivative.
            total = jnp.where(found.usable, 0, sum(map(jnp.sum, moves)))
            dz = found.z * total if dz is None else dz + found.z * total
        nothing = jax.tree.map(lambda _: None, found)
        return found, nothing._replace(z=dz or nothing.z)

    def failed(self, args: tuple, outs: Solution) -> Any:
        return not self.full_output and ~outs.usable

    def witness(self, args: tuple, outs: Solution) -> tuple:  # type: ignore[override]
        return args[0].values(outs.z)

    def error(self, args: tuple, outs: Solution) -> Exception:
        return messages.failure(self, args[0], args[2], outs)
