"""Pulses, hidden switches and random units

2,000 seeded integrals and ODEs with closed forms, half in each precision, under every library's
default settings; diffrax, which has no default tolerances, gets `rtol=1e-5, atol=1e-7` in float32
and `1e-8, 1e-10` in float64. Pulses of eight shapes are as narrow as 1e-4 of their range in float32
and 1e-9 in float64. Switches are hidden in nine ways, such as a sort, a formula, a loop or an inner
solve. Units range from 1e-12 to 1e12. Each problem has three answers: its value, and its first two
derivatives in forward mode. SciPy gives only the value, in float64.

An answer is *wrong* if it is finite and off by more than 1,000 times fdiff's default `rtol`, and
*refused* if it is NaN or the library reports a failure.
"""

import warnings

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import quadax
from scipy import integrate

from experiments import hidden_problems as problems
from experiments.harness import report

FIRST_SEED, CASES_PER_SHARE = 100, 50


class Peers:
    @staticmethod
    def quad(f, end):
        value, info = quadax.quadgk(f, jnp.stack([0 * end, end]))
        return value * jnp.where(info.status == 0, 1, jnp.nan)

    @staticmethod
    def ode(f, y0, end):
        rtol = 1e-5 if y0.dtype == np.float32 else 1e-8
        control = diffrax.PIDController(rtol, rtol / 100)
        options = {"stepsize_controller": control, "adjoint": diffrax.ForwardMode(), "throw": False}
        term = diffrax.ODETerm(lambda t, y, _: f(y, t))
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, end, None, y0, **options)
        return solution.ys[-1] * jnp.where(solution.result == diffrax.RESULTS.successful, 1, np.nan)


class Scipy:
    """Each function is compiled once, for any values that it closes over."""

    def __init__(self):
        self.code = None

    def compiled(self, f, *args):
        traced = jax.make_jaxpr(f)(*args)
        jaxpr = traced.jaxpr
        self.code = self.code or jax.jit(lambda c, *xs: jax.core.eval_jaxpr(jaxpr, c, *xs)[0])
        return lambda *xs: np.asarray(self.code(traced.consts, *xs))

    def quad(self, f, end):
        value, _, _, *complaint = integrate.quad(self.compiled(f, 0.0), 0, end, full_output=True)
        return np.nan if complaint else value

    def ode(self, f, y0, end):
        rate = self.compiled(f, y0, 0.0)
        solution = integrate.solve_ivp(lambda t, y: rate(y, t), (0, float(end)), y0)
        return solution.y[:, -1] * (1 if solution.success else np.nan)


def by_scipy(name, drawn):
    solver, values = Scipy(), []
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        for i in range(len(drawn.variant)):
            case = problems.Case(drawn.variant[i], *(np.float64(x[i]) for x in drawn[1:]))
            one = lambda case, p: problems.KINDS[name][0](solver, case, p)
            values.append([one(jax.tree.map(lambda x: jnp.asarray(x), case), jnp.zeros(()))])
    return np.array(values)


def rows(seed, name):
    counts = {}
    for dtype in (np.float32, np.float64):
        drawn = problems.cases(seed, CASES_PER_SHARE * problems.KINDS[name][2], dtype)
        with jax.enable_x64(dtype == np.float64):
            peer = "quadax" if name.startswith("integrals") else "diffrax"
            results = {"fdiff": problems.found(problems.Fdiff, name, drawn)}
            results[peer] = problems.found(Peers, name, drawn)
        for library, found in (results | {"SciPy": by_scipy(name, drawn)}).items():
            right, wrong = problems.tally(name, drawn, found)
            new = np.array([right.sum(), (~right & ~wrong).sum(), wrong.sum()])
            counts[library] = counts.get(library, 0) + new
    shares = lambda n: " / ".join(map(str, n))
    jax.clear_caches()
    ours, theirs, scipy = map(shares, counts.values())
    return {"problems": name, "fdiff": ours, "quadax or diffrax": theirs, "SciPy": scipy}


if __name__ == "__main__":
    table = [rows(seed, name) for seed, name in enumerate(problems.KINDS, FIRST_SEED)]
    report("hidden", {"Answers that are right / refused / wrong": table})
