import math
from fractions import Fraction

import mpmath
import pytest

import fdiff
from fdiff import Status
from fdiff import reference as ad
from tests.support import mode_mixes

m = ad.math


def derivative(f, modes):
    for letter in reversed(modes):
        f = ad.D(f, mode={"f": "forward", "r": "reverse"}[letter])
    return f


@pytest.mark.parametrize("modes", [*mode_mixes(3), "frfr"])
def test_implicit_derivatives_to_forty_digits(modes):
    kepler = lambda e: ad.root(lambda x: x - e * m.sin(x) - 1, 1)
    exact = lambda e: mpmath.findroot(lambda x: x - e * mpmath.sin(x) - 1, 1.5)
    with mpmath.workdps(50):
        e = mpmath.mpf(1) / 2
        assert abs(derivative(kepler, modes)(e) - mpmath.diff(exact, e, len(modes))) < 1e-40


def test_a_system_with_several_parameters():
    # x = a / b and y = a b.
    solve = lambda p: ad.root(
        lambda v: (v["x"] * v["y"] - p[0] ** 2, v["y"] - p[1] ** 2 * v["x"]),
        {"x": 1, "y": 1, "label": "kept"},
    )
    assert solve((2, 4)) == {"x": pytest.approx(0.5), "y": pytest.approx(8), "label": "kept"}
    rows = ad.hessian(lambda p: solve(p)["x"], flat=True)((2, 4))
    assert [*rows[0], *rows[1]] == pytest.approx([0, -1 / 16, -1 / 16, 1 / 16])


def test_a_rational_solution_is_exact():
    assert ad.value_and_grad(lambda p: ad.root(lambda x: p * x - 1, 0))(Fraction(3)) == (
        Fraction(1, 3),
        Fraction(-1, 9),
    )


def test_the_derivative_at_a_root_near_the_absolute_tolerance():
    assert ad.D(lambda p: ad.root(lambda x: x * x - p, 1))(1e-20) == pytest.approx(5e9, rel=1e-8)


def test_the_start_has_no_influence():
    assert ad.D(lambda x0: ad.root(lambda x: x * x - 2, x0))(1.0) == 0


@pytest.mark.parametrize(
    ("solver", "f", "x0", "expected"),
    [
        (ad.root, lambda x: x**3 - 8, 0, 2),
        (ad.root, lambda x: m.exp(x) - 2, -50, math.log(2)),
        (ad.root, lambda x: m.log(x) - 1, 1e-20, math.e),
        (ad.root, lambda x: 1 / x - 1, 1e-20, 1),
        (ad.root, lambda x: 1e-12 * (x - 3), 0, 3),
        (ad.root, lambda x: x - 1e-12, 1, 1e-12),
        (ad.root, lambda v: (1e12 * (v[0] - 1), 1e-12 * (v[0] + v[1] - 3)), (0, 0), (1, 2)),
        (ad.fixed_point, lambda v: (2 * v[1], 3), (0, 0), (6, 3)),
        (ad.argmin, lambda x: x * m.log(x), 5, 1 / math.e),
        (ad.argmin, lambda x: 1e-12 * m.cosh(x - 2), 30, 2),
        (ad.argmin, lambda x: 1e9 + m.cosh(x - 2), 0, 2),
        (ad.argmin, lambda v: 100 * (v[1] - v[0] ** 2) ** 2 + (1 - v[0]) ** 2, (-1.2, 1), (1, 1)),
    ],
)
def test_poor_starts_and_poor_scaling(solver, f, x0, expected):
    assert solver(f, x0) == pytest.approx(expected, rel=1e-12, abs=0)


def test_it_leaves_a_saddle_that_is_flat_along_both_axes():
    x, y = ad.argmin(lambda v: v[0] * v[1] + v[0] ** 4 + v[1] ** 4, (0, 0))
    assert (abs(x), x * y) == pytest.approx((0.5, -0.25))


@pytest.mark.parametrize(
    "solve",
    [
        lambda p, **options: ad.root(lambda x: (x - 1) ** 3 - (p - 1), 1, **options),
        lambda p, **options: ad.root(lambda x: (x - 1) ** 3 - (p - 1), 2, **options),
        lambda p, **options: ad.root(lambda x: m.maximum(x - p, 0), 2, **options),
        lambda p, **options: ad.argmin(lambda x: (x - p) ** 4, 1, **options),
        lambda p, **options: ad.argmin(lambda x: abs(x - p) + x * x / 4, 0, **options),
    ],
)
def test_a_good_value_without_a_derivative(solve):
    assert solve(1.0) == pytest.approx(1, abs=1e-7)
    with pytest.raises(fdiff.NotDifferentiableError, match="test_reference_solvers"):
        ad.D(solve)(1.0)
    for modes in ("f", "r", "rf", "ffr"):
        assert math.isnan(derivative(lambda p: solve(p, full_output=True)[0], modes)(1.0))


