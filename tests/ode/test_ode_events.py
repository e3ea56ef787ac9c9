"""`odeint_until`: which crossing it finds, and how that moves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fdiff import ConvergenceError, Status, odeint, odeint_until
from tests.ode.helpers import compiled, derivative


def flight(height, speed=0.0, floor=0.0, t0=0.0, **options):
    fall = lambda y, t: (y[1], -9.81)
    return odeint_until(fall, (height, speed), t0, lambda y, t: y[0] - floor, t_max=50, **options)


@pytest.mark.sweep
def test_two_derivatives_of_a_fall_and_of_one_that_never_lands():
    time = lambda h: flight(h)[0]
    orders = compiled(lambda h: (time(h), *jax.jvp(derivative(time, "f"), (h,), (1.0,))))
    expected = 1.4278431229271, 0.071392156146353, -0.0035696078073177
    assert_allclose(orders(10.0), expected, rtol=1e-8)
    assert np.isnan(orders(-1.0)).all()


@pytest.mark.sweep
def test_lanes_without_a_crossing_can_be_masked():
    def total(x):
        fly = lambda h: flight(h, 0.0, *x, full_output=True)
        (t, (_, speed)), info = jax.vmap(fly)(np.array([10.0, -1.0]))
        return jnp.where(info.converged, t + speed, 0).sum(), info

    slopes, info = compiled(jax.grad(total, has_aux=True))((0.0, 1.0))
    assert_allclose(slopes, [8.81 * 0.071392156146353, 1], rtol=1e-7)
    assert_array_equal(info.status, [Status.CONVERGED, Status.NO_EVENT])
    assert info.t[1] == 50


@pytest.mark.sweep
def test_a_rate_that_switches_at_the_event():
    def end(speed):
        f = lambda y, t: jnp.where(y > 1, 5.0, speed)
        t, y = odeint_until(f, 0.0, 0, lambda y, t: y - 1, t_max=9)
        return odeint(f, y, [t, 2])[-1]

    assert compiled(derivative(end, "f"))(2.0) == pytest.approx(5 / 4)


def test_which_crossing_is_found():
    apex = 25 / (2 * 9.81)
    assert flight(0.0, 5.0, 0.0)[0] == pytest.approx(10 / 9.81)  # Not the zero at the start.
    t, (height, speed) = flight(0.0, 5.0, apex - 1e-8)  # Above the line for 0.1 ms.
    assert t == pytest.approx(5 / 9.81 - (2e-8 / 9.81) ** 0.5, rel=1e-9)
    t, (height, speed) = flight(0.0, 5.0, 1.0)
    again = flight(float(height), float(speed), 1.0, float(t))[0]
    assert again == pytest.approx(10 / 9.81 - t)
    with pytest.raises(ConvergenceError, match=r"test_ode_events.py.*t = 50") as caught:
        flight(0.0, 5.0, apex + 1e-8)
    assert caught.value.status == Status.NO_EVENT


def test_a_fast_event_over_a_still_state_by_direction():
    def first(t_max):
        event = lambda y, t: jnp.sin(50 * t) - 0.999
        return odeint_until(lambda y, t: 0, 0.0, 0, event, t_max=t_max, direction=-1)[0]

    first, angle = compiled(first), np.pi - np.arcsin(0.999)
    assert first(np.inf) == pytest.approx(angle / 50)
    assert first(-1e3) == pytest.approx(-(np.pi + angle) / 50)


@pytest.mark.parametrize(
    ("change", "error"),
    [({"direction": 2}, ValueError), ({"event": lambda y, t: y > 0}, TypeError)],
)
def test_bad_arguments_are_named(change, error):
    arguments = {"event": lambda y, t: y, "t_max": 1, **change}
    with pytest.raises(error, match=next(iter(change))):
        odeint_until(lambda y, t: -y, 1.0, 0.0, **arguments)
