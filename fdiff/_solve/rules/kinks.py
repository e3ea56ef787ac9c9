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
from fdiff._tracing.closures import Closure
from fdiff.kinks import _flow as flow
from fdiff.kinks._find import VISITING, Visitor, sits_on_kink
from fdiff.kinks._nearby import Probe, is_probe, scattered
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import PROBING, Resolving
from fdiff.kinks._tape import Counts, Node, added, arrays

# How often the pieces may be chosen anew before the derivative is given up.
_ROUNDS = 8


def _visited(visit: Visitor, solve: Solve, args: tuple, found: Solution) -> Counts:
    problem: Problem = args[0]
    x = problem.unknowns(found.z)
    counts = [visit(f, x) for f in (problem.f, problem.eq) if f is not None]
    if found.side is not None:
        nodes: list[Node] = list(x.leaves)
        touches = arrays(problem.box).touches(arrays(x), arrays(problem.unknowns(found.side)))
        counts.append(
            visit.noted("bounds", flow.both(flow.anywhere([v.moves for v in nodes]), touches))
        )
    return added(*counts)


def _probed(walker: Resolving, solve: Solve, problem: Problem, start: Vector, tools: Tools) -> Any:
    """The solution's slope picks the pieces, and they give the slope: repeat until both agree."""
    functions = [f for f in (problem.f, problem.eq) if f is not None]
    if not any(map(walker.has_ties, functions)):
        return walker.opaque(solve, problem, start, tools)
    if tools.linear_solve:
        # The user's solve was traced with JAX's slopes in it, which no rule can change.
        found = walker.opaque(solve, problem, start, tools)
        for f in functions:
            walker.doubt(sits_on_kink(f, problem.unknowns(found.z)))
        return found

    def solved(walker: Resolving, args: tuple, guess: list[Probe]) -> Solution:
        programs = [f.program for f in functions]

        def resolve(f: Closure) -> Closure:
            return walker.resolved(f, guess if f.program in programs else ())

        return walker.opaque(solve, *args, resolve=resolve)

    still = jax.tree.map(frozen, (problem, start, tools))
    attempt = partial(solved, Resolving(walker.policy), still)

    def again(state: tuple) -> tuple:
        rounds, _, guess = state
        better = [p.filled() for p in attempt(guess).z.leaves[: len(guess)]]
        return rounds + 1, _agree(guess, better), better

    first = [
        _own_direction(p, i) for i, p in enumerate(jax.tree.leaves(still[1], is_leaf=is_probe))
    ]
    going = lambda state: (state[0] < _ROUNDS) & ~state[1]
    _, agreed, guess = lax.while_loop(going, again, (0, False, first))
    walker.doubt(~agreed)
    return solved(walker, (problem, start, tools), guess)


def _own_direction(p: Probe, index: int) -> Probe:
    return Probe(p.value, scattered(p.value, index), jnp.zeros_like(p.value), p.value)


def _agree(old: list[Probe], new: list[Probe]) -> Any:
    """Equal pieces give equal slopes. One that is not finite is loud by itself."""
    same = lambda a, b: ((a.slope == b.slope) | ~jnp.isfinite(b.slope)).all()
    return jnp.array(list(map(same, old, new))).all()


VISITING[Solve] = _visited
PROBING[Solve] = _probed
