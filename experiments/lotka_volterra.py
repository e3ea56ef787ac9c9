"""Derivatives of an ODE fit

The loss is the squared misfit of a Lotka-Volterra model at 21 times on [0, 10], as a function of
its four rates, in float64 and under `jit`. The exact gradient and Hessian come from the sensitivity
equations, integrated by SciPy's DOP853 at a tolerance of 1e-13. An error is the largest difference
from those, divided by the largest entry.

Each library runs at `rtol = atol` from 1e-4 to 1e-11. diffrax runs Tsit5 and Dopri8 with its
default checkpointed adjoint. Times at equal error are interpolated on logarithmic axes, and the
ratio is against the faster of diffrax's two methods.

The Hessian is `jax.hessian` at a tolerance of 1e-8, in a new process each, timed from the call
until the answer, without imports. diffrax's default adjoint refuses forward mode, so there it runs
Tsit5 with `DirectAdjoint`.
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


def with_fdiff(p: Any, tolerance: Any) -> Any:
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


LOSSES: dict[str, Callable] = {
    "fdiff": with_fdiff,
    "diffrax Tsit5": partial(with_diffrax, diffrax.Tsit5(), diffrax.RecursiveCheckpointAdjoint()),
    "diffrax Dopri8": partial(with_diffrax, diffrax.Dopri8(), diffrax.RecursiveCheckpointAdjoint()),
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


def first_hessian(library: str) -> tuple[float, list]:
    direct = partial(with_diffrax, diffrax.Tsit5(), diffrax.DirectAdjoint())
    loss = with_fdiff if library == "fdiff" else direct
    jnp.zeros(1).block_until_ready()
    seconds, hessian = harness.timed(lambda: jax.jit(jax.hessian(lambda p: loss(p, 1e-8)))(RATES))
    return seconds, hessian.tolist()


def curves(truth: np.ndarray) -> dict[str, np.ndarray]:
    """For each library, a row of (error, seconds) for each tolerance."""
    gradients = {name: jax.jit(jax.grad(loss)) for name, loss in LOSSES.items()}
    points: dict[str, list] = {name: [] for name in LOSSES}
    for tolerance in TOLERANCES:
        calls = {name: partial(g, RATES, tolerance) for name, g in gradients.items()}
        for name, seconds in harness.race(calls, seconds=0.15).items():
            points[name].append((error(calls[name](), truth), seconds))
    return {name: np.array(rows) for name, rows in points.items()}


def seconds_at(curve: np.ndarray, target: float) -> float:
    errors, seconds = np.log(curve[curve[:, 0].argsort()]).T
    return float(np.exp(np.interp(np.log(target), errors, seconds)))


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
    points, equal_error, first_answer = curves(gradient), [], []
    for target in ERRORS:
        assert points["fdiff"][:, 0].min() < target, "fdiff did not reach this error"
        ours, *theirs = times = [1e3 * seconds_at(curve, target) for curve in points.values()]
        columns = {f"{name} (ms)": time for name, time in zip(points, times)}
        equal_error.append({"error": target, **columns, "ratio": ours / min(theirs), "target": 0.8})
    module = "experiments.lotka_volterra"
    runs = {n: harness.in_fresh_process(module, "first_hessian", n) for n in ("fdiff", "diffrax")}
    for name, (seconds, found) in runs.items():
        assert error(found, hessian) < 1e-5, f"{name}'s Hessian is wrong"
        ratio, target = seconds / runs["diffrax"][0], 0.5 if name == "fdiff" else ""
        row = {"seconds": seconds, "error": error(found, hessian), "ratio": ratio, "target": target}
        first_answer.append({"library": name, **row})
    tables = {"Gradient at equal error": equal_error, "Hessian, first answer": first_answer}
    harness.report("lotka_volterra", __doc__, tables, (plot(points),))


if __name__ == "__main__":
    main()
