"""The jaxpr walker: what every pass knows of JAX's calls and control flow.

A pass is a subclass with a table of rules. Its *values* are arrays, or any pytree that boxes an
array with what the pass tracks beside it (a series, a probe, a blame).
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from fdiff._device.lanes import choose_by_lane
from fdiff._jaxpr.construct import Call, construct_p
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, closures_in, is_closure, stage
from fdiff._tracing.sites import equation_site

Value = Any


class Scan(NamedTuple):
    """`body` takes `consts`, `carry` and one slice of `xs`; it returns the carry, then slices."""

    body: Any
    consts: list[Value]
    carry: list[Value]
    xs: list[Value]
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, eqn: JaxprEqn, values: Sequence[Value]) -> "Scan":
        (n, carried), params = compat.scan_counts(eqn), eqn.params
        groups = list(values[:n]), list(values[n : n + carried]), list(values[n + carried :])
        return cls(params["jaxpr"], *groups, params["length"], params["reverse"], params["unroll"])


class While(NamedTuple):
    """`cond` and `body` each take their constants, then the carry."""

    cond: Any
    cond_consts: list[Value]
    body: Any
    body_consts: list[Value]
    carry: list[Value]

    @classmethod
    def of(cls, eqn: JaxprEqn, values: list[Value]) -> "While":
        params = eqn.params
        n, m = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return cls(params["cond_jaxpr"], values[:n], params["body_jaxpr"], values[n:m], values[m:])


# Primitive -> the method of `Walker` that handles it, and the parameter that holds its body.
_CALLS = {
    "jit": ("call", "jaxpr"),
    "closed_call": ("call", "call_jaxpr"),
    "eval_jaxpr": ("call", "call_jaxpr"),
    "remat2": ("remat", "jaxpr"),
    "custom_jvp_call": ("custom", "call_jaxpr"),
    "custom_vjp_call": ("custom", "call_jaxpr"),
}
_ENTERED = {"jit", "closed_call", "eval_jaxpr", "remat2", "scan", "while", "cond", construct_p.name}
# Calls to the host that return values.
CALLBACKS = frozenset({"io_callback", "pure_callback"})
_ELEMENTWISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy cos cosh
    cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma ge gt igamma igammac
    imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul
    name ne neg nextafter not one_minus_square or polygamma pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n sign sin sinh sinpi sqrt square sub tan
    tanh tanpi xor zeta"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def is_entered(eqn: JaxprEqn) -> bool:
    """Whether a `Rewriter` walks the jaxprs inside this equation."""
    # A `cond` that chooses by platform must stay one: its other branches may not lower.
    return eqn.primitive.name in _ENTERED and eqn.params.get("branches_platforms") is None


def has_custom_rule(eqn: JaxprEqn) -> bool:
    return _CALLS.get(eqn.primitive.name, ("",))[0] == "custom"


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply the equation's primitive to arrays."""
    with eqn.ctx.manager:
        outs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(outs) if eqn.primitive.multiple_results else [outs]


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """The code directly inside an equation, the closures of fdiff's constructs included."""
    if eqn.primitive is construct_p:
        args = eqn.params["call"].in_tree.unflatten(eqn.invars)
        return [closure.program.jaxpr for closure in closures_in(args)]
    if (body := compat.hidden_body(eqn)) is not None:
        return [compat.opened(body)[0]]
    return list(jaxprs_in_params(eqn.params))


def equations(jaxpr: Jaxpr, enter: Callable = lambda eqn: True) -> Iterator[JaxprEqn]:
    """Every equation, at any depth below those for which `enter(eqn)` holds."""
    pending, seen = [jaxpr], {id(jaxpr)}
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in inner_jaxprs(eqn) if enter(eqn) else ():
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def upstream(
    eqns: Sequence[JaxprEqn],
    outputs: Iterable[Any],
    passes: Callable = lambda eqn: True,
    reads: Callable = lambda eqn: False,
) -> list[JaxprEqn]:
    """The equations whose results reach `outputs`, or one that `reads`, through those that pass."""
    variables = lambda atoms: {x for x in atoms if not isinstance(x, Literal)}
    needed, found = variables(outputs), []
    for eqn in reversed(eqns):
        if live := not needed.isdisjoint(eqn.outvars):
            found.append(eqn)
        if (live and passes(eqn)) or reads(eqn):
            needed |= variables(eqn.invars)
    return found[::-1]


def body_of(eqn: JaxprEqn) -> Any:
    """The code inside a call, a checkpoint or a function with a custom rule; else `None`."""
    return eqn.params[_CALLS[eqn.primitive.name][1]] if eqn.primitive.name in _CALLS else None


