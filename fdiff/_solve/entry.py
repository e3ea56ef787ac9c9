"""The public solvers."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._device.lanes import choose, constant_unless
from fdiff._errors import Status
from fdiff._jaxpr import checks, precision
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._linalg.vector import Vector
from fdiff._solve import choice, complexes, plugins
from fdiff._solve.constraints import multipliers_of
from fdiff._solve.first_order import optimizer
from fdiff._solve.posing import KINDS, MAXIMA, VALUES, Layout, is_finite, is_ordered, pose
from fdiff._solve.problem import Problem
from fdiff._solve.progress import progress_bar
from fdiff._solve.solution import SolveInfo, Tools
from fdiff._solve.solve import Solve
from fdiff._solve.tolerance import Tolerance
from fdiff._solve.value import Optimum, attached
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_concrete

_FUNCTIONS = ("f", "eq", "ineq", "prox", "linear_solve", "precondition")


class Options(TypedDict, total=False):
    """The keywords of every solver; `root` describes them."""

    method: Any
    bounds: tuple[PyTree, PyTree] | None
    rtol: float | None
    atol: float | None
    max_steps: int | None
    has_aux: bool
    full_output: bool
    check: bool
    linear_solve: Callable | None
    precondition: Callable | None
    isolated: bool
    progress: bool
    precision: str


class Constraints(Options, total=False):
    """The further keywords of optima; `argmin` describes them."""

    eq: Callable | None
    ineq: Callable | None
    prox: Callable | None
    multipliers: bool


def root(
    f: Callable, x0: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]
) -> PyTree:
    """An `x` like `x0` with `f(x) = 0`, differentiable in all that `f` closes over.

    >>> import fdiff
    >>> sqrt = lambda p: root(lambda x: x * x - p, 1.0)
    >>> round(float(sqrt(4.0)), 10), round(float(fdiff.D(sqrt)(4.0)), 10)
    (2.0, 0.25)

    A failure raises `ConvergenceError`, or gives NaN under `jit`, `vmap` and `lax` control flow.

    Args:
        f: Deterministic and traceable; returns as many numbers as `x` has.
        x0: The start: a pytree, whose leaves other than floats are held fixed. It may be complex.
        eq: Further equations, which pick one member of a family of solutions.
        **options: `method` (a name, an optax optimizer or a callable `(f, x0) -> x`);
            `bounds=(lower, upper)`, outside which `f` is not evaluated; `rtol`, `atol` and
            `max_steps`; `has_aux`, if `f` returns `(value, aux)` and the answer is to be
            `(x, aux)`; `full_output`, to get `(x, info)` and never raise; `check=False`, to accept
            the last iterate; `linear_solve(matvec, b)`, for the derivative; `precondition(x, r)`,
            roughly the Jacobian's inverse times `r`; `isolated=False`, if any solution will
            do, also a multiple root or one of a family; `progress`, for a bar;
            `precision="default"`, to leave matrix products in `f` to the device.
    """
    return solved("root", f, x0, eq, options)


def fixed_point(
    f: Callable, x0: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]
) -> PyTree:
    """An `x` like `x0` with `f(x) = x`. Takes the keywords of `root`.

    >>> round(float(fixed_point(jnp.cos, 0.0)), 8)
    0.73908513
    """
    return solved("fixed_point", f, x0, eq, options)


def stationary(f: Callable, x0: PyTree, **options: Unpack[Options]) -> PyTree:
    """A point where the scalar `f` has zero gradient, of any curvature. Keywords as in `root`.

    It takes no `eq`.

    >>> [round(float(c), 8) for c in stationary(lambda v: (v[0] - 1) * (v[1] - 2), (0.0, 0.0))]
    [1.0, 2.0]
    """
    return solved("stationary", f, x0, None, options)


def argmin(f: Callable, x0: PyTree, **options: Unpack[Constraints]) -> PyTree:
    """A local minimum of the scalar `f`. A saddle or a maximum is never returned.

    >>> round(float(argmin(lambda x: (x - 2) ** 2, 0.5, bounds=(0, 1))), 8)
    1.0
    >>> x, m = argmin(lambda x: (x - 2) ** 2, 0.5, ineq=lambda x: x * x - 1, multipliers=True)
    >>> round(float(x), 8), round(float(m.ineq), 8)
    (1.0, 1.0)

    Args:
        f: Twice differentiable and traceable.
        x0: The start, which need not meet the constraints.
        **options: Those of `root`, and: `eq(x) = 0` and `ineq(x) <= 0`, each any pytree;
            `multipliers`, for the answer to be `(x, m)` or `(x, aux, m)`; `prox(x, step)`, the
            proximal map of a convex term that is added to `f`.
    """
    return _optimum("argmin", f, x0, options)


def argmax(f: Callable, x0: PyTree, **options: Unpack[Constraints]) -> PyTree:
    """A local maximum of the scalar `f`: `argmin` of `-f`.

    >>> round(float(argmax(lambda x: x * (3 - x), 0.0)), 8)
    1.5
    """
    return _optimum("argmax", f, x0, options)


def least_squares(residual: Callable, x0: PyTree, **options: Unpack[Constraints]) -> PyTree:
    """A local minimum of half the sum of squares of the pytree `residual(x)`; see `argmin`.

    >>> round(float(least_squares(lambda x: x - jnp.array([1.0, 2.0, 6.0]), 0.0)), 8)
    3.0
    """
    return _optimum("least_squares", residual, x0, options)


def min_value(f: Callable, x0: PyTree, **options: Unpack[Constraints]) -> PyTree:
    """The value of `f` at `argmin(f, x0, **options)`, in the place of its `x`.

    The first derivative needs no linear solve and no unique optimum. `prox` must be a projection.

    >>> import fdiff
    >>> cost = lambda d: min_value(lambda x: x.sum(), jnp.ones(2), ineq=lambda x: d - x.sum())
    >>> round(float(fdiff.grad(cost)(3.0)), 8)
    1.0
    """
    return _optimum("min_value", f, x0, options)


def max_value(f: Callable, x0: PyTree, **options: Unpack[Constraints]) -> PyTree:
    """The value of `f` at `argmax(f, x0, **options)`; otherwise as `min_value`.

    >>> round(float(max_value(lambda x: x * (3 - x), 0.0)), 8)
    2.25
    """
    return _optimum("max_value", f, x0, options)


def complementarity(f: Callable, x0: PyTree, **options: Unpack[Options]) -> PyTree:
    """An `x` within `bounds`, by default `(0, None)`, at which each component of `f` is zero, or
    positive on the lower bound, or negative on the upper. Takes the keywords of `root` but `eq`.

    >>> print(complementarity(lambda x: x - jnp.array([2.0, -1.0]), jnp.ones(2)))
    [2. 0.]
    """
    return solved("complementarity", f, x0, None, {"bounds": (0, None), **options})


def _optimum(name: str, f: Callable, x0: PyTree, options: Any) -> PyTree:
    return solved(name, f, x0, options.pop("eq", None), options)


def solved(name: str, f: Callable, x0: PyTree, eq: Callable | None, options: Any) -> PyTree:
    known = Constraints if KINDS[name] in ("minimum", "squares") else Options
    if unknown := [key for key in options if key not in known.__annotations__]:
        raise TypeError(f"{name}: unknown keyword {unknown[0]!r}")
    check_options(name, {"f": f, "eq": eq, **options})
    if complexes.has_any(x0) and KINDS[name] == "root":
        return _in_parts(name, f, x0, eq, options)
    get: Callable[..., Any] = options.get
    extras = {"eq": eq, "ineq": get("ineq"), "prox": get("prox")}
    given = [key for key, extra in extras.items() if extra is not None]
    kind = choice.family(name, get("method"), get("bounds") is not None, given)
    gathered = name == "complementarity" or (known is Constraints and bool(eq or get("ineq")))
    layout, full_output = Layout(name, x0, gathered), bool(get("full_output"))
    precision.check(name, products := get("precision", "highest"))
    with restated(name), precision.products(products):
        value = (lambda x: _pair(name, f(x))[0]) if get("has_aux") else f
        problem, start, eps = pose(layout, value, extras, get("bounds"))
        posed, problem = problem, checks.unchecked(problem)
        _check_problem(name, problem, start, options)
        if not is_concrete(problem.box):
            start = choose(is_ordered(problem.box), start, start.full(jnp.nan))
        named, tools = choice.settle(name, kind, problem, start, bool(get("precondition")))
        solve = _configured(name, named, eps, start, options)
        if kind == "given":
            start = plugins.call_method(layout, get("method"), problem, start)
        tools = _equipped(tools, solve, layout, problem, start, options)

        if name in VALUES:
            found = solve(*jax.lax.stop_gradient((problem, start, tools)))
            optimum = Optimum(attached(solve), site=solve.site)
            first = optimum(problem, found, tools) * (-1 if name in MAXIMA else 1)
            if get("has_aux") or get("multipliers"):
                found = attached(solve)(problem, found, tools)
        else:
            found = solve(problem, start, tools)
        checks.show(Problem.values, posed, found.z)
        masks = full_output and problem.prox is not None  # A `prox` has parameters of its own.
        mapping = constant_unless(found.converged, problem) if masks else problem
        x = layout.unpack(mapping.answer(found.z, found.side))
        prices = [multipliers_of(solve, layout, problem, found)] if get("multipliers") else []

    parts = [first if name in VALUES else x, *([f(x)[1]] if get("has_aux") else []), *prices]
    answer = tuple(parts) if len(parts) > 1 else parts[0]
    if not full_output:
        return answer
    error = layout.floats(problem.unknowns(found.error))
    converged = found.status == Status.CONVERGED
    return answer, SolveInfo(converged, found.status, found.steps, found.residual, error)


def _configured(name: str, method: str, eps: float, start: Vector, options: Any) -> Solve:
    get, full_output = options.get, bool(options.get("full_output"))
    rtol, atol = (None if t is None else float(t) for t in (get("rtol"), get("atol")))
    steps = choice.default_steps(method, start) if get("max_steps") is None else get("max_steps")
    flags = bool(get("check", True)), full_output, bool(get("isolated", True))
    limits = Tolerance(eps, rtol, atol), int(steps)
    return Solve(name, method, *limits, *flags, site=call_site(), raises=not full_output)


def _equipped(
    tools: Tools, solve: Solve, layout: Layout, problem: Problem, start: Vector, options: Any
) -> Tools:
    """`tools`, with the user's preconditioner, optimizer, linear solve and progress bar."""
    if (inverse := options.get("precondition")) and isinstance(tools.form, MatrixFree):
        inverse = plugins.stage_precondition(layout, inverse, start, problem.kind != "root")
        tools = tools._replace(form=replace(tools.form, precondition=inverse))
    if solve.method == "optax":
        staged = optimizer.staged(options["method"], problem, start, layout.floats, layout.pack)
        tools = tools._replace(optimizer=staged)
    if linear_solve := options.get("linear_solve"):
        like = solve.result(problem, start, tools)
        inverses = plugins.stage_linear_solve(layout, linear_solve, problem, like.z, like.side)
        tools = tools._replace(linear_solve=inverses)
    if options.get("progress"):
        tools = tools._replace(progress=progress_bar(solve.name, solve.max_steps, start.dtype))
    return tools


