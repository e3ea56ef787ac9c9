"""`find` and `ignore`: reports of the points without a derivative that an evaluation met."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import construct_p
from fdiff._matrix.local import Local
from fdiff._tracing.closures import Closure, closures_in, pruned, struct
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site, equation_site
from fdiff._tracing.trees import Frame, PyTree, is_concrete, is_inexact, is_real, promote, split
from fdiff.kinks import _flow as flow
from fdiff.kinks import _programs as programs
from fdiff.kinks._conditions import CONDITIONS, guarded
from fdiff.kinks._decisions import sole_decisions
from fdiff.kinks._flow import Mask
from fdiff.kinks._matrices import INSTEAD
from fdiff.kinks._nearby import is_probe
from fdiff.kinks._tape import Counts, Node, Step, Sweep, values

# Type of construct -> `rule(visit, construct, args, outs)`, which returns the sum (by `added`) of
# `visit(closure, *arguments)` over the evaluations that matter, for one lane. Leaves are `Node`s.
VISITING: dict[type, Callable[..., Counts]] = {}

_IGNORED = "fdiff.kinks.ignore"
# Their code is hidden, and may be the user's.
_OPAQUE = frozenset({"call_hi_primitive", "shard_map", "reduce", "reduce_window"})
_NAMES = {"remainder": "mod", "relu6": "relu"}
_FACTORED = {"eigvalsh": "eigh", "eigvals": "eig", "svdvals": "svd"}


class Kink(NamedTuple):
    """A place in the source, and how many array elements had no derivative there."""

    operation: str
    file: str
    line: int
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        kind = _FACTORED.get(self.operation, self.operation)
        advice = f"; use {INSTEAD[kind]}" if kind in INSTEAD else ""
        return f"{self.file}:{self.line}: {self.operation} ({self.count}){advice}"


class _Kinks(list[Kink]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no kinks"


def find(
    f: Callable, *, argnums: int | Sequence[int] | None = None
) -> Callable[..., Sequence[Kink]]:
    """A function that lists where an evaluation of `f` sat on a point without a derivative.

    >>> f = lambda x: jnp.sum(jnp.abs(x))
    >>> [(kink.operation, kink.count) for kink in find(f)(jnp.array([0.0, 1.0, 0.0]))]
    [('abs', 2)]

    Points that do not depend on the arguments `argnums` (by default, on any floating one) or cannot
    affect the result are left out. The arguments must be concrete. As with `jax.jit`, the returned
    function traces `f` once for each shape of arguments.
    """
    if not callable(f):
        raise TypeError(f"kinks.find: f must be callable, not {f!r}")
    chosen = (argnums,) if isinstance(argnums, int) else argnums
    if chosen is not None and not (
        isinstance(chosen, Sequence) and all(isinstance(i, int) for i in chosen)
    ):
        raise TypeError(f"kinks.find: argnums must be an integer or several, not {argnums!r}")
    compiled = jax.jit(partial(_census, f))

    def found(*args: Any, **kwargs: Any) -> Sequence[Kink]:
        leaves, frame = _moving(args, kwargs, chosen)
        with restated("kinks.find"):
            census = compiled(leaves, frame)
        if not is_concrete(census):
            raise TypeError(
                f"kinks.find at {call_site()} needs concrete values. Call it outermost, "
                "as in find(jax.jit(f)) or find(jax.vmap(f))."
            )
        return _report(census)

    return found


def ignore(f: Callable) -> Callable:
    """`f`, left out of the reports of `find`. Its values and derivatives stay as they are.

    >>> list(find(ignore(jnp.abs))(0.0))
    []
    """
    if not callable(f):
        raise TypeError(f"kinks.ignore: f must be callable, not {f!r}")

    @wraps(f, updated=())
    def ignored(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(_IGNORED):
            return f(*args, **kwargs)

    return ignored


def _moving(args: tuple, kwargs: dict, chosen: Sequence[int] | None) -> tuple[list[Any], Frame]:
    """The leaves that a derivative may be taken in, and the rest of `(args, kwargs)`."""
    if chosen is None:
        leaves, frame = split((args, kwargs))
        # Integers beside floats are sizes or labels; alone, they are the point.
        return (leaves, frame) if leaves else split((tuple(map(promote, args)), kwargs))
    if not all(-len(args) <= i < len(args) for i in chosen):
        raise TypeError(f"kinks.find: argnums is {chosen}, but there are {len(args)} arguments")
    picked = {i % len(args) for i in chosen}
    args = tuple(promote(x) if i in picked else x for i, x in enumerate(args))
    marks = tuple(jax.tree.map(lambda _, i=i: i in picked, x) for i, x in enumerate(args))
    wanted = iter(jax.tree.leaves((marks, jax.tree.map(lambda _: False, kwargs))))
    return split((args, kwargs), lambda leaf: next(wanted) and is_inexact(leaf))


@jax.tree_util.register_pytree_node_class
class _Census:
    """One count for each key, in one array."""

    def __init__(self, keys: tuple, counts: Any) -> None:
        self.keys, self.counts = keys, counts

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.counts,), self.keys

    @classmethod
    def tree_unflatten(cls, keys: tuple, children: tuple) -> "_Census":
        return cls(keys, *children)


def _census(f: Callable, leaves: list[Any], frame: Frame) -> _Census:
    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = frame.fill(leaves)
        return split(f(*args, **kwargs))[0]

    g = pruned(flat, *leaves)
    ins = [*map(Node, g.consts), *(Node(x, True) for x in leaves)]
    counts = _Reporting().record(g.program.jaxpr, ins, [True] * len(g.result))[3]
    paths = jax.tree.leaves_with_path(frame.blank().fill(leaves))
    for index, stack in sole_decisions(g, _ignores):
        (group, *path), _ = paths[index]
        name = ("args", "kwargs")[group.idx] + jax.tree_util.keystr(tuple(path))
        decision = stack[-1].primitive.name
        file, line, operation, _ = _key(stack, CONDITIONS.get(decision, [decision])[0])
        route = f"{name} reaches the result only through this {operation}"
        counts[file, line, route, ""] = sum(struct(out.aval).size for out in stack[-1].outvars)
    return _Census(tuple(counts), jnp.array(list(counts.values()), jnp.int32))


def _report(census: _Census) -> _Kinks:
    totals: dict[tuple, int] = {}
    for (file, line, operation, part), count in zip(
        census.keys, np.asarray(census.counts).tolist()
    ):
        # The parts of one of JAX's functions may all meet the same point.
        merge = max if part else int.__add__
        totals[file, line, operation] = merge(totals.get((file, line, operation), 0), count)
    return _Kinks(Kink(op, file, line, n) for (file, line, op), n in sorted(totals.items()) if n)


def _key(stack: Sequence[JaxprEqn], operation: str) -> tuple[str, int, str, str]:
    """The user's file and line, what they called there, and which part of it this is."""
    located = [i for i, eqn in enumerate(stack) if equation_site(eqn)]
    at = located[-1] if located else 0
    file, _, line = (equation_site(stack[at]) or call_site()).rpartition(":")
    line = line if file else "0"
    names = (programs.library_name(eqn) for eqn in stack[at:-1])
    called = next((name for name in names if name and not name.startswith("_")), "")
    part = stack[-1].primitive.name if called and operation not in ("max", "min") else ""
    return file, int(line), _NAMES.get(called, called) or operation, part


