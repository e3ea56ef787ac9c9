"""Pearlmutter and Siskind's particle benchmark: steer a charged particle to the origin.

The force is a gradient, taken inside an integration, which is inside a descent. Run it with
`python -m examples.particle`.
"""

import jax

import fdiff
from examples.descent import MODES, descend, norm

START = (0.0, 8.0), (0.75, 0.0)  # position and velocity
TIME_STEP = 0.1


def potential(x, w):
    """Of two charges, one of which is moved by the control `w`."""
    return sum(1 / norm((x[0] - a, x[1] - b)) for a, b in ((10.0, 10.0 - w), (10.0, 0.0)))


def miss(w, mode, ad=fdiff):
    """The squared distance from the origin at which Euler's method reaches height 0."""
    moved = lambda u, rate, dt: (u[0] + dt * rate[0], u[1] + dt * rate[1])

    def step(state):
        x, v = state
        return moved(x, v, TIME_STEP), moved(v, ad.grad(potential, mode=mode)(x, w), -TIME_STEP)

    x, v = ad.while_loop(lambda state: moved(*state, TIME_STEP)[1] > 0, step, START)
    return moved(x, v, -x[1] / v[1])[0] ** 2


def particle(w, outer, inner, ad=fdiff):
    """The best control, with gradients in the modes `outer` and `inner`."""
    return descend(lambda control: miss(control[0], inner, ad), (w,), outer, ad)[0]


def particle_by_solvers(w):
    """The best control for the exact trajectory, which differs by the error of Euler's method."""

    def miss(w):
        rates = lambda y, t: (y[1], fdiff.grad(lambda x: -potential(x, w))(y[0]))
        _, (x, _) = fdiff.odeint_until(rates, START, 0.0, lambda y, t: y[0][1], t_max=1e3)
        return x[0] ** 2

    return fdiff.argmin(miss, w)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for pair in ("ff", "fr", "rf", "rr"):
        print(pair, *particle(0.0, MODES[pair[0]], MODES[pair[1]]))
    print("argmin and odeint_until", particle_by_solvers(0.0))
