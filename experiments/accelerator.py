"""Jobs for an accelerator

Compiled gradients in float32 at equal error, as in `hypergradients`, with
matrix products at full float32 for all. The batched roots, fits, quadratic programs and the
equilibrium layer are those of the other benchmarks. The *ensemble* is Lorenz's equations to `t = 1`
under `vmap`, each lane differentiated in its own parameter. The *neural ODE* is a batch of states
under one network of two layers, differentiated in its first weights. Both are checked against 200
steps of RK4 in float64, and diffrax runs Tsit5 in each mode that suits the job. Their ladder
starts at 1e-3, since at looser tolerances fdiff sees no error, and so keeps its steps short.

The captions give the sizes, which are small on a CPU and large on any other device.
"""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fdiff
from experiments.batches import fits, roots
from experiments.constrained import programs
from experiments.harness import report
from experiments.hypergradients import equilibrium
from experiments.ladder import compare


def by_rk4(f, y, steps=200):
    def step(y, _):
        k = [f(y)]
        for share in (0.5, 0.5, 1):
            k.append(f(y + share / steps * k[-1]))
        return y + (k[0] + 2 * k[1] + 2 * k[2] + k[3]) / (6 * steps), None

    return lax.scan(jax.checkpoint(step), y, length=steps)[0]


def by_fdiff(f, y, tol):
    return fdiff.odeint(lambda y, t: f(y), y, [0, 1], rtol=tol, atol=tol)[-1]


def by_diffrax(adjoint, f, y, tol):
    options = {"stepsize_controller": diffrax.PIDController(tol, tol), "adjoint": adjoint}
    term = diffrax.ODETerm(lambda t, y, _: f(y))
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, y, throw=False, **options).ys[-1]


def reference(loss, *args):
    with jax.enable_x64():
        return np.asarray(jax.jit(jax.grad(partial(loss, lambda f, y, _: by_rk4(f, y), 0)))(*args))


def in_forward_mode(solve):
    """For a scalar function of a scalar: the gradient is the slope that forward mode finds."""
    slope = lambda p: jax.jvp(solve, (lax.stop_gradient(p),), (jnp.ones_like(p),))[1]
    return lambda p: slope(p) * p


def ensemble(_, lanes):
    def loss(solve, tol, rho):
        rate = lambda p, y: jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (p - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )
        lane = lambda p: solve(partial(rate, p), jnp.array([1.0, 0, 0]), tol)[0]
        return jax.vmap(in_forward_mode(lane) if solve in forward else lane)(rho).sum()

    forward = partial(by_fdiff), partial(by_diffrax, diffrax.ForwardMode())
    solvers = {
        "fdiff": by_fdiff,
        "fdiff, forward": forward[0],
        "diffrax, reverse": partial(by_diffrax, diffrax.RecursiveCheckpointAdjoint()),
        "diffrax, forward": forward[1],
    }
    rho = np.random.default_rng(0).uniform(22, 34, lanes)
    return solvers, loss, (rho,), reference(loss, rho)


def neural_ode(_, batch, width):
    def loss(solve, tol, first, second, y):
        return (solve(lambda y: jnp.tanh(y @ first) @ second, y, tol) ** 2).sum()

    draw = lambda rows, columns: rng.normal(size=(rows, columns)) * 1.5 / rows**0.5
    rng = np.random.default_rng(0)
    args = draw(32, width), draw(width, 32), rng.normal(size=(batch, 32))
    solvers = {
        "fdiff": by_fdiff,
        "diffrax, checkpoints": partial(by_diffrax, diffrax.RecursiveCheckpointAdjoint()),
    }
    return solvers, loss, args, reference(loss, *args)


# Name -> the problem, its sizes on a CPU and elsewhere, and the error allowed, in units of 1e-4.
JOBS = {
    "Roots": (roots, {"lanes": (512, 32_768)}, 1),
    "Fits": (fits, {"lanes": (5000, 500_000)}, 10),
    "Quadratic programs": (programs, {"lanes": (64, 4096)}, 100),
    "Equilibrium layer": (equilibrium, {"batch": (64, 1024), "width": (128, 1024)}, 1),
    "Ensemble": (ensemble, {"lanes": (2000, 200_000)}, 10),
    "Neural ODE": (neural_ode, {"batch": (128, 8192), "width": (64, 512)}, 10),
}


def main():
    jax.config.update("jax_default_matmul_precision", "highest")
    large, tables = jax.default_backend() != "cpu", {}
    for name, (problem, sizes, slack) in JOBS.items():
        chosen = {key: pair[large] for key, pair in sizes.items()}
        caption = ", ".join([name, *(f"{key} {n:,}" for key, n in chosen.items())])
        loosest = 1e-3 if problem in (ensemble, neural_ode) else 0.1
        tables[caption] = compare(partial(problem, **chosen), slack, False, ["float32"], loosest)
    report("accelerator", tables)


if __name__ == "__main__":
    main()
