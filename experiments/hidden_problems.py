"""Seeded integrals and ODEs with closed forms, whose samples alone would mislead.

Each kind is a function `(solver, case, p) -> number`, to be differentiated twice at `p = 0`. Its
variants are the branches of one `switch`, so that a kind is compiled once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

import fdiff

# Bits -> the least width of a pulse, as a power of ten of its range.
NARROWEST = {32: -4, 64: -9}


class Case(NamedTuple):
    """`place` and `width` are shares of `length`."""

    variant: float  # quadax cannot differentiate twice what closes over a traced integer.
    length: float
    place: float
    width: float
    units: np.ndarray


# A shape, and its area.
PULSES = [
    (lambda z: jnp.exp(-z * z), np.pi**0.5),
    (lambda z: jnp.exp(-(z**4)), 2 * special.gamma(1.25)),
    (lambda z: z * z * jnp.exp(-z * z), np.pi**0.5 / 2),
    (lambda z: 2.0 ** -(z * z), (np.pi / np.log(2)) ** 0.5),
    (lambda z: jax.nn.sigmoid(z) * jax.nn.sigmoid(-z), 1),
    (lambda z: jnp.tanh(z + 3) - jnp.tanh(z - 3), 12),
    (lambda z: (1 / (1 + z * z)) ** 6, special.beta(0.5, 5.5)),
    (lambda z: jax.scipy.special.erfc(z * z), 2 * special.gamma(0.75) / np.pi**0.5),
]


def _counted(x):
    """Whether `x` is positive, by a loop."""
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 2, s[1] + 1), (x, 0 * x))[1]


_step = jax.custom_jvp(lambda x: jnp.where(x > 0, 1.0, 0 * x))
_step.defjvps(lambda dx, _, x: 0 * dx)
_nearest = lambda x: fdiff.argmin(lambda u: (u - x) ** 2, 0 * x + 1, bounds=(0, None))

# Each is the unit step or the ramp, and the power of its integral.
SWITCHES = [
    (lambda x: jnp.argsort(jnp.stack([x, 0 * x]))[0] + 0 * x, 1),
    (lambda x: (1 + x / jnp.abs(x)) / 2, 1),
    (lambda x: (1 + x / jnp.sqrt(x * x + 1e-30)) / 2, 1),
    (lambda x: (jnp.arctan(1 / x) + jnp.arctan(x)) / np.pi + 1 / 2, 1),
    (_counted, 1),
    (_step, 1),
    (lambda x: jnp.sort(jnp.stack([x, 0 * x]))[1], 2),
    (lambda x: (x + jnp.sqrt(x * x + 1e-30)) / 2, 2),
    (_nearest, 2),
]


def _chosen(table, case, x):
    return lax.switch(jnp.int32(case.variant) % len(table), [entry[0] for entry in table], x)


def _entry(table, case):
    return np.array([entry[1] for entry in table])[case.variant % len(table)]


def pulse(x, case, p):
    """On a wave of no area, a pulse that widens with `p`."""
    z = (x - case.place * case.length) / (case.width * case.length) * jnp.exp(-p)
    wave = jnp.sin(2 * np.pi * x / case.length) * (case.place > 0.5)
    return case.units[0] * (_chosen(PULSES, case, z) / case.width + wave)


def pulse_area(case, p):
    return _entry(PULSES, case) * jnp.exp(p)


def switch(x, case, p):
    return case.units[0] * _chosen(SWITCHES, case, x / case.length - case.place * jnp.exp(p))


def switch_area(case, p):
    power = _entry(SWITCHES, case)
    return (1 - case.place * jnp.exp(p)) ** power / power


def by_quad(f):
    unit = lambda case: case.units[0] * case.length
    return lambda solver, case, p: solver.quad(lambda x: f(x, case, p), case.length) / unit(case)


def by_ode(f, autonomous):
    """An `autonomous` equation reads the time from its state."""

    def area(solver, case, p):
        rate = lambda y, t: jnp.stack([f(y[1] if autonomous else t, case, p), 1 + 0 * t])
        end = solver.ode(rate, jnp.zeros(2, p.dtype), case.length)
        return end[0] / (case.units[0] * case.length)

    return area


def scaled(solver, case, p):
    """An oscillator, a growth from a small seed and a deep decay, each state in its own unit."""
    speed, seed = jnp.exp(p) / case.length, case.width

    def rate(z, t):
        y = z / case.units
        return (
            speed
            * case.units
            * jnp.stack([20 * y[1], -20 * y[0], -jnp.log(seed) * y[2] * (1 - y[2]), -20 * y[3]])
        )

    start = jnp.stack([0 * p, 1 + 0 * p, seed / (1 + seed), 1 + 0 * p])
    y = solver.ode(rate, case.units * start, case.length) / case.units
    return jnp.stack([y[0], y[2], jnp.log(y[3])])[jnp.int32(case.variant) % 3]


def scaled_end(case, p):
    speed = jnp.exp(p)
    ends = [jnp.sin(20 * speed), 1 / (1 + case.width ** (speed - 1)), -20 * speed]
    return ends[case.variant % 3]


# Name -> the problem, its closed form, and its share of the cases.
KINDS = {
    "integrals of pulses": (by_quad(pulse), pulse_area, 5),
    "integrals of hidden switches": (by_quad(switch), switch_area, 3),
    "pulses in time": (by_ode(pulse, False), pulse_area, 3),
    "pulses in the state": (by_ode(pulse, True), pulse_area, 2),
    "hidden switches in the state": (by_ode(switch, True), switch_area, 3),
    "states in random units": (scaled, scaled_end, 4),
}


def cases(seed, count, dtype):
    """As one `Case` of arrays."""
    rng, narrowest = np.random.default_rng(seed), NARROWEST[np.finfo(dtype).bits]
    powers = lambda low, high, *shape: 10 ** rng.uniform(low, high, (count, *shape))
    drawn = powers(-3, 3), rng.uniform(0.2, 0.8, count), powers(narrowest, -2), powers(-12, 12, 4)
    return Case(np.arange(count, dtype=dtype), *(x.astype(dtype) for x in drawn))


def to_second_order(f):
    """`p ->` the value and the first two derivatives."""
    slope = lambda f: lambda p: jax.jvp(f, (p,), (jnp.ones_like(p),))

    def three(p):
        (value, first), (_, second) = slope(slope(f))(p)
        return jnp.stack([value, first, second])

    return three


def exact(name, drawn):
    with jax.enable_x64():
        each = (jax.tree.map(lambda x, i=i: x[i], drawn) for i in range(len(drawn.variant)))
        wide = lambda case: Case(int(case.variant), *(np.float64(x) for x in case[1:]))
        closed = lambda case: to_second_order(lambda p: KINDS[name][1](wide(case), p))(
            np.float64(0)
        )
        return np.array([closed(case) for case in each])


class Fdiff:
    quad = staticmethod(lambda f, end: fdiff.quad(f, 0 * end, end))
    ode = staticmethod(lambda f, y0, end: fdiff.odeint(f, y0, jnp.stack([0 * end, end]))[-1])


def found(solver, name, drawn):
    """A row for each case, with NaN for what was refused."""
    one = lambda case: to_second_order(lambda p: KINDS[name][0](solver, case, p))(0 * case.place)
    return np.asarray(jax.jit(lambda cases: lax.map(one, cases))(drawn))


def tally(name, drawn, results):
    """For each case and order: whether it is right, and whether it is wrong."""
    truth = exact(name, drawn)[:, : results.shape[1]]
    allowed = {32: 1e-2, 64: 1e-5}[np.finfo(drawn.place.dtype).bits]
    # A derivative that happens to be small is measured against those below it.
    size = np.maximum.accumulate(np.abs(truth), 1)
    right = np.abs(results - truth) <= allowed * size
    return right, ~right & np.isfinite(results)
