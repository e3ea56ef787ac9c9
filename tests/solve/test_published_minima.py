"""Published hard problems."""

import pytest

import fdiff
from experiments.mgh_problems import MINIMA, PROBLEMS


@pytest.mark.parametrize(
    "name", ["Powell badly scaled", "Brown badly scaled", "Meyer", "Powell singular", "Wood"]
)
def test_published_minima(name):
    residuals, start = PROBLEMS[name]
    f = lambda x: (residuals(x) ** 2).sum()
    x = fdiff.argmin(f, start, isolated=name != "Powell singular")
    assert f(x) == pytest.approx(MINIMA[name][0], rel=1e-5, abs=1e-18)
