"""Stiff problems and DAEs

Six problems of the Bari test set, and Robertson's as a DAE, in float64 with `method="stiff"` and
nothing declared. The first table is at `rtol = 1e-7`. The value's error is the largest against the
published solution, over that solution's largest element. The derivative is that of a weighted sum
of the final state, along one direction in the logarithms of all parameters. Its relative difference
is from the forward sensitivities of SUNDIALS (CVODES or IDAS, through CasADi) at 1e-10, and
includes their own error.

The other tables time the DAEs' whole gradients from `rtol` 1e-3 to 1e-8, under `jit`, beside IDAS
in both of its modes, with the equations compiled to C. Errors are against its forward mode at
1e-10. An infinite time means that no run reached that error.
"""

from contextlib import chdir, suppress
from functools import partial
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from experiments import harness
from experiments.bari import PROBLEMS
from experiments.baselines import sundials

jax.config.update("jax_enable_x64", True)

COMPILED = {"jit": True, "compiler": "shell", "jit_options": {"flags": "-O2"}}


def final_state(problem, logs, tolerance):
    p = jnp.exp(logs) * np.array(problem.p)
    f = lambda y, t: jnp.hstack(problem.rate(y, t, p, jnp))
    options = {"rtol": tolerance, "atol": tolerance * problem.atol, "mass": problem.mass}
    y0 = np.array(problem.y0, float)
    return fdiff.odeint(f, y0, [0, problem.end], method="stiff", **options)[-1]


def weights_of(problem):
    weights = np.zeros(len(problem.y0))
    weights[list(problem.solution)] = np.linspace(1, 2, len(problem.solution))
    return weights


def by_sundials(problem, weights, name, tolerance=1e-10):
    """IDAS gives up on the amplifier at some tolerances, and then takes the next looser one."""
    try:
        return sundials.functions(problem, weights, tolerance)[name](np.zeros(len(problem.p)))
    except RuntimeError:
        if tolerance > 1e-8:
            raise
        return by_sundials(problem, weights, name, 2 * tolerance)


def checked(name):
    problem, weights = PROBLEMS[name], weights_of(PROBLEMS[name])
    logs, along = np.zeros(len(problem.p)), sundials.direction(problem)
    expected = float(by_sundials(problem, weights, "along"))
    total = lambda logs: weights @ final_state(problem, logs, 1e-7)
    published = np.array(list(problem.solution.values()))
    found = np.asarray(final_state(problem, logs, 1e-7))[list(problem.solution)]
    return {
        "problem": name,
        "states": len(problem.y0),
        "value": float(np.abs(found - published).max() / np.abs(published).max()),
        "forward": abs(float(jax.jvp(total, (logs,), (along,))[1]) / expected - 1),
        "reverse": abs(float(jax.grad(total)(logs) @ along) / expected - 1),
    }


def gradients(problem):
    weights, logs = weights_of(problem), np.zeros(len(problem.p))
    exact = np.ravel(by_sundials(problem, weights, "forward"))
    ours = jax.jit(
        jax.grad(lambda logs, tolerance: weights @ final_state(problem, logs, tolerance))
    )
    curves = {"fdiff": [], "IDAS forward": [], "IDAS reverse": []}
    for tolerance in 10.0 ** -np.arange(3, 9):
        idas = sundials.functions(problem, weights, tolerance, **COMPILED)
        calls = {"fdiff": partial(ours, logs, tolerance)}
        for mode in ("forward", "reverse"):
            with suppress(RuntimeError):  # IDAS gives up at some tolerances.
                idas[mode](logs)
                calls[f"IDAS {mode}"] = partial(idas[mode], logs)
        for name, seconds in harness.race(calls, 0.05).items():
            error = np.abs(np.ravel(calls[name]()) - exact).max() / np.abs(exact).max()
            curves[name].append((error, seconds))
    return harness.at_equal_error(curves, (1e-4, 1e-6))


def main():
    daes = {name: problem for name, problem in PROBLEMS.items() if problem.mass is not None}
    with TemporaryDirectory() as folder, chdir(folder):
        rows = [{"problem": name} | row for name, dae in daes.items() for row in gradients(dae)]
    errors = [checked(name) for name in PROBLEMS]
    harness.report("stiff", {"Errors": errors, "Gradients of DAEs at equal error": rows})


if __name__ == "__main__":
    main()
