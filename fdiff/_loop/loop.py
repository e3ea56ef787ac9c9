"""`while_loop`: the checks on its arguments, and the construct that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._loop.counted import pushed
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.construct import Construct
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import Frame, PyTree, is_array, split

State = TypeVar("State")


def while_loop(cond: Callable[[State], Any], body: Callable[[State], State], init: State) -> State:
    """Apply `body` to the state, from `init`, for as long as `cond` holds; return the last state.

    It is `jax.lax.while_loop` with reverse mode too, to any order and with no bound on the steps.

    >>> power = lambda p: while_loop(lambda x: x < 100, lambda x: p * x, 1.0)
    >>> float(power(2.0)), float(jax.grad(power)(2.0))
    (128.0, 448.0)

    The derivative is that of the steps taken: their number is held fixed. `body` must keep the
    state's structure, shapes and dtypes. Derivatives run it again, so it must be deterministic.
    """
    for name, f in (("cond", cond), ("body", body)):
        if not callable(f):
            raise TypeError(f"while_loop: {name} must be a function, not {type(f).__name__}")
    carry, frame = split(init, is_array)
    with restated("while_loop"):
        step, carry = _staged_body(body, carry, frame)
        going = stage(lambda carry: _predicate(cond(frame.fill(carry))), carry)
    return frame.fill(Loop(site=call_site())(going, step, carry))


@dataclass(frozen=True)
class Loop(Construct):
    """`(cond, body, carry) -> carry`, for a list of arrays that both closures take whole."""

    def run(self, cond: Closure, body: Closure, carry: list[Any]) -> list[Any]:
        return lax.while_loop(lambda x: cond(x), lambda x: body(x), carry)

    def result(self, cond: Closure, body: Closure, carry: list[Any]) -> list[Any]:
        return body.result

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        # Derivatives take the count from the value's own run. Were they to test `cond` again, in
        # code that the compiler rounds differently, they might stop at another step.
        cond, body, carry = args
        counting = [jnp.zeros((), int), *carry]

        def value(body: Callable) -> tuple[Any, list[Any]]:
            going = stage(lambda x: cond(x[1:]), counting)
            steps, *out = self(going, stage(lambda x: [x[0] + 1, *body(x[1:])], counting), counting)
            return steps, out

        return pushed(self.site, value, (body, carry), tangents[1:])


def _predicate(going: Any) -> Any:
    if not is_array(going) or jnp.shape(going) or jnp.result_type(going) != bool:
        raise TypeError(f"while_loop: cond must return one boolean, not {_describe(going)}")
    return going


def _staged_body(body: Callable, carry: list[Any], frame: Frame) -> tuple[Closure, list[Any]]:
    """The body on the state's arrays, and those arrays: a Python scalar takes the body's dtype."""
    while True:
        step = stage(lambda carry: _arrays(body(frame.fill(carry)), frame), carry)
        widened = list(map(_widened, carry, step.result))
        if all(new is old for new, old in zip(widened, carry)):
            break
        carry = widened
    places = [place for place, taken in enumerate(frame.taken) if taken]
    for place, old, new in zip(places, map(jax.typeof, carry), step.result):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"while_loop: body must keep the state's shapes and dtypes, but "
                f"{_name(frame, place)} goes in as {old.str_short()} and comes out as "
                f"{jax.core.ShapedArray(new.shape, new.dtype).str_short()}"
            )
    return step, carry


def _widened(start: Any, result: jax.ShapeDtypeStruct) -> Any:
    aval = jax.typeof(start)
    if not aval.weak_type or not jnp.issubdtype(result.dtype, jnp.number):
        return start
    dtype = jnp.result_type(start, result)
    return start if dtype == aval.dtype else jnp.asarray(start, dtype)


def _arrays(state: PyTree, frame: Frame) -> list[Any]:
    """The arrays of a new state, which must be like the first in all else."""
    leaves, tree = jax.tree.flatten(state)
    if tree != frame.tree:
        raise TypeError(
            f"while_loop: body must keep the state's structure {frame.tree}, but returned {tree}"
        )
    rest = iter(frame.rest)
    for place, (leaf, taken) in enumerate(zip(leaves, frame.taken)):
        if is_array(leaf) != taken or not (taken or leaf is (old := next(rest)) or leaf == old):
            raise TypeError(
                f"while_loop: only numbers and arrays can change, but body makes "
                f"{_name(frame, place)} {_describe(leaf)}"
            )
    return frame.pick(state)


def _name(frame: Frame, place: int) -> str:
    numbered = frame.tree.unflatten(range(frame.tree.num_leaves))
    return "state" + jax.tree_util.keystr(jax.tree.leaves_with_path(numbered)[place][0])


def _describe(x: Any) -> str:
    return jax.typeof(x).str_short() if is_array(x) else repr(x)
