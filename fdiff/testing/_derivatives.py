"""A JAX function's derivatives in every mix of modes, against each other and finite differences."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fdiff import numerical
from fdiff._errors import FdiffError, NotDifferentiableError
from fdiff._jaxpr.precision import products, roundoff
from fdiff._tracing.closures import stage
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import promote, split
from fdiff.testing._explain import explainer
from fdiff.testing._probes import Probe, along, probes
from fdiff.testing._report import Report, Row, describe
from fdiff.testing._unrounded import unrounded

_MAX_ORDER = 5


def _forward(g: Callable) -> Callable:
    return lambda t, operands: jax.jvp(lambda t: g(t, operands), (t,), (np.ones((), t.dtype),))[1]


_MODES: dict[str, Callable] = {"forward": _forward, "reverse": jax.grad}


def check_derivatives(f: Callable, *args: Any, order: int = 2) -> Report:
    """Check the derivatives of `f` in its floating arguments, up to `order` (at most 5).

    >>> bool(check_derivatives(lambda x: x * jnp.sin(x), 1.5))
    True
    >>> bool(check_derivatives(lambda x: x * jax.lax.stop_gradient(x), 1.5))
    False

    There is a row for each mix of modes, eager and compiled, with the outcome "ok", "wrong",
    "rounding" (off by no more than `numerical.rounding` explains), "refused" (JAX does not offer
    that mode for `f`), "error", or "unconfirmed" (finite differences settle nothing, as at a kink).
    Only "ok" passes, and refusals unless every mode of an order is refused. Integers are held
    fixed, unless there is nothing else to differentiate.

    Matrix products run at full float32, unless they name a precision or
    `jax_default_matmul_precision` is set. The tolerance follows the coarsest rounding left in `f`.
    """
    if not callable(f):
        raise TypeError(f"check_derivatives: f must be a function, not {type(f).__name__}")
    if type(order) is not int or not 1 <= order <= _MAX_ORDER:
        raise ValueError(f"check_derivatives: order must be from 1 to {_MAX_ORDER}, not {order!r}")
    args = args if split(args)[0] else tuple(map(promote, args))
    with products("highest"):
        result = f(*args)
        lines = probes(args, result)
        dtypes = [jnp.finfo(jnp.result_type(leaf)).dtype for leaf in split((args, result))[0]]
        coarsest = max(dtypes, key=lambda dtype: jnp.finfo(dtype).eps)
        finest = max(dtypes, key=lambda dtype: dtype.itemsize)
        check = _Check(along(f, args), lines, coarsest, finest, _roundoff(f, args))
        name = getattr(f, "__name__", "f")
        return Report(f"check_derivatives of {name}", check.rows(order))


def _roundoff(f: Callable, args: tuple) -> float:
    leaves, frame = split(args)
    try:
        traced = stage(lambda leaves: split(f(*frame.fill(leaves)))[0], leaves)
    except Exception:  # The compiled rows will report it.
        return 0.0
    return roundoff([traced])


class _Trial(NamedTuple):
    """One way to compute one order: its values for each probe, or why there are none."""

    mix: tuple[str, ...]
    backend: str
    function: Callable
    explain: Callable
    values: np.ndarray
    error: Exception | None = None

    @property
    def name(self) -> str:
        return " over ".join(self.mix) or "value"


class _Standard(NamedTuple):
    """What a trial's values should be, for each probe."""

    source: str
    values: np.ndarray
    slack: np.ndarray


