"""Twenty standard integrands with a parameter, and their integrals in closed form, by mpmath."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np

INF = np.inf
# Name -> the integrand of (x, p), the limits, p, and the integral as a function of p.
INTEGRANDS = {
    "exp(px)": (lambda x, p: jnp.exp(p * x), 0, 1, 1.0, lambda p: mp.expm1(p) / p),
    "x log(1 + px)": (
        lambda x, p: x * jnp.log1p(p * x), 0, 1, 1.0,
        lambda p: (1 - p**-2) * mp.log(1 + p) / 2 - 0.25 + 1 / (2 * p),
    ),
    "Runge's": (lambda x, p: 1 / (1 + (p * x) ** 2), -1, 1, 5.0, lambda p: 2 * mp.atan(p) / p),
    "a narrow peak": (
        lambda x, p: 1 / (1e-4 + (x - p) ** 2), 0, 1, 0.3,
        lambda p: 100 * (mp.atan(100 * (1 - p)) + mp.atan(100 * p)),
    ),
    "exp(p cos x)": (
        lambda x, p: jnp.exp(p * jnp.cos(x)), 0, np.pi, 2.0, lambda p: mp.pi * mp.besseli(0, p),
    ),
    "x^p, p = 1/2": (lambda x, p: x**p, 0, 1, 0.5, lambda p: 1 / (1 + p)),
    "x^p, p = -1/2": (lambda x, p: x**p, 0, 1, -0.5, lambda p: 1 / (1 + p)),
    "x^p, p = -0.8": (lambda x, p: x**p, 0, 1, -0.8, lambda p: 1 / (1 + p)),
    "log(px)": (lambda x, p: jnp.log(p * x), 0, 1, 2.0, lambda p: mp.log(p) - 1),
    "x^p log x": (lambda x, p: x**p * jnp.log(x), 0, 1, 0.5, lambda p: -1 / (1 + p) ** 2),
    "exp(px) / sqrt(1 - x²)": (
        lambda x, p: jnp.exp(p * x) / jnp.sqrt(1 - x * x), -1, 1, 1.0,
        lambda p: mp.pi * mp.besseli(0, p),
    ),
    "sqrt(1 - x²) cos px": (
        lambda x, p: jnp.sqrt(1 - x * x) * jnp.cos(p * x), -1, 1, 3.0,
        lambda p: mp.pi * mp.besselj(1, p) / p,
    ),
    "cos px, p = 100": (lambda x, p: jnp.cos(p * x), 0, 1, 100.0, lambda p: mp.sin(p) / p),
    "cos(p sin x), p = 50": (
        lambda x, p: jnp.cos(p * jnp.sin(x)), 0, np.pi, 50.0, lambda p: mp.pi * mp.besselj(0, p),
    ),
    "sin(px) / x": (lambda x, p: jnp.sin(p * x) / x, 0, 1, 60.0, mp.si),
    "exp(-px²)": (lambda x, p: jnp.exp(-p * x * x), -INF, INF, 0.5, lambda p: mp.sqrt(mp.pi / p)),
    "1 / (p + x²)": (lambda x, p: 1 / (p + x * x), 0, INF, 1.0, lambda p: mp.pi / 2 / mp.sqrt(p)),
    "x^p exp(-x), p = -1/2": (
        lambda x, p: x**p * jnp.exp(-x), 0, INF, -0.5, lambda p: mp.gamma(p + 1),
    ),
    "exp(-x) cos px": (
        lambda x, p: jnp.exp(-x) * jnp.cos(p * x), 0, INF, 3.0, lambda p: 1 / (1 + p * p),
    ),
    "sqrt(abs(x - p))": (
        lambda x, p: jnp.sqrt(jnp.abs(x - p)), 0, 1, 0.3,
        lambda p: 2 * (p**1.5 + (1 - p) ** 1.5) / 3,
    ),
}  # fmt: skip


def exact(name):
    """The integral and its derivative in `p`."""
    *_, p, integral = INTEGRANDS[name]
    with mp.workdps(30):
        return np.array([integral(mp.mpf(p)), mp.diff(integral, mp.mpf(p))], float)
