"""A dense matrix, factored on the device. Where float32 is not enough, float64 takes over."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._device.lanes import when
from fdiff._device.mesh import vary, varying
from fdiff._linalg import accuracy
from fdiff._linalg.direct import LU, Cholesky
from fdiff._linalg.factors import lu, times
from fdiff._tracing.scattered import scattered
from fdiff.linalg._sparse import Sparse, lopsided


class Factored(NamedTuple):
    factors: LU | Cholesky
    doubt: Array


def _factored(a: Array, definite: bool, dtype: Any) -> Factored:
    wide = a.astype(dtype)
    if definite:
        factors: Any = Cholesky.of((wide + wide.T) / 2)
    else:
        rows = abs(wide).max(1)
        balanced = wide / rows[:, None]
        factors = LU(*lu(balanced), rows, 1 / abs(balanced).max(0))
    left, right = accuracy.weakest(factors, scattered(wide[0]))
    doubt = accuracy.doubt(left, right, a, (np.s_[:, None], np.s_[None]))
    if definite:
        doubt = jnp.where(
            lopsided(a - a.T, a.diagonal()[:, None], a.diagonal()).any(), np.inf, doubt
        )
    return Factored(factors, doubt)


@dataclass(frozen=True)
class _Factor(Construct):
    """Apart from the solves, so that the lanes of a `vmap` over right-hand sides share it."""

    definite: bool

    def run(self, a: Array) -> Factored:
        return _factored(a, self.definite, a.dtype)

    def result(self, a: Array) -> Factored:
        like: Any = lambda dtype, shape=a.shape[:1]: jax.ShapeDtypeStruct(shape, dtype)
        real, both = np.finfo(a.dtype).dtype, like(a.dtype, a.shape)
        factors: Any = (
            Cholesky(both) if self.definite else LU(both, like(np.int32), *[like(real)] * 2)
        )
        return Factored(factors, like(real, ()))


class Dense(NamedTuple):
    values: Array
    factored: Factored

    @classmethod
    def of(cls, a: Array, definite: bool) -> "Dense":
        return cls(a, _Factor(definite)(lax.stop_gradient(a)))

    def times(self, x: Array, transposed: bool) -> Array:
        if len(x) == 1:  # At full precision, XLA's product with a vector is slow on a CPU.
            return (self.values * (x.T if transposed else x)).sum(0 if transposed else 1)[None]
        return times(x, self.values if transposed else self.values.T)

    def solved(self, b: Array | None, transposed: bool, aim: float, judged: bool) -> tuple:
        """The solutions and their errors; in double precision if those miss the `aim`.

        The conditioning of a matrix that has been `judged` is not measured there again.
        """
        axes = varying((self, b))
        first = vary(self.attempt(b, transposed, aim), axes)
        if np.finfo(self.values.dtype).bits == 64:
            return first
        again = _InDouble(isinstance(self.factored.factors, Cholesky), transposed, aim, judged)
        second = lambda: lax.platform_dependent(
            tpu=lambda: first, default=lambda: vary(again(self.values, b), axes)
        )
        return when(~(first[1] <= aim).all(), second, first)

    def logdet(self, aim: float) -> tuple[Array, Array]:
        return self.solved(None, False, aim, False)

    def attempt(self, b: Array | None, transposed: bool, aim: float) -> tuple[Array, Array]:
        """With no `b`, the log-determinant."""
        factors, doubt = self.factored
        if isinstance(factors, LU):
            product = partial(self.times, transposed=transposed)
            x, change = accuracy.refined(factors, product, b, transposed, aim)
            return x, jnp.maximum(change, doubt)
        if b is None:
            return 2 * jnp.log(factors.lower.diagonal()).sum(), doubt
        return factors.solve(b), jnp.full((len(b), 1), doubt)  # It is stable without refinement.

    def as_sparse(self) -> Sparse:
        """From concrete values."""
        a = np.asarray(self.values)
        return Sparse(a[a != 0], np.argwhere(a != 0), len(a))


@dataclass(frozen=True)
class _InDouble(Construct):
    """`Dense.attempt` with new factors in double precision."""

    definite: bool
    transposed: bool
    aim: float
    judged: bool
    double = True

    def run(self, a: Array, b: Array | None) -> tuple[Array, Array]:
        wide = np.promote_types(a.dtype, np.float64)
        factors, doubt = _factored(a, self.definite, wide)
        matrix = Dense(a.astype(wide), Factored(factors, jnp.zeros(()) if self.judged else doubt))
        x, error = matrix.attempt(b if b is None else b.astype(wide), self.transposed, self.aim)
        return x.astype(a.dtype), error.astype(np.float32)
