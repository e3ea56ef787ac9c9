"""Integrators of ordinary differential equations, whose derivatives control their own error."""

from fdiff._ode import kinks  # noqa: F401  (registers the rules for kinks)
from fdiff._ode.entry import odeint, odeint_until

__all__ = ["odeint", "odeint_until"]
