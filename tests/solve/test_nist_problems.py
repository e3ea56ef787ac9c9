"""The models and data of NIST's regressions are the ones that it certified."""

import pytest

from experiments.nist_problems import PROBLEMS


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_certified_parameters_give_the_certified_sum_of_squares(name):
    problem = PROBLEMS[name]
    found = float((problem.residual(problem.certified) ** 2).sum())
    # Lanczos1 fits more closely than its parameters' 11 digits can show.
    assert found == pytest.approx(problem.sum_of_squares, rel=1e-8, abs=1e-19)
