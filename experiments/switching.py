"""Switches and events

The value and the derivative, in float64 and under `jit`, against closed forms. Each library runs at
`rtol = atol` from 1e-3 to 1e-12, and is timed at the loosest at which both have the stated relative
error. The ratio is against the fastest of diffrax's Tsit5 and Dopri8, each with its checkpointed
adjoint and with `ForwardMode`.

*Dosing*: `y' = where(t % 24 < d, 100 / d, 0) - y / 10` for ten days, in `d` at 0.5. fdiff is told
nothing. diffrax solves the twenty pieces in a `scan`, so that their ends are differentiated.

*Ball*: the height after 100 bounces, in the restitution at 0.99. diffrax runs a `scan` of 100
solves, each until an event that Newton's method locates.

The last table has the first answer of a second derivative in float32, each in a new process,
through an integral with a kink and through a DAE of two states with a jump. Its unit is
optimistix's first answer for the small minimum of `small_solves`.
"""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import fdiff
from experiments.harness import in_fresh_process, race, report, timed

jax.config.update("jax_enable_x64", True)

TOLERANCES = 10.0 ** -np.arange(3, 13)
GRAVITY, BOUNCES, RESTITUTION = 9.81, 100, 0.99
SPEED = (2 * GRAVITY * 10) ** 0.5
landing = lambda e, n: SPEED / GRAVITY * (1 + 2 * (e - e**n) / (1 - e))
END = (landing(RESTITUTION, BOUNCES) + landing(RESTITUTION, BOUNCES + 1)) / 2


def dosing(d, tol):
    f = lambda y, t: jnp.where(t % 24 < d, 100 / d, 0) - 0.1 * y
    return fdiff.odeint(f, 0.0, [0, 240], rtol=tol, atol=tol)[-1]


def dosing_exactly(d):
    return 1000 / d * jnp.expm1(0.1 * d) * np.exp(-2.4 * np.arange(1, 11)).sum()


def dosing_by_diffrax(solve, d, tol):
    def piece(y, bounds):
        *ends, rate = bounds
        return solve(lambda t, y, _: rate - 0.1 * y, *ends, y, tol).ys[0], None

    days = 24.0 * np.arange(10)
    ends = jnp.append(jnp.stack([days, days + d], 1), 240)
    rates = jnp.tile(jnp.array([100 / d, 0]), 10)
    return jax.lax.scan(piece, jnp.zeros(()), (ends[:-1], ends[1:], rates))[0]


fall = lambda y: jnp.stack([y[1], -GRAVITY])


def ball(e, tol):
    bounce = fdiff.Event(lambda y, t: y[0], lambda y, t: y * jnp.array([1, -e]), direction=-1)
    start = jnp.array([10.0, 0])
    ys = fdiff.odeint(lambda y, t: fall(y), start, [0, END], events=[bounce], rtol=tol, atol=tol)
    return ys[-1, 0]


def ball_exactly(e):
    flown = END - landing(e, BOUNCES)
    return e**BOUNCES * SPEED * flown - GRAVITY * flown**2 / 2


def ball_by_diffrax(solve, e, tol):
    field = lambda t, y, _: fall(y)
    floor = diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(tol, tol), False)

    def flight(state, _):
        # Steps of at most 0.5 keep a flight from hiding in one.
        found = solve(field, state[0], END, state[1], tol, event=floor, dtmax=0.5)
        return (found.ts[0], found.ys[0] * jnp.array([1, -e])), None

    t, y = jax.lax.scan(flight, (jnp.zeros(()), jnp.array([10.0, 0])), length=BOUNCES)[0]
    return solve(field, t, END, y, tol).ys[0, 0]


def by_diffrax(solver, adjoint, field, t0, t1, y0, tol, event=None, dtmax=None):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        t0,
        t1,
        dtmax,
        y0,
        stepsize_controller=diffrax.PIDController(rtol=tol, atol=tol, dtmax=dtmax),
        adjoint=adjoint,
        event=event,
        max_steps=256,
    )


def rows(ours, theirs, exactly, x):
    forward = lambda f: lambda x, tol: jax.jvp(lambda x: f(x, tol), (x,), (1.0,))
    ways = {"fdiff, forward": forward(ours), "fdiff, reverse": jax.value_and_grad(ours)}
    for solver in (diffrax.Tsit5(), diffrax.Dopri8()):
        f = lambda adjoint, s=solver: partial(theirs, partial(by_diffrax, s, adjoint))
        name = f"diffrax {type(solver).__name__}"
        ways[f"{name}, forward"] = forward(f(diffrax.ForwardMode()))
        ways[f"{name}, reverse"] = jax.value_and_grad(f(diffrax.RecursiveCheckpointAdjoint()))
    ways = {name: jax.jit(way) for name, way in ways.items()}
    first = {name: timed(partial(way, x, TOLERANCES[0]))[0] for name, way in ways.items()}
    truth = np.array(jax.value_and_grad(exactly)(x))
    error = lambda way, tol: np.abs(np.array(way(x, tol)) / truth - 1).max()
    found = {name: {"library": name, "first answer, s": first[name]} for name in ways}
    for target in (1e-4, 1e-8):
        tols = {
            n: next((t for t in TOLERANCES if error(w, t) <= target), 0) for n, w in ways.items()
        }
        times = race({name: partial(ways[name], x, tol) for name, tol in tols.items() if tol})
        best = min(seconds for name, seconds in times.items() if "diffrax" in name)
        for name, row in found.items():
            seconds = times.get(name, np.nan)
            row |= {f"at {target:g}, ms": 1e3 * seconds, f"ratio at {target:g}": seconds / best}
    return list(found.values())


def payoff(strike):
    return fdiff.quad(lambda x: jnp.maximum(x - strike, 0) * jnp.exp(-x), 0, 50)


def charging(d):
    f = lambda y, t: (y[1] - y[0], y[1] - jnp.where(t < d, 1.0, 0))
    return fdiff.odeint(f, (0.0, 0.0), [0, 2], mass=(1, 0))[0][-1]


def second_derivative(name):
    """Both are `exp(-1)` at 1."""
    jax.config.update("jax_enable_x64", False)
    one = jax.block_until_ready(jnp.ones(()))
    seconds, found = timed(lambda: jax.jit(fdiff.D(globals()[name], order=2))(one))
    np.testing.assert_allclose(found, np.exp(-1), rtol=1e-4)
    return seconds


def second_derivatives():
    unit = in_fresh_process("experiments.small_solves", "first_answer", "argmin", "optimistix")
    first = partial(in_fresh_process, "experiments.switching", "second_derivative")
    times = {"integral": first("payoff"), "DAE": first("charging")}
    return [{"job": job, "seconds": s, "ratio": s / unit} for job, s in times.items()]


if __name__ == "__main__":
    tables = {
        "Dosing": rows(dosing, dosing_by_diffrax, dosing_exactly, 0.5),
        "Ball": rows(ball, ball_by_diffrax, ball_exactly, RESTITUTION),
        "Second derivatives, first answer": second_derivatives(),
    }
    report("switching", tables)
