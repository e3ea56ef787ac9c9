"""Finite differences: accuracy and cost

First derivatives of scalar functions by `fdiff.numerical.D`, `scipy.differentiate.derivative`,
`numdifftools.Derivative` and `jacobi.jacobi`, each with its defaults. The truth is mpmath's, at 120
digits. An exception or NaN counts as a miss. *Covered* means that the reported error is at least
the true one, and the *overestimate* is their ratio, with the true error taken to be at least half a
unit in the last place. *Evaluations* counts points, however they are grouped into calls.

The seeded pairs are drawn in equal numbers of three kinds. Each takes one of 24 NumPy and SciPy
functions `g`, a point `u` uniform in its usual range, and a scale `s` log-uniform in [1e-20, 1e20]:

- **rescaled**: `a g(x / s)` at `x = u s`, with `a` drawn as `s` is.
- **far point**: `g` itself at `x = s`, drawn again unless `g` is defined there and rounding lets
  some step up to `max(x, 1)` see the slope to 1e-10 (`tanh` at 1e3 is 1 in floating point).
- **fine feature**: `g(u + (x - c) / w)` at `x = c`, for `c = s` and a width `w` log-uniform between
  `1e-6 c` and `c`.
"""

import math
import statistics
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jacobi
import mpmath as mp
import numdifftools
import numpy as np
import scipy.differentiate
from scipy import special

from experiments import harness
from fdiff import numerical

PAIRS, SEED, TOLERANCE = 600, 0, 1e-8
mp.mp.dps = 120

# Name -> a formula over a module of functions, and the range that its points are drawn from.
FUNCTIONS = {
    "exp": (lambda m, x: m.exp(x), (-5, 5)),
    "expm1": (lambda m, x: m.expm1(x), (-2, 2)),
    "log": (lambda m, x: m.log(x), (0.01, 10)),
    "log1p": (lambda m, x: m.log1p(x), (-0.99, 5)),
    "sqrt": (lambda m, x: m.sqrt(x), (0.01, 10)),
    "sin": (lambda m, x: m.sin(x), (-10, 10)),
    "cos": (lambda m, x: m.cos(x), (-10, 10)),
    "tan": (lambda m, x: m.tan(x), (-1.55, 1.55)),
    "atan": (lambda m, x: m.atan(x), (-10, 10)),
    "asin": (lambda m, x: m.asin(x), (-0.99, 0.99)),
    "tanh": (lambda m, x: m.tanh(x), (-3, 3)),
    "sinh": (lambda m, x: m.sinh(x), (-5, 5)),
    "reciprocal": (lambda m, x: 1 / x, (0.01, 10)),
    "cubic": (lambda m, x: x**3 - 2 * x + 1, (-3, 3)),
    "power": (lambda m, x: m.sqrt(x) ** 5, (0.01, 10)),
    "Runge": (lambda m, x: 1 / (1 + 25 * x * x), (-1, 1)),
    "Gaussian": (lambda m, x: m.exp(-x * x), (-4, 4)),
    "logistic": (lambda m, x: 1 / (1 + m.exp(-x)), (-6, 6)),
    "entropy": (lambda m, x: x * m.log(x), (0.01, 5)),
    "damped wave": (lambda m, x: m.exp(-x) * m.sin(5 * x), (0, 5)),
    "Squire-Trapp": (lambda m, x: m.exp(x) / m.sqrt(m.sin(x) ** 3 + m.cos(x) ** 3), (0, 2)),
    "erf": (lambda m, x: m.erf(x), (-2.5, 2.5)),
    "gamma": (lambda m, x: m.gamma(x), (0.05, 8)),
    "j1": (lambda m, x: m.j1(x), (0, 20)),
}


class Floats:
    """NumPy's and SciPy's functions, under mpmath's names."""

    atan, asin = np.arctan, np.arcsin

    def __getattr__(self, name):
        return getattr(np, name, None) or getattr(special, name)


class Case(NamedTuple):
    name: str
    f: Callable
    x: float
    slope: float


def exact_slope(formula, x, width):
    h = mp.mpf(width) * mp.mpf(10) ** -40
    return (formula(mp, mp.mpf(x) + h) - formula(mp, mp.mpf(x) - h)) / (2 * h)


def case(name, formula, x, width):
    return Case(name, lambda x: formula(Floats(), x), x, float(exact_slope(formula, x, width)))


def rescaled(rng, g, u, s):
    a = 10 ** rng.uniform(-20, 20)
    return case("rescaled", lambda m, x: a * g(m, x / s), u * s, s)


def far_point(rng, g, u, s):
    y = g(Floats(), np.float64(s))
    if not 1e-290 < abs(y) < 1e290:
        return None
    pair = case("far point", g, s, min(s, 1))
    # The widest useful step is the distance over which the slope itself changes.
    bend = mp.diff(lambda x: g(mp, x), mp.mpf(s), 2, h=mp.mpf(min(s, 1)) * mp.mpf(10) ** -25)
    third = mp.diff(lambda x: g(mp, x), mp.mpf(s), 3, h=mp.mpf(min(s, 1)) * mp.mpf(10) ** -25)
    slope = abs(pair.slope)
    step = float(
        min(max(s, 1), max(slope / (abs(bend) + 1e-300), mp.sqrt(slope / (abs(third) + 1e-300))))
    )
    blur = np.finfo(float).eps * max(abs(y), s * slope * 1e-7)
    return pair if blur < 1e-10 * step * slope else None


