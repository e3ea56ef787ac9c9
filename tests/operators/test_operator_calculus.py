"""Nesting, Python control flow, options, layouts and the work that is compiled."""

import itertools
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fdiff import D, grad, hessian, hvp, jacobian, jvp_J, value_and_grad, vjp_J
from tests.support import compilations

MODES = ["forward", "reverse"]
both_modes = pytest.mark.parametrize("mode", MODES)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        np.testing.assert_allclose(a, b, rtol=1e-13, strict=True)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(MODES, MODES)))
def test_nested_perturbations_stay_apart(outer, inner):
    nest = lambda f: D(lambda x: f(x, lambda g: D(g, mode=inner)), mode=outer)
    assert nest(lambda x, d: x * d(lambda y: x + y)(1))(1) == 1
    assert nest(lambda x, d: x * d(lambda y: x * y)(2))(1) == 2
    assert nest(lambda x, d: d(lambda y: x * y * y)(x))(3) == 12
    assert nest(lambda x, d: d(lambda y: x)(1))(1) == 0


@both_modes
def test_each_call_of_a_function_valued_derivative_has_its_own_perturbation(mode):
    shift = lambda u: lambda f: lambda x: f(x + u)
    E = D(shift, mode=mode)(0)
    assert E(jnp.sin)(1) == pytest.approx(math.cos(1))
    assert E(E(jnp.sin))(1) == pytest.approx(-math.sin(1))


@pytest.mark.parametrize("order", [2, 6])
def test_functions_beside_numbers_in_a_result(order):
    f = lambda x: {"a": 1, "f": lambda y, *, k: k * jnp.exp(x * y), "n": jnp.arange(2), "v": x}
    result = D(f, order=order)(0)
    assert result["f"](2, k=3) == pytest.approx(3 * 2**order)
    assert (result["a"], result["n"], result["v"]) == (None, None, 0)


def newton_sqrt(p, x=1.0):
    return x if abs(x * x - p) < 1e-14 else newton_sqrt(p, (x + p / x) / 2)


def test_python_recursion_under_every_operator():
    first = [op(newton_sqrt, mode=mode)(2) for op in (D, grad, jacobian) for mode in MODES]
    first += [jvp_J(newton_sqrt)(2, 1)[1], vjp_J(newton_sqrt)(2)[1](1)]
    np.testing.assert_allclose(first, 0.5 * 2**-0.5)
    second = [D(newton_sqrt, order=2)(2), hessian(newton_sqrt)(2), hvp(newton_sqrt)(2, 1)]
    np.testing.assert_allclose(second, -0.25 * 2**-1.5)


@both_modes
@pytest.mark.parametrize("order", [0, 3, 5])
def test_python_branches_at_every_order(order, mode):
    f = lambda x: x**6 if x > 0 else -x
    assert D(f, order=order, mode=mode)(2) == math.perm(6, order) * 2 ** (6 - order)


def test_values_may_decide_branches_and_shapes_in_matrices():
    f = lambda x: (x[x > 0] ** 3).sum() if x[0] > 0 else 0.0
    x = jnp.array([1.0, -2.0])
    assert_same(jacobian(f)(x), np.array([3.0, 0]))
    assert_same(hessian(f)(x), np.diag([6.0, 0]))


@both_modes
def test_argnums_keywords_and_aux(mode):
    f = lambda x, n, y, *, k: (k * x * y**n, {"note": "ok", "twice": 2 * x, "n": n})
    aux = {"note": "ok", "twice": 4, "n": 2}
    assert grad(f, (-1, 0), mode=mode, has_aux=True)(2, 2, 3, k=1) == ((12, 9), aux)
    assert value_and_grad(f, np.int64(2), mode=mode, has_aux=True)(2, 2, 3, k=1) == ((18, aux), 12)
    assert D(lambda x: grad(f, mode=mode, has_aux=True)(x, 2, 3, k=1)[1]["twice"])(2) == 2
    assert jax.jit(D(f, 2, mode=mode), static_argnames="n")(2, 2, 3, k=1)[0] == 12


def tree_function(p, y):
    return {"s": p["a"].sum() * y**2, "m": (jnp.outer(p["a"], p["b"]) * p["b"][0], y)}


POINT = {"a": np.array([1.0, 2.0]), "b": np.array([3.0, 4.0, 5.0])}, 2.0


