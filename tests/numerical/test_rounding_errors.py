"""Estimates of rounding, beside the errors that float32 really makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import fdiff
from experiments.rounding_errors import gradient, measured
from experiments.rounding_programs import DEVELOPMENT, HELD_OUT
from fdiff.numerical import cancellations, rounding
from tests.support import assert_lowers_for_accelerators, compilations

pytestmark = pytest.mark.usefixtures("float32")
PROGRAMS = DEVELOPMENT | HELD_OUT
SMALL = np.float32(np.geomspace(1e-4, 1e-2, 200))
EXPM1 = np.expm1(np.float64(SMALL))


def growth(x):
    factor = jnp.exp(x)
    return factor - 1


LINE = growth.__code__.co_firstlineno + 1


def assert_covers(estimate, exact, most=20):
    value, error = map(np.float64, estimate)
    true = np.abs(value - exact)
    assert np.mean(true <= error) >= 0.95
    assert np.median(error) < most * np.median(true)


def assert_accurate(rows):
    assert np.mean([row["covered (%)"] for row in rows]) >= 95
    assert np.median([row["median overestimate"] for row in rows]) < 10
    assert min(row["covered (%)"] for row in rows) > 85


def test_a_program_of_each_kind():
    names = ["expanded (x - 1)⁷", "equal steps", "segment sum", "running sum", "attention"]
    names += ["ill-conditioned solve", "eigenvalues", "Fourier transform", "long product"]
    assert_accurate([measured(name, *PROGRAMS[name]) for name in names])


def test_gradients():
    names = ["softmax", "recurrent network", "while_loop", "huge scale"]
    assert_accurate([measured(n, gradient(PROGRAMS[n][0]), PROGRAMS[n][1]) for n in names])


@pytest.mark.sweep
@pytest.mark.parametrize("wrap", [lambda f: f, gradient], ids=["values", "gradients"])
def test_all_the_programs(wrap):
    assert_accurate([measured(name, wrap(f), x) for name, (f, x) in PROGRAMS.items()])


def flat_rule(kind):
    f = getattr(jax, f"custom_{kind}")(lambda x: x + 0)
    if kind == "jvp":
        f.defjvp(lambda x, dx: (f(*x), 0 * dx[0]))
    else:
        f.defvjp(lambda x: (x, None), lambda _, g: (0 * g,))
    return f


def searched(kind):
    """The identity, found by bisection: only its rule knows its slope."""

    def search(x):
        halve = lambda y, step: (jnp.where(y + step <= x, y + step, y), None)
        return lax.scan(halve, jnp.zeros_like(x), 0.5 ** np.arange(45))[0]

    f = getattr(jax, f"custom_{kind}")(search)
    if kind == "jvp":
        f.defjvp(lambda x, dx: (f(*x), dx[0]))
    else:
        f.defvjp(lambda x: (f(x), None), lambda _, g: (g,))
    return f


# Each is `growth`, with its error made inside something or passed through it.
ROUTES = {
    "stop_gradient": lambda x: lax.stop_gradient(growth(x)),
    "a flat rule": lambda x: flat_rule("jvp")(growth(x)),
    "a flat reverse rule": lambda x: flat_rule("vjp")(growth(x)),
    "a search": lambda x: searched("jvp")(growth(x)),
    "a search with a reverse rule": lambda x: searched("vjp")(growth(x)),
    "inside a rule": jax.custom_vjp(growth),
    "cond": lambda x: lax.cond(x[0] > 0, jax.checkpoint(growth), jnp.sin, x),
    "lanes of a while": jax.vmap(
        lambda x: lax.while_loop(lambda y: y == 0, lambda _: growth(x), 0.0)
    ),
    "a gradient": jax.grad(lambda x: (jnp.exp(x) - x).sum()),
    "a batching rule": jax.custom_batching.sequential_vmap(growth),
    "by platform": lambda x: lax.platform_dependent(x, tpu=jnp.expm1, default=growth),
    "no arguments": lambda _: growth(jnp.asarray(SMALL)),
    "complex": lambda x: growth(x + 0j).real,
}
ROUTES["inside a rule"].defvjp(lambda x: (growth(x), None), lambda _, g: (g,))


@pytest.mark.parametrize("name", ROUTES)
def test_errors_follow_the_values(name):
    assert_covers(rounding(ROUTES[name])(SMALL), EXPM1)


CONSTRUCTS = {
    "root": (jax.vmap(lambda p: fdiff.root(lambda x: growth(p) - x, 0.0)), EXPM1),
    "odeint": (lambda p: fdiff.odeint(lambda y, t: growth(p), 0 * p, [0, 1])[1], EXPM1),
    "quad": (lambda p: fdiff.quad(lambda t: growth(p), 0, 1), EXPM1),
    "blackbox": (lambda p: fdiff.blackbox(np.sin)(growth(p)), np.sin(EXPM1)),
    "a box's slope": (jax.vmap(jax.grad(fdiff.blackbox(np.expm1))), EXPM1 + 1),
    "funm": (lambda p: jnp.diag(fdiff.linalg.funm(jnp.sin, jnp.diag(growth(p)))), np.sin(EXPM1)),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_through_constructs(name):
    f, exact = CONSTRUCTS[name]
    assert_covers(rounding(f)(SMALL), exact, most=100)


def test_a_line_inside_a_solve_is_named():
    found = cancellations(lambda p: fdiff.root(lambda x: growth(x) - p, 0.0))(jnp.float32(1e-2))
    assert (__file__, LINE) in [(c.file, c.line) for c in found[:2]]


def test_an_integration_counts_its_tolerance():
    ts = np.float32(np.linspace(0, 10, 50))
    swing = lambda k: fdiff.odeint(lambda y, t: (y[1], -k * y[0]), (1.0, 0.0), ts, rtol=1e-3)[0]
    assert_covers(rounding(swing)(1.0), np.cos(np.float64(ts)), most=100)


def test_products_count_at_the_precision_that_they_have(rounded):
    a = np.float32(np.random.default_rng(0).normal(size=(64, 64)))
    exact = np.float64(a) @ np.float64(a)
    assert_covers(rounding(lambda a: a @ a)(a), exact)
    assert_covers(rounding(lambda a: jnp.dot(a, a, precision="highest"))(a), exact)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_dtypes(dtype):
    x = np.float32(np.linspace(0.1, 1, 200))
    estimate = rounding(lambda x: growth(x.astype(dtype)))(x)
    assert estimate.error.dtype == dtype
    assert_covers(estimate, np.expm1(np.float64(x)))


def test_float64_tells_apart_what_float32_cannot():
    x = 1.3 + 1e-12 * np.random.default_rng(0).uniform(size=200)
    with jax.enable_x64(True):
        estimate = rounding(lambda x: jnp.diff(x * x))(x)
    assert_covers(estimate, np.diff(x) * (x[1:] + x[:-1]))


def test_what_is_exact_and_what_was_rounded_on_its_way_in():
    error = lambda x, f=lambda x: x - 1: float(rounding(f)(x).error)
    assert error(np.float32(1.0001)) == error(1.5) == 0
    for x in (1.0001, np.float64(1.0001)):
        assert abs(float(np.float32(x)) - x) < error(x) < 1e-6
    assert abs(float(np.float32(0.1)) - 0.1) < error(np.float32(0.1), lambda x: x - 0.1) < 1e-7


def test_where_a_slope_is_zero_or_infinite():
    x = np.float32(np.linspace(1e-5, 2e-4, 50))
    gone = lambda x: 1 - jnp.cos(x)
    f = lambda x: (
        gone(x) ** 2,
        jnp.sqrt(gone(x)),
        jnp.acos(jnp.cos(x)),
        jnp.maximum(gone(x), 1e-9),
    )
    values, errors = rounding(f)(x)
    for value, error, exact in zip(
        values, errors, (x**4 / 4, x / 2**0.5, x, np.fmax(x * x / 2, 1e-9))
    ):
        assert (abs(value - exact) <= error).all() and (error < 1e-2).all()
    harmless = lambda x: (
        jnp.linalg.norm(x - x),
        (-x) ** (x[0] / x[0] + 1),
        1 / (1 + jnp.exp(1 / x)),
    )
    assert all((error < 1e-10).all() for error in rounding(harmless)(x).error)
    assert rounding(jnp.log)(0.0).error == np.inf


def test_a_step_that_rounding_may_have_crossed():
    x = np.float32([0.7, 0.75, 0.72])  # The first is just under 0.7, and 10 times it rounds to 7.
    values, errors = rounding(lambda x: (jnp.floor(10 * x), jnp.round(10 * x)))(x)
    assert values[0][0] - np.floor(10 * np.float64(x[0])) == 1 <= errors[0][0]
    assert (np.array(errors) > 0).tolist() == [[True, False, False], [False, True, False]]


def covered(f, x, exact):
    """The estimate for `f(x)`, which must cover every element's error."""
    value, error = map(np.float64, rounding(f)(x))
    assert (abs(value - exact) <= error).all()
    return error


