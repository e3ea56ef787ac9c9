"""Kinks inside and around fdiff's own solves, loops, integrations and operators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu

import fdiff
from fdiff.kinks import find, one_sided, resolve

close = np.testing.assert_allclose


def identity(x):
    return relu(x) - relu(-x)


def bent(p):
    """p / 2 above zero, and p below. Left to itself, the solver may refuse a root at a kink."""
    return fdiff.root(lambda x: x + relu(x) - p, 0.0, check=False)


def walk(x):
    """Three steps of `x - 1`, through a kink at 0."""
    return fdiff.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, identity(c[1]) - 1), (0, x))[1]


def decay(y0):
    return fdiff.odeint(lambda y, t: -jnp.abs(y), y0, np.array([0.0, 1.0]))[1]


def summary(f, *args):
    return [(kink.operation, kink.count) for kink in find(f)(*args)]


def test_find_looks_at_a_solution_and_not_at_the_start():
    (kink,) = find(jax.vmap(bent))(np.array([0.0, 1.0, 0.0]))
    assert kink == ("relu", __file__, bent.__code__.co_firstlineno + 2, 2)


def test_find_reports_a_bound_that_is_only_touched():
    f = lambda p: fdiff.argmin(lambda x: (x - p) ** 2, 1.0, bounds=(0.0, 1.0))
    assert summary(jax.vmap(f), np.array([0.5, 1.0, 2.0])) == [("bounds", 1)]


def test_find_follows_a_loop():
    assert summary(jax.vmap(walk), np.array([1.0, 2.0, 3.0])) == [("relu", 4)]


def test_find_follows_an_integration():
    found = find(decay)
    assert [kink.operation for kink in found(0.0)] == ["abs"]
    assert not found(1.0)


def test_find_stops_at_an_event():
    rate = lambda y, t: -1 - jnp.abs(relu(y) * y)
    f = lambda y0: fdiff.odeint_until(rate, y0, 0.0, lambda y, t: y - 0.5, t_max=9.0)[0]
    assert summary(f, 1.0) == []


def test_a_solution_shares_the_nearby_point():
    def undone(p):
        x = bent(-p)
        return x + relu(x)

    close(jax.jit(jax.value_and_grad(resolve(undone)))(0.0), [0, -1])


def test_resolve_inside_a_solve():
    f = lambda p: fdiff.root(resolve(lambda x: identity(x) - 3 * p), 0.0)
    assert jax.grad(f)(0.0) == pytest.approx(3)


def test_a_discarded_lane_may_fail():
    signs = np.array([1.0, -1.0])
    roots = jax.vmap(lambda p, s: fdiff.root(lambda x: x * x - p * s, 1.0), (None, 0))
    f = lambda p: jnp.where(signs > 0, roots(p, signs), 0).sum()
    close(jax.jit(jax.grad(resolve(f)))(4.0), 0.25)


def test_a_loop_shares_the_nearby_point():
    assert jax.jit(jax.grad(resolve(lambda x: jax.vmap(walk)(-x[None])[0])))(-1.0) == -1


@pytest.mark.sweep
def test_a_lasting_tie_is_right_or_loud():
    def pushed(p, end):
        """From rest, nearby `y = -p sin t`, until that changes sign at pi."""
        rate = lambda y, t: (y[1], -y[0] - 3 * relu(y[0]) - relu(y[2]), -p)
        return fdiff.odeint(rate, (0.0, -p, 0.0), jnp.stack([0.0, end]))[0][1]

    slope = jax.jit(fdiff.D(resolve(pushed)))
    close([slope(0.0, 2.0), slope(0.0, 4.0)], [-np.sin(2), np.nan], rtol=1e-5)


def test_an_integration_still_sees_a_moving_jump():
    rate = lambda c: resolve(lambda y, t: jnp.where(y > c, 2.0, 1.0))
    end = lambda y0, c: fdiff.odeint(rate(c), y0, np.array([0.0, 1.0]))[1]
    slope = jax.jit(fdiff.D(end))
    close([slope(0.0, 0.5), slope(0.75, 0.5)], [2, 1])
    close([slope(0.0, c) for c in (0.5, 0.3, 0.41, 0.7, 0.9, -0.25)], [2, 2, 2, 2, 2, 1])


def test_one_sided_through_a_solve():
    _, slopes = jax.jit(jax.vmap(one_sided(bent), (None, 0)))(0.0, np.array([1.0, -1.0]))
    close(slopes, [0.5, -1])


def test_a_linear_solve_of_the_users_is_loud_at_a_tie():
    divide = lambda matvec, b: b / matvec(jnp.ones_like(b))
    f = lambda p: fdiff.root(lambda x: x + relu(x) - p, 0.0, linear_solve=divide)
    close(jax.jit(jax.vmap(jax.grad(resolve(f))))(np.array([0.0, 1.0])), [np.nan, 0.5])


def test_taylor_mode():
    f = resolve(lambda x: (jnp.exp(identity(x)), jnp.sqrt(x**4)))
    smooth, root = np.transpose(jax.jit(fdiff.taylor(f, 3))(0.0, 1.0))
    close([smooth, root], [[1, 1, 1 / 2, 1 / 6], [0, 0, np.nan, np.nan]])


def test_nested_limits():
    assert jax.jit(jax.grad(resolve(lambda x: identity(resolve(identity)(x)))))(0.0) == 1


def test_nested_limits_share_the_nearby_point():
    ramp = jax.vmap(resolve(relu))
    close(jax.jit(jax.grad(resolve(lambda x: (ramp(x) - ramp(-x)).sum())))(np.zeros(2)), [1, 1])
    assert jax.jit(one_sided(resolve(jnp.abs)))(0.0, -1.0)[1] == 1


def test_a_table_is_searched_from_the_nearby_point():
    table = lambda x: jnp.interp(x, np.array([0.0, 1.0, 2.0]), np.array([0.0, 1.0, 4.0]))
    close(jax.jit(jax.vmap(one_sided(table), (None, 0)))(1.0, np.array([-1.0, 1.0]))[1], [-1, 3])
    found = find(table)
    assert found(1.0) and not found(0.5)


def test_the_sign_of_a_zero_is_a_jump():
    angle = lambda y: jnp.arctan2(y, -1.0)
    slopes = jax.jit(jax.vmap(one_sided(angle), (None, 0)))(0.0, np.array([-1.0, 1.0]))[1]
    close(slopes, [np.nan, -1])
    assert summary(lambda y: angle(y) + jnp.copysign(1.0, y), 0.0) == [
        ("atan2", 1),
        ("copysign", 1),
    ]


def test_find_in_a_loop_whose_state_comes_to_move_as_a_whole():
    table = jnp.arange(1.0, 5)
    step = lambda p: lambda s: (s[0] + 1, s[1] * jnp.abs(p) * table[s[0]])
    product = lambda p: fdiff.while_loop(lambda s: s[0] < 3, step(p), (0, 1.0))[1]
    assert not find(product)(1.0)
