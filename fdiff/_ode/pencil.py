"""The linear algebra of the equation at one instant, in the form that suits its structure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._linalg.operator import Operator, ShiftedInverse, Shifts
from fdiff._linalg.vector import Vector, nonzero
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import is_inexact


class Pencil(NamedTuple):
    """The matrices `s * mass - h * jacobian`, where no `mass` is the identity.

    `precondition(gamma, r)` roughly solves with `mass - gamma * jacobian`.
    """

    jacobian: Operator
    mass: Operator | None
    precondition: Callable[[Array, Array], Array] | None

    def transposed(self, like: Array) -> "Pencil":
        def backwards(gamma: Array, r: Array) -> Array:
            assert self.precondition is not None
            return jax.vjp(partial(self.precondition, gamma), r)[1](r)[0]

        flip: Callable = lambda operator: operator and operator.transposed(Vector([like]))
        return Pencil(flip(self.jacobian), flip(self.mass), self.precondition and backwards)

    def solver(self, shifts: np.ndarray, h: Array, tolerance: Array) -> ShiftedInverse:
        charge, rate = self.sizes(tolerance)
        units, rough = nonzero(jnp.where(charge > 0, charge, jnp.abs(h) * rate)), self.precondition
        inverse = lambda s, r: r / units * tolerance if rough is None else rough(h / s, r) / s
        return self.jacobian.shifted(Shifts(shifts, self.mass, h, units, inverse))

    def sizes(self, y: Array) -> tuple[Array, Array]:
        """The size of each row's terms in the products of the mass and the Jacobian with `y`."""
        of = lambda operator: operator.row_sums(Vector([jnp.abs(y)])).leaves[0]
        return jnp.abs(y) if self.mass is None else of(self.mass), of(self.jacobian)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Instant:
    """`charge(y') = rate(y)` at one time and in one mode, as in `Problem`.

    `precondition` takes `(y, gamma, r)`, and a `brief` time is a negligible `gamma`.
    """

    rate: Closure
    charge: Closure | None
    precondition: Closure | None
    algebraic: Array | None
    rtol: Array
    atol: Array
    brief: Array
    form: Operator = field(metadata={"static": True})

    def tolerance(self, y: Array) -> Array:
        return self.atol + self.rtol * jnp.abs(y)

    def pencil(self, y: Array) -> Pencil:
        rough = self.precondition and partial(self.precondition, y)
        return Pencil(self._operator(self.rate, y), self._mass(y), rough)

    def constraints(self, y: Array) -> Array:
        """The algebraic rows of the rate."""
        return jnp.where(False if self.algebraic is None else self.algebraic, self.rate(y), 0)

    def pinned(self, y: Array) -> Pencil:
        """For `s = h = 1`: the Jacobian of the charge less the constraints. Index 1 inverts it."""

        def rough(gamma: Array, r: Array) -> Array:
            assert self.precondition is not None
            weights = 1 if self.algebraic is None else jnp.where(self.algebraic, self.brief, 1)
            return self.precondition(y, self.brief, weights * r)

        rows = jnp.zeros_like if self.algebraic is None else self.constraints
        return Pencil(self._operator(rows, y), self._mass(y), self.precondition and rough)

    def _mass(self, y: Array) -> Operator | None:
        return None if self.charge is None else self._operator(self.charge, y)

    def _operator(self, f: Callable, y: Array) -> Operator:
        linear = jax.linearize(f, y)[1]
        operator = self.form.of(lambda v: v.map(linear), Vector([y]))
        # An infinite slope, as of a square root at zero, would stall a step that is otherwise easy.
        return jax.tree.map(_finite, operator)


def _finite(x: Any) -> Any:
    return jnp.where(jnp.isfinite(x), x, 0) if is_inexact(x) else x