def counting(loop):
    step = lambda h: lambda s: (s[0] + h, s[1] + 1)
    return jax.vmap(lambda h: loop(lambda s: s[0] < 7, step(h), (0.0, 0))[1].astype(float))


# Ten times the first is just under 7, and rounds to 7. The second is far from any edge.
EDGE, TABLE = np.float32([0.7, 0.72]), np.float32(np.arange(9) ** 2)
DECISIONS = {
    "where": (lambda x: jnp.where((10 * x >= 7) & (x < 1), 5.0, 2.0), [2, 5]),
    "a mask": (lambda x: 3.0 * ~(10 * x < 7), [0, 3]),
    "a count": (lambda x: (10 * x[:, None] >= np.arange(9)).sum(1) / 2, [3.5, 4]),
    "a slope": (jax.vmap(jax.grad(lambda x: jax.nn.relu(7 - 10 * x))), [-10, 0]),
    "sign": (lambda x: jnp.sign(10 * x - 7), [-1, 1]),
    "an index": (lambda x: jnp.asarray(TABLE)[(10 * x).astype(int)], [36, 49]),
    "argmax": (jax.vmap(lambda x: 1.0 * jnp.argmax(jnp.array([10 * x, 7]))), [1, 0]),
    "a remainder": (lambda x: 10 * x % 7, 10 * np.float64(EDGE) % 7),
    "carried": (
        lambda x: lax.scan(lambda c, _: (~c, 1.0 * c), 10 * x < 7, length=3)[1][-1],
        [1, 0],
    ),
    "cond": (
        lambda x: lax.map(lambda x: lax.cond(10 * x < 7, jnp.ceil, jnp.floor, x), x),
        [1, 0],
    ),
    "a step too few": (lambda x: counting(lax.while_loop)(10 * x), [2, 1]),
    "in fdiff's loop": (lambda x: counting(fdiff.while_loop)(10 * x), [2, 1]),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_that_rounding_has_flipped(name):
    f, exact = DECISIONS[name]
    assert abs(f(jnp.asarray(EDGE))[0] - exact[0]) >= 0.5
    flipped, safe = covered(f, EDGE, exact)
    assert safe < 1e-5 and (flipped < 50 or name == "cond")


def test_a_step_too_many():
    h = np.nextafter(np.float32(7 / np.arange(20, 120)), np.float32(1))
    exact = np.ceil(7 / np.float64(h))
    assert (counting(lax.while_loop)(h) > exact).any()
    value, error = rounding(counting(lax.while_loop))(h)
    assert np.mean(abs(value - exact) <= error) >= 0.95 and error.max() < 10


def test_decisions_that_make_no_difference():
    def newton(p):
        going = lambda s: (abs(s[0] ** 2 - p) > 1e-7) & (s[1] < 20)
        return fdiff.while_loop(going, lambda s: ((s[0] + p / s[0]) / 2, s[1] + 1), (p, 0))[0]

    p = np.float32(np.linspace(1.1, 2, 200))
    value, slope = rounding(jax.vmap(newton))(p), rounding(jax.vmap(jax.grad(newton)))(p)
    assert_covers(value, np.sqrt(np.float64(p)))
    assert_covers(slope, np.float64(p) ** -0.5 / 2)
    assert value.error.max() < 1e-5 and slope.error.max() < 1e-3
    squares = lambda x: ((x[:, None] - x) ** 2)[..., None].sum(-1)
    inverse = lambda x: jnp.where(squares(x) > 0, lax.rsqrt(squares(x)), 0)
    assert rounding(inverse)(p).error.max() < 1e-3


def test_an_overflow_is_not_exact():
    x = np.float32([3e19, 4e19])
    covered(lambda x: x / jnp.linalg.norm(x), x, [0.6, 0.8])
    covered(lambda x: x * lax.rsqrt(x @ x), x, [0.6, 0.8])
    covered(lambda x: 1e38 / (1 + x * x), x, [1 / 9, 1 / 16])
    covered(lambda x: jnp.exp(-(x * x) / 5e37), x, np.exp([-18, -32]))
    covered(lambda x: jnp.where(jnp.linalg.norm(x) < 1e20, 1.0, 0.0), x, 1)
    covered(lambda x: 1 / jnp.square(x).astype(float), np.float16(300), 1 / 9e4)
    covered(lambda x: jnp.exp(jnp.log(x.prod()) / 4), np.full(4, 1e-20, np.float32), 1e-20)


def test_a_mask_is_no_overflow():
    x, mask = np.float32([1, 2, 3]), np.float32([0, 0, -np.inf])
    weights = special.softmax(np.float64([1, 2, -np.inf]) / 0.7)
    assert covered(lambda x: jax.nn.softmax((x / 3 * 3 + mask) / 0.7), x, weights).max() < 1e-5
    logarithms = lambda p: jax.nn.softmax(2 * jnp.log(p / p.sum()))
    assert covered(logarithms, np.float32([0, 1, 2]), [0, 0.2, 0.8]).max() < 1e-5
    assert covered(lambda x: jnp.minimum(jnp.exp(100 * x), 2), x, 2).max() == 0


@pytest.mark.sweep
def test_long_sums_of_like_terms():
    x, n = np.float32(np.linspace(0.1, 1, 20)), 100_000
    ids = np.arange(20 * n) % 20
    assert_covers(rounding(lambda x: jax.ops.segment_sum(x[ids], ids, 20))(x), n * np.float64(x))
    assert_covers(rounding(lambda x: jnp.bincount(ids, x[ids], length=20))(x), n * np.float64(x))
    assert_covers(rounding(jnp.dot)(np.tile(x, (n, 1)).T, jnp.ones(n)), n * np.float64(x))
    # A count in bfloat16 stops at 256.
    covered(lambda x: x.at[ids].add(1), jnp.zeros(20, jnp.bfloat16), n)


SHAPES, SHARES = np.float32(np.geomspace(1e-2, 1e4, 200)), np.float32(np.linspace(0.9, 0.999, 200))
SPECIAL = {
    "gammainc": (lax.igamma, special.gammainc, SHAPES, SHAPES),
    "gammaincc": (lax.igammac, special.gammaincc, SHAPES, SHAPES + 1),
    "betainc": (lambda x: lax.betainc(SHAPES, SHAPES, x), None, 0.5 + 0 * SHAPES),
    "gammaln": (lax.lgamma, special.gammaln, 2 * SHARES),
    "digamma": (lax.digamma, special.digamma, 1.5 * SHARES),
    "polygamma": (lambda x: lax.polygamma(9.0, x), lambda x: special.polygamma(9, x), SHARES),
    "erfc": (lax.erfc, special.erfc, 8 * SHARES),
    "erfinv": (lax.erf_inv, special.erfinv, SHARES**0.01),
    "sinh": (lax.sinh, np.sinh, 80 * SHARES),
    "a high power": (lambda x: x**365, lambda x: x**365, SHARES),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_functions_that_lose_more_than_a_rounding(name):
    f, exact, *xs = SPECIAL[name]
    value, error = map(np.float64, rounding(f)(*xs))
    true = abs(value - (exact(*map(np.float64, xs)) if exact else 0.5))
    assert np.mean(true <= error) >= 0.95 and np.median(error / abs(value)) < 1e-3


def test_it_composes():
    lanes = jax.jit(jax.vmap(rounding(growth)))(SMALL)
    assert_covers(lanes, EXPM1)
    with jax.checking_leaks():
        assert_covers(rounding(lambda x: lax.map(lambda x: growth(x)[None].sum(), x))(SMALL), EXPM1)
    f = lambda x: sum(rounding(lambda y: flat_rule("jvp")(y) + y * x)(x))
    assert jax.grad(f)(3.0) == 6
    assert_lowers_for_accelerators(lambda x: sum(rounding(growth)(x)), 1.0)


def test_pytrees_and_a_second_call():
    f = rounding(lambda p, *, n: {"y": growth(p["x"][:n]), "n": jnp.int32(n), "s": p["s"]})
    value, error = f({"x": SMALL, "s": "a"}, n=2)
    assert (value["n"], value["s"], error["n"], error["s"]) == (2, "a", None, None)
    with compilations() as seen:
        f({"x": 2 * SMALL, "s": "a"}, n=2)
    assert not seen


def test_the_lines_have_their_shares():
    def f(x):
        first = jnp.exp(x)
        second = jnp.exp(2 * x)
        return 3 * (first - 1) + (second - 1)

    found, start = cancellations(f)(SMALL), f.__code__.co_firstlineno
    assert [(c.file, c.line) for c in found] == [(__file__, start + 1), (__file__, start + 2)]
    np.testing.assert_allclose([c.share for c in found], [0.9, 0.1], atol=0.02)
    assert str(found).splitlines()[0].startswith(f"{__file__}:{start + 1}: ")
    # A small element that has lost its digits counts for more than a large one that has not.
    assert cancellations(lambda x: (1e9 * x, growth(x)))(SMALL)[0].line == LINE
    assert str(cancellations(jnp.negative)(SMALL)) == "no rounding errors"


def test_refusals():
    with pytest.raises(TypeError, match="function"):
        rounding(1.0)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(cancellations(growth))(1.0)
    with pytest.raises(fdiff.FdiffError, match="not finite"):
        cancellations(growth)(100.0)
    with pytest.raises(fdiff.NotDifferentiableError, match=r"cannot trace.*test_rounding_errors"):
        rounding(lambda x: x if x > 0 else -x)(1.0)
    host = lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), growth(x))
    with pytest.raises(fdiff.NotDifferentiableError, match="blackbox"):
        rounding(host)(1.0)
    with pytest.raises(fdiff.ConvergenceError):
        rounding(lambda p: fdiff.root(lambda x: x * x + p, 1.0))(1.0)


def test_a_large_integer_is_rounded_by_its_cast(float32):
    elapsed = fdiff.numerical.rounding(lambda t, t0: t.astype(float) - t0.astype(float))
    assert elapsed(jnp.int32(1_700_000_050), jnp.int32(1_700_000_000)).error >= 50
    assert elapsed(jnp.int32(1050), jnp.int32(1000)).error == 0


def test_two_numbers_that_overflowed_may_be_in_either_order(float32):
    larger = lambda x: jnp.where(jnp.exp(x[1]) > jnp.exp(x[0]), 1.0, 0.0)
    for f in larger, lambda x: 1.0 * jnp.argmax(jnp.exp(x)):
        value, error = rounding(f)(jnp.array([100.0, 101.0]))
        assert error >= abs(value - 1) > 0
