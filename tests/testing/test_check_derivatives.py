import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fdiff.testing import check_derivatives


def with_outcome(report, outcome):
    return {row.name for row in report if row.outcome == outcome}


def sine_with_vjp(slope):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (slope(x) * dy,))
    return sine


def sine_with_jvp(slope):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda xs, dxs: (sine(*xs), slope(*xs) * dxs[0]))
    return sine


def test_a_wrong_custom_vjp(float32):
    report = check_derivatives(sine_with_vjp(lambda x: 1.01 * jnp.cos(x)), 1.0, order=1)
    assert with_outcome(report, "wrong") == {"reverse"} and not report


def test_a_rule_that_ignores_its_cotangent_at_a_tiny_argument(float32):
    exp = jax.custom_vjp(lambda x: jnp.exp(x))
    exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, dy: (y,))
    failure = check_derivatives(exp, 1e-20, order=1).failures[0]
    assert failure.name == "reverse" and float(failure.expected) == pytest.approx(1, rel=1e-3)


def test_a_refused_mode_is_reported_and_passes():
    report = check_derivatives(sine_with_vjp(jnp.cos), 1.0)
    assert report
    assert "forward" in with_outcome(report, "refused")
    assert "reverse over reverse" in with_outcome(report, "ok")


def test_refusing_every_mode_does_not_pass():
    f = lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x)
    report = check_derivatives(f, jnp.array(1.0))
    assert not report and with_outcome(report, "refused") == {"forward", "reverse"}


def test_a_rule_that_is_right_at_first_order_only():
    report = check_derivatives(sine_with_jvp(lambda x: lax.stop_gradient(jnp.cos(x))), 1.0)
    assert with_outcome(report, "ok") == {"value", "forward", "reverse"}
    assert len(with_outcome(report, "wrong")) == 4


def test_a_stray_stop_gradient_on_a_small_term_is_located():
    f = lambda p: 1e3 * jnp.sum(p["w"] ** 2) + 1e-2 * lax.stop_gradient(p["b"])
    report = check_derivatives(f, {"w": jnp.linspace(1, 2, 20), "b": 1.0}, order=1)
    assert not report and "args[0]['b']" in report.failures[0].note


def test_a_derivative_that_changes_under_jit():
    def f(x):
        try:
            bool(x > 0)
        except jax.errors.TracerBoolConversionError:
            return x * lax.stop_gradient(x)
        return x * x

    failures = check_derivatives(f, 1.5, order=1).failures
    assert {(row.name, row.backend) for row in failures} == {("forward", "jit"), ("reverse", "jit")}


@pytest.mark.parametrize(("f", "x"), [(jnp.abs, 0.0), (jnp.sqrt, 0.0), (jnp.floor, 1.0)])
def test_a_point_without_a_derivative_does_not_pass(f, x):
    assert not check_derivatives(f, x, order=1)


@pytest.mark.parametrize(
    ("f", "args", "order"),
    [
        (lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1, (0.7,), 2),
        (lambda x: 1e4 + jnp.sin(50 * x), (1,), 2),
        (jnp.log, (1e-4,), 2),
        (lambda x: x * x if x > 0 else -x, (2.0,), 1),
        (lambda z: z * jnp.conj(z) ** 2, (1 + 2j,), 1),
        (
            lambda w, n: (jnp.tanh(w @ w) ** n, "label"),
            (np.linspace(-1, 1, 16).reshape(4, 4), 2),
            1,
        ),
    ],
)
def test_no_false_alarms_in_float32(f, args, order, float32):
    assert check_derivatives(f, *args, order=order)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: check_derivatives(jnp.sin, 1.0, order=0), ValueError, "order"),
        (lambda: check_derivatives(lambda x: x > 0, 1.0), TypeError, "result"),
        (lambda: check_derivatives(lambda s: 1.0, "a"), TypeError, "arguments"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
