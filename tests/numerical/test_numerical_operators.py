"""The arguments, layouts, budgets and refusals of `fdiff.numerical`'s operators."""

import math
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fdiff
from fdiff import numerical


class Counted:
    def __init__(self, f):
        self.f, self.calls = f, []

    def __call__(self, *args):
        self.calls.append(args)
        return self.f(*args)


@jax.tree_util.register_dataclass
@dataclass
class Spring:
    stiffness: float
    rest: np.ndarray


def model(m):
    def f(v, spring, *, gain=1.0):
        stretch = m.exp(v[:2] * spring.rest) / v[2]
        return {"force": gain * spring.stiffness * stretch, "phase": m.sin(v[0] * v[1])}

    return f


ARGS = np.array([0.3, 1.2, 2.0]), Spring(0.7, np.array([1.0, -0.5]))


@pytest.mark.parametrize(
    "name, argnums, flat",
    [("jacobian", 1, False), ("jacobian", (1, 0), True), ("hessian", (0, 1), False)],
)
def test_layouts_match_the_exact_operators(name, argnums, flat):
    value, error = getattr(numerical, name)(model(np), argnums, flat=flat)(*ARGS, gain=2.0)
    exact = jax.jit(getattr(fdiff, name)(model(jnp), argnums, flat=flat))(*ARGS, gain=2.0)
    assert jax.tree.structure(value) == jax.tree.structure(error) == jax.tree.structure(exact)
    for v, e, x in zip(*map(jax.tree.leaves, (value, error, exact))):
        assert v.shape == e.shape == x.shape
        assert (abs(v - np.asarray(x)) <= e).all() and (e < 1e-7).all()


def test_leaves_without_sensitivity_pass_through_and_get_none():
    f = lambda p: p["w"] ** 2 * p["n"].sum() if p["on"] and p["name"] == "a" else 0.0
    slopes = numerical.grad(f)({"w": 3, "on": True, "name": "a", "n": np.arange(3)}).value
    assert slopes == {"w": pytest.approx(18), "on": None, "name": None, "n": None}


def test_dtypes_are_kept_and_integers_become_float64(float32):
    value, error = numerical.grad(lambda v: math.fsum(v**2))(jnp.array([1.0, 2.0]))
    assert value.dtype == np.float32 and (abs(value - [2, 4]) <= error).all()
    value = numerical.grad(lambda v: np.log(v).sum())(np.array([1, 2])).value
    np.testing.assert_allclose(value, [1, 0.5], rtol=1e-12)


def test_a_function_may_modify_its_arguments_and_reuse_its_output():
    buffer = np.zeros(2)

    def careless(v, scale):
        scale *= 2
        v *= scale
        buffer[:] = v**2
        return buffer

    v, scale = np.array([1.0, 2.0]), np.array([1, 3])
    value = numerical.jacobian(careless)(v, scale).value
    np.testing.assert_allclose(value, np.diag([8, 144]), atol=1e-10)
    assert v.tolist() == [1, 2] and scale.tolist() == [1, 3]


def test_each_output_and_each_input_gets_its_own_step():
    f = lambda x: np.array([math.sin(1e5 * x), 1e4 + 1e-3 * x, math.nan])
    value, error = numerical.D(f)(1.0)
    np.testing.assert_allclose(value, [1e5 * math.cos(1e5), 1e-3, math.nan], rtol=1e-8)
    assert error[2] == math.inf
    product = lambda v: math.log(v[0]) * math.log(v[1])
    matrix = numerical.hessian(product)(np.array([1e-9, 1e6])).value
    exact = [[-1e18 * math.log(1e6), 1e3], [1e3, -1e-12 * math.log(1e-9)]]
    np.testing.assert_allclose(matrix, exact, rtol=1e-7)


def test_empty_inputs_and_order_zero():
    assert numerical.jacobian(lambda v: np.ones(2))(np.zeros(0)).value.shape == (2, 0)
    assert numerical.D(math.exp, order=0)(0.0) == (1.0, 0.0)


def test_five_point_takes_four_calls_an_input_and_one_at_the_point():
    f, v = Counted(lambda v: np.exp(v).sum()), np.array([0.0, 1.0, -2.0])
    value, error = numerical.grad(f, method="five-point")(v)
    assert len(f.calls) == 13
    assert (abs(value - np.exp(v)) <= np.minimum(error, 1e-10)).all()
    f = Counted(math.exp)
    numerical.D(f, method="five-point", step=0.25)(1.0)
    assert sorted(x for (x,) in f.calls) == [0.5, 0.75, 1.0, 1.25, 1.5]
    assert numerical.D(math.log, method="five-point")(1e-5).value == pytest.approx(1e5, rel=1e-8)


