"""Sparse linear algebra for a solve: entries by coloured passes, factors by SciPy on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array

from fdiff._solve import superlu
from fdiff._solve.dense import _dogleg
from fdiff._solve.krylov import Enough
from fdiff._solve.problem import Problem, static
from fdiff._solve.systems import Model, System, accuracy
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.vector import Vector
from fdiff._sparse.plan import Plan, plan_for
from fdiff._tracing.closures import stage
from fdiff._tracing.mesh import vary, varying


def system_for(problem: Problem, start: Vector) -> "Sparse":
    """The empty system for this problem.

    The patterns are found now: inside the solve, constant indices and matrices are traced.
    """
    if (eq := problem.eq) is None:
        return Sparse(plans=(_plan(lambda x: problem.evaluate(x)[0], start),))

    def penalised(x: Vector) -> Array:
        return problem.objective(x) + eq(x).dot(eq(x))

    multipliers = eq.result.map(lambda c: jnp.zeros(c.shape, c.dtype))
    approach = _plan(lambda x: problem.with_gradient(penalised, x)[0], start)
    finish = _plan(lambda z: problem.condition(z, None), Vector(start.leaves + multipliers.leaves))
    return Sparse(plans=(approach, finish))


def _plan(condition: Callable[[Vector], Vector], like: Vector) -> Plan:
    # The diagonal is always stored: it stands in for the unknowns that a bound holds.
    f = lambda xs, _: list((condition(Vector(xs)) + Vector(xs)).leaves)
    return plan_for("newton-sparse", stage(f, list(like.leaves), []))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(System):
    entries: Any = None
    # One for each size of operator that the solve meets.
    plans: tuple[Plan, ...] = static(default=())
    flipped: bool = static(default=False)

    def _plan(self, like: Vector) -> Plan:
        return next(plan for plan in self.plans if plan.pattern.shape[0] == like.size)

    def of(self, matvec: Callable, like: Vector) -> "Sparse":
        forward = lambda vs: list(matvec(like.full(0) + Vector(vs)).leaves)
        backward = lambda vs: list(
            jax.linear_transpose(matvec, like)(like.full(0) + Vector(vs))[0].leaves
        )
        passes = {"forward": forward, "reverse": backward}
        plan = self._plan(like)
        entries = plan.entries(lambda mode: (passes[mode], list(like.leaves)), like.dtype)
        return Sparse(entries, (plan,))

    def __call__(self, v: Vector) -> Vector:
        rows, columns = self._plan(v).indices.T[:: -1 if self.flipped else 1]
        return v.unravel(jax.ops.segment_sum(self.entries * v.ravel()[columns], rows, v.size))

    def transposed(self, like: Vector) -> "Sparse":
        return replace(self, flipped=not self.flipped)

    def solve(self, b: Vector, definite: bool, tolerance: Tolerance) -> tuple[Vector, Array]:
        solver = partial(superlu.solver, eps=tolerance.eps, accuracy=accuracy(tolerance))
        return self._on_host(solver, b, vectors=1, flags=1)

    def model(self, r: Vector, minimise: bool, enough: Enough) -> Model:
        eps = float(jnp.finfo(r.dtype).eps)
        if minimise:
            found = self._on_host(partial(superlu.bowl, eps=eps), r, vectors=1, flags=3)
            return Model(*found)._replace(extra=self.entries)
        newton, cauchy, rows, *flags = self._on_host(partial(superlu.plane, eps=eps), r, 3, 3)
        return Model(newton, *flags)._replace(extra=(cauchy, rows))

    def blank(self, like: Vector, minimise: bool) -> Model:
        entries = jnp.zeros(self._plan(like).pattern.nnz, like.dtype)
        extra = entries if minimise else (like.full(0), like.full(0))
        return super().blank(like, minimise)._replace(extra=extra)

    def shortened(self, model: Model, r: Vector, radius: Array, minimise: bool) -> Vector:
        if minimise:
            hessian = replace(self, entries=model.extra)
            return hessian._on_host(superlu.trust_region, r / radius, 1, 0)[0] * radius
        newton, cauchy = model.newton.ravel() / radius, model.extra[0].ravel() / radius
        return r.unravel(_dogleg(newton, cauchy) * radius)

    def merit(self, model: Model, r: Vector) -> Array:
        return (r / model.extra[1]).norm()

    def _on_host(self, prepare: Callable, v: Vector, vectors: int, flags: int) -> Any:
        """`prepare(matrix)(v)`, which returns that many vectors and then that many booleans."""
        matrix, vector = _words(self.entries), _words(v.ravel())
        like = jax.ShapeDtypeStruct
        results = [like(vector.shape, vector.dtype)] * vectors, [like((), bool)] * flags
        job = _Job(prepare, self._plan(v).pattern, self.flipped, v.dtype, vectors, flags)
        outs = jax.pure_callback(job, results, matrix, vector, vmap_method="expand_dims")
        words, answers = vary(outs, varying((self.entries, v)))
        shape = (v.size,) if vector.size == v.size else (v.size, -1)
        floats = (lax.bitcast_convert_type(w.reshape(shape), v.dtype) for w in words)
        return *map(v.unravel, floats), *answers


def _words(x: Array) -> Array:
    """Floats travel as their bits: a callback's thread does not see `with jax.enable_x64()`."""
    return lax.bitcast_convert_type(x, np.uint32).ravel()


@dataclass(frozen=True, eq=False)
class _Job:
    """A host call on any number of lanes. What is not finite gives NaN and false."""

    prepare: Callable
    pattern: csr_array
    flipped: bool
    dtype: Any
    vectors: int
    flags: int

    def __call__(self, *words: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        entries, vs = (np.ascontiguousarray(w).view(self.dtype).astype(np.float64) for w in words)
        lanes = np.broadcast_shapes(entries.shape[:-1], vs.shape[:-1])
        vs = np.broadcast_to(vs, (*lanes, vs.shape[-1]))
        vectors = [np.full(vs.shape, np.nan, self.dtype) for _ in range(self.vectors)]
        flags = [np.zeros(lanes, bool) for _ in range(self.flags)]
        # Lanes that share a matrix share its factors.
        matrices = entries.reshape(-1, self.pattern.nnz)
        owners = np.arange(len(matrices)).reshape(entries.shape[:-1])
        owners = np.where(np.isfinite(vs).all(-1) & np.isfinite(entries).all(-1), owners, -1)
        with np.errstate(all="ignore"):
            for owner in np.unique(owners[owners >= 0]):
                apply = self.prepare(self._matrix(matrices[owner]))
                for lane in map(tuple, np.argwhere(owners == owner)):
                    for out, value in zip([*vectors, *flags], apply(vs[lane])):
                        out[lane] = value
        return [vector.view(np.uint32) for vector in vectors], flags

    def _matrix(self, entries: np.ndarray) -> csr_array:
        layout = self.pattern
        matrix = csr_array((entries, layout.indices, layout.indptr), layout.shape, copy=True)
        return matrix.T.tocsr() if self.flipped else matrix
