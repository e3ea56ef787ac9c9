"""Solutions that form a family: `isolated=False`, and `eq` on roots and fixed points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import fdiff
from experiments.families import outcomes
from fdiff import ConvergenceError, argmin, fixed_point, least_squares, root
from tests.support import is_loud

MODES = [jax.jacfwd, jax.jacrev]


def plan_entry(c, **options):
    kernel = jnp.exp(-jnp.array([[c, 0], [0, 0]]))
    u = fixed_point(lambda u: 0.5 / (kernel @ (0.5 / (kernel.T @ u))), jnp.ones(2), **options)
    return u[0] * kernel[0, 0] * (0.5 / (kernel.T @ u))[0]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"isolated": False},
        {"isolated": False, "method": "newton-krylov"},
        {"isolated": False, "method": "iterate", "check": False},
        {"eq": lambda u: u.prod() - 1},
    ],
)
@pytest.mark.sweep
def test_sinkhorn_has_derivatives(x64, options):
    exact, f = lambda c: 0.5 / (1 + jnp.exp(c / 2)), lambda c: plan_entry(c, **options)
    with jax.enable_x64(x64):
        for d in (jax.jacfwd, jax.grad, jax.hessian):
            assert_allclose(jax.jit(d(f))(1.0), d(exact)(1.0), rtol=1e-7 if x64 else 1e-3)


def test_the_refusal_names_the_keywords():
    with pytest.raises(ConvergenceError, match=r"isolated=False.* eq"):
        fdiff.grad(plan_entry)(1.0)


@pytest.mark.parametrize("n", [20, 150])
def test_a_dual_value_whose_cotangent_is_only_rounding(float32, n):
    points = np.float32(np.random.default_rng(0).normal(size=(2, n, 2)))
    other = lambda f, cost: -(jax.nn.logsumexp(f[:, None] - cost, axis=0) - np.log(n))

    def dual(cost):
        f = fixed_point(lambda f: other(other(f, cost), cost.T), jnp.zeros(n), isolated=False)
        return f.mean() + other(f, cost).mean()

    cost = ((points[0][:, None] - points[1]) ** 2).sum(-1)
    kernel, u = np.exp(-np.float64(cost)), np.ones(n)
    for _ in range(2000):
        u = 1 / (kernel @ (v := 1 / (u @ kernel) / n)) / n
    plan = u[:, None] * kernel * v
    assert_allclose(jax.jit(jax.grad(dual))(cost), plan, atol=1e-3 * plan.max())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("solver", [argmin, least_squares])
def test_an_optimum_with_a_gauge(mode, solver):
    def gap(p):
        misfit = lambda x: jnp.diff(x) - p * jnp.arange(1, 4)
        f = misfit if solver is least_squares else lambda x: (misfit(x) ** 2).sum()
        return jnp.ptp(solver(f, jnp.ones(4), isolated=False))

    assert_allclose(mode(gap)(0.5), 6, rtol=1e-8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep
def test_a_repeated_constraint(mode):
    def first(c):
        cost = lambda x: (x**2).sum() / 2 + c * x[0, 0]
        marginals = lambda x: (x.sum(0) - 0.5, x.sum(1) - 0.5)
        return argmin(cost, jnp.ones((2, 2)), eq=marginals, isolated=False)[0, 0]

    assert_allclose(mode(first)(0.2), -0.25, rtol=1e-7)


def test_a_singular_system_without_a_solution_is_loud():
    member = lambda p, q: root(lambda x: x.sum() - jnp.array([p, q]), jnp.ones(2), isolated=False)
    assert is_loud(lambda: fdiff.D(member)(3.0, 3.0))
    assert is_loud(lambda: fdiff.grad(lambda p: member(p, p)[0])(3.0))
    assert is_loud(lambda: fdiff.D(lambda p: root(lambda x: x**2 - p, 1.0, isolated=False))(0.0))
    assert_allclose(fdiff.grad(lambda p: member(p, p).sum())(3.0), 1, rtol=1e-9)


@pytest.mark.parametrize("method", [None, "newton-krylov", "newton-sparse", "iterate"])
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.sweep
def test_a_conserved_total(method, x64):
    def first(k):
        step = lambda y: y + 0.1 * jnp.array([1, -1]) * (y[1] - k * y[0])
        return fixed_point(step, jnp.array([2.0, 0.0]), eq=lambda y: y.sum() - 1, method=method)[0]

    with jax.enable_x64(x64):
        found = [first(3.0), jax.jacfwd(first)(3.0), jax.grad(first)(3.0)]
    assert_allclose(found, [0.25, -0.0625, -0.0625], rtol=1e-8 if x64 else 1e-4)


def test_a_distribution_with_a_long_tail(float32):
    n = 40

    def mean(up):
        rates = jax.nn.softmax(jnp.array([0, 0.3, up]))
        moves = rates[0] * np.eye(n, k=-1) + rates[1] * np.eye(n) + rates[2] * np.eye(n, k=1)
        moves += np.diag(np.eye(n)[0]) * rates[0] + np.diag(np.eye(n)[-1]) * rates[2]
        shares = fixed_point(lambda s: s @ moves, jnp.ones(n) / n, eq=lambda s: s.sum() - 1)
        return shares @ np.arange(n)

    # The shares fall geometrically, so the mean and its slope are those of that distribution.
    ups = np.linspace(-1.5, -0.5, 30)
    found = jax.vmap(lambda up: jax.jvp(mean, (up,), (1.0,)))(ups)
    ratio = np.exp(ups)
    assert_allclose(found, [ratio / (1 - ratio), ratio / (1 - ratio) ** 2], rtol=1e-3)


@pytest.mark.parametrize("lanes", [3, 400])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_a_total_for_each_lane_in_any_unit(float32, lanes, unit):
    def firsts(k):
        flows = lambda y: unit * jnp.array([1, -1]) * (y[:, 1:] - k[:, None] * y[:, :1])
        return root(flows, jnp.ones((lanes, 2)), eq=lambda y: y.sum(1) - 1)[:, 0].sum()

    k = np.linspace(1, 3, lanes, dtype=np.float32)
    value, slope = jax.value_and_grad(firsts)(k)
    assert_allclose([value, *slope], [sum(1 / (1 + k)), *(-((1 + k) ** -2))], rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1.0])
def test_equations_that_contradict_eq_are_loud(unit):
    solve = lambda p: root(lambda x: unit * (x - p), jnp.ones(2), eq=lambda x: x.sum() - 1)
    with pytest.raises(ConvergenceError, match="eq"):
        solve(1.0)
    assert_allclose(solve(0.5), 0.5)
    assert is_loud(lambda: fdiff.D(solve)(0.5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("solver", [argmin, least_squares])
@pytest.mark.parametrize("repeats", [0, 1])
def test_a_weak_direction_is_not_taken_for_the_family(float32, mode, solver, repeats):
    t = np.linspace(0, 1, 50)

    def fitted(p, a):
        misfit = lambda w: a @ w - p * np.sin(9 * t)
        f = misfit if solver is least_squares else lambda w: (misfit(w) ** 2).sum()
        return (a @ solver(f, jnp.zeros(a.shape[1]), isolated=False))[0]

    for degree in (3, 6):
        a = np.c_[np.vander(t, degree), np.ones((50, repeats))]
        found = jax.jit(mode(fitted))(2.0, a)
        exact = (a @ np.linalg.lstsq(a, np.sin(9 * t))[0])[0]
        assert abs(found / exact - 1) < 8e-3 or (degree > 3 and np.isnan(found))


def test_an_eigenvector_by_its_length():
    a = np.random.default_rng(0).normal(size=(20, 20, 20))
    top = np.linalg.eigh(a := a + a.mT)[1][..., -1]
    solve = lambda a, v0: root(lambda v: a @ v - (v @ a @ v) * v, v0, eq=lambda v: v @ v - 1)
    assert_allclose(jax.vmap(solve)(a, top + 0.02), top, atol=1e-9)


def test_eq_on_an_unknown_that_the_repeated_equations_lack():
    f = lambda x: (x[0] + x[2] - 3, 2 * x[0] + 2 * x[2] - 6, x[1] - 5)
    assert_allclose(root(f, jnp.zeros(3), eq=lambda x: x[2] - 1), [2, 5, 1], rtol=1e-9)


@pytest.mark.sweep
def test_a_pinned_ring_with_a_preconditioner_on_the_host():
    n = 32
    stiffness = np.maximum((2 * n * np.sin(np.pi * np.arange(n) / n)) ** 2, 1)
    inverse = lambda r: np.fft.ifft(np.fft.fft(r) / stiffness).real
    options = {"eq": jnp.mean, "precondition": lambda u, r: jax.pure_callback(inverse, r, r)}
    wave = np.cos(2 * np.pi * np.arange(n) / n)
    f = lambda p: lambda u: n**2 * (2 * u - jnp.roll(u, 1) - jnp.roll(u, -1)) - p * wave
    slope = jax.grad(lambda p: root(f(p), jnp.zeros(n), **options)[0])(1.0)
    assert_allclose(slope, 1 / stiffness[1], rtol=1e-7)


@pytest.mark.parametrize("x64", [False, True])
def test_a_repeated_equation_whatever_its_signs(x64):
    def seen(p, weights, row):
        x = root(lambda x: weights * (row @ x - p), jnp.array([1.0, 2.0]), isolated=False)
        return row @ x

    with jax.enable_x64(x64):
        slopes = jax.jit(lambda *args: [mode(seen)(3.0, *args) for mode in MODES])
        for pair in [[[1, -1], [-1, 1]], [[1, 1], [1, -1]], [[1, 0], [1, 1]], [[1, 2], [1, 1]]]:
            assert_allclose(slopes(*np.array(pair, float)), 1, rtol=1e-5, err_msg=str(pair))


TIMES = np.linspace(0, 4, 20)
# Models with a parameter too many, and the same without it.
REDUNDANT = {
    "product": (lambda v: v[0] * v[1] * jnp.exp(-v[2] * TIMES), lambda t, a, c: a * np.exp(-c * t)),
    "ratio": (lambda v: v[0] / (v[1] + v[2] * TIMES**2), lambda t, a, c: a / (1 + c * t**2)),
}


@pytest.mark.parametrize(
    ("solver", "name", "x64"),
    [(least_squares, "product", False), (argmin, "ratio", False), (argmin, "product", True)],
)
def test_a_nonlinear_model_with_a_parameter_too_many(solver, name, x64):
    model, reduced = REDUNDANT[name]
    noise = np.geomspace(1e-4, 0.1, 20)[:, None] * np.random.default_rng(0).normal(size=(20, 20))
    data = 2 * np.exp(-TIMES) + noise

    def fitted(y):
        misfit = lambda v: model(v) - y
        f = misfit if solver is least_squares else lambda v: (misfit(v) ** 2).sum()
        return model(solver(f, jnp.array([1, 0.5, 0.3]), isolated=False))

    with jax.enable_x64(x64):
        found = jax.vmap(fitted)(data)
    exact = [reduced(TIMES, *curve_fit(reduced, TIMES, y, ftol=1e-14)[0]) for y in data]
    assert_allclose(found, exact, rtol=1e-4 if not x64 else 1e-6)


def test_columns_that_repeat_others_up_to_rounding(float32):
    rng = np.random.default_rng(0)
    groups, z = np.eye(5)[rng.integers(5, size=(8, 3000))], rng.normal(size=(8, 3000, 2)) + 3
    z = np.float32(np.dstack([z, z @ [0.3, 0.7]]))
    a = np.dstack([groups, np.ones((8, 3000)), (z - z.mean(1)[:, None]) / z.std(1)[:, None]])
    b = a @ rng.normal(size=9) + rng.normal(size=(8, 3000))
    fit = lambda a, b: least_squares(lambda x: a @ x - b, jnp.zeros(9), isolated=False)
    fitted = np.matvec(a, jax.vmap(fit)(a, b))
    assert_allclose(fitted, np.matvec(a, np.matvec(np.linalg.pinv(a, rtol=1e-4), b)), atol=1e-3)


@pytest.mark.parametrize("method", [None, "newton-krylov", "newton-sparse"])
def test_an_ill_conditioned_fit_with_a_large_misfit_is_no_family(float32, method):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(12, n, 4)))[0] for n in (20, 4))
    a, b = (
        np.float32(left * np.geomspace(1, 4e-5, 4) @ right),
        np.float32(rng.normal(size=(12, 20))),
    )
    b += np.float32(np.matvec(a, np.ones(4)) - np.matvec(left, np.matvec(left.mT, b)))
    fit = jax.jit(lambda a, b: least_squares(lambda x: a @ x - b, jnp.zeros(4), method=method))
    for a_, b_ in zip(a, b):
        x, exact = fit(a_, b_), np.linalg.lstsq(np.float64(a_), np.float64(b_))[0]
        assert np.isnan(x).all() or np.allclose(x, exact, rtol=2e-3)
    for a_, b_ in zip(np.float32(left @ right), b):  # The same fits, well conditioned.
        assert_allclose(fit(a_, b_), np.linalg.lstsq(np.float64(a_), b_)[0], atol=1e-5)


@pytest.mark.sweep
def test_a_cluster_that_may_turn_and_move(float32):
    pairs = np.triu_indices(4, 1)
    lengths = lambda p: jnp.linalg.norm(p[pairs[0]] - p[pairs[1]], axis=-1)
    energy = lambda p: (lengths(p) ** -12 - 2 * lengths(p) ** -6).sum()
    corners = np.array([[0, 0, 0], [1, 0, 0], [0.5, 0.9, 0], [0.5, 0.3, 0.8]])
    starts = corners + np.random.default_rng(0).normal(size=(10, 4, 3)) / 15
    # Four atoms form a regular tetrahedron, each at the minimum of the others' potential.
    found = jax.vmap(lambda p: lengths(argmin(energy, p, isolated=False)))(starts)
    assert_allclose(found, 1, rtol=1e-4)


@pytest.mark.sweep
def test_a_valley_that_fades_along_a_hyperbola_is_no_family(float32):
    rng = np.random.default_rng(0)
    f = lambda c, level: lambda v: c * (v[0] * v[1] - 1) ** 2 + v[0] ** 2 + level
    solve = lambda c, level, x0: argmin(f(c, level), x0, max_steps=1500)
    cases = 10 ** rng.uniform(-1, 3, 200), rng.choice([0.0, 1], 200), rng.normal(size=(200, 2))
    assert np.isnan(jax.vmap(solve)(*cases)).all()


@pytest.mark.parametrize(
    "name",
    [
        "Rayleigh quotient",
        "Mexican hat from an axis",
        "circle",
        "circle from an axis",
        "circle with a varying factor",
        "product of parameters",
        "too few residuals",
    ],
)
def test_a_curved_family_is_reached_from_nearly_every_start(float32, name):
    found = outcomes(name, 60, isolated=False)
    assert "wrong" not in found and found.count("failed") <= 3


def test_a_family_from_which_newtons_steps_run_away(float32):
    """The gradient of a quotient halves where the unknowns double."""
    found = outcomes("stationary quotient", 20, isolated=False)
    assert "wrong" not in found and found.count("solved") > 10


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("fading parabola", None),
        ("one separable group", None),
        ("slope along a valley", "lbfgs"),
        ("fading valley", "lbfgs"),
        ("separable classes", "lbfgs"),
        ("root at infinity", "newton-krylov"),
    ],
)
def test_no_start_finds_a_solution_where_there_is_none(float32, name, method):
    assert set(outcomes(name, 20, method=method)) == {"failed"}


@pytest.mark.sweep
def test_a_network_with_more_weights_than_data_predicts_only_its_data(float32):
    t = np.linspace(-1, 1, 6)
    network = lambda w, t: jnp.tanh(t[:, None] * w[0] + w[1]) @ w[2]

    def prediction(scale, start, place):
        w = least_squares(lambda w: network(w, t) - scale * np.sin(3 * t), start, isolated=False)
        return network(w, place[None])[0]

    slopes = jax.jit(jax.vmap(jax.grad(prediction), (None, 0, None)))
    starts = np.random.default_rng(0).normal(size=(20, 3, 16)) * np.array([[2], [1], [0.25]])
    assert_allclose(slopes(1.0, starts, t[1]), np.sin(3 * t[1]), rtol=1e-3)
    assert np.isnan(slopes(1.0, starts, np.float64(1.5))).all()


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_a_homogeneous_map_has_no_isolated_fixed_point_at_zero(method):
    assert set(outcomes("Sinkhorn", 20, method=method)) == {"failed"}


def test_a_saddle_whose_diagonal_vanishes_is_no_minimum():
    assert set(outcomes("hyperbola", 20, isolated=False)) == {"solved"}
