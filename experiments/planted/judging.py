"""What counts as a false success and as a false alarm."""

from typing import Any, NamedTuple

import numpy as np

from experiments.planted.programs import Program

WELL_CONDITIONED = 1e-3  # The condition number times eps is under this.


def floor(solution, unit, eps):
    """The most that each component of a converged answer may be off."""
    return eps**0.4 * (abs(solution) + 0.1 * unit)


def derivative_bound(derivative, eps):
    """The most that any component of a finite derivative may be off, in planted units."""
    return eps**0.3 * abs(derivative).max()


class Outcome(NamedTuple):
    """The measures are NaN where there is no solution to measure against."""

    program: Program
    seed: int
    traits: dict[str, Any]
    status: str
    steps: int
    error: float = np.nan  # In floors, as is `jitter`.
    derivative_error: float = np.nan  # In bounds, over the finite components.
    has_derivative: bool = False
    condition: float = np.nan
    jitter: float = np.nan

    @property
    def converged(self):
        return self.status == "CONVERGED"

    @property
    def false_success(self):
        return self.converged and not (self.error <= 1 and self.derivative_error <= 1)

    @property
    def well_conditioned(self):
        """A callable that missed is left out, since refusing its answer is no false alarm."""
        missed = self.traits["start"] == "miss"
        return self.condition * self.program.eps < WELL_CONDITIONED and not missed

    @property
    def false_alarm(self):
        return self.well_conditioned and not (self.converged and self.has_derivative)

    def __str__(self):
        verdict = "FALSE-SUCCESS" if self.false_success else "false-alarm"
        verdict = verdict if self.false_success or self.false_alarm else "fine"
        facts = {"steps": self.steps}
        if not self.traits["flaw"]:
            facts["error/floor"], facts["jitter/floor"] = self.error, self.jitter
            if self.converged:
                finite = self.has_derivative or self.derivative_error > 1
                facts["derivative/bound"] = self.derivative_error if finite else np.nan
            facts["condition"] = self.condition
        facts |= {name: value for name, value in self.traits.items() if value}
        shown = (f"{k}={v:.2g}" if isinstance(v, float) else f"{k}={v}" for k, v in facts.items())
        return f"{verdict} {self.program},{self.seed} {self.status} {' '.join(shown)}"


def judge(case, x, derivative, status, steps):
    finite = np.isfinite(derivative)
    outcome = Outcome(case.program, case.seed, case.traits, status, steps)
    outcome = outcome._replace(has_derivative=bool(finite.all()))
    if case.answer is None:
        return outcome
    right, eps = case.answer, case.program.eps
    floors = floor(right.solution, case.data.unit, eps)
    off = abs(derivative - right.derivative)[finite].max(initial=0)
    return outcome._replace(
        error=float((abs(x - right.solution) / floors).max()),
        derivative_error=float(off / derivative_bound(right.derivative, eps)),
        condition=right.condition,
        jitter=float((abs(right.jitter) / floors).max()),
    )


def tally(outcomes):
    return {
        "cases": len(outcomes),
        "without a solution": sum(bool(o.traits["flaw"]) for o in outcomes),
        "well-conditioned": sum(o.well_conditioned for o in outcomes),
        "false successes": sum(o.false_success for o in outcomes),
        "of which well-conditioned": sum(o.false_success and o.well_conditioned for o in outcomes),
        "of which with a derivative": sum(o.false_success and o.has_derivative for o in outcomes),
        "false alarms": sum(o.false_alarm for o in outcomes),
        "of which forced": sum(o.false_alarm and o.jitter > 1 for o in outcomes),
    }
