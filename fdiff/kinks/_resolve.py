"""`resolve` and `one_sided`: a function evaluated at a nearby point, and joined to its value."""

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._tracing.closures import Closure, pruned, stage_part
from fdiff._tracing.directions import along
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import Frame, PyTree, is_concrete, is_inexact, perturbed, split
from fdiff.kinks import _extrema
from fdiff.kinks._markers import spoiled
from fdiff.kinks._nearby import Policy, Probe
from fdiff.kinks._programs import frozen
from fdiff.kinks._resolving import Quiet, Resolving, lost, ray, resolved_at, seeded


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
        return out.fill(resolved_at(policy, g.program.jaxpr, [], operands, seeded))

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
            nearby = walker.run(g.program.jaxpr, [*map(Probe, g.consts), *ray(leaves, tangents)])
            ys = Quiet().run(g.program.jaxpr, [*g.consts, *leaves])
            known = lambda y, p: spoiled(p.filled().slope, lost(walker, y, p))
            slope = lambda y, p: known(y, p) * jnp.where(jnp.isnan(frozen(y)), jnp.nan, 1)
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
    is_output = lambda y: is_inexact(y) or not is_concrete(y)
    with restated(who):
        return stage_part(lambda *leaves: f(*frame.fill(leaves)), is_output, *leaves)