class _Finding(Sweep):
    def enters(self, step: Step) -> bool:
        return super().enters(step) and not _is_ignored(step)

    def operands(self, step: Step) -> list[Mask]:
        read = super().operands(step)
        if step.eqn.primitive.name != "mul":
            return read
        # A factor that is zero and stays zero masks the other.
        passes = lambda other: flow.union(other.moves, jnp.not_equal(other.value, 0))
        (a, b), (mask,) = step.ins, step.read
        if a.moves is None and b.moves is None:
            return read
        kept = lambda x, other: flow.both(mask, passes(other)) if x.moves is not None else mask
        return [flow.fitted(kept(a, b), a.value), flow.fitted(kept(b, a), b.value)]

    def count(self, step: Step) -> Counts:
        name = programs.library_name(step.eqn) or step.eqn.primitive.name
        moving = [node.value for node in step.ins if node.moves is not None]
        if not moving or _is_ignored(step):
            return {}
        if step.eqn.primitive is construct_p:
            return self._construct(step)
        if name in _OPAQUE:
            return _unexamined(step, name)
        applies = name == "abs" or name in INSTEAD or all(map(is_real, moving))
        if name not in CONDITIONS or not applies:
            return {}
        operation, test = CONDITIONS[name]
        marked = test(step)
        return {} if marked is None else {_key(step.stack, operation): _total(marked)}

    def visit(self, step: Step, read: Mask, f: Closure, *args: PyTree) -> Counts:
        """The counts of one evaluation of a closure. All leaves are `Node`s."""
        ins = [*f.consts, *jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Node))]
        jaxpr = f.program.jaxpr
        return self.inside(step, jaxpr, ins, [read] * len(jaxpr.outvars))[1]

    def _construct(self, step: Step) -> Counts:
        call = step.eqn.params["call"]
        if not closures_in(call.in_tree.unflatten(step.ins)):
            return {}
        if (rule := VISITING.get(type(call.construct))) is None:
            return _unexamined(step, type(call.construct).__name__.lower())

        def lane(ins: list[Node], outs: list[Node], read: list[Any]) -> Counts:
            args, results = call.in_tree.unflatten(ins), call.out_tree.unflatten(outs)
            return rule(Visitor(self, step, flow.anywhere(read)), call.construct, args, results)

        read = list(map(flow.spelled, step.read, values(step.outs)))
        counts = call.per_lane(lane, step.ins, outs=(step.outs, read))
        return {key: _total(count) for key, count in counts.items()}


