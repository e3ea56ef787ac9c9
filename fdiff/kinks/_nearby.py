"""Evaluation at a point infinitesimally near the real one, where there are no ties.

Each array carries how it changes along a ray from the real point. Rules break ties with that, and
emit the smooth piece that they chose; the choice itself has no sensitivity.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import construct_p, is_construct
from fdiff._jaxpr.walker import Walker, bind, equations, holds, inner_jaxprs, upstream
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure
from fdiff._tracing.scattered import scattered
from fdiff._tracing.trees import is_inexact, push
from fdiff.kinks import _programs as programs
from fdiff.kinks._markers import Heading
from fdiff.kinks._programs import frozen

# A point at a finite distance could send these astray, or make them raise.
_FRAGILE = frozenset({"while", "pure_callback", construct_p.name})


class Probe(NamedTuple):
    """An array, and its first two derivatives along the ray; `None` if it cannot move.

    `far` is the value that the same smooth pieces give some way along the ray. Two arrays that
    agree there too are one function, such as `x` and `max(x, y)` where `x` is the larger.
    """

    value: Any
    slope: Any = None
    bend: Any = None
    far: Any = None

    @property
    def moves(self) -> bool:
        return self.slope is not None

    def filled(self) -> "Probe":
        if self.moves or not is_inexact(self.value):
            return self
        zeros = jnp.zeros_like(self.value)
        return Probe(self.value, zeros, zeros, frozen(self.value))


def is_probe(node: object) -> bool:
    return isinstance(node, Probe)


class Policy(NamedTuple):
    max: Any = "limit"
    abs: Any = "limit"
    sqrt: Any = "limit"
    where: str = "limit"


class Doubt(NamedTuple):
    """For each order, whether an undecided tie leaves the derivatives from there on unknown.

    `jumped` says whether a tie gave a value other than the real point's.
    """

    first: Any = False
    second: Any = False
    third: Any = False
    jumped: Any = False

    def merged(self, other: "Doubt") -> "Doubt":
        return Doubt(*(a if b is False else a | jnp.any(b) for a, b in zip(self, other)))


def difference(a: Any, b: Any) -> Any:
    """`a - b`, or zero if that is only rounding."""
    gap = jnp.subtract(a, b)
    eps = min(float(jnp.finfo(gap.dtype).eps), float(jnp.finfo(jnp.float32).eps))
    return jnp.where(abs(gap) < 4 * eps * (abs(a) + abs(b)), 0, gap)


class Nearby(Walker):
    """The pass, for smooth operations. `rules` holds those that can tie.

    With `directional`, the slopes are the result. Otherwise they only break ties, and `twice`
    says whether second derivatives are taken; if not, the compiler drops most bends.
    """

    # The primitives whose rules read slopes.
    deciding: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, policy: Policy, twice: Any = False, directional: bool = False) -> None:
        super().__init__()
        self.policy, self.twice, self.directional = policy, twice, directional
        self.state = Doubt()
        # What is known of `state` while tracing.
        self.may_doubt = self.may_jump = False
        self._differentiated: set[int] = set()
        self._probed: set[int] = set()
        # Kept alive, so that the ids of their equations stay theirs.
        self._searches: list[Closure] = []

    def doubt(self, first: Any, second: Any = False, third: Any = False) -> None:
        self.may_doubt = True
        self.state = self.state.merged(Doubt(first, second, third))

    def jump(self, where: Any) -> None:
        self.may_jump = True
        self.state = self.state.merged(Doubt(jumped=where))

    def lift(self, constant: Any) -> Probe:
        return Probe(constant)

    def plain(self, value: Probe) -> Any:
        return value.value

    def settle(self, value: Probe) -> Probe:
        return value.filled()

    def run(self, jaxpr: Any, values: Sequence[Probe]) -> list[Probe]:
        opened, _ = compat.opened(jaxpr)
        is_open = lambda eqn: eqn.primitive.name != "stop_gradient"
        self._differentiated.update(map(id, upstream(opened.eqns, opened.outvars, is_open)))
        wanted = opened.outvars if self.directional or self.stack else ()
        self._probed.update(map(id, upstream(opened.eqns, wanted, is_open, self._decides)))
        return super().run(jaxpr, values)

    def _decides(self, eqn: JaxprEqn) -> bool:
        inner = (e for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr))
        decides = lambda e: e.primitive.name in self.deciding or is_construct(e, Heading)
        return any(map(decides, (eqn, *inner)))

    def equation(self, eqn: JaxprEqn, values: list[Probe]) -> list[Probe]:
        if is_construct(eqn, Heading) and values[0].moves:
            # One nearby point serves this pass and those inside it, or their pieces would not fit.
            adopt = lambda probes: [frozen(channel) for channel in probes[0][1:]]
            return list(map(Probe, eqn.params["call"].per_lane(adopt, values)))
        is_constant = eqn.primitive.name == "stop_gradient" or programs.is_settled(eqn)
        if is_constant or id(eqn) not in self._differentiated:
            # As in `x + stop_gradient(round(x) - x)`: no derivative sees these ties.
            return [Probe(out) for out in bind(eqn, [v.value for v in values])]
        is_selection = eqn.primitive.name == "select_n"
        if not is_selection and not any(v.moves for v in values) and not inner_jaxprs(eqn):
            return [Probe(out) for out in bind(eqn, [v.value for v in values])]
        if search := programs.hidden_search(eqn):
            self._searches.append(search)
            return self.run(search.program.jaxpr, [*map(Probe, search.consts), *values])
        if programs.is_smooth_call(eqn):
            return self.default(eqn, values)
        return super().equation(eqn, values)

    def default(self, eqn: JaxprEqn, values: list[Probe]) -> list[Probe]:
        apply = lambda *xs: bind(eqn, xs)
        name = eqn.primitive.name
        if name in programs.STRUCTURAL or name in programs.ADDITIVE:
            return self.linear(apply, *values) if self.wanted else self.smooth(apply, *values)
        if eqn.effects:
            return [_unknown(out) for out in apply(*(v.value for v in values))]
        fragile = name in _FRAGILE or holds(eqn, _FRAGILE)
        model = (lambda *xs: _Primal().equation(eqn, list(xs))) if _is_reverse_only(eqn) else apply
        outs = self.smooth(apply, *values, model=model, fragile=fragile)
        return [_calmed(out) for out in outs] if name in programs.STEEP else outs

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Probe]) -> list[Probe]:
        return self.run(body, values) if programs.is_rectifier(eqn) else self.default(eqn, values)

    @property
    def wanted(self) -> bool:
        """Whether anything reads the slopes of the current equation's results."""
        return self.may_jump or not self.stack or id(self.stack[-1]) in self._probed

    def hold(self, x: Any) -> Any:
        """`x` as the slopes may use it."""
        return x if self.directional else frozen(x)

    def linear(self, f: Callable, *values: Probe) -> list[Probe]:
        """Apply `f`, which is linear in its floating arguments and returns a list."""
        channels = zip(*([v.value] * 4 if not is_inexact(v.value) else v.filled() for v in values))
        outs = map(Probe, *(f(*channel) for channel in channels))
        return [out if is_inexact(out.value) else Probe(out.value) for out in outs]

    def smooth(
        self, f: Callable, *values: Probe, model: Callable | None = None, fragile: bool = False
    ) -> list[Probe]:
        """Apply `f`, which returns a list. The slopes come from `model`, if given."""
        outs = f(*(v.value for v in values))
        if not (self.wanted and any(v.moves for v in values) and any(map(is_inexact, outs))):
            return [Probe(out) for out in outs]
        point = tuple(self.hold(v.value) for v in values)
        slopes, bends = tuple(v.slope for v in values), tuple(v.bend for v in values)
        along = lambda point, direction: push(model or f, point, direction)[1]
        both = lambda: push(along, (point, slopes), (slopes, bends))
        try:
            first, second = _without_raising(both) if fragile else both()
        except (NotImplementedError, TypeError, ValueError):  # No rule, as for a callback.
            if self.directional:
                raise
            return [_unknown(out) for out in outs]
        if fragile:
            far = _extrapolated(lambda steps: along(point, steps), values, outs)
        else:
            far = f(*(v.far if v.moves else x for v, x in zip(values, point)))
        probes = map(Probe, outs, first, second, far)
        return [p if is_inexact(p.value) else Probe(p.value) for p in probes]


