"""Choosing the method and its linear algebra."""

from typing import Any

import jax
import numpy as np

from fdiff._jaxpr.walker import equations
from fdiff._linalg.dense import Dense
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._linalg.operator import Operator
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Tools
from fdiff._tracing.trees import is_concrete

_NEWTON = ("newton", "newton-krylov", "newton-sparse")
_MINIMA = (*_NEWTON, "lbfgs", "gradient-descent", "optax")
# The solvers that take more methods than Newton's and callables.
_METHODS = dict.fromkeys(("argmin", "argmax", "min_value", "max_value"), _MINIMA) | {
    "fixed_point": (*_NEWTON, "iterate", "anderson"),
    "least_squares": (*_MINIMA, "levenberg-marquardt"),
}
# The most unknowns for which the default forms the matrix.
_DENSE_FIXED_POINT, _DENSE_MINIMUM, _DENSE = 250, 500, 1000
# The same limit for unknowns plus multipliers. It is higher since Krylov solves converge slowly.
_DENSE_CONSTRAINED = 2500
# From this many unknowns and multipliers on, the matrix is tested for a band. The band is used if
# its half width is at most this fraction of their number, and at most `_WIDEST`.
_BANDED_FROM, _BAND_SHARE, _WIDEST = 150, 1 / 8, 400
# The most array elements that forming the dense matrix may hold at once.
_DENSE_WORKSPACE = 2**26


def family(name: str, method: Any, bounded: bool, extras: list[str]) -> str | None:
    """The method's name, "optax" or "given" (a callable). Raises on options that it cannot obey."""
    if "prox" in extras and (bounded or len(extras) > 1):
        raise ValueError(f"{name}: prox takes no bounds, eq or ineq beside it; let it project too")
    if method is None:
        return None
    if hasattr(method, "init") and hasattr(method, "update"):
        kind = "optax"
    elif callable(method):
        kind = "given"
    else:
        kind = method if isinstance(method, str) and method != "optax" else ""
    if kind not in (*(methods := _METHODS.get(name, _NEWTON)), "given"):
        known = ("an optax optimizer" if m == "optax" else repr(m) for m in methods)
        shown = "an optax optimizer" if kind == "optax" else repr(method)
        raise ValueError(f"{name}: method must be {', '.join(known)} or a callable, not {shown}")
    if bounded and kind == "given":
        raise ValueError(f"{name}: a callable method cannot honour bounds; use one of fdiff's own")
    if extras and kind not in (*_NEWTON, "iterate", "anderson", "levenberg-marquardt"):
        raise ValueError(f"{name}: this method cannot honour {extras[0]}; use one of {_NEWTON}")
    return kind


def settle(
    name: str, kind: str | None, problem: Problem, start: Vector, preconditioned: bool
) -> tuple[str, Tools]:
    """The method's name in `core`, and how to store its operators (`None` for one unknown)."""
    if problem.minimises and problem.is_constrained:
        return "interior-point", _constrained(kind, problem, start, preconditioned)
    form: Operator | None
    limit = _DENSE_MINIMUM if problem.kind == "minimum" else _DENSE
    limit = _DENSE_FIXED_POINT if problem.is_fixed_point else limit
    if start.size == 1 and problem.eq is None:
        form = Dense() if problem.prox or problem.is_complementarity else None
    elif kind == "newton-sparse":
        form = _sparse(problem, start)
    elif kind is None and problem.is_complementarity and _is_banded(problem, start, preconditioned):
        form = _sparse(problem, start, banded=True)
    elif kind == "newton" or (
        kind != "newton-krylov" and not preconditioned and _suits_dense(problem, start, limit)
    ):
        form = Dense()
    else:
        form = _matrix_free(problem)
    if problem.prox is not None:
        return "proximal", Tools(form, condensed=_matrix_free(problem))
    if problem.is_complementarity:
        return "normal-map", Tools(form)
    if kind in (None, "newton-sparse") and name == "least_squares":
        return "levenberg-marquardt", Tools(form)
    if kind is None and name == "fixed_point":
        return "iterate-or-newton", Tools(form)
    return "newton" if kind is None or kind in _NEWTON else kind, Tools(form)


