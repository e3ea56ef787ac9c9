"""What a failed solve says."""

import math
from collections.abc import Iterator

import numpy as np

from fdiff._blame.blame import cause, may_hold_failure
from fdiff._errors import ConvergenceError, Status
from fdiff._jaxpr.walker import equations, has_custom_rule
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Settings, Solution, Tools
from fdiff._solve.weakness import Weakness, weakness

# A failure with a smaller relative error than this is near an answer.
_NEAR_MISS = 0.03
# The error varies from one stopping point to the next, so the `rtol` to try is this much above it.
_MARGIN = 4
# From this condition number on, it is named as the cause.
_ILL = 100
# If the condition number times eps is below this, the matrix more likely has full rank.
_RANK = 0.2
# A search that fails this many times further out than it began may be on its way to infinity.
_FAR = 1000
# Primitives that are not smooth, so that a search may stall at a minimum on their kink.
_KINKS = ("abs", "max", "min", "reduce_max", "reduce_min")

_WHAT = {
    Status.MAX_STEPS: "no convergence",
    Status.STALLED: "no further progress",
    Status.NON_FINITE: "the function or its derivative is NaN or infinite, or underflows",
    Status.WRONG_CURVATURE: "the point reached has the wrong curvature",
    Status.INNER_FAILED: "a computation inside its function failed",
    Status.SINGULAR: "no isolated solution",
    Status.INFEASIBLE: "the constraints cannot all be met near here",
    Status.UNBOUNDED: "the value improves without end",
}
_ADVICE = {
    Status.MAX_STEPS: "Check that a solution exists, start nearer to it, or raise max_steps.",
    Status.STALLED: (
        "No step improves on this point, and it is not a solution. Try another start, or bounds "
        "around the solution, and check that there is one."
    ),
    Status.NON_FINITE: "Start inside the function's domain, and pass bounds that keep it there.",
    Status.WRONG_CURVATURE: (
        "It is a saddle, or an optimum of the opposite kind. Try another start, or use stationary "
        "if any stationary point will do."
    ),
    Status.INFEASIBLE: "Relax it or those that oppose it. If they are not convex, start elsewhere.",
    Status.UNBOUNDED: "Add the bounds or constraints that are missing, and check the signs.",
}


def failure(
    solve: Settings, problem: Problem, start: Vector, tools: Tools, found: Solution
) -> ConvergenceError:
    status, inner = Status(int(found.status)), None
    if status == Status.NON_FINITE:
        inner = cause(lambda x: (problem.evaluate(x), problem.constraints(x)), found.trial)
    elif may_hold_failure(problem.f):
        # An inner computation may have a value and a slope, and refuse only the curvature.
        inner = cause(lambda x: problem.linearized(problem.evaluate, x)[1](x.full(1)), found.trial)
    status = status if inner is None else Status.INNER_FAILED
    with solve.held():
        advice = inner or " ".join(
            [*_ran_off(start, found), *_advice(solve, problem, tools, found, status)]
        )
    error = ConvergenceError(
        f"{solve.name} at {solve.site}: {_WHAT[status]} after {int(found.steps)} steps "
        f"(residual {float(found.residual):.1e}, rtol {solve.tolerance.rtol:.1e}).\n"
        f"{advice}",
        status,
    )
    error.__cause__ = inner
    return error


def _advice(
    solve: Settings, problem: Problem, tools: Tools, found: Solution, status: Status
) -> Iterator[str]:
    """The cause and the remedies, the likeliest first."""
    searching = status in (Status.STALLED, Status.MAX_STEPS)
    weak = None
    if searching or status == Status.SINGULAR:
        weak = weakness(problem, found.trial, solve.tolerance.eps)
    if status == Status.SINGULAR:
        yield from _singular(solve, problem, found, weak)
    elif solve.method == "given" and status == Status.STALLED:
        yield "The method's answer is not a solution. Tighten its tolerance, or loosen rtol."
    elif searching and _is_near(found, weak, solve.tolerance.eps, problem):
        yield from _near_miss(solve, found, weak)
    else:
        if problem.is_constrained and not problem.minimises:
            yield "Check that eq can be met, and by a solution."
        elif problem.is_constrained and status != Status.UNBOUNDED:
            yield from _most_violated(problem, found)
        if searching and problem.minimises and _has_kinks(problem):
            yield "The minimum may lie at a kink of f. Pass that term as prox, or use ineq."
        yield _ADVICE[status]
    if not problem.box.absent and problem.box.on(found.trial).any():
        yield "The search ended on a bound."
        if status == Status.NON_FINITE:
            yield "If the slope is infinite there, start strictly inside."
    if searching or status == Status.SINGULAR:
        yield from _keywords(tools, status)


