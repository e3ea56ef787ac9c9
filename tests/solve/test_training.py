"""Solves in training loops and at scale: budgets, preconditioners and batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import fdiff
from experiments.bratu import bratu, fast_poisson
from experiments.products import Counter
from fdiff import ConvergenceError, argmin, fixed_point, least_squares, root, truncated

_random = np.random.default_rng(0)
NORMAL, X = np.float32(_random.normal(size=(64, 64)) / 8), np.float32(_random.normal(size=(8, 64)))


def test_an_unchecked_gradient_of_a_diverging_layer_is_finite_and_cheap(float32):
    count = Counter()

    def total(w):
        layer = lambda z: jnp.tanh(count(z) @ w + X / 4)
        return fixed_point(layer, 0 * X, method="iterate", max_steps=30, check=False).sum()

    slope = jax.jit(jax.grad(total))(1.7 * NORMAL)
    assert np.isfinite(slope).all() and abs(slope).max() > 0
    assert count.read() < 1500


def test_an_unchecked_gradient_is_right_where_it_can_be(float32):
    layer = lambda w: lambda z: jnp.tanh(z @ w + X)
    budget = {"method": "iterate", "max_steps": 60, "check": False}
    unrolled = lambda w: jax.lax.fori_loop(0, 100, lambda _, z: layer(w)(z), 0 * X).sum()
    slope = jax.grad(lambda w: fixed_point(layer(w), 0 * X, **budget).sum())(0.9 * NORMAL)
    assert_allclose(slope, jax.grad(unrolled)(0.9 * NORMAL), atol=1e-3)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(("steps", "damping"), [(0, 0.0), (1, 0.0), (3, 0.5), (6, 0.0), (999, 0.1)])
def test_truncated_gives_the_least_residual_of_its_krylov_space(mode, steps, damping):
    a = np.eye(6) + 3 * np.float64(NORMAL[:6, :6])
    options = {"linear_solve": truncated(steps, damping=damping)}
    slope = mode(lambda p: root(lambda x: a @ x - p, jnp.zeros(6), **options))(jnp.ones(6))
    shifted, unit = (a if mode is jax.jacfwd else a.T) + damping * np.eye(6), np.eye(6)[0]
    basis = np.transpose([np.linalg.matrix_power(shifted, k) @ unit for k in range(min(steps, 6))])
    expected = basis @ np.linalg.lstsq(shifted @ basis, unit)[0] if steps else unit
    assert_allclose(slope[:, 0] if mode is jax.jacfwd else slope[0], expected, atol=1e-9)


@pytest.mark.parametrize("steps", [5, 250])
def test_truncated_keeps_its_budget(steps):
    count, spectrum = Counter(), np.geomspace(1, 1e6, 2000)
    jax.jit(lambda b: truncated(steps)(lambda v: count(v) * spectrum, b))(jnp.ones(2000))
    assert count.read() == steps


@pytest.mark.parametrize("options", [{"steps": -1}, {"steps": 2.5}, {"steps": 3, "damping": -1.0}])
def test_truncated_refuses_a_bad_budget(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        truncated(**options)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.sweep
def test_a_preconditioner_makes_the_products_independent_of_the_grid(x64):
    counts, centres = [], []
    for n in (31, 255):
        count = Counter()

        def centre(p, n=n, count=count):
            f = lambda u: bratu(count(u), p)
            return root(f, jnp.zeros((n, n)), precondition=fast_poisson)[n // 2, n // 2]

        with jax.enable_x64(x64):
            centres.append(jax.jit(jax.value_and_grad(centre))(1.0))
        counts.append(count.read())
    assert counts[1] < 2 * counts[0]
    # From a sparse Newton iteration in SciPy on the finer grid.
    assert_allclose(centres, [[0.0781001, 0.0829372]] * 2, rtol=2e-3)


@pytest.mark.parametrize("solver", [root, argmin, least_squares])
@pytest.mark.parametrize("quality", [1.0, 0.3])
def test_a_preconditioner_changes_no_answer_at_any_order(solver, quality):
    a = np.float64(NORMAL[:9, :9] @ NORMAL[:9, :9].T) + np.eye(9) / 20
    rough = quality * np.linalg.inv(a) + (1 - quality) * np.eye(9)

    def total(p):
        f = (
            (lambda x: x @ a @ x / 2 - p**3 * x.sum())
            if solver is argmin
            else lambda x: a @ x - p**3
        )
        return solver(f, jnp.zeros(9), precondition=lambda x, r: p * rough @ r).sum()

    assert_allclose(jax.hessian(total)(2.0), 12 * np.linalg.solve(a, np.ones(9)).sum(), rtol=1e-7)


def test_a_useless_preconditioner_is_loud():
    with pytest.raises(ConvergenceError, match="precondition"):
        root(lambda x: x**3 - 2, jnp.ones(3), precondition=lambda x, r: r * jnp.nan)
    with pytest.raises(TypeError, match="precondition"):
        root(lambda x: x - 2, jnp.ones(3), precondition=lambda x, r: r[:2])


@pytest.mark.parametrize("solver", [root, argmin])
@pytest.mark.sweep
def test_a_batch_in_one_array_converges_as_its_members_do(solver):
    turns = np.linalg.qr(np.random.default_rng(1).normal(size=(400, 4, 4)))[0]
    spectra = 10 ** np.random.default_rng(2).uniform(-4, 0, size=(400, 1, 4))
    a, counts = turns * spectra @ turns.mT, []
    for shape in [(400, 4), (1600,)]:
        count = Counter()

        def total(b, shape=shape, count=count):
            times = lambda x: (a * count(x).reshape(400, 1, 4)).sum(-1).reshape(shape)
            f = (
                (lambda x: (x * (times(x) / 2 - b)).sum())
                if solver is argmin
                else lambda x: times(x) - b
            )
            return solver(f, jnp.zeros(shape)).sum()

        slope = jax.jit(jax.grad(total))(jnp.ones(shape))
        assert_allclose(slope.ravel(), np.linalg.solve(a, np.ones(4)).ravel(), rtol=1e-5, atol=1e-4)
        counts.append(count.read())
    assert counts[0] < counts[1] / 4


@pytest.mark.sweep
def test_the_hypergradient_of_a_network_in_float32():
    digits = load_digits()
    pixels, labels = np.float32(digits.data[:400] / 16), digits.target[:400]
    sizes = [(64, 12), (12,), (12, 10), (10,)]
    start = [np.float32(np.random.default_rng(0).normal(size=s) / 10) for s in sizes]

    def losses(w, rows):
        logits = jnp.tanh(pixels[rows] @ w[0] + w[1]) @ w[2] + w[3]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])

    penalty = lambda w: 1e-3 * sum((leaf**2).sum() for leaf in w)
    inner = lambda w, weights: (weights * losses(w, slice(200))).mean() + penalty(w)
    outer = lambda w: losses(w, slice(200, None)).mean()

    def validation(weights):
        w = argmin(lambda w: inner(w, weights), start)
        return outer(w), w

    with jax.enable_x64(False):
        slope, w = jax.jit(jax.grad(validation, has_aux=True))(np.ones(200, np.float32))
    flat, unravel = jax.flatten_util.ravel_pytree([np.float64(leaf) for leaf in w])
    gradient = jax.grad(lambda v, weights: inner(unravel(v), weights))
    hessian, mixed = jax.jit(jax.jacfwd(gradient, (0, 1)))(flat, np.ones(200))
    expected = -np.linalg.solve(hessian, jax.grad(lambda v: outer(unravel(v)))(flat)) @ mixed
    assert_allclose(slope, expected, atol=2e-3 * abs(expected).max())


OPTIMIZERS = {
    "opaque sam": lambda: optax.contrib.sam(
        optax.sgd(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(1e-9)), opaque_mode=True
    ),
    "polyak in steps": lambda: optax.MultiSteps(optax.polyak_sgd(), 2),
    "descent in steps": lambda: optax.MultiSteps(optax.sgd(0.3), 2),
    "lbfgs": optax.lbfgs,
    "plateau": lambda: optax.chain(optax.sgd(0.3), optax.contrib.reduce_on_plateau(patience=99)),
    "sophia": lambda: optax.contrib.sophia(optax.linear_schedule(0.05, 0, 2000), weight_decay=0),
    "polyak if finite": lambda: optax.apply_if_finite(optax.polyak_sgd(), 3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gets_the_arguments_that_it_needs(name):
    f = lambda p: lambda x: ((x - p) ** 2).sum()
    solve = lambda p: argmin(f(p), jnp.zeros(3), method=OPTIMIZERS[name]()).sum()
    assert_allclose(fdiff.value_and_grad(solve)(1.5), (4.5, 3), rtol=1e-7)


def test_an_unchecked_overflow_is_not_hidden(float32):
    z = fixed_point(lambda z: 2 * z + 1, jnp.zeros(3), method="iterate", max_steps=200, check=False)
    assert (z > 1e37).all()
