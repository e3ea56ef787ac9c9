"""A dense matrix, factored on the device. Where float32 is not enough, float64 takes over."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._device.lanes import when
from fdiff._device.mesh import vary, varying
from fdiff._linalg import accuracy
from fdiff._linalg.direct import LU, Cholesky
from fdiff._linalg.factors import times
from fdiff._tracing.scattered import scattered
from fdiff.linalg._sparse import lopsided


class Factored(NamedTuple):
    factors: LU | Cholesky
    doubt: Array


def _factored(a: Array, definite: bool, dtype: Any) -> Factored:
    wide = a.astype(dtype)
    if definite:
        factors: Any = Cholesky.of((wide + wide.T) / 2)
    else:
        factors = LU.of(wide, jnp.ones_like(wide[0].real))
        factors = factors._replace(columns=1 / _times(abs(wide), 1 / factors.rows[None], True)[0])
    left, right = accuracy.weakest(factors, scattered(wide[0]))
    doubt = accuracy.doubt(left, right, a, (np.s_[:, None], np.s_[None]))
    if definite:
        skewed = lopsided(a - a.T, a.diagonal()[:, None], a.diagonal())
        doubt = jnp.where(skewed.any(), np.inf, doubt)
    return Factored(factors, doubt)


@dataclass(frozen=True)
class _Factor(Construct):
    """It is a construct of its own, so that all right-hand sides of a `vmap` share the factors."""

    definite: bool

    def run(self, a: Array) -> Factored:
        return _factored(a, self.definite, a.dtype)


def _times(a: Array, x: Array, transposed: bool) -> Array:
    if len(x) == 1:  # At full precision, XLA's product with a vector is slow on a CPU.
        return (a * (x.T if transposed else x)).sum(0 if transposed else 1)[None]
    return times(x, a if transposed else a.T)


class Dense(NamedTuple):
    values: Array
    factored: Factored

    @classmethod
    def of(cls, a: Array, definite: bool) -> "Dense":
        return cls(a, _Factor(definite)(lax.stop_gradient(a)))

    def times(self, x: Array, transposed: bool) -> Array:
        return _times(self.values, x, transposed)

    def solved(self, b: Array, transposed: bool, aim: float, judged: bool) -> tuple:
        """The solutions, their errors, and the share by which rounding the entries moves them.

        If the matrix has been `judged` already, its conditioning is not measured again.
        """
        return *self._precisely(b, transposed, aim, judged), self.factored.doubt

    def logdet(self, aim: float) -> tuple[Array, Array]:
        return self._precisely(None, False, aim, False)

    def _precisely(self, b: Array | None, transposed: bool, aim: float, judged: bool) -> tuple:
        """In float32, one correction must meet the `aim`, or else double precision takes over."""
        axes = varying((self, b))
        refined = lambda aim: vary(self.attempt(b, transposed, aim), axes)
        if np.finfo(self.values.dtype).bits == 64:
            return refined(aim)
        again = _InDouble(isinstance(self.factored.factors, Cholesky), transposed, aim, judged)
        second = lambda: lax.platform_dependent(
            tpu=lambda: refined(aim), default=lambda: vary(again(self.values, b), axes)
        )
        return when(~((first := refined(None))[1] <= aim).all(), second, first)

    def attempt(self, b: Array | None, transposed: bool, aim: float | None) -> tuple:
        """The solutions, or without `b` the log-determinant, and their relative errors."""
        factors, doubt = self.factored
        if isinstance(factors, LU):
            x, errors = accuracy.refined(factors, _times, self.values, b, transposed, aim)
            return x, jnp.maximum(errors, doubt)
        if b is None:
            return 2 * jnp.log(factors.lower.diagonal()).sum(), doubt
        return factors.solve(b), jnp.full((len(b), 1), doubt)  # It is stable without refinement.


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
