"""The solution, its derivative and its condition number, by NumPy, from the rounded data.

A problem is a chain of simple maps. Undoing them one by one, rather than solving the whole, keeps
the answer accurate when the whole is ill-conditioned.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array
from scipy.sparse.linalg import splu

from experiments.planted.problems import rotate, transposed
from experiments.planted.programs import FAMILIES

STEP = 1e-100  # For complex steps, which give derivatives that are exact to rounding.


class Answer(NamedTuple):
    solution: np.ndarray
    derivative: np.ndarray  # Of x / unit in b: times the probe, from the side that the mode says.
    condition: float  # In planted units.
    jitter: np.ndarray  # How far one more rounding of the equations moves the solution.


def warp_jacobian(family, w, curvature):
    """It is banded, so columns a band apart share one complex step."""
    band, index = 2 * family.reach + 1, np.arange(w.size)
    steps = [w + 1j * STEP * (index % band == colour) for colour in range(band)]
    slopes = np.array([family.warp(np, step, curvature).imag / STEP for step in steps])
    rows = np.repeat(index, band)
    columns = rows + np.tile(np.arange(band) - family.reach, w.size)
    rows, columns = (k[(columns >= 0) & (columns < w.size)] for k in (rows, columns))
    return csc_array((slopes[columns % band, rows], (rows, columns)), shape=(w.size, w.size))


def stiffness(family, z):
    return family.slope(np, z + 1j * STEP).imag / STEP


def norm(apply, transpose, size):
    """The largest singular value, by power iteration: a few percent low at worst."""
    v = np.random.default_rng(0).normal(size=size)
    for _ in range(20):
        v = transpose(apply(v / np.linalg.norm(v)))
    return np.sqrt(np.linalg.norm(v))


def core_norm(program, warp, diagonal):
    """The norm of the Jacobian or Hessian, which the rotations do not change."""
    back = warp.T
    if program.has_objective:
        hessian = lambda v: back @ (diagonal * (warp @ v))
        return norm(hessian, hessian, program.size)
    return norm(lambda v: diagonal * (warp @ v), lambda v: back @ (diagonal * v), program.size)


def unrotate(rotations, targets, bend=0.0):
    """The v with the least `sum(|rotate(r, v) - target|**2) + |bend * v|**2`.

    A rounded rotation is not quite orthogonal, hence the iteration. Small weights will magnify the
    error of v, hence the extended precision.
    """
    v, ridge = np.zeros(len(targets[0]), np.longdouble), np.longdouble(bend) ** 2
    for _ in range(3):
        pulls = (rotate(transposed(r), rotate(r, v) - t) for r, t in zip(rotations, targets))
        v -= (sum(pulls) + ridge * v) / (len(rotations) + ridge)
    return v.astype(float)


def find(family, data, slopes, w):
    """The w at which the bowl has these slopes, by Newton's method from one nearby."""
    for _ in range(20):
        z = family.warp(np, w, data.curvature) - data.centre
        factors = splu(warp_jacobian(family, w, data.curvature))
        step = factors.solve((family.slope(np, z) - slopes) / stiffness(family, z))
        w = w - step
        if abs(step).max() < 1e-11:
            return w
    raise ArithmeticError("rounding the data has moved the solution too far to find it")


def answer(program, data, planted, probe):
    """`data` is in float64, and `planted` is what x / unit was before the data were rounded."""
    family, w = FAMILIES[program.family], rotate(data.inner, planted)
    v = unrotate(data.outer, data.b, data.bend)
    if program.has_objective:  # Either v is 0 or the warp is linear, so any w will do here.
        v = splu(warp_jacobian(family, w, data.curvature)).solve(v, "T")
    w = find(family, data, v / data.weights, w)
    u = unrotate([data.inner], [w])

    warp = warp_jacobian(family, w, data.curvature)
    diagonal = data.weights * stiffness(family, family.warp(np, w, data.curvature) - data.centre)
    solve, blocks = splu(warp).solve, len(data.outer) + data.bend**2
    extra = solve if program.has_objective else lambda v, side: v

    def forward(db):
        dv = sum(rotate(transposed(r), row) for r, row in zip(data.outer, db)) / blocks
        return rotate(transposed(data.inner), solve(extra(dv, "T") / diagonal))

    def reverse(du):
        dv = extra(solve(rotate(data.inner, du), "T") / diagonal, "N") / blocks
        return np.array([rotate(r, dv) for r in data.outer])

    largest = np.sqrt(blocks) * core_norm(program, warp, diagonal)
    condition = largest * norm(reverse, forward, program.size)
    if program.solver == "least_squares":
        misfits = [rotate(r, v) - b for r, b in zip(data.outer, data.b)]
        residual = np.linalg.norm([*misfits, data.bend * np.hypot(data.weights, v)])
        condition += condition**2 * residual / (largest * np.linalg.norm(u))
    terms = abs(data.b) + abs(u) * (program.solver == "fixed_point")
    rounding = program.eps * terms * np.random.default_rng(0).uniform(-0.5, 0.5, terms.shape)
    derivative = forward(probe) if program.mode == "forward" else reverse(probe)
    return Answer(u * data.unit, derivative, float(condition), forward(rounding) * data.unit)