def _check_problem(name: str, problem: Problem, start: Vector, options: Any) -> None:
    if is_concrete(start) and not options.get("full_output") and not is_finite(start):
        raise ValueError(f"{name}: x0 holds NaN or infinity")
    pins = problem.kind == "root" and problem.eq and options.get("isolated", True)
    if pins and problem.multipliers.size > start.size:
        raise ValueError(
            f"{name}: eq returns more numbers than there are unknowns. If some repeat the "
            "others, pass isolated=False."
        )
    if problem.prox is None:
        return
    if options.get("multipliers"):
        raise ValueError(f"{name}: prox has no multipliers; write its set with bounds, eq or ineq")
    if name in VALUES and dce_jaxpr(problem.prox.program.jaxpr, True)[1][-1]:
        raise ValueError(
            f"{name}: prox uses its step, so it stands for a term whose value it does not tell. "
            "Take the optimum from argmin or argmax, and add that term to f there."
        )


def _in_parts(name: str, f: Callable, x0: PyTree, eq: Callable | None, options: Options) -> PyTree:
    """A complex solve as a real one of twice the size."""
    real: Any = {**options, "has_aux": False}
    if real.get("bounds") is not None:
        raise TypeError(f"{name}: complex unknowns have no order, and so no bounds")
    value = (lambda z: _pair(name, f(z))[0]) if options.get("has_aux") else f
    for key in ("method", "linear_solve"):
        if callable(real.get(key)):
            real[key] = complexes.solver_on_parts(real[key])
    if real.get("precondition"):
        real["precondition"] = complexes.on_parts(real["precondition"])
    posed = complexes.on_parts(value), complexes.apart(x0), eq and complexes.on_parts(eq)
    found = solved(name, *posed, real)
    z, info = found if options.get("full_output") else (found, None)
    z = complexes.joined(z)
    answer = (z, f(z)[1]) if options.get("has_aux") else z
    if info is None:
        return answer
    return answer, replace(info, error=complexes.joined(info.error, jnp.hypot))


def _pair(name: str, result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{name}: with has_aux=True, f must return a pair (value, aux)")
    return result


def check_options(name: str, given: dict[str, Any]) -> None:
    for key, value in given.items():
        if value is None and key != "f":
            continue
        if key in _FUNCTIONS and not callable(value):
            raise TypeError(f"{name}: {key} must be a function, not {value!r}")
        if key in ("rtol", "atol") and not (
            is_concrete(value) and jnp.isscalar(value) and value >= 0
        ):
            raise ValueError(f"{name}: {key} must be a constant number, at least 0, not {value!r}")
        if key == "max_steps" and not (
            isinstance(value, numbers.Integral) and 0 <= int(value) < 2**31
        ):
            raise ValueError(f"{name}: max_steps must be an integer from 0 to 2**31, not {value!r}")
