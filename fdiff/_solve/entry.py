"""The public solvers."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import jax.numpy as jnp

from fdiff._errors import Status
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._solve import choice, complexes, plugins
from fdiff._solve.methods import optimizer
from fdiff._solve.posing import KINDS, Layout, holds, is_ordered, pose
from fdiff._solve.progress import progress_bar
from fdiff._solve.solution import SolveInfo, Tools
from fdiff._solve.solve import Solve
from fdiff._solve.verdict import Tolerance
from fdiff._tracing import precision
from fdiff._tracing.lanes import choose
from fdiff._tracing.refusals import restated
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_concrete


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
            roughly the Jacobian's inverse times `r`; `isolated=False`, if the solutions form a
            family and any member will do; `progress`, for a bar;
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


def argmin(
    f: Callable, x0: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]
) -> PyTree:
    """A local minimum of the scalar `f`, on `eq(x) = 0` and within `bounds` if they are given.

    >>> round(float(argmin(lambda x: (x - 2) ** 2, 0.5, bounds=(0, 1))), 8)
    1.0

    Takes the keywords of `root`. A saddle or a maximum is never returned.
    """
    return solved("argmin", f, x0, eq, options)


def argmax(
    f: Callable, x0: PyTree, *, eq: Callable | None = None, **options: Unpack[Options]
) -> PyTree:
    """A local maximum of the scalar `f`; otherwise as `argmin`.

    >>> round(float(argmax(lambda x: x * (3 - x), 0.0)), 8)
    1.5
    """
    return solved("argmax", f, x0, eq, options)


def least_squares(residual: Callable, x0: PyTree, **options: Unpack[Options]) -> PyTree:
    """A local minimum of the sum of squares of the pytree `residual(x)`. Keywords as in `root`.

    It takes no `eq`.

    >>> round(float(least_squares(lambda x: x - jnp.array([1.0, 2.0, 6.0]), 0.0)), 8)
    3.0
    """
    return solved("least_squares", residual, x0, None, options)


def solved(name: str, f: Callable, x0: PyTree, eq: Callable | None, options: Options) -> PyTree:
    if unknown := [key for key in options if key not in Options.__annotations__]:
        raise TypeError(f"{name}: unknown keyword {unknown[0]!r}")
    _check_options(name, {"f": f, "eq": eq, **options})
    if complexes.has_any(x0) and KINDS[name] == "root":
        return _in_parts(name, f, x0, eq, options)
    get: Callable[..., Any] = options.get
    method, has_aux, full_output = get("method"), get("has_aux"), bool(get("full_output"))
    kind = choice.family(name, method, get("bounds") is not None, eq is not None)
    layout, isolated = Layout(name, x0), bool(get("isolated", True))
    precision.check(name, products := get("precision", "highest"))
    with restated(name), precision.products(products):
        value = (lambda x: _pair(name, f(x))[0]) if has_aux else f
        problem, start, eps = pose(layout, value, eq, get("bounds"), isolated)
        if is_concrete(start) and not full_output and not holds(start.finite):
            raise ValueError(f"{name}: x0 holds NaN or infinity")
        if not is_concrete(problem.box):
            start = choose(is_ordered(problem.box), start, start.full(jnp.nan))
        named, form = choice.settle(name, kind, problem, start, bool(get("precondition")))
        rtol, atol = (None if t is None else float(t) for t in (get("rtol"), get("atol")))
        steps = get("max_steps")
        max_steps = choice.default_steps(named, start) if steps is None else int(steps)
        tolerance, check = Tolerance(eps, rtol, atol), bool(get("check", True))
        solve = Solve(
            name,
            named,
            tolerance,
            max_steps,
            check,
            full_output,
            isolated,
            site=call_site(),
            raises=not full_output,
        )

        tools = Tools(form)
        if get("precondition") and isinstance(form, MatrixFree):
            symmetric = problem.kind != "root"
            inverse = plugins.stage_precondition(layout, get("precondition"), start, symmetric)
            tools = Tools(replace(form, precondition=inverse))
        if kind == "given":
            start = plugins.call_method(layout, method, problem, start)
        if kind == "optax":
            staged = optimizer.staged(method, problem, start, layout.floats, layout.pack)
            tools = tools._replace(optimizer=staged)
        if linear_solve := get("linear_solve"):
            like = solve.result(problem, start, tools)
            inverses = plugins.stage_linear_solve(layout, linear_solve, problem, like.z, like.side)
            tools = tools._replace(linear_solve=inverses)
        if get("progress"):
            tools = tools._replace(progress=progress_bar(name, max_steps, start.dtype))
        found = solve(problem, start, tools)

    side = found.side and problem.unknowns(found.side)
    x = layout.unpack(problem.box.pin(problem.unknowns(found.z), side))
    answer = (x, f(x)[1]) if has_aux else x
    if not full_output:
        return answer
    error = layout.floats(problem.unknowns(found.error))
    converged = found.status == Status.CONVERGED
    return answer, SolveInfo(converged, found.status, found.steps, found.residual, error)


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


def _check_options(name: str, given: dict[str, Any]) -> None:
    for key, value in given.items():
        if value is None and key != "f":
            continue
        if key in ("f", "eq", "linear_solve", "precondition") and not callable(value):
            raise TypeError(f"{name}: {key} must be a function, not {value!r}")
        if key in ("rtol", "atol") and not (
            is_concrete(value) and jnp.isscalar(value) and value >= 0
        ):
            raise ValueError(f"{name}: {key} must be a constant number, at least 0, not {value!r}")
        if key == "max_steps" and not (
            isinstance(value, numbers.Integral) and 0 <= int(value) < 2**31
        ):
            raise ValueError(f"{name}: max_steps must be an integer from 0 to 2**31, not {value!r}")