def _ran_off(start: Vector, found: Solution) -> Iterator[str]:
    named = Status.WRONG_CURVATURE, Status.INNER_FAILED, Status.INFEASIBLE, Status.UNBOUNDED
    lost = int(found.status) not in named
    size = float(found.trial.largest())
    if lost and found.accuracy > 1 and size > _FAR * max(float(start.largest()), 1):
        yield (
            f"The search ran off to {size:.0e}, so there may be no solution: check the signs, and "
            "add any bounds or penalty that are missing."
        )


def _has_kinks(problem: Problem) -> bool:
    code = equations(problem.f.program.jaxpr, lambda eqn: not has_custom_rule(eqn))
    return any(eqn.primitive.name in _KINKS for eqn in code)


def _singular(
    solve: Settings, problem: Problem, found: Solution, weak: Weakness | None
) -> Iterator[str]:
    matrix = "Hessian" if problem.kind in ("minimum", "stationary") else "Jacobian"
    yield f"The equations are met, but the {matrix} is singular to within rounding."
    if weak is not None:
        yield f"Least determined: {weak.unknowns}."
    if weak is not None and weak.flat:
        yield (
            "The function is flat there: this is a multiple root, a flat optimum, or a plateau "
            "with no solution on it. If the search has strayed, start nearer or add a penalty."
        )
    remedy = "If any such point will do, pass isolated=False; to pick one of a family, pass eq."
    if not solve.isolated:
        remedy = "The residual is above its rounding. If f is noisy, pass an rtol that covers it."
    number = "" if weak is None else f", with a condition number of {weak.condition:.0e}"
    unique = weak is not None and not weak.flat and weak.condition * solve.tolerance.eps < _RANK
    cause = f"It may be only ill-conditioned{number * bool(unique)}: {_better_conditioned(found)}."
    yield from [cause, remedy] if unique else [remedy, cause]


def _better_conditioned(found: Solution) -> str:
    is_widest = found.z.dtype == np.float64
    wider = "reformulate, as float64 is not enough" if is_widest else "use float64"
    return f"centre and scale the data so that no unknown nearly repeats the others, or {wider}"


def _most_violated(problem: Problem, found: Solution) -> Iterator[str]:
    values = [np.asarray(c) for c in problem.constraints(found.trial).leaves]
    count = len(problem.eq.result.leaves) if problem.eq else 0
    excess = [np.nan_to_num(abs(c) if i < count else c, nan=np.inf) for i, c in enumerate(values)]
    leaf = int(np.argmax([e.max() for e in excess]))
    if not excess[leaf].max() > 0:
        return
    index = np.unravel_index(excess[leaf].argmax(), values[leaf].shape)
    name = problem.labels[leaf] + (f"[{', '.join(map(str, index))}]" if index else "")
    yield f"The constraint violated most is {name}, at {values[leaf][index]:.3g}."


def _keywords(tools: Tools, status: Status) -> Iterator[str]:
    """What else may help a search that did not arrive."""
    if isinstance(tools.form, MatrixFree) and tools.form.precondition is not None:
        yield "Check that precondition is near the Jacobian's inverse."
    elif isinstance(tools.form, MatrixFree):
        yield 'Its linear solves were iterative: try precondition, or method="newton-sparse".'
    if status == Status.MAX_STEPS:
        yield "To go on with the last iterate, as in training, pass check=False."


def _is_near(found: Solution, weak: Weakness | None, eps: float, problem: Problem) -> bool:
    """Whether the search ended near an answer, or near one that ill-conditioning blurs."""
    accuracy = float(found.accuracy)
    blurred = weak is not None and weak.condition * eps > eps**0.5 and accuracy < math.inf
    return accuracy < _NEAR_MISS or (blurred and not problem.is_constrained)


def _near_miss(solve: Settings, found: Solution, weak: Weakness | None) -> Iterator[str]:
    accuracy, eps = float(found.accuracy), solve.tolerance.eps
    if int(found.status) == Status.MAX_STEPS:
        yield "Raise max_steps to go on."
    elif weak is not None and weak.condition > _ILL:
        yield (
            f"The limit is precision: the problem is ill-conditioned, with a condition number of "
            f"{weak.condition:.0e} after scaling, and the arithmetic rounds to {eps:.0e}. Least "
            f"determined: {weak.unknowns}. To mend that, {_better_conditioned(found)}."
        )
    else:
        wider = ", or use float64" * (found.z.dtype != np.float64)
        yield (
            f"The limit is precision: f is noisy, or its rounding of {eps:.0e} is amplified. Write "
            f"it so that no large terms cancel{wider}."
        )
    if accuracy < _NEAR_MISS:
        rtol = _MARGIN * max(accuracy, eps)
        yield f"The relative error reached is {accuracy:.0e}; rtol={rtol:.0e} accepts it."
    if eps > np.finfo(found.z.dtype).eps:
        yield 'A cast or a matrix product in f is coarse; see precision="highest".'
