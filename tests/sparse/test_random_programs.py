"""Seeded random programs: the sparse derivative must equal the dense one, entry for entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fdiff

N = 12


def operations(random):
    """Functions from two vectors of length N to one, with freshly drawn constants."""
    index, k = random.integers(-N, N + 2, N), int(random.integers(1, N))
    mask = random.random(N) < 0.5
    matrix = random.normal(size=(N, N)) * (random.random((N, N)) < 0.1)
    kernel = random.normal(size=3) * (random.random(3) < 0.7)
    axis, flag = int(random.integers(2)), bool(random.integers(2))
    grid = lambda x: x.reshape(3, 4)
    inner = lambda: random.choice(list(simple))
    simple = [
        lambda a, b: jnp.sin(a) * b,
        lambda a, b: a / (2 + jnp.cos(b)),
        lambda a, b: jnp.maximum(a, b) + jnp.abs(b),
        lambda a, b: jnp.roll(a, k) - b,
        lambda a, b: jnp.concatenate([a[k:], b[:k][::-1]]),
        lambda a, b: jnp.pad(a[:k], (0, N - k)) * b,
        lambda a, b: grid(a).T.ravel(),
        lambda a, b: a.at[index].get(mode="fill", fill_value=1.0) * b,
        lambda a, b: a.at[index[:k]].add(b[:k]),
        lambda a, b: a.at[k:].set(b[: N - k]),
        lambda a, b: jnp.where(mask, a, b),
        lambda a, b: jnp.where(a > b, a * mask, b),
        lambda a, b: matrix @ a,
        lambda a, b: jnp.convolve(a, kernel, "same"),
        lambda a, b: (grid(a) * grid(b).sum(axis, keepdims=True)).ravel(),
        lambda a, b: lax.cumsum(grid(a), axis, reverse=flag).ravel(),
        lambda a, b: jnp.sort(grid(a), axis).ravel(),
        lambda a, b: a.at[k].set(b.mean()),
        lambda a, b: a * b[k],
        lambda a, b: a.at[k].add(b[jnp.argmax(a)]),
        lambda a, b: a * lax.stop_gradient(b),
    ]
    first, second = inner(), inner()
    length = int(random.choice([2, 18]))

    def scanned(a, b):
        step = lambda c, t: (jnp.tanh(first(c, b)).at[t[0]].add(t[1]), c[t[0]])
        xs = np.resize(index % N, length), jnp.resize(a, length)
        last, ys = lax.scan(step, a, xs, reverse=flag)
        return last * mask + jnp.resize(ys, N)

    nested = [
        scanned,
        lambda a, b: lax.cond(a[k] > 0, first, second, a, b),
        lambda a, b: jax.checkpoint(jax.jit(first))(a, b),
        lambda a, b: lax.map(lambda t: t[0] * jnp.roll(t[1], 1), (grid(a), grid(b))).ravel(),
    ]
    return simple + 2 * nested


def program(seed, steps=4):
    random = np.random.default_rng(seed)
    lines = [
        (random.choice(operations(random)), *random.integers(max(i - 1, 0), i + 1, 2))
        for i in range(steps)
    ]

    def f(x):
        values = [x]
        for operation, a, b in lines:
            values.append(operation(values[a], values[b]))
        return jnp.concatenate(values[-2:])

    return f


def compare(sparse, dense, seed):
    both = jax.jit(lambda x: (sparse(x).todense(), dense(x)))
    for x in np.random.default_rng(seed).normal(size=(6, N)):
        np.testing.assert_allclose(*both(x), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("seed", range(10))
def test_jacobians(seed):
    f = program(seed)
    compare(fdiff.sparse_jacobian(f), jax.jacfwd(f), seed)


@pytest.mark.parametrize("seed", range(102, 105))
def test_hessians(seed):
    g = program(seed, steps=3)
    f = lambda x: jnp.sum(jnp.sin(g(x)[N:]))
    compare(fdiff.sparse_hessian(f), jax.hessian(f), seed)
