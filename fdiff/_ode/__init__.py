"""Integrators of ordinary differential equations, whose derivatives control their own error."""

from fdiff._ode import kinks  # noqa: F401  (registers the rules for kinks)
from fdiff._ode.entry import odeint, odeint_until
from fdiff._ode.events import Event

__all__ = ["Event", "odeint", "odeint_until"]