def _without_raising(f: Callable[[], Any]) -> Any:
    """`f()` in a loop of one turn, where a derivative that nobody asked for is NaN if it fails."""
    return jax.tree.map(lambda x: x[0], jax.lax.scan(lambda *_: (None, f()), None, length=1)[1])


def _extrapolated(along: Callable, values: Sequence[Probe], outs: list[Any]) -> list[Any]:
    """Far values from the tangent map. Where that is flat, they are not known."""
    steps = tuple(frozen(v.far) - frozen(v.value) if v.moves else None for v in values)
    moved = jnp.array([jnp.any(step != 0) for step in steps if step is not None]).any()
    far = lambda out, d: frozen(jnp.where(moved & (d == 0), jnp.nan, out + d))
    return [None if d is None else far(out, d) for out, d in zip(outs, along(steps))]


class _Primal(Walker):
    """Evaluates functions without their reverse rules, which cannot give slopes."""

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Any]) -> list[Any]:
        return self.run(body, values) if _is_reverse_only(eqn) else self.default(eqn, values)


def _is_reverse_only(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_vjp_call" or holds(eqn, {"custom_vjp_call"})


def _unknown(value: Any) -> Probe:
    if not is_inexact(value):
        return Probe(value)
    nan = jnp.full_like(value, jnp.nan)
    return Probe(value, nan, nan, nan)


def _calmed(p: Probe) -> Probe:
    """What stays put has slope zero, even where the operation's own slope is infinite."""
    if not p.moves:
        return p
    calm = lambda d: jnp.where(jnp.isnan(frozen(d)) & (frozen(p.far) == frozen(p.value)), 0, d)
    return Probe(p.value, calm(p.slope), calm(p.bend), p.far)


def generic_slope(x: Any, seed: int) -> Any:
    """Numbers from 1 to 2 shaped like `x`, with no simple relation between them."""
    return 2 * scattered(x, seed) if jnp.iscomplexobj(x) else 2 * abs(scattered(x, seed))
