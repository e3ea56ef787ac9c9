"""How accurate an answer must be."""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.vector import Vector

Sized = TypeVar("Sized", Array, Vector)

# A component below this fraction of its scale counts as zero, and gets an absolute tolerance.
ZERO = 0.03
# An unknown is not resolved below this fraction of its start. A solution of exactly zero offers no
# other scale, and this one still resolves sizes of 1e-12 from a start of one.
NEGLIGIBLE = 1e-15
# The error, in eps times its scale, that a component is always allowed. It matters in bfloat16.
ROUNDINGS = 8
# Quadratic convergence has reached any tolerance long before this many steps.
PLAIN_STEPS = 24


@dataclass(frozen=True)
class Tolerance:
    """The user's `rtol` and `atol`, or `None` for a default that follows `eps`.

    A given tolerance is binding. For a default, methods stop at the `aim` and the certificate
    allows the `floor`, so that rounding or a noisy function (an integrator) is no failure.
    """

    eps: float
    given_rtol: float | None = None
    given_atol: float | None = None

    @property
    def rtol(self) -> float:
        """The default is √eps: one more Newton step squares that, and so reaches rounding."""
        return self.eps**0.5 if self.given_rtol is None else self.given_rtol

    @property
    def loose(self) -> float:
        """A relative distance that is well above noise, and over which `f` is still linear."""
        return self.eps**0.4

    @property
    def near(self) -> float:
        """The relative distance within which Newton's method is expected to need no safeguard."""
        return self.loose**0.5

    @property
    def linear(self) -> float:
        """The relative residual at which an iterative solve for a derivative stops."""
        return self.eps**0.75 if self.given_rtol is None else max(self.rtol, self.eps)

    @property
    def derivative(self) -> float:
        """The largest estimated relative error with which a derivative is returned."""
        return max(self.eps**0.3, min(self.rtol, 1e-2))

    def aim(self, x: Sized, unit: Any) -> Sized:
        return self._band(x, self.rtol, unit * (ZERO * max(self.rtol, self.eps**0.5)))

    def floor(self, x: Sized, unit: Any) -> Sized:
        rtol = self.loose if self.given_rtol is None else self.rtol
        return self._band(x, rtol, unit * (ZERO * max(rtol, self.loose) + ROUNDINGS * self.eps))

    def radius(self, x: Vector) -> Vector:
        """How far from another method's answer the solution may lie and still confirm it."""
        unit = jnp.maximum(x.norm() / x.size**0.5, 1)
        if self.given_rtol is not None or self.given_atol is not None:
            return self.floor(x, unit) * 2
        return (abs(x) + unit) * self.eps**0.25

    def _band(self, x: Sized, rtol: float, atol: Any) -> Sized:
        atol = atol if self.given_atol is None else self.given_atol
        return abs(x) * rtol + (atol + float(jnp.finfo(x.dtype).tiny))
