"""Radau IIA collocation at five nodes: order 9, L-stable, with an interpolant of degree 5.

The error estimate is that of the interpolant, from its defect. A stiff problem can end a long step
accurately and be far off in the middle of it, where the outputs and the adjoint read the solution.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._ode.gauge import SHARE
from fdiff._ode.pencil import Pencil
from fdiff._ode.steps import Equation, Method, Step, combined
from fdiff._switch.decisions import FEW
from fdiff._tracing.scattered import scattered

_NODES = (np.polynomial.legendre.legroots([0, 0, 0, 0, -1, 1]).real + 1) / 2
_NODES[-1] = 1
# The θ at which the defect is sampled, and weights that scale each to the largest error.
_PROBES, _PROBE_WEIGHTS = np.array([0, 0.43]), (0.3, 1.3)
# Newton's iteration stops here. What it leaves counts as error, so the step shrinks if need be.
_MAX_ITERATIONS = 12
# Newton's iteration has converged at a fraction of the tolerance in the range `_SETTLED`. If it
# runs out of iterations, `_FURTHER` times its last correction counts as error.
_SETTLED, _FURTHER = (0.003, 0.03), 10
# The epsilons by which the state, the time and the terms of an algebraic equation may be off.
_ROUNDINGS = 8
# Among many elements, the sampled rounding error of some is too small by this factor by chance.
_BY_CHANCE = 10
# Rounding below this is worth measuring only with algebraic equations or the default `atol`.
_NEGLIGIBLE = 1e-12
# The algebraic residual at the start is the previous step's error, which met another tolerance.
# This fraction of it is not counted again; the remainder rejects a start that is far off.
_FORGIVEN = 0.999
# The error norm given to a step that jumps to another solution branch. It about halves the step.
_LEAP = 32

# From the increments at the nodes to the polynomial's values, or slopes, at other points.
_POWERS = np.arange(1, 6)
_FIT = np.linalg.inv(_NODES[:, None] ** _POWERS)
_values_at = lambda theta: theta[:, None] ** _POWERS @ _FIT
_slopes_at = lambda theta: _POWERS * theta[:, None] ** (_POWERS - 1) @ _FIT
_INNER = _NODES[:-1, None]
_BEND = np.linalg.inv(_INNER * (1 - _INNER) * _INNER ** np.arange(4))


def _modes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Diagonalise the collocation matrix: its real eigenvalue, then one of each complex pair."""
    shifts, vectors = np.linalg.eig(_slopes_at(_NODES))
    kept = np.argsort(shifts.imag)[2:]
    return shifts[kept], np.linalg.inv(vectors)[kept], vectors[:, kept] * [1, 2, 2]


_SHIFTS, _TO_MODES, _FROM_MODES = _modes()


def _step(equation: Equation, z: Array, h: Array, slope: Array | None) -> Step:
    pencil = equation.pencil()
    if not equation.gauged or equation.size <= FEW * equation.rows:
        return _collocated(equation, pencil, z, h)
    # In a field, the errors allowed to its neighbours reach an element within one step. So one at
    # a node of the solution, or far out in a tail, is held only to a share of their weighted mean.
    reach = lambda x: h * pencil.sizes(x)[1]
    rows = equation.tolerance(z, z).reshape(equation.rows, -1)
    charge, rate = pencil.sizes(jnp.ones_like(rows[0]))
    mean = (jax.vmap(reach)(rows) / jnp.where(charge > 0, charge + h * rate, jnp.inf)[None]).ravel()
    eased = equation._replace(atol=jnp.maximum(equation.atol, SHARE * mean))
    step = _collocated(eased, pencil, z, h)
    ratio = equation.tolerance(z, step.end) / eased.tolerance(z, step.end)
    return step._replace(error=step.error * ratio)


