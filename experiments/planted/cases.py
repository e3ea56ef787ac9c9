"""Drawing a case from a seed: units, rotations, conditioning, curvature and a start.

A method is given only what it can work on; `DIETS` has the limits.

- "iterate" and "anderson" get a map that contracts near the solution, and a start there.
- Of the first-order methods, only "iterate" is blind to units. The others get one unit for all
  unknowns. For optax, whose step is fixed, that unit is 1 and the start is near.
- The callable returns its start: the answer, or a miss that the solver may refuse.
- A curved problem for `stationary` starts near. It has no objective to descend, and far away the
  gradient's norm has minima of its own, which trap any local method.
- "newton-sparse" gets no rotations, which leaves the Jacobian banded.
- Any method needs many steps in a narrow curved valley, and a matrix-free one on a wide spectrum.
  So a curved problem's weights span at most 1e6. Above 30 unknowns, all but three span at most
  1e3, and the outer rotation of a square system undoes the inner. From 500 on, only
  "newton-sparse" gets a different unit for each unknown or row; the others get a single odd one.
"""

import math
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.planted import answers
from experiments.planted.judging import floor
from experiments.planted.problems import FLAWS, Data, rotate, transposed
from experiments.planted.programs import FAMILIES, Program


class Diet(NamedTuple):
    spread: float = math.inf  # The most that the weights span.
    curvature: float = 10.0
    units: tuple = ("plain", "common", "single", "single", "each")
    starts: tuple = ("near", "far", "zero")


DIETS = {
    "iterate": Diet(100, 0.05, starts=("near",)),
    "anderson": Diet(100, 0.05, ("plain", "common"), ("near",)),
    "lbfgs": Diet(1e3, 1.0, ("plain", "common")),
    "gradient-descent": Diet(10, 0.2, ("plain", "common")),
    "optax": Diet(10, 0.2, ("plain",), ("near",)),
    "callable": Diet(starts=("answer", "miss")),
}
SMALL, LARGE = 30, 500


class Case(NamedTuple):
    program: Program
    seed: int
    data: Data
    start: np.ndarray
    probe: np.ndarray  # The tangent of b, or the cotangent of x / unit.
    answer: answers.Answer | None  # None if there is no solution.
    traits: dict[str, Any]


def rebuild(name):
    """The case with this name: its program and its seed, separated by commas."""
    family, solver, method, size, arithmetic, mode, seed = name.split(",")
    return draw(Program(family, solver, method, int(size), arithmetic, mode), int(seed))


def draw(program, seed):
    rng = np.random.default_rng([zlib.crc32(str(program).encode()), seed])
    diet = DIETS.get(program.method, Diet())
    traits = draw_traits(rng, program, diet)
    planted = rng.uniform(0.5, 2, program.size) * rng.choice([-1, 1], program.size)
    planted[1:] *= rng.random(program.size - 1) > 0.05
    rounded = lambda tree: jax.tree.map(lambda a: np.asarray(a, program.dtype), tree)
    widened = lambda tree: jax.tree.map(lambda a: a.astype(float), rounded(tree))
    data = widened(draw_data(rng, program, traits, planted))
    probe = widened(rng.normal(size=data.b.shape if program.mode == "forward" else program.size))
    answer = None if traits["flaw"] else answers.answer(program, data, planted, probe)
    solution = answer.solution if answer else planted * data.unit
    start, traits["start"] = draw_start(rng, program, data, solution, traits["start"])
    return Case(program, seed, *rounded((data, start, probe)), answer, traits)


def draw_traits(rng, program, diet):
    pick = lambda *options: options[rng.integers(len(options))]
    squares = program.solver == "least_squares"
    curvature = pick(0, 1, 1) * diet.curvature * 10 ** rng.uniform(-2, 0)
    usual, extreme = rng.uniform(0, 0.55), rng.uniform(0.55, 1.05)
    spread = program.eps ** -pick(0, usual, usual, usual, extreme)
    widest = min(diet.spread, 1e6 if curvature else math.inf) ** (0.5 if squares else 1)
    spread = spread if spread <= widest else widest ** rng.random()
    # The sum of squares has a minimum unless the flaw's slope fades.
    flaw = pick(*list(FLAWS)[: 2 if squares else None]) if rng.random() < 0.1 else None
    # A load is b != 0, so that terms cancel at the solution. It must not round the solution away,
    # nor give a curved objective a second one.
    safe = not flaw and spread * program.eps < 3e-3 and not (program.has_objective and curvature)
    loaded = safe and pick(True, True, True, False)
    trapping = program.solver == "stationary" and curvature and "near" in diet.starts
    crowded = program.size >= LARGE and program.method != "newton-sparse"
    units = [kind for kind in diet.units if kind != "each" or not crowded]
    return {
        "flaw": flaw,
        "units": pick(*units),
        "rows": "plain" if program.solver == "fixed_point" else pick(*units),
        "start": "near" if trapping else pick(*diet.starts),
        "rotated": program.method != "newton-sparse" and pick(True, True, False),
        "loaded": loaded,
        "residual": pick(0, 10 ** rng.uniform(-3, 0)) if squares and loaded else 0,
        "curvature": curvature,
        "spread": spread,
    }


