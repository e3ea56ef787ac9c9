"""Laplacians, against closed forms and the trace of JAX's Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import fdiff
from fdiff import laplacian, reference
from fdiff._jaxpr.walker import equations
from fdiff.testing import cross_check
from tests.support import assert_lowers_for_accelerators, derivative, is_loud

X = np.array([0.3, -0.8, 1.1])
W = np.random.default_rng(0).normal(size=(4, 3, 3))


def assert_close(actual, expected, rtol=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol / 100)


def trace(f):
    return lambda x: jnp.trace(jax.hessian(f)(x), axis1=-2, axis2=-1)


def with_rule(kind, calls_itself):
    """A sine whose rule doubles its slope."""
    f = getattr(jax, f"custom_{kind}")(lambda x: jnp.sin(x))
    value = f if calls_itself else jnp.sin
    if kind == "jvp":
        f.defjvp(lambda x, dx: (value(*x), 2 * jnp.cos(*x) * dx[0]))
    else:
        f.defvjp(lambda x: (value(x), x), lambda x, g: (2 * jnp.cos(x) * g,))
    return lambda x: f(x * x[::-1]) ** 3


def mixing_rule(x):
    """Its value is elementwise, and its rule is not."""
    f = jax.custom_jvp(lambda x: x * x)
    f.defjvp(lambda x, dx: (f(*x), x[0] * dx[0][::-1]))
    return f(W[0] @ x) ** 2


def control_flow(x):
    # A zero slope would turn the root of the constant 0 into NaN.
    step = lambda c, w: ((jnp.tanh(w @ c[0]) + jnp.sqrt(c[1]), c[1]), c[0] ** 2)
    (last, _), squares = lax.scan(step, (x, 0.0), W * x[0])
    power = lambda p: lax.while_loop(lambda y: y < 9, lambda y: y * p, 1.0)
    chosen = lax.cond(x[0] > 0, jax.checkpoint(lambda x: 1 / x), jnp.ones_like, x)
    return last * squares.sum(0) + power(x @ x) + jax.vmap(power)(2 + x * x) + chosen


ACTIVATIONS = jnp.tanh, jnp.sin, jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jax.nn.relu, special.erf
FUNCTIONS = {
    "activations": lambda x: jnp.stack([W[1] @ g(g(x @ W[0]) + x) for g in ACTIVATIONS]),
    "two moving operands": lambda x: jnp.atan2(x, x[0]) * x / (x @ x) + (2 + x) ** x + x * x,
    "indexing": lambda x: jnp.sort(x**3)[np.array([2, 0])].at[0].mul(x.max()) * x.prod(),
    "matrices": lambda x: jnp.linalg.solve(a := W[0] + jnp.outer(x, x), x) * jnp.linalg.det(a),
    "softmax": lambda x: jax.nn.softmax(W[0] @ x) * lax.stop_gradient(x) + jnp.floor(x),
    "complex on the way": lambda x: abs(jnp.exp(1j * x @ W[0]) + x) + jnp.fft.fft(x * x).real,
    "control flow": control_flow,
    "a rule": with_rule("jvp", True),
    "a rule with its own value": with_rule("jvp", False),
    "a reverse rule": with_rule("vjp", False),
    "a rule that mixes": mixing_rule,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_the_trace_of_the_hessian(name):
    f = FUNCTIONS[name]
    forward = lambda x: jnp.trace(jax.jacfwd(jax.jacfwd(f))(x), axis1=-2, axis2=-1)
    assert_close(laplacian(f)(X), jax.jit(trace(f) if "reverse" in name else forward)(X))


def distances(x):
    """Each point's to itself is the root of a constant 0."""
    gaps = jnp.where(np.eye(3, dtype=bool), 0, x[:, None] - x)
    return jnp.linalg.norm(gaps[..., None] * W[0, 0], axis=-1) ** 3


# Each is beside its Laplacian at `X`, whose second element is negative.
ROOTS = -(X[[0, 2]] ** -1.5).sum() / 4
GUARDED = {
    "outside": (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), ROOTS),
    "inside": (jax.jit(lambda x: jnp.sqrt(jnp.where(x > 0, x, 0))), ROOTS),
    "a norm": (distances, 12 * np.linalg.norm(W[0, 0]) ** 3 * abs(X[:, None] - X).sum()),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_root_that_where_guards(name):
    f, exact = GUARDED[name]
    total = laplacian(lambda x: f(x).sum())
    assert_close([total(X), jax.jit(total)(X), *jax.vmap(total)(np.array([X, X]))], exact)


def test_a_guard_hides_no_slope_that_only_happens_to_be_zero():
    square = lambda x: jnp.sqrt(jnp.where(x < 1, x**4, 0))
    assert jnp.isnan(jax.jit(laplacian(square))(0.0))