@pytest.mark.parametrize("argnums", [0, (0, 1), (1,)])
def test_layouts_are_those_of_jax(argnums):
    at_point = lambda f: jax.jit(f)(*POINT)
    expected = at_point(jax.jacfwd(tree_function, argnums))
    for mode in ["auto", *MODES]:
        assert_same(at_point(jacobian(tree_function, argnums, mode=mode)), expected)
    expected = at_point(jax.hessian(tree_function, argnums))
    assert_same(at_point(hessian(tree_function, argnums)), expected)


def test_flat_matrices_follow_the_order_of_the_leaves():
    ravel = lambda tree: jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(tree)])
    on_vector = lambda v: ravel(tree_function({"a": v[:2], "b": v[2:5]}, v[5]))
    matrix = jax.jit(jacobian(tree_function, (0, 1), flat=True))(*POINT)
    assert_same(matrix, jax.jit(jax.jacfwd(on_vector))(ravel(POINT)))
    matrix = jax.jit(hessian(lambda *p: ravel(tree_function(*p)).sum(), (0, 1), flat=True))(*POINT)
    assert_same(matrix, jax.jit(jax.hessian(lambda v: on_vector(v).sum()))(ravel(POINT)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_auto_takes_the_mode_that_jax_accepts(wrap):
    backward_only = jax.custom_vjp(lambda x: x**3)
    backward_only.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
    forward_only = lambda x: lax.while_loop(lambda y: y < 7, lambda y: y * x[0], x[1])
    assert wrap(jacobian(backward_only))(2.0) == wrap(hessian(backward_only))(2.0) == 12
    assert wrap(jacobian(forward_only))(jnp.array([2.0, 1.0])).tolist() == [12, 8]
    assert wrap(hessian(forward_only))(jnp.array([2.0, 1.0])).tolist() == [[12, 12], [12, 0]]


def test_chains_compose():
    f, g = lambda x: (x * x, "tag", x), lambda p: {"y": p[0] * p[2]}
    assert jvp_J(g)(*jvp_J(f)(2, 1)) == jvp_J(lambda x: g(f(x)))(2, 1) == ({"y": 8}, {"y": 12})
    y, backprop = vjp_J(g)(*vjp_J(f)(2, lambda dx: -dx))
    assert (y, backprop({"y": 1}), backprop({"y": None})) == ({"y": 8}, -12, 0)


def test_backprop_leaves_and_enters_jit():
    forward = jax.jit(lambda x: vjp_J(lambda y: y * y)(*vjp_J(jnp.sin)(x))[1])
    backward = jax.jit(lambda backprop: backprop(1.0))
    backward(forward(0.5))
    with compilations() as seen:
        slope = backward(forward(1.0))
    assert not seen
    assert float(slope) == float(forward(1.0)(1)) == pytest.approx(math.sin(2))


def wide(x):
    return jnp.sin(x * x[0]).sum()


def tall(x):
    return jnp.outer(jnp.sin(x), x)


def along_ones(f):
    return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]


SAME_WORK = {
    "D": (lambda x: D(jnp.tanh, order=2)(x[0]), lambda x: along_ones(along_ones(jnp.tanh))(x[0])),
    "grad": (grad(wide), jax.grad(wide)),
    "forward grad": (grad(wide, mode="forward"), jax.jacfwd(wide)),
    "value_and_grad": (value_and_grad(wide), jax.value_and_grad(wide)),
    "wide jacobian": (jacobian(wide), jax.jacrev(wide)),
    "tall jacobian": (jacobian(tall), jax.jacfwd(tall)),
    "hessian": (hessian(wide), jax.hessian(wide)),
    "hvp": (lambda x: hvp(wide)(x, x), lambda x: jax.jvp(jax.grad(wide), (x,), (x,))[1]),
    "jvp_J": (lambda x: jvp_J(tall)(x, x), lambda x: jax.jvp(tall, (x,), (x,))),
    "vjp_J": (lambda x: vjp_J(wide)(x)[1](x[0]), lambda x: jax.vjp(wide, x)[1](x[0])[0]),
}


@pytest.mark.parametrize("name", SAME_WORK)
def test_an_operator_compiles_to_the_work_of_its_jax_transform(name):
    compiled = [jax.jit(f).lower(np.ones(5)).compile() for f in SAME_WORK[name]]
    ours, theirs = (c.cost_analysis() for c in compiled)
    for measure in ("flops", "transcendentals", "bytes accessed"):
        assert ours.get(measure) == theirs.get(measure)


def test_importing_changes_no_setting():
    script = (
        "import jax; before = dict(jax.config.values); import fdiff\n"
        "for name in fdiff.__all__: getattr(fdiff, name)\n"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
