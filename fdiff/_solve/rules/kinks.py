"""The rules of a solve for `kinks`: only its functions at the solution matter."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Solution, Tools
from fdiff._solve.solve import Solve
from fdiff._solve.value import Attached, Optimum
from fdiff._tracing.closures import Closure, stage
from fdiff.kinks import _flow as flow
from fdiff.kinks._find import VISITING, Visitor, sits_on_kink
from fdiff.kinks._nearby import Probe, generic_slope, is_probe
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import PROBING, Resolving
from fdiff.kinks._tape import Counts, Node, added, arrays

# The most times that the smooth pieces are chosen again before the derivative is given up.
_ROUNDS = 8


def _visited(visit: Visitor, solve: Solve, args: tuple, found: Solution) -> Counts:
    return _at(visit, args[0], found)


def _at(visit: Visitor, problem: Problem, found: Solution) -> Counts:
    x, moves = problem.unknowns(found.z), flow.anywhere([v.moves for v in found.z.leaves])
    if problem.prox is None:
        counts = [visit(f, x) for f in problem.functions]
    else:
        value = stage(lambda p, z: p.lagrangian(z, None), *arrays((problem, found.z)))
        counts = [visit(value, problem, found.z)]
    if found.touches is not None:
        operation = "bounds" if problem.ineq is None else "ineq"
        counts.append(visit.noted(operation, flow.both(moves, arrays(found.touches))))
    return added(*counts)


def _visited_value(visit: Visitor, optimum: Optimum, args: tuple, value: Node) -> Counts:
    """A constraint that is weakly active is no kink of the value."""
    problem, found, _ = args
    z = found.z.map(lambda node: Node(node.value, True))
    return _at(visit, problem, found._replace(z=z, touches=None))


def _probed_value(walker: Resolving, optimum: Optimum, *args: Any) -> Any:
    if not any(map(walker.has_ties, args[0].functions)):
        return walker.opaque(optimum, *args)
    probes = jax.tree.leaves(args, is_leaf=is_probe)
    f = stage(optimum.through_solution, *jax.tree.map(lambda p: p.value, args, is_leaf=is_probe))
    return walker.run(f.program.jaxpr, [*map(walker.lift, f.consts), *probes])[0]


def _probed(walker: Resolving, solve: Solve, problem: Problem, start: Vector, tools: Tools) -> Any:
    """The solution's slope selects the smooth pieces, which set the slope. Iterate to agreement."""
    functions = problem.functions
    if not any(map(walker.has_ties, functions)):
        return walker.opaque(solve, problem, start, tools)
    if tools.linear_solve:
        # The user's solve was traced with JAX's slopes in it, which no rule can change.
        found = walker.opaque(solve, problem, start, tools)
        for f in functions:
            step = [found.z.leaves[-1]] if f is problem.prox else []
            walker.doubt(sits_on_kink(f, problem.unknowns(found.z), *step))
        return found

    def solved(walker: Resolving, args: tuple, guess: list[Probe]) -> Solution:
        programs = [f.program for f in ([problem.prox] if problem.prox else functions)]

        def resolve(f: Closure) -> Closure:
            return walker.resolved(f, guess if f.program in programs else ())

        return walker.opaque(solve, *args, resolve=resolve)

    still = jax.tree.map(frozen, (problem, start, tools))
    attempt = partial(solved, Resolving(walker.policy), still)

    def again(state: tuple) -> tuple:
        rounds, _, guess = state
        better = [p.filled() for p in attempt(guess).z.leaves[: len(guess)]]
        return rounds + 1, _agree(guess, better), better

    count = len(problem.f.parameters[0].leaves)
    unknowns = jax.tree.leaves(still[1], is_leaf=is_probe)[:count]
    first = [_own_direction(p, i) for i, p in enumerate(unknowns)]
    going = lambda state: (state[0] < _ROUNDS) & ~state[1]
    _, agreed, guess = lax.while_loop(going, again, (0, False, first))
    walker.doubt(~agreed)
    return solved(walker, (problem, start, tools), guess)


def _own_direction(p: Probe, index: int) -> Probe:
    return Probe(p.value, generic_slope(p.value, index), jnp.zeros_like(p.value), p.value)


def _agree(old: list[Probe], new: list[Probe]) -> Any:
    """Whether the slopes agree within rounding, as they do if the same pieces were chosen. A slope
    that is not finite passes, since it shows the failure by itself."""

    def same(a: Probe, b: Probe) -> Any:
        eps, sizes = jnp.finfo(b.slope.dtype).eps, abs(b.slope)
        slack = eps**0.5 * sizes + eps**0.75 * sizes.max(initial=0, where=jnp.isfinite(sizes))
        return ((abs(a.slope - b.slope) <= slack) | ~jnp.isfinite(sizes)).all()

    return jnp.array(list(map(same, old, new))).all()


VISITING.update({Solve: _visited, Attached: _visited, Optimum: _visited_value})
PROBING.update({Solve: _probed, Attached: _probed, Optimum: _probed_value})