def test_closed_forms_in_float32_at_any_scale(float32):
    scales = np.float32([1e-6, 1, 1e6])
    inverse_square = laplacian(lambda x: 1 / (x @ x))
    found = jax.vmap(inverse_square)(scales[:, None] * np.float32(X))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, 2 / (np.float64(scales) ** 2 * (X @ X)) ** 2, rtol=1e-5)


def test_a_plane_wave():
    wave = lambda x: jnp.exp(1j * (x @ W[0, 0]))
    assert_close(laplacian(wave)(X), -(W[0, 0] @ W[0, 0]) * wave(X))


def test_it_nests_in_itself_and_in_other_operators():
    assert_close(laplacian(laplacian(lambda x: (x @ x) ** 3))(X), 42 * 20 * (X @ X))
    # The inner function closes over the outer point, whose perturbation is not its own.
    outer = lambda x: laplacian(lambda y: (x @ x) * (y @ y) * (x @ y))(x)
    assert_close(laplacian(outer)(X), 10 * 20 * (X @ X))
    scaled = lambda p: laplacian(lambda x: jnp.exp(p * x.sum()))(jnp.zeros(3)) * p
    for modes in ("fr", "rr"):
        assert_close(jax.jit(derivative(scaled, modes))(2.0), 36)
    assert_close(fdiff.taylor(scaled, 3)(2, 1), [24, 36, 18, 3])


def test_through_solves_and_loops():
    length = lambda x: fdiff.root(lambda r: r * r - x @ x, 1.0)
    fourth = lambda x: fdiff.while_loop(lambda y: y < 9, lambda y: y * (x @ x), 1.0)
    found = jax.jit(laplacian(lambda x: (length(x), fourth(x))))(X)
    assert_close(found, [2 / (X @ X) ** 0.5, 72 * (X @ X) ** 3], 1e-8)
    assert is_loud(lambda: laplacian(lambda x: fdiff.root(lambda r: r * r + x @ x, 1.0))(X))


def test_pytrees_and_argnums():
    f = lambda k, p, *, n: {"y": k * p["x"] ** n * (p["v"] @ p["v"]), "n": n, "s": p["s"], "c": 1.0}
    point = {"x": 2, "v": jnp.ones(2), "s": "a"}
    assert laplacian(f, 1)(5, point, n=3) == {"y": 280, "n": None, "s": None, "c": 0}
    assert laplacian(lambda a, b: a**2 * b**2, (0, 1))(1, 2) == 10
    assert laplacian(lambda x: x.sum() + 1)(jnp.zeros(0)) == 0


def test_python_may_branch_on_values():
    f = lambda p: (p[0] ** 3 * p[1] ** 2 if p[0] > 0 else p[1], "a")
    assert laplacian(f)((2.0, 1.0)) == (28, None)


def test_many_directions_are_taken_in_turns():
    x, f = np.linspace(0, 1, 1001), lambda x: jnp.sin(x).sum() + x.sum() ** 2
    value, slope = jax.value_and_grad(laplacian(f))(x)
    assert_close(value, 2 * len(x) - np.sin(x).sum())
    assert_close(slope, -np.cos(x))
    code = jax.make_jaxpr(jax.grad(laplacian(f)))(x).jaxpr
    assert max(out.aval.size for eqn in equations(code) for out in eqn.outvars) < x.size**2 / 3


def test_a_layer_takes_one_product_for_all_directions_and_one_for_their_sum():
    layers = lambda x: jnp.tanh(jnp.tanh(x @ W[0]) @ W[1]) ** 2 @ W[2]
    code = jax.make_jaxpr(laplacian(layers))(X).jaxpr
    products = [e.outvars[0].aval.size for e in equations(code) if e.primitive is lax.dot_general_p]
    assert sorted(products) == [3, 3, 3, 3, 9, 9]


def test_the_reference_agrees():
    def program(ad, x):
        f = lambda p: {"a": ad.math.exp(p[0] * p[1]) / p[2], "b": p[0] ** 4}
        return ad.laplacian(f)(x), ad.laplacian(ad.laplacian(f))(x)

    report = cross_check(program, tuple(X.tolist()), devices=["cpu"])
    assert report, str(report)
    assert reference.laplacian(lambda k, x: (k * x[0] ** 3, "a"), 1)(2, [1, 5]) == (12, None)


def test_it_lowers_for_accelerators():
    assert_lowers_for_accelerators(laplacian(lambda x: jnp.tanh(x @ W[0]).sum()), X)


def test_refusals():
    with pytest.raises(TypeError, match="complex"):
        laplacian(jnp.abs)(1j)
    with pytest.raises(fdiff.NotDifferentiableError, match=r"laplacian cannot trace.*test_lapl"):
        laplacian(lambda x: np.sin(x).sum())(X)


def test_a_backward_rule_with_a_constant_term_is_loud():
    penalised = jax.custom_vjp(lambda a: a)
    penalised.defvjp(lambda a: (a, a), lambda a, g: (g + a / 10,))
    assert jnp.isnan(fdiff.laplacian(lambda x: penalised(x) ** 2)(1.0))
