"""A second search, along Newton's path, for when the first has gone astray.

The first search lowers the norm of the residuals. That is quick, but it crawls along a narrow
valley, and may trade a weak equation for a strong one and land on a plateau. On Newton's path all
residuals shrink in proportion, however the equations are scaled or combined. It
ends where the Jacobian is singular, which the first search can pass; so it comes second.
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
from fdiff._solve.verdict import judge

# The most by which the point that Newton's step aims at may move, as a share of that step.
TURN = 0.5
# A search that fails with a relative error above this has gone astray, rather than met rounding.
_ASTRAY = 0.01
# A path of more steps than this mostly leads to infinity.
_LONGEST = 300


def turn(old: Point, model: Model, new: Point, there: Model) -> Array:
    """How far a step has left the path; infinite where that has ended."""
    unit = model.unit + abs(model.step)
    unit += old.x.map(lambda x: x == 0).where(there.unit + abs(there.step), 0)
    moved = ((new.x + there.step - old.x - model.step) / unit).largest()
    return jnp.where(there.singular | ~there.convex, jnp.inf, moved / (model.step / unit).largest())


def retried(search: Callable, task: Task, blank: Outcome) -> Outcome:
    """Both searches in one loop, so that `f` is compiled once. The first failure stands unless the
    second finds a regular solution, and for a fit a better one.

    `search(task, steps)` goes on counting from `steps`, and returns an outcome and its value.
    """

    def attempt(state: tuple) -> tuple:
        _, second, first, least = state
        most = jnp.where(
            second, jnp.minimum(task.max_steps, first.steps + _LONGEST), task.max_steps
        )
        end, value = search(replace(task, on_path=second, max_steps=most), first.steps)
        status, regular, accuracy = judge(end.evidence, task.tolerance)
        lost = (status != Status.CONVERGED) & (end.evidence.singular | ~(accuracy < _ASTRAY))
        again = ~second & task.retries & lost & (end.steps > 0) & (end.steps < task.max_steps)
        kept = once(~second | regular & ((value <= least) | (not task.minimise)), end.steps)
        return again, again, choose(kept, end, first._replace(steps=end.steps)), value

    no = jnp.zeros((), bool)
    return iterate(lambda state: state[0], attempt, (~no, no, blank, blank.residual))[2]
