"""Stiff problems with published solutions.

All but Robertson's are from the Test Set for IVP Solvers (Mazzia and Magherini, University of
Bari). Each rate takes `(y, t, p, xp)`, where `xp` has `exp`, `sin`, `sqrt` and `where`, and returns
a list, so that JAX and CasADi can both run it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    """`solution` maps some elements to their published values at the time `end`."""

    rate: Callable
    p: list[float]
    y0: list[float]
    end: float
    solution: dict[int, float]
    atol: float  # as a multiple of rtol
    mass: Any = None


def _robertson(y: Any, t: Any, k: Any, xp: Any) -> list:
    slow, fast = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
    return [-slow, slow - fast, y[0] + y[1] + y[2] - 1]


def _hires(y: Any, t: Any, k: Any, xp: Any) -> list:
    binding = k[6] * y[5] * y[7]
    bound = binding - (k[1] + k[7] + k[8]) * y[6]
    return [
        k[9] - k[0] * y[0] + k[1] * y[1] + k[5] * y[2],
        k[0] * y[0] - (k[1] + k[2]) * y[1],
        k[1] * y[3] + k[4] * y[4] - (k[0] + k[5]) * y[2],
        k[2] * y[1] + k[0] * y[2] - (k[1] + k[3]) * y[3],
        k[1] * (y[5] + y[6]) - (k[0] + k[4]) * y[4],
        k[7] * (y[3] + y[6]) + k[0] * y[4] - k[1] * y[5] - binding,
        bound,
        -bound,
    ]


# The species, counted from 1, that each reaction takes and gives.
_REACTIONS = """1>2 3, 2 4>1, 5 2>1 6, 7>5 5 8, 7>8, 7 6>5 8, 9>5 8 10, 9 6>11, 11 2>1 10 12,
    11 1>13, 13>1 11, 10 2>1 14, 14>5 7, 1 6>15, 3>4, 4>16, 4>3, 16>6 6, 16>3, 17 6>5 18, 19>2,
    19>1 3, 1 4>19, 19 1>20, 20>1 19"""


def _pollution(y: Any, t: Any, k: Any, xp: Any) -> list:
    rates = [0] * 20
    for i, reaction in enumerate(_REACTIONS.split(",")):
        taken, given = ([int(s) - 1 for s in side.split()] for side in reaction.split(">"))
        speed = k[i]
        for species in taken:
            speed = speed * y[species]
        for species, sign in [(s, -1) for s in taken] + [(s, 1) for s in given]:
            rates[species] = rates[species] + sign * speed
    return rates


def _ring(y: Any, t: Any, p: Any, xp: Any) -> list:
    c, cs, cp, r, rp, lh, ls1, ls2, ls3, rg1, rg2, rg3, ri, rc, gamma, delta = (
        p[i] for i in range(16)
    )
    signal, carrier = 0.5 * xp.sin(2e3 * np.pi * t), y[6] + 2 * xp.sin(2e4 * np.pi * t)
    drops = (
        y[2] - y[4] - carrier,
        y[5] - y[3] - carrier,
        y[3] + y[4] + carrier,
        carrier - y[2] - y[5],
    )
    q1, q2, q3, q4 = (gamma * (xp.exp(delta * u) - 1) for u in drops)
    return [
        (y[7] + (y[10] - y[9]) / 2 + y[13] - y[0] / r) / c,
        (y[8] + (y[12] - y[11]) / 2 + y[14] - y[1] / r) / c,
        (y[9] - q1 + q4) / cs,
        (q2 - q3 - y[10]) / cs,
        (y[11] + q1 - q3) / cs,
        (q4 - q2 - y[12]) / cs,
        (q1 + q2 - q3 - q4 - y[6] / rp) / cp,
        -y[0] / lh,
        -y[1] / lh,
        (y[0] / 2 - y[2] - rg2 * y[9]) / ls2,
        (y[3] - y[0] / 2 - rg3 * y[10]) / ls3,
        (y[1] / 2 - y[4] - rg2 * y[11]) / ls2,
        (y[5] - y[1] / 2 - rg3 * y[12]) / ls3,
        (signal - y[0] - (ri + rg1) * y[13]) / ls1,
        -(y[1] + (rc + rg1) * y[14]) / ls1,
    ]


def _medical(y: Any, t: Any, p: Any, xp: Any) -> list:
    """The antibody in 200 cells, and then the tissue; the published order alternates the two."""
    u, v, gap = y[:200], y[200:], np.arange(-199, 1) / 200
    inlet = xp.where(t <= 5, 2.0, 0.0) * (np.arange(200) == 0)
    cells = np.arange(200)
    left, right = u[np.maximum(cells - 1, 0)] * (cells > 0) + inlet, u[np.minimum(cells + 1, 199)]
    transport = gap**4 * (left - 2 * u + right) * 200**2 + gap**3 * (right - left) * 200
    return [transport / p[1] ** 2 - p[0] * u * v, -p[0] * u * v]


def _chemical(y: Any, t: Any, p: Any, xp: Any) -> list:
    r1, r5 = p[0] * y[0] ** 4 * xp.sqrt(y[1]), p[3] * y[5] ** 2 * xp.sqrt(y[1])
    exchange, r4 = p[1] * (y[2] * y[3] - y[0] * y[4] / p[4]), p[2] * y[0] * y[3] ** 2
    return [
        exchange - 2 * r1 - r4,
        p[5] * (0.9 / 737 - y[1]) - (r1 + r5) / 2 - r4,
        r1 - exchange,
        -exchange - 2 * r4,
        exchange + r5,
        p[6] * y[0] * y[3] - y[5],
    ]


def _transistor(y: Any, t: Any, r: Any, xp: Any) -> list:
    """The parameters are the ten resistances."""
    first, second = (1e-6 * (xp.exp(u / 0.026) - 1) for u in (y[1] - y[2], y[4] - y[5]))
    return [
        (y[0] - 0.1 * xp.sin(200 * np.pi * t)) / r[0],
        y[1] / r[1] + (y[1] - 6) / r[2] + 0.01 * first,
        y[2] / r[3] - first,
        (y[3] - 6) / r[4] + 0.99 * first,
        y[4] / r[5] + (y[4] - 6) / r[6] + 0.01 * second,
        y[5] / r[7] - second,
        (y[6] - 6) / r[8] + 0.99 * second,
        y[7] / r[9],
    ]


def _capacitors() -> np.ndarray:
    ends = np.zeros((5, 8))
    ends[range(5), [0, 2, 3, 5, 6]], ends[[0, 2, 4], [1, 4, 7]] = 1, -1
    return -ends.T @ np.diag(1e-6 * np.arange(1, 6)) @ ends


def _numbers(text: str) -> list[float]:
    return [float(x) for x in text.split()]


def _all(text: str) -> dict[int, float]:
    return dict(enumerate(_numbers(text)))


PROBLEMS = {
    "Robertson": Problem(
        _robertson, [0.04, 3e7, 1e4], [1, 0, 0], 1e5, {0: 0.01786592114}, 1e-4, np.diag([1, 1, 0])
    ),
    "HIRES": Problem(
        _hires,
        [1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280, 0.69, 0.69, 0.0007],
        [1, 0, 0, 0, 0, 0, 0, 0.0057],
        321.8122,
        _all("""0.7371312573325668e-3 0.1442485726316185e-3 0.5888729740967575e-4
            0.1175651343283149e-2 0.2386356198831331e-2 0.6238968252742796e-2
            0.2849998395185769e-2 0.2850001604814231e-2"""),
        1e-3,
    ),
    "Pollution": Problem(
        _pollution,
        _numbers("""0.35 26.6 1.23e4 8.6e-4 8.2e-4 1.5e4 1.3e-4 2.4e4 1.65e4 9e3 0.022 1.2e4 1.88
            1.63e4 4.8e6 3.5e-4 0.0175 1e8 4.44e11 1240 2.1 5.78 0.0474 1780 3.12"""),
        _numbers("0 0.2 0 0.04 0 0 0.1 0.3 0.01 0 0 0 0 0 0 0 0.007 0 0 0"),
        60,
        _all("""0.5646255480022769e-1 0.1342484130422339 0.4139734331099427e-8
            0.5523140207484359e-2 0.2018977262302196e-6 0.1464541863493966e-6 0.7784249118997964e-1
            0.3245075353396018 0.7494013383880406e-2 0.1622293157301561e-7 0.1135863833257075e-7
            0.2230505975721359e-2 0.2087162882798630e-3 0.1396921016840158e-4 0.8964884856898295e-2
            0.4352846369330103e-17 0.6899219696263405e-2 0.1007803037365946e-3
            0.1772146513969984e-5 0.5682943292316392e-4"""),
        1e-3,
    ),
    "Ring Modulator": Problem(
        _ring,
        _numbers("""1.6e-8 2e-12 1e-8 25e3 50 4.45 2e-3 5e-4 5e-4 36.3 17.3 17.3 50 600
            40.67286402e-9 17.7493332"""),
        [0] * 15,
        1e-3,
        _all("""-0.2339057358486745e-1 -0.7367485485540825e-2 0.2582956709291169
            -0.4064465721283450 -0.4039455665149794 0.2607966765422943 0.1106761861269975
            0.2939904342435596e-6 -0.2840029933642329e-7 0.7267198267264553e-3 0.7929487196960840e-3
            -0.7255283495698965e-3 -0.7941401968526521e-3 0.7088495416976114e-4
            0.2390059075236570e-4"""),
        1,
    ),
    "Medical Akzo Nobel": Problem(
        _medical,
        [100, 4],
        [0] * 200 + [1] * 200,
        20,
        {39: 0.2339942217046434e-3, 66: 0.3576835958481664e-3, 85: 0.3085949832350532e-3}
        | {99: 0.1173741304462833e-3},
        1e-2,
    ),
    "Chemical Akzo Nobel": Problem(
        _chemical,
        [18.7, 0.58, 0.09, 0.42, 34.4, 3.3, 115.83],
        [0.444, 0.00123, 0, 0.007, 0, 0],
        180,
        _all("""0.1150794920661702 0.1203831471567715e-2 0.1611562887407974 0.3656156421249283e-3
            0.1708010885264404e-1 0.4873531310307455e-2"""),
        1e-2,
        np.diag([1, 1, 1, 1, 1, 0]),
    ),
    "Transistor amplifier": Problem(
        _transistor,
        [1000] + [9000] * 9,
        [0, 3, 3, 6, 3, 3, 6, 0],
        0.2,
        _all("""-0.5562145012262709e-2 3.006522471903042 2.849958788608128 2.926422536206241
            2.704617865010554 2.761837778393145 4.770927631616772 1.236995868091548"""),
        1,
        _capacitors(),
    ),
}
