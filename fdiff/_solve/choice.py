"""Choosing the method and its linear algebra."""

from typing import Any

import jax
import jax.numpy as jnp

from fdiff._linalg.dense import Dense
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._linalg.operator import Operator
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem
from fdiff._tracing.trees import is_concrete
from fdiff._tracing.walker import equations

_NEWTON = ("newton", "newton-krylov", "newton-sparse")
_MINIMA = (*_NEWTON, "lbfgs", "gradient-descent", "optax")
# Solver -> the methods that it takes, apart from callables.
_METHODS = {
    "root": _NEWTON,
    "linalg.solve": _NEWTON,
    "stationary": _NEWTON,
    "fixed_point": (*_NEWTON, "iterate", "anderson"),
    "argmin": _MINIMA,
    "argmax": _MINIMA,
    "least_squares": (*_MINIMA, "levenberg-marquardt"),
}
# Solver -> the most unknowns for which the default forms the matrix, if not 1,000.
_DENSE_UP_TO = {"fixed_point": 100, "argmin": 500, "argmax": 500}
# The most numbers that forming it may hold at once.
_DENSE_WORKSPACE = 2**26


def family(name: str, method: Any, bounded: bool, constrained: bool) -> str | None:
    """The method's name, "optax" or "given" (a callable); refuses what cannot be honoured."""
    if method is None:
        return None
    if hasattr(method, "init") and hasattr(method, "update"):
        kind = "optax"
    elif callable(method):
        kind = "given"
    else:
        kind = method if isinstance(method, str) and method != "optax" else ""
    if kind not in (*_METHODS[name], "given"):
        known = ("an optax optimizer" if m == "optax" else repr(m) for m in _METHODS[name])
        shown = "an optax optimizer" if kind == "optax" else repr(method)
        raise ValueError(f"{name}: method must be {', '.join(known)} or a callable, not {shown}")
    if bounded and kind == "given":
        raise ValueError(f"{name}: a callable method cannot honour bounds; use one of fdiff's own")
    if constrained and kind not in (*_NEWTON, "iterate", "anderson"):
        raise ValueError(f"{name}: this method cannot honour eq; use one of {_NEWTON}")
    return kind


def settle(
    name: str, kind: str | None, problem: Problem, start: Vector, preconditioned: bool
) -> tuple[str, Operator | None]:
    """The method's key in `METHODS`, and the form of its operator; none for one unknown."""
    form: Operator | None
    if start.size == 1 and problem.eq is None:
        form = None
    elif kind == "newton-sparse":
        form = _sparse(problem, start)
    elif kind == "newton" or (
        kind != "newton-krylov" and not preconditioned and _suits_dense(name, problem, start)
    ):
        form = Dense()
    else:
        form = MatrixFree(transposable=problem.modes != "forward")
    if kind is None and name == "least_squares":
        return "levenberg-marquardt", form
    if kind is None and name == "fixed_point":
        return "iterate-or-newton", form
    return "newton" if kind is None or kind in _NEWTON else kind, form


def _sparse(problem: Problem, start: Vector) -> Operator:
    """The patterns are found now: inside the solve, constant indices and matrices are traced."""
    from fdiff._linalg.sparse import Sparse, plan_of  # SciPy's solvers are slow to import.

    if (eq := problem.eq) is None:
        return Sparse(plans=(plan_of(lambda x: problem.evaluate(x)[0], start),))
    penalised = lambda x: problem.objective(x) + eq(x).dot(eq(x))
    z = Vector(start.leaves + eq.result.map(lambda c: jnp.zeros(c.shape, c.dtype)).leaves)
    whole = plan_of(lambda z: problem.condition(z, None), z)
    if problem.kind == "root":
        return Sparse(plans=(whole,))
    return Sparse(plans=(plan_of(lambda x: problem.with_gradient(penalised, x)[0], start), whole))


def default_steps(method: str, start: Vector) -> int:
    if method not in ("newton", "levenberg-marquardt") and (
        start.size > 1 or method != "iterate-or-newton"
    ):
        return 20_000
    # Narrow curved valleys take thousands of steps, which only small problems can afford.
    return 5000 if 1 < start.size <= 100 else 1000


def _suits_dense(name: str, problem: Problem, start: Vector) -> bool:
    if any(map(_is_split, start.leaves)) or start.size > _DENSE_UP_TO.get(name, 1000):
        return False
    sizes = (
        getattr(v.aval, "size", 0) for e in equations(problem.f.program.jaxpr) for v in e.outvars
    )
    return start.size <= 32 or start.size * max(sizes, default=0) <= _DENSE_WORKSPACE


def _is_split(leaf: Any) -> bool:
    """Whether it is known to lie across devices, so that a matrix would gather it."""
    if isinstance(leaf, jax.Array) and is_concrete(leaf):
        return not leaf.is_fully_replicated
    return any(jax.typeof(leaf).sharding.spec)
