"""fdiff beside JAX's settings, debugging tools, references, export and caches."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import fdiff
from fdiff import kinks, linalg
from tests.support import compilations


def sq(p):
    return fdiff.root(lambda x: x * x - p, 1.0)


def decayed(p, **options):
    return fdiff.odeint(lambda y, t: -p * y, jnp.ones(2), [0, 1], **options)[-1, 0]


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_cache_tells_random_number_settings_apart():
    key = jax.random.key(0)
    solve = lambda: fdiff.root(lambda x: x - jax.random.uniform(key, (3,)), jnp.zeros(3))
    solve()
    with jax.threefry_partitionable(False):
        np.testing.assert_allclose(solve(), jax.random.uniform(key, (3,)))


def test_first_use_from_three_threads():
    run("""import fdiff
from concurrent.futures import ThreadPoolExecutor
jobs = (lambda: fdiff.root(lambda x: x - 1, 0.0), lambda: fdiff.D(lambda x: x)(1.0),
        lambda: fdiff.odeint(lambda y, t: 1.0, 0.0, [0, 1])[-1])
assert all(abs(x - 1) < 1e-5 for x in ThreadPoolExecutor(3).map(lambda job: job(), jobs))""")


SEARCH = "fdiff, importlib.util; importlib.util.find_spec('jax'); import jax"


@pytest.mark.parametrize("imports", ["fdiff, jax", "jax, fdiff", SEARCH])
def test_the_first_solve_makes_nothing_trace_again(imports):
    run(f"""import {imports}
traces = []
f = jax.jit(lambda x: traces.append(x))
f(1.0), fdiff.root(lambda x: x - 1, 0.0), fdiff.checked, f(1.0)
assert len(traces) == 1""")


def test_checkify_sees_an_index_in_a_loop():
    step = lambda s: (s[0] + 1, s[1] + jnp.ones(3)[s[0]])
    total = lambda n: fdiff.while_loop(lambda s: s[0] < n, step, (0, 0.0))[1]
    run = checkify.checkify(jax.jit(total), checkify.index_checks)
    assert run(3)[0].get() is None
    assert "out-of-bounds" in run(5)[0].get()


def test_a_check_in_a_solve_counts_at_the_solution():
    def f(x, p):
        checkify.check(x > 2, "too small")
        return x * x - p

    run = jax.jit(
        checkify.checkify(jax.value_and_grad(lambda p: fdiff.root(lambda x: f(x, p), 1.0)))
    )
    error, found = run(9.0)
    assert error.get() is None
    np.testing.assert_allclose(found, [3, 1 / 6])
    assert "too small" in run(2.0)[0].get()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_references_are_refused_by_name(transform):
    scale = jax.new_ref(jnp.array(2.0))
    solve = lambda p: fdiff.root(lambda x: x - p * scale[...], 1.0)
    loop = lambda p: fdiff.while_loop(lambda x: x < 9, lambda x: x * scale[...], p)
    for f in (solve, loop):
        with pytest.raises(fdiff.FdiffError, match="new_ref"):
            transform(f)(1.0)


def test_export_with_a_symbolic_batch():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), float)
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda p: decayed(sq(p)))))
    found = jax.export.export(both)(batch).call(jnp.array([1.0, 4.0]))
    np.testing.assert_allclose(found, np.exp([-1, -2]) * np.array([[1, 1], [-0.5, -0.25]]), 1e-6)


def test_debug_nans_without_jit():
    with jax.debug_nans(), jax.disable_jit():
        np.testing.assert_allclose([sq(4.0), decayed(1.0)], [2, np.exp(-1)], rtol=1e-7)


def _bounded(p):
    objective = lambda x: ((x - p * jnp.array([-1.0, 1.0, 2.0])) ** 2).sum()
    return fdiff.argmin(objective, jnp.zeros(3), bounds=(0.0, 1.5), ineq=lambda x: x[1] - 9.0)[1]


def _bounced(p):
    kick = fdiff.Event(lambda y, t: t - 0.5, lambda y, t: y + p)
    return fdiff.odeint(lambda y, t: jnp.where(t > 0.2, p, 0.0), 0.0, [0, 1], events=[kick])[-1]


# Each with its value and slope at 1.
STRICT = {
    "root": (sq, 1, 0.5),
    "fixed_point": (lambda p: fdiff.fixed_point(lambda x: x / 2.0 + p, jnp.zeros(2))[0], 2, 2),
    "least_squares": (lambda p: fdiff.least_squares(lambda x: x - p, jnp.zeros(2))[0], 1, 1),
    "constraints": (_bounded, 1, 1),
    "min_value": (lambda p: fdiff.min_value(lambda x: x * x - 2.0 * p * x, 0.0), -1, -2),
    "loop": (lambda p: fdiff.while_loop(lambda x: x < 3.0, lambda x: 2.0 * x, p), 4, 4),
    "ode": (decayed, 1 / np.e, -1 / np.e),
    "dae": (lambda p: decayed(p, mass=jnp.array([1.0, 0.0])), 1 / np.e, -1 / np.e),
    "events": (_bounced, 1.8, 1.8),
    "quad": (lambda p: fdiff.quad(lambda x: p * x, 0.0, p), 0.5, 1.5),
    "funm": (lambda p: linalg.funm(jnp.log, p * jnp.eye(2))[0, 0], 0, 1),
    "det": (lambda p: linalg.det(p * jnp.eye(4)), 1, 4),
    "polar": (lambda p: linalg.polar(p * jnp.eye(2))[1][0, 0], 1, 1),
    "taylor": (lambda p: fdiff.taylor(lambda x: jnp.exp(x - 1.0), 2)(p, 1.0)[2], 0.5, 0.5),
    "resolve": (kinks.resolve(lambda p: jax.nn.relu(p - 1.0) - jax.nn.relu(1.0 - p)), 0, 1),
    "blackbox": (fdiff.blackbox(np.square), 1, 2),
}


@pytest.mark.parametrize("name", STRICT)
def test_the_strict_modes(name):
    f, *expected = STRICT[name]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.value_and_grad(f)(jnp.ones(()))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.sweep
def test_a_black_box_in_a_large_solve_with_x64_in_this_thread_only():
    run("""import jax, jax.numpy as jnp, numpy as np, fdiff
