"""Each application, run at its own precision, against an answer that owes nothing to JAX."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import mpmath
import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.optimize import brentq, curve_fit, minimize, minimize_scalar
from scipy.special import expit, logsumexp, softmax
from scipy.stats import weibull_min

from examples import (
    agents,
    aiyagari,
    batched,
    comparison,
    control,
    design,
    dosing,
    fold,
    habitat,
    likelihood,
    market,
    network,
    ridge,
)


@pytest.fixture
def plot(tmp_path):
    """Where the example is to draw; it must do so."""
    path = tmp_path / "plot.png"
    yield path
    assert imread(path)[..., :3].std() > 0


def test_the_network_learns_the_damped_spring(plot, float32):
    runs = network.main(plot)
    t, decay = network.times, network.DAMPING / 2
    rate = np.sqrt(network.STIFFNESS - decay**2)
    exact = np.exp(-decay * t) * (np.cos(rate * t) + decay / rate * np.sin(rate * t))
    assert_allclose(runs["data and equation"][0], exact, atol=0.02)
    assert abs(runs["data alone"][0] - exact).max() > 0.5


def test_the_ridge_penalty_is_that_of_the_normal_equations(plot, float32):
    features = np.exp(-4 * (ridge.x[:, None] - ridge.centres) ** 2)
    a, b = features[ridge.train], ridge.y[ridge.train]

    def error(log):
        weights = np.linalg.solve(a.T @ a + len(b) * np.exp(log) * np.eye(a.shape[1]), a.T @ b)
        return np.mean((features @ weights - ridge.y)[ridge.held_out] ** 2)

    assert ridge.main(plot) == pytest.approx(minimize_scalar(error, (-6, -2)).x, abs=1e-4)


def test_the_likelihood_has_the_textbook_estimates_and_errors(plot, float32):
    t, failed = likelihood.years, likelihood.failed
    profile = lambda k: 1 / k + np.log(t[failed]).mean() - np.average(np.log(t), weights=t**k)
    k = brentq(profile, 0.1, 10)
    scale = (np.sum(t**k) / failed.sum()) ** (1 / k)
    z, log = (t / scale) ** k, np.log(t / scale)
    scores = np.array([failed * (1 / k + log) - z * log, k / scale * (z - failed)])
    cross = -k / scale * np.sum(z * log)
    information = [
        [np.sum(failed / k**2 + z * log**2), cross],
        [cross, (k / scale) ** 2 * failed.sum()],
    ]
    covariance = np.linalg.inv(information)
    sandwich = covariance @ scores @ scores.T @ covariance
    survival, u = weibull_min.sf(likelihood.times, k, scale=scale), likelihood.times / scale
    slopes = survival * u**k * np.array([-np.log(u), np.full_like(u, k / scale)])
    expected = {
        "estimate": [k, scale],
        "error": np.sqrt(np.diag(covariance)),
        "robust error": np.sqrt(np.diag(sandwich)),
        "survival": survival,
        "survival error": np.sqrt(np.diag(slopes.T @ covariance @ slopes)),
    }
    for name, found in likelihood.main(plot).items():
        assert_allclose(found, expected[name], rtol=1e-4, err_msg=name)


@pytest.mark.sweep
def test_the_agents_play_the_stackelberg_equilibrium(plot, float32):
    reply = lambda seen: (mpmath.sqrt(seen**2 + 270) - 2 * seen) / 3
    profit = lambda q, bluff: q * (9 - (q + reply(bluff * q)) ** 2 / 10)
    for bluff, outputs, slope in zip(*agents.main(plot)):
        q = mpmath.findroot(lambda q, b=bluff: mpmath.diff(profit, (q, b), (1, 0)), 5)
        envelope = mpmath.diff(profit, (q, bluff), (0, 1))
        assert_allclose([*outputs, slope], np.float64([q, reply(bluff * q), envelope]), rtol=1e-4)
        assert outputs.min() > 0


def conformal_body(c):
    """Friction, half-length and half-thickness, at area pi, of the image of the unit circle under
    `w + c[0] / w + c[1] / w**3 + ...`, around which the flow is known exactly."""
    n, angle = 2 * np.arange(c.size) + 1, np.linspace(0, np.pi, 1000, endpoint=False)
    stretch = abs(1 - np.exp(-1j * np.outer(angle, n + 1)) @ (n * c))
    friction = 2 * np.pi * np.mean(4 * np.sin(angle) ** 2 / stretch)
    tip, shoulder = 1 + c.sum(), 1 - c @ (-1.0) ** np.arange(c.size)
    return np.array([friction, tip, shoulder]) / np.sqrt(1 - n @ c**2)


@pytest.mark.sweep
def test_the_strut_is_that_of_conformal_mapping(plot):
    best = minimize(lambda c: conformal_body(c)[0], np.zeros(8), bounds=[(-0.1, 0.5)] * 8)
    flows = design.main(plot)
    for label, c in {"start": np.zeros(1), "optimum": best.x}.items():
        cost, (x, y, _) = flows[label]
        # The grid is coarse and the spline has four free points, so they agree to about a percent.
        assert_allclose([cost, x[0, 0], y[0, -1]], conformal_body(c), rtol=0.02)


def test_the_gradient_through_the_flow_agrees_with_solving_again():
    at, h = design.CIRCLE + np.log([0.6, 0.7, 0.9, 0.8]), 1e-5
    cost = lambda shape: design.cost_and_gradient(shape)[0]
    differences = [(cost(at + step) - cost(at - step)) / (2 * h) for step in h * np.eye(at.size)]
    assert_allclose(design.cost_and_gradient(at)[1], differences, rtol=1e-6)


@pytest.mark.sweep
def test_the_batch_is_spread_and_fails_just_where_there_is_no_optimum(plot):
    """In a process of its own, since devices are fixed at start-up. Three do not divide 4,096."""
    printed = subprocess.check_output(
        [sys.executable, "-m", "examples.batched", plot],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"},
        text=True,
    )
    doses, responded = batched.simulate(4095)
    by_dose = np.take_along_axis(responded, doses.argsort(), axis=1)
    overlap = np.diff(by_dose).sum(axis=1) > 1
    a, y = np.stack([np.ones_like(doses), doses], axis=1)[overlap], responded[overlap, :, None]
    curves = np.zeros((len(a), 2, 1))
    for _ in range(30):  # iteratively reweighted least squares
        p = expit(a.mT @ curves)
        curves += np.linalg.solve(a @ (p * (1 - p) * a.mT), a @ (y - p))
    assert f"4095 assays on 3 cpu device(s)\nCONVERGED: {overlap.sum()}\n" in printed
    mean = re.search(r"intercept (.*), slope (.*)", printed).groups()
    assert_allclose(np.float64(mean), curves.mean(axis=0)[:, 0], atol=2e-4)


@pytest.mark.sweep
def test_the_controller_learns_the_weights_of_the_expert(plot, float32):
    learnt, states, actions = control.main(plot)
    np.testing.assert_allclose(learnt, control.EXPERT, rtol=1e-3)
    cost, speeding = jax.jit(control.cost), jax.jit(control.speeding)
    with jax.enable_x64():
        for state, action in zip(np.float64(states[::4]), actions[::4]):
            limit = {"type": "ineq", "fun": lambda u, state=state: -speeding(state, u)}
            options = {"bounds": [(-2, 2)] * control.HORIZON, "constraints": limit, "tol": 1e-10}
            plan = minimize(partial(cost, control.EXPERT, state), np.zeros(10), **options).x
            assert action == pytest.approx(plan[0], abs=1e-3)


@pytest.mark.sweep
def test_the_market_clears_at_its_shadow_prices(plot, float32):
    prices, shadow, worth = market.main(plot)
    np.testing.assert_allclose(prices[0], np.sqrt(market.BUDGET / market.SUPPLY), rtol=5e-3)
    np.testing.assert_allclose(prices[-1], np.sqrt(market.BUDGET.sum() / market.SUPPLY.sum()), 1e-5)
    np.testing.assert_allclose(shadow["goods"], prices, rtol=1e-4)
    np.testing.assert_allclose(worth, prices[:, 2] - prices[:, 0], atol=1e-4)


@pytest.mark.sweep
def test_the_population_fit_is_that_of_the_closed_form(plot, float32):
    parameters, errors = dosing.main(plot, patients=6)
    weights, levels = dosing.trial(6)
    model = lambda _, *parameters: np.log(dosing.closed_form(parameters, weights)).ravel()
    expected, covariance = curve_fit(model, None, np.log(levels).ravel(), dosing.TRUTH)
    assert_allclose([parameters, errors], [expected, np.diag(covariance) ** 0.5], rtol=2e-3)


@pytest.mark.sweep
def test_the_habitat_has_its_barrier(float32, tmp_path):
    assert habitat.main(tmp_path / "habitat.png", cells=80) < 0.1


@pytest.mark.sweep
def test_the_picture_of_the_readme(plot, float32):
    for _, _, exact, ours, theirs in comparison.main(plot):
        assert_allclose(ours, exact, rtol=1e-3)
        assert not np.allclose(theirs, exact, rtol=0.1)


@pytest.mark.sweep
def test_the_calibrated_economy_clears_at_its_target_rate(plot, float32):
    patience, slope = aiyagari.main(plot, points=30)
    wealth, switches, tastes = np.linspace(0, 30, 30), aiyagari.SWITCHES, aiyagari.TASTES

    def excess(rate, patience):
        capital, wage = aiyagari.firm(rate)
        left = wage * aiyagari.INCOMES[:, None, None] + (1 + rate) * wealth[:, None] - wealth
        utility, values = np.where(left > 0, np.log(abs(left)), -np.inf), np.zeros((2, 30))
        for _ in range(600):
            worth = (utility + patience * (switches @ values)[:, None]) / tastes
            values = tastes * logsumexp(worth, 2)
        moves = np.einsum("ij,iab->iajb", switches, softmax(worth, 2)).reshape(60, 60)
        shares = np.linalg.matrix_power(moves, 2**20)[0]
        return shares @ np.tile(wealth, 2) - capital

    rates = [brentq(excess, 0, 0.08, (patience + d,)) for d in (-1e-5, 1e-5)]
    assert np.mean(rates) == pytest.approx(aiyagari.TARGET_RATE, rel=1e-3)
    assert slope == pytest.approx(np.diff(rates)[0] / 2e-5, rel=5e-3)


@pytest.mark.sweep
def test_the_fold_is_that_of_the_first_integral(plot, float32):
    def greatest(saturation):
        heat = lambda u: np.exp(u / (1 + saturation * u))
        above = lambda top, t: quad(heat, top - t * t, top)[0]
        rate = lambda top: 8 * quad(lambda t: t / above(top, t) ** 0.5, 0, top**0.5)[0] ** 2
        return -minimize_scalar(lambda top: -rate(top), (1, 1.3)).fun

    slope = (greatest(1e-4) - greatest(-1e-4)) / 2e-4
    assert_allclose(fold.main(plot, points=40), (greatest(0), slope), rtol=2e-3)
