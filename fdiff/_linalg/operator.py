"""The one interface to a square linear operator, whatever form it is stored in."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._linalg.vector import Vector

# A random vector of n components has about 1/√n of its length along any one direction. A solve
# that leaves this much of that has met every direction, the weakest too, in all but
# about one case in a thousand.
EVERY_DIRECTION = 2e-3


class Scaling(NamedTuple):
    """A unit for each equation and each unknown. `A` in these units is `A * columns / rows`."""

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

    # The units that equilibrate it, and those in which its solutions matter.
    balanced: Scaling
    natural: Scaling
    # Its condition number in the former; infinite if unknown.
    number: Array

    @property
    def transposed(self) -> "Conditioning":
        return Conditioning(self.balanced.transposed, self.natural.transposed, self.number)


class Goal(NamedTuple):
    """The share of a right-hand side that an iteration may leave, also after weighting both."""

    share: Array | float
    weights: Vector


class Solved(NamedTuple):
    x: Vector
    # The share of the weighted right-hand side that is left: zero for a direct solve.
    left: Array
    # False if the operator proved singular, or not positive definite although it was to be. An
    # iteration then returns in `x` a direction of negative curvature.
    sound: Array
    products: Array | int = 0

    @classmethod
    def directly(cls, x: Vector) -> "Solved":
        """From factors, which are NaN if there are none."""
        return cls(x, jnp.zeros((), x.dtype), x.finite())


Inverse = Callable[[Vector, Goal], Solved]


class Shifts(NamedTuple):
    """The matrices `s * mass - step * J`, for the real or complex `s` in `values`.

    `mass` has the form of `J`, and `None` is the identity. Only an iteration needs the rest: the
    unit of each row's residual, and `(s, r) ->` roughly the solution, for the real `s` and `r`.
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


# From right-hand sides `b[shift, column]` to the solutions, and their largest residual in `units`
# if they were iterated for.
ShiftedInverse = Callable[[Array], tuple[Array, Array | None]]


class Operator:
    """A pytree. An empty one only names a form, and `of` fills it."""

    # Whether its entries are stored: sizes are then exact, and a second solve costs little.
    explicit: ClassVar[bool] = True

    def of(self, matvec: Callable, like: Vector) -> "Operator":
        """The linear function `matvec`, on vectors like `like`, in this form."""
        raise NotImplementedError

    def around(self, x: Vector | None) -> "Operator":
        """This form for the Jacobian at `x`. With `None`, for one that no preconditioner fits."""
        return self

    def augmented(self, residuals: Vector) -> "Operator":
        """The form for a fit's system `[[bend, Jᵀ], [J, -I]]`, whose last leaves are like these."""
        raise NotImplementedError

    def impatient(self) -> "Operator":
        """This form, with iterations that stop when they stagnate."""
        return self

    def __call__(self, v: Vector) -> Vector:
        raise NotImplementedError

    def transposed(self, like: Vector) -> "Operator | None":
        """`None` if JAX cannot transpose it."""
        raise NotImplementedError

    def row_sizes(self, columns: Vector) -> Vector:
        """The size of the largest term in each row of a product with `columns`."""
        raise NotImplementedError

    def row_sums(self, columns: Vector) -> Vector:
        """The sum of the sizes of those terms, or a lower estimate of it."""
        return self.row_sizes(columns).at_least(abs(self(columns)))

    def diagonal(self, like: Vector) -> Vector:
        """Of an explicit operator."""
        raise NotImplementedError

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        """The solver for this operator in the units of `scaling`, plus the diagonal `shift`."""
        raise NotImplementedError

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        """The solver for all the shifted matrices at once. Its vectors are plain arrays."""
        raise NotImplementedError

    def regularised(self, scaling: Scaling, held: Vector, shift: Array) -> Inverse:
        """Like `factor`, if it is singular. An uneven shift is less likely to leave it so."""
        return self.factor(scaling, held + abs(held.scattered()) * shift, False)

    def resolution(self, scaling: Scaling, misfit: Array | float) -> Array:
        """The singular value, in those units, that rounding cannot tell from zero.

        `JᵀJ` amplifies only the rounding of a fit's residuals, as long as `J` is applied in turn
        and never squared. `misfit` is their length over the model's; it is 1 if there is no fit.
        """
        eps = jnp.finfo(scaling.rows.dtype).eps
        return eps * jnp.minimum(eps + misfit, 1)
