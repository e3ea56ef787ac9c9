"""Tagged forward and reverse mode in plain Python: a second opinion, and a text to learn from.

>>> D(lambda x: x * D(lambda y: x + y)(1.0))(1.0)
1.0

It works on scalars (`float`, `Fraction`, `mpmath.mpf`, `int`) in tuples, lists and dicts, and
shares no numerical code with the JAX backend. To see how tagging works, read `_tags.py`, then
`_operators.py`, then `untagged.py` for what goes wrong without it.
"""

from fdiff.reference import math, untagged
from fdiff.reference._operators import (
    D,
    grad,
    hessian,
    jacobian,
    jvp_J,
    laplacian,
    value_and_grad,
    vjp_J,
    while_loop,
)
from fdiff.reference._solvers import argmax, argmin, fixed_point, root, stationary

__all__ = [
    "D",
    "argmax",
    "argmin",
    "fixed_point",
    "grad",
    "hessian",
    "jacobian",
    "jvp_J",
    "laplacian",
    "math",
    "root",
    "stationary",
    "untagged",
    "value_and_grad",
    "vjp_J",
    "while_loop",
]
