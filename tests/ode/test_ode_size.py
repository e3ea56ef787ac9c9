"""The equations that are traced and the kernels that are compiled, capped as for the solvers."""

import jax
import jax.numpy as jnp
import pytest

from fdiff import D, odeint, quad
from tests.solve.test_size import counts


def prey(p):
    rate = lambda y, t: jnp.stack([p * y[0] - y[0] * y[1], y[0] * y[1] - y[1]])
    return odeint(rate, jnp.array([1.0, 2]), [0, 10])[-1, 0]


def network(p):
    rate = lambda y, t: jnp.tanh(y @ jnp.full((8, 8), p))
    return odeint(rate, jnp.ones((16, 8)), [0, 1], rtol=1e-3, atol=1e-3)[-1].sum()


def dosing(d):
    return odeint(lambda y, t: jnp.where(t % 24 < d, 100 / d, 0) - y / 10, 0.0, [0, 240])[-1]


def bell(p):
    return quad(lambda x: jnp.exp(-p * x * x), 0, 1)


def payoff(strike):
    return quad(lambda x: jnp.maximum(x - strike, 0) * jnp.exp(-x), 0, 50)


def charging(d):
    rate = lambda y, t: (y[1] - y[0], y[1] - jnp.where(t < d, 1.0, 0))
    return odeint(rate, (0.0, 0.0), [0, 2], mass=(1, 0))[0][-1]


# Name -> the function, and the most equations and kernels.
PROGRAMS = {
    "predator and prey": (jax.grad(prey), 2307, 266),
    "network": (jax.grad(network), 1683, 234),
    "dosing": (jax.grad(dosing), 6910, 510),
    "smooth integral": (jax.grad(bell), 3050, 298),
    "integral with a kink": (D(payoff, order=2), 7210, 615),
    "DAE with a jump": (D(charging, order=2), 36490, 1465),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_integration_does_not_grow(float32, name):
    f, most_equations, most_kernels = PROGRAMS[name]
    equations, kernels = counts(jax.jit(f), (0.5,))
    assert equations <= most_equations
    assert kernels <= most_kernels
