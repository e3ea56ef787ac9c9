"""Ties in maxima, minima and sorting. The value is the same on each side of them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import bind
from fdiff._tracing.trees import is_inexact, is_real
from fdiff.kinks import _programs as programs
from fdiff.kinks._markers import flaw, graft
from fdiff.kinks._nearby import Nearby, Probe, difference
from fdiff.kinks._programs import frozen, settled

SHARES = {"first": (1.0, 0.0), "second": (0.0, 1.0), "mean": (0.5, 0.5)}


def keys(p: Probe) -> Probe:
    """A probe to decide with."""
    return Probe(*map(frozen, p.filled()))


def differ(a: Any, b: Any) -> Any:
    """Whether two far values show two different functions."""
    return (difference(a, b) != 0) & ~(jnp.isnan(a) & jnp.isnan(b))


def _shares(policy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The partials at a tie."""
    shares = policy(frozen(a), frozen(b)) if callable(policy) else SHARES[policy]
    if not isinstance(shares, tuple | list) or len(shares) != 2:
        raise TypeError(f"kinks.resolve: max(x, y) must return two partials, not {shares!r}")
    first, second = (jnp.asarray(share, jnp.result_type(a)) for share in shares)
    return first, second


def chosen(walker: Nearby, decide: Callable, take: Callable, *probes: Probe) -> list[Probe]:
    """`take(choice, *arrays)` on each channel, for `choice = decide(whether bends count)`."""
    quick, thorough = decide(walker.twice), decide(True)
    channels = zip(*(p.filled() if is_inexact(p.value) else [p.value] * 4 for p in probes))
    results = (take(c, *xs) for c, xs in zip((quick, quick, thorough, thorough), channels))
    return [p if is_inexact(p.value) else Probe(p.value) for p in map(Probe, *results)]


def _with_value(value: Any, p: Probe) -> Probe:
    return p._replace(value=graft(value, p.value))


def _nearby_larger(walker: Nearby, sense: int, a: Probe, b: Probe, ahead: Any, tied: Any) -> Probe:
    x, y = keys(a), keys(b)
    slope, bend = sense * difference(x.slope, y.slope), sense * difference(x.bend, y.bend)
    decide = lambda bends: ahead | tied & ((slope > 0) | (slope == 0) & ~(bends & (bend < 0)))
    (out,) = chosen(walker, decide, lambda c, a, b: [jnp.where(c, a, b)], a, b)
    # Two pieces that cannot be told apart share their derivatives as far as they were compared.
    level = (slope == 0) & ~(abs(bend) > 0) & differ(x.far, y.far)
    undecided = tied & jnp.isfinite(x.value)
    masks = jnp.isnan(slope), level & jnp.isnan(bend), level
    if walker.directional:
        return out._replace(slope=out.slope * jnp.where(undecided & masks[0], jnp.nan, 1))
    gap = jnp.where(undecided, a.value - b.value, 0)
    return out._replace(value=out.value + flaw(gap, *(undecided & mask for mask in masks)))


def larger(walker: Nearby, sense: int, a: Probe, b: Probe, policy: Any) -> Probe:
    """The maximum if `sense` is 1, and the minimum if it is -1."""
    x, y = keys(a), keys(b)
    ahead = settled(jnp.greater if sense > 0 else jnp.less, a.value, b.value) | jnp.isnan(x.value)
    tied = x.value == y.value
    if policy == "limit":
        out = _nearby_larger(walker, sense, a, b, ahead, tied)
    elif policy in ("first", "second"):
        first = ahead | tied if policy == "first" else ahead
        (out,) = walker.linear(lambda a, b: [jnp.where(first, a, b)], a, b)
    else:
        p, q = _shares(policy, *jnp.broadcast_arrays(x.value, y.value))
        blend = lambda a, b: [jnp.where(tied, p * a + q * b, jnp.where(ahead, a, b))]
        (out,) = walker.linear(blend, a, b)
    return _with_value((jnp.maximum if sense > 0 else jnp.minimum)(x.value, y.value), out)


def _binary(sense: int, walker: Nearby, eqn: JaxprEqn, a: Probe, b: Probe) -> list[Probe]:
    if not is_real(a.value):
        return walker.default(eqn, [a, b])
    if len(walker.stack) > 1 and programs.library_name(walker.stack[-2]) == "clip":
        a, b = b, a  # JAX puts the bound first.
    return [larger(walker, sense, a, b, walker.policy.max)]


def _clamp(walker: Nearby, eqn: JaxprEqn, lower: Probe, x: Probe, upper: Probe) -> list[Probe]:
    policy = walker.policy.max
    return [larger(walker, -1, larger(walker, 1, x, lower, policy), upper, policy)]


def _flattened(x: Any, axes: Sequence[int]) -> Any:
    """`x` with `axes` merged into one last axis."""
    kept = [n for i, n in enumerate(x.shape) if i not in axes]
    merged = reduce(int.__mul__, (x.shape[i] for i in axes), 1)
    return jnp.moveaxis(x, sorted(axes), range(len(kept), x.ndim)).reshape(*kept, merged)


