"""What a failed solve says."""

import math
from collections.abc import Iterator

import numpy as np

from fdiff._blame.blame import cause, may_hold_failure
from fdiff._errors import ConvergenceError, Status
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Settings, Solution, Tools

# A failure with a smaller relative error than this is near an answer.
_NEAR_MISS = 0.03
# The error varies from one stopping point to the next, so the `rtol` to try is this much above it.
_MARGIN = 3

_WHAT = {
    Status.MAX_STEPS: "no convergence",
    Status.STALLED: "no further progress",
    Status.NON_FINITE: "the function or its derivative is NaN or infinite, or underflows",
    Status.WRONG_CURVATURE: "the point reached has the wrong curvature",
    Status.INNER_FAILED: "a computation inside its function failed",
    Status.INFEASIBLE: "the constraints cannot all be met near here",
    Status.UNBOUNDED: "the value improves without end",
}
_ADVICE = {
    Status.MAX_STEPS: "Check that a solution exists, start nearer to it, or raise max_steps.",
    Status.STALLED: (
        "There may be no solution near here, or the function may be flat, not smooth or too noisy "
        "for the tolerance. Try another start, bounds around the solution, or a larger rtol."
    ),
    Status.NON_FINITE: "Start inside the function's domain, and pass bounds that keep it there.",
    Status.WRONG_CURVATURE: (
        "It is a saddle, or an optimum of the opposite kind. Try another start, or use stationary "
        "if any stationary point will do."
    ),
    Status.INFEASIBLE: "Relax it or those that oppose it. If they are not convex, start elsewhere.",
    Status.UNBOUNDED: "Add the bounds or constraints that are missing, and check the signs.",
}


def failure(solve: Settings, problem: Problem, tools: Tools, found: Solution) -> ConvergenceError:
    status, inner = Status(int(found.status)), None
    if status == Status.NON_FINITE:
        inner = cause(lambda x: (problem.evaluate(x), problem.constraints(x)), found.trial)
    elif may_hold_failure(problem.f):
        # An inner computation may have a value and a slope, and refuse only the curvature.
        inner = cause(lambda x: problem.linearized(problem.evaluate, x)[1](x.full(1)), found.trial)
    if inner is not None:
        status = Status.INNER_FAILED
    advice = inner or _near_miss(solve, found) or _ADVICE[status]
    if inner is None and problem.is_constrained and not float(found.accuracy) < _NEAR_MISS:
        advice = _ADVICE[status]
        if not problem.minimises:
            advice = f"Check that eq can be met, and by a solution. {advice}"
        elif status != Status.UNBOUNDED:
            advice = _most_violated(problem, found) + advice
    if solve.method == "given" and status == Status.STALLED:
        advice = "The method's answer is not a solution. Tighten its tolerance, or loosen rtol."
    if inner is None and not problem.box.absent and problem.box.on(found.trial).any():
        advice = f"{advice} The search ended on a bound."
        if status == Status.NON_FINITE:
            advice += " If the slope is infinite there, start strictly inside."
    if inner is None and status in (Status.STALLED, Status.MAX_STEPS):
        advice = " ".join([str(advice), *_keywords(solve, problem, tools, found)])
    error = ConvergenceError(
        f"{solve.name} at {solve.site}: {_WHAT[status]} after {int(found.steps)} steps "
        f"(residual {float(found.residual):.1e}, rtol {solve.tolerance.rtol:.1e}).\n"
        f"{advice}",
        status,
    )
    error.__cause__ = inner
    return error


def _most_violated(problem: Problem, found: Solution) -> str:
    values = [np.asarray(c) for c in problem.constraints(found.trial).leaves]
    count = len(problem.eq.result.leaves) if problem.eq else 0
    excess = [np.nan_to_num(abs(c) if i < count else c, nan=np.inf) for i, c in enumerate(values)]
    leaf = int(np.argmax([e.max() for e in excess]))
    if not excess[leaf].max() > 0:
        return ""
    index = np.unravel_index(excess[leaf].argmax(), values[leaf].shape)
    name = problem.labels[leaf] + (f"[{', '.join(map(str, index))}]" if index else "")
    return f"The constraint violated most is {name}, at {values[leaf][index]:.3g}. "


def _keywords(solve: Settings, problem: Problem, tools: Tools, found: Solution) -> Iterator[str]:
    """What else may help a search that did not arrive."""
    if isinstance(tools.form, MatrixFree) and tools.form.precondition is not None:
        yield "Check that precondition is near the Jacobian's inverse."
    elif isinstance(tools.form, MatrixFree):
        yield 'Its linear solves were iterative: try precondition, or method="newton-sparse".'
    lenient = problem.is_fixed_point or problem.kind == "squares"
    if lenient and problem.is_plain and solve.isolated and found.singular:
        yield "The Jacobian is singular. If any member of a family will do, pass isolated=False."
    if int(found.status) == Status.MAX_STEPS:
        yield "To go on with the last iterate, as in training, pass check=False."


def _near_miss(solve: Settings, found: Solution) -> str | None:
    """What limits the accuracy, if the search ended beside an answer or was lost in rounding."""
    if int(found.status) not in (Status.STALLED, Status.MAX_STEPS):
        return None
    accuracy, eps, causes = float(found.accuracy), solve.tolerance.eps, []
    condition = 1.0 if found.conditioning is None else float(found.conditioning.number)
    if accuracy < _NEAR_MISS:
        rtol = 10.0 ** math.ceil(math.log10(_MARGIN * max(accuracy, eps)))
        causes.append(f"The relative error reached is {accuracy:.0e}; rtol={rtol:.0e} accepts it.")
    if int(found.status) == Status.MAX_STEPS:
        return " ".join([*causes, "Raise max_steps to go on."]) if causes else None
    if solve.tolerance.loose < condition * eps < math.inf:
        causes.append(
            f"The cause may be precision: the condition number after scaling is {condition:.0e} or "
            f"more, and the arithmetic rounds to {eps:.0e}. If a solution exists, use float64 or "
            "reformulate so that no equation or unknown nearly repeats the others."
        )
    elif causes:
        causes.append(f"The limit is precision: f is noisy, or its rounding of {eps:.0e} shows.")
    if causes and eps > np.finfo(found.z.dtype).eps:
        causes.append('A cast or a matrix product in f is coarse; see precision="highest".')
    return " ".join(causes) or None
