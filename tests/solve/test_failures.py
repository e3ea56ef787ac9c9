"""What users are told: bad arguments, failed nests, and `checked`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fdiff
from fdiff import ConvergenceError, Status, argmin, checked, fixed_point, root

square = lambda x: jnp.sum(x * x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: root(jnp.sin, jnp.nan), ValueError, "x0 holds NaN"),
        (lambda: root(jnp.sin, {}), ValueError, "no floating numbers"),
        (lambda: argmin(jnp.abs, 1j), TypeError, "complex"),
        (lambda: root(lambda x: x * 1j, 1.0), TypeError, "complex"),
        (lambda: root(square, jnp.ones(2)), ValueError, "1 numbers .* for 2 unknowns"),
        (lambda: fixed_point(jnp.transpose, jnp.ones((2, 3))), ValueError, "shapes of x0"),
        (lambda: fixed_point(lambda x: {"v": x["u"]}, {"u": 0}), ValueError, "keys of x0"),
        (lambda: argmin(jnp.sin, jnp.ones(2)), TypeError, "must return a scalar"),
        (lambda: argmin(square, 1.0, bounds=(2, 1)), ValueError, "crossed"),
        (lambda: argmin(square, 1.0, bounds=(jnp.ones(2), None)), ValueError, "like x0"),
        (lambda: argmin(square, 1.0, has_aux=True), TypeError, "pair"),
        (lambda: argmin(square, 1.0, rtol=-1), ValueError, "rtol"),
        (lambda: argmin(square, 1.0, max_steps=1.5), ValueError, "max_steps"),
        (lambda: fdiff.stationary(jnp.sin, 1.0, eq=square), TypeError, "eq"),
        (lambda: root(jnp.sin, 1.0, method=optax.sgd(1)), ValueError, "not an optax"),
        (lambda: argmin(square, 1.0, eq=square, method="lbfgs"), ValueError, "cannot honour eq"),
        (lambda: root(jnp.sin, 1, bounds=(0, 1), method=max), ValueError, "cannot honour bounds"),
        (
            lambda: root(lambda x: x if x > 0 else -x, 1),
            fdiff.NotDifferentiableError,
            "failures.py",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_aux_and_info():
    f = lambda p: lambda x: (x * x - p, {"cube": x**3, "name": "a"})
    (x, aux), info = root(f(4.0), 1.0, has_aux=True, full_output=True)
    assert (x, aux["name"], info.converged, info.status) == (2, "a", True, Status.CONVERGED)
    assert info.residual < 1e-14
    assert 0 < info.steps < 10
    assert fdiff.D(lambda p: root(f(p), 1.0, has_aux=True)[1]["cube"])(4.0) == pytest.approx(3)


LINE = inspect.currentframe().f_lineno
inner = lambda p: root(lambda x: x * x - p, 1.0)
middle = lambda p, **kw: argmin(lambda y: (y - inner(p)) ** 2, 0.0, **kw)
outer = lambda p: root(lambda z: z - middle(p), 0.0)


def test_a_nest_names_each_level():
    lines = ".*".join(rf"test_failures\.py:{LINE + k}\b" for k in (3, 2, 1))
    with pytest.raises(ConvergenceError, match=f"(?s){lines}") as caught:
        outer(-1.0)
    assert caught.value.status == Status.INNER_FAILED
    assert jax.jit(lambda p: middle(p, full_output=True))(-1.0)[1].status == Status.INNER_FAILED


def test_checked_names_the_solve_and_the_lanes_behind_a_gradient():
    loss = jax.jit(jax.grad(lambda t: jax.vmap(inner)(t * jnp.array([4, -1, 9, -2])).sum()))
    with pytest.raises(ConvergenceError, match=rf"(?s)py:{LINE + 1}\b.*\[1, 3\]") as caught:
        checked(loss)(1.0)
    assert caught.value.lanes == (1, 3)


def test_checked_sees_into_control_flow():
    chain = jax.jit(lambda p: lax.scan(lambda c, _: (inner(c) - 1.5, None), p, length=3)[0])
    with pytest.raises(ConvergenceError, match="root at"):
        checked(chain)(4.0)


def test_checked_names_a_derivative_that_does_not_exist():
    with pytest.raises(fdiff.NotDifferentiableError, match="no derivative"):
        checked(jax.jit(jax.grad(lambda p: root(lambda x: x**3 - p, 1.0))))(0.0)


def test_checked_lets_other_nans_and_discarded_failures_pass():
    def f(p):
        kept = jnp.where(p > 0, jax.vmap(inner)(p), 0)
        return kept + jnp.log(p - 5)

    assert np.isnan(checked(jax.jit(f))(jnp.array([4.0, -1.0]))).all()
