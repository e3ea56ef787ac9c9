"""Each construct as a map from a function `g` and a number `a` to a number, beside its meaning.

`g` is a `Partial`, which a black box takes as an argument and all others close over. Each construct
has two forms, which take different paths through fdiff. The meanings are in mpmath.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax.experimental.sparse import BCOO

import fdiff

mp = mpmath.mp.clone()
mp.dps = 80
# Where `hinged` has its tie.
HINGE = 0.75


class Form(NamedTuple):
    run: Callable
    meaning: Callable
    tolerance: float = 1e-9


def alike(meaning, *runs, **options):
    return [Form(run, meaning, **options) for run in runs]


def differences(f, x):
    """`f` and its first two derivatives, to 18 digits even when nested three deep."""
    h = mp.mpf("1e-9")
    below, at, above = f(x - h), f(x), f(x + h)
    return at, (above - below) / (2 * h), (above - 2 * at + below) / h**2


def zero(f):
    return mp.findroot(f, mp.mpf(1), tol=1e-70)


def integral(f, end):
    return mp.quad(f, [0, end], method="gauss-legendre", maxdegree=3)


def level(f):
    return zero(lambda z: differences(f, z)[1])


def hinged(x, at=HINGE):
    """`x`, written so that JAX gives it the slope 0 at `at`."""
    return at + jax.nn.relu(x - at) - jax.nn.relu(at - x)


def solver(solve, problem, coupled, meaning):
    """One unknown, or two that `coupled` joins so that the second is twice the first."""

    def pair(g, a):
        z, w = solve(lambda x: coupled(problem(g, a)(x[0]), x[1] - 2 * x[0]), jnp.ones(2))
        return w - z

    return alike(lambda g, a: meaning(problem(g, a)), lambda g, a: solve(problem(g, a), 1.0), pair)


def balance(g, a):
    return lambda z: 2 * z - g(z) - a


def bowl(g, a):
    return lambda z: (z - a) ** 2 + g(z) / 2


def hill(g, a):
    return lambda z: g(z) / 2 - (z - a) ** 2


def contraction(g, a):
    return lambda z: (g(z) + a) / 3


def fixed_pair(g, a):
    z, w = fdiff.fixed_point(lambda x: (contraction(g, a)(x[1] / 2), 2 * x[0]), (1.0, 1.0))
    return w - z


def misfit(g, a):
    return lambda z: [z - a, g(z) / 2]


def thrice(g, a):
    step = contraction(g, a)
    return step(step(step(a)))


def counted_loop(g, a):
    body = lambda s: (s[0] + 1, contraction(g, a)(s[1]))
    return fdiff.while_loop(lambda s: s[0] < 3, body, (0, a))[1]


def clocked_loop(g, a):
    """The test reads the state, though it always allows three steps."""
    body = lambda s: (s[0] + 1 + jnp.sin(s[1]) / 8, contraction(g, a)(s[1]))
    return fdiff.while_loop(lambda s: s[0] < 2.5, body, (0.0, a))[1]


def along_decay(g, a, **options):
    rate = lambda y, t: (-y[0], g(y[0]))
    return fdiff.odeint(rate, (a, 0.0), [0.0, 1.0], **options)[1][-1]


def goal(a):
    """Ahead of the start, whatever `a` an outer construct tries."""
    return (1 + a * a) / 2


def travel_time(g, a, **options):
    event = lambda y, t: y - goal(a)
    return fdiff.odeint_until(lambda y, t: 1 + g(y) ** 2, 0.0, 0.0, event, t_max=9, **options)[0]


def crossing(g, a, **options):
    """`g` is in the event here, and not in the rate."""
    event = lambda y, t: balance(g, a)(y)
    return fdiff.odeint_until(lambda y, t: 1 + y * y / 4, -0.5, 0.0, event, t_max=9, **options)[1]


@jax.jit
def applied(g, a):
    return g(a)


def boxed(**options):
    return fdiff.blackbox(lambda g, a: float(applied(g, a)), **options)


def quadratic(g, a):
    value, slope, bend = differences(g, a)
    return value + slope / 2 + bend / 8


def series_of_pair(g, a):
    x, dx = jnp.array([a, 2 * a]), jnp.array([0.25, 0.75])
    return sum(fdiff.taylor(lambda x: g(x[1] - x[0]), 2)(x, dx))


def laplacian_of_pair(g, a):
    return fdiff.laplacian(lambda x: g(x[1] - x[0]))(jnp.array([a, 2 * a])) / 2


def estimated(g, a):
    """`g(a)`, unless its estimated error is infinite."""
    value, error = fdiff.numerical.rounding(g)(a)
    return value + 0 * error


def estimated_pair(g, a):
    """`g(a)`, unless its estimated error is a thousand times the cell's tolerance."""
    value, error = fdiff.numerical.rounding(jax.vmap(g))(jnp.array([a, a / 2]))
    return value[0] + error[0] / 1000


def tied_anywhere(g, a):
    return fdiff.kinks.resolve(lambda z: g(hinged(z, jax.lax.stop_gradient(z))))(a)


def inside(a):
    """Between 0 and 1, whatever `a` is."""
    return goal(a) / (1 + goal(a))


def until_inside(g, a):
    return lambda x: jnp.where(x < inside(a), g(x), 0)


def algebraic(g, a, mass=(1, 0), **options):
    f = lambda y, t: (a, balance(g, y[0])(y[1]))
    return fdiff.odeint(f, (0.0, 1.0), [0, 1], mass=mass, **options)[1][-1]


