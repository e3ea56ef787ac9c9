"""The derivative operators: JAX's transforms, over any pytree, with refusals that name the fix."""

from fdiff._operators.composable import jvp_J, vjp_J
from fdiff._operators.gradients import grad, hvp, value_and_grad
from fdiff._operators.matrices import hessian, jacobian, laplacian
from fdiff._operators.scalar import D

__all__ = [
    "D",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp_J",
    "laplacian",
    "value_and_grad",
    "vjp_J",
]
