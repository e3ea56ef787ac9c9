"""`fdiff.testing` where matrix products round as an accelerator's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fdiff import reference, testing

_random = np.random.default_rng(0)
W, X = np.float32(_random.normal(size=(9, 9)) / 3), np.float32(_random.normal(size=9))
half = lambda x: jnp.asarray(x, jnp.bfloat16)
PRODUCTS = {
    "unnamed": lambda x: W @ x,
    "the device's": lambda x: jnp.dot(W, x, precision="default"),
    "cast": lambda x: (half(W) @ half(x)).astype(x.dtype),
}


def _layer(product, slip):
    layer = jax.custom_jvp(lambda x: jnp.tanh(product(x)))
    layer.defjvp(lambda x, dx: (y := layer(*x), slip * (1 - y * y) * product(*dx)))
    return layer


@pytest.mark.parametrize(
    ("rounded", "product", "slip"),
    [
        ("tf32", "unnamed", 1.01),
        ("bfloat16", "unnamed", 1.01),
        ("tf32", "the device's", 1.2),
        ("bfloat16", "the device's", 1.5),
        ("tf32", "cast", 1.5),
    ],
    indirect=["rounded"],
)
def test_check_derivatives_tells_right_from_wrong(rounded, product, slip):
    report = testing.check_derivatives(_layer(PRODUCTS[product], 1), X)
    assert report, str(report)
    report = testing.check_derivatives(_layer(PRODUCTS[product], slip), X, order=1)
    assert [row.outcome for row in report.failures] == ["wrong"] * 4


def test_cross_check_tells_right_from_wrong(rounded):
    def program(slip):
        def run(ad, x):
            if ad is reference:
                return ad.grad(lambda x: sum(w * v for w, v in zip(W[0].tolist(), x)) ** 2)(x)
            return ad.grad(lambda x: slip * (W @ x)[0] ** 2)(x)

        return run

    assert testing.cross_check(program(1), X)
    assert not testing.cross_check(program(1.01), X)
    with jax.default_matmul_precision("default"):
        assert testing.cross_check(program(1), X)
        assert not testing.cross_check(program(1.2), X)


def test_audit_of_an_operator_with_a_product(rounded):
    v = np.float32([0.6, 0.8])
    D = lambda f: lambda x: v @ (v * jax.grad(f)(x))
    assert "wrong" not in {row.outcome for row in testing.audit(D)}
