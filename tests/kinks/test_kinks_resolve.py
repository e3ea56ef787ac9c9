"""Policies, control flow, custom rules and masks under `resolve`; `one_sided`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu

import fdiff
from fdiff.kinks import one_sided, resolve
from tests.support import assert_lowers_for_accelerators, derivative

TIED = np.array([2.0, 1.0, 2.0, 2.0])
close = np.testing.assert_allclose


def identity(x):
    return relu(x) - relu(-x)


def slopes(f, x, **policies):
    return jax.jit(jax.jacrev(resolve(f, **policies)))(x)


@pytest.mark.parametrize(
    ("policy", "share", "reduced", "ordered"),
    [
        ("first", 1, [1, 0, 0, 0], [0, 0, 0, 1]),
        ("second", 0, [0, 0, 0, 1], [1, 0, 0, 0]),
        ("mean", 0.5, [1 / 3, 0, 1 / 3, 1 / 3], [1 / 3, 0, 1 / 3, 1 / 3]),
        (lambda x, y: (0.25, 0.75), 0.25, [1 / 16, 0, 3 / 16, 3 / 4], [0.75, 0, 0, 0.25]),
    ],
)
def test_max_follows_the_order_that_the_user_wrote(policy, share, reduced, ordered):
    def f(v):
        x = v[0] - 2
        first = [jnp.maximum(x, 0), jnp.minimum(x, 0), relu(x), jnp.clip(x, 0, 1)]
        first += [jnp.clip(x, -1, 0), lax.clamp(0.0, x, 1.0), lax.cummax(v)[2]]
        return jnp.stack(first), jnp.maximum(0, x), v.max(), (-v).min(), jnp.sort(v)[-1]

    first, second, largest, smallest, last = slopes(f, TIED, max=policy)
    close(first[:, 0], share)
    close(second[0], 1 - share)
    close([largest, -smallest, last], [reduced, reduced, ordered])


def test_slopes_of_abs_and_sqrt():
    f = lambda v: (jnp.abs(v - 1).sum(), jnp.sqrt(v).sum())
    v = np.array([0.0, 1.0, 4.0])
    close(slopes(f, v, abs=0.25, sqrt=7), [[-1, 0.25, 1], [7, 0.5, 0.25]])
    close(slopes(f, v, abs=lambda x: x - 1, sqrt=lambda x: 0), [[-1, -1, 1], [0, 0.5, 0.25]])


def test_selected_keeps_the_branch_and_still_masks():
    f = lambda x: jnp.where(x == 0, 0, 2 * x) + jnp.where(x > 0, jnp.log(x), 0)
    assert slopes(f, 0.0, where="selected") == 0


def test_the_innermost_policy_wins():
    inner = resolve(lambda x: relu(x) + jnp.abs(x) + jnp.sqrt(x), max="first", abs=10, sqrt=100)
    assert slopes(lambda x: inner(x) + relu(x) + jnp.abs(x), 0.0, max="mean", abs=0) == 111.5


@pytest.mark.parametrize(
    "bad", [{"max": "last"}, {"max": 1}, {"abs": "mean"}, {"sqrt": None}, {"where": abs}]
)
def test_bad_policies_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must be"):
        resolve(jnp.abs, **bad)


def test_python_branches_are_refused_with_the_line():
    with pytest.raises(fdiff.NotDifferentiableError, match=r"test_kinks_resolve\.py"):
        jax.grad(resolve(lambda x: x if x > 0 else -x))(1.0)


def test_data_stays_where_it_is():
    f = lambda w, data: jnp.where(data == 0, 5, w / data + relu(w * jnp.sqrt(data) - 2)).sum()
    assert jax.grad(jax.jit(resolve(f)))(3.0, np.array([0.0, 4.0])) == 2.25


def test_closures_and_mixed_derivatives():
    f = lambda x, y: resolve(lambda x: x * identity(y))(x)
    assert jax.jit(jax.grad(jax.grad(f), 1))(1.0, 0.0) == 1


def test_pytrees_in_float32(float32):
    f = lambda p, name: {"y": identity(p["x"]) * p["n"], "n": p["n"], "name": name}
    g = lambda x, n: resolve(f)({"x": x, "n": n}, name="a")["y"]
    slope = jax.jit(jax.grad(g))(0.0, 3)
    assert slope == 3 and slope.dtype == jnp.float32
    assert resolve(f)({"x": 1.0, "n": 2}, "a") == {"y": 2.0, "n": 2, "name": "a"}


def test_values_are_unchanged():
    f = lambda v: jnp.stack([1 / jnp.abs(-v), 1 / relu(-v), jnp.sqrt(v), v.max() * v, jnp.sort(v)])
    v = np.array([0.0, -0.0, np.nan, np.inf, -1.0])
    np.testing.assert_array_equal(jax.jit(lambda v: jax.jvp(resolve(f), (v,), (v,))[0])(v), f(v))


CONTROL = {
    "scan": lambda x: lax.scan(lambda c, _: (-identity(c), None), x, length=2)[0],
    "across turns": lambda x: lax.scan(lambda c, s: (c + s * relu(s * x), None), 0.0, SIGNS)[0],
    "cond": lambda x: lax.cond(x == 0, lambda: 0.0, lambda: identity(x)),
    "remat": lambda x: jax.checkpoint(relu)(x) - relu(-x),
    "vmap": lambda x: jax.vmap(lambda s: lax.cond(s * x > 0, lambda: x, lambda: 0.0))(SIGNS).sum(),
}
SIGNS = np.array([1.0, -1.0])


@pytest.mark.parametrize("f", CONTROL.values(), ids=CONTROL)
def test_one_nearby_point_serves_all_control_flow(f):
    g = resolve(lambda x: jnp.exp(f(x)))
    close(jax.jit(lambda x: [derivative(g, modes)(x) for modes in ("r", "fr")])(0.0), 1)


def test_rounding_in_a_chaotic_scan_is_no_jump(float32):
    step = lambda x, _: (jnp.where(x < 2, 3.9 * x - 3.9 * x * x, 0), None)
    assert np.isfinite(slopes(lambda x: lax.scan(step, x, length=60)[0], 0.3))


def test_lax_while_loop():
    f = lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, -identity(c[1])), (0, x))
    assert jax.jacfwd(resolve(lambda x: f(x)[1]))(0.0) == 1


def test_inside_scan():
    f = lambda x: lax.scan(lambda c, _: (resolve(identity)(c), None), x, length=2)[0]
    assert jax.grad(f)(0.0) == 1


def test_custom_rules_are_kept():
    forward, reverse = jax.custom_jvp(lambda x: jnp.abs(x)), jax.custom_vjp(lambda x: 2 * x)
    forward.defjvp(lambda x, dx: (forward(*x), 7 * dx[0]))
    reverse.defvjp(lambda x: (2 * x, None), lambda _, ct: (jnp.clip(ct, -0.5, 0.5),))
    through = lambda x: x + lax.stop_gradient(jnp.sign(x) - x)
    f = lambda x: (forward(x), identity(reverse(x)), through(x), jax.nn.softplus(x))
    close(slopes(f, 0.0), [7, 0.5, 1, 0.5])


ROWS = np.array([[1.0, 2.0], [np.nan, 1.0]])
MASKED = {
    "matrix product": (lambda w: jnp.where(SIGNS > 0, (ROWS @ w) ** 2, 0).sum(), [6, 12]),
    "convolution": (
        lambda w: jnp.where(SIGNS > 0, jnp.convolve(ROWS.ravel()[:3], w, "valid"), 0).sum(),
        [2, 1],
    ),
    "reduction": (lambda w: jnp.where(w[0] > 2, jnp.sqrt(w - 2).sum(), w[1]), [0, 1]),
    "indexing": (lambda w: jnp.where(SIGNS < 0, jnp.log(w * SIGNS + 1)[::-1], 0).sum(), [0.5, 0]),
    "after a scan": (
        lambda w: jnp.where(
            SIGNS > 0, lax.scan(lambda c, r: (c, c * r[0]), w[0], ROWS)[1], 0
        ).sum(),
        [1, 0],
    ),
    "in a scan": (
        lambda w: lax.scan(lambda c, r: (jnp.where(r[0] > 0, c * r, c), None), w, ROWS)[0].sum(),
        [1, 2],
    ),
    "cond and remat": (
        lambda w: jnp.where(
            SIGNS > 0, lax.cond(w[0] > 0, jax.checkpoint(jnp.sqrt), jnp.sin, w * SIGNS), 0
        ).sum(),
        [0.5, 0],
    ),
    "custom rule": (
        lambda w: jnp.where(SIGNS > 0, jax.scipy.special.xlogy(w, w * SIGNS), 0).sum(),
        [1, 0],
    ),
}


@pytest.mark.parametrize(("f", "expected"), MASKED.values(), ids=MASKED)
def test_discarded_branches_contribute_nothing(f, expected):
    close(slopes(f, np.ones(2)), expected)


def test_a_real_pole_spoils_only_its_own_entry():
    close(slopes(lambda v: jnp.sqrt(v).sum(), np.array([0.0, 4.0])), [np.inf, 0.25])


def test_pools_share_the_nearby_point():
    def f(v):
        window = lax.reduce_window(v, -jnp.inf, lax.max, (2,), (2,), "VALID")[0]
        scatter = v[:1].at[np.array([0])].max(v[1:])[0]
        return jnp.stack([window, scatter, lax.top_k(v, 1)[0][0], lax.cummax(v)[1]]) + v.min()

    close(slopes(f, np.ones(2)), np.ones((4, 2)))


def test_lowers_without_host_calls():
    f = lambda v: jnp.where(v > 0, jnp.sqrt(v), jnp.abs(v)).max()
    assert_lowers_for_accelerators(resolve(f), TIED)


def test_one_sided():
    assert one_sided(jnp.abs)(0, -1) == (0, 1)
    f = lambda p: (jnp.linalg.norm(p["v"]), jnp.floor(p["v"]), jnp.abs(p["v"] @ np.array([1j, 1])))
    _, (norm, floor, modulus) = jax.jit(one_sided(f))(
        {"v": np.zeros(2)}, {"v": np.array([3.0, -4])}
    )
    close([norm, *floor, modulus], [5, 0, np.nan, 5])


def test_one_sided_can_be_differentiated():
    slope = lambda a: one_sided(lambda x: a**2 * jnp.abs(x))(0.0, -1.0)[1]
    assert jax.grad(slope)(3.0) == 6


@pytest.mark.parametrize(
    "f",
    [
        jax.grad(resolve(jnp.sign)),
        jax.jit(jax.jacfwd(resolve(jnp.sign))),
        jax.jit(derivative(resolve(lambda x: abs(x**3)), "ffr")),
        jax.jit(lambda x: one_sided(jnp.sign)(x, 1.0)[1]),
    ],
)
def test_checked_names_a_missing_derivative(f):
    assert np.isnan(f(0.0))
    with pytest.raises(fdiff.NotDifferentiableError, match=r"kinks, called at .*no derivative"):
        fdiff.checked(f)(0.0)


def test_checked_does_not_blame_a_kink_for_another_nan():
    assert np.isnan(fdiff.checked(jax.grad(resolve(lambda x: abs(x) * jnp.sqrt(x - 1))))(0.0))
