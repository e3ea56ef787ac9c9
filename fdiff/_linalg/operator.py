"""The one interface to a square linear operator, whatever form it is stored in."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._linalg.vector import Vector

# A random vector of n components has about 1/√n of its length along any one direction. If a solve
# for it reaches a relative residual of this number over √n, it has resolved every direction,
# including the nearest to singular, in all but about one case in a thousand.
EVERY_DIRECTION = 2e-3


class Scaling(NamedTuple):
    """A scale, or *unit*, for each equation and unknown. Scaled, `A` is `A * columns / rows`."""

    rows: Vector
    columns: Vector

    @classmethod
    def symmetric(cls, columns: Vector) -> "Scaling":
        return cls(columns**-1, columns)

    @property
    def transposed(self) -> "Scaling":
        return Scaling(self.columns**-1, self.rows**-1)


class Conditioning(NamedTuple):
    """What is known of an operator beforehand."""

    # The scaling that equilibrates it, and the one in which its solutions' errors are judged.
    balanced: Scaling
    natural: Scaling
    # Its condition number after equilibration; infinite if unknown.
    number: Array

    @property
    def transposed(self) -> "Conditioning":
        return Conditioning(self.balanced.transposed, self.natural.transposed, self.number)


class Goal(NamedTuple):
    """The relative residual, `share`, that an iteration must reach with and without `weights`."""

    share: Array | float
    weights: Vector


class Solved(NamedTuple):
    x: Vector
    # The weighted relative residual that was reached; zero for a direct solve.
    left: Array
    # False if the operator proved singular, or indefinite where it had to be positive definite. In
    # the second case an iterative solve returns a direction of negative curvature in `x`.
    sound: Array
    products: Array | int = 0

    @classmethod
    def directly(cls, x: Vector) -> "Solved":
        """The result of a direct solve, in which a failed factorisation shows as NaN."""
        return cls(x, jnp.zeros((), x.dtype), x.finite())


Inverse = Callable[[Vector, Goal], Solved]


class Shifts(NamedTuple):
    """The matrices `s * mass - step * J`, for the real or complex `s` in `values`.

    `mass` is stored like `J`, and `None` is the identity. Only iterative solves need `units`, the
    scale of each row's residual, and `precondition(s, r)`, a rough solve for real `s` and `r`.
    """

    values: np.ndarray
    mass: "Operator | None"
    step: Array
    units: Array
    precondition: Callable[[Array, Array], Array]

    @property
    def dtype(self) -> Any:
        real = self.step.dtype
        return jnp.result_type(np.complex64, real) if np.iscomplexobj(self.values) else real


# Maps right-hand sides `b[shift, column]` to the solutions and, if the solve is iterative, their
# largest residual in `units`.
ShiftedInverse = Callable[[Array], tuple[Array, Array | None]]


class Operator:
    """A pytree. An empty instance only names a storage format, or *form*, and `of` fills it."""

    # Whether its entries are stored: sizes are then exact, and a second solve costs little.
    explicit: ClassVar[bool] = True

    def of(self, matvec: Callable, like: Vector) -> "Operator":
        """The linear function `matvec`, on vectors like `like`, in this form."""
        raise NotImplementedError

    def around(self, x: Vector | None) -> "Operator":
        """This form, preconditioned for the Jacobian at `x`. `None` drops the preconditioner."""
        return self

    def augmented(self, residuals: Vector) -> "Operator":
        """This form for the augmented least-squares system `[[bend, Jᵀ], [J, -I]]`, where `bend` is
        the Hessian's second-order term. Its last leaves are shaped like `residuals`."""
        raise NotImplementedError

    def impatient(self) -> "Operator":
        """This form, with iterations that stop when they stagnate."""
        return self

    def __call__(self, v: Vector) -> Vector:
        raise NotImplementedError

    def transposed(self, like: Vector) -> "Operator | None":
        """The transposed operator, or `None` if JAX cannot transpose it."""
        raise NotImplementedError

    def row_sizes(self, columns: Vector) -> Vector:
        """The size of the largest term in each row of a product with `columns`."""
        raise NotImplementedError

    def row_sums(self, columns: Vector) -> Vector:
        """Each row's sum of absolute terms in a product with `columns`, or a lower estimate."""
        return self.row_sizes(columns).at_least(abs(self(columns)))

    def diagonal(self, like: Vector) -> Vector:
        """The diagonal. Only an explicit operator has this."""
        raise NotImplementedError

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        """The solver for this operator in the units of `scaling`, plus the diagonal `shift`."""
        raise NotImplementedError

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        """The solver for all the shifted matrices at once. Its vectors are plain arrays."""
        raise NotImplementedError

    def regularised(self, scaling: Scaling, held: Vector, shift: Array) -> Inverse:
        """`factor` for a singular operator. An uneven shift is less likely to leave it singular."""
        return self.factor(scaling, held + abs(held.scattered()) * shift, False)

    def resolution(self, scaling: Scaling, misfit: Array | float) -> Array:
        """The largest singular value of the scaled operator that rounding cannot tell from zero.

        In least squares, `JᵀJ` amplifies only the residuals' rounding, provided that `J` and `Jᵀ`
        are applied in turn. `misfit` is the residuals' norm over the model's, and otherwise 1.
        """
        eps = jnp.finfo(scaling.rows.dtype).eps
        return eps * jnp.minimum(eps + misfit, 1)