def _matrix_free(problem: Problem) -> MatrixFree:
    return MatrixFree(transposable=problem.modes != "forward")


def _constrained(kind: str | None, problem: Problem, start: Vector, preconditioned: bool) -> Tools:
    """Storage for the KKT matrix and for the search's condensed matrix, which may differ."""
    default = kind not in _NEWTON and not preconditioned
    if kind == "newton-sparse" or (default and _is_banded(problem, start, preconditioned)):
        form = _sparse(problem, start, banded=default)
        return Tools(form, condensed=form)
    small = kind == "newton" or (default and _suits_dense(problem, start, _DENSE))
    whole = kind == "newton" or (small and _whole(problem, start).size <= _DENSE_CONSTRAINED)
    form_if = lambda dense: Dense() if dense else _matrix_free(problem)
    return Tools(form_if(whole), condensed=form_if(small))


def _whole(problem: Problem, start: Vector) -> Vector:
    extra = problem.multipliers.map(lambda c: np.ones(c.shape, c.dtype))
    return Vector(start.leaves + extra.leaves)


def _is_banded(problem: Problem, start: Vector, preconditioned: bool) -> bool:
    z = _whole(problem, start)
    if z.size < _BANDED_FROM or preconditioned or any(map(_is_split, start.leaves)):
        return False
    from fdiff._linalg.banded import band_of  # SciPy's solvers are slow to import.
    from fdiff._linalg.sparse import pattern_of
    from fdiff._sparse.graph import TooDenseError

    try:
        pattern = pattern_of(lambda z: problem.condition(z, None), z)
    except TooDenseError:
        return False
    widest = min(_BAND_SHARE * z.size, _WIDEST)
    return pattern.nnz <= z.size * widest and band_of(pattern)[1] <= widest


def _sparse(problem: Problem, start: Vector, banded: bool = False) -> Operator:
    """Find the patterns now, because inside the solve constant indices and matrices are tracers."""
    from fdiff._linalg.banded import Banded
    from fdiff._linalg.sparse import Sparse, plan_of

    z = _whole(problem, start)
    plans = [plan_of(lambda z: problem.condition(z, None), z)]
    if problem.prox is not None:
        on_v = lambda v: problem.condition(Vector([*v.leaves, z.leaves[-1]]), None)
        plans.append(plan_of(lambda v: problem.unknowns(on_v(v)), start))
    elif problem.minimises and problem.is_constrained:
        penalised = lambda x: problem.objective(x) + (problem.constraints(x) ** 2).sum()
        plans.append(plan_of(lambda x: problem.with_gradient(penalised, x)[0], start))
    elif problem.kind == "squares":
        lifted = z.join(problem.f.result.map(lambda y: np.ones(y.shape, y.dtype)))
        plans.append(plan_of(lambda z: problem.condition(z, None), lifted))
        return Sparse(plans=tuple(plans), symmetric=True)
    return (Banded if banded else Sparse)(plans=tuple(plans))


def default_steps(method: str, start: Vector) -> int:
    if method in ("interior-point", "normal-map"):
        return 1000
    if method not in ("newton", "levenberg-marquardt") and (
        start.size > 1 or method != "iterate-or-newton"
    ):
        return 20_000
    # Narrow curved valleys take thousands of steps, which only small problems can afford.
    return 5000 if 1 < start.size <= 100 else 1000


def _suits_dense(problem: Problem, start: Vector, limit: int) -> bool:
    if any(map(_is_split, start.leaves)) or start.size > limit:
        return False
    code = (e for f in problem.functions for e in equations(f.program.jaxpr))
    sizes = (getattr(v.aval, "size", 0) for e in code for v in e.outvars)
    return start.size <= 32 or start.size * max(sizes, default=0) <= _DENSE_WORKSPACE


def _is_split(leaf: Any) -> bool:
    """Whether `leaf` is known to be sharded, so that a dense matrix would have to gather it."""
    if isinstance(leaf, jax.Array) and is_concrete(leaf):
        return not leaf.is_fully_replicated
    return any(jax.typeof(leaf).sharding.spec)
