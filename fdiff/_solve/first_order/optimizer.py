"""Any optax optimizer as a method."""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._device.mesh import iterate, vary, varying
from fdiff._linalg.vector import Vector
from fdiff._solve.job import Approach, Job
from fdiff._solve.problem import Problem, free
from fdiff._tracing.closures import Closure, stage


class Optimizer(NamedTuple):
    """An optimizer's two functions, traced, so that its settings may be traced or may change."""

    init: Closure
    update: Closure


def staged(
    optimizer: Any, problem: Problem, start: Vector, unpack: Callable, pack: Callable
) -> Optimizer:
    """The optimizer sees the user's own pytree, by `unpack`, so that masks and labels apply."""
    import optax  # Half a second, which solves by other methods need not pay.

    objective = lambda params: problem.objective(problem.box.clip(pack(params)))
    begin = lambda x: vary(optimizer.init(unpack(x)), varying(x))

    def update(x: Vector, gradient: Vector, value: Array, state: Any) -> tuple[Vector, Any]:
        params, slopes = unpack(x), unpack(gradient)
        extras = {"value": value, "grad": slopes, "value_fn": objective}
        extras["obj_fn"] = lambda params, *_, **__: objective(params)
        extras["grad_fn"] = lambda params, *_: jax.grad(objective)(params)
        updates, state = _with_extras(partial(optimizer.update, slopes, state, params), extras)
        return pack(optax.apply_updates(params, updates)), state

    init = stage(begin, start)
    is_given = problem.kind == "minimum"
    value = problem.f.result if is_given else jax.eval_shape(objective, unpack(start))
    return Optimizer(init, stage(update, start, start, value, init.result))


def _with_extras(update: Callable, extras: dict[str, Any]) -> Any:
    """Call `update` with as many of the keywords in `extras` as it accepts.

    Signatures do not help: a wrapper takes any keyword, and passes it to optimizers that may not.
    """
    errors = []
    for count in range(len(extras), -1, -1):
        for names in combinations(extras, count):
            try:
                return update(**{name: extras[name] for name in names})
            except TypeError as error:
                if not any(f"'{name}'" in str(error) for name in extras):
                    raise  # The error is the optimizer's own.
                errors.append(error)
    raise errors[0]


def optimize(job: Job, start: Vector) -> Approach:
    problem, optimizer = job.problem, job.tools.optimizer

    def advance(carry: tuple) -> tuple:
        x, state, before, slope_before, steps, _ = carry
        gradient, value = problem.evaluate(x)
        moved, state = optimizer.update(x, gradient, value, state)
        slope = free(problem.box.pressed(x, gradient), gradient, 0)
        job.report(steps, slope)
        # The curvature along the last step turns the gradient into a distance. It may be far above
        # the least curvature, hence the margin.
        step = (x - before).norm()
        distance = slope * (step / (slope - slope_before).norm())
        close = (step > 0) & ((distance / job.aim(x, start)).largest() <= 1e-2)
        settled = job.check & (steps > 0) & (close | (slope.largest() == 0))
        # A point where the function is not finite is kept only if the failure is to be reported.
        broken = ~(gradient.finite() & moved.finite())
        following = choose(settled | broken, x, problem.box.clip(moved))
        return following, state, x, slope, steps + 1, settled | broken

    first = start, optimizer.init(start), start, start.full(0), jnp.int32(0), jnp.zeros((), bool)
    x, _, _, _, steps, settled = iterate(lambda c: ~c[5] & (c[4] < job.max_steps), advance, first)
    return Approach(x, steps, settled)
