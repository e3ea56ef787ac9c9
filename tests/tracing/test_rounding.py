"""The rounding pass beside the errors that float32 really makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff._jaxpr.rounding import pools, shaken
from fdiff._tracing.closures import stage

HILBERT = np.float32(1 / (np.arange(4)[:, None] + np.arange(4) + 1))
SIGNS = np.float32([-4, 60, -180, 140])
# Name -> a function of an array or of NumPy's, for four numbers near 1.
PROGRAMS = {
    "cancellation": lambda xp, x: xp.exp(x / 4096) - 1,
    "alternating product": lambda xp, x: HILBERT @ (SIGNS * (1 + x / 1024)),
    "long sum": lambda xp, x: xp.sin(x[:, None] * np.float32(np.linspace(0, 6, 3000))).sum(1),
    "complex": lambda xp, x: xp.fft.ifft(xp.fft.fft(x) * 1j).imag - x,
}


def typical_error(f, x):
    f, noises = stage(f, x), pools(8, x.dtype)
    draw = lambda p: jax.jvp(lambda x, p: shaken(f, p, x), (x, p * 0), (x * 0, p))[1]
    return np.abs(jax.jit(jax.vmap(draw))(noises)).mean()


def assert_covers(f, exact):
    points = np.float32(np.random.default_rng(0).uniform(0.9, 1.1, (50, 4)))
    true = np.abs(jax.vmap(f)(points) - np.array(list(map(exact, np.float64(points))))).mean()
    assert true < typical_error(f, jnp.asarray(points[0])) < 20 * true


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_draws_are_about_as_large_as_the_error(float32, name):
    assert_covers(lambda x: PROGRAMS[name](jnp, x), lambda x: PROGRAMS[name](np, x))


def test_the_errors_of_a_loop_do_not_all_add_up(float32):
    steps = np.float32(np.random.default_rng(1).uniform(size=2000))
    f = lambda x: lax.scan(lambda total, step: (total + step * x, None), x * 0, steps)[0]
    assert_covers(f, lambda x: x * np.float64(steps).sum())


def test_a_cast_adds_its_own_roundoff(float32):
    assert_covers(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), lambda x: x)


def test_what_does_not_depend_on_the_arguments_is_exact(float32):
    f = lambda x: x + jnp.sqrt(jnp.zeros(4) * 2) + (jnp.full(4, 1e6) + 1 - 1e6)
    assert 0 < typical_error(f, jnp.ones(4)) < 1e-6


@pytest.mark.sweep
def test_an_inner_solve_adds_its_own_error(float32):
    f = lambda p: fdiff.root(lambda x: (x + 100) - 100 - p, jnp.zeros(4))
    assert_covers(f, lambda p: p)
