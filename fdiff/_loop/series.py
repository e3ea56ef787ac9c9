"""Taylor mode through loops: the same loop, on a state that holds the series."""

from functools import partial
from typing import Any

import jax

from fdiff._loop.counted import Repeat, RepeatTangent, Sweep, SweepTangent
from fdiff._loop.loop import Loop
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, flags, heads, leaves
from fdiff._taylor.reach import Reach
from fdiff._taylor.series import Value
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import PyTree


class _State:
    """The state that `step(*fixed, state)` carries, flattened to the arrays of its series."""

    def __init__(self, walker: Expansion, step: Closure, start: list, *fixed: list) -> None:
        self.walker = walker
        consts = flags([*step.consts, *leaves(fixed)])
        self.moving = Reach().repeated(step.program.jaxpr, consts, flags(start))
        self.series = walker.settled(start, self.moving)
        self.arrays, tree = jax.tree.flatten(self.series)
        self.unflatten = partial(jax.tree.unflatten, tree)

    def flatten(self, values: list[Value]) -> list[Any]:
        return jax.tree.leaves(self.walker.settled(values, self.moving))

    def stepped(self, step: Closure) -> Closure:
        advance = lambda x: self.flatten(self.walker.inlined(step, self.unflatten(x)))
        return stage(advance, self.arrays)


def _loop(walker: Expansion, loop: Loop, cond: Closure, body: Closure, carry: list) -> list:
    x = _State(walker, body, carry)
    going = stage(lambda arrays: heads(cond)(heads(x.unflatten(arrays))), x.arrays)
    return x.unflatten(loop(going, x.stepped(body), x.arrays))


def _repeat(walker: Expansion, repeat: Repeat, steps: Any, forward: Closure, start: list) -> list:
    x = _State(walker, forward, start)
    return x.unflatten(repeat(steps, x.stepped(forward), x.arrays))


def _sweep(walker: Expansion, sweep: Sweep, *args: Any) -> PyTree:
    steps, forward, backward, first, last = args
    x = _State(walker, forward, first)
    a = _State(walker, backward, last, x.series)
    term_trees = []

    def back(x_arrays: list[Any], a_arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        earlier, term = walker.inlined(backward, x.unflatten(x_arrays), a.unflatten(a_arrays))
        term_trees.append(jax.tree.structure(term))
        return a.flatten(earlier), jax.tree.leaves(term)

    closures = x.stepped(forward), stage(back, x.arrays, a.arrays)
    earliest, total = sweep(steps, *closures, x.arrays, a.arrays)
    return a.unflatten(earliest), jax.tree.unflatten(term_trees[0], total)


def _tangent(walker: Expansion, tangent: RepeatTangent | SweepTangent, *args: Any) -> PyTree:
    on_pairs = partial(tangent.on_pairs, lambda construct, *args: construct(*args))
    return walker.inlined(stage(on_pairs, *heads(args)), *args)


CONSTRUCTS.update(
    {Loop: _loop, Repeat: _repeat, Sweep: _sweep, RepeatTangent: _tangent, SweepTangent: _tangent}
)