def checkpointed(eqn: JaxprEqn, f: Callable) -> Callable:
    """`f` with the settings of this checkpoint."""
    prevent_cse = eqn.params["prevent_cse"] is not False
    return jax.checkpoint(f, prevent_cse=prevent_cse, policy=eqn.params["policy"])


def by_platform(eqn: JaxprEqn, branches: Sequence[Any], run: Callable) -> list[Value]:
    """A `cond` that chooses by platform, with `run(branch)` for each of these branches."""
    pairs = zip(branches, eqn.params["branches_platforms"])
    arms = {name: partial(run, branch) for branch, names in pairs for name in names or ["default"]}
    return lax.platform_dependent(**arms)


def contains(jaxpr: Jaxpr, names: Container[str]) -> bool:
    """Whether one of these primitives occurs, at any depth."""
    return any(eqn.primitive.name in names for eqn in equations(jaxpr))


def at_each(f: Callable, points: Any, code: Closure) -> Any:
    """`f` at all the points at once; or in turn if `code` has a callback, which may not batch."""
    serial = contains(code.program.jaxpr, CALLBACKS)
    return lax.map(f, points) if serial else jax.vmap(f)(points)


def holds(eqn: JaxprEqn, names: Container[str]) -> bool:
    """Whether one of these primitives occurs in the code inside an equation."""
    return any(contains(jaxpr, names) for jaxpr in inner_jaxprs(eqn))


