"""What a failed solve says."""

from typing import TYPE_CHECKING

from fdiff._errors import ConvergenceError, Status
from fdiff._solve.problem import Problem
from fdiff._tracing.blame import cause, may_hold_failure

if TYPE_CHECKING:
    from fdiff._solve.solve import Solution, Solve

_WHAT = {
    Status.MAX_STEPS: "no convergence",
    Status.STALLED: "no further progress",
    Status.NON_FINITE: "the function or its derivative is NaN or infinite",
    Status.WRONG_CURVATURE: "the point reached has the wrong curvature",
    Status.INNER_FAILED: "a computation inside its function failed",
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
}


def failure(solve: "Solve", problem: Problem, found: "Solution") -> ConvergenceError:
    status, inner = Status(int(found.status)), None
    if status == Status.NON_FINITE:
        inner = cause(problem.evaluate, found.trial)
    elif may_hold_failure(problem.f):
        # An inner computation may have a value and a slope, and refuse only the curvature.
        inner = cause(lambda x: problem.linearized(problem.evaluate, x)[1](x.full(1)), found.trial)
    if inner is not None:
        status = Status.INNER_FAILED
    advice = inner or _ADVICE[status]
    if solve.method == "given" and status == Status.STALLED:
        advice = "The method's answer is not a solution. Tighten its tolerance, or loosen rtol."
    if inner is None and not problem.box.absent and problem.box.on(found.trial).any():
        advice = f"{advice} The search ended on a bound."
    error = ConvergenceError(
        f"{solve.name} at {solve.site}: {_WHAT[status]} after {int(found.steps)} steps "
        f"(residual {float(found.residual):.1e}, rtol {solve.tolerance.rtol:.1e}).\n"
        f"{advice}",
        status,
    )
    error.__cause__ = inner
    return error
