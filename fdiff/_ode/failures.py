"""What to tell the user about an integration that failed."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._errors import ConvergenceError, FdiffError, NotDifferentiableError, Status
from fdiff._linalg.vector import Vector, underflow
from fdiff._ode.march import METHODS
from fdiff._ode.mass import ELIMINATED
from fdiff._ode.problem import GRAZING, MOVING_JUMP, Problem, Report, Settings
from fdiff._ode.steps import shortest
from fdiff._ode.system import natural_slope, system_of
from fdiff._ode.watch import watch_for
from fdiff._switch.guard import unlocated

# Status -> what happened, and what to try.
_CAUSES = {
    Status.MAX_STEPS: (
        "it ran out of steps (max_steps={max_steps})",
        "Raise max_steps or loosen rtol and atol",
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
    Status.CHATTERING: (
        "events pile up there, or a switch in f chatters",
        "Bounces that shrink to nothing need a rule for coming to rest. Where f on both sides of a "
        "switch leads into it, as in dry friction, smooth it (tanh for sign)",
    ),
    Status.NO_EVENT: (
        "the event did not cross zero",
        "Raise t_max, or check the event's sign against direction",
    ),
    Status.INCONSISTENT: (
        "Newton's method found no consistent start, one that meets the algebraic equations",
        "Check that they have a solution for the differential part of y0, and give a nearer guess",
    ),
    Status.HIGH_INDEX: (
        "the algebraic equations do not determine the algebraic variables, so the index is above 1",
        "Differentiate the constraints in time until they do. Also check for an equation that is "
        f"repeated; beyond {ELIMINATED} states, an algebraic one must be a row of zeros in mass",
    ),
}
_STIFF = (
    "it ran out of steps (max_steps={max_steps}), because the problem is stiff: stability, not "
    'accuracy, holds them near {h:.1e}.\nPass method="stiff".'
)
# A step is limited by stability if it reaches `_HELD` of the stability bound. The power method
# finds the fastest mode in `_POWERS` iterations, and averages its growth over as many more.
_HELD, _POWERS = 0.4, 20
_ALGEBRAIC = "\nThe algebraic equations may lose their solution there, or cease to determine it."
_COARSE_TIME = (
    "\nIn float32 no step at that time can be shorter than {h:.0e}. If the solution changes, or a "
    "pulse passes, within a hundred times that, use float64 (jax_enable_x64)."
)
_UNDERFLOW = (
    "the solution depends on values that have underflowed (below {least:.0e}).\nUse float64 "
    "(jax_enable_x64), or integrate the logarithm of such a value."
)
_KRYLOV = "\nThe linear solves are matrix-free, and may be what holds it back: see precondition."
_RANK = " A change of mass that raises its rank has no derivative."
_ROUNDING = (
    "\nThe cause may be precision: arithmetic in f rounds to {eps:.1e}, by a cast or in a matrix "
    "product, and rtol asks for more. Leave rtol at its default, or make f more precise: "
    'precision="highest", no jax_default_matmul_precision, no casts.'
)
SQRT_OF_ZERO = (
    "JAX's derivative of sqrt(maximum(y, 0)) is NaN below 0: write where(y > 0, sqrt(where(y > 0, "
    "y, 1)), 0)."
)
_ZERO_TIMES_INFINITY = (
    f" {SQRT_OF_ZERO} In float32, reverse mode can also overflow where a tiny state has grown very "
    "much: use float64 or forward mode."
)
_JUMP = (
    "f {does} near {t}, at a time that depends on the state or on a value being differentiated, "
    'and {unlocated}, or list the time in jumps. switches="ignore" differentiates each piece and '
    "leaves the motion out."
)
_GRAZE = (
    "the solution grazes a switch or an event near {t}: it crosses with almost no speed, or only "
    "within the error of the integration, so the time of the crossing has no derivative.\nIf it "
    "does cross, tighten rtol and atol, in float64; otherwise move the threshold, or smooth the "
    "switch."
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
        does = "has a kink or a jump" if order > 1 else "jumps"
        system = system_of(replace(problem, lifts=problem.lifts[: order - 1]), settings, order)
        cause = unlocated(watch.sites if (watch := watch_for(system)) else [])
        return NotDifferentiableError(f"{where}: {_JUMP.format(does=does, t=t, unlocated=cause)}")
    if int(report.status) == GRAZING:
        return NotDifferentiableError(f"{where}: {_GRAZE.format(t=t)}")
    status = Status(int(report.status))
    underflowed = _UNDERFLOW.format(least=underflow(report.t.dtype))
    if report.gauge and report.gauge.surprises.tests:
        return ConvergenceError(f"{where}: by {t} {underflowed}", status)
    if status == Status.NON_FINITE and (inner := _inner_failure(problem, settings, report)):
        return ConvergenceError(f"{where}: f failed near {t}.\n{inner}", Status.INNER_FAILED)
    cause, fix = _CAUSES[status]
    functions = "f and the events are" if settings.directions else "f is"
    message = f"{cause}.\n{fix}.".format(
        max_steps=settings.max_steps,
        functions="f and its derivatives are" if order else functions,
    )
    if status == Status.MAX_STEPS and _is_stiff(problem, settings, report):
        message = _STIFF.format(max_steps=settings.max_steps, h=float(report.h))
    if status == Status.STALLED and report.t.dtype == np.float32 and report.t:
        message += _COARSE_TIME.format(h=float(shortest(report.t)))
    if status in (Status.MAX_STEPS, Status.STALLED) and not settings.form.explicit:
        message += _KRYLOV
    if status in (Status.STALLED, Status.NON_FINITE) and problem.algebraic is not None:
        message += _ALGEBRAIC + _RANK * bool(order)
    if report.gauge and report.gauge.surprises.revived:
        message += f"\nIt may also be that {underflowed}"
    if status == Status.NON_FINITE and order:
        message += _ZERO_TIMES_INFINITY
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


def _is_stiff(problem: Problem, settings: Settings, report: Report) -> bool:
    if (stability := METHODS[settings.method].stability) == np.inf:
        return False
    own = replace(problem, y0=report.y[: problem.atol.size], lifts=())
    rate = lambda y: natural_slope(own, settings, y, report.t, own.piece_after(report.t))

    def power(v: Array, _: None) -> tuple[Array, Array]:
        image = report.h * jax.jvp(rate, (own.y0,), (v,))[1]
        return image / (growth := jnp.abs(image).max()), jnp.log(growth)

    try:
        growths = lax.scan(power, Vector([own.y0]).scattered().leaves[0], None, 2 * _POWERS)[1]
    except (TypeError, ValueError, NotImplementedError, FdiffError):  # `f` has no forward mode.
        return False
    return bool(jnp.exp(growths[_POWERS:].mean()) > _HELD * stability)


def _inner_failure(problem: Problem, settings: Settings, report: Report) -> FdiffError | None:
    """Evaluate the rate just past the last good point, where a solve inside it can raise."""
    y, t, piece = report.y, report.t, problem.piece_after(report.t)
    try:
        slope = natural_slope(problem, settings, y, t, piece)
        if np.isfinite(slope).all():
            h = 100 * shortest(t)
            natural_slope(problem, settings, y + h * slope, t + h, piece)
    except FdiffError as error:
        return error
    return None