class _Reporting(_Finding):
    """A guard has derivatives, but they are not those of the function that it guards."""

    def count(self, step: Step) -> Counts:
        if _is_ignored(step) or (held := guarded(step)) is None:
            return super().count(step)
        return super().count(step) | {(*_key(step.stack, "")[:2], "guard", ""): _total(held)}


class Visitor(NamedTuple):
    """What the rule of a construct counts with."""

    sweep: _Finding
    step: Step
    read: Mask

    def __call__(self, f: Closure, *args: PyTree) -> Counts:
        return self.sweep.visit(self.step, self.read, f, *args)

    def noted(self, operation: str, marked: Mask) -> Counts:
        """The counts of a kink of the construct's own."""
        marked = flow.both(self.read, marked)
        return {} if marked is None else {_key(self.step.stack, operation): _total(marked)}


def sits_on_kink(f: Closure, *args: PyTree) -> Any:
    """Whether this evaluation meets a kink, as a traced boolean. All leaves are `Probe`s."""
    ins = [Node(programs.frozen(p.value), p.moves or None) for p in f.consts]
    ins += [Node(programs.frozen(p.value), True) for p in jax.tree.leaves(args, is_leaf=is_probe)]
    jaxpr = f.program.jaxpr
    counts = _Finding().record(jaxpr, ins, [True] * len(jaxpr.outvars))[3]
    return sum(counts.values()) > 0


def _ignores(eqn: JaxprEqn) -> bool:
    return _IGNORED in str(eqn.source_info.name_stack) or programs.is_settled(eqn)


def _is_ignored(step: Step) -> bool:
    return any(map(_ignores, step.stack))


def _total(marked: Any) -> Any:
    return jnp.sum(marked, dtype=jnp.int32)


def _unexamined(step: Step, name: str) -> Counts:
    return {_key(step.stack, f"unexamined {name}"): _total(flow.anywhere(step.read))}


def _at_eigenvalues(visit: Visitor, local: Local, args: tuple, outs: Any) -> Counts:
    spectrum, moves = args[0].factors, flow.anywhere([args[0].matrix.moves])
    x = Node(spectrum.values.value, None if moves is None else True)
    return visit(spectrum.g, x, args[0].parameters)


VISITING[Local] = _at_eigenvalues