def draw_data(rng, program, traits, planted):
    family, n, curvature = FAMILIES[program.family], program.size, traits["curvature"]
    inner, outer = draw_rotations(rng, program, traits["rotated"])
    w = rotate(inner, planted)
    z = traits["loaded"] * rng.uniform(-0.5, 0.5, n)
    warp = answers.warp_jacobian(family, w, curvature)
    weights = draw_weights(rng, program, traits["spread"])
    # A norm of 1/2 leaves a fixed step room to contract around the solution.
    weights *= 0.5 / answers.core_norm(program, warp, weights * answers.stiffness(family, z))
    v = weights * family.slope(np, z)
    targets, bend = [warp.T @ v if program.has_objective else v], traits["residual"]
    if program.solver == "least_squares":
        misfit = traits["residual"] * weights.max() * rng.normal(size=n)
        targets = [(1 + bend**2) * v + misfit, v - misfit]
    flaws = np.outer([name == traits["flaw"] for name in FLAWS], np.arange(n) == rng.integers(n))
    return Data(
        *draw_units(rng, program, traits),
        inner=inner,
        outer=outer,
        curvature=curvature,
        centre=family.warp(np, w, curvature) - z,
        weights=weights,
        b=np.array([rotate(rotation, target) for rotation, target in zip(outer, targets)]),
        level=rng.choice([0, 0, 1, 100]),
        bend=bend,
        flaws=flaws,
    )


def draw_rotations(rng, program, rotated):
    n = program.size
    left = 1 if n <= SMALL else max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
    sides = () if program.method == "newton-sparse" else (left, n // left)
    factor = lambda k: np.linalg.qr(rng.normal(size=(k, k)))[0] if rotated else np.eye(k)
    inner, first, second = (tuple(map(factor, sides)) for _ in range(3))
    if program.solver == "least_squares":
        return inner, (first, second)
    return inner, (first if program.solver == "root" and n <= SMALL else transposed(inner),)


def draw_weights(rng, program, spread):
    n = program.size
    weights = (spread if n <= SMALL else min(spread, 1e3)) ** -rng.random(n)
    weights[: 1 if n <= SMALL else 3], weights[-1] = 1 / spread, 1
    repelling = program.solver == "fixed_point" and program.method not in DIETS and n <= SMALL
    if program.solver == "stationary" or (repelling and rng.random() < 0.3):
        weights *= rng.choice([-1, 1], n)
    return rng.permutation(weights)


def draw_units(rng, program, traits):
    """The unknowns' units, and those of a root's rows or else of all of `f`."""

    def exponents(kind, n):
        each = rng.uniform(-12, 12, n)
        single = each * (np.arange(n) == rng.integers(n))
        return {"plain": 0 * each, "common": 0 * each + each[0], "single": single, "each": each}[
            kind
        ]

    unit = exponents(traits["units"], program.size)
    if program.solver == "root":
        return 10**unit, 10 ** exponents(traits["rows"], program.size)
    scale = exponents(traits["rows"], 1)[0]
    if program.dtype == np.float32:  # The Hessian must neither overflow nor underflow.
        power = 2 if program.solver == "least_squares" else 1
        scale = np.clip(power * scale, 2 * unit.max() - 28, 2 * unit.min() + 28) / power
    return 10**unit, 10**scale


def draw_start(rng, program, data, solution, kind):
    """The start and its kind. One that is outside the family's extent is drawn in."""
    family, direction = FAMILIES[program.family], rng.uniform(-1, 1, program.size)
    if kind in ("answer", "miss"):
        direction *= (abs(direction) == abs(direction).max()) | (rng.random() < 0.5)
        floors = 10 ** (rng.uniform(-4, -2) if kind == "answer" else rng.uniform(0, 3))
        return solution + floors * direction * floor(solution, data.unit, program.eps), kind

    def is_within(extent, x):
        z = family.warp(np, rotate(data.inner, x / data.unit), data.curvature) - data.centre
        return abs(z).max() <= extent

    if kind == "zero" and is_within(family.extent, 0 * solution):
        return 0 * solution, kind
    near = kind == "near"
    offset = data.unit * direction * 10 ** (rng.uniform(-3, -0.5) if near else rng.uniform(0, 1))
    while not is_within(family.extent, solution + offset):
        offset /= 2
    return solution + offset, "near" if near else "far"
