"""Finite differences with error estimates, for plain Python functions and through black boxes."""

from fdiff.numerical._operators import D, Estimate, grad, hessian, jacobian
from fdiff.numerical._propagate import propagate

__all__ = ["D", "Estimate", "grad", "hessian", "jacobian", "propagate"]
