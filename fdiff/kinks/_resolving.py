"""A program evaluated at a nearby point, and joined to its value at the real one."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import Walker, While, contains
from fdiff._matrix.singular import det
from fdiff._tracing.closures import Closure, closures_in, is_closure, pruned, stage, struct
from fdiff._tracing.trees import PyTree, is_concrete, is_inexact
from fdiff.kinks import _extrema, _matrices, _steps
from fdiff.kinks._markers import Graft, Heading, differentiated, flaw, graft
from fdiff.kinks._masking import masked
from fdiff.kinks._nearby import Doubt, Nearby, Policy, Probe, generic_slope, is_probe
from fdiff.kinks._programs import FOR_VALUE, frozen, library_name

# Type of construct -> `rule(walker, construct, *args)`, which applies it to one lane of arguments
# whose leaves are `Probe`s, and returns `Probe`s. Others have their closures resolved one by one.
PROBING: dict[type, Callable[..., PyTree]] = {}
# How far along the ray the far values lie, relative to the point. No simple fraction.
REACH = 0.0613548
_FACTORED = dict.fromkeys(_matrices.FACTORISATIONS, _matrices.doubted)


def seeded(x: Any, index: int) -> Probe:
    """`x` moving in a direction of its own, if it is ever differentiated."""
    if is_concrete(x) or not is_inexact(x):
        return Probe(x)
    slope, at = jnp.where(differentiated(1, x), generic_slope(x, index), 0), frozen(x)
    far = at + REACH * slope * jnp.where(at == 0, 1, abs(at))
    return Probe(x, *map(frozen, Heading()(x, slope, jnp.zeros_like(x), far)))


def unknown(x: Any, index: int) -> Probe:
    """`x` moving in a direction that is not known, so that its ties are loud."""
    p = seeded(x, index)
    return p._replace(slope=jnp.where(p.slope == 0, 0, jnp.nan * p.slope)) if p.moves else p


def ray(xs: Sequence[Any], dxs: Sequence[Any]) -> list[Probe]:
    size = lambda xs: jnp.max(jnp.array([0.0, *(jnp.max(abs(frozen(x)), initial=0) for x in xs)]))
    nonzero = lambda s: jnp.where((s > 0) & jnp.isfinite(s), s, 1)
    reach = REACH * nonzero(size(xs)) / nonzero(size(dxs))
    far = lambda x, dx: frozen(x + reach.astype(jnp.result_type(x)) * dx)
    return [Probe(x, dx, jnp.zeros_like(x), far(x, dx)) for x, dx in zip(xs, dxs)]


def lost(walker: Nearby, value: Any, nearby: Probe) -> Any:
    """Where a result has no first derivative that the nearby point could give."""
    doubt = walker.state
    # Two evaluations may round differently, so they are compared only after a jump.
    return doubt.first | (walker.may_jump and doubt.jumped & _differs(value, nearby))


def _differs(value: Any, nearby: Probe) -> Any:
    """Whether the nearby point has another value, by more than rounding the inputs would give."""
    value, p = frozen(value), _extrema.keys(nearby)
    size = abs(value) + abs(p.far - p.value) / REACH
    size = jnp.where(jnp.isfinite(size), size, abs(value))
    close = abs(value - p.value) < 16 * jnp.finfo(jnp.result_type(value)).eps * size
    return ~(close | (value == p.value) | jnp.isnan(value))


def resolved_at(
    policy: Policy, jaxpr: Jaxpr, given: Sequence[Probe], operands: Sequence[Any], seed: Callable
) -> list[Any]:
    """`jaxpr` resolved at `given` and then `operands`, which move as `seed` says."""

    def evaluate() -> list[Any]:
        probes = [*given, *(seed(x, i) for i, x in enumerate(operands, len(given)))]
        moving = [p.value for p in probes if p.moves]
        walker = Resolving(policy, differentiated(2, *moving) if moving else False)
        outs = walker.run(jaxpr, probes)
        values = [p.value for p in outs]
        if not moving or not (walker.may_jump or walker.may_doubt):
            return values
        if walker.may_jump:
            with jax.named_scope(FOR_VALUE):
                still = [frozen(p.value) for p in probes]
            values = Quiet().run(jaxpr, still)
        # What is not known may depend on any input.
        inputs = sum(jnp.sum(x.real + x.imag if jnp.iscomplexobj(x) else x) for x in moving)
        return [_joined(walker, value, out, inputs) for value, out in zip(values, outs)]

    return masked(pruned(evaluate))


def _joined(walker: Nearby, value: Any, out: Probe, inputs: Any) -> Any:
    """The real point's value with the nearby point's derivatives, as far as those are sound."""
    if not is_inexact(value):
        return value
    x = jnp.broadcast_to(inputs.astype(jnp.result_type(value)), jnp.shape(value))
    later = walker.state.second, walker.state.third
    return graft(value, out.value + flaw(x, lost(walker, value, out), *later))


class Quiet(Walker):
    """Evaluates a function for a second time, so without printing."""

    def default(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        return super().default(eqn, values) if eqn.outvars else []


class Resolving(Nearby):
    """The whole pass."""

    rules: ClassVar[dict[str, Callable]] = _extrema.RULES | _steps.RULES | _FACTORED
    deciding = frozenset(_extrema.RULES | _FACTORED) | _steps.DECIDING | {"call_hi_primitive"}

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = jax.lax.while_loop) -> list:
        # A test such as `x != previous` may never end a loop at the nearby point.
        still = lambda *values: Walker().run(loop.cond, [frozen(v) for v in values])
        avals = [p.value for p in (*loop.cond_consts, *loop.carry)]
        cond = stage(still, *avals)
        consts = [*map(Probe, cond.consts), *loop.cond_consts]
        return super().loop(eqn, loop._replace(cond=cond.program.jaxpr, cond_consts=consts))

    def resolved(self, f: Closure, known: Sequence[Probe] = ()) -> Closure:
        """A closure whose leaves are `Probe`s, as a resolved one over arrays.

        Its first arguments move as those of `known` do; nothing is known about the others.
        """
        held = lambda p: Probe(p.value, *(None if c is None else frozen(c) for c in p[1:]))
        like = lambda x, p: held(Probe(x, p.slope, p.bend, x + (p.far - p.value)))
        seed = unknown if self.directional else seeded

        def through(*args: PyTree) -> PyTree:
            leaves = jax.tree.leaves(args)
            given = [*map(held, f.consts), *(like(x, p.filled()) for x, p in zip(leaves, known))]
            outs = resolved_at(self.policy, f.program.jaxpr, given, leaves[len(known) :], seed)
            return f.program.out_tree.unflatten(outs)

        return stage(through, *f.parameters)

    def has_ties(self, f: Closure) -> bool:
        """Whether `f` may have to choose between pieces."""
        return contains(f.program.jaxpr, self.deciding - {"sqrt", "pow", "convert_element_type"})

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Probe]) -> list[Probe]:
        construct = call.construct
        if isinstance(construct, Graft):
            return [values[1]._replace(value=graft(values[0].value, values[1].value))]
        if not closures_in(call.in_tree.unflatten(values)):
            return self.default(eqn, values)

        def lane(probes: list[Probe]) -> tuple[list[Probe], Doubt]:
            self.state = Doubt()
            rule = PROBING.get(type(construct), Resolving.opaque)
            outs = rule(self, construct, *call.in_tree.unflatten(probes))
            return call.out_tree.flatten_up_to(outs), self.state

        before = self.state
        outs, doubts = call.per_lane(lane, values)
        self.state = before.merged(doubts)
        return outs

    def call(self, eqn: JaxprEqn, body: Any, values: list[Probe]) -> list[Probe]:
        dtypes = {struct(var.aval).dtype for var in (*eqn.invars, *eqn.outvars)}
        if library_name(eqn) == "hypot" and len(dtypes) == 1 and any(p.moves for p in values):
            return [_steps.norm(self, jnp.hypot, *values)]
        if _matrices.is_det(eqn) and values[0].moves:
            return self.smooth(lambda a: [det(a, self.site)], *values)
        return self.run(body, values)

    def opaque(self, construct: Callable, *args: PyTree, resolve: Callable | None = None) -> PyTree:
        """Apply a construct as a smooth function of its closures, each through `resolve`."""
        probes, tree = jax.tree.flatten(args, is_leaf=is_probe)
        plain = lambda node: (resolve or self.resolved)(node) if is_closure(node) else node.value

        def apply(*leaves: Any) -> PyTree:
            args = jax.tree.unflatten(tree, [p._replace(value=x) for p, x in zip(probes, leaves)])
            is_leaf = lambda node: is_probe(node) or is_closure(node)
            return construct(*jax.tree.map(plain, args, is_leaf=is_leaf))

        g = stage(apply, *(p.value for p in probes))
        outs = self.smooth(lambda *xs: jax.tree.leaves(g(*xs)), *probes, fragile=True)
        return g.program.out_tree.unflatten(outs)