def _leaders(sense: int, among: Any, key: Any) -> Any:
    """Those of `among` with the largest `sense * key` along the last axis; all, if one is NaN."""
    key = jnp.where(among, sense * key, -jnp.inf)
    return among & ~(key < key.max(-1, keepdims=True))


def _extremes(sense: int, x: Any) -> Any:
    """The elements with the largest `sense * x` along the last axis; all, if one is NaN."""
    best = (jnp.max if sense > 0 else jnp.min)(frozen(x), -1, keepdims=True)
    return ~settled(jnp.less if sense > 0 else jnp.greater, x, best)


def _winner(walker: Nearby, sense: int, p: Probe) -> Callable:
    """A function from whether bends count to the index that wins nearby."""
    first = lambda among, key: jnp.take_along_axis(key, among.argmax(-1, keepdims=True), -1)
    several = lambda among: among.sum(-1, keepdims=True) > 1
    x, tied = keys(p), _extremes(sense, p.value)
    real = tied & jnp.isfinite(x.value)
    level = _leaders(sense, tied, x.slope)
    flat = _leaders(sense, level, x.bend)
    unknown = real & several(tied) & jnp.isnan(x.slope)
    apart = real & flat & differ(x.far, first(flat, x.far))
    walker.doubt(unknown, apart & jnp.isnan(x.bend + first(flat, x.bend)), apart)
    return lambda bends: jnp.where(bends, flat, level).argmax(-1, keepdims=True)


def _weights(policy: Any, tied: Any, best: Any) -> Any:
    """The partials of a reduction along the last axis."""
    if policy == "mean":
        return tied.astype(best.dtype) / tied.sum(-1, keepdims=True).astype(best.dtype)
    # As if the tied elements met in turn, each as the second operand.
    p, q = _shares(policy, best, best)
    seen = jnp.cumsum(tied, -1)
    later = (seen[..., -1:] - seen).astype(best.dtype)
    return jnp.where(tied, jnp.where(seen == 1, 1, q) * p**later, 0)


