"""How close is close enough, for a given precision."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from fdiff._solve.vector import Vector


@dataclass(frozen=True)
class Tolerance:
    """The user's `rtol` and `atol`, or `None` for a default that follows `eps`.

    A given tolerance is binding. A default is an aim: it gives way to `loose` once rounding or a
    noisy function (an integrator, a black box) stops all progress.
    """

    eps: float
    given_rtol: float | None = None
    given_atol: float | None = None

    @property
    def rtol(self) -> float:
        return self.eps**0.5 if self.given_rtol is None else self.given_rtol

    @property
    def atol(self) -> float:
        return self.eps**0.75 if self.given_atol is None else self.given_atol

    @property
    def loose(self) -> float:
        """A relative distance that is well above noise, and over which `f` is still linear."""
        return max(self.eps**0.4, min(self.rtol, 1e-2))

    @property
    def steady(self) -> float:
        """A relative change of the Jacobian that is small enough to call the function linear."""
        return self.loose**0.5

    def aim(self, x: Vector) -> Vector:
        """The error allowed in each component."""
        return self._band(x, self.rtol, self.atol)

    def finest(self, x: Vector) -> Vector:
        """`aim`, with each default pressed as far as is of any use."""
        rtol = 8 * self.eps if self.given_rtol is None else self.rtol
        return self._band(x, rtol, self.atol**2 if self.given_atol is None else self.atol)

    def floor(self, x: Vector, unit: Array | float) -> Vector:
        """The error allowed when no step helps. Components below `unit` count as zeros."""
        rtol = self.loose if self.given_rtol is None else self.rtol
        if self.given_atol is not None:
            return self._band(x, rtol, self.atol)
        return self._band(x, rtol, self.atol + self.loose * unit + 100 * self.eps * x.largest())

    def leash(self, x: Vector) -> Vector:
        """How far from another method's answer the solution may lie and still confirm it."""
        if self.given_rtol is not None or self.given_atol is not None:
            return self.floor(x, 0.1) * 2
        return self._band(x, self.eps**0.25, self.eps**0.25)

    def _band(self, x: Vector, rtol: float, atol: Array | float) -> Vector:
        return abs(x) * rtol + (atol + float(jnp.finfo(x.dtype).tiny))
