"""What to tell the user about an integration that failed."""

import numpy as np

from fdiff._errors import ConvergenceError, FdiffError, NotDifferentiableError, Status
from fdiff._ode.problem import MOVING_JUMP, Problem, Report, Settings
from fdiff._ode.steps import shortest

# Status -> what happened, and what to try.
_CAUSES = {
    Status.MAX_STEPS: (
        "it ran out of steps (max_steps={max_steps})",
        'Raise max_steps or loosen rtol and atol; if the problem is stiff, pass method="stiff"',
    ),
    Status.STALLED: (
        "the step size shrank to nothing",
        "The solution may blow up there. If f is discontinuous there, list the time in jumps; "
        "otherwise loosen rtol and atol",
    ),
    Status.NON_FINITE: (
        "a value was not finite",
        "Check the initial state, and that {functions} finite on the solution and close to it",
    ),
    Status.NO_EVENT: (
        "the event did not cross zero",
        "Raise t_max, or check the event's sign against direction",
    ),
}
_ROUNDING = (
    "\nThe cause may be precision: arithmetic in f rounds to {eps:.1e}, by a cast or in a matrix "
    "product, and rtol asks for more. Leave rtol at its default, or make f more precise: "
    'precision="highest", no jax_default_matmul_precision, no casts.'
)
_JUMP = (
    "f jumps near {t}, at a time that depends on the state or on a value being differentiated.\n"
    "The derivative would miss that: list the time in jumps, or stop there with odeint_until and "
    "start again."
)
_KINK = (
    "f has a kink or a jump near {t}, at a time that depends on the state or on a value being "
    "differentiated, and a derivative of order {order} would miss its motion.\nMake f smooth "
    "(softplus for relu), list the time in jumps, or stop there with odeint_until and start again. "
    'To fit with first derivatives alone, give argmin method="lbfgs" and check=False.'
)


def explained(
    settings: Settings, site: str, problem: Problem, report: Report, order: int
) -> Exception:
    """The error for a failed integration of the solution's derivative of this `order`."""
    where = f"{settings.who} at {site}"
    if complaint := bad_times(np.asarray(problem.ts), np.asarray(problem.jumps)):
        return ValueError(f"{where}: {complaint}")
    t = f"t = {float(problem.sign * report.t) + 0:.6g}"
    if int(report.status) == MOVING_JUMP:
        text = _KINK if order > 1 else _JUMP
        return NotDifferentiableError(f"{where}: {text.format(t=t, order=order)}")
    status = Status(int(report.status))
    if status == Status.NON_FINITE and (inner := _inner_failure(problem, report)):
        return ConvergenceError(f"{where}: f failed near {t}.\n{inner}", Status.INNER_FAILED)
    cause, fix = _CAUSES[status]
    functions = "f is" if settings.who == "odeint" else "f and event are"
    message = f"{cause}.\n{fix}.".format(
        max_steps=settings.max_steps,
        functions="f and its derivatives are" if order else functions,
    )
    if status in (Status.MAX_STEPS, Status.STALLED) and problem.rtol < settings.noise:
        message += _ROUNDING.format(eps=settings.roundoff)
    subject = "the derivative's integration" if order else "the integration"
    return ConvergenceError(
        f"{where}: {subject} stopped at {t} after {int(report.steps)} steps: {message}", status
    )


def bad_times(ts: np.ndarray, jumps: np.ndarray) -> str:
    """What is wrong with these times, if anything."""
    if not np.isfinite(ts[0]) or np.isnan(ts).any() or np.isnan(jumps).any():
        return "the first time must be finite, and no time may be NaN"
    if not ((ts[1:] >= ts[:-1]).all() or (ts[1:] <= ts[:-1]).all()):
        return "ts must be sorted, in increasing or in decreasing order"
    return ""


def _inner_failure(problem: Problem, report: Report) -> FdiffError | None:
    """Evaluate the rate just past the last good point, where a solve inside it can raise."""
    y, t, piece = report.y, report.t, problem.piece_after(report.t)
    try:
        slope = problem.slope(y, t, piece)
        if np.isfinite(slope).all():
            h = 100 * shortest(t)
            problem.slope(y + h * slope, t + h, piece)
    except FdiffError as error:
        return error
    return None