def recorded(g, a, **options):
    note = fdiff.Event(lambda y, t: y[0] - inside(a), lambda y, t: (y[0], g(y[0])))
    rate = lambda y, t: (1.0, 0.0)
    return fdiff.odeint(rate, (0.0, 0.0), [0, 1], events=[note], **options)[1][-1]


def switched_off(g, a, **options):
    return fdiff.odeint(lambda y, t: until_inside(g, a)(t), 0.0, [0, 1], **options)[-1]


def tied(g, a):
    """`g(a)`, by way of a repeated eigenvalue, a repeated singular value and a zero pivot."""
    value = g(a)
    logarithm = fdiff.linalg.funm(jnp.log, jnp.exp(value) * jnp.eye(2))
    return logarithm[0, 0] + fdiff.linalg.det(jnp.diag(jnp.array([0 * a, 1, value, 2])))


def turned(g, a):
    """`g(a)`, as the tangent of a polar factor's angle."""
    u, _ = fdiff.linalg.polar(jnp.eye(2) + g(a) * jnp.array([[0, -1], [1, 0]]))
    return u[1, 0] / u[0, 0]


def in_a_matrix(sparse):
    """`[[2 + g(a)², g(a)], [g(a), 1]]`, whose determinant is 2, solved and measured."""

    def run(g, a):
        value, places = g(a), np.argwhere(np.ones((2, 2)))
        matrix = jnp.array([[2 + value**2, value], [value, 1]])
        matrix = BCOO((matrix.ravel(), places), shape=(2, 2)) if sparse else matrix
        first = fdiff.linalg.solve(matrix, jnp.array([0, -a]))[0]
        return first + fdiff.linalg.logdet(matrix * (1 + value**2)) / 4

    return run


CONSTRUCTS = {
    "root": solver(fdiff.root, balance, lambda r, gap: jnp.array([r + gap, gap]), zero),
    "fixed_point": alike(
        lambda g, a: zero(lambda z: contraction(g, a)(z) - z),
        lambda g, a: fdiff.fixed_point(contraction(g, a), 1.0),
        fixed_pair,
    ),
    "stationary": solver(fdiff.stationary, bowl, lambda f, gap: f - gap**2, level),
    "argmin": solver(fdiff.argmin, bowl, lambda f, gap: f + gap**2, level),
    "argmax": solver(fdiff.argmax, hill, lambda f, gap: f - gap**2, level),
    "least_squares": solver(
        fdiff.least_squares,
        misfit,
        lambda r, gap: [*r, gap],
        lambda r: level(lambda z: mp.fsum(r(z), squared=True)),
    ),
    "while_loop": alike(thrice, counted_loop, clocked_loop),
    "odeint": alike(
        lambda g, a: integral(lambda t: g(a * mp.exp(-t)), 1),
        along_decay,
        partial(along_decay, method="stiff"),
        tolerance=1e-6,
    ),
    "odeint_until": [
        Form(travel_time, lambda g, a: integral(lambda y: 1 / (1 + g(y) ** 2), goal(a)), 1e-6),
        Form(crossing, lambda g, a: zero(balance(g, a)), 1e-6),
    ],
    "events": [
        Form(recorded, lambda g, a: g(inside(a)), 1e-6),
        Form(switched_off, lambda g, a: integral(g, inside(a)), 1e-6),
    ],
    "mass": alike(
        lambda g, a: zero(balance(g, a)),
        algebraic,
        partial(algebraic, mass=np.diag([1, 0])),
        tolerance=1e-6,
    ),
    "quad": alike(
        lambda g, a: integral(g, inside(a)),
        lambda g, a: fdiff.quad(g, 0, inside(a)),
        lambda g, a: fdiff.quad(until_inside(g, a), 0, 1),
        tolerance=1e-6,
    ),
    "min_value": alike(
        lambda g, a: bowl(g, a)(level(bowl(g, a))),
        lambda g, a: fdiff.min_value(bowl(g, a), 1.0),
        lambda g, a: -fdiff.max_value(lambda z: -bowl(g, a)(z), 1.0),
    ),
    "constraints": alike(
        lambda g, a: zero(balance(g, a)),
        lambda g, a: fdiff.argmin(lambda z: (z - 9) ** 2, 0.0, ineq=balance(g, a)),
        lambda g, a: fdiff.complementarity(balance(g, a), 1.0, bounds=(-9, None)),
    ),
    "matrices": alike(lambda g, a: g(a), tied, turned),
    "factors": alike(
        lambda g, a: a * g(a) / 2 + mp.log(2 * (1 + g(a) ** 2) ** 2) / 4,
        in_a_matrix(sparse=False),
        in_a_matrix(sparse=True),
    ),
    "blackbox": alike(
        lambda g, a: g(a), boxed(), boxed(result=jax.ShapeDtypeStruct((), float)), tolerance=1e-6
    ),
    "resolve": alike(
        lambda g, a: g(a),
        lambda g, a: fdiff.kinks.resolve(lambda z: g(hinged(z)))(a),
        tied_anywhere,
    ),
    "taylor": alike(quadratic, lambda g, a: sum(fdiff.taylor(g, 2)(a, 0.5)), series_of_pair),
    "laplacian": alike(
        lambda g, a: differences(g, a)[2], lambda g, a: fdiff.laplacian(g)(a), laplacian_of_pair
    ),
    "rounding": alike(lambda g, a: g(a), estimated, estimated_pair),
}
