"""Large stiff systems in each form of their matrices, the published problems, and ensembles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy.integrate import solve_ivp
from scipy.linalg import expm, expm_frechet

import fdiff
from experiments.bari import PROBLEMS
from fdiff import odeint
from tests.ode.helpers import compiled, derivative
from tests.support import assert_lowers_for_accelerators

STRUCTURES = ["dense", "banded", "sparse", "matrix-free"]


def drift(n):
    """Diffusion with drift on a ring whose cells are shuffled, so that no band is in sight."""
    ahead = np.roll(np.eye(n), 1, 1)
    order = np.random.default_rng(0).permutation(n)
    ring = n**2 / 50 * (ahead + ahead.T - 2 * np.eye(n)) + n * (ahead - np.eye(n))
    return ring[order][:, order], np.sin(2 * np.pi * order / n), np.cos(2 * np.pi * order / n)


@pytest.mark.parametrize("modes", ["f", "r"])
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.sweep
def test_each_structure_against_the_exponential(structure, modes):
    a, y0, weights = drift(90)
    end = lambda c: odeint(lambda y, t: c * (a @ y), y0, [0, 0.3], structure=structure)[-1]
    found = compiled(derivative(lambda c: weights @ end(c), modes))(1.0)
    assert found == pytest.approx(weights @ expm_frechet(0.3 * a, 0.3 * a)[1] @ y0, rel=1e-6)


@pytest.mark.parametrize("structure", [None, "sparse"])
@pytest.mark.sweep
def test_a_large_dae_with_a_sparse_mass(structure):
    """`mass u' = c w` with `w` the Laplacian of `u`, by linear elements."""
    n, c = 260, 1e2
    band = lambda centre: np.eye(n, k=1) + np.eye(n, k=-1) + centre * np.eye(n)
    mass = BCOO.fromdense(np.pad(band(4) / 6, (0, n)))
    u0, turn = np.sin(40 * np.pi * np.arange(1, n + 1) / (n + 1)), np.cos(40 * np.pi / (n + 1))

    def end(c):
        f = lambda y, t: (c * y[1], jnp.diff(jnp.pad(y[0], 1), 2) - y[1])
        return odeint(f, (u0, 0 * u0), [0, 0.1], mass=mass, structure=structure, rtol=1e-6)[1][
            -1, 2
        ]

    decay = 0.1 * (2 * turn - 2) / ((4 + 2 * turn) / 6)
    exact = (2 * turn - 2) * u0[2] * np.exp(c * decay)
    value, slope = compiled(jax.value_and_grad(end))(c)
    np.testing.assert_allclose([value, slope], [exact, exact * decay], rtol=1e-5)


@pytest.mark.parametrize("modes", ["f", "r"])
@pytest.mark.sweep
def test_a_preconditioned_dae_whose_rows_are_mixed(modes):
    mass, a = np.array([[1.0, 1], [2, 2]]), np.array([[-1, 0], [-1, -3.0]])

    def end(c):
        rough = lambda y, t, gamma, r: jnp.linalg.solve(mass - 1.3 * gamma * a, r)
        return odeint(
            lambda y, t: c * a @ y, jnp.array([4.0, 0]), [0, 1], mass=mass, precondition=rough
        )[-1, 1]

    # Twice the first row less the second gives y₀ = 3 y₁, and so 4 y₁' = -3 c y₁ from 1.
    assert compiled(derivative(end, modes))(1.0) == pytest.approx(-0.75 * np.exp(-0.75), rel=1e-6)


@pytest.mark.sweep
def test_rounding_in_a_fine_grid_costs_a_derivative_few_steps(float32):
    n = 400
    x = (np.arange(n) + 0.5) / n

    def end(c):
        f = lambda u, t: jnp.diff(jnp.pad(c * jnp.diff(u), 1)) * n**2
        ys = odeint(f, 1 + np.cos(np.pi * x), [0, 4], method="stiff", max_steps=50)
        return ys[-1] @ np.cos(np.pi * x) * 2 / n

    rate = 4 * (2 * n * np.sin(np.pi / (2 * n))) ** 2
    along = (
        compiled(derivative(end, "f"))(0.02),
        compiled(jax.grad(end))(jnp.full(n - 1, 0.02)).sum(),
    )
    np.testing.assert_allclose(along, -rate * np.exp(-0.02 * rate), rtol=1e-3)


@pytest.mark.sweep
def test_a_spectral_preconditioner_in_float32(float32):
    n = 2048
    squares, x = np.fft.rfftfreq(n, 1 / n) ** 2, 2 * np.pi * np.arange(n) / n
    filtered = lambda u, factors: jnp.fft.irfft(jnp.fft.rfft(u) * factors)

    def end(c):
        rough = lambda y, t, gamma, r: filtered(r, 1 / (1 + gamma * c * squares))
        f = lambda u, t: filtered(u, -c * squares)
        options = {"precondition": rough, "max_steps": 100, "atol": 1e-5}
        return odeint(f, np.cos(3 * x), [0, 1], **options)[-1] @ np.cos(3 * x) * 2 / n

    expected = np.exp(-0.9) * np.array([1, -9])
    np.testing.assert_allclose(compiled(jax.value_and_grad(end))(0.1), expected, rtol=1e-4)


def _brusselator(alpha, cells=1000):
    def f(y, t):
        (u, v), c = y, alpha * (cells + 1) ** 2
        laplacian = lambda w, edge: c * jnp.diff(jnp.pad(w, 1, constant_values=edge), 2)
        return 1 + u * u * v - 4 * u + laplacian(u, 1.0), 3 * u - u * u * v + laplacian(v, 3.0)

    u0 = 1 + np.sin(2 * np.pi * np.arange(1, cells + 1) / (cells + 1))
    return odeint(f, (u0, np.full(cells, 3.0)), [0, 10], method="stiff")[0][-1, cells // 2]


@pytest.mark.parametrize("x64", [False, True])
def test_the_brusselator_with_2000_states(x64):
    with jax.enable_x64(x64):
        assert _brusselator(1 / 50) == pytest.approx(0.429856, abs=1e-6 if x64 else 2e-5)


@pytest.mark.sweep
def test_a_band_stays_on_the_device():
    assert_lowers_for_accelerators(_brusselator, 1 / 50)


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "Ring Modulator"])
def test_published_solutions(name):
    problem = PROBLEMS[name]
    f = lambda y, t: jnp.hstack(problem.rate(y, t, np.array(problem.p, float), jnp))
    options = {"method": "stiff", "mass": problem.mass, "rtol": 1e-7, "atol": 1e-7 * problem.atol}
    end = odeint(f, np.array(problem.y0, float), [0, problem.end], **options)[-1]
    for i, value in problem.solution.items():
        assert end[i] == pytest.approx(value, rel=1e-6, abs=options["atol"])


@pytest.mark.sweep
def test_robertson_as_a_dae_has_the_published_sensitivity():
    def first(k):
        f = lambda y, t: jnp.stack(PROBLEMS["Robertson"].rate(y, t, (k, 3e7, 1e4), jnp))
        return odeint(f, jnp.array([1.0, 0, 0]), [0, 1e5], mass=jnp.array([1, 1, 0]))[-1, 0]

    np.testing.assert_allclose(jax.value_and_grad(first)(0.04), [0.01786592114, -0.793047], 1e-6)


def test_an_explicit_run_names_stiffness_only_where_it_is_the_cause():
    with pytest.raises(fdiff.ConvergenceError, match=r'(?s)is stiff.*method="stiff"'):
        odeint(lambda y, t: -1e7 * (y - jnp.cos(t)), 0.0, [0, 1], max_steps=500)
    with pytest.raises(fdiff.ConvergenceError, match="ran out of steps") as caught:
        odeint(lambda y, t: (y[1], -y[0]), (1.0, 0.0), [0, 1e4], max_steps=500)
    assert "is stiff" not in str(caught.value)


@pytest.mark.parametrize("modes", ["", "f", "r"])
def test_order_8_between_its_steps(modes):
    ts = np.linspace(0, 9, 40)
    run = lambda w: odeint(lambda y, t: (y[1], -w * y[0]), (1.0, 0.0), ts, rtol=1e-11, atol=1e-12)
    exact = float(derivative(lambda w: jnp.cos(w**0.5 * ts).sum(), modes)(2.0))
    assert compiled(derivative(lambda w: run(w)[0].sum(), modes))(2.0) == pytest.approx(exact, 1e-9)


def test_order_8_is_the_default_where_it_takes_fewer_steps():
    swing = lambda y, t: (y[1], -jnp.sin(y[0]))
    options = {"rtol": 1e-12, "atol": 1e-12, "full_output": True}
    steps = lambda method: odeint(swing, (1.0, 0.0), [0, 20], method=method, **options)[1].steps
    assert 4 * steps(None) < steps("tsit5")


def _lorenz(y, rho):
    return jnp.stack([10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


@pytest.mark.parametrize("side_by_side", ["0", "1"])
def test_a_large_ensemble_takes_little_memory_and_gives_the_same(monkeypatch, side_by_side):
    monkeypatch.setenv("FDIFF_DISABLE_XLA_ATTRIBUTES", side_by_side)
    end = lambda rho: odeint(lambda y, t: _lorenz(y, rho), np.ones(3), [0, 1], rtol=1e-6)[-1, 0]
    run, lanes = jax.jit(jax.vmap(jax.grad(end))), jnp.linspace(20, 30, 100_000)
    memory = run.lower(lanes).compile().memory_analysis().temp_size_in_bytes
    assert memory < 10_000 * lanes.size
    f = lambda rho: lambda t, y: np.asarray(jax.jit(_lorenz)(y, rho))
    exact = lambda rho: solve_ivp(f(rho), (0, 1), np.ones(3), "DOP853", rtol=1e-12, atol=1e-12).y
    slopes = [(exact(rho + 1e-4)[0, -1] - exact(rho - 1e-4)[0, -1]) / 2e-4 for rho in (20, 30)]
    np.testing.assert_allclose(run(jnp.array([20.0, 30.0])), slopes, rtol=1e-4)


def test_lanes_of_host_solves_keep_their_own_matrices():
    a, y0, _ = drift(30)
    end = lambda c: odeint(lambda y, t: c * (a @ y), y0, [0, 0.3], structure="sparse")[-1]
    expected = [expm(0.3 * c * a) @ y0 for c in (1, 2)]
    np.testing.assert_allclose(jax.vmap(end)(jnp.array([1.0, 2.0])), expected, atol=1e-7)


def test_the_nodes_and_tails_of_a_field_cost_few_steps():
    x, squares = np.arange(256) / 256, np.arange(129.0) ** 2
    times = lambda factors, u, np=jnp: np.fft.irfft(factors * np.fft.rfft(u))
    rough = lambda y, t, gamma, r: times(1 / (1 + gamma * squares), r)
    heat = lambda u, t: times(-squares, u)
    options = {"precondition": rough, "rtol": 1e-5, "full_output": True}
    run = compiled(lambda u: odeint(heat, u, [0, 1], **options))
    for start in (np.sin(2 * np.pi * x), np.exp(-200 * (x - 0.5) ** 2)):
        ys, info = run(start)
        np.testing.assert_allclose(ys[-1], times(np.exp(-squares), start, np), atol=1e-5)
        assert info.steps < 50


def test_an_amplifier_s_gain_is_not_taken_for_a_leap():
    """The terms of its algebraic equations cancel, and their sums often change sign."""
    circuit = PROBLEMS["Transistor amplifier"]
    f = lambda y, t: jnp.hstack(circuit.rate(y, t, np.array(circuit.p), jnp))
    options = {"mass": circuit.mass, "rtol": 1e-5, "atol": 1e-5, "full_output": True}
    ys, info = odeint(f, np.array(circuit.y0, float), [0, circuit.end], **options)
    np.testing.assert_allclose(ys[-1], list(circuit.solution.values()), atol=1e-4)
    assert info.steps < 2000
