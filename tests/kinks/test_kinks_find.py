"""What `find` reports, where, and what it leaves out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu

from fdiff.kinks import Kink, find, ignore
from tests.support import compilations

V = np.array([0.0, 1.0, 1.0, -2.0])


def summary(f, *args, **options):
    return [(kink.operation, kink.count) for kink in find(f, **options)(*args)]


def test_each_kind_of_point():
    def f(v):
        return [
            jnp.maximum(v, 1),
            jnp.minimum(v, 0),
            jnp.clip(v, 0, 1),
            relu(v),
            v.max(),
            jnp.sort(v),
            lax.cummax(v),
            lax.top_k(v, 1)[0],
            jnp.abs(v),
            jnp.sign(v),
            jnp.linalg.norm(v[:1]),
            jnp.where(v > 1, v, 0),
            lax.cond(v[0] > 0, jnp.sin, jnp.cos, v),
            jnp.floor(v / 2),
            jnp.round(v / 2),
            v % 2,
            jnp.where(v > 5, jnp.sqrt(v), 0),
            jnp.square(v) ** 0.3,
            jnp.log(v),
            jnp.asin(v / 2),
            jnp.acos(v / 2),
            jnp.atan2(v, v[0]),
        ]

    expected = "max min clip relu max sort max top_k abs sign norm comparison comparison floor"
    expected += " round mod sqrt pow log asin acos atan2"
    found = find(f)(V)
    assert [kink.operation for kink in found] == expected.split()
    assert [kink.count for kink in found] == [2, 1, 3, 1, 1, 1, 2, 1, 1, 1, 1, 2, 1, 2, 2, 2, 2] + [
        1
    ] * 5
    first = f.__code__.co_firstlineno + 2
    assert [(k.file, k.line) for k in found] == [(__file__, first + i) for i in range(len(found))]
    assert str(found).splitlines()[0] == f"{__file__}:{first}: max (2)"
    assert isinstance(found[0], Kink)
    assert str(find(f)(np.array([0.1, 0.2, 0.3, 0.4]))) == "no kinks"


def test_silent_about_what_cannot_matter():
    def f(v):
        jnp.abs(v)
        return [
            v + jnp.abs(jnp.zeros(4)),
            jnp.abs(jnp.pad(v[1:], 1)),
            jnp.abs(v)[1:],
            jnp.where(V > 0, jnp.abs(v), 0),
            jnp.abs(v) * (V > 0),
            relu(jnp.abs(v[0]) - 1),
            relu(relu(v[3])),
            lax.stop_gradient(jnp.sqrt(v)),
            jnp.where(jnp.abs(v) < 5, v, 0),
            jnp.where(jnp.isnan(v), 0, v),
            jax.nn.softmax(v) + jax.nn.softplus(v) + jax.nn.logsumexp(v) + jnp.sinc(v),
            jnp.hypot(v[:2], v[2]),
            lax.cond(v[1] > 0, jnp.sin, jnp.abs, v),
            lax.scan(lambda c, x: (c + x, jnp.abs(x)), 0.0, v)[1][1:],
            jnp.argmax(v),
        ]

    assert summary(f, V) == []


def test_sees_through_transforms():
    custom = jax.custom_vjp(lambda x: jnp.abs(x))
    custom.defvjp(lambda x: (custom(x), None), lambda _, ct: (ct,))
    down = lambda x: lax.while_loop(lambda x: x > -1.5, lambda x: x - jnp.maximum(x, 1), x)

    def f(v):
        return [
            jax.jit(jax.vmap(lambda x: jnp.abs(x)))(v),
            lax.scan(lambda c, x: (c + jnp.abs(x - 1), None), 0.0, v)[0],
            lax.cond(v[1] > 0, lambda v: jnp.abs(v), jnp.sin, v),
            jax.checkpoint(lambda v: jnp.abs(v))(v),
            custom(v),
            down(v[1]) + jax.vmap(down)(v),
        ]

    assert [kink.count for kink in find(f)(V)] == [1, 3, 1, 2, 1, 1]


def annotated_norm(x, y):
    a, b = ignore(jnp.abs)(x), ignore(jnp.abs)(y)
    w = ignore(jnp.maximum)(a, b)
    scaled = ignore(lambda: w * jnp.sqrt((a / w) ** 2 + (b / w) ** 2))
    return lax.cond(w == 0, lambda: jnp.sqrt(w), scaled)


def test_the_annotated_norm_reports_at_the_origin_only():
    found = find(annotated_norm)
    assert {kink.operation for kink in found(0, 0)} == {"comparison", "sqrt"}
    with compilations() as seen:
        assert not any(found(x, y) for x, y in [(1, 1), (2, 0), (0, -3), (3, 4)])
    assert not seen


def test_arguments():
    f = lambda x, data, n, name: jnp.abs(x[:n]) + relu(data[:n])
    assert summary(f, V, V, 2, "a") == [("abs", 1), ("relu", 1)]
    assert summary(f, V, V, 2, "a", argnums=1) == [("relu", 1)]
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(find(jnp.abs))(0.0)
    with pytest.raises(TypeError, match="argnums"):
        find(jnp.abs, argnums=1)(0.0)


def kernel(guard):
    return lambda x: (1 + (r := jnp.sqrt(guard(x @ x)))) * jnp.exp(-r)


def test_a_guard_that_is_active_within_rounding_of_its_tie(float32):
    guards = [
        lambda s: jnp.maximum(s, 1e-36),
        lambda s: jnp.clip(s, 1e-12),
        lambda s: lax.clamp(1e-8, s, 9.0),
        lambda s: jnp.where(s < 1e-30, 1e-30, s),
        lambda s: 1 - jnp.minimum(1 - s, 1 - 1e-7),
    ]
    found = find(lambda x: [kernel(guard)(x) for guard in guards])
    lines = [guard.__code__.co_firstlineno for guard in guards]
    assert found(np.zeros(3)) == [Kink("guard", __file__, line, 1) for line in lines]
    assert not found(np.full(3, 0.1))
    halved = lambda x: lax.while_loop(lambda y: y > 1e-8, lambda y: y / 2, x)
    assert not find(lambda x: (halved(x), jnp.maximum(x, 2), relu(-1e-9 * x)))(1.0)


def test_an_argument_that_only_decides_between_samples():
    key, data = jax.random.key(0), np.linspace(0.05, 0.95, 10)
    coin = lambda p: jax.random.bernoulli(key, p, (10_000,)).mean()
    route = "args[0] reaches the result only through this comparison"
    assert find(coin)(0.3) == [Kink(route, __file__, coin.__code__.co_firstlineno, 10_000)]

    def f(q):
        flips = lambda total, k: (total + jax.random.bernoulli(k, q["looped"]), None)
        drawn = V[0] + jax.random.categorical(key, q["logits"], shape=(5,)).sum()
        return [
            lax.scan(flips, 0.0, jax.random.split(key))[0] + drawn * q["smooth"],
            (data < q["level"]).mean() + (data < q["smooth"]).mean() + ignore(coin)(q["ignored"]),
            jnp.floor(q["step"]) + (q["labels"] > 0.5).mean(),
        ]

    point = dict.fromkeys(["looped", "smooth", "level", "ignored", "step"], 0.3)
    found = find(f)(point | {"logits": V, "labels": data})
    assert [kink.operation.split("'")[1] for kink in found] == ["looped", "logits", "level"]


def test_ignore_changes_nothing_else():
    assert jax.grad(ignore(lambda x: x * x if x > 0 else x))(3.0) == 6
