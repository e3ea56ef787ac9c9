"""Derivatives that are right however you nest them, and loud when they cannot be.

Names are imported on first use, so that `fdiff.reference` works without JAX.
"""

from importlib import import_module as _import_module
from threading import RLock as _RLock
from typing import TYPE_CHECKING as _TYPE_CHECKING

from fdiff._errors import (
    ConvergenceError,
    FdiffError,
    NotDifferentiableError,
    NumericalFallbackWarning,
    Status,
)
from fdiff._loading import load_context as _load_context

_load_context()
# Threads that import packages at once can each be handed a module that the other has half loaded.
_importing = _RLock()

_SUBMODULES = ("kinks", "linalg", "math", "numerical", "reference", "testing")
_NAMES = {
    "_derived": "AgentModel agent double_agent invert minimax saddle_point",
    "_loop": "while_loop",
    "_ode": "Event odeint odeint_until",
    "_operators": "D grad hessian hvp jacobian jvp_J laplacian value_and_grad vjp_J",
    "_quad": "quad",
    "_rewrite": "checked differentiable",
    "_solve": """argmax argmin complementarity fixed_point least_squares max_value min_value root
        stationary truncated""",
    "_sparse": "sparse_hessian sparse_jacobian sparsity",
    "_taylor": "taylor",
    "numerical._blackbox": "blackbox",
}
_HOME = {name: module for module, names in _NAMES.items() for name in names.split()}

if _TYPE_CHECKING:
    from fdiff import kinks, linalg, math, numerical, reference, testing
    from fdiff._derived import AgentModel, agent, double_agent, invert, minimax, saddle_point
    from fdiff._loop import while_loop
    from fdiff._ode import Event, odeint, odeint_until
    from fdiff._operators import (
        D,
        grad,
        hessian,
        hvp,
        jacobian,
        jvp_J,
        laplacian,
        value_and_grad,
        vjp_J,
    )
    from fdiff._quad import quad
    from fdiff._rewrite import checked, differentiable
    from fdiff._solve import (
        argmax,
        argmin,
        complementarity,
        fixed_point,
        least_squares,
        max_value,
        min_value,
        root,
        stationary,
        truncated,
    )
    from fdiff._sparse import sparse_hessian, sparse_jacobian, sparsity
    from fdiff._taylor import taylor
    from fdiff.numerical._blackbox import blackbox
else:

    def __getattr__(name: str) -> object:
        if name not in _HOME and name not in _SUBMODULES:
            raise AttributeError(f"module 'fdiff' has no attribute {name!r}")
        with _importing:
            module = _import_module(f"fdiff.{_HOME.get(name, name)}")
        value = globals()[name] = getattr(module, name) if name in _HOME else module
        return value

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = [
    "AgentModel",
    "ConvergenceError",
    "D",
    "Event",
    "FdiffError",
    "NotDifferentiableError",
    "NumericalFallbackWarning",
    "Status",
    "agent",
    "argmax",
    "argmin",
    "blackbox",
    "checked",
    "complementarity",
    "differentiable",
    "double_agent",
    "fixed_point",
    "grad",
    "hessian",
    "hvp",
    "invert",
    "jacobian",
    "jvp_J",
    "kinks",
    "laplacian",
    "least_squares",
    "linalg",
    "math",
    "max_value",
    "min_value",
    "minimax",
    "numerical",
    "odeint",
    "odeint_until",
    "quad",
    "reference",
    "root",
    "saddle_point",
    "sparse_hessian",
    "sparse_jacobian",
    "sparsity",
    "stationary",
    "taylor",
    "testing",
    "truncated",
    "value_and_grad",
    "vjp_J",
    "while_loop",
]
