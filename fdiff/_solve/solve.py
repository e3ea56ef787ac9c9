"""The construct behind every solver: run a method, judge its answer, attach the derivative."""

import sys
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._blame.blame import fails
from fdiff._device.lanes import choose
from fdiff._errors import Status
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import contains
from fdiff._linalg.operator import Conditioning, Scaling
from fdiff._linalg.vector import Vector
from fdiff._solve import core, implicit, messages
from fdiff._solve.certificate import THOROUGH
from fdiff._solve.dense.equations import factors_like
from fdiff._solve.job import Dependence, Job
from fdiff._solve.posing import VALUES
from fdiff._solve.problem import Problem, free
from fdiff._solve.solution import Settings, Solution, Tools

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
        nests = scalar and self.method == "newton"
        return nests and contains(problem.f.program.jaxpr, {construct_p.name})

    def run(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        if tools.progress:  # This code is traced only when it is about to be compiled.
            print(f"{self.name} at {self.site}: compiling...", file=sys.stderr)
        end = self._ending(problem, start, tools)
        z, side, regular, touches = end.z, end.side, end.regular, end.touches
        if tools.progress:
            tools.progress(end.steps, end.residual, True)
        if side is not None and problem.minimises and problem.is_plain:
            touches = problem.box.touches(z, side) | (False if touches is None else touches)
        regular = regular if self.isolated else regular | end.singular
        regular = regular if touches is None else regular & ~touches
        regular |= bool(tools.linear_solve) | (not self.check)
        usable = end.converged if self.check else end.status != Status.NON_FINITE
        # Evaluate the residual again, since the last step came after the last evaluation.
        exact = lambda: free(side, problem.condition(z, side), 0).largest()
        if end.isolated is not None:  # An estimate of the error holds only for an isolated answer.
            unknown = lambda e: jnp.where(end.isolated, e, jnp.inf)
            end = end._replace(error=end.error.map(unknown), accuracy=unknown(end.accuracy))
        return end._replace(
            z=z if self.full_output else choose(usable, z, z.full(jnp.nan)),
            # A failure must not be pinned to a bound. The step of `prox` is held in any case.
            side=side if problem.prox else side and side * usable,
            converged=usable,
            regular=regular,
            status=self._status(problem, start, end),
            residual=exact() if self.full_output else end.residual,
            error=end.error.map(lambda e: jnp.where(e >= 0, e, jnp.inf)),
            leftover=end.leftover if self.check else None,
            touches=touches,
            isolated=None,
        )

    def _status(self, problem: Problem, start: Vector, end: Solution) -> Array:
        """The status, with two causes that are detected here: divergence and an inner failure."""
        status = end.status
        if problem.minimises and problem.is_plain:
            far = end.z.largest() * self.tolerance.eps**2 > jnp.maximum(start.largest(), 1)
            status = jnp.where(far & ~end.converged, jnp.int32(Status.UNBOUNDED), status)
        if not self.full_output:
            return status
        posed = [f for f in (problem.f, problem.eq, problem.ineq) if f is not None]
        inner = (status == Status.NON_FINITE) & reduce(or_, (fails(f, end.trial) for f in posed))
        return jnp.where(inner, jnp.int32(Status.INNER_FAILED), status)

    @property
    def _needs_isolation(self) -> bool:
        """An optimal value needs no unique optimum."""
        return self.isolated and self.name not in VALUES

    def _ending(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        start, judged = problem.box.clip(start), self.check or self.full_output
        given = problem, start, start, jnp.int32(self.max_steps), None, tools, self.tolerance
        wide = self.wide and not tools.progress
        demands = self._needs_isolation, self.isolated and self.name in VALUES
        return core.solve(self.method, Job(*given, self.check, judged, *demands, wide))

    def result(self, problem: Problem, start: Vector, tools: Tools) -> Solution:
        z = Vector(start.leaves + problem.multipliers.leaves)
        like: Any = lambda dtype, shape=(): jax.ShapeDtypeStruct(shape, dtype)
        held = problem.has_sides
        side = z.map(lambda x: like(jnp.int8, x.shape)) if held else None
        flag, count, number = like(bool), like(jnp.int32), like(start.dtype)
        factors: Any = tools.form and Conditioning(Scaling(z, z), Scaling(z, z), number)
        if core.keeps_factors(self.method, tools):
            factors = factors_like(problem, z, self.check, self._needs_isolation)
        lifts = self.check and implicit.is_lifted(problem, tools.form)
        extras = problem.f.result if lifts else None, flag if held else None
        dependence = Dependence(flag, z) if problem.minimises and problem.is_constrained else None
        found = z, flag, count, flag, count, number, start, z, number, side, factors
        return Solution(*found, *extras, dependence, singular=flag)

    def uncertainty(self, outs: Solution) -> Solution:  # type: ignore[override]
        typical = lambda e: jnp.where(e < jnp.inf, e * (1 / THOROUGH.margin), 0)
        return jax.tree.map(lambda _: None, outs)._replace(z=outs.error.map(typical))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        problem, start, tools = args
        found = self(problem, jax.tree.map(jnp.asarray, start), tools)
        moved = jax.tree.leaves(tangents[0])
        dz = implicit.tangent(self, problem, tools, found, tangents[0]) if moved else None
        if (moves := jax.tree.leaves(tangents[1])) and not self.full_output:
            # The solution does not depend on the start, but a failure is NaN in every derivative.
            total = jnp.where(found.converged, 0, sum(map(jnp.sum, moves)))
            dz = found.z * total if dz is None else dz + found.z * total
        nothing = jax.tree.map(lambda _: None, found)
        return found, nothing._replace(z=dz or nothing.z)

    def failed(self, args: tuple, outs: Solution) -> Any:
        return not self.full_output and ~outs.converged

    def witness(self, args: tuple, outs: Solution) -> tuple:  # type: ignore[override]
        return args[0].values(outs.z)

    def error(self, args: tuple, outs: Solution) -> Exception:
        problem, start, tools = args
        return messages.failure(self, problem, start, tools, outs)
