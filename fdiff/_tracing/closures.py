"""Python functions as pytrees: the code is a jaxpr, and all that it closes over are leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._tracing import compat
from fdiff._tracing.trees import Frame, PyTree, split


@dataclass(frozen=True, eq=False)
class Program:
    """The code of a closure. `jaxpr` takes the closed-over values, then the arguments' leaves."""

    jaxpr: Jaxpr
    in_tree: Any
    out_tree: Any

    @cached_property
    def closed(self) -> "Program":
        """For one from `code_of`: the same code, closed over its first argument again."""
        return replace(self, in_tree=self.in_tree.children()[1])


@jax.tree_util.register_pytree_node_class
class Closure:
    """A traced function. Being a pytree, it carries perturbations of any level into a rule."""

    def __init__(self, program: Program, consts: Sequence[Any]) -> None:
        self.program, self.consts = program, tuple(consts)

    def __call__(self, *args: PyTree) -> PyTree:
        leaves = self.program.in_tree.flatten_up_to(args)
        outs = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.consts, *leaves)
        return self.program.out_tree.unflatten(outs)

    @property
    def parameters(self) -> tuple:
        """The arguments that it was traced for, as `ShapeDtypeStruct`s."""
        invars = self.program.jaxpr.invars[len(self.consts) :]
        return self.program.in_tree.unflatten([struct(var.aval) for var in invars])

    @property
    def result(self) -> PyTree:
        """What it returns, as `ShapeDtypeStruct`s."""
        outvars = self.program.jaxpr.outvars
        return self.program.out_tree.unflatten([struct(var.aval) for var in outvars])

    def tree_flatten(self) -> tuple[tuple, Program]:
        return self.consts, self.program

    @classmethod
    def tree_unflatten(cls, program: Program, consts: Sequence[Any]) -> "Closure":
        return cls(program, consts)


def is_closure(node: object) -> bool:
    return isinstance(node, Closure)


def closures_in(tree: PyTree) -> list[Closure]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_closure) if is_closure(node)]


class _ClosedOver(NamedTuple):
    values: tuple


def code_of(tree: PyTree) -> list[Closure]:
    """Its closures, each as a function of what it closed over and of its arguments."""
    both = lambda f: jax.tree_util.treedef_tuple([jax.tree.structure(f.consts), f.program.in_tree])
    return [Closure(replace(f.program, in_tree=both(f)), ()) for f in closures_in(tree)]


def values_of(tree: PyTree) -> PyTree:
    """The tree without its code. A pass may give a closure other leaves, but leaves these be."""
    held = lambda node: _ClosedOver(node.consts) if is_closure(node) else node
    return jax.tree.map(held, tree, is_leaf=is_closure)


def with_code(code: list[Closure], values: PyTree) -> PyTree:
    """The tree from which `code_of` and `values_of` were taken."""
    functions, is_held = iter(code), lambda node: isinstance(node, _ClosedOver)

    def closed(f: Closure, node: _ClosedOver) -> Closure:
        return Closure(f.program.closed, (*f.consts, *node.values))

    fill = lambda node: closed(next(functions), node) if is_held(node) else node
    return jax.tree.map(fill, values, is_leaf=is_held)


def stage(f: Callable, *args: PyTree) -> Closure:
    """Trace `f` for arguments like `args`, whose leaves are arrays or `ShapeDtypeStruct`s."""
    # JAX caches traces by function identity; a fresh wrapper sees today's globals.
    traced, result = jax.make_jaxpr(lambda *xs: f(*xs), return_shape=True)(*args)
    jaxpr, consts = compat.opened(traced)
    jaxpr = compat.rebuilt(jaxpr, [*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
    return Closure(Program(jaxpr, jax.tree.structure(args), jax.tree.structure(result)), consts)


def stage_part(f: Callable, take: Callable[[Any], bool], *args: PyTree) -> tuple[Closure, Frame]:
    """`f` traced for the list of its result's leaves that satisfy `take`, and the result's rest."""
    frames = []

    def taken(*args: PyTree) -> list[Any]:
        leaves, frame = split(f(*args), take)
        frames.append(frame)
        return leaves

    return stage(taken, *args), frames[0]


def pruned(f: Callable, *args: PyTree) -> Closure:
    """`f` traced, without the equations that its results do not need."""
    closure = stage(f, *args)
    jaxpr, _ = dce_jaxpr(closure.program.jaxpr, True, instantiate=True)
    return Closure(replace(closure.program, jaxpr=jaxpr), closure.consts)


def struct(aval: Any) -> jax.ShapeDtypeStruct:
    """An abstract value in the form that tracing accepts, with its place on a device mesh."""
    if aval.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )
