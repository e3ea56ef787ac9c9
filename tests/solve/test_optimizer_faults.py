"""Optimizers that stand still or fail, and results that cannot be repeated to the last bit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fdiff
from fdiff._solve.rules.kinks import _agree
from fdiff.kinks._nearby import Probe


def test_a_warm_up_from_zero_with_a_gradient_that_varies(float32):
    random = np.random.default_rng(0)
    varied = lambda x: np.float32(2 * (x - 1) * (1 + 1.2e-7 * random.integers(-2, 3, x.shape)))
    slope = jax.custom_jvp(lambda x: jax.pure_callback(varied, x, x, vmap_method="broadcast_all"))
    slope.defjvp(lambda x, dx: (slope(*x), 2 * dx[0]))
    f = jax.custom_jvp(lambda x: ((x - 1) ** 2).sum())
    f.defjvp(lambda x, dx: (f(*x), slope(*x) @ dx[0]))
    method = optax.sgd(optax.linear_schedule(0, 0.2, 5))
    np.testing.assert_allclose(fdiff.argmin(f, jnp.full(3, 0.3), method=method), 1, rtol=1e-5)


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_an_optimizer_raises_its_own_error(kind):
    def update(updates, state, params=None):
        raise kind("its own")

    with pytest.raises(kind, match="its own"):
        fdiff.argmin(jnp.cosh, 1.0, method=optax.GradientTransformation(lambda _: (), update))


def test_two_solves_for_a_kink_need_agree_only_to_rounding():
    probes = lambda *slopes: [Probe(None, jnp.array(slopes), None, None)]
    assert _agree(probes(1.0, 0.0), probes(1 + 1e-15, 1e-17))
    assert not _agree(probes(1.0, 1e-6), probes(1.0, -1e-6))
