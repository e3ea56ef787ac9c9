"""The derivatives of a loop, once the number of its steps is known.

Four constructs are closed under both modes, so every order needs no others:

    Repeat        x <- forward(x), some number of times
    Sweep         visits those states last to first, with  a, term <- backward(x, a)
    RepeatTangent is a Repeat over pairs (x, dx), and transposes to a Sweep
    SweepTangent  is a Sweep over pairs, and transposes to a Sweep and a Repeat

No rule differentiates the checkpointing itself, so memory does not multiply from order to order.
States are flat lists. In a tangent construct, the closures take the perturbed values that they had
closed over as a first argument, `params`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._compile import Construct
from fdiff._errors import NotDifferentiableError
from fdiff._loop.checkpoints import sweep
from fdiff._loop.custom import forward_half, has_reverse_rule, is_linear
from fdiff._loop.zeros import filled, flat, only, pull, support
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import PyTree, perturbed, push

_MOST_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Repeat(Construct):
    """`(steps, forward, x) -> x`."""

    def run(self, steps: Any, forward: Closure, x: list[Any]) -> list[Any]:
        return lax.fori_loop(jnp.zeros_like(steps), steps, lambda _, x: forward(x), x)

    def result(self, steps: Any, forward: Closure, x: list[Any]) -> list[Any]:
        return forward.result

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        steps, forward, x = args
        value = lambda forward: (steps, self(steps, stage(forward, x), x))
        return pushed(self.site, value, (forward, x), tangents[1:])


def pushed(site: str, value: Callable, args: tuple, tangents: tuple) -> tuple[list, list]:
    """A loop's result and its tangent. `args` are the body and the first state.

    `value(body)` runs the loop, and returns the number of steps and the result.
    """
    (body, x), (dbody, dx) = args, tangents
    params, dparams, frame = perturbed(body, dbody)
    forward = stage(lambda params, x: frame.fill(params)(x), params, x)
    dx = _tangent_support(forward, params, dparams, x, dx)
    steps, out = value(forward_half(forward, params, dx))
    if all(d is None for d in dx):
        return out, dx
    dout = RepeatTangent(site=site)(steps, forward, params, x, (dparams, dx))
    if steps.dtype == jnp.int32:
        lost = steps == _MOST_STEPS
        dout = jax.tree.map(lambda d: d * jnp.where(lost, jnp.nan, 1).astype(d.dtype), dout)
    return out, dout


def next_count(steps: Any) -> Any:
    """One more. A 32-bit count sticks at its limit, where the derivative becomes NaN."""
    return jnp.minimum(steps, _MOST_STEPS - 1) + 1 if steps.dtype == jnp.int32 else steps + 1


@dataclass(frozen=True)
class Sweep(Construct):
    """`(steps, forward, backward, x, a) -> (a, sum of the terms)`."""

    # Whether `backward` is linear in `a`, as it is unless a user's own rule is not.
    linear: bool = True

    def run(self, steps: Any, forward: Closure, backward: Closure, x: list, a: list) -> PyTree:
        return sweep(steps, forward, backward, x, a)

    def result(self, steps: Any, forward: Closure, backward: Closure, x: list, a: list) -> PyTree:
        return backward.result

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        steps, forward, backward, x, a = args
        params, dparams, frame = perturbed((forward, backward), tangents[1:3])
        forward = stage(lambda params, x: frame.fill(params)[0](x), params, x)
        backward = stage(lambda params, x, a: frame.fill(params)[1](x, a), params, x, a)
        dx = _tangent_support(forward, params, dparams, x, tangents[3])
        directions = dparams, dx, filled(tangents[4], a)
        tangent = SweepTangent(self.linear, site=self.site)
        return self(*args), tangent(steps, forward, backward, params, x, a, directions)

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        _require_linear(self)
        steps, forward, backward, x, a = args
        start = [*x, *cotangent[0]]
        both = stage(partial(_with_dual, forward, backward, a, cotangent[1]), start)
        return Repeat(site=self.site)(steps, both, start)[len(x) :]


@dataclass(frozen=True)
class _Tangent(Construct):
    """Linear in its last argument. Every output is one of another construct, run on pairs."""

    differentiates: ClassVar[int] = 1

    def on_pairs(self, apply: Callable, *args: Any) -> PyTree:
        """The outputs, where `apply(construct, *its_arguments)` runs the other construct."""
        raise NotImplementedError

    def run(self, *args: Any) -> PyTree:
        return self.on_pairs(lambda construct, *args: construct.run(*args), *args)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        bound = partial(self.on_pairs, lambda construct, *args: construct(*args))
        return push(bound, args, tangents)


@dataclass(frozen=True)
class RepeatTangent(_Tangent):
    """`(steps, forward, params, x, (dparams, dx)) -> dx`."""

    takes_none: ClassVar[bool] = True

    def on_pairs(self, apply: Callable, *args: Any) -> PyTree:
        steps, forward, params, x, (dparams, dx) = args
        pairs, tree = flat((x, dx))
        both = stage(partial(_paired, forward, params, dparams, tree), pairs)
        return tree.unflatten(apply(Repeat(site=self.site), steps, both, pairs))[1]

    def result(self, steps: Any, forward: Closure, params: list, x: list, linear: tuple) -> PyTree:
        return only(forward.result, linear[1])

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        steps, forward, params, x, (dparams, dx) = args

        def back(x: list[Any], nothing: list[Any], b: list[Any]) -> tuple[list, list, list]:
            term, b = pull(forward, (params, x), (dparams, dx), b)[1]
            return nothing, b, term

        half, doubted = forward_half(forward, params, dx), has_reverse_rule(forward)
        return _pulled_back(self.site, doubted, steps, half, back, (x, [], cotangent), dx)


@dataclass(frozen=True)
class SweepTangent(_Tangent):
    """`(steps, forward, backward, params, x, a, (dparams, dx, da)) -> (da, dsum)`."""

    linear: bool = True

    def on_pairs(self, apply: Callable, *args: Any) -> PyTree:
        steps, forward, backward, params, x, a, (dparams, dx, da) = args
        pairs, tree = flat((x, dx))

        def back(pairs: list[Any], adjoints: list[Any]) -> tuple[list[Any], list[Any]]:
            (x, dx), n = tree.unflatten(pairs), len(a)
            out, dout = push(backward, (params, x, adjoints[:n]), (dparams, dx, adjoints[n:]))
            return [*out[0], *dout[0]], dout[1]

        both = stage(partial(_paired, forward, params, dparams, tree), pairs)
        closures = both, stage(back, pairs, [*a, *da])
        fused = Sweep(self.linear, site=self.site)
        adjoints, total = apply(fused, steps, *closures, pairs, [*a, *da])
        return adjoints[len(a) :], total

    def result(self, steps: Any, forward: Closure, backward: Closure, *rest: Any) -> PyTree:
        return backward.result

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        _require_linear(self)
        # The cotangent of `a` travels forwards beside `x`, and that of `x` backwards beside `a`.
        steps, forward, backward, params, x, a, (dparams, dx, _) = args
        n, (dual, weights) = len(x), cotangent
        start = [*x, *dual]
        closures = partial(forward, params), partial(backward, params)
        both = stage(partial(_with_dual, *closures, a, weights), start)

        def back(state: list[Any], a: list[Any], b: list[Any]) -> tuple[list, list, list]:
            point, wanted = (params, state[:n]), (dparams, dx)
            out, direct = pull(lambda *xs: backward(*xs, a), point, wanted, (state[n:], weights))
            term, b = jax.tree.map(jnp.add, direct, pull(forward, point, wanted, b)[1])
            return out[0], b, term

        pulled = _pulled_back(self.site, False, steps, both, back, (start, a, [None] * n), dx)
        return *pulled, Repeat(site=self.site)(steps, both, start)[n:]


def _tangent_support(forward: Closure, params: list, dparams: list, x: list, dx: list) -> list[Any]:
    linear = lambda x, dparams, dx: push(forward, (params, x), (dparams, dx))[1]
    return support(linear, x, dparams, dx, x)


def _paired(forward: Closure, params: list, dparams: list, tree: Any, pairs: list) -> list[Any]:
    """One step of the state and its tangent, which `tree` flattens to `pairs`."""
    x, dx = tree.unflatten(pairs)
    y, dy = push(forward, (params, x), (dparams, dx))
    return jax.tree.leaves((y, only(dy, dx)))


def _with_dual(forward: Callable, backward: Callable, a: list, weights: list, state: list) -> list:
    """One step of the state, followed in `state` by the cotangent of a sweep's `a`."""
    n = len(state) - len(a)
    # `backward` is linear in `a`, so its slope is the same at zero as at the `a` of this step.
    zero = [jnp.zeros_like(entry) for entry in a]
    _, (dual,) = pull(partial(backward, state[:n]), (zero,), (zero,), (state[n:], weights))
    return [*forward(state[:n]), *dual]