class Walker:
    """Evaluates a jaxpr equation by equation. As it stands, it changes nothing.

    `rules[name](walker, eqn, *values)` returns an equation's output values as a list, and comes
    before the methods below. `state`, a pytree of arrays of fixed structure, is threaded through
    control flow, so that rules may read and replace it.
    """

    rules: ClassVar[Mapping[str, Callable[..., list[Value]]]] = {}

    def __init__(self) -> None:
        self.state: Any = None
        self.stack: list[JaxprEqn] = []

    @property
    def site(self) -> str:
        """The user's `file:line` for the current equation, or for the nearest call around it."""
        return next(filter(None, map(equation_site, reversed(self.stack))), "")

    def lift(self, constant: Any) -> Value:
        """The value of a constant array."""
        return constant

    def literal(self, literal: Literal) -> Value:
        return self.lift(literal.val)

    def plain(self, value: Value) -> Any:
        """The array in a value."""
        return value

    def settle(self, value: Value) -> Value:
        """`value` in the one pytree form that carries and branches of its type all take."""
        return value

    def default(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """An equation without a rule. A pass that tracks anything must override this."""
        return [self.lift(out) for out in bind(eqn, [self.plain(v) for v in values])]

    def run(self, jaxpr: Any, values: Sequence[Value]) -> list[Value]:
        """Evaluate an open or closed jaxpr."""
        jaxpr, consts = compat.opened(jaxpr)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self.lift, consts), *values]))
        read = lambda atom: self.literal(atom) if isinstance(atom, Literal) else env[atom]
        for eqn in jaxpr.eqns:
            self.stack.append(eqn)
            # What a pass emits keeps the user's line, so that passes can follow one another.
            located = next((e for e in reversed(self.stack) if equation_site(e)), eqn)
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            try:
                with source_info_util.user_context(located.source_info.traceback, name_stack=names):
                    env.update(zip(eqn.outvars, self.equation(eqn, [read(x) for x in eqn.invars])))
            finally:
                self.stack.pop()
        return [read(x) for x in jaxpr.outvars]

    def throughout(self, f: Closure, consts: Sequence[Value], argument: Value) -> list[Value]:
        """Evaluate a closure with one value for every argument."""
        jaxpr = f.program.jaxpr
        return self.run(jaxpr, [*consts, *[argument] * (len(jaxpr.invars) - len(consts))])

    def equation(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in self.rules:
            return self.rules[name](self, eqn, *values)
        if name in _CALLS:
            method, body = _CALLS[name]
            return getattr(self, method)(eqn, params[body], values)
        if name == "scan":
            return self.scan(eqn, Scan.of(eqn, values))
        if name == "while":
            return self.loop(eqn, While.of(eqn, values))
        if name == "cond" and is_entered(eqn):
            return self.cond(eqn, params["branches"], values[0], values[1:])
        if eqn.primitive is construct_p:
            return self.construct(eqn, params["call"], values)
        if (body := compat.hidden_body(eqn)) is not None:
            return self.hidden(eqn, body, values)
        return self.default(eqn, values)

    def call(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        """A `jit` is inlined."""
        return self.run(body, values)

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        """A function with a custom derivative stays whole. `self.call` would drop its rule."""
        return self.default(eqn, values)

    def hidden(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        """So does one in JAX's newer form, and a checkpoint in that form."""
        return self.default(eqn, values)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        return self.default(eqn, values)

    def remat(self, eqn: JaxprEqn, body: Any, values: list[Value]) -> list[Value]:
        inner = lambda state: self._from(state, body, values)
        self.state, outs = checkpointed(eqn, inner)(self.state)
        return outs

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[Value]:
        def step(carry: tuple, xs: list[Value]) -> tuple[tuple, list[Value]]:
            state, outs = self._from(carry[0], loop.body, [*loop.consts, *carry[1], *xs])
            return (state, outs[: len(loop.carry)]), outs[len(loop.carry) :]

        start = self.state, [self.settle(v) for v in loop.carry]
        xs = [self.settle(v) for v in loop.xs]
        (self.state, carry), ys = lax.scan(
            step, start, xs, loop.length, reverse=loop.reverse, unroll=loop.unroll
        )
        return carry + ys

    def loop(
        self, eqn: JaxprEqn, loop: While, while_loop: Callable = lax.while_loop
    ) -> list[Value]:
        def cond(carry: tuple) -> Any:
            _, (going,) = self._from(carry[0], loop.cond, [*loop.cond_consts, *carry[1]])
            return self.plain(going)

        body = lambda carry: self._from(carry[0], loop.body, [*loop.body_consts, *carry[1]])
        start = self.state, [self.settle(v) for v in loop.carry]
        if loop.cond.out_avals[0].shape:
            cond, body = self._by_lane(cond, body)
        self.state, outs = while_loop(cond, body, start)
        return outs

    def cond(
        self, eqn: JaxprEqn, branches: Sequence[Any], index: Value, values: list[Value]
    ) -> list[Value]:
        arms = [lambda state, b=b: self._from(state, b, values) for b in branches]
        self.state, outs = lax.switch(self.plain(index), arms, self.state)
        return outs

    def _from(self, state: Any, jaxpr: Any, values: list[Value]) -> tuple[Any, list[Value]]:
        outer, self.state = self.state, state
        outs = [self.settle(out) for out in self.run(jaxpr, values)]
        state, self.state = self.state, outer  # No tracer of the inner code stays behind.
        return state, outs

    @staticmethod
    def _by_lane(cond: Callable, body: Callable) -> tuple[Callable, Callable]:
        """A `while` under `vmap` has a predicate for each lane, and keeps the finished lanes."""

        def step(carry: tuple) -> tuple:
            going = cond(carry)
            state, outs = body(carry)
            return state, choose_by_lane(going, outs, carry[1])

        return lambda carry: cond(carry).any(), step


class Flags(Walker):
    """A pass that runs nothing. Its values are booleans or sets, which `default` spreads."""

    def lift(self, constant: Any) -> Any:
        return False

    def remat(self, eqn: JaxprEqn, body: Any, values: list[bool]) -> list[bool]:
        return self.run(body, values)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[bool]:
        return self.repeated(loop.body, loop.consts, loop.carry, loop.xs)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[bool]:
        return self.repeated(loop.body, loop.body_consts, loop.carry)

    def cond(
        self, eqn: JaxprEqn, branches: Sequence[Any], index: bool, values: list[bool]
    ) -> list[bool]:
        return [reduce(or_, outs) for outs in zip(*(self.run(arm, values) for arm in branches))]

    def repeated(
        self, body: Any, consts: Sequence[bool], carry: list[bool], xs: Sequence[bool] = ()
    ) -> list[bool]:
        """The outputs of a loop's body, with each carried value that moves at any step."""
        while True:
            outs = self.run(body, [*consts, *carry, *xs])
            reached = list(map(or_, carry, outs))
            if reached == carry:
                return carry + outs[len(carry) :]
            carry = reached


class Rewriter(Walker):
    """A pass over plain arrays that also rewrites the functions inside fdiff's constructs."""

    def rewritten(self, f: Closure) -> Closure:
        def through(*args: Any) -> Any:
            outs = self.run(f.program.jaxpr, [*f.consts, *jax.tree.leaves(args)])
            return f.program.out_tree.unflatten(outs)

        return stage(through, *f.parameters)

    def arguments(self, call: Call, leaves: Sequence[Any]) -> tuple:
        """One lane's arguments of a construct, with its closures rewritten."""
        rewrite = lambda node: self.rewritten(node) if is_closure(node) else node
        return jax.tree.map(rewrite, call.in_tree.unflatten(leaves), is_leaf=is_closure)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Value]) -> list[Value]:
        apply = lambda leaves: call.construct(*self.arguments(call, leaves))
        return jax.tree.leaves(call.per_lane(apply, values))
