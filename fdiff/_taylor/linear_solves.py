"""The series of `x` in `A x = b`. Every coefficient reuses the solve at `t = 0`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.walker import bind
from fdiff._taylor.expansion import Expansion
from fdiff._taylor.series import Value, head


def custom(walker: Expansion, eqn: JaxprEqn, *values: Value) -> list[Value]:
    """`lax.custom_linear_solve`, behind `jnp.linalg.solve`, `inv` and the iterative solvers."""
    lengths = eqn.params["const_lengths"]
    consts, b = values[: sum(lengths)], list(values[sum(lengths) :])
    solve = lambda b: bind(eqn, [*map(head, consts), *b])
    solved = solve(list(map(head, b)))

    def residual(x: list[Value]) -> list[Value]:
        ax = walker.run(eqn.params["jaxprs"].matvec, [*consts[: lengths.matvec], *x])
        return walker.apply(lambda ax, b: list(map(jnp.subtract, ax, b)), ax, b)

    x = walker.implicit(residual, solved[: len(b)], lambda r: solve(r)[: len(b)])
    return x + solved[len(b) :]


def triangular(walker: Expansion, eqn: JaxprEqn, a: Value, b: Value) -> list[Value]:
    solve = lambda b: bind(eqn, [head(a), *b])
    left_over = lambda a, x, b: [_triangular_product(a, x, eqn.params) - b]
    return walker.implicit(lambda x: walker.apply(left_over, a, *x, b), solve([head(b)]), solve)


def _triangular_product(a: Array, x: Array, params: dict[str, Any]) -> Array:
    a = jnp.tril(a) if params["lower"] else jnp.triu(a)
    a = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, a) if params["unit_diagonal"] else a
    a = a.mT if params["transpose_a"] else a
    a = a.conj() if params["conjugate_a"] else a
    factors = (a, x) if params["left_side"] else (x, a)
    return jnp.matmul(*factors, precision=lax.Precision.HIGHEST)
