"""Reaction and diffusion

Hairer's Brusselator with a diffusivity of 1/50 on [0, 10], in float64. fdiff is told only
`method="stiff"`. SciPy's Radau is given `jac_sparsity` and a NumPy right-hand side. Both run at
`rtol = atol` from 1e-3 to 1e-9, and errors are the largest in the final state, against SciPy at
1e-11. The gradient is that of the mean of `u` in the three parameters, with the value, at 1e-6.

In two dimensions the cells are a square with the same boundary values, up to `t = 2` at 1e-4, in a
process of its own, whose peak memory includes JAX, compilation and SuperLU.
"""

import resource
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp

import fdiff
from experiments import harness

jax.config.update("jax_enable_x64", True)

PARAMETERS = np.array([1, 3, 1 / 50])


def rates(u, v, p, xp):
    def laplacian(w, edge):
        padded = lambda axis: [(int(i == axis),) * 2 for i in range(w.ndim)]
        along = lambda axis: xp.diff(xp.pad(w, padded(axis), constant_values=edge), 2, axis)
        return p[2] * (len(w) + 1) ** 2 * sum(map(along, range(w.ndim)))

    reaction = u * u * v - p[1] * u
    return p[0] + reaction - u + laplacian(u, 1.0), laplacian(v, 3.0) - reaction


def start(cells, dimensions=1):
    wave = np.sin(2 * np.pi * np.arange(1, cells + 1) / (cells + 1))
    u = 1 + (wave if dimensions == 1 else np.outer(wave, wave))
    return u, np.full_like(u, 3)


def with_fdiff(y0, p, tolerance, end=10, **options):
    f = lambda y, t: rates(*y, p, jnp)
    ys = fdiff.odeint(f, y0, [0, end], method="stiff", rtol=tolerance, atol=tolerance, **options)
    return jnp.stack(ys)[:, -1]


def with_scipy(cells, tolerance):
    band = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(cells, cells))
    pattern = sparse.block_array([[band, sparse.eye_array(cells)], [sparse.eye_array(cells), band]])
    f = lambda t, y: np.concatenate(rates(y[:cells], y[cells:], PARAMETERS, np))
    options = {"rtol": tolerance, "atol": tolerance, "jac_sparsity": pattern, "t_eval": [10]}
    return solve_ivp(f, (0, 10), np.concatenate(start(cells)), "Radau", **options).y.reshape(2, -1)


def against_scipy(cells):
    exact, ours = with_scipy(cells, 1e-11), jax.jit(partial(with_fdiff, start(cells)))
    curves = {"fdiff": [], "SciPy": []}
    for tolerance in 10.0 ** -np.arange(3, 10):
        calls = partial(ours, PARAMETERS, tolerance), partial(with_scipy, cells, tolerance)
        for curve, call in zip(curves.values(), calls):
            runs = [harness.timed(call) for _ in range(2)]
            curve.append((np.abs(runs[0][1] - exact).max(), min(s for s, _ in runs)))
    return harness.at_equal_error(curves, (1e-4, 1e-6, 1e-8))


def scaling(cells):
    mean = lambda p: with_fdiff(start(cells), p, 1e-6)[0].mean()
    build = lambda f: harness.timed(lambda: jax.jit(f).lower(PARAMETERS).compile())
    (_, value), (seconds, gradient) = build(mean), build(jax.value_and_grad(mean))
    times = harness.race(
        {"value": partial(value, PARAMETERS), "both": partial(gradient, PARAMETERS)}
    )
    return {
        "states": 2 * cells,
        "value (s)": times["value"],
        "with gradient (s)": times["both"],
        "ratio": times["both"] / times["value"],
        "its compilation (s)": seconds,
        "its memory (MB)": gradient.memory_analysis().temp_size_in_bytes / 1e6,
    }


def plane(cells):
    mean = lambda p: with_fdiff(start(cells, 2), p, 1e-4, end=2)[0].mean()
    seconds, (_, slope) = harness.timed(lambda: jax.jit(jax.value_and_grad(mean))(PARAMETERS))
    assert np.isfinite(slope).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"cells": f"{cells}²", "first value and gradient (s)": seconds, "peak memory (GB)": peak}


def main():
    tables = {
        "Two dimensions": [harness.in_fresh_process("experiments.diffusion", "plane", 128)],
        "2,000 states, at equal error": against_scipy(1000),
        "By size": [scaling(cells) for cells in (1000, 3000, 10_000)],
    }
    harness.report("diffusion", tables)


if __name__ == "__main__":
    main()
