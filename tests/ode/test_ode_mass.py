"""Equations with a mass: closed forms, and finite differences of closed forms by mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.linalg import expm

import fdiff
from experiments.bari import PROBLEMS
from fdiff import Event, Status, odeint, odeint_until
from tests.ode.helpers import compiled, derivative


def decay(a, mass=(1.0, 0.0), **options):
    """x' = -z with z² = a x, whose solution is `_decay`."""
    f = lambda y, t: (-y[1], y[1] ** 2 - a * y[0])
    return odeint(f, (1.0, 5.0), [0, 0.5, 1], mass=mass, **options)


def _decay(a, t):
    return mpmath.sqrt(a) * (1 - mpmath.sqrt(a) * t / 2)


@pytest.mark.parametrize("modes", ["", "f", "r", "ff", "fr", "rr", "frf"])
def test_an_algebraic_variable_and_its_derivatives_from_a_guess(modes):
    found = compiled(derivative(lambda a: decay(a)[1] @ jnp.array([1.0, 2, 3]), modes))(0.7)
    exact = lambda a: _decay(a, 0) + 2 * _decay(a, 0.5) + 3 * _decay(a, 1)
    assert found == pytest.approx(float(mpmath.diff(exact, 0.7, len(modes))), rel=1e-7)


@pytest.mark.parametrize("modes", ["f", "r", "fr", "rf"])
@pytest.mark.sweep
def test_a_singular_mass_whose_null_spaces_turn(modes):
    def end(a):
        """The same equation, with its rows and its unknowns mixed by matrices that depend on a."""
        rows, columns = jnp.array([[1, a], [a, 3.0]]), jnp.array([[2, -a], [a**2, 1.0]])
        f = lambda y, t: rows @ (lambda x, z: jnp.stack([-z, z**2 - a * x]))(*(columns @ y))
        mass = rows @ jnp.diag(jnp.array([a, 0])) @ columns
        y0 = jnp.linalg.solve(columns, jnp.array([1, 5.0]))
        return (columns @ odeint(f, y0, [0, 1], mass=mass)[-1])[1]

    exact = mpmath.diff(lambda a: _decay(a, 1 / a), 0.7, len(modes))
    assert compiled(derivative(end, modes))(0.7) == pytest.approx(float(exact), rel=1e-6)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.sweep
