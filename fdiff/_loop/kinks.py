"""The rules of `while_loop` for `kinks`: both follow the loop's own path."""

from typing import Any

import jax
import jax.numpy as jnp

from fdiff._jaxpr.walker import While
from fdiff._loop.loop import Loop
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff.kinks._find import VISITING, Visitor
from fdiff.kinks._masking import masked
from fdiff.kinks._nearby import Probe, is_probe
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import PROBING, Resolving
from fdiff.kinks._tape import Counts


def _visited(visit: Visitor, loop: Loop, args: tuple, outs: list) -> Counts:
    cond, body, carry = args
    path = While(cond.program.jaxpr, cond.consts, body.program.jaxpr, body.consts, carry)
    return visit.sweep.along(visit.step, path, visit.read)


def _probed(walker: Resolving, loop: Loop, cond: Closure, body: Closure, carry: list) -> list:
    """The slopes travel with the state, so that all steps share one nearby point."""
    if not walker.has_ties(body):
        return walker.opaque(loop, cond, body, carry)
    leaves, tree = jax.tree.flatten((walker.state, [p.filled() for p in carry]))
    start = list(map(jnp.asarray, leaves))

    def advance(leaves: list[Any]) -> list[Any]:
        walker.state, probes = jax.tree.unflatten(tree, leaves)
        outs = walker.run(body.program.jaxpr, [*body.consts, *probes])
        return jax.tree.leaves((walker.state, [p.filled() for p in outs]))

    def going(leaves: list[Any]) -> Any:
        still = lambda p: frozen(p.value)
        test, state = jax.tree.map(
            still, (cond, jax.tree.unflatten(tree, leaves)[1]), is_leaf=is_probe
        )
        return test(state)

    step = stage(lambda leaves: masked(pruned(lambda: advance(leaves))), start)
    ends: list[Probe]
    walker.state, ends = jax.tree.unflatten(tree, loop(stage(going, start), step, start))
    return ends


VISITING[Loop] = _visited
PROBING[Loop] = _probed
