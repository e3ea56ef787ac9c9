"""Each example of the papers, on the reference and on JAX eager and compiled."""

import jax
import pytest

from fdiff import __main__
from fdiff.testing import cross_check
from fdiff.testing._papers import EXAMPLES, Example, constant_one


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.program.__name__)
def test_in_float64(example):
    report = cross_check(
        example.program, *example.args, expected=example.expected, atol=example.atol
    )
    assert report
    assert {row.dtype for row in report} == {"float64"}


def test_the_demo_passes_in_float32(float32, capsys):
    status = __main__.main()
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert printed.count("float32") >= 2 * len(EXAMPLES)
    assert jax.default_backend() in printed and "constant_one is 2" in printed


def test_the_demo_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(__main__, "EXAMPLES", [Example(constant_one, (1.0,), 2)])
    assert __main__.main() == 1
    assert "FAILED" in capsys.readouterr().out
