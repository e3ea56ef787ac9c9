"""What the operators say of code that leaves JAX, and how `differentiable` stands in for it."""

import math
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.integrate
from jax import lax
from jax.experimental import io_callback

import fdiff
from fdiff import NotDifferentiableError, NumericalFallbackWarning, differentiable


def host_sin(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), x, vmap_method="sequential")


def filled(x):
    a = np.zeros(1)
    a[0] = x
    return np.sin(a).sum()


SINES = {
    "math": lambda x: math.sin(x),
    "float": lambda x: jnp.sin(float(x)),
    "NumPy": lambda x: np.sin(x),
    "NumPy assignment": filled,
    "SciPy": lambda x: scipy.integrate.quad(math.cos, 0, x)[0],
    "mpmath": lambda x: mpmath.sin(x),
    "text": lambda x: math.sin(float(f"{x:.17g}")),
    "callback": host_sin,
}
HERE = r"test_fallback\.py:\d+"


@pytest.mark.parametrize("f", SINES.values(), ids=SINES)
def test_plain_operators_name_the_line_and_the_fix(f):
    for slope in (fdiff.D(f), fdiff.grad(f), jax.jit(fdiff.D(f)), jax.jit(fdiff.grad(f))):
        with pytest.raises(NotDifferentiableError, match=HERE + r"(?s:.*)fdiff\.blackbox"):
            slope(1.0)


OTHERS = {
    "item": lambda x: jnp.sin(x.item()),
    "branch": lambda x: jnp.sin(x) if x > 0 else 0.0,
    "type test": lambda x: math.sin(x if isinstance(x, float) else None),
}


@pytest.mark.parametrize("f", (SINES | OTHERS).values(), ids=SINES | OTHERS)
def test_the_fallback_warns_once_and_is_right(f):
    g = differentiable(f)
    with pytest.warns(NumericalFallbackWarning, match=HERE) as caught:
        slopes = fdiff.grad(g)(1.0), jax.jit(fdiff.D(g, order=2))(1.0)
    assert len(caught) == 1
    np.testing.assert_allclose(slopes, [math.cos(1), -math.sin(1)], rtol=1e-8)


@pytest.mark.parametrize("f", [SINES["math"], host_sin])
def test_the_fallback_can_be_forbidden(f):
    with pytest.raises(NotDifferentiableError, match=HERE + ".*numerical=False"):
        jax.grad(differentiable(f, numerical=False))(1.0)


def test_a_callback_is_found_in_loops_and_only_it_is_differenced():
    def f(sin):
        step = jax.jit(lambda s: (s[0] + 1, jax.vmap(sin)(s[1]) * abs(s[1])))
        return lambda v: lax.while_loop(lambda s: s[0] < 2, step, (0, v))[1].sum()

    v = np.array([0.5, 1.0])
    with pytest.warns(NumericalFallbackWarning, match="callback"):
        slopes = jax.grad(differentiable(f(host_sin)))(v)
    np.testing.assert_allclose(slopes, jax.jacfwd(f(jnp.sin))(v), rtol=1e-10)


def test_no_warning_for_a_callback_with_a_rule_or_for_a_plain_mistake():
    ruled = jax.custom_jvp(host_sin)
    ruled.defjvps(lambda dx, y, x: 7 * dx)
    with warnings.catch_warnings(action="error"):
        assert jax.grad(differentiable(ruled))(1.0) == 7
        with pytest.raises(AttributeError, match="misspelt"):
            jax.grad(differentiable(lambda x: x.misspelt))(1.0)


def test_a_failed_trace_leaves_the_arguments_as_they_were():
    def f(x, weights):
        weights *= 2
        return math.sin(x) * weights[0]

    with pytest.warns(NumericalFallbackWarning):
        assert jax.grad(differentiable(f))(0.0, np.ones(1)) == pytest.approx(2)


def test_an_untraceable_closure_over_a_perturbation_is_refused():
    with pytest.raises(NotDifferentiableError, match="closes over"):
        jax.grad(lambda p: differentiable(lambda x: math.sin(p * x))(1.0))(2.0)


def test_a_callback_that_returns_no_float_needs_no_differences():
    logged = []

    def f(x):
        io_callback(logged.append, None, x)
        return x * jax.pure_callback(lambda x: np.int32(x), np.int32(0), x)

    assert fdiff.grad(differentiable(f, numerical=False))(2.5) == 2
    jax.effects_barrier()
    assert logged == [2.5]


@pytest.mark.filterwarnings("ignore::fdiff.NumericalFallbackWarning")
def test_a_callback_that_closes_over_a_perturbation_is_refused():
    f = lambda p, x: jax.pure_callback(lambda x: np.asarray(p * x), np.float64(0), x)
    with pytest.raises(NotDifferentiableError, match="closes over"):
        jax.jit(jax.grad(differentiable(f)))(3.0, 2.0)


def test_a_special_function_in_an_operand_that_jax_refuses():
    f = lambda a, x=0.4: jax.scipy.special.betainc(a, 3.0, x)
    exact = lambda *orders: mpmath.diff(
        lambda a, x: mpmath.betainc(a, 3, 0, x, regularized=True), (2, 0.4), orders
    )
    with pytest.raises(NotDifferentiableError, match=r"test_fallback.py.*\n.*fdiff.differentiable"):
        fdiff.D(f)(2.0)
    with pytest.warns(NumericalFallbackWarning, match="test_fallback.py"):
        g = differentiable(f)
        assert fdiff.D(g)(2.0) == pytest.approx(-0.2408693761, abs=1e-10)
    slopes = jax.jit(jax.grad(lambda a: g(a).sum()))(np.full(2, 2.0))
    np.testing.assert_allclose(slopes, float(exact(1, 0)), rtol=1e-9)
    assert jax.grad(jax.grad(g, 1))(2.0, 0.4) == pytest.approx(float(exact(1, 1)), rel=1e-9)
    assert jax.hessian(g)(2.0) == pytest.approx(float(exact(2, 0)), rel=1e-7)
    strict = differentiable(f, numerical=False)
    assert jax.jit(jax.grad(strict, 1))(2.0, 0.4) == pytest.approx(float(exact(0, 1)), rel=1e-12)
    with pytest.raises(NotDifferentiableError, match="numerical=False"):
        jax.grad(strict)(2.0)


def test_the_second_derivative_of_the_incomplete_gamma_function():
    slope = jax.grad(lambda a: jax.scipy.special.gammainc(a, 1.5))
    with pytest.raises(NotDifferentiableError, match=r"fdiff.differentiable"):
        fdiff.D(slope)(2.0)
    with pytest.warns(NumericalFallbackWarning):
        found = fdiff.D(differentiable(slope))(2.0)
    exact = mpmath.diff(lambda a: mpmath.gammainc(a, 0, 1.5, regularized=True), 2, 2)
    assert found == pytest.approx(float(exact), rel=1e-8)