@pytest.mark.parametrize(
    "f", [lambda x: x**3 - 3 * x * x + 3 * x - 1, lambda x: m.sin(x - 1) + 1 - x]
)
def test_a_multiple_root_that_rounding_hides_has_no_derivative(f):
    solve = lambda p: ad.root(lambda x: f(x) - p, 0.1)
    assert solve(0.0) == pytest.approx(1, abs=1e-4)
    with pytest.raises(fdiff.NotDifferentiableError):
        ad.D(solve)(0.0)


def test_a_root_below_the_absolute_tolerance():
    assert ad.root(lambda x: x * x - 1e-26, 1.0) == pytest.approx(1e-13, abs=4e-12)


def test_a_shallow_root_keeps_its_derivative():
    solve = lambda p: ad.fixed_point(lambda x: (1 - 2**-30) * x + p, 0.0)
    assert ad.D(solve)(1.0) == pytest.approx(2**30)


def test_an_endless_wavy_slope_has_no_minimum():
    _, info = ad.argmin(lambda x: x + 0.07 * m.sin(x), -0.2, full_output=True)
    assert not info.converged


def test_a_valley_has_minima():
    x, y = ad.argmin(lambda v: (v[0] + 3 * v[1] - 1) ** 2, (0, 0))
    assert x + 3 * y == pytest.approx(1)


@pytest.mark.parametrize(
    ("solver", "f", "x0", "status"),
    [
        (ad.root, lambda x: x * x + 1, 1, Status.STALLED),
        (ad.fixed_point, lambda x: x + m.exp(-x), 0, Status.STALLED),
        (ad.root, lambda x: m.sin(x) + 2.3, 1e9, Status.STALLED),
        (ad.root, m.exp, 0, Status.MAX_STEPS),
        (ad.root, m.log, -1, Status.NON_FINITE),
        (ad.argmin, lambda x: x**3, 1, Status.MAX_STEPS),
        (ad.argmin, lambda x: m.log(abs(x)), 0.7, Status.STALLED),
        (ad.argmin, lambda x: 1.0, 1, Status.WRONG_CURVATURE),
        (ad.argmax, lambda x: ad.root(lambda y: y * y + x, 1), 1, Status.INNER_FAILED),
    ],
)
def test_failures_have_a_status(solver, f, x0, status):
    with pytest.raises(fdiff.ConvergenceError, match="test_reference_solvers") as caught:
        solver(f, x0)
    x, info = solver(f, x0, full_output=True)
    assert caught.value.status == info.status == status
    assert math.isfinite(x) and not info.converged


def test_an_inner_failure_is_a_rejected_trial_or_else_named():
    sqrt = lambda x: ad.root(lambda y: y * y - x, 1)
    assert ad.root(lambda x: sqrt(x) - 0.5, 9) == pytest.approx(0.25)
    with pytest.raises(fdiff.ConvergenceError, match=r"(?s)argmin at .*root at "):
        ad.argmin(sqrt, -1)


def test_a_failed_solve_can_be_masked():
    def total(theta):
        solve = lambda p: ad.root(lambda x: x * x - theta * p, 1, full_output=True)
        return sum(x for x, _ in map(solve, (4, -1, 9)))

    assert [derivative(total, mode)(1.0) for mode in "fr"] == pytest.approx([2.5, 2.5])


def test_tolerances_and_the_budget_are_obeyed():
    solve = lambda **options: ad.root(lambda x: x * x - 2, 100, full_output=True, **options)
    (rough, loose), (_, tight) = solve(rtol=1e-2), solve(rtol=0, atol=0)
    assert rough == pytest.approx(math.sqrt(2), rel=1e-2)
    assert loose.converged and tight.converged and loose.steps < tight.steps
    assert solve(max_steps=2)[1][:3] == (False, Status.MAX_STEPS, 2)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"bounds": (0, 1)}, TypeError), ({"rtol": -1}, ValueError), ({"max_steps": 1.5}, ValueError)],
)
def test_bad_keywords_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ad.argmin(abs, 1.0, **options)


def test_root_needs_as_many_equations_as_unknowns():
    with pytest.raises(ValueError, match="1 numbers for 2 unknowns"):
        ad.root(sum, (1.0, 2.0))
