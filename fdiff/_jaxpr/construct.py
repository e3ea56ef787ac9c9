"""The one JAX primitive behind solves, loops, integrations and black boxes.

A `custom_jvp` would not do: it hides the user's function from jaxpr passes, cannot be transposed
by a rule of its own, and JAX 0.10 drops it inside `scan` at second order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching
from jax.ref import AbstractRef

from fdiff._device.lanes import read
from fdiff._device.matmul import Matmul
from fdiff._device.mesh import mesh_of, placed, vmap_axes
from fdiff._errors import FdiffError
from fdiff._tracing.closures import closures_in, stage
from fdiff._tracing.trees import PyTree, flatten, push

construct_p = Primitive("fdiff")
construct_p.multiple_results = True
_MANY_LANES = 1000
# How the primitives start whose lowering needs the devices, as a callback with a sharding does.
_NEED_DEVICES = "custom_partitioning", "dot_product_attention", "inspect_sharding", "scaled_matmul"


@dataclass(frozen=True)
class Construct:
    """An operation with rules of its own. Calling an instance applies it to pytrees of arrays.

    Subclasses are frozen dataclasses whose fields are the static settings, compared by value:
    equal constructs share compiled code. Users' functions go in the arguments, as `Closure`s, where
    passes find them; a pass may replace a closure by one with other leaves. The methods see one
    lane of a `vmap`, and must close over nothing that is traced.
    """

    site: str = field(default="", compare=False, kw_only=True)
    # Whether an eager call raises its failure. If not, only `checked` does.
    raises: bool = field(default=True, kw_only=True)
    # The precision of products where it was made. It holds again wherever its code is traced.
    matmul: Matmul = field(default_factory=Matmul.in_force, kw_only=True)
    # How many times `run` differentiates its closures; the compile cache compares custom rules
    # to that depth.
    differentiates: ClassVar[int] = 0
    # Whether `transpose` takes `None` for a leaf's zero cotangent, in place of an array of zeros.
    takes_none: ClassVar[bool] = False
    # Whether an eager call outside `vmap` is compiled. If not, `run` sees concrete values.
    compiled: ClassVar[bool] = True
    # Whether on a CPU a nest is faster for one lane after another, as one kernel, than batched.
    lanes_in_turn: ClassVar[bool] = False
    # Whether `run` may use 64-bit numbers whatever JAX's setting. Its operands and outputs may not.
    double: ClassVar[bool] = False

    def run(self, *args: Any) -> PyTree:
        """The outputs, by JAX operations. Only the default `jvp` ever differentiates this."""
        raise NotImplementedError

    def for_lanes(self, count: int) -> "Construct":
        """The construct whose `run` gives the same results fastest in so many lanes of `vmap`."""
        return self

    def is_nest(self, *args: Any) -> bool:
        """Whether it is a loop around other loops that gains from being one kernel on a CPU."""
        return False

    def result(self, *args: Any) -> PyTree:
        """Things with the `shape` and `dtype` of the outputs. Override to save a trace of `run`."""
        return stage(self.run, *args).result

    def jvp(self, args: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        """The outputs and their tangents. On both sides, `None` is a leaf's zero tangent."""
        return push(self.run, args, tangents)

    def transpose(self, args: tuple, cotangent: PyTree) -> PyTree:
        """If linear in its last argument (given here as zeros): that argument's cotangent."""
        raise NotImplementedError(f"{type(self).__name__} is not linear")

    def failed(self, args: tuple, outs: PyTree) -> Any:
        """Whether the outputs were made NaN to signal a failure, as a traceable boolean."""
        return False

    @property
    def can_fail(self) -> bool:
        return type(self).failed is not Construct.failed

    def uncertainty(self, outs: PyTree) -> PyTree:
        """The typical errors of the outputs, in all lanes; `None` for one that is only rounded."""
        return None

    def truncation(self, args: tuple, outs: PyTree) -> PyTree:
        """Likewise for one lane, the further errors that its tolerance allows."""
        return None

    def witness(self, args: tuple, outs: PyTree) -> PyTree:
        """Its closures' values at the points that determine the outputs, as against mere trials."""
        return None

    def error(self, args: tuple, outs: PyTree) -> Exception | None:
        """What to raise for a failure, from concrete values; `None` if it proves to be none."""
        raise NotImplementedError

    @contextmanager
    def held(self) -> Iterator[None]:
        """JAX's settings while its code is traced. The user's functions had the user's."""
        with (
            self.matmul.held(),
            jax.enable_x64(self.double or jax.enable_x64.value),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield

    def __call__(self, *args: Any) -> PyTree:
        for closure in closures_in(args):
            if names := vmap_axes(closure.program.jaxpr):
                raise FdiffError(
                    f"the function given at {self.site} has a collective over the vmap axis "
                    f"{names.pop()!r}, but each lane runs it on its own.\nCompute the collective "
                    "before the call and close over its result, or treat the lanes as one problem."
                )
        leaves, in_tree = flatten(args)
        with self.held():
            outs, out_tree = flatten(self.result(*args))
        shapes = tuple((tuple(out.shape), out.dtype) for out in outs)
        call = Call(self, in_tree, out_tree, shapes)
        return out_tree.unflatten(call.bind(*leaves))


@dataclass(frozen=True)
class Call:
    """The primitive's parameter: a construct, and how its flat operands are laid out."""

    construct: Construct
    in_tree: Any
    out_tree: Any
    shapes: tuple
    # One entry for each enclosing vmap, innermost first: which operands have its leading axis.
    lanes: tuple[tuple[bool, ...], ...] = ()

    def __hash__(self) -> int:
        # A tree's hash leaves out its closures' code, and JAX's caches would compare every call.
        args = self.in_tree.unflatten(range(self.in_tree.num_leaves))
        return hash((self.construct, self.lanes, *(f.program for f in closures_in(args))))

    def bind(self, *operands: Any) -> list[Any]:
        """JAX offers the devices only if it finds code that needs them among the parameters."""
        code = (f.program.jaxpr for f in closures_in(self.in_tree.unflatten(operands)))
        shown = tuple(filter(_needs_devices, code))
        return construct_p.bind(*operands, call=self, **({"shown": shown} if shown else {}))

    def per_lane(self, f: Callable, *operands: Sequence[Any], outs: tuple = ()) -> Any:
        """Map `f` over the lanes. It takes one flat list for each list of `operands`.

        An entry of such a list may be `None`, or any pytree whose leaves have the operand's lanes.
        After those it takes each of `outs`, pytrees that have every lane, as the outputs do.
        """
        for batched in self.lanes:
            axes = [0 if b else None for b in batched]
            f = jax.vmap(f, in_axes=(axes,) * len(operands) + (0,) * len(outs))
        with self.construct.held():
            return f(*map(list, operands), *outs)

    def widths(self, shapes: Iterable[tuple]) -> list[int]:
        """The number of lanes of each `vmap`, outermost first, from the operands' shapes."""
        shapes, widths = list(shapes), []
        for batched in reversed(self.lanes):
            widths.append(shapes[batched.index(True)][0])
            shapes = [shape[b:] for shape, b in zip(shapes, batched)]
        return widths

    def for_lanes(self, operands: Sequence[Any]) -> Construct:
        # A symbolic number of lanes is taken for many.
        widths = self.widths(map(jnp.shape, operands))
        count = math.prod(n if isinstance(n, int) else _MANY_LANES for n in widths)
        return self.construct.for_lanes(count)

    def run(self, *operands: Any) -> list[Any]:
        with mesh_of(operands):
            construct = self.for_lanes(operands)
            run = lambda leaves: construct.run(*self.in_tree.unflatten(leaves))
            return jax.tree.leaves(self.per_lane(run, placed(operands)))

    def run_in_turn(self, *operands: Any) -> list[Any]:
        """`run`, by a loop over the lanes."""
        if not self.lanes:
            return self.bind(*operands)
        inner, batched = replace(self, lanes=self.lanes[:-1]), self.lanes[-1]
        lane = lambda i: (read(x, i) if b else x for x, b in zip(operands, batched))
        indices = jnp.arange(self.widths(map(jnp.shape, operands))[0], dtype=jnp.int32)
        return lax.map(lambda i: inner.run_in_turn(*lane(i)), indices)

    def failed(self, operands: Sequence[Any], outs: Sequence[Any]) -> Any:
        """For each lane."""
        test = lambda xs, ys: jnp.asarray(self.construct.failed(*self.unflatten(xs, ys)))
        return self.per_lane(test, operands, outs=(list(outs),))

    def witness(self, operands: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        seen = lambda xs, ys: jax.tree.leaves(self.construct.witness(*self.unflatten(xs, ys)))
        return self.per_lane(seen, operands, outs=(list(outs),))

    def unflatten(self, operands: Sequence[Any], outs: Sequence[Any]) -> tuple[tuple, PyTree]:
        return self.in_tree.unflatten(operands), self.out_tree.unflatten(outs)

    def __repr__(self) -> str:
        return type(self.construct).__name__ + " per lane" * len(self.lanes)


def _needs_devices(jaxpr: Jaxpr) -> bool:
    return any(
        (name := eqn.primitive.name).startswith(_NEED_DEVICES)
        or (name.endswith("_callback") and eqn.params.get("sharding") is not None)
        or any(map(_needs_devices, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def is_construct(eqn: JaxprEqn, kinds: Any) -> bool:
    """Whether the equation applies a construct of one of these classes."""
    return eqn.primitive is construct_p and isinstance(eqn.params["call"].construct, kinds)


def is_reference(x: Any) -> bool:
    return isinstance(x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x), AbstractRef)


def _refuse_references(operands: Iterable[Any], call: Call) -> None:
    if any(map(is_reference, operands)):
        raise FdiffError(
            f"the function given at {call.construct.site} uses a mutable reference (jax.new_ref) "
            "from outside, but may be run any number of times.\nRead the reference before the call "
            "and close over its value; to write, return the value in the result."
        )


def _abstract_eval(*avals: Any, call: Call, **_: Any) -> tuple[list[Any], Any]:
    _refuse_references(avals, call)
    closures = closures_in(call.in_tree.unflatten(avals))
    effects = frozenset().union(*(closure.program.jaxpr.effects for closure in closures))
    if any(not aval.sharding.mesh.empty for aval in avals):
        # Only a trace tells how the outputs are spread over the mesh.
        return list(jax.make_jaxpr(call.run)(*avals).out_avals), effects
    sizes = call.widths(aval.shape for aval in avals)
    return [jax.core.ShapedArray((*sizes, *shape), dtype) for shape, dtype in call.shapes], effects


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: Call, **_: Any
) -> tuple[list, list]:
    def rule(leaves: list[Any], directions: list[Any]) -> list[list[Any]]:
        pair = call.construct.jvp(*map(call.in_tree.unflatten, (leaves, directions)))
        return list(map(call.out_tree.flatten_up_to, pair))

    _refuse_references(operands, call)
    absent = lambda t: type(t) is ad.Zero or jax.typeof(t).dtype == jax.dtypes.float0
    given = [None if absent(t) else t for t in tangents]
    if all(t is None for t in given):
        outs = call.bind(*operands)
        douts = [None] * len(outs)
    else:
        outs, douts = call.per_lane(rule, operands, given)
    zero = lambda out: ad.Zero(jax.typeof(out).to_tangent_aval())
    return outs, [zero(out) if d is None else d for out, d in zip(outs, douts)]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    first = len(operands) - call.in_tree.children()[-1].num_leaves
    assert not any(linear[:first]), f"{call} is linear in its last argument only"

    def rule(leaves: list[Any], cts: list[Any]) -> list[Any]:
        args = call.in_tree.unflatten(leaves)
        return jax.tree.leaves(call.construct.transpose(args, call.out_tree.unflatten(cts)))

    def summed(f: Callable, batched: tuple[bool, ...]) -> Callable:
        mapped = jax.vmap(f, in_axes=([0 if b else None for b in batched], 0))
        return lambda *xs: [ct if b else ct.sum(0) for ct, b in zip(mapped(*xs), batched[first:])]

    over_lanes: Callable = rule
    for batched in call.lanes:
        over_lanes = summed(over_lanes, batched)
    known = [ad.zeros_like_aval(x.aval) if lin else x for x, lin in zip(operands, linear)]
    zero = (lambda _: None) if call.construct.takes_none else ad.instantiate_zeros
    given = [zero(ct) if type(ct) is ad.Zero else ct for ct in cotangents]
    with call.construct.held():
        results = [None] * first + over_lanes(known, given)
    return [ct if lin else None for ct, lin in zip(results, linear)]


def _batch(
    mapped: Any, operands: Sequence[Any], axes: Sequence[Any], *, call: Call, **_: Any
) -> tuple[list, list]:
    if all(axis is None for axis in axes):
        return call.bind(*operands), [None] * len(call.shapes)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    lanes = (*call.lanes, tuple(axis is not None for axis in axes))
    call = Call(call.construct, call.in_tree, call.out_tree, call.shapes, lanes)
    outs = call.bind(*moved)
    return outs, [0] * len(outs)


# Evaluation and lowering are registered by `_compile`, which lies above this module.
construct_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[construct_p] = _jvp
ad.primitive_transposes[construct_p] = _transpose
batching.fancy_primitive_batchers[construct_p] = _batch
