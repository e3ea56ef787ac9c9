"""`while_loop`: its derivatives in every mode, its lanes, its state and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import fdiff
from fdiff import while_loop
from fdiff._loop import counted
from tests.support import assert_lowers_for_accelerators, compilations, derivative, mode_mixes


def power(p):
    """p**7 near 2."""
    return while_loop(lambda x: x < 100, lambda x: p * x, 1.0)


def repeated(n, body, x):
    return while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, body(s[1])), (0, x))[1]


def scanned(n, body, x):
    """`repeated` by JAX's own means, as an oracle."""
    return lax.fori_loop(0, n, lambda _, x: body(x), x)


def assert_agrees_with_scan(f, x, modes):
    found = jax.jit(derivative(lambda x: f(repeated, x), modes))(x)
    expected = jax.jit(derivative(lambda x: f(scanned, x), modes))(x)
    assert_allclose(found, expected, rtol=1e-11, atol=1e-13, equal_nan=False)


@pytest.mark.parametrize("modes", [mix for order in range(4) for mix in mode_mixes(order)])
def test_power_in_every_mix(modes):
    assert jax.jit(derivative(power, modes))(2.0) == [128, 448, 1344, 3360][len(modes)]


def test_eager_derivatives_compile_once():
    second = derivative(power, "fr")
    assert second(2.0) == 1344
    with compilations() as seen:
        assert second(3.0) == 20 * 3**3
    assert not seen


@pytest.mark.parametrize("modes", ["fr", "rr", "rrr"])
def test_coupled_state_and_parameters(modes):
    def f(repeat, v):
        body = lambda s: (jnp.sin(s[0] * v[0]) + s[1].sum(), jnp.tanh(s[1] * s[0] + v))
        x, y = repeat(4, body, (v[1] ** 2, jnp.ones(2)))
        return x * y[0]

    assert_agrees_with_scan(f, jnp.array([0.3, -0.7]), modes)


@pytest.mark.parametrize("modes", ["r", "rr"])
def test_loop_in_a_loop_with_changing_lengths(modes):
    # p**1 * p**2 * p**3
    outer = lambda p, s: (s[0] + 1, repeated(s[0], lambda x: p * x, s[1]))
    f = lambda p: while_loop(lambda s: s[0] < 4, lambda s: outer(p, s), (1, 1.0))[1]
    assert jax.jit(derivative(f, modes))(2.0) == {"r": 6 * 2**5, "rr": 30 * 2**4}[modes]


@pytest.mark.parametrize("modes", ["fr", "rr"])
def test_inside_scan(modes):
    def f(repeat, p):
        step = lambda c, _: (repeat(3, lambda x: jnp.sin(p * x), c), None)
        return lax.scan(step, p, length=2)[0]

    assert_agrees_with_scan(f, 1.3, modes)


def test_gradient_taken_inside_the_body():
    # Each step multiplies x by 7 p**6.
    f = lambda p: repeated(2, lambda x: jax.grad(lambda q: x * power(q))(p), 1.0)
    assert jax.jit(jax.grad(f))(2.0) == 49 * 12 * 2**11


@pytest.mark.parametrize("mode", "fr")
def test_lanes_have_their_own_counts(mode):
    ps = jnp.array([2.0, 11.0, 200.0])
    assert_allclose(jax.jit(jax.vmap(derivative(power, mode)))(ps), [448, 22, 1])


@pytest.mark.parametrize("modes", ["f", "r", "rr"])
def test_finished_lanes_leak_nothing(modes):
    lane = lambda p, x: while_loop(lambda x: x > 0, lambda x: p * jnp.sqrt(x) - 1, x)
    total = lambda v: jax.vmap(lane, (None, 0))(v[0], v[1:]).sum()
    unrolled = lambda v: v[1] + (step := lambda x: v[0] * x**0.5 - 1)(v[2]) + step(step(step(v[3])))
    v = jnp.array([1.0, -1.0, 0.25, 16.0])
    found = jax.jit(derivative(total, modes))(v)
    assert_allclose(found, jax.jit(derivative(unrolled, modes))(v), rtol=1e-12)
    if len(modes) == 1:
        assert_allclose(found[2:], [1, 0.021087193454664], rtol=1e-12)


def test_no_steps():
    f = lambda x: while_loop(lambda x: x > 0, jnp.sqrt, x)
    assert jax.jit(jax.value_and_grad(f))(-3.0) == (-3, 1)


@pytest.mark.parametrize("modes", ["r", "rr"])
def test_unused_leaf_with_an_infinite_slope(modes):
    def heron(p):
        step = lambda s: (new := (s[0] + p / s[0]) / 2, jnp.sqrt((new - s[0]) ** 2))
        return while_loop(lambda s: s[1] > 0, step, (1.0, 1.0))[0]

    assert_allclose(jax.jit(derivative(heron, modes))(4.0), {"r": 1 / 4, "rr": -1 / 32}[modes])


def test_constant_leaf_with_an_infinite_slope():
    f = lambda p: repeated(2, lambda s: (s[0] + 1, s[1] + p * jnp.sqrt(s[0])), (0.0, 0.0))[1]
    assert jax.jacfwd(f)(3.0) == 1


def test_state_of_every_kind():
    def f(repeat, p):
        def body(s):
            key, draw = jax.random.split(s["key"])
            x = s["x"] * jnp.where(s["odd"], p, 1j * p**2) + jax.random.uniform(draw)
            return {**s, "key": key, "odd": ~s["odd"], "x": x, "half": s["half"] * jnp.float32(p)}

        start = {"key": jax.random.key(0), "odd": np.True_, "x": 1j, "half": jnp.float32(1)}
        end = repeat(3, body, {**start, "empty": jnp.zeros(0), "nothing": None})
        return abs(end["x"]) + end["half"]

    assert_agrees_with_scan(f, 1.5, "r")


