"""Bratu's problem with a preconditioner

`-Δu = p·exp(u)` on the unit square, zero on its edge, by five-point differences, at `p = 1`. The
preconditioner is the Laplacian's inverse by sine transforms. *Products* counts each evaluation of
the equations and each product with their Jacobian; the gradient is the centre's, in `p`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from experiments.harness import report, timed
from experiments.products import Counter


def bratu(u, p):
    edged, h = jnp.pad(u, 1), 1 / (len(u) + 1)
    bend = jnp.diff(edged[:, 1:-1], 2, axis=0) + jnp.diff(edged[1:-1], 2, axis=1)
    return -bend / h**2 - p * jnp.exp(u)


def _sine_transform(v):
    """Along the rows, and transposed."""
    odd = jnp.concatenate([0 * v[:, :1], v, 0 * v[:, :1], -v[:, ::-1]], axis=1)
    return jnp.fft.rfft(odd).imag[:, 1:-1].T


def fast_poisson(u, r):
    n, both = len(r) + 1, lambda v: _sine_transform(_sine_transform(v))
    line = (2 * n * np.sin(np.pi * np.arange(1, n) / (2 * n))) ** 2
    return both(both(r) / (line[:, None] + line).astype(r.dtype)) / (2 * n) ** 2


def measure(cells, x64):
    n, count = cells - 1, Counter()

    def centre(p, watch=count):
        f = lambda u: bratu(watch(u), p)
        return fdiff.root(f, jnp.zeros((n, n)), precondition=fast_poisson)[n // 2, n // 2]

    with jax.enable_x64(x64):
        value = float(jax.jit(centre)(1.0))
        alone = count.read()
        slope = float(jax.jit(jax.grad(centre))(1.0))
        both = jax.jit(jax.value_and_grad(lambda p: centre(p, lambda u: u))).lower(1.0).compile()
        seconds = timed(lambda: both(1.0))[0]
    return {
        "grid": f"{cells}²",
        "dtype": "float64" if x64 else "float32",
        "centre": f"{value:.6f}",
        "its slope": f"{slope:.6f}",
        "products, value": alone,
        "more for the gradient": count.read() - alone,
        "call, s": seconds,
        "compiled memory, B per unknown": both.memory_analysis().temp_size_in_bytes // n**2,
    }


if __name__ == "__main__":
    rows = [measure(cells, x64) for x64 in (False, True) for cells in (128, 256, 512, 1024)]
    report("bratu", {"Products and time": rows})
