"""What the stiff method needs beside `f`: the mass, the form of the matrices, and a start."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._linalg.dense import Dense
from fdiff._linalg.matrix_free import MatrixFree
from fdiff._linalg.operator import Operator
from fdiff._ode.algebraic import Consistent
from fdiff._ode.layout import Layout
from fdiff._ode.mass import Mass, mass_of
from fdiff._ode.problem import Problem, Settings
from fdiff._ode.system import natural_system
from fdiff._tracing.closures import stage
from fdiff._tracing.packing import overlaid, pack
from fdiff._tracing.refusals import restated

STRUCTURES = ("dense", "banded", "sparse", "matrix-free")
# Up to this many states a pattern is not worth finding, and up to the second not worth a call to
# the host. Beyond the third, a dense matrix takes seconds a step.
_SMALL, _ON_DEVICE, _DENSE = 40, 300, 1500
# A band is used up to this half width and this share of the states.
_WIDEST, _BAND_SHARE = 16, 1 / 8
# A pattern is sparse up to this share of all entries, and this many in a row on average.
_SPARSE_SHARE, _ROW_ENTRIES = 0.05, 200


def prepared(
    problem: Problem,
    layout: Layout,
    settings: Settings,
    mass: Any,
    precondition: Callable | None,
    structure: str | None,
    lenient: bool,
    site: str,
) -> tuple[Problem, Settings]:
    who = settings.who
    if structure is not None and structure not in STRUCTURES:
        raise ValueError(f"{who}: structure must be one of {STRUCTURES}, not {structure!r}")
    if precondition is not None and structure not in (None, "matrix-free"):
        raise ValueError(f"{who}: precondition serves only matrix-free solves, not {structure!r}")
    if settings.method != "stiff":
        return problem, settings
    found = None if mass is None else mass_of(who, mass, layout, problem.y0.dtype)
    own = problem.y0.size - 2 * settings.halts
    if found:
        problem = _with_mass(problem, found, own)
    if precondition is not None:
        problem = _with_precondition(who, problem, layout, precondition, found, own)
        structure = "matrix-free"
    settings = settings._replace(form=_form(who, problem, structure))
    if problem.algebraic is None:
        return problem, settings
    system, t0 = natural_system(problem, settings), problem.ts[0]
    instant = system.instant(t0, system.natural(problem.piece_after(t0)), problem.parameters)
    y0, status = Consistent(lenient, site=site)(instant, problem.y0)
    return replace(problem, y0=y0, refusal=status), settings


def _with_mass(problem: Problem, mass: Mass, own: int) -> Problem:
    """The elements after the user's `own` have mass 1."""
    on_own = lambda f, y: overlaid(y, f(y[:own]))
    point: tuple = problem.y0, problem.sign, []
    return replace(
        problem,
        rate=stage(lambda y, t, p: on_own(mass.mixed, problem.rate(y, t, p)), *point),
        charge=stage(lambda y, t, p: on_own(mass.charge, y), *point),
        algebraic=jax.tree.map(lambda a: jnp.pad(a, (0, problem.y0.size - own)), mass.algebraic),
    )


def _with_precondition(
    who: str, problem: Problem, layout: Layout, precondition: Callable, mass: Mass | None, own: int
) -> Problem:
    if not callable(precondition):
        raise TypeError(f"{who}: precondition must be a function of (y, t, gamma, r)")

    def roughly(y: Array, t: Array, gamma: Array, r: Array) -> Array:
        given = layout.state(mass.unmixed(r[:own]) if mass else r)
        x = precondition(layout.state(y), layout.clock(t), layout.clock(gamma), given)
        shapes = lambda tree: [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
        if shapes(x) != shapes(given):
            raise TypeError(f"{who}: precondition must return a pytree like r, not {shapes(x)}")
        leaves = zip(layout.frame.pick(x), layout.leaves)
        return overlaid(r, pack([jnp.asarray(leaf, to.dtype) for leaf, to in leaves], r.dtype))

    with restated(who):
        staged = stage(roughly, problem.y0, problem.sign, problem.sign, problem.y0)
    return replace(problem, precondition=lax.stop_gradient(staged))


def _form(who: str, problem: Problem, structure: str | None) -> Operator:
    """The pattern is found now: inside the integration, constant indices are traced."""
    n = problem.y0.size
    if structure == "matrix-free":
        return MatrixFree()
    if structure == "dense" or (structure is None and n <= _SMALL):
        return Dense()
    # SciPy's solvers are slow to import.
    from fdiff._linalg.banded import Banded, band_of
    from fdiff._linalg.sparse import Sparse
    from fdiff._sparse.graph import TooDenseError
    from fdiff._sparse.plan import plan_within

    def both(ys: list[Array], t: Array) -> list[Array]:
        charge = ys[0] if problem.charge is None else problem.charge(ys[0], t, [])
        return [problem.rate(ys[0], t, []) + charge]

    most = n * min(max(_SPARSE_SHARE * n, 2 * _WIDEST), _ROW_ENTRIES) if structure is None else n**2
    try:
        plan = plan_within(who, stage(both, [problem.y0], problem.sign), most)
    except TooDenseError:
        if structure:
            raise
        plan = None
    if plan is not None and structure is None:
        # Without a whole diagonal, a block may have no pivot of its own.
        narrow = band_of(plan.pattern)[1] <= min(_WIDEST, _BAND_SHARE * n)
        sparse = "sparse" if n > _ON_DEVICE else None
        structure = "banded" if narrow and plan.pattern.diagonal().all() else sparse
    if plan is None or structure is None:
        return Dense() if n <= _DENSE else MatrixFree()
    return (Banded if structure == "banded" else Sparse)(plans=(plan,))
