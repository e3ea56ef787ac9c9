"""Laplacians

The loss of a physics-informed network and its gradient in the weights, compiled, in float32. The
network has four tanh layers of width 128, and the batch has 1,024 points. The loss is the mean
square of the operator. Plain JAX is the best of the trace of `jax.hessian`, nested `jax.jvp` and
`jax.experimental.jet`. folx is `forward_laplacian` with dense Jacobians, its setting for a network
like this. The biharmonic is the Laplacian twice, beside nested `jax.hessian`. Each gradient is
checked against that of the trace of the Hessian.
"""

import folx
import jax
import jax.numpy as jnp
from jax.experimental.jet import jet

from experiments.harness import race, report, timed
from experiments.networks import agree, loss_gradient, points, weights
from fdiff import laplacian


def by_hessian(f):
    return lambda x: jnp.trace(jax.hessian(f)(x))


def along_axes(second):
    return lambda f: lambda x: jax.vmap(lambda v: second(f, x, v))(jnp.eye(len(x))).sum()


PLAIN = {
    "hessian": by_hessian,
    "jvp": along_axes(lambda f, x, v: jax.jvp(lambda x: jax.jvp(f, (x,), (v,))[1], (x,), (v,))[1]),
    "jet": along_axes(lambda f, x, v: jet(f, (x,), ((v, jnp.zeros_like(v)),))[1][1]),
}


def by_folx(f):
    return lambda x: folx.forward_laplacian(f)(x).laplacian


def measured(operators, dimension):
    """The seconds of a call of each, and of its first answer."""
    given = weights(dimension), points(dimension)
    compiled = {name: loss_gradient(operator) for name, operator in operators.items()}
    first = {name: timed(lambda g=g: g(*given)) for name, g in compiled.items()}
    for _, gradient in first.values():
        agree(gradient, first["hessian"][1])
    seconds = race({name: lambda g=g: g(*given) for name, g in compiled.items()}, 2)
    return seconds, {name: time for name, (time, _) in first.items()}


def row(job, operators, dimension):
    seconds, first = measured(operators, dimension)
    best = min(PLAIN.keys() & seconds, key=seconds.get)
    return {
        "job": job,
        "fdiff (ms)": 1e3 * seconds["fdiff"],
        "best plain JAX": best,
        "ratio to it": seconds["fdiff"] / seconds[best],
        "ratio to folx": seconds["fdiff"] / seconds["folx"] if "folx" in seconds else "",
        "first answer (s)": first["fdiff"],
        "plain JAX's (s)": first[best],
    }


if __name__ == "__main__":
    once = {"fdiff": laplacian, "folx": by_folx, **PLAIN}
    twice = {name: lambda f, L=once[name]: L(L(f)) for name in ("fdiff", "hessian")}
    rows = [row(f"Laplacian, {n} dimensions", once, n) for n in (3, 50)]
    report("laplacian", {"A call": [*rows, row("biharmonic, 3 dimensions", twice, 3)]})
