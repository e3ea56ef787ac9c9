"""`resolve` and `one_sided`: a function evaluated at a nearby point, and joined to its value."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Real
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from fdiff._tracing.closures import Closure, closures_in, is_closure, stage
from fdiff._tracing.construct import Call
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_concrete, is_inexact, perturbed, split
from fdiff._tracing.walker import Walker, While
from fdiff.kinks import _extrema, _steps
from fdiff.kinks._markers import Differentiated, Graft, flaw, graft
from fdiff.kinks._masking import masked
from fdiff.kinks._nearby import Nearby, Policy, Probe, scattered
from fdiff.kinks._programs import frozen, pruned

# Type of construct -> `rule(walker, construct, *args)`, which applies it to one lane of arguments
# whose leaves are `Probe`s, and returns `Probe`s. Others have their closures resolved one by one.
PROBING: dict[type, Callable[..., PyTree]] = {}
# How far along the ray the far values lie, relative to the point. No simple fraction.
_REACH = 0.0613548


def resolve(
    f: Callable,
    *,
    max: Any = "limit",
    abs: Any = "limit",
    sqrt: Any = "limit",
    where: str = "limit",
) -> Callable:
    """`f` with the same values, and chosen derivatives where it sits on a kink.

    >>> identity = lambda x: jax.nn.relu(x) - jax.nn.relu(-x)
    >>> float(jax.grad(identity)(0.0)), float(jax.grad(resolve(identity))(0.0))
    (0.0, 1.0)

    `"limit"` takes every tie the way one nearby point does. That gives the true derivative if there
    is one, that of an adjoining piece at a real kink, and NaN at a jump or an undecided tie.

    `max` (also `min`, `clip`, `relu`, reductions and `sort`) takes `"first"`, `"second"`, `"mean"`
    or a function `(x, y) -> (partial in x, partial in y)`. `abs` and `sqrt` take the slope at zero,
    or a function `x -> slope`. `where="selected"` leaves comparisons and steps as JAX has them.
    A branch that `where` did not select contributes nothing. The innermost `resolve` wins.
    """
    policy = _checked(f, Policy(max, abs, sqrt, where))

    @wraps(f, updated=())
    def resolved(*args: Any, **kwargs: Any) -> PyTree:
        leaves, frame = split((args, kwargs), lambda leaf: not is_concrete(leaf))
        g, out = _staged("kinks.resolve", lambda args, kwargs: f(*args, **kwargs), leaves, frame)
        operands = [*g.consts, *leaves]
        if is_concrete(operands):
            return out.fill(g(*leaves))
        return out.fill(_resolved(policy, g.program.jaxpr, [], operands, _seed))

    return resolved


def one_sided(f: Callable) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
    """`(x, dx) -> (y, dy)`, where `dy` is the limit of `(f(x + t dx) - y) / t` as `t` falls to 0.

    >>> [float(v) for v in one_sided(jnp.abs)(0, -1)]
    [0.0, 1.0]

    `dy` is NaN where `f` jumps on that side, or a tie cannot be decided.
    """
    _checked(f, Policy(), "kinks.one_sided")

    def derivative(x: PyTree, dx: PyTree) -> tuple[PyTree, PyTree]:
        leaves, tangents, frame = perturbed(*along("kinks.one_sided", x, dx))
        g, out = _staged("kinks.one_sided", f, leaves, Frame(*_as_arguments(frame)))

        def evaluate(leaves: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
            walker = Resolving(Policy(), directional=True)
            nearby = walker.run(g.program.jaxpr, [*map(Probe, g.consts), *_ray(leaves, tangents)])
            ys = _Quiet().run(g.program.jaxpr, [*g.consts, *leaves])
            lost = lambda y, p: walker.state.first | _jumps(y, p.value) | jnp.isnan(frozen(y))
            slope = lambda y, p: p.filled().slope * jnp.where(lost(y, p), jnp.nan, 1)
            return ys, [slope(y, p) if is_inexact(y) else None for y, p in zip(ys, nearby)]

        with restated("kinks.one_sided"):
            ys, dys = pruned(evaluate, leaves, tangents)(leaves, tangents)
        return out.fill(ys), out.blank().fill(dys)

    return derivative


def _checked(f: Callable, policy: Policy, who: str = "kinks.resolve") -> Policy:
    if not callable(f):
        raise TypeError(f"{who}: f must be callable, not {f!r}")
    words = {"max": ("limit", *_extrema.SHARES), "where": ("limit", "selected")}
    others = {"max": " or a function (x, y) -> partials", "where": ""}
    for name, choice in policy._asdict().items():
        allowed = words.get(name, ("limit",))
        is_slope = name not in words and isinstance(choice, Real) and not isinstance(choice, bool)
        is_word = isinstance(choice, str) and choice in allowed
        if not (is_word or is_slope or (callable(choice) and name != "where")):
            also = others.get(name, ", a slope or a function x -> slope")
            error = ValueError if isinstance(choice, str) else TypeError
            raise error(
                f"{who}: {name} must be {' or '.join(map(repr, allowed))}{also}, not {choice!r}"
            )
    return policy


def _as_arguments(frame: Frame) -> tuple:
    return jax.tree_util.treedef_tuple([frame.tree]), frame.taken, frame.rest


def _staged(who: str, f: Callable, leaves: list[Any], frame: Frame) -> tuple[Closure, Frame]:
    """`f` as a function from `leaves` to its traced results, and the frame of those results."""
    frames = []

    def flat(*leaves: Any) -> list[Any]:
        outs, out = split(f(*frame.fill(leaves)), lambda y: is_inexact(y) or not is_concrete(y))
        frames.append(out)
        return outs

    with restated(who):
        return stage(flat, *leaves), frames[0]


def _seed(x: Any, index: int) -> Probe:
    """`x` moving in a direction of its own, if it is ever differentiated."""
    if is_concrete(x) or not is_inexact(x):
        return Probe(x)
    slope, at = jnp.where(Differentiated()(x), scattered(x, index), 0), frozen(x)
    return Probe(x, slope, jnp.zeros_like(x), at + _REACH * slope * jnp.where(at == 0, 1, abs(at)))


def _unseeded(x: Any, index: int) -> Probe:
    """`x` moving in a direction that is not known, so that its ties are loud."""
    p = _seed(x, index)
    return p._replace(slope=jnp.where(p.slope == 0, 0, jnp.nan * p.slope)) if p.moves else p


def _ray(xs: Sequence[Any], dxs: Sequence[Any]) -> list[Probe]:
    size = lambda xs: jnp.max(jnp.array([0.0, *(jnp.max(abs(frozen(x)), initial=0) for x in xs)]))
    nonzero = lambda s: jnp.where((s > 0) & jnp.isfinite(s), s, 1)
    reach = _REACH * nonzero(size(xs)) / nonzero(size(dxs))
    far = lambda x, dx: frozen(x + reach.astype(jnp.result_type(x)) * dx)
    return [Probe(x, dx, jnp.zeros_like(x), far(x, dx)) for x, dx in zip(xs, dxs)]


def _jumps(value: Any, nearby: Any) -> Any:
    """Whether the nearby point has another value, beyond rounding."""
    value, nearby = frozen(value), frozen(nearby)
    eps = jnp.finfo(jnp.result_type(value)).eps
    return ~((value == nearby) | (abs(value - nearby) <= 16 * eps * abs(value)) | jnp.isnan(value))


def _resolved(
    policy: Policy, jaxpr: Jaxpr, given: Sequence[Probe], operands: Sequence[Any], seed: Callable
) -> list[Any]:
    """`jaxpr` resolved at `given` and then `operands`, which move as `seed` says."""

    def evaluate() -> list[Any]:
        probes = [*given, *(seed(x, i) for i, x in enumerate(operands, len(given)))]
        moving = [p.value for p in probes if p.moves]
        walker = Resolving(policy, Differentiated(2)(*moving) if moving else False)
        outs = [p.value for p in walker.run(jaxpr, probes)]
        if not moving or not (walker.may_jump or walker.may_doubt):
            return outs
        values = outs
        if walker.may_jump:
            values = _Quiet().run(jaxpr, [frozen(p.value) for p in probes])
        # What is unknown may depend on any input.
        inputs = sum(
            jnp.sum(jnp.real(x) + jnp.imag(x) if jnp.iscomplexobj(x) else x) for x in moving
        )

        def joined(value: Any, out: Any) -> Any:
            if not is_inexact(out):
                return value
            x = jnp.broadcast_to(jnp.asarray(inputs).astype(jnp.result_type(out)), jnp.shape(out))
            lost = walker.state.first | (walker.may_jump and _jumps(value, out))
            return graft(value, out + flaw(1, lost, x) + flaw(3, walker.state.third, x))

        return list(map(joined, values, outs))

    return masked(pruned(evaluate))


class _Quiet(Walker):
    """Evaluates a function for a second time, so without printing."""

    def default(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        return super().default(eqn, values) if eqn.outvars else []


class Resolving(Nearby):
    """The whole pass."""

    rules: ClassVar[dict[str, Callable]] = _extrema.RULES | _steps.RULES
    deciding = frozenset(_extrema.RULES) | _steps.DECIDING

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = jax.lax.while_loop) -> list:
        # A test such as `x != previous` may never end a loop at the nearby point.
        still = lambda *values: Walker().run(loop.cond, [frozen(v) for v in values])
        avals = [p.value for p in (*loop.cond_consts, *loop.carry)]
        cond = stage(still, *avals)
        consts = [*map(Probe, cond.consts), *loop.cond_consts]
        return super().loop(eqn, loop._replace(cond=cond.program.jaxpr, cond_consts=consts))

    def resolved(self, f: Closure, seed: Callable | None = None) -> Closure:
        """A closure whose leaves are `Probe`s, as a resolved one over arrays."""
        seed = seed or (_unseeded if self.directional else _seed)
        held = lambda p: Probe(p.value, *(None if c is None else frozen(c) for c in p[1:]))

        def through(*args: PyTree) -> PyTree:
            given, operands = list(map(held, f.consts)), jax.tree.leaves(args)
            outs = _resolved(self.policy, f.program.jaxpr, given, operands, seed)
            return f.program.out_tree.unflatten(outs)

        return stage(through, *f.parameters)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Probe]) -> list[Probe]:
        construct = call.construct
        if isinstance(construct, Graft):
            return [values[1]._replace(value=graft(values[0].value, values[1].value))]
        if not closures_in(call.in_tree.unflatten(values)):
            return self.default(eqn, values)

        def lane(probes: list[Probe]) -> list[Probe]:
            rule = PROBING.get(type(construct), Resolving.opaque)
            outs = rule(self, construct, *call.in_tree.unflatten(probes))
            return call.out_tree.flatten_up_to(outs)

        return call.per_lane(lane, values)

    def opaque(self, construct: Callable, *args: PyTree, seed: Callable | None = None) -> PyTree:
        """Apply a construct as a smooth function of resolved closures."""
        probes, tree = jax.tree.flatten(args, is_leaf=lambda node: isinstance(node, Probe))

        def apply(*leaves: Any) -> PyTree:
            args = tree.unflatten([p._replace(value=x) for p, x in zip(probes, leaves)])
            plain = lambda node: self.resolved(node, seed) if is_closure(node) else node.value
            is_leaf = lambda node: isinstance(node, Probe | Closure)
            return construct(*jax.tree.map(plain, args, is_leaf=is_leaf))

        g = stage(apply, *(p.value for p in probes))
        outs = self.smooth(lambda *xs: jax.tree.leaves(g(*xs)), *probes, fragile=True)
        return g.program.out_tree.unflatten(outs)
