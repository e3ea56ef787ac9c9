"""A solve's settings and what it finds, which the search, the derivative and the messages share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from fdiff._compile import Construct
from fdiff._compile.flaw import Flaw
from fdiff._errors import NotDifferentiableError
from fdiff._linalg.operator import Operator
from fdiff._solve.tolerance import Tolerance
from fdiff._tracing.closures import Closure
from fdiff._tracing.info import Info


@dataclass(frozen=True)
class Settings(Construct):
    """The settings that shape the compiled code. `method` is a name that `core` knows."""

    name: str
    method: str
    tolerance: Tolerance
    max_steps: int
    check: bool
    full_output: bool
    isolated: bool

    def undefined(self, x: Any, *masks: Any, raises: bool = False) -> Array:
        """Zero, whose derivatives in `x` are NaN from order `k` on wherever `masks[k]` holds."""
        flaw = Flaw(_no_derivative, (self.name, self.isolated), site=self.site, raises=raises)
        return flaw(x, *masks)


def _no_derivative(site: str, name: str, isolated: bool) -> Exception:
    family = (
        "If the solutions form a family and your result is the same for each, pass "
        "isolated=False; or pick one with eq. Otherwise add"
    )
    return NotDifferentiableError(
        f"{name} at {site}: the solution has no derivative. The Jacobian or Hessian is singular "
        "there, or it lies at a kink, or constraints are nearly parallel, or one is about to "
        f"become active or slack.\n{family if isolated else 'Add'} a small regulariser, or "
        "pass linear_solve=truncated(steps, damping=...). In a nest, start the outer solve "
        "elsewhere. If f rounds to a lower precision than its unknowns have, use one dtype."
    )


class Tools(NamedTuple):
    """The settings that hold arrays or users' functions."""

    # How to store the Jacobian or Hessian; `None` for one unknown.
    form: Operator | None
    optimizer: Any = None
    # The user's solves with the Jacobian and with its transpose, or nothing.
    linear_solve: tuple[Closure, ...] = ()
    progress: Closure | None = None
    condensed: Operator | None = None


class Solution(NamedTuple):
    """Where a search has ended, and what the certificate says of that."""

    # The unknowns, followed by the multipliers of the constraints.
    z: Any
    # The status says this too, but XLA can drop the diagnosis if only this is used. With
    # `check=False`, a solve sets it for any finite answer.
    converged: Array
    status: Array
    # Whether the answer has a derivative.
    regular: Array
    steps: Array
    residual: Array
    # The last point evaluated, at which a failure can be replayed.
    trial: Any
    # The estimated error, shaped like `z`, and the smallest `rtol` that it would meet.
    error: Any
    accuracy: Array
    # -1 or 1 where a lower or upper bound holds a component.
    side: Any = None
    # For the derivative: the factors of a dense solve, or else the operator's `Conditioning`.
    factors: Any = None
    # The least-squares residuals, without the part that is due to the rounding of `z`.
    leftover: Any = None
    # Only with `side`: whether a constraint is weakly active.
    touches: Any = None
    # Only for an optimum with `eq` or `ineq`.
    dependence: Any = None
    # Whether the Jacobian of several unknowns is singular.
    singular: Any = None
    # Whether there is exactly one solution nearby. Set only if `factors` is a `Conditioning`.
    isolated: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SolveInfo(Info):
    """`error` is like `x`: each component's estimated error, or infinity if there is none."""

    error: Any
