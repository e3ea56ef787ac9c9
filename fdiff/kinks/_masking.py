"""Keeps discarded branches out of reverse mode, where a zero times their NaN would be NaN.

Each operation gets its operands without sensitivity wherever the result does not read it. Dropping
every product with a zero cotangent instead would spoil second derivatives, and hide real poles.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import construct_p, is_construct
from fdiff._jaxpr.walker import Scan, bind, body_of, checkpointed, equations, holds, is_entered
from fdiff._tracing.closures import Closure, pruned
from fdiff._tracing.trees import is_inexact
from fdiff.kinks import _flow as flow
from fdiff.kinks import _programs as programs
from fdiff.kinks._flow import Mask
from fdiff.kinks._markers import Graft, graft
from fdiff.kinks._programs import frozen
from fdiff.kinks._steps import WHERE
from fdiff.kinks._tape import Node, Step, Sweep, values

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_HARMLESS = (programs.STRUCTURAL | programs.ADDITIVE) | {"select_n", "convert_element_type"}


def masked(f: Closure) -> list[Any]:
    """Call `f`, which takes no arguments and returns a list."""
    jaxpr = f.program.jaxpr
    if not any(_is_where(eqn) or eqn.primitive.name in programs.STEEP for eqn in equations(jaxpr)):
        return f()
    return pruned(lambda: _Masking().run(jaxpr, f.consts, [True] * len(jaxpr.outvars)))()


def _is_where(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "select_n" and WHERE in str(eqn.source_info.name_stack)


def _shielded(x: Any, read: Mask) -> Any:
    return jnp.where(read, x, frozen(x)) if flow.is_dynamic(read) and is_inexact(x) else x


class _Masking(Sweep):
    def __init__(self) -> None:
        # The arrays that come from a steep operation, with no matrix product in between.
        self.steep: set[Node] = set()

    def prepare(self, steps: list[Step]) -> None:
        for step in steps:
            name = step.eqn.primitive.name
            inner = holds(step.eqn, programs.STEEP)
            passed = name not in _PRODUCTS and not self.steep.isdisjoint(step.ins)
            if name in programs.STEEP or inner or passed:
                self.steep.update(step.outs)

    def enters(self, step: Step) -> bool:
        if step.eqn.primitive.name == "while":
            return False  # Only forward mode passes through it.
        return any(map(flow.is_dynamic, step.read)) or holds(step.eqn, {"select_n"})

    def operands(self, step: Step) -> list[Mask]:
        eqn = step.eqn
        if is_construct(eqn, Graft):
            return [None, step.read[0]]
        if eqn.primitive.name == "select_n" and not _is_where(eqn):
            # A maximum hides no NaN, only infinite slopes. Without those, masks are wasted time.
            exact, loose = super().operands(step), step.read[0]
            return [k if node in self.steep else loose for k, node in zip(exact, step.ins)]
        if not any(map(flow.is_dynamic, step.read)) and eqn.primitive.name in programs.STRUCTURAL:
            return [True] * len(step.ins)
        return super().operands(step)

    def run(self, jaxpr: Any, operands: Sequence[Any], read: Sequence[Mask]) -> list[Any]:
        """Evaluate `jaxpr`, of whose results only `read` matters."""
        steps, outs, _, _ = self.record(jaxpr, list(map(Node, operands)), read)
        replaced: dict[Node, Any] = {}
        current = lambda nodes: [replaced.get(node, node.value) for node in nodes]
        for step in steps:
            stale = step.eqn.effects or any(node in replaced for node in step.ins)
            results = self._guarded(step, current(step.ins)) if step.read_ins else None
            if results is None and stale:
                results = bind(step.eqn, current(step.ins))
            # The masks were made from the recorded predicates, so those stay.
            replaced.update((n, y) for n, y in zip(step.outs, results or ()) if is_inexact(y))
        return current(outs)

    def _guarded(self, step: Step, xs: list[Any]) -> list[Any] | None:
        """The step's results with its unread parts cut off, or `None` if it has none."""
        eqn, name = step.eqn, step.eqn.primitive.name
        if name in ("scan", "cond", "remat2") and is_entered(eqn):
            return getattr(self, "_masked_" + name)(step, xs) if self.enters(step) else None
        if (
            name in _HARMLESS
            or is_construct(eqn, Graft)
            or not any(map(flow.is_dynamic, step.read))
        ):
            return None
        if not any(is_inexact(node.value) for node in step.outs) or name == "stop_gradient":
            return None
        if flow.is_elementwise(eqn):
            shape = jnp.shape(step.outs[0].value)
            return bind(eqn, [_shielded(jnp.broadcast_to(x, shape), step.read[0]) for x in xs])
        if name in _PRODUCTS:
            # Unread data would reach the other factor's derivative.
            clean = lambda x, read: jnp.where(read, x, 0) if flow.is_dynamic(read) else x
            (carrier,) = bind(eqn, list(map(clean, xs, step.read_ins)))
            return [graft(step.outs[0].value, carrier)]
        if eqn.primitive is construct_p:
            return self._masked_lanes(step, xs)
        return bind(eqn, list(map(_shielded, xs, step.read_ins)))

    def _masked_lanes(self, step: Step, xs: list[Any]) -> list[Any]:
        call = step.eqn.params["call"]

        def lane(leaves: list[Any], read: list[Any]) -> list[Any]:
            leaves = [_shielded(x, flow.anywhere(read)) for x in leaves]
            return jax.tree.leaves(call.construct(*call.in_tree.unflatten(leaves)))

        read = list(map(flow.spelled, step.read, values(step.outs)))
        return call.per_lane(lane, xs, outs=(read,))

    def _masked_scan(self, step: Step, xs: list[Any]) -> list[Any]:
        loop = Scan.of(step.eqn, xs)
        later = step.read[len(loop.carry) :]

        def turn(carry: list[Any], xs: tuple) -> tuple[list[Any], list[Any]]:
            slices, carried, masks = xs
            read = [*carried, *(k if flow.is_dynamic(k) else s for k, s in zip(masks, later))]
            outs = self.run(loop.body, [*loop.consts, *carry, *slices], read)
            return outs[: len(carry)], outs[len(carry) :]

        masks = step.read_carries, [mask if flow.is_dynamic(mask) else None for mask in later]
        carry, ys = lax.scan(
            turn, loop.carry, (loop.xs, *masks), loop.length, loop.reverse, loop.unroll
        )
        return carry + ys

    def _masked_cond(self, step: Step, xs: list[Any]) -> list[Any]:
        arms = [lambda b=b: self.run(b, xs[1:], step.read) for b in step.eqn.params["branches"]]
        return lax.switch(xs[0], arms)

    def _masked_remat2(self, step: Step, xs: list[Any]) -> list[Any]:
        return checkpointed(step.eqn, lambda *xs: self.run(body_of(step.eqn), xs, step.read))(*xs)
