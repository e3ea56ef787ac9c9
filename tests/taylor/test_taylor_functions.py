"""Series of JAX's primitives, control flow and custom rules, against mpmath and nested jvp."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from fdiff import D, NotDifferentiableError, grad, taylor
from fdiff._jaxpr.walker import equations
from tests.support import assert_lowers_for_accelerators, compilations, derivative


def series(f, order, x):
    return np.array(taylor(f, order)(x, 1))


def exact(f, order, x):
    with mp.workdps(30):
        return np.array([complex(c) for c in mp.taylor(f, x, order)])


def by_nesting(f, order, x, mode="f"):
    terms = lambda x: [derivative(f, mode * k)(x) / math.factorial(k) for k in range(order + 1)]
    return np.array(jax.jit(terms)(x))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)


def bump(x):
    return jnp.exp(jnp.sin(x)) / (1 + x * x)


@pytest.mark.parametrize(("order", "value"), [(10, 754733.5194487371), (20, -1.518440253294828e17)])
def test_derivatives_of_high_order(order, value):
    assert D(bump, order=order)(0.5) == pytest.approx(value, rel=1e-12)


NAMES = "sqrt cbrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh"
FUNCTIONS = [(getattr(jnp, name), getattr(mp, name)) for name in NAMES.split()] + [
    (lax.rsqrt, lambda x: x**-0.5),
    (jnp.exp2, lambda x: 2**x),
    (special.erf, mp.erf),
    (jax.nn.sigmoid, mp.sigmoid),
    (jax.nn.softplus, lambda x: mp.log1p(mp.exp(x))),
    (lambda x: jnp.atan2(x, -x * x), lambda x: mp.atan2(x, -x * x)),
    (lambda x: abs(-x) * jnp.maximum(x, 0) * jnp.minimum(x, 0.1), lambda x: 0.1 * x * x),
    (lambda x: x**-3 + x**0 + x**2.5 + x**-1.5 + x**0.3 + x**x + 3**x,) * 2,
]


# Up to order 12 the recurrences are written out, and beyond it they are loops.
both_forms = pytest.mark.parametrize("order", [7, 13])


@both_forms
def test_elementary_functions(order):
    inner = lambda x: x * x + x / 4
    ours = series(lambda x: jnp.stack([f(inner(x)) for f, _ in FUNCTIONS]), order, 0.5)
    for column, (_, f) in zip(ours.T, FUNCTIONS):
        assert_close(column, exact(lambda x, f=f: f(inner(x)), order, 0.5))


@both_forms
def test_polynomials_of_low_degree_meet_every_kind_of_rule(order):
    def f(x, xp):
        square = 1 + x * x
        return xp.cos(square**2) / square + xp.exp(-(x**3)) * xp.tanh(2 * x) + square**-2 + x

    assert_close(series(lambda x: f(x, jnp), order, 0.4), exact(lambda x: f(x, mp), order, 0.4))


def test_whole_float_powers_at_and_near_zero():
    cube = [0, 0, 0, 1, 0, -1 / 2]
    assert_close(series(lambda x: jnp.sin(x) ** 3.0, 5, 0), cube)
    traced = jax.jit(lambda x, r: taylor(lambda x: jnp.sin(x) ** r, 5)(x, 1))
    assert_close(traced(0.0, 3.0), cube)
    assert_close(traced(-1e-9, 3.0), exact(lambda x: mp.sin(x) ** 3, 5, -1e-9))
    # The coefficients that exist are right, and the others are loud.
    fractional = np.array(traced(0.0, 2.5))
    assert (fractional[:3] == 0).all() and not np.isfinite(fractional[3:]).any()


def test_large_powers_with_a_long_step(float32):
    exponents, x = np.array([360, 30.5, -360]), np.array([1.01, 0.5, 1.01])
    found = taylor(lambda t: (x + t) ** exponents, 2)(0, 16)
    slope = 16 * exponents * x ** (exponents - 1)
    np.testing.assert_allclose(found[1:], [slope, 8 * slope * (exponents - 1) / x], rtol=1e-4)


def test_the_series_of_a_whole_power_has_a_derivative_at_zero():
    top = lambda x: taylor(lambda x: x ** np.array([3.0]), 3)(x, 1)[3][0]
    assert jax.jit(D(top))(0.0) == 0


def test_complex_values():
    ours = taylor(lambda z: jnp.exp(z) * abs(z), 4)(1 + 1j, 1j)
    assert_close(ours, exact(lambda t: mp.exp(z := 1 + 1j + 1j * t) * abs(z), 4, 0))


@both_forms
@pytest.mark.sweep
def test_linear_algebra(order):
    a, b = np.array([[3.0, 1.0], [1.0, 4.0]]), np.array([[1.0, 0.5], [0.5, -1.0]])

    def f(x):
        m = a + x * b
        solved, factor = jnp.linalg.solve(m @ m, m[0]), jnp.linalg.cholesky(m)
        return solved[1] + factor[1, 1] + jnp.linalg.slogdet(m)[1] + jnp.trace(m)

    def reference(x):
        m = mp.matrix(a) + x * mp.matrix(b)
        return (m**-1)[1, 0] + mp.cholesky(m)[1, 1] + mp.log(mp.det(m)) + 7

    assert_close(series(f, order, 0.5), exact(reference, order, 0.5))


def test_large_arrays_and_indexing():
    x = np.linspace(0, 1, 3000)
    c = taylor(lambda v: (v * v[::-1] * v[np.array([7])]).at[0].set(2.0), 4)(x, np.ones(3000))
    assert_close(np.array(c)[:, 5], [*np.poly([-x[5], -x[-6], -x[7]])[::-1], 0])
    assert [term[0] for term in c] == [2, 0, 0, 0, 0]


@both_forms
def test_control_flow_keeps_constants_constant(order):
    def f(x):
        # A series of zeros would turn these roots of 0 into NaN.
        step = lambda c, t: ((c[0] * x + jnp.sqrt(c[1]) + jnp.sqrt(t), c[1]), c[0])
        scanned = lax.scan(step, (1.0, 0.0), jnp.array([0.0, 1.0, 4.0]))[1][-1]
        power = lambda p: lax.while_loop(lambda y: y < 9, lambda y: y * p, 1.0)
        looped = jax.vmap(power)(x + jnp.array([0.0, 2.0])).sum()
        chosen = lax.cond(x > 0, lambda: jax.checkpoint(lambda x: 1 / x)(x), lambda: 1.0)
        return scanned + looped + chosen + jnp.where(x < 0, jnp.sqrt(-x), 0)

    expected = lambda x: x * x + 1 + x**4 + (x + 2) ** 2 + 1 / x
    assert_close(series(f, order, 2.0), exact(expected, order, 2))


def doubled_slope(kind, calls_itself):
    f = getattr(jax, f"custom_{kind}")(lambda x: jnp.sin(x))
    value = f if calls_itself else jnp.sin
    if kind == "jvp":
        f.defjvp(lambda x, dx: (y := value(*x), 2 * y * dx[0]))
    else:
        f.defvjp(lambda x: (y := value(x), y), lambda y, g: (2 * y * g,))
    return f


@pytest.mark.parametrize("calls_itself", [True, False])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_rules_give_what_nesting_gives(kind, calls_itself):
    g = doubled_slope(kind, calls_itself)
    f = lambda x: g(x * x) ** 3 * lax.stop_gradient(x)
    assert_close(series(f, 3, 0.7), by_nesting(f, 3, 0.7, "f" if kind == "jvp" else "r"))


def test_ties_break_as_in_jax():
    f = lambda x: jnp.maximum(x * x, x) + jax.nn.relu(x - 1) * x + abs(x - 1) ** 3
    assert_close(series(f, 3, 1.0), by_nesting(f, 3, 1.0))


def test_a_backward_rule_that_is_not_linear_is_left_to_reverse_mode():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e6, 1e6),))
    with pytest.raises(NotDifferentiableError, match=r"test_taylor_functions.py.*not linear"):
        taylor(lambda x: clipped(x) ** 5, 2)(1, 1)
    assert D(lambda x: clipped(x) ** 5, order=5, mode="reverse")(1) == 120


def test_the_program_grows_no_faster_than_the_order():
    def f(x):
        v = jax.vmap(jax.nn.softplus)(jnp.stack([x, bump(x)]))
        return jax.nn.relu(jnp.logaddexp(*v)) + special.erf(x) + special.logsumexp(v)

    size = lambda n: len(list(equations(jax.make_jaxpr(D(f, order=n))(0.5).jaxpr)))
    assert size(32) <= 2 * size(16)


def test_a_long_chain_is_cut_so_that_xla_can_fuse_it():
    f = lambda x, xp: reduce(lambda y, _: xp.sin(y), range(7), x)
    code = jax.make_jaxpr(lambda x: taylor(lambda x: f(x, jnp), 12)(x, 1.0))(0.5)
    assert sum(eqn.primitive.name == "optimization_barrier" for eqn in code.eqns) == 2 * 12
    assert_close(series(lambda x: f(x, jnp), 6, 0.5), exact(lambda x: f(x, mp), 6, 0.5))


def test_nesting_with_other_operators_keeps_perturbations_apart():
    third = lambda p: taylor(lambda x: jnp.exp(p * x), 3)(p, p)[3]
    closed_form = lambda p: jnp.exp(p * p) * p**6 / 6
    ours, theirs = (jax.jit(derivative(f, "fr"))(0.5) for f in (third, closed_form))
    assert_close(ours, theirs)
    outer = lambda x: x * taylor(lambda y: x * y * y, 2)(x, 1)[1] + grad(lambda y: x * y**3)(x)
    assert_close(series(outer, 4, 0), [0, 0, 0, 5, 0])


def test_pytrees_and_fixed_leaves():
    f = lambda p: {"y": p["x"] ** p["n"] * p["k"], "n": jnp.int32(p["n"]), "s": p["s"], "c": 1.0}
    point, direction = {"x": 1, "n": 2, "k": 3.0, "s": "a"}, {"x": 2} | dict.fromkeys("nks")
    c0, c1, c2 = taylor(f, 2)(point, direction)
    assert c0 == {"y": 3, "n": 2, "s": "a", "c": 1}
    assert c1 == c2 == {"y": 12, "n": None, "s": None, "c": 0}
    assert taylor(f, 0)(point, direction) == [c0]


def test_float32_where_the_factorial_overflows(float32):
    value = D(jnp.exp, order=60)(1)
    assert value.dtype == np.float32 and value == pytest.approx(math.e, rel=1e-5)


def test_a_new_closure_compiles_nothing():
    sixth = lambda k: float(D(lambda x: jnp.exp(k * x), order=6)(0.0))
    sixth(1.5)
    with compilations() as seen:
        assert sixth(2.0) == pytest.approx(64)
    assert not seen


def test_it_lowers_for_accelerators():
    assert_lowers_for_accelerators(D(bump, order=6), 0.5)


def test_refusals():
    with pytest.raises(NotDifferentiableError, match=r"taylor cannot trace.*test_taylor_functions"):
        taylor(lambda x: x if x > 0 else -x, 2)(1, 1)
    with pytest.raises(ValueError, match="order"):
        taylor(abs, 1001)
    with pytest.raises(TypeError, match="shape"):
        taylor(abs, 2)(np.ones(2), 1)