def _pulled_back(
    site: str, doubted: bool, steps: Any, forward: Callable, back: Callable, start: tuple, dx: list
) -> tuple[list[Any], list[Any]]:
    """The sum of the terms and the last `b`, by a `Sweep` of `a, b, term <- back(x, a, b)`.

    `start` is the first `x` and the last step's `a` and `b`. `b` is a cotangent of `dx`, with
    `None` for its zeros. If `doubted`, `back` may not be linear.
    """
    x, a, b = start
    b = support(lambda *xs: back(*xs)[1], x, a, b, dx)
    adjoints, tree = flat((a, b))

    def backward(x: list[Any], adjoints: list[Any]) -> tuple[list[Any], list[Any]]:
        a, earlier, term = back(x, *tree.unflatten(adjoints))
        return jax.tree.leaves((a, only(earlier, b))), term

    closures = stage(forward, x), stage(backward, x, adjoints)
    linear = not doubted or is_linear(closures[1])
    adjoints, total = Sweep(linear, site=site)(steps, *closures, x, adjoints)
    return total, filled(tree.unflatten(adjoints)[1], dx)


def _require_linear(construct: Sweep | SweepTangent) -> None:
    if not construct.linear:
        raise NotDifferentiableError(
            f"while_loop at {construct.site} cannot take reverse mode twice: the backward half of "
            "a custom_vjp rule in its body is not linear, or JAX cannot transpose it.\n"
            "Take the outer derivative in forward mode."
        )
