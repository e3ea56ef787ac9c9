"""Radau IIA collocation at five nodes: order 9, L-stable, with an interpolant of degree 5.

The error estimate is that of the interpolant, from its defect. A stiff problem can end a long step
accurately and be far off in the middle of it, where the outputs and the adjoint read the solution.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._ode.pencil import Pencil
from fdiff._ode.steps import Equation, Method, Step, combined
from fdiff._tracing.scattered import scattered

_NODES = (np.polynomial.legendre.legroots([0, 0, 0, 0, -1, 1]).real + 1) / 2
_NODES[-1] = 1
# Where the defect is taken, and the weights that make each an estimate of the largest error.
_PROBES, _PROBE_WEIGHTS = np.array([0, 0.43]), (0.3, 1.3)
_MAX_ITERATIONS = 12
# The range of the share of the tolerance at which the iteration stops. If it is cut short, this
# many times its last change counts as error.
_SETTLED, _FURTHER = (0.003, 0.03), 10
# The roundings by which the state, the time and the terms of an algebraic equation may be off.
_ROUNDINGS = 8
# Among many elements, the samples of some fall short by this factor.
_BY_CHANCE = 10
# A rounding below this is worth measuring only with algebraic equations or the default `atol`.
_NEGLIGIBLE = 1e-12
# What the algebraic equations miss at the start is the last step's error, which met another
# tolerance. This share of it does not count again; the rest stops a start that is far off.
_FORGIVEN = 0.999
# A step that leaps to another solution counts as so many tolerances off, which about halves it.
_LEAP = 32

# From the increments at the nodes to the polynomial's values, or slopes, at other points.
_POWERS = np.arange(1, 6)
_FIT = np.linalg.inv(_NODES[:, None] ** _POWERS)
_values_at = lambda theta: theta[:, None] ** _POWERS @ _FIT
_slopes_at = lambda theta: _POWERS * theta[:, None] ** (_POWERS - 1) @ _FIT
_INNER = _NODES[:-1, None]
_BEND = np.linalg.inv(_INNER * (1 - _INNER) * _INNER ** np.arange(4))


def _modes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Diagonalise the collocation equations. The real mode is first; one of each pair is kept."""
    shifts, vectors = np.linalg.eig(_slopes_at(_NODES))
    kept = np.argsort(shifts.imag)[2:]
    return shifts[kept], np.linalg.inv(vectors)[kept], vectors[:, kept] * [1, 2, 2]


_SHIFTS, _TO_MODES, _FROM_MODES = _modes()


def _step(equation: Equation, z: Array, h: Array, slope: Array | None) -> Step:
    size, width, pencil = equation.size, equation.size // equation.rows, equation.pencil()
    inverse = pencil.solver(_SHIFTS, h, equation.tolerance(z, z)[:width])
    shifts = jnp.asarray(_SHIFTS[:, None], jnp.result_type(np.complex64, z))

    def solve(right: Array) -> tuple[Array, Array | int]:
        """One right-hand side for each shift. An iteration leaves an error too."""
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
    # An iteration that was cut short converges slowly, so it has further to go than it last went.
    unsettled *= jnp.where(cut_short, _FURTHER, 1).astype(z.dtype)
    end, sampled = z + increments[-1], _probed(equation, pencil, defects, z, h, increments)
    error, noise = _error(equation, solve, z, end, *sampled, unsettled)
    bend = combined(_BEND, increments[:-1] - jnp.asarray(_INNER, z.dtype) * increments[-1][None])
    tolerance = equation.tolerance(z, end)[:size].reshape(equation.rows, width)
    charge, rate = jax.vmap(pencil.sizes)(tolerance)
    spread = charge + h * rate
    if equation.own:
        leaps = _leaps(equation.own, inverse, z[:width], end[:width], h, spread[0])
        error = jnp.where(leaps, jnp.maximum(error, _LEAP * equation.tolerance(z, end)), error)
    return Step(end, None, error, bend, spread.ravel(), noise)


def _leaps(
    rate: Callable, inverse: Callable, start: Array, end: Array, h: Array, unit: Array
) -> Array:
    """Whether a stiff or algebraic row of the step's matrix has the other sign at its end.

    The matrix is then singular in between. Where two solutions of such a row almost meet, the step
    has gone straight on from one to the other, and its defect shows nothing.
    """
    probe = unit * scattered(unit)
    right = jnp.zeros((3, 1, unit.size), jnp.result_type(np.complex64, unit)) + probe
    v = inverse(right)[0][0, 0].real
    share = lambda at: -h * jax.jvp(lambda y: rate(y, at[1]), (at[0],), (v,))[1] / probe
    before, after = lax.map(share, (jnp.stack([start, end]), jnp.stack([0 * h, h])))
    return ((before > 0.5) & (1 - before + after < 0)).any()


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
    """The defects as the stiff modes damp them, or what the iteration left, less the rounding.

    With that comes the rounding.
    """
    if equation.algebraic is not None:
        inherited = jnp.where(equation.algebraic, probed[0], 0)
        probed -= combined(_FORGIVEN * (1 - _values_at(_PROBES).sum(1))[:, None], inherited[None])
    # The shifts are of about one size, so each can damp something else.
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
    """The defects at the probes, and two samples of what rounding adds, as one complex number.

    In a stiff or algebraic row the error from rounding does not shrink with the step, and it can
    exceed the tolerance of an element near zero. So it is measured, and not counted.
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
        # The rounding of a long sum is more than that of its terms shows.
        terms = jax.vmap(pencil.sizes)(z.reshape(equation.rows, -1))[1].ravel()
        moved += jnp.where(equation.algebraic, eps * h * terms * signs[2], 0)[None]
    return found[:2], lax.complex(*moved)


def _iterate(equation: Equation, z: Array, correction: Callable) -> tuple[Array, ...]:
    """Simplified Newton: the increments at the nodes, their last change, and if it gave up."""
    enough = jnp.clip(10 * _eps(equation) / equation.rtol, *_SETTLED)
    # A change takes one iteration to reach each further order of derivative, and the integrals.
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
