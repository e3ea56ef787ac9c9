"""Problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981): residuals and standard starts."""

import jax.numpy as jnp
import numpy as np

PROBLEMS = {}


def problem(*start):
    def register(residuals):
        name = residuals.__name__.replace("_", " ")
        PROBLEMS[name] = lambda x: jnp.hstack(residuals(x)), np.array(start, float)

    return register


def upto(n):
    return np.arange(1.0, n + 1)


@problem(-1.2, 1)
def Rosenbrock(x):
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@problem(0.5, -2)
def Freudenstein_Roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


@problem(0, 1)
def Powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001


@problem(1, 1)
def Brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem(1, 1)
def Beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate((1.5, 2.25, 2.625), 1)]


@problem(0.3, 0.4)
def Jennrich_Sampson(x):
    i = upto(10)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


@problem(-1, 0, 0)
def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turn), 10 * (jnp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]


@problem(1, 1, 1)
def Bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = upto(15)
    return [y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])]


@problem(0.4, 1, 0)
def Gaussian(x):
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.array([*half, 3989, *half[::-1]]) / 1e4, (8 - upto(15)) / 2
    return [x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y]


@problem(0.02, 4000, 250)
def Meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y += [8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return [x[0] * jnp.exp(x[1] / (45 + 5 * upto(16) + x[2])) - np.array(y)]


@problem(0, 10, 20)
def Box_3D(x):
    t = upto(10) / 10
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


@problem(3, -1, 0, 1)
def Powell_singular(x):
    a, b, c, d = x
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem(-3, -1, -3, -1)
def Wood(x):
    a, b, c, d = x
    coupling = 10**0.5 * (b + d - 2), (b - d) / 10**0.5
    return 10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c, *coupling


@problem(0.25, 0.39, 0.415, 0.39)
def Kowalik_Osborne(x):
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return [y - x[0] * (u * u + u * x[1]) / (u * u + u * x[2] + x[3])]


@problem(25, 5, -5, -1)
def Brown_Dennis(x):
    t = upto(20) / 5
    return [(x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@problem(1, 2, 1, 1, 1, 1)
def Biggs_EXP6(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@problem(*np.zeros(6))
def Watson(x):
    powers = (upto(29) / 29)[:, None] ** np.arange(6)
    fit = powers[:, :-1] @ (upto(5) * x[1:]) - (powers @ x) ** 2 - 1
    return fit, x[0], x[1] - x[0] ** 2 - 1


@problem(*upto(10))
def penalty_I(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


@problem(*(1 - upto(10) / 10))
def variably_dimensioned(x):
    total = upto(10) @ (x - 1)
    return x - 1, total, total**2


@problem(*np.full(10, 0.1))
def trigonometric(x):
    return [10 - jnp.cos(x).sum() + upto(10) * (1 - jnp.cos(x)) - jnp.sin(x)]


@problem(*np.full(10, 0.5))
def Brown_almost_linear(x):
    return (x + x.sum() - 11)[:-1], x.prod() - 1


@problem(*(upto(10) / 11 * (upto(10) / 11 - 1)))
def discrete_boundary_value(x):
    padded = jnp.pad(x, 1)
    return [2 * x - padded[:-2] - padded[2:] + (x + upto(10) / 11 + 1) ** 3 / (2 * 11**2)]


@problem(*-np.ones(10))
def Broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]


@problem(*-np.ones(10))
def Broyden_banded(x):
    band = np.tri(10, k=1) - np.tri(10, k=-6) - np.eye(10)
    return [x * (2 + 5 * x * x) + 1 - band @ (x * (1 + x))]


# The least sums of squares, and those at other local minima that are not at infinity.
MINIMA = {name: [0.0] for name in PROBLEMS} | {
    "Freudenstein Roth": [0.0, 48.9842],
    "Jennrich Sampson": [124.362],
    "Bard": [8.21487e-3],
    "Gaussian": [1.12793e-8],
    "Meyer": [87.9458],
    "Kowalik Osborne": [3.07505e-4],
    "Brown Dennis": [85822.2],
    "Watson": [2.28767e-3],
    "penalty I": [7.08765e-5],
}
