"""Functions of a matrix

The gradient of a weighted sum of the result, under `jit` in float32, at random matrices without
ties. Plain JAX is `jnp.linalg.det`, and for the others the formula through `eigh` or `svd`.

The last table is the cost of `checked` around a compiled call that succeeds.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from experiments import harness
from fdiff import linalg


def _through_eigh(weigh, a):
    x, q = jnp.linalg.eigh(a)
    return (q * weigh(x)[..., None, :]) @ q.mT


def _through_svd(a):
    u, _, vh = jnp.linalg.svd(a)
    return u @ vh


def _lower_half(x):
    return (jnp.arange(x.shape[-1]) < x.shape[-1] // 2).astype(x.dtype) + 0 * x


PAIRS = {
    "det": (linalg.det, jnp.linalg.det),
    "funm": (partial(linalg.funm, jnp.log), partial(_through_eigh, jnp.log)),
    "projector": (
        lambda a: linalg.projector(a, a.shape[-1] // 2),
        partial(_through_eigh, _lower_half),
    ),
    "polar": (lambda a: linalg.polar(a)[0], _through_svd),
}


def gradients(name, shape):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=shape) / shape[-1] ** 0.5
    a = jnp.asarray(0.5 * np.eye(shape[-1]) + 0.6 * noise @ noise.mT)
    weights = rng.normal(size=shape[:-2] if name == "det" else shape).astype(a.dtype)
    slopes = (jax.jit(jax.grad(lambda a, f=f: (f(a) * weights).sum())) for f in PAIRS[name])
    times = harness.race({who: partial(g, a) for who, g in zip(("fdiff", "JAX"), slopes)})
    columns = {f"{who} (ms)": 1e3 * seconds for who, seconds in times.items()}
    row = {"function": name, "shape": " × ".join(map(str, shape)), **columns}  # noqa: RUF001
    return row | {"ratio": times["fdiff"] / times["JAX"]}


def checking(lanes):
    cube = lambda p: fdiff.root(lambda x: x**3 + x - p, 1.0)
    f, p = jax.jit(jax.vmap(jax.value_and_grad(cube))), jnp.linspace(1, 9, lanes)
    times = harness.race({"plain": partial(f, p), "checked": partial(fdiff.checked(f), p)})
    columns = {f"{who} (ms)": 1e3 * seconds for who, seconds in times.items()}
    return {"roots": lanes, **columns, "ratio": times["checked"] / times["plain"]}


if __name__ == "__main__":
    rows = [gradients(name, shape) for name in PAIRS for shape in ((200, 200), (10_000, 3, 3))]
    tables = {"Gradients": rows, "Checked": [checking(n) for n in (1, 1000, 100_000)]}
    harness.report("matrices", tables)