def test_every_entry_of_a_regular_mass_and_the_times(mode):
    a, mass = np.array([[-1, 2.0], [-3, -0.5]]), np.array([[2e-6, 1e-6], [-1e-6, 3e-6]])
    ts, y0 = np.array([1e-6, 3e-6]), np.array([1.0, 2.0])
    found = compiled(mode(lambda m, ts: odeint(lambda y, t: a @ y, y0, ts, mass=m)[-1, 0], (0, 1)))
    exact = lambda m, ts: (jax.scipy.linalg.expm(jnp.linalg.solve(m, a) * (ts[1] - ts[0])) @ y0)[0]
    for ours, theirs in zip(found(mass, ts), jax.grad(exact, (0, 1))(mass, ts)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("modes", ["f", "r"])
def test_the_times_of_an_algebraic_variable(modes):
    f = lambda y, t: (-y[1], y[1] - y[0] - t)
    end = lambda s: odeint(f, (1.0, 0.0), jnp.stack([s, 3 * s]), mass=(1, 0))[1][-1]
    exact = mpmath.diff(lambda s: 1 + s * mpmath.exp(-2 * s), 0.3)
    assert compiled(derivative(end, modes))(0.3) == pytest.approx(float(exact), rel=1e-7)


@pytest.mark.parametrize("modes", ["", "f", "r", "fr"])
def test_an_event_on_an_algebraic_variable(modes):
    def end(c):
        f = lambda y, t: (-y[1], y[1] - 2 * y[0])
        refill = Event(lambda y, t: y[1] - c, lambda y, t: (y[0] + 1, y[1]))
        return odeint(f, (1.0, 0.0), [0, 0.7], mass=(1, 0), events=[refill])[1][-1]

    exact = mpmath.diff(lambda c: (c + 2) * 2 / c * mpmath.exp(-1.4), 0.9, len(modes))
    assert compiled(derivative(end, modes))(0.9) == pytest.approx(float(exact), rel=1e-6)


@pytest.mark.parametrize("modes", ["", "f", "r"])
@pytest.mark.sweep
def test_a_switch_that_makes_an_algebraic_variable_jump_and_so_sets_off_another(modes):
    def end(s):
        f = lambda y, t: (y[2], y[1] - jnp.where(t > s, 2.0, 0), y[2] - (y[1] > 1) * y[0])
        return odeint(f, (1.0, 9.0, 9.0), [0, 1], mass=(1, 0, 0))[2][-1]

    exact = mpmath.diff(lambda s: mpmath.exp(1 - s), 0.4, len(modes))
    assert compiled(derivative(end, modes))(0.4) == pytest.approx(float(exact), rel=1e-6)


@pytest.mark.parametrize("modes", ["", "f", "r"])
@pytest.mark.sweep
def test_an_ideal_diode(modes):
    def charge(bias):
        f = lambda y, t: (y[1], y[1] - jnp.maximum(y[2], 0), y[2] - jnp.sin(t) + bias)
        return odeint(f, (0.0, 0.0, 0.0), [0, 13], mass=(1, 0, 0))[0][-1]

    exact = lambda b: 2 * (2 * mpmath.sqrt(1 - b**2) - 2 * b * mpmath.acos(b))
    exact = float(mpmath.diff(exact, 0.5, len(modes)))
    assert compiled(derivative(charge, modes))(0.5) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("modes", ["", "f", "r"])
@pytest.mark.sweep
def test_until_an_algebraic_variable_crosses(modes):
    def total(c):
        f = lambda y, t: (-y[1], y[1] - y[0] - t)
        t, y = odeint_until(f, (2.0, 0.0), 0, lambda y, t: y[1] - c, t_max=9, mass=(1, 0))
        return 2 * t + y[0] + 3 * y[1]

    exact = mpmath.diff(lambda c: 4 * c - mpmath.log(c - 1), 1.5, len(modes))
    assert compiled(derivative(total, modes))(1.5) == pytest.approx(float(exact), rel=1e-6)


def test_a_complex_mass_backwards_in_time():
    h, y0 = np.array([[1, 2j], [-2j, 0.5]]), np.array([1, 1j])
    end = odeint(lambda y, t: h @ y, y0, [0, -1], mass=2j)[-1]
    np.testing.assert_allclose(end, expm(h / -2j) @ y0, rtol=1e-7)


@pytest.mark.parametrize(
    ("f", "guess", "z"),
    [
        (lambda x, z: z**3 - 8 * x, 0.0, 2.0),
        (lambda x, z: 1e-12 * jnp.expm1(z / 0.026) - x, 0.0, 0.026 * np.log1p(1e12)),
        (lambda x, z: 1e-12 * jnp.expm1(z / 0.026) - x, 2.0, 0.026 * np.log1p(1e12)),
        (lambda x, z: z * (z + 1e-9) - 2e-18 * x, 1.0, 1e-9),
    ],
)
def test_poor_guesses_in_float32(float32, f, guess, z):
    ys = odeint(lambda y, t: (0.0, f(*y)), (1.0, guess), [0, 1], mass=(1, 0))
    np.testing.assert_allclose(ys[1], z, rtol=1e-4)


@pytest.mark.parametrize("name", ["Robertson", "Transistor amplifier"])
def test_rounding_in_algebraic_equations_stalls_nothing_in_float32(float32, name):
    problem = PROBLEMS[name]
    f = lambda y, t: jnp.stack(problem.rate(y, t, problem.p, jnp))
    ys = odeint(f, np.array(problem.y0, float), [0, problem.end], mass=problem.mass)
    for i, value in problem.solution.items():
        assert ys[-1, i] == pytest.approx(value, rel=1e-3)


def test_a_higher_index_says_so():
    def pendulum(y, t):
        x, z, u, w, pull = y
        return u, w, -pull * x, -pull * z - 9.81, x**2 + z**2 - 1

    with pytest.raises(fdiff.ConvergenceError, match="index") as caught:
        odeint(pendulum, (1.0, 0.0, 0.0, 0.0, 0.0), [0, 1], mass=(1, 1, 1, 1, 0))
    assert caught.value.status == Status.HIGH_INDEX


def test_a_higher_index_that_rounding_hides():
    rows, columns = np.random.default_rng(0).normal(size=(2, 2, 2))
    f = lambda y, t: rows @ (lambda x, z: jnp.stack([z, x - jnp.sin(t)]))(*(columns @ y))
    mass = rows @ np.diag([1, 0]) @ columns
    info = odeint(f, jnp.zeros(2), [0, 1], mass=mass, full_output=True)[1]
    assert info.status == Status.HIGH_INDEX


@pytest.mark.sweep
def test_a_start_that_cannot_be_made_consistent():
    with pytest.raises(fdiff.ConvergenceError, match="no consistent"):
        decay(-1.0)

    def masked(a):
        ys, info = jax.vmap(lambda a: decay(a, full_output=True))(a * jnp.array([1, -1]))
        return jnp.where(info.converged, ys[1][:, -1], 0).sum(), (ys, info.status)

    slope, (ys, status) = compiled(jax.grad(masked, has_aux=True))(0.7)
    assert status.tolist() == [Status.CONVERGED, Status.INCONSISTENT]
    assert np.isnan(ys[0][1]).all()
    assert slope == pytest.approx(float(mpmath.diff(lambda a: _decay(a, 1), 0.7)), rel=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("solver", ["root", "argmin"])
def test_a_factor_of_a_singular_mass_is_found(float32, solver):
    """A capacitor between two resistors, whose output at t = 2 is `exp(-1 / c) / 2`."""
    f, coupling = lambda v, t: jnp.array([1 - v[0], -v[1]]), np.array([[1, -1], [-1, 1]])
    miss = lambda c: odeint(f, jnp.zeros(2), [0, 2], mass=c * coupling)[-1, 1] - 0.5 / np.e
    goal = miss if solver == "root" else lambda c: miss(c) ** 2
    solve = lambda start: getattr(fdiff, solver)(goal, start, bounds=(0.01, 1000))
    assert compiled(solve)(1.3) == pytest.approx(1, rel=1e-4)


@pytest.mark.sweep
def test_raising_the_rank_gives_the_slow_solution_or_nan():
    f = lambda y, t: (-y[0], y[0] - y[1])
    end = lambda e: odeint(f, (1.0, 1.0), [0, 1], mass=(1, e))[1][-1]
    assert compiled(derivative(end, "r"))(0.0) == pytest.approx(np.exp(-1), rel=1e-5)
    assert np.isnan(compiled(derivative(end, "f"))(0.0))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"mass": np.eye(3)}, TypeError, "mass must be"),
        ({"mass": {"a": 1}}, TypeError, "mass must be"),
        ({"mass": (1j, 0)}, TypeError, "complex"),
        ({"method": "explicit"}, ValueError, "mass needs"),
        ({"structure": "band"}, ValueError, "structure must"),
    ],
)
def test_bad_options_are_named(options, error, match):
    with pytest.raises(error, match=match):
        decay(1.0, **options)


@pytest.mark.parametrize("off", [2, 1e4])
@pytest.mark.sweep
def test_a_kink_in_an_algebraic_variable_in_float32(float32, off):
    def charge(off):
        f = lambda y, t: (y[1], jnp.where(y[1] > 0, y[1], off * y[1]) - jnp.sin(t))
        return odeint(f, (0.0, 1.0), [0, 6 * np.pi], mass=(1, 0))[0][-1]

    found = compiled(jax.value_and_grad(charge))(float(off))
    np.testing.assert_allclose(found, [6 - 6 / off, 6 / off**2], rtol=1e-4)


@pytest.mark.sweep
def test_a_parameter_is_found_from_an_algebraic_variable():
    miss = lambda a: decay(a)[1][-1] - float(_decay(0.7, 1))
    assert compiled(lambda start: fdiff.root(miss, start))(0.5) == pytest.approx(0.7, rel=1e-6)
