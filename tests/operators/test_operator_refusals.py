"""Each refusal names its cause, the user's line and the fix."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fdiff import D, NotDifferentiableError, grad, hessian, hvp, jacobian, jvp_J, vjp_J


def branches(x):
    return x if x > 0 else -x


def leaves_jax(x):
    return math.sin(x)


def calls_back(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), x)


def loops(x):
    return lax.while_loop(lambda y: y < 9, lambda y: y * x, 1.0)


def backward_only(x):
    return _identity(x)


_identity = jax.custom_vjp(lambda x: x)
_identity.defvjp(lambda x: (x, None), lambda _, g: (g,))


@pytest.mark.parametrize(
    ("f", "operator", "fix"),
    [
        (branches, lambda f: jax.jit(D(f)), "fdiff.math.where"),
        (branches, lambda f: lambda x: jax.vmap(hessian(f))(np.full(2, x)), "fdiff.math.where"),
        (branches, lambda f: D(f, order=21), "fdiff.math.where"),
        (leaves_jax, grad, "fdiff.blackbox"),
        (leaves_jax, jacobian, "fdiff.blackbox"),
        (calls_back, D, "fdiff.blackbox"),
        (loops, grad, "fdiff.while_loop"),
        (loops, lambda f: jax.jit(D(f, mode="reverse")), "fdiff.while_loop"),
        (loops, lambda f: lambda x: vjp_J(f)(x)[1](1), "fdiff.while_loop"),
        (backward_only, D, 'mode="reverse"'),
    ],
)
def test_what_jax_refuses(f, operator, fix):
    with pytest.raises(NotDifferentiableError) as refusal:
        operator(f)(2.0)
    assert fix in str(refusal.value)
    assert f"{__file__}:{f.__code__.co_firstlineno + 1}" in str(refusal.value)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: D(3.0), TypeError, "f must be a function"),
        (lambda: D(abs, mode="auto"), ValueError, "mode"),
        (lambda: D(abs, order=-1), ValueError, "order"),
        (lambda: D(abs, order=1001), ValueError, "order"),
        (lambda: D(abs, order=1.5), TypeError, "order"),
        (lambda: D(abs, (0, 1)), TypeError, "argnums"),
        (lambda: D(abs)(np.ones(3)), TypeError, "grad or jacobian.*vmap"),
        (lambda: D(abs)(True), TypeError, "one number, not bool"),
        (lambda: grad(abs, 1)(1.0), TypeError, "argnums=1"),
        (lambda: grad(abs, 0.0)(1.0), TypeError, "argnums"),
        (lambda: grad(abs, (0, -1))(1.0), ValueError, "twice"),
        (lambda: grad(abs)(np.ones(3)), TypeError, "Use jacobian"),
        (lambda: grad(lambda x: 1j * x)(1.0), TypeError, "real"),
        (lambda: grad(abs, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: jacobian(jnp.conj)(1j), TypeError, "complex"),
        (lambda: hessian(abs)(1j), TypeError, "complex"),
        (lambda: hessian(abs, flat=True)(np.ones(2)), TypeError, "one number"),
        (lambda: hvp(sum)((1.0, 2.0), 1.0), TypeError, "structure"),
        (lambda: jvp_J(abs)(np.ones(2), 1.0), TypeError, "shape"),
        (lambda: jvp_J(abs)(1.0, 1j), TypeError, "complex"),
        (lambda: vjp_J(abs)(1.0, 1.0), TypeError, "backprop"),
        (lambda: vjp_J(lambda x: (x, x))(1.0)[1](1.0), TypeError, "structure"),
    ],
)
def test_bad_arguments_are_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
