"""Estimates of rounding, beside the errors that float32 really makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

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


@pytest.mark.every_case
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
