"""An optimal value takes any of a family of optima, but no plateau and no flat saddle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fdiff import ConvergenceError, argmin, max_value, min_value

pytestmark = pytest.mark.usefixtures("float32")
FORMS = {"scalar": ((), None), "dense": (3, None), "matrix-free": (3, "newton-krylov")}


@pytest.mark.parametrize(("shape", "method"), FORMS.values(), ids=FORMS)
def test_only_a_true_minimum_gives_a_value(shape, method):
    @jax.jit
    def least(weights, start):
        def f(x):
            t, rest = x.sum(), ((x - x.mean()) ** 2).sum()
            terms = t**6 - t**4, -jnp.exp(-((t - 14) ** 2)), jnp.maximum(1 - t, 0) ** 2, t**3
            return jnp.stack(terms) @ weights + rest

        return min_value(f, jnp.full(shape, start), method=method)

    saddle, tail, hinge, inflection = np.eye(4)
    assert least(hinge, 0.0) == pytest.approx(0, abs=1e-9)
    assert least(hinge, 2.0) == pytest.approx(0, abs=1e-9)
    assert np.isnan(least(inflection, 0.0))
    for weights, exact in ((saddle, -4 / 27), (tail, -1)):
        found = least(weights, 0.0)
        assert np.isnan(found) or found == pytest.approx(exact, rel=1e-4)


def test_a_slope_that_fades_is_unbounded():
    with pytest.raises(ConvergenceError, match="without end"):
        max_value(jnp.log, 1.0)


def test_a_ring_of_minima_has_a_value_and_a_gradient():
    least = lambda p: min_value(lambda x: (x @ x) ** 2 - p * (x @ x), jnp.array([0.3, 0.1, -1]))
    p = np.linspace(0.5, 20, 30)
    assert_allclose(jax.vmap(jax.value_and_grad(least))(p), [-(p**2) / 4, -p / 2], rtol=1e-4)


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_a_narrow_well_whose_tail_has_underflowed_is_no_family(method):
    @jax.jit
    def least(height):
        f = lambda x: height * jnp.exp(-((x[0] - 300) ** 2)) + (x[1] - 1) ** 2 + x[2] ** 2
        return min_value(f, jnp.full(3, 0.1), method=method)

    assert np.isnan(least(-1.0))
    assert least(1.0) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("method", [None, "newton-krylov"])
def test_a_flat_minimum_has_no_slope_where_a_family_has_one(method):
    @jax.jit
    def slope(ring, p, start):
        flat = lambda x, p: (x[0] + x[1] - 2 * p) ** 4 + (x[0] - x[1]) ** 2 + (x[2] - p) ** 2
        f = lambda x, p: jnp.where(ring, (x @ x - p - 1) ** 2, flat(x, p))
        solve = lambda p: argmin(lambda x: f(x, p), start, isolated=False, method=method)
        return jax.jvp(solve, (p,), (1.0,))

    for p, start in ((0.0, 0.0), (0.0, 1.0), (1.0, 1.0)):
        x, dx = slope(False, p, np.full(3, start))
        assert_allclose(x, p, atol=0.02)
        assert np.isnan(dx).all() or np.allclose(dx, 1, atol=1e-2)
    x, dx = slope(True, 1.0, np.array([0.3, 0.1, -1]))
    assert 2 * x @ dx == pytest.approx(1, rel=1e-3)