@pytest.mark.parametrize("budget", [5, 9, 12, 20, 40, None])
@pytest.mark.parametrize("f", [math.exp, np.sign, math.sqrt, lambda x: math.sin(1e9 * x)])
def test_every_call_ends_within_its_budget(f, budget):
    counted = Counted(f)
    try:
        value, error = numerical.D(counted, max_evals=budget)(0.0)
    except fdiff.NotDifferentiableError:
        assert f is math.sqrt and budget < 20
    assert len(counted.calls) <= (budget or 201)
    if f is math.exp:
        assert abs(value - 1) <= min(error, 1e-9)


@pytest.mark.parametrize("method", ["adaptive", "five-point"])
def test_f_is_never_called_outside_its_bounds(method):
    f = Counted(lambda v, p: math.exp(v[0] - 2 * v[1]) * p)
    bounds = [(0, np.array([5.0, 1.0])), None]
    matrix = numerical.hessian(f, method=method, bounds=bounds)(np.array([0.0, 1.0]), 1.0).value
    np.testing.assert_allclose(matrix, math.exp(-2) * np.array([[1, -2], [-2, 4]]), rtol=1e-5)
    assert all(v[0] >= 0 and v[1] <= 1 for v, _ in f.calls)


def test_workers_share_the_calls_of_different_inputs():
    together = threading.Barrier(8, timeout=20)

    def f(v):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        return v @ v

    with ThreadPoolExecutor(8) as pool:
        value = numerical.grad(f, method="five-point", workers=pool)(np.array([1.0, 2.0])).value
    np.testing.assert_allclose(value, [2, 4])


def test_workers_may_be_processes():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert numerical.D(math.acos, workers=pool)(0.999) == numerical.D(math.acos)(0.999)


def test_exceptions_reach_the_user():
    def fragile(x, kind):
        if x != 1:
            raise kind("the mesh folded")
        return x

    with pytest.raises(ValueError, match=r"math domain error|expected a positive input"):
        numerical.D(math.log)(-1.0)
    with pytest.raises(RuntimeError, match="the mesh folded"):
        numerical.D(fragile)(1.0, RuntimeError)
    with pytest.raises(fdiff.NotDifferentiableError, match=r"either side.*the mesh folded"):
        numerical.D(fragile)(1.0, ValueError)
    with pytest.raises(fdiff.NotDifferentiableError, match="blackbox"):
        jax.grad(lambda x: numerical.D(math.sin)(x).value)(1.0)
    with pytest.raises(fdiff.NotDifferentiableError, match="closes over"):
        jax.grad(lambda p: numerical.D(lambda x: p * x)(1.0).value)(1.0)


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda: numerical.D(3), TypeError, "f must"),
        (lambda: numerical.D(abs, method="forward"), ValueError, "method"),
        (lambda: numerical.D(abs, step=0), ValueError, "step"),
        (lambda: numerical.D(abs, order=11), ValueError, "order"),
        (lambda: numerical.D(abs, workers=4), TypeError, "workers"),
        (lambda: numerical.D(abs, 1)(1.0), TypeError, "argnums"),
        (lambda: numerical.D(abs)(np.ones(2)), TypeError, "numerical.grad"),
        (lambda: numerical.D(abs)(1j), TypeError, "complex"),
        (lambda: numerical.D(lambda x: 1j * x)(1.0), TypeError, "complex"),
        (lambda: numerical.grad(abs)(np.ones(2)), TypeError, "one real number"),
        (lambda: numerical.grad(sum, max_evals=8)(np.ones(2)), ValueError, "max_evals"),
        (lambda: numerical.D(abs, bounds=[(2, None)])(1.0), ValueError, "outside its bounds"),
        (lambda: numerical.D(abs, bounds=[(2, 0)])(1.0), ValueError, "lower <= upper"),
        (lambda: numerical.D(max, bounds=[(0, 2)])(1.0, 1.0), ValueError, "each positional"),
        (lambda: numerical.D(lambda x: np.ones(1 + (x > 1)))(1.0), TypeError, "shape"),
    ],
)
def test_bad_arguments_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
