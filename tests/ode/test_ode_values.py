"""Solutions, failures and refusals of `odeint`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fdiff import ConvergenceError, NotDifferentiableError, Status, argmin, odeint
from tests.ode.helpers import compiled, derivative

_wave = compiled(lambda ts: odeint(lambda y, t: (y[1], -y[0]), (0.0, 1.0), ts)[0])


@given(st.lists(st.integers(-40, 40), min_size=6, max_size=6), st.booleans())
@pytest.mark.sweep
def test_any_monotone_times(ticks, backwards):
    ts = np.array(sorted(ticks, reverse=backwards)) / 4
    assert_allclose(_wave(ts), np.sin(ts - ts[0]), atol=1e-7)


def test_traced_times_out_of_order_give_nan():
    assert np.isnan(_wave(np.array([0.0, 2, 1, 3, 4, 5]))).all()


def test_leaves_keep_their_kind():
    y0 = {
        "a": jnp.ones((2, 1), jnp.float32),
        "n": jnp.array(3),
        "name": "x",
        "z": 1,
        "e": np.ones(0),
    }
    f = lambda y, t: {**y, "a": -y["n"] * y["a"], "z": 1j * y["z"]}
    ys = odeint(f, y0, [0, 1])
    assert (ys["a"].dtype, ys["a"].shape, ys["e"].shape) == (jnp.float32, (2, 2, 1), (2, 0))
    assert ys["name"] == "x"
    assert_array_equal(ys["n"], [3, 3])
    assert_allclose(ys["a"][1], np.exp(-3), rtol=1e-4)
    assert_allclose(ys["z"], [1, np.exp(1j)], rtol=1e-4)


def test_stiff_problems_at_the_ends_of_steps_and_between_them():
    def solve(ts, mu, pull):
        f = lambda y, t: (y[1], mu * (1 - y[0] ** 2) * y[1] - y[0], pull * (jnp.cos(t) - y[2]))
        return odeint(f, (2.0, 0.0, 1.0), ts, method="stiff", full_output=True)

    solve = compiled(solve)
    ys, info = solve(np.linspace(0, 3000, 50), 1000.0, 0.0)
    assert ys[0][-1] == pytest.approx(-1.510606936, rel=1e-7)  # SciPy's LSODA at rtol=1e-12
    assert info.steps < 2000
    ts = np.linspace(0, 20, 50)
    assert_allclose(solve(ts, 1e6, 1e6)[0][2], np.cos(ts) + 1e-6 * np.sin(ts), atol=5e-8)


def _square(y0, rate=1.0, **options):
    return odeint(lambda y, t: rate * y * y, y0, [0, 0.5, 2], max_steps=2000, **options)


@pytest.mark.parametrize(
    ("y0", "rate", "status", "words"),
    [
        (1.0, 1.0, Status.STALLED, "t = 1 .*blow up"),
        (1.0, np.nan, Status.NON_FINITE, "t = 0 .*not finite"),
    ],
)
def test_failures_raise_with_the_line(y0, rate, status, words):
    with pytest.raises(ConvergenceError, match=f"(?s)test_ode_values.py.*{words}") as caught:
        _square(y0, rate)
    assert caught.value.status == status


def test_too_many_steps_suggests_the_stiff_method():
    with pytest.raises(ConvergenceError, match=r'(?s)max_steps=2000.*"stiff"') as caught:
        odeint(lambda y, t: 1e6 * (t - y), 0.0, [0, 1], max_steps=2000)
    assert caught.value.status == Status.MAX_STEPS


def test_a_solver_takes_hessians_in_lanes_and_a_failed_lane_is_nan():
    def fit(y0):
        return argmin(lambda k: (_square(y0, k)[-1] - 0.5) ** 2, 0.5)

    assert_allclose(compiled(jax.vmap(fit))(np.array([0.25, 0.2, 4.0])), [1, 1.5, np.nan], 1e-6)


def test_a_failure_is_nan_at_second_order():
    curvature = compiled(derivative(lambda y0: _square(y0)[1], "rr"))
    assert curvature(0.25) == pytest.approx(0.875**-3)
    assert np.isnan(curvature(1.0))


def test_full_output_keeps_the_rows_reached_and_their_derivatives():
    def total(k):
        ys, info = jax.vmap(lambda y0: _square(y0, k, full_output=True))(
            np.array([0.25, 1, np.nan])
        )
        return jnp.nansum(ys), (ys, info)

    slope, (ys, info) = compiled(jax.grad(total, has_aux=True))(1.0)
    assert_allclose(ys[:2], [[0.25, 2 / 7, 0.5], [1, 2, np.nan]], rtol=1e-7)
    assert_array_equal(info.converged, [True, False, False])
    assert_allclose(info.t, [2, 1, 0], rtol=1e-6)
    assert slope == pytest.approx(2 / 49 + 0.5 + 2, rel=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"ts": [0, 2, 1]}, ValueError, "sorted"),
        ({"ts": 1.0}, ValueError, "ts must be a one-dim"),
        ({"ts": []}, ValueError, "initial time"),
        ({"ts": [0, np.inf]}, ValueError, "finite"),
        ({"y0": np.float32(1), "ts": [1e9, 1e9 + 100]}, ValueError, "too close"),
        ({"jumps": "a"}, TypeError, "jumps"),
        ({"method": "rk4"}, ValueError, "method"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": (1, 2)}, TypeError, "atol"),
        ({"y0": "a"}, TypeError, "y0"),
        ({"f": lambda y, t: (y, y)}, TypeError, "f must return"),
        ({"f": lambda y, t: jnp.ones(2)}, ValueError, "shape"),
        ({"f": lambda y, t: y if t > 0 else -y}, NotDifferentiableError, "cannot trace"),
        ({"y0": (1.0, jnp.array(1)), "f": lambda y, t: (y[0], y[0])}, TypeError, "held fixed"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=words):
        odeint(**{"f": lambda y, t: -y, "y0": 1.0, "ts": [0, 1], **change})
