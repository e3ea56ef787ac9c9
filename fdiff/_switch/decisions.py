"""Where a function of `(y, t)` switches: the discrete decisions in its code, found by reading it.

A decision is a *kink* if the function is sure to be continuous across it, and a *jump* otherwise.
Those in a `while`, a solve or a function with a custom rule are out of reach, and left to `guard`.
The same reading finds the arguments that `steep` watches.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import ELEMENTWISE, Scan, Walker, While, equations
from fdiff._switch.steep import KINK, SINGULAR, steep_operands
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage, struct
from fdiff._tracing.trees import is_inexact
from fdiff.kinks._programs import hidden_search, is_for_value

COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
COMPARISONS |= {"lt_to": operator.lt, "le_to": operator.le}
_WHOLE = {"sign", "floor", "ceil", "round"}
_JUMPS = {*COMPARISONS, *_WHOLE, "rem"}
_KINKS = {"max", "min", "abs", "relu"}
# The operations that the proof of continuity can evaluate.
_ARITHMETIC: dict[str, Callable] = COMPARISONS | {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
}
_POWERS = {"integer_pow", "pow", "square"}
_COPIES = {"convert_element_type", "broadcast_in_dim", "copy"}
# The proof expands expressions as trees, at a cost exponential in their depth, so that is capped.
_DEPTH = 8
# Bits for what a value depends on. `_SHIFTED`: the state with an offset added or compared.
# `_MIXED`: the state through a matrix product. `_OPAQUE`: an operation that is not `_ELEMENTARY`.
_TIME, _STATE, _SHIFTED, _MIXED, _OPAQUE = 1, 2, 4, 8, 16
# Operations that surely have a cheap forward derivative. The result of any other is opaque.
_STRUCTURAL = """broadcast_in_dim concatenate cond cumsum custom_jvp_call dot_general dynamic_slice
    dynamic_update_slice gather iota jit pad polynomial reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum reshape rev scan scatter scatter-add slice split squeeze stack
    stop_gradient tile transpose unstack"""
_SPECIAL = {"igamma", "igammac", "nextafter", "polygamma", "regularized_incomplete_beta", "zeta"}
_ELEMENTARY = ELEMENTWISE - _SPECIAL | set(_STRUCTURAL.split())
# An operation on more state-dependent elements than this may be part of a neural network or a
# discretised field, where some element switches in every step.
FEW = 32

# Identifies an equation together with the calls around it, as one jaxpr may have many callers.
Path = tuple[int, ...]


class Decision(NamedTuple):
    """A decision or a steep argument. `shape` starts with an axis for each enclosing `scan`.

    It `feeds` a level if a jump, or the result of an event's function, depends on it.
    """

    path: Path
    kind: str
    shape: tuple[int, ...]
    is_kink: bool
    follows_state: bool
    feeds: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_needless(self) -> bool:
        """Whether first derivatives can skip it. A kink that `feeds` may hide a crossing."""
        return self.is_kink and self.follows_state and not (self.feeds and self.size <= FEW)


def kind_of(eqn: Any) -> str | None:
    """The decision that an equation takes on real numbers, if any."""
    name = eqn.primitive.name
    if not eqn.invars or not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
        return None
    if name == "convert_element_type":
        return "trunc" if jnp.issubdtype(eqn.params["new_dtype"], jnp.integer) else None
    if name == "custom_jvp_call":
        inside = [e.primitive.name for e in equations(compat.opened(eqn.params["call_jaxpr"])[0])]
        named = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "relu"
        return "relu" if named and inside == ["jit", "max"] else None
    return name if name in _JUMPS | _KINKS else None


def is_elementary(jaxpr: Any) -> bool:
    return all(eqn.primitive.name in _ELEMENTARY for eqn in equations(jaxpr))


def has_elementary_rule(eqn: JaxprEqn) -> bool:
    """Whether it surely has a forward derivative, or is control flow that a walker enters."""
    if eqn.primitive.name == "custom_jvp_call":
        return is_elementary(compat.opened(eqn.params["call_jaxpr"])[0])
    return eqn.primitive.name in _ELEMENTARY


def _is_extremum(eqn: Any) -> bool:
    over_axes = eqn.primitive.name in ("reduce_max", "reduce_min", "argmax", "argmin")
    return over_axes and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating)


def _tournament(eqn: Any) -> Closure | None:
    """An extremum over axes, as rounds of decisions between neighbours."""
    name, axes, out = eqn.primitive.name, eqn.params["axes"], eqn.outvars[0].aval

    def winner(x: Array) -> list[Array]:
        x = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *out.shape)
        x = x if name.endswith("max") else -x
        index = lax.broadcasted_iota(np.int32, x.shape, 0)
        while (n := len(x)) > 1:
            pairs = lambda z, n=n: [lax.slice_in_dim(z, i, n - 1 + i, 2) for i in (0, 1)]
            (a, b), (i, j), rest = pairs(x), pairs(index), slice(n - n % 2, n)
            second = b > a if name.startswith("arg") else None
            best = jnp.maximum(a, b) if second is None else jnp.where(second, b, a)
            which = i if second is None else jnp.where(second, j, i)
            x, index = jnp.concatenate([best, x[rest]]), jnp.concatenate([which, index[rest]])
        found = index if name.startswith("arg") else x if name.endswith("max") else -x
        return [found[0].astype(out.dtype)]

    return stage(winner, struct(eqn.invars[0].aval)) if eqn.invars[0].aval.size else None


class Tracking(Walker):
    """A walker that knows its `path`, and expands `searchsorted` and extrema into comparisons."""

    def __init__(self, searches: dict[int, Closure | None]) -> None:
        super().__init__()
        self.searches = searches

    @property
    def path(self) -> Path:
        return tuple(map(id, self.stack))

    def equation(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        if is_for_value(eqn):  # Its switches move, although no derivative reads them.
            return values
        if id(eqn) not in self.searches:
            self.searches[id(eqn)] = _tournament(eqn) if _is_extremum(eqn) else hidden_search(eqn)
        if search := self.searches[id(eqn)]:
            return self.run(search.program.jaxpr, [*map(self.lift, search.consts), *values])
        return super().equation(eqn, values)


@dataclass(eq=False)
class _Term:
    """A value as an expression. `depends` has the bits from `_TIME` to `_OPAQUE`."""

    depends: int = 0
    name: str = ""
    operands: Sequence["_Term"] = ()
    number: float | None = None
    # Whether it is piecewise constant: it varies only through whole numbers, like a table's entry.
    stepped: bool = True
    # For an elementwise operation, its parameters. Equal ones give equal results on equal operands.
    params: tuple | None = None


class _Reader(Tracking):
    """Evaluates code on `_Term`s, and gathers its decisions."""

    def __init__(self, searches: dict[int, Closure | None]) -> None:
        super().__init__(searches)
        self.found: list[tuple[Path, str, tuple[int, ...], _Term]] = []
        self.steep: list[tuple[Path, str, tuple[int, ...], _Term]] = []
        self.users: dict[_Term, list[_Term]] = defaultdict(list)
        self.lengths: tuple[int, ...] = ()
        self.results: list[_Term] = []

    def lift(self, constant: Any) -> _Term:
        return _Term()

    def literal(self, literal: Any) -> _Term:
        real = not np.ndim(literal.val) and not jnp.iscomplexobj(literal.val)
        is_number = real and jnp.issubdtype(literal.aval.dtype, jnp.number)
        return _Term(number=float(literal.val) if is_number else None)

    def default(self, eqn: Any, values: list[_Term]) -> list[_Term]:
        name, kind, depends = eqn.primitive.name, kind_of(eqn), _union(values)
        depends = 0 if name == "stop_gradient" or not depends else depends
        depends |= _OPAQUE * bool(depends and name not in _ELEMENTARY)
        if depends & _STATE:
            shifts = name in ("add", "sub", *_KINKS, *COMPARISONS) and any(map(_is_offset, values))
            depends |= _SHIFTED * shifts | _MIXED * (name == "dot_general")
        stepped = not depends or all(value.stepped for value in values) or kind in _WHOLE
        flat = [stepped or not is_inexact(var.aval) for var in eqn.outvars]
        params = tuple(eqn.params.items()) if name in ELEMENTWISE else None
        outs = [_Term(depends, kind or name, values, stepped=x, params=params) for x in flat]
        for value in values:
            self.users[value] += outs
        reachable = not any(e.primitive.name == "custom_jvp_call" for e in self.stack[:-1])
        if kind and depends and reachable:
            self.found.append((self.path, kind, self.lengths + eqn.outvars[0].aval.shape, outs[0]))
        if (
            kind in (*_KINKS, *COMPARISONS)
            and depends & (_STATE | _OPAQUE) == _STATE
            and not stepped
        ):
            level = _Term(depends, operands=values)
            self.steep.append((self.path, KINK, self.lengths + eqn.outvars[0].aval.shape, level))
        for sort, i in steep_operands(eqn):
            term, atom = (outs[0], eqn.outvars[0]) if name == "pow" else (values[i], eqn.invars[i])
            if not values[i].stepped and term.depends < _OPAQUE:
                self.steep.append((self.path, sort, self.lengths + atom.aval.shape, term))
        return outs

    def custom(self, eqn: JaxprEqn, body: Any, values: list[_Term]) -> list[_Term]:
        entered = eqn.primitive.name == "custom_jvp_call" and not kind_of(eqn)
        return self.default(eqn, values + (self.run(body, values) if entered else []))

    def remat(self, eqn: JaxprEqn, body: Any, values: list[_Term]) -> list[_Term]:
        return self.call(eqn, body, values)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[_Term]:
        values, self.lengths = [*loop.consts, *loop.carry, *loop.xs], (*self.lengths, loop.length)
        depends = _union(values)
        depends |= _OPAQUE * bool(depends and not is_elementary(compat.opened(loop.body)[0]))
        carried = [_Term(depends, operands=values, stepped=not depends) for _ in loop.carry]
        slices = [_Term(x.depends, operands=[x], stepped=x.stepped) for x in loop.xs]
        outs = self.run(loop.body, [*loop.consts, *carried, *slices])
        self.lengths = self.lengths[:-1]
        return self.default(eqn, values + outs)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[_Term]:
        return self.default(eqn, [*loop.cond_consts, *loop.body_consts, *loop.carry])

    def cond(self, eqn: JaxprEqn, branches: Any, index: _Term, values: list[_Term]) -> list[_Term]:
        distinct = {id(branch): branch for branch in branches}.values()
        outs = [out for branch in distinct for out in self.run(branch, values)]
        return self.default(eqn, [index, *values, *outs])

    def is_continuous(self, comparison: _Term) -> bool:
        """Whether it only selects between values that agree where it flips, as in a leaky relu."""
        a, b = sorted(comparison.operands, key=lambda term: term.number is not None)
        at_tie = lambda term: _reduced(term, _DEPTH, (_reduced(a, _DEPTH), _reduced(b, _DEPTH)))

        def hides(flag: _Term, user: _Term) -> bool:
            others = [term for term in user.operands if term is not flag]
            if user.name == "convert_element_type":
                return all(hides(user, further) for further in self.users[user])
            if user.name == "select_n" and user.operands[0] is flag and len(others) == 2:
                return at_tie(others[0]) == at_tie(others[1])
            return user.name == "mul" and any(at_tie(term) == 0.0 for term in others)

        return all(hides(comparison, user) for user in self.users[comparison])


def _is_offset(term: _Term) -> bool:
    return not term.depends & _STATE and term.number != 0


def _is_watched(kind: str, shape: tuple[int, ...], term: _Term) -> bool:
    """Whether to watch a steep argument. In large state-dependent arrays, only some can be.

    Those of a neural network are left to error control, and so are quotients and kinks between two
    states: a flux limiter has thousands. That leaves exponentials, and thresholds such as contact.
    """
    if math.prod(shape) <= FEW or not term.depends & _STATE:
        return True
    sides = sum(bool(x.depends & _STATE) for x in term.operands)
    is_threshold = bool(term.depends & _SHIFTED) and sides == 1
    return not term.depends & _MIXED and (is_threshold if kind == KINK else kind != SINGULAR)


def _union(terms: Sequence[_Term]) -> int:
    return reduce(operator.or_, (term.depends for term in terms), 0)


def _upstream(terms: Sequence[_Term]) -> set[_Term]:
    found, fresh = set(terms), set(terms)
    while fresh := {x for term in fresh for x in term.operands} - found:
        found |= fresh
    return found


def _reduced(term: _Term, depth: int, tie: tuple[Hashable, Hashable] | None = None) -> Hashable:
    """A number or a canonical form for the term, taking the two sides of `tie` to be equal."""
    if term.number is not None:
        return term.number
    if tie and _reduced(term, _DEPTH) == tie[0]:
        return tie[1]
    if not depth or (term.params is None and term.name not in {*_COPIES, "select_n"}):
        return term
    if term.name == "broadcast_in_dim":  # A tie holds for one element, and this moves them.
        tie = None
    xs: list[Any] = [_reduced(x, depth - 1, tie) for x in term.operands]
    numbers = [isinstance(x, float) for x in xs]
    if term.name in _COPIES:
        return term if term.name == "broadcast_in_dim" and not numbers[0] else xs[0]
    if term.name == "select_n":
        return xs[1 + int(xs[0])] if numbers[0] and 0 <= xs[0] < len(xs) - 1 else ("select", *xs)
    if term.name == "div":
        return 0.0 if xs[0] == 0.0 and xs[1] != 0.0 else ("div", *xs)
    if term.name in _POWERS and xs[0] == 0.0 and _exponent(term, xs) >= 1:
        return 0.0
    if term.name not in _ARITHMETIC:
        return term.name, term.params, *xs
    if all(numbers):
        with np.errstate(all="ignore"):
            return float(_ARITHMETIC[term.name](*xs))
    if (term.name == "mul" and 0.0 in xs) or (term.name == "sub" and xs[0] == xs[1]):
        return 0.0
    return term.name, *xs


def _exponent(power: _Term, operands: list[Any]) -> float:
    """The exponent of one of the `_POWERS`, or NaN if it is not a known number."""
    exponent = operands[1] if power.name == "pow" else dict(power.params or ()).get("y", 1)
    return exponent if isinstance(exponent, int | float) else math.nan


def _read(f: Closure, searches: dict[int, Closure | None]) -> _Reader:
    reader, jaxpr = _Reader(searches), f.program.jaxpr
    notable = lambda e: kind_of(e) or _is_extremum(e) or "_prim" in e.params or steep_operands(e)
    if any(map(notable, equations(jaxpr))):
        depends = [0] * len(f.consts) + [_STATE, _TIME] + [0] * len(jaxpr.invars)
        terms = [_Term(d, stepped=not d) for d, _ in zip(depends, jaxpr.invars)]
        reader.results = reader.run(jaxpr, terms)
        for result in reader.results:
            reader.users[result].append(_Term())
    return reader


def continuity(f: Closure) -> tuple[bool, ...]:
    """For each comparison in `f(y, t, p)`, whether it is only a kink.

    The proof needs the values of constants, which the cache of eager calls later hides.
    """
    reader = _read(f, {})
    return tuple(reader.is_continuous(t) for _, kind, _, t in reader.found if kind in COMPARISONS)


def decisions(
    f: Closure, continuous: tuple[bool, ...], searches: dict[int, Closure | None], is_level: bool
) -> tuple[list[Decision], list[Decision]]:
    """The decisions of `f(y, t, p)` that depend on `y` or `t`, and its steep arguments that do.

    `continuous` is the `continuity` of `f`, and `is_level` says that `f` is an event's function.
    """
    reader = _read(f, searches)
    comparisons = [term for _, kind, _, term in reader.found if kind in COMPARISONS]
    # If a pass has rewritten the comparisons since, none is known to be a kink.
    kinks = dict(zip(comparisons, continuous)) if len(comparisons) == len(continuous) else {}
    is_kink = lambda term: term.name in _KINKS or kinks.get(term, False)
    jumps = [term for *_, term in reader.found if not is_kink(term)]
    feeding = _upstream(jumps + reader.results * is_level)

    def decision(path: Path, kind: str, shape: tuple[int, ...], term: _Term) -> Decision:
        follows_state = bool(term.depends & _STATE)
        return Decision(path, kind, shape, is_kink(term), follows_state, term in feeding)

    # The derivatives of `x / abs(x)` cancel to noise beside the switch.
    divides = lambda x: any(u.name == "div" and u.operands[1] is x for u in reader.users[x])
    own = [decision(*x) for x in reader.found if not (x[1] == "abs" and divides(x[3]))]
    return own, [decision(*x) for x in reader.steep if _is_watched(*x[1:])]
