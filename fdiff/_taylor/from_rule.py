"""Series from derivative rules: expand `dy/dt` to one order less, and integrate it.

This serves users' `custom_jvp` and `custom_vjp` functions, JAX's own, and every primitive that has
no entry in the table.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fdiff._errors import NotDifferentiableError
from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.fingerprint import Fingerprint
from fdiff._jaxpr.simplify import simplified
from fdiff._jaxpr.walker import (
    ELEMENTWISE,
    Walker,
    bind,
    equations,
    has_custom_rule,
    is_entered,
    upstream,
)
from fdiff._taylor.expansion import Expansion
from fdiff._taylor.nested import nested
from fdiff._taylor.series import (
    WRITTEN_OUT,
    Series,
    Value,
    as_series,
    coefficient,
    differentiated,
    head,
    integrated,
    moves,
    recurrence,
    series,
    stack,
    terms,
    truncated,
    unstack,
)
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage, struct
from fdiff._tracing.sites import equation_site
from fdiff._tracing.trees import perturbed, push, split

# A rule that uses its function's value costs a loop over the order. Rules inside that loop may
# need loops of their own; past this depth, nested differentiation is cheaper.
_LOOPS_DEEP = 3
# At a low order, a rule that is made of these is written out in place of that loop.
_PLAIN = ELEMENTWISE | {"broadcast_in_dim"}


class RuleReplacesFunction(Exception):
    """A custom rule computes the value itself, and does not call the function that it belongs to.

    Nested differentiation then applies the rule once only, and at higher orders differentiates that
    value as it is written. No series of the function alone can imitate this.
    """


def from_rule(walker: Expansion, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
    rule = _staged(lambda *xs: bind(eqn, xs), values, _vjp_rules([eqn]))
    jaxpr = rule.program.jaxpr
    primals, tangents = jaxpr.outvars[: len(eqn.outvars)], jaxpr.outvars[len(eqn.outvars) :]
    calls = [e for e in upstream(jaxpr.eqns, primals) if _name(e) == _name(eqn)]
    if has_custom_rule(eqn) and not calls:
        raise RuleReplacesFunction
    needed = upstream(jaxpr.eqns, tangents)
    operands = jaxpr.invars[len(rule.consts) :][: len(values)]
    own = next((e for e in calls if _among(e, needed) and _repeats(e, eqn, operands)), None)
    # The rule of an integration or a black box is another construct, whose rule is a larger one.
    grows = eqn.primitive is construct_p and any(
        e.primitive is construct_p and e is not own for e in needed
    )
    if grows or (own and walker.loops >= _LOOPS_DEEP):
        return nested(walker, eqn, values)

    ys = bind(eqn, [head(x) for x in values])
    inputs = [*rule.consts, *_with_rates(values)]
    if own is None:
        rates = walker.lowered().run(compat.rebuilt(jaxpr, jaxpr.invars, needed, tangents), inputs)
        return _integrals(ys, rates, walker.order)
    before, after = _around(own, jaxpr, needed, tangents)
    known = walker.lowered().run(before, inputs)
    if walker.order <= WRITTEN_OUT and all(e.primitive.name in _PLAIN for e in after.eqns):
        return simplified(partial(_written_solution, walker, after), known, ys)
    rates_at = lambda ys: walker.lowered(in_loop=True).run(after, [*known, *ys])
    return _solution(ys, rates_at, walker.order)


def from_derivative(walker: Expansion, f: Closure, values: list[Value]) -> list[Value]:
    """The series of a whole function of arrays, by way of its first derivative."""
    flat = lambda *xs: jax.core.eval_jaxpr(f.program.jaxpr, (), *xs)
    rule = _staged(flat, values, _vjp_rules(equations(f.program.jaxpr, is_entered)))
    jaxpr = rule.program.jaxpr
    ys = flat(*map(head, values))
    tangents = jaxpr.outvars[len(ys) :]
    code = compat.rebuilt(jaxpr, jaxpr.invars, upstream(jaxpr.eqns, tangents), tangents)
    slope = stage(lambda *xs: jax.core.eval_jaxpr(code, (), *xs), *_structs(code.invars))
    rates = walker.lowered().through(slope, *rule.consts, *_with_rates(values))
    return _integrals(ys, rates, walker.order)


def _structs(variables: Iterable[Var]) -> list[jax.ShapeDtypeStruct]:
    return [struct(var.aval) for var in variables]


def _with_rates(values: list[Value]) -> list[Value]:
    return [*map(truncated, values), *(differentiated(x) for x in values if moves(x))]


def _integrals(ys: list[Any], rates: list[Value], order: int) -> list[Value]:
    floating, frame = split(ys)
    return frame.fill([Series(y, integrated(rate, order)) for y, rate in zip(floating, rates)])


def _solution(ys: list[Any], rates_at: Callable, order: int) -> list[Value]:
    """Solve `dy/dt = rates_at(y)`: coefficient `k` of `y` needs only the ones before it."""
    floating, frame = split(ys)

    def step(stacks: list[Array], k: Array) -> list[Array]:
        rates = rates_at(frame.fill([unstack(y[..., :-1]) for y in stacks]))
        return [coefficient(stack(r, order - 1), k - 1) / k.astype(head(r).dtype) for r in rates]

    stacks = recurrence(step, floating, order)
    return frame.fill([series(y, found[..., 1:]) for y, found in zip(floating, stacks)])


def _written_solution(walker: Expansion, rule: Jaxpr, known: list, ys: list[Any]) -> list[Value]:
    """The same without a loop. Each turn repeats the work of the last, which is then removed."""
    floating, frame = split(ys)
    columns = [[y] for y in floating]
    so_far = lambda: frame.fill([series(y, tail) for y, *tail in columns])
    for k in range(1, walker.order + 1):
        cut = [series(head(x), terms(x)[1:k]) for x in known]
        rates = walker.lowered(by=walker.order + 1 - k).run(rule, [*cut, *so_far()])
        for column, rate in zip(columns, rates):
            column.append(terms(as_series(rate, k - 1))[-1] / k)
    return so_far()


def _vjp_rules(eqns: Iterable[JaxprEqn]) -> list[JaxprEqn]:
    return [eqn for eqn in eqns if eqn.primitive.name == "custom_vjp_call"]


def _staged(f: Callable, values: list[Value], vjp_rules: list[JaxprEqn]) -> Closure:
    """`(xs, tangents) -> (ys, tangents)`, with each `jit` inlined to show what feeds what."""
    xs = tuple(struct(jax.typeof(head(x))) for x in values)
    dxs = tuple(like if moves(x) else None for like, x in zip(xs, values))
    if vjp_rules:
        rule = stage(lambda xs, dxs: _transposed_vjp(f, xs, dxs, vjp_rules[0]), xs, dxs)
    else:
        rule = stage(lambda xs, dxs: push(f, xs, dxs), xs, dxs)
    inlined = lambda *args: Walker().run(rule.program.jaxpr, [*rule.consts, *jax.tree.leaves(args)])
    return stage(inlined, xs, dxs)


def _transposed_vjp(f: Callable, xs: tuple, dxs: tuple, culprit: JaxprEqn) -> tuple[list, list]:
    moving, directions, frame = perturbed(xs, dxs)
    ys, pullback, out = jax.vjp(lambda *xs: split(f(*frame.fill(xs))), *moving, has_aux=True)
    try:
        (dys,) = jax.linear_transpose(pullback, ys)(tuple(directions))
    except (AssertionError, NotImplementedError, TypeError) as error:
        raise NotDifferentiableError(
            f"Taylor mode cannot expand the custom_vjp function at {equation_site(culprit)}: its "
            "backward rule is not linear in the cotangent.\n"
            "Give it a custom_jvp rule, or nest derivatives in reverse mode, as hessian does."
        ) from error
    # A transpose silently drops a constant term.
    offsets = lax.stop_gradient(pullback(list(map(jnp.zeros_like, ys))))
    affine = jnp.array([(abs(x) > 0).any() for x in offsets]).any()
    return out.fill(ys), [dy * jnp.where(affine, jnp.nan, 1).astype(dy.dtype) for dy in dys]


def _name(eqn: JaxprEqn) -> tuple:
    source = eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info if has_custom_rule(eqn) else ""
    return eqn.primitive, source


def _repeats(call: JaxprEqn, eqn: JaxprEqn, operands: Sequence[Var]) -> bool:
    """Whether `call`, in the rule of `eqn`, computes just what `eqn` does."""
    same_operands = list(map(id, call.invars)) == list(map(id, operands))
    key = lambda e: Fingerprint().equation(e, depth=1, hoist=False)
    return same_operands and key(call) == key(eqn)


def _among(eqn: JaxprEqn, eqns: Iterable[JaxprEqn]) -> bool:
    return any(eqn is other for other in eqns)


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _around(own: JaxprEqn, rule: Jaxpr, eqns: list[JaxprEqn], outs: list) -> tuple[Jaxpr, Jaxpr]:
    """The part of a rule that does not use the results of `own`, and the part that does.

    The second takes the outputs of the first, then those results.
    """
    later = set(own.outvars)
    before, after = [], []
    for eqn in eqns:
        if later.intersection(_variables(eqn.invars)):
            later.update(eqn.outvars)
            after.append(eqn)
        elif eqn is not own:
            before.append(eqn)
    read = _variables([*(atom for eqn in after for atom in eqn.invars), *outs])
    passed = [var for var in dict.fromkeys(read) if var not in later]
    return (
        compat.rebuilt(rule, rule.invars, before, passed),
        compat.rebuilt(rule, [*passed, *own.outvars], after, outs),
    )
