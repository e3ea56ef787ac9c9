"""The examples of Siskind and Pearlmutter's paper and slides, as programs for either backend."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fdiff._derived import AgentModel, agent, double_agent, invert, minimax, saddle_point

# The slides' stopping distance. Their Newton iteration returns the point before the last step.
_EPSILON = 1e-5


class Example(NamedTuple):
    """`program(ad, *args)` should give `expected`, within `atol` if its own method is inexact."""

    program: Callable
    args: tuple
    expected: Any
    atol: float | None = None


def constant_one(ad: Any, x: Any) -> Any:
    """The paper's expression (2), which an operator without tags evaluates to 2."""
    return ad.D(lambda x: x * ad.D(lambda y: x + y)(1.0))(x)


def referential_transparency(ad: Any, x: Any) -> Any:
    """`c` is 1 everywhere, so writing 1 for `c(x)` must change nothing."""
    c = lambda x: ad.D(lambda y: x + y)(1.0)
    return ad.D(lambda x: x * c(x))(x), ad.D(lambda x: x * 1)(x)


def fan_out(ad: Any, x: Any) -> Any:
    """Thirty doublings: 2³⁰ paths from the result to the argument, swept in thirty steps."""

    def doubled(x: Any) -> Any:
        for _ in range(30):
            x = x + x
        return x

    return ad.grad(doubled)(x)


def _polar(ad: Any) -> Callable:
    return lambda p: (p[0] * ad.math.cos(p[1]), p[0] * ad.math.sin(p[1]))


def _area(p: tuple) -> Any:
    return p[0] * p[1]


def forward_composition(ad: Any, p: tuple, dp: tuple) -> Any:
    """The transform of a composition is the composition of the transforms."""
    whole = ad.jvp_J(lambda p: _area(_polar(ad)(p)))(p, dp)
    return whole[1], ad.jvp_J(_area)(*ad.jvp_J(_polar(ad))(p, dp))[1]


def reverse_composition(ad: Any, p: tuple) -> Any:
    """The same law for backpropagators."""
    _, whole = ad.vjp_J(lambda p: _area(_polar(ad)(p)))(p)
    _, chained = ad.vjp_J(_area)(*ad.vjp_J(_polar(ad))(p))
    return whole(1.0), chained(1.0)


def _root(ad: Any, f: Callable, x: Any) -> Any:
    advance = lambda x: (x, x - f(x) / ad.D(f)(x))
    apart = lambda pair: ad.math.abs(pair[0] - pair[1]) > _EPSILON
    return ad.while_loop(apart, lambda pair: advance(pair[1]), advance(x))[0]


def _argmin(ad: Any, f: Callable, x: Any) -> Any:
    return _root(ad, ad.D(f), x)


def newton_root(ad: Any, p: Any) -> Any:
    """A square root by Newton's iteration, written on top of `D`."""
    return _root(ad, lambda x: x * x - p, 1.0)


def newton_argmin(ad: Any, p: Any) -> Any:
    """A minimum, as a root of the derivative."""
    return _argmin(ad, lambda x: ad.math.exp(x) - p * x, 0.0)


def gradient_descent(ad: Any, start: tuple) -> Any:
    """Steepest descent whose line search is Newton's: derivatives nested two deep."""
    # Away from the origin, float32 is too coarse for the slides' line search ever to stop.
    f = lambda p: p[0] ** 2 + 2 * p[1] ** 2 + p[0] * p[1]

    def descend(state: tuple) -> tuple:
        (x, y), (gx, gy) = state
        k = _argmin(ad, lambda k: f((x + k * gx, y + k * gy)), 0.0)
        point = (x + k * gx, y + k * gy)
        return point, ad.grad(f)(point)

    steep = lambda state: ad.math.sqrt(state[1][0] ** 2 + state[1][1] ** 2) > _EPSILON
    return ad.while_loop(steep, descend, (start, ad.grad(f)(start)))[0]


def _payoff(a: Any) -> Callable:
    return lambda x, y: (y - 4) ** 2 - (x - a) ** 2


def newton_saddle(ad: Any, a: Any) -> Any:
    """The slides' nested iterations, which settle on any stationary point."""
    f = _payoff(a)
    reply = lambda x: _argmin(ad, lambda y: -f(x, y), 0.0)
    x = _argmin(ad, lambda x: f(x, reply(x)), 0.0)
    return x, reply(x)


def saddle(ad: Any, a: Any) -> Any:
    """The same payoff, which has its maximum in `x` and its minimum in `y`."""
    return saddle_point(_payoff(a), backend=ad)


def min_of_max(ad: Any, a: Any) -> Any:
    return minimax(lambda x, y: (x - a) ** 2 - (y - 4) ** 2 + x * y, backend=ad)


def function_inversion(ad: Any, y: Any) -> Any:
    """The inverse of `exp`, and its derivative."""
    return ad.value_and_grad(invert(ad.math.exp, backend=ad))(y)


def _same(state: Any) -> Any:
    return state


def _seeking(goal: float, effect: float) -> AgentModel:
    return AgentModel(lambda s, a: s + effect * a, _same, lambda o: -((o - goal) ** 2))


def rational_agent(ad: Any, observation: Any) -> Any:
    return agent(_seeking(1, effect=1), observation, backend=ad)


def pair_of_agents(ad: Any, observation: Any) -> Any:
    """The second agent overrates its effect twofold, and the first allows for that."""
    return double_agent(
        _seeking(1, effect=1), _seeking(5, effect=2), _same, observation, backend=ad
    )


# The area is r² sin(2θ) / 2; these are its partials at r = 2, θ = 1/2.
_SLOPES = (2 * math.sin(1), 4 * math.cos(1))

EXAMPLES = (
    Example(constant_one, (1.0,), 1),
    Example(referential_transparency, (1.0,), (1, 1)),
    Example(fan_out, (1.0,), 2**30),
    Example(forward_composition, ((2.0, 0.5), (1.0, 1.0)), (sum(_SLOPES),) * 2),
    Example(reverse_composition, ((2.0, 0.5),), (_SLOPES,) * 2),
    Example(newton_root, (2.0,), math.sqrt(2), _EPSILON),
    Example(newton_argmin, (2.0,), math.log(2), _EPSILON),
    Example(gradient_descent, ((1.0, 2.0),), (0, 0), _EPSILON),
    Example(newton_saddle, (3.0,), (3, 4)),
    Example(saddle, (3.0,), (3, 4)),
    Example(min_of_max, (3.0,), (0.8, 4.4)),
    Example(function_inversion, (2.0,), (math.log(2), 0.5)),
    Example(rational_agent, (2.0,), -1),
    Example(pair_of_agents, (2.0,), -5),
)
