"""The user's own method, linear solve and preconditioner, as functions of `Vector`s."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from fdiff._device.callbacks import callback
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.posing import MAXIMA, Layout
from fdiff._solve.problem import Problem, free, masked
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import flatten, is_concrete


def stage_precondition(
    layout: Layout, inverse: Callable, x: Vector, symmetric: bool
) -> tuple[Closure, Closure]:
    """The preconditioner and its transpose, each as a traced function of `(x, r)`."""

    def apply(x: Vector, r: Vector) -> Vector:
        found = inverse(layout.unpack(x), layout.floats(r))
        try:
            return layout.pack(found)
        except (TypeError, ValueError) as error:
            message = f"{layout.name}: precondition must return a pytree like r. {error}"
            raise TypeError(message) from None

    plain = transposed = stage(apply, x, x)
    if not symmetric:
        # If JAX cannot transpose it, as with a host callback, it serves as its own transpose.
        with suppress(ValueError):
            transposed = stage(lambda x, r: jax.vjp(partial(plain, x), r * 0)[1](r)[0], x, x)
    return jax.tree.map(lax.stop_gradient, (plain, transposed))


def call_method(layout: Layout, method: Callable, problem: Problem, start: Vector) -> Vector:
    """The answer of a callable `(f, x0) -> x`. One that cannot be traced runs on the host."""
    name = layout.name

    def answer(f: Closure, start: Vector) -> Vector:
        def as_given(tree: Any) -> Any:
            x = layout.pack(tree)
            y = f(x)
            if name == "least_squares":
                return y.ravel()
            if problem.kind == "root":
                return layout.floats(x - y if name == "fixed_point" else y)
            return -y if name in MAXIMA else y

        found = method(as_given, layout.floats(start))
        try:
            return layout.pack(found)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name}: method must return a pytree like x0. {error}") from None

    args = jax.tree.map(lambda x: lax.stop_gradient(jnp.asarray(x)), (problem.f, start))
    try:
        with restated(name):
            return lax.stop_gradient(answer(*args))
    except UntraceableError:
        if is_concrete(args):
            return answer(*args)
        leaves, tree = flatten(args)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in start.leaves]
        on_host = lambda *leaves: list(answer(*tree.unflatten(leaves)).leaves)
        return Vector(sequential_vmap(lambda *xs: callback(on_host, shapes, *xs))(*leaves))


def stage_linear_solve(
    layout: Layout, linear_solve: Callable, problem: Problem, z: Vector, side: Vector | None
) -> tuple[Closure, Closure]:
    """`(z, side, b) -> x` by the user's solve, for the Jacobian and for its transpose."""

    def show(v: Vector) -> Any:
        x = layout.floats(problem.unknowns(v))
        return x if problem.is_plain else (x, v.leaves[len(layout.kept) :])

    def read(tree: Any) -> Vector:
        x, multipliers = (tree, ()) if problem.is_plain else tree
        return Vector((*layout.pack(x).leaves, *multipliers))

    def inverse(transposed: bool, z: Vector, side: Vector | None, b: Vector) -> Vector:
        r, jacobian, _ = problem.linearized(lambda z: (problem.condition(z, side), None), z)
        # The rows of held components are a multiple of the identity, of a size like the others'.
        scale = nonzero(lax.stop_gradient(r).largest())
        matvec = lambda v: free(side, masked(jacobian, side)(v), v * scale)
        apply = (lambda v: jax.linear_transpose(matvec, z)(v)[0]) if transposed else matvec
        return read(linear_solve(lambda tree: show(apply(read(tree))), show(b)))

    plain = stage(lambda *args: inverse(False, *args), z, side, z)
    if problem.is_symmetric:
        return plain, plain
    return plain, stage(lambda *args: inverse(True, *args), z, side, z)
