"""`blackbox` under JAX's transforms."""

import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax

import fdiff
from fdiff import blackbox
from tests.support import derivative, is_loud, mode_mixes

BESSEL = [0.1241247769331, -2.3849527536226, -2.7622580623388, 20.327085511101]
V = np.array([0.3, 1.2, 2.0])


def bessel(x):
    return x * blackbox(scipy.special.j0)(x * x)


def field(m):
    return lambda v, k: {"a": m.sin(v[0] * v[1]) * k**2, "b": m.exp(v * k) / v[2]}


def assert_close(found, expected, atol):
    check = lambda a, b: np.testing.assert_allclose(a, b, rtol=atol, atol=atol)
    jax.tree.map(check, found, expected)


def counted(f, calls):
    return lambda *args: calls.append(args) or f(*args)


@pytest.mark.parametrize("modes", [m for order in range(4) for m in mode_mixes(order)])
def test_every_mix_of_modes_to_third_order(modes):
    found = jax.jit(derivative(bessel, modes))(1.5)
    assert found == pytest.approx(BESSEL[len(modes)], rel=1e-8)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_eagerly(mode):
    assert fdiff.D(bessel, order=2, mode=mode)(1.5) == pytest.approx(BESSEL[2], rel=1e-8)


def test_a_high_order_of_d_and_the_limit():
    assert fdiff.D(blackbox(math.exp), order=5)(1.0) == pytest.approx(math.e, rel=1e-6)
    with pytest.raises(fdiff.NotDifferentiableError, match="more than 6"):
        jax.eval_shape(derivative(blackbox(math.exp), "f" * 7), 1.0)


@pytest.mark.parametrize("modes", ["f", "r", "fr", "rf", "rfr"])
def test_pytrees_and_general_directions(modes):
    mixed = lambda f: jax.jit(derivative(lambda v: f(v * v[::-1], v[0]), modes))(V)
    assert_close(mixed(blackbox(field(np))), mixed(field(jnp)), 1e-8)


@pytest.mark.parametrize("modes", ["fr", "rr"])
def test_inside_scan_and_vmap(modes):
    def run(sin):
        twice = lambda x: lax.scan(lambda c, _: (sin(c) * x, None), x, length=2)[0]
        return jax.vmap(derivative(twice, modes))(V)

    assert_close(run(blackbox(math.sin)), run(jnp.sin), 1e-9)


def test_lanes_that_share_an_argument_and_empty_lanes():
    with ThreadPoolExecutor(2) as pool:
        power = blackbox(math.pow, workers=pool)
        total = lambda p: jax.vmap(power, (0, None))(V, p).sum()
        assert jax.grad(total)(2.0) == pytest.approx((V**2 * np.log(V)).sum(), rel=1e-10)
        assert jax.vmap(jax.grad(power), (0, None))(V[:0], 2.0).shape == (0,)


def test_float32(float32):
    slopes = [jax.jit(derivative(bessel, modes))(1.5) for modes in ("r", "fr", "ffr")]
    assert all(slope.dtype == np.float32 for slope in slopes)
    np.testing.assert_allclose(slopes, BESSEL[1:], rtol=2e-3)
    assert slopes[0] == pytest.approx(BESSEL[1], rel=1e-5)


def test_only_what_is_differentiated_is_perturbed_and_the_rest_arrives_unchanged():
    calls, marker = [], object()

    def f(x, data, n, name, thing, index):
        calls.append((data.tolist(), n, name, thing, int(index)))
        data *= 2
        return x**n * data[index], np.int32(n)

    box = blackbox(f, result=(0.0, np.int32(0)))
    slope = jax.jit(jax.grad(lambda x, data, i: box(x, data, 3, "a", marker, i)[0]))(2.0, V, 1)
    assert slope == pytest.approx(12 * 2.4)
    assert all(call == (V.tolist(), 3, "a", marker, 1) and type(call[1]) is int for call in calls)


def test_a_directional_derivative_costs_the_same_at_any_size():
    def cost(n):
        calls, (x, v) = [], np.random.default_rng(0).normal(size=(2, n))
        slope = jax.jvp(blackbox(counted(lambda x: np.sin(x) @ v, calls)), (x,), (v,))[1]
        assert slope == pytest.approx(np.cos(x) @ v**2, rel=1e-10)
        return len(calls)

    assert cost(3000) <= cost(3) <= 30


def test_a_direction_across_scales_and_out_of_a_corner():
    f = blackbox(lambda v: 1e-8 * math.log(v[0]) + (v[1] - 1e8))
    assert jax.jvp(f, (np.array([1e-8, 1e8]),), (np.ones(2),))[1] == pytest.approx(2, rel=1e-8)
    calls = []
    g = blackbox(counted(lambda v: math.exp(v[0] + 3 * v[1]), calls), bounds=[(0, None)])
    assert jax.jvp(g, (np.zeros(2),), (np.array([1.0, -1]),))[1] == pytest.approx(-2, rel=1e-9)
    assert np.isnan(g(np.array([-1.0, 0.0])))
    assert np.min(calls) >= 0


def test_a_known_jacobian_is_used_and_differenced_for_higher_orders():
    calls = []
    f = lambda m: lambda v, k: m.array([v[0] * v[1] * k, m.sin(v[2])])
    blocks = lambda v, k: (
        np.array([[v[1] * k, v[0] * k, 0], [0, 0, np.cos(v[2])]]),
        np.array([v[0] * v[1], 0]),
    )
    matrix = lambda v, k: np.column_stack(blocks(v, k))
    for known, modes in [(blocks, "f"), (matrix, "r"), (blocks, "fr"), (matrix, "rf")]:
        box = blackbox(counted(f(np), calls), result=np.zeros(2), jacobian=known)
        run = lambda g, modes=modes: jax.jit(derivative(lambda v: g(v, v[1]), modes))(V)
        assert_close(run(box), run(f(jnp)), 1e-15 if len(modes) == 1 else 1e-10)
    assert all((v == V).all() for v, _ in calls)
    with pytest.raises(TypeError, match=r"jacobian must return one matrix of shape \(3, 3\)"):
        jax.jacrev(blackbox(np.sin, jacobian=np.cos))(V)


