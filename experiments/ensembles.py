"""Ensembles

The value and the gradient of the first state at the end, in each lane's three parameters, for
10,000 lanes under `jit(vmap(...))` in float64: Lorenz's equations to `t = 2`, and Robertson's to
1,000. diffrax runs Tsit5 and Dopri8 for the first and Kvaerno5 for the second, with its
checkpointed adjoint and with `ForwardMode`. Each takes the loosest `rtol`, in half powers of ten,
at which the gradients of 20 lanes are within 1e-5 of SciPy's sensitivity equations; `atol` is a
hundredth of it.

On a CPU fdiff runs such small problems one lane after another, as one kernel. "Side by side" turns
that off, and is the code that an accelerator gets. Ratios are against diffrax's fastest row.
"""

import os
from functools import partial
from unittest.mock import patch

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import fdiff
from experiments import harness

jax.config.update("jax_enable_x64", True)

LANES, CHECKED, ERROR = 10_000, 20, 1e-5
START = np.array([1.0, 0, 0])


def lorenz(y, p):
    return jnp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])


def robertson(y, k):
    slow, fast = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
    return jnp.stack([-slow, slow - fast, fast])


PROBLEMS = {
    "Lorenz": (lorenz, [10, 28, 8 / 3], 2.0, "explicit", ["Tsit5", "Dopri8"]),
    "Robertson": (robertson, [0.04, 3e7, 1e4], 1e3, "stiff", ["Kvaerno5"]),
}


def exact(f, end, p):
    @jax.jit
    def rates(z, p):
        y, s = z[:3], z[3:].reshape(3, 3)
        return jnp.append(f(y, p), jax.jacfwd(f)(y, p) @ s + jax.jacfwd(f, 1)(y, p) * p)

    z0, options = np.append(START, np.zeros(9)), {"rtol": 1e-10, "atol": 1e-13}
    run = lambda p: solve_ivp(
        lambda t, z: np.asarray(rates(z, p)), (0, end), z0, "LSODA", **options
    )
    return np.array([run(lane).y[3:6, -1] for lane in p])


def with_fdiff(f, end, method, p, rtol):
    ys = fdiff.odeint(
        lambda y, t: f(y, p), START, [0, end], method=method, rtol=rtol, atol=rtol / 100
    )
    return (ys[-1, 0],) * 2


def with_diffrax(f, end, solver, adjoint, p, rtol, **options):
    term, steps = diffrax.ODETerm(lambda t, y, p: f(y, p)), diffrax.PIDController(rtol, rtol / 100)
    options |= {"args": p, "stepsize_controller": steps, "adjoint": adjoint}
    ys = diffrax.diffeqsolve(term, solver, 0, end, None, jnp.asarray(START), **options).ys
    return (ys[-1, 0],) * 2


def measured(lane, p, truth):
    build = lambda p: jax.jit(jax.vmap(lambda *xs: lane(*xs), (0, None))).lower(p, 1.0).compile()
    few = build(p[:CHECKED])
    for rtol in 10 ** -np.arange(3, 11, 0.5):
        error = np.abs(few(p[:CHECKED], rtol)[0] * p[:CHECKED] - truth).max() / np.abs(truth).max()
        if error <= ERROR:
            break
    compiling, every = harness.timed(lambda: build(p))
    seconds = harness.timed(lambda: every(p, rtol))[0]
    if seconds < 5:
        seconds = min(seconds, harness.timed(lambda: every(p, rtol))[0])
    memory = every.memory_analysis().temp_size_in_bytes / 1e3 / len(p)
    columns = {"compilation (s)": compiling, "call (s)": seconds, "kB a lane": memory}
    return {"rtol": float(rtol), "error": float(error), **columns}


def table(f, centre, end, method, solvers):
    p = np.array(centre) * np.random.default_rng(0).uniform(0.8, 1.2, (LANES, 3))
    run = partial(measured, p=p, truth=exact(f, end, p[:CHECKED]))
    ours = jax.grad(partial(with_fdiff, f, end, method), has_aux=True)
    rows = {"fdiff": run(ours)}
    with patch.dict(os.environ, FDIFF_DISABLE_XLA_ATTRIBUTES="1"):
        rows["fdiff, side by side"] = run(ours)
    for name in solvers:
        peer = lambda adjoint, s=name: partial(with_diffrax, f, end, getattr(diffrax, s)(), adjoint)
        reverse = jax.grad(peer(diffrax.RecursiveCheckpointAdjoint()), has_aux=True)
        rows[f"{name} reverse"] = run(reverse)
        rows[f"{name} forward"] = run(jax.jacfwd(peer(diffrax.ForwardMode()), has_aux=True))
    best = min(list(rows.values())[2:], key=lambda row: row["call (s)"])
    ratios = lambda row: {
        "time ratio": row["call (s)"] / best["call (s)"],
        "memory ratio": row["kB a lane"] / best["kB a lane"],
    }
    return [{"library": name} | row | ratios(row) for name, row in rows.items()]


if __name__ == "__main__":
    harness.report("ensembles", {name: table(*x) for name, x in PROBLEMS.items()})
