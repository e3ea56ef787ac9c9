"""`checked` raises for each failure that influenced the result, and for no other."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff import checked
from tests.support import compilations


def sq(p):
    return fdiff.root(lambda x: x * x - p, 1.0)


def chosen(p):
    return jnp.where(sq(p) > 1, 1.0, 2.0)


def blown_up(p):
    return fdiff.odeint(lambda y, t: -p * y * y, 1.0, [0, 2])[-1]


INFLUENCED = {
    "comparison": chosen,
    "boolean": lambda p: sq(p) > 1,
    "integer": lambda p: sq(p).astype(int),
    "cond": lambda p: lax.cond(sq(p) > 1, lambda: 1.0, lambda: 2.0),
    "loop's test": lambda p: lax.while_loop(lambda x: x < sq(p), lambda x: x + 1, 0.0),
    "fdiff's loop": lambda p: fdiff.while_loop(lambda x: x < sq(p), lambda x: x + 1, 0.0),
    "sort": lambda p: jnp.sort(jnp.array([sq(p), 3, 4]))[0],
    "index": lambda p: jnp.arange(3.0)[jnp.argmax(jnp.array([sq(p), 3, 4]))],
    "bin": lambda p: jnp.digitize(sq(p), jnp.arange(5.0)),
    "inside a solve": lambda p: fdiff.root(lambda x: x - chosen(p + 0 * x), 0.0),
    "inside an ODE": lambda p: fdiff.odeint(lambda y, t: chosen(p), 0.0, [0, 1])[-1],
    "before a solve": lambda p: sq(chosen(p)),
    "integration": lambda p: jnp.where(blown_up(p) > 0, 1.0, 2.0),
    "gradient": jax.grad(lambda p: p * chosen(p)),
}


@pytest.mark.parametrize("name", INFLUENCED)
def test_a_failure_that_leaves_no_nan(name):
    f = checked(jax.jit(INFLUENCED[name]))
    assert np.isfinite(f(4.0))
    with pytest.raises(fdiff.ConvergenceError, match=r"test_checked\.py"):
        f(-1.0)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f, lambda f: lambda p: jax.jit(f)(p) + 1])
def test_the_lanes_are_named_whatever_is_compiled(wrap):
    with pytest.raises(fdiff.ConvergenceError) as caught:
        checked(wrap(jax.vmap(chosen)))(jnp.array([4.0, -1.0, 9.0]))
    assert caught.value.lanes == (1,)


def masked(p):
    return jnp.where(p > 0, sq(jnp.array([chosen(p), 1]) @ jnp.ones(2)), 0)


HARMLESS = {
    "discarded": (masked, [2**0.5, 0]),
    "isnan": (lambda p: jnp.nan_to_num(sq(p)), [2, 0]),
    "settled by another test": (lambda p: jnp.where((p > 0) & (sq(p) > 1), 1.0, 0), [1, 0]),
    "rejected trials": (lambda p: fdiff.root(lambda x: sq(x) - 0.1 * abs(p), 9.0), [0.16, 0.01]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_failure_without_influence(name):
    f, expected = HARMLESS[name]
    np.testing.assert_allclose(checked(jax.jit(jax.vmap(f)))(jnp.array([4.0, -1.0])), expected)


def test_masked_lanes_compile_nothing_more():
    f, p = checked(jax.jit(jax.vmap(HARMLESS["isnan"][0]))), jnp.array([4.0, -1.0])
    f(p)
    with compilations() as seen:
        f(p)
    assert not seen


@pytest.mark.parametrize("f", [sq, chosen])
def test_donated_arguments(f):
    with pytest.raises(fdiff.ConvergenceError) as caught:
        checked(jax.jit(jax.vmap(f), donate_argnums=0))(jnp.array([4.0, -1.0]))
    assert caught.value.lanes == (1,)


def test_nan_from_code_that_cannot_be_opened_is_refused():
    exported = jax.export.export(jax.jit(sq))(1.0)
    for f in (jax.jit(sq).lower(1.0).compile(), exported.call, jax.jit(lambda p: exported.call(p))):
        assert checked(f)(4.0) == pytest.approx(2)
        with pytest.raises(fdiff.FdiffError, match="beforehand"):
            checked(f)(-1.0)


def test_a_black_box_exception_comes_back_as_data():
    box = jax.jit(jax.vmap(fdiff.blackbox(math.log)))
    np.testing.assert_equal(np.asarray(box(jnp.array([1.0, -1.0]))), [0, np.nan])
    with pytest.raises(ValueError, match="math domain error|positive") as caught:  # noqa: RUF043
        checked(box)(jnp.array([1.0, -1.0]))
    assert caught.value.lanes == (1,)
