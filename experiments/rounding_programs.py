"""Programs that lose digits in different ways, each with a float32 input.

Each takes one array. Its data are float32 numbers, so a run in float64 solves the same problem.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

import fdiff

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return np.float32(scale * RANDOM.normal(size=shape))


def between(low, high, *shape):
    return np.float32(RANDOM.uniform(low, high, shape or 200))


def decades(low, high):
    return np.float32(10 ** RANDOM.uniform(low, high, 200))


def graded(n, condition):
    """A symmetric positive definite matrix."""
    q = np.linalg.qr(RANDOM.normal(size=(n, n)))[0]
    return np.float32(q * np.geomspace(1, 1 / condition, n) @ q.T)


def scanned(step, xs=None, length=None):
    return lambda x: lax.scan(lambda y, t: (step(y, x, t), None), x, xs, length)[0]


def network(activation, depth, width=64):
    layers = [normal(width, width, scale=1.3 * width**-0.5) for _ in range(depth)]

    def f(x):
        for w in layers:
            x = activation(x @ w)
        return x

    return f


def attention(x):
    scores = jnp.where(np.tri(len(x), dtype=bool), x @ x.T / 4, -jnp.inf)
    return jax.nn.softmax(scores) @ x


def distances(x):
    squares = (x * x).sum(1)
    return jnp.sqrt(jnp.maximum(squares[:, None] + squares - 2 * x @ x.T, 0) + 1e-3)


def counted(x):
    step = lambda s: (s[0] + 1, s[1] + 0.01 * jnp.sin(s[1] * x))
    return fdiff.while_loop(lambda s: s[0] < 300, step, (0, x))[1]


def lorenz(y, x, _):
    u, v, w = y
    return y + 0.005 * jnp.stack([10 * (v - u), u * (28 - w) - v, u * v - 8 / 3 * w])


ILL, MILD, MIXER, KERNEL = graded(24, 1e4), graded(150, 1e2), normal(48, 48) / 8, normal(8, 8, 3, 3)
HILBERT = np.float32(1 / (np.arange(4)[:, None] + np.arange(4) + 1))
SEGMENTS, STEPS = RANDOM.integers(0, 50, 50_000), between(0, 1, 5000)

# The sizes of errors and the margin were chosen with these in view.
DEVELOPMENT = {
    "exp(x) - 1": (lambda x: jnp.exp(x) - 1, decades(-5, -1)),
    "(1 - cos x) / x²": (lambda x: (1 - jnp.cos(x)) / x**2, decades(-3, -1)),
    "difference of roots": (lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x), decades(2, 6)),
    "log(1 + x)": (lambda x: jnp.log(1 + x), decades(-6, -2)),
    "quadratic formula": (lambda b: (-b + jnp.sqrt(b * b - 4)) / 2, decades(1, 3)),
    "expanded (x - 1)⁷": (lambda x: jnp.polyval(np.poly([1] * 7), x), between(0.9, 1.1)),
    "softplus(x) - x": (lambda x: jax.nn.softplus(x) - x, between(4, 12)),
    "1 - tanh²": (lambda x: 1 - jnp.tanh(x) ** 2, between(2, 6)),
    "finite difference": (lambda x: (jnp.sin(x + 1e-3) - jnp.sin(x)) / 1e-3, between(0, 3)),
    "variance in one pass": (lambda x: (x * x).mean(1) - x.mean(1) ** 2, 30 + normal(100, 500)),
    "long sum": (lambda x: jnp.sin(x).sum(1), between(0, 3, 20, 100_000)),
    "cancelling sum": (lambda x: (x * x * x).sum(1), normal(50, 10_000)),
    "running sum": (lambda x: jnp.cumsum(x * x), normal(5000)),
    "sum in a loop": (scanned(lambda y, x, t: y + t * x, STEPS), between(1, 2)),
    "equal steps": (scanned(lambda y, x, _: y + x, length=20_000), between(0.1, 1)),
    "segment sum": (lambda x: jax.ops.segment_sum(x * x, SEGMENTS, 50), normal(50_000)),
    "softmax": (jax.nn.softmax, normal(20, 100, scale=5)),
    "layer norm": (jax.nn.standardize, 10 + normal(20, 64)),
    "deep tanh network": (network(jnp.tanh, 20), normal(16, 64)),
    "wide product": (lambda x: x @ x.T, normal(40, 2000)),
    "recurrent network": (
        scanned(lambda y, x, _: jnp.tanh(y @ MIXER + x), length=50),
        normal(8, 48),
    ),
    "logistic map": (scanned(lambda y, *_: 3.7 * y * (1 - y), length=20), between(0.1, 0.9)),
    "ill-conditioned solve": (lambda b: jnp.linalg.solve(ILL, b), normal(24, 10)),
    "Cholesky factor": (lambda d: jnp.linalg.cholesky(ILL + jnp.diag(d)), between(0, 1e-4, 24)),
    "eigenvalues": (lambda d: jnp.linalg.eigvalsh(MILD + jnp.diag(d)), between(0, 1e-2, 150)),
    "Fourier transform": (lambda x: jnp.abs(jnp.fft.rfft(x)), 3 + normal(1024)),
    "root": (jax.vmap(lambda p: fdiff.root(lambda x: jnp.exp(x) - 1 - p, 0.0)), decades(-2, 0)),
    "while_loop": (counted, between(0.5, 1.5)),
}
# These were not.
HELD_OUT = {
    "x - sin x": (lambda x: x - jnp.sin(x), decades(-2, 0)),
    "sinh by exponentials": (lambda x: (jnp.exp(x) - jnp.exp(-x)) / 2, decades(-4, 0)),
    "normal tail": (lambda x: 1 - special.erf(x), between(1, 3)),
    "log-gamma difference": (lambda x: lax.lgamma(x + 0.5) - lax.lgamma(x), decades(1, 4)),
    "compound interest": (lambda r: ((1 + r / 365) ** 365 - 1) / r, between(0.01, 0.2)),
    "angle by arccos": (lambda x: jnp.arccos(jnp.cos(x)), decades(-2, 0)),
    "Heron's formula": (
        lambda c: jnp.sqrt((s := 1 + c / 2) * (s - 1) ** 2 * (s - c)),
        decades(-4, 0),
    ),
    "tiny scale": (lambda x: jnp.sqrt(x * 1e-20 + 1e-18) - 1e-9, between(1, 2)),
    "huge scale": (lambda x: (x * 1e15 + 1e18) ** 2 - 1e36, between(1, 2)),
    "pairwise distances": (distances, 5 + normal(30, 16)),
    "long product": (lambda x: jnp.prod(1 + x, 1), normal(50, 500, scale=0.01)),
    "cross-entropy": (lambda x: special.logsumexp(x, 1) - x.max(1), normal(100, 10, scale=4)),
    "attention": (attention, normal(32, 16)),
    "deep ReLU network": (network(jax.nn.relu, 12), normal(16, 64)),
    "wide GELU network": (network(jax.nn.gelu, 3, 512), normal(8, 512)),
    "convolution": (
        lambda x: jnp.tanh(lax.conv(x, KERNEL.astype(x.dtype) / 8, (1, 1), "SAME")),
        normal(1, 8, 12, 12),
    ),
    "Lorenz by Euler": (scanned(lorenz, length=400), 5 + normal(3, 50)),
    "Hilbert inverse": (jax.vmap(lambda s: jnp.linalg.inv(HILBERT * s)), between(1, 2, 20)),
    "large solve": (lambda d: jnp.linalg.solve(MILD + jnp.diag(d), d), between(0, 1e-2, 150)),
    "singular values": (lambda x: jnp.linalg.svd(x, compute_uv=False), 1 + normal(60, 40) / 100),
    "Laplacian": (jax.vmap(fdiff.laplacian(lambda x: jnp.exp(-x @ x) / (x @ x))), normal(100, 3)),
    "sixth derivative": (jax.vmap(fdiff.D(lambda x: jnp.sin(x) / x, order=6)), between(0.5, 2)),
}
