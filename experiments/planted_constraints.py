"""Planted constrained minima

Convex problems in 6 unknowns, with an equation, 5 curved inequalities and lower bounds, from a
start of zero. All data are short binary fractions, so the planted answer and its multipliers are
exact in float32 too. Each unknown and each constraint has its own unit, a power of two from 1e-3 to
1e3. Two of the active inequalities are as the row says: *nearly parallel* ones differ by 2⁻² to
about the rounding, and a *weak* one has no price, so that there is no derivative. The derivative is
in the linear term and, unless constraints repeat, in their limits; NumPy gives the true one.

A *false success* is a converged answer off by more than `eps**0.4 * (abs(x) + 0.1 * unit)`, or a
finite derivative that does not exist or is off by more than `eps**0.3` of its largest component.
*Refused* counts the failures, and the derivatives that exist and are NaN.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from experiments.harness import report

KINDS = ("independent", "nearly parallel", "repeated", "weak")
UNKNOWNS, ROWS, ACTIVE = 6, 6, 4


class Data(NamedTuple):
    centre: np.ndarray
    mixing: np.ndarray
    normals: np.ndarray
    bends: np.ndarray
    lower: np.ndarray
    unit: np.ndarray
    rows: np.ndarray


def solve(data, pull, limits):
    def constraints(x):
        d = x / data.unit - data.centre
        return data.rows * (data.normals @ d + data.bends * (d @ d) / 2 - limits)

    def cost(x):
        d = x / data.unit - data.centre
        return jnp.sqrt(1 + (data.mixing @ d) ** 2).sum() + d @ d / 8 + pull @ d

    posed = {"eq": lambda x: constraints(x)[0], "ineq": lambda x: constraints(x)[1:]}
    box = data.lower * data.unit, None
    return fdiff.argmin(cost, jnp.zeros_like(pull), bounds=box, **posed) / data.unit


def draw(kind, seed, eps):
    """The data, the pull, the limits, and the true Jacobian in both of those, or `None`."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    short = lambda *shape: np.round(4 * rng.normal(size=shape)) / 4
    centre, mixing, normals = short(UNKNOWNS), short(UNKNOWNS, UNKNOWNS), short(ROWS, UNKNOWNS)
    normals[:ACTIVE, 1 : ACTIVE + 1] += 4 * np.eye(ACTIVE)
    bends, prices = np.r_[0, rng.integers(0, 3, ROWS - 1) / 4], rng.integers(1, 9, ROWS) / 4
    prices[ACTIVE:], limits = 0, np.r_[np.zeros(ACTIVE), rng.integers(1, 9, ROWS - ACTIVE) / 4]
    if kind == "nearly parallel":
        gap = 2.0 ** -rng.integers(2, -np.log2(eps) - 7)
        normals[2] = normals[1] + gap * normals[2]
    elif kind == "repeated":
        normals[2], bends[2] = 2 * normals[1], 2 * bends[1]
    elif kind == "weak":
        prices[2] = 0
    held = (np.arange(UNKNOWNS) == 0) & (seed % 2 == 0)
    lower = np.where(held, centre, np.minimum(centre, 0) - 1)
    units = [2.0 ** rng.integers(-10, 11, size) for size in (UNKNOWNS, ROWS)]
    data = Data(centre, mixing, normals, bends, lower, *units)

    kept = [i for i in range(ACTIVE) if kind != "repeated" or i != 2]
    hessian = mixing.T @ mixing + (1 / 4 + prices @ bends) * np.eye(UNKNOWNS)
    active = np.vstack([normals[kept], np.eye(UNKNOWNS)[held]])
    # By the null space, which unlike the whole system does not square a small angle.
    free, onto = np.linalg.svd(active)[2][len(active) :].T, np.linalg.pinv(active)[:, : len(kept)]
    in_pull = -free @ np.linalg.solve(free.T @ hessian @ free, free.T)
    in_limits = np.zeros((UNKNOWNS, ROWS))
    in_limits[:, kept] = (onto + in_pull @ hessian @ onto) * (kind != "repeated")
    jacobian = None if kind == "weak" else np.hstack([in_pull, in_limits])
    return data, held - prices @ normals, limits, jacobian


@cache
def compiled(mode, limits_move):
    def both(data, pull, limits):
        at = lambda pull, moving: (solve(data, pull, moving if limits_move else limits),) * 2
        return getattr(jax, mode)(at, (0, 1), has_aux=True)(pull, limits)

    return jax.jit(both)


def tally(kind, mode, seeds):
    """In the precision that is in force."""
    eps, wrong, refused = float(jnp.finfo(jnp.zeros(()).dtype).eps), [], 0
    for seed in seeds:
        data, pull, limits, exact = draw(kind, seed, eps)
        slopes, x = compiled(mode, kind != "repeated")(data, pull, limits)
        slopes = np.hstack(slopes)
        off = abs(x - data.centre) > eps**0.4 * (abs(data.centre) + 0.1)
        if exact is None:
            bent = np.isfinite(slopes[:, :UNKNOWNS]).all()
        else:
            bent = (abs(slopes - exact) > eps**0.3 * abs(exact).max()).any()
        wrong += [seed] * bool(off.any() or bent)
        refused += not np.isfinite(x if exact is None else slopes).all()
    return {"cases": len(seeds), "false successes": wrong, "refused": refused}


def rows():
    for dtype in ("float32", "float64"):
        for kind in KINDS:
            with jax.enable_x64(dtype == "float64"):
                a, b = (
                    tally(kind, "jacfwd", range(1000, 1100)),
                    tally(kind, "jacrev", range(1100, 1200)),
                )
            both = {key: a[key] + b[key] for key in a}
            yield {
                "dtype": dtype,
                "constraints": kind,
                **both,
                "false successes": len(both["false successes"]),
            }


if __name__ == "__main__":
    report("planted_constraints", {"Half in each mode": list(rows())})