def test_python_scalars_take_the_dtype_of_the_body_and_other_leaves_pass():
    body = lambda s: (s[0] + jnp.float32(0.75), s[1] + 1, "name")
    x, count, name = while_loop(lambda s: s[0] < 1, body, (0, 0, "name"))
    assert (x, x.dtype, count, count.dtype, name) == (1.5, jnp.float32, 2, jnp.int64, "name")


def test_float32(float32):
    slope = jax.jit(jax.grad(power))(2.0)
    assert (slope, slope.dtype) == (448, jnp.float32)


@pytest.mark.parametrize("modes", ["fr", "rr"])
def test_custom_reverse_rule_that_is_no_true_derivative(modes):
    product = jax.custom_vjp(lambda x, y: x * y)
    product.defvjp(lambda x, y: (x * y, (x, y)), lambda xy, g: (g * xy[1] ** 2, g * xy[0]))
    f = lambda repeat, v: repeat(2, lambda x: product(x, v[1]), v[0])
    assert_agrees_with_scan(f, jnp.array([0.3, -0.7]), modes)


def test_pullback_transposes():
    pullback = jax.vjp(power, 2.0)[1]
    assert jax.linear_transpose(pullback, 1.0)((2.0,)) == (896,)


def test_lowers_for_accelerators():
    assert_lowers_for_accelerators(power, 2.0)


@pytest.mark.parametrize(
    ("cond", "body", "init", "message"),
    [
        (True, abs, 1.0, "cond must be a function"),
        (lambda x: x, abs, 1.0, r"one boolean, not ~?float64\[\]"),
        (lambda x: x < 0, abs, np.ones(2), r"one boolean, not bool\[2\]"),
        (lambda x: False, lambda x: (x, x), 1.0, "structure"),
        (lambda s: False, lambda s: {"a": s["a"] / 2}, {"a": np.int32(1)}, r"state\['a'\] goes in"),
        (lambda x: False, lambda x: x + np.ones(2), 1.0, r"comes out as float64\[2\]"),
        (lambda s: False, lambda s: (s[0], "b"), (1.0, "a"), r"makes state\[1\] 'b'"),
    ],
)
def test_bad_arguments(cond, body, init, message):
    with pytest.raises(TypeError, match=message):
        while_loop(cond, body, init)


def test_python_branch_in_the_body_is_named():
    with pytest.raises(fdiff.NotDifferentiableError, match=r"while_loop.*test_while_loop.py:\d+"):
        while_loop(lambda x: x < 9, lambda x: x + 1 if x > 0 else 1.0, 1.0)


def test_clipped_gradient_refuses_only_a_second_reverse_pass():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    f = lambda repeat, p: repeat(3, lambda x: p * clipped(x), 1.0)
    assert_agrees_with_scan(f, 2.0, "fr")
    with pytest.raises(fdiff.NotDifferentiableError, match="outer derivative in forward mode"):
        jax.eval_shape(derivative(lambda p: f(repeated, p), "rr"), 2.0)


def test_count_that_overflows_is_loud(float32, monkeypatch):
    monkeypatch.setattr(counted, "_MOST_STEPS", 7)
    assert_allclose(jax.jit(jax.vmap(jax.grad(power)))(jnp.array([2.0, 11.0])), [np.nan, 22])


def test_inside_shard_map_with_a_shared_parameter():
    mesh, lanes = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P("i")

    def total(p):
        grow = lambda limit: while_loop(lambda x: x < limit[0], lambda x: p * x, 1.0)[None]
        return jax.shard_map(grow, mesh=mesh, in_specs=lanes, out_specs=lanes)(jnp.array([100]))[0]

    assert jax.jit(jax.grad(total))(2.0) == 448


def test_lanes_along_an_explicit_mesh_axis():
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        ps = jax.device_put(jnp.array([2.0, 11.0, 200.0]), jax.P("i"))
        assert_allclose(jax.vmap(jax.grad(power))(ps), [448, 22, 1])
        assert_allclose(jax.jit(jax.vmap(jax.grad(jax.grad(power))))(ps), [1344, 2, 0])


def test_solver_in_a_loop():
    f = lambda p: repeated(2, lambda y: fdiff.root(lambda x: x * x - y, 1.0), p)  # p**(1/4)
    assert_allclose(jax.jit(derivative(f, "rr"))(16.0), -3 / 16 * 16**-1.75)


def test_loop_in_a_solver():
    f = lambda y: fdiff.root(lambda p: repeated(3, lambda x: p * x, 1.0) - y, 1.0)  # y**(1/3)
    assert_allclose(jax.jit(derivative(f, "rr"))(8.0), -1 / 144)


def test_a_custom_jvp_rule_supplies_the_value_at_second_order():
    cubic_slope = jax.custom_jvp(lambda x: x * x)
    cubic_slope.defjvp(lambda x, dx: (x[0] * x[0], 3 * x[0] * dx[0]))
    step = lambda s: (s[0] + 1, cubic_slope(s[1]))
    f = lambda x: fdiff.while_loop(lambda s: s[0] < 2, step, (0, x))[1] ** 2
    # The rule makes the first derivative 2 x^4 * 3 x^2 * 3 x, from values that are then plain.
    assert jax.jit(fdiff.D(f, order=2))(1.0) == pytest.approx(18 * 7)
