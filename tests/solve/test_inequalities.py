"""`ineq`, multipliers and optimal values. One compiled program serves many instances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fdiff
from fdiff import ConvergenceError, NotDifferentiableError, Status, argmax, argmin, min_value
from tests.support import derivative


@pytest.mark.sweep
def test_hock_schittkowski_71():
    f = lambda x: x[0] * x[3] * x[:3].sum() + x[2]
    (value, x, m), info = min_value(
        lambda x: (f(x), x),
        jnp.array([1.0, 5, 5, 1]),
        bounds=(1, 5),
        eq=lambda x: {"sphere": x @ x - 40},
        ineq=lambda x: (25 - x.prod(), x[:0], x[:2] - jnp.inf),
        has_aux=True,
        multipliers=True,
        full_output=True,
    )
    assert_allclose([value, m.ineq[0], m.eq["sphere"]], [17.0140173, 0.552294, 0.161469], atol=1e-6)
    assert [leaf.tolist() for leaf in m.ineq[1:]] == [[], [0, 0]]
    balance = jax.grad(f)(x) + 2 * m.eq["sphere"] * x - m.ineq[0] * x.prod() / x
    assert_allclose(balance, m.lower - m.upper, atol=1e-10)
    assert x[0] == 1
    assert info.steps < 20


@pytest.mark.sweep
def test_hock_schittkowski_106(float32):
    def ineq(x):
        a, b, c, d, e, f, g, h = x
        linear = [0.0025 * (d + f) - 1, 0.0025 * (e + g - d) - 1, 0.01 * (h - e) - 1]
        first = 833.33252 * d + 100 * a - 83333.333 - a * f
        return [*linear, first, 1250 * (e - d) + b * (d - g), 1250000 + c * (e - h) - 2500 * e]

    start = jnp.array([5000.0, 5000, 5000, 200, 350, 150, 225, 425])
    box = jnp.array([100.0, 1000, 1000] + [10] * 5), jnp.array([1e4] * 3 + [1e3] * 5)
    assert_allclose(min_value(lambda x: x[:3].sum(), start, ineq=ineq, bounds=box), 7049.248, 1e-5)


@pytest.mark.sweep
def test_the_simplex_in_float32_with_a_component_near_its_bound(float32):
    v = 0.1 * np.random.default_rng(0).normal(size=(256, 20))
    shifts = (np.cumsum(-np.sort(-v), 1) - 1) / np.arange(1, 21)
    exact = np.maximum(v - shifts.max(1, keepdims=True), 0)
    constraints = {"bounds": (0, None), "eq": lambda x: x.sum() - 1}
    project = lambda v: argmin(lambda x: ((x - v) ** 2).sum(), jnp.ones(20) / 20, **constraints)
    least = np.where(exact > 0, exact, 1).argmin(1)
    x, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda v, i: project(v)[i])))(v, least)
    assert_allclose(x, exact[np.arange(256), least], atol=1e-7)
    assert_allclose(slope[np.arange(256), least], 1 - 1 / (exact > 0).sum(1), rtol=1e-5)
    assert_allclose([x[19], slope[19, least[19]]], [3.81e-5, 0.923077], rtol=3e-3)


@pytest.mark.sweep
def test_quadratic_programs_scaled_repeated_infeasible_and_unbounded(float32):
    rng, lanes = np.random.default_rng(1), 12
    roots, q = rng.normal(size=(lanes, 8, 8)), 3 * rng.normal(size=(lanes, 8))
    a = roots @ roots.mT + np.eye(8)
    g, h = rng.normal(size=(lanes, 6, 8)), rng.uniform(-1, 1, size=(lanes, 6))

    @jax.jit
    @jax.vmap
    def solve(a, q, g, h):
        options = {"ineq": lambda x: g @ x - h, "full_output": True}
        at = lambda q: argmin(lambda x: x @ a @ x / 2 + q @ x, jnp.zeros(8), **options)
        x, backward, info = jax.vjp(at, q, has_aux=True)
        return x, backward(q)[0], info

    def exact(a, q, g, h):
        """The dual problem is a nonnegative least squares."""
        lower = np.linalg.cholesky(g @ np.linalg.solve(a, g.T))
        y = optimize.nnls(lower.T, -np.linalg.solve(lower, h + g @ np.linalg.solve(a, q)))[0]
        rows = g[y > 0]
        inverse = np.linalg.inv(np.block([[a, rows.T], [rows, np.zeros((len(rows),) * 2)]]))
        return -np.linalg.solve(a, q + g.T @ y), -inverse[:8, :8] @ q

    x, slope = map(np.array, zip(*map(exact, a, q, g, h)))
    unit, row = 10 ** rng.uniform(-3, 3, 8), 10 ** rng.uniform(-6, 6, 12)
    twice, loose = np.concatenate([g, 2 * g], 1), np.concatenate([h, 2 * h + 1], 1)
    found = solve(a / unit / unit[:, None], q / unit, twice / unit * row[:, None], loose * row)
    assert_allclose(found[0] / unit, x, atol=2e-5)
    found = solve(a, q, twice, np.concatenate([h, 2 * h], 1))
    assert_allclose(found[:2], (x, slope), atol=1e-4)
    opposed = solve(a, q, np.concatenate([g, -g], 1), np.concatenate([h, -h - 0.1], 1))[2]
    endless = solve(0 * a, q, twice, loose)[2]
    assert (opposed.status == Status.INFEASIBLE).all()
    assert (endless.status == Status.UNBOUNDED).all()
    assert max(opposed.steps.max(), endless.steps.max()) < 150


@pytest.mark.sweep
def test_shadow_prices_of_a_transport_problem_with_many_optima(float32):
    costs = 0.09 * jnp.array([[2.5, 1.7, 1.8], [2.5, 1.8, 1.4]])

    def cost(demands):
        ineq = lambda x: {"supply": x.sum(1) - jnp.array([350, 600]), "demand": demands - x.sum(0)}
        return min_value(lambda x: (costs * x).sum(), 0 * costs, bounds=(0, None), ineq=ineq)

    value, prices = jax.value_and_grad(cost)(jnp.array([325.0, 300, 275]))
    assert_allclose([value, *prices], [153.675, 0.225, 0.153, 0.126], rtol=1e-5)
    with pytest.raises(ConvergenceError, match=r"violated most is ineq\(x\)\['\w+'\]\[\d\]") as e:
        cost(jnp.array([325.0, 300, 475]))
    assert e.value.status == Status.INFEASIBLE


@pytest.mark.sweep
def test_marginals_that_repeat_each_other():
    marginals = lambda x: (x.sum(0) - jnp.array([0.3, 0.7]), x.sum(1) - 0.5)
    corner = lambda c: argmin(lambda x: (c * x + x * x).sum(), jnp.ones((2, 2)), eq=marginals)[0, 0]
    gradient = jax.grad(corner)(jnp.array([[1.0, 2], [0.5, 0.2]]))
    assert_allclose(gradient, np.array([[-1, 1], [1, -1]]) / 8, atol=1e-9)


@pytest.mark.sweep
def test_a_weak_constraint_or_a_tie_has_a_value_and_no_derivative():
    def capped(p, q):
        ineq = lambda x: jnp.array([x.sum() - q, x.sum() - 2])
        return argmin(lambda x: ((x - p) ** 2).sum(), jnp.array([3.0, -2]), ineq=ineq)[0]

    both = jax.jit(jax.value_and_grad(capped, (0, 1)))
    nan = np.nan
    for args, expected in {
        (0.0, 0.0): (0, nan, nan),
        (0.5, 1.0): (0.5, nan, nan),
        (0.5 + 1e-9, 1.0): (0.5, 0, 0.5),
        (0.5 - 1e-9, 1.0): (0.5 - 1e-9, 1, 0),
        (2.0, 2.0): (1, 0, nan),
    }.items():
        assert_allclose(jax.tree.leaves(both(*args)), expected, atol=1e-12)
    with pytest.raises(NotDifferentiableError, match="active or slack"):
        fdiff.checked(both)(0.5, 1.0)


def on_disc(p, solver=argmax, **options):
    """The greatest `p x + y` on the unit disc is `hypot(p, 1)`."""
    return solver(lambda v: p * v[0] + v[1], jnp.zeros(2), ineq=lambda v: v @ v - 1, **options)


@pytest.mark.sweep
def test_higher_derivatives_of_point_price_and_value():
    def everything(p):
        value, v, m = fdiff.max_value(
            lambda v: (p * v[0] + v[1], v),
            jnp.zeros(2),
            ineq=lambda v: v @ v - 1,
            has_aux=True,
            multipliers=True,
        )
        return jnp.array([value, v[0], m.ineq])

    exact = lambda p: jnp.array([1, p / (p * p + 1), 0.5]) * jnp.sqrt(p * p + 1)
    assert_allclose(jax.jit(derivative(everything, "fr"))(0.75), derivative(exact, "ff")(0.75))
    series = jax.jit(lambda f: fdiff.taylor(f, 4)(0.75, 1.0), static_argnums=0)
    assert_allclose(series(everything), series(exact), rtol=1e-8)


@pytest.mark.sweep
def test_an_outer_solve_crosses_a_change_of_the_active_set():
    follower = lambda q: argmax(lambda r: r * (10 - q - r), 0.0, ineq=lambda r: r - 4)
    leader = lambda cost: argmax(lambda q: q * (10 - q - follower(q) - cost), 0.0)
    assert_allclose(jax.jit(fdiff.jvp_J(leader))(1.0, 1.0), (4, -1))


@pytest.mark.sweep
def test_kinks_and_sparsity_see_through():
    clipped = lambda p: argmin(lambda x: (x - p) ** 2, 1.0, ineq=lambda x: x)
    find = fdiff.kinks.find(clipped)
    assert [kink.operation for kink in find(0.0)] == ["ineq"]
    assert not find(1.0)
    pattern = fdiff.sparsity(jax.vmap(lambda p: on_disc(p, fdiff.max_value)))(jnp.ones(3))
    assert (pattern.toarray() == np.eye(3)).all()


def test_a_value_at_a_kink_has_no_envelope():
    slope = jax.jit(jax.grad(lambda p: min_value(lambda x: abs(x - p) + x * x / 2, 3.0)))
    assert np.isnan(slope(0.5))
    assert slope(2.0) == pytest.approx(1)
    flat = lambda p: min_value(lambda x: (x - p) ** 4 + p * p, 3.0)
    assert jax.grad(flat)(0.5) == pytest.approx(1)


@pytest.mark.sweep
def test_an_inflection_is_no_minimum():
    ineq = lambda v: jnp.array([-1 - v[0], -v[1]])
    assert_allclose(argmin(lambda v: v[0] ** 3 + v[1], jnp.ones(2), ineq=ineq), (-1, 0), atol=1e-12)


@pytest.mark.sweep
def test_a_fit_under_an_inequality():
    data = jnp.array([1.0, 3, 2, 4])
    monotone = fdiff.least_squares(lambda x: x - data, 0 * data, ineq=lambda x: -jnp.diff(x))
    assert_allclose(monotone, (1, 2.5, 2.5, 4))


def van_der_pol(p, steps, **options):
    h = 10 / steps
    field = lambda x, u: jnp.stack([(1 - x[:, 1] ** 2) * x[:, 0] - x[:, 1] + u, x[:, 0]], 1)

    def defects(v):
        x, u = jnp.concatenate([jnp.array([[0, p]]), v[0][:-1]]), v[1]
        k = [field(x, u)]
        for share in (0.5, 0.5, 1):
            k.append(field(x + share * h * k[-1], u))
        return v[0] - x - h / 6 * (k[0] + 2 * k[1] + 2 * k[2] + k[3])

    cost = lambda v: h * ((v[0] ** 2).sum() + (v[1] ** 2).sum())
    box = (jnp.array([-0.25, -jnp.inf]), -1), (None, 1)
    start = jnp.zeros((steps, 2)), jnp.zeros(steps)
    return min_value(cost, start, eq=defects, bounds=box, **options)


@pytest.mark.parametrize(
    ("steps", "method", "expected"),
    [
        (200, None, (3.59104, 8.29902)),
        (20, "newton-krylov", (3.48088, 8.19911)),
        (20, "newton-sparse", (3.48088, 8.19911)),
    ],
)
@pytest.mark.sweep
def test_optimal_control(float32, steps, method, expected):
    both = jax.jit(jax.value_and_grad(lambda p: van_der_pol(p, steps, method=method)))
    assert_allclose(both(1.0), expected, rtol=1e-5)
    if method is None:
        assert "callback" not in both.trace(1.0).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.sweep
def test_tiny_unknowns_from_zero_and_one_that_nothing_holds(float32):
    def solve(unit):
        f, ineq = lambda x: ((x[:2] / unit - 1) ** 2).sum(), lambda x: x[:2].sum() / unit - 1
        return argmin(f, jnp.zeros(3), ineq=ineq, bounds=(0, None), isolated=False)[:2] / unit

    assert_allclose(jax.vmap(solve)(jnp.array([1e-9, 1, 1e6])), np.full((3, 2), 0.5), rtol=1e-5)
