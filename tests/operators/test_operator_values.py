"""What the operators accept and return: pytrees, promotion, dtypes and complex numbers."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from fdiff import D, grad, hessian, hvp, jacobian, jvp_J, value_and_grad, vjp_J

both_modes = pytest.mark.parametrize("mode", ["forward", "reverse"])


class Layer(NamedTuple):
    weight: float
    width: int


def mixed():
    return {
        "w": 3,
        "count": np.arange(2),
        "on": True,
        "name": "a",
        "none": None,
        "key": jax.random.key(0),
        "act": jnp.square,
    }


def loss(p):
    assert p["name"] == "a" and p["on"] is True and p["count"].dtype.kind == "i"
    return p["act"](p["w"]) + 0 * jax.random.normal(p["key"])


def only_w(value):
    return dict.fromkeys(mixed()) | {"w": value}


@both_modes
def test_leaves_without_sensitivity_pass_through_and_get_none(mode):
    assert grad(loss, mode=mode)(mixed()) == only_w(6)
    assert jacobian(loss, mode=mode)(mixed()) == only_w(6)
    assert D(lambda x: mixed() | {"w": x * x, "act": 7}, mode=mode)(3) == only_w(6)


def test_such_leaves_in_second_derivatives_and_chains():
    assert hessian(loss)(mixed()) == only_w(only_w(2))
    assert hvp(loss)(mixed(), only_w(5)) == only_w(10)
    assert jvp_J(loss)(mixed(), only_w(1)) == (9, 6)
    assert vjp_J(loss)(mixed())[1](1) == only_w(6)


@both_modes
def test_a_callable_pytree_is_data(mode):
    slopes = grad(lambda model: model(2.0), mode=mode)(Partial(lambda w, x: w * w * x, 3.0))
    assert slopes.args == (12,)
    assert D(lambda x: Partial(jnp.add, x * x), mode=mode)(3).args == (6,)


@pytest.mark.parametrize("three", [3, np.int32(3), np.array(3), jnp.int8(3)])
def test_an_integer_argument_becomes_the_default_float(three):
    slope = D(lambda x: x * x)(three)
    assert slope == 6 and slope.dtype == np.float64


def test_only_plain_containers_have_their_ints_promoted():
    assert grad(lambda p: p[0] * p[1][0]["a"])((2, [{"a": 5}])) == (5, [{"a": 2}])
    assert grad(lambda p: sum([p.weight] * p.width))(Layer(1.0, 3)) == Layer(3, None)


def test_fixed_integers_stay_integers():
    repeat = lambda p: math.prod([p[0]] * p[1])
    assert grad(lambda x, n: repeat((x, n)))(2, 3) == 12
    assert jvp_J(repeat)((2, 3), (1, None)) == (8, 12)
    assert hvp(repeat)((2, 3), (1, None)) == (12, None)
    assert vjp_J(repeat)(*vjp_J(lambda x: (x, 3))(2))[1](1) == 12


@both_modes
def test_a_branch_that_returns_a_python_int_is_flat(mode):
    ramp = lambda x: x * x if x > 0 else 0
    assert [op(ramp, mode=mode)(-1) for op in (D, grad, jacobian)] == [0, 0, 0]


@both_modes
def test_functions_with_nothing_to_differentiate(mode):
    assert D(lambda x: ("a", x > 0), mode=mode)(1) == (None, None)
    assert value_and_grad(lambda p: 2.0, mode=mode)({"on": True}) == (2, {"on": None})
    assert jacobian(lambda p: (1.0, "a"), mode=mode)([True]) == ([None], None)
    assert jacobian(lambda x: x.sum(), mode=mode, flat=True)(np.zeros(0)).shape == (1, 0)


@both_modes
def test_gradients_keep_the_dtype_of_each_leaf(mode):
    x = [jnp.float16(2), jnp.bfloat16(2), np.float32(2), np.full(2, 2.0)]
    slopes = grad(lambda x: sum((v.astype(float) ** 2).sum() for v in x), mode=mode)(x)
    assert [s.dtype for s in slopes] == [v.dtype for v in x]
    assert all((s == 4).all() for s in slopes)


def test_float32_without_x64(float32):
    slopes = [op(jnp.sin)(x) for op in (D, grad, jacobian) for x in (1, np.float64(1))]
    assert all(s.dtype == np.float32 and s == pytest.approx(math.cos(1)) for s in slopes)


@both_modes
def test_complex_values_follow_jax(mode):
    z, norm, wave = np.array([1 + 2j, 3 - 1j]), lambda z: (abs(z) ** 2).sum(), lambda x: 1j * x * x
    np.testing.assert_allclose(grad(norm, mode=mode)(z), jax.grad(norm)(z))
    np.testing.assert_allclose(jacobian(abs, mode=mode)(z), jax.jacrev(abs)(z))
    np.testing.assert_allclose(jacobian(wave, mode=mode)(z.real), jax.jacfwd(wave)(z.real))
    assert D(wave, mode=mode)(3) == 6j
    assert D(lambda z: z**3, order=2, mode=mode)(1 + 2j) == 6 + 12j
    assert D(norm, mode=mode)(z[0]) == pytest.approx(2)


def test_complex_chains_follow_jax():
    f, z, v = lambda z: z * z.conj() + z**2, jnp.array(1 + 2j), jnp.array(2 - 1j)
    assert jvp_J(f)(z, v) == jax.jvp(f, (z,), (v,))
    assert vjp_J(f)(z)[1](v) == jax.vjp(f, z)[1](v)[0]
