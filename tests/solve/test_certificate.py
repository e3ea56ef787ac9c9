"""Converged means isolated: what is refused, with what words, and what the keyword allows."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fdiff
from fdiff import ConvergenceError, Status, argmin, fixed_point, least_squares, root
from tests.support import is_loud

pytestmark = pytest.mark.usefixtures("float32")
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("solver", "f", "start"),
    [
        (argmin, lambda b: jax.nn.softplus(b) - b, -3.0),
        (argmin, lambda b: (jax.nn.softplus(b) - b).sum(), -3 * ONES),
        (fixed_point, lambda x: x + jnp.exp(-x), 20.0),
        (fixed_point, lambda x: x + 1 / x, 1e4),
        (fixed_point, lambda x: x + 1 / x, 1e4 * ONES),
    ],
)
def test_a_slope_that_has_faded_to_rounding_is_no_solution(solver, f, start):
    with pytest.raises(ConvergenceError):
        solver(f, start)


@pytest.mark.parametrize(
    ("f", "start", "brisk"),
    [
        (lambda x, rate: x - 2e7 * rate * (x - 5) * jnp.exp(-((x - 5) ** 2)), 10.0, 1e-8),
        (lambda x, rate: x - rate * (x - 5), 1.0, 1e-2),
        (lambda x, rate: x - rate * (x - 5), ONES, 1e-2),
    ],
)
def test_a_map_that_hardly_moves_is_right_or_loud(f, start, brisk):
    solve = jax.jit(lambda rate, start: fixed_point(lambda x: f(x, rate), start))
    for rate in np.geomspace(1e-9, 1e-5, 9).tolist():
        x = solve(rate, start)
        assert np.isnan(x).all() or np.allclose(x, 5, rtol=2e-3)
    assert_allclose(solve(brisk, 0 * start + 5.5), 5, rtol=2e-3)


def test_a_slope_that_is_lost_in_cancellation_gives_no_derivative():
    slope = jax.jit(jax.grad(lambda p, rate: fixed_point(lambda x: x - rate * x + p, 0.0)))
    assert_allclose(slope(0.0, 1e-2), 100, rtol=1e-4)
    assert np.isnan(slope(0.0, 1e-6))


SINGULAR = {
    "double root": (root, lambda x: (x - 1) ** 2, 3.0),
    "hinge": (argmin, lambda x: jax.nn.relu(x) ** 2, 1.0),
    "flat minimum": (argmin, lambda v: (v[0] - 1) ** 4 + v[1] ** 2, np.array([3.0, 1])),
    "circle": (root, lambda v: (v @ v - 1) * jnp.array([1, 2]), np.array([0.3, 1.2])),
    "too few residuals": (least_squares, lambda v: v @ v - 1, ONES),
    "projection": (fixed_point, lambda v: v / jnp.linalg.norm(v), ONES),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_what_is_not_isolated_needs_the_keyword(name):
    solver, f, start = SINGULAR[name]
    with pytest.raises(ConvergenceError, match=r"(?s)x.*isolated=False.* eq.*float64") as caught:
        solver(f, start)
    assert caught.value.status == Status.SINGULAR
    x = solver(f, start, isolated=False)
    assert_allclose(f(x) - x * (solver is fixed_point), 0, atol=1e-6)


@pytest.mark.parametrize("options", [{"method": "newton-krylov"}, {"ineq": lambda v: v[0] - 9}])
@pytest.mark.sweep
def test_large_and_constrained_solves_need_it_too(options):
    solve = lambda **more: argmin(lambda v: (v.sum() - 2) ** 2, ONES, **options, **more)
    assert solve(full_output=True)[1].status == Status.SINGULAR
    assert_allclose(solve(isolated=False).sum(), 2, rtol=1e-5)


@pytest.mark.sweep
def test_the_message_names_the_least_determined_unknowns():
    t = np.linspace(0, 1, 9)
    misfit = lambda p: (p["gain"] + p["w"][1]) * t + p["w"][0] - np.sin(t)
    with pytest.raises(ConvergenceError, match=r"determined: x\['gain'\] and x\['w'\]\[1\]\."):
        least_squares(misfit, {"gain": 1.0, "w": jnp.ones(2)})


@pytest.mark.sweep
def test_a_parabola_in_raw_years_names_its_conditioning():
    years = np.arange(2000.0, 2025)
    data = 0.05 * (years - 2010) ** 2 + np.sin(years)
    fit = lambda t: least_squares(lambda c: jnp.polyval(c, t) - data, jnp.zeros(3))
    try:  # It is at the very limit of float32.
        assert_allclose(fit(years), np.polyfit(years, data, 2), rtol=2e-3)
    except ConvergenceError as error:
        assert re.search("ill-conditioned.*centre.*float64", str(error))
    with pytest.raises(ConvergenceError, match=r"ill-conditioned.*centre.*float64"):
        fit(years + 3000)
    assert_allclose(fit(years - 2012), np.polyfit(years - 2012, data, 2), rtol=1e-4)


@pytest.mark.parametrize("width", [30, 200])
@pytest.mark.sweep
def test_a_network_with_more_weights_than_data(width):
    x, rng = np.linspace(-1, 1, 10), np.random.default_rng(0)
    start = [rng.normal(size=width), rng.normal(size=width), rng.normal(size=width) / width**0.5, 0]

    def loss(w):
        return ((jnp.tanh(x[:, None] * w[0] + w[1]) @ w[2] + w[3] - np.sin(3 * x)) ** 2).mean()

    assert loss(argmin(loss, start, isolated=False)) < 1e-8


def test_an_optimal_value_needs_no_unique_optimum_but_needs_one():
    value = lambda p, tilt: fdiff.min_value(lambda v: (v[0] - v[1]) ** 2 + p + tilt * v.sum(), ONES)
    both = jax.jit(jax.value_and_grad(value))
    assert_allclose(both(2.0, 0.0), [2, 1])
    assert np.isnan([both(2.0, tilt) for tilt in (1e-1, 1e-3, 1e-4)]).all()


def test_a_change_of_sign_proves_a_scalar_root_but_a_jump_does_not():
    assert_allclose(root(lambda x: (x - 2) ** 3, 0.0), 2, rtol=1e-3)
    assert is_loud(lambda: root(lambda x: jnp.sign(x - 2.1) + x - 2.1 + 0.5, 0.0))


def test_a_minimum_beyond_an_inflection():
    solve = jax.jit(lambda x0: argmin(lambda x: 3 * x**4 - 4 * x**3, x0))
    assert_allclose([solve(-1.0), solve(0.0)], 1, rtol=1e-6)


@pytest.mark.parametrize("bounds", [[(0, 0.5), (2, 3)], [[0, 1], [0, 1], [0, 1]]])
def test_scipys_list_of_pairs_is_refused(bounds):
    with pytest.raises(TypeError, match="list of pairs"):
        argmin(lambda v: (v[0] - 1) ** 2 + (v[1] - 1) ** 2, (0.0, 0.0), bounds=bounds)


@pytest.mark.parametrize("solver", [root, argmin, least_squares])
@pytest.mark.sweep
def test_a_wide_batch_gives_each_lane_the_answer_that_it_has_alone(solver):
    def solve(p, x0):
        misfit = lambda v: jnp.array([jnp.arctan(v[0] - 1), v[1] ** 2 - p + v[0] - 1])
        f = (lambda v: (misfit(v) ** 2).sum()) if solver is argmin else misfit
        return solver(f, x0)[1]

    rng, both = np.random.default_rng(0), jax.value_and_grad(solve)
    p = np.r_[np.nan, rng.uniform(1, 4, 199)]
    starts = 1.5 + rng.normal(size=(200, 2)) * np.geomspace(0.01, 3, 200)[:, None]
    (x, slope), alone = jax.jit(jax.vmap(both))(p, starts), jax.jit(both)
    assert_allclose(abs(x), np.sqrt(p), rtol=1e-4)
    assert_allclose(slope, 0.5 / x, rtol=1e-3)
    assert_allclose(x, [alone(*lane)[0] for lane in zip(p, starts)], rtol=1e-4)


def test_a_slope_that_overflows_does_not_pass_for_rounding():
    diode = lambda v, **kw: root(lambda x: 1e-14 * jnp.expm1(x / 0.026) - (v - x) / 1e3, 0.0, **kw)
    volts = np.linspace(0.1, 50, 90)
    exact = [
        optimize.brentq(lambda x, v=v: 1e-14 * np.expm1(x / 0.026) - (v - x) / 1e3, 0, 2)
        for v in volts
    ]
    for isolated in (True, False):
        assert_allclose(jax.vmap(partial(diode, isolated=isolated))(volts), exact, rtol=1e-4)
    steep = lambda x: jnp.exp(40 * x) - 2
    x, info = root(steep, jnp.full(2, 2.15), isolated=False, full_output=True)
    assert not info.converged or np.allclose(x, np.log(2) / 40)


def test_a_pole_is_no_member_of_a_family():
    with pytest.raises(ConvergenceError, match="not a solution"):
        root(jnp.tan, 1.2, bounds=(1, 2), isolated=False)


def test_a_root_beyond_its_bounds_is_given_up_at_once():
    _, info = root(lambda x: x - 5, 1.0, bounds=(0, 2), full_output=True)
    assert info.status == Status.STALLED and info.steps < 10


def test_any_flat_minimum_will_do_if_the_user_says_so():
    flat = lambda p: argmin(
        lambda x: (x[0] - p) ** 4 + (x[1] - 1) ** 2, jnp.zeros(2), isolated=False
    )
    places = np.array([0.003, 0.01, -0.01, 0.1, 30])
    assert_allclose(jax.vmap(flat)(places)[:, 0], places, rtol=1e-4)
