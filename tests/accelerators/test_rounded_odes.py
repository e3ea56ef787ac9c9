"""Integrations whose matrix products round as an accelerator's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import fdiff
from fdiff import ConvergenceError, NotDifferentiableError, odeint, odeint_until

_random = np.random.default_rng(0)
W, V, Y0 = (np.float32(_random.normal(size=s) / s[-1] ** 0.5) for s in [(16, 4), (4, 16), (4,)])
SPIN = np.float32([[-0.1, 1.1], [-0.9, -0.2]])
START = np.float32([1, 0.3])
coarse = lambda x: x.astype(jnp.bfloat16).astype(x.dtype)


def _neural(scale, act=jnp.tanh, product=jnp.matmul, **options):
    field = lambda y, t: product(V, act(scale * product(W, y)))
    ys, info = odeint(field, Y0, [0, 2], full_output=True, **options)
    return ys[-1], info.steps


def _by_scipy(act=np.tanh):
    """The end of `_neural` at scale 1, and its slope in the scale."""

    def end(scale):
        field = lambda t, y: V @ act(scale * (W @ y))
        return solve_ivp(field, (0, 2), Y0.astype(float), rtol=1e-11, atol=1e-12).y[:, -1]

    return end(1.0), (end(1.0001) - end(0.9999)) / 0.0002


def _assert_near(got, expected, share):
    assert_allclose(got, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize(
    ("rounded", "method"), [("tf32", "explicit"), ("bfloat16", "stiff")], indirect=["rounded"]
)
@pytest.mark.sweep
def test_defaults_take_the_steps_of_true_float32(rounded, method):
    run = lambda scale, **options: _neural(scale, method=method, **options)
    exact = lambda a, b: jnp.matmul(a, b, precision="highest")
    scales, (end, slope) = np.float32([1, 2]), _by_scipy()
    ends, steps = jax.vmap(run)(scales)
    assert_array_equal(
        steps, jax.vmap(lambda s: run(s, product=exact, precision="default"))(scales)[1]
    )
    assert steps[0] < 30
    _assert_near(ends[0], end, 1e-4)
    for mode in (jax.jacfwd, jax.jacrev):
        _assert_near(mode(lambda s: run(s)[0])(1.0), slope, 1e-4)


@pytest.mark.parametrize(
    ("rounded", "method"), [("tf32", "stiff"), ("bfloat16", "explicit")], indirect=["rounded"]
)
@pytest.mark.sweep
def test_the_devices_precision_gives_what_it_allows(rounded, method):
    # A derivative may take four times max_steps, so this bounds its steps too.
    run = lambda scale: _neural(scale, method=method, precision="default", max_steps=40)
    end, slope = _by_scipy()
    _assert_near(run(1.0)[0], end, 2 * rounded)
    for mode in (jax.jacfwd, jax.jacrev):
        _assert_near(mode(lambda s: run(s)[0])(1.0), slope, 4 * rounded)


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_a_cast_sets_the_tolerances_at_any_size(size):
    ys = odeint(lambda y, t: SPIN @ coarse(y), size * START.astype(float), [0, 5], max_steps=50)
    _assert_near(ys[-1], size * expm(5.0 * SPIN) @ START, 2 * 2.0**-7)


def test_a_small_derivative_keeps_its_digits_under_coarse_tolerances(float32):
    field = lambda p: lambda y, t: 1 - coarse(y) + 3e-3 * p * jnp.sin(9 * t)
    slope = jax.jacfwd(lambda p: odeint(field(p), 1.0, [0, 20])[-1])(0.0)
    expected = 3e-3 * (np.sin(180) - 9 * np.cos(180) + 9 * np.exp(-20)) / 82
    assert_allclose(slope, expected, rtol=4 * 2.0**-7)


def test_a_given_tolerance_binds_and_its_failure_names_the_precision(float32):
    field = lambda y, t: SPIN @ coarse(y)
    with pytest.raises(ConvergenceError, match=r"may be precision.* 7\.8e-03"):
        odeint(field, START, [0, 5], rtol=1e-6, max_steps=200)
    with pytest.raises(ConvergenceError) as caught:
        odeint(field, START, [0, 5000], max_steps=200)
    assert "precision" not in str(caught.value)


@pytest.mark.sweep
def test_rounding_is_no_jump_but_a_jump_still_is(float32):
    product = lambda a, b: a @ coarse(b)
    slope = lambda act: jax.grad(lambda s: _neural(s, act, product)[0].sum())(1.0)
    expected = _by_scipy(lambda x: np.where(x > 0, x, 0.01 * x))[1]
    assert_allclose(
        slope(jax.nn.leaky_relu), expected.sum(), atol=4 * 2.0**-7 * abs(expected).sum()
    )
    field = lambda y, t: coarse(y) * jnp.where(y > 2, 1.2, 1)
    slope = jax.grad(lambda y: odeint(field, y, [0, 1])[-1])(1.0)
    assert_allclose(slope, 1.2 * 2 * np.exp(1.2 * (1 - np.log(2))), rtol=4 * 2.0**-7)
    hidden = lambda y, t: coarse(y) * (1 + 0.2 * jnp.argsort(jnp.stack([y, 2]))[0])
    with pytest.raises(NotDifferentiableError, match="f jumps"):
        jax.grad(lambda y: odeint(hidden, y, [0, 1])[-1])(1.0)


@pytest.mark.parametrize(
    ("rounded", "precision"), [("bfloat16", "highest"), ("tf32", "default")], indirect=["rounded"]
)
@pytest.mark.sweep
def test_an_event_with_products(rounded, precision):
    def time(level):
        field, event = lambda y, t: -jnp.eye(2) @ y, lambda y, t: START @ y - level
        return odeint_until(field, START, 0, event, t_max=9, precision=precision, max_steps=60)[0]

    share = 1e-4 if precision == "highest" else 4 * rounded
    assert_allclose(fdiff.value_and_grad(time)(0.3), (np.log(1.09 / 0.3), -1 / 0.3), rtol=share)


def test_a_backward_rule_runs_at_full_precision(rounded):
    spin = jax.custom_vjp(lambda y: SPIN @ y)
    spin.defvjp(lambda y: (SPIN @ y, None), lambda _, ct: (ct @ SPIN,))
    slope = jax.grad(lambda y: odeint(lambda y, t: spin(y), y, [0, 2], max_steps=30)[-1, 0])(START)
    _assert_near(slope, expm(2.0 * SPIN)[0], 1e-4)


def test_a_repeated_call_compiles_nothing(caplog, float32):
    call = lambda k: odeint(lambda y, t: k * SPIN @ y, START, [0, 1], precision="default")
    call(1.0)
    with jax.log_compiles():
        call(2.0)
    assert "Compiling" not in caplog.text


def test_other_precisions_are_refused():
    with pytest.raises(ValueError, match="odeint: precision must be"):
        odeint(lambda y, t: y, 1.0, [0, 1], precision="high")
