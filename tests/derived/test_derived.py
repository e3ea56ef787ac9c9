import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fdiff
from fdiff import AgentModel, Status, reference
from fdiff._derived import on_jax
from fdiff._derived.backend import adapter
from fdiff.testing import cross_check
from tests.support import assert_lowers_for_accelerators

BACKENDS = pytest.mark.parametrize("ad", [reference, fdiff], ids=["reference", "jax"])


def test_invert_over_a_tree():
    def program(ad, y):
        f = lambda v: {"sum": v[0] + v[1], "growth": ad.math.exp(v[0])}
        return ad.jacobian(fdiff.invert(f, (0.0, 0.0), backend=ad), flat=True)(y)

    assert cross_check(
        program, {"sum": 3.0, "growth": 2.0}, expected=[[0.5, 0], [-0.5, 1]], jit=False
    )


def test_invert_passes_keywords_on():
    inverse = fdiff.invert(lambda x: (x * x, 10 * x), -1.0, bounds=(-5.0, 0.0), has_aux=True)
    assert inverse(4.0) == pytest.approx((-2, -20))


def test_invert_names_a_mismatched_target():
    with pytest.raises(ValueError, match="vmap"):
        fdiff.invert(jnp.exp)(jnp.ones(3))


@BACKENDS
@pytest.mark.sweep
def test_the_saddle_of_a_lagrangian_and_its_derivative(ad):
    def multiplier(p):
        lagrangian = lambda v, k: v[0] ** 2 + v[1] ** 2 + k * (v[0] + v[1] - p)
        return fdiff.saddle_point(lagrangian, (0.0, 0.0), backend=ad)[1]

    assert ad.value_and_grad(multiplier)(3.0) == pytest.approx((-3, -1))


@BACKENDS
@pytest.mark.parametrize("curvature", [1.0, 0.0])
def test_a_minimum_in_both_arguments_is_no_saddle(curvature, ad):
    f = lambda x, y: x * x + 3 * x * y + curvature * y * y + y**4
    with pytest.raises(fdiff.ConvergenceError, match="test_derived") as caught:
        fdiff.saddle_point(f, backend=ad)
    assert caught.value.status == Status.WRONG_CURVATURE


@BACKENDS
def test_a_stiff_direction_does_not_hide_a_wrong_one(ad):
    f = lambda x, y: 1e10 * x[0] ** 2 - x[1] ** 2 - y * y
    assert adapter("saddle_point", ad).is_no_saddle(f, ((0.0, 0.0), 0.0), None)


def test_the_curvature_test_keeps_players_sharded():
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        c = jax.device_put(np.array([1.0, -1.0]), jax.sharding.PartitionSpec("i"))
        assert on_jax.is_no_saddle(lambda x, y: jnp.sum(c * x * x), (0 * c, ()), None)


def bowl_or_saddle(p, **options):
    return fdiff.saddle_point(lambda x, y: (x - p * p) ** 2 + p * y * y, **options)


@pytest.mark.sweep
def test_a_lane_that_is_no_saddle_is_nan_at_every_order():
    x = lambda p: bowl_or_saddle(p)[0]
    lanes = jax.jit(jax.vmap(lambda p: jax.jvp(jax.value_and_grad(x), (p,), (1.0,))))
    (value, first), (_, second) = lanes(jnp.array([-1.0, 1.0]))
    got = [value, first, second]
    np.testing.assert_allclose(got, [[1, math.nan], [-2, math.nan], [2, math.nan]])
    assert_lowers_for_accelerators(x, -1.0)


@pytest.mark.sweep
def test_checked_names_the_lane_that_is_no_saddle():
    with pytest.raises(fdiff.ConvergenceError, match="saddle_point"):
        fdiff.checked(jax.vmap(bowl_or_saddle))(jnp.array([-1.0, 1.0]))


@BACKENDS
def test_full_output_holds_a_false_saddle_constant(ad):
    def x(p):
        (x, _), info = bowl_or_saddle(p, full_output=True, backend=ad)
        return x, info.status

    assert ad.grad(x, has_aux=True)(1.0) == (0, Status.WRONG_CURVATURE)
    assert ad.grad(x, has_aux=True)(-1.0) == (pytest.approx(-2), Status.CONVERGED)


def test_many_unknowns_with_one_wrong_direction():
    @jax.jit
    def is_no_saddle(last):
        c = jnp.linspace(1, 2, 200).at[-1].set(last)
        f = lambda x, y: jnp.sum(c * x**2) - y * y
        return on_jax.is_no_saddle(f, (jnp.zeros(200), jnp.zeros(())), None)

    assert not is_no_saddle(1.0) and is_no_saddle(-0.01)


@BACKENDS
def test_minimax_refuses_a_saddle_the_wrong_way_round(ad):
    f = lambda x, y: (y - 4) ** 2 - (x - 3) ** 2
    with pytest.raises(fdiff.ConvergenceError):
        fdiff.minimax(f, backend=ad)


@BACKENDS
def test_a_failed_minimax_holds_both_players_constant(ad):
    # The reply y = p is sound, and only the outer solve fails.
    solve = lambda p: fdiff.minimax(lambda x, y: x - (y - p) ** 2, backend=ad, full_output=True)
    (_, info), (slopes, _) = ad.jvp_J(solve)(1.0, 1.0)
    assert not info.converged and slopes == (0, 0)


def test_minimax_with_bounds_for_each_player_and_aux():
    f = lambda x, y: ((x - 3) ** 2 - (y - 4) ** 2 + x * y, x + y)
    (x, y), aux = fdiff.minimax(f, bounds=(None, (10.0, 2.0)), has_aux=True)
    assert (x, y, aux) == pytest.approx((2, 2, 4))


@BACKENDS
def test_an_agent_infers_the_state_and_is_differentiable(ad):
    # It sees exp(s) and wants to see 1, so it acts with -log(o).
    model = AgentModel(lambda s, a: s + a, ad.math.exp, lambda o: -(ad.math.log(o) ** 2))
    act = lambda o: fdiff.agent(model, o, backend=ad)
    assert ad.value_and_grad(act)(2.0) == pytest.approx((-math.log(2), -0.5))


@BACKENDS
def test_an_impossible_observation_is_reported(ad):
    model = AgentModel(lambda s, a: s + a, lambda s: s * s, lambda o: -o)
    with pytest.raises(fdiff.ConvergenceError):
        fdiff.agent(model, -1.0, state0=1.0, backend=ad)
    _, info = fdiff.agent(model, -1.0, state0=1.0, backend=ad, full_output=True)
    assert not info.converged


def test_double_agent_uses_each_model_in_its_place():
    own = AgentModel(lambda s, a: s + a, lambda s: 2 * s, lambda o: -((o - 1) ** 2))
    other = AgentModel(lambda s, a: s + 2 * a, lambda s: s + 1, lambda o: -((o - 5) ** 2))
    act = lambda o: fdiff.double_agent(own, other, lambda s: 3 * s, o, backend=reference)
    # At state s the reply is (5 - 3 s) / 2, and own wants s + reply = 1/2, so s = 4.
    assert reference.value_and_grad(act)(2.0) == pytest.approx((3, -0.5))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fdiff.invert(abs, backend="jax"), "backend"),
        (lambda: fdiff.agent((abs, abs, abs), 1.0), "AgentModel"),
        (lambda: fdiff.agent(AgentModel(abs, None, abs), 1.0), "model.perceive"),
        (lambda: fdiff.minimax(lambda x, y: x * x - y * y, backend=reference, eq=abs), "'eq'"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(TypeError, match=words):
        call()
