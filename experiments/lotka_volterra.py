"""Derivatives of an ODE fit

The loss is the squared misfit of a Lotka-Volterra model at 21 times on [0, 10], as a function of
its four rates, in float64 and under `jit`. The exact gradient and Hessian come from the sensitivity
equations, integrated by SciPy's DOP853 at a tolerance of 1e-13. An error is the largest difference
from those, divided by the largest entry.

Each library runs at `rtol = atol` from 1e-4 to 1e-11. fdiff takes `jax.grad` and its default
method. diffrax runs Tsit5 and Dopri8, each with its checkpointed adjoint and with `ForwardMode`
under `jax.jacfwd`. Times at equal error are interpolated on logarithmic axes, and the ratio is
against the fastest of those four. The Hessian is `jax.hessian` for fdiff, and forward over forward
for diffrax.

A first answer is the Hessian at a tolerance of 1e-8, in a new process each, timed from the call
until the answer, without imports.

The last table adds a forcing that is a sum of Gaussians in the first state, and takes the gradient
in their weights at a tolerance of 1e-8.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

from experiments import harness
from fdiff import odeint

jax.config.update("jax_enable_x64", True)

TIMES = np.linspace(0, 10, 21)
START = np.ones(2)
DATA = np.stack([3 + 2 * np.sin(2 * TIMES), 1.5 + np.cos(2 * TIMES)], axis=1)
RATES = np.array([1.5, 1.0, 1.0, 3.0])
TOLERANCES = 10.0 ** -np.arange(4, 12)
ERRORS = (1e-4, 1e-6, 1e-8)


def field(y: Any, p: Any) -> Any:
    return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def with_fdiff(p: Any, tolerance: Any, field: Callable = field) -> Any:
    ys = odeint(lambda y, t: field(y, p), START, TIMES, rtol=tolerance, atol=tolerance)
    return ((ys - DATA) ** 2).sum()


def with_diffrax(solver: Any, adjoint: Any, p: Any, tolerance: Any) -> Any:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, p: field(y, p)),
        solver,
        TIMES[0],
        TIMES[-1],
        None,
        jnp.asarray(START),
        args=p,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        adjoint=adjoint,
    )
    return ((solution.ys - DATA) ** 2).sum()


def _diffrax(solver: str, adjoint: str = "ForwardMode") -> Callable:
    return partial(with_diffrax, getattr(diffrax, solver)(), getattr(diffrax, adjoint)())


SOLVERS = "Tsit5", "Dopri8"
GRADIENTS: dict[str, Callable] = {
    "fdiff": jax.grad(with_fdiff),
    **{f"{s} reverse": jax.grad(_diffrax(s, "RecursiveCheckpointAdjoint")) for s in SOLVERS},
    **{f"{s} forward": jax.jacfwd(_diffrax(s)) for s in SOLVERS},
}
HESSIANS: dict[str, Callable] = {
    "fdiff": jax.hessian(with_fdiff),
    **{f"{s} forward": jax.jacfwd(jax.jacfwd(_diffrax(s))) for s in SOLVERS},
}


def exact() -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian, from the first and second sensitivities."""
    parts = lambda z: (z[..., :2], z[..., 2:10].reshape(-1, 2, 4), z[..., 10:].reshape(-1, 2, 4, 4))

    @jax.jit
    def rates(z: Any) -> Any:
        y, (first,), (second,) = parts(z)
        along = lambda d: field(y + first @ d + second @ d @ d / 2, RATES + d)
        orders = (along, jax.jacfwd(along), jax.hessian(along))
        return jnp.concatenate([order(jnp.zeros(4)).ravel() for order in orders])

    z0 = np.concatenate([START, np.zeros(40)])
    options = {"method": "DOP853", "t_eval": TIMES, "rtol": 1e-13, "atol": 1e-13}
    ys, first, second = parts(solve_ivp(lambda t, z: rates(z), TIMES[[0, -1]], z0, **options).y.T)
    hessian = np.einsum("ti,tijk->jk", ys - DATA, second) + np.einsum("tij,tik->jk", first, first)
    return 2 * np.einsum("ti,tij->j", ys - DATA, first), 2 * hessian


