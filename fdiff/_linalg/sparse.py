"""Sparse operators, whose entries come from coloured Jacobian passes. The host factors them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._linalg import host
from fdiff._linalg.fronts import Cholesky
from fdiff._linalg.operator import Inverse, Operator, Scaling, ShiftedInverse, Shifts, Solved
from fdiff._linalg.superlu import LU
from fdiff._linalg.vector import Vector
from fdiff._sparse.plan import Plan, pattern_for, plan_for
from fdiff._tracing.closures import Closure, stage

# Each shift of a stiff step keeps this many bytes of earlier factors, for the lanes of a `vmap`.
_store_of_shift = cache(lambda number: host.Store(2**25))
_threads = ThreadPoolExecutor(thread_name_prefix="fdiff-shift")


def _shifted(f: Callable[[Vector], Vector], like: Vector) -> Closure:
    """`f` plus the identity, so that the pattern includes the diagonal, which shifts need."""
    return stage(lambda xs, _: list((f(Vector(xs)) + Vector(xs)).leaves), list(like.leaves), [])


def plan_of(f: Callable[[Vector], Vector], like: Vector) -> Plan:
    """The plan for the Jacobian of `f`."""
    return plan_for("newton-sparse", _shifted(f, like))


def pattern_of(f: Callable[[Vector], Vector], like: Vector) -> Any:
    """The sparsity pattern of the Jacobian of `f`, without the cost of colouring it."""
    return pattern_for("newton-sparse", _shifted(f, like))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(Operator):
    entries: Any = None
    # An empty instance has a plan for each size of operator that it may be asked to hold.
    plans: tuple[Plan, ...] = field(default=(), metadata={"static": True})
    flipped: bool = field(default=False, metadata={"static": True})
    # Whether it is known to be symmetric, so that it serves as its own transpose.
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
        """The host factors the unscaled matrix, so its cached factors survive a rescaling."""
        rows, columns = self._places
        diagonal = (shift * scaling.rows / scaling.columns).ravel()[rows]
        entries = self.entries + jnp.where(rows == columns, diagonal, 0)
        job = partial(_solved, self.plans[0], self.flipped, definite, self.eliminated)
        solve = lambda b: b.unravel(host.by_lane(job, [flat := b.ravel()], (entries,), flat)[0])
        return lambda b, goal: Solved.directly(solve(b * scaling.rows) / scaling.columns)

    def resolution(self, scaling: Scaling, misfit: Array | float) -> Array:
        """At least float64's eps, because the host forms a fit's `JᵀJ` in that precision."""
        return jnp.maximum(super().resolution(scaling, misfit), np.finfo(np.float64).eps)

    def shifted_entries(self, shifts: Shifts) -> Array:
        """A row of entries for each shift."""
        (rows, columns), dtype = self._places, shifts.dtype
        mass = shifts.mass.entries if isinstance(shifts.mass, Sparse) else rows == columns
        own = (shifts.step * self.entries).astype(dtype)
        return jnp.asarray(shifts.values[:, None], dtype) * mass.astype(dtype)[None] - own[None]

    def shifted(self, shifts: Shifts) -> ShiftedInverse:
        mass = shifts.mass.entries if isinstance(shifts.mass, Sparse) else np.equal(*self._places)
        matrices = jnp.asarray(mass, self.entries.dtype), shifts.step * self.entries
        job = partial(_solved_for_shifts, self.plans[0], self.flipped, shifts.values)
        return lambda b: (host.by_lane(job, [b], matrices, b)[0], None)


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


def _solved(plan: Plan, flipped: bool, definite: bool, count: int, given: Any, b: Any) -> list:
    """The last `count` unknowns, the residuals of a fit, are eliminated first."""
    pattern, kind = host.pattern_of(plan.pattern.shape[0], plan.indices), (LU, Cholesky)[definite]
    make: Any = partial(_Condensed.of, count, kind) if count else kind
    entries, rows = pattern.sums @ given, b.reshape(-1, pattern.size)
    factors = host.kept(lambda: make(pattern, entries), (pattern, definite, count), given)
    x = factors.solve(rows, flipped)
    # One step of refinement recovers the digits that the choice of pivots may have cost.
    return [
        (x + factors.solve(rows - pattern.times(entries, x, flipped), flipped)).reshape(b.shape)
    ]


def _solved_for_shifts(plan: Plan, flipped: bool, shifts: np.ndarray, *arrays: Any) -> list:
    """Solve for each shift in its own thread. The stiff step's iteration refines the results."""
    pattern, (mass, step, sides) = host.pattern_of(plan.pattern.shape[0], plan.indices), arrays

    @np.errstate(all="ignore")
    def solve(number: int, shift: complex, b: np.ndarray) -> np.ndarray:
        # A real matrix is factored in a third of the time.
        shift, b = (shift, b) if shift.imag else (shift.real, b.real)
        make = lambda: LU(pattern, shift * (pattern.sums @ mass) - pattern.sums @ step)
        lu = _store_of_shift(number).kept(make, (pattern, shift), mass, step)
        return lu.solve(b.reshape(-1, pattern.size), flipped).reshape(b.shape)

    found = _threads.map(solve, range(len(shifts)), shifts, np.moveaxis(sides, -3, 0))
    return [np.stack(list(found), -3)]


class _Condensed(NamedTuple):
    """The factors of a symmetric matrix with a last diagonal block `-I`, by Schur complement."""

    complement: LU | Cholesky
    below: Any
    nbytes: int

    @classmethod
    def of(cls, count: int, kind: Any, pattern: host.Pattern, entries: np.ndarray) -> Any:
        matrix, n = pattern.matrix(entries), pattern.size - count
        rest = (matrix[:n, :n] + (below := matrix[n:, :n]).T @ below).tocoo()
        own = host.pattern_of(n, np.stack(rest.coords, 1))
        complement = kind(own, own.sums @ rest.data)
        return cls(complement, below, complement.nbytes + entries.nbytes)

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        pull, misfit = np.split(b, [self.below.shape[1]], 1)
        x = self.complement.solve(pull + misfit @ self.below)
        return np.hstack([x, x @ self.below.T - misfit])
