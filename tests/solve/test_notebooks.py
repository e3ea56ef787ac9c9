"""Solves called over and over from Python."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fdiff
from tests.support import compilations

TARGET = 2.0


def scalar(p, k):
    return fdiff.root(lambda x: k * x**2 - p, 1.0)


def with_scan(p, k):
    f = lambda x: lax.scan(lambda c, _: (c * x, None), k * jnp.ones(2), length=2)[0] - p
    return fdiff.root(f, jnp.ones(2))[0]


def by_optax(p, k):
    f = lambda x: k * x**3 / 3 - p * x + 0 * jax.nn.softplus(x)
    return fdiff.argmin(f, 1.0, method=optax.sgd(0.1 / k))


@pytest.mark.parametrize("solve", [scalar, with_scan, by_optax])
def test_new_closures_do_not_compile(solve):
    both = lambda p, k: (solve(p, k), fdiff.grad(solve)(p, k))
    both(2.0, 3.0)
    with compilations() as seen:
        found = both(8.0, 2.0)
    assert not seen
    np.testing.assert_allclose(found, (2, 1 / 8), rtol=1e-9)


def test_a_changed_global_is_seen(monkeypatch):
    f = lambda x: x - TARGET
    assert fdiff.root(f, 0.0) == 2
    monkeypatch.setitem(globals(), "TARGET", 3.0)
    assert fdiff.root(f, 0.0) == 3


def test_progress_under_jit(capsys):
    solve = jax.jit(lambda p: fdiff.fixed_point(lambda x: jnp.cos(p * x), 0.0, progress=True))
    assert solve(1.0) == pytest.approx(0.73908513321516)
    jax.effects_barrier()
    before, _, bar = capsys.readouterr().err.partition("compiling...")
    assert "test_notebooks.py" in before
    assert "fixed_point: 100%" in bar