def test_shapes_are_probed_once_and_not_at_all_if_given():
    calls = []
    box = blackbox(counted(scipy.linalg.cholesky, calls))
    for _ in range(2):
        assert jax.eval_shape(lambda a: box(a), np.eye(3)).shape == (3, 3)
    jax.eval_shape(blackbox(counted(np.sin, calls), result=V), V)
    assert len(calls) == 1
    with pytest.raises(ValueError, match="Pass result="):
        jax.eval_shape(blackbox(lambda x: math.log(x - 100)), 200.0)
    with pytest.raises(TypeError, match="same structure and shapes"):
        blackbox(np.sin, result=0.0)(V)


def test_jax_inside_the_function_and_a_changed_global():
    gain = [2.0]
    box = blackbox(lambda x: gain[0] * float(jnp.sin(x)))
    slope = jax.jit(jax.grad(box))
    assert slope(0.0) == pytest.approx(2)
    gain[0] = 5.0
    assert slope(0.0) == pytest.approx(5)


def test_an_exception_keeps_its_message_unless_it_stands_for_nan():
    def fragile(x):
        if x > 1:
            raise KeyError("the mesh folded")
        return x * x

    with pytest.raises(KeyError, match="the mesh folded"):
        jax.grad(blackbox(fragile))(2.0)
    with pytest.raises(KeyError, match="the mesh folded"):
        fdiff.checked(jax.jit(blackbox(fragile)))(2.0)
    with pytest.raises(fdiff.ConvergenceError, match="the mesh folded"):
        fdiff.root(lambda x: blackbox(fragile)(x) - 9, 2.0)
    box = blackbox(fragile, nan_on=KeyError)
    assert np.isnan(box(2.0))
    found = jax.vmap(jax.value_and_grad(box))(np.array([0.5, 1.0, 2.0]))
    assert_close(found, (np.array([0.25, 1, np.nan]), np.array([1, 2, np.nan])), 1e-9)


@pytest.mark.parametrize("result", [None, 0.0])
@pytest.mark.parametrize("sin", [math.sin, jnp.sin])
def test_a_closed_over_perturbation_is_refused(sin, result):
    f = lambda p: blackbox(lambda x: sin(p * x), result=result)(1.0)
    for slope in (fdiff.D(f), jax.grad(f), jax.jit(jax.grad(lambda p: p * f(p)))):
        with pytest.raises(Exception, match="closes over"):
            slope(2.0).block_until_ready()


class Model:
    def __init__(self, p):
        self.parameters = {"p": p}

    def __call__(self, x):
        return self.parameters["p"] * x


@pytest.mark.parametrize("close", [Model, lambda p: lambda x: p * x])
def test_a_closure_is_refused_though_no_derivative_needs_the_call(close):
    f = lambda p, x: blackbox(close(p), result=0.0)(x)
    for slope in (jax.grad(f), lambda p, _: jax.grad(f)(p, 1.0)):
        with pytest.raises(fdiff.NotDifferentiableError, match=r"test_blackbox.py:\d+ closes over"):
            jax.jit(slope)(2.0, 1.0)


def test_a_closure_may_read_the_shape_of_a_tracer_but_not_unwrap_it():
    f = lambda v: blackbox(lambda x: x.sum() / len(v), result=0.0)(v)
    assert_close(jax.jit(jax.grad(f))(V), np.full(3, 1 / 3), 1e-10)
    with pytest.raises(fdiff.NotDifferentiableError, match="closes over"):
        jax.grad(lambda p: blackbox(lambda x: p.item() * x)(1.0))(2.0)


@pytest.mark.parametrize("jacobian", [None, lambda x: (np.nan, np.cos(x))])
def test_reverse_mode_leaves_out_a_result_that_nothing_reads(jacobian):
    box = blackbox(lambda x: (np.floor(x), np.sin(x)), jacobian=jacobian)
    slope = jax.grad(lambda x: box(x)[1])
    assert slope(1.0) == pytest.approx(math.cos(1), rel=1e-10)
    assert jax.jit(jax.grad(slope))(1.0) == pytest.approx(-math.sin(1), rel=1e-8)


def test_a_jump_is_loud_and_checked_names_it():
    slope = jax.grad(blackbox(np.floor))
    assert is_loud(lambda: slope(2.0)) and is_loud(lambda: jax.jit(slope)(2.0))
    with pytest.raises(fdiff.NotDifferentiableError, match=r"floor at .*test_blackbox.py"):
        fdiff.checked(jax.jit(slope))(2.0)
    with pytest.raises(fdiff.NotDifferentiableError, match="number 1 in the flattened result"):
        fdiff.D(blackbox(lambda x: (x, np.floor(x))))(2.0)


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda: blackbox(None), TypeError, "f must"),
        (lambda: blackbox(abs, jacobian=1.0), TypeError, "jacobian"),
        (lambda: blackbox(abs, nan_on=[ValueError()]), TypeError, "nan_on"),
        (lambda: blackbox(abs, result="float"), TypeError, "result"),
        (lambda: blackbox(str)(1.0), TypeError, "numbers and arrays"),
        (lambda: fdiff.D(blackbox(abs))(1j), fdiff.NotDifferentiableError, "complex"),
    ],
)
def test_bad_arguments_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