@dataclass(frozen=True)
class _Check:
    """`g(t, probe)` is a weighted sum of the results, a distance `t` along a direction."""

    g: Callable
    probes: list[Probe]
    coarsest: np.dtype
    finest: np.dtype
    roundoff: float

    def rows(self, order: int) -> Iterator[Row]:
        # Rounding in a derivative that should be zero is set by the sizes of the lower ones.
        sizes = np.array([probe.size for probe in self.probes])
        lower = None
        for n in range(order + 1):
            trials = [trial for mix in _mixes(n) for trial in self.trials(mix)]
            done = [trial for trial in trials if trial.error is None]
            standards, settled = self.standards(done, lower, sizes)
            yield from (self.row(trial, standards, settled, bool(done)) for trial in trials)
            if not done:
                return
            # Compiled code is quicker to take differences of, and has been compared with the rest.
            lower = next((trial for trial in done if trial.backend == "jit"), done[0])
            sizes = np.fmax(sizes, abs(np.nan_to_num(lower.values, posinf=0, neginf=0)))

    def trials(self, mix: tuple[str, ...]) -> Iterator[_Trial]:
        g = self.g
        for mode in reversed(mix):
            g = _MODES[mode](g)
        explain = explainer(compiled := jax.jit(g))
        for backend, function in (("eager", g), ("jit", compiled)):
            try:
                with restated("JAX"):
                    values = np.array([self.at(function, probe, 0) for probe in self.probes])
                yield _Trial(mix, backend, function, explain, values)
            except Exception as error:
                yield _Trial(mix, backend, function, explain, np.empty(0), error)

    def at(self, function: Callable, probe: Probe, t: Any) -> float:
        return float(function(np.asarray(t, self.finest), probe.operands))

    def standards(
        self, done: list[_Trial], lower: _Trial | None, sizes: np.ndarray
    ) -> tuple[list[_Standard], bool]:
        """What to compare with, and whether finite differences were accurate enough to tell."""
        if not done:
            return [], True
        eps = max(float(jnp.finfo(self.coarsest).eps), self.roundoff)
        slack = lambda values: math.sqrt(eps) * abs(values) + eps ** (3 / 4) * sizes
        peer = lambda trial, noise: _Standard(
            f"{trial.name} ({trial.backend})", trial.values, slack(trial.values) + noise
        )
        if lower is None:
            return [peer(done[0], 100 * eps)], True
        below = lower.function
        if self.roundoff > jnp.finfo(self.coarsest).eps:
            below = unrounded(below, np.zeros((), self.finest), self.probes[0].operands)
        values, errors = np.array([self.difference(below, probe) for probe in self.probes]).T
        differences = _Standard("finite differences", values, slack(values) + 4 * errors)
        settled = bool(np.all(errors <= 0.05 * np.fmax(abs(values), sizes) + math.sqrt(eps)))
        plausible = [trial for trial in done if not _misses(trial.values, differences)]
        return [differences, *(peer(trial, errors) for trial in plausible[:1])], settled

    def difference(self, below: Callable, probe: Probe) -> tuple[float, float]:
        """The slope of the order below, and a bound on its error."""

        def sample(t: Any) -> Any:
            try:
                return self.coarsest.type(self.at(below, probe, t))
            except FdiffError:
                return self.coarsest.type(math.nan)

        try:
            estimate = numerical.D(sample)(0.0)
        except FdiffError:
            return math.nan, math.inf
        return float(estimate.value), float(estimate.error)

    def row(self, trial: _Trial, standards: list[_Standard], settled: bool, any_done: bool) -> Row:
        row = partial(Row, trial.name, backend=trial.backend, dtype=self.coarsest.name)
        if trial.error is not None:
            refused = isinstance(trial.error, NotDifferentiableError)
            outcome = "refused" if refused else "error"
            return row(outcome, refused and any_done, note=describe(trial.error))

        def figures(standard: _Standard, i: int) -> dict[str, str]:
            shown = lambda values: self.probes[i].shown(values[i], len(trial.mix))
            return {"got": shown(trial.values), "expected": shown(standard.values)}

        remarks = []
        for standard, i in ((s, i) for s in standards for i in _misses(trial.values, s)):
            gap, operands = abs(trial.values[i] - standard.values[i]), self.probes[i].operands
            outcome, remark = trial.explain(gap, np.zeros((), self.finest), operands)
            note = f"{self.probes[i].label}, against {standard.source}{remark}"
            remarks.append(row(outcome, False, **figures(standard, i), note=note))
            if outcome == "wrong":
                return remarks[-1]
        if remarks:
            return remarks[0]
        if not settled:
            note = "finite differences settle nothing here: a kink, a jump or noise"
            return row("unconfirmed", False, note=note)
        return row("ok", True, **figures(standards[0], 0))


def _mixes(order: int) -> Iterator[tuple[str, ...]]:
    return itertools.product(_MODES, repeat=order)


def _misses(values: np.ndarray, standard: _Standard) -> list[int]:
    """The probes at which `values` is not finite, or misses the standard."""
    with np.errstate(invalid="ignore"):
        misses = ~np.isfinite(values) | (abs(values - standard.values) > standard.slack)
    return np.flatnonzero(misses).tolist()