def error(found: Any, truth: np.ndarray) -> float:
    return float(np.abs(np.asarray(found) - truth).max() / np.abs(truth).max())


def first_hessian(name: str) -> tuple[float, list]:
    jnp.zeros(1).block_until_ready()
    seconds, hessian = harness.timed(lambda: jax.jit(lambda p: HESSIANS[name](p, 1e-8))(RATES))
    return seconds, hessian.tolist()


def curves(derivatives: dict[str, Callable], truth: np.ndarray) -> dict[str, np.ndarray]:
    """For each library, a row of (error, seconds) for each tolerance."""
    compiled = {name: jax.jit(f) for name, f in derivatives.items()}
    # fdiff's choice of method needs the tolerance's value, and changes only at 1e-10.
    tight = lambda tol: jax.jit(lambda p, _: derivatives["fdiff"](p, tol))
    points: dict[str, list] = {name: [] for name in compiled}
    for tolerance in TOLERANCES:
        own = {"fdiff": tight(tolerance)} if tolerance < 2e-10 else {}
        calls = {name: partial(g, RATES, tolerance) for name, g in (compiled | own).items()}
        for name, seconds in harness.race(calls, seconds=0.15).items():
            points[name].append((error(calls[name](), truth), seconds))
    return {name: np.array(rows) for name, rows in points.items()}


def by_parameters(count: int) -> dict:
    centres = np.linspace(0, 7, count)

    def forced(y: Any, weights: Any) -> Any:
        forcing = (weights * jnp.exp(-((y[0] - centres) ** 2))).mean()
        return field(y, RATES) + jnp.stack([forcing, 0])

    loss, weights = partial(with_fdiff, tolerance=1e-8, field=forced), jnp.full(count, 0.1)
    calls = {"value": jax.jit(loss), "gradient": jax.jit(jax.grad(loss))}
    times = harness.race({name: partial(f, weights) for name, f in calls.items()})
    columns = {f"{name} (ms)": 1e3 * seconds for name, seconds in times.items()}
    return {"parameters": count, **columns, "ratio": times["gradient"] / times["value"]}


def plot(points: dict[str, np.ndarray]) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in points.items():
        axes.loglog(1e3 * curve[:, 1], curve[:, 0], marker="o", label=name)
    axes.set(xlabel="time for one gradient (ms)", ylabel="relative error of the gradient")
    axes.set_title("Lotka-Volterra fit, tolerances 1e-4 to 1e-11")
    axes.grid(alpha=0.3)
    axes.legend()
    harness.PLOTS.mkdir(parents=True, exist_ok=True)
    figure.savefig(harness.PLOTS / (name := "lotka_volterra.png"), dpi=110)
    return name


def main() -> None:
    gradient, hessian = exact()
    points = curves(GRADIENTS, gradient)
    module = "experiments.lotka_volterra"
    runs = {name: harness.in_fresh_process(module, "first_hessian", name) for name in HESSIANS}
    best = min(seconds for name, (seconds, _) in runs.items() if name != "fdiff")
    tables = {
        "Gradient at equal error": harness.at_equal_error(points, ERRORS),
        "Hessian at equal error": harness.at_equal_error(curves(HESSIANS, hessian), ERRORS),
        "Hessian, first answer": [
            {"library": name, "seconds": s, "error": error(found, hessian), "ratio": s / best}
            for name, (s, found) in runs.items()
        ],
        "Reverse mode by parameters": [by_parameters(n) for n in (4, 100, 1000, 10_000)],
    }
    harness.report("lotka_volterra", tables, (plot(points),))


if __name__ == "__main__":
    main()
