"""Further searches from the start, for when the first has failed.

The first search lowers the norm of the residuals. That is quick, but it crawls along a narrow
valley, and may trade a weak equation for a strong one and land on a plateau. On Newton's path all
residuals shrink in proportion, however the equations are scaled or combined. It
ends where the Jacobian is singular, which the first search can pass; so it comes second.

Beside a curved family of solutions, Newton's step runs far along the family. The third search takes
the shortest steps that gain a share of the residual, which lead straight onto it.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from fdiff._device.fusion import once
from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._solve.methods.model import Model
from fdiff._solve.task import Outcome, Point, Task
from fdiff._solve.verdict import CONTRACTION, judge

# The most by which the point that Newton's step aims at may move, as a share of that step.
TURN = 0.5
# A search that fails with a relative error above this has gone astray, rather than met rounding.
_ASTRAY = 0.01
# A further search of more steps than this mostly leads to infinity.
_LONGEST = 300
_FIRST, _ON_PATH, _REGULARISED = range(3)


def turn(old: Point, model: Model, new: Point, there: Model) -> Array:
    """How far a step has left the path; infinite where that has ended."""
    unit = model.unit + abs(model.step)
    unit += old.x.map(lambda x: x == 0).where(there.unit + abs(there.step), 0)
    moved = ((new.x + there.step - old.x - model.step) / unit).largest()
    return jnp.where(there.singular | ~there.convex, jnp.inf, moved / (model.step / unit).largest())


def retried(search: Callable, task: Task, blank: Outcome) -> Outcome:
    """All searches in one loop, so that `f` is compiled once. The first failure stands unless a
    later search succeeds, for a fit with a lower value, and on the path at a regular solution.

    `search(task, steps)` goes on counting from `steps`, and returns an outcome and its value.
    """
    assert task.form is not None
    last = _REGULARISED if task.form.explicit and not task.is_fixed_point else _ON_PATH

    def attempt(state: tuple) -> tuple:
        kind, best, least = state
        first, regularised = kind == _FIRST, last == _REGULARISED and kind == _REGULARISED
        most = jnp.minimum(task.max_steps, jnp.where(first, task.max_steps, best.steps + _LONGEST))
        role = {"on_path": kind == _ON_PATH, "regularised": regularised, "max_steps": most}
        end, value = search(replace(task, **role), best.steps)
        status, regular, accuracy = judge(end.evidence, task.tolerance)
        converged = status == Status.CONVERGED
        better = (regular | regularised & converged) & ((value <= least) | (not task.minimise))
        kept = once(first | better, end.steps)
        astray = end.evidence.singular | ~(accuracy < _ASTRAY)
        lost = ~converged & (astray | ~(end.evidence.contraction <= CONTRACTION))
        again = jnp.where(first, task.retries & lost & (end.steps > 0), ~better)
        following = jnp.where(first & ~astray, _REGULARISED, kind + 1)
        following = jnp.where(again & (end.steps < task.max_steps), following, last + 1)
        return following, *choose(kept, (end, value), (best._replace(steps=end.steps), least))

    start = jnp.int32(_FIRST), blank, blank.residual
    return iterate(lambda state: state[0] <= last, attempt, start)[1]
