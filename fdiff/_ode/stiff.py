"""Radau IIA collocation at five nodes: order 9, L-stable, with an interpolant of degree 5.

The error estimate is that of the interpolant, from its defect. A stiff problem can end a long step
accurately and be far off in the middle of it, where the outputs and the adjoint read the solution.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from fdiff._ode.steps import Equation, Method, Step, combined

_NODES = (np.polynomial.legendre.legroots([0, 0, 0, 0, -1, 1]).real + 1) / 2
_NODES[-1] = 1
# Where the defect is taken, and the weights that make each an estimate of the largest error.
_PROBES, _PROBE_WEIGHTS = np.array([0, 0.43]), np.array([0.3, 1.3])
_MAX_ITERATIONS = 12
# The range of the share of the tolerance at which the iteration stops. Ten times the last change
# counts as error, and that must leave the step room to grow.
_SETTLED = 0.003, 0.03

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
    jacobian = equation.jacobian(z)
    # An infinite slope, as of a square root at zero, would stall a step that is otherwise easy.
    jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
    shifts = jnp.asarray(_SHIFTS, jnp.result_type(z, 1j))
    identity = jnp.eye(len(jacobian), dtype=shifts.dtype)
    factors = lu_factor(shifts[:, None, None] * identity - (h * jacobian).astype(shifts.dtype))

    def solve(factor: tuple, shift: Array, right: Array) -> Array:
        size = equation.rows * len(jacobian)
        blocks = lu_solve(factor, right[:size].reshape(equation.rows, len(jacobian)).T)
        return jnp.concatenate([blocks.T.ravel(), right[size:] / shift])

    def defects(increments: Array, thetas: np.ndarray, points: Array) -> Array:
        times = h * jnp.asarray(thetas, z.dtype)
        rates = lax.map(lambda at: equation.rate(*at), (z + points, times))
        return (h * rates - combined(_slopes_at(thetas), increments)).astype(shifts.dtype)

    def correction(increments: Array) -> Array:
        modes = combined(_TO_MODES, defects(increments, _NODES, increments))
        return combined(_FROM_MODES, jax.vmap(solve)(factors, shifts, modes)).real

    increments, unsettled = _iterate(equation, z, correction)
    probed = defects(increments, _PROBES, combined(_values_at(_PROBES), increments))
    damped = jax.vmap(lambda d: solve((factors[0][0], factors[1][0]), shifts[0], d))(probed).real
    error = (jnp.abs(damped) * jnp.asarray(_PROBE_WEIGHTS[:, None], z.dtype)).max(0)
    bend = combined(_BEND, increments[:-1] - jnp.asarray(_INNER, z.dtype) * increments[-1])
    end, size = z + increments[-1], equation.rows * len(jacobian)
    tolerance = equation.tolerance(z, end)[:size].reshape(equation.rows, len(jacobian))
    spread = tolerance + (jnp.abs(h * jacobian) * tolerance[:, None]).sum(-1)
    return Step(end, None, jnp.maximum(error, unsettled), bend, spread.ravel())


def _iterate(equation: Equation, z: Array, correction: Callable) -> tuple[Array, Array]:
    """The increments at the nodes by a simplified Newton iteration, and their own error."""
    eps = max(float(jnp.finfo(z.dtype).eps), equation.roundoff)
    enough = jnp.clip(10 * eps / equation.rtol, *_SETTLED)

    def iterate(carry: tuple) -> tuple:
        count, increments, _, _ = carry
        change = correction(increments)
        increments, size = increments + change, jnp.abs(change).max(0)
        return count + 1, increments, size, equation.excess(size, z, z + increments[-1])

    going = lambda c: (c[0] == 0) | (c[0] < _MAX_ITERATIONS) & (c[3] > enough) & (c[3] < jnp.inf)
    start = 0, jnp.zeros((5, z.size), z.dtype), jnp.zeros_like(z), jnp.zeros((), z.dtype)
    _, increments, size, _ = lax.while_loop(going, iterate, start)
    # An iteration that was cut short converges slowly, so it has further to go than it last went.
    return increments, 10 * size


STIFF = Method(_step, order=6, terms=4, reuses_slope=False)
