"""Roots, fixed points and optima, with derivatives from the optimality condition.

A *search* proposes an answer, and the *certificate*, a Kantorovich test, accepts or rejects it. A
*unit* is the scale of an unknown or an equation, and a *share* is a fraction. A *fit* is a
least-squares problem, and a *family* is a continuum of solutions. A component is *held* if it is
fixed at an active bound. A *lane* is one problem of a `vmap`, and a *wide* batch has many. A *nest*
is a solve whose function holds another construct. To *polish* an answer is to take the
certificate's own Newton step from it.
"""

from fdiff._solve import rules  # noqa: F401
from fdiff._solve.entry import (  # noqa: F401
    argmax,
    argmin,
    complementarity,
    fixed_point,
    least_squares,
    max_value,
    min_value,
    root,
    stationary,
)
from fdiff._solve.truncated import truncated  # noqa: F401
