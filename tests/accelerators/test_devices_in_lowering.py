"""What a lowering needs of its devices, and what some devices lack."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning

import fdiff
from fdiff._device import callbacks
from fdiff._linalg.vector import Vector


def partitioned(x):
    same = custom_partitioning(lambda x: x)
    same.def_partition(lambda *_: None, sharding_rule="... -> ...")
    ruled = jax.custom_jvp(lambda x: same(x))
    ruled.defjvp(lambda x, dx: (ruled(*x), dx[0]))
    return ruled(x)


def inspected(x):
    jax.debug.inspect_array_sharding(x, callback=lambda _: None)
    return x


def placed_callback(x):
    with jax.ensure_compile_time_eval():
        first = jnp.zeros(()).sharding
    io_callback(lambda _: None, None, jax.lax.stop_gradient(x), sharding=first)
    return x


def doubled(g, p):
    return fdiff.while_loop(lambda x: x < 1.5 * p, lambda x: 2 * g(x), p)


@pytest.mark.parametrize("g", [partitioned, inspected, placed_callback])
def test_code_that_needs_the_devices_inside_a_nest_of_loops(g):
    halved = lambda x: doubled(g, x) / 2
    assert jax.jit(lambda p: doubled(halved, p))(1.0) == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda p: fdiff.root(lambda x: partitioned(x) - 2 * p, 1.0),
        lambda p: fdiff.odeint(lambda y, t: partitioned(2 * p + 0 * y), 0.0, [0, 1])[1],
    ],
    ids=["solve", "ODE"],
)
def test_it_has_derivatives_too(f):
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(f))(1.0), [2, 2])


@pytest.mark.sweep
def test_no_kernel_is_marked_on_two_devices():
    code = """import jax, jax.numpy as jnp, fdiff
jax.config.update("jax_num_cpu_devices", 2)
spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
f = lambda y: fdiff.odeint(lambda y, t: -y, y, [0, 1])[1]
assert "xla_cpu_small_call" not in jax.jit(f, out_shardings=spread).lower(jnp.ones(4)).as_text()"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_tpu_is_not_asked_for_the_bits_of_a_float64():
    # A callback itself cannot be lowered for a device that is absent.
    f = lambda x: (Vector([x]).largest(), callbacks._from_words(callbacks._to_words(x), x.dtype))
    text = jax.jit(f).trace(np.ones(3)).lower(lowering_platforms=("tpu",)).as_text()
    assert not [line for line in text.splitlines() if "bitcast_convert" in line and "f64" in line]


def test_a_float64_travels_there_as_a_sum(monkeypatch):
    monkeypatch.setattr(callbacks, "SUMMING", jax.default_backend())
    given = [np.array([np.pi, -np.inf, 0]), np.array([[np.e + 1j / 3]]), np.array(2**40)]
    negated = lambda *xs: callbacks.callback(lambda *xs: [-x for x in xs], given, *xs)
    for found, x in zip(jax.jit(negated)(*map(jnp.asarray, given)), given):
        np.testing.assert_allclose(found, -x, rtol=1e-14)
