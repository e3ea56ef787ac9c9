"""Integrators of ordinary differential equations, whose derivatives control their own error.

A *level* is a switching function, and its *cell* is the interval between two switches that it lies
in. A step's *excess* is its error norm, at most 1 if it is accepted. A *row* of the state is the
user's state or one of its tangents. A *lane* is one member of a `vmap` batch.
"""

from fdiff._ode import kinks  # noqa: F401  (registers the rules for kinks)
from fdiff._ode.entry import odeint, odeint_until
from fdiff._ode.events import Event

__all__ = ["Event", "odeint", "odeint_until"]
