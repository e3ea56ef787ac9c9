"""A recorded evaluation, and a sweep back over it that marks what the result reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._device.lanes import choose_by_lane, spread
from fdiff._jaxpr.walker import Scan, Walker, While, bind, body_of, has_custom_rule, is_entered
from fdiff._tracing.closures import stage
from fdiff._tracing.trees import is_inexact
from fdiff.kinks import _flow as flow
from fdiff.kinks import _programs as programs
from fdiff.kinks._flow import Mask

Counts = dict[Hashable, Any]


@jax.tree_util.register_pytree_node_class
class Node:
    """An array, and the mask of its elements that move with the arguments."""

    def __init__(self, value: Any, moves: Mask = None) -> None:
        self.value, self.moves = value, moves

    def tree_flatten(self) -> tuple[tuple, bool]:
        return (self.value, None if self.moves is True else self.moves), self.moves is True

    @classmethod
    def tree_unflatten(cls, whole: bool, children: Sequence[Any]) -> "Node":
        return cls(children[0], True if whole else children[1])


@dataclass(eq=False)
class Step:
    """One equation as it was evaluated. `stack` holds the calls around it, then the equation."""

    stack: tuple[JaxprEqn, ...]
    ins: list[Node]
    outs: list[Node] = field(default_factory=list)
    # A scan's carries at the start of each turn, and what is read of them at its end.
    starts: Any = None
    read_carries: Any = None
    # What the result reads of `outs` and of `ins`.
    read: list[Mask] = field(default_factory=list)
    read_ins: list[Mask] = field(default_factory=list)

    @property
    def eqn(self) -> JaxprEqn:
        return self.stack[-1]


def arrays(tree: Any) -> Any:
    """A pytree of nodes as one of arrays."""
    return jax.tree.map(lambda node: node.value, tree, is_leaf=lambda x: isinstance(x, Node))


def values(nodes: Sequence[Node]) -> list[Any]:
    return [node.value for node in nodes]


def added(*counts: Counts) -> Counts:
    total: Counts = {}
    for key, count in (item for part in counts for item in part.items()):
        total[key] = total[key] + count if key in total else count
    return total


class Tape(Walker):
    """Records the steps outside control flow. Calls of `jit` are inlined."""

    def __init__(self, stack: Sequence[JaxprEqn] = ()) -> None:
        super().__init__()
        self.stack = list(stack)
        self.steps: list[Step] = []
        self._current: Step | None = None

    def lift(self, constant: Any) -> Node:
        return Node(constant)

    def plain(self, value: Node) -> Any:
        return value.value

    def settle(self, value: Node) -> Node:
        x = value.value
        return Node(x, flow.spelled(value.moves, x) if is_inexact(x) else None)

    def equation(self, eqn: JaxprEqn, ins: list[Node]) -> list[Node]:
        if search := programs.hidden_search(eqn):
            return self.run(search.program.jaxpr, [*map(Node, search.consts), *ins])
        if self._current or (eqn.primitive.name == "jit" and not programs.is_atomic(eqn)):
            return super().equation(eqn, ins)
        self._current = step = Step(tuple(self.stack), ins)
        # Fresh nodes, because a call may return one of its operands.
        step.outs = [Node(out.value, out.moves) for out in super().equation(eqn, ins)]
        self._current = None
        self.steps.append(step)
        return step.outs

    def default(self, eqn: JaxprEqn, ins: list[Node]) -> list[Node]:
        # An equation without results only prints, which a second evaluation must not repeat.
        outs = bind(eqn, values(ins)) if eqn.outvars else []
        moves = flow.forward(eqn, values(ins), outs, [node.moves for node in ins])
        return list(map(Node, outs, moves))

    def custom(self, eqn: JaxprEqn, body: Any, ins: list[Node]) -> list[Node]:
        return self.run(body, ins) if programs.is_rectifier(eqn) else self.default(eqn, ins)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Node]:
        def turn(carry: list[Node], xs: list[Node]) -> tuple[list[Node], tuple]:
            outs = self.run(loop.body, [*loop.consts, *carry, *xs])
            return [self.settle(v) for v in outs[: len(carry)]], (carry, outs[len(carry) :])

        start = [self.settle(v) for v in loop.carry]
        carry, (starts, ys) = lax.scan(
            turn, start, loop.xs, loop.length, reverse=loop.reverse, unroll=loop.unroll
        )
        if self._current and self._current.eqn is eqn:
            self._current.starts = starts
        return carry + ys


class Sweep:
    """Marks what the result reads. Subclasses `count` what they meet on the way."""

    def count(self, step: Step) -> Counts:
        return {}

    def operands(self, step: Step) -> list[Mask]:
        """What is read of the operands of a step with no code inside."""
        return flow.backward(step.eqn, values(step.ins), values(step.outs), step.read)

    def prepare(self, steps: list[Step]) -> None:
        """Look over the steps before going back."""

    def enters(self, step: Step) -> bool:
        return not programs.is_atomic(step.eqn)

    def record(
        self, jaxpr: Any, ins: Sequence[Node], read: Sequence[Mask], stack: Sequence[JaxprEqn] = ()
    ) -> tuple[list[Step], list[Node], list[Mask], Counts]:
        """The steps of `jaxpr`, its results, what is read of `ins`, and the counts."""
        tape = Tape(stack)
        outs = tape.run(jaxpr, ins)
        self.prepare(tape.steps)
        marks: dict[Node, Mask] = {}
        counts: Counts = {}

        def mark(nodes: Sequence[Node], masks: Sequence[Mask]) -> None:
            for node, mask in zip(nodes, masks):
                marks[node] = flow.union(marks.get(node), flow.fitted(mask, node.value))

        mark(outs, read)
        for step in reversed(tape.steps):
            step.read = [marks.get(node) for node in step.outs]
            if any(mask is not None for mask in step.read):
                step.read_ins, found = self._back(step)
                counts = added(counts, found)
                mark(step.ins, step.read_ins)
        return tape.steps, outs, [marks.get(node) for node in ins], counts

    def inside(self, step: Step, jaxpr: Any, ins: Sequence[Node], read: Sequence[Mask]) -> tuple:
        """What a jaxpr inside `step` reads of `ins`, and its counts."""
        return self.record(jaxpr, ins, read, step.stack)[2:]

    def _back(self, step: Step) -> tuple[list[Mask], Counts]:
        name, body = step.eqn.primitive.name, body_of(step.eqn)
        if body is not None:
            read, counts = self.inside(step, body, step.ins, step.read)
            if has_custom_rule(step.eqn) and not programs.is_rectifier(step.eqn):
                read = self._ruled(step, read)
            return read, counts if self.enters(step) else self.count(step)
        if name in ("scan", "cond", "while") and is_entered(step.eqn) and self.enters(step):
            return getattr(self, "_" + name)(step)
        return self.operands(step), self.count(step)

    def _ruled(self, step: Step, read: list[Mask]) -> list[Mask]:
        """A custom rule may read what its function does not, as a straight-through one does."""
        shapes = {jnp.shape(node.value) for node in (*step.ins, *step.outs)} - {()}
        floats = [is_inexact(node.value) for node in step.ins]
        if len(shapes) > 1:
            return [flow.anywhere(step.read) if f else mask for f, mask in zip(floats, read)]
        fit = lambda node: flow.union(*(flow.fitted(mask, node.value) for mask in step.read))
        return [flow.union(mask, fit(node)) for mask, node in zip(read, step.ins)]

    def _scan(self, step: Step) -> tuple[list[Mask], Counts]:
        loop = Scan.of(step.eqn, step.ins)
        n, m = len(loop.consts), len(loop.consts) + len(loop.carry)
        spell = lambda masks, nodes: [flow.spelled(k, v.value) for k, v in zip(masks, nodes)]
        later = step.read[m - n :]
        # Masks that are the same in every turn stay out of the loop.
        varying = [mask if flow.is_dynamic(mask) else None for mask in later]

        def turn(carry: tuple, xs: tuple) -> tuple[tuple, tuple]:
            (read_consts, read_carry), (starts, slices, masks) = carry, xs
            ins = [*loop.consts, *starts, *slices]
            read = [*read_carry, *(k if flow.is_dynamic(k) else s for k, s in zip(masks, later))]
            found, counts = self.inside(step, loop.body, ins, read)
            found = spell(found, ins)
            so_far = [a | b for a, b in zip(read_consts, found[:n])]
            keys[:] = counts
            return (so_far, found[n:m]), (found[m:], read_carry, list(counts.values()))

        keys: list[Hashable] = []
        start = spell([None] * n, loop.consts), spell(step.read, loop.carry)
        (consts, carry), (xs, step.read_carries, counts) = lax.scan(
            turn, start, (step.starts, loop.xs, varying), loop.length, reverse=not loop.reverse
        )
        return [*consts, *carry, *xs], {key: c.sum(dtype=c.dtype) for key, c in zip(keys, counts)}

    def _cond(self, step: Step) -> tuple[list[Mask], Counts]:
        index, *ins = step.ins

        def arm(branch: Any) -> tuple[list[Any], Counts]:
            read, counts = self.inside(step, branch, ins, step.read)
            return [flow.spelled(mask, node.value) for mask, node in zip(read, ins)], counts

        arms = [stage(lambda b=b: arm(b)) for b in step.eqn.params["branches"]]
        zeros = {key: jnp.int32(0) for arm in arms for key in arm.result[1]}
        padded = lambda arm: lambda: ((out := arm())[0], zeros | out[1])
        read, counts = lax.switch(index.value, list(map(padded, arms)))
        return [flow.anywhere(step.read), *read], counts

    def _while(self, step: Step) -> tuple[list[Mask], Counts]:
        """A loop of unknown length cannot be swept back, so all that it carries counts as read."""
        read = flow.anywhere(step.read)
        return [read] * len(step.ins), self.along(step, While.of(step.eqn, step.ins), read)

    def along(self, step: Step, loop: While, read: Mask) -> Counts:
        """The counts along the path of a loop."""
        settle = lambda nodes: list(map(Tape().settle, nodes))

        def test(carry: list[Node], lanes: Mask) -> tuple[Any, Counts]:
            ins = [*loop.cond_consts, *carry]
            _, (going,), _, counts = self.record(
                loop.cond, ins, [flow.both(read, lanes)], step.stack
            )
            return going.value, counts

        def turn(carry: list[Node], going: Any) -> tuple[list[Node], Any, Counts]:
            # Under `vmap` there is a test for each lane, and finished lanes stay as they are.
            masks = [flow.both(read, spread(going, v.value) if going.ndim else True) for v in carry]
            _, outs, _, counts = self.record(
                loop.body, [*loop.body_consts, *carry], masks, step.stack
            )
            outs = settle(outs)
            if going.ndim:
                outs = choose_by_lane(going, outs, carry)
            still, tested = test(outs, going if going.ndim else True)
            return outs, still, added(counts, tested)

        start = settle(loop.carry)
        going, first = test(start, True)
        body = stage(turn, start, going)
        zeros = {key: jnp.int32(0) for key in body.result[2]}

        def accumulate(state: tuple) -> tuple:
            carry, going, counts = body(*state[:2])
            return settle(carry), going, added(state[2], counts)

        total = lax.while_loop(lambda state: jnp.any(state[1]), accumulate, (start, going, zeros))
        return added(first, total[2])