with jax.enable_x64():
    options = {"method": "iterate", "check": False, "rtol": 1e-12}
    x = fdiff.fixed_point(fdiff.blackbox(np.cos), jnp.zeros(50_000), **options)
    assert x.dtype == np.float64 and abs(x - 0.7390851332151607).max() < 1e-8""")


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"])
@pytest.mark.sweep
def test_announced_defaults(flag):
    if flag not in jax.config.values:
        pytest.skip("this release does not have it")
    jax.config.update(flag, True)
    try:
        double = jax.custom_vjp(lambda x: 2 * x)
        double.defvjp(lambda x: (2 * x, None), lambda _, d: (2 * d,))
        triple = jax.custom_jvp(lambda x: 3 * x)
        triple.defjvp(lambda x, d: (3 * x[0], 3 * d[0]))
        saved = jax.checkpoint(lambda x: 2 * x)
        for twice in (double, saved):
            f = lambda p, g=twice: fdiff.root(lambda x: x * x + g(x) + triple(x) - p, 2.0)
            assert jax.grad(f)(6.0) == pytest.approx(1 / 7)
            f(6.0)
            with compilations() as seen:
                assert f(14.0) == pytest.approx(2)
            assert not seen
        ruled = jax.custom_jvp(lambda p: sq(p))
        ruled.defjvp(lambda p, d: (sq(*p), d[0]))
        for hidden in (jax.checkpoint(sq), ruled):
            with pytest.raises(fdiff.ConvergenceError):
                fdiff.checked(jax.jit(hidden))(-1.0)
    finally:
        jax.config.update(flag, False)


def test_clearing_jax_caches_lets_go_of_compiled_solves():
    sq(2.0)
    jax.clear_caches()
    with compilations() as seen:
        sq(2.0)
    assert seen
