"""What a custom rule in a loop's body changes at second order."""

from collections.abc import Callable
from typing import Any

import jax

from fdiff._jaxpr.walker import contains, equations, has_custom_rule
from fdiff._loop.zeros import only
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import perturbed, push


def has_reverse_rule(f: Closure) -> bool:
    return contains(f.program.jaxpr, {"custom_vjp_call"})


def forward_half(f: Closure, params: list[Any], dx: list[Any]) -> Callable:
    """`x -> f(params, x)` as it runs while differentiated in `params`, and in `x` along `dx`.

    JAX then runs a rule's forward half in place of its function. The next derivative must see that
    half, for it may be in forward mode, which the function itself refuses.
    """
    if not any(map(has_custom_rule, equations(f.program.jaxpr))):
        return lambda x: f(params, x)
    if not has_reverse_rule(f):
        # A `custom_jvp` rule's value stands in for its function likewise. Any tangent will do.
        return lambda x: push(f, (params, x), (params, only(x, dx)))[0]

    def half(x: list[Any]) -> list[Any]:
        leaves, _, frame = perturbed((params, x), (params, dx))
        return jax.vjp(lambda leaves: f(*frame.fill(leaves)), leaves)[0]

    return half


def is_linear(backward: Closure) -> bool:
    """Whether JAX can tell that `backward(x, a)` is linear in `a`. A clipped gradient is not."""

    def transposed(x: list[Any], a: list[Any]) -> Any:
        return jax.linear_transpose(lambda a: backward(x, a), a)(backward(x, a))

    try:
        jax.eval_shape(transposed, *backward.parameters)
    except Exception:  # Each primitive refuses in its own way.
        return False
    return True
