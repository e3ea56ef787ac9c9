"""Each construct inside each other one, in each pair of modes, under `jit`, `vmap` and `scan`.

A few cells run by default, others for each commit, and a covering design with `--matrix`.
"""

import itertools
import random
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

from tests.safety.constructs import CONSTRUCTS, HINGE, differences, hinged, mp
from tests.support import mode_mixes

LANES = (1.0, 0.75)
TRANSFORMS = ("jit", "vmap", "scan")
SLICE = 2
ODES = {"odeint", "odeint_until", "events", "mass"}
# A cell of two of these takes minutes to compile, and is in no slice.
SLOW = {*ODES, "quad", "constraints"}


class Cell(NamedTuple):
    outer: str
    inner: str
    modes: str
    transform: str
    # Which form of the outer and of the inner construct.
    forms: tuple[int, int]

    def __str__(self):
        outer, inner = self.forms
        return f"{self.outer}{outer}-{self.inner}{inner}-{self.modes}-{self.transform}"


def cells_of(outer, inner):
    """A pair's twelve cells. Each pair of forms meets each transform, in three pairs of modes."""
    return [
        Cell(outer, inner, modes, transform, divmod((i + j) % 4, 2))
        for i, modes in enumerate(mode_mixes(2))
        for j, transform in enumerate(TRANSFORMS)
    ]


def covering():
    """One cell of each pair. Along a row or a column, they take the twelve in turn.

    Two slow constructs meet only in a gradient under `jit`, as their second derivatives take
    minutes to compile. One such pair keeps its modes, or `events` would miss a mix.
    """
    pairs = itertools.product(enumerate(CONSTRUCTS), repeat=2)
    chosen = [(cells := cells_of(a, b))[(i + j) % len(cells)] for (i, a), (j, b) in pairs]
    modes = lambda cell: cell.modes if {cell.outer, cell.inner} == {"events", "quad"} else "r"
    cheap = lambda cell: cell._replace(modes=modes(cell), transform="jit")
    return [cheap(cell) if {cell.outer, cell.inner} <= SLOW else cell for cell in chosen]


def pytest_generate_tests(metafunc):
    if "cell" not in metafunc.fixturenames:
        return
    pairs = (pair for pair in itertools.product(CONSTRUCTS, repeat=2) if not set(pair) <= SLOW)
    quick = [cell for pair in pairs for cell in cells_of(*pair)]
    some = random.Random(metafunc.config.getoption("slice")).sample(quick, SLICE)
    metafunc.parametrize(
        "cell", covering() if metafunc.config.getoption("matrix") else some, ids=str
    )


def test_the_design_covers_every_pair_and_every_mix():
    cells, every = covering(), lambda *factors: set(itertools.product(CONSTRUCTS, *factors))
    assert {(c.outer, c.inner) for c in cells} == every(CONSTRUCTS)
    for role in (0, 1):  # As the outer construct, and as the inner one.
        assert {(c[role], c.modes) for c in cells} >= every(mode_mixes(2))
        assert {(c[role], c.forms[role], c.transform) for c in cells} == every((0, 1), TRANSFORMS)


@pytest.fixture(autouse=True)
def _release_executables():
    """After each cell, not each module: a few of them can exhaust a process's memory maps."""
    yield
    jax.clear_caches()


def wave(sin, p, y, z):
    return 1 + sin(p * z + p * y / 2) / 3


def nest(cell):
    """`(p, a) -> number`. The innermost function depends on both constructs' variables and `p`."""
    outer, inner = (CONSTRUCTS[name][form].run for name, form in zip(cell, cell.forms))
    if cell.outer == "blackbox" and cell.inner in ODES:  # Differences magnify the steps' errors.
        inner = partial(inner, rtol=1e-12)
    tie = hinged if "resolve" in (cell.outer, cell.inner) else lambda p: p
    innermost = lambda p, y, z: wave(jnp.sin, tie(p), y, z)
    middle = lambda p, y: inner(Partial(innermost, p, y), y)
    return lambda p, a: outer(Partial(middle, p), a)


def transformed(cell):
    f = nest(cell)
    if cell.transform == "jit":
        return lambda p: jax.jit(f)(p, p)
    if cell.transform == "scan":
        return lambda p: jax.lax.scan(lambda a, _: (f(p, a), None), p, length=2)[0]
    lanes = jnp.array(LANES)
    # The lanes differ in the outer construct's argument, or in the closed-over parameter.
    if cell.forms[1]:
        return lambda p: jax.vmap(f, (None, 0))(p, p * lanes) @ lanes
    return lambda p: jax.vmap(f, (0, None))(p * lanes, p) @ lanes


def expected(cell):
    outer, inner = (CONSTRUCTS[name][form].meaning for name, form in zip(cell, cell.forms))
    f = lambda p, a: outer(lambda y: inner(lambda z: wave(mp.sin, p, y, z), y), a)
    lane = (lambda p, c: f(p, p * c)) if cell.forms[1] else (lambda p, c: f(p * c, p))
    whole = {
        "jit": lambda p: f(p, p),
        "scan": lambda p: f(p, f(p, p)),
        "vmap": lambda p: sum(c * lane(p, c) for c in LANES),
    }
    orders = differences(whole[cell.transform], mp.mpf(HINGE))
    return [float(x) for x in orders[: len(cell.modes) + 1]]


def derivatives(f, modes):
    """`p -> [f(p), f'(p), ...]`, with the outermost mode first in `modes`."""

    def extended(g, mode):
        def h(p):
            last = lambda p: ((values := g(p))[-1], values)
            slope, values = (jax.grad if mode == "r" else forward)(last, has_aux=True)(p)
            return [*values, slope]

        return h

    forward = lambda f, has_aux: lambda p: jax.jvp(f, (p,), (jnp.ones_like(p),), has_aux)[1:]
    return reduce(extended, reversed(modes), lambda p: [f(p)])


def tolerance(cell):
    return max(CONSTRUCTS[name][form].tolerance for name, form in zip(cell, cell.forms))


@pytest.mark.every_case
def test_cell(cell):
    got = jax.jit(derivatives(transformed(cell), cell.modes))(HINGE)
    assert got == pytest.approx(expected(cell), rel=tolerance(cell), abs=tolerance(cell) / 10)
