"""Three slopes that plain JAX and its libraries get wrong, in float32 and with usual settings."""

import sys

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff


def by_diffrax(f, y0, end):
    term, steps = diffrax.ODETerm(lambda t, y, _: f(y, t)), diffrax.PIDController(1e-5, 1e-7)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, end, None, y0, stepsize_controller=steps
    )
    return solution.ys[-1]


def by_fdiff(f, y0, end):
    return fdiff.odeint(f, y0, [0, end])[-1]


def tank(integrate, d):
    """A leaking tank is filled until the time `d`. Its level at 4 has the slope `exp(d - 4)`."""
    return integrate(lambda y, t: jnp.where(t < d, 1, 0) - y, jnp.zeros(()), 4)


def pendulum(integrate, angle):
    """Near rest, the angle at 10 has the slope `cos(10)` in the first one."""
    swing = lambda y, t: jnp.array([y[1], -jnp.sin(y[0])])
    return integrate(swing, jnp.array([angle, 0]), 10)[0]


def by_eigh(g, a):
    values, vectors = jnp.linalg.eigh(a)
    return vectors * g(values) @ vectors.T


def strain(funm, gap):
    """A shear of a stretch with eigenvalues `gap` apart. The slope is `log(1 + gap) / gap`."""
    return lambda s: funm(jnp.log, jnp.array([[3, s], [s, 3 + 3 * gap]]))[0, 1] * 3


def curves():
    """For each panel: its labels, the points, and the exact, fdiff's and the peer's slopes."""
    each = lambda slope, xs: np.asarray(jax.jit(jax.vmap(slope))(xs))
    ode = lambda job, xs: [
        each(jax.grad(lambda x, way=way: job(way, x)), xs) for way in (by_fdiff, by_diffrax)
    ]
    ends, angles, gaps = (
        np.linspace(0.5, 3.5, 13),
        np.logspace(-14, -2, 13),
        np.logspace(-9, -3, 13),
    )
    sheared = [
        each(lambda gap, funm=funm: jax.grad(strain(funm, gap))(0.0), gaps)
        for funm in (fdiff.linalg.funm, by_eigh)
    ]
    at_rest = np.full(13, np.cos(10))
    return [
        (
            ("A switch in an ODE", "closing time", "diffrax"),
            ends,
            np.exp(ends - 4),
            *ode(tank, ends),
        ),
        (("An ODE near rest", "first angle", "diffrax"), angles, at_rest, *ode(pendulum, angles)),
        (("Close eigenvalues", "gap", "JAX's eigh"), gaps, np.log1p(gaps) / gaps, *sheared),
    ]


def main(path="comparison.png"):
    panels = curves()
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.6), layout="constrained")
    for axis, ((title, label, peer), xs, exact, ours, theirs) in zip(axes, panels):
        axis.plot(xs, exact, "k-", linewidth=1, label="true slope")
        axis.plot(xs, ours, "o", label="fdiff")
        axis.plot(xs, theirs, "x", color="tab:red", label=peer)
        axis.set(title=title, xlabel=label, xscale="linear" if axis is axes[0] else "log")
        axis.legend()
        print(
            f"{title}: off by {abs(ours - exact).max():.0e}; {peer}, by", abs(theirs - exact).max()
        )
    axes[1].set_yscale("symlog")
    figure.savefig(path, dpi=100)
    return panels


if __name__ == "__main__":
    main(*sys.argv[1:])
