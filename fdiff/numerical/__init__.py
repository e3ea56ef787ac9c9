"""Errors: those of finite differences, for plain Python and black boxes, and those of rounding."""

from fdiff.numerical._operators import D, Estimate, grad, hessian, jacobian
from fdiff.numerical._propagate import propagate
from fdiff.numerical._rounding import cancellations, rounding

__all__ = ["D", "Estimate", "cancellations", "grad", "hessian", "jacobian", "propagate", "rounding"]