def _collocated(equation: Equation, pencil: Pencil, z: Array, h: Array) -> Step:
    size, width = equation.size, equation.size // equation.rows
    inverse = pencil.solver(_SHIFTS, h, equation.tolerance(z, z)[:width])
    shifts = jnp.asarray(_SHIFTS[:, None], jnp.result_type(np.complex64, z))

    def solve(right: Array) -> tuple[Array, Array | int]:
        """Solve one right-hand side for each shift. Also the error of an iterative solver."""
        blocks, left = inverse(right[:, :size].reshape(3, equation.rows, width))
        x = jnp.concatenate([blocks.reshape(3, size), right[:, size:] / shifts], 1)
        return x, 0 if left is None else left * equation.tolerance(z, z)

    def defects(points: Array, times: Array, slopes: Array, *nudges: Array) -> Array:
        defect = lambda at: h * equation.rate(z + at[1], *at[2:]) - equation.charge(at[0])
        return lax.map(defect, (slopes, points, times, *nudges))

    def correction(increments: Array) -> tuple[Array, Array]:
        times = h * jnp.asarray(_NODES, z.dtype)
        missing = defects(increments, times, combined(_slopes_at(_NODES), increments))
        parts = (combined(part(_TO_MODES), missing) for part in (np.real, np.imag))
        modes, left = solve(lax.complex(*parts))
        change = combined(_FROM_MODES.real, modes.real) - combined(_FROM_MODES.imag, modes.imag)
        return change, _counted(equation, jnp.abs(change).max(0) + left)

    increments, unsettled, cut_short = _iterate(equation, z, correction)
    # An iteration that ran out converges slowly, so its error exceeds its last correction.
    unsettled *= jnp.where(cut_short, _FURTHER, 1).astype(z.dtype)
    end, sampled = z + increments[-1], _probed(equation, pencil, defects, z, h, increments)
    error, noise = _error(equation, solve, z, end, *sampled, unsettled)
    bend = combined(_BEND, increments[:-1] - jnp.asarray(_INNER, z.dtype) * increments[-1][None])
    tolerance = equation.tolerance(z, end)[:size].reshape(equation.rows, width)
    charge, rate = jax.vmap(pencil.sizes)(tolerance)
    spread = charge + h * rate
    if equation.own:
        leaps = _leaps(
            equation.own, inverse, jnp.stack([z, end])[:, :width], h, tolerance[0], spread[0]
        )
        error = jnp.where(leaps, jnp.maximum(error, _LEAP * equation.tolerance(z, end)), error)
    return Step(end, None, error, bend, spread.ravel(), noise)


def _leaps(
    rate: Callable, inverse: Callable, ends: Array, h: Array, tolerance: Array, unit: Array
) -> Array:
    """Whether a stiff or algebraic row of the iteration matrix changes sign over the step.

    The matrix is then singular in between. Where two solution branches of such a row almost meet,
    the step has gone straight from one to the other, and its defect shows nothing. The whole row
    then reverses, which tells it from one whose terms only cancel in some direction.
    """
    probe = unit * scattered(unit)
    right = jnp.zeros((3, 1, unit.size), jnp.result_type(np.complex64, unit)) + probe
    generic = (tolerance * scattered(unit, seed) for seed in (1, 2, 3))
    directions = jnp.stack([inverse(right)[0][0, 0].real, *generic])

    def shares(at: tuple[Array, Array]) -> Array:
        along = lambda v: jax.jvp(lambda y: rate(y, at[1]), (at[0],), (v,))[1] * (-h / probe)
        return jax.vmap(along)(directions)

    before, after = lax.map(shares, (ends, jnp.stack([0 * h, h])))
    reverses = (before * after)[1:].sum(0) < 0
    return (reverses & (before[0] > 0.5) & (after[0] < before[0] - 1)).any()


def _counted(equation: Equation, errors: Array) -> Array:
    return errors if equation.ignored is None else jnp.where(equation.ignored, 0, errors)


