"""Asking for a precision, and finding the one that a function really has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff
from fdiff._compile.linear import Linear, like
from fdiff._jaxpr.precision import check, products, roundoff
from fdiff._tracing.closures import stage

HALF, BRAIN, SINGLE = 2.0**-10, 2.0**-7, 2.0**-23
EYE = np.eye(4, dtype=np.float32)
# Exact in float32, and 1 in TF32 and in bfloat16.
FINE = np.full(4, 1 + 2.0**-12, np.float32)
coarse = lambda x: x.astype(jnp.bfloat16).astype(x.dtype)
found = lambda f, dtype=float: roundoff([stage(f, jnp.ones(4, dtype))])


def test_the_emulation_rounds_only_what_a_device_would(rounded):
    image, kernel = FINE[None, None], np.ones((1, 1, 1), np.float32)
    for precision, expected in ((None, 1), ("default", 1), ("highest", FINE[0])):
        assert jnp.dot(EYE, FINE, precision=precision)[0] == expected
        assert lax.conv(image, kernel, (1,), "VALID", precision)[0, 0, 0] == expected


@pytest.mark.parametrize("bad", ["high", None, lax.Precision.HIGHEST, np.ones(2)])
def test_other_precisions_are_refused(bad):
    with pytest.raises(ValueError, match='root: precision must be "highest" or "default"'):
        check("root", bad)


def test_the_innermost_request_holds_unless_the_user_has_a_setting(rounded):
    product = jax.jit(lambda x: lax.scan(lambda x, _: (EYE @ x, None), x, length=2)[0])
    with products("highest"):
        assert found(product) == 0
        with products("default"):
            assert found(product) == rounded
            with products("highest"):
                assert found(product) == 0
        with jax.default_matmul_precision("bfloat16"), products("highest"):
            assert found(product) == rounded
    with jax.default_matmul_precision("highest"), products("default"), products("default"):
        assert found(product) == 0
    assert found(product) == rounded


def test_a_construct_keeps_its_precision_for_rules_traced_later(rounded):
    copy = jax.custom_jvp(lambda x: x)
    copy.defjvp(lambda xs, dxs: (xs[0], EYE @ dxs[0]))

    def f(x):
        with products("highest"):
            step = lambda state: (state[0] + 1, copy(state[1]))
            return fdiff.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    for g in (f, jax.jit(f)):
        assert jax.jvp(g, (FINE,), (FINE,))[1][0] == FINE[0]
        assert jax.vjp(g, FINE)[1](FINE)[0][0] == FINE[0]


def test_a_compiled_linear_map_keeps_its_precision_for_a_backward_rule(rounded):
    copy = jax.custom_vjp(lambda x: x)
    copy.defvjp(lambda x: (x, None), lambda _, ct: (EYE @ ct,))
    f = jax.custom_jvp(lambda x: x)

    @f.defjvp
    def _(xs, dxs):
        with products("highest"):
            rule = lambda _, x, dx: jax.linearize(copy, x)[1](dx)
            return xs[0], Linear(rule, None, (like(*dxs), like(*xs)), raises=False)(*xs, *dxs)

    assert jax.vjp(f, FINE)[1](FINE)[0][0] == FINE[0]


def test_a_plain_cpu_multiplies_exactly(float32):
    assert found(lambda x: EYE @ x) == 0


def test_products_are_measured_inside_any_transform(rounded):
    seen = []
    f = lambda x: seen.append(found(lambda x: EYE @ x)) or x.sum()
    jax.jit(jax.vmap(jax.grad(f)))(EYE)
    mesh = jax.make_mesh((1,), ("i",))
    with jax.set_mesh(mesh):
        jax.jit(jax.shard_map(f, in_specs=jax.P(), out_specs=jax.P()))(FINE)
    assert seen == [rounded] * 2
    assert found(lambda x: x + jnp.dot(EYE, FINE)) == 0


def _late(x):
    """The rounded value reaches the result on the third turn."""
    step = lambda c, _: ((coarse(x), c[0], c[1]), None)
    return lax.scan(step, (jnp.zeros(4),) * 3, length=3)[0][2]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (jnp.sin, 0),
        (coarse, BRAIN),
        (lambda x: x.astype(jnp.float16), HALF),
        (lambda x: jnp.sin(x.astype(jnp.float32)) + x, SINGLE),
        (lambda x: (1j * x).astype(jnp.complex64), SINGLE),
        (lambda x: lax.reduce_precision(x, 8, 10), HALF),
        (lambda x: jnp.dot(EYE, x, precision="BF16_BF16_F32"), BRAIN),
        (lambda x: jnp.dot(EYE, x, precision="BF16_BF16_F32_X3"), BRAIN**2),
        (lambda x: jnp.dot(EYE, x, precision="BF16_BF16_F32_X6"), BRAIN**3),
        (lambda x: jnp.dot(EYE, x, precision=lax.DotAlgorithm(*[jnp.float16] * 3)), HALF),
        (lambda x: jnp.linalg.solve(EYE + jnp.diag(x), x), 0),
        (lambda x: x * jnp.asarray(FINE, jnp.bfloat16), 0),
        (lambda x: x * coarse(jnp.arange(4.0)), 0),
        (lambda x: x * (coarse(x) > 0).astype(jnp.float32), 0),
        (lambda x: (coarse(x), x)[1], 0),
        (lambda x: jax.jit(lambda a, b: (coarse(a), b * coarse(jnp.ones(4))))(x, x)[1], 0),
        (
            lambda x: jax.checkpoint(jax.custom_gradient(lambda x: (coarse(x), lambda g: g)))(x),
            BRAIN,
        ),
        (lambda x: lax.cond(x[0] > 0, jnp.sin, coarse, x), BRAIN),
        (lambda x: lax.while_loop(lambda y: y[0] < 9, lambda y: 2 * coarse(y), x), BRAIN),
        (lambda x: lax.while_loop(lambda y: coarse(y)[0] < 9, lambda y: 2 * y, x), 0),
        (_late, BRAIN),
        (lambda x: fdiff.odeint(lambda y, t: x - coarse(y), jnp.ones(4), [0, 1]), BRAIN),
        (lambda x: x + fdiff.odeint(lambda y, t: -coarse(y), jnp.ones(4), [0, 1]), 0),
    ],
)
def test_only_rounding_between_arguments_and_results_counts(f, expected):
    assert found(f) == expected
