"""`while_loop`: the checks on its arguments, and the construct that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._compile import Construct
from fdiff._device.mesh import vary, varying
from fdiff._jaxpr import checks
from fdiff._loop.counted import next_count, pushed
from fdiff._tracing.closures import Closure, stage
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
        going, step, carry = _staged(cond, body, carry, frame)
    _check_types(carry, step.result, frame)
    loop = Loop(site=call_site())
    checks.show(loop.run, going, step, carry)
    return frame.fill(loop(*checks.unchecked((going, step)), carry))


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
        counting = [vary(jnp.zeros((), int), varying(cond.result)), *carry]

        def value(body: Callable) -> tuple[Any, list[Any]]:
            going = stage(lambda x: cond(x[1:]), counting)
            step = stage(lambda x: [next_count(x[0]), *body(x[1:])], counting)
            steps, *out = self(going, step, counting)
            return steps, out

        return pushed(self.site, value, (body, carry), tangents[1:])


def _predicate(going: Any) -> Any:
    if not is_array(going) or jnp.shape(going) or jnp.result_type(going) != jnp.bool_:
        raise TypeError(f"while_loop: cond must return one boolean, not {_describe(going)}")
    return going


def _staged(cond: Callable, body: Callable, carry: list, frame: Frame) -> tuple[Any, Any, list]:
    """`cond` and `body` on the state's arrays, and those arrays in the types that they keep."""

    def advance(carry: list[Any]) -> list[Any]:
        arrays = _arrays(body(frame.fill(carry)), frame)
        return [vary(new, varying(old)) for new, old in zip(arrays, carry)]

    while True:
        step = stage(advance, carry)
        going = stage(lambda carry: _predicate(cond(frame.fill(carry))), carry)
        axes = varying(going.result)
        widened = [vary(_widened(x, y), axes | varying(y)) for x, y in zip(carry, step.result)]
        if all(new is old for new, old in zip(widened, carry)):
            return going, step, carry
        carry = widened


def _widened(start: Any, result: jax.ShapeDtypeStruct) -> Any:
    """A Python scalar takes the dtype that the body gives it."""
    aval = jax.typeof(start)
    if aval.dtype == result.dtype or not aval.weak_type:
        return start
    dtype = jnp.result_type(start, result)
    return start if dtype == aval.dtype else jnp.asarray(start, dtype)


def _check_types(carry: list[Any], results: list[Any], frame: Frame) -> None:
    places = [place for place, taken in enumerate(frame.taken) if taken]
    for place, old, new in zip(places, map(jax.typeof, carry), map(jax.typeof, results)):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                "while_loop: body must keep the state's shapes and dtypes, but "
                f"{_name(frame, place)} goes in as {old.str_short()} and comes out as "
                f"{new.str_short()}"
            )


def _arrays(state: PyTree, frame: Frame) -> list[Any]:
    """The arrays of a new state, which must be like the first in all else."""
    leaves, tree = jax.tree.flatten(state)
    if tree != frame.tree:
        raise TypeError(
            f"while_loop: body must keep the state's structure {frame.tree}, but returned {tree}"
        )
    rest = iter(frame.rest)
    for place, (leaf, taken) in enumerate(zip(leaves, frame.taken)):
        kept = is_array(leaf) if taken else not is_array(leaf) and next(rest) == leaf
        if not kept:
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