def _error(
    equation: Equation,
    solve: Callable,
    start: Array,
    end: Array,
    probed: Array,
    rounding: Array,
    unsettled: Array,
) -> tuple[Array, Array]:
    """The local error estimate less its rounding error, and that rounding error.

    The estimate is the defect filtered by the iteration matrix, or Newton's error if that is
    larger.
    """
    if equation.algebraic is not None:
        inherited = jnp.where(equation.algebraic, probed[0], 0)
        probed -= combined(_FORGIVEN * (1 - _values_at(_PROBES).sum(1))[:, None], inherited[None])
    # The three shifts are similar in size, so one solve filters both defects and the rounding.
    damped, left = solve(jnp.concatenate([probed.astype(rounding.dtype), rounding[None]]))
    *errors, noise = jnp.abs(damped)
    worst = equation.excess(_counted(equation, noise), start, end)
    excused = jnp.minimum(_BY_CHANCE * noise, worst * equation.tolerance(start, end))
    error = _counted(equation, jnp.maximum(*map(jnp.multiply, errors, _PROBE_WEIGHTS)) + left)
    return jnp.maximum(jnp.maximum(error, unsettled) - excused, 0), noise


def _eps(equation: Equation) -> float:
    return max(float(jnp.finfo(equation.atol.dtype).eps), equation.roundoff)


def _probed(
    equation: Equation, pencil: Pencil, defects: Callable, z: Array, h: Array, increments: Array
) -> tuple[Array, Array]:
    """The defects at the probes, and two samples of their rounding error as one complex array.

    In a stiff or algebraic row the rounding error does not shrink with the step, and it can exceed
    the tolerance of an element near zero. So it is measured, and left out of the estimate.
    """
    eps = _ROUNDINGS * _eps(equation)
    sampled = equation.gauged or equation.algebraic is not None or eps > _NEGLIGIBLE
    # Each sample is taken on both sides, since a jump close by lies on one side only.
    sides = np.array([0, 0, 1, -1, 1, -1] if sampled else [0, 0], z.dtype)
    thetas = np.pad(_PROBES, (0, len(sides) - 2))
    points, slopes = (combined(at(thetas), increments) for at in (_values_at, _slopes_at))
    times, zeros = h * jnp.asarray(thetas, z.dtype), jnp.zeros_like(z)
    if not sampled:
        return defects(points, times, slopes), lax.complex(zeros, zeros)
    signs = [scattered(z, seed) for seed in range(3)]
    nudges = eps * sides[:, None] * jnp.stack([zeros, zeros, *signs[:1] * 2, *signs[1:2] * 2])
    times += eps * sides * jnp.abs(equation.t)
    found = defects(points + nudges * z[None], times, slopes, nudges)
    up, down = (jnp.stack([found[i] - found[0], found[i + 2] - found[0]]) for i in (2, 3))
    moved = jnp.where(jnp.isfinite(up + down), jnp.where(abs(up) < abs(down), up, -down), 0)
    if equation.algebraic is not None:
        # A long sum has more rounding error than perturbing its terms shows.
        terms = jax.vmap(pencil.sizes)(z.reshape(equation.rows, -1))[1].ravel()
        moved += jnp.where(equation.algebraic, eps * h * terms * signs[2], 0)[None]
    return found[:2], lax.complex(*moved)


def _iterate(equation: Equation, z: Array, correction: Callable) -> tuple[Array, ...]:
    """Simplified Newton: the increments at the nodes, their last change, and if it gave up."""
    enough = jnp.clip(10 * _eps(equation) / equation.rtol, *_SETTLED)
    # A correction takes one iteration to reach each higher derivative, and the quadratures.
    patience = equation.rows.bit_length() + 2

    def iterate(carry: tuple) -> tuple:
        count, increments, _, before, _ = carry
        change, size = correction(increments)
        increments += change
        excess = equation.excess(size, z, z + increments[-1])
        gains = (excess < jnp.inf) & ((count < patience) | (excess < before))
        going = gains & (excess > enough) & (count + 1 < _MAX_ITERATIONS)
        return count + 1, increments, size, excess, going

    zeros = jnp.zeros((5, z.size), z.dtype), jnp.zeros_like(z), jnp.zeros((), z.dtype)
    start = jnp.int32(0), *zeros, jnp.bool(True)
    count, increments, size, _, _ = lax.while_loop(lambda carry: carry[4], iterate, start)
    return increments, size, count == _MAX_ITERATIONS


STIFF = Method(_step, order=6, stability=np.inf)