def fine_feature(rng, g, u, s):
    w = s * 10 ** rng.uniform(-6, 0)
    return case("fine feature", lambda m, x: g(m, u + (x - s) / w), s, w)


def seeded_pairs(count=PAIRS, seed=SEED):
    rng, pairs = np.random.default_rng(seed), []
    while len(pairs) < count:
        g, interval = list(FUNCTIONS.values())[rng.integers(len(FUNCTIONS))]
        kind = (rescaled, far_point, fine_feature)[len(pairs) % 3]
        with np.errstate(all="ignore"):
            pair = kind(rng, g, rng.uniform(*interval), 10 ** rng.uniform(-20, 20))
        pairs += [pair] if pair else []
    return pairs


def hard_cases():
    logs = {"math.log": np.vectorize(math.log), "numpy.log": np.log}
    points = (1e-3, 1e-5, 1e-50)
    single = lambda x: np.float64(np.exp(np.float32(x)))
    return [
        *(Case(f"{name} at {x:g}", f, x, 1 / x) for name, f in logs.items() for x in points),
        Case("exp at 1e-20", np.exp, 1e-20, 1.0),
        Case("sin at 1e6", np.sin, 1e6, math.cos(1e6)),
        Case("sin(1000 x) at 1", lambda x: np.sin(1000 * x), 1.0, 1000 * math.cos(1000)),
        Case("exp in float32 at 1.5", single, 1.5, math.exp(1.5)),
        Case("abs at 0", np.abs, 0.0, math.nan),
    ]


def by_scipy(f, x):
    result = scipy.differentiate.derivative(f, x)
    return result.df, result.error


def by_numdifftools(f, x):
    result = numdifftools.Derivative(f, full_output=True)(x)
    return result.estimate, result.error_estimate


def by_jacobi(f, x):
    # Where its powers of the step underflow, `polyfit` divides by zero and LAPACK never returns.
    with mock.patch.object(np, "polyfit", np.errstate(divide="raise")(np.polyfit)):
        return jacobi.jacobi(f, x)


METHODS = {
    "fdiff": lambda f, x: numerical.D(f)(x),
    "scipy.differentiate": by_scipy,
    "numdifftools": by_numdifftools,
    "jacobi": by_jacobi,
}


class Outcome(NamedTuple):
    miss: float  # The true error, relative.
    estimate: float  # The reported error, relative.
    evaluations: int
    seconds: float


def attempt(method, pair):
    points = []

    def counted(x):
        points.append(np.size(x))
        return pair.f(x)

    def run():
        try:
            return tuple(float(np.squeeze(number)) for number in method(counted, pair.x))
        except (ValueError, ArithmeticError):
            return math.nan, math.nan

    with warnings.catch_warnings(action="ignore"):
        seconds, (value, error) = harness.timed(run)
    size = 1 if math.isnan(pair.slope) else abs(pair.slope)
    return Outcome(abs(value - pair.slope) / size, error / size, sum(points), seconds)


def summary(name, outcomes):
    ratios = [
        o.estimate / max(o.miss, 2**-53) for o in outcomes if math.isfinite(o.miss + o.estimate)
    ]
    return {
        "method": name,
        "within 1e-8": sum(o.miss <= TOLERANCE for o in outcomes),
        "covered": f"{sum(o.miss <= o.estimate for o in outcomes) / len(outcomes):.1%}",
        "median overestimate": statistics.median(ratios),
        "median evaluations": statistics.median(o.evaluations for o in outcomes),
        "most evaluations": max(o.evaluations for o in outcomes),
        "median ms": 1e3 * statistics.median(o.seconds for o in outcomes),
    }


def cell(pair, outcome):
    if math.isnan(outcome.estimate):
        return "fails"
    if math.isnan(pair.slope):
        return f"estimate {outcome.estimate:.1g}"
    return f"{outcome.miss:.0e} ({outcome.estimate:.0e})"


def main():
    pairs = seeded_pairs()
    outcomes = {name: [attempt(method, p) for p in pairs] for name, method in METHODS.items()}
    rows = [summary(name, found) for name, found in outcomes.items()]
    hits = lambda kind, found: sum(
        o.miss <= TOLERANCE for p, o in zip(pairs, found) if p.name == kind
    )
    kinds = [
        {"kind": kind} | {name: hits(kind, found) for name, found in outcomes.items()}
        for kind in dict.fromkeys(p.name for p in pairs)
    ]
    hard = [
        {"case": p.name} | {name: cell(p, attempt(method, p)) for name, method in METHODS.items()}
        for p in hard_cases()
    ]
    tables = {
        f"{PAIRS} seeded pairs": rows,
        f"Within 1e-8, of {PAIRS // 3} pairs of each kind": kinds,
        "Hard cases: true relative error (reported)": hard,
    }
    harness.report("finite_differences", tables)


if __name__ == "__main__":
    main()
