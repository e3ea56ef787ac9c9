"""A seeded slice of the planted problems, and checks on the generator that supplies them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments.planted import Program, pose, rebuild, run, tally
from experiments.planted.cases import draw
from experiments.planted.judging import derivative_bound, floor, judge
from experiments.planted.programs import METHODS

# Each solver, method, arithmetic and mode at least once.
SLICE = [
    (Program("exponential", "root", "None", 1, "float32", "forward"), 60),
    (Program("valley", "root", "newton-krylov", 6, "tf32", "reverse"), 60),
    (Program("quartic", "root", "newton-sparse", 30, "float64", "forward"), 40),
    (Program("saturating", "fixed_point", "None", 101, "tf32", "reverse"), 20),
    (Program("exponential", "fixed_point", "iterate", 3, "float32", "forward"), 40),
    (Program("quartic", "fixed_point", "anderson", 12, "float64", "reverse"), 40),
    (Program("quartic", "stationary", "newton", 3, "float64", "forward"), 60),
    (Program("valley", "argmin", "None", 2, "float32", "reverse"), 60),
    (Program("exponential", "argmin", "None", 501, "float32", "forward"), 4),
    (Program("valley", "argmin", "lbfgs", 6, "float32", "forward"), 40),
    (Program("saturating", "argmin", "callable", 3, "float32", "reverse"), 60),
    (Program("saturating", "argmax", "gradient-descent", 2, "tf32", "forward"), 40),
    (Program("quartic", "argmax", "optax", 3, "float64", "reverse"), 40),
    (Program("valley", "least_squares", "levenberg-marquardt", 6, "float32", "reverse"), 60),
]


@pytest.fixture(scope="module")
def outcomes():
    return [outcome for program, cases in SLICE for outcome in run(program, range(cases))]


def test_there_is_no_false_success(outcomes):
    wrong = [str(outcome) for outcome in outcomes if outcome.false_success]
    assert not wrong, "\n".join(wrong)


def test_at_most_two_percent_are_false_alarms(outcomes):
    alarms = [str(outcome) for outcome in outcomes if outcome.false_alarm]
    assert len(alarms) <= 0.02 * tally(outcomes)["well-conditioned"], "\n".join(alarms)


@pytest.mark.sweep
def test_a_matrix_free_derivative_that_rounding_decides_is_refused():
    program = Program("quartic", "argmax", "newton-krylov", 12, "tf32", "forward")
    assert not any(outcome.false_success for outcome in run(program, [2004]))


@pytest.mark.sweep
def test_a_plateau_that_a_first_order_method_reaches_is_no_family():
    program = Program("exponential", "least_squares", "lbfgs", 2, "tf32", "reverse")
    assert not any(outcome.false_success for outcome in run(program, [2035, 2043, 2069]))


@pytest.mark.parametrize(
    ("program", "seeds"),
    [
        (Program("cornered", "root", "None", 3, "tf32", "reverse"), [52057]),
        (
            Program("gated", "least_squares", "newton-sparse", 3, "tf32", "forward"),
            [52035, 52087, 62080],
        ),
        (Program("saturating", "argmin", "newton-sparse", 12, "float32", "forward"), [62084]),
    ],
    ids=["by an underflow", "by stale residuals", "by rounded entries"],
)
@pytest.mark.sweep
def test_a_fading_slope_is_not_certified(program, seeds):
    assert not any(outcome.converged for outcome in run(program, seeds))


@pytest.mark.sweep
def test_a_weak_unknown_of_a_fit_is_not_taken_for_zero():
    program = Program("squeezed", "least_squares", "None", 2, "float64", "forward")
    assert not any(outcome.false_success for outcome in run(program, [52063]))


def test_a_hessian_that_overflows_ends_the_search():
    program = Program("spiral", "argmax", "None", 6, "float32", "reverse")
    assert not any(outcome.false_success for outcome in run(program, [2041]))


@pytest.mark.parametrize(
    ("program", "seed"),
    [
        (Program("folded", "least_squares", "None", 30, "tf32", "reverse"), 2068),
        (
            Program("exponential", "least_squares", "levenberg-marquardt", 3, "float64", "forward"),
            701061,
        ),
    ],
)
@pytest.mark.sweep
def test_a_large_misfit_does_not_bend_the_derivative(program, seed):
    assert not any(outcome.false_success for outcome in run(program, [seed]))


@pytest.mark.parametrize(
    ("program", "seeds"),
    [
        (Program("spiral", "fixed_point", "newton", 3, "tf32", "forward"), [2010, 2080, 2082]),
        (Program("folded", "root", "newton-krylov", 2, "float32", "reverse"), [2001, 2034]),
        (Program("transport", "least_squares", "None", 3, "float32", "forward"), [2061]),
    ],
)
@pytest.mark.sweep
def test_newtons_path_arrives_where_the_residuals_norm_misleads(program, seeds):
    for outcome in run(program, seeds):
        assert outcome.converged and outcome.has_derivative and not outcome.false_success, outcome


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("solver", METHODS)
def test_the_planted_answer_is_that_of_the_posed_function(solver, mode):
    """By dense linear algebra in float64, on data that were rounded to float32."""
    program = Program("exponential", solver, "None", 3, "float32", mode)

    def condition(u, b, data):
        f = pose(program, data._replace(b=b, unit=1.0, rows=1.0))
        if solver == "least_squares":
            return jax.grad(lambda u: (f(u) ** 2).sum())(u)
        return jax.grad(f)(u) if program.has_objective else f(u) - u * (solver == "fixed_point")

    expand = jax.jit(lambda *args: (condition(*args), *jax.jacfwd(condition, (0, 1))(*args)))
    cases = (draw(program, seed) for seed in range(20))
    for case in (case for case in cases if case.answer and case.answer.condition < 1e5):
        data = jax.tree.map(lambda a: a.astype(float), case.data)
        value, in_u, in_b = expand(case.answer.solution / data.unit, data.b, data)
        assert abs(np.linalg.solve(in_u, value)).max() < 1e-9
        slopes = -np.linalg.solve(in_u, in_b.reshape(3, -1))
        expected = slopes @ case.probe.ravel() if mode == "forward" else case.probe @ slopes
        assert_allclose(case.answer.derivative.ravel(), expected, atol=1e-4 * abs(expected).max())
        if solver != "least_squares":
            assert case.answer.condition == pytest.approx(np.linalg.cond(in_u), rel=0.2)


def test_the_judge_catches_each_kind_of_fault():
    program = Program("valley", "root", "None", 3, "float32", "forward")
    cases = [rebuild(f"{program},{seed}") for seed in range(40)]
    case = next(case for case in cases if case.answer and case.answer.condition < 100)
    x, slope, last = case.answer.solution, case.answer.derivative, np.array([0, 0, 1.1])

    def faults(case, x, slope, status="CONVERGED"):
        outcome = judge(case, x, slope, status, steps=1)
        return outcome.false_success, outcome.false_alarm

    assert faults(case, x, slope) == (False, False)
    assert faults(case, x + last * floor(x, case.data.unit, program.eps), slope) == (True, False)
    assert faults(case, x, slope + last * derivative_bound(slope, program.eps)) == (True, False)
    assert faults(case, x, np.nan * slope) == faults(case, x, slope, "STALLED") == (False, True)
    unsolvable = next(case for case in cases if case.answer is None)
    assert faults(unsolvable, x, slope) == (True, False)
    assert faults(unsolvable, x, slope, "STALLED") == (False, False)
