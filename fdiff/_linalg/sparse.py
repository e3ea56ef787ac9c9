"""Sparse matrices: entries by coloured passes, factors by SciPy on the host."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._device.callbacks import callback
from fdiff._linalg.operator import Goal, Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.superlu import HostSolver
from fdiff._linalg.vector import Vector
from fdiff._sparse.plan import Plan, pattern_for, plan_for
from fdiff._tracing.closures import Closure, stage


def _shifted(f: Callable[[Vector], Vector], like: Vector) -> Closure:
    """The whole diagonal is stored, for shifts."""
    return stage(lambda xs, _: list((f(Vector(xs)) + Vector(xs)).leaves), list(like.leaves), [])


def plan_of(f: Callable[[Vector], Vector], like: Vector) -> Plan:
    """The plan for the Jacobian of `f`."""
    return plan_for("newton-sparse", _shifted(f, like))


def pattern_of(f: Callable[[Vector], Vector], like: Vector) -> Any:
    """Its pattern alone, which spares the colouring."""
    return pattern_for("newton-sparse", _shifted(f, like))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(Operator):
    entries: Any = None
    # An empty one has a plan for each size of operator that it may be asked to hold.
    plans: tuple[Plan, ...] = field(default=(), metadata={"static": True})
    flipped: bool = field(default=False, metadata={"static": True})
    # Whether it is known to be, so that it serves as its own transpose.
    symmetric: bool = field(default=False, metadata={"static": True})
    # How many of its last unknowns are the residuals of a fit; see `SparseGram`.
    eliminated: int = field(default=0, metadata={"static": True})

    @property
    def _places(self) -> np.ndarray:
        return self.plans[0].indices.T[:: -1 if self.flipped else 1]

    def of(self, matvec: Callable, like: Vector) -> "Sparse":
        transposed = lambda v: jax.linear_transpose(matvec, like)(v)[0]
        on_lists = lambda f: lambda vs: list(f(like.full(0) + Vector(vs)).leaves)
        passes = {
            "forward": on_lists(matvec),
            "reverse": on_lists(matvec if self.symmetric else transposed),
        }
        plan = next(plan for plan in self.plans if plan.pattern.shape[0] == like.size)
        entries = plan.entries(lambda mode: (passes[mode], list(like.leaves)), like.dtype)
        return replace(self, entries=entries, plans=(plan,), flipped=False)

    def __call__(self, v: Vector) -> Vector:
        rows, columns = self._places
        return v.unravel(jax.ops.segment_sum(self.entries * v.ravel()[columns], rows, v.size))

    def augmented(self, residuals: Vector) -> "Sparse":
        return replace(self, eliminated=residuals.size)

    def fitted(self, residuals: Vector, held: Vector) -> tuple[Vector, Vector]:
        """By an augmented system: the step that leaves the least of `residuals`, and that rest."""
        b, shift = (held * 0).join(-residuals), held.join(residuals * 0)
        found = self.factor(Scaling(b.full(1), b.full(1)), shift, True)(b, Goal(0, b)).x
        return found.split(len(held.leaves))

    def gram(self, whole: "Sparse") -> "SparseGram":
        """This Hessian of a sum of squares, to be solved through its augmented system."""
        return SparseGram(self.entries, self.plans, whole=whole)

    def transposed(self, like: Vector) -> "Sparse":
        return replace(self, flipped=not self.flipped)

    def row_sizes(self, columns: Vector) -> Vector:
        terms = jnp.abs(self.entries) * columns.ravel()[self._places[1]]
        return columns.unravel(jax.ops.segment_max(terms, self._places[0], columns.size))

    def row_sums(self, columns: Vector) -> Vector:
        return replace(self, entries=jnp.abs(self.entries))(columns)

    def diagonal(self, like: Vector) -> Vector:
        return like.unravel(self.entries[np.flatnonzero(np.equal(*self._places))])

    def scaled(self, scaling: Scaling, shift: Vector) -> Array:
        rows, columns = self._places
        entries = self.entries / scaling.rows.ravel()[rows] * scaling.columns.ravel()[columns]
        return entries + jnp.where(rows == columns, shift.ravel()[rows], 0)

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        solve = self._on_host(self.scaled(scaling, shift), definite)
        return lambda b, goal: Solved.directly(b.unravel(solve(b.ravel())))

    def resolution(self, scaling: Scaling, misfit: Array | float) -> Array:
        """The host squares the Jacobian of a fit, in double precision."""
        return jnp.maximum(super().resolution(scaling, misfit), np.finfo(np.float64).eps)

    def shifted_entries(self, shifts: Shifts) -> Array:
        """A row of entries for each shift."""
        (rows, columns), dtype = self._places, shifts.dtype
        mass = shifts.mass.entries if isinstance(shifts.mass, Sparse) else rows == columns
        own = (shifts.step * self.entries).astype(dtype)
        return jnp.asarray(shifts.values[:, None], dtype) * mass.astype(dtype)[None] - own[None]

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        # A real matrix is factored in a third of the time.
        parts = [jnp.asarray if s.imag else jnp.real for s in shifts.values]
        matrices = zip(parts, self.shifted_entries(shifts))
        solvers = [jax.vmap(self._on_host(part(entries), False)) for part, entries in matrices]
        each = lambda b: (f(part(c)).astype(b.dtype) for f, part, c in zip(solvers, parts, b))
        return lambda b: (jnp.stack(list(each(b))), None)

    def _on_host(self, entries: Array, definite: bool) -> Callable[[Array], Array]:
        host = HostSolver(self.plans[0].pattern, self.flipped, definite, self.eliminated)
        return lambda b: callback(host, [jax.ShapeDtypeStruct(b.shape, b.dtype)], entries, b)[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseGram(Sparse):
    """`JᵀJ + bend`, solved through the `whole` system `[[bend, Jᵀ], [J, -I]]`.

    The host forms the product in double precision, so float32 loses nothing by it. The `entries`
    serve only for products and sizes.
    """

    whole: Any = None

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        rest = jnp.zeros(self.whole.eliminated, shift.dtype)
        longer = lambda v, fill: Vector([*v.leaves, rest + fill])
        units = Scaling(longer(scaling.rows, 1), longer(scaling.columns, 1))
        inverse = self.whole.factor(units, longer(shift, 0), definite)
        return lambda b, goal: Solved.directly(Vector(inverse(longer(b, 0), goal).x.leaves[:-1]))
