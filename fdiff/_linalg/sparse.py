"""Sparse matrices: entries by coloured passes, factors by SciPy on the host."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._device.callbacks import callback
from fdiff._linalg.operator import Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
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

    @property
    def _places(self) -> np.ndarray:
        return self.plans[0].indices.T[:: -1 if self.flipped else 1]

    def of(self, matvec: Callable, like: Vector) -> "Sparse":
        transposed = lambda v: jax.linear_transpose(matvec, like)(v)[0]
        on_lists = lambda f: lambda vs: list(f(like.full(0) + Vector(vs)).leaves)
        passes = {"forward": on_lists(matvec), "reverse": on_lists(transposed)}
        plan = next(plan for plan in self.plans if plan.pattern.shape[0] == like.size)
        entries = plan.entries(lambda mode: (passes[mode], list(like.leaves)), like.dtype)
        return type(self)(entries, (plan,))

    def __call__(self, v: Vector) -> Vector:
        rows, columns = self._places
        return v.unravel(jax.ops.segment_sum(self.entries * v.ravel()[columns], rows, v.size))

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
        host = HostSolver(self.plans[0].pattern, self.flipped, definite)
        return lambda b: callback(host, [jax.ShapeDtypeStruct(b.shape, b.dtype)], entries, b)[0]