def _reduction(sense: int, walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    if not is_real(p.value) or not jnp.size(p.value):
        return walker.default(eqn, [p])
    (value,) = bind(eqn, [frozen(p.value)])
    p = Probe(*(_flattened(jnp.asarray(x), eqn.params["axes"]) for x in p))
    if walker.policy.max == "limit":
        positions = jnp.arange(p.value.shape[-1])
        take = lambda index, x: [jnp.where(positions == index, x, 0).sum(-1)]
        (out,) = chosen(walker, _winner(walker, sense, p), take, p)
    else:
        tied = _extremes(sense, p.value)
        weights = _weights(walker.policy.max, tied, value[..., None])
        (out,) = walker.linear(lambda x: [(weights * jnp.where(weights != 0, x, 0)).sum(-1)], p)
    return [_with_value(value, out)]


def _position(sense: int, walker: Nearby, eqn: JaxprEqn, p: Probe) -> list[Probe]:
    """`argmax` and `argmin`, whose values jump."""
    (index,) = settled(bind, eqn, [p.value])
    if walker.policy.where != "limit" or not is_real(p.value):
        return [Probe(index)]
    x = Probe(*(_flattened(x, eqn.params["axes"]) for x in keys(p)))
    nearby = _winner(walker, sense, x)(True)[..., 0].astype(index.dtype)
    walker.jump(nearby != index)
    return [Probe(jnp.where(jnp.isnan(x.value).any(-1), index, nearby))]


def _order(walker: Nearby, probes: Sequence[Probe], axis: int, sense: int = 1) -> Any:
    """The indices that sort by `sense` times the values nearby, key after key."""
    columns = [
        sense * column if is_inexact(column) else column
        for p in probes
        for column in (keys(p)[:3] if p.moves else [frozen(p.value)])
    ]
    last = keys(probes[-1])
    positions = lax.broadcasted_iota(jnp.int32, last.value.shape, axis)
    order = lax.sort([*columns, positions], axis, True, len(columns))[-1]
    for p in filter(lambda p: p.moves, probes):
        x = Probe(*(jnp.moveaxis(jnp.take_along_axis(c, order, axis), axis, 0) for c in keys(p)))
        a, b = Probe(*(c[:-1] for c in x)), Probe(*(c[1:] for c in x))
        tied = (a.value == b.value) & jnp.isfinite(a.value)
        bend = a.bend - b.bend
        level = tied & (a.slope == b.slope) & ~(abs(bend) > 0) & differ(a.far, b.far)
        walker.doubt(tied & jnp.isnan(a.slope - b.slope), level & jnp.isnan(bend), level)
    return order


def _tie_averages(key: Any, x: Any, axis: int) -> Any:
    """`x` averaged over each run of equal elements of the sorted `key`."""

    def along(key: Any, x: Any) -> Any:
        runs = jnp.cumsum(key != jnp.roll(key, 1)) - (key[0] != key[-1])
        total = lambda terms: jnp.zeros_like(x).at[runs].add(terms)[runs]
        return total(x) / total(jnp.ones_like(x))

    last = lambda x: jnp.moveaxis(x, axis, -1)
    return jnp.moveaxis(
        jnp.vectorize(along, signature="(n),(n)->(n)")(last(key), last(x)), -1, axis
    )


def _sort(walker: Nearby, eqn: JaxprEqn, *probes: Probe) -> list[Probe]:
    axis, count, policy = eqn.params["dimension"], eqn.params["num_keys"], walker.policy.max
    by, exact = probes[:count], bind(eqn, [frozen(p.value) for p in probes])
    if not any(p.moves for p in by) or not exact[0].size:
        return walker.default(eqn, list(probes))
    take = lambda order, x: jnp.take_along_axis(x, order, axis)
    if policy == "limit" and (len(probes) == 1 or walker.policy.where == "limit"):
        order = _order(walker, by, axis)
        outs = walker.linear(lambda *xs: [take(order, x) for x in xs], *probes)
        for out, real in list(zip(outs, exact))[1:]:
            walker.jump(frozen(out.value) != real)
        return outs if len(probes) > 1 else [_with_value(exact[0], outs[0])]
    if len(probes) > 1:  # Another order would change the values that travel with the keys.
        return walker.default(eqn, list(probes))
    key, n = frozen(probes[0].value), exact[0].shape[axis]
    forward = jnp.argsort(key, axis)
    if policy == "mean":
        arrange = lambda x: [_tie_averages(exact[0], take(forward, x), axis)]
    else:
        backward = n - 1 - jnp.argsort(jnp.flip(key, axis), axis)
        p, q = _shares(policy, exact[0], exact[0])
        blend = lambda a, b: jnp.where(forward == backward, a, p * a + q * b)
        arrange = lambda x: [blend(take(forward, x), take(backward, x))]
    return [_with_value(exact[0], walker.linear(arrange, *probes)[0])]


def _sense(eqn: JaxprEqn) -> int:
    return -1 if eqn.primitive.name.endswith("min") else 1


def _by_rank(eqn: JaxprEqn, operands: Sequence[Any], order: Any) -> list[Any]:
    """The winners' places among all floating elements, then the other results.

    `order` lists those places, best first. Selecting among ranks leaves no ties.
    """
    sense, order = _sense(eqn), order.astype(jnp.int32)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
    sizes = [jnp.size(x) for x in operands if is_inexact(x)]
    parts = iter(jnp.split(-sense * ranks, sizes[:-1]))
    ranked = [next(parts).reshape(jnp.shape(x)) if is_inexact(x) else x for x in operands]
    if eqn.primitive.name.startswith("scatter"):
        # Its parameters hold code for the operands' own dtype.
        scatter: Any = lax.scatter_max if sense > 0 else lax.scatter_min
        best, rest = scatter(*ranked, eqn.params["dimension_numbers"], mode=eqn.params["mode"]), []
    else:
        best, *rest = bind(eqn, ranked)
    return [order[jnp.clip(-sense * best, 0, order.size - 1)], *rest]


def winners(eqn: JaxprEqn, operands: Sequence[Any], pool: Any) -> tuple[Any, Any]:
    """The winners' places in `pool` if ties go to the lowest index, and if to the highest."""
    key = -_sense(eqn) * pool
    orders = jnp.argsort(key), key.size - 1 - jnp.argsort(key[::-1])
    low, high = (_by_rank(eqn, operands, order)[0] for order in orders)
    return low, high


def _pooled(walker: Nearby, eqn: JaxprEqn, *probes: Probe) -> list[Probe]:
    """Any other selection by size."""
    floats = [p for p in probes if is_inexact(p.value)]
    if not is_real(floats[0].value) or not any(jnp.size(p.value) for p in floats):
        return walker.default(eqn, list(probes))
    operands = [frozen(p.value) for p in probes]
    exact, policy = bind(eqn, operands), walker.policy.max
    (pool,) = walker.linear(lambda *xs: [jnp.concatenate([jnp.ravel(x) for x in xs])], *floats)
    if policy == "limit":
        places, *rest = _by_rank(eqn, operands, _order(walker, [pool], 0, -_sense(eqn)))
        (out,) = walker.linear(lambda x: [x[places]], pool)
        if rest and walker.policy.where == "limit":
            walker.jump(rest[0] != exact[1])
            exact[1:] = rest
    else:
        low, high = winners(eqn, operands, frozen(pool.value))
        p, q = _shares(policy, exact[0], exact[0])
        blend = lambda x: [jnp.where(low == high, x[low], p * x[low] + q * x[high])]
        (out,) = walker.linear(blend, pool)
    return [_with_value(exact[0], out), *map(Probe, exact[1:])]


RULES: dict[str, Callable[..., list[Probe]]] = {
    "max": partial(_binary, 1),
    "min": partial(_binary, -1),
    "clamp": _clamp,
    "reduce_max": partial(_reduction, 1),
    "reduce_min": partial(_reduction, -1),
    "argmax": partial(_position, 1),
    "argmin": partial(_position, -1),
    "sort": _sort,
    **dict.fromkeys(programs.POOLS | {"top_k"}, _pooled),
}
